"""Defines the store's format names, resource kinds, catalogue tables and unfinished jobs.

A change to a table needs a revision in `storage/migrations/` and a new `REVISION`. Tables whose
rows depend on the store format have its number in their names. A replica of an earlier version that
is still running during a migration can then neither read nor write them.
"""

from dataclasses import dataclass

import sqlalchemy as sa

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import Dataset, Delivery
from mefa.v1.evaluation_pb2 import Evaluation
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa.v1.jobs_pb2 import Job
from mefa.v1.monitors_pb2 import Monitor
from mefa_server.formats.cohorts import Cohort, Layer
from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels

REVISION = "4"
# This maps each released revision of the catalogue to the contents of the store's format file.
STORE_FORMAT_BY_REVISION = {"1": "mefa store 2", "3": "mefa store 3", "4": "mefa store 4"}
STORE_FORMAT = STORE_FORMAT_BY_REVISION[REVISION]
# Revision 4 attaches this to the datasets, fingerprints and jobs of store format 3, whose
# fingerprints mix in no easy records and send overwritten values.
FORMAT_3_ATTACHMENT = "format 3"

# The stored name of each resource type is its `kind` in the catalogue, and the prefix of its ids.
ROW_KINDS: dict[type, str] = {
    Audit: "audit",
    Cohort: "cohort",
    Dataset: "dataset",
    Delivery: "delivery",
    Evaluation: "evaluation",
    Fingerprint: "fingerprint",
    Job: "job",
    Layer: "layer",
    Monitor: "monitor",
}

metadata = sa.MetaData()

# Attachments.
REQUEST_ATTACHMENT = "order"  # the protobuf message that specifies the job
SEED_ATTACHMENT = "seed"
# Files of the evaluation in progress. This one has the predictions of client-trained models.
SUBMITTED_PREDICTIONS_FILE = "submitted.npz"
# The report is listed among the evaluation's files, but is generated on request.
EVALUATION_REPORT_FILE = "report.html"
# These hold the `ExistingModelData` of an existing model, and its records' features and keys.
EXISTING_MODEL_FILE = "given.npz"
EXISTING_MODEL_FEATURES_FILE = "features.arrow"
EXISTING_MODEL_KEYS_FILE = "keys.arrow"


def _create_resource_key_column(name: str) -> sa.Column[str]:
    foreign_key = sa.ForeignKey("resources_v4.id", ondelete="CASCADE")
    return sa.Column(name, sa.String(64), foreign_key, primary_key=True)


# Each body is the resource's protobuf message, as the API returns it, or a cohort's JSON.
resources = sa.Table(
    "resources_v4",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("kind", sa.String(32), nullable=False),
    sa.Column("tenant", sa.String(64), nullable=False),
    # The unit is nanoseconds since the Unix epoch.
    sa.Column("created", sa.BigInteger, nullable=False),
    sa.Column("dataset_id", sa.String(64)),
    sa.Column("parent_id", sa.ForeignKey("resources_v4.id", ondelete="CASCADE")),
    sa.Column("request_key", sa.String(64), unique=True),
    sa.Column("request_digest", sa.String(64)),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.Column("token_id", sa.String(64)),  # The token of the creator of an audit or a monitor.
    sa.Index("ix_resources_dataset_id", "dataset_id"),
    sa.Index("ix_resources_parent_id", "parent_id"),
    sa.Index("ix_resources_listing", "tenant", "kind", "created"),
)

# An attachment is data that must change in one transaction with its resource, and that clients must
# not see.
attachments = sa.Table(
    "attachments_v4",
    metadata,
    _create_resource_key_column("resource_id"),
    sa.Column("name", sa.String(64), primary_key=True),
    sa.Column("body", sa.LargeBinary, nullable=False),
)

# The queue has one row for each unfinished job.
queue = sa.Table(
    "queue_v4",
    metadata,
    _create_resource_key_column("job_id"),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("leased_until", sa.Double, nullable=False),
)

# Each row is a directory, or a single file as DIRECTORY/NAME, to remove when it is due. Only paths
# that are listed here are ever removed.
garbage = sa.Table(
    "garbage_v4",
    metadata,
    sa.Column("folder", sa.String(64), primary_key=True),
    sa.Column("due", sa.Double, nullable=False),
)

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("digest", sa.String(64), nullable=False, unique=True),
    sa.Column("tenant", sa.String(64), nullable=False),
    sa.Column("role", sa.String(16), nullable=False),
    sa.Column("revoked", sa.Boolean, nullable=False),
)

# There is one row for each tenant that has a storage cap or has run a job.
tenants = sa.Table(
    "tenants",
    metadata,
    sa.Column("name", sa.String(64), primary_key=True),
    sa.Column("storage_cap", sa.BigInteger),  # The unit is bytes.
    sa.Column("last_turn", sa.Double),  # The time at which the tenant last started a job.
)

# The only row holds the Ed25519 private key with which every replica signs.
signing_key = sa.Table(
    "signing_key", metadata, sa.Column("seed", sa.LargeBinary, nullable=False, primary_key=True)
)


@serialized_keys(
    schema="schema", labels="labels", is_member="is_member", rows="rows", notes="notes",
    vectors="vectors", form="form",
)  # fmt: skip
@dataclass(frozen=True)
class ExistingModelData:
    """The inputs for evaluating an existing model.

    Each array has one value per record, in the order of the queries.
    """

    schema: bytes
    labels: Labels
    is_member: Bools
    rows: Ints  # each record's row in its source file
    notes: list[str]
    vectors: list[Floats]  # of the model, and then of those trained on the plan's splits
    form: bytes  # the AnswerForm of the first
