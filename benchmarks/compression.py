"""SCMA beside plain GRPO, a flat length penalty and a frozen scorer, with a real model, on unseen problems.

Each result is kept as it ends.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from learning import EXAMPLES, Steps, by_task, kept, markdown, with_interval

from mapl_flow import Store, Task, Team, evaluate, load_team, read_tasks, train
from mapl_graphs import scma, single
from mapl_graphs.reasoners.chain import chain_in, reasoner_tokens, usable_replies

METHODS: dict[str, dict[str, Any]] = {
    "untrained": {},
    "scma": {},
    "grpo": {"penalty": "none"},
    "flat": {"penalty": "flat"},
    "frozen-scorer": {"frozen_scorer": True},
}


def measure(method: str, team: Team, given: argparse.Namespace) -> dict[str, Any]:
    hook, deployed = Steps(), single([team.agents["reasoner"]], name=team.name, reward=team.reward)
    with Store(given.out / method / "store.db") as store:
        if method != "untrained":
            settings = {**METHODS[method], **dict(one.split("=", 1) for one in given.set)}
            size = {key: getattr(given, key) for key in ("steps", "batch_size", "samples", "seed")}
            version = train("scma", team, tasks=given.tasks, store=store, hooks=[hook], **size, **settings)
            deployed = team.with_version(version)
        runs = evaluate(deployed, given.unseen, store=store, seed=given.seed, samples=given.eval_samples).runs
    return {
        "reward": by_task(runs, lambda run: run.reward),
        "tokens": by_task(runs, lambda run: reasoner_tokens(run, "reasoner")),
        "cut": fmean(run.calls[0].finish_reason == "length" for run in runs),
        "steps": hook.metrics,
    }


def unconstrained(team: Team, tasks: list[Task], out: Path) -> dict[str, list[bool]]:
    free = scma([team.agents["reasoner"]], reward=team.reward, constrain=False)
    runs = evaluate(free, tasks, store=out / "unconstrained" / "store.db").runs
    return usable_replies([chain_in(run, free.layout) for run in runs])


def row(method: str, own: dict[str, Any], base: dict[str, Any]) -> dict[str, object]:
    def gaps(key: str) -> list[float]:
        return [value - base[key][task] for task, value in own[key].items() if task in base[key]]

    before, trained = fmean(base["tokens"].values()), own is not base
    rated = [step for step in own["steps"] if "ratings/5" in step]
    return {
        "Method": method,
        "Accuracy": f"{fmean(own['reward'].values()):.3f}",
        "Gain": with_interval(gaps("reward"), "+.3f") * trained,
        "Tokens": f"{fmean(own['tokens'].values()):.1f}",
        "Change": with_interval([gap / before for gap in gaps("tokens")], "+.0%") * trained,
        "Cut off": f"{own['cut']:.0%}",
        "Ratings of 5, first and last step": ", ".join(
            f"{s['ratings/5']:.0%}" for s in rated[:1] + rated[-1:]
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS)[1:], default=list(METHODS)[1:])
    for name, default in {"steps": 8, "batch-size": 2, "samples": 6, "eval-samples": 1, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--unconstrained", type=int, default=12, help="tasks on which replies are left free")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="scma's other settings")
    parser.add_argument("--out", type=Path, default=Path(".mapl-flow/compression"))
    given = parser.parse_args()
    size = [given.steps, given.batch_size, given.samples, given.eval_samples, given.seed]
    given.out /= "-".join(map(str, [*size, *given.set]))
    given.tasks, given.unseen = (
        read_tasks(EXAMPLES / "scma" / f"{file}.csv") for file in ("tasks", "unseen")
    )
    team = load_team(EXAMPLES / "scma" / "team.yaml")

    methods = ["untrained", *given.methods]
    results = {one: kept(given.out / f"{one}.json", partial(measure, one, team, given)) for one in methods}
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
