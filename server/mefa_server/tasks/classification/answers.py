"""Represents a classifier's answers, and validates them against the probes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.looks import Answers
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.stats.tail import compute_t_statistic
from mefa_server.tasks.blend import Blend, choose_rescaling, match_quantiles, standardise_values
from mefa_server.tasks.classification.inputs import LOGIT
from mefa_server.tasks.scoring import MIN_PROBES, MISSING_CLASS, PROBE_FAILURE_HINT, count_probes

_MAX_PROBED_CLASSES = 30  # Probes carry no evidence, so only this many classes get them.
# Reference models that were not trained on a probe must reach these values on it. Higher thresholds
# give more reliable probes, but leave hard datasets with none.
_EASY_ACCURACY, _EASY_CONFIDENCE = 0.9, 0.75
# A higher value would detect more misconfigurations, and reject more weak suspects.
_MIN_PROBE_ACCURACY = 0.7
# This is above 0, because a suspect that fails a class can be correct by chance.
_FAILED_CLASS_ACCURACY = 0.2
_MIN_PROBE_AUC = 0.85  # the AUC with which a score must tell some class's probes from the rest
_MAX_SWAPS_SHOWN = 4  # enough to recognise the mistake by

# This many probes of one class, all wrong, indicate a misconfiguration. The limit is lower if the
# user supplied a class map.
MIN_FAILED_CLASS_PROBES, _MIN_FAILED_MAPPED_PROBES = 4, 2

_MIN_TREND = 2.5  # This is in standard errors. A less certain direction could invert the evidence.
_RANGE_MARGIN = 2e-3  # Rescaled scores stay this far from the probabilities 0 and 1.


def choose_class_probes(accuracy: Floats, confidence: Floats, labels: Ints) -> Ints:
    """Return the indices of the easiest records, in round-robin order over the classes.

    `accuracy` is each record's left-out accuracy, and `confidence` is its left-out true-class
    probability as [record, family].
    """
    if np.allclose(accuracy, confidence.mean(axis=1)):
        # Fully grown trees always predict 0 or 1, so alone they cannot distinguish an easy record
        # from a chance success.
        return np.zeros(0, np.int64)
    easy = (accuracy >= _EASY_ACCURACY) & (np.median(confidence, axis=1) >= _EASY_CONFIDENCE)
    easiest = np.flatnonzero(easy)[np.argsort(-confidence[easy].mean(axis=1), kind="stable")]
    classes = list(dict.fromkeys(labels[easiest].tolist()))[:_MAX_PROBED_CLASSES]
    queues = [easiest[labels[easiest] == label] for label in classes]
    count = count_probes(len(labels), len(classes))
    interleaved = [queue[rank] for rank in range(count) for queue in queues if rank < len(queue)]
    return np.array(interleaved[:count], np.int64)


def diagnose_class_probes(
    labels: Ints, predicted: Ints, classes: Sequence[str], min_failed_probes: float
) -> str:
    """Return why the answers to the probes rule out a verdict, or "" if they do not.

    They do if too few are correct, if classes are permuted, or if a class has at least
    `min_failed_probes` probes and almost none of them is correct.
    """
    correct = np.count_nonzero(labels == predicted)
    if len(labels) < MIN_PROBES or correct == len(labels):
        return ""
    answers: dict[int, set[int]] = {}
    for label, answer in sorted(zip(labels.tolist(), predicted.tolist(), strict=True)):
        answers.setdefault(label, set()).add(answer)
    # This maps each class whose answers all name one other class to that class.
    remap = {
        label: min(predictions)
        for label, predictions in answers.items()
        if len(predictions) == 1 and label not in predictions
    }
    cycle = _find_cycle(remap)
    counts, hits = np.bincount(labels), np.bincount(labels, labels == predicted)
    failed = sorted(
        (n for n in answers if hits[n] <= _FAILED_CLASS_ACCURACY * counts[n]),
        key=lambda n: -counts[n],
    )
    has_failed_class = bool(failed) and counts[failed[0]] >= min_failed_probes
    if correct >= _MIN_PROBE_ACCURACY * len(labels) and not cycle and not has_failed_class:
        return ""
    if cycle:
        swaps = ", ".join(
            f"{classes[remap[n]]!r} for {classes[n]!r}" for n in cycle[:_MAX_SWAPS_SHOWN]
        )
        cause = f"It answers {swaps}, so its class order differs from `dataset.classes`."
    elif len(set(predicted.tolist())) == 1:
        cause = (
            f"It always answers {classes[predicted[0]]!r}. Check that it gets its columns in the "
            "order and on the scale that it was trained on, and check the class order."
        )
    elif failed:
        modal_answer = int(np.bincount(predicted[labels == failed[0]]).argmax())
        cause = (
            f"It answers {classes[modal_answer]!r} for {classes[failed[0]]!r}. If it merges "
            "or lacks classes, give `classes` as a map from each of its own to a list of yours. "
            "Otherwise check the class order, the column order and any scaling that it expects."
        )
    else:
        cause = "Check the class order, the column order and any scaling that it expects."
    return (
        f"The suspect got {correct} of {len(labels)} probes right: records that every reference "
        f"model finds easy. {cause} {PROBE_FAILURE_HINT}"
    )


def diagnose_score_probes(is_of_class: Bools, scores: Floats) -> str:
    """Return why the probes' `scores` rule out a verdict, or "" if they do not.

    `is_of_class` is a [class, probe] mask for the classes that the score may refer to.
    """
    sides = [side for side in is_of_class if 0 < side.sum() < len(side)]
    if len(scores) < MIN_PROBES or not sides:
        return ""
    above = [np.sign(scores[side, None] - scores[~side]).mean() for side in sides]
    if (1 + np.abs(above).max()) / 2 >= _MIN_PROBE_AUC:
        return ""
    inside, outside = (f"{s.min():g} to {s.max():g}" for s in (scores[sides[0]], scores[~sides[0]]))
    return (
        "The suspect's score does not tell the classes of the probes apart: records that every "
        f"reference model finds easy. It gives one class {inside}, and the rest {outside}. Check "
        f"`classes`, the column order and any scaling that it expects. {PROBE_FAILURE_HINT}"
    )


def _find_cycle(remap: dict[int, int]) -> list[int]:
    """Return a cycle in `remap`, as a wrong class order produces, or an empty list."""
    for start in remap:
        path = [start]
        while path[-1] in remap and len(path) <= len(remap):
            if remap[path[-1]] == start:
                return path
            path.append(remap[path[-1]])
    return []


@dataclass(frozen=True)
class ClassGrouping:
    """Maps a dataset's classes to those of a suspect that merges, lacks or adds classes.

    The probability of a group of merged classes is stored under its first class.
    """

    groups: Ints  # Each class maps to the first class of its group, or to `MISSING_CLASS`.
    # whether the suspect has additional classes, which get the remaining probability
    has_others: bool
    labels: Ints  # by query

    def append_other_class(self, vectors: Floats) -> Floats:
        """Return `vectors` with a column for the suspect's additional classes, if it has any."""
        others = (1 - vectors.sum(axis=1, keepdims=True)).clip(0)
        return np.hstack([vectors, others]) if self.has_others else vectors

    def unmerge_classes(self, vectors: Floats, queries: Ints) -> Floats:
        """Return `vectors` with the probability of each true group moved to the true class."""
        rows, labels, vectors = np.arange(len(queries)), self.labels[queries], vectors.copy()
        first_classes = self.groups[labels]
        vectors[rows, labels], vectors[rows, first_classes] = (
            vectors[rows, first_classes],
            vectors[rows, labels],
        )
        return self.append_other_class(vectors)


@dataclass(frozen=True)
class ClassAnswers(Answers):
    vectors: Floats  # [query, class], with a row of NaN for "no answer"
    classes: Sequence[str]
    grouping: ClassGrouping | None = None
    min_failed_probes: float = MIN_FAILED_CLASS_PROBES

    def get_answered_mask(self, size: int) -> Bools:
        return ~np.isnan(self.vectors[:size, 0])

    def get_known_label_mask(self, labels: Labels) -> Bools:
        return (
            self.grouping.groups[labels] != MISSING_CLASS
            if self.grouping
            else super().get_known_label_mask(labels)
        )

    def take(self, queries: Ints) -> tuple[Floats, bool]:
        vectors = self.vectors.take(queries, axis=0)
        if self.grouping:
            vectors = self.grouping.unmerge_classes(vectors, queries)
        return vectors, are_one_hot(vectors)

    def get_model_outputs(self, size: int) -> Floats | None:
        return None if self.grouping else self.vectors[:size]

    def check_probes(self, probes: Ints, labels: Labels) -> str:
        is_given = ~np.isnan(self.vectors[probes, 0]) & self.get_known_label_mask(labels)
        vectors, labels = self.vectors[probes[is_given]], labels[is_given]
        if not self.grouping:
            return diagnose_class_probes(
                labels, vectors.argmax(axis=1), self.classes, self.min_failed_probes
            )
        predicted = self.grouping.append_other_class(vectors).argmax(axis=1)
        predicted = np.where(predicted == self.grouping.groups[labels], labels, predicted)
        return diagnose_class_probes(
            labels, predicted, [*self.classes, "another class"], _MIN_FAILED_MAPPED_PROBES
        )


def are_one_hot(vectors: Floats) -> bool:
    """Return whether every row of `vectors` is one-hot."""
    # A saturated softmax also reaches 1, but leaves non-zero values in the other classes.
    return bool((vectors == 1).sum() == np.count_nonzero(vectors))


@dataclass(frozen=True)
class ClassScores:
    """The scores of one stretch, followed by those of the opening probes, which anchor them."""

    values: Floats
    probe_records: Ints
    sides: Bools  # [candidate, class]: the sets of classes that the score may go with


@dataclass(frozen=True)
class ScoreAnswers(Answers):
    values: Floats  # by query, with NaN for "no answer"
    sides: Bools
    initial_probe_queries: Ints  # queries
    probe_records: Ints  # the records of `initial_probe_queries`

    def get_answered_mask(self, size: int) -> Bools:
        return ~np.isnan(self.values[:size])

    def take(self, queries: Ints) -> tuple[ClassScores, bool]:
        is_given = ~np.isnan(self.values[self.initial_probe_queries])
        values = self.values[np.append(queries, self.initial_probe_queries[is_given])].astype(
            np.float64
        )
        return ClassScores(values, self.probe_records[is_given], self.sides), False

    def check_probes(self, probes: Ints, labels: Labels) -> str:
        is_given = ~np.isnan(self.values[probes])
        return diagnose_score_probes(self.sides[:, labels[is_given]], self.values[probes[is_given]])


def compute_true_logits(
    scores: ClassScores, statistics: Statistics, labels: Ints
) -> tuple[Floats, Floats]:
    """Return the log odds of each record's true side, and that side as ±1.

    The log odds are on about the scale of the reference models. Both arrays are all 0 unless the
    scores clearly increase or decrease with a side. No role is read.
    """
    left_out = statistics.get_held_out_mean(LOGIT).mean(axis=1)
    ranks = standardise_values(
        match_quantiles(scores.values, np.arange(len(labels), dtype=np.float64))
    )
    signs = np.unique(np.where(scores.sides[:, labels], 1, -1), axis=0)
    trends = [_compute_trend(ranks, sign, left_out) for sign in signs]
    best = int(np.abs(trends).argmax())
    if abs(trends[best]) < _MIN_TREND:
        return np.zeros(len(labels)), np.zeros(len(labels))
    values, sign = scores.values * np.sign(trends[best]), signs[best].astype(np.float32)
    middle, gap = (sign[:, None] * part[:, LOGIT] for part in (statistics.middle, statistics.gap))
    family = int((np.sign(trends[best]) * ranks @ standardise_values(middle)).argmax())
    ranked = match_quantiles(
        values, middle[:, family, None] + gap[:, family, None] * np.array([-0.5, 0.5])
    )
    fractions = _RANGE_MARGIN + (1 - 2 * _RANGE_MARGIN) * (values - values.min()) / np.ptp(values)
    as_probability = scipy.special.logit(fractions)
    blend = Blend(Statistics(middle[:, None], gap[:, None], statistics.variance[:, [LOGIT]]), 0)
    chosen = choose_rescaling([as_probability, values, ranked], blend, ranked)
    if chosen is values:
        terms = np.column_stack([np.ones(len(labels)), middle[:, family], gap[:, family]])
        chosen = standardise_values(values)
        chosen = chosen - np.linalg.lstsq(terms, chosen)[0][0]
    return np.asarray(sign * chosen), sign


def _compute_trend(ranks: Floats, sign: Ints, left_out: Floats) -> float:
    """Return by how many standard errors easy records of a side outrank easy records of the rest.

    On hard records an innocent model follows the references, and a model that has memorised them
    follows the label. Both contribute to the trend.
    """
    easy = np.array([0, 1, np.abs(left_out).max()])
    terms = np.column_stack([np.ones(len(sign)), sign, sign * left_out])
    return compute_t_statistic(terms, ranks, easy)
