"""Receives an audit's queries and sends its answers on a bidirectional stream."""

from collections.abc import Sequence

from mefa._common.cancellation import OperationCancelled
from mefa._transport.background_call import CallError
from mefa._transport.connection import Connection
from mefa._transport.duplex_call import DuplexCall
from mefa.errors import MefaError
from mefa.v1 import authentication_pb2 as pb
from mefa.v1.predictions_pb2 import Predictions

# 2 MB of doubles, which leaves room for class names within the server's 16 MiB message limit.
_PROBABILITIES_PER_MESSAGE = 250_000


def get_answers_per_message(class_count: int) -> int:
    """Return the maximum number of answers per message for `class_count` classes."""
    return _PROBABILITIES_PER_MESSAGE // max(class_count, 2)  # an id and a value count as two


class AuditStream:
    """An `Authenticate` stream that reconnects and resends unacknowledged answers.

    As a context manager, it sets `audit_id` on any `MefaError` or `OperationCancelled` that
    propagates through it.
    """

    def __init__(self, connection: Connection, audit_id: str) -> None:
        self._connection, self._audit_id = connection, audit_id
        self._call: DuplexCall | None = None

    def __enter__(self) -> AuditStream:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MefaError | OperationCancelled):
            error.audit_id = self._audit_id
        if self._call:
            self._call.close(is_aborted=error is not None)

    def send(
        self, predictions: Sequence[Predictions], query_count: int = 0
    ) -> pb.AuthenticateResponse:
        """Send `predictions`, request up to `query_count` new queries, and return the response."""
        request = pb.AuthenticateRequest(
            audit_id=self._audit_id, predictions=predictions, next_queries=query_count, arrow=True
        )
        return self._connection.run_with_retries(lambda: self._exchange(request))

    def _exchange(self, request: pb.AuthenticateRequest) -> pb.AuthenticateResponse:
        self._call = self._call or DuplexCall(
            self._connection, self._connection.audits.Authenticate
        )
        try:
            response: pb.AuthenticateResponse = self._call.exchange(request)
        except CallError:
            self._call.close(is_aborted=True)
            self._call = None
            raise
        return response
