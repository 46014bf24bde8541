"""`graph`: a team's graph as a Mermaid flowchart.

LangChain's own drawing does not quote its labels, so a node such as `(answer)` or `end` breaks it.
"""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mapl_flow.cli import options
from mapl_flow.cli.printing import say, say_json

if TYPE_CHECKING:
    from langgraph.pregel import Pregel

_ENDS = {"__start__": "input", "__end__": "output"}
# What Mermaid would read as its own syntax, as HTML, or as Markdown's emphasis or lists.
_SPECIAL = re.compile(r"[^\w ().,-]|(?<![^\W_])_|_(?![^\W_])|^-|(?<=\d)[.)](?= )|(?<=direction) ")


@dataclass(frozen=True)
class _Edge:
    source: str
    target: str
    conditional: bool
    label: str | None


def graph(team_file: options.TeamFile, json: options.Json = False) -> None:
    """Draw a team's graph as Mermaid. No model is called."""
    team = options.base_team(team_file)
    nodes, edges = _outline(team.graph)
    mermaid = _mermaid(nodes, edges)
    if json:
        say_json({"team": team.name, "mermaid": mermaid, "nodes": nodes, "edges": edges})
    else:
        say(mermaid)


def _outline(compiled: "Pregel[Any, Any, Any, Any]") -> tuple[list[str], list[_Edge]]:
    """The nodes and edges. Edges pass straight through a node that is hidden from streams."""
    from langgraph.constants import TAG_HIDDEN

    drawn = compiled.get_graph()
    nodes = list(drawn.nodes)
    edges = [
        _Edge(edge.source, edge.target, edge.conditional, None if edge.data is None else str(edge.data))
        for edge in drawn.edges
    ]
    for name, node in compiled.nodes.items():
        if name not in _ENDS and TAG_HIDDEN in (node.tags or ()):
            sources = [edge.source for edge in edges if edge.target == name]
            through = [replace(edge, source=to) for edge in edges if edge.source == name for to in sources]
            edges = [edge for edge in (*edges, *through) if name not in (edge.source, edge.target)]
            nodes.remove(name)
    return nodes, sorted(edges, key=lambda edge: (nodes.index(edge.source), nodes.index(edge.target)))


def _mermaid(nodes: list[str], edges: list[_Edge]) -> str:
    ids = {node: f"n{index}" for index, node in enumerate(nodes)}
    lines = [
        f"{ids[node]}([{_quoted(_ENDS[node])}])" if node in _ENDS else f"{ids[node]}[{_quoted(node)}]"
        for node in nodes
    ]
    for edge in edges:
        arrow = "-.->" if edge.conditional else "-->"
        label = f"|{_quoted(edge.label)}|" if edge.label else ""
        lines.append(f"{ids[edge.source]} {arrow}{label} {ids[edge.target]}")
    return "\n    ".join(["flowchart TD", *lines])


def _quoted(text: str) -> str:
    return '"' + _SPECIAL.sub(lambda match: f"#{ord(match[0])};", text) + '"'
