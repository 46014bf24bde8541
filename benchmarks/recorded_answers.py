"""Agents that give answers from a file, through an OpenAI-compatible server on loopback."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mapl_flow import Agent


class _Server(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 256


@contextmanager
def recorded_agents(answer: Callable[[str, str], str]) -> Iterator[Callable[[str], Agent]]:
    """`answer` is given an agent's name and its prompt. Yields a function that makes such an agent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {
                "role": "assistant",
                "content": answer(request["model"], request["messages"][-1]["content"]),
            }
            choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"id": "1", "model": request["model"], "choices": choices}).encode())

        def log_message(self, *_: object) -> None:
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda name: Agent(name, f"openai/{name}", api_base=f"http://127.0.0.1:{server.server_port}/v1")
        server.shutdown()
