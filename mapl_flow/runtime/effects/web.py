"""A job's HTTP requests. One that writes is judged, and one to a model that nothing records is counted."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import SplitResult, urlsplit

from langchain_core.language_models import BaseLLM

from mapl_flow.core.caps import active_meter
from mapl_flow.runtime.effects.callers import MODEL_CLIENTS, guarding, judge, module_of
from mapl_flow.runtime.effects.hosted_tools import judge_hosted_tools
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.late_imports import after_import, wrap_once_imported
from mapl_flow.runtime.model_requests import count_unrecorded, is_within_call, one_call
from mapl_flow.runtime.wrapping import Method, sync_and_async, wrap_methods

# CONNECT only opens a way through a proxy, for a request that is judged by itself.
_READS = ("GET", "HEAD", "CONNECT")
_ASKS = re.compile(r"(/chat/completions|/v1/completions|:(generateContent|streamGenerateContent))$")
_EMBEDS = re.compile(r"(/v1/embeddings|:(embedContent|batchEmbedContents|countTokens))$")
# Any service may have these, so they are a model's only if a provider's client asks for them.
# Below an API's root, as in /v1/threads/7/messages, the commonest words name something that is stored.
_MAY_ASK = re.compile(
    r"(/(completions|responses)|/(v\d+|api)/(messages|chat|generate)"
    r"|/model/.+/(converse|invoke)[a-z-]*|:(predict|rawPredict|streamRawPredict))$"
)
_MAY_EMBED = re.compile(r"/(embeddings|rerank|moderations|count_tokens|(v\d+|api)/embed)$")
_COUNTS = ("/count_tokens", ":countTokens", "/input_tokens")

# From a sender's arguments, its method and URL.
_Target = Callable[..., tuple[Any, Any]]


@cache
def watch_requests() -> None:
    def of_request(_: Any, request: Any, *__: Any, **___: Any) -> tuple[Any, Any]:
        return request.method, request.url

    def of_itself(request: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return request.method, request.url

    def of_connection(connection: Any, method: str, url: str, *_: Any, **__: Any) -> tuple[Any, Any]:
        return method, url if "://" in url.partition("?")[0] else f"//{connection.host}{url}"

    after_import(
        {
            **dict.fromkeys(("httpx", "httpx2"), partial(_watch, "Client AsyncClient", "send", of_request)),
            "requests": partial(_watch, "Session", "send", of_request),
            "aiohttp": partial(_watch, "ClientRequest", "send", of_itself),
            "http.client": partial(_watch, "HTTPConnection", "putrequest", of_connection),
        }
    )
    wrap_once_imported({"litellm.rust_bridge.dispatch: PublicDispatch: run arun": _dispatch})


def _dispatch(original: Method, dispatch: Any, /, *arguments: Any, **options: Any) -> Any:
    """litellm sends `messages` from Rust, past any HTTP client, and calls some MCP servers for `responses`.

    A completion is judged and counted later, as the log may answer it.
    """
    if not (sandbox_of() or active_meter.get()) or dispatch.route.name not in ("MESSAGES", "RESPONSES"):
        return original(dispatch, *arguments, **options)
    for given in arguments:
        judge_hosted_tools(given)

    def native(*given: Any) -> Any:
        if not is_within_call():
            count_unrecorded("litellm")
        return options["native"](*given)

    return original(dispatch, *arguments, **options | {"native": native})


def _watch(classes: str, name: str, target: _Target, module: ModuleType) -> None:
    def send(original: Method, /, *arguments: Any, **options: Any) -> Iterator[Method]:
        work = partial(original, *arguments, **options)
        if sandbox_of() or active_meter.get():
            method, url = target(*arguments, **options)
            method, parts = str(method).upper(), urlsplit(str(url))
            _judge_request(method, parts)
            if method == "POST" and sandbox_of() and not parts.path.endswith(_COUNTS):
                judge_hosted_tools(_body(*arguments, *options.values()))
            if method == "POST" and _is_unrecorded_call(parts.path):
                count_unrecorded(str(parts.hostname))
                # One client may send through another.
                with one_call():
                    yield work
                return
        yield work

    for owner in (getattr(module, one) for one in classes.split()):
        twins = sync_and_async(owner, "sync", "async", send)
        is_async = inspect.iscoroutinefunction(getattr(owner, name))
        wrap_methods({(owner, name): twins[owner, "async" if is_async else "sync"]})


def _body(sender: Any, request: Any = None, *_: Any) -> Any:
    """In aiohttp a request sends itself. One that is streamed, as an upload is, has no body to show."""
    with suppress(AttributeError, RuntimeError, UnicodeDecodeError):
        if hasattr(sender, "body"):
            # Any other kind of payload may be a file, which decoding would use up.
            is_held = isinstance(sender.body, sys.modules["aiohttp"].BytesPayload)
            return sender.body.decode() if is_held else None
        return request.body if hasattr(request, "body") else request.content
    return None


def _judge_request(method: str, url: SplitResult) -> None:
    path = url.path if method == "POST" else ""
    if guarding() and method not in _READS and not (_ASKS.search(path) or _EMBEDS.search(path)):
        askers = MODEL_CLIENTS if _MAY_ASK.search(path) or _MAY_EMBED.search(path) else ()
        # The path is left out of the message, as a webhook's is its secret.
        judge(f"send a {method} request to {url.hostname}", askers)


def _is_unrecorded_call(path: str) -> bool:
    """By plain HTTP, another provider's client or a completion LLM."""
    if is_within_call():
        return False
    frames = [frame for frame, _ in walk_stack(inspect.currentframe())]
    clients = tuple(f"{package}." for package in MODEL_CLIENTS)
    by_client = (
        _MAY_ASK.search(path)
        and any(f"{module_of(frame)}.".startswith(clients) for frame in frames)
        and not any("embed" in frame.f_code.co_name for frame in frames)
    )
    return bool(_ASKS.search(path) or by_client) or any(map(_completes, frames))


def _completes(frame: FrameType) -> bool:
    is_asking = re.match(r"_a?(call|stream|generate)$", frame.f_code.co_name)
    return bool(is_asking) and isinstance(frame.f_locals.get("self"), BaseLLM)
