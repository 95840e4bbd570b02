"""The in-memory buffer of an audit's answers, and the result that they determine."""

import copy
import mmap
from bisect import bisect_right
from typing import Any

import numpy as np
import pyarrow as pa

from mefa.v1.authentication_pb2 import Audit, Rules
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa.v1.predictions_pb2 import Predictions
from mefa_server.audits import verdicts
from mefa_server.errors import ConflictError, InvalidInputError
from mefa_server.formats.evidence import pack_answers
from mefa_server.legacy.audits import CURRENT_RULES, apply_stored_rules
from mefa_server.methods import METHODS
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.stats.looks import Answers, Look, SequentialTest
from mefa_server.tasks import create_task
from mefa_server.tasks.base import DecodedPredictions, Task


class ResponseBuffer:
    """An audit's answers, indexed by query id.

    Attributes:
        vectors: The answer to each query. A refused or skipped query has NaN.
        is_skipped: Whether each query is skipped.
        answered: Whether each query is answered or skipped.
    """

    def __init__(
        self,
        fingerprint: Fingerprint,
        task: Task,
        sequential_test: SequentialTest[Any],
        features: pa.Table | None = None,
        skipped: Bools | None = None,
    ) -> None:
        """Allocate an empty buffer for the query order of `sequential_test`.

        Args:
            fingerprint: The audit's fingerprint.
            task: The decoder of predictions for the fingerprint's task.
            sequential_test: The sequential test to run on the answers.
            features: The pool's features, which are required only to decode `Predictions` messages.
            skipped: A mask of the pool records whose queries are never issued and have no answer.
        """
        self._fingerprint, self.task, self.sequential_test = fingerprint, task, sequential_test
        self._features = features
        query_count = len(records := sequential_test.order.records)
        # Unlike heap memory, mapped pages are committed only when written, and return to the OS.
        pages = mmap.mmap(-1, 4 * max(query_count, 1) * task.width, mmap.MAP_PRIVATE)
        self.vectors: Floats = np.ndarray((query_count, task.width), np.float32, pages)
        self.is_skipped = np.zeros(query_count, bool) if skipped is None else skipped[records]
        self.answered: Bools = self.is_skipped.copy()
        self.vectors[self.is_skipped] = np.nan
        self._look_sizes: list[int] = sequential_test.order.looks.tolist()
        self._latest_look: Look | None = None
        self._views: dict[tuple[int, bytes], tuple[SequentialTest[Any], Answers]] = {}

    @property
    def answer_count(self) -> int:
        """The number of answered queries, excluding skipped ones."""
        return int(np.count_nonzero(self.answered) - np.count_nonzero(self.is_skipped))

    def get_query_limit(self, audit: Audit) -> int:
        """Return the size of the last look within the budget. Later queries cannot be used."""
        return self._look_sizes[bisect_right(self._look_sizes, audit.max_queries) - 1]

    def decode_predictions(self, audit: Audit, predictions: Predictions) -> DecodedPredictions:
        """Decode `predictions` to query ids, vectors and an answer form, without storing them.

        Raises:
            ConflictError: The form differs from that of the audit's earlier answers.
        """

        def get_query_features(ids: Ints) -> pa.Table:
            assert self._features is not None
            self._check_ids(audit, ids)
            return self._features.take(self.sequential_test.order.records[ids])

        decoded = self.task.decode_predictions(predictions, get_query_features)
        if (
            decoded.form is not None
            and audit.HasField("answer_form")
            and decoded.form != audit.answer_form
        ):
            raise ConflictError(
                f"Audit {audit.id} holds answers of another form, or that were read with other "
                "`classes` or another `scale`. Continue with the same options, or start a new "
                "audit."
            )
        return decoded

    def _check_ids(self, audit: Audit, ids: Ints) -> None:
        if len(ids) and ids.max() >= self.get_query_limit(audit):
            raise InvalidInputError(
                f"This audit has no query {ids.max()}: its ids run from 0 to "
                f"{self.get_query_limit(audit) - 1}. Use the ids that came with the queries."
            )

    def add_predictions(self, audit: Audit, predictions: Predictions) -> Ints:
        """Decode and add `predictions`, and return the newly answered query ids.

        If any answer is new, its form is recorded in `audit.answer_form`.
        """
        ids, vectors, form = self.decode_predictions(audit, predictions)
        if form is not None:
            METHODS[self._fingerprint.method].check_answer_form(form)
        new_ids = self.add_answers(audit, ids, vectors)
        if len(new_ids) and form is not None:
            audit.answer_form.SetInParent()
            audit.answer_form.CopyFrom(form)
        return new_ids

    def add_answers(self, audit: Audit, ids: Ints, vectors: Floats) -> Ints:
        """Add all of the answers in `vectors` or none, and return the newly answered query ids.

        Raises:
            InvalidInputError: An id in `ids` is beyond the audit's query limit.
            ConflictError: A query has two different answers.
        """
        self._check_ids(audit, ids)
        # A skipped query can be answered if, for example, it was erased during an offline audit.
        if (is_skipped := self.is_skipped[ids]).any():
            ids, vectors = ids[~is_skipped], vectors[~is_skipped]
        # View each vector as one opaque item, which copies faster and makes NaN equal to itself.
        row_dtype = np.dtype((np.void, self.vectors.strides[0]))
        stored, received = (
            np.ascontiguousarray(array, np.float32).view(row_dtype)[:, 0]
            for array in (self.vectors, vectors)
        )
        is_new = ~self.answered[ids]
        stored[ids[is_new]] = received[is_new]
        # Comparing after the write also detects conflicting answers within one batch.
        if (stored[ids].view(np.uint32) != received.view(np.uint32)).any():
            raise ConflictError(
                f"Query {ids[stored[ids] != received][0]} has two different answers. The first is "
                "kept, since choosing between answers would invalidate the test. To query again, "
                "start a new audit."
            )
        previously_answered = self.answered.copy()
        self.answered[ids] = True
        # This is much faster than `np.unique` on the new ids.
        return np.flatnonzero(self.answered != previously_answered)

    def update_result(self, audit: Audit) -> None:
        """Run the test at each newly complete look, and update `audit` in place."""
        query_limit = self.get_query_limit(audit)
        unanswered_count = query_limit - int(np.count_nonzero(self.answered[:query_limit]))
        complete_count = int(self.answered.argmin()) if unanswered_count else query_limit
        sequential_test, answers = self.get_test_and_answers(audit)
        looks = sequential_test.iterate_looks(
            answers, complete_count, len(audit.result.looks), self._latest_look
        )
        while not verdicts.is_verdict_final(audit) and (look := next(looks, None)):
            self._latest_look = look
            verdicts.record_look(audit, self._fingerprint, look)
        losses = self.sequential_test.plan.count_losses(audit.result.queries)
        query_count = audit.result.queries
        answer_count = np.count_nonzero(
            answers.get_answered_mask(query_count) & ~sequential_test.order.is_probe[:query_count]
        )
        verdicts.update_verdict(audit, self._fingerprint, query_limit, losses, int(answer_count))
        audit.answered = self.answer_count
        audit.unanswered = 0 if verdicts.is_verdict_final(audit) else unanswered_count

    def get_test_and_answers(self, audit: Audit) -> tuple[SequentialTest[Any], Answers]:
        """Return the test and the view of the answers for the audit's rules and answer form."""
        key = audit.rules, audit.answer_form.SerializeToString()
        if key not in self._views:
            answers = self.task.create_answers(self.vectors, audit, self.sequential_test)
            self._views[key] = apply_stored_rules(audit, self.sequential_test, answers)
        return self._views[key]

    def recompute_result(self, audit: Audit, rules: Rules.ValueType = CURRENT_RULES) -> None:
        """Recompute the result of `audit` from its first look, under `rules`."""
        audit.rules, self._latest_look = rules, None
        verdicts.initialize_result(audit, self._fingerprint)
        self.update_result(audit)

    def compute_latest_look(self, audit: Audit) -> Look:
        """Recompute and return the last look that the audit's result covers."""
        sequential_test, answers = self.get_test_and_answers(audit)
        return sequential_test.evaluate_look(answers, audit.result.queries)

    def get_unanswered_ids(self, audit: Audit) -> Ints:
        """Return the ids of the queries within the budget that still need an answer."""
        return np.flatnonzero(
            ~self.answered[: self.get_query_limit(audit) if audit.unanswered else 0]
        )

    def get_next_query_ids(self, audit: Audit) -> Ints:
        """Return the unanswered ids up to the next possible verdict, to minimize disclosure."""
        look_count = len(audit.result.looks)
        # One look rarely goes from no evidence to a conviction, so two looks share a round trip.
        # Auditors are excluded, because the batch size would leak role information at every look.
        include_extra_look = look_count > 0 and not (
            verdicts.has_any_evidence(audit) or audit.by_auditor
        )
        ids = self.get_unanswered_ids(audit)
        return ids[ids < self._look_sizes[: look_count + 1 + include_extra_look][-1]]

    def serialize_answers(self, ids: Ints) -> bytes:
        """Serialize the answers to the queries `ids` in the stored format."""
        return pack_answers(ids, self.vectors.take(ids, 0))


def replay_audit(
    audit: Audit,
    fingerprint: Fingerprint,
    sequential_test: SequentialTest[Any],
    answers: tuple[Ints, Floats] | None = None,
) -> Audit:
    """Return a copy of `audit` with its result recomputed from `answers`.

    Args:
        audit: The audit whose settings are used.
        fingerprint: The audit's fingerprint.
        sequential_test: The sequential test to run.
        answers: The query ids and answer vectors, or None for an audit with no answers yet.
    """
    replayed = copy.deepcopy(audit)
    buffer = ResponseBuffer(fingerprint, create_task(fingerprint.schema), sequential_test)
    verdicts.initialize_result(replayed, fingerprint)
    if answers:
        buffer.add_answers(replayed, *answers)
    buffer.update_result(replayed)
    return replayed
