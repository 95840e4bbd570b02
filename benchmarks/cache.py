"""Keeps each finished step on disk, so that a benchmark resumes where it stopped.

Records keep their roles within a store, so each split of the same data needs a store of its own.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from joblib import Memory

import mefa

CACHE_DIRECTORY = Path(os.environ.get("MEFA_BENCHMARK_CACHE", ".benchmark-cache"))

_MAX_OPEN_SERVERS = 2  # some benchmarks alternate between two stores
_clients: dict[str, mefa.Client] = {}  # least recently used first


def cached[F: Callable[..., Any]](step: F) -> F:
    return cast(F, Memory(CACHE_DIRECTORY, verbose=0).cache(step))


def get_store_path(name: str) -> Path:
    return CACHE_DIRECTORY.absolute() / "stores" / name


def get_client(name: str) -> mefa.Client:
    """Return a client of a server on the cached store `name`. Later calls may close it."""
    _clients[name] = (
        _clients.pop(name) if name in _clients else mefa.Client.local(get_store_path(name))
    )
    if len(_clients) > _MAX_OPEN_SERVERS:
        _clients.pop(next(iter(_clients))).close()
    return _clients[name]


@contextmanager
def open_temporary_client() -> Iterator[mefa.Client]:
    """Yield a client of a server on a temporary empty store."""
    with tempfile.TemporaryDirectory() as store, mefa.Client.local(store) as owner:
        yield owner
