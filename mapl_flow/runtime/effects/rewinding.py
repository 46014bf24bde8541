"""Putting back what a job's runs have changed in the app's memory, where no live run goes on beside them."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from traceback import walk_stack
from types import CellType, SimpleNamespace
from typing import Any

from mapl_flow.runtime.background import does_no_live_work
from mapl_flow.runtime.effects.callers import module_of
from mapl_flow.runtime.effects.reach import is_a_librarys
from mapl_flow.runtime.effects.usage import Thing, Usage
from mapl_flow.runtime.job_scope import job_starter

Step = Callable[[], None]


class Rewind:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self.has_met_live_run = False

    def is_possible(self) -> bool:
        """A live run's changes could not be told from the job's."""
        if does_no_live_work.get():
            return True
        is_main = job_starter.get() is threading.main_thread()
        return is_main and not (self.has_met_live_run or _is_a_graph_running())

    def note(self, graph: Usage, things: Iterable[Thing]) -> None:
        values = []
        for thing in set(things):
            if isinstance(thing, int):
                values.append(graph.objects[thing])
            else:
                holder, name = graph.objects[thing[0]], thing[1]
                values.append(value := _get(holder, name))
                self._steps.append(partial(_set, holder, name, value))
        self._steps += _copies(values)

    def do(self) -> bool:
        """Says whether there was anything to put back."""
        steps, self._steps = self._steps, []
        for step in reversed(steps):
            step()
        return bool(steps)


def _is_a_graph_running() -> bool:
    others = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())  # noqa: SLF001
    return any(module_of(frame).startswith("langgraph.") for top in others for frame, _ in walk_stack(top))


def _get(holder: Any, name: str) -> Any:
    if type(holder) is CellType:
        return holder.cell_contents
    return holder.get(name) if type(holder) is dict else getattr(holder, name, None)


def _set(holder: Any, name: str, value: Any) -> None:
    if type(holder) is dict:
        holder[name] = value
    elif _get(holder, name) is not value:
        setattr(holder, "cell_contents" if type(holder) is CellType else name, value)


def _copies(values: list[Any]) -> Iterator[Step]:
    """Of the containers and the app's objects among these, and of all that those hold."""
    seen = set[int]()
    # The list grows meanwhile.
    for one in values:
        if id(one) in seen:
            continue
        seen.add(id(one))
        if issubclass(kind := type(one), dict):
            values += (items := dict(one)).values()
            yield partial(_refill, one, one.update, items)
        elif issubclass(kind, list | deque | set):
            values += (listed := list(one))
            yield partial(_refill, one, one.update if issubclass(kind, set) else one.extend, listed)
        elif issubclass(kind, tuple):
            values += one
        elif issubclass(kind, SimpleNamespace | Mapping) or not is_a_librarys(kind):
            values.append(getattr(one, "__dict__", None) if kind is not type else None)


def _refill(container: Any, fill: Callable[[Any], None], items: Any) -> None:
    container.clear()
    fill(items)
