"""What a recorded call costs its caller, and how long a deletion keeps other writers out.

With --postgres URL, the deletion is also made in a new database of that server.
"""

import argparse
import os
import platform
import tempfile
import time
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

from recording import shown, team, text
from store_scale import database, write

from mapl_flow import Store, delete_runs, record


def caller(folder: str, repeats: int) -> None:
    """A run of one call. Both ways take turns, after a warm-up."""
    graph, store = team(1, None), Store(Path(folder, "caller.db"))

    def each(is_recorded: bool) -> float:
        with record(store) if is_recorded else ExitStack():
            began = time.thread_time()
            for _ in range(200):
                graph.invoke({"messages": [("user", text())]})
            return (time.thread_time() - began) / 200 * 1000

    pairs = [(each(True), each(False)) for _ in range(repeats + 1)][1:]
    added, alone = shown([with_it - alone for with_it, alone in pairs]), shown([alone for _, alone in pairs])
    print(f"A run of one call takes {alone} ms of the caller's processor time. Recording adds {added}.")


def delete(url: str, thread: str) -> None:
    delete_runs(thread=thread, store=url)


def deletion(url: str, runs: int, repeats: int) -> None:
    """Another process deletes a thread, while this one takes turns at feedback and at a bare commit."""
    write(url, lambda number: number < runs)
    store, rows = Store(url), []
    (kept,) = store.runs(newest_first=True, limit=1)
    for repeat in range(repeats * 2):
        other = get_context("fork").Process(target=delete, args=(url, f"thread-{repeat}"))
        began, longest = time.monotonic(), 0.0
        other.start()
        while other.is_alive():
            start = time.monotonic()
            store.database.write() if repeat % 2 else store.add_reward(kept.id, 1)
            longest = max(longest, time.monotonic() - start)
            time.sleep(0.05)
        rows.append((time.monotonic() - began, longest))
    whole, feedback, commit = [row[0] for row in rows], *(max(row[1] for row in rows[i::2]) for i in (0, 1))
    print(f"{url.partition(':')[0]}, {runs * 4:,} calls: a deletion takes {shown(whole)} s.")
    print(f"  The longest wait was {feedback:.2f} s for feedback, and {commit:.2f} s for a commit.")
    store.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=25_000, help="in the store, with 4 calls each")
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--postgres", metavar="URL")
    given = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        caller(folder, given.repeats)
        if given.runs:
            deletion(f"sqlite:///{folder}/large.db", given.runs, 2)
        if given.runs and given.postgres:
            with database(given.postgres) as url:
                deletion(url, given.runs, 2)


if __name__ == "__main__":
    main()
