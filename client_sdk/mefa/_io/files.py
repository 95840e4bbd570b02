"""Reads and writes the user's files, and converts OS errors to SDK errors."""

import filecmp
import hashlib
import logging
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mefa._common.conventions import split_into_chunks
from mefa.errors import InvalidInputError

FilePath = str | os.PathLike[str]
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")

# Notes about a file are not stored, unlike a resource's, so the CLI must not suppress this logger.
FILE_LOG = logging.getLogger("mefa.files")


def expand_path(path: FilePath) -> Path:
    """Return `path` with `~` expanded. Raise `InvalidInputError` if it contains a NUL character."""
    if "\0" in os.fspath(path):
        raise InvalidInputError(
            f"A path must not contain a NUL character, got {os.fspath(path)!r}."
        )
    return Path(os.path.expanduser(path))


@contextmanager
def convert_os_errors(verb: str, path: FilePath) -> Iterator[None]:
    """Convert an `OSError` in the block to an `InvalidInputError` that names `verb` and `path`."""
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"Cannot {verb} {path}: {error.strerror}.") from None


def read_file(path: FilePath, max_size: int = -1) -> bytes:
    """Return the contents of `path`, up to `max_size` bytes unless that is negative."""
    with convert_os_errors("read", path), expand_path(path).open("rb") as file:
        return file.read(max_size)


def save_file(path: FilePath, contents: bytes) -> Path:
    """Write `contents` to `path` atomically, replacing any existing file."""
    return save_chunks(path, [contents], may_replace=True)


def save_chunks(path: FilePath, chunks: Iterable[bytes], *, may_replace: bool) -> Path:
    """Write a file atomically, with permissions for the current user only.

    Args:
        path: The file to write.
        chunks: Its contents.
        may_replace: Whether a file at `path` with other contents is replaced, with a warning.

    Raises:
        InvalidInputError: It cannot be written, or would replace a file that it may not.
    """
    target = expand_path(path)
    temporary_path = os.path.join(target.parent, f".{secrets.token_hex(8)}.partial")
    with convert_os_errors("write", path):
        try:
            with open(
                temporary_path, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)
            ) as file:
                file.writelines(chunks)
            _commit_file(temporary_path, target, may_replace)
        finally:
            # No Python function is entered here, as a second interrupt could stop it.
            try:  # noqa: SIM105
                os.unlink(temporary_path)
            except FileNotFoundError:
                pass
    return target


def _commit_file(temporary_path: str, target: Path, may_replace: bool) -> None:
    try:
        # Unlike a rename, a link cannot replace a concurrent writer's file.
        os.link(temporary_path, target)
    except OSError:  # the target exists, or its file system has no links
        is_different = has_contents(target) and not filecmp.cmp(
            temporary_path, target, shallow=False
        )
        if is_different and not may_replace:
            raise create_exists_error(target) from None
        os.replace(temporary_path, target)
        if is_different:
            FILE_LOG.warning("%s existed, and was replaced.", target)


def has_contents(path: Path) -> bool:
    """Return whether `path` is a non-empty file."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


def create_exists_error(path: Path) -> InvalidInputError:
    """Return the error for an output `path` whose existing file must not be replaced."""
    return InvalidInputError(f"{path} exists, and would be lost. Name a new file, or delete it.")


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with convert_os_errors("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_path(path: FilePath) -> str:
    """Return the digest of the resolved `path`, which identifies it without revealing it."""
    return hashlib.sha256(os.fsencode(os.path.realpath(expand_path(path)))).hexdigest()


def log_file_notes(notes: Iterable[str]) -> None:
    """Log each of `notes` as a warning on `FILE_LOG`."""
    for note in notes:
        FILE_LOG.warning("%s", note)


@dataclass(frozen=True)
class Payload:
    """The contents of an upload, which can be iterated again for a retry."""

    size: int
    generate_blocks: Callable[[], Iterable[bytes]]  # called once per attempt

    @staticmethod
    def from_bytes(contents: bytes) -> Payload:
        """Return a payload of the in-memory `contents`."""
        return Payload(len(contents), lambda: [contents])

    def iter_chunks(self) -> Iterator[bytes]:
        """Return an iterator over the contents, in chunks that each fit in one message."""
        return split_into_chunks(self.generate_blocks())
