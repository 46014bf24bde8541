"""A store knows that a team is redacted, though not with what. So a process that does not know can refuse."""

from sqlalchemy import Connection, select

from mapl_flow.core.team_redaction import REDACTED, named, redact_of
from mapl_flow.store import tables


def lacks_redact(connection: Connection, team: str) -> bool:
    """Whether the team's latest run passed a function that this process has not been told of."""
    if team in named or redact_of(team):
        return False
    runs, tags = tables.runs.c, tables.tags.c
    latest = select(runs.id).filter_by(team=team).order_by(runs.serial.desc()).limit(1).scalar_subquery()
    return REDACTED in connection.scalars(select(tags.tag).where(tags.run == latest)).all()
