"""Convert records to the formats that suspects accept: texts, image files and arrays."""

import io
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_object_dtype
from PIL import Image, UnidentifiedImageError

from mefa._adapters.interface import RejectedError
from mefa._adapters.tensors.input_specs import MAX_CHANNELS, check_input_columns, convert_layout
from mefa._common.photos import decode_pixels
from mefa._io.decoding import PhotoFiles, Records
from mefa.errors import InvalidInputError

# This is the image's key in `inputs`, and the column name for a photo that has no column.
IMAGE_INPUT = "image"

_LANGUAGE_COLUMNS = ["messages", "text", "prefix"]
_TEXT_ROLES = ("text", "text_pair")  # These are the keys in transformers and in `inputs`.


def find_photo_columns(records: Records) -> list[Any]:
    """Return the names of the DataFrame columns that hold image files."""
    if not isinstance(records, pd.DataFrame):
        return []
    object_indices = [index for index, dtype in enumerate(records.dtypes) if is_object_dtype(dtype)]
    return [
        records.columns[index]
        for index in object_indices
        if _is_photo_column(records.iloc[:, index])
    ]


def has_photos(records: Records) -> bool:
    """Return whether `records` are image files or have a column of image files."""
    return isinstance(records, PhotoFiles) or bool(find_photo_columns(records))


def has_images(records: Records) -> bool:
    """Return whether `records` hold photos, or arrays that may be images."""
    return has_photos(records) or records.ndim > 2


def extract_image_files(records: Records, inputs: Mapping[str, list[str]]) -> list[bytes]:
    """Return one image file per record. An array is encoded losslessly as a PNG.

    Args:
        records: Photos, a DataFrame with a photo column, or a batch of image arrays.
        inputs: The user's `inputs` option, which may select the photo column.

    Raises:
        InvalidInputError: The records are not images, or the photo column is ambiguous.
        RejectedError: A record has no photo in the selected column.
    """
    if isinstance(records, PhotoFiles):
        return list(records.contents)
    if find_photo_columns(records):
        return _read_photo_column(records.rename(columns=str), inputs)
    if records.ndim not in (3, 4):
        raise InvalidInputError(
            "Only photos, and records of height × width with or without channels, can be sent as "
            'images. For other records, use a template with "{{rows}}" or "{{records}}".'
        )
    return _encode_png_batch(records)


def detect_media_type(file: bytes) -> str:
    """Return the MIME type of an encoded image."""
    image_format = Image.open(io.BytesIO(file)).format or ""
    # Pillow reports many phones' JPEGs as MPO.
    return Image.MIME["JPEG" if image_format == "MPO" else image_format]


def _is_photo_column(column: pd.Series[Any]) -> bool:
    if not isinstance(first := next(iter(column.dropna()), 0), bytes):
        return False
    try:
        Image.open(io.BytesIO(first))
    except UnidentifiedImageError:
        return False
    return True


def _read_photo_column(table: pd.DataFrame, inputs: Mapping[str, list[str]]) -> list[bytes]:
    candidates = find_photo_columns(table)
    check_input_columns(inputs, [IMAGE_INPUT], candidates)
    if len(selected := inputs.get(IMAGE_INPUT, candidates)) > 1:
        raise InvalidInputError(
            f"The suspect's image could be any of the columns {selected}. Select one, as in "
            f"inputs={{{IMAGE_INPUT!r}: {selected[0]!r}}}."
        )
    if table[selected[0]].hasnans:
        raise RejectedError(
            f"The suspect takes an image, and a record has none in {selected[0]!r}."
        )
    return list(table[selected[0]])


def _encode_png_batch(arrays: NDArray[Any]) -> list[bytes]:
    batch = convert_layout(arrays, "channels-last")
    is_16_bit_gray = batch.dtype == np.uint16 and batch.shape[3] == 1
    fits_uint8 = batch.dtype.kind in "iu" and batch.min() >= 0 and batch.max() <= 255
    if batch.shape[3] > MAX_CHANNELS or not (fits_uint8 or is_16_bit_gray):
        raise InvalidInputError(
            f"An image must have at most {MAX_CHANNELS} channels of integers in [0, 255], got "
            f"{batch.shape[3]} of {batch.dtype} from {batch.min()} to {batch.max()}. Wrap the "
            "suspect in a function that converts the records to uint8."
        )
    batch = batch if is_16_bit_gray else batch.astype(np.uint8)
    return [
        _encode_png(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array))
        for array in batch
    ]


def _encode_png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def find_text_columns(records: Records) -> list[str]:
    """Return the names of the text columns. A categorical counts only if it is the sole column."""
    if (table := _to_table(records)) is None:
        return []
    if table.shape[1] == 1:
        table = table.astype(object)
    dtypes = {str(name): pd.api.types.infer_dtype(column) for name, column in table.items()}
    return [name for name, dtype in dtypes.items() if dtype in ("string", "empty")]


def extract_texts(records: Records, inputs: Mapping[str, list[str]]) -> list[str]:
    """Return one text per record, from the only text column or the one that `inputs` selects."""
    return _read_text_cells(records, _select_text_columns(records, inputs, _TEXT_ROLES[:1]))["text"]


def extract_texts_or_pairs(
    records: Records, inputs: Mapping[str, list[str]]
) -> list[dict[str, str]]:
    """Return a dict per record with its "text", and its "text_pair" if it has two texts."""
    cells = _read_text_cells(records, _select_text_columns(records, inputs, _TEXT_ROLES))
    return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


def _to_table(records: Records) -> pd.DataFrame | None:
    return pd.DataFrame(records).rename(columns=str) if getattr(records, "ndim", 0) == 2 else None


def _read_text_cells(records: Records, columns_by_role: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the texts of each role's column. A missing value becomes an empty string."""
    table = pd.DataFrame(records).rename(columns=str)
    return {
        role: ["" if pd.isna(cell) else str(cell) for cell in table[column]]
        for role, column in columns_by_role.items()
    }


def _select_text_columns(
    records: Records, inputs: Mapping[str, list[str]], roles: tuple[str, ...]
) -> dict[str, str]:
    """Map each of `roles` that is used to a column, or raise InvalidInputError if ambiguous."""
    table, candidates = _to_table(records), find_text_columns(records)
    if table is None or not (candidates or inputs):
        raise InvalidInputError(
            "The suspect takes text, and these records have none. Check that the fingerprint is "
            "of the right dataset and columns."
        )
    if inputs:
        check_input_columns(inputs, roles, list(table.columns))
        if "text" not in inputs or any(len(columns) > 1 for columns in inputs.values()):
            raise InvalidInputError(
                "`inputs` must map exactly one column to "
                f"{' and optionally one to '.join(map(repr, roles))}, got {dict(inputs)}. To join "
                "columns into one text, wrap the suspect in a function."
            )
        return {role: inputs[role][0] for role in roles if role in inputs}
    if len(candidates) == table.shape[1] == len(roles) == 2:
        warnings.warn(
            f"The suspect gets {candidates[0]!r} and {candidates[1]!r} as a pair, in that "
            "order. If it was trained otherwise, a guilty model can pass. Specify its inputs, "
            f"as in inputs={dict(zip(roles, candidates, strict=True))}.",
            stacklevel=1,
        )
    elif len(candidates) > 1:
        raise InvalidInputError(
            f"The suspect's text could be any of the columns {candidates}. Select one, as in "
            f"inputs={{'text': {candidates[0]!r}}} on an Endpoint, OnnxFile or "
            "TransformersModel; or "
            f"give a function, as in `lambda rows: model.predict_proba(rows[{candidates[0]!r}])`."
        )
    return dict(zip(roles, candidates, strict=False))


def get_input_converter(model: Any) -> Callable[[Records], Any]:
    """Return the function that converts records to the argument that `model` accepts.

    A scikit-learn model that starts with a text vectorizer gets a list of strings. Any other model
    gets the records with their photos decoded to arrays.
    """
    return partial(extract_texts, inputs={}) if _starts_with_vectorizer(model) else _decode_photos


def to_records(batch: Any) -> Records:
    """Convert a list or Series of texts, or a list of image files or arrays, to records.

    A value that is neither a list nor a Series is returned unchanged.
    """
    if isinstance(batch, pd.Series):
        return batch.to_frame()
    if not isinstance(batch, list):
        return batch
    if all(isinstance(item, bytes) for item in batch):
        return PhotoFiles(batch)
    if all(np.ndim(item) > 1 for item in batch):
        return PhotoFiles([extract_image_files(np.array([item]), {})[0] for item in batch])
    return pd.DataFrame(batch)


def format_input_hint(model_input: Any) -> str:
    """Return an error hint that describes the `model_input` on which a suspect failed."""
    if (
        isinstance(model_input, pd.DataFrame)
        and model_input.shape[1] == 1
        and find_text_columns(model_input)
    ):
        column = model_input.columns[0]
        return (
            f"It was given a DataFrame with the one column {column!r}. If it takes a list of "
            f"texts, pass `lambda rows: model(rows[{column!r}].fillna('').tolist())`."
        )
    if isinstance(model_input, pd.DataFrame) and list(model_input.columns) == _LANGUAGE_COLUMNS:
        return "It was given a list of texts."
    type_description = type(model_input).__name__
    if isinstance(model_input, list) and isinstance(model_input[0], np.ndarray):
        type_description = (
            "list of uint8 arrays of height × width × 3, since the photos differ in size"
        )
    return f"It was given a {type_description}. If it needs another form, wrap it in a function."


def has_answer_per_column(model_input: Any, answers: Any) -> bool:
    """Return whether the suspect appears to have answered once per column instead of per row.

    Code that expects a list of texts and iterates over a DataFrame gets the column names.
    """
    if not (isinstance(model_input, pd.DataFrame) and find_text_columns(model_input)):
        return False
    return bool(length_hint(answers) == model_input.shape[1] != len(model_input))


def _decode_photos(records: Records) -> Any:
    if isinstance(records, PhotoFiles):
        return records.decode_arrays()
    if columns := find_photo_columns(records):
        records = records.copy()
    for name in columns:
        arrays = (
            decode_pixels(cell) if isinstance(cell, bytes) else None for cell in records[name]
        )
        records[name] = np.fromiter(arrays, object)
    return records


def _starts_with_vectorizer(model: Any) -> bool:
    """Return whether the first step of `model` is a scikit-learn text vectorizer.

    Given a DataFrame, such a vectorizer would treat the column names as the texts.
    """
    if hasattr(type(model), "build_analyzer"):
        return getattr(model, "input", None) == "content"
    if not hasattr(type(model), "get_params"):
        return False
    attributes = vars(model) if hasattr(model, "__dict__") else {}
    # These attributes belong to a pipeline, a feature union and an ensemble.
    for name in ("steps", "transformer_list", "estimators"):
        if isinstance(parts := attributes.get(name), list | tuple):
            steps = (part[1] for part in parts if isinstance(part, list | tuple))
            return _starts_with_vectorizer(next(filter(_is_active_step, steps), None))
    return _starts_with_vectorizer(attributes.get("best_estimator_", attributes.get("estimator")))


def _is_active_step(step: Any) -> bool:
    return not isinstance(step, str | None)  # This excludes "passthrough" and "drop".
