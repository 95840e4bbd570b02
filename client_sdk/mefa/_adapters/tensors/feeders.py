"""Build a model's input tensors from tables, images and text, in batches that it accepts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mefa._adapters.options import InputOptions, Layout
from mefa._adapters.record_formats import (
    IMAGE_INPUT,
    extract_image_files,
    extract_texts_or_pairs,
    find_text_columns,
    has_photos,
)
from mefa._adapters.tensors.input_specs import (
    TEXT_DTYPE,
    InputSpec,
    assign_input_columns,
    cast_records,
    fit_to_shape,
)
from mefa._adapters.tensors.preprocessor import IMAGE_PROCESSOR_FILE, TOKENIZER_FILE, Preprocessor
from mefa._common.photos import decode_pixels, decode_rgb_image
from mefa._io.decoding import PhotoFiles, Records, take_rows
from mefa.errors import InvalidInputError

_INPUT_IDS, _ATTENTION_MASK = "input_ids", "attention_mask"
# This maps input names to the attributes of a `tokenizers.Encoding`.
_ENCODING_FIELDS = {
    _INPUT_IDS: "ids",
    _ATTENTION_MASK: "attention_mask",
    "token_type_ids": "type_ids",
}
_TOKEN_BATCH_SIZE = 16  # Attention over more maximum-length texts takes gigabytes.


class BatchLimit(NamedTuple):
    """A model's maximum batch size, where None means unlimited."""

    max_size: int | None = None
    is_fixed: bool = False  # If true, the model rejects smaller batches too.

    def split_records(self, records: Records) -> Iterator[Records]:
        """Yield consecutive batches of `records` that do not exceed the maximum size."""
        size = self.max_size or max(len(records), 1)
        for start in range(0, len(records), size):
            yield take_rows(records, slice(start, start + size))

    def pad_batch(self, batch: Records) -> Records:
        """Pad `batch` to a fixed size by repeating its last record, so no other is disclosed."""
        if not (self.max_size and self.is_fixed):
            return batch
        return take_rows(batch, np.arange(self.max_size).clip(max=len(batch) - 1))


def needs_pixels(input_spec: InputSpec, part: Records, preprocessor: Preprocessor | None) -> bool:
    """Return whether `part` holds images to decode or preprocess for `input_spec`.

    Floating-point arrays are assumed to be preprocessed already.
    """
    if input_spec.dtype in (TEXT_DTYPE, None):
        return False
    if has_photos(part):
        return True
    is_raw = part.ndim > 2 and part.dtype.kind in "iu"
    return is_raw and input_spec.dtype != "uint8" and _has_image_processor(preprocessor)


def to_image_file_column(input_spec: InputSpec, part: Records) -> Records:
    """Return a column of image files for an input of bytes. Other records are unchanged."""
    if isinstance(part, PhotoFiles) or (input_spec.dtype == TEXT_DTYPE and part.ndim > 2):
        return pd.DataFrame({IMAGE_INPUT: extract_image_files(part, {})})
    return part


def to_pixel_tensor(
    input_spec: InputSpec, part: Records, preprocessor: Preprocessor | None
) -> NDArray[Any]:
    """Convert the images in `part` to the numeric tensor that `input_spec` takes.

    Their size and normalization are never guessed: any dtype other than uint8 needs the model's own
    image processor.
    """
    if isinstance(part, pd.DataFrame) and part.shape[1] > 1:
        raise InvalidInputError(
            f"The model's input {input_spec.name!r} cannot take both a photo and other columns. "
            f"Select one of {list(part.columns)} with `inputs`."
        )
    files = extract_image_files(part, {})
    if input_spec.dtype == "uint8":
        takes_file = input_spec.shape in ((1, None), (None, None))  # The model decodes the file.
        return np.stack(
            [np.frombuffer(f, np.uint8) if takes_file else decode_pixels(f) for f in files]
        )
    if preprocessor is None or not _has_image_processor(preprocessor):
        raise InvalidInputError(
            f"The model's input {input_spec.name!r} takes {input_spec.dtype} values, but its "
            f"resizing and normalization of photos are unknown. Put its {IMAGE_PROCESSOR_FILE} "
            "beside the ONNX file, or pass that file's directory as `preprocessor`; or wrap the "
            "model in a function that preprocesses photos as in training."
        )
    is_grayscale = (input_spec.shape or ())[1:2] == (1,)
    images = [decode_rgb_image(file).convert("L" if is_grayscale else "RGB") for file in files]
    return np.stack(preprocessor.image_processor(images=images)["pixel_values"])


def get_implied_layout(input_spec: InputSpec) -> Layout | None:
    """Return "channels-first" for the image input of a transformers export, otherwise None.

    These exporters declare all four axes as dynamic, and always put the channels first.
    """
    is_transformers_export = (
        input_spec.name == "pixel_values" and (input_spec.shape or ())[1:] == (None,) * 3
    )
    return "channels-first" if is_transformers_export else None


def _has_image_processor(preprocessor: Preprocessor | None) -> bool:
    return preprocessor is not None and preprocessor.has_file(IMAGE_PROCESSOR_FILE)


def needs_tokens(inputs: Sequence[InputSpec], records: Records, options: InputOptions) -> bool:
    """Return whether the model takes token ids that must be computed from the records' text."""
    takes_tokens = any(
        spec.name == _INPUT_IDS and spec.dtype not in (TEXT_DTYPE, None) for spec in inputs
    )
    return takes_tokens and _INPUT_IDS not in options.columns and bool(find_text_columns(records))


@dataclass(frozen=True)
class TokenFeeder:
    """Builds a transformer's token inputs from text, with the model's own tokenizer."""

    inputs: Sequence[InputSpec]
    options: InputOptions

    def get_batch_limit(self, records: Records) -> BatchLimit:
        """Return the batch size limit, which is 1 if padding could change an answer."""
        if len(self._shape) == 1:
            return BatchLimit(1)
        if self._shape[0]:
            return BatchLimit(self._shape[0], is_fixed=True)
        padding = self._tokenizer.padding
        ignores_padding = padding and self._is_masked and padding["direction"] == "right"
        return BatchLimit(_TOKEN_BATCH_SIZE if self._shape[-1] or ignores_padding else 1)

    def build_inputs(self, records: Records) -> dict[str, NDArray[Any]]:
        """Tokenize the text of `records`, and return the input tensors by name."""
        for spec in self.inputs:
            if spec.name not in _ENCODING_FIELDS and not spec.is_optional:
                raise InvalidInputError(
                    f"The model's input {spec.name!r} is not one of {list(_ENCODING_FIELDS)}, so a "
                    "tokenizer cannot fill it. Pass a function that runs the model."
                )
        queries = extract_texts_or_pairs(records, self.options.columns)
        encodings = self._tokenizer.encode_batch(
            [tuple(query.values()) if len(query) > 1 else query["text"] for query in queries]
        )
        tensors = {
            spec.name: np.array(
                [getattr(row, _ENCODING_FIELDS[spec.name]) for row in encodings], spec.dtype
            )
            for spec in self.inputs
            if spec.name in _ENCODING_FIELDS
        }
        has_batch_axis = len(self._shape) > 1
        return {name: rows if has_batch_axis else rows[0] for name, rows in tensors.items()}

    @property
    def _shape(self) -> tuple[int | None, ...]:
        return next(spec.shape for spec in self.inputs if spec.name == _INPUT_IDS) or (None, None)

    @property
    def _is_masked(self) -> bool:
        return any(spec.name == _ATTENTION_MASK for spec in self.inputs)

    @property
    def _tokenizer(self) -> Any:
        if not (self.options.preprocessor and self.options.preprocessor.has_file(TOKENIZER_FILE)):
            raise InvalidInputError(
                f"The model takes tokens, which requires its own {TOKENIZER_FILE}. Put that file "
                "beside the ONNX file, or pass its directory as `preprocessor`."
            )
        return self.options.preprocessor.get_tokenizer(self._shape[-1], self._is_masked)


def create_feeder(
    records: Records, inputs: Sequence[InputSpec], options: InputOptions
) -> TensorFeeder | TokenFeeder:
    """Return a `TokenFeeder` if `records` must be tokenized, and otherwise a `TensorFeeder`."""
    feeder_class = TokenFeeder if needs_tokens(inputs, records, options) else TensorFeeder
    return feeder_class(inputs, options)


@dataclass(frozen=True)
class TensorFeeder:
    """Builds a model's input tensors from tables, arrays or photos."""

    inputs: Sequence[InputSpec]
    options: InputOptions

    def get_batch_limit(self, records: Records) -> BatchLimit:
        """Return the batch size limit that the inputs impose on `records`."""
        parts = self._split_by_input(take_rows(records, slice(1)))
        for input_spec, part in parts.items():
            if _lacks_batch_axis(input_spec, self._prepare_images(input_spec, part)):
                return BatchLimit(1)
            if input_spec.shape and input_spec.shape[0]:
                return BatchLimit(input_spec.shape[0], is_fixed=True)
        may_differ_in_size = any(
            needs_pixels(*item, self.options.preprocessor) for item in parts.items()
        )
        return BatchLimit(1 if may_differ_in_size else None)

    def build_inputs(self, records: Records) -> dict[str, NDArray[Any]]:
        """Return the input tensors by name. `records` must fit the limit of `get_batch_limit`."""
        return {
            input_spec.name: self._build_tensor(input_spec, self._prepare_images(input_spec, part))
            for input_spec, part in self._split_by_input(records).items()
        }

    def _split_by_input(self, records: Records) -> dict[InputSpec, Records]:
        required = [spec for spec in self.inputs if not spec.is_optional] or self.inputs
        if not isinstance(records, pd.DataFrame):
            if len(required) == 1 and (isinstance(records, PhotoFiles) or not self.options.columns):
                return {required[0]: records}
            if isinstance(records, PhotoFiles) or records.ndim != 2:
                raise InvalidInputError(
                    f"The model's inputs are {[spec.name for spec in required]}, but a record is "
                    "one array or photo, with no columns to assign to them."
                )
        table = pd.DataFrame(records).rename(columns=str)
        assignments = assign_input_columns(self.inputs, list(table.columns), self.options.columns)
        return {input_spec: table[names] for input_spec, names in assignments.items()}

    def _prepare_images(self, input_spec: InputSpec, part: Records) -> Records:
        if needs_pixels(input_spec, part, self.options.preprocessor):
            return to_pixel_tensor(input_spec, part, self.options.preprocessor)
        return to_image_file_column(input_spec, part)

    def _build_tensor(self, input_spec: InputSpec, part: Records) -> NDArray[Any]:
        values = cast_records(part, input_spec)
        layout = self.options.layout or get_implied_layout(input_spec)
        if _lacks_batch_axis(input_spec, part):
            return fit_to_shape(values, input_spec.shape, layout).squeeze(0)
        # Some servers accept any shape when they declare one dynamic axis.
        is_unconstrained = input_spec.shape == (None,) and values[0].size > 1
        expected_shape = (
            None if input_spec.shape is None or is_unconstrained else input_spec.shape[1:]
        )
        return fit_to_shape(values, expected_shape, layout)


def _lacks_batch_axis(input_spec: InputSpec, part: Records) -> bool:
    """Return whether the input is exactly one record, as on Triton with a max_batch_size of 0."""
    sizes = [size or 0 for size in input_spec.shape or (0,)]
    return sizes[0] > 1 and math.prod(sizes) == math.prod(part.shape[1:])
