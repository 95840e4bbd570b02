"""Define the options with which a transformers model is loaded."""

from dataclasses import dataclass
from typing import Any

from mefa._adapters.options import MODEL_DTYPES, ModelDtype
from mefa.errors import InvalidInputError


@dataclass(frozen=True)
class LoadingOptions:
    """The `revision`, `device` and `dtype` arguments of a suspect. None selects the default."""

    revision: str | None = None
    device: str | None = None
    dtype: ModelDtype | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in MODEL_DTYPES:
            raise InvalidInputError(
                f"`dtype` must be one of {list(MODEL_DTYPES)}, got {self.dtype!r}."
            )

    def get_specified(self) -> dict[str, str]:
        """Return the options that the user set. Only these are part of a suspect's identity."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def reject_for_loaded_model(self) -> None:
        """Raise InvalidInputError if an option is set, since a caller's model is never modified."""
        if names := list(self.get_specified()):
            raise InvalidInputError(
                f"A function or a loaded model takes no `{names[0]}`. Set it when you load the "
                "model."
            )

    def move_model(self, model: Any) -> Any:
        """Return `model` on `device`, or raise InvalidInputError if that is not available."""
        try:
            return model if self.device is None else model.to(self.device)
        except Exception as error:  # Each of PyTorch's backends raises another type.
            raise InvalidInputError(
                f"The model cannot be moved to the `device` {self.device!r}: {error!s:.300}"
            ) from error
