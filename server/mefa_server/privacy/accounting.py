"""Computes upper bounds on ε by privacy accounting, and lower bounds by canary auditing.

The upper bound is the tighter of Opacus's PRV and Rényi bounds. Its third accountant relies on the
central limit theorem and can underestimate ε, so it is not used. Every search returns a value that
stays within the budget. A lower bound comes from one training run, whose canaries were included at
random.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from opacus.accountants.analysis import prv, rdp
from scipy.optimize import brentq
from scipy.special import expit, log_ndtr, ndtr, ndtri
from scipy.stats import binom

from mefa_server.errors import InvalidInputError
from mefa_server.stats.arrays import Bools, Floats

# ε is minimised over these Rényi orders. A large budget needs low orders, and a small budget needs
# high ones.
_INTEGER_ORDERS = (*range(2, 13), 14, 16, 18, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256, 512)
# Fractional orders take far longer to evaluate.
_ORDERS = (1.1, 1.25, 1.5, 1.75, 2.5, 3.5, 4.5, *_INTEGER_ORDERS)
# Opacus's PRV accountant adds both errors to its result, so that is an upper bound.
_EPSILON_ERROR, _DELTA_ERROR = 0.01, 0.001  # Both are relative errors.
# Beyond these limits the PRV accountant is slow, or the rounding error of its Fourier transforms
# could exceed δ.
_MAX_GRID_POINTS, _MIN_DELTA, _MAX_LOSS = 2**21, 1e-10, 200
_LOSS_MARGIN = 3  # as in remark 5.6 of Gopi, Lee and Wutschitz (2021)
# These limits of the two searches lie far beyond any useful training.
_MAX_STEPS = 2**31
_NOISE_RANGE = (0.05, 10_000.0)
_MAX_UNUSED_BUDGET_FRACTION = (
    0.02  # This is the fraction of a budget that a search may leave unspent.
)
_MIN_BRACKET = 1e-6  # A search ends at this bracket width, on a logarithmic scale.

_Mechanism = tuple[float, float, int]  # sampling rate, noise multiplier and steps

_AUDIT_ALPHA = 0.05  # results state a bound with 95% confidence
# Guessing only the most confident canaries is more accurate, and guessing all gives more trials.
# The better choice is not known in advance, so each fraction is tried with its part of the error
# probability.
_GUESS_FRACTIONS, _GAUSSIAN_GUESS_FRACTIONS = (0.1, 0.4, 1.0), (0.06, 0.15, 0.4)
_MAX_ROOT = 30  # This limit of a search is far above any ε that canaries can prove.
_ROOT_TOLERANCE = 1e-4  # the absolute tolerance of Brent's method


@dataclass(frozen=True)
class Accountant:
    """Computes the ε of DP-SGD at a fixed sampling rate and δ."""

    rate: float  # the probability that a record is in a batch
    delta: float
    pca_noise: float | None = None  # DP-PCA is one more Gaussian mechanism, on all the records
    clipped_parts: int = 1  # Clipping parts of a gradient separately increases its norm.

    @cache  # noqa: B019 - it is a few numbers, and a job's process is brief
    def get_epsilon(self, noise: float, steps: int) -> float:
        """Return the ε that `steps` steps with the noise multiplier `noise` spend at `delta`."""
        mechanisms = [(self.rate, noise / math.sqrt(self.clipped_parts), steps)]
        mechanisms += [(1.0, self.pca_noise, 1)] if self.pca_noise else []
        # The warning is about an optimal order at the end of the range, which still gives a valid
        # bound.
        with warnings.catch_warnings(action="ignore"):
            loose = _compute_rdp_epsilon(mechanisms, self.delta)
            tight = _compute_prv_epsilon(mechanisms, self.delta, _EPSILON_ERROR * loose)
            return tight if tight < loose else _compute_rdp_epsilon(mechanisms, self.delta, _ORDERS)

    def get_max_steps(self, epsilon: float, noise: float, max_steps: int = _MAX_STEPS) -> int:
        """Return a step count, at most `max_steps`, that spends no more than `epsilon`.

        If possible, the result leaves at most 2% of `epsilon` unspent.

        Raises:
            InvalidInputError: One step at `noise` already exceeds `epsilon`.
        """
        if (spent := self.get_epsilon(noise, 1)) > epsilon:
            raise InvalidInputError(
                f"At noise {noise:g}, one step already spends ε = {spent:.3g}, more than "
                f"{epsilon:g}. Raise the noise or ε, or lower the batch size."
            )
        guess = (epsilon / spent) ** 2 if spent else max_steps
        return int(
            _search_within_budget(
                lambda steps: self.get_epsilon(noise, int(steps)), epsilon, guess, 1, max_steps
            )
        )

    def get_noise_multiplier(self, epsilon: float, steps: int) -> float:
        """Return a noise multiplier at which `steps` steps spend no more than `epsilon`.

        If possible, the result leaves at most 2% of `epsilon` unspent.

        Raises:
            InvalidInputError: Even the largest multiplier in `_NOISE_RANGE` exceeds `epsilon`.
        """
        min_noise, max_noise = _NOISE_RANGE
        # The initial guess treats all steps as one Gaussian mechanism, and solves for its
        # signal-to-noise ratio.
        tail = math.sqrt(2 * math.log(1 / self.delta))
        signal = math.sqrt(tail**2 + 2 * epsilon) - tail
        guess = signal / (self.rate * math.sqrt(steps * self.clipped_parts))
        inverse_noise = _search_within_budget(
            lambda x: self.get_epsilon(1 / x, steps), epsilon, guess, 1 / max_noise, 1 / min_noise
        )
        if (
            spent := self.get_epsilon(max_noise, steps) if inverse_noise == 1 / max_noise else 0
        ) > epsilon:
            raise InvalidInputError(
                f"No noise brings these settings below ε = {spent:.3g}. Ask for a larger ε or δ."
            )
        return 1 / inverse_noise


def _search_within_budget(
    get_spent: Callable[[float], float],
    epsilon: float,
    guess: float,
    minimum: float,
    maximum: float,
) -> float:
    """Return the largest value tried at which `get_spent` is within `epsilon`, or `minimum`.

    `get_spent` must be increasing. The search takes secant steps on logarithmic scales, and bisects
    its bracket when a step would leave it.
    """
    log_low, log_high, best = math.log(minimum), math.log(maximum) + _MIN_BRACKET, minimum
    value, slope, previous = min(max(guess, minimum), maximum), 1.0, None
    while log_high - log_low > _MIN_BRACKET:
        spent_fraction, log_value = get_spent(value) / epsilon, math.log(value)
        if spent_fraction > 1:
            log_high = log_value
        elif spent_fraction >= 1 - _MAX_UNUSED_BUDGET_FRACTION or value == maximum:
            return value
        else:
            log_low, best = log_value, value
        log_error = math.log(
            max(spent_fraction, _MIN_BRACKET) / (1 - _MAX_UNUSED_BUDGET_FRACTION / 2)
        )
        slope = (log_error - previous[1]) / (log_value - previous[0]) if previous else slope
        previous = (log_value, log_error)
        proposal = log_value - log_error / slope if slope > 0 else log_high
        if proposal > math.log(maximum) and log_high > math.log(maximum):
            value = maximum
        else:
            value = math.exp(
                proposal if log_low < proposal < log_high else (log_low + log_high) / 2
            )
    return best


@cache
def _compute_rdp(rate: float, noise: float, orders: tuple[float, ...]) -> Floats:
    """Return one step's Rényi divergence at each order, for the Poisson-sampled Gaussian."""
    return np.asarray(rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders))


def _compute_rdp_epsilon(
    mechanisms: list[_Mechanism], delta: float, orders: tuple[float, ...] = _INTEGER_ORDERS
) -> float:
    """Return ε by summing Rényi divergences over the steps (Mironov, 2017)."""
    spent = sum(steps * _compute_rdp(rate, noise, orders) for rate, noise, steps in mechanisms)
    return max(float(rdp.get_privacy_spent(orders=orders, rdp=spent, delta=delta)[0]), 0)


def _compute_prv_epsilon(mechanisms: list[_Mechanism], delta: float, error: float) -> float:
    """Return ε by numerical composition (Gopi, Lee and Wutschitz, 2021), or infinity on failure.

    The grid is that of `PRVAccountant`, which is not called because it takes far longer to size it.
    """
    delta_error, total_steps = _DELTA_ERROR * delta, sum(steps for *_, steps in mechanisms)
    max_loss = _LOSS_MARGIN + max(
        _compute_rdp_epsilon(mechanisms, delta_error / 4),
        *(
            _compute_rdp_epsilon([(rate, noise, 1)], delta_error / (8 * total_steps))
            for rate, noise, _ in mechanisms
        ),
    )
    mesh = error / math.sqrt(total_steps * math.log(12 / delta_error) / 2)
    if delta < _MIN_DELTA or max_loss > _MAX_LOSS or 2 * max_loss > mesh * _MAX_GRID_POINTS:
        return math.inf
    try:
        grid = prv.Domain.create_aligned(-max_loss, max_loss, mesh)
        losses = (prv.PoissonSubsampledGaussianPRV(rate, noise) for rate, noise, _ in mechanisms)
        truncated = (
            prv.TruncatedPrivacyRandomVariable(loss, grid.t_min, grid.t_max) for loss in losses
        )
        composed = prv.compose_heterogeneous(
            [prv.discretize(loss, grid) for loss in truncated], [steps for *_, steps in mechanisms]
        )
        upper = float(composed.compute_epsilon(delta, delta_error, error)[-1])
    except ValueError, RuntimeError:  # Opacus's numerical accuracy checks failed.
        return math.inf
    return upper if upper > 0 else math.inf


@dataclass(frozen=True)
class EpsilonLowerBound:
    """A lower bound on ε that holds with 95% confidence."""

    value: float
    max_provable: float  # the largest bound that these canaries could have proved


def audit_epsilon(
    scores: Floats, included: Bools, delta: float, *, is_gaussian: bool = False
) -> EpsilonLowerBound:
    """Return the lower bound on ε that `scores` prove, and the bound that perfect scores would.

    Args:
        scores: An attack's score for each canary, higher if it was more likely trained on.
        included: Which canaries were trained on, each with probability 1/2.
        delta: The δ at which ε is bounded.
        is_gaussian: Whether the training noise is known to be Gaussian.
    """
    bound = compute_gaussian_lower_bound if is_gaussian else compute_epsilon_lower_bound
    return EpsilonLowerBound(
        *(bound(each, included, delta) for each in (scores, included.astype(float)))
    )


def compute_epsilon_lower_bound(scores: Floats, included: Bools, delta: float) -> float:
    """Return an ε below which the training is not (ε, `delta`)-private, with 95% confidence."""

    def compute_bound(correct: int, guesses: int) -> float:
        level = _AUDIT_ALPHA / len(_GUESS_FRACTIONS)
        return _find_root(
            lambda e: level - compute_canary_p_value(correct, guesses, len(scores), e, delta)
        )

    return max(
        (compute_bound(*counts) for counts in _count_guesses(scores, included, _GUESS_FRACTIONS)),
        default=0.0,
    )


def compute_gaussian_lower_bound(scores: Floats, included: Bools, delta: float) -> float:
    """Return a tighter lower bound on ε, which is valid only for training with Gaussian noise."""
    level = _AUDIT_ALPHA / len(_GAUSSIAN_GUESS_FRACTIONS)
    counts = _count_guesses(scores, included, _GAUSSIAN_GUESS_FRACTIONS)
    return max(
        (compute_gaussian_epsilon(*each, len(scores), delta, level) for each in counts), default=0.0
    )


def compute_canary_p_value(
    correct: int, guesses: int, canaries: int, epsilon: float, delta: float
) -> float:
    """Bound the probability of `correct` or more correct guesses under (ε, δ)-private training.

    With δ = 0 no attack beats randomised response, which is correct with probability e^ε / (1 +
    e^ε), so the bound is a binomial tail. δ adds 2 × `canaries` × δ times the steepest mean slope
    of that tail below `correct` (Steinke, Nasr and Jagielski, 2023).
    """
    at_least = binom.sf(np.arange(correct, -1, -1) - 1, guesses, expit(epsilon))
    slope = ((at_least[1:] - at_least[0]) / np.arange(1, correct + 1)).max(initial=0)
    return float(at_least[0] + 2 * canaries * delta * slope)


def compute_gaussian_epsilon(
    correct: int, guesses: int, canaries: int, delta: float, level: float
) -> float:
    """Return the ε at `delta` of the least private Gaussian mechanism that the guesses rule out.

    This is the f-DP audit of Mahloujifar, Melis and Chaudhuri (2024). Suppose that the attack does
    this well with probability `level`. The trade-off curve then implies a minimum probability for
    each lower count, and the mechanism is rejected if these exceed the total probability.
    """

    def compute_excess_probability(shift: float) -> float:
        # These are the probabilities that one canary is guessed correctly or incorrectly, with at
        # least `count` correct guesses.
        hit, miss = level * correct / canaries, level * (guesses - correct) / canaries
        for count in reversed(range(correct)):
            forced = float(ndtr(ndtri(hit) - shift)) - miss
            if forced <= 0:
                break
            hit, miss = min(hit + forced * count / (guesses - count), 1), miss + forced
        return hit + miss - guesses / canaries

    if not (shift := _find_root(compute_excess_probability)):
        return 0.0

    def compute_delta(epsilon: float) -> float:
        """Return the δ of a Gaussian mechanism with means `shift` apart (Balle and Wang, 2018)."""
        edge = shift / 2 - epsilon / shift
        return float(ndtr(edge) - math.exp(epsilon + log_ndtr(edge - shift)))

    return _find_root(lambda epsilon: compute_delta(epsilon) - delta)


def _count_guesses(
    scores: Floats, included: Bools, fractions: tuple[float, ...]
) -> Iterator[tuple[int, int]]:
    """Yield the number of correct guesses and of all guesses, for each of `fractions`.

    The highest scores are guessed to be included, and equally many of the lowest to be excluded.
    """
    ranked = included[np.argsort(scores, kind="stable")]
    for count_per_side in filter(None, (int(fraction * len(ranked) / 2) for fraction in fractions)):
        yield (
            int(ranked[-count_per_side:].sum() + (~ranked[:count_per_side]).sum()),
            2 * count_per_side,
        )


def _find_root(function: Callable[[float], float]) -> float:
    """Return the root of the decreasing `function` by Brent's method, or 0 if none is positive.

    The tolerance is subtracted from the root, so that the result is never too high.
    """
    if function(0) <= 0:
        return 0.0
    if function(_MAX_ROOT) > 0:
        return _MAX_ROOT
    return max(float(brentq(function, 0, _MAX_ROOT, xtol=_ROOT_TOLERANCE)) - _ROOT_TOLERANCE, 0.0)
