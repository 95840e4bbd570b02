"""Computes each record's rival class: the incorrect class that models most often predict for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Floats, Ints

_BLOCK_SIZE = 1_000  # records whose distances to the whole pool are in memory at once


@serialized_keys(offsets="offsets", shares="shares", class_count="class_count")
@dataclass(frozen=True)
class RivalClasses:
    """The rival classes of a set of records. The arrays are indexed by record.

    Attributes:
        offsets: The rival class minus the label, modulo `class_count`, so a bundle reveals neither.
        shares: The rival class's fraction of the total probability of the incorrect classes.
        class_count: The modulus of `offsets`.
    """

    offsets: Ints
    shares: Floats
    class_count: int

    @classmethod
    def create_default(cls, record_count: int, class_count: int) -> RivalClasses:
        """Return the next class as each record's rival, which is exact for two classes."""
        return cls(np.ones(record_count, np.int16), np.ones(record_count, np.float32), class_count)

    def get_classes(self, labels: Ints) -> Ints:
        """Return the rival class of each record, given its true label."""
        return np.asarray((labels + self.offsets) % self.class_count)

    def take(self, records: Ints) -> RivalClasses:
        """Return the rival classes of the records at the indices `records`."""
        return RivalClasses(self.offsets[records], self.shares[records], self.class_count)


def compute_rival_classes(probabilities: Floats, labels: Ints) -> RivalClasses:
    """Return one model's rival classes, from its [record, class] probabilities."""
    rows, incorrect = np.arange(len(labels)), probabilities.clip(0, 1)
    incorrect[rows, labels] = 0
    classes = incorrect.argmax(axis=1)
    shares = incorrect[rows, classes] / np.maximum(incorrect.sum(axis=1), np.finfo(np.float32).tiny)
    offsets = (classes - labels) % incorrect.shape[1]
    return RivalClasses(offsets.astype(np.int16), shares.astype(np.float32), incorrect.shape[1])


def combine_rival_classes(votes: Sequence[tuple[RivalClasses, Bools]]) -> RivalClasses:
    """Combine the rival classes of several models by a weighted vote.

    Args:
        votes: Each model's rival classes and training mask. A model does not vote on the records
            that it was trained on.
    """
    record_count, class_count = len(votes[0][0].offsets), votes[0][0].class_count
    totals = np.zeros((record_count, class_count), np.float32)
    voter_counts = np.zeros(record_count, np.float32)
    for rivals, is_trained in votes:
        [records] = np.nonzero(~is_trained & (rivals.shares > 0))
        totals[records, rivals.offsets[records]] += rivals.shares[records]
        voter_counts[records] += 1
    offsets = 1 + totals[:, 1:].argmax(axis=1)
    return RivalClasses(
        offsets.astype(np.int16), totals.max(axis=1) / np.maximum(voter_counts, 1), class_count
    )


def find_nearest_rival_classes(x: Floats, labels: Ints, class_count: int) -> RivalClasses:
    """Return the class of each record's nearest record of another class. It trains no model."""
    half_norms, nearest = np.square(x).sum(axis=1) / 2, []
    for start in range(0, len(x), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        distances = half_norms - x[block] @ x.T  # ranks records as the Euclidean distance does
        distances[labels[block, None] == labels] = np.inf
        nearest.append(distances.argmin(axis=1))
    offsets = (labels[np.concatenate(nearest)] - labels) % class_count
    return RivalClasses(
        np.maximum(offsets, 1).astype(np.int16), np.ones(len(x), np.float32), class_count
    )
