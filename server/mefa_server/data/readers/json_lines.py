"""Reads JSON Lines, with one object per line.

Python's parser is used because Arrow's converts some texts to times, and rejects the NaN that
Python writes, long integers and columns of mixed types.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mefa._common.decompression import open_decompressed, validate_and_read_head
from mefa_server.data.cells import infer_column_types
from mefa_server.data.readers.base import (
    FileContents,
    ReadOptions,
    check_column_count,
    check_unpacked_size,
)
from mefa_server.data.readers.columnar import make_nested_column_error
from mefa_server.data.record_kinds import encode_json_cells, is_conversation, make_json_field
from mefa_server.data.table import CONVERSION_ERRORS, format_values
from mefa_server.errors import InvalidInputError, LimitError

JsonRecord = dict[str, Any]

_BATCH_CHARACTERS = 2**19  # held as Python objects at a time
_MAX_LINE_CHARACTERS = 2**24
# This matches an array, an object that spans lines, or a single object with nested values.
_DOCUMENT_PATTERN = re.compile(r'\s*(\[|\{ *[\r\n]|\{(?=[^\r\n]*+\s*\Z).*": *[\[{])')
_NUMBER_PATTERN = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?$"  # no leading zeros or long codes
_MIXED_NOTE = "no one type holds all the values, so they are read as a CSV file's are."
_QUOTED_NOTE = (
    "numbers in quotes, so they are read as text and suspects get them as text. If they expect "
    "numbers, load the file with pandas.read_json(path, lines=True) and store that."
)
_TEXT = pa.large_string()
_TYPES = {
    frozenset(): pa.null(),
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
    frozenset([str]): _TEXT,
}


def read_json_lines(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    """Read a JSON Lines file. Nested values are allowed only in a file that has conversations."""
    encoding = options.encoding or "utf-8"
    if _DOCUMENT_PATTERN.match(validate_and_read_head(data, encoding)):
        raise InvalidInputError(
            "The file is a JSON document, which is not read: JSON Lines has one record's object on "
            "each line. Load it with pandas.read_json, and pass the DataFrame."
        )
    parts: dict[str, list[pa.Array]] = {}
    mixed_names, nested_names, has_conversations, record_count = set[str](), list[str](), False, 0
    for records in _iter_batches(data, encoding):
        names = list(dict.fromkeys(chain(parts, *records)))
        check_column_count(len(names))
        check_unpacked_size(cell_count=(record_count + len(records)) * len(names))
        for name in names:
            values = [record.get(name) for record in records]
            types = frozenset(map(type, values)) - {type(None)}
            if types & {list, tuple} and name not in nested_names:
                if any(chunk.null_count < len(chunk) for chunk in parts.get(name, [])):
                    raise make_nested_column_error(name, names, options)
                nested_names.append(name)
            if name in nested_names:
                if types - {list, tuple}:
                    raise make_nested_column_error(name, names, options)
                values = list(map(_restore_dicts, values))
                has_conversations |= any(v and is_conversation(v) for v in values)
                cells = encode_json_cells(name, values)
            elif (cells := _to_typed_array(values, types)) is None:
                mixed_names.add(name)
                cells = _to_text_array(name, values)
            parts.setdefault(name, [pa.nulls(record_count)]).append(cells)
        if nested_names and not has_conversations:
            raise make_nested_column_error(nested_names[0], names, options)
        record_count += len(records)
    if not parts:
        raise InvalidInputError("The file holds no records.")
    contents = _build_contents(parts, mixed_names, options)
    fields = [
        make_json_field(f.name) if f.name in nested_names else f for f in contents.arrow.schema
    ]
    return replace(contents, arrow=pa.table(contents.arrow.columns, schema=pa.schema(fields)))


def _restore_dicts(value: Any) -> Any:
    """Recursively convert JSON objects, which were parsed as tuples of pairs, to dicts."""
    if isinstance(value, tuple):
        return {key: _restore_dicts(item) for key, item in value}
    return list(map(_restore_dicts, value)) if isinstance(value, list) else value


def _iter_batches(data: pa.NativeFile, encoding: str) -> Iterator[list[JsonRecord]]:
    decode = json.JSONDecoder(object_pairs_hook=tuple).decode  # pairs reveal duplicate keys
    with open_decompressed(data) as stream:
        text, line_count, partial_line = io.TextIOWrapper(stream, encoding), 0, ""
        while block := text.read(_BATCH_CHARACTERS) or (partial_line and "\n"):
            *lines, partial_line = (partial_line + block).split("\n")
            if len(partial_line) > _MAX_LINE_CHARACTERS:
                raise LimitError(
                    f"Line {line_count + 1} has over {_MAX_LINE_CHARACTERS:,} characters."
                )
            records = []
            for line_number, line in enumerate(lines, line_count + 1) if any(lines) else []:
                line = line.strip("\ufeff\x1a \t")  # concatenated files keep their BOMs
                if line and (record := _parse_record(decode, line, line_number)):
                    records.append(record)
            line_count += len(lines)
            if records:
                yield records


def _parse_record(decode: Callable[[str], Any], line: str, line_number: int) -> JsonRecord:
    try:
        pairs = decode(line)
    except ValueError as error:
        raise InvalidInputError(
            f"Line {line_number} is not JSON ({getattr(error, 'msg', 'a number is too long')}): "
            f"{line[:60]!r}. JSON Lines has one whole object on each line, and nothing else."
        ) from None
    if type(pairs) is not tuple:
        raise InvalidInputError(f"Line {line_number} is not a JSON object: {line[:60]!r}.")
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidInputError(f"Line {line_number} has the key {key[:60]!r} twice.")
    return record


def _to_typed_array(values: list[Any], types: frozenset[type]) -> pa.Array | None:
    """Return `values` as an array, or None if no single type holds all of them exactly."""
    try:
        return pa.array(values, _TYPES[types], from_pandas=True) if types in _TYPES else None
    except (*CONVERSION_ERRORS, OverflowError, UnicodeError):
        return None


def _to_text_array(name: str, values: list[Any]) -> pa.Array:
    # NaN is unequal to itself.
    texts = [
        v if isinstance(v, str) else None if v is None or v != v else json.dumps(v) for v in values
    ]
    try:
        return pa.array(texts, _TEXT)
    except UnicodeError:
        raise InvalidInputError(
            f"Column {name!r} has a \\u escape of an unpaired surrogate."
        ) from None


def _build_contents(
    parts: dict[str, list[pa.Array]], mixed_names: set[str], options: ReadOptions
) -> FileContents:
    columns, text = {}, {}
    for name in list(parts):
        chunks = parts.pop(name)
        columns[name] = None if name in mixed_names else _concat_in_common_type(chunks)
        if columns[name] is None:
            text[name] = pa.chunked_array([chunk.cast(_TEXT).fill_null("") for chunk in chunks])
    quoted = [name for name, column in columns.items() if _holds_quoted_numbers(column)]
    names_by_note = {_MIXED_NOTE: list(text), _QUOTED_NOTE: quoted}
    notes = [f"{format_values(names)}: {note}" for note, names in names_by_note.items() if names]
    typed = infer_column_types(text, options.decimal, parse_dates=False)
    columns |= dict(zip(typed.arrow.column_names, typed.arrow.columns, strict=True))
    return FileContents(pa.table(columns), (*notes, *typed.notes))


def _holds_quoted_numbers(column: pa.Array | None) -> bool:
    if column is None or column.type != _TEXT:
        return False
    return bool(pc.all(pc.match_substring_regex(column, _NUMBER_PATTERN)).as_py())


def _concat_in_common_type(chunks: list[pa.Array]) -> pa.Array | None:
    types = {chunk.type for chunk in chunks if chunk.null_count < len(chunk)}
    if types == {pa.int64(), pa.float64()}:
        types = {pa.float64()}
    if len(types) > 1:
        return None
    data_type = next(iter(types), _TEXT)
    try:
        return pa.concat_arrays([chunk.cast(data_type) for chunk in chunks])
    except pa.ArrowInvalid:  # an integer that a float would round
        return None
