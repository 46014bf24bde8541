"""Indexes for finding the runs of a rare status, origin or version on PostgreSQL."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        for column in ("status", "origin", "version"):
            op.create_index(f"ix_runs_{column}", "runs", [column, "serial"])
