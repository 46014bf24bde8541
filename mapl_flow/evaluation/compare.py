"""Several teams or versions on the same tasks, seeds and reward: how each scores, and what a run costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from mapl_flow.core.costs import cost_of, tokens_of
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import CONCURRENCY, LOCAL, Run
from mapl_flow.core.stats import Difference, Interval
from mapl_flow.data.tasks.read import Tasks, as_tasks
from mapl_flow.evaluation.basis import app_of
from mapl_flow.evaluation.evaluate import Side, judge
from mapl_flow.evaluation.turns import Turns
from mapl_flow.jobs.job import check_job_size
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.store import StoreLike, as_store
from mapl_flow.teams.load_reward import load_reward
from mapl_flow.teams.team import Team, with_reward


@dataclass(frozen=True)
class Entry:
    """One team's results, as in an `Evaluation`. `difference` is this team less the first.

    `calls`, `tokens` and `cost` are means, and `latency` the median in seconds, over runs that ended well.
    """

    label: str
    team: str
    version: str
    n: int
    failed: int
    seen: int
    mean: float | None
    ci95: Interval | None
    metrics: Mapping[str, float]
    difference: Difference | None
    calls: float | None
    tokens: float | None
    cost: float | None
    latency: float | None
    runs: tuple[Run, ...] = field(repr=False)


@dataclass(frozen=True)
class Comparison:
    """`problems` say why a team has no score, or no verdict against the first."""

    reward: str
    teams: tuple[Entry, ...]
    problems: tuple[str, ...] = ()


def score_teams(
    teams: Mapping[str, Team],
    tasks: Tasks,
    *,
    reward: Reward | str | None = None,
    store: StoreLike = None,
    samples: int = 1,
    seed: int = 0,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
) -> Comparison:
    """Evaluate each team, given by a label, at its own version. All are checked before any is run."""
    check_job_size(samples, concurrency)
    opened = as_store(store)
    chosen = as_tasks(tasks, next(iter(teams.values())).name, opened)
    shared = load_reward(reward) if reward else _shared_reward(teams)
    ready = {label: with_reward(team, shared) for label, team in teams.items()}
    for label, team in ready.items():
        try:
            team.check(chosen)
        except InputError as error:
            raise InputError(f"{label}: {error}") from error
    apps = {label: app_of(team) for label, team in ready.items()}
    sides = judge(Turns(ready, chosen, opened, samples, seed, concurrency, progress), apps)
    problems = tuple(side.problem for side in sides if side.problem)
    return Comparison(reward_name(shared), tuple(map(_entry, sides)), problems)


def _shared_reward(teams: Mapping[str, Team]) -> Reward:
    names = {label: reward_name(team.reward) if team.reward else "none" for label, team in teams.items()}
    if len(set(names.values())) > 1:
        listed = ", ".join(f"{label} has {name}" for label, name in names.items())
        raise InputError(
            f"Scores by different rewards cannot be compared: {listed}. Choose one for all with --reward."
        )
    if not (reward := next(iter(teams.values())).reward):
        raise InputError("These teams have no reward to be scored by. Choose one with --reward.")
    return reward


def _entry(side: Side) -> Entry:
    """A team that could not be scored keeps its row, as the others' runs were paid for."""
    team, runs, own = side.team, side.runs, side.evaluation
    # A run that failed early would make its team look cheap and quick.
    ended = [run for run in runs if run.status == "ok"]
    calls = [call for run in ended for call in run.calls if call.kind == "model" and call.status == "ok"]
    paid = [call for call in calls if not (call.model or "").startswith(LOCAL)]
    return Entry(
        label=side.label,
        team=team.name,
        version=team.version_name,
        n=own.n if own else 0,
        failed=sum(run.reward is None for run in runs),
        seen=own.seen if own else 0,
        mean=own.mean if own else None,
        ci95=own.ci95 if own else None,
        metrics=own.metrics if own else {},
        difference=own.difference if own else None,
        calls=len(calls) / len(ended) if ended else None,
        tokens=_per_run([tokens_of(call) for call in calls], len(ended)),
        cost=_per_run([cost_of(call) for call in paid], len(ended)),
        latency=median(run.latency for run in ended) if ended else None,
        runs=runs,
    )


def _per_run(amounts: Sequence[float | None], runs: int) -> float | None:
    """Unknown if any call's amount is, as part of a total would pass for a saving."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) / runs if known and len(known) == len(amounts) else None
