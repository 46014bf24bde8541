"""Which of an object's attributes are settings, above all for the objects of LangChain and LangGraph."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from string import Template
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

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
_OF_JINJA = ("root_render_func", "blocks", "environment", "loader", "mapping")


def settings_of(value: Any, is_users: bool) -> dict[str, Any]:
    """An object's settings. Most objects of libraries, such as a client or a lock, have none that count."""
    kind = type(value)
    family = _family(kind)
    if kind.__module__.startswith("jinja2."):
        return {name: getattr(value, name) for name in _OF_JINJA if hasattr(value, name)}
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
    if "ToolNode" in family:
        found["tools"] = value.tools_by_name
    return {
        name: one
        for name, one in found.items()
        if not (name.endswith("__") or isinstance(getattr(kind, name, None), cached_property))
        if (is_users or not name.startswith("_")) and not (family and name in _NOT_SETTINGS)
    }


def _family(kind: type) -> set[str]:
    """LangChain's classes are known by their names, so that what only reads a store need not import it."""
    return {base.__name__ for base in kind.__mro__ if base.__module__.startswith(("lang", "deepagents"))}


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
        found["state"] = builder.state_schema, builder.context_schema
        for node, branches in builder.branches.items():
            found |= {f"branch {node} {name}": (one.path, one.ends) for name, one in branches.items()}
    return found


@lru_cache(maxsize=256)
def schema_hash(kind: type[BaseModel]) -> str:
    """A model is shown the descriptions in it."""
    with suppress(Exception):
        return digest(kind.model_json_schema())
    return ""
