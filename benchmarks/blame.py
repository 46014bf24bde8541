"""How often `blame` names the planted agent and call, beside simpler guesses, and how often it blames nobody.

python benchmarks/blame.py [--runs 240] [--seed 1]
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle, islice, product
from statistics import fmean
from typing import Any

from planted_faults import STRUCTURES, Plant, Simulated, World, call_at, plant, team_in

from mapl_flow import Run, Store, Team, blame, credit, record
from mapl_flow.core.stats import share_interval

Row = dict[str, Any]


def logged(world: World, team: Team, plants: Sequence[Plant], store: Store) -> list[Run]:
    tasks = [plant(world, team, one) for one in plants]
    world.logging = True
    with record(store) as recording:
        for task in tasks:
            team.invoke(task)
    world.logging = False
    return [store.run(run) for run in recording.run_ids]


def examined(world: World, team: Team, runs: Sequence[Run], *, with_expert: bool) -> list[Row]:
    expert = Simulated(world=world, model_name="expert") if with_expert else None
    before, plans = world.calls, list[Any]()
    result = blame(
        team,
        runs,
        expert=expert,
        seed=int(with_expert),
        progress=False,
        confirm=lambda p: plans.append(p) or True,
    )
    spent = {"calls": (world.calls - before) / len(runs), "planned": plans[0].calls / len(runs)}
    return [{"found": result.runs[run.id], **spent} for run in runs]


def faulty(world: World, structure: str, count: int, store: Store) -> list[Row]:
    team, rng = team_in(world, structure), world.rng
    plants = [
        Plant(rng.choice(STRUCTURES[structure][1]), 1.0 if always else rng.uniform(0.3, 0.7), noisy)
        for always, noisy in islice(cycle(product((True, False), repeat=2)), count)
    ]
    runs = logged(world, team, plants, store)
    credits = credit(team, runs, baseline="0", progress=False).runs
    rows = []
    for with_expert in (True, False):
        for run, planted, row in zip(
            runs, plants, examined(world, team, runs, with_expert=with_expert), strict=True
        ):
            wrong, found = call_at(run, planted.step or 0), row["found"]
            # The agent whose silence helps most, or harms least. Ties go to chance.
            own = {agent: value for agent, value in credits[run.id].items() if value is not None}
            least = rng.choice([agent for agent in own if own[agent] == min(own.values())])
            guesses = {"credit": least, "first": run.calls[0].agent, "last": run.calls[-1].agent}
            row |= {name: agent == wrong.agent for name, agent in guesses.items()}
            row |= {"agent": found.agent == wrong.agent, "call": found.call == wrong.id}
            row["other"] = found.agent not in (None, wrong.agent)
            rows.append(row | {"structure": structure, "plant": planted, "expert": with_expert})
    return rows


def blameless(world: World, structure: str, count: int, store: Store) -> list[Row]:
    team = team_in(world, structure)
    plants = [Plant(None, noisy=True, luck=luck) for luck in islice(cycle((0, 0.2, 0.5)), count)]
    runs = logged(world, team, plants, store)
    halves = [(runs[i::2], plants[i::2], bool(i)) for i in (0, 1)]
    return [
        row | {"plant": planted, "other": bool(row["found"].agent)}
        for own, planted_in, with_expert in halves
        for planted, row in zip(planted_in, examined(world, team, own, with_expert=with_expert), strict=True)
    ]


def share(rows: Sequence[Row], key: str, *, with_interval: bool = False) -> str:
    mean = fmean(row[key] for row in rows)
    low, high = share_interval(mean, len(rows))
    return f"{mean:.1%} ({low:.1%} to {high:.1%})" if with_interval else f"{mean:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=240, help="With a fault. Half as many have none.")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    world, each, rows = (
        World(options.seed),
        options.runs // len(STRUCTURES),
        defaultdict[str, list[Row]](list),
    )
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/store.db") as store:
        for structure in STRUCTURES:
            rows["faulty"] += faulty(world, structure, each, store)
            rows["blameless"] += blameless(world, structure, each // 2, store)

    parts: dict[str, Callable[[Row], bool]] = {
        "All, with an expert": lambda row: row["expert"],
        **{name: lambda row, name=name: row["expert"] and row["structure"] == name for name in STRUCTURES},
        "always strikes": lambda row: row["expert"] and row["plant"].strikes == 1,
        "strikes at times": lambda row: row["expert"] and row["plant"].strikes < 1,
        "noisy teammates": lambda row: row["expert"] and row["plant"].noisy,
        "No expert, strikes at times": lambda row: not row["expert"] and row["plant"].strikes < 1,
        "No expert, always strikes": lambda row: not row["expert"] and row["plant"].strikes == 1,
    }
    print(
        "| Runs | n | Right agent | Right call | Wrong agent | Credit | First | Last |\n" + "|---" * 8 + "|"
    )
    for name, takes in parts.items():
        own = list(filter(takes, rows["faulty"]))
        right = (share(own, key, with_interval=name[0].isupper()) for key in ("agent", "call"))
        others = (share(own, key) for key in ("other", "credit", "first", "last"))
        print(f"| {name} | {len(own)} | {' | '.join([*right, *others])} |")
    print(
        f"\nNobody at fault, and somebody blamed: {share(rows['blameless'], 'other', with_interval=True)}",
        end=" ",
    )
    print(f"of {len(rows['blameless'])} runs.")
    spending = {
        "with an expert": [row for row in rows["faulty"] if row["expert"]],
        "with none": [row for row in rows["faulty"] if not row["expert"]],
        "with nobody at fault": rows["blameless"],
    }
    for name, own in spending.items():
        calls, planned = (fmean(row[key] for row in own) for key in ("calls", "planned"))
        print(f"Model calls for a run, {name}: {calls:.0f}, where the plan said {planned:.0f}.")


if __name__ == "__main__":
    main()
