"""Statistics of the reference models' answers, with and without training on each record."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Floats, Ints

_EPSILON = 1e-9  # Prevents division by zero for a constant family.


@serialized_keys(middle="middle", gap="gap", variance="variance")
@dataclass(frozen=True)
class Statistics:
    """Per-record statistics of reference models. Each array is [record, signal, family]."""

    middle: Floats  # The midpoint of the mean with training on the record and the mean without.
    gap: Floats  # The mean with training minus the mean without.
    variance: Floats  # The variance around those two means.

    def take(self, records: Ints) -> Statistics:
        return Statistics(
            *(part.take(records, axis=0) for part in (self.middle, self.gap, self.variance))
        )

    def get_held_out_mean(self, signal: int) -> Floats:
        """Return the mean `signal`, as [record, family], of models not trained on the record."""
        return self.middle[:, signal] - self.gap[:, signal] / 2


def summarise_family(is_trained: Bools, signals: Floats) -> Statistics:
    """Compute one family's statistics from models of which half were trained on each record.

    `is_trained` is [model, record], and `signals` is [model, signal, record]. The variance is
    pooled over the in and out models, so their two means cost two degrees of freedom.
    """
    values = signals.transpose(0, 2, 1)
    is_trained = is_trained[..., None]
    mean_in = 2 * (values * is_trained).mean(axis=0)
    mean_out = 2 * (values * ~is_trained).mean(axis=0)
    squares = (values - np.where(is_trained, mean_in, mean_out)) ** 2
    variance = squares.sum(axis=0) / max(len(values) - 2, 1)
    parts = (mean_in + mean_out) / 2, mean_in - mean_out, variance
    return Statistics(*(np.ascontiguousarray(part[..., None]) for part in parts))


def join_families(families: Sequence[Statistics]) -> Statistics:
    """Concatenate `families` along the family axis."""
    return Statistics(
        np.concatenate([family.middle for family in families], axis=-1),
        np.concatenate([family.gap for family in families], axis=-1),
        np.concatenate([family.variance for family in families], axis=-1),
    )


def compute_effect_size(gap: Floats, variance: Floats) -> Floats:
    """Return `gap` in standard deviations. Both arguments are [record, family].

    A record's own variance estimate is noisy, so the family's mean variance is added to it.
    """
    return np.asarray(gap / np.sqrt(variance + variance.mean(axis=0) + _EPSILON))


def sum_standardised_families(per_family: Floats) -> Floats:
    """Sum `per_family` over the families, each divided by its own standard deviation."""
    return np.asarray((per_family / (per_family.std(axis=0) + _EPSILON)).sum(axis=1))


@serialized_keys(values="values", queried_words="asked_words")
@dataclass(frozen=True)
class WordStatistics:
    values: Floats  # [record, model, word]: log-probabilities, or NaN where there is none
    queried_words: Ints  # the index of the word that a generation-only suspect must produce

    def get_queried_word_values(self, records: Ints) -> Floats:
        """Return the log-probabilities of the queried word of `records`, as [record, model]."""
        return np.asarray(self.values[records, :, self.queried_words[records]])
