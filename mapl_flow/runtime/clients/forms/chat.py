"""OpenAI's chat completions, which litellm speaks too."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mapl_flow.core.messages import PROVIDER_BLOCKS, REASONING, plain_ending, without, without_blocks
from mapl_flow.core.records import Message
from mapl_flow.runtime.clients.forms.form import Cut, Json, given, text_of
from mapl_flow.runtime.replies import Reply, json_object, split_reasoning, tool_call

NAME = "chat"
PROMPT: tuple[str, ...] = ("messages",)
# A stream may repeat these, where other text goes on.
_WHOLE = ("role", "id", "type", "finish_reason")


def question(request: Json) -> Json:
    functions = [{"type": "function", "function": one} for one in request.get("functions") or ()]
    messages = list(without_blocks(list(map(_message, request["messages"]))))
    return {**request, "messages": messages, "tools": request.get("tools") or functions}


def _message(message: Json) -> Message:
    own = {key: message.get(key) for key in ("role", "name", "tool_call_id")}
    own |= {key: message[key] for key in REASONING if message.get(key)}
    return given({**own, "content": message.get("content") or "", "tool_calls": _calls(message) or None})


def _calls(message: Json) -> list[Json]:
    made = [{"function": old}] if (old := message.get("function_call")) else message.get("tool_calls") or ()
    parts = ((one.get("id"), one.get("function") or one["custom"]) for one in made)
    return [tool_call(key, of.get("name", ""), of.get("arguments", of.get("input", ""))) for key, of in parts]


def request_for(messages: Sequence[Message]) -> Json:
    return {"messages": without((*REASONING, PROVIDER_BLOCKS), messages)}


def reply(body: Json) -> Reply:
    choice, usage = (body["choices"] or [{}])[0], body.get("usage") or {}
    message = choice.get("message") or {}
    reasoning, output = split_reasoning(text_of(message.get("content") or message.get("refusal")))
    # litellm makes zeros of counts that are missing.
    tokens = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return Reply(
        output,
        plain_ending(choice.get("finish_reason")),
        reasoning=message.get("reasoning_content") or message.get("reasoning") or reasoning,
        tool_calls=tuple(_calls(message)),
        input_tokens=tokens[0] if any(tokens) else None,
        output_tokens=tokens[1] if any(tokens) else None,
    )


def body(reply: Reply, model: str, key: str) -> Json:
    message: Json = {"role": "assistant", "content": reply.output}
    if reply.tool_calls:
        message |= {"content": reply.output or None, "tool_calls": list(reply.tool_calls)}
    ending = "length" if reply.finish_reason == "length" else "tool_calls" if reply.tool_calls else "stop"
    read, written = reply.input_tokens or 0, reply.output_tokens or 0
    return {
        "id": f"chatcmpl-{key}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": ending}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def joined(events: Sequence[Json]) -> Json:
    whole: Json = {}
    parts: Json = {"choices": []}
    for event in events:
        whole |= {key: value for key, value in event.items() if value}
        _add(parts, {"choices": event.get("choices")})
    for choice in parts["choices"]:
        choice["message"] = choice.pop("delta", {})
    return whole | parts | {"object": "chat.completion"}


def _add(whole: Json, part: Json) -> None:
    for key, value in given(part).items():
        if isinstance(value, dict):
            _add(whole.setdefault(key, {}), value)
        elif key == "tool_calls":
            add_calls(whole.setdefault(key, []), value)
        elif isinstance(value, list):
            for item in value:
                _add_item(whole.setdefault(key, []), item)
        elif isinstance(value, str) and key not in _WHOLE:
            whole[key] = whole.get(key, "") + value
        elif value != "":
            whole[key] = value


def add_calls(calls: list[Json], pieces: Iterable[Json]) -> None:
    """Some providers give every tool call of a stream the same index, or none."""
    for piece in pieces:
        index, key = piece.get("index"), piece.get("id")
        own = (one for one in reversed(calls) if index in (None, one.get("index")))
        same = next((one for one in calls if key and (one.get("id"), one.get("index")) == (key, index)), None)
        call = same or next(own, None)
        function, so_far = given(piece.get("function") or {}), (call or {}).get("function", {})
        is_whole = json_object(so_far.get("arguments", "")) is not None if function.get("name") else False
        is_other = (key and call and call.get("id") not in (None, key)) or (
            is_whole and function.get("arguments")
        )
        if call is None or (function.get("name") and is_other):
            calls.append(call := {})
        elif function.get("name") == so_far.get("name"):
            function.pop("name", None)
        # Some give each piece an id of its own.
        _add(call, {**piece, "id": call.get("id") or key, "function": function or None})


def _add_item(items: list[Any], item: Any) -> None:
    if not isinstance(item, dict) or item.get("index") is None:
        items.append(item)
        return
    if not (same := [one for one in items if one.get("index") == item["index"]]):
        items += (same := [{}])
    _add(same[0], item)


def text_in(event: Json) -> str | None:
    text = ((event.get("choices") or [{}])[0].get("delta") or {}).get("content")
    return text if isinstance(text, str) else None


def events(body: Json, request: Json, cut: Cut) -> Iterator[Json]:
    head = {**body, "object": "chat.completion.chunk", "usage": None}
    for index, choice in enumerate(body["choices"]):
        rest = given(choice["message"])
        deltas: list[Json] = [{"content": piece} for piece in cut(text_of(rest.pop("content", "")))]
        if made := rest.pop("tool_calls", None):
            deltas.append({"tool_calls": [{**one, "index": i} for i, one in enumerate(made)]})
        deltas[:1] = [{"role": "assistant", **rest, **(deltas[0] if deltas else {})}]
        for delta in deltas:
            yield {**head, "choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        if choice.get("finish_reason"):
            ending = {key: value for key, value in choice.items() if key != "message"}
            yield {**head, "choices": [{**ending, "index": index, "delta": {}}]}
    if body.get("usage") and (request.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": body["usage"]}
