"""Define the options that specify a suspect, and sanitize and compare its URL.

This module imports no heavy library, since `mefa --help` loads it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeGuard, get_args
from urllib.parse import parse_qsl, urlencode, urlsplit

from mefa._adapters.interface import TrainedModel
from mefa._adapters.tensors.preprocessor import Preprocessor
from mefa.errors import InvalidInputError

type Scale = Literal["probability", "logit", "percent", "score", "monotone"]
SCALES: tuple[str, ...] = get_args(Scale.__value__)

# A class map lists the class of each of the suspect's columns, or maps its class names to the
# dataset's. A nested list denotes merged classes, and an empty one a class that the dataset lacks.
type ClassMap = Sequence[Any] | Mapping[Any, Any]

# A training function takes x, y and epsilon, and returns a suspect.
type TrainFunction = Callable[[Any, Any, float], TrainedModel]

type OutputKind = Literal["probabilities", "number", "language"]

type Layout = Literal["channels-first", "channels-last"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout.__value__)

type ModelDtype = Literal["auto", "float32", "float16", "bfloat16"]
MODEL_DTYPES: tuple[str, ...] = get_args(ModelDtype.__value__)

# This maps each of a model's inputs to the column or columns that it takes.
type InputMap = Mapping[str, str | int | Sequence[str | int]]

GRPC_SCHEMES = ("grpc://", "grpcs://")
URL_SCHEMES = ("http://", "https://", *GRPC_SCHEMES)
# These parameters select a model. Any other parameter's value or name may be an API key.
_SAFE_PARAMETER_PATTERN = re.compile(
    r"(model|deployment|variant|version)([-_]?(name|id|version))?|name|id", re.IGNORECASE
)
# A value with other characters may contain further parameters or a password.
_SAFE_VALUE_PATTERN = re.compile(r"[\w .:/+-]{1,100}")


def reject_class_options(classes: ClassMap | None, scale: Scale) -> None:
    """Raise InvalidInputError if `classes` or `scale` is set, as language audits take neither."""
    if classes is not None or scale != "probability":
        raise InvalidInputError("A language model's answers take no `classes` or `scale`.")


class PredictionSpec(NamedTuple):
    """The kind of output that an audit requests, and the class names that it expects."""

    output_kind: OutputKind = "probabilities"
    classes: Sequence[str] = ()  # This is empty for regression, or if the classes are unknown.


@dataclass(frozen=True)
class InputOptions:
    """The validated `layout`, `inputs` and `preprocessor` arguments of a suspect.

    Its repr is part of the suspect's identity, of which audits store a hash.
    """

    layout: Layout | None
    columns: Mapping[str, list[str]]  # The keys are input names.
    preprocessor: Preprocessor | None = None

    @classmethod
    def from_arguments(
        cls,
        layout: Layout | None,
        inputs: InputMap | None,
        preprocessor: str | PathLike[str] | None = None,
    ) -> InputOptions:
        """Validate and normalize the user's arguments, or raise InvalidInputError."""
        if layout is not None and layout not in LAYOUTS:
            raise InvalidInputError(f"`layout` must be {' or '.join(LAYOUTS)}, got {layout!r}.")
        try:
            columns = {
                str(name): [str(selection)]
                if isinstance(selection, str | int)
                else list(map(str, selection))
                for name, selection in ({} if inputs is None else inputs).items()
            }
        except AttributeError, TypeError:
            raise InvalidInputError(
                "`inputs` must map each input name to a column or to a list of columns, got "
                f"{inputs!r:.80}."
            ) from None
        if preprocessor is None:
            return cls(layout, columns)
        return cls(layout, columns, Preprocessor.from_directory(Path(preprocessor).expanduser()))


def is_url(value: object) -> TypeGuard[str]:
    """Return whether `value` is a string that starts with one of `URL_SCHEMES`."""
    return isinstance(value, str) and value.startswith(URL_SCHEMES)


def sanitize_url(url: str) -> str:
    """Return `url` without its user info, keeping only the parameters that select a model."""
    parts = urlsplit(url)
    safe_parameters = [
        (name, value)
        for name, value in parse_qsl(parts.query)
        if _SAFE_PARAMETER_PATTERN.fullmatch(name) and _SAFE_VALUE_PATTERN.fullmatch(value)
    ]
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return f"{address}?{urlencode(safe_parameters, safe=':/')}" if safe_parameters else address


def strip_query_string(name: str) -> str:
    """Return a suspect's `name` without its query string if it is a URL, otherwise unchanged."""
    return name.partition("?")[0] if name.startswith(URL_SCHEMES) else name


def are_different_endpoints(stored: str, requested: str) -> bool:
    """Return whether two suspect names are URLs that cannot refer to the same endpoint."""
    if not (stored.startswith(URL_SCHEMES) and requested.startswith(URL_SCHEMES)):
        return False
    (old, _, old_query), (new, _, new_query) = stored.partition("?"), requested.partition("?")
    if old.rstrip("/") != new.rstrip("/"):
        return True
    # Version 0.1.0 stored no parameters, so a stored name without any matches every query string.
    return bool(old_query) and sorted(old_query.split("&")) != sorted(new_query.split("&"))
