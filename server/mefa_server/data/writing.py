"""Serializes records in each download format."""

import io
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import IO, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xlsxwriter

from mefa_server import limits
from mefa_server.data.record_kinds import decode_json_columns, is_json_field, write_npz
from mefa_server.data.table import CONVERSION_ERRORS, decode_dictionary, get_value_type
from mefa_server.errors import InvalidInputError

_TEXT_TYPE = pa.large_string()  # a batch of long cells can exceed the 2 GiB limit of pa.string()
_TICK_SECONDS = {"s": "1", "ms": "1e-3", "us": "1e-6", "ns": "1e-9"}
_TICK_TYPE = pa.decimal128(19)  # the digits of a 64-bit integer

SheetCell = str | bool | float | date | None

_MAX_SHEET_RECORDS = 2**20 - 1  # a sheet's rows, excluding the header
_MAX_CELL_CHARACTERS = 32_767  # of a cell, in UTF-16 units
_MAX_CELL_DIGITS = 15  # Excel replaces further digits with zeros, also when it saves
# Excel treats 1900 as a leap year, and has no dates before it or after 9999.
_MIN_SHEET_TIME, _MAX_SHEET_TIME = datetime(1900, 3, 1), datetime(9999, 12, 31)

OutputFormat = Literal["csv", "csv.gz", "tsv", "tsv.gz", "parquet", "jsonl", "xlsx", "npz"]

_BATCH_CELLS = 2**19  # rendered at a time, as text takes several times the memory of its values
_GZIP_LEVEL = 6  # gzip's default; Arrow's 9 is far slower, and its files are barely smaller


def _simplify_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode categories, and convert durations to exact seconds, the unit of typed queries."""
    column = decode_dictionary(column)
    if pa.types.is_duration(column.type):
        tick = Decimal(_TICK_SECONDS[column.type.unit])
        return pc.multiply(column.cast(pa.int64()).cast(_TICK_TYPE), tick)
    return column


def _render_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Render `column` as text. Floats get the fewest digits that round-trip."""
    return _simplify_column(column).cast(_TEXT_TYPE)


def render_iso_times(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Render `times` in ISO 8601.

    Arrow's own rendering has a space instead of the "T", and no colon in the UTC offset.
    """
    text = pc.replace_substring(_render_text(times), " ", "T")
    return pc.replace_substring_regex(text, r"(T.*[-+]\d\d)(\d\d)$", r"\1:\2")


def _check_renderable(records: pa.Table) -> None:
    """Raise `InvalidInputError` if a column of `records` cannot be rendered as text."""
    for field, column in zip(records.schema, records.columns, strict=True):
        if _is_extension(field) or not _is_renderable(column):
            raise InvalidInputError(
                f"Column {field.name!r} holds values that cannot be written as text, such as "
                "bytes or pandas periods. Write a .parquet file."
            )


def _is_extension(field: pa.Field) -> bool:
    """Return whether `field` has an extension type.

    The storage values of such a type, such as a period's month count, are meaningless without it.
    """
    is_unregistered = b"ARROW:extension:name" in (field.metadata or {})
    return is_unregistered or isinstance(field.type, pa.BaseExtensionType)


def _is_renderable(column: pa.ChunkedArray) -> bool:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return True  # numbers always render, and checking would double the time of a release
    try:
        for chunk in column.chunks:
            _render_text(chunk)
    except CONVERSION_ERRORS:
        return False
    return True


class _ExactFloat(float):
    """A float that formats with `repr`. XlsxWriter requests 16 digits, and some floats need 17."""

    def __format__(self, spec: str) -> str:
        return repr(self)


def check_sheet_size(record_count: int, column_count: int) -> None:
    """Raise `InvalidInputError` if a table of these dimensions does not fit in one sheet."""
    if (
        record_count > _MAX_SHEET_RECORDS
        or (record_count + 1) * column_count > limits.MAX_WORKBOOK_CELLS
    ):
        raise InvalidInputError(
            f"The table has {record_count:,} records of {column_count:,} columns, and a sheet "
            f"holds at most {_MAX_SHEET_RECORDS:,} records and {limits.MAX_WORKBOOK_CELLS:,} "
            "cells. Write a .csv or .parquet file."
        )


def _check_sheet_cells(records: pa.Table) -> None:
    """Raise `InvalidInputError` if a cell cannot be rendered, or is too long for Excel."""
    _check_renderable(records)
    for name, column in zip(records.column_names, records.columns, strict=True):
        long_texts = (
            [] if pa.types.is_primitive(column.type) else _find_long_texts(_render_text(column))
        )
        if any(
            len(text.encode("utf-16-le")) > 2 * _MAX_CELL_CHARACTERS for text in [name, *long_texts]
        ):
            raise InvalidInputError(
                f"Column {name[:60]!r} has a cell of over {_MAX_CELL_CHARACTERS:,} characters, "
                "which Excel would truncate. Write a .csv or .parquet file."
            )


def _find_long_texts(text: pa.ChunkedArray) -> list[str]:
    """Return the texts that may be too long. UTF-8 length is an upper bound on UTF-16 length."""
    return list(text.filter(pc.greater(pc.binary_length(text), _MAX_CELL_CHARACTERS)).to_pylist())


def _prepare_sheet_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` in a type that Excel can store exactly.

    Times become text unless Excel's dates, which have no time zone and millisecond precision, can
    represent all of them.
    """
    column = _simplify_column(column)
    is_naive = pa.types.is_timestamp(column.type) and not column.type.tz
    if not is_naive and not pa.types.is_date(column.type):
        return _render_text(column) if pa.types.is_temporal(column.type) else column
    try:
        times = column.cast(pa.timestamp("ms"))
    except pa.ArrowInvalid:
        return _render_text(column)
    first, last = (pa.scalar(time, times.type) for time in (_MIN_SHEET_TIME, _MAX_SHEET_TIME))
    if pc.any(pc.or_(pc.less(times, first), pc.greater(times, last))).as_py():
        return _render_text(column)
    return times if is_naive else column


def _to_sheet_cells(column: pa.ChunkedArray) -> list[SheetCell]:
    """Return the cell values of a slice of a column from `_prepare_sheet_column`."""
    if pa.types.is_boolean(column.type) or pa.types.is_temporal(column.type):
        return list(column.to_pylist())
    texts: list[str | None] = _render_text(column).to_pylist()
    if pa.types.is_floating(column.type):
        return [text and _to_float_cell(text) for text in texts]
    if pa.types.is_integer(column.type) or pa.types.is_decimal(column.type):
        return [text and _to_exact_cell(text) for text in texts]
    return list(texts)


def _to_float_cell(text: str) -> SheetCell:
    """Parse a float from its text, so that a 32-bit 0.1 does not become 0.10000000149."""
    number = _ExactFloat(text)
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else text


def _to_exact_cell(text: str) -> SheetCell:
    if len(text) <= _MAX_CELL_DIGITS:
        return float(text)
    whole, _, fraction = f"{Decimal(text):f}".partition(".")
    digits = (whole + fraction.rstrip("0")).lstrip("-0")
    return float(text) if len(digits) <= _MAX_CELL_DIGITS else text


@dataclass(frozen=True)
class Writer:
    """The serializer of one download format."""

    write: Callable[[pa.Table, pa.Table | None], bytes]  # takes records and their original text
    # Rejects values that `write` would alter. It is None if the format preserves Arrow's types.
    check: Callable[[pa.Table], None] | None = None
    is_delimited: bool = False  # it uses the original text, and spreadsheets run its formulas


def _write_delimited(
    records: pa.Table, original_text: pa.Table | None, *, separator: str, gzip: bool
) -> bytes:
    """Serialize `records` as delimited text, using the original text in `original_text`.

    Arrow's CSV writer quotes either all text or none, so the lines are built with compute kernels.
    """
    spellings = (
        dict(zip(original_text.column_names, original_text.columns, strict=True))
        if original_text
        else {}
    )
    file = io.BytesIO()
    header = _quote_cells(pa.array(records.column_names, _TEXT_TYPE), separator)
    file.write(f"{separator.join(header.to_pylist())}\n".encode())
    for start, batch in _iter_batches(records):
        fields = []
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            text = _render_text(column)
            if not pa.types.is_primitive(column.type):
                text = _quote_cells(text, separator)
            if name in spellings:  # numbers, booleans, times and nulls need no quotes
                text = pc.coalesce(_render_text(spellings[name].slice(start, len(batch))), text)
            fields.append(text.fill_null(""))
        _write_lines(_join_strings(*fields, separator=separator), file)
    if gzip:
        return bytes(pa.Codec("gzip", _GZIP_LEVEL).compress(file.getbuffer(), asbytes=True))
    return file.getvalue()


def _quote_cells(text: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    """Quote the cells that need it, including empty text, which must differ from a null."""
    distinct = pc.unique(text)  # most text repeats, and regular expressions are slow
    special_values = distinct.filter(pc.match_substring_regex(distinct, f'^$|["\r\n{separator}]'))
    if not len(special_values):
        return text
    needs_quotes = pc.is_in(text, special_values)
    return pc.if_else(
        needs_quotes, _join_strings('"', pc.replace_substring(text, '"', '""'), '"'), text
    )


def _write_json_lines(records: pa.Table, original_text: pa.Table | None) -> bytes:
    """Serialize `records` as JSON Lines.

    Python's encoder would convert decimals to floats, and write NaN, which is not valid JSON.
    """
    file = io.BytesIO()
    for _, batch in _iter_batches(records):
        members = [
            _join_strings(
                f"{json.dumps(field.name, ensure_ascii=False)}:", _render_json_values(field, column)
            )
            for field, column in zip(batch.schema, batch.columns, strict=True)
        ]
        _write_lines(_join_strings("{", _join_strings(*members, separator=","), "}"), file)
    return file.getvalue()


def _render_json_values(field: pa.Field, column: pa.ChunkedArray) -> pa.ChunkedArray:
    if is_json_field(field):
        return column.fill_null("null")
    kind = get_value_type((column := _simplify_column(column)).type)
    text = render_iso_times(column) if kind == "TIME" else _render_text(column)
    if kind in ("NUMBER", "INTEGER", "BOOLEAN"):
        return pc.if_else(pc.equal(text, "nan"), None, text).fill_null("null")
    distinct = pc.unique(text)
    literals = map(json.JSONEncoder(ensure_ascii=False).encode, distinct.to_pylist())
    return pa.array(literals, _TEXT_TYPE).take(pc.index_in(text, distinct))


def _check_json(records: pa.Table) -> None:
    _check_renderable(records)
    for name, column in zip(
        records.column_names, map(_simplify_column, records.columns), strict=True
    ):
        is_float = pa.types.is_floating(column.type)
        if is_float and pc.any(pc.is_inf(column.cast(pa.float64()))).as_py():
            raise InvalidInputError(
                f"Column {name!r} holds infinity, which JSON cannot represent. Write a .csv or "
                ".parquet file."
            )


def _write_excel(records: pa.Table, original_text: pa.Table | None) -> bytes:
    records = pa.table(list(map(_prepare_sheet_column, records.columns)), records.column_names)
    # Rows are spooled to a private directory, as each cell would take about 200 bytes of memory.
    with tempfile.TemporaryDirectory() as directory:
        settings = {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        with xlsxwriter.Workbook(file := io.BytesIO(), settings) as workbook:
            _fill_sheet(workbook, records)
    return file.getvalue()


def _fill_sheet(workbook: xlsxwriter.Workbook, records: pa.Table) -> None:
    sheet = workbook.add_worksheet()
    date_format, time_format = (
        workbook.add_format({"num_format": f"yyyy-mm-dd{end}"}) for end in ("", " hh:mm:ss")
    )
    # Dispatch on type, because `sheet.write` would interpret some text as formulas or links.
    writers = {
        str: sheet.write_string,
        bool: sheet.write_boolean,
        date: partial(sheet.write_datetime, cell_format=date_format),
        datetime: partial(sheet.write_datetime, cell_format=time_format),
    }
    for index, name in enumerate(records.column_names):
        sheet.write_string(0, index, name)
        if pa.types.is_temporal(records.field(index).type):
            sheet.set_column(index, index, len(time_format.num_format))  # or Excel shows ####
    for start, batch in _iter_batches(records):
        rows = zip(*map(_to_sheet_cells, batch.columns), strict=True)
        for row, row_cells in enumerate(rows, start + 1):
            for index, cell in enumerate(row_cells):
                if cell is not None:
                    writers.get(type(cell), sheet.write_number)(row, index, cell)


def _write_parquet(records: pa.Table, original_text: pa.Table | None) -> bytes:
    pq.write_table(decode_json_columns(records), file := io.BytesIO())
    return file.getvalue()


def _iter_batches(records: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Yield the index of each batch's first row, and the batch."""
    batch_size = _BATCH_CELLS // records.num_columns
    for start in range(0, len(records), batch_size):
        yield start, records.slice(start, batch_size)


def _join_strings(*parts: pa.ChunkedArray | str, separator: str = "") -> pa.ChunkedArray:
    typed = [pa.scalar(p, _TEXT_TYPE) if isinstance(p, str) else p for p in (*parts, separator)]
    return pc.binary_join_element_wise(*typed)


def _write_lines(lines: pa.ChunkedArray, file: IO[bytes]) -> None:
    line_list = pa.LargeListArray.from_arrays([0, len(lines)], lines.combine_chunks())
    file.write(pc.binary_join(line_list, pa.scalar("\n", _TEXT_TYPE))[0].as_buffer())
    file.write(b"\n")


def _make_delimited_writer(separator: str, *, gzip: bool = False) -> Writer:
    write = partial(_write_delimited, separator=separator, gzip=gzip)
    return Writer(write, _check_renderable, is_delimited=True)


WRITERS: dict[OutputFormat, Writer] = {
    "csv": _make_delimited_writer(","),
    "csv.gz": _make_delimited_writer(",", gzip=True),
    "tsv": _make_delimited_writer("\t"),
    "tsv.gz": _make_delimited_writer("\t", gzip=True),
    "parquet": Writer(_write_parquet),
    "jsonl": Writer(_write_json_lines, _check_json),
    "xlsx": Writer(_write_excel, _check_sheet_cells),
    "npz": Writer(lambda records, original_text: write_npz(records)),
}
