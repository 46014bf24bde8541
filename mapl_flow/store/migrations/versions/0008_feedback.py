"""Feedback's scales and givers, taking it back, and the pairs that people are offered to label."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("rewards", sa.Column("scale", sa.Text()))
    for table in ("rewards", "preferences", "corrections"):
        op.add_column(table, sa.Column("giver", sa.Text()))
        op.add_column(table, sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table("feedback_files", sa.Column("id", sa.String(32), primary_key=True))
    op.create_table(
        "offers",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("giver", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("tab", sa.Text()),
        sa.Column("left_run", sa.String(32), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("right_run", sa.String(32), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("team", sa.Text(), nullable=False),
        sa.Column("task", sa.String(32), nullable=False),
        sa.Column("verdict", sa.Text()),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
    )
    for column in ("giver", "left_run", "right_run", "updated_at"):
        op.create_index(f"ix_offers_{column}", "offers", [column])
