"""Where in a graph a call happens: its address, and the calls that came before it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Place:
    """One visit to a node, or the top of a run. A subgraph's nodes are places within its node's."""

    address: str = ""
    node: str | None = None
    namespace: str | None = None
    outer: "Place | None" = None
    step: int = 0
    _visits: Counter[str] = field(default_factory=Counter)
    _positions: int = 0
    # The last calls to have ended here, and in each visit to an inner node, by its step.
    _last: tuple[str, ...] = ()
    _inner: dict[int, list["Place"]] = field(default_factory=dict)

    def enter(self, metadata: Mapping[str, Any]) -> "Place":
        """The place of a runnable that starts here: a new one if it is a node, and otherwise this one."""
        namespace = metadata.get("langgraph_checkpoint_ns")
        if namespace is None or namespace == self.namespace:
            return self
        node, path = metadata["langgraph_node"], metadata.get("langgraph_path", ())
        # Parallel `Send`s to one node differ only in their index.
        label = f"{node}[{path[1]}]" if len(path) > 1 and path[0] == "__pregel_push" else node
        visit = f"{label}#{self._visits[label]}"
        self._visits[label] += 1
        address = f"{self.address}/{visit}" if self.address else visit
        place = Place(address, self.node or node, namespace, self, metadata["langgraph_step"])
        self._inner.setdefault(place.step, []).append(place)
        return place

    def next_address(self) -> str:
        self._positions += 1
        return f"{self.address}:{self._positions - 1}"

    def ended(self, call_id: str) -> None:
        self._last = (call_id,)

    def parents(self) -> tuple[str, ...]:
        """The calls just before this place: its own last, or those of the last earlier step with any."""
        place: Place | None = self
        before = None
        while place:
            if found := place._tips(before):
                return found
            before, place = place.step, place.outer
        return ()

    def _tips(self, before: int | None = None) -> tuple[str, ...]:
        for step in sorted(self._inner, reverse=True):
            places = self._inner[step] if before is None or step < before else []
            if found := tuple(call for place in places for call in place._tips()):
                return found
        return self._last
