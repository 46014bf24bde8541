"""Deletions that hold against late writers, feedback that comes before its run, and claims of joined runs."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "deletions",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String(32), nullable=False, index=True),
        sa.Column("before", sa.DateTime(), nullable=False),
    )
    op.create_table(
        "early_labels",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("run", sa.String(32), nullable=False, index=True),
        sa.Column("other", sa.String(32), index=True),
        sa.Column("id_start", sa.Text(), nullable=False),
        sa.Column("entry", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False, index=True),
    )
    op.create_table(
        "claims",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("team", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False, index=True),
    )
    op.add_column("runs", sa.Column("generation", sa.BigInteger()))
    op.create_index("ix_runs_generation", "runs", ["generation"])
