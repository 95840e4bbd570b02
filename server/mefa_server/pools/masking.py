"""Masks the rare values of categorical columns in queries, by a rule that ignores roles."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.fingerprints_pb2 import Mask
from mefa_server.data.encoding import find_time_formats, is_prose
from mefa_server.data.record_kinds import is_photo
from mefa_server.data.table import decode_dictionary, format_values, get_value_type
from mefa_server.datasets.files import DatasetFiles
from mefa_server.datasets.omissions import CohortOmissions
from mefa_server.formats.cohorts import OMISSION_RATE, Cohort
from mefa_server.formats.datasets import RowMetadata
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.stats.arrays import Floats, Ints
from mefa_server.storage.files import FileStore

# The expected number of withheld pool records that their value in one column may still identify.
# One such record would lower a p-value by a factor of at most 4, and the correction for looks has
# more slack than that.
_MAX_EXPECTED_LEAKS = 0.05

_MAX_DISTINCT_RATIO = (
    0.9  # A column with more distinct values per record is an identifier or free text.
)

_MAX_CATEGORY_BYTES = 40  # A limit on the mean length of the distinct values.

_DECIMAL_PATTERN = r"\d[.,]\d"  # An amount with a unit or a currency is not a category.

# Matches the names of postcode columns, which may hold integers.
_POSTCODE_PATTERN = re.compile(r"zip|post.?code|postal|plz", re.IGNORECASE)

_MIN_REPORTED_FRACTION = 0.01  # A fraction of the pool.


def mask_rare_values(
    files: FileStore, dataset: Dataset, fingerprint_pool: FingerprintPool
) -> FingerprintPool:
    """Return `fingerprint_pool` with rare categories replaced by their column's mode.

    Any model of such data accepts the replacement. The release lacks a value whose few records are
    all controls, so without masking, a suspect that has only the release's list of postcodes could
    tell which records are members.
    """
    features, masks = fingerprint_pool.features, []
    names = [field.name for field in features.schema if not is_photo(field)]
    names = [name for name in names if _may_be_categories(name, features[name])]
    if not names or not fingerprint_pool.schema.label.name:  # A corpus has no categories.
        return fingerprint_pool
    stored = DatasetFiles(files, dataset.id)
    table, rows = stored.read_columns(names), stored.load_rows(dataset)
    record_count = len(np.unique(rows.cohorts.astype(np.int64) << 32 | rows.records))
    for name in names:
        all_values, pool_values = decode_dictionary(table[name]), decode_dictionary(features[name])
        if pc.count_distinct(
            all_values
        ).as_py() > _MAX_DISTINCT_RATIO * record_count and not _POSTCODE_PATTERN.search(name):
            continue
        risk = _compute_absence_probability(files, pool_values, all_values, rows, fingerprint_pool)
        ascending = np.sort(risk)
        too_risky = ascending[ascending.cumsum() > _MAX_EXPECTED_LEAKS]
        if not len(too_risky):
            continue
        # A query may carry only values that the version holds.
        value_counts = pc.value_counts(
            pool_values.filter(~fingerprint_pool.pool_metadata.is_missing).drop_null()
        )
        if not len(value_counts):
            continue
        replacement = value_counts.field("values")[int(np.argmax(value_counts.field("counts")))]
        is_masked = (risk >= too_risky[0]) & np.asarray(
            pc.not_equal(pool_values, replacement).fill_null(False)
        )
        indices = np.where(
            is_masked, pc.index(pool_values, replacement).as_py(), np.arange(len(pool_values))
        )
        column = features[name].take(indices)
        features = features.set_column(
            features.column_names.index(name), features.field(name), column
        )
        masks.append(Mask(column=name, stand_in=str(replacement.as_py()), records=is_masked.sum()))
    return replace(fingerprint_pool, features=features, masks=tuple(m for m in masks if m.records))


def _may_be_categories(name: str, column: pa.ChunkedArray) -> bool:
    if pa.types.is_fixed_size_list(column.type) or column.null_count == len(column):
        return False
    if get_value_type(column.type) != "TEXT":
        return get_value_type(column.type) == "INTEGER" and bool(_POSTCODE_PATTERN.search(name))
    values = pc.unique(decode_dictionary(column)).drop_null()
    return not (
        pc.mean(pc.binary_length(values)).as_py() > _MAX_CATEGORY_BYTES
        or pc.mean(pc.match_substring_regex(values, _DECIMAL_PATTERN)).as_py() > _MAX_DISTINCT_RATIO
        or is_prose(values, strict=True)
        or find_time_formats(values)
    )


def _get_withholding_rates(files: FileStore, cohort: Cohort, units: Ints) -> tuple[Floats, float]:
    """Return a bound on the probability that a copy lacks each of `units`, and any unit."""
    omissions = CohortOmissions.load(files, cohort)
    candidate_count = (
        len(omissions.lineup_units) if cohort.is_targeted else cohort.eligible_unit_count
    )
    omission_rate = omissions.tracing.lineup_rate or OMISSION_RATE
    max_rate = cohort.controls / max(candidate_count, 1) + omission_rate
    return np.where(omissions.get_rates(units) > 0, max_rate, 0), max_rate


def _compute_absence_probability(
    files: FileStore,
    pool_values: pa.ChunkedArray,
    all_values: pa.ChunkedArray,
    rows: RowMetadata,
    fingerprint_pool: FingerprintPool,
) -> Floats:
    """Return each pool record's probability that a copy of its cohort has no row with its value.

    Other cohorts are ignored, since a suspect may have had only the version with this cohort.
    """
    values, metadata = pc.unique(pool_values).drop_null(), fingerprint_pool.pool_metadata
    row_codes, record_codes = (
        np.asarray(pc.index_in(column, values).fill_null(len(values)), np.int64)
        for column in (all_values, pool_values)
    )
    risk = np.zeros(len(pool_values))
    for index, cohort in enumerate(fingerprint_pool.cohorts):
        is_in_cohort = rows.cohorts == rows.cohort_ids.index(cohort.id)
        pairs = np.unique(row_codes[is_in_cohort] << 32 | rows.units[is_in_cohort])
        codes, is_pooled = pairs >> 32, metadata.cohorts == index
        rates, max_rate = _get_withholding_rates(files, cohort, pairs & 0xFFFFFFFF)
        value_risk = np.ones(len(values) + 1)
        np.multiply.at(value_risk, codes, rates)
        risk[is_pooled] = value_risk.clip(max=max_rate)[record_codes[is_pooled]]
    return np.where(record_codes < len(values), risk, 0)


def get_masked_columns(masks: Iterable[Mask], record_count: int) -> list[str]:
    """Return the columns in which enough of `record_count` records are masked to matter."""
    return [mask.column for mask in masks if mask.records > _MIN_REPORTED_FRACTION * record_count]


def describe_masks(fingerprint_pool: FingerprintPool) -> list[str]:
    """Return a note about the substantially masked columns, if there are any."""
    names = get_masked_columns(fingerprint_pool.masks, len(fingerprint_pool.features))
    note = (
        f"{format_values(names)}: rare values are replaced by the commonest in queries. Otherwise "
        "a suspect with only a list of the released values could tell members from controls."
    )
    return [note] if names else []
