"""Trains the models that store training records: k-nearest neighbours and kernel machines.

To bound their cost, neighbours are found on the leading principal components, and the RBF kernel is
approximated at a sample of landmarks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import solve
from sklearn.utils.extmath import randomized_svd

from mefa_server.models.model import Chain, GraphBuilder, Model, Projection, Softmax
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Floats, Ints

_MAX_COMPONENTS = 48  # This bounds the cost of a distance on wide data.
_DISTANCE_CHUNK_ROWS = 64  # The distances of this many rows fit in the CPU cache.
# Larger groups of points have fewer maxima to rank, but more points to search afterwards.
_GROUP_SIZE = 16
# Discrete data puts many records at one distance, and libraries break such ties differently.
_TIE_BREAKING_NOISE = 1e-2  # in standard deviations of the data

_DEFAULT_LANDMARK_COUNT = 1_000  # The cost of a fit is quadratic in this count.
# Regressing on this value plus log(classes) gives about the confidence of a standard SVM.
_TARGET_MARGIN = 4
_HUBER_THRESHOLD = 0.2  # Smaller errors of a standardised target keep the squared loss.
# This fraction of the mean diagonal covers float32 rounding and duplicate landmarks.
_DIAGONAL_JITTER = 1e-5


@dataclass(frozen=True)
class NeighbourSearch:
    """Maps each row to the indices of its `k` nearest points."""

    points: Floats
    k: int

    @property
    def _offsets(self) -> Floats:
        """The terms that make the dot products with `points` rank them by Euclidean distance."""
        return np.asarray(-(self.points**2).sum(axis=1) / 2)

    def predict(self, x: Floats) -> Any:
        group_count = max(-(-len(self.points) // _GROUP_SIZE), self.k)
        weights = np.zeros((x.shape[1] + 1, _GROUP_SIZE * group_count), np.float32)
        weights[-1] = np.finfo(np.float32).min  # padding is far from everything
        weights[:, : len(self.points)] = np.vstack([self.points.T, self._offsets])
        parts = np.split(
            np.c_[x, np.ones_like(x[:, 0])], range(0, len(x), _DISTANCE_CHUNK_ROWS)[1:]
        )
        return np.concatenate([_find_top_k(part @ weights, self.k) for part in parts])

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        similarity = graph.add_node("Gemm", x, self.points.T, self._offsets)
        return graph.add_node("TopK", similarity, np.array([self.k]), output_count=2)


@dataclass(frozen=True)
class NeighbourVote:
    """Maps neighbour indices to the fraction of the neighbours in each class."""

    labels: Ints
    class_count: int

    def predict(self, x: Any) -> Floats:
        cells = self.labels[x] + self.class_count * np.arange(len(x))[:, None]
        votes = np.bincount(cells.ravel(), minlength=len(x) * self.class_count)
        return np.asarray(votes.reshape(len(x), self.class_count) / x.shape[1], np.float32)

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        labels = graph.add_node("Gather", self.labels.astype(np.int64), x)
        votes = graph.add_node("OneHot", labels, np.array(self.class_count), np.array([0.0, 1.0]))
        return graph.add_node("ReduceMean", votes, axes=[1], keepdims=0)


def _find_top_k(values: Floats, k: int) -> Ints:
    """Return the columns of each row's `k` largest values.

    Only the `k` groups of columns with the largest maxima can contain them.
    """
    group_count = values.shape[1] // _GROUP_SIZE
    maxima = values.reshape(len(values), _GROUP_SIZE, group_count).max(axis=1)
    top_groups = np.argpartition(maxima, -k)[:, -k:, None]
    columns = (top_groups + group_count * np.arange(_GROUP_SIZE)).reshape(len(values), -1)
    top_indices = np.argpartition(np.take_along_axis(values, columns, 1), -k)[:, -k:]
    return np.take_along_axis(columns, top_indices, 1)


def train_knn(records: Pool, seed: int, *, k: int) -> Model:
    """Train a classifier that votes among the `k` nearest neighbours."""
    return Chain(
        fit_neighbour_search(records.x, seed, k), NeighbourVote(records.y, records.class_count)
    )


def compute_principal_axes(x: Floats, seed: int) -> Floats:
    """Return the leading principal axes of `x` as [input, component]."""
    components = min(_MAX_COMPONENTS, *x.shape)
    axes = randomized_svd(x - x.mean(axis=0), components, n_iter=2, random_state=seed)[2]
    return np.asarray(axes.T)


def fit_neighbour_search(x: Floats, seed: int, k: int) -> Model:
    """Return a model that maps a row to the indices of its `k` nearest rows of `x`."""
    projection = compute_principal_axes(x, seed)
    jitter = np.random.default_rng(seed).normal(
        0, _TIE_BREAKING_NOISE, (len(x), projection.shape[1])
    )
    points = (x @ projection + jitter * np.sqrt(x.var(axis=0).mean())).astype(np.float32)
    return Chain(Projection(projection), NeighbourSearch(points, min(k, len(x))))


@dataclass(frozen=True)
class KernelRidge:
    """A linear model on the RBF kernel between each row and the `landmarks`."""

    landmarks: Floats
    gamma: float
    weights: Floats

    def predict(self, x: Floats) -> Floats:
        return np.asarray(_compute_rbf_kernel(x, self.landmarks, self.gamma) @ self.weights)

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        offsets = -self.gamma * (self.landmarks**2).sum(axis=1)
        products = graph.add_node("Gemm", x, 2 * self.gamma * self.landmarks.T, offsets)
        norms = graph.add_node("Mul", graph.add_node("ReduceSumSquare", x, axes=[1]), self.gamma)
        kernel = graph.add_node("Exp", graph.add_node("Sub", products, norms))
        return graph.add_node("MatMul", kernel, self.weights)


def train_kernel_svm(
    records: Pool, seed: int, *, c: float, landmark_count: int = _DEFAULT_LANDMARK_COUNT
) -> Model:
    """Train a least-squares SVM classifier with the inverse penalty `c`."""
    margin = _TARGET_MARGIN + np.log(records.class_count)
    targets = np.eye(records.class_count, dtype=np.float32)[records.y] * margin
    return Chain(
        fit_kernel_ridge(records.x, targets, seed, c, landmark_count=landmark_count), Softmax()
    )


def fit_kernel_ridge(
    x: Floats,
    targets: Floats,
    seed: int,
    c: float,
    *,
    reweightings: int = 0,
    landmark_count: int = _DEFAULT_LANDMARK_COUNT,
) -> KernelRidge:
    """Fit kernel ridge regression by Nyström's approximation, with the penalty 1/`c`.

    Each of the `reweightings` moves the loss from squared error towards absolute error, like the
    loss of an SVR.
    """
    indices = np.random.default_rng(seed).permutation(len(x))[:landmark_count]
    gamma = 1 / max(float(x.var(axis=0).sum()), 1e-6)
    kernel = _compute_rbf_kernel(x, x[indices], gamma)

    def solve_weights(rows: Floats, row_targets: Floats) -> Floats:
        gram = (rows.T @ rows).astype(np.float64)
        system = (
            gram
            + kernel[indices] / c
            + _DIAGONAL_JITTER * gram.diagonal().mean() * np.eye(len(indices))
        )
        return np.asarray(solve(system, rows.T @ row_targets, assume_a="sym"), np.float32)

    weights = solve_weights(kernel, targets)
    for _ in range(reweightings):
        row_weights = np.abs(kernel @ weights - targets).clip(_HUBER_THRESHOLD) ** -0.5
        weights = solve_weights(kernel * row_weights, targets * row_weights)
    return KernelRidge(x[indices], gamma, weights)


def _compute_rbf_kernel(x: Floats, landmarks: Floats, gamma: float) -> Floats:
    exponent = x @ (2 * gamma * landmarks.T)
    exponent -= gamma * (landmarks**2).sum(axis=1)
    exponent -= gamma * (x**2).sum(axis=1, keepdims=True)
    return np.asarray(np.exp(exponent, out=exponent))
