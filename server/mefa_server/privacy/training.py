"""Trains a study's models on the server, including canary models and public pre-training.

Dense networks are audited with canaries that each have a dedicated input, by its noisy gradient.
DP-SGD's guarantee covers the gradient of every step, so an auditor may observe the gradients.
Canaries go through the same sampling, clipping and noise as any other record.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mefa_server.models.model import EXPORT_CHECK_ROWS, Chain, GraphBuilder, Model, export_onnx
from mefa_server.models.networks import (
    ConvNetwork,
    Convolutions,
    DenseModel,
    DenseNetwork,
    TrainingConfig,
    create_generator,
)
from mefa_server.models.pool import Pool, Runner
from mefa_server.models.regressors import TargetScaler
from mefa_server.privacy.design import (
    NETWORKS,
    NON_PRIVATE,
    ModelAssignment,
    StudyDesign,
    StudySettings,
)
from mefa_server.privacy.planning import (
    LayerWeights,
    PrivacyBudget,
    TrainingPlanner,
    TrainingRun,
    create_family_run,
    select_twin_epochs,
)
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels, draw_seed

# A canary's dedicated input is so large that its whole clipped gradient lies in that input's
# weights.
_CANARY_INPUT_VALUE = 1e4

_VIEWS = 4  # the centre, and three random crops; each is kept in memory as features
_PRETRAINING_VIEWS = 2 * _VIEWS  # more variety is affordable, as pre-training happens once
_BLOCK_SIZE = 2_000  # images in one task, which bounds a worker's memory
_MIN_VARIANCE = 1e-6  # keeps a blank image from dividing by zero
# The crop and the convolutions are those of Rahman et al. (2018), §4.2.
_CROP_FRACTION = 24 / 32
_CHANNELS, _KERNEL = (64, 64), 5
_PRETRAINING = TrainingConfig(
    hidden=(), epochs=12, batch_size=128, learning_rate=1e-3, final_rate_ratio=0
)

_SEED_RANGE = 2**31  # This is the range of `draw_seed`, which every library accepts.


class _InstrumentedNetwork:
    """A network that holds the canary inputs' weights at zero and observes their gradients."""

    def __init__(
        self, network: DenseNetwork, canaries: int, rate: float, x: Tensor, y: Tensor
    ) -> None:
        """Wrap `network`. `rate` is the sampling rate, and `x` and `y` are the first canary."""
        self._network, self._first_canary = network, (x, y)
        self._log_sampled, self._log_skipped = x.new_tensor([rate, 1 - rate]).log()
        self.parameters, self.gradient = network.parameters, network.gradient
        self._canary_gradients = network.layer_gradients[0][0][-canaries:]
        self.canary_sums = self._canary_gradients.new_zeros(canaries)
        network.layers[0][0][-canaries:] = 0

    def set_gradient(
        self, x: Tensor, y: Tensor, *, clip: float | None, noise: float, dropout: float
    ) -> None:
        self._network.set_gradient(*self._first_canary, clip=None, noise=0, dropout=0)
        expected = torch.nn.functional.normalize(self._canary_gradients[0], dim=0)
        self._network.set_gradient(x, y, clip=clip, noise=noise, dropout=dropout)
        assert clip
        log_ratio = (self._canary_gradients @ expected / clip - 0.5) / noise**2
        self.canary_sums += torch.logaddexp(self._log_skipped, self._log_sampled + log_ratio)
        self._canary_gradients.zero_()

    def snapshot(self) -> Model:
        return self._network.snapshot()


def compute_canary_log_ratios(
    training_run: TrainingRun, records: Pool, included: Bools, seed: int, start: LayerWeights = ()
) -> Iterator[Floats]:
    """Yield, at each checkpoint, each canary's log likelihood ratio of being trained on.

    `records` contains the members and then one mislabelled record, of which the canaries are
    copies. `included` selects the canaries to train on.
    """
    assert training_run.config
    count, member_count = len(included), len(records) - 1
    transform = training_run.fit_projection(records.take(np.arange(member_count)), seed)
    features = transform.predict(records.x) if transform else records.x
    x = np.zeros(
        (member_count + count, *features.shape[1:-1], features.shape[-1] + count), features.dtype
    )
    x[:member_count, ..., :-count] = features[:member_count]
    x[member_count:, ..., :-count] = features[-1].reshape(-1, features.shape[-1])[0]
    x[member_count + np.arange(count), ..., np.arange(-count, 0)] = _CANARY_INPUT_VALUE
    y = np.append(records.y[:member_count], np.full(count, records.y[-1]))
    all_records, generator = replace(records, x=x, y=y), create_generator(seed)
    first = x[member_count].reshape(-1, x.shape[-1])[:1].astype(np.float32), y[-1:]
    network = _InstrumentedNetwork(
        training_run.create_dense_network(all_records, generator, start),
        count,
        training_run.config.batch_size / training_run.population,
        *(torch.from_numpy(array).to(generator.device) for array in first),
    )
    trained = all_records.take(np.append(np.ones(member_count, bool), included))
    for _ in training_run.train_network(network, trained, generator):
        yield network.canary_sums.numpy(force=True).copy()


@dataclass(frozen=True)
class CentreCrop:
    """Crops an image to three quarters of each side, and standardises its values."""

    image_shape: tuple[int, ...]

    @property
    def cropped_shape(self) -> tuple[int, ...]:
        height, width, channels = self.image_shape
        return int(height * _CROP_FRACTION), int(width * _CROP_FRACTION), channels

    def get_pixel_indices(self, rng: np.random.Generator | None = None) -> Ints:
        """Return the indices of a crop in a flat image.

        Without `rng` the crop is central. With `rng` its position and mirroring are random.
        """
        indices = np.arange(np.prod(self.image_shape)).reshape(self.image_shape)
        margin = np.subtract(self.image_shape, self.cropped_shape)[:2]
        top, left = rng.integers(margin + 1) if rng else margin // 2
        crop = indices[top:, left:][: self.cropped_shape[0], : self.cropped_shape[1]]
        return np.asarray(crop[:, ::-1] if rng and rng.random() < 0.5 else crop).ravel()

    def predict(self, x: Floats) -> Floats:
        return _standardise_crops(x[:, self.get_pixel_indices()])

    def create_views(self, x: Floats, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` crops of each image as [record, view, value]. View 0 is central."""
        crops = [
            [row[self.get_pixel_indices(rng if view else None)] for view in range(count)]
            for row in x
        ]
        return _standardise_crops(np.array(crops))

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        crop = graph.add_node("Gather", x, self.get_pixel_indices(), axis=1)
        centred = graph.add_node("Sub", crop, graph.add_node("ReduceMean", crop, axes=[1]))
        variance = graph.add_node("ReduceMean", graph.add_node("Mul", centred, centred), axes=[1])
        deviation = graph.add_node("Sqrt", graph.add_node("Add", variance, _MIN_VARIANCE))
        return graph.add_node("Div", centred, deviation)


def _standardise_crops(crops: Floats) -> Floats:
    crops -= crops.mean(axis=-1, keepdims=True)
    crops /= np.sqrt(crops.var(axis=-1, keepdims=True) + _MIN_VARIANCE)
    return crops


@dataclass(frozen=True)
class _PretrainedLayers:
    convolutions: Convolutions
    dense: LayerWeights  # all but the last, which is of the public classes


def extract_frozen_features(
    pool: Pool, public: Pool, hidden: tuple[int, ...], rng: np.random.Generator, run: Runner
) -> tuple[Pool, Chain, LayerWeights]:
    """Pre-train a network on `public`, and extract its features from fixed crops of `pool`.

    Returns:
        The pool of features, the model that extracts them from an image, and the initial weights of
        the hidden layers that follow it.
    """
    crop, tasks = CentreCrop(pool.image_shape), [(hidden, draw_seed(rng))]
    [pretrained] = run("pre-training on the public images", _pretrain, public, tasks)
    blocks = [(start, draw_seed(rng)) for start in range(0, len(pool), _BLOCK_SIZE)]
    features = run(
        "computing convolution features", _extract_features, (pool, pretrained.convolutions), blocks
    )
    frozen = Pool(np.concatenate(features), pool.y, pool.class_count)
    return frozen, Chain(crop, pretrained.convolutions), pretrained.dense


def _pretrain(public: Pool, task: tuple[tuple[int, ...], int]) -> _PretrainedLayers:
    hidden, seed = task
    crop, generator = CentreCrop(public.image_shape), create_generator(seed)
    views = crop.create_views(public.x, _PRETRAINING_VIEWS, np.random.default_rng(seed))
    records = replace(public, x=views, image_shape=crop.cropped_shape)
    network = ConvNetwork(records, _CHANNELS, _KERNEL, hidden, generator)
    [model] = _PRETRAINING.train(network, records, generator)
    assert isinstance(model, Chain)
    assert isinstance(model.transform, Convolutions)
    assert isinstance(model.head, DenseModel)
    return _PretrainedLayers(model.transform, model.head.layers[:-1])


def _extract_features(shared: tuple[Pool, Convolutions], block: tuple[int, int]) -> Floats:
    (pool, layers), (start, seed) = shared, block
    views = CentreCrop(pool.image_shape).create_views(
        pool.x[start : start + _BLOCK_SIZE], _VIEWS, np.random.default_rng(seed)
    )
    features = layers.predict(views.reshape(-1, views.shape[-1]))
    return features.reshape(len(views), _VIEWS, -1).astype(np.float16)


@dataclass(frozen=True)
class Study:
    """The encoded records of a study, with its design."""

    pool: Pool  # `x` may be [record, view, input], of which view 0 is the one to predict
    design: StudyDesign
    transform: Model | None = None  # the feature extractor that produced `pool.x`, if any
    sample: Floats | None = None  # some encoded records, to check exports that include `transform`
    start: LayerWeights = ()

    @property
    def target_scaler(self) -> TargetScaler | None:
        """The scaler of a quantity, which models learn standardised, or None for classes."""
        return None if self.pool.class_count else TargetScaler.from_targets(self.pool.y)

    def take_records(self, rows: Ints, labels: Labels) -> Pool:
        """Return the records at `rows` with `labels`, standardised if they are a quantity."""
        return replace(
            self.pool.take(rows),
            y=self.target_scaler.standardise(labels) if self.target_scaler else labels,
        )


@dataclass(frozen=True)
class TrainingOutput:
    vectors: list[Floats]  # for each ε, [scored record, class] or the canaries' log ratios
    onnx: list[bytes]  # for each ε, of the target alone


@dataclass(frozen=True)
class TrainingPlan:
    """The runs for full-size models and for attacked models.

    The checkpoints of each list are the private models in order, followed by the twin.
    """

    full: list[TrainingRun]
    attacked: list[TrainingRun]


def plan_training(study: Study, settings: StudySettings, run: Runner) -> TrainingPlan:
    """Return the training runs for each ε of `settings` and for the non-private twin."""
    if settings.model not in NETWORKS:
        return TrainingPlan(*[[create_family_run(settings.model, study.pool)]] * 2)
    planner = TrainingPlanner(
        settings, study.design.full_size, is_quantity=not study.pool.class_count
    )
    twin, *budgets = run(
        "planning the training", _compute_budget, (study, planner), [(), *planner.epsilon_groups]
    )

    def plan_runs(record_count: int) -> list[TrainingRun]:
        private = [planner.plan_private_run(budget, record_count) for budget in budgets]
        return [*private, planner.plan_twin_run(twin.checkpoints[0].epochs, record_count)]

    return TrainingPlan(
        plan_runs(planner.full_size), plan_runs(len(study.design.assignments[0].trained))
    )


def _compute_budget(
    shared: tuple[Study, TrainingPlanner], epsilons: tuple[float, ...]
) -> PrivacyBudget:
    """Return the budget for `epsilons`, or that of the twin if `epsilons` is empty."""
    study, planner = shared
    if epsilons:
        return planner.compute_budget(epsilons)
    epochs, full = planner.twin_epochs, study.design.assignments[study.design.utility_indices[0]]
    if not (planner.settings.is_preset or planner.settings.non_private_epochs):
        epochs = select_twin_epochs(
            planner, study.take_records(full.trained, full.labels), full.seed
        )
    return PrivacyBudget(0, planner.plan_twin_run(epochs, planner.full_size).checkpoints)


def train_study(study: Study, plan: TrainingPlan, run: Runner) -> list[TrainingOutput]:
    """Train each assignment's models at each of its ε, and return an output per assignment."""
    tasks = [
        (index, training_run)
        for index, assignment in enumerate(study.design.assignments)
        for training_run in (plan.full if assignment.purpose == "full" else plan.attacked)
        if NON_PRIVATE in assignment.epsilons or training_run.checkpoints[0].epsilon != NON_PRIVATE
    ]
    # The longest go first, so that workers finish together.
    tasks.sort(key=lambda task: -len(study.design.assignments[task[0]].trained))
    trained = [TrainingOutput([], []) for _ in study.design.assignments]
    for (index, _), part in zip(
        tasks, run("training models", _train_assignment, study, tasks), strict=True
    ):
        trained[index].vectors.extend(part.vectors)
        trained[index].onnx.extend(part.onnx)
    return trained


def _train_assignment(study: Study, task: tuple[int, TrainingRun]) -> TrainingOutput:
    assignment, training_run = study.design.assignments[task[0]], task[1]
    seed = (assignment.seed + hash(training_run.checkpoints[0].epsilon)) % _SEED_RANGE
    if assignment.purpose == "canary" and not training_run.network.convolutional:
        return TrainingOutput(train_canary_model(study, assignment, training_run, seed), [])
    heads = training_run.train(
        study.take_records(assignment.trained, assignment.labels), seed, study.start
    )
    models = [
        Chain(head, study.target_scaler) if study.target_scaler else head
        for head in training_run.order_by_checkpoint(heads)
    ]
    x = (
        study.pool.x[assignment.scored]
        if study.pool.x.ndim == 2
        else study.pool.x[assignment.scored, 0]
    )
    vectors = [model.predict(x) for model in models]
    if assignment.purpose != "target":
        return TrainingOutput(vectors, [])
    if study.transform and study.sample is not None:
        return TrainingOutput(
            vectors, [export_onnx(Chain(study.transform, m), study.sample) for m in models]
        )
    return TrainingOutput(vectors, [export_onnx(model, x[:EXPORT_CHECK_ROWS]) for model in models])


def train_canary_model(
    study: Study, assignment: ModelAssignment, training_run: TrainingRun, seed: int
) -> list[Floats]:
    """Train on the target's records and the canaries, and return their log ratios for each ε."""
    design, first = study.design, assignment.scored[0]
    target = design.assignments[0]
    rows = np.append(target.trained, first)
    labels = np.append(target.labels, design.wrong_labels[first])
    return training_run.order_by_checkpoint(
        compute_canary_log_ratios(
            training_run,
            study.take_records(rows, labels),
            assignment.training_mask,
            seed,
            study.start,
        )
    )
