"""Runs the attacks on a study's models or on an existing model, and collects the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import mannwhitneyu

from mefa_server.errors import PreconditionError
from mefa_server.models.inference import OnnxModel
from mefa_server.models.pool import Runner
from mefa_server.privacy import attacks
from mefa_server.privacy.accounting import EpsilonLowerBound, audit_epsilon
from mefa_server.privacy.design import NETWORKS, ModelPurpose, StudyDesign, StudySettings
from mefa_server.privacy.metrics import AttackMetrics, compute_attack_metrics
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels, draw_seed
from mefa_server.stats.intervals import Estimate
from mefa_server.stats.looks import Answers
from mefa_server.tasks.base import LabelledTask
from mefa_server.tasks.classification.inputs import read_signals, read_task_signals
from mefa_server.tasks.controls_check import CONTROLS_CHECK_ALPHA
from mefa_server.tasks.label_space import LabelSpace, Utility
from mefa_server.tasks.references import References
from mefa_server.tasks.scoring import TrainedScorer

_MAX_EXPOSED_RECORDS = 20  # few enough for an owner to read through

# This is added to probabilities, so that a forest's occasional 0 does not dominate a score.
_CANARY_FLOOR = 0.01
# Identical predictions count only with this many distinct values. Labels, or the few values of a
# tree, can agree by chance.
_MIN_DISTINCT_VALUES = 20

_FIRST_STRETCH_SIZE = 1_000  # Each later stretch of the ranking ends at twice the previous index.


@dataclass(frozen=True)
class AttackResult:
    """The result of one attack on one model."""

    name: str
    score: AttackMetrics
    exposed: Ints  # the indices of the members with the highest scores
    exposed_scores: Floats


@dataclass(frozen=True)
class QualityMetrics:
    """A model's predictive quality."""

    utility: Utility | None = None  # on records that it was not trained on
    train_accuracy: Estimate | None = None
    test_accuracy: Estimate | None = None
    test_auc: float | None = None


@dataclass(frozen=True)
class TargetResult:
    """The quality of one target model, and the results of the attacks on it."""

    fit: QualityMetrics  # at full size
    attacked_fit: QualityMetrics
    attacks: list[AttackResult]
    bound: EpsilonLowerBound | None = None
    answers_as_twin: bool = False  # whether its predictions equal the twin's exactly


def evaluate_attack(
    name: str,
    scores: Floats,
    members: Bools,
    groups: Ints,
    threshold: float | None = None,
    *,
    attack_count: int,
) -> AttackResult:
    """Return an attack's metrics, and the members with the highest `scores`.

    `groups` are the records' classes. The other arguments are as for `compute_attack_metrics`.
    """
    exposed = np.flatnonzero(members)[
        np.argsort(-scores[members], kind="stable")[:_MAX_EXPOSED_RECORDS]
    ]
    score = compute_attack_metrics(scores, members, groups, threshold, attack_count=attack_count)
    return AttackResult(name, score, exposed, scores[exposed])


def measure_quality(
    label_space: LabelSpace,
    models: Sequence[tuple[Floats, Labels, Bools]],
    rng: np.random.Generator,
) -> QualityMetrics:
    """Return the pooled quality of `models`, each given as (predictions, labels, member mask)."""
    predictions, labels, members = map(np.concatenate, zip(*models, strict=True))
    reference_training_mask, outside = (
        (predictions[side], labels[side]) for side in (members, ~members)
    )
    # Each model has a scale of its own, so they are not ranked together.
    aucs = [
        label_space.compute_auc(answers[~is_member], true_labels[~is_member])
        for answers, true_labels, is_member in models
    ]
    known = [auc for auc in aucs if auc is not None]
    return QualityMetrics(
        label_space.estimate_utility(*outside, rng),
        label_space.estimate_accuracy(*reference_training_mask),
        label_space.estimate_accuracy(*outside),
        float(np.mean(known)) if known else None,
    )


@dataclass(frozen=True)
class StudyPredictions:
    """The predictions of all models of a study.

    A `level` indexes the study's ε values, and the last level is the non-private twin.
    """

    design: StudyDesign
    label_space: LabelSpace
    vectors: list[list[Floats]]  # for each assignment and each of its ε, [scored record, class]

    def get_labels(self, index: int) -> Labels:
        """Return the true labels of the records that assignment `index` predicts."""
        return self.design.labels[self.design.assignments[index].scored]

    def get_observations(self, purpose: ModelPurpose, level: int) -> attacks.ModelObservations:
        """Return the predictions and training masks of the models with `purpose` at `level`."""
        indices = self.design.get_indices(purpose)
        vectors = [
            self.label_space.to_class_probabilities(self.vectors[n][level], self.get_labels(n))[0]
            for n in indices
        ]
        reference_training_mask = [
            self.design.assignments[index].training_mask for index in indices
        ]
        return attacks.ModelObservations(np.array(vectors), np.array(reference_training_mask))


def analyse_study(
    predicted: StudyPredictions, settings: StudySettings, rng: np.random.Generator, run: Runner
) -> list[TargetResult]:
    """Return a result for each ε, followed by the result for the non-private twin."""
    levels, target = range(len(settings.epsilons) + 1), predicted.vectors[0]
    attack_count = len(settings.attacks)
    tasks = [
        (level, name, draw_seed(rng), attack_count) for level in levels for name in settings.attacks
    ]
    results = iter(run("attacking", _run_attack, predicted, tasks))
    is_varied = len(np.unique(target[-1])) >= _MIN_DISTINCT_VALUES
    return [
        TargetResult(
            _measure_level_quality(predicted, predicted.design.utility_indices, level, rng),
            _measure_level_quality(predicted, [0], level, rng),
            [next(results) for _ in settings.attacks],
            _audit_level(predicted, level, settings) if level != levels[-1] else None,
            level != levels[-1] and is_varied and np.array_equal(target[level], target[-1]),
        )
        for level in levels
    ]


def _measure_level_quality(
    predicted: StudyPredictions, indices: list[int], level: int, rng: np.random.Generator
) -> QualityMetrics:
    parts = [
        (
            predicted.vectors[n][level],
            predicted.get_labels(n),
            predicted.design.assignments[n].training_mask,
        )
        for n in indices
    ]
    return measure_quality(predicted.label_space, parts, rng)


def _run_attack(predicted: StudyPredictions, task: tuple[int, str, int, int]) -> AttackResult:
    (level, name, seed, attack_count) = task
    label_space = predicted.label_space
    design = predicted.design
    vectors, columns = label_space.to_class_probabilities(
        predicted.vectors[0][level], predicted.get_labels(0)
    )
    if name == "shadow":
        [first, *_] = design.get_indices("shadow")
        _, shadow_columns = label_space.to_class_probabilities(
            predicted.vectors[first][level], predicted.get_labels(first)
        )
        shadows = predicted.get_observations("shadow", level)
        is_preset = not design.get_indices("full")
        scores = attacks.run_shadow_attack(
            vectors, columns, shadows, shadow_columns, seed, as_published=is_preset
        )
    else:
        halves = predicted.get_observations("half", level)
        target, *others = (
            read_signals(model_vectors, columns) for model_vectors in (vectors, *halves.vectors)
        )
        scores = attacks.run_signal_attack(name, target, others, halves.reference_training_mask)
    members = design.assignments[0].training_mask
    groups = label_space.get_groups(predicted.get_labels(0))
    threshold = attacks.SHADOW_THRESHOLD if name == "shadow" else None
    return evaluate_attack(name, scores, members, groups, threshold, attack_count=attack_count)


def _audit_level(
    predicted: StudyPredictions, level: int, settings: StudySettings
) -> EpsilonLowerBound:
    """Return the lower bound on ε. Only server-side training is known to use Gaussian noise."""
    [index], network = predicted.design.get_indices("canary"), NETWORKS.get(settings.model)
    has_log_ratios = network and not network.convolutional
    scores = (
        predicted.vectors[index][level]
        if has_log_ratios
        else compute_canary_scores(predicted, level)
    )
    included = predicted.design.assignments[index].training_mask
    return audit_epsilon(scores, included, settings.delta, is_gaussian=bool(network))


def compute_canary_scores(predicted: StudyPredictions, level: int) -> Floats:
    """Return each canary's log odds of its wrong label, calibrated for difficulty.

    The mean of any shadow models is subtracted, and then the median of the canary's label group.
    """
    design, [index] = predicted.design, predicted.design.get_indices("canary")
    labels = design.wrong_labels[design.assignments[index].scored]

    def compute_log_odds(model: int) -> Floats:
        signals = read_task_signals(
            predicted.label_space, predicted.vectors[model][level][: len(labels)], labels
        )
        return np.log((signals.probability + _CANARY_FLOOR) / (signals.rest + _CANARY_FLOOR))

    shadows = list(map(compute_log_odds, design.get_indices("shadow")))
    scores = compute_log_odds(index) - (np.mean(shadows, axis=0) if shadows else 0)
    groups = predicted.label_space.get_groups(labels)
    for group in np.unique(groups):
        scores[groups == group] -= np.median(scores[groups == group])
    return np.asarray(scores)


@dataclass(frozen=True)
class ExistingModel:
    """An existing model's answers, with the labels and membership of the queried records."""

    task: LabelledTask
    label_space: LabelSpace
    design: StudyDesign
    members: Bools
    vectors: Floats  # its answers as they were decoded
    # This maps the probe indices to the model's answers, followed by those of the design's
    # reference models.
    answers: Callable[[Ints], Sequence[Answers]]


def attack_existing_model(
    model: ExistingModel,
    references: References,
    delta: float,
    rng: np.random.Generator,
    *,
    with_probes: bool,
) -> tuple[TargetResult, Ints]:
    """Attack `model`, and return the result and the indices of the records that it answered.

    Only the answered records contribute to the result.

    Raises:
        PreconditionError: `with_probes` is set, and the model fails the probes or fits the
            non-members better than the members.
    """
    labels, label_space = model.design.labels, model.label_space
    probes = model.task.choose_probes(references.statistics, labels)
    model_answers, *halves = model.answers(probes)
    if diagnosis := with_probes and model_answers.check_probes(probes, labels[probes]):
        raise PreconditionError(diagnosis)
    records = np.flatnonzero(
        model_answers.get_answered_mask(len(labels)) & model_answers.get_known_label_mask(labels)
    )
    networks = list(map(OnnxModel, references.authenticators))
    scorer = model.task.create_trained_scorer(
        references.statistics, labels, networks, references.rivals
    )
    labels, members = labels[records], model.members[records]
    predicted = [
        scorer.convert_to_predictions(records, each.take(records)[0])
        for each in (model_answers, *halves)
    ]
    target, *others = (read_task_signals(label_space, each, labels) for each in predicted)
    reference_training_mask = np.array(
        [
            model.design.assignments[n].training_mask[records]
            for n in model.design.get_indices("half")
        ]
    )
    scores = {
        "loss": attacks.run_loss_attack(target),
        "calibrated": _compute_calibrated_scores(
            scorer, model_answers, records, references.exposure[records]
        ),
    }
    for name in ("lira", "rmia") if others else ():
        scores[name] = attacks.run_signal_attack(name, target, others, reference_training_mask)
    if _favours_non_members(scores["calibrated"], members):
        if with_probes:
            raise PreconditionError(
                "The model knows the non-members better than the members. Check that the two "
                "sets are not swapped, and check its class order. If it really answers its "
                "members worse, which also identifies them, pass probes=False."
            )
        scores = {name: -each for name, each in scores.items()}
    results = [
        evaluate_attack(
            name, each, members, label_space.get_groups(labels), attack_count=len(scores)
        )
        for name, each in scores.items()
    ]
    # Answers that were rescaled or regrouped with the labels' help do not show its own quality.
    is_unmodified = np.array_equal(predicted[0], model.vectors[records])
    fit = (
        measure_quality(label_space, [(predicted[0], labels, members)], rng)
        if is_unmodified
        else QualityMetrics()
    )
    canaries = _sample_canaries(members, rng)
    bound = audit_epsilon(scores["calibrated"][canaries], members[canaries], delta)
    results = [replace(each, exposed=records[each.exposed]) for each in results]
    return TargetResult(fit, fit, results, bound), records


def _compute_calibrated_scores(
    scorer: TrainedScorer, answers: Answers, records: Ints, exposure: Floats
) -> Floats:
    """Return the fingerprint's log odds, scored in stretches like those that it was trained on."""
    ranked, odds = np.argsort(-exposure, kind="stable"), np.zeros(len(records))
    ends = _FIRST_STRETCH_SIZE * 2 ** np.arange(32)
    for stretch in np.split(ranked, ends[1.5 * ends <= len(ranked)]):
        odds[stretch] = scorer.score_answers(
            records[stretch], *answers.take(records[stretch])
        ).log_odds
    return odds


def _favours_non_members(scores: Floats, members: Bools) -> bool:
    return bool(
        mannwhitneyu(scores[members], scores[~members], alternative="less").pvalue
        <= CONTROLS_CHECK_ALPHA
    )


def _sample_canaries(members: Bools, rng: np.random.Generator) -> Ints:
    """Return canary indices. Each is the next member or non-member, with probability 1/2."""
    sides = np.flatnonzero(members), np.flatnonzero(~members)
    takes_member = rng.random(min(map(len, sides))) < 0.5
    return np.where(takes_member, sides[0][: len(takes_member)], sides[1][: len(takes_member)])
