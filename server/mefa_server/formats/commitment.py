"""Computes the commitment: one hash that fixes each cell and role of the pool, and reveals none.

Each cell is hashed with its own salt, so that a bundle can open some columns and not others. A
record's leaf hashes its cells' digests, and a table's root hashes its leaves. A dataset's
commitment hashes a statement of its cohorts' roots, and of the key that signs its bundles.
"""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mefa_server.data.record_kinds import get_flat_values
from mefa_server.data.table import decode_dictionary
from mefa_server.serialization import serialized_keys, to_json_value
from mefa_server.stats.arrays import Ints

DIGEST_BYTES = 32
SALT_BYTES = 16  # bytes; without one, a digest could be matched against guessed values
_BATCH_CELLS = 2**19


@serialized_keys(name="name", root="root", stored_name="stored_as", is_late="is_late")
@dataclass(frozen=True)
class ColumnStatement:
    """The committed description of one column of a cohort's pool."""

    name: str  # in the dataset
    root: str  # of the table that holds its values as first sealed
    stored_name: str  # the column's name in that table
    is_late: bool  # it was added after a release


@serialized_keys(roles="roles", tracing="tracing", presence="presence", columns="columns")
@dataclass(frozen=True)
class CohortStatement:
    """The committed roots and digests of one cohort."""

    roles: str  # the root of the table of roles
    tracing: str  # the digest of the key that determines recipients' omissions
    presence: str  # the digest of which pool records the dataset holds
    columns: list[ColumnStatement]


@serialized_keys(
    basis="basis", cohorts="cohorts", evidence_format="evidence_format", public_key="public_key",
)  # fmt: skip
@dataclass(frozen=True)
class Statement:
    """The contents that a dataset's commitment hashes."""

    basis: int
    cohorts: list[CohortStatement]
    # These are committed so that neither the signature nor the plan can be stripped from a bundle.
    evidence_format: str
    public_key: str  # of the store

    def compute_commitment(self) -> str:
        """Return the SHA-256 of this statement in hexadecimal."""
        return compute_digest(json.dumps(["mefa commitment 2", to_json_value(self)]).encode())


def compute_digest(contents: bytes) -> str:
    """Return the SHA-256 of `contents` in hexadecimal."""
    return hashlib.sha256(contents).hexdigest()


def describe_columns(schema: pa.Schema) -> list[list[str]]:
    """Return each column's name and type, which fix how its bytes are interpreted."""
    return [[field.name, str(field.type)] for field in schema]


def compute_root(columns: list[list[str]], all_leaves: bytes) -> str:
    """Return a table's root, from its `describe_columns` and its concatenated leaves."""
    return compute_digest(hashlib.sha256(json.dumps(columns).encode()).digest() + all_leaves)


def derive_salts(key: bytes, indices: Ints, column_count: int) -> Ints:
    """Derive the salts of the records at `indices`, with the shape [record, column, byte]."""
    streams = (hashlib.shake_256(key + index.to_bytes(8)) for index in indices.tolist())
    joined = b"".join(stream.digest(SALT_BYTES * column_count) for stream in streams)
    return np.frombuffer(joined, np.uint8).reshape(len(indices), column_count, SALT_BYTES)


def compute_table_leaves(table: pa.Table, key: bytes) -> bytes:
    """Return the concatenated leaves of all records of `table`, with salts derived from `key`."""
    step, parts = max(_BATCH_CELLS // table.num_columns, 1), []
    for start in range(0, len(table), step):
        rows = table.slice(start, step)
        salt = derive_salts(key, start + np.arange(len(rows)), rows.num_columns)
        parts.append(compute_leaves(compute_cell_digests(rows, salt)))
    return b"".join(parts)


def compute_cell_digests(table: pa.Table, salt: Ints) -> Ints:
    """Return the salted digest of each cell, with the shape [record, column, byte]."""
    digests = np.empty((len(table), table.num_columns, DIGEST_BYTES), np.uint8)
    for index, column in enumerate(table.columns):
        hashed = b"".join(
            [
                hashlib.sha256(cell).digest()
                for cell in serialize_salted_cells(column, salt[:, index])
            ]
        )
        digests[:, index] = np.frombuffer(hashed, np.uint8).reshape(-1, DIGEST_BYTES)
    return digests


def compute_leaves(digests: Ints) -> bytes:
    """Return the concatenated leaves of the records whose cell digests are `digests`."""
    return b"".join([hashlib.sha256(record.tobytes()).digest() for record in digests])


def serialize_salted_cells(column: pa.ChunkedArray, salt: Ints) -> list[bytes]:
    """Serialize each cell as its salt, a byte that says whether it is null, and its value."""
    column = decode_dictionary(column)
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    prefixes = np.column_stack([salt, column.is_null().to_numpy().astype(np.uint8)])
    if pa.types.is_fixed_size_list(column.type):
        values = get_flat_values(column)
    elif pa.types.is_integer(column.type):
        values = column.fill_null(0).to_numpy()[:, None]
    elif pa.types.is_floating(column.type):
        values = column.cast(pa.float64()).fill_null(0).to_numpy()[:, None]
    else:
        texts = (str(value).encode() for value in column.to_pylist())
        return [prefix + text for prefix, text in zip(_split_rows(prefixes), texts, strict=True)]
    return _split_rows(np.hstack([prefixes, np.ascontiguousarray(values).view(np.uint8)]))


def have_same_cells(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    """Return whether two columns of one type are equal. Unlike in Arrow, NaN equals NaN."""
    no_salt = np.zeros((len(first), 0), np.uint8)
    return bool(first.equals(second)) or serialize_salted_cells(
        first, no_salt
    ) == serialize_salted_cells(second, no_salt)


def _split_rows(matrix: Ints) -> list[bytes]:
    rows: list[bytes] = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1]}")[:, 0].tolist()
    return rows
