"""The training plan and the record assignments of a privacy study."""

from dataclasses import replace

import numpy as np
import pytest

from mefa_server.privacy.design import ATTACKS, StudySettings, draw_design
from mefa_server.privacy.planning import TrainingPlanner, compute_private_pca
from tests.support.tasks import create_label_space

SETTINGS = StudySettings(epsilons=(1.0,), delta=1e-5, model="mlp", shadow_models=4, attacks=ATTACKS)


@pytest.mark.slow
def test_models_of_every_size_have_one_guarantee():
    planner = TrainingPlanner(replace(SETTINGS, batch_size=3), 1_000)
    budget = planner.compute_budget((1.0,))
    for training_run in (planner.plan_private_run(budget, size) for size in (1_000, 270)):
        assert training_run.config.batch_size / training_run.population == pytest.approx(0.003)
        assert (training_run.config.noise, training_run.checkpoints) == (
            budget.noise,
            budget.checkpoints,
        )


@pytest.mark.slow
def test_private_pca_is_noisy_and_finds_the_main_direction():
    x = np.random.default_rng(0).normal(size=(5_000, 20)) * np.r_[5, np.ones(19)]
    first, second = (compute_private_pca(x, 3, 7.0, seed) for seed in (0, 1))
    assert abs(first[0, 0]) > 0.99
    assert not np.allclose(np.abs(first), np.abs(second), atol=0.01)


@pytest.mark.slow
def test_no_model_is_trained_on_what_it_is_tested_on():
    labels = np.arange(400) % 2
    design = draw_design(
        labels, create_label_space("ab", labels), SETTINGS, np.random.default_rng(0)
    )
    target = design.assignments[0]
    full = [design.assignments[n] for n in design.get_indices("full")]
    assert target.training_mask.sum() == 100 == len(target.scored) / 2
    assert not any(
        np.isin(design.assignments[n].trained, target.scored).any()
        for n in design.get_indices("shadow")
    )
    assert (
        np.sum([design.assignments[n].training_mask for n in design.get_indices("half")], axis=0)
        == 2
    ).all()
    assert {len(each.trained) for each in full} == {360}
    assert len(
        {record for each in full for record in each.scored[~each.training_mask]}
    ) == 40 * len(full)
