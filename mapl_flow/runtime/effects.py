"""Holding back what a node's own code does outside the process: requests that write, mail and processes."""

import inspect
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from http.client import HTTPConnection
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from multiprocessing.process import BaseProcess
from traceback import walk_stack
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from langchain_core.callbacks import manager
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseLanguageModel
from langchain_core.retrievers import BaseRetriever
from langchain_core.vectorstores import VectorStore

from mapl_flow.core.variables import holding
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.run_threads import TRACERS
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.scopes import enclosing_nodes, teams_of
from mapl_flow.runtime.wrapping import Method, Wrappers, sync_and_async

_MAIL, _PROCESS = "send a mail", "start a process"
_AUDITED = {
    **dict.fromkeys(("smtplib.connect", "smtplib.send"), _MAIL),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"), _PROCESS),
    **dict.fromkeys(("os.fork", "os.forkpty", "os.startfile"), _PROCESS),
}
# CONNECT only opens a way through a proxy, for a request that is judged by itself.
_READS = ("GET", "HEAD", "CONNECT")

# No node's code runs below these, so whatever happens there is their own doing, or a reward's.
_OWN_BUSINESS = (
    *("mapl_flow.models.engine.weights", "mapl_flow.models.engine.worker", "mapl_flow.models.api"),
    *("mapl_flow.rewards", "mapl_flow.store", "mapl_flow.runtime.sandbox.memory"),
)
# These start a process to learn about the machine, or to compile for it.
_ASK_THE_MACHINE = (
    *("platform", "ctypes.util", "uuid", "distro", "cpuinfo", "joblib.externals.loky.backend.context"),
    *("importlib._bootstrap", "torch._inductor", "triton"),
)
# What a request passes through between whoever makes it and the hook.
_CARRIERS = (
    *sys.stdlib_module_names,
    *("httpx", "httpx2", "requests", "urllib3", "aiohttp", "wrapt", "tenacity", "backoff", "mapl_flow"),
)
# The parts of a tracing library that wrap the app's own calls.
_WATCHING = re.compile(r"\.(instrumentation|integrations?|contrib|hooks|run_helpers)\b")

_MODEL_PATH = re.compile(
    r"(/chat/completions|/v1/completions|/v1/embeddings"
    r"|:(generateContent|streamGenerateContent|embedContent|batchEmbedContents|countTokens))$"
)
# Any service may have these, so they are a model's only if a provider's client asks for them.
# Below an API's root, as in /v1/threads/7/messages, the commonest words name something that is stored.
_CLIENTS_MODEL_PATH = re.compile(
    r"(/(completions|responses|embeddings|rerank|moderations|count_tokens)"
    r"|/(v\d+|api)/(messages|chat|generate|embed)"
    r"|/model/.+/(converse|invoke)[a-z-]*|:(predict|rawPredict|streamRawPredict))$"
)
_MODEL_CLIENTS = (
    *("openai", "anthropic", "litellm", "google.genai", "ollama", "cohere", "mistralai", "groq", "together"),
    *("voyageai", "botocore", "huggingface_hub.inference"),
)
_ASKED = (BaseLanguageModel, Embeddings, BaseRetriever, BaseDocumentCompressor)

_permitted_in: ContextVar[Sandbox | None] = ContextVar("mapl_flow_permitted_in", default=None)


def permitted(sandbox: Sandbox | None) -> AbstractContextManager[None]:
    """Within a model's call, a safe tool or a stand-in, with the threads and tasks that it starts."""
    return holding(_permitted_in, sandbox or _permitted_in.get())


def effect_wrappers() -> Wrappers:
    """Each client is imported here, as a node may import it later."""
    wrappers: Wrappers = {
        **sync_and_async(manager, "handle_event", "ahandle_event", _call_back),
        (HTTPConnection, "putrequest"): _put_request,
        (BaseProcess, "start"): _use_process,
        (ProcessPoolExecutor, "submit"): _use_process,
    }
    senders: list[tuple[str, str, Method]] = [
        *((package, name, _send) for package in ("httpx", "httpx2") for name in ("Client", "AsyncClient")),
        ("requests", "Session", _send),
        ("aiohttp", "ClientRequest", _send_itself),
    ]
    for package, name, wrapper in senders:
        if find_spec(package):
            wrappers[getattr(import_module(package), name), "send"] = wrapper
    return wrappers


def audit(event: str, _: tuple[Any, ...]) -> None:
    if event in _AUDITED:
        _judge(_AUDITED[event])


def _call_back(original: Method, /, *arguments: Any, **options: Any) -> Iterator[Method]:
    """A callback is the app's own code, though it runs within a model's call or a safe tool."""
    with holding(_permitted_in, None):
        yield partial(original, *arguments, **options)


def _use_process(original: Method, /, *arguments: Any, **options: Any) -> Any:
    _judge(_PROCESS)
    return original(*arguments, **options)


def _send(original: Method, client: Any, request: Any, *arguments: Any, **options: Any) -> Any:
    _judge_request(request.method, request.url)
    return original(client, request, *arguments, **options)


def _send_itself(original: Method, request: Any, *arguments: Any, **options: Any) -> Any:
    _judge_request(request.method, request.url)
    return original(request, *arguments, **options)


def _put_request(
    original: Method, connection: HTTPConnection, method: str, url: str, *arguments: Any, **options: Any
) -> Any:
    _judge_request(method, url if "://" in url.partition("?")[0] else f"//{connection.host}{url}")
    return original(connection, method, url, *arguments, **options)


def _judge_request(method: Any, url: Any) -> None:
    if sandbox_of() and (method := str(method).upper()) not in _READS:
        parts = urlsplit(str(url))
        # The path is left out of the message, as a webhook's is its secret.
        _judge(f"send a {method} request to {parts.hostname}", parts.path if method == "POST" else "")


def _judge(effect: str, posted_to: str = "") -> None:
    if not (sandbox := sandbox_of()) or _permitted_in.get() is sandbox:
        return
    stack = (frame for frame, _ in walk_stack(inspect.currentframe()))
    # What has called a callback does not speak for it.
    frames = list(takewhile(lambda frame: frame.f_globals is not vars(manager), stack))
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if (
        _any_within(modules, _OWN_BUSINESS)
        or (effect == _PROCESS and _any_within(modules, _ASK_THE_MACHINE))
        or _MODEL_PATH.search(posted_to)
        or (_CLIENTS_MODEL_PATH.search(posted_to) and _any_within(modules, _MODEL_CLIENTS))
        or _is_trace(modules)
        or any(map(_asks, frames))
    ):
        return
    sandbox.for_effect(effect, enclosing_nodes(), teams_of())


def _any_within(modules: list[str], packages: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{module}.".startswith(prefixes) for module in modules)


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
    """Embeddings and vector stores have no common method to wrap, and a stream runs only when read."""
    code = frame.f_code
    if "self" not in (*code.co_varnames[:1], *code.co_freevars):
        return False
    kind = type(frame.f_locals.get("self"))
    return issubclass(kind, _ASKED) or (issubclass(kind, VectorStore) and "search" in code.co_name)
