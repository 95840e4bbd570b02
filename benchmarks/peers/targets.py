"""The models that every tool attacks. It needs scikit-learn alone, so both environments load it."""

from typing import Any

from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neural_network import MLPClassifier

SHADOW_MODEL_COUNT = 16


def create_model(kind: str, records: int) -> Any:
    if kind == "mlp":
        batch = min(records // 16, 256)
        return MLPClassifier(
            (128,), alpha=0, batch_size=batch, learning_rate_init=3e-3, max_iter=50, tol=0
        )
    return {"forest": RandomForestClassifier, "boosted": HistGradientBoostingClassifier}[kind]()
