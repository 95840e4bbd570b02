"""Defines every exception that the SDK raises."""


class MefaError(Exception):
    """The base class of the SDK's errors. The message gives the cause and how to fix it.

    Attributes:
        status: The name of the gRPC status code.
        reason: A stable identifier of the cause of an error that the server reported, such as
            "POWER_LOSS". It is empty for an error that the client detected.
        summary: For a failure of an endpoint, a short cause such as "HTTP 503". It is built only
            from constants and status codes, so it contains no record and no secret.
        audit_id: Set if an audit was in progress. Its answers so far are kept, and
            `Client.audit(..., resume=audit_id)` continues from them.
    """

    status = "UNKNOWN"
    reason = ""
    summary = ""
    audit_id: str | None = None


class InvalidInputError(MefaError):
    """The data, a setting or a suspect's answer is malformed."""

    status = "INVALID_ARGUMENT"


class NotFoundError(MefaError):
    """No such resource exists for this tenant."""

    status = "NOT_FOUND"


class RefusedError(MefaError):
    """The controls failed their checks, or the answers show that the audit is misconfigured."""

    status = "FAILED_PRECONDITION"


class ConflictError(MefaError):
    """A query got two different answers, or a request id was used twice."""

    status = "ALREADY_EXISTS"


class LimitError(MefaError):
    """A limit was exceeded, or the server ran out of disk space or memory."""

    status = "RESOURCE_EXHAUSTED"


class AccessError(MefaError):
    """The token is missing, unknown, revoked or of the wrong role."""

    status = "UNAUTHENTICATED"


class UnavailableError(MefaError):
    """The server cannot be reached."""

    status = "UNAVAILABLE"


class CancelledError(MefaError):
    """The job was cancelled, or an `AsyncClient` was closed during the call."""

    status = "CANCELLED"


class SuspectError(MefaError):
    """The suspect failed to answer. Its original exception is the `__cause__`."""


def create_error_from_status(status: str, message: str, reason: str = "") -> MefaError:
    """Return the `MefaError` that corresponds to the gRPC status code named `status`."""
    error_types = {
        error_type.status: error_type
        for error_type in MefaError.__subclasses__()
        if error_type is not SuspectError
    }
    error = (error_types | {"PERMISSION_DENIED": AccessError}).get(status, MefaError)(message)
    error.status, error.reason = status, reason or status
    return error
