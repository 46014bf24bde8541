"""The counts that a job's runs make, which are put back so that no other version or live run finds them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any

from mapl_flow.runtime.effects.usage import Thing, Usage, containers_in
from mapl_flow.runtime.effects.writes import Write

Undo = Callable[[], None]
# Another class may keep more beside its items, as a `TTLCache` does.
_PLAIN = (dict, defaultdict, Counter, list)


def undoing(write: Write, thing: Thing, graph: Usage) -> list[Undo]:
    """What gives it the numbers that it has now. Nothing, if that is no count or cannot be done."""
    match thing if write.is_count else None:
        case int(key) if not write.is_variable:
            parts = list(containers_in(one for one in graph.objects(object) if id(one) == key))
            if all(type(one) in _PLAIN for one in parts):
                return [partial(_put_back, one, _items(one)) for one in parts]
        case int(key), str(name):
            holder = graph.holders.get(key)
            if type(holder) is dict:
                return [partial(holder.__setitem__, name, holder[name])] if _is_int(holder.get(name)) else []
            name = "cell_contents" if type(holder) is CellType else name
            if _is_int(number := getattr(holder, name, None)):
                return [partial(setattr, holder, name, number)]
    return []


def _items(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container) if type(container) is list else container)


def _put_back(container: Any, before: dict[Any, Any]) -> None:
    for key in _items(container):
        if key not in before and type(container) is not list:
            del container[key]
        elif _is_int(before.get(key)):
            container[key] = before[key]


def _is_int(value: Any) -> bool:
    return type(value) is int
