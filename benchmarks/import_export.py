"""Whether importing and exporting take time in proportion to the number of runs, and little memory.

Each command runs in a process of its own, on a new SQLite store, for a small and a large number of runs in
turn. A time is the median over the repeats, less that of the same command on one chat, which is its start-up.
"""

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

WORDS = [
    f"{first}{second}" for first in ("re", "un", "pre", "out", "over") for second in ("fund", "load", "set")
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Call this to {name.replace('_', ' ')}.",
            "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}},
        },
    }
    for name in ("look_up_an_order", "refund_an_order", "ask_a_person")
]
TURNS = 2
STEPS = {
    "import OpenAI chats": ("import", "chats.jsonl", "--store", "first.db"),
    "export runs": ("export", "runs", "--output", "runs.jsonl", "--store", "first.db"),
    "import runs": ("import", "runs.jsonl", "--store", "second.db"),
    "export sft": ("export", "sft", "--output", "sft.jsonl", "--team", "chats", "--store", "second.db"),
}


def chat(number: int, draw: random.Random) -> dict[str, Any]:
    """Two turns, with texts that no other chat has. Every fourth chat uses a tool."""

    def message(role: str, words: int) -> dict[str, Any]:
        return {"role": role, "content": f"{number} {' '.join(draw.choices(WORDS, k=words))}"}

    messages = [{"role": "system", "content": "You help the customers of a shop. Be brief."}]
    for turn in range(TURNS):
        messages.append(message("user", 25))
        if number % 4 == 0 and turn == 0:
            function = {"name": "look_up_an_order", "arguments": json.dumps({"order": number})}
            made = {"id": f"call_{number}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [made]})
            messages.append(message("tool", 15) | {"tool_call_id": made["id"]})
        messages.append(message("assistant", 60))
    return {"messages": messages, "tools": TOOLS}


def measure(arguments: tuple[str, ...], folder: Path) -> tuple[float, float, dict[str, Any]]:
    """Seconds, peak resident megabytes, and what the command printed."""
    started = time.perf_counter()
    with (folder / "out.json").open("w") as out, (folder / "err.txt").open("w") as err:
        command = [sys.executable, "-m", "mapl_flow", *arguments, "--json"]
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"mapl-flow {' '.join(arguments)} failed:\n{(folder / 'err.txt').read_text()}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return seconds, megabytes, json.loads((folder / "out.json").read_text())


def one_pass(runs: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder, draw, results = Path(name), random.Random(0), {}
        with (folder / "chats.jsonl").open("w") as file:
            file.writelines(json.dumps(chat(number, draw)) + "\n" for number in range(runs // TURNS))
        for step, arguments in STEPS.items():
            seconds, megabytes, counts = measure(arguments, folder)
            if arguments[0] == "import" and counts["runs"] != runs:
                sys.exit(f"{step} added {counts['runs']} runs, and not {runs}.")
            results[step] = seconds, megabytes
            print(f"{step}, {runs:,} runs: {seconds:.1f} s, {megabytes:.0f} MB", file=sys.stderr)
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sizes = (TURNS, options.small // TURNS * TURNS, options.large // TURNS * TURNS)

    measured: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    for _ in range(options.repeats):
        for runs in sizes:
            for step, result in one_pass(runs).items():
                measured[step, runs].append(result)

    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    small, large = (f"{runs:,} runs" for runs in sizes[1:])
    print(f"| Command | Start-up | {small} | {large} | Ratio | Peak, {small} | Peak, {large} |")
    print("|---" * 7 + "|")
    for step in STEPS:
        start, few, many = (median(seconds for seconds, _ in measured[step, runs]) for runs in sizes)
        peaks = " | ".join(f"{max(peak for _, peak in measured[step, runs]):.0f} MB" for runs in sizes[1:])
        times = f"{start:.1f} s | {few - start:.1f} s | {many - start:.1f} s"
        print(f"| {step} | {times} | {(many - start) / (few - start):.1f} | {peaks} |")


if __name__ == "__main__":
    main()
