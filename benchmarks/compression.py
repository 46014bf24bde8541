"""SCMA beside plain GRPO, a flat length penalty and a frozen scorer, with a real model, on unseen problems.

Each result is kept as it ends.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from learning import EXAMPLES, MODEL, by_task, example_team, kept, markdown, trained_version, with_interval

from mapl_flow import Store, Task, Team, evaluate, read_tasks
from mapl_graphs import scma, single
from mapl_graphs.reasoners.chain import chain_in, reasoner_tokens, usable_replies

METHODS: dict[str, dict[str, Any]] = {
    "untrained": {},
    "scma": {},
    "grpo": {"penalty": "none"},
    "flat": {"penalty": "flat"},
    "frozen-scorer": {"frozen_scorer": True},
}


def measure(method: str, seed: int, team: Team, given: argparse.Namespace) -> dict[str, Any]:
    steps, deployed = [], single([team.agents["reasoner"]], name=team.name, reward=team.reward)
    folder = given.out / f"{method}-{seed}"
    with Store(folder / "store.db") as store:
        if method != "untrained":
            settings = {**METHODS[method], **dict(one.split("=", 1) for one in given.set), "seed": seed}
            size = {key: getattr(given, key) for key in ("steps", "batch_size", "samples")}
            version, steps = trained_version("scma", team, given.tasks, store, folder, **size, **settings)
            deployed = team.with_version(version)
        runs = evaluate(deployed, given.unseen, store=store, seed=seed, samples=given.eval_samples).runs
    return {
        "reward": by_task(runs, lambda run: run.reward),
        "tokens": by_task(runs, lambda run: reasoner_tokens(run, "reasoner")),
        "cut": fmean(run.calls[0].finish_reason == "length" for run in runs),
        "steps": steps,
    }


def pooled(seeds: list[dict[str, Any]]) -> dict[str, Any]:
    """Seeds are averaged within a problem."""
    means = {
        key: {task: fmean(one[key][task] for one in seeds if task in one[key]) for task in seeds[0][key]}
        for key in ("reward", "tokens")
    }
    steps = [step for one in seeds for step in one["steps"]]
    return means | {"cut": fmean(one["cut"] for one in seeds), "steps": steps, "seeds": seeds}


def unconstrained(team: Team, tasks: list[Task], out: Path) -> dict[str, list[bool]]:
    free = scma([team.agents["reasoner"]], reward=team.reward, constrain=False)
    runs = evaluate(free, tasks, store=out / "unconstrained" / "store.db").runs
    return usable_replies([chain_in(run, free.layout) for run in runs])


def row(method: str, own: dict[str, Any], base: dict[str, Any]) -> dict[str, object]:
    def gaps(key: str) -> list[float]:
        return [value - base[key][task] for task, value in own[key].items() if task in base[key]]

    before, trained = fmean(base["tokens"].values()), own is not base
    rated = [
        fives for one in own["seeds"] if (fives := [s["ratings/5"] for s in one["steps"] if "ratings/5" in s])
    ]
    return {
        "Method": method,
        "Accuracy": f"{fmean(own['reward'].values()):.3f}",
        "Gain": with_interval(gaps("reward"), "+.3f") * trained,
        "Tokens": f"{fmean(own['tokens'].values()):.1f}",
        "Change": with_interval([gap / before for gap in gaps("tokens")], "+.0%") * trained,
        "Cut off": f"{own['cut']:.0%}",
        "Tokens by seed": ", ".join(f"{fmean(one['tokens'].values()):.1f}" for one in own["seeds"]),
        "Ratings of 5, first and last step": ", ".join(
            f"{fmean(one[i] for one in rated):.0%}" for i in (0, -1) if rated
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS)[1:], default=list(METHODS)[1:])
    for name, default in {"steps": 8, "batch-size": 2, "samples": 6, "eval-samples": 1, "unseen": 60}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--unconstrained", type=int, default=12, help="tasks on which replies are left free")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="scma's other settings")
    parser.add_argument("--out", type=Path, default=Path(".mapl-flow/compression"))
    given = parser.parse_args()
    size = [
        Path(given.model).name,
        given.steps,
        given.batch_size,
        given.samples,
        given.eval_samples,
        given.unseen,
    ]
    given.out /= "-".join(map(str, [*size, *given.set]))
    given.tasks = read_tasks(EXAMPLES / "scma" / "tasks.csv")
    given.unseen = read_tasks(EXAMPLES / "scma" / "unseen.csv", limit=given.unseen)
    team = example_team("scma", given.model, given.out)

    results = {
        one: pooled(
            [
                kept(given.out / f"{one}-{seed}.json", partial(measure, one, seed, team, given))
                for seed in given.seeds
            ]
        )
        for one in ["untrained", *given.methods]
    }
    print(markdown([row(method, own, results["untrained"]) for method, own in results.items()]))
    for role in ("segmenter", "scorer"):
        if shares := [
            s[f"usable/{role}"] for own in results.values() for s in own["steps"] if f"usable/{role}" in s
        ]:
            print(f"Constrained, {fmean(shares):.0%} of the {role}'s replies in training were usable.")
    if given.unconstrained:
        free = partial(unconstrained, team, given.tasks[: given.unconstrained], given.out)
        for role, own in kept(given.out / f"unconstrained-{given.unconstrained}.json", free).items():
            print(f"Unconstrained, {sum(own)} of the {role}'s {len(own)} replies were usable.")


if __name__ == "__main__":
    main()
