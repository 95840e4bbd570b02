"""Stores files in one directory per resource, on local disk or in S3. Every write is atomic."""

import errno
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

_S3_HEALTH_CHECK_FILE = "health", "probe"
_S3_MAX_BUFFER_BYTES = 8 * 2**20  # A larger object is spooled to an anonymous temporary file.
# The parts of an interrupted multipart upload stay in the bucket without being listed. Multipart
# upload is therefore used only for objects that are too large for one request.
_S3_MULTIPART_THRESHOLD_BYTES = 5 * 10**9


class FileStore(ABC):
    """The interface of a storage backend, which addresses a file by its directory and name."""

    @abstractmethod
    def open_for_writing(self, directory: str, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file for writing. When the context exits, the file is durable on power loss."""

    @abstractmethod
    def open_for_reading(self, directory: str, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file for reading, or raise FileNotFoundError."""

    @abstractmethod
    def read_range(self, directory: str, name: str, start: int, size: int) -> bytes:
        """Return `size` bytes of a file, starting at the offset `start`."""

    @abstractmethod
    def list_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each file in `directory`, keyed by its name."""

    @abstractmethod
    def remove(self, directory: str, name: str = "") -> None:
        """Remove the file `name`, or all of `directory` if `name` is empty. Raise on failure."""

    @abstractmethod
    def check_access(self, *, writes: bool) -> None:
        """Raise the error that reading a file would raise or, with `writes`, writing one."""

    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names of the files in `directory`."""
        return sorted(self.list_sizes(directory))

    def put(self, directory: str, name: str, contents: bytes) -> None:
        """Write `contents` as a file, replacing any existing one."""
        with self.open_for_writing(directory, name) as file:
            file.write(contents)

    def get(self, directory: str, name: str) -> bytes:
        """Return a file's contents, or raise FileNotFoundError."""
        with self.open_for_reading(directory, name) as file:
            return file.read()


class LocalFileStore(FileStore):
    """A backend that stores files under a local root directory."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @contextmanager
    def open_for_writing(self, directory: str, name: str) -> Iterator[IO[bytes]]:
        (self._root / directory).mkdir(mode=0o700, exist_ok=True)
        with _open_atomically(self._root / directory / name) as file:
            yield file
        sync_directory(self._root)

    def open_for_reading(self, directory: str, name: str) -> IO[bytes]:
        return (self._root / directory / name).open("rb")

    def read_range(self, directory: str, name: str, start: int, size: int) -> bytes:
        with self.open_for_reading(directory, name) as file:
            file.seek(start)
            return file.read(size)

    def list_sizes(self, directory: str) -> dict[str, int]:
        sizes = {}
        for path in (self._root / directory).glob("[!.]*"):
            with suppress(FileNotFoundError):  # The directory is being removed concurrently.
                sizes[path.name] = path.stat().st_size
        return sizes

    def check_access(self, *, writes: bool) -> None:
        if not os.access(self._root, os.R_OK | os.W_OK * writes):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def remove(self, directory: str, name: str = "") -> None:
        if name:
            (self._root / directory / name).unlink(missing_ok=True)
        else:
            remove_directory(self._root / directory)


class S3FileStore(FileStore):
    """A backend that stores files under the prefix of an `s3://BUCKET/PREFIX` URL.

    The credentials and the endpoint come from the standard AWS configuration.
    """

    def __init__(self, url: str, spool_directory: Path) -> None:
        import boto3  # This needs mefa[cluster].
        from boto3.s3.transfer import TransferConfig

        parts = urlsplit(url)
        self._bucket, self._prefix = parts.netloc, parts.path.strip("/")
        self._spool_directory = spool_directory
        self._transfer_config = TransferConfig(multipart_threshold=_S3_MULTIPART_THRESHOLD_BYTES)
        self._create_session = boto3.Session
        self._clients = {os.getpid(): boto3.client("s3")}

    @property
    def _client(self) -> Any:
        """The current process's client. A forked process must not share its parent's sockets."""
        if (process_id := os.getpid()) not in self._clients:
            self._clients[process_id] = self._create_session().client("s3")
        return self._clients[process_id]

    @contextmanager
    def open_for_writing(self, directory: str, name: str) -> Iterator[IO[bytes]]:
        key, spool_directory = self._build_key(directory, name), str(self._spool_directory)
        with tempfile.SpooledTemporaryFile(_S3_MAX_BUFFER_BYTES, dir=spool_directory) as file:
            yield file
            file.seek(0)
            self._client.upload_fileobj(file, self._bucket, key, Config=self._transfer_config)

    def open_for_reading(self, directory: str, name: str) -> closing[IO[bytes]]:
        return self._open_object(self._build_key(directory, name))

    def read_range(self, directory: str, name: str, start: int, size: int) -> bytes:
        with self._open_object(
            self._build_key(directory, name), Range=f"bytes={start}-{start + size - 1}"
        ) as part:
            return part.read()

    def _open_object(self, key: str, **options: str) -> closing[IO[bytes]]:
        try:
            response = self._client.get_object(Bucket=self._bucket, Key=key, **options)
        except self._client.exceptions.NoSuchKey:
            raise FileNotFoundError(key.rpartition("/")[2]) from None
        return closing(response["Body"])

    def list_sizes(self, directory: str) -> dict[str, int]:
        prefix = self._build_key(directory, "")
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix
        )
        objects = filter(None, pages.search("Contents[]"))
        return {entry["Key"].removeprefix(prefix): entry["Size"] for entry in objects}

    def check_access(self, *, writes: bool) -> None:
        # S3 reports a missing key only to callers with both list and read permission.
        with suppress(FileNotFoundError):
            self.get(*_S3_HEALTH_CHECK_FILE)
        if writes:
            self.put(*_S3_HEALTH_CHECK_FILE, b"")
            self.remove(_S3_HEALTH_CHECK_FILE[0])

    def remove(self, directory: str, name: str = "") -> None:
        for file_name in [name] if name else self.list_names(directory):
            self._client.delete_object(
                Bucket=self._bucket, Key=self._build_key(directory, file_name)
            )

    def _build_key(self, directory: str, name: str) -> str:
        return f"{self._prefix}/{directory}/{name}".lstrip("/")


def remove_directory(directory: Path) -> None:
    """Remove `directory` if it exists, even while another process does the same."""
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)


def write_durably(path: Path, contents: bytes) -> None:
    """Replace `path` with `contents` atomically, and sync it to disk."""
    with _open_atomically(path) as file:
        file.write(contents)


@contextmanager
def _open_atomically(path: Path) -> Iterator[IO[bytes]]:
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
