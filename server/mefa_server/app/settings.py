"""Configures a server process: its settings, its environment and its logging.

This module must not import NumPy, Arrow or torch, because `configure_process` has to run first.
"""

import gc
import json
import logging
import os
import resource
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from mefa._common.conventions import parse_size

if TYPE_CHECKING:
    from mefa_server.storage.store import StoreLocation

_CGROUP_MEMORY_LIMIT_FILES = "memory.max", "memory/memory.limit_in_bytes"  # cgroup v2, v1

_DEFAULT_GC_THRESHOLDS = gc.get_threshold()
_STARTUP_GC_THRESHOLD = 1_000_000  # The default is a few thousand new objects.
_OPEN_FILE_LIMIT = 2**16  # Each connection uses a descriptor; a common default limit is 1,024.

# Only these fields are logged, because they cannot contain a record or a token.
_LOG_FIELDS = (
    "method",
    "status",
    "seconds",
    "tenant",
    "token_id",
    "peer",
    "resources",
    "job",
    "state",
    "verdict",
    "error",
    "where",
    "cause",
    "address",
    "folder",
)


def _get_file_memory_limit() -> int:
    """Return MEFA_FILE_MEMORY in bytes, or else half of the machine's or container's memory."""
    if configured := os.environ.get("MEFA_FILE_MEMORY"):
        return parse_size(configured)
    import psutil  # The CLI imports this module before it can report a missing extra.

    memory = int(psutil.virtual_memory().total)
    for path in _CGROUP_MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):  # The file is missing or contains "max".
            memory = min(memory, int(Path("/sys/fs/cgroup", path).read_text()))
    return memory // 2


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The configuration of one server process, from `mefa serve`'s flags or the environment."""

    location: StoreLocation
    listen: str = "127.0.0.1:50051"
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None  # set for mutual TLS
    behind_proxy: bool = False
    first_token_file: Path | None = None
    workers: int = field(default_factory=lambda: os.process_cpu_count() or 1)
    dask: str = ""
    # A local server has no flags, so these defaults are read from the environment.
    file_memory: int = field(default_factory=_get_file_memory_limit)  # total of all sandboxes
    text_encoder: str = field(default_factory=lambda: os.environ.get("MEFA_TEXT_ENCODER", ""))
    photo_encoder: str = field(default_factory=lambda: os.environ.get("MEFA_PHOTO_ENCODER", ""))
    language_model: str = field(default_factory=lambda: os.environ.get("MEFA_LANGUAGE_MODEL", ""))
    authentication_only: bool = False
    metrics: str = ""  # HOST:PORT for Prometheus
    log_level: str = "info"


def configure_process() -> None:
    """Set the umask, the open-file limit and the environment variables of native libraries.

    Call this before those libraries are imported. It also calls `defer_garbage_collection`.
    """
    defer_garbage_collection()
    os.umask(0o077)  # Files that the server creates are private to its user.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT)), hard_limit)
        )
    # Work is parallelized across processes. Thread pools would contend for cores and break forking.
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "0")  # Arrow returns freed memory immediately.
    os.environ["GRPC_VERBOSITY"] = "NONE"  # gRPC's log lines are not JSON.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The default GPU check breaks forking.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def defer_garbage_collection() -> None:
    """Make collections rare while libraries are imported, because they would free almost nothing.

    A long-running process calls `resume_garbage_collection` after its imports.
    """
    gc.set_threshold(_STARTUP_GC_THRESHOLD)


def resume_garbage_collection() -> None:
    """Restore the default thresholds, and exclude all existing objects from collection.

    Without the exclusion, a collection in a forked process would copy the libraries' pages.
    """
    gc.freeze()
    gc.set_threshold(*_DEFAULT_GC_THRESHOLDS)


class _JsonFormatter(logging.Formatter):
    """A formatter that writes one JSON object per line, with only the `_LOG_FIELDS`."""

    def format(self, record: logging.LogRecord) -> str:
        is_server_record = record.name.startswith("mefa_server")
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # A third-party library's message could contain user data.
            "event": record.getMessage() if is_server_record else f"message from {record.name}",
        }
        fields = {
            name: getattr(record, name)
            for name in _LOG_FIELDS
            if is_server_record and hasattr(record, name)
        }
        return json.dumps(entry | fields)


def configure_logging(level: str) -> None:
    """Send JSON logs to standard error at `level`, and suppress Python warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("mefa_server").setLevel(level.upper())
    warnings.simplefilter("ignore")
