"""Comments, more kinds of correction, blame's findings, an app's own ids of runs, and releases to a share."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    for table in ("rewards", "preferences"):
        op.add_column(table, sa.Column("comment", sa.Text()))
    op.add_column("corrections", sa.Column("tool_calls", sa.Text(), nullable=False, server_default="[]"))
    op.add_column("corrections", sa.Column("source", sa.Text(), nullable=False, server_default="person"))
    op.create_table(
        "findings",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("run", sa.String(32), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("gains", sa.Text(), nullable=False),
        sa.Column("reward", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text()),
        sa.Column("call", sa.String(32)),
        sa.Column("gain", sa.Double()),
        sa.Column("repair", sa.Text()),
        sa.Column("replay", sa.String(32)),
        sa.Column("expert", sa.Text()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
    )
    op.create_index("ix_findings_run", "findings", ["run"], unique=True)
    op.create_table(
        "app_run_ids",
        sa.Column("run", sa.String(32), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    )
    op.create_index("ix_app_run_ids_run", "app_run_ids", ["run"])
    op.create_index("ix_app_run_ids_id", "app_run_ids", ["id"])
    op.create_table(
        "releases",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("team", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("against", sa.Text(), nullable=False),
        sa.Column("shares", sa.Text(), nullable=False),
        sa.Column("risk", sa.Double(), nullable=False),
        sa.Column("ending", sa.Text()),
        sa.Column("ended_at", sa.DateTime()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
    )
    op.create_index("ix_releases_team", "releases", ["team"])
