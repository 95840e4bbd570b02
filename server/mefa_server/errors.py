"""Defines the errors whose messages are written for users, each with its gRPC status code."""


class ServiceError(Exception):
    """The base class of errors that are reported to the client. `status` names the gRPC code."""

    status = "INTERNAL"

    def __init__(self, message: str, *, auditor_message: str = "", reason: str = "") -> None:
        """Initialize the error.

        Args:
            message: The message for the client.
            auditor_message: Replaces `message` for an auditor, unless the error's type is
                allowlisted.
            reason: A stable identifier of a cause that programs can act on, in UPPER_SNAKE_CASE.
                docs/reference/api.md lists them.
        """
        super().__init__(message)
        self.auditor_message, self.reason = auditor_message, reason


class InvalidInputError(ServiceError):
    """The request or its data is malformed."""

    status = "INVALID_ARGUMENT"


class NotFoundError(ServiceError):
    """The resource does not exist, or the caller cannot see it."""

    status = "NOT_FOUND"


class PreconditionError(ServiceError):
    """The request is well formed, but the resource or the data does not allow it."""

    status = "FAILED_PRECONDITION"


class ConflictError(ServiceError):
    """The request contradicts an earlier request."""

    status = "ALREADY_EXISTS"


class LimitError(ServiceError):
    """A size, memory, time or storage limit is exceeded."""

    status = "RESOURCE_EXHAUSTED"


class RequestLimitError(LimitError):
    """The request itself, or its token, exceeds a limit."""


class UnauthenticatedError(ServiceError):
    """The token is missing, unknown or revoked."""

    status = "UNAUTHENTICATED"


class PermissionDeniedError(ServiceError):
    """The token's role does not permit the request."""

    status = "PERMISSION_DENIED"


class BusyError(ServiceError):
    """The server is at capacity, and the same request can be retried later."""

    status = "UNAVAILABLE"


class IdleTimeoutError(ServiceError):
    """The client sent or read no message before the timeout."""

    status = "DEADLINE_EXCEEDED"


def require_valid_input(condition: object, message: str) -> None:
    """Raise `InvalidInputError` with `message` if `condition` is false."""
    if not condition:
        raise InvalidInputError(message)
