"""Stable models as a licensee would fit them, with scikit-learn and their own preprocessing."""

import warnings
from collections.abc import Callable
from typing import Any

from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    GammaRegressor,
    Lasso,
    LinearRegression,
    LogisticRegression,
    Ridge,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    KBinsDiscretizer,
    OneHotEncoder,
    SplineTransformer,
    StandardScaler,
    TargetEncoder,
)

from benchmarks.public_data import Records


def _create_pipeline(estimator: Any, numbers: Any = None, categories: Any = None) -> Any:
    """By default, numbers are imputed and standardised, and categories are one-hot encoded."""
    columns = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), numbers or StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=categories or OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        sparse_threshold=0,
    )
    return make_pipeline(columns, estimator)


def _create_logistic() -> Any:
    return LogisticRegression(max_iter=500)


def _scale_target(estimator: Any) -> Any:
    return TransformedTargetRegressor(estimator, transformer=StandardScaler())


def _create_scorecard() -> Any:
    """Bin each number, encode each bin and category by its label rate, and weight the results."""
    binned = make_pipeline(KBinsDiscretizer(8, encode="ordinal"), TargetEncoder())
    return _create_pipeline(_create_logistic(), binned, TargetEncoder())


CLASSIFIERS: dict[str, Callable[[], Any]] = {
    "Logistic regression": lambda: _create_pipeline(_create_logistic()),
    "LDA": lambda: _create_pipeline(LinearDiscriminantAnalysis()),
    "Gaussian naive Bayes, numeric columns": lambda: _create_pipeline(GaussianNB(), None, "drop"),
    "Gaussian naive Bayes, one-hot columns too": lambda: _create_pipeline(GaussianNB()),
    "Scorecard": _create_scorecard,
    "Spline logistic regression": lambda: _create_pipeline(_create_logistic(), SplineTransformer()),
}
REGRESSORS: dict[str, Callable[[], Any]] = {
    "Least squares": lambda: _create_pipeline(LinearRegression()),
    "Ridge": lambda: _create_pipeline(Ridge(100)),
    "Lasso": lambda: _create_pipeline(_scale_target(Lasso(0.01))),
    "Gamma regression": lambda: _create_pipeline(GammaRegressor(alpha=0.01, max_iter=500)),
    "Spline least squares": lambda: _create_pipeline(LinearRegression(), SplineTransformer()),
}


def fit_model(name: str, records: Records) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Constant columns and bins are harmless.
        return (CLASSIFIERS | REGRESSORS)[name]().fit(*records.pair)


def get_predictor(model: Any) -> Callable[[Any], Any]:
    predict: Callable[[Any], Any] = getattr(model, "predict_proba", model.predict)
    return predict
