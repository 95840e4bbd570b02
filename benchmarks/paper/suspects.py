"""The paper's seven suspect families at ten settings each, on stock libraries.

The settings were fixed before the first run, and differ from the service's references.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost.sklearn import XGBClassifier

from benchmarks import suspects
from benchmarks.public_data import Features, Records

FAMILIES = ("XGB", "DT", "LR-L1", "LR-L2", "SVM", "DNN", "RF")
_C = np.geomspace(0.05, 5, 10)


class GramSvm:
    """scikit-learn's SVC on a kernel from BLAS: the same model, several times faster."""

    def __init__(self, c: float) -> None:
        self._model = CalibratedClassifierCV(SVC(C=c, kernel="precomputed"), ensemble=False, cv=2)

    def fit(self, x: Any, y: Any) -> GramSvm:
        self._x, self._gamma = x, 1 / (x.shape[1] * x.var())
        self._model.fit(rbf_kernel(x, gamma=self._gamma), y)
        return self

    def predict_proba(self, x: Any) -> Any:
        parts = np.array_split(x, len(x) // 5_000 + 1)
        return np.vstack(
            [self._model.predict_proba(rbf_kernel(p, self._x, gamma=self._gamma)) for p in parts]
        )


def create_estimator(family: str, step: int, inputs: int, classes: int) -> Any:
    widths = (150, 32) if inputs < 300 else (840, 180) if classes > 10 else (500, 150)
    factories: dict[str, Callable[[], Any]] = {
        "XGB": lambda: XGBClassifier(
            n_estimators=15 + 3 * step, max_depth=3 + step % 4, max_bin=32, n_jobs=1
        ),
        "DT": lambda: DecisionTreeClassifier(max_depth=9 + 3 * step),
        "LR-L1": lambda: suspects.create_lasso(_C[step], classes).set_params(
            max_iter=100 if classes == 2 else 15
        ),
        "LR-L2": lambda: LogisticRegression(alpha=1 / _C[step], max_iter=200),
        "SVM": lambda: GramSvm(10 * _C[step]),
        "DNN": lambda: MLPClassifier(
            widths, solver="sgd", learning_rate_init=0.01, max_iter=12 + 2 * step, batch_size=100
        ),
        "RF": lambda: RandomForestClassifier(25 + 10 * step),
    }
    return factories[family]()


def compute_answers(family: str, step: int, records: Records, queries: Features) -> Any:
    predict = suspects.fit(
        lambda inputs, classes: create_estimator(family, step, inputs, classes), records, step
    )
    return predict(queries).astype(np.float32)


def drop_singleton_classes(records: Records) -> Records:
    """The SVM's calibration needs two records of each class."""
    _, indices, counts = np.unique(records.y, return_inverse=True, return_counts=True)
    return records.take(np.flatnonzero(counts[indices] > 1))
