"""Simulates thieves, who train on the members with the defences of MeFA §V-F."""

from dataclasses import dataclass, replace

import numpy as np

from mefa_server.models.pool import Pool, Runner
from mefa_server.privacy.design import DEFAULT_NETWORK, StudySettings
from mefa_server.privacy.planning import TrainingPlanner, TrainingRun
from mefa_server.stats.arrays import Floats, draw_seed
from mefa_server.tasks.classification.inputs import fill_missing_probabilities

UNDEFENDED = "none"
# Each strength costs one training run and one audit, so a defence has only one or two.
_INPUT_NOISES = (0.1, 1.0)  # a mild one, and the paper's strongest
_DROPOUT = 0.5
_L2 = 1e-3  # This applies to the mean loss, whereas `TrainingConfig.l2` applies to the sum.
_TOP_KS = (1, 3)


@dataclass(frozen=True)
class StolenData:
    stolen: Pool
    held_out: Pool
    queries: Floats  # the fingerprint's records, in order


@dataclass(frozen=True)
class _Defence:
    name: str
    training_run: TrainingRun
    input_noise: float = 0.0  # Laplace, on features scaled to [-1, 1]


@dataclass(frozen=True)
class Thief:
    defence: str
    test_accuracy: float
    answers: Floats


def train_thieves(
    stolen_data: StolenData,
    epsilons: tuple[float, ...],
    delta: float,
    rng: np.random.Generator,
    run: Runner,
) -> list[Thief]:
    """Return a thief for each defence, starting with the undefended one.

    Each thief trains the default MLP, whichever model the study evaluates.
    """
    settings = StudySettings(
        epsilons=epsilons, delta=delta, model=DEFAULT_NETWORK, shadow_models=0, attacks=()
    )
    planner = TrainingPlanner(settings, size := len(stolen_data.stolen))
    private = [
        planner.plan_private_run(planner.compute_budget(each), size)
        for each in planner.epsilon_groups
    ]
    undefended = planner.plan_twin_run(planner.twin_epochs, size)
    assert undefended.config
    defences = [
        _Defence(UNDEFENDED, undefended),
        *(_Defence(f"DP-SGD, ε={each.checkpoints[0].epsilon:g}", each) for each in private),
        *(_Defence(f"Laplace input noise, {size:g}", undefended, size) for size in _INPUT_NOISES),
        _Defence(
            f"dropout {_DROPOUT:g}",
            replace(undefended, config=replace(undefended.config, dropout=_DROPOUT)),
        ),
        _Defence(
            f"L2, {_L2:g}",
            replace(undefended, config=replace(undefended.config, l2=_L2 * size)),
        ),
    ]
    thieves = run(
        "training thieves", _train_thief, stolen_data, [(each, draw_seed(rng)) for each in defences]
    )
    for k in (k for k in _TOP_KS if k < stolen_data.stolen.class_count):
        thieves.append(
            replace(
                thieves[0], defence=f"top-{k}", answers=truncate_to_top_k(thieves[0].answers, k)
            )
        )
    return thieves


def truncate_to_top_k(vectors: Floats, k: int) -> Floats:
    """Return `vectors` as an audit reads them when only the `k` most probable classes are shown."""
    shown = vectors.copy()
    np.put_along_axis(shown, np.argsort(-vectors, axis=1)[:, k:], np.nan, axis=1)
    return fill_missing_probabilities(shown).astype(np.float32)


def _train_thief(stolen_data: StolenData, task: tuple[_Defence, int]) -> Thief:
    (defence, seed), stolen = task, stolen_data.stolen
    if defence.input_noise:
        scale = defence.input_noise * np.ptp(stolen.x, axis=0) / 2
        noise = np.random.default_rng(seed).laplace(0, 1, stolen.x.shape).astype(np.float32)
        stolen = replace(stolen, x=stolen.x + scale * noise)
    [model] = defence.training_run.train(stolen, seed)
    accuracy = (
        model.predict(stolen_data.held_out.x).argmax(axis=1) == stolen_data.held_out.y
    ).mean()
    return Thief(defence.name, float(accuracy), model.predict(stolen_data.queries))
