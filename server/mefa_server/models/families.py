"""Registers the classifier and regressor families without importing a training library."""

import importlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from mefa_server.models.pool import Pool

# These are the views of text and photos. An encoder provides the embedding and the early layer.
WORDS, CHARACTERS = "words", "characters"
EMBEDDING, EARLY, EMBEDDING_AND_WORDS = "embedding", "early", "embedding and words"
EMBEDDED_VIEWS = {EMBEDDING, EARLY, EMBEDDING_AND_WORDS}
_HEAD_SETTINGS: dict[str, Any] = {
    "epochs": 8,
    "batch_size": 128,
    "learning_rate": 3e-3,
    "final_rate_ratio": 0,
    "min_steps": 150,
}


class LazyTrainer:
    """A `Trainer` that names its function, and imports it only when it is needed.

    `LazyTrainer("estimators.train_forest", tree_count=30)(records, seed)` calls
    `mefa_server.models.estimators.train_forest(records, seed, tree_count=30)`.
    """

    def __init__(
        self, function: str, *, needs_images: bool = False, view: str = "", **settings: Any
    ) -> None:
        self.needs_images, self.view = needs_images, view
        self._function, self._settings = function, settings

    def __call__(self, records: Pool, seed: int) -> Any:
        return self.load()(records, seed)

    def load(self) -> Callable[[Pool, int], Any]:
        """Import the training function, and return it with its settings bound."""
        module, _, name = f"{__package__}.{self._function}".rpartition(".")
        return partial(getattr(importlib.import_module(module), name), **self._settings)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle the loaded function, as Dask workers limit threads only in imported libraries."""
        return self.load().__reduce__()


# The slowest families come first, so that workers finish together.
FAMILIES = {
    "cnn": LazyTrainer(
        "networks.train_cnn", needs_images=True, channels=(8, 16), hidden=(64,), epochs=5,
        batch_size=64, learning_rate=3e-3, final_rate_ratio=0.2, min_steps=200,
    ),
    "tuned_lr": LazyTrainer(
        "estimators.train_logistic", view=EMBEDDING_AND_WORDS, c=5, max_iter=25
    ),
    "character_lr": LazyTrainer("estimators.train_logistic", view=CHARACTERS, c=10, max_iter=25),
    "word_lr": LazyTrainer("estimators.train_logistic", view=WORDS, c=5, max_iter=25),
    "tuned_mlp": LazyTrainer("networks.train_dense", view=EARLY, hidden=(128,), **_HEAD_SETTINGS),
    "head_svm": LazyTrainer("instance_based.train_kernel_svm", view=EMBEDDING, c=3.0),
    "head_mlp": LazyTrainer("networks.train_dense", view=EMBEDDING, hidden=(96,), **_HEAD_SETTINGS),
    "head_knn": LazyTrainer("instance_based.train_knn", view=EMBEDDING, k=12),
    "early_lr": LazyTrainer("estimators.train_logistic", view=EARLY, c=0.3, max_iter=30),
    "head_lr": LazyTrainer("estimators.train_logistic", view=EMBEDDING, c=1.0, max_iter=30),
    "strong_head_lr": LazyTrainer("estimators.train_logistic", view=EMBEDDING, c=0.03, max_iter=30),
    "xgboost": LazyTrainer("estimators.train_boosting", rounds=50, max_depth=6, learning_rate=0.3),
    "forest": LazyTrainer("estimators.train_forest", tree_count=30),
    "dnn": LazyTrainer(
        "networks.train_dense", hidden=(128, 64), epochs=12, batch_size=256, learning_rate=8e-3,
        min_steps=150,
    ),
    "shallow_boosting": LazyTrainer(
        "estimators.train_boosting", rounds=40, max_depth=3, learning_rate=0.25
    ),
    "knn": LazyTrainer("instance_based.train_knn", k=12),
    "shallow_forest": LazyTrainer("estimators.train_forest", tree_count=30, max_depth=9),
    "svm": LazyTrainer("instance_based.train_kernel_svm", c=3.0, landmark_count=600),
    "lr_l1": LazyTrainer(
        "networks.train_dense", hidden=(), epochs=12, batch_size=512, learning_rate=0.12, l1=0.7,
        final_rate_ratio=0, min_steps=100,
    ),
    "dp_mlp": LazyTrainer(
        "networks.train_dense", clip=1.0, noise=0.5, hidden=(48,), epochs=10, batch_size=400,
        learning_rate=1.5, use_adam=False, min_steps=100,
    ),
    "tree": LazyTrainer("estimators.train_tree"),
    "lr_l2": LazyTrainer("estimators.train_logistic", c=1.0),
    "brief_mlp": LazyTrainer(
        "networks.train_dense", hidden=(96,), epochs=8, batch_size=128, learning_rate=3e-3,
        final_rate_ratio=0, min_steps=100,
    ),
    "shallow_tree": LazyTrainer("estimators.train_tree", max_depth=6),
    "strong_lr": LazyTrainer("estimators.train_logistic", c=0.03),
}  # fmt: skip


REGRESSION_FAMILIES = {
    "cnn": LazyTrainer(
        "regressors.train_cnn", needs_images=True, channels=(16, 32), hidden=(64,), epochs=5,
        batch_size=64, learning_rate=3e-3, final_rate_ratio=0.2, min_steps=200,
    ),
    "tuned_lr": LazyTrainer("regressors.train_linear", view=EMBEDDING_AND_WORDS, c=1.0),
    "character_lr": LazyTrainer("regressors.train_linear", view=CHARACTERS, c=1.0),
    "word_lr": LazyTrainer("regressors.train_linear", view=WORDS, c=1.0),
    "tuned_mlp": LazyTrainer("regressors.train_dense", view=EARLY, hidden=(128,), **_HEAD_SETTINGS),
    "head_svm": LazyTrainer("regressors.train_kernel_svm", view=EMBEDDING, c=3.0),
    "head_knn": LazyTrainer("regressors.train_knn", view=EMBEDDING, k=12),
    "head_lr": LazyTrainer("regressors.train_linear", view=EMBEDDING, c=0.1),
    "forest": LazyTrainer("regressors.train_forest", tree_count=16),
    "dnn": LazyTrainer(
        "regressors.train_dense", hidden=(128, 64), epochs=30, batch_size=256, learning_rate=3e-3,
        final_rate_ratio=0.1, min_steps=400,
    ),
    "xgboost": LazyTrainer("regressors.train_boosting", rounds=50, max_depth=6, learning_rate=0.3),
    "smooth_boosting": LazyTrainer(
        "regressors.train_boosting", rounds=40, max_depth=6, learning_rate=0.2, min_leaf_size=15
    ),
    "shallow_boosting": LazyTrainer(
        "regressors.train_boosting", rounds=50, max_depth=3, learning_rate=0.25
    ),
    "extra_trees": LazyTrainer(
        "regressors.train_forest", tree_count=16, extra_trees=True, min_leaf_size=3
    ),
    "svm": LazyTrainer("regressors.train_kernel_svm", c=1.0, reweightings=2),
    "knn": LazyTrainer("regressors.train_knn", k=5),
    "tree": LazyTrainer("regressors.train_tree"),
    "shallow_tree": LazyTrainer("regressors.train_tree", max_depth=7),
    "lr_l2": LazyTrainer("regressors.train_linear", c=1.0),
}  # fmt: skip


def select_families(
    families: Mapping[str, LazyTrainer],
    requested: Collection[str],
    has_images: bool,
    views: Collection[str] = (),
) -> list[str]:
    """Return the names of the `families` that are applicable to the data.

    Args:
        families: The registry to select from.
        requested: The names to restrict the result to, or empty for no restriction.
        has_images: Whether the records are images.
        views: The views that the pool has.
    """
    return [
        name
        for name, family in families.items()
        if (has_images or not family.needs_images)
        and family.view in ("", *views)
        and (name in requested or not requested)
    ]


def import_training_libraries() -> None:
    """Import every family's training library.

    Call this before forking workers, or each worker imports the libraries itself.
    """
    for family in (*FAMILIES.values(), *REGRESSION_FAMILIES.values()):
        family.load()
