"""Defines the state of a monitor."""

from datetime import datetime

from mefa._resources.audit import Verdict
from mefa._resources.base import Resource, Summary, SummaryField
from mefa.v1 import monitors_pb2


class Monitor(Resource[monitors_pb2.Monitor]):
    """A series of rounds against one deployed model, whose audits share one `alpha`.

    `Client.watch` and `mefa monitor` create and run monitors. This is a snapshot:
    `Client.get_monitor` gives a new one. `message` has every field.
    """

    _repr_fields = ("id", "name", "verdict", "round_count", "audit_count", "failure")

    @property
    def name(self) -> str:
        """Its name, which any call accepts in place of its id."""
        return self.message.name

    @property
    def verdict(self) -> Verdict | None:
        """The verdict of the last successful round, or None if there has been none."""
        return Verdict(self.message.latest_round.verdict) if self.round_count else None

    @property
    def audit_id(self) -> str | None:
        """The id of the audit that gave `verdict`."""
        return self.message.latest_round.audit_id or None

    @property
    def convicting_audit_id(self) -> str | None:
        """The id of its first audit that gave TRAINED, if any. Later verdicts do not clear it."""
        return self.message.convicting_audit_id or None

    @property
    def alpha(self) -> float:
        """The upper bound on the probability that it ever convicts an innocent suspect."""
        return self.message.settings.alpha

    @property
    def spent_alpha(self) -> float:
        """The sum of its audits' significance levels, which is always less than `alpha`."""
        return self.message.spent_alpha

    @property
    def round_count(self) -> int:
        """The number of successful rounds."""
        return self.message.latest_round.number

    @property
    def audit_count(self) -> int:
        """The number of audits that it has opened."""
        return self.message.audit_count

    @property
    def last_success_time(self) -> datetime | None:
        """When the last successful round ended, or None if there has been none."""
        end_time = self.message.latest_round.end_time
        return datetime.fromisoformat(end_time) if end_time else None

    @property
    def next_round_time(self) -> datetime:
        """When the next round is due. If it is long past, nothing is running the monitor."""
        return datetime.fromisoformat(self.message.next_round_time)

    @property
    def failure(self) -> str | None:
        """Why the last attempt at a round failed, or None if it did not."""
        return self.message.failure or None

    def _summarize(self) -> Summary:
        verdict = self.verdict.name if self.verdict else None
        if self.convicting_audit_id and self.verdict is not Verdict.TRAINED:
            verdict = f"{verdict} (earlier TRAINED)"
        details: list[SummaryField] = [
            ("fingerprint", self.message.fingerprint_id),
            ("audit", self.audit_id),
            ("conviction", self.convicting_audit_id),
            ("alpha", f"{self.spent_alpha:.2g} spent of {self.alpha:g}"),
            ("failure", self.failure),
            ("alerts", f"{self.message.pending_alert_count:,} undelivered"),
        ]
        return Summary(
            [
                ("name", self.name),
                ("verdict", verdict or "none yet"),
                ("rounds", self.round_count),
                ("audits", self.audit_count),
                ("failures", self.message.consecutive_failure_count),
                ("last round", _format_time(self.last_success_time)),
                ("next round", _format_time(self.next_round_time)),
            ],
            [(name, value) for name, value in details if value],
        )


def _format_time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}" if time else "never"
