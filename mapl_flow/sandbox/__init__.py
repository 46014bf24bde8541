"""A run that is not live: a replay, an evaluation or a rollout. It must never issue a refund."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

from langchain_core.tools import BaseTool, StructuredTool

from mapl_flow.errors import BlockedError, InputError
from mapl_flow.records import Call
from mapl_flow.sandbox.delegation import Reading, read
from mapl_flow.sandbox.memory import Memory
from mapl_flow.scopes import job_of

if TYPE_CHECKING:
    from mapl_flow.team import Team


def is_live() -> bool:
    """False within a replay, an evaluation or a rollout. A node asks this before it has an effect."""
    job = job_of()
    return not (job and job.sandbox)


def tool_names(tools: Iterable[Any]) -> frozenset[str]:
    """Tools are known by name. Each is given as its name, as a LangChain tool or as a function."""
    listed = [tools] if isinstance(tools, str | BaseTool) or not isinstance(tools, Iterable) else tools
    names = [t if isinstance(t, str) else getattr(t, "name", getattr(t, "__name__", None)) for t in listed]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"safe_tools must be a list of tools or of their names, and is {tools!r:.60}.")
    return frozenset(map(str, names))


def checked_stand_ins(stand_ins: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(stand_ins, Mapping | None) or not all(
        isinstance(name, str) for name in stand_ins or ()
    ):
        raise InputError("stand_ins must map each tool's name to a function, or to the result that it gives.")
    # A stand-in that is itself a tool would be blocked in its turn.
    return {
        name: (getattr(given, "func", None) or given.coroutine)
        if isinstance(given, StructuredTool)
        else given
        for name, given in (stand_ins or {}).items()
    }


@dataclass(frozen=True)
class Answer:
    """What a call gets in place of its model or tool. `notes` are fields of the `Call` that is recorded."""

    give: Callable[..., Any]
    notes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolUse:
    """A tool that is about to run. `site` is the address of the node or tool that calls it."""

    tool: BaseTool
    arguments: Any
    call_id: str | None
    site: str

    @cached_property
    def reading(self) -> Reading:
        return read(self.tool)


class Script:
    """What a run knows in advance. A replay has its log, and other runs have nothing."""

    answers_models = False

    def model(self, call: Call) -> Answer | None:
        return None

    def choice(self, call: Call) -> Answer | None:
        return None

    def tool(self, use: ToolUse, *, may_enter: bool) -> Answer | None:
        """`may_enter` says that the tool can run. One that passes work on should, as the work may differ."""
        return None

    def why_not_logged(self, use: ToolUse) -> str:
        return ""


class Sandbox:
    """Once it has blocked a call it blocks all, since a graph may catch the error and go on."""

    def __init__(self, script: Script | None = None) -> None:
        self.script = script or Script()
        self.memory = Memory()
        self.blocked: str | None = None

    def block(self, reason: str) -> Answer:
        self.blocked = self.blocked or reason

        def refuse(*_: Any, **__: Any) -> None:
            raise BlockedError(reason)

        return Answer(refuse)

    def check(self) -> None:
        if self.blocked:
            raise BlockedError(self.blocked)

    def for_tool(self, use: ToolUse, teams: Sequence["Team"]) -> Answer | None:
        """None lets the tool run. Of nested teams, the outermost that names the tool decides."""
        self.check()
        name = use.tool.name
        team = next((team for team in teams if name in team.stand_ins or name in team.safe_tools), None)
        stands_in = bool(team and name in team.stand_ins)
        may_enter = not stands_in and (bool(team) or use.reading.only_delegates)
        if answer := self.script.tool(use, may_enter=may_enter):
            return answer
        if team and stands_in:
            given = team.stand_ins[name]
            return Answer(given if callable(given) else lambda *_, **__: given, {"answered_by": "stand-in"})
        if may_enter:
            return None
        why = self.script.why_not_logged(use)
        if use.reading.obstacle:
            why += f" It hands off or asks an agent, but its code also {use.reading.obstacle}."
        declared = [other for team in teams for other in (*team.safe_tools, *team.stand_ins)]
        if near := get_close_matches(name, declared, 1, 0.8):
            why += f' Is "{near[0]}" misspelt?'
        return self.block(
            f'The tool "{name}" was not run, as it may have side effects.{why} '
            'List it under "safe_tools", or give it one of "stand_ins".'
        )
