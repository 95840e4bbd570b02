"""Run a suspect from a local ONNX file."""

import hashlib
import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mefa._adapters.interface import generate_identity_token
from mefa._adapters.options import InputMap, InputOptions, Layout, OutputKind, PredictionSpec
from mefa._adapters.record_formats import to_records
from mefa._adapters.tensors.feeders import create_feeder
from mefa._adapters.tensors.input_specs import TEXT_DTYPE, InputSpec, parse_shape
from mefa._adapters.tensors.model_outputs import OutputReader, attach_labels
from mefa._adapters.tensors.preprocessor import Preprocessor
from mefa._common.cancellation import raise_if_cancelled
from mefa._io.decoding import Records
from mefa._io.files import FilePath
from mefa.errors import InvalidInputError, SuspectError

# The other ONNX type names match NumPy's.
_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": TEXT_DTYPE}
_MISSING_TEXT = "nan"  # skl2onnx gives this name to the category of missing values.
# These bytes precede the name of the external file that holds a tensor's values.
_EXTERNAL_DATA_MARKER = b"\n\x08location\x12"


class OnnxFile:
    """A model in an ONNX file. Its path alone is a suspect too, if it needs no options.

    Example:
        client.audit(fingerprint, mefa.OnnxFile("model.onnx", output="logits"), scale="logit")
    """

    def __init__(
        self,
        path: FilePath,
        *,
        output: str = "",
        layout: Layout | None = None,
        inputs: InputMap | None = None,
        preprocessor: FilePath | None = None,
        providers: Sequence[str] | None = None,
    ) -> None:
        """Load the model into onnxruntime.

        Args:
            path: The path of the ONNX file.
            output: The output to read. By default the probabilities, or a regressor's number.
            layout: "channels-first" or "channels-last", where the input's shape does not say.
            inputs: The column or columns that each input takes, where its name does not say.
            preprocessor: The directory with the model's tokenizer.json or
                preprocessor_config.json, if it takes tokens or image tensors. By default the
                ONNX file's directory.
            providers: ONNX Runtime's execution providers in order of preference, such as
                ["CUDAExecutionProvider"]. By default the CPU.

        Raises:
            InvalidInputError: The file cannot run, or an option is malformed.
        """
        options = InputOptions.from_arguments(layout, inputs, preprocessor)
        self._preprocessor = options.preprocessor or Preprocessor.from_model_path(
            Path(path).expanduser()
        )
        self._options = replace(options, preprocessor=self._preprocessor)
        try:
            import onnxruntime
        except ImportError:
            raise InvalidInputError("An ONNX suspect needs `pip install onnxruntime`.") from None
        # ONNX Runtime would fall back to the CPU if a provider is unknown or fails to start.
        _check_providers(providers, onnxruntime.get_available_providers())
        try:
            self._session = onnxruntime.InferenceSession(
                str(Path(path).expanduser()), providers=providers
            )
        except Exception as error:  # onnxruntime's errors share no base class.
            raise InvalidInputError(f"{path} is not an ONNX model that can run: {error}") from None
        _check_providers(providers, self._session.get_providers())
        self._inputs = [_parse_input_spec(node) for node in self._session.get_inputs()]
        self._output, self._reader = output, OutputReader(output, PredictionSpec())
        digest = _hash_model_file(Path(path).expanduser())
        self._identity = repr([digest, output, self._options, *(providers or ())])
        self.suspect_name = Path(path).name

    def __repr__(self) -> str:
        return f"OnnxFile({self.suspect_name!r})"

    def __call__(self, records: Records) -> list[Any]:
        """Run the model on a batch of any size.

        Args:
            records: A DataFrame, an array with the records along its first axis, or a list of
                texts or of images.

        Returns:
            An answer for each record.

        Raises:
            InvalidInputError: The records do not fit the inputs, or the output is ambiguous.
            SuspectError: The model fails.
        """
        return self._predict(self._reader, (), to_records(records))

    def create_task_predictor(
        self, output_kind: OutputKind, classes: Sequence[str]
    ) -> Callable[[Records], Any]:
        """Return the prediction function for one audit, without modifying this object.

        Args:
            output_kind: "probabilities", or "number" for a regressor or one score per record.
            classes: The dataset's class names, used to select the model's output.
        """
        if type(self).__call__ is not OnnxFile.__call__:  # A subclass overrides `__call__`.
            return self
        return partial(
            self._predict, OutputReader(self._output, PredictionSpec(output_kind, classes)), classes
        )

    def _predict(self, reader: OutputReader, classes: Sequence[str], records: Records) -> list[Any]:
        feeder = create_feeder(records, self._inputs, self._options)
        batch_limit = feeder.get_batch_limit(records)
        answers = []
        for unpadded in batch_limit.split_records(records):
            raise_if_cancelled()
            batch = batch_limit.pad_batch(unpadded)
            answers += reader.extract_answers(
                self._run_session(feeder.build_inputs(batch)), len(batch)
            )[: len(unpadded)]
        return attach_labels(answers, self._preprocessor.labels, classes)

    def _run_session(self, tensors: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        feed = {
            name: _to_string_tensor(name, values) if values.dtype == TEXT_DTYPE else values
            for name, values in tensors.items()
        }
        names = [node.name for node in self._session.get_outputs()]
        try:
            results = self._session.run(names, feed)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise SuspectError(f"{self.suspect_name} fails on these records: {error}") from error
        return {name: _to_array(result) for name, result in zip(names, results, strict=True)}


def _check_providers(providers: Sequence[str] | None, available: list[str]) -> None:
    is_list = isinstance(providers, list | tuple)
    if providers is not None and not (is_list and all(name in available for name in providers)):
        raise InvalidInputError(
            f"`providers` must be a list of the available execution providers, {available}, got "
            f"{providers!r}."
        )


def _parse_input_spec(node: Any) -> InputSpec:
    element = node.type.removeprefix("tensor(").removesuffix(")")
    if (dtype := _NUMPY_TYPES.get(element, element)) not in np.sctypeDict:
        raise InvalidInputError(
            f"The model's input {node.name!r} is a {node.type}, which records cannot "
            "fill. Give a function that runs the model."
        )
    return InputSpec(node.name, dtype, parse_shape(node.shape))


def _to_string_tensor(name: str, values: NDArray[Any]) -> NDArray[Any]:
    if any(isinstance(cell, bytes) for cell in values.flat):
        raise InvalidInputError(
            f"The model's input {name!r} takes text, which in ONNX cannot hold an image file. Wrap "
            "the model in a function that encodes images as in training."
        )
    return np.where(pd.isna(values), _MISSING_TEXT, values)


def _to_array(result: Any) -> NDArray[Any]:
    """Convert an output to an array. A sequence, such as ZipMap's dicts, gets dtype object."""
    return np.fromiter(result, object) if isinstance(result, list) else np.asarray(result)


def _hash_model_file(path: Path) -> str:
    """Return the file's SHA-256 digest, or a random token if it has external tensor data."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        # Two different models can then have identical files.
        if contents.find(_EXTERNAL_DATA_MARKER) >= 0:
            return generate_identity_token()
        return hashlib.sha256(contents).hexdigest()
