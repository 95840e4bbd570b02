"""Tables I to III, with the score densities, ROC curves and prediction entropies."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.cache import cached
from benchmarks.paper import suspects
from benchmarks.paper.methods import (
    PaperMethod,
    Scenario,
    create_default_method,
    expand_to_all_classes,
    map_in_parallel,
)
from benchmarks.paper.suspects import FAMILIES
from benchmarks.tables import DOCS, format_table, publish_results

SCENARIOS = {
    "Adult": Scenario("adult", 10_000, 10),
    "MNIST": Scenario("mnist", 10_000, 10),
    "Location-30": Scenario("location30", 1_670, 10),
}
# The paper's average precision and recall. Purchase (50) stands beside Location-30.
PRINTED = {
    "Baseline-1": {"Adult": (42.86, 42.86), "MNIST": (57.14, 56.38), "Location-30": (71.43, 71.43)},
    "Baseline-2": {"Adult": (43.06, 77.14), "MNIST": (78.57, 87.14), "Location-30": (92.86, 100)},
    "MeFA, searched threshold": {
        "Adult": (85.7, 100),
        "MNIST": (100, 94.29),
        "Location-30": (100, 100),
    },
}
PRINTED_BY_CLASSES = {2: 85.7, 10: 100, 20: 100, 50: 100, 100: 100}


def _train(scenario: Scenario, task: tuple[str, int, int]) -> Any:
    family, step, part = task
    records = suspects.drop_singleton_classes(scenario.part(part))
    return expand_to_all_classes(
        suspects.compute_answers(family, step, records, scenario.queried.x), records, scenario
    )


@cached
def compute_family_answers(scenario: Scenario, family: str) -> Any:
    """[guilty then innocent, setting, record, class]"""
    steps = range(10) if scenario.settings == 10 else (2, 7)
    tasks = [(family, step, part) for part in (0, 2) for step in steps]
    vectors = map_in_parallel("", _train, scenario, tasks)
    return np.reshape(vectors, (2, len(steps), *vectors[0].shape))


def apply_method(scenario: Scenario, method: Any) -> Any:
    """[family, guilty then innocent, setting]"""
    return np.array(
        [
            [list(map(method, side)) for side in compute_family_answers(scenario, f)]
            for f in FAMILIES
        ]
    )


@cached
def evaluate_methods(scenario: Scenario) -> dict[str, Any]:
    paper = PaperMethod(scenario)
    results = {"Default method": apply_method(scenario, create_default_method(scenario))}
    if paper.is_empty:
        return results
    methods = {
        "Baseline-1": paper.baseline_1,
        "Baseline-2": paper.baseline_2,
        "MeFA, searched threshold": paper.accuses,
        "MeFA, mean threshold": paper.accuses_by_mean_rule,
        "scores": paper.score,
    }
    facts = {"threshold": paper.threshold, "fingerprints": len(paper.chosen.records)}
    return (
        {name: apply_method(scenario, method) for name, method in methods.items()} | results | facts
    )


def compute_precision_and_recall(accused: Any) -> tuple[Any, Any]:
    """In percent, by family. Precision is NaN for a family with no accusation."""
    true_positives, accused_count = accused[:, 0].sum(axis=1), accused.sum(axis=(1, 2))
    return 100 * true_positives / np.where(accused_count, accused_count, np.nan), 100 * accused[
        :, 0
    ].mean(axis=1)


def _format_percent(value: float) -> str:
    return "none" if np.isnan(value) else f"{value:.0f}"


def publish_tables() -> None:
    methods = [*PRINTED, "MeFA, mean threshold", "Default method"]
    for measure, name in enumerate(("precision", "recall")):
        rows = []
        for title, scenario in SCENARIOS.items():
            for method in (method for method in methods if method in evaluate_methods(scenario)):
                values = compute_precision_and_recall(evaluate_methods(scenario)[method])[measure]
                printed = f"{PRINTED[method][title][measure]:.1f}" if method in PRINTED else ""
                rows.append(
                    [
                        title,
                        method,
                        *map(_format_percent, values),
                        f"**{np.nanmean(values):.1f}**",
                        printed,
                    ]
                )
        publish_results(
            f"paper-{name}", format_table(["Data", "Method", *FAMILIES, "Average", "Printed"], rows)
        )


def publish_class_counts() -> None:
    rows = []
    for clusters, printed in PRINTED_BY_CLASSES.items():
        scenario = Scenario("location30", 1_670, 3, clusters)
        results, cells = evaluate_methods(scenario), []
        for method in (*PRINTED, "Default method"):
            both = compute_precision_and_recall(results[method]) if method in results else ()
            cells.append(
                " / ".join(_format_percent(np.nanmean(each)) for each in both) or "no fingerprints"
            )
        rows.append(
            [
                clusters,
                printed,
                *cells,
                " / ".join(f"{e:.2f}" for e in _compute_entropies(scenario).mean(axis=0)),
            ]
        )
    header = [
        "Classes",
        "Printed precision",
        *PRINTED,
        "Default method",
        "Entropy, guilty / innocent",
    ]
    publish_results("paper-classes", format_table(header, rows))


def _compute_entropies(scenario: Scenario) -> Any:
    """[family, guilty then innocent], in nats, on the target records."""
    return apply_method(
        scenario, lambda vectors: entropy(vectors[: scenario.size], axis=1).mean()
    ).mean(axis=2)


def save_figure() -> None:
    chart = Figure((11, 8), layout="constrained")
    grid = chart.subplots(3, len(SCENARIOS))
    for (density, roc, uncertainty), (title, scenario) in zip(
        grid.T, SCENARIOS.items(), strict=True
    ):
        results, indices = evaluate_methods(scenario), np.arange(len(FAMILIES))
        for side, name in enumerate(("guilty", "innocent")):
            uncertainty.bar(
                indices + 0.4 * side - 0.2, _compute_entropies(scenario)[:, side], 0.4, label=name
            )
        uncertainty.set(xticks=indices, xticklabels=FAMILIES, ylabel="prediction entropy")
        if "scores" not in results:
            density.set_title(f"{title}: no fingerprints")
            continue
        scores = results["scores"].transpose(1, 0, 2).reshape(2, -1)
        for side, name in zip(scores, ("guilty", "innocent"), strict=True):
            density.hist(
                side, 25, range=(scores.min(), scores.max()), density=True, alpha=0.6, label=name
            )
        density.axvline(results["threshold"], color="black", linestyle="--", label="threshold")
        density.set(
            title=f"{title}: {results['fingerprints']:,} fingerprints",
            xlabel="inference score",
            ylabel="density",
        )
        density.legend()
        guilty = np.arange(scores.size) < scores.size / 2
        roc.plot(
            *roc_curve(guilty, scores.ravel())[:2],
            label=f"paper's method, AUC {roc_auc_score(guilty, scores.ravel()):.2f}",
        )
        roc.plot(*results["Default method"].mean(axis=(0, 2))[::-1], "o", label="default method")
        roc.set(xlabel="innocents accused", ylabel="guilty found")
        roc.legend(loc="lower right")
    chart.savefig(DOCS / "figures" / "paper-method.png", dpi=80)
