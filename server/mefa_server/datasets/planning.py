"""This module resolves an upload to an existing dataset, a redraw of one, or a new version.

Planning only reads the store. `datasets/transaction.py` stores the resulting plan.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa._common.conventions import fold_name
from mefa.v1 import datasets_pb2 as pb
from mefa.v1.datasets_pb2 import Changes, Dataset
from mefa_server.data.coded_table import CodedColumn, CodedTable
from mefa_server.data.encoding import to_seconds
from mefa_server.data.record_kinds import (
    get_flat_values,
    get_record_shape,
    is_document_directory,
    is_photo,
)
from mefa_server.data.table import (
    Table,
    decode_dictionary,
    find_column,
    get_index_columns,
    get_value_type,
    make_table,
)
from mefa_server.datasets import matchers, validation, versions
from mefa_server.datasets.cohorts import (
    CANDIDATES_PER_CONTROL,
    NewCohort,
    Ranker,
    could_have_share,
    create_cohort,
    require_ranking,
)
from mefa_server.datasets.files import DatasetFiles, load_listing
from mefa_server.datasets.linking import (
    UNMATCHED,
    RecordLinks,
    RecordMatcher,
    find_same_name_datasets,
    link_groups,
    link_near_duplicates,
    link_records,
)
from mefa_server.datasets.resources import CatalogSnapshot, format_dataset_title
from mefa_server.datasets.schemas import (
    build_schema,
    describe_column,
    describe_columns,
    find_prose_columns,
)
from mefa_server.datasets.versions import VersionPlan
from mefa_server.errors import InvalidInputError, PreconditionError, require_valid_input
from mefa_server.formats.cell_codes import compute_table_codes
from mefa_server.formats.cohorts import Cohort
from mefa_server.formats.datasets import PhotoListing, RowMetadata, Upload
from mefa_server.linkage.links import can_identify_rows
from mefa_server.stats.arrays import Bools, Ints

_WORKBOOK_RTOL, _FLOAT32_RTOL = 1e-14, 1e-7


@dataclass(frozen=True)
class ExistingDataset:
    """The plan for an upload that duplicates a stored dataset."""

    dataset: pb.Dataset
    notes: tuple[str, ...]  # These notes are returned to this caller, and are not stored.


@dataclass(frozen=True)
class Redraw:
    """The plan to draw a stored dataset's controls again."""

    version: VersionPlan  # The dataset keeps its id.
    old_cohort_id: str


type UploadPlan = ExistingDataset | Redraw | VersionPlan


@dataclass(frozen=True, kw_only=True)
class _LinkedUpload:
    """An upload whose rows have been linked to stored records.

    Attributes:
        snapshot: The tenant's resources, with any bases that the upload declares.
        upload: The owner's options, with the key and the group resolved.
        links: The links from the upload's rows to stored records.
        has_matcher: Whether a `RecordMatcher` has also matched the rows by content.
        altered_count: The number of rows that only the matcher has linked.
        uploaded_codes: The codes to index, for a column that was linked under other codes.
        rival_ids: The cohorts that the upload's new cohort supersedes.
        notes: Notes on conflicts between the owner's split and the stored roles.
    """

    snapshot: CatalogSnapshot
    upload: Upload
    links: RecordLinks
    has_matcher: bool = False
    altered_count: int = 0
    uploaded_codes: CodedColumn | None = None
    rival_ids: Sequence[str] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class _NewVersion:
    """The decision to store an upload as a new version, which may be the first."""

    linked: _LinkedUpload
    previous: pb.Dataset | None
    changes: Changes


@dataclass(frozen=True)
class _RedrawRequest:
    """The decision to replace `cohort`, with which `dataset` was sealed."""

    dataset: pb.Dataset
    cohort: Cohort
    options: Upload


type _Decision = ExistingDataset | _RedrawRequest | _NewVersion


@dataclass(frozen=True)
class VersionPlanner:
    """The planner of one upload.

    Attributes:
        dataset_id: The id to use if the upload becomes a new version.
        ranker: The function that ranks the new records of a targeted sealing.
    """

    dataset_id: str
    ranker: Ranker = require_ranking

    def plan_version(
        self, snapshot: CatalogSnapshot, table: pa.Table, options: Upload
    ) -> UploadPlan:
        """Decide what to store for an upload. Neither the arguments nor the store are modified.

        Args:
            snapshot: The tenant's resources.
            table: The uploaded table.
            options: The owner's options for it.

        Returns:
            The plan. Each call draws new roles for the rows that have none.

        Raises:
            InvalidInputError: If `options` does not apply to `table`.
            PreconditionError: If storing the table could change the role of a stored record.
            RankingRequiredError: If new records must be ranked, and `ranker` is the default.
        """
        match _resolve_upload(snapshot, table, options):
            case ExistingDataset() as existing:
                return existing
            case _RedrawRequest() as request:
                return _plan_redraw(snapshot, request, self.ranker)
            case _NewVersion() as decision:
                return _plan_new_version(self.dataset_id, table, options, decision, self.ranker)


def _resolve_upload(snapshot: CatalogSnapshot, arrow: pa.Table, options: Upload) -> _Decision:
    """Link and classify the upload, under its previous version's key if it has none of its own.

    Only linking finds the previous version, so inheriting its key takes a second pass.
    """
    decision = _classify_upload(_link_upload(snapshot, arrow, options), arrow, options)
    if (
        isinstance(decision, _NewVersion)
        and decision.previous
        and not decision.linked.upload.key
        and decision.previous.key in arrow.column_names
    ):
        options = replace(options, key=decision.previous.key)
        linked = _link_upload(decision.linked.snapshot, arrow, options)
        return _classify_upload(linked, arrow, options)
    return decision


def _link_upload(snapshot: CatalogSnapshot, arrow: pa.Table, options: Upload) -> _LinkedUpload:
    """Link the rows of `arrow` to stored records, and check any split that the owner supplied."""
    same_name_datasets = find_same_name_datasets(snapshot, options, arrow.column_names)
    upload = _resolve_identifiers(options, arrow, same_name_datasets)
    if upload.photos:
        linked = _link_photos(snapshot, arrow, upload, upload.photos)
    else:
        validation.reject_paths_without_photos(same_name_datasets, arrow)
        linked = _link_table(snapshot, arrow, upload)
    return linked if upload.is_control is None else _apply_split(linked, upload.is_control)


def _link_table(snapshot: CatalogSnapshot, arrow: pa.Table, upload: Upload) -> _LinkedUpload:
    coded = compute_table_codes(arrow)
    _reject_equivalent_keys(arrow, coded, upload.key)
    links = link_records(snapshot, coded, upload)
    linked = _LinkedUpload(snapshot=snapshot, upload=upload, links=links)
    if names := _find_identifying_prose_columns(links, arrow):
        return _apply_matcher(linked, matchers.TextMatcher(snapshot, arrow.select(names)))
    return linked


def _link_photos(
    snapshot: CatalogSnapshot, arrow: pa.Table, upload: Upload, listing: PhotoListing
) -> _LinkedUpload:
    matcher = matchers.PhotoMatcher(snapshot, arrow, listing)
    links = link_records(snapshot, matcher.table, upload)
    linked = _apply_matcher(_LinkedUpload(snapshot=snapshot, upload=upload, links=links), matcher)
    if upload.is_control is None:
        matchers.reject_photos_sealed_as_text(snapshot, arrow, listing, linked.links.is_new)
    return replace(linked, uploaded_codes=matcher.uploaded_codes)


def _find_identifying_prose_columns(links: RecordLinks, arrow: pa.Table) -> list[str]:
    """Return the prose columns if only they identify the records, and there is no stable key."""
    if not links.is_new.any() or validation.has_recurring_key(links):
        return []
    identifying_columns = links.identifying_columns
    prose_columns = find_prose_columns(
        arrow.select([name for name in identifying_columns if name in arrow.column_names])
    )
    # A document's path does not identify it, as the file can be moved.
    if not prose_columns or is_document_directory(arrow):
        return prose_columns
    other_columns = [name for name in identifying_columns if name not in prose_columns]
    is_identified = can_identify_rows(links.table, other_columns, identifying_columns)
    return [] if is_identified else prose_columns


def _apply_matcher(linked: _LinkedUpload, matcher: RecordMatcher) -> _LinkedUpload:
    links = link_near_duplicates(linked.snapshot, linked.links, linked.upload, matcher)
    altered_count = int(np.count_nonzero(linked.links.is_new & ~links.is_new))
    return replace(linked, links=links, has_matcher=True, altered_count=altered_count)


def _apply_split(linked: _LinkedUpload, is_control: Bools) -> _LinkedUpload:
    """Check the owner's split, unlink the cohorts that it supersedes, and declare its basis."""
    snapshot, links, upload = linked.snapshot, linked.links, linked.upload
    notes = validation.check_roles(snapshot, links, is_control)
    if rival_ids := validation.find_superseded_cohorts(snapshot, links, is_control):
        links = link_records(snapshot, links.table, upload, ignored_cohort_ids=rival_ids)
    if upload.basis == pb.BASIS_DECLARED:
        snapshot = snapshot.replace_cohorts(
            replace(cohort, basis=pb.BASIS_DECLARED)
            for cohort in (snapshot.cohorts[cohort_id] for cohort_id in links.cohort_ids)
            if cohort.basis == pb.BASIS_UNDECLARED
        )
    return replace(linked, snapshot=snapshot, links=links, rival_ids=rival_ids, notes=notes)


def _classify_upload(linked: _LinkedUpload, arrow: pa.Table, options: Upload) -> _Decision:
    """Decide whether the upload is a stored dataset, a request to redraw one, or a new version."""
    snapshot, links, upload = linked.snapshot, linked.links, linked.upload
    duplicates = _find_duplicate_datasets(snapshot, links, arrow)
    if upload.photos:
        duplicates = [d for d in duplicates if matchers.has_same_files(snapshot, d, upload.photos)]
    if duplicates and (cohort := _find_cohort_to_redraw(snapshot, duplicates, options)):
        return _RedrawRequest(duplicates[0], cohort, options)
    for duplicate in duplicates:
        if _has_requested_settings(duplicate, options) and _can_take_name(
            snapshot, duplicate, options
        ):
            validation.reject_seal_without_controls(snapshot, links, duplicate, upload)
            notes = versions.get_unused_share_notes(duplicate, upload)
            return ExistingDataset(copy.deepcopy(duplicate), tuple(notes))
    return _NewVersion(linked, *find_previous_version(snapshot, links, upload))


def _plan_new_version(
    dataset_id: str, arrow: pa.Table, options: Upload, decision: _NewVersion, ranker: Ranker
) -> VersionPlan:
    """Check the unmatched rows, draw their roles, and build the version with its notes."""
    linked, previous = decision.linked, decision.previous
    snapshot, links = linked.snapshot, linked.links
    upload = _inherit_defaults(linked.upload, arrow, previous)
    is_sealing = upload.is_control is None
    if is_sealing:
        validation.reject_release_with_additions(snapshot, links)
    links, mixed_group_count = link_groups(snapshot, links, upload) if upload.group else (links, 0)
    if is_sealing:
        validation.reject_unlinked_groups(snapshot, links, upload.group)
    if linked.has_matcher:
        validation.reject_unmatched_contents(snapshot, links, upload)
    else:
        validation.reject_ambiguous_rows(snapshot, links, upload)

    upload = _inherit_design(upload, _list_sealed_cohorts(snapshot, previous))
    table = _select_columns(arrow, upload)
    table_notes = versions.get_table_notes(table)
    if is_sealing and upload.targeted:
        _check_targeted_options(table, upload)
    draft = _build_draft(dataset_id, table, upload, previous, decision.changes)
    if linked.uploaded_codes is not None:
        links = links.replace_column(linked.uploaded_codes)
    if new_cohort := create_cohort(table, links, upload, linked.rival_ids, ranker):
        snapshot, new_cohort = _record_rivals(snapshot, new_cohort)
    # Registered records may already have been shared.
    version = versions.build_version(
        snapshot, draft, table, links, new_cohort, previous=previous, marks_released=not is_sealing
    )
    validation.reject_seal_without_controls(snapshot, links, version.dataset, upload)
    return version.append_notes(
        [
            *versions.get_basis_notes(version.dataset),
            *linked.notes,
            *versions.get_history_notes(snapshot, version, linked.altered_count, mixed_group_count),
            *([] if new_cohort else versions.get_unused_share_notes(version.dataset, options)),
            *upload.notes,
            *versions.get_design_notes(new_cohort.cohort if new_cohort else None, options),
            *table_notes,
        ]
    )


def _record_rivals(
    snapshot: CatalogSnapshot, new_cohort: NewCohort
) -> tuple[CatalogSnapshot, NewCohort]:
    """Return both arguments with the rivalry between the new cohort and those it supersedes."""
    cohort = new_cohort.cohort
    rivals = [snapshot.cohorts[cohort_id] for cohort_id in cohort.rivals]
    cohort = replace(cohort, has_exposed_roles=any(rival.is_queried for rival in rivals))
    return (
        snapshot.replace_cohorts(replace(r, rivals=[*r.rivals, cohort.id]) for r in rivals),
        replace(new_cohort, cohort=cohort),
    )


def _plan_redraw(snapshot: CatalogSnapshot, request: _RedrawRequest, ranker: Ranker) -> Redraw:
    """Plan the stored table of `request.dataset` as if it had never been sealed."""
    duplicate, requested = request.dataset, request.options
    snapshot = snapshot.exclude_resources([duplicate.id, request.cohort.id])
    arrow = DatasetFiles(snapshot.files, duplicate.id).read_columns()
    options = replace(
        _inherit_design(_inherit_defaults(requested, arrow, duplicate), [request.cohort]),
        name=duplicate.name,
        key=requested.key or duplicate.key,
        new_records=True,  # Its rows were accepted as new when it was first sealed.
        photos=load_listing(snapshot.files, duplicate.id) if duplicate.has_photos else None,
    )
    decision = _resolve_upload(snapshot, arrow, options)
    assert isinstance(decision, _NewVersion)
    version = _plan_new_version(duplicate.id, arrow, options, decision, ranker)
    dataset = copy.deepcopy(version.dataset)
    dataset.create_time, dataset.version = duplicate.create_time, duplicate.version
    dataset.previous_id, dataset.other_names[:] = duplicate.previous_id, duplicate.other_names
    dataset.changes.CopyFrom(duplicate.changes)
    dataset.sources.extend(each for each in duplicate.sources if each not in dataset.sources)
    dataset.notes.append(versions.REDRAWN_NOTE)
    return Redraw(replace(version, dataset=dataset), request.cohort.id)


def _find_duplicate_datasets(
    snapshot: CatalogSnapshot, links: RecordLinks, table: pa.Table
) -> list[Dataset]:
    """Return the datasets that hold exactly the data in `table`, newest first."""
    if (links.records == UNMATCHED).any():
        return []
    return [
        dataset
        for dataset in reversed(snapshot.list_cohort_datasets(links.cohort_ids))
        if dataset.members + dataset.controls == len(table)
        and not dataset.erased_rows
        and _has_same_data(DatasetFiles(snapshot.files, dataset.id), dataset, links, table)
    ]


def _can_take_name(snapshot: CatalogSnapshot, duplicate: Dataset, upload: Upload) -> bool:
    """Return whether `duplicate` is at least as new as every dataset with the upload's name.

    A name resolves to the newest dataset that has it, so data that reverts to an earlier state must
    become a new version.
    """
    order = list(snapshot.datasets)
    latest = snapshot.find_datasets_by_name(upload.name or upload.file_name)[-1:]
    return all(order.index(each.id) <= order.index(duplicate.id) for each in latest)


def _has_same_data(
    files: DatasetFiles, dataset: Dataset, links: RecordLinks, table: pa.Table
) -> bool:
    """Return whether `dataset` has the same records and values as `table`, in any row order."""
    rows = files.load_rows(dataset)
    if set(rows.cohort_ids) != set(links.cohort_ids):
        return False
    cohort_indices = np.array([links.cohort_ids.index(each) for each in rows.cohort_ids])
    stored_keys = _pack_record_keys(cohort_indices[rows.cohorts], rows.records)
    new_keys = _pack_record_keys(links.cohort_indices, links.records)
    stored_order, new_order = (np.argsort(each, kind="stable") for each in (stored_keys, new_keys))
    if not np.array_equal(stored_keys[stored_order], new_keys[new_order]):
        return False
    new_rows, start = np.empty_like(new_order), 0
    new_rows[stored_order] = new_order
    for batch in files.iter_batches():
        stored = pa.Table.from_batches([batch])
        signatures = _get_column_signatures(stored)
        batch_rows = new_rows[start : (start := start + len(batch))]
        if signatures != _get_column_signatures(table) or not all(
            _have_same_values(table[name].take(batch_rows), stored[name]) for name, *_ in signatures
        ):
            return False
    return True


def _have_same_values(new: pa.ChunkedArray, stored: pa.ChunkedArray) -> bool:
    """Return whether `new` and `stored` hold the same values.

    Text is compared without surrounding whitespace. A column whose type has changed to text or to a
    time counts as changed, because suspects would receive different inputs.
    """
    new, stored = decode_dictionary(new), decode_dictionary(stored)
    if new.equals(stored) or new.null_count == stored.null_count == len(new):
        return True
    value_types = {get_value_type(column.type) for column in (new, stored)}
    if pa.types.is_fixed_size_list(new.type):
        return new.type == stored.type and np.array_equal(
            get_flat_values(new), get_flat_values(stored), equal_nan=True
        )
    if value_types == {"TEXT"}:
        first, second = (column.cast(pa.large_string()).fill_null("") for column in (new, stored))
        return bool(pc.utf8_trim_whitespace(first).equals(pc.utf8_trim_whitespace(second)))
    if value_types == {"INTEGER"}:
        return bool(new.cast(pa.decimal128(20)).equals(stored.cast(pa.decimal128(20))))
    if value_types != {"TIME"} and not value_types <= {"INTEGER", "NUMBER"}:
        return False
    has_float32 = pa.float32() in (new.type, stored.type)
    first, second = (
        np.asarray((to_seconds(c) if pa.types.is_temporal(c.type) else c).cast("f8", safe=False))
        for c in (new, stored)
    )
    rtol = _FLOAT32_RTOL if has_float32 else _WORKBOOK_RTOL
    return bool(np.allclose(first, second, rtol, 0, equal_nan=True))


def _pack_record_keys(cohorts: Ints, records: Ints) -> Ints:
    return cohorts.astype(np.int64) << 32 | records


def _get_column_signatures(table: pa.Table) -> set[tuple[str, tuple[int, ...], bool]]:
    fields = [field for field in table.schema if not field.name.startswith("__index_level_")]
    return {(field.name, get_record_shape(field), is_photo(field)) for field in fields}


def find_previous_version(
    snapshot: CatalogSnapshot, links: RecordLinks, upload: Upload
) -> tuple[Dataset | None, Changes]:
    """Return the upload's previous version, if any, and the counts of changed records.

    A name that the owner gave is decisive. Otherwise the previous version must have at least half
    of its rows in the upload, or have the upload's file name and share any row with it.
    """
    kept_count = int(np.count_nonzero(links.is_kept))
    changes = Changes(kept=kept_count, added=links.table.size - kept_count)
    same_name_datasets = snapshot.find_datasets_by_name(upload.name or upload.file_name)[-1:]
    others = [] if upload.name else snapshot.list_cohort_datasets(links.overlaps)[::-1]
    for dataset in [*same_name_datasets, *others]:
        rows = DatasetFiles(snapshot.files, dataset.id).load_rows(dataset)
        shared_count = _count_retained_rows(rows, links)
        is_mostly_kept = 2 * shared_count >= len(rows.records)
        if is_mostly_kept or (dataset in same_name_datasets and (upload.name or shared_count)):
            changes.gone = max(dataset.members + dataset.controls - shared_count, 0)
            return dataset, changes
    return None, changes


def _require_inherited_column(previous: Dataset, purpose: str, names: list[str]) -> None:
    """Require that `names` has the `purpose` column of `previous`: its "key" or its "group"."""
    column = getattr(previous, purpose)
    require_valid_input(
        fold_name(column) in map(fold_name, names),
        f"The {purpose} of {format_dataset_title(previous)} is {column!r}, which this data lacks. "
        f"Put that column back or, if it was renamed, give its new name as `{purpose}`. Data that "
        "is unrelated needs another `name`.",
    )


def _format_redraw_conflict(duplicate: Dataset, others: list[Dataset]) -> str:
    """Return the error message for a redraw of controls that `others` also hold."""
    return (
        f"This is the data of {format_dataset_title(duplicate)}, whose controls cannot be drawn "
        f"again while other datasets have them: {'; '.join(map(format_dataset_title, others))}. "
        "None has been released. Delete those others by their ids and seal again, or leave "
        "`withhold`, `targeted` and `group` as they were."
    )


def _count_retained_rows(rows: RowMetadata, links: RecordLinks) -> int:
    """Return how many of a stored dataset's `rows` are records that the upload contains."""
    retained_count = 0
    for cohort_index, cohort_id in enumerate(rows.cohort_ids):
        if overlap := links.overlaps.get(cohort_id):
            records = rows.records[rows.cohorts == cohort_index]
            retained_count += int(np.count_nonzero(overlap.rows[records] != UNMATCHED))
    return retained_count


def _build_draft(
    dataset_id: str, table: Table, upload: Upload, previous: pb.Dataset | None, changes: Changes
) -> pb.Dataset:
    """Return the message of a new version, without its counts, basis and commitment."""
    return pb.Dataset(
        id=dataset_id,
        name=upload.name or upload.file_name or (previous.name if previous else ""),
        version=previous.version + 1 if previous else 1,
        previous_id=previous.id if previous else "",
        key=upload.key,
        group=upload.group,
        schema=build_schema(table),
        columns=describe_columns(table.arrow),
        sources=map(pb.SourceFile.FromString, upload.sources),
        changes=changes,
        has_photos=upload.photos is not None,
        has_documents=is_document_directory(table.arrow),
    )


def _resolve_identifiers(
    upload: Upload, arrow: pa.Table, same_name_datasets: list[pb.Dataset]
) -> Upload:
    """Return `upload` with its key and group resolved, and the key's values validated.

    Both are inherited from datasets of the same name until the owner gives others.
    """
    identifiers = {"key": upload.key, "group": upload.group}
    require_valid_input(
        not (upload.photos and upload.key),
        f"Photos are identified by their pixels and paths, and take no `key`, got {upload.key!r}. "
        "If suspects do not need that column, name it in `exclude`.",
    )
    for purpose, requested_column in identifiers.items():
        can_inherit = not (upload.photos and purpose == "key")
        holders = [each for each in same_name_datasets if can_inherit and getattr(each, purpose)]
        inherited = getattr(holders[-1], purpose) if holders else ""
        if requested_column or (inherited and (upload.name or inherited in arrow.column_names)):
            require_valid_input(
                not describe_column(arrow.field(0)).shape, f"Arrays have no {purpose} column."
            )
            if not requested_column:
                _require_inherited_column(holders[-1], purpose, arrow.column_names)
            identifiers[purpose] = find_column(
                arrow.column_names, requested_column or inherited, purpose
            )
    if key := identifiers["key"]:
        values = decode_dictionary(arrow[key])
        missing_count = np.count_nonzero(values.is_null(nan_is_null=True))
        duplicate_count = len(values) - len(values.unique())
        require_valid_input(
            not missing_count, f"{missing_count:,} rows have no value for the key, {key!r}."
        )
        require_valid_input(
            not duplicate_count,
            f"`key` must be unique, but {duplicate_count:,} rows repeat another's value of "
            f"{key!r}. If that column identifies an entity with several rows, such as a customer, "
            "pass it as `group`.",
        )
    return replace(upload, key=identifiers["key"], group=identifiers["group"])


def _reject_equivalent_keys(arrow: pa.Table, coded: CodedTable, key: str) -> None:
    """Reject key values that differ only in spelling, since they would link to one record."""
    if key in coded.columns and len(key_groups := coded.group_rows([key])) < coded.size:
        rows = np.flatnonzero(key_groups.group_ids == np.bincount(key_groups.group_ids).argmax())
        first, second = arrow[key].take(rows[:2]).to_pylist()
        raise InvalidInputError(
            f"{coded.size - len(key_groups):,} values of the key, {key!r}, differ from another "
            f"only in letter case or spelling, as {first!r} and {second!r} do. If they are "
            "different records, use a key that differs in more, such as these in hexadecimal "
            "after a letter."
        )


def _inherit_defaults(upload: Upload, arrow: pa.Table, previous: pb.Dataset | None) -> Upload:
    """Return `upload` with any unspecified group, label and exclusions taken from `previous`."""
    if previous is None:
        return upload
    names = arrow.column_names
    if not upload.group and previous.group in names:
        upload = replace(upload, group=previous.group)

    def find_remaining_columns(earlier: Sequence[str], excluded: Sequence[str]) -> list[str]:
        folded_names = {fold_name(name) for name in earlier if name not in names}
        return [
            n for n in names if (n in earlier or fold_name(n) in folded_names) and n not in excluded
        ]

    label = upload.label or next(
        iter(find_remaining_columns([previous.schema.label.name], upload.exclude)), ""
    )
    exclude = upload.exclude or find_remaining_columns(previous.schema.excluded, [label])
    return replace(upload, label=label, exclude=exclude)


def _list_sealed_cohorts(snapshot: CatalogSnapshot, dataset: pb.Dataset | None) -> list[Cohort]:
    """Return the cohorts of `dataset` whose controls the server drew, oldest first."""
    return [
        cohort
        for cohort in snapshot.cohorts.values()
        if dataset and dataset.id in cohort.holders and cohort.basis == pb.BASIS_SEALED
    ]


def _inherit_design(upload: Upload, earlier: Sequence[Cohort]) -> Upload:
    """Return `upload` with an unspecified design and share taken from the `earlier` cohorts.

    A share that suits one design does not suit the other, so it is inherited only within a design.
    """
    targeted = upload.targeted
    if targeted is None:
        targeted = any(cohort.is_targeted for cohort in earlier[-1:])
    shares = [each.share for each in earlier if each.share and each.is_targeted == targeted]
    return replace(upload, targeted=targeted, share=upload.share or next(reversed(shares), None))


def _check_targeted_options(table: Table, upload: Upload) -> None:
    require_valid_input(
        table.label,
        "Targeted sealing needs a `label`, because it ranks the records by how models predict it. "
        "Give one, or pass targeted=False.",
    )
    require_valid_input(
        (upload.share or 0) * CANDIDATES_PER_CONTROL < 1,
        f"With targeted=True, `withhold` must be under a third of the records, got "
        f"{upload.share or 0:.0%}. Withhold fewer, or pass targeted=False.",
    )


def _select_columns(arrow: pa.Table, upload: Upload) -> Table:
    """Build the table without its key and group as features, as they usually identify people."""
    identifiers = {upload.key, upload.group} - {"", upload.label, *get_index_columns(arrow)}
    return make_table(arrow, upload.label or None, (*upload.exclude, *sorted(identifiers)))


def _has_requested_settings(duplicate: pb.Dataset, requested: Upload) -> bool:
    """Return whether `duplicate` already has every setting in `requested`.

    Its settings cannot be changed, because its fingerprints may rely on them as defaults.
    """
    identifiers = {duplicate.key, duplicate.group}
    return (
        requested.key in ("", duplicate.key)
        and requested.group in ("", duplicate.group)
        and (requested.basis != pb.BASIS_DECLARED or duplicate.basis != pb.BASIS_UNDECLARED)
        and requested.label in ("", duplicate.schema.label.name)
        and (
            not requested.exclude
            or set(requested.exclude) - identifiers == set(duplicate.schema.excluded) - identifiers
        )
    )


def _find_cohort_to_redraw(
    snapshot: CatalogSnapshot, duplicates: list[pb.Dataset], requested: Upload
) -> Cohort | None:
    """Return the cohort that was sealed with this data, if other controls are now requested.

    Raises:
        PreconditionError: If that cohort is in use, or other datasets also hold it.
    """
    ids = {duplicate.id for duplicate in duplicates}
    for cohort in snapshot.cohorts.values():
        is_own = next(iter(cohort.holders)) in ids and cohort.basis == pb.BASIS_SEALED
        if not is_own or requested.is_control is not None:
            continue
        has_design = requested.targeted in (None, cohort.is_targeted) and (
            requested.share is None or could_have_share(cohort, requested.share)
        )
        if requested.group in ("", cohort.group) and has_design:
            continue
        if cohort.is_in_use:
            if requested.group not in ("", cohort.group) and requested.group == duplicates[0].group:
                continue  # It is sealed as before, with a note on its groups.
            raise PreconditionError(
                f"This is the data of {format_dataset_title(duplicates[0])}, which has been "
                "released or audited, so its controls can no longer change. Seal it with the "
                "same `withhold`, `targeted` and `group` as before; other values can apply to new "
                "records, in its next version."
            )
        if others := [
            d for d in snapshot.list_cohort_datasets([cohort.id]) if d.id != duplicates[0].id
        ]:
            raise PreconditionError(_format_redraw_conflict(duplicates[0], others))
        return cohort
    return None
