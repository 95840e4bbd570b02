"""The interface that converts answers to scores, and the probe settings that tasks share.

A scorer holds no roles, so its scores cannot depend on them. Probes are easy records that reveal a
misconfigured audit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from mefa_server.models.inference import OnnxModel
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.looks import SequentialTest
from mefa_server.stats.query_order import INITIAL_PROBE_COUNT
from mefa_server.stats.reference_statistics import Statistics

WEIGHTED_RESIDUAL_INDEX = 4  # The index of the input that is a usable score on its own.

_STRETCH_CACHE_SIZE = 32  # One entry for each look.

_MIN_PROBABILITY = 1e-7  # Keeps the log odds of a saturated float32 finite.

MIN_PROBES = 4  # With fewer probes, one chance error would fail a correctly configured suspect.

PROBE_FAILURE_HINT = (
    "Fix that and start again, or pass probes=False if the suspect really is this poor."
)

# Probes carry no evidence, so these limit the queries that go to them.
_EXTRA_PROBES = 16  # in addition to the opening probes, or to one probe per class

_MIN_RECORDS_PER_PROBE = 8  # the minimum ratio of pool records to probes

MISSING_CLASS = -1  # the group of a class that the suspect does not have


@dataclass(frozen=True)
class AnswerTerms:
    """A suspect's answers as one number per record, and the terms that explain them.

    Attributes:
        answer: The answer, on a scale where blunting moves it towards 0.
        expected: The answer of the blend of reference models that fits the suspect best.
        label: The change in the answer that training on the record would cause, in any unit.
        shifts: The change that each shift of the suspect's output would cause, as [record, shift].
    """

    answer: Floats
    expected: Floats
    label: Floats
    shifts: Floats


class InputBuilder(Protocol):
    """Computes an authentication model's inputs for a fixed set of records."""

    def build_inputs(self, signals: Floats) -> Floats:
        """Convert `signals` [signal, record] to the authentication model's [record, input]."""


@dataclass(frozen=True)
class Scores:
    """The scores of a set of answers, as float32 arrays that are indexed by record."""

    log_odds: Floats  # The log odds that the suspect was trained on the record.
    probability: Floats  # The same value as a probability.
    # How much better the suspect predicts the record than its kind of model should.
    residual: Floats
    signals: Floats  # The task's signals from the answers, as [record, signal].

    def take(self, is_selected: Bools) -> Scores:
        return Scores(**{name: values[is_selected] for name, values in vars(self).items()})


class Scorer(ABC):
    """Scores a suspect's answers for any records of one pool."""

    @abstractmethod
    def score_answers(self, records: Ints, answers: Any, labels_only: bool) -> Scores:
        """Score a suspect's answers.

        Args:
            records: The pool indices of the queried records.
            answers: Their answers, as `Answers.take` returns them.
            labels_only: Whether the answers are labels without probabilities.
        """
        ...

    def build_answer_terms(
        self, records: Ints, answers: Any, labels_only: bool
    ) -> AnswerTerms | None:
        """Return the terms for the label dependence test, or None if the task has no labels."""
        return None

    def has_memorised(self, records: Ints, scores: Scores) -> bool:
        """Return whether the suspect is correct on `records` that it could not guess.

        This check has no false-positive bound.
        """
        return False

    def estimate_share(self, records: Ints, scores: Scores, is_control: Bools) -> float | None:
        """Estimate the share of members used in training, or return None if the task cannot."""
        return None


class TrainedScorer(Scorer):
    """A scorer that has an authentication model for each answer form of its task."""

    def __init__(
        self,
        statistics: Statistics,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        inputs: Callable[[Statistics, Labels, bool], InputBuilder],
    ) -> None:
        self.statistics, self.labels, self._authenticators = statistics, labels, authenticators
        self._inputs = self._cache_by_stretch(inputs)

    def score_answers(self, records: Ints, answers: Any, labels_only: bool) -> Scores:
        signals = self.compute_signals(records, answers)
        x = self._inputs(records, labels_only).build_inputs(signals)
        p_out, p_in = self._authenticators[labels_only].predict(x).T
        return Scores(
            log_odds=np.log((p_in + _MIN_PROBABILITY) / (p_out + _MIN_PROBABILITY)),
            probability=p_in,
            # Copied so that the other inputs can be freed.
            residual=x[:, WEIGHTED_RESIDUAL_INDEX].copy(),
            signals=signals.T,
        )

    @abstractmethod
    def compute_signals(self, records: Ints, answers: Any) -> Floats:
        """Return `answers` as [signal, record], on the scale of the reference models."""

    @abstractmethod
    def convert_to_predictions(self, records: Ints, answers: Any) -> Floats:
        """Return `answers` in the form of a reference model's, with minimal changes."""

    def _cache_by_stretch[T](self, prepare: Callable[..., T]) -> Callable[..., T]:
        """Wrap `prepare`, a function of statistics and labels, as a cached function of records.

        Every audit queries the same records, so later audits reuse the results.
        """

        @lru_cache(_STRETCH_CACHE_SIZE)
        def prepare_cached(packed: bytes, *args: Any) -> T:
            records = np.frombuffer(packed, np.int64)
            return prepare(self.statistics.take(records), self.labels[records], *args)

        return lambda records, *args: prepare_cached(records.astype(np.int64).tobytes(), *args)


def count_probes(record_count: int, classes: int = 0) -> int:
    """Return the number of probes for a pool of `record_count` records."""
    return min(
        max(INITIAL_PROBE_COUNT, classes) + _EXTRA_PROBES, record_count // _MIN_RECORDS_PER_PROBE
    )


@dataclass(frozen=True, kw_only=True)
class ScoredTest(SequentialTest[Scores]):
    """A sequential test of the scores that a task's `Scorer` gives."""

    scorer: Scorer

    def score_answers(self, records: Ints, answers: Any, labels_only: bool) -> Scores:
        return self.scorer.score_answers(records, answers, labels_only)
