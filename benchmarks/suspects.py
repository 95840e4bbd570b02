"""The suspect zoo: stock models with their own preprocessing, sharing no code with the service."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from opacus import PrivacyEngine
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from xgboost.sklearn import XGBClassifier

from benchmarks.public_data import Features, Records

Predictor = Callable[[Features], NDArray[np.float64]]


class TorchMLP:
    """An MLP trained with Adam or, given `epsilon`, with Opacus's DP-SGD."""

    def __init__(
        self, widths: list[int], epochs: int, dropout: float = 0, epsilon: float | None = None
    ) -> None:
        self.widths, self.epochs, self.dropout, self.epsilon = widths, epochs, dropout, epsilon

    def fit(self, x: NDArray[np.float32], y: NDArray[Any]) -> TorchMLP:
        """`y` holds classes, or a probability per class."""
        classes = y.shape[1] if y.ndim == 2 else int(y.max()) + 1
        sizes = [x.shape[1], *self.widths]
        layers: list[nn.Module] = []
        for inputs, outputs in zip(sizes, self.widths, strict=False):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(self.dropout)]
        self.net = nn.Sequential(*layers, nn.Linear(sizes[-1], classes))
        data = TensorDataset(torch.tensor(x), torch.tensor(y))
        net: Any = self.net
        loss: Any = nn.CrossEntropyLoss()
        optimiser: Any = torch.optim.Adam(net.parameters())
        loader = DataLoader(data, batch_size=128, shuffle=True)
        if self.epsilon is not None:
            net, optimiser, loss, loader = PrivacyEngine(
                accountant="rdp"
            ).make_private_with_epsilon(
                module=net,
                optimizer=torch.optim.SGD(net.parameters(), lr=1.0),
                criterion=loss,
                data_loader=DataLoader(data, batch_size=500),
                target_epsilon=self.epsilon,
                target_delta=1e-5,
                epochs=self.epochs,
                max_grad_norm=1.0,
                grad_sample_mode="ghost",
            )
        for _ in range(self.epochs):
            for batch, labels in loader:
                optimiser.zero_grad()
                loss(net(batch), labels).backward()
                optimiser.step()
        net.eval()
        return self

    def predict_proba(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        with torch.no_grad():
            probabilities: NDArray[np.float32] = self.net(torch.tensor(x)).softmax(1).numpy()
        return probabilities


def create_svm(c: float) -> Any:
    return CalibratedClassifierCV(SVC(C=c, cache_size=1000), ensemble=False, cv=2)


def create_lasso(c: float, classes: int) -> Any:
    if classes == 2:
        return LogisticRegression(alpha=1 / c, l1_ratio=1, solver="liblinear")
    return LogisticRegression(alpha=1 / c, l1_ratio=1, solver="saga", max_iter=30)


# Each entry takes the number of classes.
ZOO: dict[str, Callable[[int], Any]] = {
    "LR, L2, C=0.5": lambda _: LogisticRegression(alpha=2, max_iter=500),
    "LR, L2, C=0.02": lambda _: LogisticRegression(alpha=50, max_iter=500),
    "LR, L1, C=1": lambda classes: create_lasso(1, classes),
    "RBF SVM, C=1": lambda _: create_svm(1),
    "RBF SVM, C=10": lambda _: create_svm(10),
    "Tree, full": lambda _: DecisionTreeClassifier(),
    "Tree, depth 8": lambda _: DecisionTreeClassifier(max_depth=8),
    "Forest, 70 trees": lambda _: RandomForestClassifier(70),
    "Forest, depth 10": lambda _: RandomForestClassifier(max_depth=10),
    "XGBoost, 60 × depth 5": lambda _: XGBClassifier(n_estimators=60, max_depth=5, n_jobs=1),
    "XGBoost, 60 × depth 3, rate 0.15": lambda _: XGBClassifier(
        n_estimators=60, max_depth=3, learning_rate=0.15, n_jobs=1
    ),
    "MLP, two layers, SGD, 30 epochs": lambda _: MLPClassifier(
        (150, 32), solver="sgd", learning_rate_init=0.01, max_iter=30
    ),
    "MLP 256-128, Adam, 50 epochs": lambda _: MLPClassifier((256, 128), max_iter=50),
    "MLP 128-128-64, dropout 0.4": lambda _: TorchMLP([128, 128, 64], epochs=30, dropout=0.4),
    "15-NN": lambda _: KNeighborsClassifier(15),
    "Extra trees, leaves of 3": lambda _: ExtraTreesClassifier(min_samples_leaf=3),
    "Gaussian naive Bayes": lambda _: GaussianNB(),
    "DP-SGD MLP, ε=8": lambda _: TorchMLP([64], epochs=30, epsilon=8),
    "DP-SGD MLP, ε=1": lambda _: TorchMLP([64], epochs=15, epsilon=1),
}


def fit_preprocessor(x: Features) -> Any:
    if isinstance(x, pd.DataFrame):
        return make_column_transformer(
            (StandardScaler(), make_column_selector(dtype_include="number")),
            remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        ).fit(x)
    max_value = float(x.max())
    return FunctionTransformer(lambda rows: rows.reshape(len(rows), -1) / max_value)


def train(name: str, records: Records, seed: int) -> Predictor:
    return fit(lambda inputs, classes: ZOO[name](classes), records, seed)


def fit(make: Callable[[int, int], Any], records: Records, seed: int) -> Predictor:
    """`make` takes the numbers of inputs and classes, and returns an estimator."""
    np.random.seed(seed)  # noqa: NPY002 - estimators with no random_state draw from this
    torch.manual_seed(seed)
    prepare = fit_preprocessor(records.x)
    classes, y = np.unique(records.y, return_inverse=True)
    with warnings.catch_warnings(action="ignore"):  # several stop before they converge, by design
        inputs = prepare.transform(records.x).astype(np.float32)
        model = make(inputs.shape[1], len(classes)).fit(inputs, y)
    return lambda x: np.asarray(model.predict_proba(prepare.transform(x).astype(np.float32)), float)
