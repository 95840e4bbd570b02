"""Defines store format 2, in which a dataset drew its own roles and committed to one label.

The commitment covered only the columns used with that label. The migration reads these files.
Owners have published the commitments, so bundles still open them.
"""

import hashlib
import hmac
import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mefa.v1.datasets_pb2 import Dataset, Schema
from mefa_server.data.record_kinds import get_flat_values
from mefa_server.data.table import decode_dictionary, get_value_type
from mefa_server.formats.datasets import TABLE_FILE
from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Ints

# A dataset's files, besides its table.
SPLIT_FILE = "split.npz"
POOL_FILE = "pool.arrow"  # the pool's features
# A dataset's attachments.
LINEUP_ATTACHMENT = "lineup"
DISCLOSED_ATTACHMENT = "disclosed"
UNMIGRATED_ATTACHMENT = "format 2"  # also on jobs; added by the catalogue's revision 3
UNMASKED_ATTACHMENT = "unmasked"  # attached to a fingerprint whose queries carry many rare values
OTHER_LINEUP_ATTACHMENT = "other lineup"  # on a fingerprint that lacks its cohort's line-up
OPENING_FILE = "opening.npz"  # in a bundle

HASH_BYTES = 32  # bytes in a salt, and in a leaf


@serialized_keys(
    is_control="is_control", labels="labels", pool_rows="pool_rows", secret="secret",
    leaves="leaves",
)  # fmt: skip
@dataclass(frozen=True)
class Split:
    """A dataset's roles, pool and commitment leaves."""

    is_control: Bools  # for each row of the table
    labels: Ints  # for each row of the table
    pool_rows: Ints
    secret: bytes
    leaves: bytes  # of the commitment

    @property
    def salts(self) -> Ints:
        """The salt of each pool record, with the shape [record, byte]."""
        stream = hashlib.shake_256(hmac.digest(self.secret, b"salts", "sha256"))
        return np.frombuffer(stream.digest(HASH_BYTES * len(self.pool_rows)), np.uint8).reshape(
            -1, HASH_BYTES
        )


@serialized_keys(records="records", probes="probes")
@dataclass(frozen=True)
class Lineup:
    """The pool records that a dataset's first fingerprint drew for testing."""

    records: Ints
    probes: Ints  # apart from `records`


@serialized_keys(
    rows="rows", labels="labels", is_control="is_control", salts="salts", leaves="leaves",
    basis="basis", tracing_digest="tracing_digest", tracing_key="tracing_key",
    spellings="spellings", control_share="control_share", features="features",
)  # fmt: skip
@dataclass(frozen=True)
class Opening:
    """The committed values of the queried records, in query order."""

    rows: Ints
    labels: Ints
    is_control: Bools
    salts: Ints
    leaves: bytes  # of the whole pool
    basis: int
    tracing_digest: bytes
    tracing_key: bytes  # only in a trace
    # Evidence format 3 adds these.
    spellings: list[str] | None = None  # as in `cohorts.Tracing`
    control_share: float | None = None  # of the line-up
    features: bytes = b""  # as an Arrow stream, where the queries have masked values


def list_unmigrated_files(dataset: Dataset) -> list[str]:
    """Return the required files of a dataset that is still in format 2, or else an empty list."""
    return [] if dataset.version else [TABLE_FILE, SPLIT_FILE]


def compute_leaves(
    features: pa.Table, rows: Ints, labels: Ints, is_control: Bools, salt: Ints
) -> bytes:
    """Return the concatenation of each record's salted SHA-256."""
    fixed = [salt, *(array.astype("<i8")[:, None] for array in (rows, labels, is_control))]
    texts = []
    for column in map(decode_dictionary, features.columns):
        if pa.types.is_fixed_size_list(column.type):
            fixed.append(get_flat_values(column))
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            fixed += [column.fill_null(0).to_numpy()[:, None], column.is_null().to_numpy()[:, None]]
        else:
            values = column.to_pylist()
            texts.append(
                values if get_value_type(column.type) == "TEXT" else list(map(str, values))
            )
    packed = np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in fixed])
    return b"".join(
        hashlib.sha256(numbers.tobytes() + json.dumps(text).encode()).digest()
        for numbers, *text in zip(packed, *texts, strict=True)
    )


def compute_root(all_leaves: bytes, basis: int, schema: Schema, tracing_digest: bytes) -> str:
    """Return the commitment to the leaves, the basis, the schema's names and the tracing key."""
    names = [[column.name for column in schema.features], list(schema.classes)]
    context = json.dumps(["mefa commitment 1", basis, names]).encode()
    return hashlib.sha256(
        hashlib.sha256(context).digest() + tracing_digest + all_leaves
    ).hexdigest()
