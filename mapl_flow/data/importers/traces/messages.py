"""Messages in OpenAI's form, from those of the conventions, of LangChain and of the providers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mapl_flow.core.records import Message
from mapl_flow.data.importers.traces.attributes import (
    UnreadableError,
    call_label,
    first,
    label,
    mapping,
    sequence,
)
from mapl_flow.data.importers.traces.tool_calls import call_in_repr, call_of
from mapl_flow.data.readers.json_values import as_text

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("ai", "model", "chatbot", "tool-call"), "assistant"),
    # smolagents logs "tool-call" and "tool-response", and sends them as the assistant's and the user's.
    **dict.fromkeys(("human", "tool-response"), "user"),
    "function": "tool",
}
_TEXTS = ("text", "input_text", "output_text", "summary_text", "refusal")
_THOUGHTS = ("reasoning", "thinking", "redacted_thinking", "reasoningContent")
_CALLS = ("tool_call", "tool_use", "function_call", "functionCall", "toolUse", "tool-call")
_RESULTS = (
    *("tool_call_response", "tool_result", "function_call_output"),
    *("function_response", "functionResponse", "toolResult", "tool-result"),
)
_MEDIA = (
    "image",
    "image_url",
    "input_image",
    "input_audio",
    "file",
    "document",
    "uri",
    "blob",
    "inline_data",
)
_PARTS = (*_CALLS, *_RESULTS, *_THOUGHTS, *_MEDIA, *_TEXTS)


@dataclass
class _Sorted:
    """A message's parts, by what they are."""

    content: list[dict[str, Any]] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def messages_of(items: Iterable[Any], role: str | None = None) -> list[Message]:
    """`role` is for items that name none. A message keeps its reasoning, as `reasoning_content`."""
    messages: list[Message] = []
    for item in items:
        raw = unwrapped({"role": role or "user", "content": item} if isinstance(item, str) else item)
        for message in _converted(raw, role):
            # One turn of the Responses API is several items, and OpenAI's chat form refuses them apart.
            if (
                messages
                and messages[-1]["role"] == message["role"] == "assistant"
                and (not message["content"] or not messages[-1]["content"] or raw.get("role") == "tool-call")
            ):
                message = joined(messages.pop(), message)
            messages.append(message)
    return messages


def unwrapped(item: Any) -> dict[str, Any]:
    """A message's own fields, without what LangChain or OpenInference put around them."""
    raw = mapping(item)
    if isinstance(raw.get("kwargs"), dict):
        kind = str(raw["id"][-1]).partition("Message")[0] if isinstance(raw.get("id"), list) else None
        return {"type": kind, **raw["kwargs"]}
    inner = first(raw, "message", "data")
    return raw | inner if isinstance(inner, dict) and "content" not in raw else raw


def joined(earlier: Message, later: Message) -> Message:
    message = earlier | later
    for key in ("content", "reasoning_content", "tool_calls"):
        one, other = earlier.get(key), later.get(key)
        if one and other:
            message[key] = (
                f"{one}\n{other}"
                if isinstance(one, str) and isinstance(other, str)
                else [*_listed(one), *_listed(other)]
            )
        elif one:
            message[key] = one
    return message


def _listed(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def text_in(message: Message) -> str:
    texts = (part.get("text") for part in _listed(message["content"]))
    return "\n".join(text for text in texts if isinstance(text, str))


def _converted(raw: dict[str, Any], default_role: str | None) -> list[Message]:
    if "role" not in raw and raw.get("type") in (*_CALLS, *_RESULTS, *_THOUGHTS):
        raw = {"role": "assistant", "parts": [raw]}
    named = raw.get("role") or (raw.get("type") if raw.get("type") != "message" else None) or default_role
    if not (role := _ROLES.get(str(named).lower().removeprefix("messagerole.").removesuffix("messagechunk"))):
        raise UnreadableError(f'have the unknown role "{named!s:.20}"')
    content = first(raw, "parts", "contents", "content", "refusal", "text")
    if lists_calls(content) and not raw.get("tool_call_id"):
        role, content, raw = "assistant", None, raw | {"tool_calls": content}
    if isinstance(content, str) and raw.get("contents") is None and "parts" in raw:
        content = sequence(content)
    parts = _sorted(content, strict=role == "tool", is_answer=role == "assistant" and "parts" not in raw)
    if role == "tool" and not parts.results:
        return [_result(raw, content if parts.content or parts.calls else "")]

    extra = mapping(raw.get("additional_kwargs"))
    listed = sequence(raw.get("tool_calls")) + sequence(raw.get("invalid_tool_calls"))
    calls = [call_of(call) for call in listed or sequence(extra.get("tool_calls"))] or parts.calls
    if older := raw.get("function_call") or extra.get("function_call"):
        calls = calls or [call_of(older)]
    if name := raw.get("function_call_name"):
        calls = calls or [call_of({"name": name, "arguments": raw.get("function_call_arguments_json")})]

    message: Message = {"role": "user" if role == "tool" else role, "content": _content(parts.content, role)}
    if calls:
        message["tool_calls"] = calls
    if name := label(raw.get("name")):
        message["name"] = name
    if thought := "\n".join(filter(None, parts.thoughts)) or first(extra | raw, "reasoning_content"):
        message["reasoning_content"] = as_text(thought)
    return parts.results + ([message] if message["content"] or calls or not parts.results else [])


def lists_calls(content: Any) -> bool:
    """Koog and Vercel's SDK log a model's tool calls as its content."""
    items = content if isinstance(content, list) and content else [None]
    return all(
        isinstance(item, dict)
        and (
            {"id", "type", "function"} == item.keys()
            or ({"toolCallId", "toolName"} < item.keys() and "type" not in item)
        )
        for item in items
    )


def _sorted(content: Any, *, strict: bool = False, is_answer: bool = False) -> _Sorted:
    """Content with no known part is JSON that the exporter parsed, and becomes text again.

    A tool may return any JSON, so with `strict` one unknown part is enough.
    """
    parts = _Sorted()
    items = content if isinstance(content, list) else [content]
    items = [item.get("message_content", item) if isinstance(item, dict) else item for item in items]
    kinds = [_kind(item) for item in items]
    is_data = not isinstance(content, list) or (
        len(items) > 1 and all(isinstance(item, str) for item in items) and is_answer
    )
    if is_data or not (all if strict else any)(kinds):
        items, kinds = ([], []) if content in (None, "", []) else ([as_text(content)], ["text"])
    for item, kind in zip(items, kinds, strict=True):
        part: dict[str, Any] = {"text": item} if isinstance(item, str) else mapping(item)
        inner = part[kind] if kind and isinstance(part.get(kind), dict) else part
        text = as_text(first(part, "text", "content", "thinking", "reasoning", "refusal"))
        if kind in _CALLS:
            parts.calls.append(call_of(inner))
        elif kind in _RESULTS:
            result = first(inner, "response", "result", "content", "output")
            is_typed = (
                kind == "tool-result" and isinstance(result, dict) and result.keys() == {"type", "value"}
            )
            parts.results.append(_result(inner, result["value"] if is_typed else result))
        elif kind in _THOUGHTS or part.get("thought"):
            summary = [*sequence(part.get("summary")), *filter(None, [inner.get("reasoningText")])]
            parts.thoughts += [as_text(one["text"]) for one in summary] or [text]
        elif kind not in _TEXTS:
            parts.content.append(_medium(part))
        elif call := call_in_repr(text):
            parts.calls.append(call)
        else:
            parts.content.append({"type": "text", "text": text})
    return parts


def _kind(part: Any) -> str | None:
    """Gemini's and Bedrock's parts have no type, and are told by their keys."""
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    if "type" in part:
        return part["type"] if part["type"] in _PARTS else None
    keys = [key for key, value in part.items() if value is not None and not key.startswith("thought")]
    return keys[0] if len(keys) == 1 and keys[0] in _PARTS else None


def _content(parts: list[dict[str, Any]], role: str) -> str | list[dict[str, Any]]:
    if any(part.get("type") != "text" for part in parts):
        return parts
    # An answer is split wherever it cites a source or a stream paused.
    return ("" if role == "assistant" else "\n").join(part["text"] for part in parts)


def _medium(part: dict[str, Any]) -> dict[str, Any]:
    """An image in OpenAI's form. Any other part is kept as it was logged."""
    inner = first(part, "image", "image_url", "source", "inline_data") or part
    inner = inner.get("image", inner) if isinstance(inner, dict) else {"url": inner}
    kind, data = str(first(inner, "mime_type", "media_type")), first(inner, "data", "content")
    if "image" not in f"{part.get('type')} {part.get('modality')} {kind}" or isinstance(
        part.get("image_url"), dict
    ):
        return part
    url = first(inner, "url", "uri") or (data and f"data:{kind};base64,{data}")
    return {"type": "image_url", "image_url": {"url": url}} if url else part


def _result(raw: dict[str, Any], content: Any) -> Message:
    call_id = call_label(
        first(raw, "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "call_id", "id")
    )
    message = {"role": "tool", "content": result_text(content), "tool_call_id": call_id}
    return message if call_id else message | {"name": label(raw.get("name"))}


def result_text(content: Any) -> str:
    """What a tool returned: the text of its text parts, or else its JSON."""
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        parts = [part.get("message_content", part) for part in content]
        if all(_kind(part) in _TEXTS for part in parts):
            return str(_content(_sorted(parts).content, "tool"))
    return as_text(content)
