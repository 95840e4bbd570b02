"""The interface through which a privacy evaluation measures a model of one task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mefa_server.stats.arrays import Floats, Ints, Labels
from mefa_server.stats.intervals import (
    Estimate,
)


@dataclass(frozen=True)
class Utility:
    score: Estimate
    constant: float  # what the best model that ignores its inputs scores


class LabelSpace(ABC):
    """The kind of label that a model predicts.

    Predictions have the shape [record, class], or [record, 1] for a quantity.
    """

    measure: str  # the name of the utility measure
    names: Sequence[str]  # the names of the label groups

    @abstractmethod
    def to_class_probabilities(self, predictions: Floats, labels: Labels) -> tuple[Floats, Ints]:
        """Return probabilities for the attacks, and the column of each record's label in them."""

    @abstractmethod
    def estimate_utility(
        self, predictions: Floats, labels: Labels, rng: np.random.Generator
    ) -> Utility:
        """Estimate the model's quality, by a measure on which a constant model scores poorly."""

    @abstractmethod
    def estimate_accuracy(self, predictions: Floats, labels: Labels) -> Estimate | None:
        """Estimate the accuracy, or return None for a quantity."""
        ...

    @abstractmethod
    def compute_auc(self, predictions: Floats, labels: Labels) -> float | None:
        """Return the mean one-vs-rest AUC, or None unless `labels` has two or more classes."""

    @abstractmethod
    def get_groups(self, labels: Labels) -> Ints:
        """Return the index in `names` of each label's group."""

    @abstractmethod
    def draw_wrong_labels(self, labels: Labels, rng: np.random.Generator) -> Labels:
        """Return, for each record, a label that is far from its true label."""
