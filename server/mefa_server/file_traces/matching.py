"""Matches the rows of a leaked file to the units of a dataset's versions.

Nothing here reads an omission, so the matched units are a function of the file and the stored rows.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mefa.v1.datasets_pb2 import BASIS_UNSPECIFIED
from mefa_server.data.coded_table import CodedColumn, CodedTable, ColumnPairs
from mefa_server.datasets.files import DatasetFiles, load_listing
from mefa_server.datasets.linking import RecordMatcher, link_records
from mefa_server.datasets.matchers import PhotoMatcher, TextMatcher
from mefa_server.datasets.resources import CatalogSnapshot
from mefa_server.datasets.schemas import find_prose_columns
from mefa_server.file_traces.history import Version
from mefa_server.formats.datasets import PhotoListing, Upload
from mefa_server.linkage.excerpts import (
    AMBIGUOUS,
    NO_MATCH,
    Excerpt,
    ExcerptLinks,
    join_identities,
    link_excerpt,
)
from mefa_server.stats.arrays import Ints


@dataclass(frozen=True)
class FileMatches:
    """The stored units that a file contains.

    Attributes:
        member_units: The unit of each row that matches a member.
        control_count: The number of rows that match a control.
        ambiguous_count: The number of rows that match several units, and are ignored.
        columns: The column pairs of the version that matches the most rows.
    """

    member_units: Ints
    control_count: int
    ambiguous_count: int
    columns: ColumnPairs

    @property
    def row_count(self) -> int:
        """The number of rows that match exactly one unit."""
        return len(self.member_units) + self.control_count


def match_file(
    snapshot: CatalogSnapshot, versions: list[Version], arrow: pa.Table, photos: PhotoListing | None
) -> FileMatches:
    """Match the rows of `arrow`, or else its `photos`, against each of `versions`."""
    excerpt = None if photos else Excerpt(arrow)
    identities, columns, best_count = np.full(len(arrow), NO_MATCH), ColumnPairs(), 0
    for version in versions:
        if excerpt:
            links = _link_table(snapshot, version, arrow, excerpt)
        elif photos and version.dataset.has_photos:
            links = _link_photos(snapshot, version, arrow, photos)
        else:
            continue
        # A later version can be derived from a copy of an earlier one, so it takes precedence. An
        # ambiguity remains, because a deletion that resolves it may depend on omissions.
        is_replaced = (links.identities != NO_MATCH) & (identities != AMBIGUOUS)
        identities[is_replaced] = links.identities[is_replaced]
        if (count := np.count_nonzero(links.identities != NO_MATCH)) >= max(best_count, 1):
            columns, best_count = links.pairs, int(count)
    units, is_control = np.divmod(identities[identities >= 0], 2)
    ambiguous_count = int(np.count_nonzero(identities == AMBIGUOUS))
    return FileMatches(units[is_control == 0], int(is_control.sum()), ambiguous_count, columns)


def _get_identities(version: Version) -> Ints:
    """Return each row's unit and role as one integer, or `NO_MATCH` if the row was erased."""
    rows = version.rows
    return np.where(rows.is_present, 2 * version.units + rows.is_withheld, NO_MATCH)


def _link_table(
    snapshot: CatalogSnapshot, version: Version, arrow: pa.Table, excerpt: Excerpt
) -> ExcerptLinks:
    is_present = version.rows.is_present
    stored = DatasetFiles(snapshot.files, version.dataset.id).read_records(is_present)
    links = link_excerpt(excerpt, stored, _get_identities(version)[is_present])
    if not (prose_columns := find_prose_columns(arrow)):
        return links
    snapshot = _restrict_snapshot(snapshot, version)
    matcher = TextMatcher(snapshot, arrow.select(prose_columns))
    return _add_near_duplicates(snapshot, version, excerpt.table, links, matcher)


def _link_photos(
    snapshot: CatalogSnapshot, version: Version, arrow: pa.Table, photos: PhotoListing
) -> ExcerptLinks:
    snapshot = _restrict_snapshot(snapshot, version)
    matcher = PhotoMatcher(snapshot, arrow, photos)
    stored_codes = load_listing(snapshot.files, version.dataset.id).codes[:, 0]
    stored = CodedTable([CodedColumn(matcher.table.names[0], stored_codes)])
    links = join_identities(matcher.table, stored, np.arange(len(arrow)), _get_identities(version))
    return _add_near_duplicates(snapshot, version, matcher.table, links, matcher)


def _restrict_snapshot(snapshot: CatalogSnapshot, version: Version) -> CatalogSnapshot:
    """Return a snapshot that has only `version` and its cohorts."""
    resource_ids = snapshot.datasets.keys() | snapshot.cohorts.keys()
    return snapshot.exclude_resources(resource_ids - {version.dataset.id, *version.rows.cohort_ids})


def _add_near_duplicates(
    snapshot: CatalogSnapshot,
    version: Version,
    table: CodedTable,
    links: ExcerptLinks,
    matcher: RecordMatcher,
) -> ExcerptLinks:
    """Return `links` with the rows that only `matcher` can match."""
    upload = Upload(
        name=version.dataset.name, exclude=[], basis=BASIS_UNSPECIFIED, sources=[], notes=[]
    )
    unlinked = link_records(snapshot, table, upload, ignored_cohort_ids=snapshot.cohorts)
    # A matcher considers only the rows that have no cohort.
    cohort_indices = np.where(links.identities == NO_MATCH, unlinked.cohort_indices, 0)
    identities, stored_identities = links.identities.copy(), _get_identities(version)
    for match in matcher.find_matches(replace(unlinked, cohort_indices=cohort_indices)):
        identities[match.rows] = stored_identities[match.stored_rows]
    return replace(links, identities=identities)
