"""The keys of a team file, with their types. Reading a file and the JSON Schema both go by these."""

from typing import Annotated, Any

from pydantic import Field

from mapl_flow.core.text.limits import MOST_AGENTS, MOST_STEPS
from mapl_flow.models.agent import Agent


def _key(kind: Any, description: str, **rules: Any) -> Any:
    return Annotated[kind, Field(description=description, **rules)]


TEAM_KEYS = {
    "name": _key(str, "Runs and versions are filed under it. By default, the file's name."),
    "structure": _key(str, "How the agents work together. It may be left out for one agent."),
    "graph": _key(
        str | dict[str, str],
        "In place of structure: your graph or its factory, as file.py:name or package.module:name.",
    ),
    "agents": _key(dict[str, Any], "Each agent's name and settings, in order.", max_length=MOST_AGENTS),
    "reward": _key(str, "A registered name, file.py:function, or a judge's model and rubric."),
    "options": _key(
        dict[str, Any], "The settings of the structure, or of the function that builds the graph."
    ),
    "hooks": _key(list[str | dict[str, Any]], "Names or file.py:Class, each with any settings under it."),
    "input": _key(str, "With graph: the key that takes a task's text, or file.py:function."),
    "output": _key(str, "With graph: the key that holds the answer, or file.py:function."),
    "safe_tools": _key(list[str], "The tools that may run in an evaluation, a training or a replay."),
    "safe_nodes": _key(list[str], "The nodes that may post, mail or start a process in such a run."),
    "stand_ins": _key(dict[str, Any], "For other tools, by name: the result, or file.py:function."),
    "resume": _key(Any, "What answers an interrupt in an evaluation or a training, or file.py:function."),
    "redact": _key(str, "file.py:function that is given each text before it is stored, on every way in."),
    "max_steps": _key(int, "A run that takes more steps of its graph fails.", ge=1, le=MOST_STEPS),
}
AGENT_KEYS = {name: field.annotation for name, field in Agent.model_fields.items()}
JUDGE_KEYS = {**AGENT_KEYS, "rubric": str, "calls_of": str, "tool_calls": bool}
# What a structure is given that is no option.
STRUCTURE_ARGUMENTS = ("name", "agents", "reward", "checkpointer")
