"""Defines the task for a suspect that predicts a quantity."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mefa.v1.authentication_pb2 import AnswerForm, Audit
from mefa.v1.predictions_pb2 import Predictions
from mefa_server.data.table import get_finite_values
from mefa_server.errors import require_valid_input
from mefa_server.models.families import REGRESSION_FAMILIES
from mefa_server.models.inference import OnnxModel
from mefa_server.models.rival_classes import RivalClasses
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.intervals import RESAMPLE_COUNT, estimate_from_draws
from mefa_server.stats.looks import SequentialTest
from mefa_server.stats.query_order import Strata
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.tasks.base import LabelledTask, decode_numbers
from mefa_server.tasks.label_space import LabelSpace, Utility
from mefa_server.tasks.regression.inputs import ERROR, RegressionInputs
from mefa_server.tasks.regression.scoring import (
    RegressionAnswers,
    RegressionScorer,
    build_regression_strata,
    choose_regression_probes,
    compute_regression_exposure,
)

_QUANTILE_BANDS = 5  # These bands of a quantity replace classes in the results.


class NumericLabelSpace(LabelSpace):
    measure = "R²"

    def __init__(self, labels: Labels) -> None:
        self._spread = float(labels.std()) or 1.0
        edges = np.unique(
            np.quantile(labels, np.linspace(0, 1, _QUANTILE_BANDS + 1), method="lower")
        )
        self._inner_edges = edges[1:-1]
        self.names = [f"{low:,.6g} to {high:,.6g}" for low, high in pairwise(edges)] or ["all"]

    def to_class_probabilities(self, predictions: Floats, labels: Labels) -> tuple[Floats, Ints]:
        """Return two pseudo-classes. The first decays with the error like a Laplace likelihood."""
        errors = np.abs(predictions[:, 0] - labels) / self._spread
        return np.column_stack([np.exp(-errors), -np.expm1(-errors)]).astype(np.float32), np.zeros(
            len(labels), np.int64
        )

    def estimate_utility(
        self, predictions: Floats, labels: Labels, rng: np.random.Generator
    ) -> Utility:
        squares = np.square(predictions[:, 0] - labels)

        def compute_r_squared(rows: Ints) -> float:
            return float(1 - squares[rows].mean() / (labels[rows].var() or self._spread**2))

        draws = [
            compute_r_squared(rng.integers(len(labels), size=len(labels)))
            for _ in range(RESAMPLE_COUNT)
        ]
        return Utility(
            estimate_from_draws(compute_r_squared(np.arange(len(labels))), np.array(draws)), 0.0
        )

    def estimate_accuracy(self, predictions: Floats, labels: Labels) -> None:
        return None

    def compute_auc(self, predictions: Floats, labels: Labels) -> None:
        return None

    def get_groups(self, labels: Labels) -> Ints:
        return self._inner_edges.searchsorted(labels)

    def draw_wrong_labels(self, labels: Labels, rng: np.random.Generator) -> Labels:
        """Return the maximum label, or the minimum for labels near the maximum.

        A shift of all labels in this way changes the predictions of any model.
        """
        is_high = labels.max() - labels < self._spread
        return np.asarray(np.where(is_high, labels.min(), labels.max()))


class RegressionTask(LabelledTask):
    """Regression, whose label and answers are numbers."""

    families = REGRESSION_FAMILIES
    forms = (False,)
    no_label = np.nan

    def _decode_outputs(self, ids: Ints, predictions: Predictions) -> tuple[Floats, AnswerForm]:
        require_valid_input(
            predictions.HasField("numbers") and not predictions.suspect_classes,
            f"This fingerprint is for regression of {self.schema.label.name!r}, so an answer is "
            "one number. For a classifier, fingerprint with task='classification'.",
        )
        form = AnswerForm(monotone=predictions.numbers.monotone)
        return decode_numbers(ids, predictions)[:, None], form

    def encode_labels(self, column: pa.ChunkedArray) -> Labels:
        return get_finite_values(column)

    def get_labelled_mask(self, labels: Labels) -> Bools:
        return np.asarray(~np.isnan(labels))

    def _create_placeholder_labels(self, labels: Labels) -> Labels:
        known = labels[self.get_labelled_mask(labels)]
        return np.full(len(labels), np.median(known) if len(known) else np.nan)

    def wrap_vectors(
        self, vectors: Floats, form: AnswerForm, labels: Labels, probes: Ints, probe_records: Ints
    ) -> RegressionAnswers:
        return RegressionAnswers(vectors[:, 0], may_decrease=form.monotone)

    def create_answers(
        self, vectors: Floats, audit: Audit, test: SequentialTest[Any]
    ) -> RegressionAnswers:
        return RegressionAnswers(vectors[:, 0], may_decrease=audit.answer_form.monotone)

    def compute_signals(self, predictions: Floats, labels: Labels) -> Floats:
        # The signal is the error. With the prediction, a bundle's statistics would reveal every
        # label.
        return np.asarray(predictions.T - labels, np.float32)

    def compute_answer_quality(self, signals: Floats) -> Floats:
        return -np.abs(signals[:, ERROR])

    def compute_exposure(self, statistics: Statistics) -> Floats:
        return compute_regression_exposure(statistics)

    def choose_probes(self, statistics: Statistics, labels: Labels) -> Ints:
        return choose_regression_probes(statistics, labels)

    def build_strata(self, statistics: Statistics, labels: Labels) -> Strata:
        return build_regression_strata(statistics, labels)

    def build_answers(self, predictions: Floats, labels_only: bool) -> RegressionAnswers:
        return RegressionAnswers(predictions[:, 0])

    def create_input_builder(
        self, statistics: Statistics, labels: Labels, labels_only: bool
    ) -> RegressionInputs:
        return RegressionInputs(statistics, labels)

    def create_trained_scorer(
        self,
        statistics: Statistics,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        rivals: RivalClasses | None,
    ) -> RegressionScorer:
        return RegressionScorer(statistics, labels, authenticators, self.create_input_builder)

    def create_label_space(self, labels: Labels) -> LabelSpace:
        return NumericLabelSpace(labels)
