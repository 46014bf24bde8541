"""The counts that a job's runs make, which are put back so that no other version or live run finds them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from types import CellType
from typing import Any

from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.usage import Thing, Usage
from mapl_flow.runtime.effects.writes import Write

Undo = Callable[[], None]
_NUMBERS = (int, float)


def undoing(write: Write, things: Collection[Thing], graph: Usage) -> Undo | None:
    """What gives a count the value that it has now. There is none unless its place is sure."""
    if not write.is_count:
        return None
    match list(things):
        case [int(key)] if not write.is_variable:
            table: Any = next(one for one in graph.objects(object) if id(one) == key)
            # Another class may keep more beside its items, as a `TTLCache` does.
            is_plain = type(table) in (dict, defaultdict, Counter) and not write.is_nested
            return partial(_put_back, table, dict(table)) if is_plain else None
        case [(int(key), str(name))]:
            holder = graph.holders.get(key)
            if type(holder) is dict:
                return (
                    partial(holder.update, {name: holder[name]})
                    if type(holder.get(name)) in _NUMBERS
                    else None
                )
            if type(holder) is CellType:
                return partial(setattr, holder, "cell_contents", holder.cell_contents)
            # Counted on an object, the class's number is only where that one starts.
            is_own = last_name(getattr(write.place, "value", write.place)) in (
                "cls",
                getattr(holder, "__name__", ""),
            )
            if isinstance(holder, type) and is_own:
                return partial(setattr, holder, name, vars(holder)[name])
    return None


def _put_back(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Only what may be a count. A reward may keep its own entries there."""
    for key, value in list(table.items()):
        if type(value) in _NUMBERS and type(before.get(key, 0)) in _NUMBERS:
            if key in before:
                table[key] = before[key]
            else:
                del table[key]
