"""The paper's other experiments, at a reduced size: one factor varied at a time."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from benchmarks import suspects
from benchmarks.cache import cached
from benchmarks.paper.main_tables import apply_method, compute_family_answers
from benchmarks.paper.methods import (
    PaperMethod,
    Scenario,
    create_default_method,
    expand_to_all_classes,
    map_in_parallel,
)
from benchmarks.paper.suspects import FAMILIES, create_estimator, drop_singleton_classes
from benchmarks.public_data import Records
from benchmarks.tables import format_table, publish_results
from mefa_server.methods.paper import PAPER_FAMILIES
from mefa_server.privacy.thieves import truncate_to_top_k

SCENARIOS = {
    "MNIST 14×14": Scenario("mnist14", 2_000, 3),
    "Location-30": Scenario("location30", 1_670, 3),
}
FACTORS: dict[str, tuple[float, ...]] = {
    "Hidden layers": (1, 2, 4),
    "Trees in the forest": (10, 70, 300),
    "Share of the data used": (0.05, 0.25, 0.5, 1),
    "Laplace input noise": (1e-10, 0.1, 1),
    "DP-SGD, ε": (0.2, 8, 320),
    "Top-k": (1, 2, 5),
    "Dropout": (0, 0.3, 0.6),
}
ModelFactory = Callable[[int, int], Any]


def _list_model_factories(factor: str, value: float) -> list[ModelFactory]:
    network = suspects.TorchMLP
    special: dict[str, list[ModelFactory]] = {
        "Hidden layers": [lambda *_, w=w: network([w] * int(value), 30) for w in (64, 256)],
        "Trees in the forest": [lambda *_: RandomForestClassifier(int(value))],
        "DP-SGD, ε": [lambda *_, w=w: network(w, 30, epsilon=value) for w in ([], [64])],
        "Dropout": [lambda *_, w=w: network([w, w], 30, dropout=value) for w in (64, 256)],
    }
    return special.get(factor) or [
        lambda *sizes, f=f: create_estimator(f, 4, *sizes) for f in FAMILIES
    ]


def _train(scenario: Scenario, task: tuple[str, float, int, int]) -> Any:
    factor, value, model, part = task
    records = scenario.part(part)
    if factor == "Share of the data used":
        records = drop_singleton_classes(records.take(slice(int(value * scenario.size))))
    top = records.x.max()
    if factor == "Laplace input noise":  # on values scaled to [-1, 1], and kept in range
        noise = np.random.default_rng(0).laplace(0, value * top / 2, records.x.shape)
        records = Records((records.x + noise).clip(0, top), records.y)
    vectors = suspects.fit(_list_model_factories(factor, value)[model], records, 0)(
        scenario.queried.x
    )
    return expand_to_all_classes(vectors, records, scenario).astype(np.float32)


@cache
def _get_paper_method(scenario: Scenario) -> PaperMethod:
    return PaperMethod(scenario)


def _format_counts(accused: Any) -> str:
    guilty, innocent = np.reshape(accused, (2, -1))
    return f"{guilty.sum()} / {innocent.sum()} of {len(guilty)}"


@cached
def measure_factor(scenario: Scenario, factor: str, value: float) -> list[str]:
    if factor == "Top-k":
        sides = np.concatenate(
            [compute_family_answers(scenario, family) for family in FAMILIES], axis=1
        )
        answers = [truncate_to_top_k(vectors, int(value)) for side in sides for vectors in side]
    else:
        tasks = [
            (factor, value, n, part)
            for part in (0, 2)
            for n in range(len(_list_model_factories(factor, value)))
        ]
        answers = map_in_parallel("", _train, scenario, tasks)
    truth = np.unique(scenario.queried.y, return_inverse=True)[1][scenario.size :]
    accuracy = np.mean(
        [each[scenario.size :].argmax(axis=1) == truth for each in answers[: len(answers) // 2]]
    )
    methods = (_get_paper_method(scenario).accuses, create_default_method(scenario))
    return [f"{accuracy:.2f}", *(_format_counts(list(map(method, answers))) for method in methods)]


@cached
def measure_without_family(scenario: Scenario, family: str) -> list[str]:
    accused = apply_method(scenario, PaperMethod(scenario, without=family).accuses)
    return ["", _format_counts(accused.transpose(1, 0, 2)), ""]


def publish_factors() -> None:
    rows = [
        [
            factor,
            f"{value:g}",
            *(
                cell
                for scenario in SCENARIOS.values()
                for cell in measure_factor(scenario, factor, value)
            ),
        ]
        for factor, values in FACTORS.items()
        for value in values
    ]
    rows += [
        [
            "Reference family left out",
            family,
            *(
                cell
                for scenario in SCENARIOS.values()
                for cell in measure_without_family(scenario, family)
            ),
        ]
        for family in PAPER_FAMILIES
    ]
    columns = [
        f"{title}: {what}"
        for title in SCENARIOS
        for what in ("accuracy", "paper's method", "default")
    ]
    publish_results("paper-factors", format_table(["Factor", "Value", *columns], rows))
