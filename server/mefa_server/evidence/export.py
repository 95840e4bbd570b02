"""Export of the evidence bundle with which a third party can verify an audit."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf.json_format import MessageToJson

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa_server.audits import report
from mefa_server.audits.session import AuditSession
from mefa_server.datasets.resources import update_sharing_datasets
from mefa_server.datasets.schemas import get_schema_commitment, matches_format_2_commitment
from mefa_server.errors import PreconditionError
from mefa_server.evidence.bundle import collect_photo_files, collect_word_files, pack_bundle
from mefa_server.evidence.influence import collect_influence_files
from mefa_server.evidence.openings import create_cell_opening
from mefa_server.formats import archive, format_2
from mefa_server.formats import evidence as names
from mefa_server.formats.cohorts import Cohort, pack_flags
from mefa_server.formats.evidence import list_bundled_files
from mefa_server.formats.fingerprints import ERASED_ATTACHMENT, UPGRADED_ORDERS_FILE
from mefa_server.legacy.bundles import create_record_opening
from mefa_server.methods.calibrated import is_influence_significant
from mefa_server.storage.store import Store


def export_evidence(store: Store, tenant: str, request: pb.ExportEvidenceRequest) -> bytes:
    """Return the signed ZIP bundle of a finished audit, and record the export on its datasets.

    Raises:
        PreconditionError: The audit is unfinished, `request.disclose_controls` is not set, or a
            record that the verdict rests on has been erased.
    """
    session = AuditSession(store, tenant, request.audit_id)
    audit, loaded = session.audit, session.loaded
    if audit.unanswered or not audit.result.looks:
        raise PreconditionError(
            "Only a finished audit with a verdict has evidence. Resume it first."
        )
    if not request.disclose_controls:
        scores = ", and an anonymous score and role for each record of the line-up"
        raise PreconditionError(
            f"The bundle shows {audit.result.queries:,} records and which are controls"
            f"{scores * is_influence_significant(audit)}. Whoever holds it could evade or rig "
            "later audits of this dataset. To continue, confirm with `disclose_controls`.",
            reason="DISCLOSURE_NOT_CONFIRMED",
        )
    dataset, schema = store.get(tenant, Dataset, audit.dataset_id), loaded.fingerprint.schema
    records = session.get_sent_records()
    with store.read(tenant) as catalogue:
        is_erased = catalogue.get_flags(
            audit.fingerprint_id, ERASED_ATTACHMENT, len(session.skipped)
        )
    if erased_count := np.count_nonzero(is_erased[records]):
        raise PreconditionError(
            f"{erased_count:,} of the records that this audit sent have since been erased, so no "
            "bundle can show them. Its result and report remain. For a bundle, audit again."
        )
    if matches_format_2_commitment(dataset, schema):
        opening_files = {
            format_2.OPENING_FILE: archive.dump(create_record_opening(store, dataset, session))
        }
    else:
        opening_files = {
            names.OPENING_FILE: archive.dump(create_cell_opening(store, dataset, session))
        }
    flags = {names.DISCOUNTED_FILE: session.discounted, names.SKIPPED_FILE: session.skipped}
    opening_files |= {name: pack_flags(each) for name, each in flags.items() if each.any()}
    queries = loaded.features.take(records)
    photos = collect_photo_files(queries, schema, loaded.photos)
    required_names = list_bundled_files(loaded.fingerprint) + [UPGRADED_ORDERS_FILE] * bool(
        audit.upgraded_order
    )
    files = {name: store.files.get(audit.fingerprint_id, name) for name in required_names} | {
        names.AUDIT_FILE: MessageToJson(audit).encode(),
        names.FINGERPRINT_FILE: MessageToJson(loaded.fingerprint).encode(),
        **opening_files,
        names.QUERIES_FILE: _serialize_parquet(queries),
        **photos,
        **collect_influence_files(session),
        **collect_word_files(
            loaded.sequential_tests.artifacts.arrays,
            loaded.sequential_tests.artifacts.read,
            records,
        ),
        names.ANSWERS_FILE: session.response_buffer.serialize_answers(
            np.arange(audit.result.queries)
        ),
        names.REPORT_FILE: report.render_audit_report(store, tenant, session, request.parties),
    }
    with store.write(tenant) as catalogue:
        catalogue.lock_tenant()
        cohorts = [catalogue.get(Cohort, each) for each in loaded.pool_metadata.cohort_ids]
        with update_sharing_datasets(catalogue, cohorts) as datasets:
            for each in (each for each in datasets if audit.id not in each.exported_audits):
                each.exported_audits.append(audit.id)
    return pack_bundle(store.database, files, get_schema_commitment(dataset, schema))


def _serialize_parquet(records: pa.Table) -> bytes:
    # A categorical column would include every category, even those that were not queried.
    fields = [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in records.schema
    ]
    buffer = io.BytesIO()
    pq.write_table(records.cast(pa.schema(fields)), buffer)
    return buffer.getvalue()
