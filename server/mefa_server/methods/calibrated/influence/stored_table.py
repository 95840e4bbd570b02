"""Connects the influence test to a stored dataset, and decides which datasets it applies to.

The test reads the dataset's own table when it runs, so it stores nothing about any record.
"""

from dataclasses import dataclass

import numpy as np

from mefa.v1.datasets_pb2 import BASIS_SEALED, Dataset, Schema
from mefa_server.datasets.files import CohortFiles, DatasetFiles
from mefa_server.datasets.schemas import get_feature_names, get_used_column_names
from mefa_server.formats.cohorts import LINED_UP, Cohort
from mefa_server.formats.fingerprints import PoolMetadata
from mefa_server.methods.calibrated.influence.scoring import SealedTable, score_lineup
from mefa_server.methods.calibrated.influence.surrogate import Surrogate
from mefa_server.stats.looks import InfluenceResult
from mefa_server.storage.store import Store
from mefa_server.tasks import create_task

_MAX_TABLE_CELLS = 5_000_000  # The server holds the table in memory while the test runs.


def is_table_as_sealed(dataset: Dataset, cohorts: list[Cohort]) -> bool:
    """Return whether the whole table of `dataset` was fixed before its roles were drawn.

    Only then is a sum over all its rows independent of the roles. Rows that were added, deleted,
    changed or erased later, and a split that the owner made, could all depend on them.
    """
    return (
        dataset.basis == BASIS_SEALED
        and not dataset.changes.kept
        and len(cohorts) == 1
        and not cohorts[0].erased
    )


def supports_influence_test(dataset: Dataset, schema: Schema, cohorts: list[Cohort]) -> bool:
    """Return whether a fingerprint of `dataset` with `schema` can have the influence test."""
    cell_count = (dataset.members + dataset.controls) * len(schema.features)
    return (
        is_table_as_sealed(dataset, cohorts)
        and bool(schema.label.name and dataset.controls)
        and cell_count <= _MAX_TABLE_CELLS
    )


@dataclass(frozen=True)
class StoredLineup:
    """The line-up of a fingerprint that `supports_influence_test`, and its dataset's table."""

    store: Store
    tenant: str
    dataset: Dataset
    schema: Schema
    metadata: PoolMetadata

    def run_test(self, surrogate: Surrogate, test_count: float) -> InfluenceResult | None:
        """Implement `LineupTest`. The test does not run once any record has been erased."""
        table = self._read_table()
        is_control = self.metadata.is_control[self.metadata.lineup_status == LINED_UP]
        if not (table and (scored := score_lineup(surrogate, table, is_control))):
            return None
        family, scores = scored
        return InfluenceResult(family, scores.compute_p_value(test_count), scores)

    def _read_table(self) -> SealedTable | None:
        [cohort_id] = self.metadata.cohort_ids
        files, task = DatasetFiles(self.store.files, self.dataset.id), create_task(self.schema)
        table = files.read_columns(get_used_column_names(self.schema))
        # An erasure marks its records before it rewrites a file, so check after reading.
        cohort = self.store.get(self.tenant, Cohort, cohort_id)
        if not is_table_as_sealed(self.dataset, [cohort]):
            return None
        label, units = self.schema.label.name, files.load_rows(self.dataset).units
        labels = task.extract_labels({label: table[label]}, np.ones(len(table), bool))
        is_labelled = task.get_labelled_mask(labels)
        lineup_units = self.metadata.units[self.metadata.lineup_status == LINED_UP]
        index_by_unit = np.full(units.max() + 1, -1)
        index_by_unit[lineup_units] = np.arange(len(lineup_units))
        seed = CohortFiles(self.store.files).load_roles(cohort_id).derive_salt_key("influence")
        return SealedTable(
            table.select(get_feature_names(self.schema)).filter(is_labelled),
            labels[is_labelled],
            index_by_unit[units[is_labelled]],
            cohort.controls / cohort.eligible_unit_count,
            int.from_bytes(seed),
        )
