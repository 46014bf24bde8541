"""Feedback's scales and people, and the state of labelling."""

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    pass
