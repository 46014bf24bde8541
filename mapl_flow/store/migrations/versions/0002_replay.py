"""What a replay needs of a run, and its tags and credits."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", sa.Column("source", sa.String(32)))
    op.add_column("runs", sa.Column("drift", sa.Text()))
    op.add_column("runs", sa.Column("start", sa.Text()))
    op.create_index("ix_runs_source", "runs", ["source"])
    op.create_index("ix_runs_thread", "runs", ["thread", "serial"])
    op.add_column("calls", sa.Column("answered_by", sa.Text()))
    op.add_column("calls", sa.Column("seed", sa.BigInteger()))
    op.add_column("calls", sa.Column("raw", sa.Text()))

    _create_for_runs("tags", sa.Column("tag", sa.Text(), nullable=False))
    op.create_index("ix_tags_tag", "tags", ["tag"])
    _create_for_runs(
        "credits",
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("rule", sa.Text(), nullable=False),
        sa.Column("baseline", sa.Text(), nullable=False),
        sa.Column("reward", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
    )


def _create_for_runs(name: str, *columns: sa.schema.SchemaItem) -> None:
    op.create_table(
        name,
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("run", sa.String(32), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        *columns,
    )
    op.create_index(f"ix_{name}_run", name, ["run"])
