"""Validates output paths, selects their file formats, and writes new directories."""

import io
import os
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mefa._common.photos import is_safe_relative_path
from mefa._io.files import FilePath, convert_os_errors, expand_path
from mefa.errors import InvalidInputError
from mefa.v1 import datasets_pb2 as pb

# Each name is also the format's file suffix.
FORMAT_NAMES = {
    pb.FILE_FORMAT_DELIMITED: "csv",
    pb.FILE_FORMAT_TSV: "tsv",
    pb.FILE_FORMAT_CSV_GZIP: "csv.gz",
    pb.FILE_FORMAT_TSV_GZIP: "tsv.gz",
    pb.FILE_FORMAT_PARQUET: "parquet",
    pb.FILE_FORMAT_JSON_LINES: "jsonl",
    pb.FILE_FORMAT_EXCEL: "xlsx",
    pb.FILE_FORMAT_NPZ: "npz",
}
_FORMAT_BY_SUFFIX = {f".{name}": file_format for file_format, name in FORMAT_NAMES.items()} | {
    ".pq": pb.FILE_FORMAT_PARQUET,
    ".ndjson": pb.FILE_FORMAT_JSON_LINES,
}
DIRECTORY_FORMATS = (pb.FILE_FORMAT_PHOTO_FOLDER, pb.FILE_FORMAT_DOCUMENT_FOLDER)
_FILE_SUFFIXES = (*_FORMAT_BY_SUFFIX, ".zip", ".tar", ".gz", ".tgz")  # never a directory name


def check_new_directory(path: FilePath) -> None:
    """Raise `InvalidInputError` unless `path` is a new or empty directory whose parent exists.

    Existing files could be controls, or could replace the omissions by which a copy is traced.
    """
    target = expand_path(path)
    with convert_os_errors("write", path):
        if not os.path.isdir(target.parent):
            raise InvalidInputError(
                f"The parent directory {target.parent} does not exist. Name a new directory in one "
                "that exists."
            )
        if os.path.lexists(target) and not (target.is_dir() and not os.listdir(target)):
            raise InvalidInputError(
                f"{target} is not an empty directory. Records are never written among other files: "
                "name a new directory."
            )


def save_directory(path: FilePath, files: Iterable[tuple[str, bytes]]) -> Path:
    """Write all of `files` or none into the new or empty directory `path`.

    `files` are (relative path, contents) pairs. Only the current user can read them.
    """
    check_new_directory(target := expand_path(path))
    is_new = not target.exists()
    try:
        target.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=".partial-") as temporary_directory:
            for name, contents in files:
                _write_new_file(Path(temporary_directory), name, contents)
            _move_all_or_none(Path(temporary_directory), target)
    except OSError as error:
        raise InvalidInputError(
            f"Cannot write {error.filename or path}: {error.strerror}."
        ) from None
    finally:
        if is_new:
            with suppress(OSError):  # removed only if it is empty
                target.rmdir()
    return target


def _move_all_or_none(source: Path, target: Path) -> None:
    entries = list(source.iterdir())
    try:
        for entry in entries:
            entry.rename(target / entry.name)
    except BaseException:
        for entry in (entry for entry in entries if not entry.exists()):
            (target / entry.name).rename(entry)
        raise


def _write_new_file(directory: Path, name: str, contents: bytes) -> None:
    if not is_safe_relative_path(name):
        raise InvalidInputError(
            f"{name!r} would be outside the output directory. Nothing was written."
        )
    (directory / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / name).touch(0o600, exist_ok=False)  # fails on a case-insensitive collision
    (directory / name).write_bytes(contents)


def unpack_archive(chunks: Iterator[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield (path, contents) for each regular file in the tar stream `chunks`."""
    with tarfile.open(
        fileobj=io.BufferedReader(_ChunkReader(chunks)), mode="r|", encoding="utf-8"
    ) as tar:
        for entry in tar:
            if entry.isreg() and (file := tar.extractfile(entry)):
                yield entry.name, file.read()


class _ChunkReader(io.RawIOBase):
    """A readable binary stream over an iterator of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._chunk.readinto(buffer)) and (chunk := next(self._chunks, None)):
            self._chunk = io.BytesIO(chunk)
        return count


def list_release_formats(
    *, is_array: bool = False, has_photos: bool = False, has_documents: bool = False
) -> list[pb.FileFormat.ValueType]:
    """Return the file formats in which such a dataset can be released or exported."""
    if is_array:
        return [pb.FILE_FORMAT_NPZ, *[pb.FILE_FORMAT_PHOTO_FOLDER] * has_photos]
    if has_photos:
        return [pb.FILE_FORMAT_PARQUET, pb.FILE_FORMAT_PHOTO_FOLDER]
    table_formats = [
        file_format
        for file_format in _FORMAT_BY_SUFFIX.values()
        if file_format != pb.FILE_FORMAT_NPZ
    ]
    return [*table_formats, *[pb.FILE_FORMAT_DOCUMENT_FOLDER] * has_documents]


def select_release_format(path: FilePath, allowed: Collection[int]) -> pb.FileFormat.ValueType:
    """Return the format among `allowed` that `path` names.

    Raises:
        InvalidInputError: `path` names no allowed format, or is not a valid destination.
    """
    suffixes = [
        suffix for suffix, file_format in _FORMAT_BY_SUFFIX.items() if file_format in allowed
    ]
    directory_formats = [file_format for file_format in DIRECTORY_FORMATS if file_format in allowed]
    suffix = _validate_suffix(path, suffixes, allow_directory=bool(directory_formats))
    return _FORMAT_BY_SUFFIX[suffix] if suffix else directory_formats[0]


def check_queries_destination(path: FilePath, schema: pb.Schema) -> None:
    """Raise `InvalidInputError` unless `path` is a valid destination for queries of `schema`."""
    if get_photo_column(schema):
        _validate_suffix(path, [], allow_directory=True)
    elif schema.task == pb.TASK_LANGUAGE:
        _validate_suffix(path, [".jsonl", ".csv", ".parquet"])
    else:
        _validate_suffix(path, [".npz"] if schema.features[0].shape else [".csv", ".parquet"])


def get_photo_column(schema: pb.Schema) -> str:
    """Return the name of the photo column of `schema`, or "" if it has none."""
    return next(
        (column.name for column in schema.features if column.type == pb.VALUE_TYPE_PHOTO), ""
    )


def _validate_suffix(
    path: FilePath, allowed: Collection[str], *, allow_directory: bool = False
) -> str:
    """Validate `path` as a destination, and return its suffix, or "" for a directory.

    This runs before the download, because requesting records can count as disclosing them.
    """
    target = expand_path(path)
    full_suffix = "".join(target.suffixes).lower()
    if allow_directory and not full_suffix.endswith(_FILE_SUFFIXES):
        check_new_directory(target)
        return ""
    suffixes = [suffix for suffix in allowed if full_suffix.endswith(suffix)]
    if not suffixes or not os.path.isdir(target.parent) or os.path.isdir(target):
        suffix_list = " or ".join(", ".join(allowed).rsplit(", ", 1))
        alternatives = ["a new directory"] if allow_directory else []
        alternatives += [f"a {suffix_list} file"] if suffix_list else []
        raise InvalidInputError(
            f"Name {' or '.join(alternatives)} in a directory that exists, got {target}."
        )
    return suffixes[0]
