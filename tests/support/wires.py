"""Replies of OpenAI's responses and embeddings and of Anthropic's messages, for a `Provider` to give."""

import json

from provider import Raw


def in_its_form(request, text):
    """The reply that says `text`, in the form that the request is in."""
    if "embed" in request["model"]:
        return 200, {}, _embeddings(request)
    if "input" in request:
        return _response(request, text)
    return _message(request, text) if request["model"].startswith("claude") else text


def last_text(request):
    turns = request.get("messages") or request["input"]
    last = turns if isinstance(turns, str) else turns[-1]
    return last if isinstance(last, str) else last.get("content") or last.get("output")


def _embeddings(request):
    texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
    vectors = [[(len(text) + i) / 7 for i in range(16)] for text in texts]
    data = [{"object": "embedding", "index": i, "embedding": one} for i, one in enumerate(vectors)]
    usage = {"prompt_tokens": 1000, "total_tokens": 1000}
    return {"object": "list", "model": request["model"], "data": data, "usage": usage}


def _stream(events):
    return Raw([f"event: {one['type']}\ndata: {json.dumps(one)}\n\n" for one in events], "text/event-stream")


def _pieces(text):
    return [text[i : i + 4] for i in range(0, len(text), 4)]


def _response(request, text):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}
    body = {
        "id": f"resp_{len(text)}",
        "object": "response",
        "model": request["model"],
        "status": "completed",
        "output": [item],
        "usage": {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10},
    }
    if not request.get("stream"):
        return 200, {}, body
    at = {"output_index": 0, "content_index": 0, "item_id": "msg_1"}
    return _stream(
        [
            {"type": "response.created", "response": {**body, "status": "in_progress", "output": []}},
            {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
            {"type": "response.content_part.added", **at, "part": {**part, "text": ""}},
            *({"type": "response.output_text.delta", **at, "delta": one} for one in _pieces(text)),
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": body},
        ]
    )


def _message(request, text):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": request["model"]}
    usage = {"input_tokens": 7, "output_tokens": 3}
    if not request.get("stream"):
        blocks = [{"type": "text", "text": text}]
        return 200, {}, {**head, "content": blocks, "stop_reason": "end_turn", "usage": usage}
    deltas = ({"type": "text_delta", "text": one} for one in _pieces(text))
    return _stream(
        [
            {
                "type": "message_start",
                "message": {**head, "content": [], "usage": usage | {"output_tokens": 1}},
            },
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
            {"type": "message_stop"},
        ]
    )
