"""HTTP requests that write."""

import re
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from mapl_flow.runtime.effects.callers import MODEL_CLIENTS, guarding, judge
from mapl_flow.runtime.wrapping import Method

# CONNECT only opens a way through a proxy, for a request that is judged by itself.
_READS = ("GET", "HEAD", "CONNECT")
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
    if guarding() and (method := str(method).upper()) not in _READS:
        parts = urlsplit(str(url))
        posted_to = parts.path if method == "POST" else ""
        if not _MODEL_PATH.search(posted_to):
            askers = MODEL_CLIENTS if _CLIENTS_MODEL_PATH.search(posted_to) else ()
            # The path is left out of the message, as a webhook's is its secret.
            judge(f"send a {method} request to {parts.hostname}", askers)


WRAPPERS: dict[str, Method] = {
    "http.client: HTTPConnection: putrequest": _put_request,
    "httpx httpx2: Client AsyncClient: send": _send,
    "requests: Session: send": _send,
    "aiohttp: ClientRequest: send": _send_itself,
}
