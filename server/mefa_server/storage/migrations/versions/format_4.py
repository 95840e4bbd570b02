"""Upgrades the catalogue to store format 4, and marks the resources whose files need migration."""

import sqlalchemy as sa
from alembic import op

from mefa.v1.authentication_pb2 import Audit

revision = "4"
down_revision = "3"


def upgrade() -> None:
    for table in ("resources", "attachments", "queue", "garbage"):
        op.rename_table(table, f"{table}_v4")
    op.add_column("resources_v4", sa.Column("token_id", sa.String(64)))
    _fill_token_ids(op.get_bind())
    op.execute(
        "INSERT INTO attachments_v4 (resource_id, name, body) "
        "SELECT id, 'format 3', substr(body, 1, 0) FROM resources_v4 "
        "WHERE kind IN ('dataset', 'fingerprint') OR id IN (SELECT job_id FROM queue_v4)"
    )


def _fill_token_ids(connection: sa.Connection) -> None:
    audits = connection.execute(sa.text("SELECT id, body FROM resources_v4 WHERE kind = 'audit'"))
    rows = [{"id": row.id, "token": Audit.FromString(bytes(row.body)).token_id} for row in audits]
    if rows:
        update = sa.text("UPDATE resources_v4 SET token_id = :token WHERE id = :id")
        connection.execute(update, rows)
