"""For commands that spend calls on logged runs: choosing the runs, and asking first."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mapl_flow.cli.printing import agrees, note
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Run

if TYPE_CHECKING:
    from mapl_flow import Store

NEWEST = 100

RunIds = Annotated[list[str] | None, Argument(metavar="RUN", help="By default the team's newest live runs.")]
Newest = Annotated[int, Option("--limit", metavar="N", min=1, help="Take the newest N runs.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Call API models without asking first.")]


def chosen_runs(
    store: "Store",
    ids: list[str] | None,
    limit: int,
    *,
    other_team: str = "Choose one with --team.",
    **filters: Any,
) -> list[Run]:
    """The runs that are named, or else the newest. `other_team` is the fix if only other teams have any."""
    if ids:
        return [store.run(one) for one in ids]
    runs = list(store.runs(**filters, limit=limit, newest_first=True))
    if not runs:
        teams = store.teams()
        fix = "Check the filters." if filters["team"] in teams else "Record some, or use: mapl-flow run"
        if teams and filters["team"] not in teams:
            fix = f"It has runs of: {', '.join(teams)}. {other_team}"
        raise InputError(
            f'{store.database.name} has no {filters["origin"]} run of "{filters["team"]}". {fix}'
        )
    if len(runs) == limit:
        note(f"Taking the newest {limit:,} of the runs. For more, raise --limit.")
    return runs


def asking_first(yes: bool) -> Callable[[Any], bool]:
    """Confirms a job's plan. Only one that uses an API is asked about."""
    unanswered = "These calls may cost money, and nobody answered. To make them, add --yes."
    return lambda plan: yes or not plan.uses_api or agrees("Go on?", unanswered)
