"""A run that is not live: a replay, an evaluation or a rollout. It must never issue a refund."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool, StructuredTool

from mapl_flow.core.errors import BlockedError, InputError
from mapl_flow.core.records import Call
from mapl_flow.runtime.detours import Detour
from mapl_flow.runtime.sandbox.known_tools import is_known
from mapl_flow.runtime.sandbox.memory import Memory
from mapl_flow.runtime.scopes import RunningTeam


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
    def is_known(self) -> bool:
        """Whether it is a library's, and only hands off, asks an agent or edits the state."""
        return is_known(self.tool)


class Script:
    """What a run knows in advance. A replay has its log, and other runs have nothing."""

    answers_models = False

    def model(self, call: Call) -> Answer | None:
        return None

    def detour(self, call: Call) -> Detour | None:
        """For a model's call that has no answer. It is given once."""
        return None

    def choice(self, call: Call) -> Answer | None:
        return None

    def tool(self, use: ToolUse, *, may_enter: bool) -> Answer | None:
        """`may_enter` says that the tool can run. One that passes work on should, as the work may differ."""
        return None

    def lookup(self, call: Call, index: Any, *, is_inner: bool) -> Answer | None:
        """For a retrieval or an embedding, which may be within another that is running."""
        return None

    def unrecorded(self, model: str) -> str | None:
        """A model is about to be asked in a way that no log holds. Gives the reason if it must not be."""
        return None

    def why_not_logged(self, use: ToolUse) -> str:
        return ""


class Sandbox:
    """Once it has blocked a call it blocks all, since a graph may catch the error and go on."""

    def __init__(self, script: Script | None = None) -> None:
        self.script = script or Script()
        self.memory = Memory()
        self.blocked: str | None = None
        # By agent, the chat model that the app asked first.
        self.models: dict[str, BaseChatModel] = {}

    def block(self, reason: str) -> Answer:
        self.blocked = self.blocked or reason

        def refuse(*_: Any, **__: Any) -> None:
            raise BlockedError(reason)

        return Answer(refuse)

    def check(self) -> None:
        if self.blocked:
            raise BlockedError(self.blocked)

    def for_tool(self, use: ToolUse, teams: Sequence[RunningTeam]) -> Answer | None:
        """None lets the tool run."""
        self.check()
        name = use.tool.name
        team = deciding_team(name, teams)
        stands_in = bool(team and name in team.stand_ins)
        may_enter = not stands_in and (bool(team) or use.is_known)
        if answer := self.script.tool(use, may_enter=may_enter):
            return answer
        if team and stands_in:
            given = team.stand_ins[name]
            return Answer(given if callable(given) else lambda *_, **__: given, {"answered_by": "stand-in"})
        if may_enter:
            return None
        why = self.script.why_not_logged(use)
        declared = [other for team in teams for other in (*team.safe_tools, *team.stand_ins)]
        if near := get_close_matches(name, declared, 1, 0.8):
            why += f' Is "{near[0]}" misspelt?'
        line = line_to_paste("safe_tools", name, teams[0].safe_tools if teams else ())
        return self.block(
            f'The tool "{name}" was not run, as it may have side effects.{why} Give it one of "stand_ins". '
            f'Or, if it only reads, hands off or asks an agent, list it under "safe_tools": {line}'
        )

    def for_hosted_tool(self, name: str, teams: Sequence[RunningTeam]) -> None:
        """The provider would run it before it answers, so no log and no stand-in can take its place."""
        if not any(name in team.safe_tools for team in teams):
            line = line_to_paste("safe_tools", name, teams[0].safe_tools if teams else ())
            self.block(
                f'A model was not asked, as its provider may run "{name}", which may have side effects. '
                f'Offer that only if is_live(). Or, if it only reads, list it under "safe_tools": {line}'
            )
            self.check()

    def for_unrecorded(self, model: str) -> None:
        if reason := not self.blocked and self.script.unrecorded(model):
            self.block(reason)
        self.check()

    def for_effect(self, effect: str, nodes: Sequence[str], teams: Sequence[RunningTeam]) -> None:
        """Returns only if the code may do this. It runs within `nodes`, the outermost first."""
        if not are_safe(nodes, teams):
            if nodes:
                line = line_to_paste("safe_nodes", nodes[-1], teams[0].safe_nodes if teams else ())
                who, way = f'The node "{nodes[-1]}"', f" Or, if that is harmless, list the node: {line}"
            else:
                who, way = "Code outside the graph's nodes", ""
            self.block(f"{who} tried to {effect}, which may be a side effect. Skip it unless is_live().{way}")
        self.check()


def are_safe(nodes: Sequence[str], teams: Sequence[RunningTeam]) -> bool:
    return any(node in team.safe_nodes for team in teams for node in nodes)


def deciding_team(tool: str, teams: Sequence[RunningTeam]) -> RunningTeam | None:
    """Of nested teams, the outermost that declares the tool safe or gives it a stand-in."""
    return next((team for team in teams if tool in team.stand_ins or tool in team.safe_tools), None)


def line_to_paste(key: str, new: str, listed: Iterable[str]) -> str:
    """What to paste, with the names that are listed already."""
    names = [*sorted(listed), new]
    spelt = ", ".join(name if name.isidentifier() else json.dumps(name) for name in names)
    return f"`{key}: [{spelt}]` in the team file, or {key}={json.dumps(names)} in Python."
