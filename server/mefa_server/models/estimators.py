"""Trains scikit-learn and XGBoost models, and converts them to ONNX nodes.

The conversion is vectorised, and omits the zero weights of a leaf. For a forest, skl2onnx takes
over ten times as long, which is about as long as training or longer, and with 26 classes its
file is five times as large.
"""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import f_classif, f_regression
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from xgboost.sklearn import XGBClassifier, XGBModel

from mefa_server.models.model import Chain, GraphBuilder, Model, Projection
from mefa_server.models.networks import DenseModel
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Floats, Ints

_NO_CHILD = -1  # the child index of a leaf, in scikit-learn and in XGBoost

# These three limits bound the cost of a fit as the number of columns or classes grows.
COLUMNS_PER_SPLIT = 128
_MAX_LEAF_VALUES = 3_000_000  # leaves × classes in one forest
_MAX_BOOSTED_TREES = 400  # rounds × classes
_MIN_PROBABILITY = 1e-300  # This has a finite logarithm, and is 0 in float32.
_MIN_ROUNDS = 2  # Boosting needs more than one round.
_BINS, _WIDE_INPUT_BIN_COUNT = (
    256,
    16,
)  # XGBoost's default, and fewer where histograms are the main cost


class _Tree(NamedTuple):
    """One decision tree, as arrays indexed by node."""

    left: Ints
    right: Ints
    columns: Ints
    thresholds: Floats
    values: Floats  # [node, output]: a leaf's contribution to each output


def _add_averaged_trees(graph: GraphBuilder, x: str, fitted: Any) -> str:
    """Add a scikit-learn tree or forest to `graph`, and return the name of its output."""
    fitted_trees = [estimator.tree_ for estimator in getattr(fitted, "estimators_", [fitted])]
    trees = []
    for tree in fitted_trees:
        # Rounded down, a threshold splits float32 values as it did before.
        nearest = tree.threshold.astype(np.float32)
        rounded = np.where(nearest > tree.threshold, np.nextafter(nearest, -np.inf), nearest)
        values = tree.value[:, 0] / len(fitted_trees)
        trees.append(_Tree(tree.children_left, tree.children_right, tree.feature, rounded, values))
    return _add_tree_ensemble(graph, x, trees, b"BRANCH_LEQ")


def _add_boosted_trees(graph: GraphBuilder, x: str, fitted: Any) -> str:
    """Add an XGBoost model to `graph`, and return the name of its output."""
    learner = json.loads(fitted.get_booster().save_raw("json"))["learner"]
    booster = learner["gradient_booster"]["model"]
    output_count, row = getattr(fitted, "n_classes_", 1), np.zeros((1, fitted.n_features_in_))
    margins = fitted.predict(row, output_margin=True)
    base_margin = margins - fitted.predict(
        row, output_margin=True, base_margin=np.zeros_like(margins)
    )
    # A binary classifier has trees only for the second class.
    output_vectors = np.eye(output_count, dtype=np.float32)[output_count - base_margin.size :]
    keys = "left_children", "right_children", "split_indices", "split_conditions"
    trees = []
    for tree, output in zip(booster["trees"], booster["tree_info"], strict=True):
        # A leaf stores its value in place of a split condition.
        left, right, columns, conditions = (np.array(tree[key]) for key in keys)
        trees.append(
            _Tree(left, right, columns, conditions, conditions[:, None] * output_vectors[output])
        )
    total = graph.add_node(
        "Add",
        _add_tree_ensemble(graph, x, trees, b"BRANCH_LT"),
        base_margin.ravel() @ output_vectors,
    )
    return graph.add_node("Softmax", total) if output_count > 1 else total


def _add_tree_ensemble(
    graph: GraphBuilder, x: str, trees: Sequence[_Tree], branch_mode: bytes
) -> str:
    left, right, columns, thresholds, values = map(np.concatenate, zip(*trees, strict=True))
    sizes, is_leaf = [len(tree.left) for tree in trees], left == _NO_CHILD
    tree_ids = np.arange(len(trees)).repeat(sizes)
    node_ids = np.concatenate([np.arange(size) for size in sizes])
    # Most classes have zero weight in a leaf and are omitted. The first class is always included.
    leaves, outputs = np.nonzero(
        is_leaf[:, None] & ((values != 0) | (np.arange(values.shape[1]) == 0))
    )
    return graph.add_node(
        "TreeEnsembleRegressor",
        x,
        domain="ai.onnx.ml",
        n_targets=values.shape[1],
        nodes_treeids=tree_ids,
        nodes_nodeids=node_ids,
        nodes_modes=np.where(is_leaf, b"LEAF", branch_mode),
        nodes_featureids=columns.clip(0),
        nodes_values=thresholds,
        nodes_truenodeids=left.clip(0),
        nodes_falsenodeids=right.clip(0),
        target_treeids=tree_ids[leaves],
        target_nodeids=node_ids[leaves],
        target_ids=outputs,
        target_weights=values[leaves, outputs],
    )


@dataclass(frozen=True)
class Estimator:
    """Adapts a fitted scikit-learn or XGBoost estimator to the `Model` protocol."""

    fitted: Any

    def predict(self, x: Floats) -> Floats:
        predict = getattr(self.fitted, "predict_proba", self.fitted.predict)
        return np.asarray(predict(x), np.float32).reshape(x.shape[0], -1)

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        if isinstance(self.fitted, XGBModel):
            return _add_boosted_trees(graph, x, self.fitted)
        if not hasattr(self.fitted, "coef_"):
            return _add_averaged_trees(graph, x, self.fitted)
        weights, bias = np.atleast_2d(self.fitted.coef_).T, np.ravel(self.fitted.intercept_)
        # A binary classifier has only the second class's logit.
        if is_classifier(self.fitted) and len(bias) == 1:
            weights, bias = weights * [0, 1], bias * [0, 1]
        return DenseModel(((weights, bias),)).add_to_graph(graph, x)


def _fit_classifier(estimator: Any, records: Pool) -> Model:
    """Fit `estimator`, and return a model with a column for every class, even an absent one."""
    present_classes, y = np.unique(records.y, return_inverse=True)
    if len(present_classes) == 1:
        return _fit_constant(records)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # iterations are capped on purpose
        warnings.filterwarnings("ignore", "The number of unique classes")
        model = Estimator(estimator.fit(records.x, y))
    if len(present_classes) == records.class_count:
        return model
    return Chain(model, Projection(np.eye(records.class_count, dtype=np.float32)[present_classes]))


def _fit_constant(records: Pool) -> Model:
    frequencies = np.bincount(records.y, minlength=records.class_count) / len(records)
    logits = np.log(frequencies.clip(_MIN_PROBABILITY)).astype(np.float32)
    return DenseModel(((np.zeros((records.x.shape[1], records.class_count), np.float32), logits),))


def train_logistic(records: Pool, seed: int, *, c: float = 1.0, max_iter: int = 100) -> Model:
    """Train logistic regression with the inverse L2 penalty `c`, for at most `max_iter` steps."""
    return _fit_classifier(LogisticRegression(alpha=1 / c, max_iter=max_iter), records)


def train_tree(records: Pool, seed: int, *, max_depth: int | None = None) -> Model:
    """Train a decision tree classifier."""
    max_features = min(records.x.shape[1], COLUMNS_PER_SPLIT)
    estimator = DecisionTreeClassifier(
        max_depth=max_depth,
        max_features=max_features,
        max_leaf_nodes=_get_leaf_limit(records, tree_count=1),
        random_state=seed,
    )
    return _fit_classifier(estimator, records)


def train_forest(
    records: Pool, seed: int, *, tree_count: int, max_depth: int | None = None
) -> Model:
    """Train a random forest classifier."""
    estimator = RandomForestClassifier(
        tree_count,
        max_depth=max_depth,
        max_leaf_nodes=_get_leaf_limit(records, tree_count),
        random_state=seed,
    )
    return _fit_classifier(estimator, records)


def train_boosting(
    records: Pool, seed: int, *, rounds: int, max_depth: int, learning_rate: float
) -> Model:
    """Train an XGBoost classifier, with fewer than `rounds` rounds if there are many classes."""
    rounds = int(np.clip(_MAX_BOOSTED_TREES // records.class_count, _MIN_ROUNDS, rounds))
    estimator = XGBClassifier(
        n_estimators=rounds, **get_boosting_settings(records, seed, max_depth, learning_rate)
    )
    return fit_on_selected_columns(partial(_fit_classifier, estimator), records, seed)


def get_boosting_settings(
    records: Pool, seed: int, max_depth: int, learning_rate: float
) -> dict[str, Any]:
    """Return the XGBoost arguments that classifiers and regressors share."""
    return {
        "max_depth": max_depth,
        "learning_rate": learning_rate,
        "max_bin": _BINS if records.x.shape[1] <= COLUMNS_PER_SPLIT else _WIDE_INPUT_BIN_COUNT,
        "n_jobs": 1,
        "random_state": seed,
    }


def fit_on_selected_columns(fit: Callable[[Pool], Model], records: Pool, seed: int) -> Model:
    """Call `fit`, on a sample of the columns if `records` has more than `COLUMNS_PER_SPLIT`.

    The sample favours columns that are related to the label. XGBoost's own column sampling saves
    little, because it still counts the values of every column.
    """
    width = records.x.shape[1]
    if width <= COLUMNS_PER_SPLIT:
        return fit(records)
    with warnings.catch_warnings(action="ignore"):  # about constant columns
        relevance = (f_classif if records.class_count else f_regression)(records.x, records.y)[0]
    weights = np.sqrt(np.nan_to_num(relevance).clip(0))
    random_keys = np.random.default_rng(seed).exponential(size=width)
    columns = np.sort(np.argsort(-weights / random_keys)[:COLUMNS_PER_SPLIT])
    selection = (np.arange(width)[:, None] == columns).astype(np.float32)
    return Chain(Projection(selection), fit(replace(records, x=records.x[:, columns])))


def _get_leaf_limit(records: Pool, tree_count: int) -> int | None:
    """Return the maximum leaves per tree, or None if `records` is too small to reach the limit."""
    limit = _MAX_LEAF_VALUES // (tree_count * records.class_count)
    return max(limit, 2) if limit < len(records) // 2 else None
