"""`evaluate_model` beside SACRO-ML and ART, all attacking one and the same model."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import attack_peers, public_data
from benchmarks.cache import cached, open_temporary_client
from benchmarks.peers.targets import SHADOW_MODEL_COUNT, create_model
from benchmarks.tables import format_table, publish_results

# The data, the target, the records in all, and the split.
TARGETS = [
    ("adult", "forest", 40_000, 0),
    ("adult", "boosted", 40_000, 0),
    ("adult", "mlp", 40_000, 0),
    ("location30", "mlp", 5_008, 0),
]
_WITH_TRAIN = (("adult", "forest"), ("location30", "mlp"))
_METRICS = ["auc", "tpr_at_1_percent", "tpr_at_tenth_percent"]


def _create_lookup(records: public_data.Records, values: Any) -> Callable[[Any], Any]:
    def rows(x: Any) -> list[tuple[Any, ...]]:
        return list(map(tuple, pd.DataFrame(x).to_numpy(object)))

    known = dict(zip(rows(records.x), values, strict=True))
    return lambda x: np.array([known[each] for each in rows(x)])


def _evaluate(model: Any, records: public_data.Records, **settings: Any) -> pd.DataFrame:
    """The first half of `records` are the members."""
    half = len(records) // 2
    sides = records.take(slice(half)).pair, records.take(slice(half, None)).pair
    with open_temporary_client() as client:
        return client.evaluate_model(model, *sides, **settings).to_frame().set_index("attack")


@cached
def run_peers(data: str, kind: str, size: int, seed: int) -> tuple[attack_peers.AttackMetrics, Any]:
    return attack_peers.run_attacks(_load_records(data, size, seed), kind, "sacro", "art")


@cached
def run_mefa(
    data: str, kind: str, size: int, seed: int, with_train: bool
) -> attack_peers.AttackMetrics:
    records = _load_records(data, size, seed)
    model = _create_lookup(records, run_peers(data, kind, size, seed)[1])
    encode = _create_lookup(records, attack_peers.encode_records(records).astype(float))

    def train(x: Any, y: Any) -> Callable[[Any], Any]:
        with warnings.catch_warnings(action="ignore"):  # the MLP stops before it converges
            fitted = create_model(kind, len(y)).fit(encode(x), y)
        return lambda rows: fitted.predict_proba(encode(rows))

    settings = {"train": train, "shadow_models": SHADOW_MODEL_COUNT} if with_train else {}
    frame: Any = _evaluate(model, records.take(slice(size // 2)), **settings)
    names = ("lira", "rmia") if with_train else ("loss", "calibrated")
    return {
        f"MeFA {name}{', with `train`' * with_train}": dict(frame.loc[name, _METRICS])
        for name in names
    }


@cached
def evaluate_innocent() -> str:
    data, kind, size, _ = TARGETS[0]
    records = _load_records(data, size, 0)
    model = _create_lookup(records, run_peers(data, kind, size, 0)[1])
    frame = _evaluate(model, records.take(slice(size // 2, None)))
    results = [
        f"{row['auc']:.3f} ({row['auc_low']:.3f} to {row['auc_high']:.3f}) by the {name} attack"
        for name, row in frame.iterrows()
    ]
    return f"On two sets that it never saw, the forest has an AUC of {' and '.join(results)}."


def _load_records(data: str, size: int, seed: int) -> public_data.Records:
    return public_data.LOADERS[data]().shuffle(seed).take(slice(size))


def main() -> None:
    rows = []
    for data, kind, size, seed in TARGETS:
        results = run_peers(data, kind, size, seed)[0] | run_mefa(data, kind, size, seed, False)
        results |= run_mefa(data, kind, size, seed, True) if (data, kind) in _WITH_TRAIN else {}
        for name, each in results.items():
            auc, *rates = map(each.__getitem__, _METRICS)
            cells = [
                f"{auc:.3f}",
                *("not measured" if np.isnan(rate) else f"{rate:.1%}" for rate in rates),
            ]
            rows.append([f"{data}, {kind}", name, *cells])
    header = ["Target", "Attack", "AUC", "TPR at 1% FPR", "At 0.1%"]
    publish_results("attack-peers", f"{format_table(header, rows)}\n\n{evaluate_innocent()}")


if __name__ == "__main__":
    main()
