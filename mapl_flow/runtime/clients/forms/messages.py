"""Anthropic's messages."""

import json
from collections.abc import Iterator, Sequence

from langchain_core.messages import AIMessage, HumanMessage

from mapl_flow.core.messages import PROVIDER_BLOCKS, REASONING, plain_ending, without
from mapl_flow.core.records import Message
from mapl_flow.runtime.clients.forms.form import Cut, Json, as_function, given, text_of
from mapl_flow.runtime.replies import Reply, json_object, to_openai, tool_call

NAME = "messages"
PROMPT: tuple[str, ...] = ("system", "messages")
_ENDINGS = {"tool_use": "tool_calls", "end_turn": "stop", "stop_sequence": "stop"}
_READ = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_SYSTEM = ("system", "developer")


def question(request: Json) -> Json:
    system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
    turns = [one for message in (*system, *request["messages"]) for one in in_openai_form(message)]
    return {
        **request,
        "messages": turns,
        "tools": [as_function(tool, "input_schema") for tool in request.get("tools") or ()],
        "stop": request.get("stop_sequences"),
    }


def in_openai_form(message: Json) -> list[Message]:
    role, content = message["role"], message["content"]
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    turn = (AIMessage if role == "assistant" else HumanMessage)(list(map(given, content)))
    # A tool's result must come straight after its call.
    converted = sorted(to_openai([turn]), key=lambda one: one["role"] != "tool")
    return [one if one["role"] == "tool" else {**one, "role": role} for one in converted]


def request_for(messages: Sequence[Message]) -> Json:
    system = "\n\n".join(text_of(one["content"]) for one in messages if one["role"] in _SYSTEM)
    turns = [one for one in without((*REASONING, PROVIDER_BLOCKS), messages) if one["role"] not in _SYSTEM]
    return given({"system": system or None, "messages": turns, "max_tokens": 4096})


def reply(body: Json) -> Reply:
    blocks, usage, ending = body["content"], body.get("usage") or {}, body.get("stop_reason")
    made = (one for one in blocks if one["type"] == "tool_use")
    return Reply(
        text_of(blocks),
        plain_ending(ending and _ENDINGS.get(ending, ending)),
        reasoning="".join(one.get("thinking") or "" for one in blocks) or None,
        tool_calls=tuple(tool_call(one["id"], one["name"], one["input"]) for one in made),
        input_tokens=sum(usage.get(key) or 0 for key in _READ) if usage else None,
        output_tokens=usage.get("output_tokens"),
    )


def body(reply: Reply, model: str, key: str) -> Json:
    blocks: list[Json] = [{"type": "text", "text": reply.output}] * bool(reply.output or not reply.tool_calls)
    for made in reply.tool_calls:
        name, arguments = made["function"]["name"], json_object(made["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": made["id"], "name": name, "input": arguments or {}})
    ending = "tool_use" if reply.tool_calls else "end_turn"
    return {
        "id": f"msg_{key}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": "max_tokens" if reply.finish_reason == "length" else ending,
        "stop_sequence": None,
        "usage": {"input_tokens": reply.input_tokens or 0, "output_tokens": reply.output_tokens or 0},
    }


def joined(events: Sequence[Json]) -> Json:
    whole: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        delta = given(event.get("delta") or {})
        if event["type"] == "message_start":
            whole = dict(event["message"])
        elif event["type"] == "content_block_start":
            blocks[event["index"]] = given(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            if citation := delta.pop("citation", None):
                block["citations"] = [*block.get("citations", ()), citation]
            block |= {key: block.get(key, "") + text for key, text in delta.items() if key != "type"}
        elif event["type"] == "message_delta":
            whole |= delta | {"usage": {**whole.get("usage", {}), **given(event.get("usage") or {})}}
    for block in blocks.values():
        if text := block.pop("partial_json", None):
            block["input"] = json_object(text) or {}
    return whole | {"content": list(blocks.values())}


def text_in(event: Json) -> str | None:
    return (event.get("delta") or {}).get("text")


def events(body: Json, request: Json, cut: Cut) -> Iterator[Json]:
    yield {"type": "message_start", "message": {**body, "content": [], "stop_reason": None}}
    for index, block in enumerate(body["content"]):
        empty, deltas = _parted(block, cut)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if body.get("stop_reason"):
        ending = {key: value for key, value in body.items() if key.startswith("stop_") or key == "container"}
        yield {"type": "message_delta", "delta": ending, "usage": body.get("usage")}
        yield {"type": "message_stop"}


def _parted(block: Json, cut: Cut) -> tuple[Json, list[Json]]:
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": piece} for piece in cut(block["text"])]
    if block["type"] == "thinking":
        keys = [key for key in ("thinking", "signature") if key in block]
        return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
    if "input" in block:
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    return {}, []
