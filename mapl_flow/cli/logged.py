"""For commands that spend calls on logged runs: choosing the runs, and asking first."""

import sys
from typing import TYPE_CHECKING, Any

from mapl_flow.cli.printing import note
from mapl_flow.errors import InputError
from mapl_flow.records import Run

if TYPE_CHECKING:
    from mapl_flow import Store

NEWEST = 100


def newest(store: "Store", filters: dict[str, Any], limit: int) -> list[Run]:
    runs = list(store.runs(**filters, limit=limit, newest_first=True))
    if not runs:
        teams = store._teams()
        fix = "Check the filters." if filters["team"] in teams else "Record some, or use: mapl-flow run"
        if teams and filters["team"] not in teams:
            fix = f"It has runs of: {', '.join(teams)}. Choose one with --team."
        raise InputError(
            f'{store._database.name} has no {filters["origin"]} run of "{filters["team"]}". {fix}'
        )
    return runs


def go_on() -> bool:
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        answer = sys.stdin.readline()
    except (OSError, ValueError, AttributeError):
        answer = ""
    if not answer:
        note()
        raise InputError("These calls may cost money, and nobody answered. To make them, add --yes.")
    return answer.strip().lower() in ("y", "yes")
