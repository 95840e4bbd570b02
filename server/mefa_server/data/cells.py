"""Converts a grid of text cells to a table: infers its types, header and annotation rows."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import mefa.errors
from mefa._common.conventions import fold_name
from mefa._common.delimited import find_decimal_marks, match_all, normalize_numbers, trim_grid
from mefa_server.data.readers.base import ReadOptions
from mefa_server.data.table import find_column, format_values
from mefa_server.errors import InvalidInputError

# Databases and their tools write these for a null. They count as missing in any column.
NULL_MARKERS = ("NULL", "\\N", "<NULL>", "<null>", "(NULL)", "(null)", "[NULL]", "[null]", "<NA>")
# These mean "missing" only among numbers or booleans: in a text column "NA" may be Namibia.
_NUMERIC_NULL_TEXTS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")
MISSING_TEXTS = tuple(dict.fromkeys([*_NUMERIC_NULL_TEXTS, *map(str.lower, NULL_MARKERS)]))

_MAX_DISTINCT_CODES = 100  # a column with more distinct texts holds measurements, not codes

NUMBER_PATTERN = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_NUMBER_PREFIX = re.compile(r"[-+<>$€£]?[.,]?\d")  # the start of a number, an amount or a date
_TOTAL_PATTERN = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_MAX_ANNOTATION_ROWS = 3  # at each end; loggers and survey tools write two under the header
_SAMPLE_ROWS = 50

SparseRow = dict[int, str]  # the non-missing cells, by column index


@dataclass(frozen=True)
class TypedTable:
    """A table with inferred types, the original text of its cells, and notes for the owner."""

    arrow: pa.Table
    # The original text of each cell whose value renders differently, and null for other cells.
    original_text: dict[str, pa.DictionaryArray | pa.ChunkedArray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def infer_column_types(
    text: dict[str, pa.ChunkedArray],
    decimal: str,
    *,
    parse_dates: bool,
    keep_codes: bool = True,
    label: str | None = None,
) -> TypedTable:
    """Infer the type of each column in `text`, and convert the column to it.

    Args:
        text: The columns by name. It is emptied, so that each column is freed once converted.
        decimal: The decimal mark, or "" to detect it.
        parse_dates: Whether to parse ISO dates, as for workbooks. The dates of a text file stay
            text, as they do in pandas.
        keep_codes: Whether a column that distinguishes values such as 1.1 and 1.10 stays text.
        label: The label column. With `keep_codes`, any two such values keep it as text.
    """
    # Each distinct value is parsed once, however many cells hold it.
    values, missing = {}, {}
    for name in text:
        values[name], missing[name] = _split_missing(pc.unique(_to_large_string(text[name])))
    try:
        decimal_marks = find_decimal_marks(values, decimal)
    except mefa.errors.InvalidInputError as error:
        raise InvalidInputError(str(error)) from None
    typed, original_text, notes = {}, {}, []
    for name in list(text):
        distinct, decimal_mark = values.pop(name), decimal_marks.get(name)
        spellings = normalize_numbers(distinct, decimal_mark) if decimal_mark else distinct
        converted = _parse_values(
            spellings, are_numbers=bool(decimal_mark), parse_dates=parse_dates
        )
        # The chunks are combined, as they would share allocator pages with the freed text.
        column = _to_large_string(text.pop(name)).combine_chunks()
        if converted is None:
            typed[name] = _replace_null_markers(column)
            if markers := [
                marker for marker in missing[name].to_pylist() if marker in NULL_MARKERS
            ]:
                notes.append(f"{name!r}: {format_values(markers)} is read as a missing value.")
                known = pa.array(markers, column.type)
                original_text[name] = pa.DictionaryArray.from_arrays(
                    pc.index_in(column, known), known
                )
            continue
        if keep_codes and (
            collisions := _find_colliding_codes(spellings, converted, name == label)
        ):
            notes.append(
                f"{name!r}: read as text, since "
                f"{format_values(distinct.take(collisions).to_pylist())} would be one number. If "
                "they are, spell them alike and store the file again."
            )
            converted = spellings
        indices = pc.index_in(column, pa.concat_arrays([distinct, missing[name]]))
        converted = pa.concat_arrays([converted, pa.nulls(len(missing[name]), converted.type)])
        typed[name] = converted.take(indices)
        nondefault = _find_nondefault_text(pa.concat_arrays([spellings, missing[name]]), converted)
        if nondefault is not None:
            original_text[name] = nondefault.take(indices)
    return TypedTable(pa.table(typed), original_text, tuple(notes))


def _to_large_string(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to 64-bit offsets. A grid's 32-bit offsets cannot span more than 2 GiB."""
    return column.cast(pa.large_string())


def _replace_null_markers(text: pa.Array) -> pa.Array:
    is_missing = pc.is_in(text, pa.array(["", *NULL_MARKERS], text.type))
    return pc.if_else(is_missing, None, text) if pc.any(is_missing).as_py() else text


def _split_missing(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_TEXTS))
    return cells.filter(pc.invert(is_missing)), cells.filter(is_missing)


def _parse_values(values: pa.Array, *, are_numbers: bool, parse_dates: bool) -> pa.Array | None:
    try:
        if parse_dates and match_all(values, r"^\d{4}-\d\d-\d\d"):
            return values.cast(pa.timestamp("us"))
        if not are_numbers:
            return values.cast(pa.bool_()) if match_all(values, "^(?i:true|false)$") else None
        if match_all(values, r"^[-+]?\d+$"):
            return values.cast(pa.int64())  # intentionally fails on phone numbers and long codes
        if pc.any(pc.match_substring_regex(values, r"^[-+]?\d{17,}$")).as_py():
            return None
        return values.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _find_colliding_codes(spellings: pa.Array, values: pa.Array, is_label: bool) -> list[int]:
    """Return the indices of some texts that parse to one number, if the column holds codes."""
    if not pa.types.is_floating(values.type) or (
        len(values) > _MAX_DISTINCT_CODES and not is_label
    ):
        return []
    texts_by_number: dict[float, dict[str, int]] = {}
    for index, number in enumerate(values.to_pylist()):
        if number % 1 > 0:  # 1 and 1.0 are never distinct codes
            texts_by_number.setdefault(number, {})[spellings[index].as_py()] = index
    merged = [list(indices.values()) for indices in texts_by_number.values() if len(indices) > 1]
    is_mixed_formatting = len(merged) > len(texts_by_number) / 2
    return merged[0] if merged and (is_label or not is_mixed_formatting) else []


def _find_nondefault_text(spellings: pa.Array, values: pa.Array) -> pa.DictionaryArray | None:
    """Return `spellings` with a null for each that is its value's default rendering.

    Return None if all of them are.
    """
    differs = pc.not_equal(spellings, values.cast(spellings.type).fill_null(""))
    nondefault = spellings.filter(differs)
    if not len(nondefault):
        return None
    is_nondefault = differs.to_numpy(zero_copy_only=False)
    narrowest = np.min_scalar_type(-len(nondefault))  # signed, as Arrow prefers
    indices = pa.array((is_nondefault.cumsum() - 1).astype(narrowest), mask=~is_nondefault)
    return pa.DictionaryArray.from_arrays(indices, nondefault)


def drop_annotation_rows(grid: pa.Table, has_header: bool) -> tuple[pa.Table, tuple[str, ...]]:
    """Return `grid` without its unit and summary rows, and a note on each dropped row."""
    # The rows in the middle are certainly records.
    records = grid.slice(_MAX_ANNOTATION_ROWS, max(len(grid) - 2 * _MAX_ANNOTATION_ROWS, 0))
    if not len(records):
        return grid, ()
    sample = _to_sparse_rows(records.slice(0, _SAMPLE_ROWS))
    filled = {index for row in sample for index in row}
    numeric = filled - {
        n for row in sample for n, cell in row.items() if not _NUMBER_PREFIX.match(cell)
    }
    first = _to_sparse_rows(grid.slice(0, _MAX_ANNOTATION_ROWS)) if has_header else []
    last = reversed(_to_sparse_rows(grid.slice(len(grid) - _MAX_ANNOTATION_ROWS)))
    units = list(takewhile(lambda row: _is_unit_row(row, numeric, records), first))
    totals = list(takewhile(lambda row: _is_total_row(row, filled, numeric, records), last))
    notes = tuple(
        f"The row {format_values(list(row.values()), 6)} is taken for {kind}, not for a record, "
        "and is left out of releases."
        for kind, rows in (("units or descriptions", units), ("a summary", totals))
        for row in rows
    )
    return grid.slice(len(units), len(grid) - len(units) - len(totals)), notes


def _to_sparse_rows(grid: pa.Table) -> list[SparseRow]:
    rows = zip(*(column.to_pylist() for column in grid.columns), strict=True)
    return [
        {n: cell for n, cell in enumerate(row) if cell.lower() not in MISSING_TEXTS} for row in rows
    ]


def _is_unit_row(row: SparseRow, numeric: set[int], records: pa.Table) -> bool:
    """Return whether `row` has words above numeric columns.

    A single such word among other values is treated as part of a record.
    """
    words = [index for index in numeric & row.keys() if not _NUMBER_PREFIX.match(row[index])]
    return (
        len(words) >= (1 if len(words) == len(row) else 2)
        and not any(map(NUMBER_PATTERN.fullmatch, row.values()))
        and not any(_occurs_in(cell, records[index]) for index, cell in row.items())
    )


def _is_total_row(row: SparseRow, filled: set[int], numeric: set[int], records: pa.Table) -> bool:
    """Return whether `row` has a word such as "Total", followed only by numbers.

    A record of a company named Total is distinguished by filling the same columns as other records.
    """
    if len(row) < 2:
        return False
    (index, word), *rest = row.items()
    return (
        bool(_TOTAL_PATTERN.fullmatch(word))
        and all(_NUMBER_PREFIX.match(cell) for _, cell in rest)
        and (index in numeric or bool(filled - numeric - row.keys()))
        and not _occurs_in(word, records[index])
    )


def _occurs_in(cell: str, column: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.equal(column, cell)).as_py())


def name_columns(
    columns: list[pa.ChunkedArray], options: ReadOptions
) -> tuple[pa.Table, tuple[str, ...]]:
    """Return the trimmed records of a grid under their column names, and notes for the owner.

    The list `columns` is modified in place.
    """
    trim_grid(columns)
    grid = pa.table(columns, [str(index) for index in range(len(columns))])
    if len(grid) < 2:
        raise InvalidInputError("The file holds no records.")
    head = grid.slice(0, _SAMPLE_ROWS).columns
    rows = list(zip(*(column.to_pylist() for column in head), strict=True))
    start = _find_first_table_row(rows, options.label)
    grid, rows = grid.slice(start), rows[start:]
    # Drop empty columns, which come from trailing separators or from a sheet's layout.
    nonempty_indices = [
        n for n, column in enumerate(grid.columns) if pc.max(pc.binary_length(column)).as_py() > 0
    ]
    grid = grid.select(nonempty_indices)
    rows = [tuple(row[n] for n in nonempty_indices) for row in rows]
    if has_header := _has_header(grid, rows, options):
        names = [name or f"Unnamed: {index}" for index, name in enumerate(rows[0])]
        grid = grid.slice(1)
        _reject_repeated_header(grid, rows[0])
    else:
        names = [str(index) for index in range(len(nonempty_indices))]
    if options.names and len(options.names) != len(names):
        raise InvalidInputError(
            f"`names` must have {len(names)} entries, one per column, got {len(options.names)}."
        )
    return drop_annotation_rows(grid.rename_columns(list(options.names) or names), has_header)


def check_unique_names(names: list[str]) -> None:
    """Raise `InvalidInputError` if a column name occurs more than once."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidInputError(
            f"Several columns are named {format_values(repeated)}. Rename them or, if the file has "
            "no header, pass header=False."
        )


def _find_first_table_row(rows: list[tuple[str, ...]], label: str | int | None) -> int:
    """Return the index of the first row after any titles, which have far fewer cells than usual."""
    counts = [sum(map(bool, row)) for row in rows]
    median_count = sorted(counts)[len(counts) // 2]
    for index, row in enumerate(rows[:-1]):
        names_label = isinstance(label, str) and fold_name(label) in map(fold_name, row)
        if counts[index] > median_count / 2 or (names_label and counts[index] > 1):
            return index
        if any(NUMBER_PATTERN.fullmatch(cell) for cell in row) and not isinstance(label, str):
            return index  # a record with many missing values
    return 0


def _has_header(grid: pa.Table, rows: list[tuple[str, ...]], options: ReadOptions) -> bool:
    if options.header is not None:
        return options.header
    label = options.label
    if options.names:
        if list(map(fold_name, options.names)) == list(map(fold_name, rows[0])):
            return True
        if isinstance(label, str):
            label = options.names.index(find_column(options.names, label, "label column"))
    if isinstance(label, str):
        return True
    for first, *rest in zip(*rows, strict=True):
        cells = [cell for cell in rest if cell.lower() not in MISSING_TEXTS]
        numbers = cells and all(NUMBER_PATTERN.fullmatch(cell) for cell in cells)
        if numbers and first.lower() not in MISSING_TEXTS and not NUMBER_PATTERN.fullmatch(first):
            return True
    if rows[0] == tuple(map(str, range(len(rows[0])))):
        return True  # as pandas writes a frame with no names
    if label is None:
        if not _may_start_with_record(rows):
            return True
    else:
        labels = grid[find_column(grid.column_names, label, "label column")]
        if pc.any(pc.equal(labels.slice(1), labels[0])).as_py():
            return False
    raise InvalidInputError(
        f"The first row, {format_values(rows[0], 6)}, could be a header or a record. "
        "Pass header=True or header=False."
    )


def _may_start_with_record(rows: list[tuple[str, ...]]) -> bool:
    """Return whether the first row could be a record.

    A record that is mistaken for a header would be in every release, whatever its role.
    """
    numbers = [cell for cell in rows[0] if NUMBER_PATTERN.fullmatch(cell)]
    counts = ([str(start + n) for n in range(len(numbers))] for start in (0, 1))
    words = ((first, rest) for first, *rest in zip(*rows, strict=True) if first not in numbers)
    is_numbering = len(numbers) != 1 and numbers in counts
    return not is_numbering or any(first and first in rest for first, rest in words)


def _reject_repeated_header(grid: pa.Table, header: tuple[str, ...]) -> None:
    same = reduce(pc.and_, map(pc.equal, grid.columns, header, strict=True))
    if pc.any(same).as_py():
        raise InvalidInputError(
            f"Record {pc.index(same, True).as_py() + 1} repeats the header, as when files are "
            "joined. Remove that row or, if the file has no header, pass header=False."
        )
