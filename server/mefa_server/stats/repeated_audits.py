"""Decides when a monitored suspect has changed, and how much of `alpha` each audit gets.

The decision reads only the suspect's answers to a fixed set of queries. It is therefore independent
of the roles if the suspect is, and the audits' significance levels bound the false-positive
probability by their sum, whichever rounds are audited.
"""

import numpy as np

from mefa_server.stats.arrays import Floats

_EQUAL_SHARE_COUNT = 25  # These audits share one half of alpha, and all later ones the other half.

# Tolerances are fractions of the range of the answers.
_NOISE_THRESHOLD = 1e-4  # This is above the rounding error of float32 arithmetic.
_DETERMINISTIC_TOLERANCE = 1.1e-3  # That error can move an answer with three decimals by one step.
_NOISY_TOLERANCE = 1e-2  # Dynamic batching moves a bfloat16 model's answers together, by 0.008.
_CHANGE_ALPHA = 1e-3  # A change must also recur in a second check.
_PERMUTATION_COUNT = 10_000


def get_alpha_share(audit_number: int) -> float:
    """Return the fraction of a monitor's alpha for its audit `audit_number`, counted from 1.

    Every share is positive, and the series sums to 1.
    """
    if audit_number <= _EQUAL_SHARE_COUNT:
        return 1 / (2 * _EQUAL_SHARE_COUNT)
    return _EQUAL_SHARE_COUNT / (2 * audit_number * (audit_number - 1))


def has_noise(replicates: Floats) -> bool:
    """Return whether the `replicates` [replicate, query, value] of one model's answers differ."""
    return bool((_compute_distances(replicates) > _NOISE_THRESHOLD).any())


def has_changed(replicates: Floats, checks: Floats, *, is_noisy: bool) -> bool:
    """Return whether each of `checks` differs from the earlier `replicates` by more than noise.

    If the answers vary within neither set, any difference is a change.

    Args:
        replicates: The earlier answers, as [replicate, query, value]. NaN marks an unknown value.
        checks: The new answers, in the same form.
        is_noisy: Whether the suspect has ever shown noise, which raises the tolerance.
    """
    count, tolerance = len(replicates), _NOISY_TOLERANCE if is_noisy else _DETERMINISTIC_TOLERANCE
    differs = (_compute_distances(np.concatenate([replicates, checks])) > tolerance).any(axis=-1)
    if differs[:count, :count].any() or differs[count:, count:].any():
        return all(is_outlier(replicates, answers) for answers in checks)
    return bool(differs[count:, :count].all())


def is_outlier(replicates: Floats, answers: Floats) -> bool:
    """Return whether `answers` [query, value] stand out from the noise of `replicates`.

    If the suspect is unchanged, each query's new answer is as likely to be the farthest from its
    other answers as any earlier one. A permutation test checks that, for noise of any distribution
    that is independent between queries.
    """
    distances = _compute_distances(np.concatenate([replicates, answers[None]]))
    scores = (distances - _NOISY_TOLERANCE).clip(min=0).sum(axis=1)  # [replicate, query]
    if not (observed := scores[-1].sum()):
        return False
    replicate_count, query_count = scores.shape
    draws = np.random.default_rng(0).integers(
        replicate_count, size=(_PERMUTATION_COUNT, query_count)
    )
    totals = scores[draws, np.arange(query_count)].sum(axis=1)
    return bool(np.mean((totals > observed) | np.isclose(totals, observed)) <= _CHANGE_ALPHA)


def _compute_distances(replicates: Floats) -> Floats:
    """Return the distance between each two replicates' answers, as [replicate, replicate, query].

    It is the largest difference in any value, as a fraction of a typical replicate's widest range
    of one value, and at most 1. A value that only one of the two has is at distance 1.
    """
    values, is_unknown = replicates.astype(np.float64), np.isnan(replicates)
    highest, lowest = (each.reduce(values, 1, initial=np.nan) for each in (np.fmax, np.fmin))
    scale = np.median(np.nan_to_num(highest - lowest).max(axis=1)) or 1
    differences = (np.nan_to_num(np.abs(values[:, None] - values)) / scale).clip(max=1)
    distances: Floats = np.maximum(differences, is_unknown[:, None] != is_unknown).max(axis=-1)
    return distances
