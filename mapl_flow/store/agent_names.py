"""The names that a team's model calls are recorded under."""

from sqlalchemy import select

from mapl_flow.store import Store
from mapl_flow.store.tables import calls, runs


def logged_agents(store: Store, team: str) -> list[str]:
    """Asking makes no store where there is none."""
    store.writer.flush()
    if store.database.file and not store.database.file.exists():
        return []
    query = select(calls.c.agent).distinct().join(runs, runs.c.id == calls.c.run)
    return sorted(store.database.scalars(query.where(runs.c.team == team, calls.c.kind == "model")))
