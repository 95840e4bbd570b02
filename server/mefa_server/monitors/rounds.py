"""Decides whether a round reuses the monitor's current audit, continues it or opens a new one.

An interrupted round starts again with the check, and then continues the same audit, so it spends no
more alpha.
"""

import time
from dataclasses import dataclass, replace

import numpy as np

from mefa.v1.authentication_pb2 import (
    VERDICT_NO_EVIDENCE,
    VERDICT_UNDECIDED,
    Audit,
    CreateAuditRequest,
)
from mefa.v1.monitors_pb2 import Monitor
from mefa_server.audits.requests import create_audit
from mefa_server.audits.response_buffer import ResponseBuffer
from mefa_server.audits.session import AuditSession
from mefa_server.errors import BusyError, NotFoundError
from mefa_server.formats import archive
from mefa_server.formats.monitors import BASELINE_ATTACHMENT, Baseline
from mefa_server.monitors import state
from mefa_server.monitors.leases import Lease
from mefa_server.monitors.relay import CheckAnswers, Exchange, QueryRelay
from mefa_server.stats.arrays import Floats
from mefa_server.stats.repeated_audits import has_changed, has_noise, is_outlier
from mefa_server.storage.catalogue import Catalogue
from mefa_server.storage.credentials import Caller
from mefa_server.storage.store import Store

_NOISY_BASELINE_SIZE = 3
_MAX_REPLICATES = 8  # Later ones are not kept, or the baseline would follow a drifting model.
_MAX_FAILED_AUDIT_AGE_SECONDS = 7 * 86_400  # The cause of the failure may have been temporary.
_AUDIT_SETTINGS = ("suspect", "max_queries", "skip_probes", "keep_going")


@dataclass(frozen=True)
class Round:
    """One attempt at a round of `monitor`, for the suspect with the key `suspect_key`."""

    store: Store
    caller: Caller
    monitor: Monitor
    lease: Lease
    relay: QueryRelay
    suspect_key: str

    def run(self) -> Exchange[tuple[Audit, str]]:
        """Return the audit whose verdict ends the round, and the key of the suspect it covers."""
        audit, baseline = self._load_current_audit()
        if audit and self._has_unreported_verdict(audit):  # The server stopped before recording it.
            return audit, audit.suspect_key
        checks: list[CheckAnswers] = []
        if audit and baseline and self._is_reusable(audit, baseline):
            while len(checks) < 2:  # A change must be seen twice.
                checks.append((yield from self.relay.ask_check_queries(audit, baseline.ids)))
                if checks[-1].has_audit_form and not has_changed(
                    baseline.replicates, _stack_checks(checks), is_noisy=baseline.is_noisy
                ):
                    self._add_replicates(audit, baseline, _stack_checks(checks))
                    return (yield from self.relay.finish_audit(audit)), self.suspect_key
        if audit and not audit.answered and self._has_current_settings(audit):
            self._set_suspect_key(audit)  # An audit with no answers suits any suspect.
        else:
            audit = self._open_audit()
        yield from self._measure_baseline(audit, checks, bool(baseline and baseline.is_noisy))
        return (yield from self.relay.finish_audit(audit)), self.suspect_key

    def _load_current_audit(self) -> tuple[Audit | None, Baseline | None]:
        with self.store.read(self.caller.tenant) as catalogue:
            try:
                audit = catalogue.get(Audit, self.monitor.current_audit_id)
            except NotFoundError:  # There has been none, or it was deleted.
                return None, None
            stored = catalogue.list_attachments(audit.id, BASELINE_ATTACHMENT)
        return audit, archive.load(stored[0], Baseline) if stored else None

    def _has_unreported_verdict(self, audit: Audit) -> bool:
        latest = self.monitor.latest_round
        return (
            audit.HasField("result")
            and audit.result.verdict != VERDICT_UNDECIDED
            and (audit.id, audit.result.verdict) != (latest.audit_id, latest.verdict)
        )

    def _has_current_settings(self, audit: Audit) -> bool:
        return audit.fingerprint_id == self.monitor.fingerprint_id and all(
            getattr(audit, name) == getattr(self.monitor.settings, name) for name in _AUDIT_SETTINGS
        )

    def _is_reusable(self, audit: Audit, baseline: Baseline) -> bool:
        """Return whether `audit` still covers the suspect if its answers look unchanged.

        A check can mistake one suspect for another. Under another key, it therefore never carries
        over a finding, or answers that could lead to one.
        """
        max_age = self.monitor.settings.max_audit_age_seconds
        if audit.HasField("failure"):
            max_age = min(max_age, _MAX_FAILED_AUDIT_AGE_SECONDS)
        is_same_suspect = audit.suspect_key == self.suspect_key
        return (
            self._has_current_settings(audit)
            and time.time() - baseline.time < max_age
            and (is_same_suspect or audit.result.verdict == VERDICT_NO_EVIDENCE)
            and self._is_baseline_of_audited_model(audit, baseline)
        )

    def _is_baseline_of_audited_model(self, audit: Audit, baseline: Baseline) -> bool:
        """Return False if the model was replaced between the baseline and the audit's answers."""
        is_answered, answers = self.relay.get_audit_answers(audit, baseline.ids)
        return not is_outlier(baseline.replicates[:, is_answered], answers)

    def _open_audit(self) -> Audit:
        def allocate_alpha(catalogue: Catalogue, audit: Audit) -> float:
            monitor = self.lease.lock_monitor(catalogue)
            if monitor.settings != settings or monitor.fingerprint_id != audit.fingerprint_id:
                raise BusyError("The monitor's settings have just changed. Open a new stream.")
            return state.record_audit(catalogue, monitor, audit)

        settings = self.monitor.settings
        request = CreateAuditRequest(
            fingerprint_id=self.monitor.fingerprint_id,
            alpha=settings.alpha,
            allow_power_loss=settings.allow_power_loss,
            suspect_key=self.suspect_key,
            **{name: getattr(settings, name) for name in _AUDIT_SETTINGS},
        )
        return create_audit(self.store, self.caller, request, allocate_alpha)

    def _set_suspect_key(self, audit: Audit) -> None:
        def set_key(stored: Audit, buffer: ResponseBuffer) -> None:
            if stored.answered:
                raise BusyError(f"Audit {audit.id} is being answered elsewhere. Try again.")
            stored.suspect_key = self.suspect_key

        self._save_baseline(audit, None)  # It is that of the previous suspect.
        AuditSession(self.store, self.caller.tenant, audit.id).apply_change(set_key)

    def _measure_baseline(
        self, audit: Audit, checks: list[CheckAnswers], was_noisy: bool
    ) -> Exchange[None]:
        """Store replicates of the check, starting with any `checks` that this round has made.

        They precede the audit's queries, so a model that is replaced during the audit differs from
        its baseline in the next round. If the first two differ, the first may be of an earlier
        model, and is discarded.
        """
        ids = self.relay.select_check_ids(audit)
        checks = [each for each in checks if np.array_equal(each.ids, ids)]
        while len(checks) < 2:
            checks.append((yield from self.relay.ask_check_queries(audit, ids)))
        if has_noise(_stack_checks(checks)):
            del checks[0]
            while len(checks) < _NOISY_BASELINE_SIZE:
                checks.append((yield from self.relay.ask_check_queries(audit, ids)))
        replicates = _stack_checks(checks)
        is_noisy = was_noisy or has_noise(replicates)
        self._save_baseline(audit, Baseline(ids, replicates, is_noisy, time.time()))

    def _add_replicates(self, audit: Audit, baseline: Baseline, checks: Floats) -> None:
        """Add the ordinary `checks` to a noisy suspect's baseline, so later ones gain power."""
        is_noisy = baseline.is_noisy or has_noise(checks)
        if is_noisy and len(baseline.replicates) < _MAX_REPLICATES:
            is_ordinary = [not is_outlier(baseline.replicates, answers) for answers in checks]
            replicates = np.concatenate([baseline.replicates, checks[is_ordinary]])
            self._save_baseline(audit, replace(baseline, replicates=replicates, is_noisy=True))

    def _save_baseline(self, audit: Audit, baseline: Baseline | None) -> None:
        with self.lease.write() as (catalogue, _):
            catalogue.get(Audit, audit.id, lock=True)
            catalogue.delete_attachment(audit.id, BASELINE_ATTACHMENT)
            if baseline:
                catalogue.add_attachment(audit.id, BASELINE_ATTACHMENT, archive.dump(baseline))


def _stack_checks(checks: list[CheckAnswers]) -> Floats:
    return np.stack([each.vectors for each in checks])
