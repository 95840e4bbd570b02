"""Tests whether the controls' vectors add up to a target that was computed without any role.

Under the null hypothesis, every subset of the records that has the controls' size is equally likely
to be the controls. Both tests are valid for any vectors and any target.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Floats
from mefa_server.stats.tail import MatchedSets

# The variances of the target's error that are tried, relative to that of a random subset's sum.
_ERROR_VARIANCES = np.array([0.3, 0.06, 0.01, 1e-4])
_BLOCK_COUNT = 20  # per half of the records; a block's records share one covariance estimate
_MIN_P_VALUE = 1e-30


@serialized_keys(scores="scores", is_control="is_control", hypothesis_count="hypothesis_count")
@dataclass(frozen=True)
class SubsetScores:
    """The per-record values from which a p-value follows, in an order that identifies no record.

    Attributes:
        scores: The scores of a permutation test, or the log factors of a likelihood ratio.
        is_control: The records' roles for a permutation test, and None for a likelihood ratio.
        hypothesis_count: The number of likelihood ratios, of which this is the largest.
    """

    scores: Floats
    is_control: Bools | None = None
    hypothesis_count: int = 1

    def compute_p_value(self, test_count: float) -> float:
        """Return the p-value, multiplied by the Bonferroni factor `test_count`."""
        test_count *= self.hypothesis_count
        if self.is_control is not None:
            return MatchedSets(self.is_control).compute_p_value(self.scores, test_count)
        # A likelihood ratio's mean is 1 under the null hypothesis, so Markov's inequality applies.
        log_p_value = np.log(test_count) - self.scores.sum()
        return max(float(np.exp(min(log_p_value, 0))), _MIN_P_VALUE)


def compute_likelihood_ratio(
    hypotheses: list[tuple[Floats, Floats]], is_control: Bools
) -> SubsetScores:
    """Return the largest likelihood ratio for the controls' vectors adding up to a target.

    Args:
        hypotheses: Pairs of vectors [record, dimension] and their target. They are scaled so that a
            random subset's sum has a variance of about 1 in each dimension.
        is_control: The records' roles.
    """
    factors = np.concatenate([compute_log_factors(*each, is_control) for each in hypotheses])
    return SubsetScores(np.sort(factors[factors.sum(axis=1).argmax()]), None, len(factors))


def compute_log_factors(vectors: Floats, target: Floats, is_control: Bools) -> Floats:
    """Return the log factors of sequential likelihood ratios, as [error variance, record].

    The roles are revealed one at a time, the longest vector first. The null probability that a
    record is a control is the controls' fraction of the remaining records. The alternative adds to
    its log odds by a normal approximation, which uses only the roles that were already revealed. It
    is thus a distribution over the same subsets, however poor the approximation is.
    """
    order = np.argsort(-np.square(vectors).sum(axis=1), kind="stable")
    vectors, roles = vectors[order], is_control[order]
    record_count, rate = len(roles), roles.mean()
    remaining_counts = np.arange(record_count, 0, -1)
    remaining_controls = roles.sum() - (roles.cumsum() - roles)
    later_means = (vectors.sum(axis=0) - vectors.cumsum(axis=0)) / (
        remaining_counts[:, None] - 1
    ).clip(min=1)
    revealed = vectors * roles[:, None]
    shortfalls = target - (revealed.cumsum(axis=0) - revealed)
    shortfalls -= remaining_controls[:, None] * later_means
    steps = vectors - later_means
    edges = np.geomspace(1, record_count / 2, _BLOCK_COUNT).astype(np.int64)
    shifts = np.empty((len(_ERROR_VARIANCES), record_count))
    for start, end in pairwise(np.unique([0, *edges, *(record_count - edges), record_count])):
        later = vectors[(start + end) // 2 :]
        later = later - later.mean(axis=0)
        variances, axes = np.linalg.eigh(rate * (1 - rate) * later.T @ later)
        step, shortfall = steps[start:end] @ axes, shortfalls[start:end] @ axes
        precisions = 1 / (variances.clip(min=0) + _ERROR_VARIANCES[:, None])
        shifts[:, start:end] = precisions @ (step * (shortfall - step / 2)).T
    null_probabilities = remaining_controls / remaining_counts
    with np.errstate(divide="ignore"):  # The last roles are determined by the counts.
        normalisers = np.logaddexp(
            np.log(null_probabilities) + shifts, np.log1p(-null_probabilities)
        )
    return np.asarray(shifts * roles - normalisers)
