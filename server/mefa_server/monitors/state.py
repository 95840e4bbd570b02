"""Updates a monitor's ledger, schedule, latest result and alerts.

The `record_` functions store the monitor, whose row must be locked. An alert is stored in the same
transaction as its cause, so a crash can neither lose nor repeat one.
"""

import secrets
from datetime import UTC, datetime, timedelta

from mefa.v1 import monitors_pb2 as pb
from mefa.v1.authentication_pb2 import VERDICT_SUSPECTED, VERDICT_TRAINED, Audit
from mefa_server.formats.monitors import ALERT_ATTACHMENT
from mefa_server.stats.repeated_audits import get_alpha_share
from mefa_server.storage.catalogue import Catalogue

_FINDINGS = (VERDICT_TRAINED, VERDICT_SUSPECTED)
# The delay after each consecutive failure, unless the monitor's interval is shorter.
_RETRY_DELAYS_SECONDS = (60, 120, 300, 900, 1_800, 3_600)


def get_wait_seconds(monitor: pb.Monitor) -> float:
    """Return the time until the next round of `monitor` is due, or 0 if it is due."""
    due_time = datetime.fromisoformat(monitor.next_round_time)
    return max((due_time - datetime.now(UTC)).total_seconds(), 0)


def schedule_round(monitor: pb.Monitor) -> None:
    """Schedule the next round one interval after the latest, or now if there has been none."""
    monitor.next_round_time = (
        _format_time(monitor.settings.interval_seconds, monitor.latest_round.end_time)
        if monitor.HasField("latest_round")
        else _format_time()
    )


def record_audit(catalogue: Catalogue, monitor: pb.Monitor, audit: Audit) -> float:
    """Make `audit` the monitor's current one, and return its share of the monitor's alpha."""
    monitor.audit_count += 1
    alpha = monitor.settings.alpha * get_alpha_share(monitor.audit_count)
    monitor.spent_alpha += alpha
    monitor.current_audit_id, audit.monitor_id = audit.id, monitor.id
    catalogue.update(monitor)
    return alpha


def record_success(
    catalogue: Catalogue, monitor: pb.Monitor, audit: Audit, suspect_key: str
) -> None:
    """End the round with the verdict of `audit`, which covers the suspect `suspect_key`."""
    previous, verdict = monitor.latest_round, audit.result.verdict
    latest = pb.Round(
        number=previous.number + 1,
        end_time=_format_time(),
        audit_id=audit.id,
        verdict=verdict,
        audited=(audit.id, verdict) != (previous.audit_id, previous.verdict),
        suspect_key=suspect_key,
    )
    if monitor.consecutive_failure_count:
        _add_alert(catalogue, monitor, pb.Alert(kind=pb.ALERT_KIND_RECOVERED, round=latest))
    if latest.audited and (verdict in _FINDINGS or previous.verdict in _FINDINGS):
        _add_alert(catalogue, monitor, pb.Alert(kind=pb.ALERT_KIND_VERDICT, round=latest))
    if verdict == VERDICT_TRAINED and not monitor.convicting_audit_id:
        monitor.convicting_audit_id = audit.id
    monitor.latest_round.CopyFrom(latest)
    monitor.consecutive_failure_count, monitor.failure = 0, ""
    schedule_round(monitor)
    catalogue.update(monitor)


def record_failure(catalogue: Catalogue, monitor: pb.Monitor, cause: str) -> None:
    """End an attempt at a round, and schedule the next attempt."""
    if not monitor.consecutive_failure_count:
        _add_alert(catalogue, monitor, pb.Alert(kind=pb.ALERT_KIND_FAILING, failure=cause))
    monitor.failure_count += 1
    monitor.consecutive_failure_count += 1
    monitor.failure = cause
    delay = _RETRY_DELAYS_SECONDS[: monitor.consecutive_failure_count][-1]
    monitor.next_round_time = _format_time(min(delay, monitor.settings.interval_seconds))
    catalogue.update(monitor)


def _add_alert(catalogue: Catalogue, monitor: pb.Monitor, alert: pb.Alert) -> None:
    monitor.alert_count += 1
    monitor.pending_alert_count += 1
    alert.number, alert.create_time = monitor.alert_count, _format_time()
    # The id is random, because numbers recur after a backup is restored.
    alert.id = f"alert_{secrets.token_hex(10)}"
    name = ALERT_ATTACHMENT.format(alert.number)
    catalogue.add_attachment(monitor.id, name, alert.SerializeToString())


def _format_time(delay_seconds: float = 0, start: str = "") -> str:
    """Return the time `delay_seconds` after `start`, which is by default now, in RFC 3339."""
    start_time = datetime.fromisoformat(start) if start else datetime.now(UTC)
    return f"{start_time + timedelta(seconds=delay_seconds):%Y-%m-%dT%H:%M:%S.%fZ}"
