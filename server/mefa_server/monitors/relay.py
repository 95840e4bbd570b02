"""Exchanges a round's queries and answers with the runner, for a check or for an audit."""

import copy
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from mefa.v1.authentication_pb2 import Audit, AuthenticateRequest
from mefa.v1.predictions_pb2 import Predictions, Queries
from mefa_server import limits
from mefa_server.audits.session import (
    AuditSession,
    AuditStream,
    StreamProcessor,
    find_unsendable_records,
)
from mefa_server.errors import PreconditionError, require_valid_input
from mefa_server.fingerprints.loading import load_fingerprint
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.storage.store import Store

_CHECK_QUERY_COUNT = 32
_REFUSED_CHECK_MESSAGE = "The suspect refused every query of the check. Find out why it does."

# An exchange yields the next queries, or None while some are unanswered, and is sent the
# predictions of the runner's next message.
type Exchange[T] = Generator[Queries | None, Sequence[Predictions], T]


class CheckAnswers(NamedTuple):
    """One replicate of the answers to the check queries."""

    ids: Ints
    vectors: Floats  # NaN for a refused query, and for a record that can no longer be sent
    has_audit_form: bool  # whether their `AnswerForm` agrees with that of the audit's answers


class QueryRelay:
    """Issues the queries of a monitor's audits, which count as disclosed as in any other audit."""

    def __init__(self, store: Store, tenant: str, streams: StreamProcessor, arrow: bool) -> None:
        self._store, self._tenant, self._streams, self._arrow = store, tenant, streams, arrow

    def select_check_ids(self, audit: Audit) -> Ints:
        """Return the ids of the first queries of `audit`, which training changes most.

        Probes are used only to fill a small budget. The choice reads no role and no answer.
        """
        buffer = AuditSession(self._store, self._tenant, audit.id).response_buffer
        ids = np.flatnonzero(~buffer.is_skipped[: buffer.get_query_limit(audit)])
        is_probe = buffer.sequential_test.order.is_probe[ids]
        return np.sort(ids[np.argsort(is_probe, kind="stable")][:_CHECK_QUERY_COUNT])

    def ask_check_queries(self, audit: Audit, ids: Ints) -> Exchange[CheckAnswers]:
        """Ask the queries `ids` of `audit`, and return the answers without adding them to it.

        Raises:
            PreconditionError: The suspect refuses them all, which is an outage and not a change.
        """
        formless_audit = copy.deepcopy(audit)
        formless_audit.ClearField("answer_form")
        session = AuditSession(self._store, self._tenant, audit.id)
        vectors = np.full((len(ids), session.loaded.task.width), np.nan, np.float32)
        is_pending, has_audit_form = self._get_sendable_mask(session, ids), True
        is_any_sendable = is_pending.any()
        while is_pending.any():
            queries: Queries | None = session.issue_queries(ids[is_pending], self._arrow)
            is_issued = np.isin(ids, queries.ids if queries else [])
            while (is_pending & is_issued).any():
                parts, queries = (yield queries), None
                session.loaded.task.check_size(parts)
                for part in parts:
                    require_valid_input(
                        np.isin(part.query_ids, ids[is_issued]).all(),
                        "Answer only the queries of the stream's last response.",
                    )
                    decoded = session.response_buffer.decode_predictions(formless_audit, part)
                    rows = ids.searchsorted(decoded.ids)
                    vectors[rows], is_pending[rows] = decoded.vectors, False
                    if decoded.form is not None and audit.HasField("answer_form"):
                        has_audit_form &= decoded.form == audit.answer_form
            if is_pending.any():  # Wide records take several messages, and may be erased meanwhile.
                session = AuditSession(self._store, self._tenant, audit.id)
                is_pending &= self._get_sendable_mask(session, ids)
        if is_any_sendable and np.isnan(vectors).all():
            raise PreconditionError(
                _REFUSED_CHECK_MESSAGE,
                auditor_message=_REFUSED_CHECK_MESSAGE,
                reason="AUDIT_FAILED",
            )
        return CheckAnswers(ids, vectors, has_audit_form)

    def get_audit_answers(self, audit: Audit, ids: Ints) -> tuple[Bools, Floats]:
        """Return which of the queries `ids` have an answer in `audit`, and those answers."""
        buffer = AuditSession(self._store, self._tenant, audit.id).response_buffer
        is_answered = buffer.answered[ids] & ~buffer.is_skipped[ids]
        return is_answered, buffer.vectors[ids[is_answered]]

    def _get_sendable_mask(self, session: AuditSession, ids: Ints) -> Bools:
        with self._store.read(self._tenant) as catalogue:
            is_unsendable = find_unsendable_records(catalogue, session.loaded)
        return ~is_unsendable[session.response_buffer.sequential_test.order.records[ids]]

    def finish_audit(self, audit: Audit) -> Exchange[Audit]:
        """Ask the unanswered queries of `audit`, if any, and return it once it has a verdict.

        Raises:
            PreconditionError: The audit is misconfigured.
        """
        if audit.HasField("result") and not audit.unanswered:
            return audit
        stream, pending_ids = AuditStream(self._tenant), set[int]()
        width = load_fingerprint(self._store, self._tenant, audit.fingerprint_id).task.width
        batch_size = limits.MAX_ANSWERS // max(width, 2)  # The answers then fit in one message.
        parts: Sequence[Predictions] = ()
        try:
            while True:
                pending_ids.difference_update(*(part.query_ids for part in parts))
                request = AuthenticateRequest(
                    audit_id=audit.id,
                    predictions=parts,
                    next_queries=0 if pending_ids else batch_size,
                    arrow=self._arrow,
                )
                (response,) = self._streams.process_messages([(stream, request)])
                if isinstance(response, Exception):
                    raise response
                if not response.audit.unanswered:
                    return response.audit
                pending_ids.update(response.queries.ids)
                parts = yield response.queries if response.queries.ids else None
        finally:
            self._streams.pop_session(stream)
