"""Counterfactual credit against its baseline, with a real model, on unseen tasks.

routing and routing-graded: doubly robust against winner-take-all. fields: swap against the shared reward.
free-rider: leave-one-out against the shared reward, which is also trained until it has made as many model
calls. Each result is kept as it ends.
"""

import argparse
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import extraction
from learning import EXAMPLES, MODEL, by_task, example_team, kept, markdown, trained_version, with_interval

from mapl_flow import Store, Task, Team, evaluate, read_tasks
from mapl_graphs.layouts import Routing
from mapl_graphs.routers.measures import routing_row

# Each team's default credit, and its baseline.
CREDITS = {
    "routing": ("doubly-robust", "winner-take-all"),
    "routing-graded": ("doubly-robust", "winner-take-all"),
    "fields": ("swap", "shared"),
    "free-rider": ("leave-one-out", "shared"),
}
# A run of the free rider's team makes 3 calls, and its replays make the reviewer's again, twice.
CALLS_WITH_REPLAYS = 5 / 3


def setting(given: argparse.Namespace) -> tuple[Team, list[Task], list[Task]]:
    """The team, its training tasks and its unseen ones."""
    if given.team == "routing-graded":
        team, make = extraction.six_proposers(f"local/{given.model}"), extraction.questions
    elif given.team == "fields":
        team, make = extraction.eight_readers(f"local/{given.model}"), extraction.notes
    else:
        example = "cofi" if given.team == "routing" else given.team
        tasks, unseen = (read_tasks(EXAMPLES / example / f"{file}.csv") for file in ("tasks", "unseen"))
        return example_team(example, given.model, given.out), tasks, unseen
    return team, make(96, unseen=False), make(36, unseen=True)


def scored(team: Team, tasks: list[Task], store: Store, seed: int, samples: int) -> dict[str, Any]:
    runs = evaluate(team, tasks, store=store, seed=seed, samples=samples).runs
    measures = routing_row(team, runs, "category") if isinstance(team.layout, Routing) else {}
    return {"scores": by_task(runs, lambda run: run.reward), "measures": measures}


def trained(team: Team, credit: str, steps: int, seed: int, given: argparse.Namespace) -> dict[str, Any]:
    folder = given.out / f"{credit}-{steps}-{seed}"
    with Store(folder / "store.db") as store:
        settings = {"credit": credit, "steps": steps, "seed": seed, **given.settings}
        version, metrics = trained_version("cofi", team, given.tasks, store, folder, **settings)
        found = scored(team.with_version(version), given.unseen, store, seed, given.eval_samples)
    return found | {"steps": metrics}


def row(label: str, steps: int, ends: list[Mapping[str, Any]]) -> dict[str, object]:
    means = [fmean(end["scores"].values()) for end in ends]
    made = [sum(m.get("calls", 0) + m.get("replay_calls", 0) for m in end["steps"]) for end in ends]
    measures = {
        key: f"{fmean(end['measures'][key] for end in ends):.3f}"
        for key in ends[0]["measures"]
        if "/" not in key
    }
    measures.pop("accuracy", None)
    shown = {"Credit": label, "Steps": steps, **({"Model calls": f"{fmean(made):.0f}"} if any(made) else {})}
    return shown | {
        "Reward": f"{fmean(means):.3f}",
        "By seed": ", ".join(f"{m:.3f}" for m in means),
        **measures,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("team", choices=CREDITS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--eval-samples", type=int, default=4)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--unseen", type=int, default=36, help="the most unseen tasks")
    parser.add_argument(
        "--also", nargs="+", default=[], metavar="CREDIT", help="more baselines, such as marginal"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="cofi's other settings")
    parser.add_argument("--out", type=Path, default=Path(".mapl-flow/counterfactual"))
    given = parser.parse_args()
    ours, theirs = CREDITS[given.team]
    given.settings = dict(one.split("=", 1) for one in given.set)
    given.out /= "-".join(
        map(str, [given.team, Path(given.model).name, given.unseen, given.eval_samples, *given.set])
    )
    team, given.tasks, unseen = setting(given)
    given.unseen = unseen[: given.unseen]

    methods = [(credit, given.steps) for credit in (ours, theirs, *given.also)]
    if ours == "leave-one-out":
        methods.append((theirs, math.ceil(given.steps * CALLS_WITH_REPLAYS)))
    results: dict[tuple[str, int], list[Any]] = {method: [] for method in methods}
    for seed in given.seeds:
        for (credit, steps), own in results.items():
            measure = partial(trained, team, credit, steps, seed, given)
            own.append(kept(given.out / f"{credit}-{steps}-{seed}.json", measure))
    with Store(given.out / "base" / "store.db") as store:
        base = kept(
            given.out / "base.json", partial(scored, team, given.unseen, store, 0, given.eval_samples)
        )
    print(
        markdown(
            [row("untrained", 0, [base | {"steps": []}]), *(row(*key, own) for key, own in results.items())]
        )
    )
    for credit, steps in methods[1:]:
        both = zip(results[methods[0]], results[credit, steps], strict=True)
        pairs = [(a["scores"], b["scores"]) for a, b in both]
        of_tasks = [fmean(a[task] - b[task] for a, b in pairs) for task in pairs[0][0]]
        of_seeds = [fmean(a.values()) - fmean(b.values()) for a, b in pairs]
        print(
            f"{ours} less {credit} at {steps} steps: {with_interval(of_tasks, '+.3f')} over tasks, ", end=""
        )
        print(f"{with_interval(of_seeds, '+.3f')} over seeds")


if __name__ == "__main__":
    main()
