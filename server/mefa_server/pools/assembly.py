"""Assembles the pool of records that a fingerprint is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa.v1.datasets_pb2 import Dataset, Schema
from mefa.v1.fingerprints_pb2 import Mask
from mefa_server.data.coded_table import combine_hashes, find_first_rows
from mefa_server.data.encoding import (
    THUMBNAIL_SHAPE,
    Encoding,
    fit_encoding,
)
from mefa_server.data.record_kinds import PhotoReader
from mefa_server.data.table import (
    blank_rows,
    check_column_values,
    decode_dictionary,
)
from mefa_server.datasets.cohorts import find_queryable_cohorts, has_controls
from mefa_server.datasets.files import CohortFiles, DatasetFiles, open_pool_photos, serialize_arrow
from mefa_server.datasets.schemas import get_feature_names, get_image_shape, get_used_column_names
from mefa_server.encoders.settings import EncoderSettings
from mefa_server.errors import PreconditionError
from mefa_server.formats import archive
from mefa_server.formats.cell_codes import compute_column_codes
from mefa_server.formats.cohorts import NOT_IN_LINEUP, Cohort, Roles
from mefa_server.formats.datasets import ABSENT, PRESENT, REMOVED_BEFORE_DISCLOSURE, RowMetadata
from mefa_server.formats.fingerprints import FEATURES_FILE, POOL_METADATA_FILE, PoolMetadata
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.storage.files import FileStore
from mefa_server.storage.store import Store

_MIN_QUERYABLE_RECORDS = 20  # The minimum number of records in a look.


class LabelReader(Protocol):
    """The part of `Task` that assembling a pool needs."""

    schema: Schema
    no_label: Any
    max_pool_size: int

    def extract_labels(self, values: Mapping[str, pa.ChunkedArray], is_present: Bools) -> Labels:
        """Return each record's label from the columns in `values`, or `no_label`."""

    def get_labelled_mask(self, labels: Labels) -> Bools:
        """Return whether each of `labels` differs from `no_label`."""


@dataclass(kw_only=True)
class TrainingExamples:
    """Labelled records, with the encoding that turns them into model inputs."""

    schema: Schema
    features: pa.Table
    labels: Labels
    read_photo: PhotoReader  # Reads the cells of a photo column in `features`.
    encoders: EncoderSettings = field(default_factory=EncoderSettings)
    excluded_mask: Bools | None = None  # Records that are excluded from training, as in `Pool`.

    @cached_property
    def encoding(self) -> Encoding:
        return fit_encoding(self.features)[0]

    @cached_property
    def encoded(self) -> Floats:
        return self.encoding.encode(self.features, self.read_photo)

    def create_pool(self) -> Pool:
        """Return the encoded records and their labels as a training pool."""
        has_thumbnails = self.encoding.get_column_names("photo") and not self.encoding.is_tabular
        shape = THUMBNAIL_SHAPE if has_thumbnails else get_image_shape(self.schema)
        class_count = len(self.schema.classes)
        return Pool(self.encoded, self.labels, class_count, shape, excluded_mask=self.excluded_mask)


type Columns = Mapping[str, pa.ChunkedArray]


@dataclass(frozen=True)
class Changes:
    """Which of a cohort's pool records have changed, and the values that the version holds.

    Attributes:
        is_changed: False for a record that the version lacks.
        current: The columns for the whole pool, with the version's values for changed records.
    """

    is_changed: Bools
    current: Columns


@dataclass(frozen=True)
class ChangeFinder:
    files: DatasetFiles
    dataset: Dataset

    def find_changes(self, cohort_id: str, pool_records: Ints, committed: Columns) -> Changes:
        """Compare `committed`, which has a row for each of `pool_records`, with the version.

        Cells are compared as for identity, so a change of type or letter case is no change.
        """
        pool_size = len(pool_records)
        if not self.dataset.changes.kept:  # Every value was committed with this version.
            return Changes(np.zeros(pool_size, bool), committed)
        rows = self._rows
        is_in_cohort = rows.cohorts == rows.cohort_ids.index(cohort_id)
        is_selected = is_in_cohort & rows.is_present & np.isin(rows.records, pool_records)
        table, records = self.files.read_records(is_selected), rows.records[is_selected]
        joined = {
            name: pa.chunked_array(
                [*values.chunks, *decode_dictionary(table[name]).chunks], values.type
            )
            for name, values in committed.items()
        }
        codes = [compute_column_codes(name, values).get_codes() for name, values in joined.items()]
        hashes = combine_hashes([np.concatenate([pool_records, records]).astype(np.uint64), *codes])
        # A record can have several rows, and it is unchanged if any of them is.
        version_rows = find_first_rows(records, int(pool_records.max()) + 1)[pool_records]
        is_changed = (version_rows >= 0) & ~np.isin(hashes[:pool_size], hashes[pool_size:])
        indices = np.where(is_changed, pool_size + version_rows, np.arange(pool_size))
        return Changes(is_changed, {name: values.take(indices) for name, values in joined.items()})

    @cached_property
    def _rows(self) -> RowMetadata:
        return self.files.load_rows(self.dataset)


@dataclass(kw_only=True)
class FingerprintPool(TrainingExamples):
    """A fingerprint's pool: its records, and the metadata of their cohorts and roles."""

    pool_metadata: PoolMetadata
    cohorts: list[Cohort]  # In the order of the metadata's cohort ids.
    late_columns: list[str]  # Columns that were added to some cohort after its release.
    is_changed: Bools  # Whether each record has current values instead of committed ones.
    masks: tuple[Mask, ...] = ()

    @property
    def has_groups(self) -> bool:
        return any(cohort.group for cohort in self.cohorts)

    def save(self, files: FileStore, fingerprint_id: str) -> None:
        """Store the features and the metadata as files of `fingerprint_id`."""
        files.put(fingerprint_id, FEATURES_FILE, serialize_arrow(self.features))
        # Written last, so that its presence implies that both files exist.
        files.put(fingerprint_id, POOL_METADATA_FILE, archive.dump(self.pool_metadata))


@dataclass(frozen=True)
class CohortPool:
    """One cohort's pool as a fingerprint sees it. Arrays and columns are by pool record."""

    cohort: Cohort
    roles: Roles
    presence: Ints
    features: Columns
    labels: Labels
    late_columns: set[str]
    is_changed: Bools
    is_erased: Bools


def assemble_pool(
    store: Store,
    tenant: str,
    dataset: Dataset,
    task: LabelReader,
    independent_changes: bool = False,
) -> FingerprintPool:
    """Assemble the pool for a fingerprint of `dataset` with the columns and label of `task`.

    Given which records are in the line-up, no choice here depends on a role. If
    `independent_changes` is true, missing records are dropped and changed records have their
    current values.

    Raises:
        PreconditionError: The version lacks too many records, too few records can be queried, or
            the label has changed since the release.
    """
    schema = task.schema
    pools = read_cohort_pools(store, tenant, dataset, task, independent_changes)
    presence_by_cohort = {pool.cohort.id: (pool.roles, pool.presence) for pool in pools}
    usable_cohorts = find_queryable_cohorts(presence_by_cohort)
    controlled_cohorts = {
        pool.cohort.id for pool in pools if has_controls(pool.roles, pool.presence)
    }
    if not usable_cohorts or (controlled_cohorts and controlled_cohorts.isdisjoint(usable_cohorts)):
        raise PreconditionError(
            "This version has deleted or changed too many of the records in its cohorts, and "
            "each would count against a conviction. Fingerprint a version that has them, which "
            "covers copies of this one too; leave changed columns out of `columns`; or pass "
            "independent_changes=True if the deletions and corrections did not depend on the "
            "release."
        )
    cohort_metadata = []
    for index, pool in enumerate(pools):
        roles, cohort, pool_size = pool.roles, pool.cohort, len(pool.presence)
        is_included = (pool.presence != REMOVED_BEFORE_DISCLOSURE) & (cohort.id in usable_cohorts)
        cohort_metadata.append(
            PoolMetadata(
                [cohort.id],
                [roles.get_tracing(cohort.spellings)],
                [pool_size],
                cohorts=np.full(pool_size, index, np.int16),
                indices=np.arange(pool_size),
                units=roles.pool_units,
                labels=np.where(is_included, pool.labels, task.no_label),
                is_control=roles.pool_controls,
                # If other cohorts have controls, one that has none is used only for tracing.
                lineup_status=np.where(
                    cohort.id in controlled_cohorts or not controlled_cohorts,
                    roles.lineup_status,
                    NOT_IN_LINEUP,
                ),
                is_missing=pool.presence == ABSENT,
                is_erased=pool.is_erased,
            )
        )
    if (
        sum(np.sum((r.lineup_status != NOT_IN_LINEUP) & ~r.is_missing) for r in cohort_metadata)
        < _MIN_QUERYABLE_RECORDS
    ):
        raise PreconditionError(
            "This version has too few records that can be queried. Fingerprint one that has more "
            "of those that were stored together, or seal more."
        )
    metadata, chosen = _merge_cohort_metadata(cohort_metadata, task)
    template = next(DatasetFiles(store.files, dataset.id).iter_batches()).slice(0, 0)
    columns = {
        n: [c for p in pools for c in p.features[n].chunks] for n in get_feature_names(schema)
    }
    late_columns = set[str]().union(*(pool.late_columns for pool in pools))
    current = dataset if independent_changes else None
    return FingerprintPool(
        schema=schema,
        features=_build_feature_table(template, schema, columns, chosen, ~metadata.is_missing),
        labels=metadata.labels,
        read_photo=open_pool_photos(store, tenant, metadata.cohort_ids, current).read,
        pool_metadata=metadata,
        cohorts=[pool.cohort for pool in pools],
        late_columns=[name for name in get_used_column_names(schema) if name in late_columns],
        is_changed=np.concatenate([p.is_changed for p in pools])[chosen] & ~metadata.is_missing,
    )


def read_cohort_pools(
    store: Store,
    tenant: str,
    dataset: Dataset,
    task: LabelReader,
    independent_changes: bool = False,
) -> list[CohortPool]:
    """Return the pools of the version's cohorts. Changed and erased records count as missing."""
    files, cohort_files = DatasetFiles(store.files, dataset.id), CohortFiles(store.files)
    stored = files.load_parts(dataset)
    label = task.schema.label.name
    names = get_used_column_names(task.schema)
    if any(label in part.outdated for part in stored.parts):
        raise PreconditionError(
            f"The label {label!r} has changed throughout the dataset since these records were "
            f"released. To test its new values, store this data again with label={label!r}. To "
            "test the old ones, fingerprint a version that has them."
        )
    template, read = next(files.iter_batches()).slice(0, 0), cache(cohort_files.load_values)
    change_finder, pools = ChangeFinder(files, dataset), []
    for part, stated in zip(stored.parts, stored.statement.cohorts, strict=True):
        cohort = store.get(tenant, Cohort, part.cohort_id)
        roles = cohort_files.load_roles(part.cohort_id)
        is_erased = np.isin(roles.pool_records, cohort.erased)
        labels, features, late_columns = np.zeros(len(is_erased), np.int64), {}, set[str]()
        sources = zip(stated.columns, part.layer_ids, strict=True)
        for source, layer_id in (pair for pair in sources if pair[0].name in names):
            values = read(layer_id).select([source.stored_name])
            # The files of an erasure may not have been rewritten yet.
            values = (blank_rows(values, is_erased) if is_erased.any() else values)[0]
            late_columns |= {source.name} if source.is_late else set()
            if source.name == label:
                has_label = cohort_files.load_leaves(layer_id).is_present & ~is_erased
                labels = task.extract_labels({label: values}, has_label)
            else:
                current_type = decode_dictionary(pa.chunked_array([template[source.name]])).type
                features[source.name] = values.cast(current_type)
        changes = change_finder.find_changes(cohort.id, roles.pool_records, features)
        is_changed = changes.is_changed & ~is_erased
        is_missing = (part.presence == ABSENT) | is_erased
        is_excused = np.isin(
            roles.pool_records, cohort.erased[: cohort.predisclosure_erasure_count]
        )
        is_excused |= part.presence == REMOVED_BEFORE_DISCLOSURE
        if independent_changes:
            features, is_excused = dict(changes.current), is_excused | is_missing
        else:
            is_missing |= is_changed
        presence = np.select([is_excused, is_missing], [REMOVED_BEFORE_DISCLOSURE, ABSENT], PRESENT)
        pools.append(
            CohortPool(
                cohort, roles, presence, features, labels, late_columns, is_changed, is_erased
            )
        )
    return pools


def _merge_cohort_metadata(
    cohort_metadata: list[PoolMetadata], task: LabelReader
) -> tuple[PoolMetadata, Ints]:
    """Merge the cohorts' metadata, keeping only labelled records up to the pool size limit.

    Line-ups take precedence over spare members, and each cohort contributes a prefix of its own
    order. Return the merged metadata and its records' indices in the concatenated cohorts.
    """
    parts = {
        f.name: [getattr(each, f.name) for each in cohort_metadata] for f in fields(PoolMetadata)
    }
    arrays: dict[str, Any] = {
        n: np.concatenate(p) for n, p in parts.items() if isinstance(p[0], np.ndarray)
    }
    lists: dict[str, Any] = {
        n: [x for each in p for x in each] for n, p in parts.items() if n not in arrays
    }
    merged = PoolMetadata(**lists, **arrays)
    progress = merged.indices / np.array(merged.pool_sizes)[merged.cohorts]
    usable = np.flatnonzero(task.get_labelled_mask(merged.labels))
    chosen = usable[np.lexsort((progress[usable], merged.lineup_status[usable] == NOT_IN_LINEUP))][
        : task.max_pool_size
    ]
    chosen = chosen[np.argsort(progress[chosen], kind="stable")]
    if (
        np.count_nonzero(
            (merged.lineup_status[chosen] != NOT_IN_LINEUP) & ~merged.is_missing[chosen]
        )
        < _MIN_QUERYABLE_RECORDS
    ):
        raise PreconditionError(
            "Too few of the records that can be queried have this label. To choose them among "
            "those that do, seal with it as `label`."
        )
    return replace(merged, **{name: values[chosen] for name, values in arrays.items()}), chosen


def _build_feature_table(
    template: pa.RecordBatch,
    schema: Schema,
    columns: dict[str, list[pa.Array]],
    chosen: Ints,
    is_sent: Bools,
) -> pa.Table:
    """Return the features of the `chosen` records, with the types of the dataset's release."""
    arrays, typed_fields = [], []
    for name in get_feature_names(schema):
        values, released_field = pa.chunked_array(columns[name]).take(chosen), template.field(name)
        check_column_values(name, values)
        is_nullable = released_field.nullable or values.filter(is_sent).null_count > 0
        if pa.types.is_dictionary(released_field.type):
            known = template[name].dictionary
            categories = pc.unique(pa.chunked_array([known, pc.unique(values).drop_null().sort()]))
            indices = pc.index_in(values, categories).combine_chunks()
            values = pa.DictionaryArray.from_arrays(
                indices, categories, ordered=released_field.type.ordered
            )
        arrays.append(values)
        typed_fields.append(released_field.with_type(values.type).with_nullable(is_nullable))
    return pa.table(
        arrays, schema=pa.schema(typed_fields, template.schema.metadata)
    ).combine_chunks()
