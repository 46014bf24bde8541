"""What a provider's failure means: whether to try again, when, and what to tell the user."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from mapl_flow.core.credentials import hide_in_message, secrets_within
from mapl_flow.core.errors import AccessError, CallError, UnreachableError
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.api.replies import BrokenReplyError
from mapl_flow.models.model_errors import NoAccessError, RefusedError, TooLongError

BROKEN_STREAM = "its stream ended before its answer did"
_QUOTED_CHARACTERS = 400
# The statuses that litellm gives to a reply that it cannot read, which depends on the provider.
_UNREAD = (200, 500)
# litellm names each of the errors that it has wrapped around the cause.
_WRAPPERS = re.compile(r"^(?:(?:litellm\.)?\w+(?:Error|Exception)(?:: | - | (?=\w+Error\b))|LiteLLM: )+")
_RETRY_DELAY = re.compile(r"retryDelay\W{1,12}(\d+(?:\.\d+)?)s")
# Its words for some causes, and ours.
_CAUSES = {
    "Stream ended before": BROKEN_STREAM,
    "Invalid response object": "its reply is not in the form of a chat completion",
    "Connection error": "the connection was lost",
}


def is_transient(error: BaseException) -> bool:
    status = getattr(error, "status_code", None) or 0
    return (
        isinstance(error, TimeoutError | BrokenReplyError)
        or status in (*_UNREAD, 408, 409, 429)
        or status >= 500
    )


def asked_wait(error: BaseException | None) -> float | None:
    """The seconds of a Retry-After header, or of the `retryDelay` that Gemini puts in its error."""
    sources = (
        getattr(error, "litellm_response_headers", None),
        getattr(getattr(error, "response", None), "headers", None),
    )
    for headers in filter(None, sources):
        with suppress(TypeError, ValueError):
            if math.isfinite(seconds := float(headers.get("retry-after"))):
                return max(seconds, 0.0)
    delays = (_RETRY_DELAY.search(str(one)) for one in _chain(error))
    return next((float(delay[1]) for delay in delays if delay), None)


def explain(
    error: Exception, endpoint: Endpoint, settings: Mapping[str, Any], attempts: int
) -> AccessError | CallError:
    status = 408 if isinstance(error, TimeoutError) else getattr(error, "status_code", None)
    secrets = secrets_within({**settings, "api_key": endpoint.api_key, "api_base": endpoint.api_base})
    said = _cause(error, hide_in_message(str(error), secrets), status)
    model, tries = f'The model "{endpoint.model}"', f" after {attempts} attempts" * (attempts > 1)
    explained: AccessError | CallError
    if status == 401:
        explained = NoAccessError(f"{model} refused the API key. Check the key. The provider said: {said}")
    elif status == 404:
        explained = NoAccessError(
            f"{model} was not found. Check its name and any api_base. The provider said: {said}"
        )
    elif _never_connected(error):
        # Without any user name and password in it.
        host = urlsplit(endpoint.api_base).netloc.rpartition("@")[2] if endpoint.api_base else "its provider"
        explained = UnreachableError(
            f"{model} could not connect to {host}{tries}. Check the server and api_base."
        )
    elif status == 408:
        explained = CallError(
            f"{model} gave no answer within {endpoint.timeout:g} s{tries}. Raise the agent's timeout."
        )
    else:
        kind = RefusedError if status in (400, 403, 413, 422) else CallError
        is_too_long = type(error).__name__ == "ContextWindowExceededError"
        explained = (TooLongError if is_too_long else kind)(f"{model} failed{tries}: {said}")
    explained.status = status
    return explained


def _cause(error: Exception, text: str, status: int | None) -> str:
    line = _WRAPPERS.sub("", text.strip().partition("\n")[0]).partition(" Original exception: ")[0]
    if known := next((ours for theirs, ours in _CAUSES.items() if line.startswith(theirs)), None):
        return known
    line = line if len(line) <= _QUOTED_CHARACTERS else f"{line[:_QUOTED_CHARACTERS]}..."
    if status in _UNREAD and any(isinstance(one, json.JSONDecodeError) for one in _chain(error)):
        return f"its reply is not valid JSON ({line})"
    # Only the provider's own error tells a 500 that it sent from one of litellm's.
    sent = any(type(one).__module__ == "openai" and hasattr(one, "status_code") for one in _chain(error))
    return f"{line} (status {status})" if sent or status not in (None, *_UNREAD) else line


def _never_connected(error: BaseException) -> bool:
    """litellm reports this as a status of 500, like a server that answered."""
    names = ("ConnectError", "ClientConnectorError", "ClientConnectorDNSError")
    return any(type(one).__name__ in names for one in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
