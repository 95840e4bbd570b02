"""This module builds the plan of a version: its layers, commitment, files and notes.

A layer is what a version adds to a cohort: an index to link rows, and values to query.
"""

import copy
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from mefa.v1 import datasets_pb2 as pb
from mefa_server import limits
from mefa_server.data.coded_table import ColumnPairs
from mefa_server.data.encoding import fit_encoding
from mefa_server.data.reading import collect_label_notes
from mefa_server.data.record_kinds import find_photo_column
from mefa_server.data.table import (
    CONVERSION_ERRORS,
    Table,
    decode_dictionary,
    format_values,
)
from mefa_server.datasets.cohorts import (
    NewCohort,
    compute_presence,
    find_queryable_cohorts,
    find_undersized_cohorts,
    find_usable_cohorts,
    has_controls,
    renumber_consecutively,
)
from mefa_server.datasets.files import DatasetFiles, serialize_arrow
from mefa_server.datasets.linking import UNMATCHED, ReadOnlyArrays, RecordLinks
from mefa_server.datasets.resources import CatalogSnapshot, format_dataset_title
from mefa_server.errors import InvalidInputError
from mefa_server.formats import archive, cohorts, commitment
from mefa_server.formats.cell_codes import compute_column_codes
from mefa_server.formats.cohorts import Cohort, Layer, Leaves, LinkageIndex, Roles
from mefa_server.formats.datasets import (
    PARTS_FILE_TEMPLATE,
    ROWS_FILE_TEMPLATE,
    CohortPart,
    CohortParts,
    ForeignRows,
    RowMetadata,
    Upload,
    format_dataset_file_name,
)
from mefa_server.formats.evidence import EVIDENCE_FORMAT
from mefa_server.linkage.links import is_column_stable, normalize_column_name
from mefa_server.stats.arrays import MAX_POOL_SIZE, Bools, Ints
from mefa_server.storage.catalogue import generate_id

_BASES_WEAKEST_FIRST = (pb.BASIS_UNDECLARED, pb.BASIS_DECLARED, pb.BASIS_SEALED)


# An index is half the size of its table, so it is serialized directly to its file, without a copy
# in memory.
_FileContents = bytes | LinkageIndex
_FileKey = tuple[str, str]  # A directory and a file name.

# With fewer records, a few corrections are indistinguishable from a different column.
_MIN_RECORDS_TO_COMPARE = 20

REDRAWN_NOTE = (
    "The controls were drawn again, so the commitment has changed, and earlier fingerprints of "
    "this dataset are deleted."
)
_TOO_FEW_CONTROLS_NOTE = (
    f"Its controls stay withheld, but a test needs {limits.MIN_CONTROLS} that can be asked about. "
    "Until sealing more records brings them, verdicts stop at SUSPECTED."
)
# This is a relative tolerance. Groups and rounding change the share of rows by less.
_SHARE_TOLERANCE = 0.2
_BASIS_NOTES = {
    pb.BASIS_SEALED: (
        "Sealing protects only copies of the release, made from now on. A model trained on a "
        "copy that went out earlier has seen the controls too, so it cannot be convicted. "
        "Share the release, and never the original."
    ),
    pb.BASIS_UNDECLARED: (
        "Verdicts stop at SUSPECTED. If the controls were split off at random and neither side "
        "has been filtered or cleaned since, register again with random_split=True."
    ),
    pb.BASIS_NO_CONTROLS: (
        "With no controls, verdicts stop at SUSPECTED, and only models that memorise are caught. "
        "Seal data before you share it."
    ),
}


@dataclass(frozen=True, kw_only=True)
class VersionPlan(ReadOnlyArrays):
    """Everything that must be stored for a new version, other than its table.

    Attributes:
        dataset: The version's catalogue entry.
        new_cohort: The cohort of the new records, if there are any.
        changed_cohorts: The new state of each stored cohort that the version changes.
        layers: The new layers.
        files: The contents of each new file, by its directory and name.
        photo_digests: The SHA-256 of each photo, by the id of its new layer.
        rows_to_check: The new rows on which the owner's own controls must be checked, if any.
        outdated_columns: The union of `CohortPart.outdated` over the version's cohorts.
        unusable_cohort_ids: The cohorts with controls that lack too many records to be queried.
    """

    dataset: pb.Dataset
    new_cohort: Cohort | None
    changed_cohorts: tuple[Cohort, ...]
    layers: tuple[Layer, ...]
    files: Mapping[_FileKey, _FileContents]
    photo_digests: Mapping[str, Sequence[str]]
    rows_to_check: Ints | None
    outdated_columns: tuple[str, ...]
    unusable_cohort_ids: tuple[str, ...]

    def append_notes(self, notes: Iterable[str]) -> VersionPlan:
        """Return a copy of the plan whose dataset also has `notes`."""
        dataset = copy.deepcopy(self.dataset)
        dataset.notes.extend(notes)
        return replace(self, dataset=dataset)


@dataclass(frozen=True)
class _CohortSelection:
    """The ids of a version's cohorts, by how its fingerprints can use them."""

    usable_ids: list[str]
    undersized_ids: list[str]
    unusable_ids: list[str]  # These have controls, but lack too many records to be queried.
    basis: pb.Basis.ValueType  # The weakest basis among the cohorts that would be tested.


def build_version(
    snapshot: CatalogSnapshot,
    draft: pb.Dataset,
    table: Table,
    links: RecordLinks,
    new_cohort: NewCohort | None,
    *,
    previous: pb.Dataset | None = None,
    marks_released: bool = False,
    secret: bytes = b"",
) -> VersionPlan:
    """Build the layers, commitment and files of a version. No argument is modified.

    Args:
        snapshot: The tenant's resources. The plan includes any cohorts that were replaced in it.
        draft: The version's catalogue entry, still without its counts, basis and commitment.
        table: The version's table.
        links: The links from its rows to stored records.
        new_cohort: The cohort of the rows that `links` assigns to none.
        previous: The previous version, if any.
        marks_released: Whether the version's cohorts count as released once it is stored.
        secret: The seed of the dataset's evaluations. It is random by default.
    """
    roles = {each: snapshot.cohort_files.load_roles(each) for each in links.cohort_ids}
    pool_rows = {each: _find_pool_rows(links, each, roles[each]) for each in links.cohort_ids}
    files: dict[_FileKey, _FileContents] = {}
    if new_cohort:
        cohort_id = new_cohort.cohort.id
        roles[cohort_id], pool_rows[cohort_id] = new_cohort.roles, new_cohort.pool_rows
        files[cohort_id, cohorts.ROLES_FILE] = archive.dump(new_cohort.roles)
        roles_root = _compute_roles_root(cohort_id, new_cohort.roles)
        snapshot = snapshot.replace_cohorts([replace(new_cohort.cohort, roles_root=roles_root)])
        links = _assign_new_rows(links, new_cohort)
    snapshot, links = _number_joined_rows(snapshot, links)
    presence = _compute_presence_by_cohort(snapshot, pool_rows, previous)
    selection = _select_cohorts(snapshot, {each: (roles[each], presence[each]) for each in roles})

    values = table.arrow.select([column.name for column in draft.columns])
    builders, parts, statements = [], [], []
    for cohort_id in links.cohort_ids:
        builder = _LayerBuilder(snapshot, snapshot.cohorts[cohort_id], roles[cohort_id])
        builder.add_index(links)
        # An undersized cohort's values are also stored, before they can be released.
        if cohort_id in (*selection.usable_ids, *selection.undersized_ids):
            overlap = links.overlaps.get(cohort_id)
            sources = builder.resolve_column_sources(
                values, pool_rows[cohort_id], table.label, overlap.stored_names if overlap else {}
            )
            if cohort_id in selection.usable_ids:
                part, cohort_statement = builder.build_part(sources, presence[cohort_id])
                parts.append(part)
                statements.append(cohort_statement)
        builders.append(builder)
        files |= builder.files

    statement = commitment.Statement(
        selection.basis, statements, EVIDENCE_FORMAT, snapshot.public_key
    )
    dataset = _complete_dataset(draft, links, selection.basis, statement.compute_commitment())
    dataset.targeted = any(snapshot.cohorts[each].is_targeted for each in links.cohort_ids)
    for template, contents in (
        (ROWS_FILE_TEMPLATE, _build_row_metadata(snapshot, table, links, secret)),
        (PARTS_FILE_TEMPLATE, CohortParts(parts, statement)),
    ):
        files[dataset.id, format_dataset_file_name(dataset, template)] = archive.dump(contents)

    snapshot = snapshot.replace_cohorts(
        replace(
            cohort,
            holders=cohort.holders | {dataset.id: cohort.id in selection.usable_ids},
            is_released=cohort.is_released or marks_released,
        )
        for cohort in (snapshot.cohorts[cohort_id] for cohort_id in links.cohort_ids)
    )
    return VersionPlan(
        dataset=dataset,
        new_cohort=snapshot.cohorts[new_cohort.cohort.id] if new_cohort else None,
        changed_cohorts=tuple(snapshot.list_changed_cohorts()),
        layers=tuple(each.layer for each in builders if each.files),
        files=MappingProxyType(files),
        photo_digests=MappingProxyType(
            {each.layer.id: tuple(each.photo_digests) for each in builders if each.photo_digests}
        ),
        rows_to_check=new_cohort.rows_to_check if new_cohort else None,
        outdated_columns=tuple(name for part in parts for name in part.outdated),
        unusable_cohort_ids=tuple(selection.unusable_ids),
    )


def _find_pool_rows(links: RecordLinks, cohort_id: str, roles: Roles) -> Ints:
    """Return the row of each of a stored cohort's pool records, or `UNMATCHED`."""
    # A cohort has no overlap if the table contains only new rows of its groups.
    if cohort_id not in links.overlaps:
        return np.full(len(roles.pool_records), UNMATCHED)
    return np.asarray(links.overlaps[cohort_id].rows[roles.pool_records])


def _compute_roles_root(cohort_id: str, roles: Roles) -> str:
    table = roles.to_table()
    leaves = commitment.compute_table_leaves(table, roles.derive_salt_key(cohort_id))
    return commitment.compute_root(commitment.describe_columns(table.schema), leaves)


def _assign_new_rows(links: RecordLinks, new_cohort: NewCohort) -> RecordLinks:
    """Return `links` with the rows of `new_cohort` assigned to it."""

    def copy_with_values(array: NDArray[Any], values: ArrayLike) -> NDArray[Any]:
        result = array.copy()
        result[new_cohort.rows] = values
        return result

    return replace(
        links,
        cohort_ids=(*links.cohort_ids, new_cohort.cohort.id),
        cohort_indices=copy_with_values(links.cohort_indices, len(links.cohort_ids)),
        records=copy_with_values(links.records, new_cohort.records),
        units=copy_with_values(links.units, new_cohort.units),
        is_withheld=copy_with_values(links.is_withheld, new_cohort.is_withheld),
        is_indexed=copy_with_values(links.is_indexed, False),
    )


def _number_joined_rows(
    snapshot: CatalogSnapshot, links: RecordLinks
) -> tuple[CatalogSnapshot, RecordLinks]:
    """Return both arguments with a new record for each distinct row that joined a stored unit."""
    records, grown_cohorts = links.records.copy(), []
    for cohort in (snapshot.cohorts[cohort_id] for cohort_id in links.cohort_ids):
        if len(rows := np.flatnonzero(links.get_cohort_mask(cohort.id) & (records == UNMATCHED))):
            group_ids = links.table.group_rows(links.table.names).group_ids
            records[rows] = cohort.records + renumber_consecutively(group_ids[rows])
            grown_cohorts.append(replace(cohort, records=int(records[rows].max()) + 1))
    return snapshot.replace_cohorts(grown_cohorts), replace(links, records=records)


def _compute_presence_by_cohort(
    snapshot: CatalogSnapshot, pool_rows: dict[str, Ints], previous: pb.Dataset | None
) -> dict[str, Ints]:
    parts = DatasetFiles(snapshot.files, previous.id).load_parts(previous).parts if previous else []
    previous_presence = {part.cohort_id: part.presence for part in parts}
    return {
        cohort_id: compute_presence(
            snapshot.cohorts[cohort_id], rows != UNMATCHED, previous_presence.get(cohort_id)
        )
        for cohort_id, rows in pool_rows.items()
    }


def _select_cohorts(
    snapshot: CatalogSnapshot, presence_by_cohort: dict[str, tuple[Roles, Ints]]
) -> _CohortSelection:
    undersized_ids = find_undersized_cohorts(presence_by_cohort)
    candidates = {
        cohort_id: part
        for cohort_id, part in presence_by_cohort.items()
        if cohort_id not in undersized_ids
    }
    usable_ids, queryable_ids = find_usable_cohorts(candidates), find_queryable_cohorts(candidates)
    unusable_ids = [
        cohort_id
        for cohort_id in candidates
        if cohort_id not in queryable_ids and snapshot.cohorts[cohort_id].controls
    ]
    tested_ids = [cohort_id for cohort_id in usable_ids if has_controls(*candidates[cohort_id])]
    bases = {snapshot.cohorts[each].basis for each in (tested_ids if usable_ids else unusable_ids)}
    basis = next((each for each in _BASES_WEAKEST_FIRST if each in bases), pb.BASIS_NO_CONTROLS)
    return _CohortSelection(usable_ids, undersized_ids, unusable_ids, basis)


def _complete_dataset(
    draft: pb.Dataset, links: RecordLinks, basis: pb.Basis.ValueType, digest: str
) -> pb.Dataset:
    """Return a copy of `draft` with its counts, its `basis` and the commitment `digest`."""
    dataset = copy.deepcopy(draft)
    dataset.controls = int(np.count_nonzero(links.is_withheld))
    dataset.members = links.table.size - dataset.controls
    dataset.basis = basis
    # An existing commitment is from format 2, and may have been published.
    if dataset.commitment:
        dataset.commitment_to_all_columns = digest
    else:
        dataset.commitment = digest
    return dataset


def _build_row_metadata(
    snapshot: CatalogSnapshot, table: Table, links: RecordLinks, secret: bytes
) -> RowMetadata:
    return RowMetadata(
        list(links.cohort_ids),
        links.cohort_indices,
        links.records,
        links.units,
        links.is_withheld,
        table.y.astype(np.int16),
        secret or secrets.token_bytes(commitment.DIGEST_BYTES),
        _list_older_foreign_rows(snapshot, links),
    )


def _list_older_foreign_rows(snapshot: CatalogSnapshot, links: RecordLinks) -> list[ForeignRows]:
    """Return the foreign rows whose cohort is older than their own, oldest cohort last."""
    ranks = {cohort_id: rank for rank, cohort_id in enumerate(snapshot.cohorts)}
    linked_ranks = np.array([ranks[cohort_id] for cohort_id in links.cohort_ids])
    older_foreign_rows = []
    for each in sorted(links.foreign_rows.values(), key=lambda each: -ranks[each.cohort_id]):
        is_older = ranks[each.cohort_id] < linked_ranks[links.cohort_indices[each.rows]]
        if is_older.any():
            older_foreign_rows.append(
                ForeignRows(each.cohort_id, each.rows[is_older], each.units[is_older])
            )
    return older_foreign_rows


class _LayerBuilder:
    """A builder of one cohort's next layer, which is stored only if it has any files."""

    def __init__(self, snapshot: CatalogSnapshot, cohort: Cohort, roles: Roles) -> None:
        self._snapshot, self._cohort, self._roles = snapshot, cohort, roles
        self.layer = Layer(
            id=generate_id(Layer), cohort_id=cohort.id, is_late=not cohort.has_undisclosed_roles
        )
        self.files: dict[_FileKey, _FileContents] = {}
        # The SHA-256 of each photo that the layer's values refer to.
        self.photo_digests: list[str] = []
        # Columns that have changed throughout since their source layer was stored.
        self.outdated_columns: list[str] = []
        self._values_cache: dict[str, tuple[pa.Table, Bools]] = {}

    def add_index(self, links: RecordLinks) -> None:
        """Index those of the cohort's rows in `links` that no earlier layer has, if any."""
        table = links.table
        if len(rows := np.flatnonzero(links.get_cohort_mask(self._cohort.id) & ~links.is_indexed)):
            columns = [
                column if len(rows) == table.size else column.take(rows)
                for column in table.columns.values()
            ]
            index = LinkageIndex(columns, links.records[rows], links.units[rows])
            self.files[self.layer.id, cohorts.INDEX_FILE] = index
            self.layer.has_index = True

    def resolve_column_sources(
        self, table: pa.Table, pool_rows: Ints, label: str, stored_names: ColumnPairs
    ) -> dict[str, tuple[Layer, str]]:
        """Return, for each column, the layer and the stored name of the values to query.

        A column for which no earlier layer has suitable values is added to this layer.

        Args:
            table: The new dataset's columns.
            pool_rows: The row in `table` of each pool record, or -1 if it is absent.
            label: The name of the label column.
            stored_names: The cohort's name for each column that it shares with `table`.
        """
        is_in_version = pool_rows >= 0
        photo_name = find_photo_column(table.schema)
        # Arrays and photos cannot be null, so an absent record gets the first row's values.
        is_non_nullable = photo_name or _has_arrays(table)
        rows = pool_rows.clip(0) if is_non_nullable else pa.array(pool_rows, mask=~is_in_version)
        pool = _decode_dictionaries(table.take(rows))
        sources: dict[str, tuple[Layer, str] | None] = {}
        for name in pool.column_names:
            stored_name = stored_names.get(name, name)
            find_source = partial(
                self._find_source_layer,
                pool[name],
                is_in_version,
                stored_name,
                are_photos=name == photo_name,
            )
            sources[name] = current = find_source()
            # A label or a renamed column that has changed throughout counts as a different column.
            is_same_column = name == photo_name or (
                name != label and normalize_column_name(name) == normalize_column_name(stored_name)
            )
            if not self._cohort.has_undisclosed_roles and is_same_column:
                sources[name] = find_source(accepts_changes=True)
                self.outdated_columns += [name] * (sources[name] != current and name != photo_name)
        if missing_names := [name for name, source in sources.items() if source is None]:
            values = pool.select(missing_names).combine_chunks()
            leaves = commitment.compute_table_leaves(
                values, self._roles.derive_salt_key(self.layer.id)
            )
            self.layer.columns = missing_names
            if photo_name in missing_names:
                self.layer.photo_column = photo_name
                self.photo_digests = values[photo_name].to_pylist()
            self.layer.root = commitment.compute_root(
                commitment.describe_columns(values.schema), leaves
            )
            self.files[self.layer.id, cohorts.VALUES_FILE] = serialize_arrow(values)
            self.files[self.layer.id, cohorts.LEAVES_FILE] = archive.dump(
                Leaves(leaves, is_in_version)
            )
        return {name: source or (self.layer, name) for name, source in sources.items()}

    def build_part(
        self, sources: dict[str, tuple[Layer, str]], presence: Ints
    ) -> tuple[CohortPart, commitment.CohortStatement]:
        """Return the version's part of the cohort, and the statement that commits to it.

        Args:
            sources: The result of `resolve_column_sources`.
            presence: The presence of each pool record in the version.
        """
        statement = commitment.CohortStatement(
            self._cohort.roles_root,
            self._roles.get_tracing().compute_digest(),
            commitment.compute_digest(presence.tobytes()),
            [
                commitment.ColumnStatement(name, source.root, stored_name, source.is_late)
                for name, (source, stored_name) in sources.items()
            ],
        )
        layer_ids = [source.id for source, _ in sources.values()]
        return CohortPart(self._cohort.id, presence, layer_ids, self.outdated_columns), statement

    def _find_source_layer(
        self,
        new_values: pa.ChunkedArray,
        is_in_version: Bools,
        name: str,
        *,
        are_photos: bool,
        accepts_changes: bool = False,
    ) -> tuple[Layer, str] | None:
        """Return the stored layer and column that can represent `new_values`, if any.

        The values as of the first release are preferred. For a column that was added later, its
        earliest suitable values are used. With `accepts_changes`, they need not resemble
        `new_values`.
        """
        layers = self._snapshot.list_layers(self._cohort.id)
        early, late = (
            [each for each in layers if each.is_late is is_late] for is_late in (False, True)
        )
        for layer in [*reversed(early), *late]:
            columns = [each for each in layer.columns if (each == layer.photo_column) == are_photos]
            matching_names = [
                each
                for each in columns
                if are_photos or normalize_column_name(each) == normalize_column_name(name)
            ]
            for stored_name in [name] if name in matching_names else matching_names[:1]:
                values, is_present = self._load_values(layer)
                try:
                    stored_values = values[stored_name].cast(new_values.type)
                except (*CONVERSION_ERRORS, ValueError):
                    continue
                if is_present[is_in_version].all() and (
                    accepts_changes
                    or self._can_reuse_values(
                        stored_values.filter(is_in_version), new_values.filter(is_in_version)
                    )
                ):
                    return layer, stored_name
        return None

    def _can_reuse_values(
        self, stored_values: pa.ChunkedArray, new_values: pa.ChunkedArray
    ) -> bool:
        # No correction can depend on the roles yet, so every correction is adopted.
        if self._cohort.has_undisclosed_roles:
            return commitment.have_same_cells(stored_values, new_values)
        return (
            len(new_values) < _MIN_RECORDS_TO_COMPARE
            or stored_values.equals(new_values)
            or is_column_stable(
                *(compute_column_codes("", c).get_codes() for c in (new_values, stored_values))
            )
            is not False
        )

    def _load_values(self, layer: Layer) -> tuple[pa.Table, Bools]:
        if layer.id not in self._values_cache:
            files = self._snapshot.cohort_files
            self._values_cache[layer.id] = (
                files.load_values(layer.id),
                files.load_leaves(layer.id).is_present,
            )
        return self._values_cache[layer.id]


def _has_arrays(table: pa.Table) -> bool:
    return bool(pa.types.is_fixed_size_list(table.field(0).type))


def _decode_dictionaries(table: pa.Table) -> pa.Table:
    """Drop the dictionaries and metadata, which an evidence bundle would otherwise disclose."""
    return pa.table([decode_dictionary(column) for column in table.columns], table.column_names)


def get_basis_notes(dataset: pb.Dataset) -> list[str]:
    """Return a note on the limits of the dataset's basis, if it has any."""
    if dataset.basis == pb.BASIS_NO_CONTROLS and dataset.controls:
        return [_TOO_FEW_CONTROLS_NOTE]
    return [_BASIS_NOTES[dataset.basis]] if dataset.basis in _BASIS_NOTES else []


def get_table_notes(table: Table) -> list[str]:
    """Return notes on the table's label and on the encoding of its features.

    Raises:
        InvalidInputError: If the table has a label and no model could be trained on it.
    """
    sample = np.sort(np.random.default_rng().permutation(len(table.arrow))[:MAX_POOL_SIZE])
    try:
        return [
            *collect_label_notes(table),
            *fit_encoding(table.arrow.select(table.features).take(sample))[1],
        ]
    except InvalidInputError as error:
        if table.label:
            raise
        return [str(error)]


def get_unused_share_notes(dataset: pb.Dataset, upload: Upload) -> list[str]:
    """Return a note if the requested share had no effect because there are no new records."""
    share = dataset.controls / (dataset.members + dataset.controls)
    if (
        upload.share is None
        or abs(share / upload.share - 1) < _SHARE_TOLERANCE
        or dataset.changes.added
    ):
        return []
    return [f"`withhold` applies to new records, and there are none: {share:.1%} stay withheld."]


def get_design_notes(new_cohort: Cohort | None, requested: Upload) -> list[str]:
    """Return notes on the limits of a targeted cohort, or on a `targeted` that had no effect."""
    if new_cohort is None:
        return ["`targeted` applies to new records, and there are none."] * bool(requested.targeted)
    if not new_cohort.is_targeted:
        return []
    notes = [
        f"The {new_cohort.controls:,} new controls are drawn among the records that are hardest to "
        f"predict {new_cohort.checked_label!r} for, so they are no fair test set. A suspect that "
        "predicts another column, or drops outliers, is harder to convict."
    ]
    requested_count = (requested.share or 0) * new_cohort.eligible_unit_count
    if requested_count > new_cohort.controls + 1:
        notes.append("That is fewer than `withhold` allows, as more would add next to no power.")
    return notes


def _get_outdated_column_notes(columns: list[str]) -> list[str]:
    """Return a note on `columns`, which have changed throughout since the release."""
    note = (
        f"{format_values(list(dict.fromkeys(columns)))} changed throughout after the release, so a "
        "fingerprint that queries it finds those records missing. Leave it out of `columns`, or "
        "pass independent_changes=True if the change did not depend on the release."
    )
    return [note] if columns else []


def get_history_notes(
    snapshot: CatalogSnapshot, version: VersionPlan, altered_count: int, mixed_group_count: int
) -> list[str]:
    """Return notes on how `version` relates to the records that were already stored."""
    dataset, notes = version.dataset, []
    changes = dataset.changes
    if dataset.previous_id or changes.kept:
        notes.append(
            f"Version {dataset.version}: {changes.kept:,} records kept, with the roles that they "
            f"had; {changes.added:,} added; {changes.gone:,} gone."
        )
    if altered_count:
        notes.append(
            f"{altered_count:,} texts or photos are stored ones cleaned, edited or saved anew, "
            "and have their roles. Those that were released count as changed records."
        )
    if mixed_group_count:
        notes.append(
            f"{mixed_group_count:,} values of {dataset.group!r} already had both members and "
            "controls, which keep their roles. New groups are withheld whole."
        )
    for cohort in (snapshot.cohorts[cohort_id] for cohort_id in version.unusable_cohort_ids):
        notes.append(
            "It lacks too many records of "
            f"{format_dataset_title(snapshot.list_cohort_datasets([cohort.id])[0])} for its "
            "fingerprints to query the rest. Fingerprint a version that has them, or pass "
            "independent_changes=True if the deletions did not depend on the release."
        )
    notes += _get_outdated_column_notes(
        [n for n in version.outdated_columns if n not in dataset.schema.excluded]
    )
    if version.new_cohort and version.new_cohort.has_exposed_roles:
        notes.append(
            "Verdicts stop at SUSPECTED. These members were audited before they had controls, so "
            "a suspect that remembers queries could tell the two apart."
        )
    return list(dict.fromkeys(notes))
