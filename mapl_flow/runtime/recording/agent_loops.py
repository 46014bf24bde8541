"""The agents that `create_agent` and `create_react_agent` make, and which calls in one are a middleware's.

`wrap_model_call` and `wrap_tool_call` send no event, so only the stack shows who makes a call within them.
"""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mapl_flow.core.process.code_text import closure_of
from mapl_flow.runtime.scopes import AGENT_KEY

UNNAMED = "assistant"
_FACTORY = "langchain.agents.factory"
# By module, the node that asks the model.
_MAKERS = {_FACTORY: "model", "langgraph.prebuilt.chat_agent_executor": "agent"}
_OWN_REQUEST = ("_execute_model_sync", "_execute_model_async")
_HOOK = re.compile(r"(.+)\.(?:before|after)_(?:agent|model)|((?:pre|post)_model_hook)")


@dataclass(frozen=True)
class AgentLoop:
    name: str | None
    # The name of its model, if that is an `Agent`.
    model: str | None
    # The nodes in which a middleware may make calls beside the agent's own.
    wrapped: tuple[str, ...]


def agent_loop(nodes: Mapping[str, Any]) -> AgentLoop | None:
    """None for a graph that neither function made."""
    for module, node in _MAKERS.items():
        ask = getattr(getattr(nodes.get(node), "bound", None), "func", None)
        if getattr(ask, "__module__", None) == module:
            held = closure_of(ask)
            request, model = held.get(_OWN_REQUEST[0]), held.get("model")
            metadata = getattr(getattr(model, "bound", model), "metadata", None)
            return AgentLoop(
                (closure_of(request) if request else held).get("name"),
                metadata.get(AGENT_KEY) if isinstance(metadata, dict) else None,
                ("model", "tools") if request else (),
            )
    return None


def middleware_of_node(node: str) -> str | None:
    hook = _HOOK.fullmatch(node)
    return _label(hook[1] or hook[2]) if hook else None


def middleware_by_mark(metadata: Mapping[str, Any]) -> str | None:
    """LangChain's own middleware says what a call is for."""
    return _label(str(metadata.get("lc_source", ""))) if "lc_internal_call" in metadata else None


def middleware_on_stack() -> str | None:
    """None within the agent's own request, be it a retry or a fallback. A new task's stack has no name."""
    frames, frame = [], inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != _FACTORY:
        frames.append(frame)
        frame = frame.f_back
    if frame and frame.f_code.co_name in _OWN_REQUEST:
        return None
    # The outermost, as one middleware may have another do its work.
    for one in reversed(frames):
        if one.f_code.co_argcount and one.f_code.co_varnames[0] in ("self", "_self"):
            owner = one.f_locals.get(one.f_code.co_varnames[0])
            if any(kind.__name__ == "AgentMiddleware" for kind in type(owner).__mro__):
                return _label(str(getattr(owner, "name", "")))
    return _label("")


def _label(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+", name.replace("Middleware", ""))
    return "_".join(words).lower() or "middleware"
