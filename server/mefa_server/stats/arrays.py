"""Array type aliases, and the random draws of seeds, rows and halves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Labels = NDArray[Any]  # Class indices, or regression targets.

MAX_POOL_SIZE = 20_000  # Caps a fingerprint's cost. Few audits query more records.


def draw_seed(rng: np.random.Generator) -> int:
    """Draw a seed that is small enough for scikit-learn, XGBoost and torch."""
    return int(rng.integers(2**31))


def draw_pool_rows(is_labelled: Bools, is_control: Bools, rng: np.random.Generator) -> Ints:
    """Draw the table rows of the pool, in an order that is independent of the roles.

    Controls are scarce, so they are subsampled only if they would fill more than half of the pool.
    """
    shuffled = rng.permutation(np.flatnonzero(is_labelled))
    is_shuffled_control = is_control[shuffled]
    max_controls = max(MAX_POOL_SIZE // 2, MAX_POOL_SIZE - int((~is_shuffled_control).sum()))
    controls = shuffled[is_shuffled_control][:max_controls]
    members = shuffled[~is_shuffled_control][: MAX_POOL_SIZE - len(controls)]
    # Shuffle again, since in the first order the truncated role would be concentrated at the front.
    return rng.permutation(np.sort(np.concatenate([controls, members])))


def draw_halves(record_count: int, pair_count: int, rng: np.random.Generator) -> Bools:
    """Draw `pair_count` random splits of the records, as a mask of shape [half, record].

    Halves 2i and 2i + 1 are complements, so each record is in half of them.
    """
    halves = rng.permuted(np.tile(np.arange(record_count) % 2 == 0, (pair_count, 1)), axis=1)
    return np.stack([halves, ~halves], axis=1).reshape(2 * pair_count, record_count)


def sample_one_per_unit(units: Ints, is_eligible: Bools, rng: np.random.Generator) -> Bools:
    """Return a mask that selects one random eligible row of each unit that has any.

    Rows that share a role must count only once.
    """
    shuffled = rng.permutation(np.flatnonzero(is_eligible))
    row_by_unit = np.full(units.max(initial=-1) + 1, -1)
    row_by_unit[units[shuffled]] = shuffled
    is_selected = np.zeros(len(units), bool)
    is_selected[row_by_unit[row_by_unit >= 0]] = True
    return is_selected
