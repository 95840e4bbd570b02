"""Label dependence: the condition that separates training from a label-blind policy.

On a hard record, a blunted or shifted answer beats an honest model's. The permutation test alone
would therefore convict a vendor that only treats listed records differently.

An answer follows two things: what models predict from the record's features, and the record's own
label. A policy that cannot see labels transforms the answer as a whole, so it scales both slopes
alike, and their ratio stays the same. Training raises the slope on the label alone. The condition
is therefore a test that this ratio is higher for the records that the suspect was given.
A lookup table has no ratio, since its answers follow no model. It is tested on the label alone.

An added condition cannot weaken the exact bound, and docs/benchmarks measures how well it works.
"""

from typing import NamedTuple

import numpy as np

from mefa_server.stats.arrays import Bools, Floats
from mefa_server.tasks.scoring import AnswerTerms

MIN_LABEL_EFFECT_Z = 3.0  # A lower value convicts sooner, but convicts more label-blind policies.
_MIN_ROLE_SIZE = 4  # Fewer records leave no degree of freedom for a slope's variance.
_MIN_SPLINE_SIZE = 30  # With fewer records in a role, a spline would fit the labels themselves.
# The limit on the withheld records' label slope, as a fraction of the included records'.
_MAX_LOOKUP_SLOPE_SHARE = 0.4
_MAX_LEVERAGE = 0.95
_MIN_SINGULAR_VALUE = 1e-4  # Answers are float32 values with a magnitude of about 1.
_EPSILON = 1e-9


class _Fit(NamedTuple):
    """One role's slopes. A variance is `error variance / spread`."""

    label_slope: float
    label_spread: float
    robust_label_variance: float
    expected_slope: float
    expected_spread: float
    squared_error: float
    degrees_of_freedom: int

    @property
    def error_variance(self) -> float:
        return self.squared_error / self.degrees_of_freedom


def is_label_dependent(terms: AnswerTerms, is_included: Bools, is_memorised: bool) -> bool:
    """Return whether the answers follow the labels more for `is_included` than for the rest.

    `is_memorised` is true if the included records' answers are better than a model could guess.
    """
    if np.bincount(is_included, minlength=2).min() < _MIN_ROLE_SIZE:
        return False
    fits = _fit_roles(terms, terms.expected - _find_origin(terms, ~is_included), is_included)
    return _compare_slope_ratios(*fits) > MIN_LABEL_EFFECT_Z or (
        is_memorised and _is_lookup(terms, is_included)
    )


def _is_lookup(terms: AnswerTerms, is_included: Bools) -> bool:
    """Return whether the withheld records' label slope is a small fraction of the others'.

    Here the slope includes the part that the expected answers have.
    """
    (expected,), _ = _partial_out(terms.label[:, None], terms.expected.astype(np.float64))
    included, withheld = _fit_roles(terms, expected, is_included)
    variances = _get_label_variances(included, withheld)
    slope = included.label_slope
    return bool(
        slope > MIN_LABEL_EFFECT_Z * np.sqrt(variances[0])
        and slope - withheld.label_slope > MIN_LABEL_EFFECT_Z * np.sqrt(sum(variances))
        and withheld.label_slope < _MAX_LOOKUP_SLOPE_SHARE * slope
    )


def _find_origin(terms: AnswerTerms, is_withheld: Bools) -> float:
    """Return the expected answer at which a withheld record's answer is 0.

    The blend is fitted to both roles, so a suspect that memorises raises it for every record.
    """
    expected = terms.expected[is_withheld]
    design = np.column_stack([expected, np.ones(len(expected))])
    slope, intercept = np.linalg.lstsq(design, terms.answer[is_withheld])[0]
    return max(min(float(-intercept / max(slope, _EPSILON)), float(np.median(terms.expected))), 0)


def _fit_roles(terms: AnswerTerms, expected: Floats, is_included: Bools) -> tuple[_Fit, _Fit]:
    return _fit_role(terms, expected, is_included), _fit_role(terms, expected, ~is_included)


def _fit_role(terms: AnswerTerms, expected: Floats, is_in_role: Bools) -> _Fit:
    answer, expected, label, shifts = (
        values[is_in_role].astype(np.float64)
        for values in (terms.answer, expected, terms.label, terms.shifts)
    )
    policies = _build_policy_basis(expected, shifts)
    (label_part, answer_part), leverage = _partial_out(policies, label, answer)
    label_spread = label_part @ label_part + _EPSILON
    label_slope = label_part @ answer_part / label_spread
    errors = answer_part - label_slope * label_part
    degrees_of_freedom = max(len(answer) - round(leverage.sum()) - 1, 1)
    # Leave-one-out errors (HC3), as a few extreme records can decide the slope of a small role.
    leverage = np.minimum(leverage + label_part**2 / label_spread, _MAX_LEVERAGE)
    robust_variance = label_part**2 @ (errors / (1 - leverage)) ** 2 / label_spread**2
    (expected_part,), _ = _partial_out(np.column_stack([label, shifts]), expected)
    expected_spread = expected_part @ expected_part + _EPSILON
    return _Fit(
        label_slope,
        label_spread,
        robust_variance,
        max(expected_part @ answer / expected_spread, 0),
        expected_spread,
        errors @ errors,
        degrees_of_freedom,
    )


def _build_policy_basis(expected: Floats, shifts: Floats) -> Floats:
    """Return [record, term], which spans the effects of blunting, capping and shifting."""
    if len(expected) < _MIN_SPLINE_SIZE:
        return np.column_stack([expected, shifts])
    magnitude = np.abs(expected)
    excess = np.maximum(magnitude - np.median(magnitude), 0)
    return np.column_stack(
        [expected, np.sign(expected) * excess, shifts, shifts * magnitude[:, None]]
    )


def _partial_out(basis: Floats, *columns: Floats) -> tuple[list[Floats], Floats]:
    """Return each column's residuals after regression on `basis`, and each record's leverage."""
    vectors, values, _ = np.linalg.svd(basis, full_matrices=False)
    vectors = vectors[:, values > _MIN_SINGULAR_VALUE]
    return [column - vectors @ (column @ vectors) for column in columns], np.square(vectors).sum(
        axis=1
    )


def _get_label_variances(*fits: _Fit) -> list[float]:
    """Return each label slope's variance: the largest of the robust, own and pooled estimates."""
    pooled = sum(fit.squared_error for fit in fits) / sum(fit.degrees_of_freedom for fit in fits)
    return [
        max(fit.robust_label_variance, max(fit.error_variance, pooled) / fit.label_spread)
        for fit in fits
    ]


def _compare_slope_ratios(included: _Fit, withheld: _Fit) -> float:
    """Return the z statistic of the difference between the two ratios.

    They are cross-multiplied, so that it stays finite where one role's answers are constant.
    """
    variance, label_variances = _EPSILON, _get_label_variances(included, withheld)
    for fit, other, label_variance in zip(
        (included, withheld), (withheld, included), label_variances, strict=True
    ):
        expected_variance = other.error_variance / other.expected_spread
        variance += label_variance * (other.expected_slope**2 + expected_variance)
        variance += fit.label_slope**2 * expected_variance
    difference = (
        included.label_slope * withheld.expected_slope
        - withheld.label_slope * included.expected_slope
    )
    return float(difference / np.sqrt(variance))
