"""Audits the zoo on Adult when it answers with a credit score, in place of probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logit

from benchmarks.cache import cached
from benchmarks.suspects import ZOO
from benchmarks.tables import format_table, publish_results
from benchmarks.zoo import SEEDS, count_queries_to_verdict, geometric_mean, run_audit
from benchmarks.zoo_splits import (
    MEMBER_COUNT,
    compute_answers,
    create_replay_suspect,
    get_fingerprint_id,
    get_owner,
)

SCORES: dict[str, Callable[[Any], Any]] = {
    "300 to 850, by probability": lambda p: (850 - 550 * p).round(),
    "300 to 850, by log odds": lambda p: (
        (600 - 40 * logit(p.clip(1e-9, 1 - 1e-9))).clip(300, 850).round()
    ),
    "Percentile": lambda p: (100 * np.searchsorted(np.sort(p), p) / len(p)).round(1),
}


@cached
def audit_scores(seed: int, guilty: bool, form: str | None) -> list[tuple[float, bool]]:
    outcomes, fingerprint = [], get_fingerprint_id("adult", seed, MEMBER_COUNT)
    for name in ZOO:
        probabilities = compute_answers("adult", seed, name, guilty, MEMBER_COUNT)
        suspect = create_replay_suspect(
            "adult", seed, SCORES[form](probabilities[:, 1]) if form else probabilities
        )
        scale = "monotone" if form else "probability"
        result, stopped = run_audit(
            get_owner("adult", seed, MEMBER_COUNT), fingerprint, suspect, scale=scale
        )
        outcomes.append((count_queries_to_verdict(result), stopped))
    return outcomes


def _build_row(form: str | None) -> list[object]:
    plain, guilty, innocent = (
        np.array([audit_scores(seed, *case) for seed in SEEDS])
        for case in ((True, None), (True, form), (False, form))
    )
    score_queries, plain_queries = guilty[..., 0], plain[..., 0]
    both = np.isfinite(score_queries + plain_queries)
    (usual, changed) = np.median([plain_queries, score_queries], axis=1)
    ratios = changed[np.isfinite(usual)] / usual[np.isfinite(usual)]
    return [
        form or "Probabilities",
        ", ".join(map(str, np.isfinite(score_queries).sum(axis=1))),
        f"{geometric_mean(score_queries[both] / plain_queries[both]):.2f}×",
        f"{(ratios <= 2).sum()} of {len(ratios)}",
        f"{np.isfinite(innocent[..., 0]).sum()} of {innocent[..., 0].size}",
        f"{guilty[..., 1].sum() + innocent[..., 1].sum():.0f}",
    ]


def main() -> None:
    header = ["Answers", f"Convicted of {len(ZOO)}", "Queries", "Within twice", "Innocents accused"]
    publish_results(
        "scores",
        format_table([*header, "Stopped by probes"], [_build_row(f) for f in (None, *SCORES)]),
    )


if __name__ == "__main__":
    main()
