"""Whose doing an effect is: the app's own, which is held back, or a model's, a tracer's or a library's."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

from langchain_core.callbacks import manager
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseLanguageModel
from langchain_core.retrievers import BaseRetriever
from langchain_core.vectorstores import VectorStore
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.store.base import BaseStore

from mapl_flow.core.process.own_code import is_apps_code
from mapl_flow.core.variables import holding
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.run_threads import TRACERS
from mapl_flow.runtime.sandbox.guard import Sandbox, are_safe
from mapl_flow.runtime.sandbox.memory import reading_through
from mapl_flow.runtime.scopes import enclosing_nodes, teams_of
from mapl_flow.runtime.wrapping import Method

# What a module does as it is imported happens once in a process, and is no part of a run.
IMPORTS = ("importlib._bootstrap",)
MODEL_CLIENTS = (
    *("openai", "anthropic", "litellm", "google.genai", "ollama", "cohere", "mistralai", "groq", "together"),
    *("voyageai", "botocore", "huggingface_hub.inference"),
)
# No node's code runs below these, so whatever happens there is their own doing, or a reward's.
_OWN_BUSINESS = (
    *("mapl_flow.models.engine.weights", "mapl_flow.models.engine.worker", "mapl_flow.models.api"),
    *("mapl_flow.rewards", "mapl_flow.store"),
    # These get a cloud's access token, which a read or a model's call needs too.
    *("google.oauth2", "google.auth.credentials", "google.auth._default", "azure.identity", "msal"),
    *("botocore.credentials", "botocore.tokens"),
)
# What an effect passes through between whoever causes it and the hook.
_CARRIERS = (
    *sys.stdlib_module_names,
    *("httpx", "httpx2", "requests", "urllib3", "aiohttp", "grpc", "sqlalchemy"),
    *("wrapt", "tenacity", "backoff", "mapl_flow"),
)
_HOOKS = ("mapl_flow.runtime.effects", "mapl_flow.runtime.wrapping")
# The parts of a tracing library that wrap the app's own calls.
_WATCHING = re.compile(r"\.(instrumentation|integrations?|contrib|hooks|run_helpers)\b")
_ASKED = (BaseLanguageModel, Embeddings, BaseRetriever, BaseDocumentCompressor)
_SEARCHED = (VectorStore, BaseStore, BaseCheckpointSaver)
_READING = re.compile(r"search|^a?(get|list)")

_permitted_in: ContextVar[Sandbox | None] = ContextVar("mapl_flow_permitted_in", default=None)


def permitted(sandbox: Sandbox | None) -> AbstractContextManager[None]:
    """Within a model's call, a safe tool or a stand-in, with the threads and tasks that it starts."""
    return holding(_permitted_in, sandbox or _permitted_in.get())


def call_back(original: Method, /, *arguments: Any, **options: Any) -> Iterator[Method]:
    """A callback is the app's own code, though it runs within a model's call or a safe tool."""
    with holding(_permitted_in, None):
        yield partial(original, *arguments, **options)


def guarding() -> Sandbox | None:
    """The sandbox that holds back the effects of the code that is running."""
    sandbox = sandbox_of()
    return sandbox if sandbox and _permitted_in.get() is not sandbox and not reading_through.get() else None


def is_vouched_for() -> bool:
    """Whether the running code is a safe tool's or a safe node's."""
    return not guarding() or are_safe(enclosing_nodes(), teams_of())


def judge(effect: str, unless_within: tuple[str, ...] = ()) -> None:
    """Returns only if the running code may do this. It may, if it was called through one of these modules."""
    if (sandbox := guarding()) and not is_excused(unless_within):
        sandbox.for_effect(effect, enclosing_nodes(), teams_of())


def always(effect: str, unless_within: tuple[str, ...] = ()) -> Method:
    """A wrapper for a method whose every call is this effect."""

    def wrapper(original: Method, /, *arguments: Any, **options: Any) -> Any:
        judge(effect, unless_within)
        return original(*arguments, **options)

    return wrapper


def is_excused(unless_within: tuple[str, ...] = ()) -> bool:
    # What has called a callback does not speak for it.
    frames = list(takewhile(lambda frame: frame.f_globals is not vars(manager), _stack()))
    modules = list(map(module_of, frames))
    prefixes = tuple(f"{package}." for package in (*_OWN_BUSINESS, *unless_within))
    is_within = any(f"{module}.".startswith(prefixes) for module in modules)
    return is_within or _is_trace(modules) or any(map(_asks, frames))


def is_called_by_app(through: tuple[str, ...] = ()) -> bool:
    """Whether the app's own code has made the call that a hook is in, and no library but those named."""
    return is_apps(caller_of_hook(through))


def caller_of_hook(through: tuple[str, ...]) -> FrameType:
    between = tuple(f"{package}." for package in (*_HOOKS, *through))
    for frame in _stack():
        if not f"{module_of(frame)}.".startswith(between):
            break
    return frame


def libraries_frames() -> list[FrameType]:
    """Those between a hook and the app's own code."""
    return list(takewhile(lambda frame: not is_apps(frame), _stack()))


def is_apps(frame: FrameType) -> bool:
    return is_apps_code(module_of(frame), frame.f_code)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
    # SQLAlchemy does a coroutine's work in a greenlet, which has a stack of its own.
    if (greenlet := sys.modules.get("greenlet")) and (parent := greenlet.getcurrent().parent):
        yield from (frame for frame, _ in walk_stack(parent.gr_frame))


def _is_trace(modules: list[str]) -> bool:
    """A tracer is also on the stack of the code that it traces, so only the nearest caller counts."""
    for module in modules:
        package = module.partition(".")[0]
        if package in TRACERS and not _WATCHING.search(module):
            return True
        if package not in TRACERS and package not in _CARRIERS:
            return False
    return False


def _asks(frame: FrameType) -> bool:
    """Embeddings and stores have no common method to wrap, and a stream runs only when read."""
    code = frame.f_code
    if "self" not in (*code.co_varnames[:1], *code.co_freevars):
        return False
    kind = type(frame.f_locals.get("self"))
    return issubclass(kind, _ASKED) or (issubclass(kind, _SEARCHED) and bool(_READING.search(code.co_name)))
