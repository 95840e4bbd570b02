"""Opens gzip and zip files as streams, with a limit on their decompressed size."""

import codecs
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

import pyarrow as pa

from mefa.errors import InvalidInputError, LimitError

MAX_UNPACKED_BYTES = 4 * 2**30  # after decompression
_HEAD_BYTES = 2**20
_BLOCK_BYTES = 2**22
_MAX_LISTED_FILES = 6  # in an error message
_DOCUMENTATION_PATTERN = re.compile(
    r"(^|/)(readme|licen[cs]e)(\.txt)?$|\.(md|pdf|names)$", re.IGNORECASE
)


def is_zip(data: pa.NativeFile) -> bool:
    """Return whether `data` starts with a zip signature."""
    return data.read_at(4, 0) in (b"PK\x03\x04", b"PK\x05\x06")  # the second: an empty archive


def is_hidden_data_path(path: str) -> bool:
    """Return whether the relative `path` is a tool's metadata, such as _SUCCESS or __MACOSX."""
    return any(
        part.startswith(".") or (part.startswith("_") and "=" not in part)
        for part in PurePosixPath(path).parts
    )


def list_data_files(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Return the files of `archive` except hidden ones and documentation, or else all of them."""
    files = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
    return [
        entry
        for entry in files
        if not is_hidden_data_path(entry.filename)
        and not _DOCUMENTATION_PATTERN.search(entry.filename)
    ] or files


@contextmanager
def open_decompressed(data: pa.NativeFile) -> Iterator[pa.NativeFile]:
    """Open `data` as a stream, decompressing it if it is gzip or zip.

    Raises:
        InvalidInputError: A zip archive does not contain exactly one data file.
    """
    if not is_zip(data):
        compression = "gzip" if data.read_at(2, 0) == b"\x1f\x8b" else None
        with pa.input_stream(data.get_stream(0, data.size()), compression) as stream:
            yield stream
        return
    with zipfile.ZipFile(data) as archive, archive.open(_get_single_file(archive).filename) as file:
        yield pa.PythonFile(file, "r")


def _get_single_file(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    files = list_data_files(archive)
    if len(files) != 1:
        names = ", ".join(repr(entry.filename[-60:]) for entry in files[:_MAX_LISTED_FILES])
        raise InvalidInputError(
            f"The zip archive holds {len(files):,} files [{names}], and one table is read at a "
            "time. Extract it, and pass the file or the directory that has the records."
        )
    return files[0]


def validate_and_read_head(data: pa.NativeFile, encoding: str) -> str:
    """Validate the encoding and size of a text file, and return its first mebibyte as text.

    The whole file is streamed, so that an invalid one is rejected before it is held in memory.

    Raises:
        InvalidInputError: `encoding` is not a text encoding, or `data` does not decode with it.
        LimitError: The decompressed size exceeds `MAX_UNPACKED_BYTES`.
    """
    try:
        "".encode(encoding)  # rejects codecs that are not text encodings
        decoder = codecs.getincrementaldecoder(encoding)()
    except LookupError, UnicodeError:
        raise InvalidInputError(f"{encoding!r} is not the name of a text encoding.") from None
    try:
        with open_decompressed(data) as stream:
            head, size = decoder.decode(stream.read(_HEAD_BYTES)), _HEAD_BYTES
            while block := stream.read(_BLOCK_BYTES):
                decoder.decode(block)
                if (size := size + len(block)) > MAX_UNPACKED_BYTES:
                    raise LimitError(f"The file unpacks to more than {MAX_UNPACKED_BYTES:,} bytes.")
        decoder.decode(b"", final=True)
    except UnicodeError:
        raise InvalidInputError(
            f"The file is not {encoding} text. Save it as UTF-8, or name its encoding, "
            "such as encoding='cp1252' or 'utf-16'."
        ) from None
    return head.removeprefix("\ufeff")
