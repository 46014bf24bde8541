"""Our one shape of message. An answer's `content` is its text, and all else has a key of its own."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mapl_flow.core.records import Call, Message, digest

# Reasoning that its provider has signed or encrypted, and wants back unchanged. The names are litellm's.
SIGNED = ("thinking_blocks", "reasoning_items", "reasoning_details")
REASONING = ("reasoning_content", *SIGNED)
# What the provider did on its own side, such as a web search.
PROVIDER_BLOCKS = "provider_blocks"

_MEDIA = ("image_url", "image", "file", "input_audio", "audio", "video", "media", "document")
_CALLS = ("tool_use", "function_call", "custom_tool_call", "tool_call", "invalid_tool_call")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CUT = ("max_tokens", "max_output_tokens", "model_context_window_exceeded", "model_length", "incomplete")
_FILTERED = (
    *("refusal", "safety", "recitation", "blocklist", "prohibited_content", "spii"),
    *("content_filtered", "guardrail_intervened"),
)
_ENDINGS = dict.fromkeys(_CUT, "length") | dict.fromkeys(_FILTERED, "content_filter")
# OpenAI refuses a longer id. litellm puts Gemini's signature of its thoughts into one.
LONGEST_ID = 40


def plain_ending(said: str | None) -> str | None:
    """A provider's word for an answer that was cut off or filtered, as OpenAI's."""
    return said and _ENDINGS.get(said.lower(), said)


def without_blocks(messages: Sequence[Message], *, are_items: bool = False) -> Sequence[Message]:
    """Each answer's blocks, of any provider, are moved to their keys. With none, `messages` is returned.

    OpenAI's responses give reasoning, and each search, as an item ahead of the answer. Those are joined.
    """
    if not any(_has_blocks(one) for one in messages if type(one.get("content")) is list):
        return messages
    plain: list[Message] = []
    held: list[Any] = []
    for one, following in zip(messages, [*messages[1:], {}], strict=True):
        if not (held or _has_blocks(one)):
            plain.append(one)
            continue
        content = one.get("content") or []
        blocks = [*held, *([content] if isinstance(content, str) else content)]
        own = {**one, **answer_in(blocks)}
        made = [_as_call(part) for part in blocks if isinstance(part, Mapping) and part.get("type") in _CALLS]
        if made and not own.get("tool_calls"):
            own["tool_calls"] = made
        is_silent = not (own["content"] or own.get("tool_calls"))
        goes_on = are_items and is_silent and following.get("role") == "assistant"
        held = blocks if goes_on else []
        plain += [] if goes_on else [own]
    return tuple(plain)


def _has_blocks(message: Message) -> bool:
    content = message.get("content")
    if message.get("role") != "assistant" or not isinstance(content, list):
        return False
    return any(isinstance(one, Mapping) and one.get("type") not in ("text", *_MEDIA) for one in content)


def _as_call(block: Mapping[str, Any]) -> dict[str, Any]:
    arguments: Any = next((block[key] for key in ("arguments", "args", "input") if key in block), {})
    return tool_call(block.get("call_id") or block.get("id"), block.get("name") or "", arguments)


def tool_call(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def answer_in(blocks: Sequence[Any]) -> Message:
    """The keys of the message that these blocks make, but for its tool calls."""
    said: list[Any] = []
    found: dict[str, list[Any]] = {key: [] for key in (*REASONING, PROVIDER_BLOCKS)}
    for given in blocks:
        block: Any = given if isinstance(given, Mapping) else {"type": "text", "text": str(given)}
        # LangChain's wrapper for a block that it has no form for.
        block = block.get("value", block) if block.get("type") == "non_standard" else block
        if (kind := block.get("type")) in ("text", "output_text", "refusal"):
            said.append({"type": "text", "text": block.get("text") or block.get("refusal") or ""})
        elif kind in _MEDIA:
            said.append(block)
        elif kind in _THOUGHTS:
            for key, part in _thought(block).items():
                found[key].append(part)
        elif kind not in _CALLS:
            found[PROVIDER_BLOCKS].append(block)
    is_text = all(block["type"] == "text" for block in said)
    extras: Message = {**found, "reasoning_content": "\n\n".join(filter(None, found["reasoning_content"]))}
    return {"content": _text(said) if is_text else said} | {key: one for key, one in extras.items() if one}


def _thought(block: Mapping[str, Any]) -> dict[str, Any]:
    if block["type"] == "redacted_thinking":
        return {"thinking_blocks": {"type": "redacted_thinking", "data": block.get("data")}}
    # LangChain's own form keeps a provider's keys under "extras", and Bedrock's under "reasoning_content".
    inner = (block.get(key) for key in ("extras", "reasoning_content"))
    own = {**next((one for one in inner if isinstance(one, Mapping)), {}), **block}
    keys = ("thinking", "reasoning", "text", "content", "summary")
    text = _text(next(filter(None, map(own.get, keys)), ""))
    found: dict[str, Any] = {"reasoning_content": text}
    if own.get("encrypted_content"):
        item = {"type": "reasoning", "id": own.get("id"), "encrypted_content": own["encrypted_content"]}
        found["reasoning_items"] = item | {"summary": [{"type": "summary_text", "text": text}] * bool(text)}
    elif own.get("signature"):
        found["thinking_blocks"] = {"type": "thinking", "thinking": text, "signature": own["signature"]}
    return found


def _text(parts: Any) -> str:
    if isinstance(parts, list):
        return "".join(str(part.get("text") or "") for part in parts if isinstance(part, Mapping))
    return str(parts)


def without(keys: Collection[str], messages: Sequence[Message]) -> list[Message]:
    return [{key: value for key, value in one.items() if key not in keys} for one in messages]


def signed_reasoning(call: Call) -> dict[str, Any]:
    """What an `Agent`'s provider wants back with this answer."""
    given = (call.raw or {}).get("result") if call.kind == "model" else None
    extras = (given or [{}])[0].get("additional_kwargs") or {}
    return {key: extras[key] for key in SIGNED if extras.get(key)}


def for_training(messages: Sequence[Message]) -> list[Message]:
    """Without what only the provider that answered can read. Chat templates drop a "developer" message."""
    ready = without((*SIGNED, PROVIDER_BLOCKS), messages)
    for one in ready:
        if one["role"] == "developer":
            one["role"] = "system"
        if "tool_call_id" in one:
            one["tool_call_id"] = _short(one["tool_call_id"])
        if calls := one.get("tool_calls"):
            one["tool_calls"] = [
                made | {"id": _short(made["id"])} if "id" in made else made for made in calls
            ]
    return ready


def _short(given: Any) -> Any:
    return f"call_{digest(given)[:24]}" if isinstance(given, str) and len(given) > LONGEST_ID else given
