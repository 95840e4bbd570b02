"""Audits the suspect zoo through the SDK and a real server, with 10,000 members."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import mefa
from benchmarks.cache import cached
from benchmarks.suspects import ZOO
from benchmarks.tables import format_count, format_table, publish_results
from benchmarks.zoo_splits import (
    MEMBER_COUNT,
    SUSPECTS,
    compute_answers,
    create_replay_suspect,
    get_fingerprint_id,
    get_owner,
    load_split,
)

NEVER = float("inf")
SEEDS = (0, 1, 2)


def _create_top_k(k: int) -> Callable[[Any, Any], Any]:
    return lambda rows, classes: [
        {classes[n]: row[n] for n in np.argsort(-row, kind="stable")[:k]} for row in rows
    ]


FORMS: dict[str, Callable[[Any, Any], Any]] = {
    "vectors": lambda rows, classes: rows,
    "with refusals": lambda rows, classes: [None if np.isnan(row[0]) else row for row in rows],
    "labels": lambda rows, classes: classes[rows.argmax(axis=1)],
    "top-1": _create_top_k(1),
    "top-3": _create_top_k(3),
    "two decimals": lambda rows, classes: rows.round(2),
}


@dataclass(frozen=True)
class Column:
    title: str
    data: str
    controls: int = MEMBER_COUNT
    form: str = "vectors"
    seeds: tuple[int, ...] = SEEDS


MAIN = [
    Column("Adult", "adult"),
    Column("Adult, 1,000 controls", "adult", 1_000),
    Column("Adult, labels only", "adult", form="labels"),
    Column("MNIST 14×14", "mnist14"),
    Column("MNIST 14×14, labels only", "mnist14", form="labels"),
    Column("MNIST 28×28, one split", "mnist", seeds=(0,)),
]
PARTIAL_ANSWERS = [
    Column("Adult, two decimals", "adult", form="two decimals"),
    Column("MNIST 14×14, two decimals", "mnist14", form="two decimals"),
    Column("MNIST 14×14, top-3", "mnist14", form="top-3"),
    Column("MNIST 14×14, top-1", "mnist14", form="top-1"),
]


def run_audit(
    client: mefa.Client, fingerprint: str, suspect: Callable[[Any], Any], **options: Any
) -> tuple[mefa.AuditResult, bool]:
    """The result, and whether the probes had to be turned off to get one."""
    options = {"max_queries": 2 * MEMBER_COUNT, **options}
    try:
        result, stopped = client.audit(fingerprint, suspect, **options), False
    except mefa.RefusedError:
        result, stopped = client.audit(fingerprint, suspect, probes=False, **options), True
    client.delete(result)
    return result, stopped


def count_queries_to_verdict(result: mefa.AuditResult) -> float:
    """Queries to the strongest verdict that the basis allows."""
    bounded = result.basis in (mefa.Basis.SEALED, mefa.Basis.DECLARED)
    expected = mefa.Verdict.TRAINED if bounded else mefa.Verdict.SUSPECTED
    return result.queries if result.verdict is expected else NEVER


def audit_answers(
    data: str, seed: int, controls: int, vectors: Any, form: str = "vectors", **options: Any
) -> tuple[mefa.AuditResult, bool]:
    model, classes = create_replay_suspect(data, seed, vectors), np.unique(load_split(data, seed).y)
    client, fingerprint = get_owner(data, seed, controls), get_fingerprint_id(data, seed, controls)
    return run_audit(client, fingerprint, lambda x: FORMS[form](model(x), classes), **options)


@cached
def audit_zoo(data: str, seed: int, controls: int, form: str) -> list[tuple[float, bool]]:
    outcomes = []
    for suspect in SUSPECTS:
        vectors = compute_answers(data, seed, suspect.name, suspect.guilty, suspect.rows)
        result, stopped = audit_answers(data, seed, controls, vectors, form)
        outcomes.append((count_queries_to_verdict(result), stopped))
    return outcomes


def geometric_mean(values: Any) -> float:
    return float(np.exp(np.log(values).mean()))


def _summarize(column: Column) -> dict[str, str]:
    runs = np.array([audit_zoo(column.data, s, column.controls, column.form) for s in column.seeds])
    guilty, innocent = runs[:, : len(ZOO), 0], runs[:, len(ZOO) :, 0]
    median = np.median(guilty, axis=0)
    cells = {name: format_count(queries) for name, queries in zip(ZOO, median, strict=True)}
    cells["**Convicted of 19, by split**"] = ", ".join(map(str, np.isfinite(guilty).sum(axis=1)))
    cells["**Innocents accused**"] = f"{np.isfinite(innocent).sum()} of {innocent.size}"
    cells["**Audits stopped by the probes**"] = f"{runs[..., 1].sum():.0f} of {runs[..., 1].size}"
    return cells


def main() -> None:
    for name, columns in (("zoo", MAIN), ("zoo-partial-answers", PARTIAL_ANSWERS)):
        summaries = [_summarize(column) for column in columns]
        rows = [[row, *(cells.get(row, "") for cells in summaries)] for row in summaries[0]]
        publish_results(
            name, format_table(["Suspect", *(column.title for column in columns)], rows)
        )


if __name__ == "__main__":
    main()
