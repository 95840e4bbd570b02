"""Computes cell codes, which are invariant to how a file formats, types or rounds a value."""

import hashlib
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mefa_server.data.cells import MISSING_TEXTS
from mefa_server.data.coded_table import MISSING_CODE, CodedColumn, CodedTable, Codes
from mefa_server.data.encoding import DATE_FORMATS, find_time_formats, parse_times, to_seconds
from mefa_server.data.record_kinds import get_flat_values, get_record_shape
from mefa_server.data.table import (
    cast_to_floats,
    decode_dictionary,
    get_index_columns,
    get_value_type,
)
from mefa_server.stats.arrays import Ints

_MAX_EXACT_FLOAT64 = 2**53  # float64 represents every integer up to this value
_MAX_EXACT_FLOAT32 = 2**24
_NUMBER_PATTERN = r"^[-+]?(\d{1,15}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?$"
_DATE_PREFIX_PATTERN = r"^(\d{1,4}[-./ ]\w{1,3}[-./ ]\d|\w{3,9} \d{1,2}, \d)"
_ISO_PATTERN = (
    r"^\d{4}-\d\d-\d\d"
    r"([T ]([01]\d|2[0-3])(:[0-5]\d(:[0-5]\d(\.\d{1,6})?)?)?(Z|[-+]\d\d:?\d\d)?)?$"
)
_BOOLEAN_TEXTS = pa.array(["false", "true"])
_MAX_SPLIT_ARRAY_WIDTH = 100  # a flat array up to this wide may be uploaded again as a table


def compute_table_codes(table: pa.Table) -> CodedTable:
    """Return the codes of `table`, without any unnamed pandas index.

    Array data has no key, so its label is omitted: a relabeled record remains the same record.
    """
    if shape := get_record_shape(table.field(0)):
        values = get_flat_values(table[0])
        if len(shape) > 1 or math.prod(shape) > _MAX_SPLIT_ARRAY_WIDTH:
            return CodedTable([compute_column_codes("x", table[0])])
        return CodedTable(
            [CodedColumn(f"x[{n}]", _encode_numbers(v)) for n, v in enumerate(values.T)]
        )
    unnamed = {name for name in get_index_columns(table) if name.startswith("__index_level_")}
    return CodedTable(
        [compute_column_codes(n, table[n]) for n in table.column_names if n not in unnamed]
    )


def compute_column_codes(name: str, column: pa.ChunkedArray) -> CodedColumn:
    """Return the codes of `column`, under the name `name`."""
    column = _cast_integer_decimals(decode_dictionary(column))
    if pa.types.is_fixed_size_list(column.type):
        return CodedColumn(name, compute_array_codes(get_flat_values(column)))
    if get_value_type(column.type) in ("BOOLEAN", "INTEGER", "NUMBER", "TIME"):
        return CodedColumn(name, _encode_numeric_column(column))
    distinct = pc.unique(column)
    indices = pc.index_in(column, distinct, skip_nulls=False).to_numpy()
    is_text = get_value_type(column.type) == "TEXT"
    codes = (
        _encode_texts(distinct)
        if is_text
        else _hash_values(repr(v).encode() for v in distinct.to_pylist())
    )
    return CodedColumn(name, codes, indices.astype(np.min_scalar_type(len(distinct))))


def compute_array_codes(records: Iterable[NDArray[Any]]) -> Codes:
    """Return one code for each array in `records`, hashed from its float32 values."""
    return _hash_values(record.astype("<f4").tobytes() for record in records)


def _cast_integer_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast decimals of scale 0 to integers, or to text if they overflow.

    Data warehouses store ids as decimals, and long ids would collide as floats.
    """
    if not pa.types.is_decimal(column.type) or column.type.scale:
        return column
    try:
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        return column.cast(pa.large_string())  # as they are read from a text file


def _encode_numeric_column(column: pa.ChunkedArray) -> NDArray[Any]:
    if pa.types.is_temporal(column.type):
        column = pc.round(pc.multiply(to_seconds(column), 1_000))  # workbooks keep milliseconds
    if pa.types.is_integer(column.type) and not column.null_count:
        return _encode_numbers(column.to_numpy())
    numbers = _encode_numbers(np.asarray(cast_to_floats(column)))
    if pa.types.is_integer(column.type) and numbers.dtype == np.uint64:  # may exceed float64
        integer_codes = CodedColumn("", _encode_numbers(column.fill_null(0).to_numpy())).get_codes()
        return np.where(column.is_null().to_numpy(), MISSING_CODE, integer_codes)
    return numbers


def _encode_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` as numbers or codes: integers exactly, fractions at float32 precision."""
    if values.dtype.kind in "biu":
        largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
        if largest < _MAX_EXACT_FLOAT32:
            return values.astype(np.min_scalar_type(-largest - 1))
        is_long = (values >= _MAX_EXACT_FLOAT64) | (values <= -_MAX_EXACT_FLOAT64)
        return np.where(is_long, ~values.astype(np.uint64), values.astype("f8").view(np.uint64))
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32) + np.float32(0)  # one code for both zeros
        narrow[np.isnan(narrow)] = np.nan
        needs_float64 = (values == np.rint(values)) & (narrow != values)
    return (
        np.where(needs_float64, values, narrow).view(np.uint64) if needs_float64.any() else narrow
    )


def _encode_texts(distinct: pa.Array) -> Codes:
    text = pc.utf8_trim_whitespace(distinct.cast(pa.large_string()))
    folded = pc.utf8_lower(pc.utf8_normalize(text, "NFKC")).fill_null("")
    codes = np.full(len(text), MISSING_CODE)
    remaining = ~pc.is_in(folded, pa.array(MISSING_TEXTS)).to_numpy(zero_copy_only=False)
    if remaining.any() and (times := _find_times(text.filter(remaining))):
        time_indices = np.flatnonzero(remaining)[times[0]]
        codes[time_indices] = CodedColumn(
            "", _encode_numeric_column(pa.chunked_array([times[1]]))
        ).get_codes()
        remaining[time_indices] = False
        if not remaining.any():
            return codes
    number_texts = pc.if_else(pc.match_substring_regex(folded, _NUMBER_PATTERN), folded, None)
    numbers = pc.coalesce(
        number_texts.cast(pa.float64()), pc.index_in(folded, _BOOLEAN_TEXTS).cast(pa.float64())
    )
    is_number = numbers.is_valid().to_numpy(zero_copy_only=False)
    codes[is_number] = CodedColumn("", _encode_numbers(numbers.drop_null().to_numpy())).get_codes()
    remaining &= ~is_number
    codes[remaining] = _hash_values(folded.filter(remaining).cast(pa.large_binary()).to_pylist())
    return codes


def _find_times(text: pa.Array) -> tuple[Ints, pa.Array] | None:
    """Return the indices and values of the times in `text`, or None if it has none.

    The times are parsed in the format that matches the most cells, so that one invalid cell does
    not affect the others.
    """
    if formats := find_time_formats(text):
        return np.arange(len(text)), parse_times(text, formats[0])
    indices = np.flatnonzero(pc.match_substring_regex(text, _DATE_PREFIX_PATTERN))
    if not len(indices):
        return None
    count, text = len(text), text.take(indices)
    matches = {"iso": _match_iso_times(text)} | {
        time_format: pc.strptime(text, time_format, "us", error_is_null=True).is_valid()
        for time_format in DATE_FORMATS
    }
    time_format = max(matches, key=lambda key: matches[key].true_count)
    if time_format != "iso" and 2 * matches[time_format].true_count < count:
        return None  # The matches may be version numbers, for example.
    with suppress(pa.ArrowInvalid):  # only some of the times have a time zone
        return indices[np.flatnonzero(matches[time_format])], parse_times(
            text.filter(matches[time_format]), time_format
        )
    return None


def _match_iso_times(text: pa.Array) -> pa.Array:
    """Return a mask of the valid ISO 8601 times.

    `strptime` parses 30 February as a day in March, so each date is formatted again and compared.
    """
    day = pc.utf8_slice_codeunits(text, 0, 10)
    parsed = pc.strptime(day, "%Y-%m-%d", "s", error_is_null=True).cast(pa.date32())
    exists = pc.equal(parsed.cast(day.type), day).fill_null(False)
    return pc.and_(exists, pc.match_substring_regex(text, _ISO_PATTERN))


def _hash_values(values: Any) -> Codes:
    digests = b"".join([hashlib.blake2s(value, digest_size=8).digest() for value in values])
    return np.frombuffer(digests, "<u8")
