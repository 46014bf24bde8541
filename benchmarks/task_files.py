"""Whether reading a task file takes time and memory in proportion to its size, in each format.

Each read is in a process of its own, which has first read a file of one task, so that imports are left out.
Time is the least CPU time over the repeats. Memory is how much the peak resident size grew.
"""

import argparse
import csv
import gzip
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

FORMATS = ("jsonl", "json", "jsonl.gz", "csv", "txt", "xlsx", "parquet")
WORDS = [f"{a}{b}" for a in ("re", "un", "pré", "out", "over") for b in ("fund", "load", "set", "view,")]
READ = """
import sys, time
from mapl_flow import read_tasks

def peak():
    # Not getrusage, whose peak a child inherits from its parent.
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1e3

read_tasks(sys.argv[1])
before, started = peak(), time.process_time()
count = len(read_tasks(sys.argv[2]))
print(count, time.process_time() - started, peak() - before)
"""


def tasks(count: int) -> Iterator[dict[str, str]]:
    """About 400 characters each."""
    draw = random.Random(0)
    for number in range(count):
        yield {"input": f"{number} {' '.join(draw.choices(WORDS, k=50))}", "answer": f"{number:07}"}


def write(path: Path, kind: str, rows: list[dict[str, str]]) -> Path:
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    if kind == "xlsx":
        from openpyxl import Workbook

        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        for cells in table:
            sheet.append(cells)
        book.save(path)
    elif kind == "parquet":
        from pyarrow import Table, parquet

        parquet.write_table(Table.from_pylist(rows), path)
    elif kind == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(table)
    else:
        lines = (row["input"] if kind == "txt" else json.dumps(row, ensure_ascii=False) for row in rows)
        data = (json.dumps(rows, ensure_ascii=False) if kind == "json" else "\n".join(lines)).encode()
        path.write_bytes(gzip.compress(data, 1) if kind.endswith(".gz") else data)
    return path


def measure(one: Path, path: Path, count: int) -> tuple[float, float]:
    child = subprocess.run([sys.executable, "-c", READ, one, path], stdout=subprocess.PIPE, check=True)
    read, seconds, megabytes = map(float, child.stdout.split())
    if read != count:
        sys.exit(f"{path.name} gave {read:.0f} tasks, and not {count}.")
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    sizes, rows = (options.small, options.large), list(tasks(options.large))

    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    small, large = (f"{count:,} tasks" for count in sizes)
    print(f"| Format | Time, {small} | Time, {large} | Ratio | Memory, {small} | Memory, {large} | Ratio |")
    print("|---" * 7 + "|")
    for kind in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            one, *files = (write(Path(folder, f"{n}.{kind}"), kind, rows[:n]) for n in (1, *sizes))
            (few, little), (many, much) = (
                min(measure(one, file, count) for _ in range(options.repeats))
                for file, count in zip(files, sizes, strict=True)
            )
        times = f"{few:.2f} s | {many:.2f} s | {many / few:.1f}"
        print(f"| `.{kind}` | {times} | {little:.0f} MB | {much:.0f} MB | {much / little:.1f} |", flush=True)


if __name__ == "__main__":
    main()
