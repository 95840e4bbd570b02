"""Serves Prometheus metrics, including those of monitors, for the server and for the runner."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Literal

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from mefa.v1.authentication_pb2 import Verdict
from mefa.v1.monitors_pb2 import Monitor

_VERDICTS = ("NO_EVIDENCE", "SUSPECTED", "TRAINED")


def serve_metrics(address: str, registry: CollectorRegistry) -> None:
    """Serve `registry` on a background thread, or raise ValueError if `address` is unusable."""
    host, _, port = address.rpartition(":")
    try:
        start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except OSError, OverflowError, ValueError:
        raise ValueError(
            f"Cannot serve metrics on {address}. Pass a free HOST:PORT to --metrics."
        ) from None


def _parse_timestamp(time: str) -> float:
    return datetime.fromisoformat(time).timestamp() if time else 0


# Each name maps to its description, and to the function that reads its value.
_SERIES: dict[str, tuple[str, Callable[[Monitor], float]]] = {
    "last_success_timestamp_seconds": (
        "When the last successful round ended, or 0.",
        lambda monitor: _parse_timestamp(monitor.latest_round.end_time),
    ),
    "next_round_timestamp_seconds": (
        "When the next round is due.",
        lambda monitor: _parse_timestamp(monitor.next_round_time),
    ),
    "rounds_total": ("Successful rounds.", lambda monitor: monitor.latest_round.number),
    "audits_total": ("Audits opened.", lambda monitor: monitor.audit_count),
    "failures_total": ("Failed attempts at a round.", lambda monitor: monitor.failure_count),
    "consecutive_failures": (
        "Failed attempts since the last successful round.",
        lambda monitor: monitor.consecutive_failure_count,
    ),
    "pending_alerts": ("Alerts not yet delivered.", lambda monitor: monitor.pending_alert_count),
}


class MonitorCollector(Collector):
    """Reports the state of each monitor, with its field `label_field` as the label `monitor`."""

    def __init__(
        self, list_monitors: Callable[[], Sequence[Monitor]], label_field: Literal["id", "name"]
    ) -> None:
        self._list_monitors, self._label_field = list_monitors, label_field

    def collect(self) -> Iterator[Metric]:
        """Yield each series, with the values of the monitors' current state."""
        monitors = {getattr(each, self._label_field): each for each in self._list_monitors()}
        verdicts = GaugeMetricFamily(
            "mefa_monitor_verdict", "1 for the latest verdict.", labels=["monitor", "verdict"]
        )
        for label, monitor in monitors.items():
            latest = Verdict.Name(monitor.latest_round.verdict).removeprefix("VERDICT_")
            for verdict in _VERDICTS:
                verdicts.add_metric([label, verdict], verdict == latest)
        yield verdicts
        for name, (description, get_value) in _SERIES.items():
            family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = family_type(f"mefa_monitor_{name}", description, labels=["monitor"])
            for label, monitor in monitors.items():
                family.add_metric([label], get_value(monitor))
            yield family
