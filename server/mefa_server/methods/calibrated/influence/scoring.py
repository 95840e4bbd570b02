"""Converts a suspect's coefficients to a score for every record of the line-up."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import scipy

from mefa_server.methods.calibrated.influence.design import build_design_matrix, list_other_levels
from mefa_server.methods.calibrated.influence.equations import Equations, list_equations
from mefa_server.methods.calibrated.influence.surrogate import Surrogate
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.subset_sums import SubsetScores, compute_likelihood_ratio

# The permutation test's z is at most about the square root of the number of equations. Up to this
# number, a likelihood ratio is used, which instead gains from a precise match.
_MAX_LIKELIHOOD_RATIO_EQUATIONS = 36
# These limit the time and the memory that one audit can take.
_MAX_EQUATIONS, _MAX_INFLUENCE_VALUES = 1_000, 20_000_000
_MIN_RELATIVE_VARIANCE = 1e-12  # An equation with less variance is a combination of others.


@dataclass(frozen=True)
class SealedTable:
    """The labelled rows of a table as it was sealed, with no roles.

    Attributes:
        features: The columns that queries have.
        labels: Each row's label.
        lineup_indices: The index in the line-up of each row's unit, or -1.
        withheld_fraction: The fraction of the units that are controls.
        seed: A secret seed for the order in which scores are disclosed.
    """

    features: pa.Table
    labels: Labels
    lineup_indices: Ints
    withheld_fraction: float
    seed: int


@dataclass(frozen=True)
class _Whitened:
    """`Equations` for the line-up's units, in which a random subset's sum has unit variance.

    `deviation` is `total` less the expected sum of a random subset.
    """

    family: str
    vectors: Floats
    total: Floats
    deviation: Floats
    penalties: Floats  # Unit vectors, after one zero vector that stands for no penalty.

    @property
    def unexplained_deviation(self) -> Floats:
        """The deviation without the penalty that explains most of it."""
        penalty = self.penalties[np.abs(self.penalties @ self.deviation).argmax()]
        return _project_out(self.deviation, penalty)


def score_lineup(
    surrogate: Surrogate, table: SealedTable, is_control: Bools
) -> tuple[str, SubsetScores] | None:
    """Return the family that fits `surrogate` best and the line-up's scores, or None.

    The family, the vectors and the target depend on `is_control` only through its count.
    """
    surrogate = surrogate.add_terms(list_other_levels(surrogate.terms, table.features))
    equation_count = len(surrogate.terms) * max(surrogate.coefficients.shape[1] - 1, 1)
    if equation_count > min(_MAX_EQUATIONS, _MAX_INFLUENCE_VALUES / len(table.labels)):
        return None
    matrix = build_design_matrix(surrogate.terms, table.features)
    rows = np.flatnonzero(table.lineup_indices >= 0)
    sum_by_unit = scipy.sparse.csr_array(
        (np.ones(len(rows)), (table.lineup_indices[rows], rows)), (len(is_control), len(matrix))
    )
    candidates = (
        _whiten(each, sum_by_unit @ each.influences, float(is_control.mean()))
        for each in list_equations(surrogate, matrix, table.labels, table.withheld_fraction)
    )
    best = min(
        filter(None, candidates),
        key=lambda each: np.square(each.unexplained_deviation).mean(),
        default=None,
    )
    if best is None:
        return None
    if len(best.total) <= _MAX_LIKELIHOOD_RATIO_EQUATIONS:
        hypotheses = [
            (_project_out(best.vectors, penalty), _project_out(best.total, penalty))
            for penalty in best.penalties
        ]
        return best.family, compute_likelihood_ratio(hypotheses, is_control)
    scores = -best.vectors @ best.unexplained_deviation
    # A scaler or an imputer that was fitted to the release depends on these sums, and no label.
    unlabelled = sum_by_unit @ np.hstack([matrix, matrix**2])
    scores -= unlabelled @ np.linalg.lstsq(unlabelled, scores)[0]
    order = np.random.default_rng(table.seed).permutation(len(scores))
    return best.family, SubsetScores(scores[order], is_control[order])


def _whiten(equations: Equations, vectors: Floats, control_rate: float) -> _Whitened | None:
    """Whiten `equations` by the table's covariance, or return None if they are degenerate."""
    influences = equations.influences
    means = influences.mean(axis=0)
    covariance = influences.T @ influences - len(influences) * np.outer(means, means)
    deviations = np.sqrt(covariance.diagonal().clip(min=0))
    if not (
        np.isfinite(covariance).all() and np.isfinite(equations.total).all() and deviations.any()
    ):
        return None
    scales = np.where(deviations > _MIN_RELATIVE_VARIANCE * deviations.max(), deviations, np.inf)
    variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
    is_kept = variances > _MIN_RELATIVE_VARIANCE * variances.max()
    transform = axes[:, is_kept] / np.sqrt(variances[is_kept]) / scales[:, None]
    vectors = vectors @ transform
    variance = control_rate * (1 - control_rate) * len(vectors) * vectors.var(axis=0).mean()
    if not variance:
        return None
    vectors, total = vectors / variance**0.5, equations.total @ transform / variance**0.5
    penalties = np.vstack([np.zeros(len(total)), equations.penalties @ transform])
    lengths = np.linalg.norm(penalties, axis=1, keepdims=True)
    deviation = total - control_rate * vectors.sum(axis=0)
    return _Whitened(
        equations.family, vectors, total, deviation, penalties / np.where(lengths, lengths, 1)
    )


def _project_out(vectors: Floats, direction: Floats) -> Floats:
    return np.asarray(vectors - (vectors @ direction)[..., None] * direction)
