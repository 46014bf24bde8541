"""An OpenAI-compatible server on loopback, whose behaviour a test decides."""

import json
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4


@dataclass
class Raw:
    """A reply that is written as it is, part by part. `length` is what its headers promise."""

    parts: Iterable[str]
    kind: str = "application/json"
    status: int = 200
    length: int | None = None


class Provider(ThreadingHTTPServer):
    """`answer(request)` returns text, a message, (status, headers, body) or a `Raw`."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer = lambda request: f"echo: {request['messages'][-1]['content']}"
        self.after_chunk = lambda choice: None
        self.requests, self.times, self.paths, self.headers = [], [], [], []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def agent(self, name, **settings):
        from mapl_flow import Agent

        return Agent(name, **{"model": "openai/test-model", "api_base": self.url, **settings})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.paths.append(self.path)
            server.headers.append(self.headers)
            server.times.append(time.monotonic())
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        try:
            answer = server.answer(request)
        finally:
            with server.lock:
                server.in_flight -= 1
        if isinstance(answer, Raw):
            self._write(answer)
            return
        status, headers, body = (
            answer if isinstance(answer, tuple) else (200, {}, _completion(request, answer))
        )
        if status == 200 and request.get("stream"):
            self._stream(body)
            return
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def _write(self, raw):
        with suppress(ConnectionError):
            self.send_response(raw.status)
            self.send_header("Content-Type", raw.kind)
            if raw.length:
                self.send_header("Content-Length", raw.length)
            self.end_headers()
            for part in raw.parts:
                self.wfile.write(part.encode())

    def _stream(self, completion):
        """A word at a time."""
        (choice,) = completion["choices"]
        message = choice["message"]
        deltas = [
            {"role": "assistant", "content": w} for w in re.findall(r"\s*\S+", message.get("content") or "")
        ]
        if calls := message.get("tool_calls"):
            deltas.append(
                {"role": "assistant", "tool_calls": [{**c, "index": i} for i, c in enumerate(calls)]}
            )
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for one in choices:
                chunk = {**completion, "object": "chat.completion.chunk", "choices": [one], "usage": None}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
                self.server.after_chunk(one)
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


def _completion(request, answer):
    message = {"role": "assistant", **({"content": answer} if isinstance(answer, str) else answer)}
    finish_reason = message.pop("finish_reason", "tool_calls" if "tool_calls" in message else "stop")
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10},
    }


def calls_to(*calls):
    """A message that calls tools, each given as (name, arguments)."""
    return {
        "content": None,
        "tool_calls": [
            {
                "id": f"call_{uuid4().hex}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(a)},
            }
            for name, a in calls
        ],
    }


def error(status, message="no", **headers):
    return status, headers, {"error": {"message": message}}
