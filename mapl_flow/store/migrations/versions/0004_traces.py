"""The spans of traces that are still arriving at a server."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "traces",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("team", sa.Text()),
        sa.Column("run", sa.String(32)),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
    )
    op.create_index("ix_traces_state", "traces", ["state", "updated_at"])
    op.create_table(
        "spans",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("trace", sa.String(32), sa.ForeignKey("traces.id", ondelete="CASCADE"), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
    )
    op.create_index("ix_spans_trace", "spans", ["trace"])
