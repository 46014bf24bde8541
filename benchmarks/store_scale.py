"""Reads of a large PostgreSQL store against a small one, and sustained writes to the large one.

It makes two databases of its own on the server at --store, and drops them at the end. The small store is
written by the real writer. The large one is copies of its rows under other ids, with its indexes built anew.
A figure is the median of alternating repeats, with the quartiles for reads and the range for writes.
"""

import argparse
import os
import platform
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from itertools import count
from multiprocessing import get_context
from statistics import median, quantiles
from typing import Any

from sqlalchemy import Column, Connection, create_engine, func, select, text

from mapl_flow import Call, Run, Store, Task
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.store import tables
from mapl_flow.store.database import parse_url
from mapl_flow.store.search import Search, search_runs

WORDS = ["order", "parcel", "late", "refund", "invoice", "address", "kettle", "broken", "where", "please"]
AGENTS = ("planner", "solver", "critic", "editor")
PAGE = 50
# As a job does, a process waits for the store once this many of its runs are not committed.
IN_FLIGHT = 400
COPIED = (tables.contents, tables.links, tables.tasks, tables.runs, tables.calls, tables.tags, tables.rewards)


def page(store: Store, **filters: Any) -> list[Run]:
    return list(store.runs(**filters, limit=PAGE, newest_first=True, calls=False))


# Each is given a run that was drawn from the whole store, and another one in each repeat.
READS: dict[str, Callable[[Store, Any], Sequence[Run]]] = {
    "One run, with its calls": lambda store, one: [store.run(one.id)],
    "A page of one team's failed runs": lambda store, one: page(store, team=one.team, status="failed"),
    "A page of a common tag": lambda store, _: page(store, tag="web"),
    "One thread": lambda store, one: page(store, thread=one.thread),
    "A web page of runs with a word": lambda store, _: search_runs(store, Search("refund"), size=PAGE).runs,
    "A status that no run has": lambda store, _: page(store, status="blocked"),
}


def run(number: int, draw: random.Random) -> Run:
    """Each agent gets its system message, the input, and the answer before its own."""
    asked = f"{new_id()} {' '.join(draw.choices(WORDS, k=12))}"
    calls: list[Call] = []
    for agent in AGENTS:
        prompt = "\n\n".join([asked, *(call.output for call in calls[-1:])])
        messages = (
            {"role": "system", "content": f"You are the {agent}."},
            {"role": "user", "content": prompt},
        )
        answer, parents = " ".join(draw.choices(WORDS, k=40)), tuple(call.id for call in calls[-1:])
        calls.append(Call(new_id(), agent, f"{agent}#0:0", parents=parents, messages=messages, output=answer))
    return Run(
        new_id(),
        f"team-{number % 3}",
        Task(asked),
        status="failed" if number % 10 == 0 else "ok",
        output=calls[-1].output,
        outputs={call.agent: call.output for call in calls},
        calls=tuple(calls),
        feedback=(Feedback(draw.random()),) * (number % 2),
        thread=f"thread-{number // 4}",
        tags=("web",) * (number % 4 > 0),
    )


def write(url: str, goes_on: Callable[[int], bool]) -> None:
    draw, waiting = random.Random(0), deque[Future[None]]()
    with Store(url) as store:
        for number in count():
            if not goes_on(number):
                break
            waiting.append(store.writer.submit(run(number, draw)))
            if len(waiting) > IN_FLIGHT:
                waiting.popleft().result()
        for future in waiting:
            future.result()


def write_until(url: str, end: float) -> None:
    write(url, lambda _: time.time() < end)


@contextmanager
def outside_transaction(url: str) -> Iterator[Connection]:
    engine = create_engine(parse_url(url), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection
    engine.dispose()


@contextmanager
def database(server: str, like: str | None = None) -> Iterator[str]:
    name, template = (
        f"mapl_flow_scale_{new_id()[:8]}",
        f" TEMPLATE {parse_url(like).database}" if like else "",
    )
    with outside_transaction(server) as connection:
        connection.execute(text(f"CREATE DATABASE {name}{template}"))
        try:
            yield parse_url(server).set(database=name).render_as_string(hide_password=False)
        finally:
            connection.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))


def multiply(url: str, times: int) -> None:
    def in_copy(column: Column[Any], rows: int) -> str:
        if column.name == "serial":
            return f"serial + copy * {rows}"
        is_id = getattr(column.type, "length", None) == 32 or column.name == "thread"
        return f'md5("{column.name}" || copy)' if is_id else f'"{column.name}"'

    with outside_transaction(url) as connection, without_indexes(connection):
        for table in COPIED:
            rows = connection.scalar(select(func.max(table.c.serial))) if "serial" in table.c else 0
            names = ", ".join(f'"{column.name}"' for column in table.c)
            values = ", ".join(in_copy(column, rows or 0) for column in table.c)
            copies = (
                f"generate_series(1, {times - 1}) copy, LATERAL (SELECT * FROM {table.name} OFFSET 0) own"
            )
            connection.execute(text(f"INSERT INTO {table.name} ({names}) SELECT {values} FROM {copies}"))
            if rows:
                sequence = func.pg_get_serial_sequence(table.name, "serial")
                connection.execute(select(func.setval(sequence, rows * times)))


@contextmanager
def without_indexes(connection: Connection) -> Iterator[None]:
    """Building an index is many times as fast as inserting hashes into it."""
    constraints = connection.exec_driver_sql(
        "SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid) FROM pg_constraint "
        "WHERE connamespace = 'public'::regnamespace AND contype IN ('f', 'p', 'u') ORDER BY contype"
    ).all()
    for table, name, _ in constraints:
        connection.exec_driver_sql(f"ALTER TABLE {table} DROP CONSTRAINT {name}")
    query = "SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'public'"
    indexes = connection.exec_driver_sql(query).all()
    for name, _ in indexes:
        connection.exec_driver_sql(f"DROP INDEX {name}")
    yield
    for _, definition in indexes:
        connection.exec_driver_sql(definition)
    for table, name, definition in reversed(constraints):
        connection.exec_driver_sql(f"ALTER TABLE {table} ADD CONSTRAINT {name} {definition}")


def counts(url: str) -> tuple[int, int]:
    """Of runs and calls, by their last numbers."""
    with outside_transaction(url) as connection:
        runs, calls = (connection.scalar(select(func.max(t.c.serial))) for t in (tables.runs, tables.calls))
    return runs or 0, calls or 0


def compare_reads(urls: Sequence[str], repeats: int) -> None:
    drawn = []
    for url in urls:
        with outside_transaction(url) as connection:
            connection.execute(text("VACUUM ANALYZE"))
            some = select(tables.runs).order_by(func.random()).limit((repeats + 1) * len(READS))
            drawn.append(iter(connection.execute(some).all()))

    def milliseconds(read: Callable[[Store, Any], Sequence[Run]], store: Store, one: Any) -> float:
        start = time.perf_counter()
        read(store, one)
        return (time.perf_counter() - start) * 1000

    print(
        "| Read | {:,} calls | {:,} calls | Ratio |\n|---|---|---|---|".format(*(counts(u)[1] for u in urls))
    )
    with Store(urls[0]) as small, Store(urls[1]) as large:
        sides = list(zip((small, large), drawn, strict=True))
        for name, read in READS.items():
            _, *rounds = ([milliseconds(read, s, next(own)) for s, own in sides] for _ in range(repeats + 1))
            both = [quantiles(times) for times in zip(*rounds, strict=True)]
            cells = " | ".join(f"{middle:.1f} ms ({low:.1f} to {high:.1f})" for low, middle, high in both)
            print(f"| {name} | {cells} | {both[1][1] / both[0][1]:.2f} |")


def compare_writes(url: str, processes: Sequence[int], seconds: float, repeats: int) -> None:
    rates: dict[int, list[list[float]]] = {number: [] for number in processes}
    with ProcessPoolExecutor(max(processes), get_context("spawn")) as pool:

        def rate(number: int, span: float) -> list[float]:
            before, start = counts(url), time.time()
            list(pool.map(write_until, [url] * number, [start + span] * number))
            elapsed = time.time() - start
            return [(new - old) / elapsed for new, old in zip(counts(url), before, strict=True)]

        # Until every process has started.
        rate(max(processes), seconds)
        for number in [*processes] * repeats:
            rates[number].append(rate(number, seconds))
    print(f"\n| Processes, {seconds:g} s at a time | Runs a second | Calls a second |\n|---|---|---|")
    for number, own in rates.items():
        cells = (
            f"{median(all_):,.0f} ({min(all_):,.0f} to {max(all_):,.0f})" for all_ in zip(*own, strict=True)
        )
        print(f"| {number} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--store", required=True, metavar="URL", help="Its user must be able to make databases."
    )
    parser.add_argument("--small", type=int, default=10_000, metavar="CALLS")
    parser.add_argument("--large", type=int, default=1_000_000, metavar="CALLS")
    parser.add_argument("--repeats", type=int, default=100, help="Of each read.")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--seconds", type=float, default=6, help="Of each spell of writing.")
    parser.add_argument("--spells", type=int, default=3, help="For each number of processes.")
    given = parser.parse_args()
    if parse_url(given.store).get_backend_name() != "postgresql":
        parser.error("--store must be a postgresql:// URL.")
    if not 2 <= given.repeats <= given.small // 40:
        parser.error("--repeats must be at least 2, and at most a 40th of --small.")
    with outside_transaction(given.store) as connection:
        names = ("server_version", "shared_buffers", "fsync", "synchronous_commit")
        settings = ", ".join(f"{name} {connection.scalar(text(f'SHOW {name}'))}" for name in names)
    print(f"{platform.machine()}, {os.cpu_count()} cores, {len(AGENTS)} calls a run, {settings}\n")
    with database(given.store) as small:
        write(small, lambda number: number < given.small // len(AGENTS))
        with database(given.store, like=small) as large:
            multiply(large, given.large // given.small)
            compare_reads((small, large), given.repeats)
            compare_writes(large, given.processes, given.seconds, given.spells)


if __name__ == "__main__":
    main()
