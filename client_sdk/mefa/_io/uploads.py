"""Converts a path, a table or a pair of arrays to an upload."""

import io
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from mefa._io.destinations import list_release_formats
from mefa._io.files import PARQUET_SUFFIXES, FilePath, Payload, expand_path, hash_path, read_file
from mefa.errors import InvalidInputError
from mefa.v1 import datasets_pb2 as pb

if TYPE_CHECKING:
    import pandas as pd

type Data = "FilePath | pd.DataFrame | ArrowTable | tuple[Any, Any]"
type Label = str | int | None

_INPUT_FORMAT_BY_SUFFIX = {
    **dict.fromkeys(PARQUET_SUFFIXES, pb.FILE_FORMAT_PARQUET),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), pb.FILE_FORMAT_FEATHER),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), pb.FILE_FORMAT_JSON_LINES),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), pb.FILE_FORMAT_EXCEL),
    ".npz": pb.FILE_FORMAT_NPZ,
}


class ArrowTable(Protocol):
    """A table with Arrow's stream interface, such as a Polars DataFrame or a DuckDB relation."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def create_upload(
    data: Data, label: Label, source: pb.Source
) -> tuple[pb.FileFormat.ValueType, Payload, Label]:
    """Prepare `data` for upload.

    Args:
        data: A file or directory path, an in-memory table, or an `(x, y)` pair.
        label: The name or position of the label column, if any.
        source: The read options. If `source.photos` is set, the listed photos are included.

    Returns:
        The file format, the payload, and the name or position of the label in that payload.
    """
    # The imports are lazy, because a file is uploaded unchanged and does not need pandas.
    path = expand_path(data) if isinstance(data, str | os.PathLike) else None
    if path and os.path.isdir(path):
        from mefa._io.archives import (
            create_document_payload,
            create_photo_directory_payload,
            is_document_directory,
            is_parquet_directory,
            zip_parquet_directory,
        )

        if source.photos:
            raise InvalidInputError(
                f"`photos` names a column of a table, but {path} is a directory."
            )
        if is_parquet_directory(path):
            contents = zip_parquet_directory(path)
            return pb.FILE_FORMAT_PARQUET_FOLDER, Payload.from_bytes(contents), label
        if is_document_directory(path):
            return pb.FILE_FORMAT_DOCUMENT_FOLDER, create_document_payload(path), label
        return pb.FILE_FORMAT_PHOTO_FOLDER, create_photo_directory_payload(path), None
    if path:
        contents = read_file(path)
        file_format = _detect_format(path, contents)
    else:
        from mefa._io.serialization import serialize_data

        file_format, contents, label = serialize_data(data, label)
    if not source.photos:
        return file_format, Payload.from_bytes(contents), label
    from mefa._io.archives import create_photo_table_payload, read_photo_paths

    paths = read_photo_paths(contents, file_format, source)
    return (
        file_format,
        create_photo_table_payload(contents, paths, path.parent if path else Path()),
        label,
    )


def infer_release_formats(path: Path, *, has_paths: bool) -> list[pb.FileFormat.ValueType]:
    """Return the possible release formats of `path`, as far as is known before it is stored.

    `has_paths` is whether it is a table with a column of photo paths.
    """
    from mefa._io.archives import is_document_directory, is_parquet_directory

    if path.is_dir() and not is_parquet_directory(path):
        if is_document_directory(path):
            return list_release_formats(has_documents=True)
        return [pb.FILE_FORMAT_NPZ, *list_release_formats(is_array=False, has_photos=True)]
    is_array = not path.is_dir() and _get_format_from_name(path.name) == pb.FILE_FORMAT_NPZ
    return list_release_formats(is_array=is_array, has_photos=has_paths)


def _detect_format(path: Path, contents: bytes) -> pb.FileFormat.ValueType:
    if path.suffix.lower() != ".zip":
        return _get_format_from_name(path.name)
    from mefa._common.decompression import list_data_files

    # The server reports the error for a damaged archive.
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        entries = list_data_files(zipfile.ZipFile(io.BytesIO(contents)))
        formats = {_get_format_from_name(entry.filename) for entry in entries}
        if formats == {pb.FILE_FORMAT_PARQUET}:
            return pb.FILE_FORMAT_PARQUET_FOLDER
        if formats == {pb.FILE_FORMAT_JSON_LINES}:
            return pb.FILE_FORMAT_JSON_LINES
    return pb.FILE_FORMAT_DELIMITED


def _get_format_from_name(name: str) -> pb.FileFormat.ValueType:
    stem, suffix = os.path.splitext(name.lower())
    if suffix == ".gz" and _get_format_from_name(stem) == pb.FILE_FORMAT_JSON_LINES:
        return pb.FILE_FORMAT_JSON_LINES
    return _INPUT_FORMAT_BY_SUFFIX.get(suffix, pb.FILE_FORMAT_DELIMITED)


def describe_origin(data: Data) -> pb.Source:
    """Return a `Source` with the file name and path digest of `data`, if `data` is a path."""
    if not isinstance(data, str | os.PathLike):
        return pb.Source()
    name = Path(data).name.encode(errors="replace").decode()  # a file's name need not be UTF-8
    return pb.Source(file_name=name, path_sha256=hash_path(data))
