"""The usual baseline: a Welch test on random members and controls, at the same looks and alpha."""

import warnings
from typing import Any

import numpy as np
from scipy.stats import ttest_ind

from mefa_server.stats.query_order import order_queries
from mefa_server.stats.tail import DEFAULT_ALPHA

_DRAWS = 9  # of the random records, whose median counts


def count_welch_queries(scores: Any, is_control: Any, rng: np.random.Generator) -> float:
    """Queries to a conviction, where members should score higher. Infinite for never."""
    return float(np.median([_run_once(scores, is_control, rng) for _ in range(_DRAWS)]))


def _run_once(scores: Any, is_control: Any, rng: np.random.Generator) -> float:
    members, controls = (rng.permutation(scores[side]) for side in (~is_control, is_control))
    indices = np.arange(len(scores))
    looks = order_queries(indices, indices[:0], indices).looks
    for size in looks.tolist():
        # Half of each, and then more members once the controls have run out.
        withheld = min(size // 2, len(controls))
        with warnings.catch_warnings(action="ignore"):  # about a memoriser's constant loss
            test = ttest_ind(
                members[: size - withheld],
                controls[:withheld],
                equal_var=False,
                alternative="greater",
            )
        if test.pvalue * len(looks) <= DEFAULT_ALPHA:
            return float(size)
    return float("inf")
