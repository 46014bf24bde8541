"""The travel reward: the agents' halves of a plan, checked against TravelPlanner's constraints."""

from collections.abc import Sequence
from statistics import fmean

from mapl_flow.core.records import Run, Score, Task
from mapl_flow.rewards import checked_by, unsuitable
from mapl_flow.rewards.travel.constraints import COMMONSENSE, HARD
from mapl_flow.rewards.travel.plans import merge, read_draft
from mapl_flow.rewards.travel.queries import read_wishes
from mapl_flow.rewards.travel.tables import Tables, read_tables

__all__ = ["problems"]


def _needs_tables(agents: Sequence[str], tasks: Sequence[Task]) -> None:
    for task in tasks:
        _tables(task)
        read_wishes(task)


@checked_by(_needs_tables)
def travel(task: Task, run: Run) -> Score:
    """A trip plan, scored from 0 to 1 by the share of TravelPlanner's constraints that it meets."""
    passed = {name: float(not found) for name, found in problems(task, run).items()}
    share = fmean(passed.values())
    return Score(share, {"all_passed": float(share == 1), "share_passed": share, **passed})


def problems(task: Task, run: Run) -> dict[str, list[str]]:
    """For each constraint that applies to the task, the ways in which the run's plan breaks it."""
    tables, wishes = _tables(task), read_wishes(task)
    plan = merge([read_draft(text) for text in list(run.outputs.values()) or [run.output]], tables)
    found = {check.__name__: list(check(plan, tables)) for check in COMMONSENSE}
    # Otherwise leaving things out, or making them up, would be the way to keep to a budget.
    is_sound = not found["within_sandbox"] and not found["complete"]
    for check in HARD:
        if getattr(wishes, check.__name__):
            unsound = ["It is judged only for a complete plan within the sandbox."]
            found[check.__name__] = list(check(plan, wishes)) if is_sound else unsound
    return found


def _tables(task: Task) -> Tables:
    look_ups = task.fields.get("reference_information")
    try:
        return read_tables(look_ups)
    except ValueError as error:
        raise unsuitable(task, "reference_information", "travel", str(error)) from None
