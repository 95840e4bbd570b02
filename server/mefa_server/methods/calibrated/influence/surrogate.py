"""Recovers a suspect's coefficients from its answers, if one parametric model gives all of them.

This is the influence test's gate. It reads neither roles nor labels. A policy that changes the
answers for a list of records fails it, because no single model then fits all the answers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import scipy

from mefa_server.methods.calibrated.influence.design import (
    Term,
    TermKind,
    build_design_matrix,
    get_kinds,
    list_terms,
)
from mefa_server.stats.arrays import Bools, Floats

# The largest leave-one-out error, relative to the standard deviation of the linear predictor.
_MAX_RELATIVE_ERROR = 1e-3
_MAX_PROBABILITY_ERROR = 1e-3  # For an answer that is saturated, and so has no finite logit.
# An answer with a smaller probability is saturated. These are the limits of a float32 probability,
# and of one that was computed as 1 - p in float64 and in float32. They are tried in this order.
_MIN_PROBABILITIES = (1e-37, 1e-10, 5e-4)
_MIN_RESIDUAL_DEGREES = 50  # The answers must outnumber the coefficients by this many.
_MAX_LEVERAGE = 1 - 1e-6  # The other answers do not determine an answer with a higher leverage.
_RANK_TOLERANCE = 1e-7  # Relative to the largest singular value.
_SPAN_TOLERANCE = 1e-5
# Coefficients count as equal within this multiple of the largest error.
_EQUALITY_ERROR_FACTOR = 10
_MIN_RELATIVE_ERROR = 1e-7  # The precision of float32.


class Link(Enum):
    """The function that maps a suspect's answers to its linear predictor."""

    IDENTITY, LOG, LOGIT = auto(), auto(), auto()


@dataclass(frozen=True)
class Surrogate:
    """A model that is linear in `terms`, and reproduces a suspect's answers.

    Attributes:
        link: The link function. The logits of `LOGIT` are centred over the classes.
        terms: The terms that the suspect uses.
        coefficients: The minimum-norm coefficients, as [term, output].
        basis: An orthonormal basis of the row space of the queries, as [term, direction].
        precision: The difference below which two coefficients count as equal.
    """

    link: Link
    terms: list[Term]
    coefficients: Floats
    basis: Floats
    precision: float

    def add_terms(self, terms: list[Term]) -> Surrogate:
        """Return this model with further `terms`, whose coefficients the answers leave open."""
        padding = (0, len(terms)), (0, 0)
        return replace(
            self,
            terms=self.terms + terms,
            coefficients=np.pad(self.coefficients, padding),
            basis=np.pad(self.basis, padding),
        )

    def get_determined_mask(self, matrix: Floats) -> Bools:
        """Return whether the answers determine the prediction for each row of `matrix`."""
        remainder = matrix - matrix @ self.basis @ self.basis.T
        return np.asarray(np.abs(remainder).max(axis=1) < _SPAN_TOLERANCE)


def fit_surrogate(queries: pa.Table, outputs: Floats) -> Surrogate | None:
    """Return the model that gives `outputs` [query, output] for `queries`, or None.

    `outputs` has a probability for each class, or one column with a quantity.
    """
    if not np.isfinite(outputs).all():
        return None
    outputs = outputs.astype(np.float64)
    matrix = build_design_matrix(list_terms(queries), queries)
    for link, is_usable, predictor in _list_predictors(outputs):
        # One fit with all the terms rejects most suspects, at a fraction of the cost.
        fitted = matrix[is_usable] @ np.linalg.lstsq(matrix[is_usable], predictor)[0]
        if (predictor - fitted).std() > _MAX_RELATIVE_ERROR * predictor.std(axis=0).max():
            continue
        surrogate = _select_terms(link, queries.filter(is_usable), predictor)
        if surrogate and _reproduces_saturated(
            surrogate, queries.filter(~is_usable), outputs[~is_usable]
        ):
            return surrogate
    return None


def _list_predictors(outputs: Floats) -> Iterator[tuple[Link, Bools, Floats]]:
    """Yield each possible link, the mask of the answers that it maps, and their mapped values."""
    is_usable = np.ones(len(outputs), bool)
    if outputs.shape[1] == 1:
        yield Link.IDENTITY, is_usable, outputs
        if (outputs > 0).all():
            yield Link.LOG, is_usable, np.log(outputs)
        return
    masks = [outputs.min(axis=1) > limit for limit in _MIN_PROBABILITIES]
    for count, is_usable in {int(mask.sum()): mask for mask in masks}.items():
        if count > _MIN_RESIDUAL_DEGREES:
            logits = np.log(outputs[is_usable])
            yield Link.LOGIT, is_usable, logits - logits.mean(axis=1, keepdims=True)


def _select_terms(link: Link, queries: pa.Table, predictor: Floats) -> Surrogate | None:
    """Fit `predictor` with the fewest kinds of terms, on the answers that others confirm."""
    for has_squares in (False, True):
        terms = [t for t in list_terms(queries) if has_squares or t.kind != TermKind.SQUARE]
        left = _decompose(build_design_matrix(terms, queries))[0]
        is_confirmed = np.square(left).sum(axis=1) < _MAX_LEVERAGE
        confirmed, values = queries.filter(is_confirmed), predictor[is_confirmed]
        terms = [t for t in list_terms(confirmed) if has_squares or t.kind != TermKind.SQUARE]
        if surrogate := _fit_terms(link, terms, confirmed, values):
            return _drop_unused_terms(surrogate, confirmed, values)
    return None


def _drop_unused_terms(surrogate: Surrogate, queries: pa.Table, predictor: Floats) -> Surrogate:
    def refit(model: Surrogate, is_kept: Sequence[bool] | Bools) -> Surrogate:
        terms = [term for term, keep in zip(model.terms, is_kept, strict=True) if keep]
        smaller = _fit_terms(model.link, terms, queries, predictor)
        is_exact = smaller and smaller.precision < _EQUALITY_ERROR_FACTOR * surrogate.precision
        return smaller if smaller and is_exact else model

    # An unused category has non-zero coefficients, since it is collinear with the intercept.
    model = surrogate
    for name in dict.fromkeys(t.column for t in model.terms if t.kind == TermKind.LEVEL):
        model = refit(model, [term.column != name for term in model.terms])
    is_zero = np.abs(model.coefficients).max(axis=1) < model.precision
    is_optional = np.isin(get_kinds(model.terms), [TermKind.NUMBER, TermKind.SQUARE])
    return refit(model, ~(is_zero & is_optional))


def _fit_terms(
    link: Link, terms: list[Term], queries: pa.Table, predictor: Floats
) -> Surrogate | None:
    """Return the least-squares fit, or None unless the other answers predict each answer."""
    if len(queries) <= _MIN_RESIDUAL_DEGREES:
        return None
    left, singular_values, basis = _decompose(build_design_matrix(terms, queries))
    projected, spread = left.T @ predictor, float(predictor.std(axis=0).max())
    leverage = np.square(left).sum(axis=1, keepdims=True).clip(max=_MAX_LEVERAGE)
    error = float(np.abs((predictor - left @ projected) / (1 - leverage)).max())
    is_constant = not np.ptp(predictor, axis=0).any()
    has_spare_answers = len(queries) - len(singular_values) >= _MIN_RESIDUAL_DEGREES
    if is_constant or not has_spare_answers or error > _MAX_RELATIVE_ERROR * spread:
        return None
    precision = _EQUALITY_ERROR_FACTOR * max(error, _MIN_RELATIVE_ERROR * spread)
    return Surrogate(link, terms, basis / singular_values @ projected, basis, precision)


def _reproduces_saturated(surrogate: Surrogate, queries: pa.Table, probabilities: Floats) -> bool:
    """Return whether `surrogate` predicts the saturated answers, which it was not fitted to."""
    if not len(queries):
        return True
    matrix = build_design_matrix(surrogate.terms, queries)
    errors = scipy.special.softmax(matrix @ surrogate.coefficients, axis=1) - probabilities
    return bool(
        (np.abs(errors[surrogate.get_determined_mask(matrix)]) < _MAX_PROBABILITY_ERROR).all()
    )


def compute_row_space(matrix: Floats) -> Floats:
    """Return an orthonormal basis of the row space of `matrix`, as [column, direction]."""
    return _decompose(np.linalg.qr(matrix, mode="r"))[2]


def _decompose(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    """Return U, S and V of the singular value decomposition, truncated to the rank."""
    left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
    is_kept = singular_values > _RANK_TOLERANCE * singular_values.max(initial=0)
    return left[:, is_kept], singular_values[is_kept], right[is_kept].T
