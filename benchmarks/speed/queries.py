"""Queries to a conviction, beside Welch tests on random members and controls."""

from contextlib import closing
from typing import Any

import numpy as np

from benchmarks.cache import cached, get_store_path
from benchmarks.suspects import ZOO
from benchmarks.welch import count_welch_queries
from benchmarks.zoo import SEEDS, audit_answers, count_queries_to_verdict, geometric_mean
from benchmarks.zoo_splits import MEMBER_COUNT, compute_answers, get_fingerprint_id, get_store_name
from mefa.v1.datasets_pb2 import Dataset
from mefa_server.data.coded_table import find_first_rows
from mefa_server.datasets.files import DatasetFiles
from mefa_server.fingerprints import loading
from mefa_server.storage.credentials import DEFAULT_TENANT
from mefa_server.storage.store import Store, StoreLocation
from mefa_server.tasks.classification.inputs import PROBABILITY


def _load_pool(data: str, seed: int) -> tuple[loading.LoadedFingerprint, Any]:
    """The split's fingerprint, and the row at which each record of its pool was registered."""
    fingerprint = get_fingerprint_id(data, seed, MEMBER_COUNT)
    with closing(
        Store(StoreLocation(get_store_path(get_store_name(data, seed, MEMBER_COUNT))))
    ) as store:
        loaded = loading.load_fingerprint(store, DEFAULT_TENANT, fingerprint)
        dataset = store.get(DEFAULT_TENANT, Dataset, loaded.fingerprint.dataset_id)
        units = DatasetFiles(store.files, dataset.id).load_rows(dataset).units
    return loaded, find_first_rows(units, units.max() + 1)[loaded.pool_metadata.units]


@cached
def count_queries(data: str, seed: int) -> Any:
    """Return the query counts as [suspect, method], for MeFA, the loss test and the RMIA test."""
    (loaded, pool_rows), rng = _load_pool(data, seed), np.random.default_rng(seed)
    arrays = loaded.sequential_tests.artifacts.arrays
    assert arrays.statistics
    pool_metadata = loaded.pool_metadata
    reference_probability = arrays.statistics.middle[:, PROBABILITY].mean(axis=1)
    rows = []
    for name in ZOO:
        vectors = compute_answers(data, seed, name, True, MEMBER_COUNT)
        true = vectors[pool_rows, pool_metadata.labels]
        baselines = [
            count_welch_queries(scores, pool_metadata.is_control, rng)
            for scores in (np.log(true + 1e-12), true / (reference_probability + 1e-12))
        ]
        mefa_queries = count_queries_to_verdict(audit_answers(data, seed, MEMBER_COUNT, vectors)[0])
        rows.append([mefa_queries, *baselines])
    return np.array(rows)


def build_row(data: str) -> list[str]:
    """Beside whichever baseline comes closer, over the suspects that it convicts."""
    mefa_queries, *baselines = np.concatenate([count_queries(data, seed) for seed in SEEDS]).T

    def compute_means(baseline: Any) -> list[float]:
        both = np.isfinite(baseline) & np.isfinite(mefa_queries)
        return [geometric_mean(each[both]) for each in (mefa_queries, baseline)]

    best_baseline = min(
        baselines, key=lambda baseline: compute_means(baseline)[1] / compute_means(baseline)[0]
    )
    mefa_mean, baseline_mean = compute_means(best_baseline)
    return [
        f"Queries to a conviction, {data}",
        f"{mefa_mean:,.0f}; convicts {np.isfinite(mefa_queries).sum()} of {len(mefa_queries)}",
        f"the better Welch test: {baseline_mean:,.0f}; convicts {np.isfinite(best_baseline).sum()}",
        f"{baseline_mean / mefa_mean:.1f}× fewer",
    ]
