"""A model's reply, whether it came from a provider or from the engine, and messages in OpenAI's form."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    convert_to_openai_messages,
)
from langchain_core.messages.ai import UsageMetadata
from langchain_core.output_parsers.openai_tools import make_invalid_tool_call, parse_tool_call
from langchain_core.outputs import ChatGeneration
from pydantic import BaseModel, Field, InstanceOf, PydanticUserError

from mapl_flow.core.messages import REASONING, answer_in, plain_ending, without_blocks
from mapl_flow.core.messages import tool_call as tool_call
from mapl_flow.core.records import Message

_REASONING = re.compile(r"\s*<think>(.*?)(?:</think>|\Z)(.*)", re.DOTALL)
_PLAIN_ROLES: dict[type, str] = {SystemMessage: "system", HumanMessage: "user", AIMessage: "assistant"}
_NO_FORM = (ValueError, TypeError, KeyError)
_KEPT = "mapl_flow_kept"


@dataclass(frozen=True)
class Reply:
    """The fields of a `Call` that are known when it ends."""

    output: str
    finish_reason: str | None
    settings: Mapping[str, Any] = field(default_factory=dict)
    version: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[dict[str, Any], ...] = ()
    prompt_ids: tuple[int, ...] | None = None
    completion_ids: tuple[int, ...] | None = None
    logprobs: tuple[float, ...] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    seed: int | None = None
    model: str | None = None
    # Its signed reasoning, for its message. A call's own `_raw` has that message.
    _raw: Mapping[str, Any] | None = field(default=None, repr=False)

    @property
    def signed(self) -> dict[str, Any]:
        return dict(self._raw or {})


class ReplyGeneration(ChatGeneration):
    """Carries the reply to the recorder. Token ids on the message would fill the user's checkpoints."""

    reply: InstanceOf[Reply] = Field(exclude=True, repr=False)


def split_reasoning(text: str) -> tuple[str | None, str]:
    """The reasoning and the answer. Reasoning that was cut off leaves an empty answer."""
    match = _REASONING.fullmatch(text)
    return (match[1].strip(), match[2].lstrip()) if match else (None, text)


def to_openai(messages: Sequence[BaseMessage], *, to_send: bool = False) -> list[Message]:
    """A block that OpenAI has no form for, such as a video, stays as it is, or raises if it is `to_send`."""
    converted: list[Message] = []
    for message in messages:
        role, own = _PLAIN_ROLES.get(type(message)), message.__dict__
        extras = own["name"] or own.get("tool_calls") or any(own["additional_kwargs"].values())
        # LangChain's converter takes ten times as long, for each message of each prompt.
        if role and not extras and type(own["content"]) is str:
            converted.append({"role": role, "content": own["content"]})
            continue
        is_strict = to_send or isinstance(own["content"], str)
        parts = convert_to_openai_messages([message]) if is_strict else _keeping_blocks(message)
        if isinstance(message, AIMessage):
            parts[0] |= _reasoning_of(message)
        converted += without_blocks(parts)
    return converted


def _reasoning_of(message: BaseMessage) -> Message:
    extras, content = message.additional_kwargs, message.content
    # ChatOpenAI's older form of message has a block here, and some servers' has text.
    apart = [one] if isinstance(one := extras.get("reasoning"), dict) else []
    found = answer_in([*apart, *content] if isinstance(content, list) else apart)
    found |= {"reasoning_content": one} if one and isinstance(one, str) else {}
    return {key: value for key in REASONING if (value := extras.get(key) or found.get(key))}


def _keeping_blocks(message: BaseMessage) -> list[Message]:
    try:
        converted = convert_to_openai_messages([message])
    except _NO_FORM:
        # LangChain passes on a block of a type that it does not know.
        blocks = [one if _has_form(message, one) else {"type": _KEPT, _KEPT: one} for one in message.content]
        converted = convert_to_openai_messages([message.model_copy(update={"content": blocks})])
    for one in converted:
        if isinstance(one["content"], list):
            one["content"] = [_bytes_as_base64(block.get(_KEPT, block)) for block in one["content"]]
    return converted


def _has_form(message: BaseMessage, block: Any) -> bool:
    try:
        convert_to_openai_messages([message.model_copy(update={"content": [block]})])
    except _NO_FORM:
        return False
    return True


def _bytes_as_base64(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _bytes_as_base64(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_bytes_as_base64(item) for item in value]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def json_object(text: str) -> dict[str, Any] | None:
    """The object that a text is, perhaps inside a code fence."""
    try:
        value = json.loads(text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def forced_tool(tools: Sequence[Mapping[str, Any]], choice: Any) -> str | None:
    """The one tool that a model was told to call, which is how structured output is often asked for."""
    if isinstance(choice, Mapping):
        if name := choice.get("function", choice).get("name"):
            return str(name)
        choice = choice.get("type")
    if len(tools) == 1 and choice not in (None, "auto", "none"):
        return str(tools[0].get("function", tools[0]).get("name"))
    return None


def to_generation(reply: Reply, model: str) -> ReplyGeneration:
    valid, invalid = [], []
    for call in reply.tool_calls:
        try:
            parsed = parse_tool_call(call, return_id=True)
            if not parsed or not isinstance(parsed["args"], dict):
                raise ValueError("The arguments must be a JSON object.")
            valid.append(parsed)
        except ValueError as error:
            invalid.append(make_invalid_tool_call(call, str(error)))
    usage = None
    if reply.input_tokens is not None and reply.output_tokens is not None:
        total = reply.input_tokens + reply.output_tokens
        usage = UsageMetadata(
            input_tokens=reply.input_tokens, output_tokens=reply.output_tokens, total_tokens=total
        )
    message = AIMessage(
        reply.output,
        tool_calls=valid,
        invalid_tool_calls=invalid,
        usage_metadata=usage,
        additional_kwargs=reply.signed | ({"reasoning_content": reply.reasoning} if reply.reasoning else {}),
        response_metadata={"finish_reason": reply.finish_reason, "model_name": model},
    )
    return ReplyGeneration(message=message, reply=reply)


def from_generation(generation: ChatGeneration) -> Reply:
    """The reply of any LangChain chat model. Only an `Agent`'s has token ids."""
    if isinstance(reply := getattr(generation, "reply", None), Reply):
        return reply
    message = generation.message
    usage = getattr(message, "usage_metadata", None) or {}
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    reasoning, output = split_reasoning(str(message.text))
    return Reply(
        output,
        _finish_reason(message.response_metadata, has_calls=bool(calls)),
        reasoning=_reasoning_of(message).get("reasoning_content") or reasoning,
        tool_calls=tuple(tool_call(call["id"], call["name"], call["args"]) for call in calls),
        input_tokens=usage.get("input_tokens"),
        output_tokens=usage.get("output_tokens"),
    )


def _finish_reason(metadata: Mapping[str, Any], *, has_calls: bool) -> str | None:
    if metadata.get("normalized_finish_reason") == "refusal":
        return "content_filter"
    keys = ("finish_reason", "stop_reason", "done_reason", "stopReason", "status")
    reason = next(filter(None, map(metadata.get, keys)), None)
    # OpenAI's responses have a status in place of a reason.
    if reason == "completed":
        return "tool_calls" if has_calls else "stop"
    return ending_of_incomplete(metadata) if reason == "incomplete" else reason and plain_ending(str(reason))


def ending_of_incomplete(response: Mapping[str, Any]) -> str:
    reason = (response.get("incomplete_details") or {}).get("reason")
    return "content_filter" if reason == "content_filter" else "length"


# A setting of one call to a local model. engine/number_lists.py says what it can be.
NUMBER_LIST = "number_list"
# The settings that are stored. Others may hold secrets, so this is a list of what to keep.
_SAMPLING = (
    NUMBER_LIST,
    *("temperature", "max_tokens", "max_completion_tokens", "top_p", "top_k", "stop", "seed"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "tool_choice", "chat_template_kwargs"),
)
_FORMAT_KEYS = ("response_format", "output_format", "response_json_schema", "response_schema", "format")


def sampling_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _SAMPLING if settings.get(key) not in (None, {})}


def logged_settings(request: Mapping[str, Any]) -> dict[str, Any]:
    form = response_format(request)
    return sampling_settings(request) | ({"response_format": form} if form else {})


def response_format(request: Mapping[str, Any]) -> dict[str, Any] | None:
    """The form of answer as JSON in OpenAI's chat form, from that of OpenAI, Anthropic, Gemini or Ollama."""
    holders = (request.get(key) for key in ("text", "output_config"))
    forms = [one.get("format") for one in holders if isinstance(one, Mapping)]
    form = next(filter(None, [*map(request.get, _FORMAT_KEYS), *forms]), None)
    if isinstance(form, type) and issubclass(form, BaseModel):
        form = _format_of(form)
    if not isinstance(form, Mapping) or form.get("type") == "text":
        return None
    if "json_schema" not in form and form.get("type") != "json_object":
        named = {key: form[key] for key in form if key != "type"} if "schema" in form else {"schema": form}
        form = {"type": "json_schema", "json_schema": {"name": "answer", **named}}
    return dict(json.loads(json.dumps(form, default=str)))


@lru_cache(maxsize=128)
def _format_of(kind: type[BaseModel]) -> dict[str, Any] | None:
    """OpenAI's SDK and litellm send a class as a strict schema."""
    from openai import pydantic_function_tool

    # The client that is given a class with no schema says so itself.
    with suppress(PydanticUserError, TypeError, ValueError):
        schema = pydantic_function_tool(kind)["function"]["parameters"]
        return {"name": re.sub(r"[^\w-]", "_", kind.__name__), "schema": schema, "strict": True}
    return None
