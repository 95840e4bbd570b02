"""Provides what all readers share: options, results, size and signature checks, and tar access."""

import re
import tarfile
import zipfile
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from mefa._common.decompression import is_zip, open_decompressed
from mefa_server import limits
from mefa_server.errors import InvalidInputError, LimitError, require_valid_input

# Python decompresses the other methods without a bound, regardless of an entry's declared size.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

_SIGNATURE_BYTES = 2**14
_TEXT_FORMATS = ("delimited", "json lines")
_CONVERT_ADVICE = "Convert it to CSV or Parquet, or load it and pass the DataFrame."
_UNPACK_ADVICE = "Unpack it first."
_ARRAY_ADVICE = "Load it, and pass the records and labels as an (x, y) pair."

InputFormat = Literal[
    "delimited",
    "json lines",
    "parquet",
    "parquet folder",
    "feather",
    "excel",
    "npz",
    "photo folder",
    "document folder",
]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The owner's options for reading one file."""

    format: InputFormat
    file_name: str = ""  # for messages
    label: str | int | None = None
    exclude: tuple[str, ...] = ()
    header: bool | None = None
    names: tuple[str, ...] = ()
    separator: str = ""
    decimal: str = ""
    encoding: str = ""
    sheet: str = ""
    photos: str = ""  # the column that holds the photos' paths
    others_name: str = "controls"  # the term in messages for the records after the members
    min_records: int = limits.MIN_RECORDS


@dataclass(frozen=True)
class FileContents:
    """The table that a reader has parsed from a file."""

    arrow: pa.Table
    notes: tuple[str, ...] = ()  # for the owner, on how the file was interpreted
    is_text: bool = False  # the cells are text, and their types must still be inferred
    label: str = ""  # set if the format itself determines the label column


@dataclass
class SizeCounter:
    """The running totals of uncompressed bytes and of cells in one upload."""

    byte_count: int = 0
    cell_count: int = 0

    def add(self, *, byte_count: int = 0, cell_count: int = 0) -> None:
        """Add to the totals, and raise `LimitError` if either exceeds its limit."""
        self.byte_count += max(byte_count, 0)
        self.cell_count += max(cell_count, 0)
        check_unpacked_size(self.byte_count, self.cell_count)


def check_unpacked_size(byte_count: int = 0, cell_count: int = 0) -> None:
    """Raise `LimitError` if the uncompressed `byte_count` or `cell_count` exceeds its limit."""
    if byte_count > limits.MAX_UNPACKED_BYTES or cell_count > limits.MAX_CELLS:
        raise LimitError(
            f"The file unpacks to more than {limits.MAX_UNPACKED_BYTES:,} bytes or "
            f"{limits.MAX_CELLS:,} cells."
        )


def check_column_count(count: int) -> None:
    """Raise `LimitError` if `count` exceeds the column limit."""
    if count > limits.MAX_COLUMNS:
        raise LimitError(f"The file has {count:,} columns; the limit is {limits.MAX_COLUMNS:,}.")


def check_zip_archive(data: pa.NativeFile) -> None:
    """Check the size, encryption and compression of a zip file, such as a workbook or NPZ file."""
    if not is_zip(data):
        return
    with zipfile.ZipFile(data) as archive:
        entries = archive.infolist()
    check_unpacked_size(sum(entry.file_size for entry in entries))
    if any(entry.header_offset < 0 for entry in entries):
        raise ValueError("Seek out of bounds")  # a disk file would report "Invalid argument"
    if any(entry.flag_bits & 1 for entry in entries):
        raise InvalidInputError("The zip archive has a password. Unpack it first.")
    if any(entry.compress_type not in _ZIP_METHODS for entry in entries):
        raise InvalidInputError(
            "The zip archive is compressed by a method other than Deflate. Unpack it first."
        )


@dataclass(frozen=True)
class _Signature:
    name: str
    pattern: bytes
    advice: str = _CONVERT_ADVICE
    format: InputFormat | None = None  # None if the format is unsupported


# These match a file's first bytes. No pattern is only letters, which could be a column's name.
_PREFIX_SIGNATURES = (
    _Signature(
        "Parquet",
        rb"PAR1\x15",
        "Give it the extension .parquet, and do not compress it.",
        "parquet",
    ),
    _Signature(
        "Feather",
        rb"ARROW1\0|\xff{4}",
        "Give it the extension .feather, and do not compress it.",
        "feather",
    ),
    _Signature(
        "an Excel workbook",
        rb"\xd0\xcf\x11\xe0",
        "Give it the extension .xls, and do not compress it.",
        "excel",
    ),
    _Signature("an archive within an archive", rb"PK\x03\x04", _UNPACK_ADVICE),
    _Signature("a tar archive", rb"(?s).{257}ustar(\0|  \0)", _UNPACK_ADVICE),
    _Signature("a 7-Zip or RAR archive", rb"7z\xbc\xaf|Rar!\x1a", _UNPACK_ADVICE),
    _Signature("compressed with bzip2", rb"BZh\d1AY&SY", _UNPACK_ADVICE),
    _Signature("compressed with xz", rb"\xfd7zXZ", _UNPACK_ADVICE),
    _Signature(
        "compressed with Zstandard or LZ4", rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18", _UNPACK_ADVICE
    ),
    _Signature(
        "a pickle", rb"\x80[\x02-\x05]", "Load it yourself, and pass the DataFrame or arrays."
    ),
    _Signature("a single NumPy array", rb"\x93NUMPY", _ARRAY_ADVICE),
    _Signature("Feather of version 1", rb"FEA1\0"),
    _Signature("ORC", rb"ORC[\0-\x08\x0e-\x1f]|ORC\n[\0-\x08\x0e-\x1f]"),
    _Signature("Avro", rb"Obj\x01"),
    _Signature("HDF5", rb"\x89HDF"),
    _Signature("a MATLAB file", rb"MATLAB \d\.\d MAT-file"),
    _Signature("an SQLite database", rb"SQLite format 3\0"),
    _Signature("a DuckDB database", rb"(?s).{8}DUCK.\0"),
    _Signature("a Stata file", rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\0"),
    _Signature("an SPSS file", rb"\$FL[23]@\(#\)"),
    _Signature("a SAS file", rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}"),
    _Signature("an R data file", rb"(RD[XA]\d\n)?X\n\0\0\0"),
    _Signature("a PDF document", rb"%PDF-\d"),
    _Signature(
        "a single image", rb"\x89PNG|\xff\xd8\xff", "Pass a directory of CLASS/IMAGE files."
    ),
    _Signature("ARFF", rb"(?i)(\s|%[^\n]*\n)*@relation\s"),
    _Signature(
        "LIBSVM text", rb"(#[^\n]*\n)*[-+\d.,]+( (qid|\d+):[-+\d.e]+){2,} *\r?\n", _ARRAY_ADVICE
    ),
    _Signature(
        "an SQL script", rb"(?i)(\s|--[^\n]*\n)*(create table |insert into |/\*!\d|set \w+ = )"
    ),
    _Signature("a Markdown table", rb"\|[^\n]*\n\|[-:| ]*-[-:| ]*\r?\n"),
    _Signature("a Git LFS pointer", rb"version \S+git-lfs\S+\s+oid ", "Run `git lfs pull` first."),
)
# These match the name of an entry in a zip archive.
_ZIP_ENTRY_SIGNATURES = (
    _Signature("an Excel workbook", rb"xl/workbook\.xml$", "Give it the extension .xlsx.", "excel"),
    _Signature("a NumPy archive", rb"[^/]*\.npy$", "Give it the extension .npz.", "npz"),
    _Signature("a binary Excel workbook", rb"xl/workbook\.bin$", "Save it as .xlsx or as CSV."),
    _Signature("an OpenDocument file", rb"META-INF/manifest\.xml$", "Save it as .xlsx or as CSV."),
    _Signature("a Numbers spreadsheet", rb"Index/Document\.iwa$", "Export it as .xlsx or as CSV."),
    _Signature("a Word document", rb"word/document\.xml$"),
    _Signature("saved by PyTorch", rb"[^/]*/data\.pkl$", _ARRAY_ADVICE),
)


def check_file_signature(data: pa.NativeFile, declared: InputFormat) -> None:
    """Raise `InvalidInputError` if the signature of `data` shows a format other than `declared`."""
    # A tar archive starts with a file's name, which can look like anything.
    signature = None if declared == "document folder" else _detect_signature(data, declared)
    if signature and signature.format != declared:
        reason = f"not {declared}" if signature.format else "which is not read"
        raise InvalidInputError(f"The file is {signature.name}, {reason}. {signature.advice}")


def _detect_signature(data: pa.NativeFile, declared: InputFormat) -> _Signature | None:
    if is_zip(data):
        with zipfile.ZipFile(data) as archive:
            names = [name.encode() for name in archive.namelist()]
        matches = [
            signature
            for signature in _ZIP_ENTRY_SIGNATURES
            if any(map(re.compile(signature.pattern).match, names))
        ]
        if matches or declared not in _TEXT_FORMATS:
            return next(iter(matches), None)
    with open_decompressed(data) as stream:
        head = stream.read(_SIGNATURE_BYTES)
    return next(
        (signature for signature in _PREFIX_SIGNATURES if re.match(signature.pattern, head)), None
    )


@dataclass(frozen=True)
class TarEntry:
    """The location of one regular file within a tar archive."""

    name: str
    archive: pa.NativeFile
    start: int
    size: int

    def read(self) -> bytes:
        """Read the file's contents in place, without extracting it."""
        return bytes(self.archive.read_at(self.size, self.start))


def list_tar_entries(archive: pa.NativeFile) -> list[TarEntry]:
    """Return the files in the tar `archive`, without its directories.

    Raises:
        InvalidInputError: The archive is not a plain tar file, or an entry is not a regular file.
        LimitError: An entry's name is too long.
    """
    with _open_tar(archive) as tar:
        try:
            return [_make_tar_entry(archive, info) for info in tar if not info.isdir()]
        except (tarfile.TarError, ValueError) as error:
            raise _make_tar_error(error) from None


def open_table_entry(archive: pa.NativeFile) -> pa.NativeFile:
    """Open the first entry of a photo archive, which is the table of the photos' paths."""
    with _open_tar(archive) as tar:
        if not (first := tar.next()):
            raise _make_tar_error("it is empty")
    if first.size > limits.MAX_UPLOAD_BYTES:
        raise LimitError(
            f"The table has {first.size:,} bytes; the limit is {limits.MAX_UPLOAD_BYTES:,}."
        )
    return pa.BufferReader(_make_tar_entry(archive, first).read())


def _open_tar(archive: pa.NativeFile) -> tarfile.TarFile:
    archive.seek(0)
    try:
        return tarfile.TarFile(fileobj=archive, encoding="utf-8")
    except (tarfile.TarError, ValueError) as error:
        raise _make_tar_error(error) from None


def _make_tar_entry(archive: pa.NativeFile, info: tarfile.TarInfo) -> TarEntry:
    is_regular = info.isreg() and not info.issparse()
    require_valid_input(
        is_regular, f"{info.name!r:.200} is a link or another special file. Send a regular file."
    )
    if len(info.name) > limits.MAX_NAME_CHARACTERS:
        raise LimitError(
            f"{info.name!r:.200} is over {limits.MAX_NAME_CHARACTERS:,} characters long."
        )
    return TarEntry(info.name, archive, info.offset_data, info.size)


def _make_tar_error(cause: object) -> InvalidInputError:
    return InvalidInputError(
        f"A directory must be uploaded as a plain tar archive, but the upload is invalid: {cause}."
    )
