"""How long the pages take when blame has examined many runs. A time is the median of five requests."""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from run_list import BATCH, client_of, run

from mapl_flow import Run, Store
from mapl_flow.core.records import Finding
from mapl_flow.store.bulk import Entry, add_entries

AGENTS = ("router", "orders", "policy", "writer")


def examined(number: int, draw: random.Random) -> Run:
    bad, gains = run(number, draw), {agent: draw.random() for agent in AGENTS}
    agent = draw.choice(AGENTS)
    found = Finding(gains, "resolved", agent, bad.calls[0].id, gains[agent], bad.output[::-1])
    return replace(bad, team="team", blame=found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--findings", type=int, default=5_000)
    parser.add_argument("--replays", type=int, default=20_000)
    given, draw = parser.parse_args(), random.Random(0)
    runs = [examined(number, draw) for number in range(given.findings)]
    tried = {"origin": "counterfactual", "source": runs[0].id, "tags": ("blame:0",), "team": "team"}
    runs += [replace(run(number, draw), **tried) for number in range(given.replays)]
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder) / "store.db") as store:
        for start in range(0, len(runs), BATCH):
            list(add_entries(store, [Entry(one.id, (one,)) for one in runs[start : start + BATCH]]))
        with client_of(store) as client:
            for path in ("/ui/blame", "/ui/runs", "/ui/runs?origin=all"):
                times = []
                for _ in range(5):
                    began = time.perf_counter()
                    client.get(path).raise_for_status()
                    times.append(time.perf_counter() - began)
                print(f"{path}: {median(times) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
