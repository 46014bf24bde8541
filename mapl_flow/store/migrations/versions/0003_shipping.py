"""People's corrections, evaluations' scores, and which version is live."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _create(
        "corrections",
        sa.Column("run", sa.String(32), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("call", sa.String(32), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("name", sa.Text()),
    )
    op.create_index("ix_corrections_run", "corrections", ["run"])
    _create(
        "evaluations",
        sa.Column("team", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("reward", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text()),
        sa.Column("scores", sa.Text(), nullable=False),
    )
    op.create_index("ix_evaluations_team", "evaluations", ["team"])
    _create(
        "promotions",
        sa.Column("team", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
    )
    op.create_index("ix_promotions_team", "promotions", ["team", "serial"])


def _create(name: str, *columns: sa.schema.SchemaItem) -> None:
    op.create_table(
        name,
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        *columns,
        sa.Column("created_at", sa.DateTime(), nullable=False),
    )
