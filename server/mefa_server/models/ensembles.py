"""Trains ensembles of reference models on random halves of a pool and on their complements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mefa_server.models.families import LazyTrainer
from mefa_server.models.model import EXPORT_CHECK_ROWS, Trainer, export_onnx
from mefa_server.models.pool import Pool, Runner
from mefa_server.models.rival_classes import RivalClasses, compute_rival_classes
from mefa_server.stats.arrays import Bools, Floats, Labels, draw_halves, draw_seed

SignalFunction = Callable[[Floats, Labels], Floats]  # predictions and labels to [signal, record]


@dataclass(frozen=True)
class ModelEnsemble:
    """One family's models. Models 2i and 2i + 1 were trained on complementary halves."""

    training_mask: Bools  # [model, record]: whether the model was trained on the record
    signals: Floats  # [model, signal, record]
    rival_classes: Sequence[
        RivalClasses | None
    ]  # by model; None unless there are more than two classes
    onnx: bytes = b""  # the first model, if it was requested and uses no view


@dataclass(frozen=True)
class _TrainingTask:
    trainer: Trainer
    view: str
    compute_signals: SignalFunction
    training_mask: Bools
    seed: int
    should_export: bool


def train_ensembles(
    pool: Pool,
    trainers: Mapping[str, LazyTrainer],
    compute_signals: SignalFunction,
    pairs: int,
    rng: np.random.Generator,
    run: Runner,
    *,
    exported: bool = False,
) -> dict[str, ModelEnsemble]:
    """Train 2 × `pairs` models of each family, and return their signals on the whole pool.

    Args:
        pool: The records to train on and to predict.
        trainers: The trainer of each family, by name.
        compute_signals: The function that converts predictions and labels to signals.
        pairs: The number of complementary pairs of models in each family.
        rng: The source of the splits and the seeds.
        run: The runner that executes the training tasks.
        exported: Whether to export the first model of each family that uses no view.
    """
    # Each family gets its own halves, so that their errors are independent and average out.
    halves = {family: draw_halves(len(pool), pairs, rng) for family in trainers}
    is_trainable = True if pool.excluded_mask is None else ~pool.excluded_mask
    tasks = [
        _TrainingTask(
            trainer,
            trainer.view,
            compute_signals,
            training_mask & is_trainable,
            draw_seed(rng),
            exported and model_index == 0,
        )
        for family, trainer in trainers.items()
        for model_index, training_mask in enumerate(halves[family])
    ]
    results = iter(run("training reference models", _train_model, pool, tasks))
    ensembles = {}
    for family, training_mask in halves.items():
        signals, rival_classes, exports = zip(*(next(results) for _ in training_mask), strict=True)
        ensembles[family] = ModelEnsemble(
            training_mask, np.stack(signals), rival_classes, exports[0]
        )
    return ensembles


def _train_model(pool: Pool, task: _TrainingTask) -> tuple[Floats, RivalClasses | None, bytes]:
    """Train one model, and return its signals, its rival classes and its ONNX export, if any."""
    pool = pool.select_view(task.view)
    model = task.trainer(pool.take(task.training_mask), task.seed)
    predictions = model.predict(pool.x)
    rival_classes = compute_rival_classes(predictions, pool.y) if pool.class_count > 2 else None
    onnx = (
        export_onnx(model, pool.x[:EXPORT_CHECK_ROWS])
        if task.should_export and not task.view
        else b""
    )
    return task.compute_signals(predictions, pool.y), rival_classes, onnx
