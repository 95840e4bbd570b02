"""The zoo against an owner who has no controls, with innocents stronger than any reference."""

from typing import Any

import numpy as np

from benchmarks import strong_models, suspects
from benchmarks.cache import cached
from benchmarks.hiding import DATA
from benchmarks.tables import format_table, publish_results
from benchmarks.thieves import BOOSTED, FOREST, MLP
from benchmarks.zoo import audit_answers, count_queries_to_verdict
from benchmarks.zoo_splits import MEMBER_COUNT, SUSPECTS, compute_answers, load_split

_SEED = 0
_BUDGET = 1_000
_STRONG_MODELS = ("LR, L2, C=0.5", FOREST, BOOSTED, MLP, "Gaussian naive Bayes")


@cached
def predict_with_strong_innocent(data: str, name: str) -> Any:
    records = load_split(data, _SEED)
    queries = records.take(slice(2 * MEMBER_COUNT)).x
    if name == "CNN":
        return strong_models.train_cnn(records.take(slice(-50_000, None)), 6, _SEED)(queries)
    return suspects.train(name, records.take(slice(MEMBER_COUNT, None)), _SEED)(queries)


@cached
def list_suspected(data: str) -> tuple[list[str], list[str], int]:
    """The guilty and the innocent that are SUSPECTED, and how many innocents there are."""

    def is_suspected(vectors: Any) -> bool:
        result, _ = audit_answers(data, _SEED, 0, vectors, max_queries=_BUDGET)
        return bool(np.isfinite(count_queries_to_verdict(result)))

    flagged = [
        s for s in SUSPECTS if is_suspected(compute_answers(data, _SEED, s.name, s.guilty, s.rows))
    ]
    strong = [*_STRONG_MODELS, *["CNN"] * (data != "adult")]
    false_positives = [s.name for s in flagged if not s.guilty]
    false_positives += [
        name for name in strong if is_suspected(predict_with_strong_innocent(data, name))
    ]
    return (
        [s.name for s in flagged if s.guilty],
        false_positives,
        len(strong) + sum(not s.guilty for s in SUSPECTS),
    )


def main() -> None:
    rows = []
    for data, title in DATA.items():
        guilty, false_positives, innocents = list_suspected(data)
        rows.append(
            [
                title,
                f"{len(guilty)} of 19",
                "; ".join(guilty),
                "; ".join([f"{len(false_positives)} of {innocents}", *false_positives]),
            ]
        )
    publish_results(
        "no-controls",
        format_table(["Data", "Guilty SUSPECTED", "Which", "Innocent SUSPECTED"], rows),
    )


if __name__ == "__main__":
    main()
