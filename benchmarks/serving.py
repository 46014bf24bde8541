"""What `mapl-flow serve` adds to a request, and what concurrent requests gain from sharing batches.

    python benchmarks/serving.py api      # against a loopback upstream: direct, to one agent, and to a team
    python benchmarks/serving.py local    # a local team: one request at a time against many

The server is the real command, in a process of its own. It exits with 1 if a run is lost.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import httpx
import yaml
from aiohttp import web

from mapl_flow import Store

ANSWER = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 0,
    "model": "test",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "word " * 50}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 20, "completion_tokens": 50, "total_tokens": 70},
}
TOPICS = ("rivers", "bread", "chess", "trains", "bees", "glass", "maps", "tides")


def upstream(listener: socket.socket, delay: float) -> None:
    body = json.dumps(ANSWER).encode()

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        await asyncio.sleep(delay)
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def served(team: dict, ids: list[str]) -> Iterator[str]:
    """Gives the API's URL. After SIGTERM, every one of `ids` must be in the store."""
    with tempfile.TemporaryDirectory() as folder:
        file, store = Path(folder, "team.yaml"), Path(folder, "store.db")
        file.write_text(yaml.safe_dump(team, sort_keys=False))
        command = [sys.executable, "-m", "mapl_flow", "serve", file, "--port", "0", "--store", store]
        environment = {name: value for name, value in os.environ.items() if name != "MAPL_FLOW_TOKEN"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                if not (ready := server.stdout.readline()):
                    sys.exit("The server did not start.")
                yield f"{ready.split()[-1]}/v1"
            finally:
                server.terminate()
        with Store(store) as opened:
            lost = set(ids) - {run.id for run in opened.runs(status="ok", calls=False)}
        print(f"\n{len(set(ids)):,} runs were answered, and {len(lost)} lost.")
        if lost:
            sys.exit(1)


async def load(url: str, model: str, clients: int, requests: int) -> tuple[list[dict], list[float], float]:
    """The replies, each one's seconds, and the seconds for all. A client waits for one before its next."""
    replies, seconds, numbers = [], [], iter(range(requests))

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            text = f"Question {number}: write a long paragraph about {TOPICS[number % len(TOPICS)]}."
            began = time.perf_counter()
            body = {"model": model, "messages": [{"role": "user", "content": text}]}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                replies.append(await response.json())
            seconds.append(time.perf_counter() - began)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    ) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return replies, seconds, time.perf_counter() - began


def megabytes(url: str) -> str:
    text = httpx.get(url.replace("/v1", "/metrics"), timeout=60, trust_env=False).text
    found = re.search(r"^process_resident_memory_bytes (.+)", text, re.MULTILINE)
    return f"{float(found[1]) / 1e6:.0f}" if found else "-"


def api(options: argparse.Namespace) -> None:
    clients, requests, ids = options.clients or 64, options.requests or 5000, []
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    direct = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    multiprocessing.Process(target=upstream, args=(listener, options.delay), daemon=True).start()
    agent = {"model": "openai/test", "api_base": direct, "api_key": "none", "max_concurrency": clients}
    with served({"name": "bench", "structure": "single", "agents": {"a": agent}}, ids) as url:
        print(f"\nThe upstream takes {options.delay * 1000:g} ms.\n")
        print("| Clients | Requests | To | Requests/s | Median ms | p99 ms | Added ms | Server MB |")
        print("|---|---|---|---|---|---|---|---|")
        ways = (("the upstream", direct, "test"), ("an agent", url, "bench/a"), ("a team", url, "bench"))
        for at_once, count in ((1, max(requests // 50, 2)), (clients, requests)):
            medians = []
            for label, where, model in ways:
                asyncio.run(load(where, model, at_once, at_once))
                replies, seconds, total = asyncio.run(load(where, model, at_once, count))
                ids += [reply["id"] for reply in replies if where == url]
                medians.append(statistics.median(seconds) * 1000)
                p99 = statistics.quantiles(seconds, n=100, method="inclusive")[-1] * 1000
                print(
                    f"| {at_once} | {count:,} | {label} | {count / total:,.0f} | {medians[-1]:.1f} "
                    f"| {p99:.1f} | {medians[-1] - medians[0]:.1f} | {megabytes(url)} |"
                )


def local(options: argparse.Namespace) -> None:
    clients, requests, ids, rates = options.clients or 16, options.requests or 64, [], []
    team = {"name": "bench", "structure": "sequential", "model": options.model, "max_tokens": options.tokens}
    team["agents"] = {"drafter": {"system": "Write a draft."}, "editor": {"system": "Improve the draft."}}
    with served(team, ids) as url:
        asyncio.run(load(url, "bench", 1, 1))
        print("\n| Clients | Requests | Requests/s | Tokens/s | Median s | Times one at a time |")
        print("|---|---|---|---|---|---|")
        for at_once, count in ((1, max(requests // 8, 2)), (clients, requests)):
            replies, seconds, total = asyncio.run(load(url, "bench", at_once, count))
            ids += [reply["id"] for reply in replies]
            tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
            rates.append(count / total)
            print(
                f"| {at_once} | {count} | {rates[-1]:.2f} | {tokens / total:.0f} "
                f"| {statistics.median(seconds):.2f} | {rates[-1] / rates[0]:.1f} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["api", "local"])
    parser.add_argument("--clients", type=int, help="64 for api, 16 for local")
    parser.add_argument("--requests", type=int, help="5,000 for api, 64 for local")
    parser.add_argument("--delay", type=float, default=0, help="api: the seconds that the upstream takes")
    parser.add_argument("--model", default="local/HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="local: max_tokens of each of two agents")
    options = parser.parse_args()
    {"api": api, "local": local}[options.what](options)
