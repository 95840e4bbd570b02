"""Upgrades the catalogue to store format 3.

It adds the signing key and the table of tenants, and marks the datasets and jobs whose files a
server must migrate.
"""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "1"

_SEED_BYTES = 32  # Any 32 bytes are a valid Ed25519 private key.


def upgrade() -> None:
    seed = sa.Column("seed", sa.LargeBinary, nullable=False, primary_key=True)
    # Replicas that start together migrate one at a time, so only the first creates the key.
    op.bulk_insert(
        op.create_table("signing_key", seed), [{"seed": secrets.token_bytes(_SEED_BYTES)}]
    )
    op.execute(
        "INSERT INTO attachments (resource_id, name, body) SELECT id, 'format 2', "
        "substr(body, 1, 0) "
        "FROM resources WHERE kind = 'dataset' OR id IN (SELECT job_id FROM queue)"
    )
    op.create_table(
        "tenants",
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("storage_cap", sa.BigInteger),
        sa.Column("last_turn", sa.Double),
    )
