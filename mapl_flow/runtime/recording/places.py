"""Where in a graph a call happens: its address, its agent, and the calls that lead to it.

research#0/work[2]#1:0        the first model call in the second visit by Send 2 to a subgraph's node
tools#0/look_up[1]#0          a tool call, the second that its model asked for
tools#0/ask[0]#0/model#0:0    a model call within a tool
fan#0~1/draft#0:0             within the second graph that one node invoked
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mapl_flow.runtime.recording.agent_loops import UNNAMED, AgentLoop, agent_loop, middleware_of_node
from mapl_flow.runtime.scopes import AGENT_KEY

Calls = tuple[str, ...]

# The nodes of a single agent's loop. They say nothing about which agent it is.
LOOP_NODES = frozenset(
    ("model", "agent", "llm", "call_model", "call_llm", "llm_call", "chatbot", "tools", "tool", "tool_node")
)
_SENDS = "__pregel_tasks"


def site_of(address: str) -> str:
    """An address without the parts that depend on which of a node's threads came first."""
    return re.sub(r"~\d+(?=/|$)|:\d+$", "", address)


def node_of(address: str) -> str:
    """An address without its visits."""
    return re.sub(r"#\d+(~\d+)?", "", address)


@dataclass(eq=False)
class Place:
    """The top of a run, a visit to a node, or a tool while it runs."""

    address: str = ""
    agent: str | None = None
    # The agent names in its metadata, and whether one of them or a tool gave it its agent.
    names: tuple[str | None, ...] = (None, None)
    named: bool = False
    namespace: str | None = None
    outer: "Place | None" = None
    # The calls that led here.
    entry: Calls = ()
    # The calls that would be made again if its node started again.
    calls: list[str] = field(default_factory=list)
    visits: Counter[str] = field(default_factory=Counter)
    # For a visit: its node.
    label: str | None = None
    _positions: int = 0
    _graphs: int = 0

    def __post_init__(self) -> None:
        self._tips = dict.fromkeys(self.entry)

    @property
    def tips(self) -> Calls:
        """The calls that would lead to a call made now."""
        return tuple(self._tips)

    def next_address(self) -> str:
        self._positions += 1
        return f"{self.address}:{self._positions - 1}"

    def advance(self, passed: Calls, reached: Calls) -> None:
        """Something that started from the calls `passed` has ended at the calls `reached`."""
        if reached != passed:
            for call in passed:
                self._tips.pop(call, None)
            self._tips.update(dict.fromkeys(reached))

    def leave(self) -> None:
        if self.outer:
            self.outer.advance(self.entry, self.tips)

    def agent_for(self, metadata: Mapping[str, Any]) -> str | None:
        """Metadata is inherited, so a name counts only where it is first seen."""
        new = (name for name, old in zip(_names(metadata), self.names, strict=True) if name and name != old)
        return next(new, None)

    def node(self, metadata: Mapping[str, Any]) -> "Place":
        node, path = metadata["langgraph_node"], metadata.get("langgraph_path", ())
        # Parallel `Send`s to one node differ only in their index, and so do the functional API's tasks.
        index = [part for part in path if type(part) is int] if path and path[0] == "__pregel_push" else []
        place = self._inner(f"{node}[{index[0]}]" if index else node, metadata, self._entry_of(metadata))
        is_step = node in LOOP_NODES or (isinstance(self, Graph) and self.of_agent)
        if not place.named and not (self.agent and is_step):
            place.agent = node
        place.label = node
        return place

    def middleware(self) -> str | None:
        """The middleware whose node this is."""
        is_in_agent = self.label and isinstance(self.outer, Graph) and self.outer.of_agent
        return middleware_of_node(self.label or "") if is_in_agent else None

    def is_wrapped(self) -> bool:
        """Whether this is a node of an agent in which its middleware may make calls."""
        loop = self.outer.of_agent if isinstance(self.outer, Graph) else None
        return bool(loop and self.label in loop.wrapped)

    def owner(self) -> str | None:
        """The name that the innermost prebuilt agent's own calls have."""
        place: Place | None = self
        while place and not (isinstance(place, Graph) and place.of_agent):
            place = place.outer
        return (place.of_agent.model or place.agent) if isinstance(place, Graph) and place.of_agent else None

    def tool(self, name: str, index: int | None, metadata: Mapping[str, Any], entry: Calls) -> "Place":
        place = self._inner(name if index is None else f"{name}[{index}]", metadata, entry)
        place.agent, place.named, place.calls = name, False, self.calls
        return place

    def graph(self, loop: Any, metadata: Mapping[str, Any], middleware: str | None) -> "Graph":
        self._graphs += 1
        address = f"{self.address}~{self._graphs - 1}" if self._graphs > 1 else self.address
        name, of_agent = self.agent_for(metadata) or middleware, agent_loop(loop.nodes)
        agent = name or self.agent
        if of_agent and not name and not self.named:
            # `create_react_agent` keeps its name out of the metadata, and so may a sub-agent's namesake.
            is_nameless = (
                agent is None or agent in LOOP_NODES or of_agent.name == metadata.get("lc_agent_name")
            )
            agent = (of_agent.name if is_nameless else None) or agent or UNNAMED
        own = (address, agent, _names(metadata), bool(name) or self.named, self.namespace, self)
        return Graph(*own, entry=self.tips, loop=loop, of_agent=of_agent)

    def _inner(self, label: str, metadata: Mapping[str, Any], entry: Calls) -> "Place":
        visit = f"{label}#{self.visits[label]}"
        self.visits[label] += 1
        name = self.agent_for(metadata)
        return Place(
            f"{self.address}/{visit}" if self.address else visit,
            name or self.agent,
            _names(metadata),
            bool(name) or self.named,
            metadata.get("langgraph_checkpoint_ns"),
            self,
            entry,
        )

    def _entry_of(self, metadata: Mapping[str, Any]) -> Calls:
        """The functional API's tasks have no edges, and which of them ends first is chance."""
        return tuple(self.calls[-1:]) or self.entry


@dataclass(eq=False)
class Graph(Place):
    """A graph while it runs. A node follows the nodes whose edges or `Send`s started it."""

    loop: Any = None
    of_agent: AgentLoop | None = None
    # The latest visit for each of LangGraph's tasks. A retry is a second visit for the same task.
    attempts: dict[str, Place] = field(default_factory=dict)
    _step: int | None = None
    _running: dict[str, Any] = field(default_factory=dict)
    _edges: dict[str, list[Place]] = field(default_factory=lambda: defaultdict(list))
    # By a `Send`'s node and the identity of its argument, or None for any: the visits that sent it.
    _sends: dict[tuple[str, int | None], dict[Place, Any]] = field(default_factory=dict)

    def leave(self) -> None:
        """Its visits refer back to it, which would leave its whole state to the garbage collector."""
        super().leave()
        for visits in (self.attempts, self._running, self._edges, self._sends):
            visits.clear()

    def _entry_of(self, metadata: Mapping[str, Any]) -> Calls:
        namespace, node = metadata["langgraph_checkpoint_ns"], metadata["langgraph_node"]
        if earlier := self.attempts.get(namespace):
            return earlier.entry
        if metadata["langgraph_step"] != self._step:
            self._step = metadata["langgraph_step"]
            self._read_writes()
        task = self.loop.tasks.get(namespace.rpartition(":")[2])
        if task is None:
            return self.tips
        self._running[namespace] = task
        if task.path[0] == "__pregel_push":
            before = list(self._sends.get((node, id(task.input))) or self._sends.get((node, None)) or ())
        else:
            before = self._edges.pop(node, [])
        return _union(place.tips for place in before) if before else self.entry

    def task_of(self, visit: Place) -> Any:
        """LangGraph's task for a visit of the current step, or None."""
        return self._running.get(visit.namespace or "")

    def _read_writes(self) -> None:
        self._sends = defaultdict(dict)
        for namespace in sorted(self._running, key=lambda key: self.attempts[key].address):
            for channel, value in self._running[namespace].writes:
                if channel == _SENDS:
                    # Holding the packet keeps its argument's id its own.
                    for argument in (id(value.arg), None):
                        self._sends[value.node, argument][self.attempts[namespace]] = value
                for node in self.loop.trigger_to_nodes.get(channel, ()):
                    self._edges[node].append(self.attempts[namespace])
        self._running = {}


def _names(metadata: Mapping[str, Any]) -> tuple[str | None, ...]:
    return tuple(str(name) if (name := metadata.get(key)) else None for key in (AGENT_KEY, "lc_agent_name"))


def _union(groups: Iterable[Iterable[str]]) -> Calls:
    return tuple(dict.fromkeys(call for group in groups for call in group))
