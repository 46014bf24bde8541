"""Which of an object's attributes are settings, above all for the objects of LangChain and LangGraph."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from string import Template
from types import SimpleNamespace
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter

from mapl_flow.core.process.own_code import is_users_module
from mapl_flow.core.records import digest

# How a model is reached, which changes none of its answers.
PLUMBING = frozenset(
    (
        *("api_key", "api_base", "base_url", "served_by", "openai_api_base", "anthropic_api_url"),
        *("timeout", "request_timeout", "default_request_timeout", "max_retries", "max_concurrency"),
        *("headers", "default_headers", "extra_headers", "callbacks", "verbose"),
    )
)
# Of a library's objects, also what changes as they are used: a message's id, and a fake model's place.
_NOT_SETTINGS = PLUMBING | {"id", "i", "metadata", "tags", "cache"}
_BAGS = (SimpleNamespace, Namespace, Template)
# A template keeps no text, but only the functions that it was compiled to.
_OF_JINJA = (
    *("root_render_func", "blocks", "environment", "trim_blocks", "lstrip_blocks"),
    *("loader", "loaders", "load_func", "mapping"),
)
# Where objects that hold the user's data keep it, by the package and the name of their class.
_KEPT_IN = {
    "collections.ChainMap": ("maps",),
    "collections.UserDict": ("data",),
    "collections.UserList": ("data",),
    "configparser.RawConfigParser": ("_defaults", "_sections"),
    "configparser.SectionProxy": ("_parser", "_name"),
    "langchain_community.InMemoryDocstore": ("_dict",),
    "langchain_core.VectorStore": ("store", "docstore", "embedding", "embedding_function"),
    "omegaconf.Node": ("_content", "_val"),
    "pydantic.FieldInfo": ("_attributes_set",),
}
# The methods that change those, beside a container's.
REFILLS = re.compile(r"a?(add_\w+|delete)|set|read(_file|_string|_dict)?")


def settings_of(value: Any, is_users: bool) -> dict[str, Any]:
    """An object's settings. Most objects of libraries, such as a client or a lock, have none that count."""
    kind = type(value)
    family = _family(kind)
    if kind.__module__.startswith("jinja2."):
        return _jinja(value)
    if not is_users and (names := _kept_in(kind)):
        found = {name: getattr(value, name, None) for name in names}
        if kind.__name__ == "DictConfig" and isinstance(found["_content"], dict):
            # As plain values, so that a key among them is known.
            return {str(key): vars(one).get("_val", one) for key, one in found["_content"].items()}
        return found
    if kind.__module__ == "mapl_flow.teams.team":
        return {"graph": value.graph, "agents": value.agents}
    if "Pregel" in family:
        return _graph(value)
    if issubclass(kind, BaseModel):
        found = {name: one for name, one in vars(value).items() if is_users or name in value.model_fields_set}
        private = value.__pydantic_private__ or {}
        # An agent keeps litellm's arguments there.
        found |= private if is_users else private.get("_others", {})
    elif (
        is_users or is_dataclass(kind) or issubclass(kind, _BAGS) or family & {"Runnable", "AgentMiddleware"}
    ):
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        found = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    else:
        return {}
    if "BaseTool" in family:
        # An argument that is injected may have a type with no schema.
        with suppress(Exception):
            found["args_schema"] = digest(value.args)
    if "BaseChatModel" in family and not is_users:
        # A model sets these itself, by its address and by its library's version.
        found = {name: one for name, one in found.items() if name not in ("stream_usage", "profile")}
    if "_ConfigurableModel" in family:
        found |= {**(found.get("_default_config") or {}), "then": found.get("_queued_declarative_operations")}
    if "ToolNode" in family:
        found["tools"] = value.tools_by_name
    return {
        name: one
        for name, one in found.items()
        if not (name.endswith("__") or isinstance(getattr(kind, name, None), cached_property))
        if (is_users or not name.startswith("_")) and not (family and name in _NOT_SETTINGS)
    }


def _jinja(value: Any) -> dict[str, Any]:
    found = {name: getattr(value, name) for name in _OF_JINJA if hasattr(value, name)}
    for table in ("globals", "filters", "tests"):
        for name, one in getattr(value, table, {}).items():
            # Jinja's own vary by its version.
            if not callable(one) or is_users_module(getattr(one, "__module__", None) or "builtins"):
                found[f"{table} {name}"] = one
    return found


def _kept_in(kind: type) -> tuple[str, ...]:
    found = (_KEPT_IN.get(f"{base.__module__.partition('.')[0]}.{base.__name__}") for base in kind.__mro__)
    return next(filter(None, found), ())


def filled_through(value: Any) -> list[Any]:
    """The objects that one of `REFILLS` changes, if the value is a library's and holds data."""
    if _family(type(value)) & {"VectorStoreRetriever", "BaseExampleSelector"}:
        value = getattr(value, "vectorstore", None)
    return [value] if _kept_in(type(value)) and not is_users_module(type(value).__module__) else []


def documents_in(table: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """The text and metadata of each, if it is a vector store's. Ids are random, and vectors may vary."""
    found = []
    for key, one in list(table.items()):
        if type(one) is dict and one.keys() == {"id", "vector", "text", "metadata"}:
            found.append((one["text"], one["metadata"]))
        elif "Document" in _family(type(one)) and one.id == key:
            found.append((one.page_content, one.metadata))
        else:
            return []
    return found


def schemas_in(value: Any) -> Any:
    """The tools and schemas that a library's object has yet to convert."""
    if "_ConfigurableModel" in _family(kind := type(value)):
        return vars(value).get("_queued_declarative_operations")
    return vars(value).get("_type") if issubclass(kind, TypeAdapter) else None


def template_folders(value: Any) -> list[str]:
    own = vars(value) if type(value).__module__ == "jinja2.loaders" else {}
    return [os.path.abspath(one) for one in (*own.get("searchpath", ()), own.get("_template_root")) if one]  # noqa: PTH100


def files_read_by(value: Any, part: Literal["Skills", "Memory"] = "Skills") -> Iterator[tuple[str, str]]:
    """The name and the path of each file of that part of a deep agent."""
    for source in value.sources if f"{part}Middleware" in _family(type(value)) else ():
        # Most backends have no files, and one that has refuses a path outside its folder.
        with suppress(AttributeError, OSError, ValueError):
            backend, key = vars(value).get("_backend"), source
            while "CompositeBackend" in _family(type(backend)):
                backend, key = backend._get_backend_and_key(key)  # noqa: SLF001
            path: Path = backend._resolve_path(key)  # noqa: SLF001
            skills = (one.parent for one in path.glob("*/SKILL.md"))
            for file in sorted(one for skill in skills for one in skill.rglob("*.md")) or [path]:
                yield (source / file.relative_to(path)).as_posix(), str(file)


def is_runnable(value: Any) -> bool:
    return "Runnable" in _family(type(value))


def _family(kind: type) -> set[str]:
    """LangChain's classes are known by their names, so that what only reads a store need not import it."""
    return {base.__name__ for base in kind.__mro__ if str(base.__module__).startswith(("lang", "deepagents"))}


def is_tool(value: Any) -> bool:
    if isinstance(value, dict):
        return not value.keys().isdisjoint(("function", "input_schema", "parameters"))
    return "BaseTool" in _family(type(value))


def _graph(graph: Any) -> dict[str, Any]:
    """Not its checkpointer, store, cache or retries."""
    found = {f"node {name}": node.bound for name, node in graph.nodes.items()}
    found |= {
        f"reducer {name}": one.operator for name, one in graph.channels.items() if hasattr(one, "operator")
    }
    found["settings"] = tuple(sorted((graph.config or {}).get("configurable", {}).items()))
    found["interrupts"] = str(graph.interrupt_before_nodes), str(graph.interrupt_after_nodes)
    if builder := getattr(graph, "builder", None):
        found["edges"] = frozenset(builder.edges | builder.waiting_edges)
        found["state"] = builder.state_schema, builder.context_schema, frozenset(builder.channels)
        for node, branches in builder.branches.items():
            found |= {f"branch {node} {name}": (one.path, one.ends) for name, one in branches.items()}
    return found


@lru_cache(maxsize=256)
def schema_hash(kind: type[BaseModel]) -> str:
    """A model is shown the descriptions in it."""
    with suppress(Exception):
        return digest(kind.model_json_schema())
    return ""
