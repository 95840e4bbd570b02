"""Defines the stored format of an audit's answers, its signed plan and its evidence bundle."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.formats.cohorts import Tracing
from mefa_server.formats.commitment import Statement, compute_digest
from mefa_server.formats.fingerprints import ARRAYS_FILE, AUTHENTICATOR_FILES, PoolMetadata
from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Floats, Ints

EVIDENCE_FORMAT = "mefa evidence 4"
EARLIER_EVIDENCE_FORMATS = ("mefa evidence 2", "mefa evidence 3")

# Each batch of answers is an attachment, named after the audit's version before that batch.
ANSWERS_ATTACHMENT_PREFIX = "answers/"
# This attachment has one bit per pool record, set if another version's audit skipped it.
DISCOUNTED_ATTACHMENT = "discounted"
SKIPPED_ATTACHMENT = "skipped"  # the discounted records whose queries were not sent

# This prefix is signed with the text, so that the signature is invalid for any other purpose.
PLAN_SIGNING_PREFIX = b"mefa plan 1\n"

# The plan stores these fields of the audit under their own names.
FIXED_PLAN_FIELDS = (
    *("id", "create_time", "fingerprint_id", "dataset_id", "suspect", "alpha", "skip_probes"),
    *("keep_going", "recipients", "token_id", "by_auditor"),
    *("independent_changes", "upgraded_order"),  # absent from the plans of format 3
)
# Increasing any of these does not increase the false-positive probability.
INCREASABLE_PLAN_FIELDS = ("max_queries", "shown_members", "rules")

# This prefix is signed with the text, so that the signature is invalid for any other purpose.
MANIFEST_SIGNING_PREFIX = b"mefa manifest 1\n"

# The files of a bundle, other than its fingerprint's. See docs/how-to/evidence.md.
MANIFEST_FILE = "manifest.json"
SIGNATURE_FILE = "manifest.sig"
AUDIT_FILE = "audit.json"
FINGERPRINT_FILE = "fingerprint.json"
OPENING_FILE = "cohorts.npz"
DISCOUNTED_FILE = "discounted.bin"  # a copy of the audit's attachment, if it has one
SKIPPED_FILE = "skipped.bin"  # likewise
INFLUENCE_FILE = "influence.npz"  # the scores of an influence test that convicted
QUERIES_FILE = "queries.parquet"
PHOTO_FILE_TEMPLATE = "photos/{}"  # a queried file, under its SHA-256
ANSWERS_FILE = "answers.bin"
REPORT_FILE = "report.html"


def pack_answers(ids: Ints, vectors: Floats) -> bytes:
    """Serialize the query `ids` as little-endian uint32, and then their `vectors` as float32.

    A vector has one value per class, or one value for a quantity. A monotone score is the first
    value. A language model's vector has 0, followed by one value per word or by the values of
    `reduce_continuation`.
    """
    return ids.astype("<u4").tobytes() + vectors.astype("<f4").tobytes()


def unpack_answers(packed: bytes, width: int) -> tuple[Ints, Floats]:
    """Return the query ids and the answer vectors, of `width` values each, in `packed`."""
    count = len(packed) // (4 + 4 * width)
    ids = np.frombuffer(packed, "<u4", count).astype(np.int64)
    return ids, np.frombuffer(packed, "<f4", offset=4 * count).reshape(-1, width)


def build_audit_plan(
    audit: Audit, fingerprint_commitment: str, dataset_commitment: str
) -> dict[str, Any]:
    """Return the current plan of `audit`, which is signed before its first query."""
    return {
        name: getattr(audit, name) for name in (*FIXED_PLAN_FIELDS, *INCREASABLE_PLAN_FIELDS)
    } | {
        "recipients": list(audit.recipients),
        "fingerprint_commitment": fingerprint_commitment,
        "dataset_commitment": dataset_commitment,
    }


def list_bundled_files(fingerprint: Fingerprint) -> list[str]:
    """Return the names of the files of `fingerprint` that a bundle contains."""
    return [ARRAYS_FILE, *(name for name in AUTHENTICATOR_FILES if name in fingerprint.files)]


def compute_fingerprint_commitment(
    fingerprint: Fingerprint, read_file: Callable[[str], bytes], pool_metadata: PoolMetadata
) -> str:
    """Return the commitment to `fingerprint`, its bundled files and its pool's records.

    `read_file` returns the contents of one of the fingerprint's files, given its name.
    """
    # Protobuf's bytes are not canonical. This form also omits fields that later versions add.
    message = MessageToDict(
        fingerprint, preserving_proto_field_name=True, use_integers_for_enums=True
    )
    for unset_field in ("commitment", "create_time"):
        message.pop(unset_field, None)
    files = {name: compute_digest(read_file(name)) for name in list_bundled_files(fingerprint)}
    # The query order only numbers the pool, so the record behind each number is fixed too.
    pool = compute_digest(
        np.stack([pool_metadata.cohorts, pool_metadata.indices]).astype("<i8").tobytes()
    )
    return compute_digest(
        json.dumps(["mefa fingerprint 1", message, files, pool], sort_keys=True).encode()
    )


@serialized_keys(
    column_types="heading", leaves="leaves", values="values", salts="salts",
    unopened_digests="closed",
)  # fmt: skip
@dataclass(frozen=True)
class OpenedTable:
    """The opened cells of a committed table, with digests in place of all other cells."""

    column_types: list[list[str]]
    leaves: bytes  # of every record
    values: bytes  # an Arrow stream of the opened cells
    salts: Ints  # of the opened cells
    unopened_digests: Ints  # the digests of the same records' other cells


@serialized_keys(presence="presence", tracing="tracing", roles="roles", layers="layers")
@dataclass(frozen=True)
class OpenedCohort:
    """The part of one cohort's commitment that a bundle opens."""

    presence: Ints
    tracing: Tracing | None  # only in a trace
    roles: OpenedTable  # of its records up to the last query, in the query order
    layers: list[OpenedTable]  # of those records whose queries were sent


@serialized_keys(
    statement="statement", cohorts="cohorts", pool_cohorts="pool_cohorts",
    pool_indices="pool_places",
)  # fmt: skip
@dataclass(frozen=True)
class Opening:
    """The data with which a verifier checks a bundle against the dataset's commitment."""

    statement: Statement
    cohorts: list[OpenedCohort]  # in the statement's order
    # For each record of the fingerprint's pool: its cohort, and its index in that cohort's pool.
    pool_cohorts: Ints
    pool_indices: Ints
