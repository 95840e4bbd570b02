"""Defines the stored format of a cohort.

A cohort consists of the records that first arrived together, and their roles. A *record* is
numbered within its cohort. Records that share a role form one *unit*.
"""

import hashlib
import hmac
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from mefa._common.conventions import fold_name
from mefa_server.data.coded_table import CodedColumn
from mefa_server.serialization import serialized_keys, to_field_values, to_json_value
from mefa_server.stats.arrays import Bools, Floats, Ints

ROLES_FILE = "roles.npz"  # a cohort's file
# A layer's files.
INDEX_FILE = "index.npz"
VALUES_FILE = "values.arrow"  # some columns of the pool
LEAVES_FILE = "leaves.npz"
# A cohort's attachments. The first two have one bit per pool record.
DISCLOSED_ATTACHMENT = "disclosed"
COHORT_SKIPPED_ATTACHMENT = "passed over"  # skipped by an audit whose version no longer held them
PENDING_ERASURE_ATTACHMENT = "erasing/{}"  # an `Erasure` whose files are still to be rewritten
SPENT_ALPHA_ATTACHMENT = "spent/{}"  # per auditor token: its audits' total alpha, as a float64

# The line-up status of a pool record. Only cohorts that come from format 2 use the last.
NOT_IN_LINEUP, LINED_UP, PROBE_ONLY = range(3)
OMISSION_RATE = 0.04  # enough to trace a copy, and too little to reduce its value


@dataclass(kw_only=True)
class _InternalResource:
    """A catalogue resource that is internal to the server, and is serialized as JSON."""

    id: str = ""
    create_time: str = ""

    def SerializeToString(self) -> bytes:  # noqa: N802 - as protobuf names it
        return json.dumps(to_json_value(self)).encode()

    def ParseFromString(self, serialized: bytes, /) -> int:  # noqa: N802
        vars(self).update(to_field_values(type(self), json.loads(serialized)))
        return len(serialized)


@serialized_keys(
    id="id", create_time="create_time", basis="basis", records="records",
    eligible_unit_count="drawn_from", controls="controls", share="share", group="group",
    checked_label="checked_label", roles_root="roles_root", holders="holders",
    is_released="is_released", is_queried="is_queried", recipients="recipients",
    spellings="spellings", rivals="rivals", has_exposed_roles="is_given_away", erased="erased",
    predisclosure_erasure_count="predisclosure_erasure_count",
    has_independent_changes="has_independent_changes", is_targeted="is_targeted",
)  # fmt: skip
@dataclass(kw_only=True)
class Cohort(_InternalResource):
    """The catalogue entry of a cohort."""

    basis: int = 0
    records: int = 0  # increases when a group gains rows
    eligible_unit_count: int = 0  # the number of units that could have been controls
    controls: int = 0  # the number of units that are controls
    share: float | None = None  # the requested fraction of controls
    group: str = ""
    checked_label: str = ""  # the label with which supplied controls were checked
    roles_root: str = ""
    # Maps each dataset that holds some of the records to whether its fingerprints query them.
    holders: dict[str, bool] = field(default_factory=dict)
    is_released: bool = False
    is_queried: bool = False
    recipients: list[str] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list)  # as in `Tracing`
    # Cohorts with another line-up of the same records. Their queries reveal some roles.
    rivals: list[str] = field(default_factory=list)
    has_exposed_roles: bool = False  # a rival has been queried, or 0.1.0 sent its members alone
    erased: list[int] = field(default_factory=list)  # records, in the order of their erasure
    # The number of leading entries of `erased` that were added while `has_undisclosed_roles`.
    predisclosure_erasure_count: int = 0
    has_independent_changes: bool = False  # an audit has relied on that declaration
    is_targeted: bool = False  # only its line-up, the most exposed records, could be withheld

    @property
    def is_in_use(self) -> bool:
        """Whether any of the cohort's records has been released or queried."""
        return self.is_released or self.is_queried

    @property
    def has_undisclosed_roles(self) -> bool:
        """Whether no role or omission can be known yet, so that no change can depend on one."""
        return not self.recipients and not (self.controls and self.is_in_use)


@serialized_keys(
    id="id", create_time="create_time", cohort_id="cohort_id", has_index="has_index",
    columns="columns", root="root", is_late="is_late", photo_column="photo_column",
)  # fmt: skip
@dataclass(kw_only=True)
class Layer(_InternalResource):
    """The data that one dataset added to a cohort. The first has all its records and columns."""

    cohort_id: str = ""
    has_index: bool = False
    columns: list[str] = field(default_factory=list)  # those in VALUES_FILE
    root: str = ""  # of the commitment to those columns
    is_late: bool = False
    photo_column: str = ""  # among `columns`; the layer then has those files


@serialized_keys(columns="columns", records="records", units="units")
@dataclass(frozen=True)
class LinkageIndex:
    """The rows against which new rows are linked.

    A corrected record is in the indexes of several layers.
    """

    columns: list[CodedColumn]
    records: Ints
    units: Ints


@serialized_keys(leaves="leaves", is_present="is_present")
@dataclass(frozen=True)
class Leaves:
    """The commitment leaves of one layer's values."""

    leaves: bytes
    is_present: Bools  # for each pool record: whether the layer has its values


@serialized_keys(key="key", spellings="spellings", lineup_rate="lineup_rate")
@dataclass(frozen=True)
class Tracing:
    """The secret parameters that determine the omissions from recipients' copies."""

    key: bytes
    spellings: list[str]  # recipients from format 2, whose names are hashed as first spelled
    lineup_rate: float | None = None  # if set, only units of the line-up are omitted, at this rate

    def compute_digest(self) -> str:
        """Return the hash by which a commitment fixes the key and the rate."""
        rate = b"" if self.lineup_rate is None else struct.pack("<d", self.lineup_rate)
        return hashlib.sha256(self.key + rate).hexdigest()

    def get_omission_rates(self, is_lined_up: Bools) -> Floats:
        """Return the probability that a copy omits a unit, given whether it is in the line-up."""
        if self.lineup_rate is None:
            return np.full(len(is_lined_up), OMISSION_RATE)
        return np.where(is_lined_up, self.lineup_rate, 0)

    def get_omission_mask(
        self, recipient: str, units: Ints, rates: Floats | float = OMISSION_RATE
    ) -> Bools:
        """Return a mask of the `units` that are omitted, at `rates`, from `recipient`'s copy."""
        name = next(
            (s for s in self.spellings if fold_name(s) == fold_name(recipient)),
            fold_name(recipient),
        )
        stream = hashlib.shake_256(hmac.digest(self.key, name.encode(), "sha256"))
        draws = np.frombuffer(stream.digest(4 * (int(units.max(initial=0)) + 1)), "<u4")
        return np.asarray(draws[units] < rates * 2**32)


@serialized_keys(
    secret="secret", is_withheld="is_withheld", pool_records="pool_records",
    pool_units="pool_units", pool_controls="pool_controls", lineup_status="standing",
    lineup_omission_rate="lineup_omission_rate",
)  # fmt: skip
@dataclass(frozen=True)
class Roles:
    """The roles of a cohort, which are drawn once.

    The pool has one record for each of its units, in an order that reveals no role.
    """

    secret: bytes
    is_withheld: Bools  # for each unit
    pool_records: Ints
    pool_units: Ints
    pool_controls: Bools
    lineup_status: Ints
    lineup_omission_rate: float | None = None  # of a targeted cohort, as in `Tracing`

    def get_tracing(self, spellings: Sequence[str] = ()) -> Tracing:
        """Return the parameters of the omissions from recipients' copies."""
        key = hmac.digest(self.secret, b"tracing", "sha256")
        return Tracing(key, list(spellings), self.lineup_omission_rate)

    def derive_salt_key(self, resource_id: str) -> bytes:
        """Derive the key for a commitment's salts.

        `resource_id` is a layer's id for that layer's values, or the cohort's id for `to_table`.
        """
        return hmac.digest(self.secret, f"salts/{resource_id}".encode(), "sha256")

    def to_table(self) -> pa.Table:
        """Return the pool's roles as the table that the commitment covers."""
        columns = {
            "control": self.pool_controls,
            "standing": self.lineup_status,
            "unit": self.pool_units,
        }
        return pa.table({name: values.astype(np.int64) for name, values in columns.items()})


@serialized_keys(records="records", key_codes="key_codes")
@dataclass(frozen=True)
class Erasure:
    """One request to erase some of a cohort's records."""

    records: Ints
    key_codes: Ints  # of the keys that identified those records


def pack_flags(flags: Bools) -> bytes:
    """Serialize `flags` with one bit each."""
    return np.packbits(flags).tobytes()


def unpack_flags(packed: bytes, count: int) -> Bools:
    """Return the first `count` flags of `packed`, which `pack_flags` returned."""
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=count) > 0
