"""Runs a fleet's monitors, each on its own thread, and delivers their alerts.

The runner stores nothing. It can be killed at any time, and several can run the same file.
"""

import functools
import itertools
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import httpx

from mefa._adapters.interface import SuspectSource
from mefa._client.audits import AuditSettings, SuspectSpec
from mefa._client.client import Client
from mefa._client.monitors import MonitoredSuspect, build_monitor_settings
from mefa._common.cancellation import CancellationToken, OperationCancelled, sleep
from mefa._fleet import webhooks
from mefa._fleet.config import ErrorList, MonitorEntry, describe_entry
from mefa.errors import MefaError, UnavailableError
from mefa.v1 import monitors_pb2 as pb

_MAX_CONCURRENT_ROUNDS = 32
# A monitor is polled this often, to deliver alerts that another runner has left behind.
_MAX_POLL_INTERVAL_SECONDS = 60
_RETRY_DELAYS_SECONDS = (1, 2, 5, 15, 30, 60)  # after consecutive errors
_STOP_TIMEOUT_SECONDS = 3  # A suspect's call that is in progress cannot be interrupted.
# This fraction of the interval lets a daily cron job run a daily monitor on every day.
_CRON_TOLERANCE = 0.1
_SUSPECT_FIELDS = {"suspect", "endpoint", "model"}

_log = logging.getLogger("mefa.monitor")


def log_event(level: int, event: str, **fields: Any) -> None:
    """Log one line of JSON."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = {"time": now, "level": logging.getLevelName(level).lower(), "event": event} | fields
    _log.log(level, "%s", json.dumps(line))


class LoadedEntry(NamedTuple):
    """An entry with its suspect and, for a model's files, the function that loads it again."""

    entry: MonitorEntry
    source: SuspectSource
    reload_source: Callable[[], SuspectSource] | None


@dataclass
class _Worker:
    """Runs the rounds of one entry. `monitor` is the last state that the server reported."""

    client: Client
    entry: MonitorEntry
    suspect: MonitoredSuspect
    monitor: pb.Monitor
    round_slots: threading.Semaphore
    http_client: httpx.Client
    error_count: int = field(default=0, init=False)  # of consecutive polls with an error
    immediate_round: int = field(default=0, init=False)  # as in `RoundStart`

    @property
    def has_own_round(self) -> bool:
        """Whether the monitor's latest round is of this entry's suspect."""
        return self.monitor.latest_round.suspect_key == self.suspect.key

    def bring_round_forward(self, tolerance_seconds: float) -> None:
        """Make the first poll run a round that is nearly due, has failed or has a new suspect."""
        due_time = datetime.fromisoformat(self.monitor.next_round_time)
        is_nearly_due = (due_time - datetime.now(UTC)).total_seconds() <= tolerance_seconds
        if is_nearly_due or self.monitor.failure or not self.has_own_round:
            self.immediate_round = self.monitor.latest_round.number + 1

    def poll(self) -> float:
        """Run the round if it is due, deliver any alerts, and return the seconds to wait."""
        wait_seconds, has_error = 0.0, False
        try:
            wait_seconds = self._run_round()
        except Exception as error:  # No error may end the monitor's thread.
            has_error = True
            self._log_error("round failed", error)
        try:
            if has_error:
                self.monitor = self.client.get_monitor(self.monitor.id).message
            self._deliver_alerts()
        except Exception as error:
            if not (has_error and isinstance(error, MefaError)):  # That is logged already.
                self._log_error("alert not delivered", error)
            has_error = True
        self.error_count = self.error_count + 1 if has_error else 0
        if has_error:
            return _RETRY_DELAYS_SECONDS[: self.error_count][-1]
        return min(wait_seconds, _MAX_POLL_INTERVAL_SECONDS)

    def _run_round(self) -> float:
        immediate_round, self.immediate_round = self.immediate_round, 0
        with self.round_slots:
            end = self.client._monitor_runner.run_round(
                self.monitor.id, self.suspect, immediate_round=immediate_round
            )
        self.monitor = end.monitor
        if end.outcome == pb.ROUND_OUTCOME_SUCCEEDED:
            latest = end.monitor.latest_round
            fields = webhooks.describe_round(latest)
            level = logging.INFO if fields["verdict"] == "NO_EVIDENCE" else logging.WARNING
            event = "verdict" if latest.audited else "unchanged"
            log_event(level, event, monitor=self.entry.name, **fields)
        return end.wait_seconds

    def _deliver_alerts(self) -> None:
        """Send the pending alerts in order. Each is acknowledged only after it is accepted."""
        runner, settings = self.client._monitor_runner, self.entry.webhook
        while settings and self.monitor.pending_alert_count:
            for alert in runner.list_alerts(self.monitor.id):
                webhooks.send_alert(self.http_client, settings, self.monitor, alert)
                runner.acknowledge_alert(self.monitor.id, alert)
                log_event(logging.INFO, "alert delivered", monitor=self.entry.name, id=alert.id)
            self.monitor = self.client.get_monitor(self.monitor.id).message

    def _log_error(self, event: str, error: Exception) -> None:
        is_expected = isinstance(error, MefaError | webhooks.DeliveryError)
        cause = str(error) if is_expected else type(error).__name__
        log_event(logging.ERROR, event, monitor=self.entry.name, cause=cause)


class FleetRunner:
    """Runs the monitors of one fleet file."""

    def __init__(self, client: Client) -> None:
        self._client, self._workers = client, list[_Worker]()

    def list_monitors(self) -> list[pb.Monitor]:
        """Return the last known state of each monitor, without calling the server."""
        return [worker.monitor for worker in self._workers]

    def get_outcomes(self) -> set[str]:
        """Return the names of the suspects' latest verdicts, with "error" if any poll failed."""
        outcomes = {
            webhooks.describe_round(worker.monitor.latest_round)["verdict"]
            if worker.has_own_round
            else "UNDECIDED"
            for worker in self._workers
        }
        return outcomes | {"error" for w in self._workers if w.error_count or w.monitor.failure}

    def apply_entries(self, entries: Sequence[LoadedEntry], errors: ErrorList) -> None:
        """Create or update the monitor of each entry. No suspect is queried.

        Nothing is changed unless every entry is valid.

        Raises:
            FleetFileError: `errors` has any, including those that only the server can detect.
            UnavailableError: The server cannot be reached.
        """
        get_fingerprint = functools.cache(self._client.get_fingerprint)
        apply_monitor, suspects = self._client._monitor_runner.apply_monitor, []
        for entry, source, reload_source in entries:
            with errors.collect(describe_entry(entry.name)):
                spec = SuspectSpec(source, entry.classes, entry.scale, entry.batch_size)
                # Every runner of this entry then has the same key, whatever the kind of suspect.
                identity = json.dumps(entry.model_dump(include=_SUSPECT_FIELDS), default=str)
                target = get_fingerprint(entry.fingerprint)
                suspect = MonitoredSuspect(target, spec, identity, reload_source)
                suspect.finish_round(has_failed=False)  # This unloads a model that is reloaded.
                apply_monitor(entry.name, suspect, _build_settings(entry), validate_only=True)
                suspects.append((entry, suspect))
        errors.raise_errors()
        shared = threading.Semaphore(_MAX_CONCURRENT_ROUNDS), webhooks.create_http_client()
        self._workers = [
            _Worker(self._client, entry, suspect, monitor, *shared)
            for entry, suspect in suspects
            for monitor in [apply_monitor(entry.name, suspect, _build_settings(entry))]
        ]
        monitors = self.list_monitors()
        log_event(
            logging.INFO,
            "started",
            monitors=len(monitors),
            new_monitors=[each.name for each in monitors if not each.audit_count],
            total_alpha=round(sum(each.settings.alpha for each in monitors), 15),
        )

    def run(self, *, once: bool) -> None:
        """Poll every monitor until this thread is interrupted or, with `once`, a single time."""
        token = CancellationToken()

        def run_worker(worker: _Worker) -> None:
            with suppress(OperationCancelled), token.activate():
                worker.bring_round_forward(_CRON_TOLERANCE * worker.entry.every if once else 0)
                wait_seconds = worker.poll()
                while not once:
                    sleep(wait_seconds)
                    wait_seconds = worker.poll()

        threads = [
            threading.Thread(target=run_worker, args=(worker,), daemon=True)
            for worker in self._workers
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            token.cancel()
            deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(max(deadline - time.monotonic(), 0))


def wait_for_server(operation: Callable[[], None]) -> None:
    """Call `operation` until the server is available to complete it."""
    for attempt in itertools.count(1):
        try:
            operation()
            return
        except UnavailableError as error:
            log_event(logging.ERROR, "server unavailable", cause=str(error))
            sleep(_RETRY_DELAYS_SECONDS[:attempt][-1])


def _build_settings(entry: MonitorEntry) -> pb.MonitorSettings:
    settings = AuditSettings(
        entry.alpha, entry.max_queries, None, entry.probes, entry.stop_early, entry.allow_power_loss
    )
    return build_monitor_settings(settings, entry.every, entry.max_audit_age)
