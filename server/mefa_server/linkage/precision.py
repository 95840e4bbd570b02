"""Infers the precision to which a column's numbers were rounded, and rounds others likewise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mefa_server.stats.arrays import Floats

_MIN_DECIMALS, _MAX_DECIMALS = -6, 8
_MAX_DIGITS = 7  # Cell codes ignore any further significant digits.
_MAX_MAGNITUDE = 1e15  # Larger numbers are ids, which float64 may not represent.
_MIN_DISTINCT_VALUES = 10  # Fewer can all end in zeros by chance.
_SAMPLE_SIZE = 256

# A function of values and a power of ten, which returns their product as whole numbers.
type TieRule = Callable[[Floats, Floats], Floats]

TIE_RULES: tuple[TieRule, ...] = (
    # To even, as in NumPy and pandas.
    lambda values, scale: np.rint(values * scale),
    # Away from zero, as in spreadsheets and SQL.
    lambda values, scale: np.trunc(values * scale * (1 + 1e-15) + np.copysign(0.5, values)),
    # By the exact binary value, as in printf.
    lambda values, scale: np.rint(values.astype(np.longdouble) * scale).astype(np.float64),
)


@dataclass(frozen=True)
class Precision:
    """The maximum number of decimals, which may be negative, and of significant digits."""

    decimals: int
    digits: int | None = None

    def get_decimals(self, values: Floats) -> Floats:
        """Return the number of decimals that each of `values` keeps."""
        if self.digits is None:
            return np.asarray(float(self.decimals))
        with np.errstate(divide="ignore", invalid="ignore"):
            exponents = np.floor(np.log10(np.abs(values)))
        return np.asarray(np.fmin(self.decimals, (self.digits - 1 - exponents).clip(-300)))

    def round_values(self, values: Floats, tie_rule: TieRule = TIE_RULES[0]) -> Floats:
        """Return `values` rounded to this precision."""
        decimals = self.get_decimals(values)
        # Negative powers of ten are inexact, so only positive ones are used.
        multiplier, divisor = 10 ** decimals.clip(min=0), 10 ** -decimals.clip(max=0)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(tie_rule(values / divisor, multiplier) * divisor / multiplier)


def infer_precision(values: Floats, relative_tolerance: float) -> Precision | None:
    """Return the lowest precision that represents all `values`, or None if they are unrounded."""
    distinct = np.unique(values[np.isfinite(values)])
    if not len(distinct) or np.abs(distinct).max() >= _MAX_MAGNITUDE:
        return None

    def is_sufficient(precision: Precision) -> bool:
        return all(
            np.allclose(precision.round_values(each), each, relative_tolerance, 0)
            for each in (distinct[:: len(distinct) // _SAMPLE_SIZE + 1], distinct)
        )

    is_varied = len(distinct) >= _MIN_DISTINCT_VALUES
    candidates = (Precision(n) for n in range(_MIN_DECIMALS * is_varied, _MAX_DECIMALS + 1))
    fixed = next(filter(is_sufficient, candidates), None)
    decimals = fixed.decimals if fixed else 2 * _MAX_DECIMALS
    candidates = (Precision(decimals, n) for n in range(1, _MAX_DIGITS * is_varied + 1))
    floating = next(filter(is_sufficient, candidates), None)
    return floating if floating and floating.get_decimals(distinct).min() < decimals else fixed
