"""The task of a suspect that returns a class, class probabilities or one score."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy

from mefa.v1.authentication_pb2 import AnswerForm, Audit
from mefa.v1.datasets_pb2 import Schema
from mefa.v1.predictions_pb2 import Predictions
from mefa_server.data.table import NO_LABEL
from mefa_server.errors import require_valid_input
from mefa_server.models.families import FAMILIES
from mefa_server.models.inference import OnnxModel
from mefa_server.models.rival_classes import RivalClasses
from mefa_server.stats.arrays import Floats, Ints, Labels
from mefa_server.stats.intervals import (
    RESAMPLE_COUNT,
    Estimate,
    estimate_from_draws,
    estimate_success_rate,
)
from mefa_server.stats.looks import Answers, SequentialTest
from mefa_server.stats.query_order import Strata
from mefa_server.stats.reference_statistics import (
    Statistics,
    compute_effect_size,
    sum_standardised_families,
)
from mefa_server.tasks.base import LabelledTask, decode_numbers
from mefa_server.tasks.classification.answers import (
    ClassAnswers,
    ClassGrouping,
    ScoreAnswers,
    choose_class_probes,
)
from mefa_server.tasks.classification.inputs import (
    CORRECT,
    LOGIT,
    PROBABILITY,
    ClassInputs,
    compute_left_out_accuracy,
    read_signals,
)
from mefa_server.tasks.classification.predictions import (
    ClassNames,
    SuspectClasses,
    decode_class_vectors,
)
from mefa_server.tasks.classification.scoring import ClassScorer, build_class_strata
from mefa_server.tasks.label_space import LabelSpace, Utility
from mefa_server.tasks.scoring import MISSING_CLASS

_FLIP_WEIGHT = 0.5  # more would favour audits with labels only over those with probabilities

_FULL_WEIGHT_CLASS_SIZE = 20  # test records


def compute_class_exposure(statistics: Statistics) -> Floats:
    """Return each record's exposure, which is higher for a better fingerprint record.

    It sums three indicators that training changes the record's answer: the logit gap as an effect
    size, the gap that its variance and error imply, and the gap in correctness. Every family has
    the same weight, however little it overfits.
    """
    gap, variance = statistics.gap[:, LOGIT], statistics.variance[:, LOGIT]
    measured = compute_effect_size(gap, variance)
    # A smooth model's gap is smaller than the noise, but grows with the record's error and
    # leverage.
    implied = np.sqrt(variance) * (1 - statistics.get_held_out_mean(PROBABILITY))
    flipped = statistics.gap[:, CORRECT]  # the only signal of a label-only suspect
    return np.asarray(
        sum_standardised_families(measured)
        + sum_standardised_families(implied)
        + _FLIP_WEIGHT * sum_standardised_families(flipped)
    )


def _compute_class_weights(counts: Ints) -> Floats:
    """Return equal class weights, reduced for classes so small that one record would dominate."""
    capped = counts.clip(max=_FULL_WEIGHT_CLASS_SIZE)
    return np.asarray(capped / capped.sum())


class ClassLabelSpace(LabelSpace):
    measure = "balanced accuracy"

    def __init__(self, classes: Sequence[str]) -> None:
        self.names = list(classes)

    def to_class_probabilities(self, predictions: Floats, labels: Labels) -> tuple[Floats, Ints]:
        return predictions, self.get_groups(labels)

    def estimate_utility(
        self, predictions: Floats, labels: Labels, rng: np.random.Generator
    ) -> Utility:
        """Estimate the balanced accuracy, which is the mean recall over the classes."""
        _, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        correct = np.bincount(indices, predictions.argmax(axis=1) == labels)
        weights = _compute_class_weights(counts)
        # Draw from the Jeffreys posterior, since the bootstrap has no variance for a class whose
        # predictions are all correct or all wrong.
        draws = (
            rng.beta(correct + 0.5, counts - correct + 0.5, (RESAMPLE_COUNT, len(counts))) @ weights
        )
        score = float(correct / counts @ weights)
        return Utility(
            estimate_from_draws(score, (draws - draws.mean() + score).clip(0, 1)),
            float(weights.max()),
        )

    def estimate_accuracy(self, predictions: Floats, labels: Labels) -> Estimate:
        return estimate_success_rate(predictions.argmax(axis=1) == labels)

    def compute_auc(self, predictions: Floats, labels: Labels) -> float | None:
        present, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if len(present) < 2:
            return None
        by_class = scipy.stats.rankdata(predictions[:, present], axis=0)
        ranks = by_class[np.arange(len(labels)), indices]
        below = np.bincount(indices, ranks) / counts - (counts + 1) / 2
        return float(below / (len(labels) - counts) @ _compute_class_weights(counts))

    def get_groups(self, labels: Labels) -> Ints:
        return labels.astype(np.int64)

    def draw_wrong_labels(self, labels: Labels, rng: np.random.Generator) -> Labels:
        return np.asarray(
            (labels + rng.integers(1, len(self.names), len(labels))) % len(self.names)
        )


class ClassificationTask(LabelledTask):
    """Classification, whose answers use the dataset's classes or the suspect's own."""

    families = FAMILIES
    forms = (False, True)
    no_label = NO_LABEL

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.names = ClassNames(schema.classes)

    def _decode_outputs(self, ids: Ints, predictions: Predictions) -> tuple[Floats, AnswerForm]:
        if predictions.numbers.monotone:
            return self._decode_scores(ids, predictions)
        if not predictions.suspect_classes:
            return decode_class_vectors(ids, predictions, self.names), AnswerForm()
        suspect_classes = SuspectClasses(predictions.suspect_classes, self.names)
        form = suspect_classes.get_answer_form()
        return suspect_classes.map_to_dataset_classes(
            decode_class_vectors(ids, predictions, suspect_classes.names)
        ), form

    def _decode_scores(self, ids: Ints, predictions: Predictions) -> tuple[Floats, AnswerForm]:
        vectors, form = np.zeros((len(ids), self.width)), AnswerForm(monotone=True)
        vectors[:, 0] = decode_numbers(ids, predictions)
        if predictions.suspect_classes:
            is_named = (
                SuspectClasses(predictions.suspect_classes, self.names).groups != MISSING_CLASS
            )
            require_valid_input(
                len(predictions.suspect_classes) == 1 and 0 < is_named.sum() < self.width,
                "With scale='monotone', `classes` names just the classes that the score goes "
                f"with, as in classes=[{self.names.names[-1]!r}].",
            )
            form.groups.extend(np.where(is_named, is_named.argmax(), is_named.argmin()).tolist())
        return vectors, form

    def encode_labels(self, column: pa.ChunkedArray) -> Labels:
        return self.names.encode_labels(column)

    def _create_placeholder_labels(self, labels: Labels) -> Labels:
        return np.arange(len(labels)) % self.width

    def wrap_vectors(
        self, vectors: Floats, form: AnswerForm, labels: Labels, probes: Ints, probe_records: Ints
    ) -> Answers:
        groups = np.array(form.groups or range(self.width))
        if form.monotone:
            sides = groups == np.unique(groups)[:, None]
            return ScoreAnswers(
                vectors[:, 0], sides[1:] if len(sides) == 2 else sides, probes, probe_records
            )
        is_plain = not (form.groups or form.other_classes)
        grouping = None if is_plain else ClassGrouping(groups, form.other_classes, labels)
        return ClassAnswers(vectors, self.names.names, grouping)

    def create_answers(self, vectors: Floats, audit: Audit, test: SequentialTest[Any]) -> Answers:
        order = test.order
        probes = np.flatnonzero(order.is_probe[: order.looks[0]])
        records, query_labels = order.records[probes], test.labels[order.records]
        return self.wrap_vectors(vectors, audit.answer_form, query_labels, probes, records)

    def compute_signals(self, predictions: Floats, labels: Labels) -> Floats:
        return read_signals(predictions, labels).to_array()

    def compute_answer_quality(self, signals: Floats) -> Floats:
        return signals[:, PROBABILITY]

    def compute_exposure(self, statistics: Statistics) -> Floats:
        return compute_class_exposure(statistics)

    def choose_probes(self, statistics: Statistics, labels: Labels) -> Ints:
        return choose_class_probes(
            compute_left_out_accuracy(statistics), statistics.get_held_out_mean(PROBABILITY), labels
        )

    def build_strata(self, statistics: Statistics, labels: Labels) -> Strata:
        return build_class_strata(statistics, labels, compute_class_exposure(statistics))

    def build_answers(self, predictions: Floats, labels_only: bool) -> ClassAnswers:
        classes = np.arange(predictions.shape[1])
        vectors = predictions.argmax(axis=1)[:, None] == classes if labels_only else predictions
        return ClassAnswers(vectors.clip(0, 1).astype(np.float32), list(map(str, classes)))

    def create_input_builder(
        self, statistics: Statistics, labels: Labels, labels_only: bool
    ) -> ClassInputs:
        return ClassInputs(statistics, labels_only)

    def create_trained_scorer(
        self,
        statistics: Statistics,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        rivals: RivalClasses | None,
    ) -> ClassScorer:
        return ClassScorer(statistics, labels, authenticators, self.create_input_builder, rivals)

    def create_label_space(self, labels: Labels) -> LabelSpace:
        return ClassLabelSpace(self.schema.classes)
