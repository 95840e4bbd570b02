"""Compares uniform sealing at 10% with targeted sealing at 3%, on the same splits and suspects."""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mefa
from benchmarks import regressors, suspects
from benchmarks.cache import cached
from benchmarks.public_data import Records
from benchmarks.tables import format_table, publish_results
from benchmarks.zoo_splits import load_split
from mefa.v1.authentication_pb2 import Audit
from mefa_server.fingerprints import loading
from mefa_server.storage.credentials import DEFAULT_TENANT
from mefa_server.storage.store import Store, StoreLocation
from mefa_server.tasks import create_labelled_task
from tests.support import policies

# Each dataset has its title, and another column that a suspect might predict.
DATA = {
    "adult": ("Adult", "sex"),
    "bank": ("Bank", "housing"),
    "letter": ("Letter", None),
    "california": ("California housing", None),
    "diamonds": ("Diamonds", None),
}
SEEDS = range(3)
DESIGNS = {"Uniform, 10%": False, "Targeted, 3%": True}
CLASSIFIERS = (
    *("Forest, 70 trees", "Forest, depth 10", "Tree, depth 8", "15-NN"),
    *("XGBoost, 60 × depth 5", "XGBoost, 60 × depth 3, rate 0.15"),
)
REGRESSORS = (
    *("Forest, 40 trees", "Extra trees, leaves of 5", "Tree, depth 10", "5-NN"),
    *("Histogram boosting", "XGBoost, 200 × depth 4"),
)
_RECORD_COUNT = 5_000
_RECIPIENT_COUNT = 20
_TRACE_BUDGET = 5_000
_OUTLIER_SHARE = 0.05
_LABEL = "label"


def _train(name: str, frame: pd.DataFrame, seed: int, label: str = _LABEL) -> Callable[[Any], Any]:
    records = Records(frame.drop(columns=label), frame[label].to_numpy())
    train = regressors.train if name in REGRESSORS else suspects.train
    return train(name, records, seed)


def _drop_outliers(name: str, frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `frame` without the records that two-fold cross-validation predicts worst."""
    losses, is_first = np.zeros(len(frame)), np.arange(len(frame)) % 2 == 0
    for is_held_out in (is_first, ~is_first):
        predictions = _train(name, frame[~is_held_out], seed)(
            frame[is_held_out].drop(columns=_LABEL)
        )
        labels = frame[_LABEL].to_numpy()[is_held_out]
        if name in REGRESSORS:
            losses[is_held_out] = np.abs(predictions - labels)
        else:
            columns = np.unique(frame[_LABEL][~is_held_out]).searchsorted(labels)
            losses[is_held_out] = -predictions[np.arange(len(labels)), columns]
    return frame[losses.argsort().argsort() < (1 - _OUTLIER_SHARE) * len(frame)]


def _count_queries(result: mefa.AuditResult) -> float:
    return result.queries if result.verdict == "TRAINED" else np.inf


def _simulate_policies(
    store_path: Path, fingerprint_id: str, predict: Any, seed: int
) -> list[bool]:
    """Return whether each label-blind policy of the innocent model `predict` is convicted."""
    with closing(Store(StoreLocation(store_path))) as store:
        loaded = loading.load_fingerprint(store, DEFAULT_TENANT, fingerprint_id)
    schema, metadata = loaded.fingerprint.schema, loaded.pool_metadata
    test: Any = loaded.sequential_tests.get_test(Audit())
    simulator = policies.Simulator(
        create_labelled_task(schema),
        test.scorer,
        int(metadata.is_control.sum()),
        metadata.get_candidate_mask(),
    )
    honest, rng = predict(loaded.features.to_pandas()), np.random.default_rng(seed)
    honest = honest.reshape(len(honest), -1)
    build = policies.build_class_policies if schema.classes else policies.build_regression_policies
    return [
        simulator.convicts_policy(honest, changed, side, "numbers", rng)
        for _, changed in build(honest, metadata.labels, rng)
        for side in (policies.MEMBERS, policies.CONTROLS)
    ]


@cached
def measure_design(data: str, seed: int, targeted: bool) -> dict[str, list[float]]:
    """Return each kind of suspect's queries to a conviction, and the rows that copies lack."""
    records = load_split(data, seed)
    owned, others = (
        part.x.assign(**{_LABEL: part.y})
        for part in (
            records.take(slice(n * _RECORD_COUNT, (n + 1) * _RECORD_COUNT)) for n in (0, 1)
        )
    )
    with tempfile.TemporaryDirectory() as directory:
        with mefa.Client.local(store_path := Path(directory, "store")) as client:
            dataset = client.seal(owned, label=_LABEL, targeted=targeted)
            fingerprint, release = client.fingerprint(dataset), dataset.release()
            names = CLASSIFIERS if fingerprint.classes else REGRESSORS
            forest, boosting = names[0], names[4]

            def audit(name: str, frame: pd.DataFrame) -> float:
                return _count_queries(client.audit(fingerprint, _train(name, frame, seed)))

            copies = [dataset.release(recipient=str(n)) for n in range(_RECIPIENT_COUNT)]
            traces = [
                client.trace(fingerprint, _train(name, copies[0], seed), max_queries=_TRACE_BUDGET)
                for name in (forest, boosting)
            ]
            results: dict[str, list[float]] = {
                "all": [audit(name, release) for name in names],
                "80%": [audit(name, release.sample(frac=0.8, random_state=seed)) for name in names],
                "innocent": [audit(name, others) for name in (forest, boosting)],
                "outliers": [
                    audit(name, _drop_outliers(boosting, release, seed))
                    for name in (forest, boosting)
                ],
                "trace": [
                    min([r.queries for r in each.message.result.recipients], default=np.inf)
                    for each in traces
                ],
                "misnamed": [len(set(each.recipients) - {"0"}) for each in traces],
                "missing": [1 - len(each) / len(owned) for each in copies],
                "other column": [],
            }
            if column := DATA[data][1]:
                other = client.fingerprint(dataset, label=column)
                results["other column"] = [
                    _count_queries(client.audit(other, _train(name, release, seed, column)))
                    for name in (forest, boosting)
                ]
        innocent = _train(boosting, others, seed)
        results["policies"] = [*_simulate_policies(store_path, fingerprint.id, innocent, seed)]
    return results


def _compare_queries(title: str, uniform: list[float], targeted: list[float]) -> list[str]:
    queries = np.array([uniform, targeted])
    both = queries[:, np.isfinite(queries).all(axis=0)]
    counts = [f"{np.isfinite(each).sum()} of {len(each)}" for each in queries]
    if not both.size:
        return [title, *counts, "-", "-"]
    uniform_mean, targeted_mean = np.exp(np.log(both).mean(axis=1))
    ratio = f"{targeted_mean / uniform_mean:.2f}"
    return [title, *counts, f"{uniform_mean:.0f} and {targeted_mean:.0f}", ratio]


def main() -> None:
    runs = {
        (data, seed, targeted): measure_design(data, seed, targeted)
        for seed, data, targeted in itertools.product(SEEDS, DATA, DESIGNS.values())
    }

    def gather(kinds: list[str], names: Any = DATA) -> list[list[float]]:
        keys = list(itertools.product(names, SEEDS, kinds))
        return [
            [value for data, seed, kind in keys for value in runs[data, seed, targeted][kind]]
            for targeted in DESIGNS.values()
        ]

    rows = [_compare_queries(DATA[name][0], *gather(["all", "80%"], [name])) for name in DATA]
    titles = {
        "**All five**": ["all", "80%"],
        "Trained on all of the release": ["all"],
        "Trained on 80% of it": ["80%"],
        "Drops outliers first": ["outliers"],
        "Predicts another column": ["other column"],
        "Traced to one of 20 recipients": ["trace"],
        "Innocent": ["innocent"],
    }
    rows += [_compare_queries(title, *gather(kinds)) for title, kinds in titles.items()]
    summaries: dict[tuple[str, str], Callable[[list[float]], str]] = {
        ("Label-blind policies", "policies"): lambda values: f"{sum(values)} of {len(values)}",
        ("Wrong recipients named", "misnamed"): lambda values: str(sum(values)),
        ("Most rows that a copy lacks", "missing"): lambda values: f"{max(values):.1%}",
    }
    for (title, kind), summarise in summaries.items():
        rows.append([title, *map(summarise, gather([kind])), "", ""])
    header = ["Suspects", *DESIGNS, "Queries", "Ratio"]
    publish_results("sealing-designs", format_table(header, rows))


if __name__ == "__main__":
    main()
