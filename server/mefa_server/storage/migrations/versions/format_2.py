"""Creates the catalogue of store format 2."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    key_type = sa.String(64)

    def create_foreign_key() -> sa.ForeignKey:
        return sa.ForeignKey("resources.id", ondelete="CASCADE")

    op.create_table(
        "resources",
        sa.Column("id", key_type, primary_key=True),
        sa.Column("kind", sa.String(32), nullable=False),
        sa.Column("tenant", key_type, nullable=False),
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("dataset_id", key_type, index=True),
        sa.Column("parent_id", key_type, create_foreign_key(), index=True),
        sa.Column("request_key", key_type, unique=True),
        sa.Column("request_digest", key_type),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_index("ix_resources_listing", "resources", ["tenant", "kind", "created"])
    op.create_table(
        "attachments",
        sa.Column("resource_id", key_type, create_foreign_key(), primary_key=True),
        sa.Column("name", key_type, primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "queue",
        sa.Column("job_id", key_type, create_foreign_key(), primary_key=True),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("leased_until", sa.Double, nullable=False),
    )
    op.create_table(
        "garbage",
        sa.Column("folder", key_type, primary_key=True),
        sa.Column("due", sa.Double, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("id", key_type, primary_key=True),
        sa.Column("digest", key_type, nullable=False, unique=True),
        sa.Column("tenant", key_type, nullable=False),
        sa.Column("role", sa.String(16), nullable=False),
        sa.Column("revoked", sa.Boolean, nullable=False),
    )
