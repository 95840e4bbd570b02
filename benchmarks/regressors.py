"""Regressors as a thief would train them, with settings that no reference family has."""

import warnings
from collections.abc import Callable
from typing import Any

from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost.sklearn import XGBRegressor

from benchmarks.public_data import Records

CORE: dict[str, Callable[[int], Any]] = {
    "Tree, depth 10": lambda seed: DecisionTreeRegressor(max_depth=10, random_state=seed),
    "Forest, 40 trees": lambda seed: RandomForestRegressor(40, random_state=seed),
    "Extra trees, leaves of 5": lambda seed: ExtraTreesRegressor(
        min_samples_leaf=5, random_state=seed
    ),
    "Histogram boosting": lambda seed: HistGradientBoostingRegressor(random_state=seed),
    "XGBoost, 200 × depth 4": lambda seed: XGBRegressor(
        n_estimators=200, max_depth=4, learning_rate=0.05, n_jobs=1, random_state=seed
    ),
    "RBF SVR": lambda seed: SVR(),
    "5-NN": lambda seed: KNeighborsRegressor(5),
    "MLP 100-50, 60 epochs": lambda seed: MLPRegressor(
        hidden_layer_sizes=(100, 50), max_iter=60, random_state=seed
    ),
    "Least squares": lambda seed: LinearRegression(),
    "Lasso": lambda seed: Lasso(0.01),
}
REGRESSORS = CORE | {
    "LightGBM": lambda seed: LGBMRegressor(n_jobs=1, verbose=-1, random_state=seed),
    "CatBoost": lambda seed: CatBoostRegressor(
        thread_count=1, verbose=False, allow_writing_files=False, random_seed=seed
    ),
}


def train(name: str, records: Records, seed: int) -> Callable[[Any], Any]:
    columns = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    estimator = TransformedTargetRegressor(REGRESSORS[name](seed), transformer=StandardScaler())
    with warnings.catch_warnings(action="ignore"):  # epochs are capped on purpose
        y = records.y.astype(float)
        predict: Callable[[Any], Any] = make_pipeline(columns, estimator).fit(records.x, y).predict
    return predict
