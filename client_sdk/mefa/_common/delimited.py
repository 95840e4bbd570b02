"""Parses CSV and TSV files, and detects their decimal marks and spreadsheet formulas."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import zip_longest

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mefa._common.decompression import open_decompressed, validate_and_read_head
from mefa.errors import InvalidInputError, LimitError

MAX_COLUMNS = 10_000
_SEPARATORS = "\t;|,"  # commas last: they also mark decimals in files that use another
_HEAD_ROWS = 200  # sampled to detect the separator and the row width
_BLOCK_BYTES = 2**22  # read at a time; a row must fit in one
_FORMULA_PATTERN = r"^[-+=@\t\r]"
# This matches a number or a dash.
_SAFE_VALUE_PATTERN = r"^([-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|-)$"
_JSON_PATTERN = re.compile(r'[\s\[]*\{\s*"(\\.|[^"\\])*"\s*:|\s*\[\s*\[')
_MARKUP_PATTERN = re.compile(r"\s*<(\?xml|!doctype|html|table)\b", re.IGNORECASE)
_NAME_PATTERN = re.compile(r'\ufeff?"?\w+"? *')
_PROSE_PATTERN = re.compile(r"[^\W\d]{2} [^\W\d]+ [^\W\d]{2}")
_MAX_LISTED_COLUMNS = 15  # in a note

_INTEGER = r"(0|[1-9]\d*)"  # a leading zero marks a code, not a quantity
_EXPONENT = r"([eE][-+]?\d+)?"
_NUMBER_PATTERNS = {
    ".": rf"^[-+]?(({_INTEGER}|[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d*)?|\.\d+){_EXPONENT}$|^-?(?i:inf)$",
    ",": rf"^[-+]?(({_INTEGER}|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$|^-?(?i:inf)$",
}


def read_grid(
    data: pa.NativeFile, encoding: str = "", separator: str = "", *, allow_short_rows: bool = False
) -> list[pa.ChunkedArray]:
    """Parse a CSV or TSV file into columns of text cells.

    Args:
        data: The file, which may be compressed.
        encoding: The text encoding, or "" for UTF-8.
        separator: The field separator, or "" to detect it.
        allow_short_rows: Whether to accept rows that lack trailing cells. They are padded with
            empty cells and moved to the end.

    Returns:
        The columns, from the first row of full width onwards, including any header.

    Raises:
        InvalidInputError: The file is not delimited text, or a row or `separator` is malformed.
        LimitError: The file, a row or the number of columns is too large.
    """
    encoding = encoding or "utf-8"
    head = validate_and_read_head(data, encoding)
    _reject_other_formats(head)
    is_one_column = _is_single_text_column(head)
    separator = separator or (_find_unused_separator if is_one_column else _find_separator)(head)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
        raise InvalidInputError(
            f"`separator` must be one character, such as ';' or a tab, got {separator!r:.20}."
        )
    rows = _scan_rows(head, separator)
    width = (
        max((cells for _, cells in rows), default=0)
        if allow_short_rows
        else _get_modal_width(rows)[0]
    )
    if width < 2 and not is_one_column:
        raise InvalidInputError(
            "The file has no rows with several columns. Separate them by commas, semicolons, tabs "
            "or what you pass as `separator`. One column of texts needs its name alone on line 1."
        )
    return list(_parse_grid(data, encoding, separator, rows, width, allow_short_rows).columns)


def trim_grid(columns: list[pa.ChunkedArray]) -> None:
    """Trim cells and drop empty rows in place, so that the grid is never held in memory twice."""
    for index, column in enumerate(columns):
        columns[index] = _trim_column(column)
    is_non_empty = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    if not pc.all(is_non_empty).as_py():
        for index, column in enumerate(columns):
            columns[index] = column.filter(is_non_empty)


def get_formula_notes(records: pa.Table, *, safe_suffix: str) -> list[str]:
    """Return a warning if a spreadsheet would evaluate cells or column names as formulas in CSV.

    Args:
        records: The table to be written.
        safe_suffix: The file suffix to recommend instead.

    Returns:
        A list of one note, or an empty list.
    """
    names = [
        repr(name[:60])
        for name, column in zip(records.column_names, records.columns, strict=True)
        if any(map(_contains_formula, [pa.array([name]), *column.chunks]))
    ]
    if not names:
        return []
    overflow_text = (
        f" and {len(names) - _MAX_LISTED_COLUMNS} more" if len(names) > _MAX_LISTED_COLUMNS else ""
    )
    return [
        f"{', '.join(names[:_MAX_LISTED_COLUMNS])}{overflow_text}: a spreadsheet would run some "
        "of this text as formulas, since it starts with =, +, -, @, a tab or a return. It is "
        f"written unchanged. A {safe_suffix} file keeps it as text."
    ]


def _contains_formula(cells: pa.Array) -> bool:
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()  # the dictionary may have unused categories
    if pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type):
        return False
    text = pc.unique(cells.cast(pa.large_string()))
    signed = text.filter(pc.match_substring_regex(text, _FORMULA_PATTERN))
    return not pc.all(pc.match_substring_regex(signed, _SAFE_VALUE_PATTERN), min_count=0).as_py()


def _trim_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # The parser does not recognize a quote that follows whitespace.
    if pc.any(pc.starts_with(column, ' "')).as_py():
        column = pc.replace_substring_regex(column, r'^\s+"(.*)"\s*$', r"\1")
    return pc.utf8_trim_whitespace(column)


def _reject_other_formats(head: str) -> None:
    """Raise if `head` is JSON, XML or HTML, which could be misparsed as a table."""
    if _JSON_PATTERN.match(head):
        raise InvalidInputError(
            "The file is JSON, which is not read as CSV. Records with one object on each line are "
            "read from a file named .jsonl."
        )
    if _MARKUP_PATTERN.match(head):
        raise InvalidInputError(
            "The file is XML or HTML, which is not read. Convert it to CSV or Parquet."
        )


def _scan_rows(head: str, separator: str) -> list[tuple[int, int]]:
    """Return (preceding line count, cell count) for the first `_HEAD_ROWS` non-blank rows."""
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
    rows, line_count = [], 0
    with _raise_field_size_limit():
        for cells in reader:
            if "".join(cells).strip():
                rows.append((line_count, len(cells)))
            if len(rows) == _HEAD_ROWS:
                break
            line_count = reader.line_num
    return rows


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    """Raise the `csv` module's field size limit temporarily.

    The default is far below `_BLOCK_BYTES`, and the setting is shared with the user's program.
    """
    previous_limit = csv.field_size_limit(2 * _BLOCK_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _get_modal_width(rows: list[tuple[int, int]]) -> tuple[int, int]:
    """Return the most common row width, and the number of rows that have it."""
    return Counter(width for _, width in rows).most_common(1)[0] if rows else (0, 0)


def _is_single_text_column(head: str) -> bool:
    """Return whether `head` is a column name followed by prose with no consistent separator."""
    name, *lines = head.splitlines()[:_HEAD_ROWS] or [""]
    is_prose = [bool(_PROSE_PATTERN.search(line)) for line in lines if line.strip()]
    if not (_NAME_PATTERN.fullmatch(name) and 2 * sum(is_prose) > len(is_prose)):
        return False
    return all(_get_modal_width(_scan_rows(head, separator))[0] == 1 for separator in _SEPARATORS)


def _find_unused_separator(head: str) -> str:
    """Return the separator that splits the fewest rows of a single-column file.

    A spreadsheet quotes only the cells that contain the separator that it writes.
    """
    return min(
        ",;\t", key=lambda separator: sum(width > 1 for _, width in _scan_rows(head, separator))
    )


def _find_separator(head: str) -> str:
    def score_separator(separator: str) -> tuple[float, bool]:
        """Return the rounded share of rows with the modal width, and whether all rows have it."""
        rows = _scan_rows(head, separator)
        width, count = _get_modal_width(rows)
        return (round(count / len(rows), 1), count == len(rows)) if width > 1 else (0.0, False)

    for candidate in (max(_SEPARATORS, key=score_separator), " "):
        if score_separator(candidate)[0]:
            return candidate
    return max(_SEPARATORS, key=head.count)  # most rows have one cell


def _parse_grid(
    data: pa.NativeFile,
    encoding: str,
    separator: str,
    rows: list[tuple[int, int]],
    width: int,
    allow_short_rows: bool,
) -> pa.Table:
    if width > MAX_COLUMNS:
        raise LimitError(f"The file has {width:,} columns; the limit is {MAX_COLUMNS:,}.")
    start = next(index for index, row in enumerate(rows) if row[1] == width)
    if start and rows[start - 1][1] > max(2, width // 2):
        # The preceding row is too wide to be a title.
        raise _create_ragged_row_error(rows[start - 1][0] + 1, rows[start - 1][1], width)
    ragged_rows: list[pyarrow.csv.InvalidRow] = []
    padded_rows: list[dict[str, str]] = []

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if not re.sub(r'[\s"\x1a]', "", row.text).strip(separator):
            return "skip"
        if allow_short_rows and row.actual_columns < width:
            cells = next(csv.reader([row.text], delimiter=separator))
            padded_rows.append(dict(zip_longest(names, cells, fillvalue="")))
            return "skip"
        ragged_rows.append(row)
        return "error"

    names = [str(index) for index in range(width)]
    try:
        with open_decompressed(data) as stream, _raise_field_size_limit():
            grid = pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    column_names=names,
                    skip_rows=rows[start][0],
                    encoding=encoding,
                    block_size=_BLOCK_BYTES,
                    use_threads=False,  # rows are numbered only then
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    invalid_row_handler=handle_ragged_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
    except pa.ArrowInvalid as error:
        if ragged_rows:
            raise _create_ragged_row_error(
                ragged_rows[0].number, ragged_rows[0].actual_columns, width
            ) from None
        if "straddl" in str(error):
            raise LimitError(
                f"A row has over {_BLOCK_BYTES:,} bytes. Check for a stray quote, or send Parquet."
            ) from None
        raise
    _check_last_quote(data, encoding, separator, grid)
    return (
        pa.concat_tables([grid, pa.Table.from_pylist(padded_rows, grid.schema)])
        if padded_rows
        else grid
    )


def _check_last_quote(data: pa.NativeFile, encoding: str, separator: str, grid: pa.Table) -> None:
    """Raise if a quote is never closed. Arrow parses everything after it as one cell."""
    cell = grid.columns[-1][-1].as_py().strip() if len(grid) else ""
    if not re.search("[\r\n]", cell):
        return
    with open_decompressed(data) as stream:
        text = pa.transcoding_input_stream(stream, encoding, "utf-8")
        end = b"".join(deque(iter(lambda: text.read(_BLOCK_BYTES), b""), 2))
    if not end.rstrip(f"{separator} \t\r\n\x1a".encode()).endswith(b'"'):
        raise InvalidInputError(
            f"Row {len(grid):,} opens a quote that is never closed, at {cell[:40]!r}. Remove it, "
            'or quote the cell and write each " within it twice.'
        )


def _create_ragged_row_error(row_number: int, cell_count: int, width: int) -> InvalidInputError:
    return InvalidInputError(
        f"Row {row_number} has {cell_count} cells where the others have {width}. Quote any cell "
        "that holds the separator, and remove notes or totals that are not records."
    )


def match_all(values: pa.Array, pattern: str) -> bool:
    """Return whether every element of `values` matches the regular expression `pattern`."""
    # Test a short prefix first, which rejects most non-matching columns.
    return all(
        pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (values[:50], values)
    )


def find_decimal_marks(columns: dict[str, pa.Array], decimal: str) -> dict[str, str]:
    """Return the decimal mark of each column that holds only numbers.

    Args:
        columns: The text of each column's cells, apart from missing ones.
        decimal: The user's choice of mark, or "" to infer it.

    Raises:
        InvalidInputError: `decimal` is invalid, or a number such as 1,234 remains ambiguous.
    """
    if decimal not in ("", *_NUMBER_PATTERNS):
        raise InvalidInputError(f"The decimal mark must be '.' or ',', got {decimal!r:.20}.")
    candidate_marks = {
        name: [
            mark
            for mark in decimal or _NUMBER_PATTERNS
            if match_all(values, _NUMBER_PATTERNS[mark])
        ]
        for name, values in columns.items()
    }
    unambiguous_marks = {marks[0] for marks in candidate_marks.values() if len(marks) == 1}
    mark_by_column = {}
    for name, marks in candidate_marks.items():
        if len(marks) == 2:  # integers, or ambiguous values such as 1,234
            ambiguous = columns[name].filter(pc.match_substring(columns[name], ","))
            if len(ambiguous) and len(unambiguous_marks) != 1:
                raise InvalidInputError(
                    f"In column {name!r}, {ambiguous[0].as_py()!r} could have a decimal comma or a "
                    "thousands separator. Specify it with decimal=',' or decimal='.'."
                )
            mark_by_column[name] = "," if unambiguous_marks == {","} else "."
        elif marks:
            mark_by_column[name] = marks[0]
    return mark_by_column


def normalize_numbers(numbers: pa.Array, mark: str) -> pa.Array:
    """Return the same digits, with a decimal point and no thousands separator."""
    if mark == ".":
        return pc.replace_substring(numbers, ",", "")
    return pc.replace_substring(pc.replace_substring(numbers, ".", ""), ",", ".")
