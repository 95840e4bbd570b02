"""Checks that supplied controls are consistent with a random split that was not filtered later."""

from functools import partial

import numpy as np
from scipy.stats import hypergeom, mannwhitneyu, zscore

from mefa_server.errors import PreconditionError
from mefa_server.models import estimators
from mefa_server.models.families import FAMILIES
from mefa_server.models.pool import Pool, Runner
from mefa_server.stats.arrays import Bools, Floats, draw_halves, draw_seed
from mefa_server.tasks.base import LabelledTask
from mefa_server.tasks.references import train_families

CONTROLS_CHECK_ALPHA = 0.001  # For each check, the probability of refusing a valid split.
# The number of records that cleaning removed is unknown, so doubling counts of the hardest records
# are tried.
_HARDEST_RECORD_COUNTS = (50, 100, 200, 400, 800, 1_600)
# Kinds of model disagree about which records are hard, so several families rank them.
_DIFFICULTY_FAMILIES = ("forest", "shallow_boosting", "lr_l2")
# Trees detect a change in a few columns, and a linear model detects a slight change in many.
_DRIFT_CLASSIFIERS = (
    partial(estimators.train_boosting, rounds=80, max_depth=4, learning_rate=0.1),
    FAMILIES["strong_lr"],
)
_REMEDIATION = (
    "They could get an innocent model accused. Supply controls that were split off at random, "
    "never shared and treated exactly as the members were; or seal the data and share only its "
    "release; or register it with no controls, which allows at most SUSPECTED."
)


def check_controls(
    task: LabelledTask, pool: Pool, is_control: Bools, rng: np.random.Generator, run: Runner
) -> None:
    """Raise PreconditionError if the controls differ from the members more than chance explains."""
    if causes := find_differences(task, pool, is_control, rng, run):
        raise create_controls_error(causes)


def find_differences(
    task: LabelledTask,
    pool: Pool,
    is_control: Bools,
    rng: np.random.Generator,
    run: Runner,
    controls_name: str = "controls",
) -> list[str]:
    """Test for overlap, drift and cleaning, and return a message for each check that fails.

    The cleaning check is skipped if all labels are equal, as they are for unlabelled data.
    `controls_name` is the noun that the messages use for the controls.
    """
    causes = [
        _check_overlap(pool, is_control, rng),
        _check_drift(pool, is_control, rng, run),
        _check_cleaning(task, pool, is_control, rng, run) if np.ptp(pool.y) else "",
    ]
    return [cause.format(controls_name) for cause in causes if cause]


def create_controls_error(causes: list[str]) -> PreconditionError:
    """Return the error that refuses the controls because of `causes`."""
    return PreconditionError(
        " ".join(["The controls are refused.", *causes, _REMEDIATION]), reason="CONTROLS_REFUSED"
    )


def _check_overlap(pool: Pool, is_control: Bools, rng: np.random.Generator) -> str:
    """Run a Monte Carlo permutation test of how many duplicate groups have both roles."""
    keys = np.array([hash((row.tobytes(), y)) for row, y in zip(pool.x, pool.y, strict=True)])
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = sizes[groups] > 1
    groups = groups[repeated]

    def count_mixed_groups(roles: Bools) -> int:
        controls = np.bincount(groups, roles[repeated], len(sizes))
        return int(((controls > 0) & (controls < sizes)).sum())

    observed = count_mixed_groups(is_control)
    # A valid split is more extreme than all these draws with a probability below the level.
    draws = range(int(1 / CONTROLS_CHECK_ALPHA))
    if not observed or any(
        count_mixed_groups(rng.permutation(is_control)) >= observed for _ in draws
    ):
        return ""
    return (
        f"{observed:,} records appear both as members and as {{}}, more than chance "
        "explains (overlap)."
    )


def _check_drift(pool: Pool, is_control: Bools, rng: np.random.Generator, run: Runner) -> str:
    """Run a classifier two-sample test, Bonferroni-corrected for its classifiers and halves."""
    labels = np.eye(pool.class_count)[pool.y] if pool.class_count else zscore(pool.y)[:, None]
    role_pool = Pool(
        np.hstack([pool.x, np.nan_to_num(labels)], dtype=np.float32), is_control.astype(np.int64), 2
    )
    halves = draw_halves(len(pool), 1, rng)
    tasks = [(n, half, draw_seed(rng)) for n in range(len(_DRIFT_CLASSIFIERS)) for half in halves]
    aucs, p_values = np.transpose(
        run("checking for drift", _evaluate_drift_classifier, role_pool, tasks)
    )
    if p_values.min() * len(tasks) > CONTROLS_CHECK_ALPHA:
        return ""
    return (
        "A classifier tells them from the members by the records alone (drift: AUC "
        f"{aucs[p_values.argmin()]:.2f}, where a random split gives 0.5). Splits by date, site "
        "or person do this."
    )


def _evaluate_drift_classifier(role_pool: Pool, task: tuple[int, Bools, int]) -> Floats:
    """Return the held-out AUC for detecting controls, and its one-sided Mann–Whitney p-value."""
    classifier_index, half, seed = task
    held_out = role_pool.take(~half)
    scores = _DRIFT_CLASSIFIERS[classifier_index](role_pool.take(half), seed).predict(held_out.x)[
        :, 1
    ]
    controls, members = scores[held_out.y == 1], scores[held_out.y == 0]
    if not len(controls) or not len(members) or np.ptp(scores) == 0:
        return np.array([0.5, 1.0])  # The AUC of guessing, and no evidence.
    test = mannwhitneyu(controls, members, alternative="greater")
    return np.array([test.statistic / len(controls) / len(members), test.pvalue])


def _check_cleaning(
    task: LabelledTask, pool: Pool, is_control: Bools, rng: np.random.Generator, run: Runner
) -> str:
    """Run two-sided hypergeometric tests of how many of the hardest records are controls.

    The tests are Bonferroni-corrected for the rankings and counts that are tried.
    """
    ensembles = train_families(task, pool, _DIFFICULTY_FAMILIES, 1, rng, run)
    ease = [
        (task.compute_answer_quality(ensemble.signals) * ~ensemble.training_mask).sum(axis=0)
        for ensemble in ensembles
    ]
    sizes = np.array(
        [size for size in _HARDEST_RECORD_COUNTS if size <= len(pool) / 2] or [len(pool) // 2]
    )
    rankings = np.argsort([*ease, np.mean(ease, axis=0)], axis=1, kind="stable")
    counts = is_control[rankings].cumsum(axis=1)[:, sizes - 1]
    null = hypergeom(len(pool), is_control.sum(), sizes)
    p_values = 2 * np.minimum(null.sf(counts - 1), null.cdf(counts))
    if p_values.min() * p_values.size > CONTROLS_CHECK_ALPHA:
        return ""
    ranking, size = np.unravel_index(p_values.argmin(), p_values.shape)
    return (
        f"Of the {sizes[size]:,} hardest records, {counts[ranking, size]:,} are {{}}, where a "
        f"random split gives about {null.mean()[size]:.0f} (cleaning). One side may have "
        "been cleaned or filtered since the split."
    )
