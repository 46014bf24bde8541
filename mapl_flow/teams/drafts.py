"""The first team file for a graph that a langgraph.json names."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.user_code import is_target
from mapl_flow.core.records import Task
from mapl_flow.runtime.sandbox.known_tools import is_known
from mapl_flow.teams.file.builders import build_graph, first_graph, is_factory, load_graph
from mapl_flow.teams.file.project import Project
from mapl_flow.teams.graph_factory import compiled
from mapl_flow.teams.graph_io import Graph, state_for
from mapl_flow.teams.graph_tools import tools_of
from mapl_flow.teams.team import Team

_NOT_TEXT = ("null", "true", "false", "yes", "no", "on", "off")
_TOOLS = """
# A replay runs no tool that is not listed here. It gives the logged result, and stops if there is none.
# Uncomment the tools that only read, and so may run.
safe_tools:
{safe}
# Uncomment the tools that write, with what each is to return instead: text, or file.py:function.
stand_ins:
{stand_ins}
"""


@dataclass(frozen=True)
class Draft:
    # The graph's id in langgraph.json, and the name that LangGraph's server runs it under.
    id: str
    name: str
    target: str
    tools: list[str]
    # The keys of its input, if it is not plain which takes a task's text.
    inputs: list[str]

    def text(self) -> str:
        text = f"name: {_spelt(self.name)}\ngraph: {_spelt(self.target)}\n"
        if self.inputs:
            keys = ", ".join(map(_spelt, self.inputs))
            text += f"\n# For run and eval, the key that takes a task's text. It is one of: {keys}.\n"
            text += f"# input: {_spelt(self.inputs[0])}\n"
        text += "\n# A function of (task, run) that scores a run. Without one, people's feedback does.\n"
        text += "# reward: reward.py:score\n"
        if self.tools:
            text += _TOOLS.format(
                safe="\n".join(f"  # - {_spelt(tool)}" for tool in self.tools),
                stand_ins="\n".join(f"  # {_spelt(tool)}: Done." for tool in self.tools),
            )
        return text


def draft(project: Project, graph_id: str, folder: Path) -> Draft:
    """For a team file in `folder`. It imports the graph."""
    target, root = project.graphs[graph_id], project.file.parent
    found = load_graph(target, root)
    if callable(found):
        is_made = is_factory(found, [])
        _, found = first_graph(target, found, {}) if is_made else build_graph(target, found, [], {})
    graph = compiled(found)
    name = (found.name if isinstance(found, Team) else graph.name) or "LangGraph"
    if is_target(target) and folder.resolve() != root.resolve():
        target = os.path.relpath(root.resolve() / target, folder.resolve())
    tools = sorted({tool.name for tool in tools_of(graph) if not is_known(tool)})
    return Draft(graph_id, graph_id if name == "LangGraph" else name, target, tools, _unclear_inputs(graph))


def _unclear_inputs(graph: Graph) -> list[str]:
    try:
        state_for(Task(""), graph, None, "")
    except InputError:
        builder = getattr(graph, "builder", None)
        return list(builder.schemas[builder.input_schema]) if builder else []
    return []


def _spelt(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_./][\w./-]*(:\w+)?", text) and text.lower() not in _NOT_TEXT
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())
