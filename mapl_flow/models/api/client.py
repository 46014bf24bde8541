"""Calls to API models through litellm, with a limit on concurrency, a time-out and back-off.

Every call runs on one background event loop. So one limit covers callers in any thread or loop,
and a call can be cancelled in flight.
"""

import asyncio
import base64
import inspect
import os
import random
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.errors import SettingError
from mapl_flow.core.escapes import encodable
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.core.records import Message
from mapl_flow.models.api import repeats
from mapl_flow.models.api.draws import Drawn, asks_for_tokens
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.api.errors import BROKEN_STREAM, asked_wait, explain, is_transient
from mapl_flow.models.api.offers import Offers
from mapl_flow.models.api.replies import (
    BrokenReplyError,
    check_ending,
    joined,
    summed_once,
    to_reply,
    until_broken,
)
from mapl_flow.models.model_errors import NoAccessError
from mapl_flow.models.streams import OnPiece, Piece, Splitter
from mapl_flow.runtime.replies import Reply

_LONGEST_WAIT = 60.0
_limits: dict[Hashable, asyncio.Semaphore] = {}


def litellm_arguments() -> set[str]:
    litellm = quiet_litellm()
    named = inspect.signature(litellm.completion).parameters
    not_settings = {"kwargs", "messages", "stream", "n"}
    unlisted = ("extra_body", "cache_control", "cache_control_injection_points")
    return {*named, *litellm.types.utils.all_litellm_params, *unlisted} - not_settings


def check_endpoint(endpoint: Endpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse an unknown provider or a missing key, and return the arguments that reach the server."""
    litellm = quiet_litellm()
    arguments = {"model": endpoint.model, "api_base": endpoint.api_base, "api_key": endpoint.api_key}
    try:
        _, provider, _, _ = litellm.get_llm_provider(
            **arguments, custom_llm_provider=settings.get("custom_llm_provider")
        )
    except litellm.BadRequestError as error:
        raise NoAccessError(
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
    raise NoAccessError(
        f'The model "{endpoint.model}" needs an API key. Set the environment variable {" or ".join(keys)}.'
    )


def check_temperature(endpoint: Endpoint, settings: Mapping[str, Any]) -> None:
    """Refuse a temperature that litellm would refuse at every call."""
    litellm = quiet_litellm()
    keys = (
        "temperature",
        "reasoning_effort",
        "thinking",
        "drop_params",
        "additional_drop_params",
        "base_model",
    )
    model, provider, _, _ = litellm.get_llm_provider(
        endpoint.model, settings.get("custom_llm_provider"), endpoint.api_base
    )
    try:
        given = {key: settings[key] for key in keys if key in settings}
        litellm.get_optional_params(model=model, custom_llm_provider=provider, **given)
    except litellm.UnsupportedParamsError as error:
        if "temperature" in str(error) and "allowed_openai_params" not in settings:
            raise SettingError(
                "temperature",
                f'The model "{endpoint.model}" refuses this "temperature". Leave it out.',
            ) from None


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
    arguments = _with_login_as_header({**settings, **check_endpoint(endpoint, settings)})
    arguments["messages"] = encodable(messages)
    if "tools" in arguments:
        # For some providers litellm edits the schemas, which all of an agent's calls share.
        arguments["tools"] = deepcopy(arguments["tools"])
    if template_kwargs := arguments.pop("chat_template_kwargs", None):
        arguments["extra_body"] = {**arguments.get("extra_body", {}), "chat_template_kwargs": template_kwargs}
    key = (asyncio.get_running_loop(), endpoint.model, endpoint.api_base, endpoint.max_concurrency)
    limit = _limits.setdefault(key, asyncio.Semaphore(endpoint.max_concurrency))

    # The client's own retries are off, or they would multiply with ours.
    arguments |= {"timeout": endpoint.timeout, "max_retries": 0}

    offers = Offers(endpoint, arguments)

    async def attempt(arguments: Mapping[str, Any]) -> Reply:
        async with limit, asyncio.timeout(endpoint.timeout) as deadline:
            try:
                if splitter:
                    return await _streamed(arguments, settings, splitter, deadline)
            except (quiet_litellm().BadRequestError, BrokenReplyError):
                # Some servers cannot stream, or refuse to count a stream's tokens.
                if splitter and splitter.started:
                    raise
            reply = to_reply(response := await repeats.acompletion(arguments), messages, settings)
        if asks_for_tokens(settings):
            (drawn := Drawn()).add(response)
            reply = drawn.given_to(reply)
        if splitter:
            splitter.finish(reply)
        return reply

    attempts = 1
    while True:
        try:
            reply = await attempt(offers.arguments())
        except Exception as error:
            may_repeat = not (splitter and splitter.started)
            if may_repeat and offers.withdraw(error):
                continue
            if attempts > endpoint.max_retries or not (may_repeat and is_transient(error)):
                # The provider's own error can quote the key, so it is not chained.
                raise explain(offers.cause_of(error), endpoint, settings, attempts) from None
            asked = asked_wait(error)
        else:
            offers.remember()
            return reply
        await asyncio.sleep(_back_off(attempts) if asked is None else min(asked, _LONGEST_WAIT))
        attempts += 1


def _with_login_as_header(arguments: dict[str, Any]) -> dict[str, Any]:
    """litellm's client refuses a URL that has a user and a password, as it always sends a key too."""
    url = urlsplit(arguments["api_base"] or "")
    login, _, host = url.netloc.rpartition("@")
    if not login:
        return arguments
    pair = unquote_to_bytes(login if ":" in login else f"{login}:")
    headers = {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    headers |= arguments.get("extra_headers", {})
    return {**arguments, "api_base": url._replace(netloc=host).geturl(), "extra_headers": headers}


async def _streamed(
    arguments: Mapping[str, Any], settings: Mapping[str, Any], splitter: Splitter, deadline: asyncio.Timeout
) -> Reply:
    """The time-out is on each silence, so an answer that keeps coming is not cut. Blanks are silence."""
    litellm, chunks = quiet_litellm(), []
    splitter.restart()
    stream = await litellm.acompletion(
        **{**arguments, "stream": True, "stream_options": {"include_usage": True}}
    )
    # litellm's own clients drop a line that they cannot read, and take an unknown finish reason for "stop".
    faults: list[BrokenReplyError] = []
    events = stream.completion_stream
    if isinstance(events, litellm.llms.base_llm.base_model_iterator.BaseModelResponseIterator):
        events.streaming_response = until_broken(events.streaming_response, faults)
    drawn = Drawn()
    if asks_for_tokens(settings):
        # litellm drops vLLM's own fields, and whole chunks that have no text.
        create = stream.chunk_creator

        def tapped(chunk: Any) -> Any:
            drawn.add(chunk)
            return create(chunk=chunk)

        stream.chunk_creator = tapped
    try:
        with summed_once(stream) as summed:
            async for chunk in stream:
                chunks.append(chunk)
                for choice in chunk.choices[:1]:
                    reasoning = getattr(choice.delta, "reasoning_content", None) or ""
                    text = choice.delta.content or ""
                    if (reasoning + text).strip() or choice.delta.tool_calls:
                        deadline.reschedule(asyncio.get_running_loop().time() + arguments["timeout"])
                    splitter.send(Piece(reasoning=reasoning))
                    splitter.add(text)
    except Exception:
        if not faults:
            raise
    finally:
        await stream.aclose()
    if faults:
        raise faults[0]
    # litellm ends a stream that broke off as if the model had stopped, and takes [DONE] for a finish reason.
    if not (
        stream.received_any_finish_reason if stream.uses_openai_chat_stream else stream.received_finish_reason
    ):
        raise BrokenReplyError(BROKEN_STREAM)
    check_ending(stream.received_finish_reason)
    response = joined(chunks, arguments["messages"], *summed)
    response._hidden_params["response_cost"] = stream.logging_obj.response_cost_calculator(result=response)  # noqa: SLF001
    reply = drawn.given_to(to_reply(response, arguments["messages"], settings))
    splitter.finish(reply)
    return reply


def _back_off(attempts: int) -> float:
    return random.uniform(0.25, min(1 << (attempts - 1), _LONGEST_WAIT / 2))
