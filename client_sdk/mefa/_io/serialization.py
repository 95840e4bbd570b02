"""Serializes in-memory tables and (x, y) pairs to file formats that the server reads."""

import io
import json
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mefa._common.conventions import MULTI_LABEL_HINT, format_multi_label_error
from mefa.errors import InvalidInputError
from mefa.v1 import datasets_pb2 as pb

_COLLECTION_TYPES = (list, tuple, set, np.ndarray)

# The server rejects a much higher ratio as a decompression bomb. LZ4 never exceeds this one.
_MAX_COMPRESSION_RATIO = 255

_MAX_CATEGORIES = 100  # a longer list could reveal controls, so it is not stored

SerializedData = tuple[pb.FileFormat.ValueType, bytes, str | int | None]


def convert_to_array(values: Any) -> NDArray[Any]:
    """Convert an array-like, a sparse matrix, or torch tensors on any device to a NumPy array."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [convert_to_array(value) for value in values]
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        is_narrow = str(values.dtype).startswith(("torch.bfloat16", "torch.float8"))
        values = values.float() if is_narrow else values  # NumPy lacks those types
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def convert_features(x: Any) -> NDArray[Any]:
    """Convert `x` to an array, or raise `InvalidInputError`."""
    try:
        return convert_to_array(x)
    except ValueError:
        raise InvalidInputError(
            "The records of x differ in shape. Give them all the same one."
        ) from None
    except (TypeError, RuntimeError) as error:
        raise InvalidInputError(f"x cannot be read as an array: {error}") from None


def convert_labels(y: Any, x_shape: tuple[int, ...]) -> NDArray[Any]:
    """Convert `y` to an array with one label per record of `x_shape`, or raise an input error."""
    multi_label_error = InvalidInputError(f"y holds a list for each record. {MULTI_LABEL_HINT}")
    try:
        labels = convert_to_array(y)
    except ValueError:
        raise multi_label_error from None
    except (TypeError, RuntimeError) as error:
        raise InvalidInputError(f"y cannot be read as an array: {error}") from None
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim not in (1, 2) or x_shape[:1] != labels.shape[:1]:
        raise InvalidInputError(
            f"x of shape {x_shape} does not match y of shape {labels.shape}. Give one label per "
            "record."
        )
    if labels.ndim == 2:
        raise InvalidInputError(format_multi_label_error(labels))
    if labels.dtype == object and any(isinstance(value, _COLLECTION_TYPES) for value in labels):
        raise multi_label_error
    return labels


def check_same_order(x: pd.DataFrame, y: Any) -> None:
    """Raise `InvalidInputError` if `x` and `y` have the same index in different orders."""
    if (
        isinstance(y, pd.Series)
        and not x.index.equals(y.index)
        and x.index.isin(y.index).all()
        and len(x) == len(y)
    ):
        raise InvalidInputError(
            "x and y have the same index in different orders. Pass y.loc[x.index] to pair them by "
            "index, or y.to_numpy() to pair them by position."
        )


def create_labelled_frame(x: Any, labels: NDArray[Any], name: Any) -> tuple[pd.DataFrame, str]:
    """Return `x` as a DataFrame with `labels` appended, and the name of the label column.

    If all column names are integers, the next integer is used in place of `name`.
    """
    frame = pd.DataFrame(x).infer_objects()
    _check_column_name_unused(name, frame.columns)
    if all(isinstance(column, int) for column in frame.columns):
        name = max(map(int, frame.columns), default=-1) + 1
    frame.insert(frame.shape[1], name, labels)
    return frame, str(name)


def create_labelled_table(x: pa.Table, y: Any, name: str) -> pa.Table:
    """Return `x` with the labels `y` appended as the column `name`."""
    _check_column_name_unused(name, x.column_names)
    labels = convert_labels(y, x.shape)
    # Conversion through NumPy would turn integers with nulls into floats.
    is_arrow = hasattr(y, "__arrow_c_stream__") and hasattr(y, "dtype") and not hasattr(y, "iloc")
    try:
        column = pa.chunked_array(
            y if is_arrow else [pa.array(format_interval_labels(labels), from_pandas=True)]
        )
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InvalidInputError(f"y cannot be stored ({error}). Give it one plain type.") from None
    return x.append_column(name, column)


def format_interval_labels(labels: NDArray[Any]) -> NDArray[Any]:
    """Return `labels` with each pandas interval converted to a string."""
    if labels.dtype != object:
        return labels
    return np.array(
        [str(value) if isinstance(value, pd.Interval) else value for value in labels], object
    )


def _check_column_name_unused(name: Any, columns: Any) -> None:
    if name in columns:
        raise InvalidInputError(f"x already has a column {name!r}. Drop it, or pass x alone.")


def is_arrow_table(data: Any) -> bool:
    """Return whether `data` has Arrow's stream interface and is a table, not a single column."""
    is_column = isinstance(data, pa.ChunkedArray) or hasattr(type(data), "dtype")
    return hasattr(data, "__arrow_c_stream__") and not is_column


def read_arrow_table(data: Any) -> pa.Table:
    """Read a table of Polars, DuckDB or any library with Arrow's stream interface."""
    try:
        return pa.RecordBatchReader.from_stream(data).read_all()
    except Exception as error:  # error types vary by library, and a lazy query runs here
        raise InvalidInputError(
            f"The {type(data).__name__} cannot be read as a table"
            f"{_describe_unreadable_column(data)}: {error}"
        ) from None


def _describe_unreadable_column(data: Any) -> str:
    """Return a clause that names the first unreadable column of `data`, or "".

    Arrow's error names an unsupported type, such as Polars' Int128, but not the column.
    """
    names = list(getattr(data, "columns", ())) if hasattr(data, "select") else []
    unreadable_names = [name for name in names if not _is_readable(data, name)]
    return (
        f", because of column {unreadable_names[0]!r}"
        if 0 < len(unreadable_names) < len(names)
        else ""
    )


def _is_readable(data: Any, name: str) -> bool:
    try:
        pa.RecordBatchReader.from_stream(data.select(name)).read_all()
    except Exception:
        return False
    return True


def serialize_feather(table: pa.Table) -> bytes:
    """Serialize `table` as a compressed Arrow IPC stream.

    The IPC file format cannot hold batches that have different dictionaries.
    """
    compressed = _write_ipc_stream(table, "zstd")
    return (
        compressed
        if table.nbytes < _MAX_COMPRESSION_RATIO * len(compressed)
        else _write_ipc_stream(table, "lz4")
    )


def _write_ipc_stream(table: pa.Table, compression: str) -> bytes:
    file, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(file, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(file.getvalue())


def format_interval_columns(frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """Convert the interval columns of `frame` to their CSV representation, such as "(0, 18]".

    Returns:
        The converted copy, and the dtype name of each converted column.
    """
    frame, dtype_names = frame.copy(deep=False), {}
    for index, (name, column) in enumerate(list(frame.items())):
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        dtype = column.cat.categories.dtype if is_categorical else column.dtype
        if isinstance(dtype, pd.IntervalDtype):
            text = column.astype("category").cat.rename_categories(str)
            frame.isetitem(index, (text if is_categorical else text.astype(object)).array)
            dtype_names[str(name)] = str(dtype)
    return frame, dtype_names


def parse_intervals(text: pd.Series[Any], dtype_name: str) -> pd.Series[Any]:
    """Parse `text` to intervals of dtype `dtype_name`, or return it unchanged if that fails."""
    # Parsing can fail if the column changed after an earlier release, or controls have other text.
    with suppress(ValueError, TypeError, AttributeError):
        dtype: Any = pd.api.types.pandas_dtype(dtype_name)
        categorical: Any = text.astype("category").cat
        bounds = [category[1:-1].split(", ") for category in categorical.categories]
        left, right = (
            pd.Index(side, dtype=object).astype(dtype.subtype) for side in zip(*bounds, strict=True)
        )
        intervals = pd.IntervalIndex.from_arrays(left, right, dtype.closed)
        if isinstance(text.dtype, pd.CategoricalDtype):
            return pd.Series(categorical.rename_categories(intervals))
        return pd.Series(
            intervals.array.take(categorical.codes.to_numpy(), allow_fill=True), text.index
        )
    return text


def serialize_data(data: Any, label: Any) -> SerializedData:
    """Serialize a table or an `(x, y)` pair for upload.

    Returns:
        The file format, the file contents, and the name or position of the label column.

    Raises:
        InvalidInputError: `data` has an unsupported type, or values that cannot be stored.
    """
    if isinstance(data, pd.DataFrame):
        is_name = label is not None and label in data.columns
        return pb.FILE_FORMAT_PARQUET, _serialize_parquet(data), str(label) if is_name else label
    if is_arrow_table(data):
        return pb.FILE_FORMAT_FEATHER, serialize_feather(read_arrow_table(data)), label
    pair = getattr(data, "tensors", data)  # torch's TensorDataset
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        hint = " Call its collect() first." if hasattr(data, "collect") else ""
        raise InvalidInputError(
            "The data must be a path, a table of pandas, Polars, DuckDB or Arrow, or an (x, y) "
            f"pair, got {type(data).__name__}.{hint}"
        )
    return _serialize_pair(pair[0], pair[1], label or getattr(pair[1], "name", None) or "label")


def _serialize_pair(x: Any, y: Any, name: Any) -> SerializedData:
    is_frame = isinstance(x, pd.DataFrame)
    if is_frame:
        check_same_order(x, y)
    elif is_arrow_table(x):
        table = create_labelled_table(read_arrow_table(x), y, str(name))
        return pb.FILE_FORMAT_FEATHER, serialize_feather(table), str(name)
    else:
        x = convert_features(x)
    y = convert_labels(y, x.shape)
    if is_frame or (x.ndim == 2 and x.dtype.kind not in "biuf"):
        frame, name = create_labelled_frame(x, y, name)
        return pb.FILE_FORMAT_PARQUET, _serialize_parquet(frame, as_array=not is_frame), name
    if y.dtype == object and not pd.isna(y).any():
        y = np.array(format_interval_labels(y).tolist())
    for array_name, values in (("x", x), ("y", y)):
        if values.dtype == object:
            raise InvalidInputError(
                f"{array_name} contains missing values or Python objects. Pass a DataFrame instead."
            )
    buffer = io.BytesIO()
    np.savez(buffer, x=x, y=y)
    return pb.FILE_FORMAT_NPZ, buffer.getvalue(), None


def _serialize_parquet(frame: pd.DataFrame, *, as_array: bool = False) -> bytes:
    # Parquet preserves only string categories, so the others are stored in the schema metadata.
    categories = {
        str(name): [dtype.categories.tolist(), dtype.ordered]
        for name, dtype in frame.dtypes.items()
        if isinstance(dtype, pd.CategoricalDtype)
        and dtype.categories.dtype.kind in "biuf"
        and len(dtype.categories) <= _MAX_CATEGORIES
    }
    metadata = {"mefa_categories": json.dumps(categories), "mefa_array": "1" * as_array}
    frame, intervals = format_interval_columns(frame)
    metadata |= {"mefa_intervals": json.dumps(intervals)} if intervals else {}
    buffer = io.BytesIO()
    try:
        table = pa.Table.from_pandas(frame)
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | metadata), buffer)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise InvalidInputError(
            f"{_find_invalid_column(frame)} cannot be stored "
            f"({'; '.join(map(str, error.args))}). Give each column its own name and one "
            "plain type, for example with .astype(str)."
        ) from None
    return buffer.getvalue()


def _find_invalid_column(frame: pd.DataFrame) -> str:
    """Name the first column that cannot be stored, which only some of Arrow's errors do."""
    for name, column in frame.items():
        try:
            pq.write_table(pa.table({"column": pa.Array.from_pandas(column)}), io.BytesIO())
        except pa.ArrowException, ValueError, TypeError, OverflowError:
            return f"Column {name!r}"
    return "The DataFrame"
