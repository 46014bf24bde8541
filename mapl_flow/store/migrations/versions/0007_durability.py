"""Deletions that hold against late writers, and feedback that arrives before its run."""

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    pass
