"""Loads and caches stored fingerprints for audits."""

import importlib
import threading
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.data.table import drop_outdated_categories
from mefa_server.datasets.files import (
    DatasetFiles,
    StoredPhotos,
    open_pool_photos,
    read_arrow,
)
from mefa_server.datasets.queries import QueryWriter
from mefa_server.formats import archive
from mefa_server.formats.commitment import compute_digest
from mefa_server.formats.evidence import compute_fingerprint_commitment
from mefa_server.formats.fingerprints import (
    ARRAYS_FILE,
    CHANGED_ATTACHMENT,
    FEATURES_FILE,
    POOL_METADATA_FILE,
    UPGRADED_ORDERS_FILE,
    FingerprintArrays,
    PoolMetadata,
    UpgradedOrders,
)
from mefa_server.methods import METHODS
from mefa_server.methods.base import FingerprintArtifacts
from mefa_server.methods.calibrated.influence import InfluenceTest
from mefa_server.methods.calibrated.influence.stored_table import StoredLineup
from mefa_server.methods.calibrated.sequential import CalibratedTest
from mefa_server.stats.arrays import Bools
from mefa_server.stats.looks import SequentialTest
from mefa_server.storage.catalogue import get_versions
from mefa_server.storage.store import Store
from mefa_server.tasks import create_task
from mefa_server.tasks.base import Task

_CACHE_SIZE = 8  # Each entry holds its pool in memory.
_import_lock = threading.Lock()


class SequentialTestFactory:
    """Provides a fingerprint's sequential test for each audit or trace."""

    def __init__(
        self,
        artifacts: FingerprintArtifacts,
        upgraded_orders: bytes = b"",
        influence: InfluenceTest | None = None,
    ) -> None:
        """`upgraded_orders` is the fingerprint's UPGRADED_ORDERS file, if it has one."""
        self._influence = influence
        self.artifacts, self._method = artifacts, METHODS[artifacts.fingerprint.method]
        self.upgraded_order = compute_digest(upgraded_orders) if upgraded_orders else ""
        self._by_order = {"": (artifacts, self._method.create_test(artifacts))}
        if upgraded_orders:
            artifacts = replace(artifacts, arrays=upgrade_arrays(artifacts.arrays, upgraded_orders))
            self._by_order[self.upgraded_order] = artifacts, self._method.create_test(artifacts)

    def get_test(self, audit: Audit, discounted: Bools | None = None) -> SequentialTest[Any]:
        """Return the test for `audit`.

        `discounted` is a mask of the pool records whose answers do not count in this audit.
        """
        artifacts, test = self._by_order[audit.upgraded_order]
        if audit.recipients:
            omitted = np.array([self._get_omissions(name) for name in audit.recipients])
            test = self._method.create_tracing_test(test, artifacts, omitted)
        elif self._influence and (discounted is None or audit.result.HasField("influence")):
            # A discounted record switches the influence test off, unless that has already run.
            assert isinstance(test, CalibratedTest)
            test = replace(test, influence=self._influence)
        if discounted is None:
            return test
        is_unknown = test.plan.is_missing | discounted
        return replace(test, plan=replace(test.plan, is_unknown=is_unknown))

    def _get_omissions(self, recipient: str) -> Bools:
        metadata = self.artifacts.pool_metadata
        omitted, rates = np.zeros(len(metadata.units), bool), metadata.get_omission_rates()
        for index, tracing in enumerate(metadata.tracings):
            is_in_cohort = metadata.cohorts == index
            omitted[is_in_cohort] = tracing.get_omission_mask(
                recipient, metadata.units[is_in_cohort], rates[is_in_cohort]
            )
        return omitted


def upgrade_arrays(arrays: FingerprintArrays, upgraded_orders: bytes) -> FingerprintArrays:
    """Return `arrays` with the query orders and rivals of the file `upgraded_orders`."""
    orders = archive.load(upgraded_orders, UpgradedOrders)
    return replace(
        arrays, order=orders.order, tracing_order=orders.tracing_order, rivals=orders.rivals
    )


@dataclass(frozen=True)
class LoadedFingerprint:
    """A stored fingerprint, with all that is needed to send queries and test answers."""

    fingerprint: Fingerprint
    sequential_tests: SequentialTestFactory
    pool_metadata: PoolMetadata
    features: pa.Table  # Indexed by pool record.
    photos: StoredPhotos
    writer: QueryWriter
    task: Task
    is_recorded: (
        Bools  # The pool records that this process knows to be stored as disclosed or skipped.
    )
    commitment: str  # Also set for a fingerprint from format 2, whose message has none.
    version: int  # The version in the catalogue, which an erasure increments.


def import_scipy() -> None:
    """Import scipy.optimize, which start-up omits and two threads must not import at once."""
    with _import_lock:
        importlib.import_module("scipy.optimize")


class _CacheKey(NamedTuple):
    store: Store
    tenant: str
    id: str


_cache: dict[_CacheKey, LoadedFingerprint] = {}  # Ordered from least to most recently used.
_cache_lock = threading.Lock()


def load_fingerprint(
    store: Store, tenant: str, fingerprint_id: str, min_version: int = 0
) -> LoadedFingerprint:
    """Return a fingerprint from the cache, or read it from `store`.

    A cached copy is reloaded if its version is below `min_version`. The caller must check that the
    fingerprint still exists, and which records have been erased.
    """
    key = _CacheKey(store, tenant, fingerprint_id)
    loaded = _cache.get(key)
    if loaded is None or loaded.version < min_version:
        loaded = _read_fingerprint(*key)
    with _cache_lock:
        _cache.pop(key, None)
        _cache[key] = loaded
        if len(_cache) > _CACHE_SIZE:
            # Evict from the tenant with the most entries, so that it cannot displace other tenants'
            # entries.
            entry_counts = Counter(each.tenant for each in _cache)
            del _cache[max(_cache, key=lambda each: entry_counts[each.tenant])]
    return loaded


def evict_stale_fingerprints(store: Store) -> None:
    """Evict the cached fingerprints that any replica has deleted, or erased records from."""
    with _cache_lock:
        versions = {key: loaded.version for key, loaded in _cache.items()}
    if versions:
        with store.database.read() as connection:
            stored = get_versions(connection, [each.id for each in versions])
        with _cache_lock:
            for key in (each for each in versions if stored.get(each.id) != versions[each]):
                _cache.pop(key, None)


def clear_fingerprint_cache() -> None:
    _cache.clear()


def _read_fingerprint(store: Store, tenant: str, fingerprint_id: str) -> LoadedFingerprint:
    import_scipy()
    with store.read(tenant) as catalogue:
        fingerprint, version = catalogue.get_with_version(Fingerprint, fingerprint_id)
        dataset = catalogue.get(Dataset, fingerprint.dataset_id)
        read = partial(store.files.get, fingerprint.id)
        metadata = archive.load(read(POOL_METADATA_FILE), PoolMetadata)
        features = read_arrow(read(FEATURES_FILE))
        is_unsent = metadata.is_missing | catalogue.get_flags(
            fingerprint.id, CHANGED_ATTACHMENT, len(features)
        )
    artifacts = FingerprintArtifacts(
        fingerprint, archive.load(read(ARRAYS_FILE), FingerprintArrays), read, metadata
    )
    is_upgraded = UPGRADED_ORDERS_FILE in store.files.list_names(fingerprint.id)
    current = dataset if fingerprint.independent_changes else None
    photos = open_pool_photos(store, tenant, metadata.cohort_ids, current)
    sendable = _hide_old_categories(features, is_unsent, DatasetFiles(store.files, dataset.id))
    influence = None
    if look_size := artifacts.arrays.influence_look_size:
        lineup = StoredLineup(store, tenant, dataset, fingerprint.schema, metadata)
        queries = features.take(artifacts.arrays.order.records[:look_size])
        influence = InfluenceTest(look_size, queries, lineup.run_test)
    upgraded_orders = read(UPGRADED_ORDERS_FILE) if is_upgraded else b""
    return LoadedFingerprint(
        fingerprint,
        SequentialTestFactory(artifacts, upgraded_orders, influence),
        metadata,
        features,
        photos,
        QueryWriter(sendable, photos),
        create_task(fingerprint.schema),
        np.zeros(len(features), bool),
        fingerprint.commitment or compute_fingerprint_commitment(fingerprint, read, metadata),
        version,
    )


def _hide_old_categories(features: pa.Table, is_unsent: Bools, files: DatasetFiles) -> pa.Table:
    """Drop the categories that the version no longer has, since Arrow queries list them all."""
    categorical = [field for field in features.schema if pa.types.is_dictionary(field.type)]
    if not (categorical and is_unsent.any()):
        return features
    indices = pa.array(np.arange(len(features)), mask=is_unsent)
    for field in categorical:
        column = features[field.name].take(indices)
        features = features.set_column(features.column_names.index(field.name), field, column)
    return drop_outdated_categories(features, next(files.iter_batches()))
