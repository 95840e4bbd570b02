"""Represents arrays, photos, documents and conversations as columns of an Arrow table.

- Arrays are a column "x" of whole records and a label column "y".
- A photo's cell is the SHA-256 of its file, which is stored separately.
- A directory of documents is a table of each file's path and text.
- Chat messages, and any other nested column of the same table, are JSON text.
"""

import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mefa._common.conventions import JSON_METADATA_KEY, drop_null_fields
from mefa_server import limits
from mefa_server.errors import InvalidInputError, LimitError
from mefa_server.stats.arrays import Floats

PHOTO_METADATA_KEY = b"mefa_photo"  # in the field's metadata
PHOTO_DIRECTORY_METADATA_KEY = b"mefa_photo_folder"  # in the schema's, for a directory of classes

PhotoReader = Callable[[str], bytes]  # returns the owner's file for a cell's digest

DOCUMENT_PATH_COLUMN, DOCUMENT_TEXT_COLUMN = "file", "text"
_DOCUMENT_METADATA_KEY = b"mefa_document_folder"  # in the schema's metadata

_MESSAGE_KEYS = (("role", "content"), ("from", "value"))  # OpenAI's and ShareGPT's
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}

Turn = dict[str, str]  # a "role" and a "content"


def get_record_shape(field: pa.Field) -> tuple[int, ...]:
    """Return the shape of one record's values, or () for a scalar column."""
    if not pa.types.is_fixed_size_list(field.type):
        return ()
    return tuple(json.loads(field.metadata[b"shape"]))


def get_flat_values(column: pa.ChunkedArray) -> Floats:
    """Return the values of an array column, with the shape [record, value]."""
    values: Floats = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
    return values.reshape(len(column), column.type.list_size)


def build_array_table(x: NDArray[Any], y: NDArray[Any]) -> pa.Table:
    """Return an array table of the records `x` and the labels `y`.

    Raises:
        LimitError: A record has more values than the column limit.
    """
    size = math.prod(x.shape[1:])
    if size > limits.MAX_COLUMNS:
        raise LimitError(f"A record has {size:,} values; the limit is {limits.MAX_COLUMNS:,}.")
    records = pa.FixedSizeListArray.from_arrays(pa.array(x.reshape(-1)), size)
    labels = pa.array(y.astype(str) if y.dtype.kind == "S" else y, from_pandas=True)
    field = pa.field("x", records.type, metadata={"shape": json.dumps(x.shape[1:])})
    return pa.table([records, labels], schema=pa.schema([field, pa.field("y", labels.type)]))


def write_npz(table: pa.Table) -> bytes:
    """Serialize an array table as an NPZ archive with the arrays "x" and "y"."""
    x = get_flat_values(table["x"]).reshape(-1, *get_record_shape(table.field("x")))
    y = table["y"].to_numpy()
    buffer = io.BytesIO()
    np.savez(buffer, x=x, y=y.astype(str) if y.dtype == object else y)
    return buffer.getvalue()


def is_photo(field: pa.Field) -> bool:
    """Return whether `field` is a photo column."""
    return PHOTO_METADATA_KEY in (field.metadata or {})


def find_photo_column(schema: pa.Schema) -> str:
    """Return the name of the photo column, or "" if there is none. A table has at most one."""
    return next((field.name for field in schema if is_photo(field)), "")


def set_photo_column(table: pa.Table, name: str, digests: Sequence[str]) -> pa.Table:
    """Return `table` with the column `name` replaced by a photo column of `digests`."""
    field = pa.field(name, pa.string(), nullable=False, metadata={PHOTO_METADATA_KEY: b"1"})
    table = table.set_column(table.column_names.index(name), field, pa.array(digests, field.type))
    # Without this update, pandas would read the files as text.
    if pandas_metadata := table.schema.pandas_metadata:
        for column in (
            entry for entry in pandas_metadata["columns"] if entry["field_name"] == name
        ):
            column.update(pandas_type="bytes", numpy_type="object", metadata=None)
        metadata = table.schema.metadata | {b"pandas": json.dumps(pandas_metadata)}
        return table.replace_schema_metadata(metadata)
    return table


def embed_photo_files(table: pa.Table, read_photo: PhotoReader) -> pa.Table:
    """Return `table` with each photo's digest replaced by the bytes that `read_photo` returns."""
    if not (name := find_photo_column(table.schema)):
        return table
    field = table.field(name).with_type(pa.large_binary())
    files = pa.array([read_photo(digest) for digest in table[name].to_pylist()], field.type)
    return table.set_column(table.column_names.index(name), field, files)


def strip_photo_metadata(table: pa.Table) -> pa.Table:
    """Return `table` without the metadata that marks a photo column or a photo directory.

    A file from a release or a bundle has that metadata, but does not bring the stored photos.
    """
    metadata = dict(table.schema.metadata or {})
    if metadata.pop(PHOTO_DIRECTORY_METADATA_KEY, None) is None and not find_photo_column(
        table.schema
    ):
        return table
    fields = [
        field.with_metadata({k: v for k, v in field.metadata.items() if k != PHOTO_METADATA_KEY})
        if is_photo(field)
        else field
        for field in table.schema
    ]
    return pa.table(table.columns, schema=pa.schema(fields, metadata))


def is_document_directory(table: pa.Table) -> bool:
    """Return whether `table` was built by `build_document_table`."""
    return _DOCUMENT_METADATA_KEY in (table.schema.metadata or {}) and table.column_names == [
        DOCUMENT_PATH_COLUMN,
        DOCUMENT_TEXT_COLUMN,
    ]


def build_document_table(files: Iterable[tuple[str, bytes]], encoding: str) -> pa.Table:
    """Return a table of `files`, which are pairs of a path and its contents.

    Line endings are normalized and a byte-order mark is removed, so neither affects a record.

    Raises:
        InvalidInputError: A file is not text in `encoding`, which defaults to UTF-8.
    """
    texts = {path: _decode_document(path, contents, encoding) for path, contents in files}
    columns = [pa.array(list(values), pa.large_string()) for values in (texts, texts.values())]
    return pa.table(
        columns,
        [DOCUMENT_PATH_COLUMN, DOCUMENT_TEXT_COLUMN],
        metadata={_DOCUMENT_METADATA_KEY: b"1"},
    )


def iter_document_files(table: pa.Table) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the UTF-8 contents of each document in `table`."""
    for path, text in zip(table[DOCUMENT_PATH_COLUMN], table[DOCUMENT_TEXT_COLUMN], strict=True):
        yield path.as_py(), text.as_py().encode()


def _decode_document(path: str, contents: bytes, encoding: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(contents), encoding or "utf-8").read()
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidInputError(
            f"{path!r} is not text in {encoding or 'UTF-8'}. Set `encoding`, for example to "
            "'cp1252' or 'utf-16', or save every document as UTF-8."
        )
    return text.removeprefix("\ufeff")


def is_json_field(field: pa.Field) -> bool:
    """Return whether the metadata of `field` marks its cells as JSON text."""
    return JSON_METADATA_KEY in (field.metadata or {})


def is_conversation_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of chat messages."""
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type)
    if not (is_list and pa.types.is_struct(data_type.value_type)):
        return False
    return any(
        set(keys) <= {field.name for field in data_type.value_type} for keys in _MESSAGE_KEYS
    )


def is_conversation(cell: Any) -> bool:
    """Return whether `cell` is a list of dicts that each have a role."""
    return isinstance(cell, list) and all(
        isinstance(message, dict) and any(role in message for role, _ in _MESSAGE_KEYS)
        for message in cell
    )


def encode_json_cells(name: str, values: Sequence[Any]) -> pa.Array:
    """Return `values` as an array of JSON text.

    Raises:
        InvalidInputError: A value of the column `name` is not plain JSON, or has a lone surrogate.
    """
    try:
        return pa.array(
            [None if v is None else _to_canonical_json(v) for v in values], pa.large_string()
        )
    except TypeError, ValueError:
        raise InvalidInputError(
            f"Column {name!r} holds a value that is not plain JSON, or an unpaired surrogate."
        ) from None


def encode_nested_column(name: str, column: pa.ChunkedArray) -> pa.Array:
    """Return the nested Arrow `column` as an array of JSON text."""
    return encode_json_cells(name, drop_null_fields(column.to_pylist()))


def _to_canonical_json(value: Any) -> str:
    """Return canonical JSON for `value`, which is independent of the source file's format."""
    if is_conversation(value):
        value = [{key: v for key, v in message.items() if v is not None} for message in value]
    return json.dumps(value, ensure_ascii=False, sort_keys=True, allow_nan=False)


def make_json_field(name: str) -> pa.Field:
    """Return a field named `name` whose metadata marks its cells as JSON text."""
    return pa.field(name, pa.large_string(), metadata={JSON_METADATA_KEY: b"1"})


def decode_json_columns(records: pa.Table) -> pa.Table:
    """Convert JSON columns to nested Arrow types, except those that would not round-trip."""
    for index, field in enumerate(records.schema):
        with suppress(pa.ArrowException, OverflowError, InvalidInputError):
            if is_json_field(field):
                cells = records[index].to_pylist()
                nested = pa.array([cell and json.loads(cell) for cell in cells])
                pq.write_table(pa.table({field.name: nested[:0]}), io.BytesIO())
                if encode_nested_column(field.name, nested).to_pylist() == cells:
                    records = records.set_column(index, field.name, nested)
    return records


def read_turns(cell: str) -> list[Turn] | None:
    """Parse `cell` as a conversation, or return None if it is not one.

    A CSV file has conversations as plain text, without the JSON metadata.
    """
    try:
        parsed = json.loads(cell) if cell.startswith("[") else None
    except ValueError, RecursionError:
        return None
    return list(map(_normalize_turn, parsed)) if parsed and is_conversation(parsed) else None


def _normalize_turn(message: dict[str, Any]) -> Turn:
    role, content = next(
        (str(message[r]), message.get(c)) for r, c in _MESSAGE_KEYS if r in message
    )
    if isinstance(content, list):  # a list of parts, some of which are text
        content = "".join(str(p.get("text") or "") for p in content if isinstance(p, dict))
    return {
        "role": _ROLE_ALIASES.get(role, role),
        "content": content if isinstance(content, str) else "",
    }
