"""The evidence bundle: its contents, container, plan, photos and word statistics."""

import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf.json_format import Parse

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import Basis, Schema
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server import limits
from mefa_server.datasets.files import StoredPhotos
from mefa_server.datasets.schemas import get_photo_column_names
from mefa_server.errors import PreconditionError
from mefa_server.fingerprints.loading import upgrade_arrays
from mefa_server.formats import archive, evidence, format_2
from mefa_server.formats import evidence as names
from mefa_server.formats.cohorts import unpack_flags
from mefa_server.formats.commitment import compute_digest
from mefa_server.formats.evidence import (
    EARLIER_EVIDENCE_FORMATS,
    EVIDENCE_FORMAT,
    MANIFEST_FILE,
    MANIFEST_SIGNING_PREFIX,
    PHOTO_FILE_TEMPLATE,
    SIGNATURE_FILE,
)
from mefa_server.formats.fingerprints import (
    ARRAYS_FILE,
    UPGRADED_ORDERS_FILE,
    WORDS_FILE,
    FingerprintArrays,
    PoolMetadata,
    compute_word_digests,
)
from mefa_server.methods import METHODS
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.stats.query_order import QueryOrder
from mefa_server.stats.reference_statistics import WordStatistics
from mefa_server.storage.credentials import get_public_key, is_valid_signature, sign_message
from mefa_server.storage.database import Database
from mefa_server.tasks import create_task

_MAX_PHOTO_BYTES = 2**30  # A bundle is built and verified in memory.
_PHOTOS_OMITTED_NOTE = (
    "The bundle names the queried photos by their SHA-256, and does not hold the files. The owner "
    "can supply them."
)


def create_verification_error(cause: str) -> PreconditionError:
    """Return the error for a bundle that fails verification because of `cause`."""
    return PreconditionError(f"The bundle does not verify: {cause}.")


def verify_condition(condition: object, cause: str) -> None:
    """Raise a verification error with `cause` unless `condition` is true."""
    if not condition:
        raise create_verification_error(cause)


@dataclass(frozen=True)
class ExpectedValues:
    """Hexadecimal values that the verifier obtained independently. Unknown values are empty."""

    commitment: str
    key: str
    plan: str


@dataclass(frozen=True)
class Bundle:
    """The files of a bundle, which are parsed on first access."""

    files: dict[str, bytes]
    format: str
    commitment: str
    # Both are empty unless the manifest has a valid signature.
    key: str = ""
    export_time: str = ""

    @cached_property
    def audit(self) -> Audit:
        return Parse(self.files[names.AUDIT_FILE], Audit())

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Parse(self.files[names.FINGERPRINT_FILE], Fingerprint())

    @property
    def plan_digest(self) -> str:
        """The digest of the audit's plan, or an empty string if it has no plan."""
        return (
            compute_digest(self.audit.plan.statement.encode())
            if self.audit.HasField("plan")
            else ""
        )

    @cached_property
    def opening(self) -> names.Opening | None:
        """The opening of the commitment, or None if the commitment is in format 2."""
        if format_2.OPENING_FILE in self.files:
            return None
        return archive.load(self.files[names.OPENING_FILE], names.Opening)

    @cached_property
    def arrays(self) -> FingerprintArrays:
        return archive.load(self.files[ARRAYS_FILE], FingerprintArrays)

    @cached_property
    def queries(self) -> pa.Table:
        """The queried records, which must have exactly the columns that the fingerprint sends."""
        table = pq.read_table(pa.BufferReader(self.files[names.QUERIES_FILE]))
        columns = create_task(self.fingerprint.schema).query_columns
        verify_condition(table.column_names == columns, "its columns are not the ones committed to")
        return table

    @cached_property
    def upgraded_orders(self) -> bytes:
        """The upgraded query orders that the audit's plan names, or empty bytes."""
        if not self.audit.upgraded_order:
            return b""
        contents = self.files[UPGRADED_ORDERS_FILE]
        verify_condition(
            compute_digest(contents) == self.audit.upgraded_order,
            "its order is not the planned one",
        )
        return contents

    def get_flags(self, name: str, pool_size: int) -> Bools:
        """Return the file `name` as a mask over the pool, or all false if it is absent."""
        packed = self.files.get(name)
        return unpack_flags(packed, pool_size) if packed else np.zeros(pool_size, bool)

    def get_query_order(self, pool_size: int) -> QueryOrder:
        """Return the audit's query order, after verifying that it has no duplicate record."""
        arrays = self.arrays
        if self.upgraded_orders:
            arrays = upgrade_arrays(arrays, self.upgraded_orders)
        order = (arrays.tracing_order if self.audit.recipients else None) or arrays.order
        verify_condition(
            len(np.unique(order.records % pool_size)) == len(order.records),
            "it counts a record twice",
        )
        return order

    def verify_basis(self, committed_basis: int) -> None:
        """Verify that the fingerprint's basis follows from the dataset's `committed_basis`."""
        method, basis = METHODS[self.fingerprint.method], Basis.ValueType(committed_basis)
        verify_condition(
            self.fingerprint.basis == method.get_basis(basis, self.fingerprint),
            "its basis is not the one committed to",
        )


def pack_bundle(database: Database, files: dict[str, bytes], commitment: str) -> bytes:
    """Return a ZIP archive of `files`, with a manifest that is signed with the store's key."""
    manifest_fields = {
        "format": EVIDENCE_FORMAT,
        "commitment": commitment,
        "export_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "files": _compute_digests(files),
    }
    with database.read() as connection:
        manifest_fields["public_key"] = get_public_key(connection)
        manifest = json.dumps(manifest_fields, indent=1).encode()
        signature = sign_message(connection, MANIFEST_SIGNING_PREFIX, manifest)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
        for name, contents in {MANIFEST_FILE: manifest, SIGNATURE_FILE: signature, **files}.items():
            zip_file.writestr(name, contents)
    return buffer.getvalue()


def unpack_bundle(path: Path) -> Bundle:
    """Read the bundle at `path`, and verify its manifest and its signature, if it has one.

    Raises:
        PreconditionError: The archive is too large, has duplicate names or an unknown format, or
            does not match its manifest or signature.
    """
    with zipfile.ZipFile(path) as zip_file:
        verify_condition(
            sum(entry.file_size for entry in zip_file.infolist()) <= limits.MAX_UNPACKED_BYTES,
            "it is too large",
        )
        files = {name: zip_file.read(name) for name in zip_file.namelist()}
        verify_condition(len(files) == len(zip_file.namelist()), "it holds two files of one name")
    manifest_bytes, signature = files.pop(MANIFEST_FILE), files.pop(SIGNATURE_FILE, None)
    manifest = json.loads(manifest_bytes)
    verify_condition(
        manifest["format"] in (EVIDENCE_FORMAT, *EARLIER_EVIDENCE_FORMATS),
        f"its format is not {EVIDENCE_FORMAT!r}; use the version that wrote it",
    )
    changed = sorted(
        {name for name, _ in _compute_digests(files).items() ^ manifest["files"].items()}
    )
    verify_condition(not changed, f"{', '.join(changed)} was altered")
    if signature is None:
        return Bundle(files, manifest["format"], manifest["commitment"])
    key = bytes.fromhex(manifest["public_key"]).hex()
    verify_condition(
        is_valid_signature(key, signature, MANIFEST_SIGNING_PREFIX, manifest_bytes),
        "its signature does not fit its manifest",
    )
    return Bundle(files, manifest["format"], manifest["commitment"], key, manifest["export_time"])


def _compute_digests(files: dict[str, bytes]) -> dict[str, str]:
    return {name: compute_digest(contents) for name, contents in files.items()}


def verify_plan(bundle: Bundle, pool_metadata: PoolMetadata) -> None:
    """Verify the fingerprint's commitment, the plan's signature and the audit's planned terms."""
    audit, claimed = bundle.audit, bundle.fingerprint.commitment
    fingerprint_commitment = evidence.compute_fingerprint_commitment(
        bundle.fingerprint, bundle.files.__getitem__, pool_metadata
    )
    verify_condition(
        claimed in ("", fingerprint_commitment), "its fingerprint is not the one committed to"
    )
    if not audit.HasField("plan"):
        # Every version that writes a fingerprint commitment or a cell opening also writes a plan.
        verify_condition(not claimed and not bundle.opening, "its plan was removed")
        return
    statement = audit.plan.statement.encode()
    verify_condition(
        not bundle.key
        or is_valid_signature(
            bundle.key, audit.plan.signature, evidence.PLAN_SIGNING_PREFIX, statement
        ),
        "its plan is not signed by its key",
    )
    planned = {"independent_changes": False, "upgraded_order": ""} | json.loads(statement)
    violated_terms = [
        name
        for name, value in evidence.build_audit_plan(
            audit, fingerprint_commitment, bundle.commitment
        ).items()
        if not (
            value >= planned[name]
            if name in evidence.INCREASABLE_PLAN_FIELDS
            else value == planned[name]
        )
    ]
    verify_condition(not violated_terms, f"it departs from its plan in {', '.join(violated_terms)}")


def collect_photo_files(
    queries: pa.Table, schema: Schema, photos: StoredPhotos
) -> dict[str, bytes]:
    """Return the queried photos by file name, or no files if their total size is too large."""
    digests = _list_queried_photo_digests(queries, schema)
    if sum(map(photos.get_size, digests)) > _MAX_PHOTO_BYTES:
        return {}
    return {
        PHOTO_FILE_TEMPLATE.format(photo_digest): photos.read(photo_digest)
        for photo_digest in digests
    }


def verify_photos(bundle: Bundle) -> list[str]:
    """Verify that the bundle has all queried photos or none, and return a note if it has none."""
    expected = {
        PHOTO_FILE_TEMPLATE.format(value): value
        for value in _list_queried_photo_digests(bundle.queries, bundle.fingerprint.schema)
    }
    actual = {
        name: compute_digest(contents)
        for name, contents in bundle.files.items()
        if name.startswith(PHOTO_FILE_TEMPLATE.format(""))
    }
    verify_condition(actual in ({}, expected), "its photos are not the ones committed to")
    return [_PHOTOS_OMITTED_NOTE] if expected and not actual else []


def _list_queried_photo_digests(queries: pa.Table, schema: Schema) -> list[str]:
    column_names = get_photo_column_names(schema)
    return sorted({cell for name in column_names for cell in queries[name].to_pylist()})


def collect_word_files(
    arrays: FingerprintArrays, read: Callable[[str], bytes], records: Ints
) -> dict[str, bytes]:
    """Return the word statistics file with all rows but `records` zeroed, if there is one."""
    if arrays.word_digests is None:
        return {}
    statistics = archive.load(read(WORDS_FILE), WordStatistics)
    revealed = WordStatistics(
        np.zeros_like(statistics.values), np.zeros_like(statistics.queried_words)
    )
    revealed.values[records] = statistics.values[records]
    revealed.queried_words[records] = statistics.queried_words[records]
    return {WORDS_FILE: archive.dump(revealed)}


def verify_word_statistics(bundle: Bundle, records: Ints) -> None:
    """Verify the word statistics of `records` against their committed digests."""
    if (committed := bundle.arrays.word_digests) is not None:
        actual = compute_word_digests(archive.load(bundle.files[WORDS_FILE], WordStatistics))
        verify_condition(
            np.array_equal(actual[records], committed[records]),
            "its word statistics are not the ones committed to",
        )
