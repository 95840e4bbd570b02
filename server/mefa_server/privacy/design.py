"""Defines a study's settings and assigns records to its models. It imports no training library."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mefa_server.errors import InvalidInputError
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels, draw_halves, draw_seed
from mefa_server.tasks.classification.inputs import read_task_signals
from mefa_server.tasks.label_space import LabelSpace

DEFAULT_NETWORK = "mlp"

ATTACKS = ("shadow", "loss", "lira", "rmia")
NON_PRIVATE = float("inf")
STUDY_SPLIT_COUNT = 4  # The target has a training set and a test set, and so do the shadow models.
# More canaries can show a larger ε, but make their training less like the target's.
_MAX_CANARIES = 2_000
_MIN_MEMBERS_PER_CANARY = 4  # the minimum ratio of members to canaries
_INCLUSION_PROBABILITY = 0.5  # The bound on ε is valid only for this probability.
# A full-size model is tested on a tenth of the records. If that is too few, more folds are tested
# on other tenths.
_TEST_FRACTION, _MAX_TEST_SIZE, _TARGET_TEST_SIZE, _MAX_FOLDS = 0.1, 5_000, 1_000, 3

# This is a fraction of the largest possible effect of wrong labels. Correct training reaches about
# 1.
_MIN_PLACEBO_EFFECT = 0.05


@dataclass(frozen=True, kw_only=True)
class TargetNetwork:
    """The architecture and preprocessing of a network that can be trained privately."""

    hidden: tuple[int, ...]  # the default widths; a network that has none cannot be given any
    convolutional: bool = False
    pca: bool = False  # whether DP-PCA comes first
    public: bool = False  # whether it starts from a network that learnt from public images
    embedded: bool = False  # whether its inputs come from the server's frozen encoders
    clip_per_tensor: bool = False  # whether each weight matrix and each bias is clipped by itself
    centred: bool = True  # whether the encoding centres its inputs
    # These are published `TrainingConfig` arguments, which the twin uses too. Their noise is fixed,
    # so training continues until ε is spent.
    preset: Mapping[str, Any] = field(default_factory=dict)

    @property
    def needs_images(self) -> bool:
        return self.convolutional or self.public


# The presets are those of Rahman et al. (2018): §4.2, §4.6 and Table 2. Where they are
# silent on CIFAR-10, it follows Abadi et al. (2016), whose code they ran.
NETWORKS = {
    "mlp": TargetNetwork(hidden=(128,)),
    "logistic": TargetNetwork(hidden=()),
    "pretrained": TargetNetwork(hidden=(), embedded=True),
    "cnn": TargetNetwork(hidden=(64,), convolutional=True),
    "paper_mnist": TargetNetwork(
        hidden=(1000,), pca=True, centred=False,
        preset={
            "epochs": 627, "batch_size": 600, "learning_rate": 0.1, "final_rate_ratio": 0.5,
            "decay_epochs": 10, "clip": 4, "noise": 4,
        },
    ),
    "paper_cifar10": TargetNetwork(
        hidden=(384, 384), public=True, clip_per_tensor=True, centred=False,
        preset={"epochs": 3000, "batch_size": 2000, "learning_rate": 0.01, "clip": 3, "noise": 6},
    ),
}  # fmt: skip


# A placebo has another assignment's records with wrong labels, to show that they are used.
ModelPurpose = Literal["target", "shadow", "half", "full", "canary", "placebo"]


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """The validated settings of a study. A hyperparameter that is None takes its default."""

    epsilons: tuple[float, ...]  # ascending, without the non-private twin
    delta: float
    model: str  # "" where the client trains
    shadow_models: int
    attacks: tuple[str, ...]
    hidden: tuple[int, ...] | None = None
    noise: float | None = None
    epochs: float | None = None
    epoch_limits: tuple[float, ...] = ()
    non_private_epochs: float | None = None
    batch_size: int | None = None
    clip: float | None = None
    learning_rate: float | None = None

    @property
    def is_preset(self) -> bool:
        return self.model in NETWORKS and bool(NETWORKS[self.model].preset)


@dataclass(frozen=True)
class ModelAssignment:
    """The indices of the records that a model trains on at each ε, and that it predicts."""

    purpose: ModelPurpose
    trained: Ints
    labels: Labels  # the labels that the `trained` records are given
    scored: Ints
    epsilons: tuple[float, ...]
    seed: int

    @property
    def training_mask(self) -> Bools:
        """A mask of the scored records that the model was trained on."""
        return np.isin(self.scored, self.trained)


@dataclass(frozen=True)
class StudyDesign:
    """The assignment of a study's records to its models.

    The first half of the records belongs to the target, and the second half to the shadow models.
    The canaries are the first records of the second half. Each is included in training with
    probability 1/2, with a wrong label.
    """

    labels: Labels
    wrong_labels: Labels
    assignments: list[ModelAssignment]  # the target comes first

    def get_indices(self, purpose: ModelPurpose) -> list[int]:
        """Return the indices of the assignments that have `purpose`."""
        return [
            index
            for index, assignment in enumerate(self.assignments)
            if assignment.purpose == purpose
        ]

    @property
    def utility_indices(self) -> list[int]:
        """The assignments that measure utility. A published preset measures it on its target."""
        return self.get_indices("full") or self.get_indices("target")

    @property
    def full_size(self) -> int:
        return len(self.assignments[self.utility_indices[0]].trained)


class _DesignBuilder:
    def __init__(self, labels: Labels, label_space: LabelSpace, rng: np.random.Generator) -> None:
        self.design = StudyDesign(labels, label_space.draw_wrong_labels(labels, rng), [])
        self._rng = rng

    def add(
        self,
        purpose: ModelPurpose,
        trained: Ints,
        scored: Ints,
        epsilons: tuple[float, ...] = (NON_PRIVATE,),
        mislabelled: int = 0,
    ) -> None:
        """Append an assignment whose last `mislabelled` training records get wrong labels."""
        is_true = np.arange(len(trained)) < len(trained) - mislabelled
        labels = np.where(is_true, self.design.labels[trained], self.design.wrong_labels[trained])
        seed = draw_seed(self._rng)
        self.design.assignments.append(
            ModelAssignment(purpose, trained, labels, scored, epsilons, seed)
        )

    def add_halves(self, records: Ints, models: int, epsilons: tuple[float, ...]) -> None:
        for half in draw_halves(len(records), (models + 1) // 2, self._rng):
            self.add("half", records[half], records, epsilons)

    def add_placebo(self) -> None:
        """Insert the placebo second, so that a reused estimator does not end with its fit."""
        first = self.design.assignments[0]
        self.add("placebo", first.trained, first.scored, mislabelled=len(first.trained))
        self.design.assignments.insert(1, self.design.assignments.pop())


def draw_design(
    labels: Labels, label_space: LabelSpace, settings: StudySettings, rng: np.random.Generator
) -> StudyDesign:
    """Draw the assignments of all models of a study.

    The records must be shuffled, and their number must be a multiple of `STUDY_SPLIT_COUNT`.
    """
    builder = _DesignBuilder(labels, label_space, rng)
    all_epsilons = (*settings.epsilons, NON_PRIVATE)
    target_half, shadow_half = np.split(records := np.arange(len(labels)), 2)
    members = target_half[: len(target_half) // 2]
    builder.add("target", members, target_half, all_epsilons)
    if not settings.model:
        builder.add_placebo()
    if not settings.is_preset:
        test_size = min(math.ceil(_TEST_FRACTION * len(records)), _MAX_TEST_SIZE)
        for fold in range(min(math.ceil(_TARGET_TEST_SIZE / test_size), _MAX_FOLDS)):
            rotated = np.roll(records, -fold * test_size)
            builder.add("full", rotated[test_size:], rotated[: 2 * test_size], all_epsilons)
    if {"lira", "rmia"} & set(settings.attacks):
        builder.add_halves(target_half, settings.shadow_models, all_epsilons)
    if "shadow" in settings.attacks:
        for half in draw_halves(len(shadow_half), settings.shadow_models, rng)[::2]:
            builder.add("shadow", shadow_half[half], shadow_half, all_epsilons)
    if settings.epsilons:
        canaries = shadow_half[: min(_MAX_CANARIES, len(members) // _MIN_MEMBERS_PER_CANARY)]
        included = canaries[rng.random(len(canaries)) < _INCLUSION_PROBABILITY]
        trained = np.concatenate([members, included])
        builder.add("canary", trained, canaries, settings.epsilons, len(included))
    return builder.design


def draw_halves_design(
    labels: Labels, label_space: LabelSpace, models: int, rng: np.random.Generator
) -> StudyDesign:
    """Draw reference models on halves of the records, to attack an existing model.

    The design is empty if `models` is 0. Otherwise it also has a placebo.
    """
    builder = _DesignBuilder(labels, label_space, rng)
    if models:
        builder.add_halves(np.arange(len(labels)), models, (NON_PRIVATE,))
        builder.add_placebo()
    return builder.design


def check_placebo(
    design: StudyDesign, label_space: LabelSpace, predictions: list[list[Floats]]
) -> None:
    """Check that the model trained on wrong labels predicts the true labels worse than the target.

    Otherwise all models have the same training records, and no attack can find anything.
    `predictions` is indexed by assignment and then by ε.

    Raises:
        InvalidInputError: The wrong labels had too little effect.
    """
    target, [placebo_index] = design.assignments[0], design.get_indices("placebo")
    true, wrong = (
        each[target.scored[target.training_mask]] for each in (design.labels, design.wrong_labels)
    )

    def get_mean_probability(model: int, labels: Labels) -> float:
        signals = read_task_signals(
            label_space, predictions[model][-1][target.training_mask], labels
        )
        return float(signals.probability.mean())

    baseline = get_mean_probability(0, true)
    if baseline - get_mean_probability(placebo_index, true) <= _MIN_PLACEBO_EFFECT * abs(
        baseline - get_mean_probability(0, wrong)
    ):
        raise InvalidInputError(
            "`train` seems to ignore its data: given wrong labels, it returned a model that knows "
            "the true ones just as well. No attack could then find anything. It must fit a new "
            "model to just the x and y that it is given. For a model that you already have, use "
            "`evaluate_model` or `mefa evaluate-model`, without `train`."
        )
