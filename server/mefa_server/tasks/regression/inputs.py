"""Builds the authentication model's inputs from a regressor's answers and the references'."""

import math

import numpy as np

from mefa_server.stats.arrays import Floats, Labels
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.tasks.blend import Blend, apply_arcsinh, standardise_values

ERROR = 0  # the one signal: the prediction less the label
# Stored authentication models were trained on inputs with these terms, so they must not change.
_BASE_VARIANCE = 0.3  # This fraction of the mean variance is added to each record's variance.
_MIN_VARIANCE = 1e-4  # keeps a log or a ratio finite where models all agree


def scale_by_rms_error(statistics: Statistics) -> tuple[Statistics, float]:
    """Return `statistics` in units of the root mean square left-out error, and that unit."""
    unit = math.sqrt(np.square(statistics.get_held_out_mean(ERROR), dtype=np.float64).mean()) or 1.0
    middle, gap, variance = statistics.middle, statistics.gap, statistics.variance
    return Statistics(middle / unit, gap / unit, variance / unit / unit), unit


class RegressionInputs:
    """The inputs for fixed records, invariant to the suspect's units.

    docs/reference/models.md lists them.
    """

    def __init__(self, statistics: Statistics, labels: Labels) -> None:
        errors, self.unit = scale_by_rms_error(statistics)
        self.labels = (labels - labels.mean()) / self.unit
        # This is the label minus the mean left-out prediction.
        self.label_residual = -errors.get_held_out_mean(ERROR).mean(axis=1)
        middle = (errors.middle + self.labels[:, None, None]).astype(np.float32)
        self.mean_prediction = middle[:, ERROR].mean(axis=1)
        self.blend = Blend(Statistics(middle, errors.gap, errors.variance), ERROR)

    def build_inputs(self, signals: Floats) -> Floats:
        fit = self.blend.fit(standardise_values(signals[ERROR] / self.unit + self.labels))
        residual, gap = (
            np.sign(self.label_residual) * values for values in (fit.residual, fit.gap)
        )
        variance = float(fit.variance.mean()) + _MIN_VARIANCE
        return apply_arcsinh(
            [
                *(residual, gap, np.sqrt(fit.variance)),
                residual / np.sqrt(_BASE_VARIANCE + fit.variance / variance),
                residual * gap / (1 + fit.variance),
                *(math.log(fit.relative_residual_std), float(gap.mean()), math.log(variance)),
            ]
        )

    def to_signals(self, predictions: Floats) -> Floats:
        """Return the signals of `predictions` in any units, rescaled to match the references."""
        rescaled = (
            standardise_values(predictions) * (self.mean_prediction.std() or 1)
            + self.mean_prediction.mean()
        )
        return np.asarray((rescaled - self.labels)[None] * self.unit, np.float32)
