"""Computes attack metrics with confidence intervals, and their upper bounds under (ε, δ)-DP."""

from dataclasses import astuple, dataclass

import numpy as np
from scipy.special import betaincinv
from scipy.stats import binom, hypergeom, mannwhitneyu

from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.stats.intervals import (
    INTERVAL_ALPHA,
    Estimate,
    compute_lower_limit,
    compute_upper_limit,
    estimate_proportion,
)

ROUNDING_TOLERANCE = 1e-12  # so that a rate which equals a limit counts as within it

# At these false-positive rates, an attack identifies some members with confidence.
LOW_FPRS = (0.01, 0.001)
_MIN_PLOTTED_FPR = 1e-4  # a study of the default size has under two false positives there
_CURVE_POINTS = 60  # enough for a smooth plot
_MAX_EPSILON = 50  # e^ε stays finite, and the ceilings are 1 long before


def estimate_tpr(
    member_scores: Floats, non_member_scores: Floats, fpr: float, alpha: float
) -> Estimate:
    """Estimate the TPR at the lowest threshold whose false-positive rate is at most `fpr`.

    The interval has a coverage of at least 1 - `alpha` for any distributions, with or without
    ties. The true threshold is a quantile of the non-members' scores, so the number of non-members
    above it is binomial, and two of their order statistics bracket it. Each limit is the
    Clopper–Pearson limit of the share of members above one of these. By the union bound, the two
    steps share `alpha` / 2: the order statistic uses at most half, and the members the remainder.
    """
    non_member_count, member_count, tail = len(non_member_scores), len(member_scores), alpha / 2
    # thresholds[rank] is the non-members' score of that rank, counted from 1 at the highest.
    thresholds = np.concatenate([[np.inf], np.sort(non_member_scores)[::-1], [-np.inf]])

    def count_members_above(rank: int) -> int:
        return int(np.count_nonzero(member_scores > thresholds[rank]))

    strict_rank = int(binom.ppf(tail / 2, non_member_count, fpr))
    strict_error = float(binom.cdf(strict_rank - 1, non_member_count, fpr))
    lenient_rank = int(binom.isf(tail / 2, non_member_count, fpr)) + 1
    lenient_error = float(binom.sf(lenient_rank - 1, non_member_count, fpr))
    empirical_rank = int(non_member_count * (fpr + ROUNDING_TOLERANCE)) + 1
    return Estimate(
        count_members_above(empirical_rank) / member_count,
        compute_lower_limit(count_members_above(strict_rank), member_count, tail - strict_error),
        compute_upper_limit(count_members_above(lenient_rank), member_count, tail - lenient_error),
    )


def estimate_auc(member_scores: Floats, non_member_scores: Floats, alpha: float) -> Estimate:
    """Estimate the AUC, with an approximate 1 - `alpha` interval. A tie counts as a half."""
    member_placements = _compute_placements(member_scores, non_member_scores)
    non_member_placements = _compute_placements(-non_member_scores, -member_scores)
    return Estimate(
        float(member_placements.mean()),
        _compute_auc_lower_limit(member_placements, non_member_placements, alpha / 2),
        1 - _compute_auc_lower_limit(1 - member_placements, 1 - non_member_placements, alpha / 2),
    )


def _compute_placements(scores: Floats, other_scores: Floats) -> Floats:
    """For each of `scores`, return the share of `other_scores` below it. Their mean is the AUC."""
    ordered = np.sort(other_scores)
    below = ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")
    return np.asarray(below / (2 * len(ordered)))


def _compute_auc_lower_limit(
    member_placements: Floats, non_member_placements: Floats, tail: float
) -> float:
    """Return the `tail` quantile of a beta distribution with the AUC's mean and DeLong variance.

    Each set first gets one more record that is misranked in all its pairs, which is how the
    Clopper–Pearson limit treats a proportion. Without it, a small sample that happens to contain
    no misranked record would have a variance near 0.
    """
    sides = member_placements, non_member_placements
    padded = [
        np.append(own * len(other) / (len(other) + 1), 0) for own, other in (sides, sides[::-1])
    ]
    if not (mean := padded[0].mean()):
        return 0.0
    variance = sum(placements.var() / (len(placements) + 1) for placements in padded)
    concentration = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * concentration, (1 - mean) * concentration, tail))


@dataclass(frozen=True)
class ClassMetrics:
    label: int
    records: int
    accuracy: float
    f1: float
    auc: float | None  # None if the class lacks members or non-members
    true_positive_rate: float | None  # the class's TPR at 1% FPR over all classes


@dataclass(frozen=True)
class AttackMetrics:
    """The metrics of one attack. Members are the positive class."""

    accuracy: Estimate
    f1: Estimate
    auc: Estimate
    true_positive_rates: list[Estimate]  # at `LOW_FPRS`
    classes: list[ClassMetrics]
    curve: Floats  # false and true positive rates
    p_value: float  # of "members score no higher"


@dataclass(frozen=True)
class AttackUpperBound:
    accuracy: float
    auc: float
    true_positive_rates: list[float]


def compute_attack_upper_bound(epsilon: float, delta: float) -> AttackUpperBound:
    """Return the best metrics that any attack can reach against (ε, δ)-private training.

    They are derived from the highest ROC curve that the definition allows, which consists of two
    line segments (Kairouz, Oh and Viswanath, 2015).
    """
    odds = np.exp(min(epsilon, _MAX_EPSILON))

    def compute_max_tpr(rate: Floats) -> Floats:
        return np.asarray(np.minimum(odds * rate + delta, 1 - (1 - delta - rate).clip(0) / odds))

    corner = (1 - delta) / (1 + odds)
    rates = np.array([0, corner, 1 - delta, 1])
    area = float(np.trapezoid(compute_max_tpr(rates), rates))
    return AttackUpperBound(float(1 - corner), area, compute_max_tpr(np.array(LOW_FPRS)).tolist())


def compute_attack_metrics(
    scores: Floats,
    members: Bools,
    labels: Ints,
    threshold: float | None = None,
    *,
    attack_count: int,
) -> AttackMetrics:
    """Compute an attack's metrics from records in random order.

    Accuracy and F1 use equally many members and non-members, classified at `threshold` or, if it is
    None, at a cross-validated threshold. Each metric's intervals hold simultaneously for the
    `attack_count` attacks on one model (Bonferroni), so the interval of the attack with the best
    result is valid too.
    """
    alpha, sides = INTERVAL_ALPHA / attack_count, (scores[members], scores[~members])
    values, positives, negatives = _count_by_score(scores, members)
    balanced = _get_balanced_indices(members)
    guesses = (
        _classify_cross_validated(scores[balanced], members[balanced])
        if threshold is None
        else scores[balanced] > threshold
    )
    cells = _count_confusion(guesses, members[balanced], labels[balanced], labels.max() + 1)
    total = cells.sum(axis=0)
    curve = np.stack([negatives.cumsum() / negatives.sum(), positives.cumsum() / positives.sum()])
    plotted = np.geomspace(_MIN_PLOTTED_FPR, 1, _CURVE_POINTS)
    shown = np.searchsorted(curve[0], plotted + ROUNDING_TOLERANCE) - 1
    is_flagged = scores >= values[curve[0] <= LOW_FPRS[0] + ROUNDING_TOLERANCE].min(initial=np.inf)
    return AttackMetrics(
        accuracy=estimate_proportion(int(total[0] + total[3]), int(total.sum()), alpha),
        f1=_estimate_f1(total, alpha),
        auc=estimate_auc(*sides, alpha),
        true_positive_rates=[estimate_tpr(*sides, fpr, alpha) for fpr in LOW_FPRS],
        classes=[
            _compute_class_metrics(
                label,
                cells[label],
                scores[in_class := labels == label],
                members[in_class],
                is_flagged[in_class],
            )
            for label in np.unique(labels).tolist()
        ],
        curve=curve[:, np.unique(shown.clip(0))],
        p_value=_compute_p_value(scores, members),
    )


def _get_balanced_indices(members: Bools) -> Ints:
    sides = np.flatnonzero(members), np.flatnonzero(~members)
    return np.concatenate([side[: min(map(len, sides))] for side in sides])


def _classify_cross_validated(scores: Floats, members: Bools) -> Bools:
    """Classify each half of the records at the threshold that is best on the other half."""
    guesses = np.zeros(len(scores), bool)
    for side in (0, 1):
        thresholds, positives, negatives = _count_by_score(
            scores[1 - side :: 2], members[1 - side :: 2]
        )
        guesses[side::2] = scores[side::2] >= thresholds[(positives - negatives).cumsum().argmax()]
    return guesses


def _compute_class_metrics(
    label: int, cells: Ints, scores: Floats, members: Bools, is_flagged: Bools
) -> ClassMetrics:
    _, positives, negatives = _count_by_score(scores, members)
    has_both = 0 < members.sum() < len(members)
    return ClassMetrics(
        label=label,
        records=len(scores),
        accuracy=float((cells[0] + cells[3]) / max(cells.sum(), 1)),
        f1=float(_compute_f1(cells)),
        auc=_compute_auc(positives, negatives) if has_both else None,
        true_positive_rate=float(is_flagged[members].mean()) if members.any() else None,
    )


def _compute_p_value(scores: Floats, members: Bools) -> float:
    """Combine one-sided tests of all ranks and of the top ranks, which detect a small leak."""
    overall = mannwhitneyu(scores[members], scores[~members], alternative="greater").pvalue
    is_top = scores > np.quantile(scores, 1 - LOW_FPRS[0])
    top = hypergeom.sf(members[is_top].sum() - 1, len(scores), members.sum(), is_top.sum())
    return float(2 * np.nan_to_num([overall, top], nan=1).min())


def _count_confusion(guesses: Bools, members: Bools, labels: Ints, classes: int) -> Ints:
    """Count true negatives, false positives, false negatives and true positives by class."""
    return np.bincount(4 * labels + 2 * members + guesses, minlength=4 * classes).reshape(-1, 4)


def _count_by_score(scores: Floats, members: Bools) -> tuple[Floats, Ints, Ints]:
    """Return the distinct scores in descending order, with their member and non-member counts."""
    values, indices = np.unique(-scores, return_inverse=True)
    positives = np.bincount(indices[members], minlength=len(values))
    return -values, positives, np.bincount(indices) - positives


def _compute_auc(positives: Ints, negatives: Ints) -> float:
    """Return the AUC from the output of `_count_by_score`. A tie counts as one half."""
    return float(
        negatives @ (positives.cumsum() - positives / 2) / positives.sum() / negatives.sum()
    )


def _estimate_f1(cells: Ints, alpha: float) -> Estimate:
    """Estimate F1 as 2J / (1 + J). The Jaccard index J = TP / (TP + FP + FN) is a proportion."""
    jaccard = estimate_proportion(int(cells[3]), int(cells[1:].sum()), alpha)
    return Estimate(*(2 * value / (1 + value) for value in astuple(jaccard)))


def _compute_f1(cells: Ints) -> Floats:
    """Return the F1 score from counts whose last axis is that of `_count_confusion`."""
    errors, true_positives = cells[..., 1] + cells[..., 2], cells[..., 3]
    return np.asarray(2 * true_positives / np.maximum(2 * true_positives + errors, 1))
