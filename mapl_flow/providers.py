"""Calls to API models through litellm, with a limit on concurrency, a time-out and back-off.

Every call runs on one background event loop. So one limit covers callers in any thread or loop,
and a call can be cancelled in flight.
"""

import asyncio
import inspect
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception,
    stop_after_attempt,
    wait_random_exponential,
)

from mapl_flow.background import run_on_loop
from mapl_flow.errors import AccessError, CallError, MaplFlowError, UnreachableError
from mapl_flow.records import Message
from mapl_flow.replies import Reply, sampling_settings, split_reasoning, tool_call
from mapl_flow.streams import OnPiece, Piece, Splitter

_LONGEST_WAIT = 60.0
_back_off = wait_random_exponential(multiplier=1, min=0.25, max=_LONGEST_WAIT / 2)
_limits: dict[Hashable, asyncio.Semaphore] = {}


@dataclass(frozen=True)
class Endpoint:
    model: str
    api_base: str | None
    api_key: str | None = field(repr=False)
    timeout: float
    max_retries: int
    max_concurrency: int


class _BrokenStreamError(CallError):
    pass


@cache
def _litellm() -> Any:
    # Left alone, importing litellm fetches a price list and reads any .env file.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    # litellm leaves this behind when a call is cancelled while it is being prepared.
    warnings.filterwarnings("ignore", r"coroutine '[\w.]*completion\w*' was never awaited", RuntimeWarning)
    warnings.filterwarnings(
        "ignore", r"Item '\w+' on TypedDict class 'ChatCompletion\w+' is using", UserWarning
    )
    return litellm


def litellm_arguments() -> set[str]:
    litellm = _litellm()
    named = inspect.signature(litellm.completion).parameters
    return {*named, *litellm.types.utils.all_litellm_params, "extra_body"} - {
        "kwargs",
        "messages",
        "stream",
        "n",
    }


def list_price(model: str, input_tokens: int, output_tokens: int) -> float | None:
    """From the price list that ships with litellm. None for a model that is not on it."""
    prices = _litellm().model_cost.get(model) or {}
    if "input_cost_per_token" not in prices:
        return None
    return float(
        input_tokens * prices["input_cost_per_token"] + output_tokens * prices.get("output_cost_per_token", 0)
    )


def check_endpoint(endpoint: Endpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse an unknown provider or a missing key, and return the arguments that reach the server."""
    litellm = _litellm()
    arguments = {"model": endpoint.model, "api_base": endpoint.api_base, "api_key": endpoint.api_key}
    try:
        _, provider, _, _ = litellm.get_llm_provider(
            **arguments, custom_llm_provider=settings.get("custom_llm_provider")
        )
    except litellm.BadRequestError as error:
        raise AccessError(
            f'The model "{endpoint.model}" is unknown. Write it as provider/name, such as '
            f"openai/gpt-4o-mini, or as local/{endpoint.model} to run it here."
        ) from error
    # Clouds also take credentials from files and roles, which cannot be checked from here.
    unset = litellm.validate_environment(**arguments)["missing_keys"]
    keys = [name for name in unset if name.endswith("_API_KEY") and not name.startswith("AZURE")]
    if not keys or endpoint.api_key or litellm.api_key:
        return arguments
    if endpoint.api_base or (
        provider == "openai" and os.getenv("OPENAI_BASE_URL", os.getenv("OPENAI_API_BASE"))
    ):
        # A server of the user's own may need no key, but the client will not start without one.
        return {**arguments, "api_key": "none"}
    raise AccessError(
        f'The model "{endpoint.model}" needs an API key. Set the environment variable {" or ".join(keys)}.'
    )


def complete(
    endpoint: Endpoint,
    messages: Sequence[Message],
    settings: Mapping[str, Any],
    on_piece: OnPiece | None = None,
) -> Future[Reply]:
    splitter = Splitter(on_piece) if on_piece else None
    return run_on_loop("providers", _complete(endpoint, messages, settings, splitter))


async def _complete(
    endpoint: Endpoint, messages: Sequence[Message], settings: Mapping[str, Any], splitter: Splitter | None
) -> Reply:
    arguments = {**settings, **check_endpoint(endpoint, settings), "messages": messages}
    if template_kwargs := arguments.pop("chat_template_kwargs", None):
        arguments["extra_body"] = {**arguments.get("extra_body", {}), "chat_template_kwargs": template_kwargs}
    key = (asyncio.get_running_loop(), endpoint.model, endpoint.api_base, endpoint.max_concurrency)
    limit = _limits.setdefault(key, asyncio.Semaphore(endpoint.max_concurrency))

    # The client's own retries are off, or they would multiply with ours.
    arguments |= {"timeout": endpoint.timeout, "max_retries": 0}

    async def attempt() -> Reply:
        async with limit, asyncio.timeout(endpoint.timeout) as deadline:
            try:
                if splitter:
                    return await _streamed(arguments, settings, splitter, deadline)
            except (_litellm().BadRequestError, _BrokenStreamError):
                # Some servers cannot stream, or refuse to count a stream's tokens.
                if splitter and splitter.started:
                    raise
            reply = _to_reply(await _litellm().acompletion(**arguments), settings)
        if splitter:
            splitter.finish(reply)
        return reply

    retrying = AsyncRetrying(
        stop=stop_after_attempt(endpoint.max_retries + 1),
        wait=_wait,
        retry=retry_if_exception(lambda error: _is_transient(error) and not (splitter and splitter.started)),
        reraise=True,
    )
    try:
        return await retrying(attempt)
    except Exception as error:
        # The provider's own error can quote the key, so it is not chained.
        explained = _explain(error, endpoint, settings, retrying.statistics["attempt_number"])
        if isinstance(explained, CallError | AccessError):
            explained.status = 408 if isinstance(error, TimeoutError) else getattr(error, "status_code", None)
        raise explained from None


async def _streamed(
    arguments: Mapping[str, Any], settings: Mapping[str, Any], splitter: Splitter, deadline: asyncio.Timeout
) -> Reply:
    """The time-out is on each silence, so an answer that keeps coming is not cut."""
    litellm, chunks = _litellm(), []
    splitter.restart()
    stream = await litellm.acompletion(
        **{**arguments, "stream": True, "stream_options": {"include_usage": True}}
    )
    try:
        async for chunk in stream:
            deadline.reschedule(asyncio.get_running_loop().time() + arguments["timeout"])
            chunks.append(chunk)
            for choice in chunk.choices[:1]:
                splitter.send(Piece(reasoning=getattr(choice.delta, "reasoning_content", None) or ""))
                splitter.add(choice.delta.content or "")
    finally:
        await stream.aclose()
    # litellm ends a stream that broke off as if the model had stopped.
    if not (stream.received_finish_reason or stream.received_any_finish_reason):
        raise _BrokenStreamError("its stream ended before its answer did")
    response = litellm.stream_chunk_builder(chunks, messages=arguments["messages"])
    response._hidden_params["response_cost"] = stream.logging_obj.response_cost_calculator(result=response)
    reply = _to_reply(response, settings)
    splitter.finish(reply)
    return reply


def _is_transient(error: BaseException) -> bool:
    status = getattr(error, "status_code", None) or 0
    return isinstance(error, TimeoutError) or status in (408, 409, 429) or status >= 500


def _wait(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    sources = (
        getattr(error, "litellm_response_headers", None),
        getattr(getattr(error, "response", None), "headers", None),
    )
    for headers in filter(None, sources):
        with suppress(TypeError, ValueError):
            return min(max(float(headers.get("retry-after")), 0.0), _LONGEST_WAIT)
    return _back_off(state)


def _explain(
    error: Exception, endpoint: Endpoint, settings: Mapping[str, Any], attempts: int
) -> MaplFlowError:
    status = getattr(error, "status_code", None)
    said = str(error).strip().partition("\n")[0].removeprefix("litellm.")
    headers = {**(settings.get("headers") or {}), **(settings.get("extra_headers") or {})}
    for secret in (
        endpoint.api_key,
        *(str(value).removeprefix("Bearer ") for value in headers.values()),
        *(value for name, value in os.environ.items() if name.endswith("_API_KEY")),
    ):
        if secret and len(secret) >= 8:
            said = said.replace(secret, "[key]")
    model = f'The model "{endpoint.model}"'
    if status == 401:
        return AccessError(f"{model} refused the API key. Check the key. The provider said: {said}")
    if status == 404:
        return AccessError(
            f"{model} was not found. Check its name and any api_base. The provider said: {said}"
        )
    tries = f" after {attempts} attempts" if attempts > 1 else ""
    if _never_connected(error):
        # Without any user name and password in it.
        host = urlsplit(endpoint.api_base).netloc.rpartition("@")[2] if endpoint.api_base else "its provider"
        return UnreachableError(f"{model} could not connect to {host}{tries}. Check the server and api_base.")
    if isinstance(error, TimeoutError) or status == 408:
        return CallError(
            f"{model} gave no answer within {endpoint.timeout:g} s{tries}. Raise the agent's timeout."
        )
    return CallError(f"{model} failed{tries}: {said}")


def _never_connected(error: BaseException | None) -> bool:
    """litellm reports this as a status of 500, like a server that answered."""
    for _ in range(20):
        if type(error).__name__ in ("ConnectError", "ClientConnectorError", "ClientConnectorDNSError"):
            return True
        error = error and (error.__cause__ or error.__context__)
    return False


def _to_reply(response: Any, settings: Mapping[str, Any]) -> Reply:
    if not response.choices:
        raise CallError("its reply has no choices")
    choice, usage = response.choices[0], getattr(response, "usage", None)
    refusal = getattr(choice.message, "refusal", None)
    reasoning, output = split_reasoning(choice.message.content or refusal or "")
    reasoning = getattr(choice.message, "reasoning_content", None) or reasoning
    return Reply(
        output.lstrip() if reasoning else output,
        choice.finish_reason,
        sampling_settings(settings),
        reasoning=reasoning,
        tool_calls=tuple(
            tool_call(call.id, call.function.name, call.function.arguments)
            for call in choice.message.tool_calls or ()
        ),
        input_tokens=getattr(usage, "prompt_tokens", None),
        output_tokens=getattr(usage, "completion_tokens", None),
        cost=response._hidden_params.get("response_cost"),
    )
