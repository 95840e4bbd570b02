"""Scores and tests a suspect's answers one look (interim analysis) at a time.

Each method subclasses `SequentialTest`. A stretch is a part of the query order that is scored as a
whole.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np

from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.query_order import QueryOrder, QueryPlan
from mefa_server.stats.subset_sums import SubsetScores

# Up to this many queries, all answers are rescored at each look, since more answers identify the
# kind of suspect better. Beyond it, each look adds enough answers to score them separately, once.
FIRST_STRETCH_SIZE = 1_000


@dataclass(frozen=True)
class ScoredAnswers[S: Any]:
    """The scores of the answers to the first `end` queries."""

    end: int
    queries: Ints  # The ids of the queries that were scored.
    scores: S | None  # None if `queries` is empty.
    labels_only: bool


def get_stretch_ends(looks: Ints, size: int) -> list[int]:
    return [*looks[(looks >= FIRST_STRETCH_SIZE) & (looks < size)].tolist(), size]


def score_look[S: Any](
    looks: Ints,
    size: int,
    score: Callable[[int, int], ScoredAnswers[S]],
    earlier: ScoredAnswers[S] | None,
) -> ScoredAnswers[S]:
    """Return the scores of the look of `size` queries, computed one stretch at a time.

    `score` takes a stretch's start and end. Passing an `earlier` look saves work and does not
    change the result.
    """
    ends = get_stretch_ends(looks, size)
    parts = [earlier] if earlier and earlier.end in ends else []
    start = parts[0].end if parts else 0
    parts += [score(*span) for span in pairwise([start, *(end for end in ends if end > start)])]
    parts = [part for part in parts if part.scores] or parts
    return ScoredAnswers(
        size,
        np.concatenate([part.queries for part in parts]),
        _concatenate_scores([part.scores for part in parts if part.scores]),
        all(part.labels_only for part in parts),
    )


def _concatenate_scores[S: Any](parts: list[S]) -> S | None:
    if len(parts) < 2:
        return parts[0] if parts else None
    names = [field.name for field in fields(parts[0])]
    return replace(parts[0], **{n: np.concatenate([getattr(p, n) for p in parts]) for n in names})


class Answers(ABC):
    """A suspect's answers, indexed by query id. Each task has its own subclass."""

    @abstractmethod
    def get_answered_mask(self, size: int) -> Bools:
        """Return whether each of the first `size` queries was answered and not refused."""

    @abstractmethod
    def take(self, queries: Ints) -> tuple[Any, bool]:
        """Return the answers to `queries` for scoring, and whether they are labels only."""

    def get_known_label_mask(self, labels: Labels) -> Bools:
        """Return whether each of `labels` is one that the suspect can predict at all."""
        return np.ones(len(labels), bool)

    def get_model_outputs(self, size: int) -> Floats | None:
        """Return the first `size` answers as [query, output], with NaN for a refusal.

        The result is None unless they are quantities, or probabilities of the dataset's classes.
        """
        return None

    def check_probes(self, probes: Ints, labels: Labels) -> str:
        """Return why the answers to `probes` show a misconfiguration, or "" if they do not.

        Args:
            probes: The query ids of the probes.
            labels: The true label of each probe.
        """
        return ""


@dataclass(frozen=True)
class InfluenceResult:
    """The result of the influence test, whose `p_value` is corrected for its share of alpha."""

    family: str
    p_value: float
    scores: SubsetScores | None = None  # None if the p-value was read from a stored result.


@dataclass(frozen=True, kw_only=True)
class TestResult:
    """The result of any method's test at one look. A field is None if the test does not give it.

    Attributes:
        scores: For each scored record, from 0 to 1: how much it resembles a training record.
        is_withheld: Whether each scored record is on the withheld side of a comparison.
        is_suspicious: Whether there is a sign of training that has no false-positive bound.
        p_value: The p-value for shared records being predicted better than withheld ones. All
            p-values are already corrected for the looks and statistics.
        difference_p_value: The p-value for members being predicted worse, refused more often, or
            answered differently regardless of their labels.
        recipient_p_values: A trace's p-value for each copy. `p_value` and `is_withheld` are then
            those of the most likely copy.
        share_lower_bound: A lower bound on the share of the queried members used in training. It
            is 0 unless a p-value is low enough for some audit to report it.
        share_estimate: An estimate of that share.
        influence: The influence test's result, if it ran at this look.
        difference_p_value_after_influence: `difference_p_value` without the share of alpha that the
            influence test takes. It applies from the look at which that test has run.
    """

    scores: Floats
    is_withheld: Bools
    is_suspicious: bool = False
    p_value: float | None = None
    difference_p_value: float | None = None
    recipient_p_values: Floats | None = None
    share_lower_bound: float | None = None
    share_estimate: float | None = None
    influence: InfluenceResult | None = None
    difference_p_value_after_influence: float = 1.0

    @property
    def inference_score(self) -> float | None:
        """The mean score of the records that were not withheld."""
        return _mean_or_none(self.scores.compress(~self.is_withheld))

    @property
    def control_score(self) -> float | None:
        """The mean score of the withheld records."""
        return _mean_or_none(self.scores.compress(self.is_withheld))

    @classmethod
    def without_comparison(cls, scores: Floats, *, is_suspicious: bool) -> TestResult:
        """Return the result of a test that has no withheld records, and so no p-value."""
        is_withheld = np.zeros(len(scores), bool)
        return cls(scores=scores, is_withheld=is_withheld, is_suspicious=is_suspicious)


@dataclass(frozen=True)
class Look:
    """The state of an audit after one prefix of the query order."""

    answers: int  # The number of queries that were answered and not refused.
    scored: ScoredAnswers[Any]
    probe_failure: str  # Why the answers show a misconfiguration, or an empty string.
    result: TestResult | None  # None if no answer could be scored.

    @property
    def queries(self) -> int:
        return self.scored.end


@dataclass(frozen=True, kw_only=True)
class SequentialTest[S: Any](ABC):
    """A test that runs at each look of a query plan. `S` is the type of its scores."""

    plan: QueryPlan
    labels: Labels  # Indexed by pool record.

    @property
    def order(self) -> QueryOrder:
        return self.plan.sent_order

    def iterate_looks(
        self, answers: Answers, max_look_size: int, done: int = 0, earlier: Look | None = None
    ) -> Iterator[Look]:
        """Lazily yield the looks that have at most `max_look_size` queries.

        Args:
            answers: The suspect's answers.
            max_look_size: The size of the largest look to evaluate.
            done: The number of initial looks to skip.
            earlier: An earlier look, whose scores are reused where possible.
        """
        for size in self.order.looks[done:].tolist():
            if size > max_look_size:
                return
            yield (earlier := self.evaluate_look(answers, size, earlier))

    def evaluate_look(self, answers: Answers, size: int, earlier: Look | None = None) -> Look:
        """Score and test the answers to the first `size` queries.

        Passing an `earlier` look saves work and does not change the result.
        """
        is_given, is_probe = answers.get_answered_mask(size), self.order.is_probe[:size]
        labels = self.labels[self.order.records[:size]]
        is_scored = is_given & ~is_probe & answers.get_known_label_mask(labels)

        def score(start: int, end: int) -> ScoredAnswers[S]:
            queries = self.filter_counted_queries(start + np.flatnonzero(is_scored[start:end]))
            stretch_answers, labels_only = answers.take(queries)
            records = self.order.records[queries]
            scores = (
                self.score_answers(records, stretch_answers, labels_only) if len(queries) else None
            )
            return ScoredAnswers(end, queries, scores, labels_only)

        scored = score_look(self.order.looks, size, score, earlier.scored if earlier else None)
        probes = np.flatnonzero(is_probe)
        return Look(
            int(np.count_nonzero(is_given)),
            scored,
            answers.check_probes(probes, labels[probes]),
            self.run_test(size, scored.queries, scored.scores) if scored.scores else None,
        )

    def filter_counted_queries(self, queries: Ints) -> Ints:
        """Return the subset of the answered `queries` that is scored."""
        return self.plan.filter_counted_queries(queries)

    @abstractmethod
    def score_answers(self, records: Ints, answers: Any, labels_only: bool) -> S:
        """Return the scores of one stretch's `answers`, which are for the pool's `records`."""

    @abstractmethod
    def run_test(self, size: int, queries: Ints, scores: S) -> TestResult:
        """Test the look of `size` queries, given its scored `queries` and their `scores`."""


def _mean_or_none(scores: Floats) -> float | None:
    return float(scores.mean()) if len(scores) else None
