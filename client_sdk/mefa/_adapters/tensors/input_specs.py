"""Describe a model's declared inputs, and fit columns, dtypes and shapes to them."""

import base64
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mefa._adapters.interface import RejectedError
from mefa._adapters.options import LAYOUTS, Layout
from mefa._io.decoding import Records
from mefa.errors import InvalidInputError

type Shape = tuple[int | None, ...]  # None denotes an axis of any size.

TEXT_DTYPE = "object"
INTEGRAL_DTYPES = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]

# The keys are NumPy's dtype kinds.
_DTYPES_BY_KIND = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}

MAX_CHANNELS = 4  # The channels are red, green, blue and alpha.
_LAYOUT_CHOICES = " or ".join(f'layout="{layout}"' for layout in LAYOUTS)


@dataclass(frozen=True)
class InputSpec:
    """A model input as the model's metadata declares it."""

    name: str
    # This is a NumPy dtype name. If it is None, the dtype is inferred from the records.
    dtype: str | None = None
    # This includes the batch axis. It is None if even the rank is unknown.
    shape: Shape | None = None
    is_optional: bool = False


def parse_shape(sizes: Iterable[Any] | None) -> Shape | None:
    """Return `sizes` with None for each dynamic axis, or None if the shape is unknown.

    Model formats write a dynamic size as -1, a name or None, and an unknown shape as an empty one.
    """
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in sizes or ())
    return shape or None


def format_shape(shape: Shape) -> str:
    """Format `shape` for an error message, as in "any × 3"."""
    return " × ".join(str(size or "any") for size in shape or (1,))


def assign_input_columns(
    inputs: Sequence[InputSpec], columns: Sequence[str], explicit_columns: Mapping[str, list[str]]
) -> dict[InputSpec, list[str]]:
    """Map each of `inputs` to its columns, by `explicit_columns` or otherwise by name.

    Optional inputs without a column, and columns without an input, are omitted. A sole input gets
    all columns, unless it takes one value and matches a column's name.

    Raises:
        InvalidInputError: An input matches no column or several.
    """
    check_input_columns(explicit_columns, [spec.name for spec in inputs], columns)
    assignments = {
        spec: explicit_columns.get(spec.name) or _find_matching_columns(spec.name, columns)
        for spec in inputs
    }
    assignments = {
        spec: names for spec, names in assignments.items() if names or not spec.is_optional
    }
    if len(assignments) == 1 and not explicit_columns:
        [(sole_input, names)] = assignments.items()
        takes_one_value = sole_input.shape is not None and set(sole_input.shape[1:]) <= {1}
        if not (names and takes_one_value):
            return {sole_input: list(columns)}
    for spec, names in assignments.items():
        if spec.name not in explicit_columns and len(names) != 1:
            problem = f"could be any of the columns {names}" if names else "matches no column"
            raise InvalidInputError(
                f"The model's input {spec.name!r} {problem}. Specify its columns, as in "
                f"inputs={{{spec.name!r}: {(names or columns)[0]!r}}}. Its inputs are "
                f"{[other.name for other in inputs]}, and the columns are {list(columns)}."
            )
    return assignments


def _find_matching_columns(name: str, columns: Sequence[str]) -> list[str]:
    return (
        [name]
        if name in columns
        else [c for c in columns if _normalize_name(c) == _normalize_name(name)]
    )


def _normalize_name(name: str) -> str:
    """Normalize the case and punctuation of `name`.

    Converters turn column names into identifiers: skl2onnx writes "2nd-try" as "_2nd_try".
    """
    return re.sub(r"[\W_]+", "_", name).strip("_").casefold()


def check_input_columns(
    explicit_columns: Mapping[str, list[str]], names: Sequence[str], columns: Sequence[str]
) -> None:
    """Raise InvalidInputError unless `explicit_columns` uses only input `names` and `columns`."""
    for name, input_columns in explicit_columns.items():
        if name not in names:
            raise InvalidInputError(
                f"`inputs` names {name!r}, but the model's inputs are {list(names)}."
            )
        if not input_columns or not set(input_columns) <= set(columns):
            raise InvalidInputError(
                f"`inputs` maps {name!r} to the columns {input_columns}, but the available columns "
                f"are {list(columns)}."
            )


def cast_records(records: Records, input_spec: InputSpec) -> NDArray[Any]:
    """Return `records` as an array of the dtype of `input_spec`, or of an inferred dtype.

    A missing number becomes NaN, and missing text becomes None.

    Raises:
        RejectedError: A value is missing, and the dtype is an integer or Boolean type.
        InvalidInputError: The dtype cannot hold a value.
    """
    if not isinstance(records, pd.DataFrame):
        dtype = input_spec.dtype or _DTYPES_BY_KIND.get(records.dtype.kind, TEXT_DTYPE)
        return _cast_values(records, dtype, input_spec, "the records")
    columns = dict(records.items())
    dtype = input_spec.dtype or _find_common_dtype(
        {_infer_column_dtype(column) for column in columns.values()}
    )
    return np.column_stack(
        [
            _cast_values(column.to_numpy(object), dtype, input_spec, f"the column {name!r}")
            for name, column in columns.items()
        ]
    )


def format_as_text(value: Any) -> str:
    """Return `value` as a string, using base64 for bytes and ISO 8601 for dates and times."""
    if isinstance(value, bytes):  # This is a photo.
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def _to_text_or_bytes(value: Any) -> str | bytes:
    return value if isinstance(value, bytes) else format_as_text(value)


def _infer_column_dtype(column: pd.Series[Any]) -> str:
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if pd.api.types.infer_dtype(values) == "decimal":
        return "float64"
    dtype = _DTYPES_BY_KIND.get(values.dtype.kind, TEXT_DTYPE)
    return "float64" if dtype != TEXT_DTYPE and column.hasnans else dtype


def _find_common_dtype(dtypes: set[str]) -> str:
    return TEXT_DTYPE if TEXT_DTYPE in dtypes else dtypes.pop() if len(dtypes) == 1 else "float64"


def _cast_values(
    values: NDArray[Any], dtype: str, input_spec: InputSpec, source: str
) -> NDArray[Any]:
    missing = pd.isna(values)
    if dtype == TEXT_DTYPE:
        texts: NDArray[Any] = np.frompyfunc(_to_text_or_bytes, 1, 1)(values)
        texts[missing] = None
        return texts
    error_prefix = f"The model's input {input_spec.name!r} takes {dtype}"
    is_float = np.dtype(dtype).kind == "f"
    if missing.any() and not is_float:
        raise RejectedError(f"{error_prefix}, which cannot hold a missing value of {source}.")
    try:
        with np.errstate(all="ignore"):  # Lossy casts are detected below.
            numbers = (np.where(missing, np.nan, values) if missing.any() else values).astype(dtype)
        if not is_float and (changed := numbers != values.astype(float)).any():
            raise ValueError(f"it would change {values[changed][0]}")
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(
            f"{error_prefix}, which cannot hold {source} ({error}). Wrap the model in a function "
            "that encodes records as in training."
        ) from None
    return numbers


def fit_to_shape(
    batch: NDArray[Any], expected_shape: Shape | None, layout: Layout | None
) -> NDArray[Any]:
    """Fit `batch` to a model's input shape by moving axes, never by relabelling them.

    Args:
        batch: The records, along the first axis.
        expected_shape: The shape of one record, if the model declares it.
        layout: The position of the model's channel axis, if it is known.

    Raises:
        InvalidInputError: The records do not fit `expected_shape`, or fit it in several ways.
    """
    if batch.ndim == 2:
        return _unflatten_rows(batch, expected_shape, layout)
    shape = batch.shape[1:]
    # A series is time × channel, not a grayscale image.
    is_series = len(shape) == len(expected_shape or ()) == 2
    if layout is not None:
        batch = convert_layout(batch, layout, is_series)
    if expected_shape is None:
        return batch
    if len(expected_shape) == 1 and expected_shape[0] in (None, math.prod(shape)):
        if layout is None and _is_color_image(shape):
            _warn_assumed_layout("The model takes flat rows", _infer_layout(shape))
        return batch.reshape(len(batch), -1)
    candidates = _list_reshapes(batch, expected_shape)
    if layout is None and (is_series or len(shape) > 2):
        transposed = _list_reshapes(
            convert_layout(batch, _get_opposite_layout(shape, is_series), is_series), expected_shape
        )
        if _is_image(shape) and len(expected_shape) == 3:
            # With one channel, transposing changes only the shape.
            known_shapes = (
                [] if _is_color_image(shape) else [candidate.shape for candidate in candidates]
            )
            candidates += [
                candidate for candidate in transposed if candidate.shape not in known_shapes
            ]
        else:  # A square or a cube fits either way, which is no reason to transpose it.
            candidates = candidates or transposed
    if len(candidates) > 1:
        raise InvalidInputError(
            f"The model takes records of shape {format_shape(expected_shape)}, so the channel axis "
            f"is ambiguous for a record of shape {format_shape(shape)}. Pass {_LAYOUT_CHOICES}."
        )
    if not candidates:
        raise _build_shape_error(batch.shape[1:], expected_shape)
    return candidates[0]


def convert_layout(batch: NDArray[Any], layout: Layout, is_series: bool = False) -> NDArray[Any]:
    """Move each record's channel axis to the end that `layout` names.

    A grayscale image gains a channel axis. If `is_series`, a two-dimensional record is instead
    treated as time × channel.
    """
    channel_axis = 1 if layout == "channels-first" else -1
    if batch.ndim == 3:
        return (
            np.moveaxis(batch, -1, channel_axis)
            if is_series
            else np.expand_dims(batch, channel_axis)
        )
    return np.moveaxis(
        batch, 1 if _infer_layout(batch.shape[1:]) == "channels-first" else -1, channel_axis
    )


def _unflatten_rows(
    rows: NDArray[Any], expected_shape: Shape | None, layout: Layout | None
) -> NDArray[Any]:
    """Reshape flat `rows` to `expected_shape`. `layout` is the pixel order within a row."""
    sizes = [size for size in expected_shape or () if size]
    is_exact_fit = len(sizes) == len(expected_shape or ()) and math.prod(sizes) == rows.shape[1]
    if is_exact_fit and _is_color_image(sizes):
        model_layout = _infer_layout(sizes)
        if layout is None:
            _warn_assumed_layout(
                "The model takes images, but the records are flat rows", model_layout
            )
        elif layout != model_layout:
            record_shape = convert_layout(np.empty((0, *sizes)), layout).shape[1:]
            return convert_layout(rows.reshape(len(rows), *record_shape), model_layout)
    if expected_shape is None:
        return rows
    if is_exact_fit:
        return rows.reshape(len(rows), *sizes)
    if not (shapes := _find_matching_shapes(rows.shape[1:], expected_shape)):
        raise _build_shape_error(rows.shape[1:], expected_shape)
    if len(shapes) > 1:
        raise InvalidInputError(
            f"The model takes records of {format_shape(expected_shape)}, which a row could fill as "
            f"{' or '.join(map(format_shape, shapes))}. Wrap it in a function that reshapes them."
        )
    return rows.reshape(len(rows), *shapes[0])


def _list_reshapes(batch: NDArray[Any], expected_shape: Shape) -> list[NDArray[Any]]:
    return [
        batch.reshape(len(batch), *candidate)
        for candidate in _find_matching_shapes(batch.shape[1:], expected_shape)
    ]


def _find_matching_shapes(shape: tuple[int, ...], expected_shape: Shape) -> list[tuple[int, ...]]:
    """Return the shapes that match `expected_shape` and equal `shape` up to axes of size 1."""
    if _matches_shape(shape, expected_shape):
        return [shape]
    sizes, axes = [size for size in shape if size > 1], range(len(expected_shape))
    assignments = (
        dict(zip(p, sizes, strict=True)) for p in itertools.combinations(axes, len(sizes))
    )
    shapes = {tuple(assignment.get(axis, 1) for axis in axes) for assignment in assignments}
    return sorted(candidate for candidate in shapes if _matches_shape(candidate, expected_shape))


def _matches_shape(shape: tuple[int, ...], expected_shape: Shape) -> bool:
    return len(shape) == len(expected_shape) and all(
        expected in (None, actual) for actual, expected in zip(shape, expected_shape, strict=True)
    )


def _infer_layout(shape: Sequence[int]) -> Layout:
    """Infer the layout of a record of `shape`.

    The channel axis is the shorter of the first and last axes, unless that is one side of a square.
    """
    is_first = shape[0] < shape[-1] and shape[0] != shape[1]
    return "channels-first" if is_first else "channels-last"


def _get_opposite_layout(shape: Sequence[int], is_series: bool) -> Layout:
    is_last = is_series or _infer_layout(shape) == "channels-last"
    return "channels-first" if is_last else "channels-last"


def _is_image(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and min(shape[0], shape[-1]) <= MAX_CHANNELS


def _is_color_image(shape: Sequence[int]) -> bool:
    return _is_image(shape) and min(shape) > 1


def _warn_assumed_layout(cause: str, assumed: Layout) -> None:
    warnings.warn(
        f"{cause}, and the order of the pixels in a row is unknown. It is assumed to be {assumed}; "
        f"if it is not, a guilty model can pass. Pass {_LAYOUT_CHOICES}.",
        stacklevel=1,
    )


def _build_shape_error(shape: Shape, expected_shape: Shape) -> InvalidInputError:
    return InvalidInputError(
        f"The model takes records of {format_shape(expected_shape)}, got {format_shape(shape)}. "
        "Select its columns with `inputs`, or wrap it in a function that preprocesses records as "
        "in training."
    )
