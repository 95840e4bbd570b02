"""Handles a request to trace a file, and explains the result. Nothing is stored."""

import math

import numpy as np
import pyarrow as pa

from mefa.v1 import file_traces_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa_server import limits
from mefa_server.audits.requests import resolve_alpha
from mefa_server.data.table import format_values
from mefa_server.datasets.resources import CatalogSnapshot, format_dataset_title
from mefa_server.datasets.uploads import read_uploaded_files
from mefa_server.errors import PreconditionError, require_valid_input
from mefa_server.file_traces.history import DatasetHistory
from mefa_server.file_traces.matching import FileMatches, match_file
from mefa_server.stats.copies import CopyTest, Deletion
from mefa_server.storage.store import Store

# With fewer matched rows, anything that depends on their roles would nearly identify a control.
_MIN_ROWS_TO_REPORT_ROLES = limits.MIN_RECORDS

_CONTROLS_NOTE = (
    "The file has records that were withheld from every release, so it is not only a copy. It may "
    "come from the original or an export, or have those records from another source."
)
_AMBIGUITY_NOTE = (
    "{:,} rows are ignored, because the file's columns do not distinguish between several records."
)
_DELETION_NOTE = (
    "The file may come from {}, which lacks {:,} earlier records or groups. They count against "
    "naming anyone, since a copy could have influenced their deletion. If none did, pass "
    "independent_changes=True."
)


def trace_file(
    store: Store, tenant: str, header: pb.FileTraceHeader, data: pa.NativeFile
) -> pb.FileTrace:
    """Name the recipients whose copies of any version of a dataset the file `data` comes from.

    Raises:
        InvalidInputError: `alpha` is out of range, or the file cannot be read.
        PreconditionError: The dataset has no recipient.
    """
    alpha, snapshot = resolve_alpha(header), CatalogSnapshot.load(store, tenant)
    dataset = store.get(tenant, Dataset, header.dataset_id)
    history = DatasetHistory(snapshot, dataset.id)
    if not history.recipients:
        raise PreconditionError(
            f"No copy of {format_dataset_title(dataset)} was released with a `recipient`, so there "
            "is nobody to trace a file to."
        )
    upload = read_uploaded_files([(header.source, data)], min_records=1)
    photos = upload.photos.listing if upload.photos else None
    require_valid_input(
        any(_accepts_upload(version.dataset, bool(photos)) for version in history.versions),
        f"The file has {'' if photos else 'no '}photos, unlike {format_dataset_title(dataset)}. "
        "Photos are traced as a directory of classes, or as a table whose column of paths is "
        "named in `photos`.",
    )
    arrow = upload.table.arrow.drop_columns(upload.table.excluded)
    matches = match_file(snapshot, history.versions, arrow, photos)
    result = pb.FileTrace(
        dataset_id=dataset.id,
        alpha=alpha,
        independent_changes=header.independent_changes,
        rows=len(arrow),
        matched_rows=matches.row_count,
        ambiguous_rows=matches.ambiguous_count,
        matched_columns=matches.columns,
        has_controls=matches.control_count > 0 and matches.row_count >= _MIN_ROWS_TO_REPORT_ROLES,
        tested_recipients=len(history.recipients),
    )
    if result.has_controls:
        result.notes.append(_CONTROLS_NOTE)
    if matches.ambiguous_count:
        result.notes.append(_AMBIGUITY_NOTE.format(matches.ambiguous_count))
    _test_copies(history, matches, result)
    return result


def _accepts_upload(dataset: Dataset, has_photos: bool) -> bool:
    # Small photos are stored as arrays too, and can be released as either.
    is_array = bool(dataset.schema.features[0].shape)
    return dataset.has_photos == has_photos or (is_array and not has_photos)


def _test_copies(history: DatasetHistory, matches: FileMatches, result: pb.FileTrace) -> None:
    """Add the named recipients to `result`, or the reasons why there are none."""
    test, is_in_file = history.create_test(), history.to_mask(matches.member_units)
    deletions, deletion_notes = [], []
    for version, units in history.iter_deleted_units():
        may_be_source = history.to_mask(version.units)[matches.member_units].all()
        is_counted = bool(may_be_source and len(units) and not result.independent_changes)
        deletions.append(Deletion(units, is_counted))
        if is_counted:
            title = format_dataset_title(version.dataset)
            deletion_notes = [_DELETION_NOTE.format(title, len(units))]
    p_values = test.compute_p_values(is_in_file, deletions)
    for index in np.argsort(p_values, kind="stable")[: np.count_nonzero(p_values <= result.alpha)]:
        result.recipients.add(name=history.recipients[index], p_value=p_values[index])
    if not result.recipients and test.compute_evidence_ratio(is_in_file, result.alpha) < 1:
        result.is_too_small = True
        result.rows_needed = _estimate_rows_needed(history, test, matches, result.alpha)
    elif not result.recipients:
        result.notes.extend(deletion_notes)
    result.explanation = _explain_result(result, has_counted_deletions=bool(deletion_notes))


def _estimate_rows_needed(
    history: DatasetHistory, test: CopyTest, matches: FileMatches, alpha: float
) -> int:
    """Return about how many matched rows can name a recipient, or 0 if no version has enough."""
    rows_per_name = []
    for version in history.versions:
        units = version.units[version.rows.is_released]
        if (ratio := test.compute_evidence_ratio(history.to_mask(units), alpha)) >= 1:
            rows_per_name.append(len(units) / ratio)
    if not rows_per_name:
        return 0
    estimate = rows_per_name[-1]
    # The file's own rows are a better guide, since they may have more or fewer rows per group.
    ratio = test.compute_evidence_ratio(history.to_mask(matches.member_units), alpha)
    if ratio > 0 and matches.row_count >= _MIN_ROWS_TO_REPORT_ROLES:
        estimate = matches.row_count / ratio
    step = int(10 ** max(math.floor(math.log10(estimate)) - 1, 0))  # two significant digits
    return math.ceil(estimate / step) * step


def _explain_result(result: pb.FileTrace, *, has_counted_deletions: bool) -> str:
    if names := [each.name for each in result.recipients]:
        copies = "the copy" if len(names) == 1 else "the copies"
        return (
            f"The file was made from {copies} for {format_values(names)}. The probability of "
            f"naming anyone whose copy had no part in it is at most {result.alpha:g}."
        )
    if not result.matched_rows:
        return (
            "No row could be identified in any version of the dataset. If the file does come from "
            "it, restore the names and units of enough columns to distinguish the records."
        )
    if result.is_too_small and result.rows_needed:
        return (
            f"Nobody is named, because {result.matched_rows:,} matched rows are too few. About "
            f"{result.rows_needed:,} are needed."
        )
    if result.is_too_small:
        return (
            "Nobody is named, because even a whole copy has too few records or groups for an "
            f"`alpha` of {result.alpha:g}."
        )
    if has_counted_deletions:
        return "Nobody is named, with deleted records counting against each recipient."
    return (
        "Nobody is named, although the file is large enough. That is the result for the plain "
        "release, the original, or several merged copies. It does not show that anyone is "
        "innocent."
    )
