"""The state that every structure's graph shares."""

from typing import Annotated, Any, NotRequired, TypedDict

from langchain_core.messages import convert_to_messages

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Task
from mapl_flow.runtime.replies import to_openai


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Keys take the order of their latest write, which lets the last node put them in the agents' order."""
    return {name: text for name, text in old.items() if name not in new} | new


def _unless_empty(old: list[Any], new: list[Any] | None) -> list[Any]:
    """A thread keeps its conversation unless the caller gives another."""
    return new or old


class TeamInput(TypedDict):
    input: str
    fields: NotRequired[dict[str, Any]]
    messages: NotRequired[Annotated[list[Any], _unless_empty]]


class TeamOutput(TypedDict):
    output: str
    outputs: Annotated[dict[str, str], _merge]


class TeamState(TeamInput, TeamOutput):
    revisions: int
    chosen: str
    # Agents whose call failed and who are left out, each with the name of its error's class and its text.
    failed: Annotated[dict[str, list[str]], _merge]
    # mmoa: each layer's answers, the gate's weights for the latest, and who runs next.
    layers: list[dict[str, str]]
    weights: dict[str, float]
    # In a cascade, those whose answers count.
    active: list[str]
    # scma: the reasoner's whole text, and the segmenter's reply.
    chain: str
    cuts: str


def task_in(state: TeamState) -> Task:
    if "input" not in state:
        raise InputError('The team was given no "input". Call it as team.invoke({"input": "..."}).')
    earlier = to_openai(convert_to_messages(state.get("messages") or []))
    return Task(state["input"], state.get("fields") or {}, tuple(earlier))
