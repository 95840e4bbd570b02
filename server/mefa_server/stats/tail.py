"""Significance tests: exact permutation, randomisation and binomial tails, and a t statistic.

The exact tests ask whether records that were withheld at random could have scored as low as the
controls did. The methods without controls use the binomial tests.
"""

from collections.abc import Iterable
from statistics import NormalDist

import numpy as np
import scipy

from mefa_server.stats.arrays import Bools, Floats, Ints

DEFAULT_ALPHA = 0.001  # A conviction is an accusation, so it must rarely be false.
MAX_ALPHA = 0.2  # No audit may request more, so larger p-values need not be computed.
MIN_ALPHA = 1e-15  # For a request. Its shares stay far above `_NEGLIGIBLE_PROBABILITY`.
_MAX_SET_SIZE = 40  # Larger sets carry more evidence, but their records are less alike.
# Finer rounding of scores keeps more power, but lengthens the convolutions.
_STEPS_PER_DEVIATION = 4
_NEGLIGIBLE_PROBABILITY = 1e-30  # Too small to matter next to any alpha.
# The normal approximation is rough, so a result that is within this many standard deviations of its
# cut-off still gets the exact tail. Too small a margin would lose convictions, but never cause
# false ones.
_NORMAL_APPROXIMATION_MARGIN = 0.4

_BINOMIAL_ALPHA = 0.01


def _is_clearly_insignificant(deficit: float, deviation: float, level: float) -> bool:
    """Return whether the normal approximation puts the p-value clearly above `level`.

    Reporting such a p-value as 1 is always valid.
    """
    return not (
        deviation > 1e-9
        and deficit / deviation > NormalDist().inv_cdf(1 - level) - _NORMAL_APPROXIMATION_MARGIN
    )


class MatchedSets:
    """A test of the null hypothesis that roles are shuffled within each set of adjacent records.

    No set spans two cohorts, which may differ both in their records and in their share of controls.
    """

    def __init__(self, is_control: Bools, cohort_sizes: Ints | None = None) -> None:
        ends, start = [np.zeros(1, np.int64)], 0
        for size in [len(is_control)] if cohort_sizes is None else cohort_sizes.tolist():
            set_count = -(-size // _MAX_SET_SIZE)
            ends.append(start + np.arange(1, set_count + 1) * size // set_count)
            start += size
        edges = np.concatenate(ends)
        self._starts, self._sizes, self._is_control = edges[:-1], np.diff(edges), is_control
        self._control_counts = np.add.reduceat(is_control, self._starts, dtype=np.int64)

    def compute_p_value(
        self, scores: Floats, test_count: float = 1, alpha: float = MAX_ALPHA
    ) -> float:
        """Run a one-sided stratified permutation test of the sum of the controls' scores.

        Args:
            scores: A score for each record, which is high for a likely training record.
            test_count: The Bonferroni factor that the p-value is multiplied by.
            alpha: A p-value that is well above this may be reported as 1.

        Returns:
            The corrected p-value.
        """
        starts, sizes, control_counts = self._starts, self._sizes, self._control_counts
        scores = scores.astype(np.float64)
        means = np.add.reduceat(scores, starts) / sizes
        sums_of_squares = np.add.reduceat((scores - means.repeat(sizes)) ** 2, starts)
        variance = sums_of_squares @ (
            control_counts * (sizes - control_counts) / np.maximum(sizes * (sizes - 1), 1)
        )
        deficit = float(means @ control_counts - scores @ self._is_control)
        if _is_clearly_insignificant(deficit, variance**0.5, alpha / test_count):
            return 1.0
        # Rounding ignores roles, so the tail of the rounded scores is exact, not approximate.
        steps = np.rint(
            scores * _STEPS_PER_DEVIATION / np.sqrt(sums_of_squares.sum() / len(scores))
        )
        levels = (steps - np.minimum.reduceat(steps, starts).repeat(sizes)).astype(np.int64)
        pmfs = map(
            _compute_subset_sum_pmf,
            np.split(levels, starts[1:]),
            control_counts.tolist(),
            strict=True,
        )
        return min(
            float(compute_lower_tail(pmfs, levels[None] @ self._is_control)[0]) * test_count, 1.0
        )


def _compute_subset_sum_pmf(levels: Ints, count: int) -> Floats:
    """Return the PMF, from 0, of the sum of `count` of `levels` drawn without replacement."""
    ascending = sorted(levels.tolist())
    width = sum(ascending[len(levels) - count :]) + 1
    # Subset counts of shape [levels drawn, their sum], flattened so that a draw is a shift.
    subset_counts = np.zeros((count + 1) * width)
    subset_counts[0], filled_size = 1, 1
    for index, level in enumerate(ascending if count else ()):
        # Skip the rows that can no longer reach `count` draws.
        start, shift = max(count - len(ascending) + index, 0) * width, width + level
        filled_size = min(filled_size + shift, len(subset_counts))
        subset_counts[start + shift : filled_size] += subset_counts[
            start : filled_size - shift
        ].copy()
    return np.asarray(subset_counts[-width:] / subset_counts[-width:].sum())


def compute_omission_p_values(
    scores: Floats, omitted: Bools, rates: Floats | float, test_count: float = 1
) -> Floats:
    """Run a one-sided randomisation test of the sum of the omitted records' centred scores.

    Args:
        scores: A score for each record, which is high for a likely training record.
        omitted: A mask of shape [copy, record].
        rates: The probability with which each record was independently omitted from a copy.
        test_count: The Bonferroni factor that the p-values are multiplied by.

    Returns:
        The corrected p-value of each row of `omitted`.
    """
    centred = scores.astype(np.float64) - scores.mean(dtype=np.float64)
    rates = np.broadcast_to(rates, len(scores))
    deviation = np.sqrt(rates * (1 - rates) @ centred**2)
    deficit = rates @ centred - (omitted @ centred).min()
    if _is_clearly_insignificant(deficit, deviation, MAX_ALPHA / test_count):
        return np.ones(len(omitted))
    levels = np.rint(centred / centred.std() * _STEPS_PER_DEVIATION).astype(np.int64) * (rates > 0)
    pmfs = (
        _compute_binomial_pmf(abs(int(level)), int(count), rate if level > 0 else 1 - rate)
        for rate in np.unique(rates).tolist()
        for level, count in zip(
            *np.unique(levels[(levels != 0) & (rates == rate)], return_counts=True), strict=True
        )
    )
    return (
        compute_lower_tail(pmfs, omitted @ levels - levels[levels < 0].sum()) * test_count
    ).clip(max=1)


def _compute_binomial_pmf(level: int, count: int, rate: float) -> Floats:
    """Return the PMF, from 0, of `level` times a Binomial(`count`, `rate`) variable."""
    drawn, pmf = np.arange(count + 1), np.zeros(count * level + 1)
    log_binomials = -np.log(count + 1) - scipy.special.betaln(drawn + 1, count - drawn + 1)
    pmf[::level] = np.exp(log_binomials + drawn * np.log(rate) + (count - drawn) * np.log1p(-rate))
    return pmf


def compute_lower_tail(terms: Iterable[Floats], observed: Ints) -> Floats:
    """Return P(sum <= `observed`) for a sum of independent non-negative integer variables.

    Each of `terms` is the probability mass function (PMF) of one variable over 0, 1, 2 and so on.
    """
    mass: Floats = np.ones(1)
    offset, trimmed_mass = 0, 0.0

    def trim_tails(pmf: Floats) -> Floats:
        """Cut off both negligible ends, and add their mass to the tail to stay conservative."""
        nonlocal offset, trimmed_mass
        low, high = np.flatnonzero(pmf > _NEGLIGIBLE_PROBABILITY)[[0, -1]]
        offset = offset + low
        trimmed_mass = trimmed_mass + float(pmf[:low].sum() + pmf[high + 1 :].sum())
        return pmf[low : high + 1]

    for term in terms:
        mass = trim_tails(np.convolve(mass, trim_tails(term)))
    cumulative = np.append(0, mass.cumsum())[(observed - offset + 1).clip(0, len(mass))]
    return np.asarray(np.minimum(cumulative + trimmed_mass, 1))


def is_significantly_above(is_success: Bools, rate: float) -> bool:
    """Return whether a one-sided exact binomial test puts the rate of `is_success` above `rate`."""
    count = int(np.count_nonzero(is_success))
    return count > 0 and bool(
        scipy.special.bdtrc(count - 1, len(is_success), rate) < _BINOMIAL_ALPHA
    )


def is_above_outside_majority_class(
    is_success: Bools, labels: Ints, reference_labels: Ints, rate: float
) -> bool:
    """Return whether `is_success` is significantly above `rate` outside the majority class.

    The majority class is the most frequent one in `reference_labels`, and `labels` has the class of
    each entry of `is_success`. Hard records are concentrated in rare classes, so a model that
    merely favours one class predicts them correctly.
    """
    return is_significantly_above(
        is_success[labels != np.bincount(reference_labels).argmax()], rate
    )


def compute_t_statistic(terms: Floats, values: Floats, contrast: Floats) -> float:
    """Return the t statistic of `contrast` in a least-squares fit of `values` on `terms`.

    `terms` has shape [record, term]. The result is 0 if `values` is constant or the fit has no
    residual degrees of freedom.
    """
    pseudoinverse = np.linalg.pinv(terms.astype(np.float64))
    coefficients, degrees_of_freedom = pseudoinverse @ values, len(values) - len(contrast)
    if degrees_of_freedom < 1 or not np.ptp(values):
        return 0.0
    # The lower bound keeps the statistic of a perfect fit finite.
    error_variance = max(
        np.square(values - terms @ coefficients).sum() / degrees_of_freedom, 1e-12 * values.var()
    )
    return float(
        contrast
        @ coefficients
        / np.sqrt(error_variance * np.square(contrast @ pseudoinverse).sum() or np.inf)
    )
