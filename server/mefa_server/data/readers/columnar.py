"""Reads Arrow IPC (Feather) and Parquet data, and normalizes their column types."""

import io
import json
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PurePosixPath
from urllib.parse import unquote
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mefa._common.conventions import MULTI_LABEL_HINT, fold_name
from mefa._common.decompression import list_data_files
from mefa_server.data import record_kinds
from mefa_server.data.cells import check_unique_names, infer_column_types
from mefa_server.data.readers.base import (
    FileContents,
    ReadOptions,
    SizeCounter,
    check_column_count,
    check_unpacked_size,
)
from mefa_server.data.table import (
    clear_pandas_types,
    decode_dictionary,
    drop_unnamed_index,
    format_values,
    get_value_type,
    materialize_range_index,
)
from mefa_server.errors import InvalidInputError

_DAY_MICROSECONDS = 86_400 * 10**6
# Each constant is the binary layout of one value, and the number of nanoseconds per tick.
_ARROW_INTERVAL_LAYOUT = np.dtype([("months", "<i4"), ("days", "<i4"), ("ticks", "<i8")]), 1
_PARQUET_INTERVAL_LAYOUT = np.dtype([("months", "<u4"), ("days", "<u4"), ("ticks", "<u4")]), 10**6
_MAX_DAYS = 10**8  # a bound that keeps microseconds within int64

_EXTENSION_NAME, _EXTENSION_SETTINGS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_NON_VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

_IPC_FILE_MAGIC = b"ARROW1"
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_VIEW_WORDS = 4  # 32-bit words per view, of which the first is the cell's length

_SIZE_CHECK_BATCH_ROWS = 2**11  # decoded at a time to measure text

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# In these table formats, only the log says which Parquet files are current.
_TRANSACTION_LOG_PATTERNS = {
    "a Delta Lake": r"(^|/)_delta_log/",
    "an Iceberg": r"(^|/)metadata/.*\.metadata\.json$",
    "a Hudi": r"(^|/)\.hoodie/",
}


def _format_pandas_intervals(
    endpoints: pa.ChunkedArray, settings: bytes
) -> tuple[pa.ChunkedArray, str]:
    """Return pandas intervals as text, and the name of their dtype.

    The text is what pandas writes in a CSV file, such as "(0, 18]".
    """
    import pandas as pd  # only such a column needs it

    array = endpoints.combine_chunks()
    is_categorical = pa.types.is_dictionary(array.type)
    pairs = array.dictionary if is_categorical else array
    left, right = (side.to_pandas() for side in pairs.drop_null().flatten())
    intervals = pd.IntervalIndex.from_arrays(left, right, json.loads(settings)["closed"])
    is_valid = pairs.is_valid().to_numpy(zero_copy_only=False)
    indices = pa.array(is_valid.cumsum() - 1, mask=~is_valid)
    text = pa.array(map(str, intervals), pa.large_string()).take(indices)
    if is_categorical:
        text = pa.DictionaryArray.from_arrays(array.indices, text, ordered=array.type.ordered)
    return pa.chunked_array([text]), str(intervals.dtype)


def _convert_sql_intervals(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert the SQL intervals of the column `name` to microsecond durations.

    Raises:
        InvalidInputError: An interval has months, a fraction of a microsecond, or too many days.
    """
    array = column.combine_chunks()
    layout, nanoseconds_per_tick = (
        _ARROW_INTERVAL_LAYOUT if pa.types.is_interval(array.type) else _PARQUET_INTERVAL_LAYOUT
    )
    is_missing = array.is_null().to_numpy(zero_copy_only=False)
    parts = np.frombuffer(array.buffers()[1], layout, array.offset + len(array))[array.offset :]
    months, days, ticks = (
        np.where(is_missing, 0, parts[unit].astype(np.int64))
        for unit in ("months", "days", "ticks")
    )
    microseconds, nanoseconds = np.divmod(ticks * nanoseconds_per_tick, 1_000)
    if months.any() or nanoseconds.any() or (np.abs(days) > _MAX_DAYS).any():
        raise InvalidInputError(
            f"Column {name!r} holds intervals with months or years, which have no fixed length, "
            "or with nanoseconds. Convert it to a number, such as days or seconds."
        )
    durations = pa.array(
        days * _DAY_MICROSECONDS + microseconds, pa.duration("us"), mask=is_missing
    )
    return pa.chunked_array([durations])


def check_flat_schema(schema: pa.Schema, options: ReadOptions) -> None:
    """Raise `InvalidInputError` for duplicate names, or nested columns without conversations."""
    check_unique_names(schema.names)
    nested = next(filter(_is_nested, schema), None)
    if nested is not None and not any(
        record_kinds.is_conversation_type(field.type) for field in schema
    ):
        raise make_nested_column_error(nested.name, schema.names, options)


def _is_nested(field: pa.Field) -> bool:
    stored = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    stored = getattr(stored, "storage_type", stored)
    return bool(stored.num_fields) and _get_extension(field)[0] != b"pandas.interval"


def make_nested_column_error(
    name: str, names: list[str], options: ReadOptions
) -> InvalidInputError:
    """Return the error for the nested column `name`, with specific advice if it is the label."""
    index, label = names.index(name), options.label
    if label in (index, index - len(names)) or (
        isinstance(label, str) and fold_name(label) == fold_name(name)
    ):
        return InvalidInputError(
            f"The label column {name!r} holds lists or structures. {MULTI_LABEL_HINT}"
        )
    return InvalidInputError(
        f"Column {name!r} holds lists or structures. Put each value in a separate column, or "
        "pass the records as arrays."
    )


def normalize_column_types(arrow: pa.Table, sql_intervals: Collection[str] = ()) -> pa.Table:
    """Return `arrow` with each column converted to a supported type.

    `sql_intervals` names the Parquet columns of type INTERVAL, which Arrow reads as bytes.
    """
    arrow.validate(full=True)
    fields, columns, converted_names, interval_dtypes = list(arrow.schema), arrow.columns, [], {}
    for index, (field, column) in enumerate(zip(fields, columns, strict=True)):
        extension, settings = _get_extension(field)
        if _is_nested(field):
            columns[index] = record_kinds.encode_nested_column(field.name, column)
            fields[index] = record_kinds.make_json_field(field.name)
            converted_names.append(field.name)
            continue
        if record_kinds.is_json_field(field) and field.type == pa.large_string():  # as in a release
            cells = [cell and json.loads(cell) for cell in column.to_pylist()]
            columns[index] = record_kinds.encode_json_cells(field.name, cells)
            continue
        if extension == b"pandas.interval":
            column, interval_dtypes[field.name] = _format_pandas_intervals(
                _get_storage(column), settings
            )
        elif extension == b"arrow.uuid":
            column = _format_uuids(_get_storage(column))
        elif extension == b"arrow.json":
            column = _get_storage(column).cast(pa.large_string())
        elif extension == b"arrow.bool8":
            column = _get_storage(column).cast(pa.bool_())
        elif extension:
            # Other extensions, such as pandas periods, keep the metadata that defines their values.
            if pa.types.is_string_view(field.type) or pa.types.is_binary_view(field.type):
                columns[index] = column.cast(_NON_VIEW_TYPES[field.type])
                fields[index] = field.with_type(columns[index].type)
            continue
        elif field.name in sql_intervals or pa.types.is_interval(field.type):
            column = _convert_sql_intervals(field.name, column)
        elif pa.types.is_dictionary(field.type):
            column = _normalize_dictionary(field, column)
        columns[index] = _cast_to_parquet_type(field.name, column)
        converted_names += [field.name] if extension else []
        # The metadata is dropped: Polars lists an enum's values there, which could reveal controls.
        fields[index] = pa.field(field.name, columns[index].type)
    metadata = arrow.schema.metadata
    if interval_dtypes:  # for the SDK, which restores them as pandas intervals
        metadata = (metadata or {}) | {b"mefa_intervals": json.dumps(interval_dtypes)}
    arrow = pa.table(columns, schema=pa.schema(fields, metadata))
    return materialize_range_index(clear_pandas_types(arrow, converted_names))


def _get_extension(field: pa.Field) -> tuple[bytes, bytes]:
    """Return the name and serialized settings of the field's extension type, or empty bytes.

    Arrow leaves them in the field's metadata if the type is not registered.
    """
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name.encode(), field.type.__arrow_ext_serialize__()
    if isinstance(field.type, pa.BaseExtensionType):
        return field.type.extension_name.encode(), b""
    metadata = field.metadata or {}
    return metadata.get(_EXTENSION_NAME, b""), metadata.get(_EXTENSION_SETTINGS, b"")


def _get_storage(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)


def _format_uuids(column: pa.ChunkedArray) -> pa.ChunkedArray:
    texts = [raw and str(UUID(bytes=raw)) for raw in column.to_pylist()]
    return pa.chunked_array([texts], pa.large_string())


def _normalize_dictionary(field: pa.Field, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` with one dictionary for all chunks, as the dictionary size limit assumes."""
    data_type = field.type
    values = _NON_VIEW_TYPES.get(data_type.value_type, data_type.value_type)
    column = column.cast(pa.dictionary(pa.int32(), values, data_type.ordered))
    if get_value_type(values) == "TEXT" and not pa.types.is_null(values):  # later steps decode it
        sizes = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
        check_unpacked_size(sum(pc.sum(lengths, min_count=0).as_py() for lengths in sizes))
    is_from_polars = any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or {})
    if not is_from_polars and not any(chunk.dictionary.null_count for chunk in column.chunks):
        return column.unify_dictionaries()
    # Polars lists categories in order of appearance, which leaks information on withheld rows.
    cells = decode_dictionary(column).combine_chunks()
    used = pc.unique(cells).drop_null().sort()
    return pa.chunked_array([pa.DictionaryArray.from_arrays(pc.index_in(cells, used), used)])


def _cast_to_parquet_type(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to a type that round-trips through Parquet, as releases and evidence need."""
    data_type = _NON_VIEW_TYPES.get(column.type, column.type)
    if pa.types.is_decimal(data_type) and data_type.bit_width < 128:
        data_type = pa.decimal128(data_type.precision, data_type.scale)
    try:
        return column.cast(_get_round_trip_type(data_type))
    except pa.ArrowException:
        raise InvalidInputError(
            f"Column {name!r} is of type {column.type}, which is not supported. Convert it to "
            "text or numbers."
        ) from None


@lru_cache
def _get_round_trip_type(data_type: pa.DataType) -> pa.DataType:
    pq.write_table(pa.schema([("column", data_type)]).empty_table(), file := io.BytesIO())
    return pq.read_schema(file).field(0).type


def read_feather(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    """Read an Arrow IPC file or stream, and check the size limits after each batch.

    Arrow decompresses a batch without exposing its size first, so only the sandbox's memory limit
    bounds a single batch.
    """
    schema, batch_iterator = _open_ipc(data)
    check_flat_schema(schema, options)
    counter, batches = SizeCounter(), []
    for batch in batch_iterator:
        batch.validate()
        # Batches share their dictionaries, so those are counted only in the table's total.
        arrays = (getattr(column, "indices", column) for column in batch.columns)
        counter.add(
            byte_count=sum(array.get_total_buffer_size() for array in arrays),
            cell_count=len(batch) * len(schema),
        )
        batches.append(batch)
    arrow = pa.Table.from_batches(batches, schema)
    check_unpacked_size(arrow.get_total_buffer_size())
    check_unpacked_size(
        sum(_count_view_bytes(chunk) for column in arrow.columns for chunk in column.chunks)
    )
    return FileContents(normalize_column_types(arrow))


def _open_ipc(data: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema of an IPC file or stream, and an iterator that reads its batches."""
    if data.read_at(len(_IPC_FILE_MAGIC), 0) == _IPC_FILE_MAGIC:
        file = pa.ipc.open_file(data)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    stream = pa.ipc.open_stream(data.get_stream(0, data.size()))
    return stream.schema, iter(stream)


def _count_view_bytes(cells: pa.Array) -> int:
    """Return the total length of a view array's cells.

    Many views can point at one string, and each becomes a separate copy when it is cast.
    """
    cells = getattr(cells, "dictionary", getattr(cells, "storage", cells))
    if cells.type not in _VIEW_TYPES or not len(cells):
        return 0
    words = np.frombuffer(cells.buffers()[1], "<u4", _VIEW_WORDS * (cells.offset + len(cells)))
    lengths = words[_VIEW_WORDS * cells.offset :: _VIEW_WORDS]
    return int(lengths[cells.is_valid().to_numpy(zero_copy_only=False)].sum(dtype=np.int64))


def read_parquet(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    """Read a Parquet file, after checking its size."""
    _check_parquet_size(data, options, SizeCounter())
    arrow = _read_parquet_table(data)
    pa.default_memory_pool().release_unused()  # frees the buffers used for decoding
    return FileContents(arrow)


def _check_parquet_size(data: pa.NativeFile, options: ReadOptions, counter: SizeCounter) -> None:
    """Add the file's uncompressed size to `counter`, and check its schema for nested columns."""
    file = _open_parquet(data)
    metadata = file.metadata
    declared_bytes = sum(
        metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)
    )
    counter.add(byte_count=declared_bytes, cell_count=metadata.num_rows * metadata.num_columns)
    check_flat_schema(file.schema_arrow, options)
    # A repeated text is stored once, so only decoding reveals its size in memory.
    text_columns = [column.path for column in file.schema if column.physical_type == "BYTE_ARRAY"]
    for batch in (
        file.iter_batches(_SIZE_CHECK_BATCH_ROWS, columns=text_columns, use_threads=False)
        if text_columns
        else []
    ):
        size = sum(
            array.nbytes for array in batch.columns if not pa.types.is_dictionary(array.type)
        )
        counter.add(byte_count=size - declared_bytes)
        declared_bytes = max(declared_bytes - size, 0)


def _read_parquet_table(data: pa.NativeFile) -> pa.Table:
    """Read a file that has passed `_check_parquet_size`, and normalize its column types."""
    file = _open_parquet(data)
    sql_intervals = [column.name for column in file.schema if column.converted_type == "INTERVAL"]
    return normalize_column_types(file.read(), sql_intervals)


def _open_parquet(data: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(data, buffer_size=2**20, pre_buffer=False)


def read_parquet_directory(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    """Read a zipped directory of Parquet files as one table, including its partition columns."""
    with zipfile.ZipFile(data) as archive:
        _reject_transactional_table(archive.namelist())
        entries = sorted(list_data_files(archive), key=lambda entry: entry.filename)
        parts, counter = {}, SizeCounter()
        for entry in entries:
            with _add_path_to_errors(entry.filename), archive.open(entry) as file:
                contents = pa.BufferReader(file.read(entry.file_size))
                _check_parquet_size(contents, options, counter)
                part = drop_unnamed_index(_read_parquet_table(contents))
            if len(part):  # an empty part may have other types, or no columns
                counter.add(cell_count=len(part) * len(_parse_partition(entry.filename)))
                parts[entry.filename] = part
    if not parts:
        raise InvalidInputError("The directory holds no records.")
    _check_same_columns(parts)
    return FileContents(
        _append_partition_columns(_concat_parts(parts), parts),
        _collect_directory_notes(list(parts)),
    )


def _reject_transactional_table(paths: list[str]) -> None:
    for kind, pattern in _TRANSACTION_LOG_PATTERNS.items():
        if any(map(re.compile(pattern).search, paths)):
            raise InvalidInputError(
                f"The directory is {kind} table, which is not read: its files also hold rows that "
                "were deleted or replaced. Load it with Polars or DuckDB, and pass the result."
            )


@contextmanager
def _add_path_to_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, pa.ArrowException, OSError) as error:
        raise InvalidInputError(f"Its file {path!r} cannot be read. {str(error)[:300]}") from None


def _parse_partition(path: str) -> dict[str, str]:
    pairs = (
        directory.split("=", 1)
        for directory in PurePosixPath(path).parent.parts
        if "=" in directory
    )
    return {
        unquote(name): "" if value == _NULL_PARTITION else unquote(value) for name, value in pairs
    }


def _check_same_columns(parts: dict[str, pa.Table]) -> None:
    """Raise `InvalidInputError` if the files differ in their columns or partition names.

    Another table, or a release, can easily be left in the same directory.
    """
    first = next(iter(parts))
    for path, part in parts.items():
        mismatched = set(part.column_names) ^ set(parts[first].column_names)
        if mismatched := mismatched | (
            _parse_partition(path).keys() ^ _parse_partition(first).keys()
        ):
            raise InvalidInputError(
                f"Its files {first!r} and {path!r} differ in the columns "
                f"{format_values(sorted(mismatched))}. A directory must hold the parts of one "
                "table, and no other Parquet file."
            )


def _concat_parts(parts: dict[str, pa.Table]) -> pa.Table:
    first = next(iter(parts.values()))
    types = {
        name: {part.field(name).type for part in parts.values()} for name in first.column_names
    }
    mixed_type_names = [name for name in types if len(types[name]) > 1]
    columns = [
        _promote_column(name, parts)
        if name in mixed_type_names
        else pa.chunked_array([chunk for part in parts.values() for chunk in part[name].chunks])
        for name in types
    ]
    fields = [
        field.with_type(column.type) for field, column in zip(first.schema, columns, strict=True)
    ]
    arrow = pa.table(columns, schema=pa.schema(fields, first.schema.metadata))
    return clear_pandas_types(arrow.unify_dictionaries(), mixed_type_names)


def _promote_column(name: str, parts: dict[str, pa.Table]) -> pa.ChunkedArray:
    """Concatenate the column `name` of all `parts` in a common type.

    A part with a null may have floats instead of integers, and an all-null part may have any type.
    """
    columns = {path: decode_dictionary(part[name]) for path, part in parts.items()}
    path_by_type = {
        column.type: path for path, column in columns.items() if column.null_count < len(column)
    }
    tables = [
        pa.table({name: column if column.type in path_by_type else pa.nulls(len(column))})
        for column in columns.values()
    ]
    try:
        return pa.concat_tables(tables, promote_options="permissive")[name]
    except pa.ArrowException:
        description = ", and ".join(
            f"{data_type} in {path!r}" for data_type, path in path_by_type.items()
        )
        raise InvalidInputError(
            f"Column {name!r} is {description}. Save it with one type."
        ) from None


def _append_partition_columns(arrow: pa.Table, parts: dict[str, pa.Table]) -> pa.Table:
    """Append a column for each partition name.

    Types are inferred as for a text file, because Arrow's reader would convert the code 007 to 7.
    """
    values = [_parse_partition(path) for path in parts]
    # Some writers also store the partition columns in the files.
    names = [name for name in values[0] if name not in arrow.column_names]
    check_column_count(len(names))
    text = {name: pa.chunked_array([[partition[name] for partition in values]]) for name in names}
    typed = infer_column_types(text, ".", parse_dates=False).arrow
    part_of_row = np.arange(len(parts)).repeat([len(part) for part in parts.values()])
    for name in names:
        arrow = arrow.append_column(name, typed[name].take(part_of_row))
    return clear_pandas_types(arrow, names)


def _collect_directory_notes(paths: list[str]) -> tuple[str, ...]:
    directories = {
        "/".join(part for part in PurePosixPath(path).parent.parts if "=" not in part) or "."
        for path in paths
    }
    note = (
        f"The folders {format_values(sorted(directories), 6)} are read as one table. Their names "
        "are not of the form NAME=VALUE, so they make no column."
    )
    return (note,) if len(directories) > 1 else ()
