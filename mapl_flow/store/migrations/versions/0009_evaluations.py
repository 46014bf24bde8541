"""What an evaluation was made on, so that an edit shows, and a conversation counts once."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for column in ("app", "reward_place", "questions", "conversations", "retrieved"):
        op.add_column("evaluations", sa.Column(column, sa.Text()))
