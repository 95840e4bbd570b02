"""Tests whether a file lacks the units that a recipient's copy omits.

The null hypothesis for a recipient is that the file is independent of that recipient's omissions.
Each unit of the file is then omitted from the copy independently, at its own rate, so the number of
such units has a Poisson binomial distribution. The test conditions on the file's units, and assumes
nothing about how they were selected.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.stats.tail import compute_lower_tail

_PAIR_ALPHA_SHARE = 0.1  # for the tests that detect two merged copies
# The correction covers every pair, so evaluating only some of them costs power but not validity.
_MAX_PARTNERS = 32
_DEPENDENCE_ALPHA = 1e-4  # A false rejection only costs power.


@dataclass(frozen=True)
class RecipientCopy:
    """The units that one recipient could have received."""

    has_cohort: Bools  # for each cohort
    omitted_units: Ints  # only units of those cohorts


@dataclass(frozen=True)
class Deletion:
    """The units of which one version lacks records that had been stored before it."""

    units: Ints
    # If false, it counts only against a recipient on whose omissions it evidently depends.
    is_always_counted: bool


class CopyTest:
    """An exact test of each recipient's copy, with a Bonferroni correction."""

    def __init__(self, rates: Floats, cohorts: Ints, copies: Sequence[RecipientCopy]) -> None:
        """Test `copies`, given the omission rate and the cohort index of each unit."""
        self._rates, self._cohorts, self._copies = rates, cohorts, copies
        self._distinct_rates, self._rate_indices = np.unique(rates, return_inverse=True)
        self._has_cohort = np.array([copy.has_cohort for copy in copies])
        self._single_factor = len(copies) / (1 - _PAIR_ALPHA_SHARE) if len(copies) > 1 else 1
        self._pair_factor = len(copies) * (len(copies) - 1) / _PAIR_ALPHA_SHARE

    def compute_p_values(self, is_in_file: Bools, deletions: Sequence[Deletion] = ()) -> Floats:
        """Return the corrected p-value of each copy.

        A unit of a counted deletion might have been in the file but for that deletion. It is
        treated as present if the copy omits it, and otherwise as absent, which is the worst case.
        """
        counted = [self._find_counted_units(copy, is_in_file, deletions) for copy in self._copies]
        tails = self._compute_tails(is_in_file, np.array([len(units) for units in counted]))
        p_values = tails * self._single_factor
        # Two merged copies lack only the units that both omit. A unit that the partner's copy omits
        # must have come from another, so those units are tested alone.
        for partner in np.argsort(tails, kind="stable")[: _MAX_PARTNERS * (len(tails) > 1)]:
            is_omitted = self._to_mask(self._copies[partner].omitted_units)
            counts = np.array([np.count_nonzero(is_omitted[units]) for units in counted])
            pair_tails = self._compute_tails(is_in_file & is_omitted, counts)
            pair_tails[partner] = 1
            p_values = np.minimum(p_values, pair_tails * self._pair_factor)
        return p_values.clip(max=1)

    def compute_evidence_ratio(self, is_in_file: Bools, alpha: float) -> float:
        """Return the units' evidence, as a multiple of the least that can name a recipient.

        The evidence is -log of the uncorrected p-value of a copy that omits none of the units.
        """
        evidence = scipy.special.xlog1py(self._count_by_rate(is_in_file), -self._distinct_rates)
        return float(evidence.sum(axis=1).min() / np.log(alpha / self._single_factor))

    def _find_counted_units(
        self, copy: RecipientCopy, is_in_file: Bools, deletions: Sequence[Deletion]
    ) -> Ints:
        is_counted, is_omitted = is_in_file.copy(), self._to_mask(copy.omitted_units)
        for deletion in deletions:
            units = deletion.units[copy.has_cohort[self._cohorts[deletion.units]]]
            omitted_count, mean = np.count_nonzero(is_omitted[units]), self._rates[units].sum()
            if deletion.is_always_counted or (
                omitted_count and scipy.special.pdtrc(omitted_count - 1, mean) < _DEPENDENCE_ALPHA
            ):
                is_counted[units] = True
        return np.asarray(copy.omitted_units[is_counted[copy.omitted_units]])

    def _compute_tails(self, is_tested: Bools, omitted_counts: Ints) -> Floats:
        """Return the probability that each copy omits at most its count of the tested units."""
        histograms, groups = np.unique(self._count_by_rate(is_tested), axis=0, return_inverse=True)
        tails = np.ones(len(omitted_counts))
        for group, histogram in enumerate(histograms):
            pmfs = (
                scipy.stats.binom.pmf(np.arange(count + 1), count, rate)
                for count, rate in zip(histogram, self._distinct_rates, strict=True)
                if count and rate
            )
            tails[groups == group] = compute_lower_tail(pmfs, omitted_counts[groups == group])
        return tails

    def _count_by_rate(self, is_tested: Bools) -> Ints:
        """Return the number of tested units in each copy's cohorts, with shape [copy, rate]."""
        counts = np.zeros((self._has_cohort.shape[1], len(self._distinct_rates)), np.int64)
        np.add.at(counts, (self._cohorts[is_tested], self._rate_indices[is_tested]), 1)
        return np.asarray(self._has_cohort @ counts)

    def _to_mask(self, units: Ints) -> Bools:
        mask = np.zeros(len(self._rates), bool)
        mask[units] = True
        return mask
