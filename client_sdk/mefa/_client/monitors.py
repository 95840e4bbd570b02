"""Relays the rounds of monitors. The server makes every decision about schedules and audits."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from mefa._adapters.interface import SuspectSource
from mefa._adapters.options import is_url, strip_query_string
from mefa._client.audits import AuditOpener, AuditSettings, SuspectSpec
from mefa._client.resources import ResourceCatalog
from mefa._common.cancellation import sleep
from mefa._resources.audit import AuditResult
from mefa._resources.base import Ref, create_progress_bar
from mefa._resources.fingerprint import Fingerprint
from mefa._transport.background_call import CallError
from mefa._transport.connection import Connection
from mefa._transport.duplex_call import DuplexCall
from mefa._transport.messages import build_message, create_request_id
from mefa.errors import InvalidInputError, MefaError, RefusedError, SuspectError
from mefa.v1 import monitors_pb2 as pb
from mefa.v1.authentication_pb2 import VERDICT_NO_EVIDENCE
from mefa.v1.predictions_pb2 import Labels, Numbers, Predictions, Queries

if TYPE_CHECKING:
    from mefa._adapters.suspect import SuspectAdapter

_MAX_WATCH_NAME_CHARACTERS = 200  # of the suspect's name, within that of its monitor


def build_monitor_settings(
    settings: AuditSettings, interval_seconds: float, max_audit_age: float | None
) -> pb.MonitorSettings:
    """Return the message for a monitor whose audits have `settings`, and share their `alpha`."""
    return build_message(
        pb.MonitorSettings,
        interval_seconds=interval_seconds,
        max_audit_age_seconds=max_audit_age,
        **settings.to_fields(),
    )


class MonitoredSuspect:
    """A suspect that is queried round after round.

    Attributes:
        name: The suspect's own name.
        key: Its `suspect_key`, which is constant for the life of this object.
    """

    def __init__(
        self,
        target: Fingerprint,
        spec: SuspectSpec,
        identity: str | None = None,
        reload_source: Callable[[], SuspectSource] | None = None,
    ) -> None:
        """Load the suspect, without querying it.

        Args:
            target: The monitor's fingerprint.
            spec: The suspect, and the options for reading its answers.
            identity: A string that identifies the suspect in place of its own identity.
            reload_source: Returns a new `spec.source` for each round. A path needs none.
        """
        source = spec.source
        is_path = isinstance(source, str | os.PathLike) and not is_url(source)
        self._is_reloaded = is_path or reload_source is not None
        self._load_source = reload_source or (lambda: source)
        self.target, self._spec = target, spec
        adapter = spec.build_adapter(target)
        self.name = adapter.name
        self.key = replace(adapter, identity=identity or adapter.identity).compute_key(target.id)
        self._adapter: SuspectAdapter | None = adapter

    def build_empty_predictions(self) -> Predictions | None:
        """Return a batch with no queries and the suspect's class map, or None if it has none."""
        from mefa._adapters.class_map import SuspectClasses

        if self._spec.classes is None:
            return None
        classes = SuspectClasses(self.target.classes, self._spec.classes)
        if self._spec.scale == "monotone":
            numbers = Numbers(monotone=True)
            return Predictions(numbers=numbers, suspect_classes=classes.get_score_classes())
        return Predictions(labels=Labels(), suspect_classes=classes.get_named_classes())

    def answer_queries(self, queries: Queries) -> Iterator[list[Predictions]]:
        """Yield the suspect's predictions for `queries`, a batch at a time."""
        from mefa._io.decoding import decode_records

        if self._adapter is None:
            spec = replace(self._spec, source=self._load_source())
            self._adapter = spec.build_adapter(self.target)
        records = decode_records(queries.arrow, self.target.message.schema)
        return self._adapter.answer_queries(queries.ids, records)

    def finish_round(self, *, has_failed: bool) -> None:
        """Discard the adapter if the next round must not rely on it.

        A model's file may be replaced, and an endpoint that failed may now have other inputs.
        """
        if has_failed or self._is_reloaded:
            self._adapter = None


class MonitorRunner:
    """Implements `Client.watch`, and the calls that `mefa monitor` makes."""

    def __init__(
        self,
        connection: Connection,
        catalog: ResourceCatalog,
        opener: AuditOpener,
        progress: bool | None,
    ) -> None:
        self._connection, self._catalog = connection, catalog
        self._opener, self._progress = opener, progress

    def apply_monitor(
        self,
        name: str,
        suspect: MonitoredSuspect,
        settings: pb.MonitorSettings,
        *,
        validate_only: bool = False,
    ) -> pb.Monitor:
        """Create the monitor `name`, or update it, and return it."""
        request = pb.ApplyMonitorRequest(
            name=name,
            fingerprint_id=suspect.target.id,
            settings=settings,
            empty_predictions=suspect.build_empty_predictions(),
            validate_only=validate_only,
        )
        return self._connection.call(self._connection.monitors.ApplyMonitor, request).monitor

    def run_round(
        self,
        monitor_id: str,
        suspect: MonitoredSuspect,
        *,
        immediate_round: int = 0,
        progress: bool | None = False,
    ) -> pb.RoundEnd:
        """Run the monitor's next round if it is due, or if its number is `immediate_round`.

        Raises:
            MefaError: The round failed, which the server has recorded unless it is unavailable.
        """
        start = pb.RoundStart(
            monitor_id=monitor_id,
            runner_key=create_request_id(),
            suspect_key=suspect.key,
            fingerprint_id=suspect.target.id,
            immediate_round=immediate_round,
            arrow=True,
        )
        has_failed = True
        try:
            with create_progress_bar(progress, "checking") as bar:
                end = self._connection.run_with_retries(
                    partial(self._relay_round, start, suspect, bar.update)
                )
            has_failed = False
        finally:
            suspect.finish_round(has_failed=has_failed)
        return end

    def _relay_round(
        self,
        start: pb.RoundStart,
        suspect: MonitoredSuspect,
        count_answers: Callable[[int], object],
    ) -> pb.RoundEnd:
        with DuplexCall(self._connection, self._connection.monitors.RunRound) as call:
            response: pb.RunRoundResponse = call.exchange(pb.RunRoundRequest(start=start))
            try:
                while not response.HasField("end"):
                    for predictions in suspect.answer_queries(response.queries):
                        response = call.exchange(pb.RunRoundRequest(predictions=predictions))
                        self._connection.record_progress()
                        count_answers(sum(len(part.query_ids) for part in predictions))
                        if response.HasField("end"):
                            break
            except CallError:
                raise
            except Exception as error:
                with suppress(CallError):  # The suspect's error matters more than the server's.
                    call.exchange(pb.RunRoundRequest(failure=_summarize_failure(error)))
                raise
        return response.end

    def list_alerts(self, monitor_id: str) -> list[pb.Alert]:
        """Return the monitor's oldest unacknowledged alerts."""
        request = pb.ListAlertsRequest(monitor_id=monitor_id)
        return list(self._connection.call(self._connection.monitors.ListAlerts, request).alerts)

    def acknowledge_alert(self, monitor_id: str, alert: pb.Alert) -> None:
        """Tell the server that `alert` has been delivered."""
        request = pb.AcknowledgeAlertRequest(monitor_id=monitor_id, number=alert.number)
        self._connection.call(self._connection.monitors.AcknowledgeAlert, request)

    def watch_suspect(
        self,
        fingerprint: Ref,
        spec: SuspectSpec,
        settings: pb.MonitorSettings,
        max_rounds: int | None,
    ) -> Iterator[AuditResult]:
        """Yield each round's audit, until a verdict other than NO_EVIDENCE or `max_rounds`."""
        target = self._opener.resolve_fingerprint(fingerprint)
        suspect = MonitoredSuspect(target, spec)
        name = _get_watch_name(target, suspect, settings)
        settings.suspect = settings.suspect or suspect.name
        monitor = self.apply_monitor(name, suspect, settings)
        for round_count in itertools.count(1):
            try:
                monitor = self._wait_for_own_round(monitor, suspect)
            except (InvalidInputError, RefusedError, SuspectError) as error:
                error.audit_id = self._find_unfinished_audit(monitor.id)
                raise
            yield self._catalog.get_audit(monitor.latest_round.audit_id)
            if monitor.latest_round.verdict != VERDICT_NO_EVIDENCE or round_count == max_rounds:
                return
            sleep(settings.interval_seconds)

    def _find_unfinished_audit(self, monitor_id: str) -> str | None:
        """Return the id of the monitor's audit that has no verdict, if that can be determined."""
        with suppress(MefaError):
            monitor = self._catalog.get_monitor(monitor_id).message
            if monitor.current_audit_id != monitor.latest_round.audit_id:
                return monitor.current_audit_id
        return None

    def _wait_for_own_round(self, monitor: pb.Monitor, suspect: MonitoredSuspect) -> pb.Monitor:
        """Return `monitor` once it has a newer round of `suspect`, and not of a namesake."""
        while True:
            number = monitor.latest_round.number + 1
            end = self.run_round(
                monitor.id, suspect, immediate_round=number, progress=self._progress
            )
            monitor = end.monitor
            if monitor.latest_round.number < number:  # Another runner has the round.
                sleep(end.wait_seconds)
            elif monitor.latest_round.suspect_key == suspect.key:
                return monitor


def _summarize_failure(error: Exception) -> str:
    """Return the cause of `error` without its message, which may quote records."""
    is_suspects = isinstance(error, SuspectError)
    cause = "The suspect failed" if is_suspects else "The suspect or its answers cannot be read"
    summary = error.summary if isinstance(error, MefaError) else type(error).__name__
    return f"{cause} ({summary})." if summary else f"{cause}."


def _get_watch_name(
    target: Fingerprint, suspect: MonitoredSuspect, settings: pb.MonitorSettings
) -> str:
    """Return the name of the monitor of a watch.

    A restarted watch finds its monitor by this name, so any change to it would reset the ledger.
    """
    own_name = strip_query_string(suspect.name)
    series = [target.id, settings.suspect, own_name, settings.alpha]
    digest = hashlib.sha256(repr(series).encode()).hexdigest()
    return f"{(settings.suspect or own_name)[:_MAX_WATCH_NAME_CHARACTERS]} (watch {digest[:12]})"
