"""What `mapl-flow serve` adds to a request, and what concurrent requests gain from sharing batches.

    python benchmarks/serving.py api      # against a loopback upstream: direct, to one agent, and to a team
    python benchmarks/serving.py cpu      # CPU time a request, against one bare litellm.acompletion
    python benchmarks/serving.py local    # a local team: one request at a time against many

The server is the real command, in a process of its own. It exits with 1 if a run is lost.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
import httpx
import psutil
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

    head = {**ANSWER, "object": "chat.completion.chunk", "usage": None}
    choices = [*[{"delta": {"content": "word "}}] * 50, {"delta": {}, "finish_reason": "stop"}]
    chunks = [{**head, "choices": [{"index": 0, **choice}]} for choice in choices]
    chunks.append({**head, "choices": [], "usage": ANSWER["usage"]})
    events = "".join(f"data: {text}\n\n" for text in (*map(json.dumps, chunks), "[DONE]")).encode()

    async def answer(request: web.Request) -> web.Response:
        asked = await request.json()
        await asyncio.sleep(delay)
        if asked.get("stream"):
            return web.Response(body=events, content_type="text/event-stream")
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def served(team: dict, ids: list[str], workers: int = 1) -> Iterator[tuple[str, psutil.Process]]:
    """Gives the API's URL and the server. After SIGTERM, every one of `ids` must be in the store."""
    with tempfile.TemporaryDirectory() as folder:
        file, store = Path(folder, "team.yaml"), Path(folder, "store.db")
        file.write_text(yaml.safe_dump(team, sort_keys=False))
        command = [sys.executable, "-m", "mapl_flow", "serve", file, "--port", "0", "--store", store]
        command += ["--workers", str(workers)] if workers > 1 else []
        environment = {name: value for name, value in os.environ.items() if name != "MAPL_FLOW_TOKEN"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                if not (ready := server.stdout.readline()):
                    sys.exit("The server did not start.")
                yield f"{ready.split()[-1]}/v1", psutil.Process(server.pid)
            finally:
                server.terminate()
        with Store(store) as opened:
            lost = set(ids) - {run.id for run in opened.runs(status="ok", calls=False)}
        print(f"\n{len(set(ids)):,} runs were answered, and {len(lost)} lost.")
        if lost:
            sys.exit(1)


def question(number: int) -> list[dict]:
    text = f"Question {number}: write a long paragraph about {TOPICS[number % len(TOPICS)]}."
    return [{"role": "user", "content": text}]


async def load(
    url: str, model: str, clients: int, requests: int, *, stream: bool = False
) -> tuple[list[dict], list[float], float]:
    """The replies, each one's seconds, and the seconds for all. A client waits for one before its next."""
    replies, seconds, numbers = [], [], iter(range(requests))

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            began = time.perf_counter()
            body = {"model": model, "messages": question(number), "stream": stream}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                text = await response.text()
            replies.append(json.loads(text.removeprefix("data: ").partition("\n")[0]))
            seconds.append(time.perf_counter() - began)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    ) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return replies, seconds, time.perf_counter() - began


def megabytes(server: psutil.Process) -> str:
    """Memory that workers share is counted once."""
    return f"{sum(one.memory_full_info().pss for one in (server, *server.children())) / 1e6:.0f}"


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(one.cpu_times()[:2]) for one in (process, *process.children()))


def one_agent(options: argparse.Namespace, clients: int) -> tuple[str, dict]:
    """Starts an upstream. Returns its URL, and a team that asks it."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    direct = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    multiprocessing.Process(target=upstream, args=(listener, options.delay), daemon=True).start()
    agent = {
        "model": f"{options.provider}/test",
        "api_base": direct,
        "api_key": "none",
        "max_concurrency": clients,
    }
    return direct, {"name": "bench", "structure": "single", "agents": {"a": agent}}


def bare_litellm(model: str, url: str, clients: int, orders: Connection, stream: bool) -> None:
    """Makes as many calls as it is told to, with litellm's defaults, until it is told None."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    async def client(numbers: Iterator[int]) -> None:
        for number in numbers:
            reply = await litellm.acompletion(
                model, question(number), api_base=url, api_key="none", stream=stream
            )
            if stream:
                async for _ in reply:
                    pass

    async def calls() -> None:
        while count := await asyncio.to_thread(orders.recv):
            numbers = iter(range(count))
            await asyncio.gather(*(client(numbers) for _ in range(clients)))
            orders.send(None)

    # As the server does.
    gc.freeze()
    asyncio.run(calls())


def cpu(options: argparse.Namespace) -> None:
    """The three take turns, so that a machine whose speed drifts is fair to each."""
    clients, requests, ids = options.clients or 16, options.requests or 300, []
    direct, team = one_agent(options, clients)
    orders, theirs = multiprocessing.Pipe()
    model = team["agents"]["a"]["model"]
    bare = multiprocessing.Process(
        target=bare_litellm, args=(model, direct, clients, theirs, options.stream), daemon=True
    )
    bare.start()
    with served(team, ids, options.workers) as (url, server):
        print(f"\nThe server started in {cpu_seconds(server):.1f} s of CPU.")

        def milliseconds(model: str | None, count: int) -> float:
            process = server if model else psutil.Process(bare.pid)
            before = cpu_seconds(process)
            if model:
                replies, *_ = asyncio.run(load(url, model, clients, count, stream=options.stream))
                ids.extend(reply["id"] for reply in replies)
                # A read waits until the runs are in the database.
                httpx.get(f"{url}/runs?limit=1", timeout=60, trust_env=False).raise_for_status()
            else:
                orders.send(count)
                orders.recv()
            # For what either does after it has answered.
            time.sleep(0.3)
            return (cpu_seconds(process) - before) * 1000 / count

        ways = {"bare litellm.acompletion": None, "an agent": "bench/a", "a one-agent team": "bench"}
        for model in ways.values():
            milliseconds(model, 2 * clients)
        rounds = [[milliseconds(model, requests) for model in ways.values()] for _ in range(options.rounds)]
        orders.send(None)
        print(f"\n{options.rounds} rounds of {requests} requests, {clients} at once.\n")
        print("| Request | CPU ms, median | Times bare litellm | Lowest to highest |\n|---|---|---|---|")
        for column, label in enumerate(ways):
            own, ratios = [row[column] for row in rounds], [row[column] / row[0] for row in rounds]
            middle = f"{statistics.median(own):.1f} | {statistics.median(ratios):.2f}"
            print(f"| {label} | {middle} | {min(ratios):.2f} to {max(ratios):.2f} |")


def api(options: argparse.Namespace) -> None:
    clients, requests, ids = options.clients or 64, options.requests or 5000, []
    direct, team = one_agent(options, clients)
    with served(team, ids, options.workers) as (url, server):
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
                    f"| {p99:.1f} | {medians[-1] - medians[0]:.1f} | {megabytes(server)} |"
                )


def local(options: argparse.Namespace) -> None:
    clients, requests, ids, rates = options.clients or 16, options.requests or 64, [], []
    team = {"name": "bench", "structure": "sequential", "model": options.model, "max_tokens": options.tokens}
    team["agents"] = {"drafter": {"system": "Write a draft."}, "editor": {"system": "Improve the draft."}}
    with served(team, ids) as (url, _):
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
    parser.add_argument("what", choices=["api", "cpu", "local"])
    parser.add_argument("--clients", type=int, help="64 for api, else 16")
    parser.add_argument("--requests", type=int, help="5,000 for api, 300 a round for cpu, 64 for local")
    parser.add_argument("--rounds", type=int, default=7, help="cpu: how often each is measured")
    parser.add_argument("--workers", type=int, default=1, help="api and cpu: the server's processes")
    parser.add_argument("--provider", default="openai", help="api and cpu: its prefix in litellm")
    parser.add_argument("--stream", action="store_true", help="cpu: each reply comes in 50 pieces")
    parser.add_argument("--delay", type=float, default=0, help="api: the seconds that the upstream takes")
    parser.add_argument("--model", default="local/HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="local: max_tokens of each of two agents")
    options = parser.parse_args()
    {"api": api, "cpu": cpu, "local": local}[options.what](options)
