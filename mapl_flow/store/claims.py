"""The team and version of each joined run that has just begun. The first server to name them decides."""

from datetime import timedelta

from sqlalchemy import Connection, select

from mapl_flow.core.records import now
from mapl_flow.store.database import Database, insert_new
from mapl_flow.store.sealing import hidden_id
from mapl_flow.store.tables import claims

# By then the run itself is stored.
KEPT = timedelta(hours=1)


def claim(database: Database, run: str, team: str, version: str) -> tuple[str, str]:
    """The team and version that hold: these, unless another server came first."""
    row = {"id": (key := hidden_id(run)), "team": team, "version": version, "created_at": now()}
    with database.transaction(write=True) as connection:
        insert_new(connection, claims, {key: row})
        return claimed(connection, run) or (team, version)


def claimed(connection: Connection, run: str) -> tuple[str, str] | None:
    row = connection.execute(select(claims).filter_by(id=hidden_id(run))).first()
    return (row.team, row.version) if row else None


def drop_old_claims(database: Database) -> None:
    is_old = claims.c.created_at < now() - KEPT
    if database.scalars(select(claims.c.id).where(is_old).limit(1)):
        database.write(claims.delete().where(is_old))
