"""Converts any exception to a status code and a message that are safe to send to a client."""

import errno
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from mefa.v1.jobs_pb2 import Failure
from mefa_server.errors import InvalidInputError, ServiceError

_log = logging.getLogger(__name__)
# gRPC drops a status over 8 KiB, which holds the message once escaped and once in its details.
_MAX_MESSAGE_BYTES = 1_800
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SYSTEM_ERRNOS = (
    *_NO_SPACE_ERRNOS,
    errno.EIO,
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
    errno.EACCES,
)
_SQLITE_NO_SPACE = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
_SQLITE_CORRUPT = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
# These are PostgreSQL's SQLSTATE codes.
_SQLSTATE_DISK_FULL, _SQLSTATE_NO_PRIVILEGE, _SQLSTATE_READ_ONLY = "53100", "42501", "25006"
_SQLSTATES_CORRUPT = ("XX001", "XX002")
# These are the retryable S3 codes below HTTP 500, and botocore's non-retryable errors.
_S3_TRANSIENT_CODES = (
    "RequestTimeout",
    "SlowDown",
    "OperationAborted",
    "TooManyRequests",
    "408",
    "429",
)
_S3_CONFIG_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")
_HTTP_SERVER_ERROR = 500


class Diagnosis(NamedTuple):
    """The status and message for the client, and the exception's details for the log."""

    status: str
    message: str
    # The exception's own text may quote records, so only its type and location are kept.
    error: str = ""
    where: str = ""
    reason: str = ""  # See `ServiceError`.


class RelayedError(Exception):
    """Carries the `Diagnosis` of an error in another process, as pickling loses a traceback."""


@contextmanager
def relay_errors() -> Iterator[None]:
    """Wrap exceptions in `RelayedError`, so that they can be sent to another process.

    A `ServiceError` propagates unchanged, unless a system error caused it.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, ServiceError) and _find_cause(error) is error:
            raise
        raise RelayedError(diagnose_error(error)) from None


def report_failure(error: BaseException) -> Failure:
    """Return the `Failure` for `error`, and log it unless it is diagnosed as a `ServiceError`."""
    diagnosis = diagnose_error(error)
    if diagnosis.error:
        _log.error(
            "fault",
            extra={"error": diagnosis.error, "where": diagnosis.where, "cause": diagnosis.message},
        )
    return Failure(status=diagnosis.status, message=diagnosis.message, reason=diagnosis.reason)


def format_operator_message(error: BaseException) -> str:
    """Return a one-line message for the store's operator. It may contain paths and hosts."""
    diagnosis = diagnose_error(error)
    if isinstance(error, OSError):
        return f"{error}." + " Free some space, and try again." * is_full_disk(error)
    detail = str(getattr(error, "orig", "")).partition("\n")[0]
    return f"{diagnosis.message} ({detail})" if detail else diagnosis.message


def diagnose_error(error: BaseException) -> Diagnosis:
    """Classify `error`. An exception that is not recognized is reported as an internal bug."""
    if isinstance(error, RelayedError):
        return Diagnosis(*error.args[0])
    if isinstance(error := _find_cause(error), ServiceError):
        message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        return Diagnosis(error.status, message, reason=error.reason)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "mefa_server" in frame.filename
    ]
    location = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    name = type(error).__name__
    bug = "INTERNAL", f"The server hit a bug ({name} at {location}). Please report it."
    status, message = (
        _classify_system_error(error)
        or _classify_catalogue_error(error)
        or _classify_s3_error(error)
        or bug
    )
    return Diagnosis(status, message, name, location)


def _find_cause(error: BaseException) -> BaseException:
    """Return the system error that a reader reported as invalid input, or else `error`."""
    cause = error.__cause__ or error.__context__ if isinstance(error, InvalidInputError) else None
    while cause:
        if isinstance(cause, MemoryError) or getattr(cause, "errno", None) in _SYSTEM_ERRNOS:
            return cause
        cause = cause.__cause__ or cause.__context__
    return error


def is_full_disk(error: BaseException) -> bool:
    """Return whether `error` is an out-of-space error from the OS, SQLite or PostgreSQL."""
    cause = getattr(error, "orig", error)
    return (
        getattr(cause, "errno", None) in _NO_SPACE_ERRNOS
        or getattr(cause, "sqlite_errorname", "") in _SQLITE_NO_SPACE
        or getattr(cause, "sqlstate", "") == _SQLSTATE_DISK_FULL
    )


def _classify_system_error(error: BaseException) -> tuple[str, str] | None:
    if is_full_disk(error):
        return "RESOURCE_EXHAUSTED", (
            "The server's disk is full, and nothing was stored. Delete a dataset or free other "
            "space, and try again."
        )
    error_number = getattr(error, "errno", None)
    if isinstance(error, MemoryError) or error_number == errno.ENOMEM:
        return "RESOURCE_EXHAUSTED", "The server ran out of memory."
    if isinstance(error, FileNotFoundError):
        return "NOT_FOUND", "The resource's files have been deleted."
    if error_number == errno.EIO:
        return "INTERNAL", "The server's disk gave an input/output error. Tell its operator."
    if error_number in (errno.EMFILE, errno.ENFILE):
        return "UNAVAILABLE", "The server has too many open files and connections. Try again."
    if error_number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return "FAILED_PRECONDITION", "The server may not use its store. Check the permissions."
    return None


def _classify_catalogue_error(error: BaseException) -> tuple[str, str] | None:
    cause = getattr(error, "orig", error)
    name, state = getattr(cause, "sqlite_errorname", ""), getattr(cause, "sqlstate", "")
    if name.startswith(_SQLITE_CORRUPT) or state in _SQLSTATES_CORRUPT:
        return "DATA_LOSS", (
            "The store's catalogue is damaged. Keep the store as it is, and restore a backup to a "
            "new one with `mefa restore`."
        )
    if name.startswith("SQLITE_READONLY") or state in (_SQLSTATE_NO_PRIVILEGE, _SQLSTATE_READ_ONLY):
        return "FAILED_PRECONDITION", "The server may not use its catalogue. Check the permissions."
    if isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError | sa.exc.TimeoutError):
        return "UNAVAILABLE", "The server cannot reach its catalogue. Try again."
    return None


def _classify_s3_error(error: BaseException) -> tuple[str, str] | None:
    if not type(error).__module__.startswith(("boto", "s3transfer")):
        return None
    response = getattr(error, "response", None) or {}
    code = response.get("Error", {}).get("Code", type(error).__name__)
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", _HTTP_SERVER_ERROR)
    if code in _S3_CONFIG_ERRORS or (
        status < _HTTP_SERVER_ERROR and code not in _S3_TRANSIENT_CODES
    ):
        return "FAILED_PRECONDITION", (
            f"The server may not use its S3 bucket ({code:.60}). Its operator must check the "
            "bucket's name, its policy and the credentials."
        )
    return "UNAVAILABLE", "The server cannot reach its S3 bucket. Try again."
