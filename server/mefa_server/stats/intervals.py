"""Point estimates with 95% confidence intervals."""

from dataclasses import dataclass

import numpy as np
import scipy

from mefa_server.stats.arrays import Bools, Floats

INTERVAL_ALPHA = 0.05  # upper bound on the probability that an interval excludes the true value

RESAMPLE_COUNT = 400  # This leaves ten draws beyond each limit of an interval.


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def estimate_success_rate(successes: Bools) -> Estimate:
    """Return the fraction of `successes` that are true, with its Clopper–Pearson interval."""
    return estimate_proportion(int(successes.sum()), len(successes), INTERVAL_ALPHA)


def estimate_proportion(successes: int, trials: int, alpha: float) -> Estimate:
    """Return `successes` / `trials`, or 0 with no trials, and its Clopper–Pearson interval."""
    return Estimate(
        successes / trials if trials else 0.0,
        compute_lower_limit(successes, trials, alpha / 2),
        compute_upper_limit(successes, trials, alpha / 2),
    )


def compute_lower_limit(successes: int, trials: int, tail: float) -> float:
    """Return the Clopper–Pearson limit that exceeds the true rate with probability `tail`."""
    if not successes:
        return 0.0
    return float(scipy.special.betaincinv(successes, trials - successes + 1, tail))


def compute_upper_limit(successes: int, trials: int, tail: float) -> float:
    """Return the Clopper–Pearson limit that is below the true rate with probability `tail`."""
    return 1 - compute_lower_limit(trials - successes, trials, tail)


def estimate_from_draws(value: float, draws: Floats) -> Estimate:
    """Return `value` with the percentile interval of `draws`, widened to contain `value`."""
    low, high = np.quantile(draws, [INTERVAL_ALPHA / 2, 1 - INTERVAL_ALPHA / 2])
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))
