"""An evaluation or a rollout of a task that was logged: its tools give what they gave then."""

import re
import threading
from collections.abc import Iterator, Sequence

from mapl_flow.core.call_marks import is_lookup
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call, Run, Task
from mapl_flow.data.feedback.logs import in_pages
from mapl_flow.jobs.logged_starts import Start, identity
from mapl_flow.runtime import logged_answers
from mapl_flow.runtime.prompt_comparer import Comparer
from mapl_flow.runtime.replies import tool_call
from mapl_flow.runtime.sandbox.guard import Answer, Script, ToolUse
from mapl_flow.runtime.sandbox.known_tools import reads_state
from mapl_flow.runtime.scopes import teams_of
from mapl_flow.runtime.state_codec import Decoder
from mapl_flow.store import Store
from mapl_flow.store.earlier_runs import runs_with_tools
from mapl_flow.teams.team import Team

# For each logged run of a task, newest first: the tool calls whose results hold for any version.
Results = Sequence[Sequence[Call]]


def logged_with_tools(store: Store, team: str, tasks: Sequence[Task]) -> Iterator[list[Run]]:
    """Those of each task in turn. They are read as a job gets to them."""
    for ids in in_pages(task.id for task in tasks):
        found = runs_with_tools(store, team, set(ids))
        yield from (found.get(task, []) for task in ids)


def logged_results(runs: Sequence[Run], start: Start) -> Results:
    """A result may depend on who asked, and when. So that run comes first, then those with its settings."""

    def distance(run: Run) -> tuple[bool, bool]:
        return run.id != start.get("run"), bool(start) and identity(run.start or {}) != identity(start)

    return [_reusable(run) for run in sorted(runs, key=distance)]


def calls_within(run: Run) -> dict[str, list[Call]]:
    """By a tool call's address, the calls that were made while it ran."""
    tools = {call.address for call in run.calls if call.kind == "tool"}
    starts = ((c.address[: mark.start()], c) for c in run.calls for mark in re.finditer("[/:~]", c.address))
    return grouped((start, call) for start, call in starts if start in tools)


def as_call(use: ToolUse) -> Call:
    """To compare it with the logged calls."""
    return Call("", "", "", "tool", tool_calls=(tool_call(None, use.tool.name, use.arguments),))


def decoder_for(team: Team, classes: dict[str, type | None]) -> Decoder:
    schemas = getattr(getattr(team.graph, "builder", None), "schemas", ())
    return Decoder([*schemas, team.graph.context_schema], classes)


def _reusable(run: Run) -> list[Call]:
    """A tool that asks a model, or that hands off, is part of what is being tried."""
    within = calls_within(run)
    return [
        call
        for call in run.calls
        if call.kind == "tool"
        and not is_lookup(call)
        and (call.status == "ok" or (call.status == "failed" and call.raw))
        and all(inner.kind == "tool" for inner in within[call.address])
        and not (logged_answers.steers(call) or logged_answers.carries_conversation(call))
    ]


class LoggedTools(Script):
    """The log answers only a tool that would be blocked. A stand-in or a safe tool comes first."""

    def __init__(self, results: Results, team: Team) -> None:
        self._decode = decoder_for(team, {})
        self._results, self._team = results, team
        self._comparer = Comparer(None, None)
        self._lock = threading.Lock()
        self._used: set[str] = set()

    def tool(self, use: ToolUse, *, may_enter: bool) -> Answer | None:
        stands_in = any(use.tool.name in team.stand_ins for team in (self._team, *teams_of()))
        if may_enter or stands_in or reads_state(use.tool):
            return None
        with self._lock:
            if not (same := self._same_as(use)):
                return None
            # Equal arguments can give different results, as when a status is polled.
            logged = next((call for call in same if call.id not in self._used), same[-1])
            self._used.add(logged.id)
            return logged_answers.logged_result(logged, use.call_id, 0, self._decode)

    def why_not_logged(self, use: ToolUse) -> str:
        if reads_state(use.tool) and self._same_as(use):
            return " It reads the graph's state, so its logged result may not hold."
        return " The log has no result for these arguments that can be used again."

    def _same_as(self, use: ToolUse) -> list[Call]:
        """From the newest run in which such a call went well, or else from the newest that made one."""
        form = self._comparer.logged(as_call(use))
        by_run = [
            [call for call in calls if call.tool == use.tool.name and self._comparer.logged(call) == form]
            for calls in self._results
        ]
        return max(by_run, key=lambda same: (any(c.status == "ok" for c in same), bool(same)), default=[])
