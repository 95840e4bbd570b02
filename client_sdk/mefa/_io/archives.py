"""Builds upload archives from directories of Parquet files, documents or photos."""

import io
import json
import os
import stat
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mefa._common import delimited
from mefa._common.decompression import (
    is_hidden_data_path,
    open_decompressed,
    validate_and_read_head,
)
from mefa._common.photos import (
    MAX_PHOTO_BYTES,
    format_photo_size_error,
    get_archive_size,
    is_dot_path,
    is_photo_record,
    write_archive,
)
from mefa._io.files import (
    PARQUET_SUFFIXES,
    Payload,
    convert_os_errors,
    expand_path,
    log_file_notes,
    read_file,
)
from mefa.errors import InvalidInputError, LimitError, MefaError
from mefa.v1 import datasets_pb2 as pb

# The server rejects a table with a transaction log, as only the log says which files are current.
_TRANSACTION_LOG_PATTERNS = ("_delta_log/*", ".hoodie/*", "metadata/*.metadata.json")

_DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex")

_TABLE_ENTRY_NAME = "table"  # the server identifies the table by its position in the archive

_ARROW_FILE_SIGNATURE = b"ARROW1"


def is_parquet_directory(directory: Path) -> bool:
    """Return whether `directory` holds a Parquet table rather than images.

    The files are counted, because images may come with Parquet labels, and a table with a chart.
    """
    images = {directory / name for name in list_relative_paths(directory) if is_photo_record(name)}
    part_count = sum(_is_parquet(path) for path in list_files(directory) if path not in images)
    return part_count >= max(len(images), 1)


def zip_parquet_directory(directory: Path) -> bytes:
    """Return the Parquet files in `directory` as a zip archive, and warn about other files."""
    is_part = {path: _is_parquet(path) for path in list_files(directory)}
    log_skipped_files("Parquet", [path for path in is_part if not is_part[path]])
    logs = [
        path
        for pattern in _TRANSACTION_LOG_PATTERNS
        for path in islice(directory.glob(f"**/{pattern}"), 1)
    ]
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for path in [*filter(is_part.get, is_part), *logs]:
            name = path.relative_to(directory).as_posix().encode(errors="replace").decode()
            # Entries have no timestamp, so that the upload is deterministic.
            archive.writestr(zipfile.ZipInfo(name), b"" if path in logs else read_file(path))
    return file.getvalue()


def list_files(
    directory: Path, is_hidden: Callable[[str], bool] = is_hidden_data_path
) -> list[Path]:
    """Return the sorted paths of the non-hidden files under `directory`, following symlinks."""
    paths = []
    for parent, subdirectories, names in os.walk(
        directory, onerror=_raise_read_error, followlinks=True
    ):
        subdirectories[:] = [
            child
            for child in subdirectories
            if not (is_hidden(child) or _is_symlink_cycle(Path(parent, child)))
        ]
        paths += [Path(parent, name) for name in filterfalse(is_hidden, names)]
    return sorted(paths)


def list_relative_paths(directory: Path) -> list[str]:
    """Return the relative POSIX paths of the files under `directory`, except dot files."""
    paths = list_files(directory, is_dot_path)
    return [path.relative_to(directory).as_posix() for path in paths]


def log_skipped_files(kind: str, skipped_files: Sequence[object]) -> None:
    """Warn that `skipped_files` are not read, because they are not of type `kind`."""
    if skipped_files:
        overflow_text = f" and {len(skipped_files) - 1:,} more" if len(skipped_files) > 1 else ""
        log_file_notes(
            [
                f"Only the directory's {kind} files are read, and not "
                f"{skipped_files[0]}{overflow_text}."
            ]
        )


def _is_symlink_cycle(directory: Path) -> bool:
    return directory.is_symlink() and any(map(directory.samefile, directory.absolute().parents))


def _raise_read_error(error: OSError) -> None:
    """Raise for an unreadable directory, whose records would otherwise be omitted silently."""
    raise InvalidInputError(f"Cannot read {error.filename}: {error.strerror}.")


def _is_parquet(path: Path) -> bool:
    """Return whether `path` has a Parquet suffix or signature.

    A damaged part has only the suffix, and a part from Hive or Athena only the signature.
    """
    has_suffix = path.suffix.lower() in PARQUET_SUFFIXES
    return has_suffix or (path.is_file() and read_file(path, max_size=5) == b"PAR1\x15")


def is_document_directory(directory: Path) -> bool:
    """Return whether `directory` holds documents rather than photos.

    Documents must clearly outnumber photos, because each photo may have a caption file.
    """
    names = list_relative_paths(directory)
    return sum(map(_is_document, names)) > 2 * sum(map(is_photo_record, names)) + 1


def create_document_payload(directory: Path) -> Payload:
    """Return the documents in `directory` as a tar archive, and warn about other files."""
    names = list_relative_paths(directory)
    log_skipped_files(
        ", ".join(_DOCUMENT_SUFFIXES), [name for name in names if not _is_document(name)]
    )
    files = (
        (name.encode(errors="replace").decode(), read_file(directory / name))
        for name in filter(_is_document, names)
    )
    return Payload.from_bytes(b"".join(write_archive(files)))


def _is_document(name: str) -> bool:
    return name.lower().endswith(_DOCUMENT_SUFFIXES)


def create_photo_directory_payload(directory: Path) -> Payload:
    """Return a streamed archive of the photos in `directory`, which is laid out as CLASS/IMAGE."""
    names = list_relative_paths(directory)
    photos = {name: directory / name for name in names if is_photo_record(name)}
    if not photos:
        raise InvalidInputError(
            f"{directory} has no Parquet files, no .txt or .md documents and no images laid out as "
            "CLASS/IMAGE.png. Other directories are not read: pass one file in it, or load the "
            "table and pass that. For a table of the photos' paths, name its column with `photos`."
        )
    # Other files are sent without contents, so that the dataset's notes can list them.
    return _create_archive_payload([(name, b"") for name in names if name not in photos], photos)


def create_photo_table_payload(table: bytes, paths: Sequence[str], directory: Path) -> Payload:
    """Return a streamed archive of `table`, followed by the photos at `paths`.

    Relative paths are resolved against `directory`.
    """
    photos = {path: directory / expand_path(path.replace("\\", "/")) for path in paths}
    return _create_archive_payload([(_TABLE_ENTRY_NAME, table)], photos)


def _create_archive_payload(
    leading_files: list[tuple[str, bytes]], photos: dict[str, Path]
) -> Payload:
    """Return a tar payload of `leading_files` and `photos`. Photos are read during the upload."""
    sizes = {name: _validate_photo_size(path) for name, path in photos.items()}

    def read_files() -> Iterator[tuple[str, bytes]]:
        yield from leading_files
        for name, path in photos.items():
            if len(contents := read_file(path, sizes[name] + 1)) != sizes[name]:
                raise InvalidInputError(f"{path} changed as it was being read. Try again.")
            yield name, contents

    size = get_archive_size([*((n, len(c)) for n, c in leading_files), *sizes.items()])
    return Payload(size, lambda: write_archive(read_files()))


def _validate_photo_size(path: Path) -> int:
    """Return the size of `path`. Raise unless it is a regular file within `MAX_PHOTO_BYTES`."""
    with convert_os_errors("read", path):
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InvalidInputError(f"The photo {path} is not a regular file.")
    if status.st_size > MAX_PHOTO_BYTES:
        raise LimitError(format_photo_size_error(str(path), status.st_size))
    return status.st_size


def read_photo_paths(
    contents: bytes, file_format: pb.FileFormat.ValueType, source: pb.Source
) -> list[str]:
    """Return the distinct, non-blank paths in the column `source.photos` of a table file.

    Only that column is used here. The server reads the rest of the table.

    Raises:
        InvalidInputError: The table cannot be read, or the column is missing or is not text.
    """
    if file_format not in _PATH_READERS:
        raise InvalidInputError(
            "A table of photos must be CSV, TSV, JSON Lines, Parquet, Feather or in memory. Load "
            "this one, as with pandas, and pass that."
        )
    try:
        cells = _PATH_READERS[file_format](pa.BufferReader(contents), source)
    except MefaError:
        raise
    except (pa.ArrowException, ValueError, OSError, AttributeError) as error:
        raise InvalidInputError(f"Cannot read the table of photos: {error}") from None
    if not all(cell is None or isinstance(cell, str) for cell in cells):
        raise InvalidInputError(f"Column {source.photos!r} must hold the photos' paths, as text.")
    return list(dict.fromkeys(cell.strip() for cell in cells if cell and cell.strip()))


def _find_column_index(names: Sequence[str], requested: str) -> int:
    """Return the index of `requested` in `names`, by exact or else case-insensitive match."""
    folded = [name.strip().casefold() for name in names]
    if requested.strip().casefold() not in folded:
        raise InvalidInputError(
            f"The column of photos, {requested!r}, is not among {', '.join(map(repr, names[:15]))}."
        )
    return (
        names.index(requested) if requested in names else folded.index(requested.strip().casefold())
    )


def _read_delimited_paths(data: pa.NativeFile, source: pb.Source) -> list[Any]:
    grid = [
        cells.to_pylist() for cells in delimited.read_grid(data, source.encoding, source.separator)
    ]
    first_row = [column[0] for column in grid]
    if source.header or not (source.names or source.HasField("header") or source.photos.isdigit()):
        return list(grid[_find_column_index(list(source.names) or first_row, source.photos)][1:])
    names = list(source.names) or [str(index) for index in range(len(grid))]
    return list(grid[_find_column_index(names[: len(grid)], source.photos)])


def _read_json_lines_paths(data: pa.NativeFile, source: pb.Source) -> list[Any]:
    validate_and_read_head(data, encoding := source.encoding or "utf-8")
    with open_decompressed(data) as stream:
        lines = stream.read().decode(encoding).removeprefix("\ufeff").split("\n")
    records = [json.loads(line) for line in lines if line.strip()]
    names = list(dict.fromkeys(name for record in records for name in record))
    name = names[_find_column_index(names, source.photos)]
    return [record.get(name) for record in records]


def _read_parquet_paths(data: pa.NativeFile, source: pb.Source) -> list[Any]:
    return _get_column_values(pq.read_table(data), source.photos)


def _read_feather_paths(data: pa.NativeFile, source: pb.Source) -> list[Any]:
    is_file = data.read_at(len(_ARROW_FILE_SIGNATURE), 0) == _ARROW_FILE_SIGNATURE
    reader = pa.ipc.open_file(data) if is_file else pa.ipc.open_stream(data)
    return _get_column_values(reader.read_all(), source.photos)


def _get_column_values(table: pa.Table, name: str) -> list[Any]:
    return list(table[_find_column_index(table.column_names, name)].to_pylist())


_PATH_READERS: dict[int, Callable[[pa.NativeFile, pb.Source], list[Any]]] = {
    pb.FILE_FORMAT_DELIMITED: _read_delimited_paths,
    pb.FILE_FORMAT_JSON_LINES: _read_json_lines_paths,
    pb.FILE_FORMAT_PARQUET: _read_parquet_paths,
    pb.FILE_FORMAT_FEATHER: _read_feather_paths,
}
