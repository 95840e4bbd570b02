"""Fits a suspect's signal as a blend of the reference families', to remove record difficulty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from mefa_server.stats.arrays import Floats
from mefa_server.stats.reference_statistics import Statistics

# Equivalent to this many records, so it stabilises a small look and hardly affects a large one.
_RIDGE_PENALTY = 2.0

_MAX_LEVERAGE = 0.9  # Leaving a record out multiplies its residual by at most 10.

_MIN_DEVIATION = 1e-3  # Prevents division by zero for a constant family or a perfect fit.

# Far more than so few families need, since reaching the limit is an error.
_NNLS_ITERATIONS = 1_000

# Another candidate must have this fraction of the first one's error or less, or noise would choose
# the scale.
_MAX_ERROR_RATIO = 0.9


@dataclass(frozen=True)
class BlendFit:
    """The result of `Blend.fit`. Its arrays are indexed by record.

    `residual`, `gap` and `variance` are scaled by the standard deviation of the residuals.
    """

    residual: Floats
    gap: Floats
    variance: Floats
    relative_residual_std: (
        float  # The residuals' standard deviation, as a fraction of the signal's.
    )
    standardised: Floats
    fitted: Floats  # On the scale of `standardised`.
    leverage: Floats  # From the families only, without the leverage of the mean.

    def get_expected(self, values: Floats) -> Floats:
        """Return the predictions of the `values` that were fitted, in their units.

        Each record is left out of the weights. Left out of the mean too, it would get a prediction
        that falls with its own value.
        """
        influence = self.leverage * self.residual * self.relative_residual_std
        return np.asarray(values.mean() + values.std() * (self.fitted - influence))

    def get_input_columns(self) -> list[Floats | float]:
        """Return the input columns for an authentication model.

        Stored models were trained on these columns, so none of them may change.
        """
        return [
            *(self.residual, self.gap, np.sqrt(self.variance), self.standardised),
            self.residual * self.gap / (1 + self.variance),
            math.log(self.relative_residual_std),
            float(self.gap.sum() / len(self.gap)),
        ]


class Blend:
    """A regression of one signal on the families' signals, for a fixed set of records.

    Everything that is independent of the answers is computed once.
    """

    def __init__(self, statistics: Statistics, signal: int) -> None:
        middle, self._gap, self._variance = (  # Each is [family, record].
            np.ascontiguousarray(part[:, signal].T)
            for part in (statistics.middle, statistics.gap, statistics.variance)
        )
        centred = middle - middle.mean(axis=1, keepdims=True, dtype=np.float64)
        products = centred @ centred.T
        deviation = np.sqrt(products.diagonal() / centred.shape[1]) + _MIN_DEVIATION
        self._system = products + np.diag(_RIDGE_PENALTY * deviation**2)
        self._root = np.linalg.cholesky(self._system).T
        self._whitener = np.linalg.inv(self._root.T)
        self._centred = centred.astype(np.float32)

    def fit(self, values: Floats) -> BlendFit:
        """Fit the standardised `values` to the families' signals by non-negative ridge regression.

        The residuals are leave-one-out (PRESS), using the leverages among the families that have a
        non-zero weight.
        """
        target = values - np.float32(values.sum(dtype=np.float64) / len(values))
        target /= _root_mean_square(target) + 1e-6
        # No weight is negative, so the blend's gap and variance have the same meaning as a
        # family's.
        whitened = self._whitener @ (self._centred @ target)
        weights = scipy.optimize.nnls(self._root, whitened, maxiter=_NNLS_ITERATIONS)[0]
        [active] = weights.nonzero()
        used, inverse = self._centred[active], np.linalg.inv(self._system[active[:, None], active])
        leverage = np.einsum("ij,ij->j", inverse.astype(np.float32) @ used, used)
        weights = weights.astype(np.float32)
        fitted = weights[active] @ used
        # Use leave-one-out residuals, or a small look would fit away its own evidence.
        residual = (target - fitted) / (1 - np.minimum(leverage + 1 / len(values), _MAX_LEVERAGE))
        relative_residual_std = _root_mean_square(residual) + _MIN_DEVIATION
        weights /= relative_residual_std
        gap, variance = weights @ self._gap, weights**2 @ self._variance
        return BlendFit(
            residual / relative_residual_std,
            gap,
            variance,
            relative_residual_std,
            target,
            fitted,
            leverage,
        )


def apply_arcsinh(columns: Sequence[Floats | float]) -> Floats:
    """Stack `columns` into [record, input] and apply arcsinh, which compresses outliers."""
    inputs = np.empty((len(columns), np.size(columns[0])), np.float32)
    for index, column in enumerate(columns):
        inputs[index] = column
    magnitudes = np.abs(inputs)  # NumPy's own arcsinh is vectorised only with AVX-512
    np.copysign(np.log(magnitudes + np.sqrt(magnitudes * magnitudes + 1)), inputs, out=inputs)
    return inputs.T


def _root_mean_square(values: Floats) -> float:
    return math.sqrt(values @ values / len(values))


def choose_rescaling(candidates: Sequence[Floats], blend: Blend, common: Floats) -> Floats:
    """Return the candidate that `blend` fits best.

    `candidates` and `common` are increasing functions of the same answers, and the errors are
    compared on the scale of `common`. The first candidate is chosen unless it is clearly worse.
    """
    order = np.argsort(common)

    def compute_error(values: Floats) -> float:
        fit = blend.fit(standardise_values(values))
        expected = fit.standardised - fit.residual * fit.relative_residual_std
        on_common = np.interp(expected, fit.standardised[order], common[order])
        return float(np.abs(on_common - common).mean())

    errors = np.array([compute_error(candidate) for candidate in candidates])
    errors[0] *= _MAX_ERROR_RATIO
    return candidates[int(errors.argmin())]


def match_quantiles(values: Floats, reference: Floats) -> Floats:
    """Map `values` to the distribution of `reference`, preserving their order and ties."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    quantiles = (counts.cumsum() - counts / 2) / len(values)
    reference_quantiles = (np.arange(reference.size) + 0.5) / reference.size
    return np.asarray(np.interp(quantiles, reference_quantiles, np.sort(reference, None))[inverse])


def compute_rank_correlation(first: Floats, second: Floats) -> float:
    """Return Spearman's correlation of `first` and `second`, or 0 if either is constant."""
    if not (np.ptp(first) and np.ptp(second)):
        return 0.0
    ranks = np.arange(len(first), dtype=np.float64)
    return float(np.corrcoef(match_quantiles(first, ranks), match_quantiles(second, ranks))[0, 1])


def standardise_values(values: Floats) -> Floats:
    """Return `values` with zero mean and unit variance along the first axis, as float32."""
    centred = values - values.mean(axis=0, dtype=np.float64)
    deviation = centred.std(axis=0)
    return np.asarray(centred / np.where(deviation, deviation, 1), np.float32)
