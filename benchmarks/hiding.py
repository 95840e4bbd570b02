"""Partial use, temperature scaling and other disguises, on the zoo's first split."""

from typing import Any

import numpy as np

import mefa
from benchmarks.cache import cached
from benchmarks.suspects import ZOO
from benchmarks.tables import format_count, format_table, publish_results
from benchmarks.thieves import (
    BOOSTED,
    DISGUISES,
    FOREST,
    MLP,
    apply_temperature,
    predict_after_retraining,
)
from benchmarks.zoo import audit_answers, count_queries_to_verdict
from benchmarks.zoo_splits import MEMBER_COUNT, compute_answers

DATA = {"adult": "Adult", "mnist14": "MNIST 14×14"}
SEED = 0
SHARES = (10, 25, 50, 100)
_MEASURING_BUDGET = 4_000
_MEMORISERS = ("Tree, full", FOREST)


def _get_answers(data: str, name: str, percent: int) -> Any:
    if percent == 100:
        return compute_answers(data, SEED, name, True, MEMBER_COUNT)
    vectors = predict_after_retraining(data, SEED, name, f"{percent}%")
    return vectors / vectors.sum(axis=1, keepdims=True)  # float32 naive Bayes can sum to 2


@cached
def measure_partial_use(
    data: str, name: str, percent: int
) -> tuple[float, list[float], float | None]:
    """Queries to a conviction; the share's bounds then and at a fixed budget; its estimate."""
    vectors = _get_answers(data, name, percent)
    first, _ = audit_answers(data, SEED, MEMBER_COUNT, vectors)
    later, _ = audit_answers(
        data, SEED, MEMBER_COUNT, vectors, max_queries=_MEASURING_BUDGET, stop_early=False
    )
    bounds = [
        each.share_lower_bound for each in (first, later) if each.share_lower_bound is not None
    ]
    return count_queries_to_verdict(first), bounds, later.share_estimate


@cached
def list_convictions(data: str, controls: int, temperature: float) -> list[bool]:
    scaled = (apply_temperature(_get_answers(data, name, 100), temperature) for name in ZOO)
    results = (audit_answers(data, SEED, controls, vectors)[0] for vectors in scaled)
    return [bool(np.isfinite(count_queries_to_verdict(result))) for result in results]


@cached
def audit_disguise(data: str, name: str, disguise: str) -> str:
    """Queries to TRAINED or, in brackets, to the difference that gives SUSPECTED."""
    vectors = DISGUISES[disguise](data, SEED, name)
    result, _ = audit_answers(data, SEED, MEMBER_COUNT, vectors, "with refusals")
    if result.verdict is mefa.Verdict.SUSPECTED:
        looks = result.message.result.looks
        query_count = next(k.queries for k in looks if k.difference_p_value <= result.alpha)
        return f"({format_count(query_count)})"
    return format_count(count_queries_to_verdict(result))


def _publish_shares() -> None:
    columns = [(data, percent) for data in DATA for percent in SHARES]
    results = {
        column: {name: measure_partial_use(column[0], name, column[1]) for name in ZOO}
        for column in columns
    }
    rows: list[list[Any]] = [
        [name, *(format_count(results[c][name][0]) for c in columns)] for name in ZOO
    ]
    rows.append(
        [
            "**Convicted of 19**",
            *(sum(np.isfinite(r[0]) for r in results[c].values()) for c in columns),
        ]
    )
    bounds = {c: [bound for r in results[c].values() for bound in r[1]] for c in columns}
    above = (
        f"{sum(bound > c[1] / 100 for bound in bounds[c])} of {len(bounds[c])}" for c in columns
    )
    rows.append(["**Bounds above the true share**", *above])
    for name in _MEMORISERS:
        estimates = (results[c][name][2] for c in columns)
        rows.append(
            [f"**Estimate: {name}**", *("none" if e is None else f"{e:.2f}" for e in estimates)]
        )
    errors = {
        c: [abs(r[2] - c[1] / 100) for r in results[c].values() if r[2] is not None]
        for c in columns
    }
    rows.append(
        [
            "**Estimates within 0.1**",
            *(f"{sum(e <= 0.1 for e in errors[c])} of {len(errors[c])}" for c in columns),
        ]
    )
    publish_results(
        "shares",
        format_table(
            ["Suspect", *(f"{DATA[data]}, {percent}%" for data, percent in columns)], rows
        ),
    )


def _publish_temperatures() -> None:
    rows = []
    for data, controls in (("adult", MEMBER_COUNT), ("adult", 1_000), ("mnist14", MEMBER_COUNT)):
        plain, *scaled = (np.array(list_convictions(data, controls, t)) for t in (1.0, 0.5, 3.0))
        cells = [f"{each.sum()} ({(plain & ~each).sum()} lost)" for each in scaled]
        rows.append([f"{DATA[data]}, {controls:,} controls", plain.sum(), *cells])
    publish_results(
        "temperature", format_table(["Convicted of 19", "Unscaled", "T = 0.5", "T = 3"], rows)
    )


def _publish_disguises() -> None:
    models = {FOREST: "forest", BOOSTED: "XGBoost", MLP: "MLP"}
    columns = [(data, name) for data in DATA for name in models]

    def format_cell(disguise: str, data: str, name: str) -> str:
        applies = name == MLP or not disguise.startswith("Label smoothing")
        return audit_disguise(data, name, disguise) if applies else "n/a"

    rows = [
        [disguise, *(format_cell(disguise, *column) for column in columns)]
        for disguise in DISGUISES
    ]
    publish_results(
        "disguises",
        format_table(["Disguise", *(f"{DATA[d]}, {models[n]}" for d, n in columns)], rows),
    )


if __name__ == "__main__":
    _publish_temperatures()
    _publish_disguises()
    _publish_shares()
