"""The tools of libraries that only hand off, ask an agent or edit the graph's state.

They have to be entered, or nothing behind them could be evaluated. They are known by the module that defines
them. What a tool's code seems to do never makes it safe.
"""

import ast
import inspect
import re
import textwrap
from types import FunctionType, MethodType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableBinding
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.pregel import Pregel

from mapl_flow.core.process.code_text import parsed

_MODULES = (
    "langchain.agents.middleware.todo",
    "langchain.agents.middleware.tool_search",
    "langgraph_supervisor.handoff",
    "langgraph_swarm.handoff",
    "deepagents.middleware.subagents",
)
# Their tools do whatever their back end does, which may be a disk or a shell.
_WITH_BACK_END = ("deepagents.middleware.filesystem", "deepagents.middleware.summarization")
_AGENT_MAKERS = ("langchain_create_agent", "deepagents")
_BESIDE_STATE = ("context", "config", "store", "stream_writer", "tool_call_id")
# deepagents puts what it takes out of a long conversation in a file, and tells the model its random name.
_HISTORY_FILE = re.compile(r"(?<=/conversation_history/)(session_[0-9a-f]{32}|[0-9a-f-]{36})(?=\.md)")


def without_random_files(text: str) -> str:
    return _HISTORY_FILE.sub("history", text) if "/conversation_history/" in text else text


def is_known(tool: BaseTool) -> bool:
    return type(tool) in (StructuredTool, Tool) and all(map(_is_known_body, _bodies(tool)))


def reads_state(tool: BaseTool) -> bool:
    """Whether the tool's result may depend on the graph's state, and not only on its arguments."""
    for name, field in getattr(tool.get_input_schema(), "model_fields", {}).items():
        if any(mark is InjectedState or isinstance(mark, InjectedState) for mark in field.metadata):
            return True
        if ToolRuntime.__name__ in str(field.annotation) and _may_read_state(tool, name):
            return True
    return any(
        ToolRuntime.__name__ in str(parameter.annotation) and _may_read_state(tool, name)
        for body in _bodies(tool)
        for name, parameter in inspect.signature(body).parameters.items()
    )


def _may_read_state(tool: BaseTool, runtime: str) -> bool:
    """It may, unless each use of its runtime is plainly for something else."""
    for body in _bodies(tool):
        try:
            parts = list(ast.walk(parsed(textwrap.dedent(inspect.getsource(body)))))
        except (OSError, TypeError, SyntaxError):
            return True
        beside = [
            part.value for part in parts if isinstance(part, ast.Attribute) and part.attr in _BESIDE_STATE
        ]
        if not any(isinstance(part, ast.arg) and part.arg == runtime for part in parts) or any(
            isinstance(part, ast.Name) and part.id == runtime and part not in beside for part in parts
        ):
            return True
    return False


def _bodies(tool: BaseTool) -> list[Any]:
    if isinstance(tool, StructuredTool | Tool) and (tool.func or tool.coroutine):
        return [body for body in (tool.func, tool.coroutine) if body]
    own = (name for name in ("_run", "_arun") if getattr(type(tool), name) is not getattr(BaseTool, name))
    return [getattr(tool, name) for name in own]


def _is_known_body(body: Any) -> bool:
    if isinstance(body, MethodType):
        return body.__name__ in ("invoke", "ainvoke") and _is_agent(body.__self__)
    if not isinstance(body, FunctionType):
        return False
    # A wrapper copies `__module__` from what it wraps, and keeps its own globals.
    module = body.__globals__.get("__name__")
    if module == "langchain_core.tools.convert":
        return _is_agent(inspect.getclosurevars(body).nonlocals.get("runnable"))
    if module in _WITH_BACK_END:
        held = [vars(one) for one in inspect.getclosurevars(body).nonlocals.values() if hasattr(one, "tools")]
        return bool(held) and all(_is_in_state(one.get("backend") or _summarized_to(one)) for one in held)
    return module in _MODULES


def _summarized_to(middleware: dict[str, Any]) -> Any:
    # deepagents gives these no public name. If they move, the tool is unknown, and is held back.
    return getattr(middleware.get("_summarization"), "_backend", None)


def _is_agent(runnable: Any) -> bool:
    """What `as_tool` was called on. Any other graph may be a workflow that pays."""
    if isinstance(runnable, RunnableBinding):
        return _is_agent(runnable.bound)
    if isinstance(runnable, Pregel):
        return (runnable.config or {}).get("metadata", {}).get("ls_integration") in _AGENT_MAKERS
    return isinstance(runnable, BaseChatModel)


def _is_in_state(back_end: Any) -> bool:
    match f"{type(back_end).__module__}.{type(back_end).__name__}":
        case "deepagents.backends.state.StateBackend":
            return True
        case "deepagents.backends.store.StoreBackend":
            # Writes to the graph's own store are thrown away, and those to one that it was handed are not.
            return vars(back_end).get("_store", True) is None
        case "deepagents.backends.composite.CompositeBackend":
            return all(map(_is_in_state, (back_end.default, *back_end.routes.values())))
    return False
