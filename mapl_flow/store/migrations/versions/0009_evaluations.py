"""What an evaluation was made on, so that an edit of the app, the reward or a task shows."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for column in ("app", "reward_place", "questions"):
        op.add_column("evaluations", sa.Column(column, sa.Text()))
