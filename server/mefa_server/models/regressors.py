"""Trains the regressor families. Each learns a standardised target and predicts original units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor
from xgboost.sklearn import XGBRegressor

from mefa_server.models import networks
from mefa_server.models.estimators import (
    COLUMNS_PER_SPLIT,
    Estimator,
    fit_on_selected_columns,
    get_boosting_settings,
)
from mefa_server.models.instance_based import fit_kernel_ridge, fit_neighbour_search
from mefa_server.models.model import Chain, GraphBuilder, Model
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Floats, Labels


@dataclass(frozen=True)
class TargetScaler:
    """Maps standardised predictions back to the units of the target."""

    centre: float
    scale: float

    @staticmethod
    def from_targets(quantities: Labels) -> TargetScaler:
        """Return the scaler for the mean and standard deviation of `quantities`."""
        return TargetScaler(float(quantities.mean()), float(quantities.std()) or 1.0)

    def standardise(self, quantities: Labels) -> Floats:
        """Return `quantities` standardised. This is the inverse of `predict`."""
        return np.asarray((quantities - self.centre) / self.scale, np.float32)

    def predict(self, x: Floats) -> Floats:
        return x.astype(np.float64) * self.scale + self.centre

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        return graph.add_node("Add", graph.add_node("Mul", x, self.scale), self.centre)


@dataclass(frozen=True)
class _NeighbourMean:
    """Maps neighbour indices to the mean of their targets."""

    targets: Floats

    def predict(self, x: Any) -> Floats:
        return np.asarray(self.targets[x].mean(axis=1, keepdims=True))

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        return graph.add_node("ReduceMean", graph.add_node("Gather", self.targets, x), axes=[1])


def _standardise_target(train: Callable[..., Model]) -> Callable[..., Model]:
    """Decorate `train`, so that it fits a standardised target and predicts in original units."""

    @wraps(train)
    def train_standardised(records: Pool, seed: int, **settings: Any) -> Model:
        scaler = TargetScaler.from_targets(records.y)
        return Chain(
            train(replace(records, y=scaler.standardise(records.y)), seed, **settings), scaler
        )

    return train_standardised


@_standardise_target
def train_dense(records: Pool, seed: int, **settings: Any) -> Model:
    """Train a dense network. `settings` are arguments of `TrainingConfig`."""
    return networks.train_dense(records, seed, **settings)


@_standardise_target
def train_cnn(records: Pool, seed: int, **settings: Any) -> Model:
    """Train a convolutional network. `settings` are those of the classifier."""
    return networks.train_cnn(records, seed, **settings)


@_standardise_target
def train_linear(records: Pool, seed: int, *, c: float) -> Model:
    """Train ridge regression with the penalty 1/`c`."""
    return Estimator(Ridge(1 / c).fit(records.x, records.y))


@_standardise_target
def train_tree(records: Pool, seed: int, *, max_depth: int | None = None) -> Model:
    """Train a regression tree."""
    max_features = min(records.x.shape[1], COLUMNS_PER_SPLIT)
    estimator = DecisionTreeRegressor(
        max_depth=max_depth, max_features=max_features, random_state=seed
    )
    return Estimator(estimator.fit(records.x, records.y))


@_standardise_target
def train_forest(
    records: Pool, seed: int, *, tree_count: int, extra_trees: bool = False, min_leaf_size: int = 1
) -> Model:
    """Train a random forest or, with `extra_trees`, extremely randomised trees."""
    forest_type = ExtraTreesRegressor if extra_trees else RandomForestRegressor
    width = records.x.shape[1]
    # Regression forests usually try every column, which is too expensive on wide data.
    max_features = min(width, 2 * math.isqrt(width))
    estimator = forest_type(
        tree_count, min_samples_leaf=min_leaf_size, max_features=max_features, random_state=seed
    )
    return Estimator(estimator.fit(records.x, records.y))


@_standardise_target
def train_boosting(
    records: Pool,
    seed: int,
    *,
    rounds: int,
    max_depth: int,
    learning_rate: float,
    min_leaf_size: int = 1,
) -> Model:
    """Train an XGBoost regressor."""
    settings = get_boosting_settings(records, seed, max_depth, learning_rate)
    estimator = XGBRegressor(n_estimators=rounds, min_child_weight=min_leaf_size, **settings)
    return fit_on_selected_columns(
        lambda pool: Estimator(estimator.fit(pool.x, pool.y)), records, seed
    )


@_standardise_target
def train_kernel_svm(records: Pool, seed: int, *, c: float, reweightings: int = 0) -> Model:
    """Train kernel ridge regression, which `reweightings` moves towards an SVR."""
    return fit_kernel_ridge(records.x, records.y[:, None], seed, c, reweightings=reweightings)


@_standardise_target
def train_knn(records: Pool, seed: int, *, k: int) -> Model:
    """Train a regressor that averages the `k` nearest neighbours."""
    return Chain(fit_neighbour_search(records.x, seed, k), _NeighbourMean(records.y))
