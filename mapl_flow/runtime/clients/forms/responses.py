"""OpenAI's responses."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from mapl_flow.core.messages import PROVIDER_BLOCKS, answer_in, without_blocks
from mapl_flow.core.records import Message
from mapl_flow.runtime.clients.forms.form import Cut, Json, as_function, given, text_of
from mapl_flow.runtime.replies import Reply, ending_of_incomplete, tool_call

NAME = "responses"
PROMPT: tuple[str, ...] = ("instructions", "input")
_ENDED = ("completed", "incomplete", "failed")
_CALLS = ("function_call", "custom_tool_call")
# How an item starts in a stream.
_EMPTY: dict[str, Json] = {
    "message": {"content": []},
    "function_call": {"arguments": ""},
    "reasoning": {"summary": []},
}


def question(request: Json) -> Json:
    items = request.get("input") or []
    messages: list[Message] = []
    if instructions := request.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        add_item(messages, item)
    form = dict((request.get("text") or {}).get("format") or {})
    kind = form.pop("type", "text")
    return {
        **request,
        "messages": list(without_blocks(messages, are_items=True)),
        "tools": [as_function(tool, "parameters") for tool in request.get("tools") or ()],
        "max_tokens": request.get("max_output_tokens"),
        "reasoning_effort": (request.get("reasoning") or {}).get("effort"),
        "response_format": None if kind == "text" else given({"type": kind, "json_schema": form or None}),
    }


def add_item(messages: list[Message], item: Json) -> None:
    kind = item.get("type") or "message"
    if kind == "message" and "role" in item:
        messages.append({"role": item["role"], "content": _content(item["content"])})
    elif kind.removesuffix("_output") in _CALLS and kind not in _CALLS:
        messages.append(
            {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])}
        )
    elif kind in _CALLS:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        messages[-1] = {**messages[-1], "tool_calls": [*(messages[-1].get("tool_calls") or ()), _call(item)]}
    elif kind == "reasoning" and messages and messages[-1]["role"] == "assistant":
        # Between an answer's text and its tool calls.
        own = messages[-1]["content"] or []
        messages[-1] = {**messages[-1], "content": [*([own] if isinstance(own, str) else own), given(item)]}
    else:
        messages.append(
            {"role": "user" if kind.endswith("_output") else "assistant", "content": [given(item)]}
        )


def _content(parts: Any) -> Any:
    if isinstance(parts, str):
        return parts
    if all("text" in part or "refusal" in part for part in parts):
        return "".join(part.get("text") or part.get("refusal") or "" for part in parts)
    return list(map(_part, parts))


def _part(part: Json) -> Json:
    if part.get("image_url"):
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return {"type": "text", "text": part["text"]} if "text" in part else part


def _call(item: Json) -> Json:
    return tool_call(item["call_id"], item["name"], item.get("arguments", item.get("input", "")))


def _item(made: Json) -> Json:
    return {"type": "function_call", "call_id": made["id"], **made["function"]}


def request_for(messages: Sequence[Message]) -> Json:
    items: list[Json] = []
    for one in messages:
        content = one["content"] if isinstance(one["content"], str) else list(map(_sent, one["content"]))
        items += one.get(PROVIDER_BLOCKS, ())
        if one["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": one["tool_call_id"], "output": content})
        elif isinstance(content, list) and content and not content[0]["type"].startswith("input_"):
            items += content
        elif content or not one.get("tool_calls"):
            items.append({"role": one["role"], "content": content})
        items += map(_item, one.get("tool_calls", ()))
    return {"input": items}


def _sent(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"]}
    return {**part, "type": "input_text"} if part["type"] == "text" else part


def reply(body: Json) -> Reply:
    items, usage = body["output"], body.get("usage") or {}
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    made = tuple(_call(item) for item in items if item["type"] in _CALLS)
    ending = ("tool_calls" if made else "stop") if body.get("status") in _ENDED else None
    if body.get("status") == "incomplete":
        ending = ending_of_incomplete(body)
    return Reply(
        "".join(part.get("text") or part.get("refusal") or "" for part in parts),
        ending,
        reasoning=answer_in(items).get("reasoning_content"),
        tool_calls=made,
        input_tokens=usage.get("input_tokens"),
        output_tokens=usage.get("output_tokens"),
    )


def body(reply: Reply, model: str, key: str) -> Json:
    text = {"type": "output_text", "text": reply.output, "annotations": []}
    said = {"type": "message", "id": f"msg_{key}", "role": "assistant", "content": [text]}
    items = [said] * bool(reply.output or not reply.tool_calls) + list(map(_item, reply.tool_calls))
    read, written = reply.input_tokens or 0, reply.output_tokens or 0
    cut = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(reply.finish_reason or "")
    return {
        "id": f"resp_{key}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": cut} if cut else None,
        "output": [{**item, "status": "completed"} for item in items],
        "usage": {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def joined(events: Sequence[Json]) -> Json:
    whole: Json = {}
    items: dict[int, Json] = {}
    for event in events:
        whole = event.get("response") or whole
        if "item" in event:
            items[event["output_index"]] = event["item"]
        elif (text := text_in(event)) and (item := items.get(event["output_index"])):
            so_far = text_of(item.get("content")) + text
            item["content"] = [{"type": "output_text", "text": so_far, "annotations": []}]
    return {**whole, "output": whole.get("output") or list(items.values())}


def text_in(event: Json) -> str | None:
    return event["delta"] if event.get("type") == "response.output_text.delta" else None


def events(body: Json, request: Json, cut: Cut) -> Iterator[Json]:
    begun: Json = {"response": {**body, "status": "in_progress", "output": [], "usage": None}}
    steps = [("created", begun), ("in_progress", begun)]
    for index, item in enumerate(body["output"]):
        steps += ((kind, {"output_index": index, **step}) for kind, step in _steps(item, cut))
    if body.get("status") in _ENDED:
        steps.append((body["status"], {"response": body}))
    for number, (kind, step) in enumerate(steps):
        yield {"type": f"response.{kind}", "sequence_number": number, **step}


def _steps(item: Json, cut: Cut) -> Iterator[tuple[str, Json]]:
    own = {"item_id": item.get("id")}
    empty = _EMPTY.get(item["type"], {})
    yield "output_item.added", {"item": item | empty}
    if "arguments" in empty:
        yield "function_call_arguments.delta", {**own, "delta": item["arguments"]}
        yield "function_call_arguments.done", {**own, "name": item["name"], "arguments": item["arguments"]}
    for index, part in enumerate(item.get("summary") or () if "summary" in empty else ()):
        at = {**own, "summary_index": index}
        yield "reasoning_summary_part.added", {**at, "part": {**part, "text": ""}}
        yield "reasoning_summary_text.delta", {**at, "delta": part["text"]}
        yield "reasoning_summary_text.done", {**at, "text": part["text"]}
        yield "reasoning_summary_part.done", {**at, "part": part}
    for index, part in enumerate(item["content"] if "content" in empty else ()):
        at, is_text = {**own, "content_index": index}, part["type"] == "output_text"
        yield "content_part.added", {**at, "part": {**part, "text": ""} if is_text else part}
        if is_text:
            yield from (
                ("output_text.delta", {**at, "delta": one, "logprobs": []}) for one in cut(part["text"])
            )
            yield "output_text.done", {**at, "text": part["text"], "logprobs": []}
        yield "content_part.done", {**at, "part": part}
    yield "output_item.done", {"item": item}
