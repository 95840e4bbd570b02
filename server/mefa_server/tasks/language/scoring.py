"""Ranks passages and chooses probes for a language model, and validates and scores its answers."""

from dataclasses import dataclass

import numpy as np
import scipy

from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.looks import Answers
from mefa_server.stats.query_order import QueryOrder
from mefa_server.stats.reference_statistics import WordStatistics
from mefa_server.tasks.blend import compute_rank_correlation, standardise_values
from mefa_server.tasks.language.text import (
    BASE,
    CANDIDATE_LOG_PROBABILITY,
    FIRST_WORD_HASH,
    LEFT_OUT,
    MATCHED_WORD_COUNT,
    TUNED_ON,
    UNTUNED,
)
from mefa_server.tasks.scoring import MIN_PROBES, PROBE_FAILURE_HINT, Scorer, Scores

_MIN_WORD_LOG_PROBABILITY = -12.0  # one misspelt word should not rank a passage
_LENGTH_POWER = 0.25  # more words steady a score, but less than if they were independent
_MAX_WORD_PROBABILITY = 0.15  # a word with a higher chance is often written by any model

_PROBE_COUNT = 5  # Each probe has many words, so a few are enough.
_MIN_CONFIDENCE = 0.7  # the chance that both references must give a probe's easiest word
_MIN_WORDS = 60  # A correlation needs this many words in total to be meaningful.
_MIN_CORRELATION = 0.35  # a rank correlation; a sound model has about 0.9, and a shifted one 0.15
# A passage whose relative loss is below this fraction of the largest is memorised. All its words
# are easy, so it is excluded.
_MEMORISED_LOSS_RATIO = 0.3
# A constant log-probability per token gives only a few distinct word sums.
_MIN_DISTINCT_VALUES = 12
# This many continuations with the same first word indicate a misconfiguration.
_MIN_IDENTICAL_STARTS = 10

_RIDGE = 5.0  # The penalty has the weight of this many words or records.
_MIN_RECORDS_WITH_BASE = 10  # records
# This is in standard deviations. Models differ greatly on a few words, such as names.
_MAX_WORD_RESIDUAL = 2.0
_PRIOR_WORDS = 5  # These pseudo-counts shrink a short passage's mean towards zero.
_MAX_SCORE = 3.0  # This limit, in standard deviations, keeps one record from deciding a look.


def compute_passage_exposure(values: Floats) -> Floats:
    """Return each passage's exposure from the [record, model, word] log-probabilities `values`.

    It is higher for passages that are hard to predict unless they were tuned on. The references'
    own gains from tuning give a worse ranking, because they favour repeated text such as markup.
    """
    losses = -values[:, LEFT_OUT].clip(min=_MIN_WORD_LOG_PROBABILITY)
    word_counts = np.isfinite(losses).sum(axis=1).clip(min=1)
    return np.asarray(np.nansum(losses, axis=1) / word_counts ** (1 - _LENGTH_POWER))


def select_informative_words(values: Floats, is_queryable_word: Bools) -> Ints:
    """Return, for each record, the improbable word whose probability tuning raises most."""
    left_out, tuned_on = np.exp(values[:, LEFT_OUT]), np.exp(values[:, TUNED_ON])
    return select_best_words(
        tuned_on - left_out - (left_out > _MAX_WORD_PROBABILITY), is_queryable_word
    )


def select_best_words(scores: Floats, is_queryable_word: Bools) -> Ints:
    """Return each record's eligible word with the highest of the [record, word] `scores`.

    A record with no eligible word gets its second word.
    """
    return np.asarray(np.where(is_queryable_word, scores, -np.inf).argmax(axis=1).clip(min=1))


def select_easiest_words(values: Floats, is_queryable_word: Bools) -> tuple[Ints, Floats]:
    """Return each record's most predictable word, and the references' probability of it."""
    probabilities = np.where(is_queryable_word, _compute_confidence(values), 0)
    return select_best_words(probabilities, is_queryable_word), probabilities.max(axis=1)


def choose_language_probes(probabilities: Floats) -> Ints:
    """Return the indices of the records with the highest `probabilities`."""
    return np.argsort(-probabilities, kind="stable")[:_PROBE_COUNT]


def are_confident(values: Floats) -> Bools:
    """Return which probes the references predict confidently, from [probe, model] `values`."""
    return np.asarray(_compute_confidence(values) >= _MIN_CONFIDENCE)


def _compute_confidence(values: Floats) -> Floats:
    return np.asarray(np.exp(values[:, [UNTUNED, LEFT_OUT]].min(axis=1)))


def diagnose_word_scores(answers: Floats, expected: Floats) -> str:
    """Return why the [query, word] `answers` rule out a verdict, or "" if they do not."""
    is_known = np.isfinite(answers + expected)
    if is_known.sum() < _MIN_WORDS:
        return ""
    if len(np.unique(answers[is_known].round(4))) < _MIN_DISTINCT_VALUES:
        return (
            f"The suspect gives nearly every token the same log-probability. {PROBE_FAILURE_HINT}"
        )
    suspect_totals, reference_totals = (
        np.where(is_known, values, 0).sum(axis=1) for values in (answers, expected)
    )
    losses = suspect_totals / np.minimum(reference_totals, -1)
    is_known &= (losses >= _MEMORISED_LOSS_RATIO * losses.max())[:, None]
    correlation = compute_rank_correlation(answers[is_known], expected[is_known])
    if correlation >= _MIN_CORRELATION or is_known.sum() < _MIN_WORDS:
        return ""
    return (
        "The suspect does not find the same words easy as the reference models do: their rank "
        f"correlation is {correlation:.2f}. Check that each token has its own log-probability, and "
        "not its neighbour's. llama-cpp-python shifts them unless the text starts with the model's "
        "BOS token, which `prompt_format` can add. Check too that the server's reference model "
        f"knows the texts' language. {PROBE_FAILURE_HINT}"
    )


def diagnose_continuations(is_correct: Bools, first_words: Floats) -> str:
    """Return why the continuations rule out a verdict, or "" if they do not.

    Args:
        is_correct: Whether the suspect generated the true word, for each confident probe.
        first_words: The hash of the first word of every answer.
    """
    if len(first_words) >= _MIN_IDENTICAL_STARTS and not np.ptp(first_words):
        cause = "starts every answer with the same word, or writes none"
    elif len(is_correct) >= MIN_PROBES and not is_correct.any():
        cause = f"continued none of {len(is_correct)} probes with the word that is all but sure"
    else:
        return ""
    return (
        f"The suspect {cause}. Check that it gets the prefix and carries on from it, at a "
        f"temperature of 0, and check `prompt_format`. {PROBE_FAILURE_HINT}"
    )


@dataclass(frozen=True)
class LanguageResponses:
    values: Floats  # [record, word], or as `reduce_continuation` gives them
    are_generated: bool


@dataclass(frozen=True)
class LanguageAnswers(Answers):
    vectors: Floats  # by query. The first value is 0, or NaN for "no answer".
    are_generated: bool
    statistics: WordStatistics
    order: QueryOrder

    def get_answered_mask(self, size: int) -> Bools:
        return ~np.isnan(self.vectors[:size, 0])

    def take(self, queries: Ints) -> tuple[LanguageResponses, bool]:
        return LanguageResponses(
            self.vectors[queries].astype(np.float64), self.are_generated
        ), False

    def check_probes(self, probes: Ints, labels: Labels) -> str:
        """Check all answers of the first look, because a few short probes may reveal too little."""
        given = np.flatnonzero(self.get_answered_mask(self.order.looks[0]))
        vectors, records = self.vectors[given], self.order.records[given]
        if not self.are_generated:
            return diagnose_word_scores(vectors, self.statistics.values[records, LEFT_OUT])
        is_confident = np.isin(given, probes) & are_confident(
            self.statistics.get_queried_word_values(records)
        )
        return diagnose_continuations(
            vectors[is_confident, MATCHED_WORD_COUNT] > 0, vectors[:, FIRST_WORD_HASH]
        )


class LanguageScorer(Scorer):
    def __init__(self, statistics: WordStatistics) -> None:
        self.statistics = statistics

    def score_answers(self, records: Ints, answers: LanguageResponses, labels_only: bool) -> Scores:
        if answers.are_generated:
            excess = _score_continuations(
                self.statistics.get_queried_word_values(records), answers.values
            )
        else:
            excess = _score_passages(self.statistics.values[records], answers.values)
        excess = excess.clip(-_MAX_SCORE, _MAX_SCORE).astype(np.float32)
        return Scores(excess, scipy.special.expit(excess), excess, np.zeros((len(records), 0)))


def _score_passages(values: Floats, answers: Floats) -> Floats:
    """Score passages against the [record, model, word] log-probabilities `values`.

    A base model answered only the first queries, so the other records are fitted separately.
    """
    has_base, excess = np.isfinite(values[:, BASE]).any(axis=1), np.zeros(len(values))
    has_base &= has_base.sum() >= _MIN_RECORDS_WITH_BASE
    for rows, models in ((has_base, BASE + 1), (~has_base, BASE)):
        if rows.any():
            excess[rows] = _compute_passage_residuals(
                values[rows, :models].transpose(0, 2, 1), answers[rows]
            )
    return excess


def _compute_passage_residuals(references: Floats, answers: Floats) -> Floats:
    """Return each passage's residual, after fitting first the words and then the passages.

    `references` is [record, word, model], and `answers` is [record, word].
    """
    is_known = np.isfinite(answers + references.sum(axis=2))
    known, residuals = references[is_known], np.zeros(answers.shape)
    residuals[is_known] = _compute_ridge_residuals(
        np.hstack([known, np.exp(known)]), answers[is_known]
    )
    word_counts = is_known.sum(axis=1)
    means = np.tanh(residuals / _MAX_WORD_RESIDUAL).sum(axis=1) / (word_counts + _PRIOR_WORDS)
    ease = (
        np.where(is_known[..., None], references, 0).sum(axis=1) / word_counts.clip(min=1)[:, None]
    )
    return _compute_ridge_residuals(np.column_stack([word_counts, ease]), means)


def _score_continuations(values: Floats, answers: Floats) -> Floats:
    """Score continuations against the [record, model] log-probabilities `values`."""
    known = np.nan_to_num(values[:, :BASE])
    features, excess = np.hstack([known, np.exp(known)]), np.zeros(len(values))
    for signal in (np.sqrt(answers[:, MATCHED_WORD_COUNT]), answers[:, CANDIDATE_LOG_PROBABILITY]):
        rows = np.isfinite(signal)
        excess[rows] += _compute_ridge_residuals(features[rows], signal[rows])
    return standardise_values(excess)


def _compute_ridge_residuals(features: Floats, target: Floats) -> Floats:
    """Return the standardised residuals of a ridge regression of `target` on `features`."""
    if not len(target):
        return target
    features, target = standardise_values(features).astype(np.float64), target - target.mean()
    system = features.T @ features + _RIDGE * np.eye(features.shape[1])
    return standardise_values(target - features @ np.linalg.solve(system, features.T @ target))
