"""Scoring a version on tasks, alone or against another, with intervals."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

from mapl_flow.errors import InputError, MaplFlowError
from mapl_flow.jobs import check_job_size
from mapl_flow.progress import ProgressBar
from mapl_flow.records import CONCURRENCY, Run, Task, digest
from mapl_flow.rewards import Reward
from mapl_flow.rollouts import Rollouts
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.tally import Tally
from mapl_flow.tasks import Tasks, as_tasks
from mapl_flow.team import Team, with_reward
from mapl_flow.versions import Version

logger = logging.getLogger(__name__)

Interval = tuple[float, float]
# For the reward (None) and each metric, the mean of each task's samples, by the task's id.
_PerTask = dict[str | None, dict[str, float]]


@dataclass(frozen=True)
class Difference:
    """A version less the one that it is set against, over the `n` tasks that both were scored on."""

    n: int
    mean: float
    ci95: Interval | None
    metrics: Mapping[str, "Difference"] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """`n` counts distinct tasks with a reward, and `failed` the runs that failed or got none.

    `seen` counts the tasks whose input the version was trained on. One task gives no interval.
    """

    version: str
    n: int
    failed: int
    seen: int
    mean: float
    ci95: Interval | None
    metrics: Mapping[str, float]
    runs: tuple[Run, ...] = field(repr=False)
    against: "Evaluation | None" = None
    difference: Difference | None = None


def evaluate(
    team: Team,
    tasks: Tasks,
    *,
    reward: Reward | str | None = None,
    version: Version | str | None = None,
    against: Version | str | None = None,
    store: StoreLike = None,
    samples: int = 1,
    seed: int = 0,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
) -> Evaluation:
    """Score `version`, by default the team's own, with the agents' own sampling settings.

    Local agents of both versions get the same random numbers, which narrows the difference's interval.
    """
    check_job_size(samples, concurrency)
    store, chosen = as_store(store), as_tasks(tasks)
    team = with_reward(team, reward)
    if not team.reward:
        raise InputError(
            f'Team "{team.name}" has no reward to be scored by. Add "reward:" to its file, or give a reward.'
        )
    ours = team if version is None else team.with_version(version, store)
    theirs = None if against is None else team.with_version(against, store)
    if theirs and theirs._version_name == ours._version_name:
        trained = store.versions(team.name)
        fix = f'Choose another version: the newest is "{trained[-1]}".' if trained else "Train one first."
        raise InputError(f'The version "{ours._version_name}" cannot be set against itself. {fix}')
    team.check(chosen)

    def run(one: Team) -> Evaluation:
        runs = evaluation_runs(one._version_name, one, chosen, store, samples, seed, concurrency, progress)
        return summarize_runs(one._version_name, one, chosen, runs)

    result = run(ours)
    if not theirs:
        return result
    other = run(theirs)
    return replace(result, against=other, difference=paired_difference(result.runs, other.runs))


def evaluation_runs(
    label: str,
    team: Team,
    tasks: Sequence[Task],
    store: Store,
    samples: int,
    seed: int,
    concurrency: int,
    progress: bool,
) -> tuple[Run, ...]:
    with ProgressBar(f"Evaluating {label}", len(tasks) * samples, show=progress) as bar:
        return tuple(Rollouts(team, tasks, store, "eval", samples, seed, None, concurrency, bar.add_run))


def summarize_runs(label: str, team: Team, tasks: Sequence[Task], runs: tuple[Run, ...]) -> Evaluation:
    tally, values = Tally(runs), _per_task(runs)
    if None not in values:
        raise MaplFlowError(" ".join([f"No run of {label} could be scored.", *tally.problems()]))
    tally.warn()
    seen = len({digest(task.input) for task in tasks} & set(team.version.inputs if team.version else ()))
    if seen:
        logger.warning(
            "%s was trained on %d of these tasks, which flatters its score. "
            "Use others: --skip N passes over the first N.",
            team.version,
            seen,
        )
    rewards = list(values[None].values())
    metrics = {name: fmean(own.values()) for name, own in values.items() if name is not None}
    failed = tally.failed + tally.unscored
    return Evaluation(
        team._version_name, len(rewards), failed, seen, fmean(rewards), interval(rewards), metrics, runs
    )


def paired_difference(runs: Sequence[Run], against: Sequence[Run]) -> Difference:
    ours, theirs = _per_task(runs), _per_task(against)
    found = {}
    for name, own in ours.items():
        if gaps := [
            value - theirs[name][task] for task, value in own.items() if task in theirs.get(name, ())
        ]:
            found[name] = Difference(len(gaps), fmean(gaps), interval(gaps))
    if None not in found:
        raise MaplFlowError("No task was scored for both versions, so they cannot be compared.")
    return replace(found[None], metrics={name: gap for name, gap in found.items() if name is not None})


def interval(values: Sequence[float]) -> Interval | None:
    """Student's 95% interval for the mean."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
    return fmean(values) - half, fmean(values) + half


def _per_task(runs: Sequence[Run]) -> _PerTask:
    """Samples of one task are not independent, so the task is the unit of every interval."""
    values: dict[str | None, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.reward is not None:
            for name, value in [(None, run.reward), *run.metrics.items()]:
                values[name][run.task.id].append(value)
    return {name: {task: fmean(own) for task, own in by_task.items()} for name, by_task in values.items()}
