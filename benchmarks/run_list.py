"""Whether the page of runs takes the same time in a large store as in a small one.

Two servers, each on a new SQLite store, are asked in turn over loopback. A time is the median of the repeats.
"""

import argparse
import os
import platform
import random
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import httpx
import uvicorn

from mapl_flow import Call, Run, Store, Task
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.server.app import create_app
from mapl_flow.server.served import Served
from mapl_flow.store.bulk import Entry, add_entries

WORDS = ["order", "parcel", "late", "refund", "invoice", "address", "kettle", "broken", "where", "please"]
BATCH = 2_000
# The last has no match, so it reads as many runs as a page may.
QUERIES = {
    "the list": "",
    "halfway down": "before={middle}",
    "one team": "team=team-1",
    "one thread": "thread=thread-7",
    "a common tag": "tag=web",
    "failed runs": "status=failed",
    "not rated": "rated=no",
    "a common word": "q=refund",
    "a word in no run": "q=zeppelin",
}


def run(number: int, draw: random.Random) -> Run:
    asked, answer = (" ".join(draw.choices(WORDS, k=words)) for words in (12, 40))
    return Run(
        new_id(),
        f"team-{number % 3}",
        Task(f"{number} {asked}"),
        status="failed" if number % 10 == 0 else "ok",
        output=answer,
        calls=(Call(new_id(), "writer", "writer#0:0", output=answer),),
        feedback=(Feedback(draw.random()),) * (number % 2),
        thread=f"thread-{number // 4}",
        tags=("web",) * (number % 4 > 0),
    )


def filled(file: Path, size: int) -> Store:
    store, draw = Store(file), random.Random(0)
    for start in range(0, size, BATCH):
        numbers = range(start, min(start + BATCH, size))
        list(add_entries(store, [Entry(str(number), (run(number, draw),)) for number in numbers]))
    return store


@contextmanager
def client_of(store: Store) -> Iterator[httpx.Client]:
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(create_app(Served(store, {})), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def milliseconds(client: httpx.Client, query: str) -> float:
    start = time.perf_counter()
    client.get(f"/ui/runs?{query}").raise_for_status()
    return (time.perf_counter() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=1_000)
    parser.add_argument("--large", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=30)
    given = parser.parse_args()
    sizes = (given.small, given.large)
    print(f"{platform.machine()}, {os.cpu_count()} cores, SQLite, the median of {given.repeats} requests\n")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stores = [stack.enter_context(filled(Path(folder, f"{i}.db"), n)) for i, n in enumerate(sizes)]
        clients = [stack.enter_context(client_of(store)) for store in stores]
        print(f"| Page | {sizes[0]:,} runs | {sizes[1]:,} runs | Ratio |\n|---|---|---|---|")
        for name, query in QUERIES.items():
            asked = [(client, query.format(middle=n // 2)) for client, n in zip(clients, sizes, strict=True)]
            _, *rounds = ([milliseconds(*one) for one in asked] for _ in range(given.repeats + 1))
            small, large = map(median, zip(*rounds, strict=True))
            print(f"| {name} | {small:.1f} ms | {large:.1f} ms | {large / small:.2f} |")


if __name__ == "__main__":
    main()
