"""A store knows that a team is redacted, though not with what. So a process that does not know can refuse."""

from sqlalchemy import Connection, func, select

from mapl_flow.core.team_redaction import REDACTED, named, redact_of
from mapl_flow.store import tables


def lacking_redact(connection: Connection) -> set[str]:
    """Every team for which `lacks_redact` holds."""
    teams, team = [], tables.runs.c.team
    if connection.scalar(select(tables.tags.c.serial).filter_by(tag=REDACTED).limit(1)):
        # One step in the index for each team, where DISTINCT would read all of it.
        name = connection.scalar(first := select(func.min(team)))
        while name is not None:
            teams.append(name)
            name = connection.scalar(first.where(team > name))
    return {name for name in teams if lacks_redact(connection, name)}


def lacks_redact(connection: Connection, team: str) -> bool:
    """Whether the team's latest run passed a function that this process has not been told of."""
    if team in named or redact_of(team):
        return False
    runs, tags = tables.runs.c, tables.tags.c
    latest = select(runs.id).filter_by(team=team).order_by(runs.serial.desc()).limit(1).scalar_subquery()
    return REDACTED in connection.scalars(select(tags.tag).where(tags.run == latest)).all()
