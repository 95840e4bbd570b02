"""The server's side of a `RunRound` stream, which holds the lease and records the outcome."""

from typing import Any

from mefa.v1 import monitors_pb2 as pb
from mefa.v1.authentication_pb2 import (
    Audit,
)
from mefa_server import limits
from mefa_server.audits.requests import validate_suspect_key
from mefa_server.audits.session import StreamProcessor
from mefa_server.errors import (
    BusyError,
    NotFoundError,
    PermissionDeniedError,
    PreconditionError,
    ServiceError,
    require_valid_input,
)
from mefa_server.faults import report_failure
from mefa_server.monitors import state
from mefa_server.monitors.leases import RENEWAL_INTERVAL_SECONDS, Lease
from mefa_server.monitors.relay import Exchange, QueryRelay
from mefa_server.monitors.rounds import Round
from mefa_server.storage.credentials import Caller
from mefa_server.storage.store import Store

_MAX_FAILURE_CHARACTERS = 300
_FAILED_AUDIT_CAUSE = "The audit is misconfigured, or the suspect refused too many queries."


class RoundSession:
    """The state of one stream. Its methods block."""

    def __init__(self, store: Store, caller: Caller, streams: StreamProcessor) -> None:
        self._store, self._caller, self._streams = store, caller, streams
        self._lease: Lease | None = None
        self._exchange: Exchange[tuple[Audit, str]] | None = None

    def process_request(self, request: pb.RunRoundRequest) -> pb.RunRoundResponse:
        """Return the response to the stream's next message.

        An error that the same request would cause again is also recorded as a failed round.
        """
        try:
            if self._exchange is None:
                return self._start_round(request)
            assert self._lease
            require_valid_input(not request.HasField("start"), "Only one message can have `start`.")
            if request.failure:
                return self._fail_round(request.failure[:_MAX_FAILURE_CHARACTERS])
            with self._store.read(self._caller.tenant) as catalogue:
                self._lease.verify(catalogue)
            return self._advance_round(request.predictions)
        except ServiceError as error:
            if self._lease and not isinstance(error, BusyError):
                self._fail_round(_describe_refusal(error))
            raise

    def record_timeout(self) -> None:
        """Record that the runner has sent no answer for as long as a stream may be idle."""
        if self._lease:
            self._fail_round(
                f"The suspect gave no answer in {limits.IDLE_TIMEOUT_SECONDS:,} seconds."
            )

    def renew_lease(self) -> None:
        """Renew the lease, if the stream holds it. This never raises."""
        try:
            if lease := self._lease:
                lease.renew()
        except Exception as error:
            report_failure(error)

    def close(self) -> None:
        """Release the lease of an unfinished round, so that any runner can continue it at once."""
        try:
            if self._exchange:
                self._exchange.close()
            if self._lease:
                with self._lease.release():
                    self._lease = None
        except Exception as error:  # The lease then expires.
            report_failure(error)

    def _start_round(self, request: pb.RunRoundRequest) -> pb.RunRoundResponse:
        start, tenant = request.start, self._caller.tenant
        require_valid_input(
            0 < len(start.runner_key) <= limits.MAX_REQUEST_ID_CHARACTERS,
            "The first message needs `start`, with a `runner_key` of 1 to "
            f"{limits.MAX_REQUEST_ID_CHARACTERS} characters.",
        )
        validate_suspect_key(start.suspect_key)
        lease = Lease(self._store, tenant, start.monitor_id, start.runner_key)
        # Most calls only poll, and need no write transaction.
        monitor = self._store.get(tenant, pb.Monitor, start.monitor_id)
        if self._is_due(monitor, start):
            with self._store.write(tenant) as catalogue:
                monitor = catalogue.get(pb.Monitor, start.monitor_id, lock=True)
                if self._is_due(monitor, start) and lease.try_acquire(catalogue):
                    self._lease = lease
        if self._lease is None:
            wait_seconds = state.get_wait_seconds(monitor)
            if self._is_due(monitor, start):  # Another runner has the round.
                wait_seconds = RENEWAL_INTERVAL_SECONDS
            return _build_end(pb.ROUND_OUTCOME_SKIPPED, monitor, wait_seconds)
        relay = QueryRelay(self._store, tenant, self._streams, start.arrow)
        self._exchange = Round(
            self._store, self._caller, monitor, lease, relay, start.suspect_key
        ).run()
        return self._advance_round(None)

    def _is_due(self, monitor: pb.Monitor, start: pb.RoundStart) -> bool:
        """Return whether the round that `start` asks for is due, or raise if it may not run."""
        if monitor.by_auditor and self._caller.is_owner:
            raise PermissionDeniedError("Only its auditor's token can run this monitor.")
        if start.fingerprint_id not in ("", monitor.fingerprint_id):
            message = (
                f"The monitor now has {monitor.fingerprint_id}, not {start.fingerprint_id}. "
                "Restart this runner with the current settings."
            )
            raise PreconditionError(message, auditor_message=message)
        is_immediate = start.immediate_round == monitor.latest_round.number + 1
        return is_immediate or not state.get_wait_seconds(monitor)

    def _advance_round(self, predictions: Any) -> pb.RunRoundResponse:
        assert self._exchange
        assert self._lease
        try:
            return pb.RunRoundResponse(queries=self._exchange.send(predictions))
        except StopIteration as stop:
            audit, suspect_key = stop.value
        with self._lease.release() as (catalogue, monitor):
            state.record_success(catalogue, monitor, audit, suspect_key)
        self._lease = None
        return _build_end(pb.ROUND_OUTCOME_SUCCEEDED, monitor, state.get_wait_seconds(monitor))

    def _fail_round(self, cause: str) -> pb.RunRoundResponse:
        assert self._lease
        with self._lease.release() as (catalogue, monitor):
            state.record_failure(catalogue, monitor, cause)
        self._lease = None
        return _build_end(pb.ROUND_OUTCOME_FAILED, monitor, state.get_wait_seconds(monitor))


def _describe_refusal(error: ServiceError) -> str:
    """Return a cause that is safe to store and to send in an alert, unlike the error's message."""
    if error.reason == "AUDIT_FAILED":
        return _FAILED_AUDIT_CAUSE
    if isinstance(error, NotFoundError):
        return "The monitor's fingerprint or its audit has been deleted."
    return f"The server refused the round ({error.status}). The runner's log has the details."


def _build_end(
    outcome: pb.RoundOutcome.ValueType, monitor: pb.Monitor, wait_seconds: float
) -> pb.RunRoundResponse:
    return pb.RunRoundResponse(
        end=pb.RoundEnd(outcome=outcome, monitor=monitor, wait_seconds=wait_seconds)
    )
