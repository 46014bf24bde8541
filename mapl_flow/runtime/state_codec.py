"""Python values as JSON, and back: a graph's state, a model's message, a tool's result or error.

What JSON lacks is a mapping whose "$" names its kind. Its content is under "of" or "fields", which is
how redaction tells content from form. Reading one back imports nothing and runs no user's constructor.
"""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, get_args, get_type_hints
from uuid import UUID

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    message_chunk_to_message,
    messages_from_dict,
)
from langchain_core.runnables import Runnable
from langgraph.types import Send
from pydantic import BaseModel

from mapl_flow.core.redaction import without_keys_of

# How each kind is written as text, and read.
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, lambda span: str(span.total_seconds()), lambda text: timedelta(0, float(text))),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (PurePath, str, Path),
    "bytes": (bytes, lambda data: data.decode("latin-1"), lambda text: text.encode("latin-1")),
}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_DEFAULTING: dict[Any, str] = {
    kind: f"defaultdict of {kind.__name__}" for kind in (list, dict, set, int, float)
}
_PLAIN_MESSAGES = frozenset((AIMessage, HumanMessage, SystemMessage, ToolMessage))
_SCALARS = (str, int, float, bool, type(None))
_DEEPEST = 100
_MOST_PARTS, _MOST_CHARACTERS = 1000, 100_000


def encode(value: Any, _within: tuple[int, ...] = ()) -> Any:
    """A copy in JSON's types. Of anything that is not data, such as a client, only the class is kept."""
    if type(value) in _SCALARS:
        return value
    if type(value) in _PLAIN_MESSAGES or isinstance(value, BaseMessage):
        return _encode_message(value)
    if id(value) not in _within and len(_within) < _DEEPEST:
        try:
            return _encode_other(value, (*_within, id(value)))
        except Exception:
            # Such as a shelf that has been closed. It must not cost the whole run.
            pass
    return {"$": "opaque", "class": _class_name(type(value))}


def _encode_other(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, list):
        return [encode(item, within) for item in value]
    if isinstance(value, Mapping):
        factory = getattr(value, "default_factory", None)
        kind = "counter" if isinstance(value, Counter) else _DEFAULTING.get(factory)
        if not kind and all(type(key) is str and key != "$" for key in value):
            return {key: encode(item, within) for key, item in value.items()}
        return {"$": kind or "dict", "of": [encode(list(pair), within) for pair in value.items()]}
    if isinstance(value, Enum):
        return {"$": "enum", "class": _class_name(type(value)), "name": value.name}
    if (own := _fields_of(value)) is not None:
        encoded = {key: encode(item, within) for key, item in own.items()}
        return {"$": "object", "class": _class_name(type(value)), "fields": encoded}
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {"$": name, "of": [encode(item, within) for item in value]}  # type: ignore[attr-defined]
    for name, (known, write, _) in _TEXTS.items():
        if isinstance(value, known):
            return {"$": name, "of": write(value)}
    for scalar in (str, int, float):
        if isinstance(value, scalar):
            return scalar(value)
    return {"$": "opaque", "class": _class_name(type(value))}


def _encode_message(message: BaseMessage) -> dict[str, Any]:
    """A shallow copy, as a long conversation is encoded on the caller's thread at every turn."""
    if type(message) not in _PLAIN_MESSAGES:
        message = message_chunk_to_message(message)
    own = vars(message).copy()
    own["$"] = "message"
    if type(own["content"]) is list and _holds_bytes(own["content"]):
        own |= {"content": encode(own["content"]), "holds_bytes": True}
    if own.get("artifact") is not None:
        own["artifact"] = encode(own["artifact"])
    if extra := own["additional_kwargs"]:
        extra = own["additional_kwargs"] = dict(extra)
        if isinstance(extra.get("parsed"), BaseModel):
            extra["parsed"] = extra["parsed"].model_dump(mode="json", by_alias=True)
    if "headers" in own["response_metadata"]:
        own["response_metadata"] = {k: v for k, v in message.response_metadata.items() if k != "headers"}
    return own


def _holds_bytes(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)


def _fields_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, type | Runnable):
        return None
    if isinstance(value, Send):
        return {"node": value.node, "arg": value.arg}
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def is_small(value: Any) -> bool:
    """Whether it is cheap to encode and to store. That is told without walking a large one."""
    parts, size = [value], 0
    # The list grows meanwhile.
    for part in parts:
        # What cannot be read is opaque to `encode`.
        with suppress(Exception):
            inner = _fields_of(part) or part
            if isinstance(inner, str | bytes):
                size += len(inner)
            elif isinstance(inner, Mapping | list | tuple | set | frozenset | deque):
                parts += islice(inner.values() if isinstance(inner, Mapping) else inner, _MOST_PARTS)
        if size > _MOST_CHARACTERS or len(parts) > _MOST_PARTS:
            return False
    return True


def has_opaque(encoded: Any) -> bool:
    """Whether a live object was within it. A message is of use without its artifact."""
    if isinstance(encoded, dict) and encoded.get("$") != "message":
        return encoded.get("$") == "opaque" or any(map(has_opaque, encoded.values()))
    return isinstance(encoded, list) and any(map(has_opaque, encoded))


def as_json(encoded: Any) -> Any:
    """An encoded value as a person would read it, with no marks of its types."""
    if isinstance(encoded, list):
        return [as_json(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    kind = encoded.get("$")
    if kind is None:
        return {key: as_json(item) for key, item in encoded.items()}
    if kind == "message":
        return {key: encoded[key] for key in ("type", "content", "tool_calls") if encoded.get(key)}
    if kind in ("dict", "counter", *_DEFAULTING.values()):
        return {str(as_json(key)): as_json(item) for key, item in encoded["of"]}
    if kind == "opaque":
        return f"<{encoded['class'].rpartition(':')[2]}>"
    return as_json(next(encoded[key] for key in ("of", "fields", "name") if key in encoded))


def encode_error(error: BaseException) -> dict[str, Any]:
    def clean(value: Any) -> Any:
        return without_keys_of(error, value) if isinstance(value, str) else value

    simple = {k: clean(v) for k, v in getattr(error, "__dict__", {}).items() if type(v) in _SCALARS}
    said = {"text": clean(str(error)), "repr": clean(repr(error)), "attributes": simple}
    return {"$": "error", "class": _class_name(type(error)), "fields": said}


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Decoder:
    """`schemas` are a graph's state classes, and `found` a cache. `missing` names what was not restored.

    A class is found among those already loaded, by its name. Its module may be named differently than
    in the process that recorded it, where it was `__main__`, say.
    """

    def __init__(self, schemas: Sequence[Any], found: dict[str, type | None]) -> None:
        self.missing: list[str] = []
        self._schemas, self._classes = schemas, found

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, dict):
            return value
        kind = value.get("$")
        if kind is None:
            return {key: self(item) for key, item in value.items()}
        if kind == "message":
            return self._message(value)
        if kind in ("dict", "counter"):
            return (Counter if kind == "counter" else dict)(dict(self(value["of"])))
        for factory, name in _DEFAULTING.items():
            if kind == name:
                return defaultdict(factory, self(value["of"]))
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self(value["of"]))
        if kind in _TEXTS:
            # Redaction may have left it unreadable.
            with suppress(ValueError, ArithmeticError):
                return _TEXTS[kind][2](value["of"])
            return value["of"]
        found = None if kind == "opaque" else self._class(value["class"])
        if kind == "error":
            return _error(found, value["class"].rpartition(":")[2], **value["fields"])
        if kind == "enum" and found and issubclass(found, Enum) and value["name"] in found.__members__:
            return found[value["name"]]
        own = {key: self(item) for key, item in value["fields"].items()} if kind == "object" else None
        if own is not None and found and (built := _build(found, own)) is not None:
            return built
        self.missing.append(value["class"].rpartition(":")[2])
        return own

    def _message(self, value: dict[str, Any]) -> BaseMessage:
        data = deepcopy({"content": "", **{k: v for k, v in value.items() if k not in ("$", "artifact")}})
        if data.pop("holds_bytes", False):
            data["content"] = self(data["content"])
        if value.get("artifact") is not None:
            data["artifact"] = self(value["artifact"])
        if data["type"] == "tool":
            data.setdefault("tool_call_id", "")
        return messages_from_dict([{"type": data["type"], "data": data}])[0]

    def _class(self, name: str) -> type | None:
        if name not in self._classes:
            module, _, qualname = name.partition(":")
            near = (kind for kind in _annotated(self._schemas, set()) if kind.__qualname__ == qualname)
            found = next(near, None) or vars(sys.modules.get(module, sys)).get(qualname)
            if not isinstance(found, type):
                alike = [kind for kind in _all_classes() if kind.__qualname__ == qualname]
                found = max(reversed(alike), key=lambda kind: _likeness(kind, module), default=None)
            self._classes[name] = found
        return self._classes[name]


def _likeness(kind: type, module: str) -> tuple[bool, ...]:
    """A class may have moved within its package since it was logged."""
    own = str(kind.__module__)
    same_package = own.partition(".")[0] == module.partition(".")[0]
    return own == module, same_package, own.startswith(("mapl_flow_user_", "__main__"))


def _annotated(hints: Any, seen: set[int]) -> Iterator[type]:
    for hint in hints:
        if id(hint) not in seen:
            seen.add(id(hint))
            yield from _annotated(get_args(hint), seen)
            if isinstance(hint, type):
                yield hint
                with suppress(NameError, TypeError):
                    yield from _annotated(get_type_hints(hint).values(), seen)


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen = {id(object)}
    for kind in found:
        subclasses: list[type] = type.__subclasses__(kind)
        new = [sub for sub in subclasses if id(sub) not in seen]
        seen.update(map(id, new))
        found += new
    return found


def _build(kind: type, own: dict[str, Any]) -> Any:
    if kind is Send:
        return Send(**own)
    if issubclass(kind, BaseModel):
        return kind.model_construct(**own)
    if is_dataclass(kind):
        built: Any = object.__new__(kind)
        for field in fields(kind):
            object.__setattr__(built, field.name, own.get(field.name))
        return built
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, [own.get(name) for name in kind._fields])
    return None


def _error(kind: type | None, name: str, text: str, repr: str, attributes: dict[str, Any]) -> Exception:
    """An error that is caught and printed as the logged one was. Its own class may need a live response."""
    methods = {"__str__": lambda _: text, "__repr__": lambda _: repr, "replayed": True}
    for base in kind.__mro__ if kind and issubclass(kind, Exception) else ():
        with suppress(TypeError):
            like = type(name.rpartition(".")[2], (base,), methods)
            if issubclass(like, Exception):
                error = like.__new__(like, text)
                vars(error).update(attributes)
                return error
    return type(name.rpartition(".")[2], (Exception,), methods)(text)  # type: ignore[no-any-return]
