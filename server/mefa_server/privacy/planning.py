"""Defines training runs, and chooses their hyperparameters from a study's settings.

Models of every size share one sampling rate, noise multiplier and step count, so they have the same
guarantee. The non-private twin's epochs are tuned, since an overfitted twin would understate the
cost of privacy.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mefa_server.errors import InvalidInputError
from mefa_server.models import estimators, regressors
from mefa_server.models.families import FAMILIES, REGRESSION_FAMILIES
from mefa_server.models.model import Chain, Model, Projection, Trainer
from mefa_server.models.networks import (
    DenseNetwork,
    Network,
    TrainingConfig,
    create_generator,
    create_small_cnn,
)
from mefa_server.models.pool import Pool
from mefa_server.privacy.accounting import Accountant
from mefa_server.privacy.design import NETWORKS, NON_PRIVATE, StudySettings, TargetNetwork
from mefa_server.stats.arrays import Floats

_PCA_COMPONENTS, PCA_NOISE = 60, 7.0  # as in Rahman et al. (2018), §4.2.2 and §4.6


LayerWeights = tuple[
    tuple[Floats, Floats], ...
]  # the weights and biases that hidden layers start from

# These defaults apply to networks that have no preset.
_EPOCHS = 50  # more would fit better, but need more noise for the same ε
_BATCH, _BATCHES_PER_EPOCH = 1_024, (2, 16)  # large batches average the noise down
_FINAL_RATE = 0.1  # as a share of the first, so that the last steps add little noise
_CLIP = 1  # the learning rate is divided by it, so it decides only how many gradients are clipped
# These are Adam's learning rates. A convex loss tolerates larger steps.
_TWIN_RATE, _LINEAR_TWIN_RATE = 6e-3, 3e-2
# Without noise to average, more steps are better than larger batches.
_MAX_TWIN_BATCH, _MIN_TWIN_BATCHES = 256, 4

# This limit on the accumulated noise in a weight determines the learning rate.
_NOISE_PER_WEIGHT = 0.3
# A regressor has no softmax to bound the effect of noise on its output.
_NOISE_PER_WEIGHT_OF_QUANTITY = 0.12
# With little noise, the noise limit alone would allow arbitrarily large steps.
_MAX_LEARNING_RATE = 8.0
_MAX_STEPS = 500_000  # This keeps one request from occupying the workers indefinitely.
_FULL_FOREST_TREES = 100  # scikit-learn's default

_VALIDATION_FRACTION, _MAX_VALIDATION_SIZE = 0.2, 5_000
# Each checkpoint is at this multiple of the previous one's steps.
_CHECKPOINT_COUNT, _CHECKPOINT_RATIO = 9, 1.4
_EARLY_STOPPING_CHECKPOINTS = 3  # checkpoints since the last good one
# A loss within this factor of the best differs only by noise, and longer training is more stable.
_LOSS_TOLERANCE = 1.02
# A run with a decaying learning rate needs this many times the steps for the same progress.
_ANNEALING_FACTOR = 1.8
# This keeps a few confident errors from stopping a model that is still learning.
_PROBABILITY_FLOOR = 1e-3


@dataclass(frozen=True)
class Checkpoint:
    """A point in a training run at which a model is saved."""

    epsilon: float  # as requested
    spent: float
    steps: int
    epochs: float


@dataclass(frozen=True)
class TrainingRun:
    """One training run, which produces a model at each of its checkpoints."""

    checkpoints: tuple[Checkpoint, ...]
    config: TrainingConfig | None = None
    network: TargetNetwork = TargetNetwork(hidden=())  # noqa: RUF009 - it is frozen
    population: int = 0
    family: Trainer | None = None  # in place of `config`

    def fit_projection(self, records: Pool, seed: int) -> Projection | None:
        """Return the PCA projection of the inputs, or None if the network uses none."""
        assert self.config
        if not self.network.pca:
            return None
        noise = PCA_NOISE if self.config.clip else 0.0
        return Projection(compute_private_pca(records.x, _PCA_COMPONENTS, noise, seed))

    def train(self, records: Pool, seed: int, start: LayerWeights = ()) -> Iterator[Model]:
        """Yield the model at each checkpoint in step order, training only as far as is consumed."""
        if self.family:
            yield self.family(records, seed)
            return
        assert self.config
        transform, generator = self.fit_projection(records, seed), create_generator(seed)
        records = replace(records, x=transform.predict(records.x)) if transform else records
        network = (
            create_small_cnn(records, self.config, generator)
            if self.network.convolutional
            else self.create_dense_network(records, generator, start)
        )
        for head in self.train_network(network, records, generator):
            yield Chain(transform, head) if transform else head

    def order_by_checkpoint[T](self, reached: Iterable[T]) -> list[T]:
        """Reorder `reached` from step order to the order of `checkpoints`.

        The orders differ when an epoch limit makes a larger ε finish before a smaller one.
        """
        indices = np.argsort([checkpoint.steps for checkpoint in self.checkpoints], kind="stable")
        by_index = dict(zip(indices.tolist(), reached, strict=True))
        return [by_index[index] for index in range(len(by_index))]

    def create_dense_network(
        self, records: Pool, generator: torch.Generator, start: LayerWeights
    ) -> DenseNetwork:
        """Return a dense network whose first layers are initialised from `start`."""
        assert self.config
        sizes = [records.x.shape[-1], *self.config.hidden, records.output_count]
        network = DenseNetwork(sizes, generator, clip_per_tensor=self.network.clip_per_tensor)
        for layer, initial_layer in zip(network.layers, start, strict=False):
            for part, values in zip(layer, initial_layer, strict=True):
                part[: len(values)] = torch.from_numpy(values)
        if start:  # A last layer of zeros would pass no gradient back in the first step.
            network.layers[-1][0].normal_(0, sizes[-2] ** -0.5, generator=generator)
        return network

    def train_network(
        self, network: Network, records: Pool, generator: torch.Generator
    ) -> Iterator[Model]:
        """Train `network`, and yield its snapshot at each checkpoint in step order."""
        assert self.config
        steps = [checkpoint.steps for checkpoint in self.checkpoints]
        return self.config.train(network, records, generator, steps, self.population)


def compute_private_pca(x: Floats, components: int, noise: float, seed: int) -> Floats:
    """Return the leading eigenvectors of a noisy covariance ("Analyze Gauss", Dwork et al., 2014).

    Rows are scaled to unit norm, so the sensitivity is 1 and `noise` is the noise multiplier.
    """
    unit = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
    upper = np.triu(np.random.default_rng(seed).normal(0, noise, (x.shape[1],) * 2))
    vectors = np.linalg.eigh(unit.T @ unit + upper, UPLO="U")[1]
    return np.asarray(vectors[:, ::-1][:, :components], np.float32)


@dataclass(frozen=True)
class PrivacyBudget:
    """The noise multiplier and the checkpoints of one training run."""

    noise: float
    checkpoints: tuple[Checkpoint, ...]


@dataclass(frozen=True)
class TrainingPlanner:
    """Chooses the hyperparameters for a network of `NETWORKS`."""

    settings: StudySettings
    full_size: int  # the records for which the settings are meant
    is_quantity: bool = False

    @property
    def epsilon_groups(self) -> list[tuple[float, ...]]:
        """The ε values of each private run. With fixed noise, one run reaches each ε in turn."""
        epsilons = self.settings.epsilons
        return (
            [epsilons]
            if self._private_config.noise and epsilons
            else [(each,) for each in epsilons]
        )

    @property
    def twin_epochs(self) -> float:
        """The twin's maximum number of epochs.

        A short private run must not reduce it, or privacy would seem to cost little.
        """
        min_epochs = 0 if self.settings.is_preset else _EPOCHS
        return self.settings.non_private_epochs or max(self._private_config.epochs, min_epochs)

    def compute_budget(self, epsilons: tuple[float, ...]) -> PrivacyBudget:
        """Return the noise and the checkpoints for `epsilons`, an element of `epsilon_groups`."""
        private, accountant = self._private_config, self._accountant
        if noise := private.noise:
            limits = [math.ceil(epochs / accountant.rate) for epochs in self.settings.epoch_limits]
            max_steps = limits or [_MAX_STEPS + 1] * len(epsilons)
            steps = [
                accountant.get_max_steps(e, noise, n)
                for e, n in zip(epsilons, max_steps, strict=True)
            ]
        else:
            steps = [private.count_steps(self.full_size)]
            noise = accountant.get_noise_multiplier(epsilons[0], _check_step_count(steps[0]))
        return PrivacyBudget(
            noise,
            tuple(
                Checkpoint(
                    epsilon,
                    accountant.get_epsilon(noise, _check_step_count(n)),
                    n,
                    n * accountant.rate,
                )
                for epsilon, n in zip(epsilons, steps, strict=True)
            ),
        )

    def plan_private_run(self, budget: PrivacyBudget, record_count: int) -> TrainingRun:
        """Return the DP-SGD run that spends `budget` on `record_count` records.

        Unless a learning rate is given, it is chosen for the noise. The noise in a weight is a
        random walk, which grows as rate × clip × noise × √steps / batch.
        """
        config, size_ratio = self._private_config, record_count / self.full_size
        assert config.clip
        batch = config.batch_size * size_ratio
        steps = max(checkpoint.steps for checkpoint in budget.checkpoints)
        max_weight_noise = _NOISE_PER_WEIGHT_OF_QUANTITY if self.is_quantity else _NOISE_PER_WEIGHT
        noise_limited_rate = min(
            max_weight_noise * batch / (budget.noise * steps**0.5), _MAX_LEARNING_RATE
        )
        rate = config.learning_rate * size_ratio or noise_limited_rate / config.clip
        config = replace(config, noise=budget.noise, batch_size=batch, learning_rate=rate)
        return TrainingRun(budget.checkpoints, config, NETWORKS[self.settings.model], record_count)

    def plan_twin_run(self, epochs: float, record_count: int) -> TrainingRun:
        """Return the non-private run of `epochs` epochs on `record_count` records."""
        config = replace(self._private_config, clip=None, noise=0, epochs=epochs)
        if not self.settings.is_preset:
            batch = max(min(record_count // _MIN_TWIN_BATCHES, _MAX_TWIN_BATCH), 1)
            rate = _TWIN_RATE if config.hidden else _LINEAR_TWIN_RATE
            # Fewer steps per epoch need a higher learning rate.
            rate *= max(_BATCHES_PER_EPOCH[1] * batch / record_count, 1) ** 0.5
            config = replace(config, use_adam=True, learning_rate=rate, batch_size=batch)
        end = Checkpoint(
            NON_PRIVATE, NON_PRIVATE, _check_step_count(config.count_steps(record_count)), epochs
        )
        return TrainingRun((end,), config, NETWORKS[self.settings.model], record_count)

    @cached_property
    def _private_config(self) -> TrainingConfig:
        """The private configuration, with 0 for a noise or learning rate that is not chosen yet."""
        settings, network = self.settings, NETWORKS[self.settings.model]
        min_batches, max_batches = _BATCHES_PER_EPOCH
        batch = self.full_size / min(max(round(self.full_size / _BATCH), min_batches), max_batches)
        defaults = {
            "epochs": _EPOCHS,
            "batch_size": batch,
            "learning_rate": 0,
            "final_rate_ratio": _FINAL_RATE,
            "clip": _CLIP,
        }
        chosen: Mapping[str, Any] = network.preset or defaults
        private = TrainingConfig(hidden=network.hidden, use_adam=False, **chosen)
        if (batch := settings.batch_size or private.batch_size) > self.full_size:
            raise InvalidInputError(
                f"The batch size, {batch:,}, is larger than the {self.full_size:,} records that a "
                "model trains on. Lower `batch_size`."
            )
        return replace(
            private,
            hidden=settings.hidden or private.hidden,
            epochs=settings.epochs or private.epochs,
            batch_size=batch,
            learning_rate=settings.learning_rate or private.learning_rate,
            clip=settings.clip or private.clip,
            noise=settings.noise or (0 if settings.epochs else private.noise),
        )

    @property
    def _accountant(self) -> Accountant:
        network, private = NETWORKS[self.settings.model], self._private_config
        return Accountant(
            private.batch_size / self.full_size,
            self.settings.delta,
            PCA_NOISE if network.pca else None,
            2 * (len(private.hidden) + 1) if network.clip_per_tensor else 1,
        )


def create_family_run(name: str, records: Pool) -> TrainingRun:
    """Return the non-private run that trains the reference family `name`."""
    families = FAMILIES if records.class_count else REGRESSION_FAMILIES
    end = Checkpoint(NON_PRIVATE, NON_PRIVATE, 0, 0)
    return TrainingRun((end,), family=_train_full_forest if name == "forest" else families[name])


def _train_full_forest(records: Pool, seed: int) -> Model:
    """Train a forest of the default size, which is larger than the reference family's."""
    forest = estimators.train_forest if records.class_count else regressors.train_forest
    return forest(records, seed, tree_count=_FULL_FOREST_TREES)


def _check_step_count(steps: int) -> int:
    if steps > _MAX_STEPS:
        raise InvalidInputError(
            f"These settings need over {_MAX_STEPS:,} steps per model, which is the limit. Lower "
            "the noise, ε or the epochs, or raise the batch size."
        )
    return steps


def select_twin_epochs(planner: TrainingPlanner, records: Pool, seed: int) -> float:
    """Return at most `planner.twin_epochs`, by the loss on a validation split of `records`."""
    is_validation = np.arange(len(records)) < min(
        _VALIDATION_FRACTION * len(records), _MAX_VALIDATION_SIZE
    )
    training, validation = records.take(~is_validation), records.take(is_validation)
    training_run = planner.plan_twin_run(planner.twin_epochs, len(training))
    [end] = training_run.checkpoints
    fractions = _CHECKPOINT_RATIO ** np.arange(1 - _CHECKPOINT_COUNT, 1)
    checkpoints = tuple(
        replace(end, steps=math.ceil(fraction * end.steps)) for fraction in fractions
    )
    losses: list[float] = []
    for model in replace(training_run, checkpoints=checkpoints).train(training, seed):
        losses.append(_compute_validation_loss(model.predict(validation.x), validation))
        last_good = np.flatnonzero(np.array(losses) <= _LOSS_TOLERANCE * min(losses)).max(initial=0)
        if len(losses) > last_good + _EARLY_STOPPING_CHECKPOINTS:
            break
    return float(min(_ANNEALING_FACTOR * fractions[last_good], 1) * end.epochs)


def _compute_validation_loss(predictions: Floats, records: Pool) -> float:
    if not records.class_count:
        return float(np.abs(predictions[:, 0] - records.y).mean())
    return float(
        -np.log(predictions[np.arange(len(records)), records.y] + _PROBABILITY_FLOOR).mean()
    )
