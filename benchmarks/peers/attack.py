"""Attacks a MODEL target on DATA.npz with each TOOL, sacro or art, and prints JSON.

It then overwrites DATA.npz with the target's answers. Run it as a module of `benchmarks`.
"""

import json
import logging
import sys
import tempfile
import time
import warnings
from typing import Any

import numpy as np
from art.attacks.inference.membership_inference import MembershipInferenceBlackBox, ShadowModels
from art.estimators.classification import SklearnClassifier
from sacroml.attacks.likelihood_attack import LIRAAttack
from sacroml.attacks.target import Target
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.peers.targets import SHADOW_MODEL_COUNT, create_model


class ScoredLira(LIRAAttack):  # type: ignore[misc]
    """Keeps each record's score, so that every tool's rates are computed the same way."""

    def _save_attack_metrics(self, scores: Any, *rest: Any) -> None:
        self.scores = np.array(scores)[:, 1]
        super()._save_attack_metrics(scores, *rest)


def compute_metrics(scores: Any, seconds: float) -> dict[str, float]:
    members = np.arange(len(scores)) < len(scores) / 2
    false_rates, true_rates, _ = roc_curve(members, np.nan_to_num(scores), drop_intermediate=False)
    auc = roc_auc_score(members, np.nan_to_num(scores))
    rates = {"tpr_at_1_percent": 0.01, "tpr_at_tenth_percent": 0.001}
    results = {name: true_rates[false_rates <= rate].max() for name, rate in rates.items()}
    return {"auc": auc, **results, "seconds": seconds}


def run_sacro(model: Any, x: list[Any], y: list[Any]) -> dict[str, Any]:
    """Each mode after the first reuses the stored shadow models, so the first gives the time."""
    target = Target(model=model, X_train=x[0], y_train=y[0], X_test=x[1], y_test=y[1])
    results = {}
    seconds = 0.0
    with tempfile.TemporaryDirectory() as directory:
        for mode, fixed in (
            ("offline", False),
            ("online-carlini", False),
            ("online-carlini", True),
        ):
            started = time.perf_counter()
            attack = ScoredLira(directory, False, SHADOW_MODEL_COUNT, mode=mode, fix_variance=fixed)
            attack.attack(target)
            seconds = seconds or time.perf_counter() - started
            name = f"SACRO-ML LiRA, {mode}{', fixed variance' * fixed}"
            results[name] = compute_metrics(attack.scores, seconds)
    return results


def run_art(model: Any, x: list[Any], y: list[Any]) -> dict[str, Any]:
    started, wrapped = time.perf_counter(), SklearnClassifier(model)
    one_hot = [np.eye(len(model.classes_))[part] for part in y]
    shadows = ShadowModels(wrapped, num_shadow_models=SHADOW_MODEL_COUNT)
    inside, outside = shadows.generate_shadow_dataset(np.vstack(x[2:]), np.vstack(one_hot[2:]))
    attack = MembershipInferenceBlackBox(wrapped, attack_model_type="gb")
    attack.fit(inside[0], inside[1], outside[0], outside[1], inside[2], outside[2])
    scores = attack.infer(np.vstack(x[:2]), np.vstack(one_hot[:2]), probabilities=True).ravel()
    return {"ART shadow models": compute_metrics(scores, time.perf_counter() - started)}


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    with np.load(sys.argv[1]) as data:
        # SACRO-ML fails on float32 probabilities that round to 1.
        x, y = np.split(data["x"].astype(float), 4), np.split(data["y"], 4)
    model = create_model(sys.argv[2], len(x[0])).fit(x[0], y[0])
    np.savez(sys.argv[1], answers=model.predict_proba(np.vstack(x)))
    results: dict[str, Any] = {}
    for tool in sys.argv[3:]:
        results |= {"sacro": run_sacro, "art": run_art}[tool](model, x, y)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
