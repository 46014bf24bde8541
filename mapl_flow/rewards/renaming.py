"""Taking over what release 0.1 stored under a reward's old name."""

from weakref import WeakKeyDictionary

from sqlalchemy import exists, select

from mapl_flow.rewards import Reward, reward_name
from mapl_flow.rewards.old_names import old_name
from mapl_flow.store import Store, tables

_adopted: WeakKeyDictionary[Store, set[tuple[str, str]]] = WeakKeyDictionary()


def adopt_old_scores(store: Store, team: str, reward: Reward | None) -> str:
    """Give the reward's present name to the team's scores, preferences, credits, evaluations and trainings.

    The rows are changed, so that nothing else need know of two names, and a later edit of a helper shows.
    Returns the old name, or nothing if there is no reward.
    """
    if not reward:
        return ""
    if (team, old := old_name(reward)) in (done := _adopted.setdefault(store, set())):
        return old
    if (new := reward_name(reward)) != old:
        runs = select(tables.runs.c.id).filter_by(team=team)
        named = [
            (tables.rewards.c.name, tables.rewards.c.run.in_(runs)),
            (tables.preferences.c.name, tables.preferences.c.winner.in_(runs)),
            (tables.credits.c.reward, tables.credits.c.run.in_(runs)),
            (tables.evaluations.c.reward, tables.evaluations.c.team == team),
            (tables.trainings.c.reward, tables.trainings.c.team == team),
        ]
        store.writer.flush()
        # Most stores have none, and are not locked for it.
        with store.database.transaction() as connection:
            named = [(c, own) for c, own in named if connection.scalar(select(exists().where(c == old, own)))]
        if named:
            with store.database.transaction(write=True) as connection:
                for column, own in named:
                    connection.execute(column.table.update().where(column == old, own).values({column: new}))
    done.add((team, old))
    return old
