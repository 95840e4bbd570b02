"""Maps each upload format to its reader, and reads workbooks, NPZ files and documents."""

import re
import zipfile
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from python_calamine import CalamineWorkbook

from mefa._common import delimited
from mefa._common.conventions import format_multi_label_error
from mefa._common.photos import is_safe_relative_path
from mefa_server import limits
from mefa_server.data.cells import name_columns
from mefa_server.data.readers import json_lines
from mefa_server.data.readers.base import FileContents, InputFormat, ReadOptions, list_tar_entries
from mefa_server.data.readers.columnar import read_feather, read_parquet, read_parquet_directory
from mefa_server.data.record_kinds import build_array_table, build_document_table
from mefa_server.data.table import find_column, format_values
from mefa_server.errors import InvalidInputError, LimitError, require_valid_input

_CELL_ADDRESS = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]*)(\d+)["']""")


def _read_workbook_grid(data: pa.NativeFile, options: ReadOptions) -> list[pa.ChunkedArray]:
    """Return the cells of the workbook's data sheet as columns of text."""
    if data.read_at(2, 0) == b"PK":
        _check_sheet_dimensions(data)
    data.seek(0)
    book = CalamineWorkbook.from_filelike(data)
    names = [name for name in book.sheet_names if name == options.sheet or not options.sheet]
    sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height > 1]
    if names and not sheets:
        raise InvalidInputError("The file holds no records.")
    if len(sheets) > 1:  # a short sheet of notes beside the data is ignored
        sheets = [sheet for sheet in sheets if sheet.height >= limits.MIN_RECORDS]
    if len(sheets) != 1:
        raise InvalidInputError(
            "`sheet` must name the sheet that holds the records, got "
            f"{options.sheet or None!r}. The sheets are {format_values(book.sheet_names)}."
        )
    columns = zip(*sheets[0].to_python(), strict=True)
    return [pa.chunked_array([map(_format_cell, cells)], pa.string()) for cells in columns]


def _format_cell(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return str(cell)


def _check_sheet_dimensions(data: pa.NativeFile) -> None:
    """Raise an error if `data` is not an .xlsx workbook, or if a sheet spans too many cells.

    One distant cell makes Calamine allocate the whole rectangle, and abort if it cannot.
    """
    with zipfile.ZipFile(data) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InvalidInputError("This is not an Excel workbook. Save it as .xlsx or as CSV.")
        for name in archive.namelist():
            addresses = _CELL_ADDRESS.findall(archive.read(name))
            row_count = max((int(row) for _, row in addresses), default=0)
            letters = {column.upper() for column, _ in addresses}
            if (
                row_count * max(map(_parse_column_letters, letters), default=0)
                > limits.MAX_WORKBOOK_CELLS
            ):
                raise LimitError(
                    f"A sheet spans more than {limits.MAX_WORKBOOK_CELLS:,} cells. Save it as CSV."
                )


def _parse_column_letters(letters: bytes) -> int:
    return sum(
        (letter - ord("@")) * 26**position for position, letter in enumerate(letters[::-1][:8])
    )


def _read_document_directory(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    """Read a tar archive of text files as a table of paths and texts."""
    entries = list_tar_entries(data)
    require_valid_input(
        len({item.name for item in entries}) == len(entries), "The archive has a duplicate path."
    )
    for entry in entries:
        require_valid_input(
            is_safe_relative_path(entry.name),
            f"{entry.name!r} is outside the directory.",
        )
        if entry.size > limits.MAX_CELL_BYTES:
            raise LimitError(
                f"{entry.name!r} has over {limits.MAX_CELL_BYTES:,} bytes. Split it into chapters."
            )
    files = ((item.name, item.read()) for item in entries)
    return FileContents(build_document_table(files, options.encoding))


def _read_array_table(data: pa.NativeFile, options: ReadOptions) -> pa.Table:
    """Read an NPZ archive of records and labels as an array table."""
    if data.read_at(2, 0) != b"PK":
        raise ValueError("it is not an archive made by numpy.savez")
    data.seek(0)
    with np.load(data, allow_pickle=False) as archive:
        label = find_column(archive.files, "y" if options.label is None else options.label, "label")
        other_names = [name for name in archive.files if name != label]
        name = (
            other_names[0]
            if len(other_names) == 1
            else find_column(other_names, "x", "array of records")
        )
        x, y = archive[name], archive[label]
    if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
        raise ValueError("it holds files that are not arrays")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 2 and x.shape[:1] == y.shape[:1]:
        raise InvalidInputError(format_multi_label_error(y))
    if y.ndim != 1 or x.ndim < 2 or len(x) != len(y) or not x.size:
        raise InvalidInputError(
            f"`x` of shape {x.shape} does not match `y` of shape {y.shape}. Pass one row of `x` "
            "and one label per record."
        )
    if x.dtype.kind not in "biuf":
        raise InvalidInputError(f"`x` must be numeric, got dtype {x.dtype}. Use a table for text.")
    if options.exclude:
        raise InvalidInputError(
            "`exclude` must be empty, because arrays have no named columns, got "
            f"{format_values(options.exclude)}."
        )
    return build_array_table(x, y)


def _read_delimited(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    grid = delimited.read_grid(data, options.encoding, options.separator)
    return FileContents(*name_columns(grid, options), is_text=True)


def _read_workbook(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    return FileContents(*name_columns(_read_workbook_grid(data, options), options), is_text=True)


def _read_npz(data: pa.NativeFile, options: ReadOptions) -> FileContents:
    return FileContents(_read_array_table(data, options), label="y")


READERS: dict[InputFormat, Callable[[pa.NativeFile, ReadOptions], FileContents]] = {
    "delimited": _read_delimited,
    "json lines": json_lines.read_json_lines,
    "parquet": read_parquet,
    "parquet folder": read_parquet_directory,
    "feather": read_feather,
    "excel": _read_workbook,
    "npz": _read_npz,
    "document folder": _read_document_directory,
}
