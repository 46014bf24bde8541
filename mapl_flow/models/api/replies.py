"""What litellm hands back, as a `Reply`. Whatever is not a whole answer is refused."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mapl_flow.core.costs import quiet_litellm
from mapl_flow.core.errors import CallError
from mapl_flow.core.messages import SIGNED
from mapl_flow.core.records import Message, new_id
from mapl_flow.runtime.clients.forms.chat import add_calls
from mapl_flow.runtime.replies import Reply, sampling_settings, split_reasoning, tool_call

# Providers' ways of saying that they gave up. litellm turns each of them into "stop".
_GAVE_UP = ("error", "abort", "cancel", "timeout", "insufficient_system_resource", "malformed")
_MOST_TOKENS = 2**31
_SUM = "_async_build_complete_streaming_response"


class BrokenReplyError(CallError):
    """The provider answered, but not with a whole answer. Another attempt may."""


def to_reply(response: Any, messages: Sequence[Message], settings: Mapping[str, Any]) -> Reply:
    if not response.choices:
        raise BrokenReplyError("its reply has no choices")
    choice = response.choices[0]
    message, calls = choice.message, choice.message.tool_calls or ()
    check_ending((getattr(choice, "provider_specific_fields", None) or {}).get("native_finish_reason"))
    refusal = getattr(message, "refusal", None)
    reasoning, output = split_reasoning(message.content or refusal or "")
    reasoning = getattr(message, "reasoning_content", None) or reasoning
    if not all(getattr(getattr(call, "function", None), "name", None) for call in calls):
        raise BrokenReplyError("its reply calls a tool that has no name")
    # A model may have nothing to add to a tool's result, and some providers send that as null.
    after_tool = bool(messages) and messages[-1].get("role") == "tool"
    explained = choice.finish_reason in ("length", "content_filter") or after_tool
    if message.content is None and not (calls or refusal or reasoning or explained):
        raise BrokenReplyError("its reply has neither text nor a tool call")
    fields = getattr(message, "provider_specific_fields", None) or {}
    signed = {key: list(one) for key in SIGNED if (one := getattr(message, key, None) or fields.get(key))}
    usage = getattr(response, "usage", None)
    tokens = [getattr(usage, name, None) for name in ("prompt_tokens", "completion_tokens")]
    # litellm makes zeros of counts that are missing, and the call would pass for a free one.
    counted = any(tokens) and all(isinstance(n, int) and 0 <= n < _MOST_TOKENS for n in tokens)
    return Reply(
        output.lstrip() if reasoning else output,
        "content_filter" if refusal else choice.finish_reason,
        sampling_settings(settings),
        reasoning=reasoning,
        tool_calls=tuple(tool_call(call.id, call.function.name, call.function.arguments) for call in calls),
        _raw=signed or None,
        input_tokens=tokens[0] if counted else None,
        output_tokens=tokens[1] if counted else None,
        cost=cost_in(response) if counted else None,
    )


def cost_in(response: Any) -> float | None:
    return response._hidden_params.get("response_cost")  # type: ignore[no-any-return]  # noqa: SLF001


def joined(chunks: Sequence[Any], messages: Sequence[Message], summed: Any = None) -> Any:
    """litellm's own sum merges tool calls that share an index, and leaves out encrypted reasoning.

    That is `summed`, if it has been made already.
    """
    litellm, response = quiet_litellm(), None
    # litellm is still logging it, and a callback's thread may change it while it is copied.
    with suppress(RuntimeError):
        response = summed.model_copy(deep=True) if isinstance(summed, litellm.ModelResponse) else None
    response = response or litellm.stream_chunk_builder(chunks, messages=messages)
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices[:1]]
    calls: list[dict[str, Any]] = []
    add_calls(calls, (piece.model_dump() for delta in deltas for piece in delta.tool_calls or ()))
    for choice in response.choices[:1]:
        choice.message.tool_calls = [
            litellm.ChatCompletionMessageToolCall(
                id=one.get("id") or f"call_{new_id()[:24]}",
                function={"name": own.get("name"), "arguments": own.get("arguments") or "{}"},
            )
            for one in calls
            for own in [one.get("function", {})]
        ]
        for key in ("reasoning_items", "reasoning_details"):
            parts = [part for delta in deltas for part in getattr(delta, key, None) or ()]
            setattr(
                choice.message,
                key,
                [one for i, one in enumerate(parts) if not one.get("id") or one not in parts[:i]],
            )
    return response


@contextmanager
def summed_once(stream: Any) -> Iterator[list[Any]]:
    """Will hold litellm's sum of the stream. It would make that for the usage, and again for its logs."""
    summed: list[Any] = []

    async def once() -> Any:
        if not summed:
            summed.append(await getattr(type(stream), _SUM)(stream))
        return summed[0]

    setattr(stream, _SUM, once)
    try:
        yield summed
    finally:
        delattr(stream, _SUM)


async def until_broken(lines: AsyncIterable[Any], faults: list[BrokenReplyError]) -> AsyncIterator[Any]:
    """A stream's lines, up to a fault. It is noted and not raised, as litellm would make it another error."""
    async for line in lines:
        try:
            _check_event(line)
        except BrokenReplyError as fault:
            faults.append(fault)
            return
        yield line


def _check_event(line: Any) -> None:
    if not isinstance(line, str) or not line.startswith("data:"):
        return
    if (data := line.removeprefix("data:").strip()) in ("", "[DONE]"):
        return
    try:
        event = json.loads(data)
    except ValueError:
        raise BrokenReplyError("a line of its stream is not valid JSON") from None
    with suppress(LookupError, TypeError):
        check_ending(event["choices"][0]["finish_reason"])


def check_ending(said: str | None) -> None:
    """`said` is the finish reason in the provider's own words."""
    if said and any(word in str(said).lower() for word in _GAVE_UP):
        raise BrokenReplyError(f'it gave up on its answer, with the finish reason "{said}"')
