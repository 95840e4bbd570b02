"""Reading, modifying, re-signing and verifying evidence bundles."""

import hashlib
import json
import zipfile
from contextlib import closing
from unittest.mock import patch

import sqlalchemy as sa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf.json_format import MessageToJson, Parse

from mefa.v1.authentication_pb2 import Audit, ExportEvidenceRequest
from mefa.v1.datasets_pb2 import Dataset
from mefa_server.audits import report
from mefa_server.errors import PreconditionError
from mefa_server.evidence.export import export_evidence
from mefa_server.evidence.verification import verify_bundle
from mefa_server.formats.store import resources, signing_key
from mefa_server.storage.credentials import get_public_key

# Not imported from the server, so that a change to the signed prefixes fails a test.
MANIFEST_PURPOSE, PLAN_PURPOSE = b"mefa manifest 1\n", b"mefa plan 1\n"


def read_signing_key(server):
    """Return the server's private key from its catalogue, as its operator could."""
    with closing(server.open_store()) as store, store.database.read() as connection:
        return Ed25519PrivateKey.from_private_bytes(connection.scalar(sa.select(signing_key)))


class BundleFiles(dict):
    """A bundle's contents by file name. Each modifying method returns a new instance."""

    @classmethod
    def read(cls, path):
        with zipfile.ZipFile(path) as bundle:
            return cls({name: bundle.read(name) for name in bundle.namelist()})

    def write(self, path):
        with zipfile.ZipFile(path, "w") as bundle:
            for name, contents in self.items():
                bundle.writestr(name, contents)
        return path

    @property
    def audit(self):
        return Parse(self["audit.json"], Audit())

    @property
    def manifest(self):
        return json.loads(self["manifest.json"])

    def with_file(self, name, contents):
        is_message = not isinstance(contents, bytes)
        return BundleFiles(
            {**self, name: MessageToJson(contents).encode() if is_message else contents}
        )

    def without_file(self, name):
        return BundleFiles({each: contents for each, contents in self.items() if each != name})

    def with_manifest_fields(self, **fields):
        return self.with_file(
            "manifest.json", json.dumps(self.manifest | fields, indent=1).encode()
        )

    def with_updated_hashes(self):
        listed = self.without_file("manifest.json").without_file("manifest.sig")
        return self.with_manifest_fields(
            files={n: hashlib.sha256(c).hexdigest() for n, c in listed.items()}
        )

    def with_signature(self, key):
        files = self.with_manifest_fields(public_key=key.public_key().public_bytes_raw().hex())
        return files.with_file("manifest.sig", key.sign(MANIFEST_PURPOSE + files["manifest.json"]))

    def with_plan_signature(self, key):
        audit = self.audit
        audit.plan.signature = key.sign(PLAN_PURPOSE + audit.plan.statement.encode())
        return self.with_file("audit.json", audit)


def check_finished_audits(server):
    """Assert that each finished audit exports a valid bundle, unless its records were erased."""
    # Rendering the report takes most of an export's time, and verification only hashes it.
    with (
        closing(server.open_store()) as store,
        patch.object(report, "render_audit_report", return_value=b"-"),
    ):
        with store.database.read() as connection:
            key = get_public_key(connection)
            tenants = connection.scalars(sa.select(resources.c.tenant).distinct()).all()
        for tenant in tenants:
            with store.read(tenant) as catalogue:
                audits = catalogue.list_resources(Audit)
            for audit in audits:
                if audit.result.looks and not audit.unanswered:
                    _check_bundle(store, tenant, audit, key, server.log.with_suffix(".zip"))


def _check_bundle(store, tenant, audit, key, path):
    request = ExportEvidenceRequest(audit_id=audit.id, disclose_controls=True)
    try:
        path.write_bytes(export_evidence(store, tenant, request))
    except PreconditionError as error:
        if "have since been erased, so no bundle" not in str(error):
            raise
        assert store.get(tenant, Dataset, audit.dataset_id).erased_rows, audit.id
        return
    dataset, plan = store.get(tenant, Dataset, audit.dataset_id), audit.plan.statement.encode()
    verified = verify_bundle(path, key=key, plan=hashlib.sha256(plan).hexdigest() if plan else "")
    assert verified.commitment in (dataset.commitment, dataset.commitment_to_all_columns), audit.id
    assert verified.audit.result.verdict == audit.result.verdict, audit.id
