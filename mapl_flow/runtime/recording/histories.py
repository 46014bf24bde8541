"""A long list of messages in the forms that are stored. Each message is converted once, not at every turn.

The app may edit any earlier message, so each is still compared with a copy of what it was. The forms
are shared between runs, and nothing may change them.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage

from mapl_flow.core.prefixes import LONG
from mapl_flow.core.records import Message
from mapl_flow.runtime.replies import to_openai
from mapl_flow.runtime.state_codec import encode

T = TypeVar("T")

_MOST_KNOWN = 20_000
_UNCHANGING = frozenset((str, int, float, bool, bytes, type(None)))
# By a message's id: its fields, and its form by each function.
_known: dict[str, tuple[dict[str, Any], dict[Any, Any]]] = {}


def in_openai_form(messages: Sequence[BaseMessage]) -> tuple[Message, ...]:
    if len(messages) < LONG:
        return tuple(to_openai(messages))
    return tuple(chain.from_iterable(_each(messages, _to_openai)))


def encoded(value: Any) -> Any:
    """As `encode` gives it, for one of a state's values."""
    is_long = type(value) is list and len(value) >= LONG
    return _each(value, encode) if is_long and are_messages(value) else encode(value)


def are_messages(items: Sequence[Any]) -> bool:
    return all(issubclass(kind, BaseMessage) for kind in set(map(type, items)))


def _to_openai(message: BaseMessage) -> list[Message]:
    return to_openai([message])


def _each(messages: Sequence[BaseMessage], convert: Callable[[BaseMessage], T]) -> list[T]:
    if len(_known) > _MOST_KNOWN + len(messages):
        _known.clear()
    found = []
    for message in messages:
        own = message.__dict__
        if own["id"] is None:
            found.append(convert(message))
            continue
        try:
            if not (known := _known.get(own["id"])) or known[0] != own:
                known = _known[own["id"]] = (_copied(own), {})
            if (form := known[1].get(convert)) is None:
                form = known[1][convert] = _copied(convert(message))
        except Exception:
            # It holds an object, which could change unseen or refuse to be compared.
            form = convert(message)
        found.append(form)
    return found


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: item if type(item) in _UNCHANGING else _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [item if type(item) in _UNCHANGING else _copied(item) for item in value]
    raise TypeError
