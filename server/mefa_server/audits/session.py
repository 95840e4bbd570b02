"""Audit sessions, which issue queries, track disclosure and store the answers from streams."""

import copy
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.predictions_pb2 import Queries
from mefa_server.audits import verdicts
from mefa_server.audits.auditors import FAILED_AUDIT_MESSAGE
from mefa_server.audits.response_buffer import ResponseBuffer
from mefa_server.datasets.resources import update_sharing_datasets
from mefa_server.errors import InvalidInputError, PreconditionError
from mefa_server.fingerprints import loading
from mefa_server.fingerprints.loading import LoadedFingerprint
from mefa_server.formats.cohorts import COHORT_SKIPPED_ATTACHMENT, DISCLOSED_ATTACHMENT, Cohort
from mefa_server.formats.evidence import DISCOUNTED_ATTACHMENT, SKIPPED_ATTACHMENT, unpack_answers
from mefa_server.formats.fingerprints import CHANGED_ATTACHMENT, ERASED_ATTACHMENT, PoolMetadata
from mefa_server.legacy.audits import CURRENT_RULES
from mefa_server.pools.losses import find_discounted_records
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.storage.catalogue import (
    AuditUpdate,
    Catalogue,
    get_versions,
    load_audit,
    save_audit_updates,
)
from mefa_server.storage.store import Store

_log = logging.getLogger(__name__)

# An evicted session is reloaded from the store if its stream continues.
_CACHE_TTL_SECONDS, _MAX_CACHE_BYTES = 5, 256 * 2**20
_MAX_BATCH_BYTES = 64 * 2**20  # of the sessions whose messages share one transaction


def record_disclosure(
    store: Store, tenant: str, loaded: LoadedFingerprint, sent: Ints, skipped_records: Ints
) -> None:
    """Flag the pool records `sent` and `skipped_records`, and update the disclosure counts.

    Call this before the records are sent as queries.
    """
    if loaded.is_recorded[sent].all() and loaded.is_recorded[skipped_records].all():
        return
    pool_metadata = loaded.pool_metadata
    with store.write(tenant) as catalogue:
        catalogue.lock_tenant()
        for cohort_index, cohort_id in enumerate(pool_metadata.cohort_ids):
            cohort = catalogue.get(Cohort, cohort_id)
            _flag_records(
                catalogue, pool_metadata, cohort_index, COHORT_SKIPPED_ATTACHMENT, skipped_records
            )
            if new_count := _flag_records(
                catalogue, pool_metadata, cohort_index, DISCLOSED_ATTACHMENT, sent
            ):
                with update_sharing_datasets(catalogue, [cohort]) as datasets:
                    for dataset in datasets:
                        dataset.disclosed_records += new_count
    loaded.is_recorded[sent] = loaded.is_recorded[skipped_records] = True


def _flag_records(
    catalogue: Catalogue, pool_metadata: PoolMetadata, cohort_index: int, name: str, records: Ints
) -> int:
    """Set the flag `name` on the cohort's records in `records`, and return how many were unset."""
    flags = np.zeros(pool_metadata.pool_sizes[cohort_index], bool)
    flags[pool_metadata.indices[records[pool_metadata.cohorts[records] == cohort_index]]] = True
    return (
        catalogue.add_flags(pool_metadata.cohort_ids[cohort_index], name, flags)
        if flags.any()
        else 0
    )


def find_unsendable_records(catalogue: Catalogue, loaded: LoadedFingerprint) -> Bools:
    """Return a mask of the changed or erased pool records that are not already marked as gone."""
    fingerprint_id, pool_metadata = loaded.fingerprint.id, loaded.pool_metadata
    changed, erased = (
        catalogue.get_flags(fingerprint_id, name, len(pool_metadata.indices))
        for name in (CHANGED_ATTACHMENT, ERASED_ATTACHMENT)
    )
    return (changed | erased) & ~pool_metadata.is_missing


def _log_verdict(tenant: str, audit: Audit) -> None:
    """Log the end of `audit`. A misconfigured audit has the verdict UNSPECIFIED."""
    fields = {
        "tenant": tenant,
        "resources": list(filter(None, (audit.id, audit.monitor_id))),
        "verdict": pb.Verdict.Name(audit.result.verdict).removeprefix("VERDICT_"),
    }
    _log.info("verdict", extra=fields)


# Modifies an audit or its response buffer, and returns the ids of the newly answered queries.
AuditChange = Callable[[Audit, ResponseBuffer], Ints]


class AuditSession:
    """An audit loaded with its fingerprint and its answers.

    Several sessions, on any replicas, may work on one audit. Discard a session after an error.
    """

    def __init__(self, store: Store, tenant: str, audit_id: str) -> None:
        self._store, self._tenant = store, tenant
        self.audit = store.get(tenant, Audit, audit_id)
        self.loaded = loading.load_fingerprint(store, tenant, self.audit.fingerprint_id)
        self._reload()

    def issue_queries(self, ids: Ints, arrow: bool) -> Queries:
        """Count as disclosed, and return, as many of the queries `ids` as fit in one message.

        If `arrow` is set, the queries are encoded in the Arrow format.
        """
        plan = self.response_buffer.sequential_test.plan
        count = self.loaded.writer.count_fitting_records(plan.sent_order.records[ids], arrow)
        ids, records = ids[:count], plan.sent_order.records[ids[:count]]
        if len(ids):
            skipped = plan.sent_order.records[: ids[-1]][self.response_buffer.is_skipped[: ids[-1]]]
            # Records that are declared to be missing independently of their roles reveal no role.
            skipped_records = np.append(plan.get_skipped_records(ids[-1] + 1), skipped)
            skipped_records = skipped_records if plan.penalizes_unknown else skipped_records[:0]
            record_disclosure(self._store, self._tenant, self.loaded, records, skipped_records)
        return self.loaded.writer.write(ids, records, arrow)

    def get_sent_records(self) -> Ints:
        """Return the pool records of the queries that the result covers, except skipped ones."""
        query_count = self.audit.result.queries
        return self.response_buffer.sequential_test.order.records[:query_count][
            ~self.response_buffer.is_skipped[:query_count]
        ]

    def apply_change(self, change: Callable[[Audit, ResponseBuffer], None]) -> None:
        """Commit one `change` that adds no answers, or raise its error."""

        def apply_without_answers(audit: Audit, buffer: ResponseBuffer) -> Ints:
            change(audit, buffer)
            return np.zeros(0, np.int64)

        for error in self.commit_changes(self._store, [(self, apply_without_answers)]).values():
            raise error

    @staticmethod
    def commit_changes(
        store: Store, changes: Sequence[tuple[AuditSession, AuditChange]]
    ) -> dict[AuditSession, Exception]:
        """Apply each session's change, and store the results in one transaction.

        Tests run outside the transaction. A change is applied again if another session has updated
        its audit in the meantime.

        Returns:
            The exception of each session whose change failed.
        """
        errors, pending, is_retry = {}, dict(changes), False
        while pending:
            drafts = {}
            for session, change in pending.items():
                try:
                    if is_retry:
                        session._reload()
                    drafts[session] = session._create_draft(change)
                except Exception as error:
                    # Retry a first failure, because another session may have raised the budget.
                    if is_retry:
                        errors[session] = error
            saved = save_audit_updates(store.database, list(drafts.values()))
            for session, draft in itertools.compress(drafts.items(), saved):
                if session.audit.unanswered and not draft.audit.unanswered:
                    _log_verdict(session._tenant, draft.audit)
                session.audit, session._version = draft.audit, draft.base_version + draft.is_changed
                del pending[session]
            pending, is_retry = {s: c for s, c in pending.items() if s not in errors}, True
        return errors

    def _create_draft(self, change: AuditChange) -> AuditUpdate:
        """Apply `change` to a copy of the audit, and return the update to store."""
        audit = copy.deepcopy(self.audit)
        new_ids = change(audit, self.response_buffer)
        if audit.rules == CURRENT_RULES:
            self.response_buffer.update_result(audit)
        elif audit.unanswered or self._is_reopened(audit):  # A finished result is not changed.
            self.response_buffer.recompute_result(audit)
        return AuditUpdate(
            audit,
            self._version,
            audit != self.audit,
            self.response_buffer.serialize_answers(new_ids),
        )

    def _is_reopened(self, audit: Audit) -> bool:
        is_unanswered = ~self.response_buffer.answered[
            : self.response_buffer.get_query_limit(audit)
        ]
        return not verdicts.is_verdict_final(audit) and bool(is_unanswered.any())

    def _reload(self) -> None:
        """Read the audit, and apply the skips and erasures that occurred since it was stored."""
        self._read_state()
        while self.audit.unanswered and (losses := self._find_new_losses()):
            with self._store.write(self._tenant) as catalogue:
                if catalogue.get_with_version(Audit, self.audit.id, lock=True)[1] == self._version:
                    for name, flags in losses.items():
                        catalogue.add_flags(self.audit.id, name, flags)
                    catalogue.update(self.audit)  # The new version makes other sessions reload.
            self._read_state()

    def _find_new_losses(self) -> dict[str, Bools]:
        """Return the flags to add, by attachment name. Only erasure discounts a stored answer."""
        loaded, pool_size = self.loaded, len(self.discounted)
        is_unanswered = np.ones(pool_size, bool)
        is_unanswered[
            self.response_buffer.sequential_test.order.records[self.response_buffer.answered]
        ] = False
        with self._store.read(self._tenant) as catalogue:
            skipped = find_unsendable_records(catalogue, loaded) & is_unanswered
            discounted = skipped | catalogue.get_flags(
                loaded.fingerprint.id, ERASED_ATTACHMENT, pool_size
            )
            if self.audit.result.HasField("p_value"):
                is_declared = loaded.fingerprint.independent_changes
                discounted |= (
                    find_discounted_records(catalogue, is_declared, loaded.pool_metadata)
                    & is_unanswered
                )
        is_new = (skipped & ~self.skipped).any() or (discounted & ~self.discounted).any()
        return {SKIPPED_ATTACHMENT: skipped, DISCOUNTED_ATTACHMENT: discounted} if is_new else {}

    def _read_state(self) -> None:
        loaded = self.loaded
        with self._store.read(self._tenant) as catalogue:
            self.audit, self._version, batches = load_audit(catalogue, self.audit.id)
            self.discounted, self.skipped = (
                catalogue.get_flags(self.audit.id, name, len(loaded.pool_metadata.indices))
                for name in (DISCOUNTED_ATTACHMENT, SKIPPED_ATTACHMENT)
            )
            versions = get_versions(catalogue.connection, [loaded.fingerprint.id])
        # Arrow queries list every category, so a copy from before an erasure must not be used.
        if (version := versions.get(loaded.fingerprint.id, 0)) > loaded.version:
            loaded = loading.load_fingerprint(
                self._store, self._tenant, loaded.fingerprint.id, version
            )
            self.loaded = loaded
        discounted = self.discounted if self.discounted.any() else None
        sequential_test = loaded.sequential_tests.get_test(self.audit, discounted)
        self.response_buffer = ResponseBuffer(
            loaded.fingerprint, loaded.task, sequential_test, loaded.features, self.skipped
        )
        for batch in batches:
            # Batches stored after the audit was read are applied at the next reload.
            if self.response_buffer.answer_count < self.audit.answered:
                ids, vectors = unpack_answers(batch, loaded.task.width)
                self.response_buffer.add_answers(self.audit, ids, vectors)


@dataclass(eq=False)
class AuditStream:
    """The identity of one `Authenticate` call."""

    tenant: str
    audit_id: str = ""  # set by the stream's first message


StreamMessage = tuple[AuditStream, pb.AuthenticateRequest]
StreamResult = pb.AuthenticateResponse | Exception


class StreamProcessor:
    """Processes stream messages, and caches the sessions of active streams only, to save memory."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._sessions: dict[AuditStream, tuple[AuditSession, float, int]] = {}  # in LRU order
        self._cached_bytes = 0

    def process_messages(self, messages: Sequence[StreamMessage]) -> list[StreamResult]:
        """Store the answers in `messages`, and return a response or an exception for each."""
        outcomes: dict[AuditStream, StreamResult] = {}
        batch: list[tuple[AuditStream, AuditSession, pb.AuthenticateRequest]] = []
        for stream, request in messages:
            try:
                batch.append((stream, self._get_session(stream, request), request))
            except Exception as error:
                outcomes[stream] = error
            if (
                sum(session.response_buffer.vectors.nbytes for _, session, _ in batch)
                > _MAX_BATCH_BYTES
            ):
                outcomes |= self._commit_batch(batch)
                batch = []
        outcomes |= self._commit_batch(batch)
        return [outcomes[stream] for stream, _ in messages]

    def pop_session(self, stream: AuditStream) -> AuditSession | None:
        """Remove the session of `stream` from the cache, and return it if it was cached."""
        with self._lock:
            session, _, size = self._sessions.pop(stream, (None, 0, 0))
            self._cached_bytes -= size
        return session

    def evict_idle_sessions(self) -> None:
        """Evict idle sessions, and the least recently used ones while the cache is too large."""
        with self._lock:
            while self._sessions:
                _, last_used, size = self._sessions[oldest := next(iter(self._sessions))]
                if (
                    last_used > time.monotonic() - _CACHE_TTL_SECONDS
                    and self._cached_bytes <= _MAX_CACHE_BYTES
                ):
                    return
                del self._sessions[oldest]
                self._cached_bytes -= size

    def _get_session(self, stream: AuditStream, request: pb.AuthenticateRequest) -> AuditSession:
        if session := self.pop_session(stream):
            return session
        is_new, stream.audit_id = not stream.audit_id, stream.audit_id or request.audit_id
        session = AuditSession(self._store, stream.tenant, stream.audit_id)
        if is_new and session.audit.unanswered:
            self._store.check_storage_cap(stream.tenant)
        return session

    def _commit_batch(
        self, messages: Sequence[tuple[AuditStream, AuditSession, pb.AuthenticateRequest]]
    ) -> dict[AuditStream, StreamResult]:
        changes = [
            (session, partial(_add_request_predictions, request))
            for _, session, request in messages
        ]
        errors = AuditSession.commit_changes(self._store, changes)
        outcomes = dict[AuditStream, StreamResult]()
        for stream, session, request in messages:
            try:
                outcomes[stream] = errors.get(session) or _build_response(session, request)
            except Exception as error:
                outcomes[stream] = error
            if not isinstance(outcomes[stream], Exception):
                self._cache_session(stream, session)
        self.evict_idle_sessions()
        return outcomes

    def _cache_session(self, stream: AuditStream, session: AuditSession) -> None:
        size = session.audit.answered * session.response_buffer.vectors.strides[0]
        with self._lock:
            self._sessions[stream] = session, time.monotonic(), size
            self._cached_bytes += size


def _add_request_predictions(
    request: pb.AuthenticateRequest, audit: pb.Audit, buffer: ResponseBuffer
) -> Ints:
    if request.audit_id not in ("", audit.id):
        raise InvalidInputError("A stream serves one audit. Open a new one for another.")
    buffer.task.check_size(request.predictions)
    new_ids = [buffer.add_predictions(audit, part) for part in request.predictions]
    return np.concatenate([np.zeros(0, np.int64), *new_ids])


def _build_response(
    session: AuditSession, request: pb.AuthenticateRequest
) -> pb.AuthenticateResponse:
    audit = session.audit
    if audit.HasField("failure"):
        raise PreconditionError(
            audit.failure.message, auditor_message=FAILED_AUDIT_MESSAGE, reason="AUDIT_FAILED"
        )
    if not request.next_queries:
        return pb.AuthenticateResponse(audit=audit)
    ids = session.response_buffer.get_next_query_ids(audit)[: request.next_queries]
    return pb.AuthenticateResponse(audit=audit, queries=session.issue_queries(ids, request.arrow))
