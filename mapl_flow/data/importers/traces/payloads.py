"""Whole requests and responses, as providers and LangChain shape them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from mapl_flow.data.importers.traces.attributes import (
    CUT_OFF,
    UNKNOWN_FORM,
    UnreadableError,
    count,
    decoded,
    first,
    label,
    loose_mapping,
    mapping,
    sequence,
)
from mapl_flow.data.importers.traces.messages import joined, lists_calls, messages_of, unwrapped
from mapl_flow.data.importers.traces.readings import Exchange, merged
from mapl_flow.data.importers.traces.tool_calls import tools_of
from mapl_flow.data.readers.json_values import as_text
from mapl_flow.runtime.replies import logged_settings

_SETTING_NAMES = {
    "max_output_tokens": "max_tokens",
    "maxOutputTokens": "max_tokens",
    "stop_sequences": "stop",
}
_PAYLOAD = re.compile(r'\[*{\s*"(role|content|parts|messages|model|id|choices|generations|lc)"')
# OpenLIT logs a prompt as one text, and Agno each of its messages as a `repr`.
_SPEAKER = re.compile(r"(?:^|\n)(system|developer|user|assistant|tool): ")
_REPR = re.compile(r"role='\w+' content=")
_FINISH_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")


def settings_of(raw: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"reasoning_effort": loose_mapping(raw.get("reasoning")).get("effort")}
    for key, value in raw.items():
        # Instruments write these for a setting that was not given.
        if (value := decoded(value)) not in (None, [], "", "None", "null", "NOT_GIVEN", {"arrayValue": {}}):
            settings[_SETTING_NAMES.get(key, key)] = value
    settings = {key: _as_number(key, value) for key, value in logged_settings(settings).items()}
    return {key: value for key, value in settings.items() if (key, value) != ("max_tokens", -1)}


def _as_number(key: str, value: Any) -> Any:
    """Langfuse keeps some numbers as text."""
    if key == "stop" or not isinstance(value, str) or not value.lstrip("-").replace(".", "", 1).isdecimal():
        return value
    return float(value) if "." in value else int(value)


def request_of(value: Any, rest: Mapping[str, Any] | None = None) -> Exchange:
    """From a request's body, a list of messages, or the text of a prompt.

    `rest` may have parts of a Responses API request that were logged apart from it.
    """
    value = _whole(value)
    if isinstance(value, str) and _SPEAKER.match(value):
        _, *parts = _SPEAKER.split(value)
        turns = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
        return Exchange(tuple(messages_of(turns)), is_transcript=True)
    if not isinstance(value, dict) or "role" in value:
        value = {"messages": value}
    # A decorator logs the arguments of the function that it wraps.
    body = value | loose_mapping(value.get("kwargs")) | mapping(value.get("config"))
    keys = ("messages", "contents", "input", "prompt", "prompts")
    if (items := first(body, *keys)) is None and len(arguments := sequence(body.get("args"))) == 1:
        items = arguments[0]
    items = [] if items is None else items if isinstance(items, list) else [items]
    if len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    if (body and not items and not body.keys() & {*keys, "model"}) or any(
        isinstance(i, str) and _REPR.match(i) for i in items
    ):
        raise UnreadableError(UNKNOWN_FORM)
    # Langfuse's LangChain handler lists each tool's schema as one more message.
    schemas = [item["content"] for item in items if _is_schema(item)]
    messages = messages_of([item for item in items if not _is_schema(item)], "user")
    apart = (rest or {}).get("instructions")
    if not isinstance(apart, str) or any(message["content"] == apart for message in messages[:1]):
        apart = None
    if system := first(body, "system_instruction", "system", "instructions") or apart:
        content = system.get("parts") if isinstance(system, dict) else system
        messages = messages and [*messages_of([{"content": content}], "system"), *messages]
    return Exchange(
        tuple(messages),
        tools=tools_of(body.get("tools") or body.get("functions") or schemas),
        settings=settings_of(body),
        model=label(body.get("model")),
        is_partial=bool(first({**(rest or {}), **body}, "previous_response_id")) or None,
    )


def _whole(value: Any) -> Any:
    """A payload that a length limit cut off would otherwise pass for plain text."""
    value = decoded(value)
    if isinstance(value, str) and _PAYLOAD.match(value):
        raise UnreadableError(CUT_OFF)
    return value


def _is_schema(item: Any) -> bool:
    if not isinstance(item, dict) or item.get("role") != "tool" or item.get("tool_call_id"):
        return False
    content = item.get("content")
    return isinstance(content, dict) and ("function" in content or "input_schema" in content)


def response_of(value: Any) -> Exchange:
    """From a response's body, a message, a list of one turn's items, or the text of an answer."""
    body = _whole(value)
    if (
        isinstance(body, list)
        and body
        and all(isinstance(i, dict) and {"role", "type"} & i.keys() for i in body)
    ):
        return answer_of(body)
    if lists_calls(body):
        return answer_of([{"content": body}])
    if not isinstance(body, dict):
        return answer_of([] if value in (None, "") else [as_text(value)])
    if "generations" in body:
        generation = sequence(body["generations"])[0]
        generation = mapping(generation[0] if isinstance(generation, list) else generation)
        message = {"content": generation.get("text")} | unwrapped(generation.get("message"))
        items = [mapping(generation.get("generation_info")) | message]
        body = mapping(body.get("llm_output")) | {"usage_metadata": message.get("usage_metadata")}
    elif (choices := first(body, "choices", "candidates")) and not _is_of_texts(choices):
        items = [_choice(mapping(sequence(choices)[0]))]
    elif isinstance(body.get("output"), list) and {"object", "status"} & body.keys():
        reason = mapping(body.get("incomplete_details")).get("reason") or body.get("status")
        return merged(
            Exchange, [Exchange(finish_reason=label(reason)), answer_of(body["output"]), _usage(body)]
        )
    elif body.keys() == {"messages"} and all(
        map(_is_message, map(loose_mapping, sequence(body["messages"])))
    ):
        items = body["messages"]
    elif _is_message(body) or _is_message(loose_mapping(body.get("message"))) or _is_gemini(body):
        items = [_choice(body)]
    else:
        return answer_of([value if isinstance(value, str) else as_text(body)])
    return merged(Exchange, [answer_of(items), _usage(body)])


def _is_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) and item[:1] != "{" for item in value)


def _is_message(body: dict[str, Any]) -> bool:
    """A structured answer may have a "role" of its own, as a person's record does."""
    says = {"content", "contents", "parts", "refusal", "function_call"} & body.keys()
    return bool(
        ("role" in body and says)
        or {"tool_calls", "kwargs", "additional_kwargs", *_FINISH_KEYS} & body.keys()
    )


def _is_gemini(body: dict[str, Any]) -> bool:
    return isinstance(body.get("content"), dict) and "parts" in body["content"]


def _choice(raw: dict[str, Any]) -> dict[str, Any]:
    if _is_gemini(raw):
        return {**raw, "content": None, **raw["content"]}
    return {"content": raw["text"], **raw} if "text" in raw and "message" not in raw else raw


def _usage(body: dict[str, Any]) -> Exchange:
    usage = mapping(first(body, "usage", "usage_metadata", "token_usage"))
    return Exchange(
        model=label(first(body, "model", "model_version", "model_name")),
        input_tokens=count(first(usage, "input_tokens", "prompt_tokens", "prompt_token_count")),
        output_tokens=count(first(usage, "output_tokens", "completion_tokens", "candidates_token_count")),
    )


def answer_of(items: Sequence[Any], choices: Any = None) -> Exchange:
    """Several messages are the items of one answer, or else choices, of which the first is taken."""
    raws = [unwrapped({"content": item} if isinstance(item, str) else item) for item in items]
    reasons = [first(mapping(raw.get("response_metadata")) | raw, *_FINISH_KEYS) for raw in raws]
    messages = messages_of(raws, "assistant")
    if (count(choices) or 1) > 1 or (len(messages) > 1 and all(reasons)):
        messages, reasons = messages_of(raws[:1], "assistant"), reasons[:1]
    elif _are_tokens(texts := [raw.get("content") for raw in raws]):
        messages = messages_of([{"content": "".join(map(str, texts))}], "assistant")
    own = [message for message in messages if message["role"] == "assistant"]
    exchange = Exchange(finish_reason=label(next(filter(None, reversed(reasons)), None)))
    return replace(exchange, answer=reduce(joined, own)) if own else exchange


def _are_tokens(texts: list[Any]) -> bool:
    """BeeAI logs each piece of a stream as a message."""
    are_texts = len(texts) > 1 and all(isinstance(text, str) for text in texts)
    return are_texts and (len(texts) > 3 or any(text.startswith(" ") for text in texts))
