"""The estimating equations of the model families that the influence test covers.

A model of such a family makes a sum of one vector per training record equal to its penalty's
gradient. The same sum over the whole table, less that gradient, is therefore the sum of the
withheld records' vectors. Nothing here reads a role.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

from mefa_server.methods.calibrated.influence.design import TermKind, find_term, get_kinds
from mefa_server.methods.calibrated.influence.surrogate import Link, Surrogate, compute_row_space
from mefa_server.stats.arrays import Bools, Floats, Labels

_MAX_LOG_PREDICTION = 100.0  # Keeps the predictions for outliers finite.
_MIN_CLASS_VARIANCE = 1e-9
_NEWTON_STEPS = 5
_MIN_DAMPING = 1e-9
_DISCRIMINANT_ANALYSIS = "linear discriminant analysis"

# Maps a linear predictor [row, output] to the residuals, and to their slopes' absolute values.
type ResidualFunction = Callable[[Floats], tuple[Floats, Floats]]


@dataclass(frozen=True)
class Equations:
    """One family's estimating equations, at the suspect's coefficients.

    Attributes:
        family: The family's name, for users.
        influences: Each row's contribution, as [row, equation].
        total: The sum of the withheld rows' contributions, if the suspect is of this family and was
            fitted to all other rows without a penalty.
        penalties: The gradient of each possible penalty, up to a factor, as [penalty, equation].
    """

    family: str
    influences: Floats
    total: Floats
    penalties: Floats


def list_equations(
    surrogate: Surrogate, matrix: Floats, labels: Labels, withheld_fraction: float
) -> Iterator[Equations]:
    """Yield the equations of each family that could have produced `surrogate`.

    Args:
        surrogate: The suspect's coefficients.
        matrix: The design matrix of the table's labelled rows.
        labels: The labels of those rows.
        withheld_fraction: The fraction of the table's units that are controls.
    """
    is_classifier = surrogate.link == Link.LOGIT
    if is_classifier and np.bincount(labels, minlength=surrogate.coefficients.shape[1]).min() < 2:
        return
    selection = _select_instruments(surrogate)
    selection = selection @ compute_row_space(surrogate.basis.T @ selection)
    undetermined = matrix @ scipy.linalg.null_space(surrogate.basis.T)
    # The last class's equations follow from those of the other classes.
    outputs = slice(-1 if is_classifier else None)
    penalties = (selection.T @ _list_penalty_gradients(surrogate, matrix))[:, :, outputs]
    for family, compute_residuals in _list_families(surrogate.link, labels).items():
        instruments, residuals = _profile_out(
            undetermined, matrix @ selection, matrix @ surrogate.coefficients, compute_residuals
        )
        if family == _DISCRIMINANT_ANALYSIS:
            influences = _compute_discriminant_influences(instruments, residuals, labels)
        else:
            influences = _multiply_rows(instruments, residuals[:, outputs])
        yield Equations(
            family, influences, influences.sum(axis=0), penalties.reshape(len(penalties), -1)
        )
    has_levels = TermKind.LEVEL in get_kinds(surrogate.terms)
    for are_levels_gaussian in (False, True)[: 1 + has_levels] if is_classifier else ():
        influences, total = _linearise_naive_bayes(surrogate, matrix, labels, are_levels_gaussian)
        no_penalties = np.zeros((0, len(total)))
        yield Equations("naive Bayes", influences, (1 - withheld_fraction) * total, no_penalties)


def _list_families(link: Link, labels: Labels) -> dict[str, ResidualFunction]:
    """Return the families of `link` that make their residuals orthogonal to their terms."""
    targets = labels[:, None]

    def compute_linear(predictor: Floats, values: Floats = targets) -> tuple[Floats, Floats]:
        return values - predictor, np.ones_like(predictor)

    def compute_tweedie(predictor: Floats, power: int) -> tuple[Floats, Floats]:
        mean = np.exp(predictor.clip(-_MAX_LOG_PREDICTION, _MAX_LOG_PREDICTION))
        return (targets - mean) * mean ** (1 - power), mean ** (2 - power)

    def compute_logistic(predictor: Floats) -> tuple[Floats, Floats]:
        class_count, probabilities = predictor.shape[1], scipy.special.softmax(predictor, axis=1)
        # The factor accounts for all logits changing at once.
        weights = probabilities * (1 - probabilities) * class_count / (class_count - 1)
        return (targets == np.arange(class_count)) - probabilities, weights

    def compute_discriminant(predictor: Floats) -> tuple[Floats, Floats]:
        weights = _compute_class_weights(labels, predictor.shape[1])
        contrasts = len(labels) * (weights - weights.mean(axis=1, keepdims=True))
        return compute_linear(predictor, contrasts + (weights.T @ predictor)[labels])

    if link == Link.IDENTITY:
        return {"linear regression": compute_linear}
    if link == Link.LOGIT:
        return {
            "logistic regression": compute_logistic,
            _DISCRIMINANT_ANALYSIS: compute_discriminant,
        }
    families: dict[str, ResidualFunction] = {
        "Poisson regression": partial(compute_tweedie, power=1),
        "gamma regression": partial(compute_tweedie, power=2),
    }
    if (targets > 0).all():
        families["log-linear regression"] = partial(compute_linear, values=np.log(targets))
    return families


def _profile_out(
    undetermined: Floats, instruments: Floats, predictor: Floats, compute: ResidualFunction
) -> tuple[Floats, Floats]:
    """Fit the coefficients that the answers leave open, such as those of rare categories.

    Args:
        undetermined: The terms of those coefficients, as [row, term].
        instruments: The terms whose equations are tested, as [row, term].
        predictor: The linear predictor without those coefficients, as [row, output].
        compute: The family's residual function.

    Returns:
        The instruments, made insensitive to errors in that fit, and the residuals after it.
    """

    def solve(weights: Floats, sums: Floats) -> Floats:
        # The damping equals one average row, and keeps a separated category finite.
        damping = max(float(weights.mean()), _MIN_DAMPING) * np.eye(undetermined.shape[1])
        return np.linalg.solve(undetermined.T * weights @ undetermined + damping, sums)

    residuals, weights = compute(predictor)
    if not undetermined.size:
        return instruments, residuals
    for _ in range(_NEWTON_STEPS):
        steps = list(map(solve, weights.T, residuals.T @ undetermined, strict=True))
        residuals, weights = compute(predictor := predictor + undetermined @ np.transpose(steps))
    weights = weights.mean(axis=1)
    projection = solve(weights, undetermined.T * weights @ instruments)
    return instruments - undetermined @ projection, residuals


def _compute_class_weights(labels: Labels, class_count: int) -> Floats:
    """Return each row's weight in the mean of each class, as [row, class]."""
    one_hot = labels[:, None] == np.arange(class_count)
    return np.asarray(one_hot / one_hot.sum(axis=0))


def _multiply_rows(left: Floats, right: Floats) -> Floats:
    """Return the flattened outer product of each row of `left` with that of `right`."""
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


def _find_reference_levels(surrogate: Surrogate) -> list[tuple[Bools, Bools]]:
    """Return the term masks of each category's levels, and of those whose coefficient is 0.

    The answers determine only differences between levels. The levels at 0 are therefore taken to be
    the largest set with equal coefficients, as a lasso leaves them, or else the median level.
    """
    columns = np.array([term.column for term in surrogate.terms])
    masks = []
    for name in np.unique(columns[get_kinds(surrogate.terms) == TermKind.LEVEL]):
        is_level = (columns == name) & surrogate.basis.any(axis=1)
        coefficients = surrogate.coefficients[is_level]
        distances = np.abs(coefficients[:, None] - coefficients).max(axis=2)
        is_equal = distances < surrogate.precision
        is_reference = is_level.copy()
        is_reference[is_level] = is_equal[np.lexsort((distances.sum(1), -is_equal.sum(1)))[0]]
        masks.append((is_level, is_reference))
    return masks


def _select_instruments(surrogate: Surrogate) -> Floats:
    """Return the combinations of terms whose coefficients the suspect fitted, as [term, column]."""
    terms, coefficients = surrogate.terms, surrogate.coefficients
    selection, is_fitted = np.eye(len(terms)), get_kinds(terms) != TermKind.MISSING
    for index in np.flatnonzero(~is_fitted):
        number = find_term(terms, TermKind.NUMBER, terms[index].column)
        if number is not None:  # The ratio of the coefficients is the imputed value.
            imputed = np.linalg.lstsq(coefficients[number, :, None], coefficients[index])[0]
            selection[index, number] = imputed[0]
    for _, is_reference in _find_reference_levels(surrogate):
        is_fitted &= ~is_reference
    return selection[:, is_fitted]


def _list_penalty_gradients(surrogate: Surrogate, matrix: Floats) -> Floats:
    """Return the ridge and lasso gradients under three scalings, as [penalty, term, output]."""
    kinds = get_kinds(surrogate.terms)
    is_penalised = ~np.isin(kinds, [TermKind.INTERCEPT, TermKind.MISSING])[:, None]
    ridge, lasso = surrogate.coefficients * is_penalised, surrogate.coefficients * is_penalised
    for is_level, is_reference in _find_reference_levels(surrogate):
        ridge[is_level] -= ridge[is_level].mean(axis=0)
        lasso[is_level] -= lasso[is_reference].mean(axis=0)
    standardised, raw = matrix.std(axis=0), 1 / np.array([t.scale for t in surrogate.terms])
    scalings = np.array([standardised, np.where(kinds == TermKind.LEVEL, 1, standardised), raw])
    scalings = scalings[:, :, None]
    return np.concatenate([ridge * scalings**2, np.sign(lasso) * scalings])


def _compute_discriminant_influences(
    instruments: Floats, residuals: Floats, labels: Labels
) -> Floats:
    """Return the influences on LDA's equations: covariance × coefficients = class means."""
    means = _compute_class_weights(labels, residuals.shape[1]).T @ instruments
    influences = _multiply_rows(instruments - means[labels], residuals[:, :-1])
    return np.asarray(influences + (means - means.mean(axis=0))[:-1].T.ravel())


def _linearise_naive_bayes(
    surrogate: Surrogate, matrix: Floats, labels: Labels, are_levels_gaussian: bool
) -> tuple[Floats, Floats]:
    """Return the influences on naive Bayes's coefficients, and their deviation from the table's.

    Only the contrasts between classes, and the directions that the answers determine, are kept.
    """
    terms, class_count = surrogate.terms, surrogate.coefficients.shape[1]
    kinds, influences = get_kinds(terms), np.zeros_like(matrix)
    coefficients = np.zeros_like(surrogate.coefficients)
    is_categorical = (kinds == TermKind.LEVEL) & (not are_levels_gaussian)
    is_gaussian = np.isin(kinds, [TermKind.NUMBER, TermKind.LEVEL]) & ~is_categorical
    # Maps a term's square to the terms. That of a term with two values is linear in the term.
    to_squares = np.diag(matrix.min(axis=0) + matrix.max(axis=0))
    for index in np.flatnonzero(kinds == TermKind.NUMBER):
        if (square := find_term(terms, TermKind.SQUARE, terms[index].column)) is not None:
            to_squares[index] = np.arange(len(terms)) == square
    for label in range(class_count):
        rows = matrix[is_in_class := labels == label]
        mean, variance = rows.mean(axis=0), rows.var(axis=0) + _MIN_CLASS_VARIANCE
        precision, centred = is_gaussian / variance, rows - mean
        precision_change = precision * (1 - centred**2 / variance)
        frequency = np.where(is_categorical, mean + 1 / len(rows), 1)  # with Laplace smoothing
        coefficients[:, label] = np.log(frequency) + mean * precision - precision @ to_squares / 2
        influences[is_in_class] = (
            centred * (precision + is_categorical / frequency)
            + mean * precision_change
            - precision_change @ to_squares / 2
        ) / len(rows)
    # The intercept and the missing-value indicators depend on all other terms, and are left out.
    is_left_out = np.isin(kinds, [TermKind.INTERCEPT, TermKind.MISSING])
    basis = surrogate.basis @ scipy.linalg.null_space(surrogate.basis[is_left_out])
    contrasts = (np.eye(class_count) - 1 / class_count)[:, :-1]
    deviation = basis.T @ (coefficients - surrogate.coefficients) @ contrasts
    return _multiply_rows(influences @ basis, contrasts[labels]), deviation.ravel()
