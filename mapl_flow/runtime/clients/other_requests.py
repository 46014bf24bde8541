"""Requests to a model that nothing records: by plain HTTP, another provider's client or a completion LLM."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import urlsplit

from langchain_core.language_models import BaseLLM

from mapl_flow.core.caps import active_meter
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.late_imports import watch_once_imported
from mapl_flow.runtime.model_requests import count_unrecorded, is_within_call, one_call
from mapl_flow.runtime.wrapping import Method, sync_and_async, wrap_methods

_ASKS = re.compile(r"(/chat/completions|/v1/completions|:(generateContent|streamGenerateContent))$")
# Any service may have these, so they count only if a provider's client asks for them.
_MAY_ASK = re.compile(
    r"(/(completions|responses)|/(v\d+|api)/(messages|chat|generate)"
    r"|/model/.+/(converse|invoke)[a-z-]*|:(predict|rawPredict|streamRawPredict))$"
)
_CLIENTS = re.compile(
    r"(openai|anthropic|litellm|google\.genai|ollama|cohere|mistralai|groq|together|botocore|huggingface_hub)\b"
)

# From a sender's arguments, its method and URL.
_Target = Callable[..., tuple[Any, Any]]


@cache
def count_other_requests() -> None:
    def of_request(_: Any, request: Any, *__: Any, **___: Any) -> tuple[Any, Any]:
        return request.method, request.url

    def of_itself(request: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return request.method, request.url

    def of_connection(connection: Any, method: str, url: str, *_: Any, **__: Any) -> tuple[Any, Any]:
        return method, url if "://" in url.partition("?")[0] else f"//{connection.host}{url}"

    by_httpx = partial(_watch, "Client AsyncClient", "send", of_request)
    watch_once_imported(
        {
            **dict.fromkeys(("httpx", "httpx2"), by_httpx),
            "requests": partial(_watch, "Session", "send", of_request),
            "aiohttp": partial(_watch, "ClientRequest", "send", of_itself),
            "http.client": partial(_watch, "HTTPConnection", "putrequest", of_connection),
        }
    )


def _watch(classes: str, name: str, target: _Target, module: ModuleType) -> None:
    def send(original: Method, /, *arguments: Any, **options: Any) -> Iterator[Method]:
        work = partial(original, *arguments, **options)
        if (sandbox_of() or active_meter.get()) and (host := _model_at(*target(*arguments, **options))):
            count_unrecorded(host)
            # One client may send through another.
            with one_call():
                yield work
        else:
            yield work

    for owner in (getattr(module, one) for one in classes.split()):
        twins = sync_and_async(owner, "sync", "async", send)
        is_async = inspect.iscoroutinefunction(getattr(owner, name))
        wrap_methods({(owner, name): twins[owner, "async" if is_async else "sync"]})


def _model_at(method: Any, url: Any) -> str | None:
    if str(method).upper() != "POST" or is_within_call():
        return None
    parts, frames = urlsplit(str(url)), [frame for frame, _ in walk_stack(inspect.currentframe())]
    by_client = (
        _MAY_ASK.search(parts.path)
        and any(_CLIENTS.match(str(frame.f_globals.get("__name__"))) for frame in frames)
        and not any("embed" in frame.f_code.co_name for frame in frames)
    )
    return parts.hostname if _ASKS.search(parts.path) or by_client or any(map(_completes, frames)) else None


def _completes(frame: FrameType) -> bool:
    is_asking = re.match(r"_a?(call|stream|generate)$", frame.f_code.co_name)
    return bool(is_asking) and isinstance(frame.f_locals.get("self"), BaseLLM)
