"""Defines the stored format of a dataset: one version of a table, whose cohorts hold its roles.

This includes the original text of its cells, and its photos. A dataset has all its photo files, and
a cohort's layer has those of its pool.
"""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from mefa.v1.datasets_pb2 import Dataset
from mefa_server.data.coded_table import Codes
from mefa_server.formats.commitment import Statement
from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Ints

PHOTO_LISTING_FILE = "listing.npz"  # only datasets have this file
PACK_FILE_TEMPLATE = "pack-{}.bin"  # several photo files, concatenated
PACK_INDEX_FILE = "packs.npz"

THUMBNAIL_SIDE = 8

# This Arrow stream has the table's rows, and each column in which some cell's original text differs
# from Arrow's rendering of its value. Those cells hold their text, and the others are null. The
# file is absent if there is no such cell, and for datasets from Parquet, arrays or store format 2.
SPELLINGS_FILE = "spelt.arrow"

TABLE_FILE = "table.arrow"  # every row and column, as an Arrow stream
# These are named after the commitment, so a redraw takes effect with the catalogue's transaction.
ROWS_FILE_TEMPLATE = "rows-{}.npz"
PARTS_FILE_TEMPLATE = "parts-{}.npz"
PENDING_UPLOAD_FILE = "pending.npz"  # until a job has checked or drawn the controls

# The presence of a pool record. An excused record was removed before any role could be known.
PRESENT, ABSENT, REMOVED_BEFORE_DISCLOSURE = range(3)

_NAME_DIGITS = 16


@serialized_keys(digests="digests", indices="places")
@dataclass(frozen=True)
class PackIndex:
    """The location of each photo within the pack files."""

    digests: list[str]  # each file's SHA-256
    indices: Ints  # [file, 3]: its pack's number, its start and its size


@serialized_keys(
    paths="paths", digests="digests", codes="codes", thumbnails="thumbnails",
    table_name="table_name",
)  # fmt: skip
@dataclass(frozen=True)
class PhotoListing:
    """The photo file of each row of a dataset.

    It is stored outside the table, because a path reveals the label.
    """

    paths: list[str]  # within a release
    digests: list[str]
    # [row, variant]: the code of the pixels, followed by their codes under alternative decodings.
    codes: Codes
    thumbnails: Ints  # [row, side, side], grayscale
    table_name: str  # of a table of paths within a release; empty for a directory of classes


def compute_large_photo_code(size: tuple[int, int], pixels: bytes) -> int:
    """Return the code of a large photo, from its `size` and `pixels`.

    A small photo has the code of an array instead, because it may have been stored as one.
    """
    digest = hashlib.sha256(repr(size).encode())
    digest.update(pixels)
    return int.from_bytes(digest.digest()[:8], "little")


def format_dataset_file_name(dataset: Dataset, pattern: str) -> str:
    """Return the file name `pattern`, filled in with a prefix of the dataset's commitment."""
    return pattern.format((dataset.commitment_to_all_columns or dataset.commitment)[:_NAME_DIGITS])


@serialized_keys(cohort_id="cohort_id", rows="rows", units="units")
@dataclass(frozen=True)
class ForeignRows:
    """A few rows that first arrived in an unrelated cohort, which determines their omissions."""

    cohort_id: str
    rows: Ints
    units: Ints  # in that cohort


@serialized_keys(
    cohort_ids="cohort_ids", cohorts="cohorts", records="records", units="units",
    is_withheld="is_withheld", labels="labels", secret="secret", foreign_rows="strays",
    is_erased="is_erased",
)  # fmt: skip
@dataclass(frozen=True)
class RowMetadata:
    """The metadata of a dataset's rows. Each array has one value per row of the table."""

    cohort_ids: list[str]
    cohorts: Ints  # indices into `cohort_ids`
    records: Ints
    units: Ints
    is_withheld: Bools
    labels: Ints  # indices into the classes of the dataset's own label
    secret: bytes  # seeds the random draws of the dataset's evaluations
    foreign_rows: list[ForeignRows] = field(default_factory=list)  # the oldest cohort is last
    is_erased: Bools | None = None  # such a row stays in the table, with no values

    @property
    def is_present(self) -> Bools:
        """The mask of the rows that have not been erased."""
        return np.ones(len(self.records), bool) if self.is_erased is None else ~self.is_erased

    @property
    def is_released(self) -> Bools:
        """The mask of the rows that are neither erased nor withheld."""
        return self.is_present & ~self.is_withheld


@serialized_keys(
    cohort_id="cohort_id", presence="presence", layer_ids="layer_ids", outdated="outdated",
)  # fmt: skip
@dataclass(frozen=True)
class CohortPart:
    """The part of one cohort's pool that a dataset holds."""

    cohort_id: str
    presence: Ints
    layer_ids: list[str]  # for each column of the cohort's statement
    outdated: list[str] = field(default_factory=list)  # columns since changed in all rows


@serialized_keys(parts="parts", statement="statement")
@dataclass(frozen=True)
class CohortParts:
    """The cohorts that a dataset's fingerprints query, in the order of the statement."""

    parts: list[CohortPart]
    statement: Statement


@serialized_keys(
    name="name", file_name="file_name", label="label", exclude="exclude", key="key", group="group",
    basis="basis", sources="sources", notes="notes", share="share", is_control="is_control",
    photos="photos", new_records="new_records", targeted="targeted",
)  # fmt: skip
@dataclass(frozen=True, kw_only=True)
class Upload:
    """The metadata that an owner supplied with a table."""

    name: str = ""
    file_name: str = ""
    label: str = ""
    exclude: list[str]
    key: str = ""
    group: str = ""
    basis: int
    sources: list[bytes]  # SourceFile messages
    notes: list[str]
    share: float | None = None  # the fraction to withhold when sealing, if not the default
    is_control: Bools | None = None  # if registering
    photos: PhotoListing | None = None  # if the rows have files
    new_records: bool = False  # rows that match nothing are declared not to be changed records
    targeted: bool | None = None  # None stands for the choice of the previous version
