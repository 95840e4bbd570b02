"""Forecasts how soon each family would be caught, by auditing a simulated suspect of it.

The suspect is a new model that trains on four fifths of a simulated release. It is scored without
its own family, since a real suspect never has a reference model's settings and preprocessing.
"""

from dataclasses import dataclass

import numpy as np

from mefa_server.methods.calibrated.sequential import CalibratedTest
from mefa_server.models.inference import OnnxModel
from mefa_server.models.pool import Pool, Runner
from mefa_server.stats.arrays import Bools, Floats, Ints, draw_seed
from mefa_server.stats.lineup import draw_lineup, rank_erased_first, rank_queries
from mefa_server.stats.looks import Answers
from mefa_server.stats.query_order import QueryPlan, mix_easy_records
from mefa_server.stats.tail import DEFAULT_ALPHA
from mefa_server.tasks.references import References, choose_probe_records

_TRIAL_COUNT = 3  # The smallest number whose median ignores one outlier.
# The fraction of the release used in training. The suspect keeps the rest for validation.
_TRAINING_SHARE = 0.8


@dataclass(frozen=True)
class ForecastInputs:
    """A fingerprint without its roles. `is_missing` and `is_unknown` are as in `QueryPlan`."""

    references: References
    pool: Pool
    controls: int
    cohorts: Ints
    is_missing: Bools
    is_unknown: Bools
    is_erased: Bools | None
    is_candidate: Bools  # Whether the record could have been a control.


def forecast_query_counts(
    inputs: ForecastInputs, rng: np.random.Generator, run: Runner
) -> list[Floats]:
    """Return, for each family, the median number of queries needed with each answer form.

    The number is infinite if the simulated suspect is never detected.
    """
    tasks = [(family, draw_seed(rng)) for family in range(len(inputs.references.families))]
    return run("forecasting", _forecast_family, inputs, tasks)


def _forecast_family(inputs: ForecastInputs, family_task: tuple[int, int]) -> Floats:
    family, rng = family_task[0], np.random.default_rng(family_task[1])
    references, labels = inputs.references, inputs.pool.y
    task = references.held_out.task
    untrained, predictions = _train_suspect(inputs, references.families[family], rng)
    statistics = references.held_out.exclude_pair(family, 0, whole_family=True)
    authenticators = [OnnxModel(model) for model in references.authenticators]
    scorer = task.create_trained_scorer(statistics, labels, authenticators, references.rivals)
    exposure = rank_erased_first(task.compute_exposure(statistics), inputs.is_erased)
    strata = task.build_strata(statistics, labels)
    trials: dict[bool, list[float]] = {form: [] for form in task.forms}
    for _ in range(_TRIAL_COUNT):
        # Two equal trials determine the median, and trials that never convict are the slowest.
        forms = [form for form, counts in trials.items() if len(set(counts)) == len(counts)]
        if not forms:
            break
        controls = rng.permutation(untrained[inputs.is_candidate[untrained]])[: inputs.controls]
        is_control = np.isin(np.arange(len(labels)), controls)
        lineup = draw_lineup(np.flatnonzero(inputs.is_candidate & ~is_control), controls, rng)
        probes = choose_probe_records(task, references.statistics, lineup, labels)
        ranked = rank_queries(lineup, probes, exposure, inputs.cohorts, labels)
        order = mix_easy_records(ranked, strata, inputs.cohorts)
        test = CalibratedTest(
            plan=QueryPlan(order, inputs.cohorts, inputs.is_missing, inputs.is_unknown),
            labels=labels,
            scorer=scorer,
            is_control=is_control,
            control_share=len(controls) / len(lineup),
            alpha=DEFAULT_ALPHA,
        )
        for form in forms:
            answers = task.build_answers(predictions[test.order.records], form)
            trials[form].append(_count_needed_queries(test, answers))
    return np.array([np.median(query_counts) for query_counts in trials.values()])


def _train_suspect(
    inputs: ForecastInputs, family: str, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Return the pool records that the suspect did not train on, and its predictions for all."""
    trainer = inputs.references.held_out.task.families[family]
    pool = inputs.pool.select_view(trainer.view)
    training_size = round(_TRAINING_SHARE * (len(pool) - inputs.controls))
    # Enough candidates to be the controls are moved to the end, which is not trained on.
    shuffled = rng.permutation(len(pool))
    reserved = shuffled[inputs.is_candidate[shuffled]][::-1][: inputs.controls]
    shuffled = shuffled[np.argsort(np.isin(shuffled, reserved), kind="stable")]
    trained, untrained = np.split(shuffled, [training_size])
    return untrained, trainer(pool.take(trained), draw_seed(rng)).predict(pool.x)


def _count_needed_queries(test: CalibratedTest, answers: Answers) -> float:
    for look in test.iterate_looks(answers, len(test.order.records)):
        if (result := look.result) and (
            result.is_suspicious if result.p_value is None else result.p_value <= DEFAULT_ALPHA
        ):
            return float(look.queries)
    return np.inf
