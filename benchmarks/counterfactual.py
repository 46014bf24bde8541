"""Counterfactual credit against its baseline, with a real model, on unseen tasks.

routing: doubly robust against winner-take-all. free-rider: leave-one-out against the shared reward, which
goes on training until it has made as many model calls. Each result is kept as it ends.
"""

import argparse
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from learning import EXAMPLES, Steps, by_task, kept, markdown, with_interval
from safetensors.torch import load_file

from mapl_flow import Store, Task, Team, evaluate, load_team, read_tasks, train
from mapl_flow.data.feedback.groups import by_task as groups_of
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs.encoders import SENTENCES
from mapl_graphs.layouts import Routing
from mapl_graphs.routers.decisions import decided_in
from mapl_graphs.routers.learned import LearnedRouter
from mapl_graphs.routers.measures import routing_row
from mapl_trainers import Episode, Learner, policy_step
from mapl_trainers.cofi.advantages import centred
from mapl_trainers.cofi.leave_one_out import LeftOut
from mapl_trainers.cofi.routing_credit import doubly_robust_credit, winner_take_all
from mapl_trainers.cofi.trainer import CoFi
from mapl_trainers.loop.learner import adapters_of

TEAMS = {
    "routing": ("cofi", "doubly-robust", "winner-take-all"),
    "free-rider": ("free-rider", "leave-one-out", "shared"),
}
# A run of the free rider's team makes 3 calls, and its replays make the reviewer's again, twice.
CALLS_WITH_REPLAYS = 5 / 3


def learners_for(team: Team, seed: int) -> dict[str, Learner]:
    return {name: Learner(agent, CoFi(seed=seed)) for name, agent in team.agents.items()}


class Midway(Steps):
    """Keeps the team as it was at its first checkpoint."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team, self.team = team, None

    def on_checkpoint(self, step: int, path: Path) -> None:
        if not self.team:
            learners = learners_for(self._team, 0)
            for learner in learners.values():
                learner.restore(load_file(path))
            self.team = self._team.with_adapters(f"step {step}", adapters_of(learners))


def scored(team: Team, tasks: list[Task], store: Store, seed: int, samples: int) -> dict[str, Any]:
    runs = evaluate(team, tasks, store=store, seed=seed, samples=samples).runs
    measures = routing_row(team, runs, "category") if isinstance(team.layout, Routing) else {}
    return {"scores": by_task(runs, lambda run: run.reward), "measures": measures}


def trained(team: Team, credit: str, seed: int, given: argparse.Namespace) -> dict[str, Any]:
    steps = math.ceil(given.steps * CALLS_WITH_REPLAYS) if credit == "shared" else given.steps
    settings = given.settings | {"checkpoint_every": given.steps, "kl": 0}
    with Store(given.out / f"{credit}-{seed}" / "store.db") as store:
        hook = Midway(team)
        version = train(
            "cofi",
            team,
            tasks=given.tasks,
            store=store,
            hooks=[hook],
            credit=credit,
            steps=steps,
            seed=seed,
            **settings,
        )
        teams = {given.steps: hook.team, steps: team.with_version(version)}
        result = {
            str(at): scored(one, given.unseen, store, seed, given.eval_samples) for at, one in teams.items()
        }
    return {"at": result, "steps": hook.metrics}


def gradient_noise(team: Team, given: argparse.Namespace) -> dict[str, dict[str, float]]:
    """At the starting weights: each task's gradient from 4 runs, under both credits from the same runs."""
    learners, store = learners_for(team, 0), Store(given.out / "noise" / "store.db")
    team = team.with_adapters("start", adapters_of(learners))
    tasks, (_, ours, theirs) = given.tasks[: given.noise_tasks], TEAMS[given.team]
    if isinstance(layout := team.layout, Routing):
        # As after a training's warm-up.
        early = given.tasks[-4 * CoFi(**given.settings).warmup :]
        router = team.learned = LearnedRouter(layout.candidates, True, SENTENCES, tau=1, epsilon=0.05)
        warm = decided_in(Rollouts(team, early, store, "rollout", 4, 0))
        router = team.learned = router.fitted([decision for _, decision in warm])
    runs = list(Rollouts(team, tasks, store, "rollout", 4, 1))
    if isinstance(layout, Routing):
        decided = decided_in(runs)
        own = {run.id: doubly_robust_credit(one, router, unseen=False) for run, one in decided}
        other = [Episode(run, winner_take_all(one)) for run, one in decided]
    else:
        own = LeftOut(store, "empty", 1).credits(team, runs, list(learners))
        other = centred(runs, {run.id: dict.fromkeys(learners, run.reward) for run in runs})

    found = {}
    for credit, episodes in {ours: centred(runs, own), theirs: other}.items():
        total, squares = 0, 0.0
        for group in groups_of(runs):
            for update in policy_step(
                CoFi(kl=0), learners, [e for e in episodes if e.run in group], group
            ).updates:
                update()
            parameters = [p for learner in learners.values() for p in learner.adapter.parameters()]
            gradient = torch.cat(
                [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
            )
            total, squares = total + gradient, squares + gradient.double().square().sum().item()
            for learner in learners.values():
                learner.optimizer.zero_grad()
        n, of_sum = len(tasks), total.double().square().sum().item()
        variance = (squares - of_sum / n) / (n - 1)
        found[credit] = {"variance": variance, "squared mean": of_sum / n**2 - variance / n}
    return found


def row(label: str, steps: int, seeds: list[Mapping[str, Any]]) -> dict[str, object]:
    ends = [one["at"][str(steps)] for one in seeds]
    means = [fmean(end["scores"].values()) for end in ends]
    made = [sum(m.get("calls", 0) + m.get("replay_calls", 0) for m in one["steps"][:steps]) for one in seeds]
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
    parser.add_argument("team", choices=TEAMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--eval-samples", type=int, default=4)
    parser.add_argument("--noise-tasks", type=int, default=24, help="for the gradient's variance; 0 for none")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="cofi's other settings")
    parser.add_argument("--out", type=Path, default=Path(".mapl-flow/counterfactual"))
    given = parser.parse_args()
    example, ours, theirs = TEAMS[given.team]
    given.settings = dict(one.split("=", 1) for one in given.set)
    given.out /= "-".join([given.team, str(given.steps), str(given.eval_samples), *given.set])
    given.tasks, given.unseen = (
        read_tasks(EXAMPLES / example / f"{file}.csv") for file in ("tasks", "unseen")
    )
    team = load_team(EXAMPLES / example / "team.yaml")

    results: dict[str, list[Any]] = {ours: [], theirs: []}
    for seed in given.seeds:
        for credit, own in results.items():
            own.append(kept(given.out / f"{credit}-{seed}.json", partial(trained, team, credit, seed, given)))
    with Store(given.out / "base" / "store.db") as store:
        base = kept(
            given.out / "base.json", partial(scored, team, given.unseen, store, 0, given.eval_samples)
        )
    rows = [row("untrained", 0, [{"at": {"0": base}, "steps": []}])]
    print(
        markdown(rows + [row(credit, int(at), own) for credit, own in results.items() for at in own[0]["at"]])
    )
    for at in results[theirs][0]["at"]:
        pairs = [
            (a["at"][str(given.steps)]["scores"], b["at"][at]["scores"])
            for a, b in zip(*results.values(), strict=True)
        ]
        of_tasks = [fmean(a[task] - b[task] for a, b in pairs) for task in pairs[0][0]]
        of_seeds = [fmean(a.values()) - fmean(b.values()) for a, b in pairs]
        print(f"{ours} less {theirs} at {at} steps: {with_interval(of_tasks, '+.3f')} over tasks, ", end="")
        print(f"{with_interval(of_seeds, '+.3f')} over seeds")
    if given.noise_tasks:
        noise = kept(given.out / f"noise-{given.noise_tasks}.json", partial(gradient_noise, team, given))
        for credit, own in noise.items():
            ratio = f"{own['variance'] / own['squared mean']:.1f}" if own["squared mean"] > 0 else "unknown"
            print(f"{credit}: gradient variance {own['variance']:.3g}, or {ratio} times its squared mean")


if __name__ == "__main__":
    main()
