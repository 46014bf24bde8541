"""Scoring a version on tasks, alone or against another, with intervals."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from mapl_flow import logged_prompts
from mapl_flow.errors import InputError, MaplFlowError, suggest
from mapl_flow.intervals import Difference, Interval, interval, paired
from mapl_flow.jobs import check_job_size
from mapl_flow.progress import ProgressBar
from mapl_flow.records import CONCURRENCY, Run, Task, digest
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.rollouts import Rollouts
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.releases import Scores
from mapl_flow.tally import Tally
from mapl_flow.tasks import Tasks, as_tasks
from mapl_flow.team import Team, with_reward
from mapl_flow.versions import Version

logger = logging.getLogger(__name__)

_MOST_PROMPTS = 200
# For the reward (None) and each metric, the mean of each task's samples, by the task's id.
_PerTask = dict[str | None, dict[str, float]]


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
    tasks: Tasks | None = None,
    *,
    agent: str | None = None,
    limit: int | None = None,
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
    With `agent`, that one is asked its newest `limit` logged prompts alone, and no tool is run. It is scored
    against the logged answers, unless `reward` is given.
    """
    check_job_size(samples, concurrency)
    store, team = as_store(store), with_reward(team, reward)
    if agent is not None:
        team.reward = team.reward if reward else logged_prompts.match
    elif tasks is None:
        raise InputError("Give the tasks to evaluate on, or an agent to ask its logged prompts.")
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be 1 or more, not {limit}.")
    given = None if tasks is None else as_tasks(tasks, team.name, store)
    if not team.reward:
        raise InputError(
            f'Team "{team.name}" has no reward to be scored by. Add "reward:" to its file, or give a reward.'
        )
    teams, scored_by = _versions(team, version, against, store), reward_name(team.reward)
    # The task that each one counts as. An agent's prompts within a run are not independent.
    if agent is None:
        units = [(task, task) for task in (given or [])[:limit]]
    else:
        if agent not in teams[0].agents:
            raise InputError(f'Team "{team.name}" has no agent "{agent}". {suggest(agent, teams[0].agents)}')
        found = logged_prompts.references(agent, teams, given, store)
        units = [(logged_prompts.task_of(one), one.run.task) for one in found[: limit or _MOST_PROMPTS]]
        teams = [logged_prompts.alone(one, agent) for one in teams]
        logger.info("Asking %d of the %d logged prompts that no training saw.", len(units), len(found))
    chosen, counts_as = [task for task, _ in units], {task.id: unit for task, unit in units}
    for one in teams:
        one.check(chosen)

    def run(one: Team) -> Evaluation:
        made = evaluation_runs(one._version_name, one, chosen, store, samples, seed, concurrency, progress)
        runs = tuple(replace(run, task=counts_as[run.task.id]) for run in made)
        keep_scores(store, one, scored_by, runs, agent)
        return summarize_runs(one._version_name, one, chosen, runs)

    result, *others = map(run, teams)
    if not others:
        return result
    return replace(result, against=others[0], difference=paired_difference(result.runs, others[0].runs))


def _versions(
    team: Team, version: Version | str | None, against: Version | str | None, store: Store
) -> list[Team]:
    ours = team if version is None else team.with_version(version, store)._for_run()
    if against is None:
        return [ours]
    theirs = team.with_version(against, store)._for_run()
    if theirs._version_name == ours._version_name:
        trained = store.versions(team.name)
        fix = f'Choose another version: the newest is "{trained[-1]}".' if trained else "Train one first."
        raise InputError(f'The version "{ours._version_name}" cannot be set against itself. {fix}')
    return [ours, theirs]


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


def keep_scores(store: Store, team: Team, reward: str, runs: Sequence[Run], agent: str | None = None) -> None:
    """For `promote` to go by."""
    values = _per_task(runs).get(None, {})
    scores = {run.task.id: values.get(run.task.id) for run in runs}
    store._releases.add_scores(Scores(team.name, team._version_name, reward, agent, scores))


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
    found = {name: gap for name, own in ours.items() if (gap := paired(own, theirs.get(name, {})))}
    if None not in found:
        raise MaplFlowError("No task was scored for both versions, so they cannot be compared.")
    return replace(found[None], metrics={name: gap for name, gap in found.items() if name is not None})


def _per_task(runs: Sequence[Run]) -> _PerTask:
    """Samples of one task are not independent, so the task is the unit of every interval."""
    values: dict[str | None, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.reward is not None:
            for name, value in [(None, run.reward), *run.metrics.items()]:
                values[name][run.task.id].append(value)
    return {name: {task: fmean(own) for task, own in by_task.items()} for name, by_task in values.items()}
