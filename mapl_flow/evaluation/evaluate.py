"""Scoring a version on tasks, alone or against another, with intervals."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from mapl_flow.core.caps import CapError
from mapl_flow.core.errors import InputError, MaplFlowError, suggest
from mapl_flow.core.records import CONCURRENCY, Run, Task, digest, now
from mapl_flow.core.stats import Difference, Interval
from mapl_flow.core.tally import Tally, counted
from mapl_flow.core.variables import holding
from mapl_flow.core.versions import LIVE, Version
from mapl_flow.data.tasks.read import Tasks, as_tasks
from mapl_flow.evaluation import single_agent, version_use
from mapl_flow.evaluation.basis import app_of, conversations_of, place_of, questions_of, retrieved_in
from mapl_flow.evaluation.turns import Turns
from mapl_flow.evaluation.verdicts import (
    Conversations,
    Outcomes,
    Result,
    Verdict,
    outcomes_of,
    problem_of,
    results,
)
from mapl_flow.jobs.job import check_job_size
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.runtime.job_scope import compared
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.releases import Scores
from mapl_flow.teams.team import Team, with_reward

logger = logging.getLogger(__name__)

_MOST_PROMPTS = 200


@dataclass(frozen=True)
class Evaluation:
    """`n` counts the distinct tasks in the mean, and `failed` the runs that failed or got no reward.

    A run that the team failed is in the mean, at the floor. `metrics` are over the runs with a reward.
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
    against the logged answers, unless `reward` is given. An evaluation with no verdict raises MaplFlowError.
    """
    check_job_size(samples, concurrency)
    store = as_store(store)
    team = with_reward(team, reward, store)
    if agent is not None:
        team.reward = team.reward if reward else single_agent.match
    elif tasks is None:
        raise InputError("Give the tasks to evaluate on, or an agent to ask its logged prompts.")
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be 1 or more, not {limit}.")
    given = None if tasks is None else as_tasks(tasks, team.name, store)
    if not team.reward:
        raise InputError(
            f'Team "{team.name}" has no reward to be scored by. Add "reward:" to its file, or give a reward.'
        )
    teams, app = _versions(team, version, against, store), app_of(team)
    # The task that each one counts as. An agent's prompts within a run are not independent.
    if agent is None:
        units = [(task, task) for task in (given or [])[:limit]]
    else:
        for one in (one for one in teams if agent not in one.agents):
            if one.agents:
                raise InputError(f'Team "{team.name}" has no agent "{agent}". {suggest(agent, one.agents)}')
            raise InputError(
                f"At {one.version_name}, the graph's own models answer, and none can be asked alone. "
                "Evaluate the whole team with --tasks."
            )
        found = single_agent.references(agent, teams, given, store)
        versions = {one.name: one for one in store.versions(team.name)}
        units = [
            (single_agent.task_of(one, versions), one.run.task) for one in found[: limit or _MOST_PROMPTS]
        ]
        if teams[0].version and not single_agent.is_in_graph(teams[0], agent):
            uncalled: Outcomes = {unit.id: ["uncalled"] for _, unit in units}
            side = Side(agent, teams[0], app)
            _keep(store, [side], {side: uncalled}, agent)
            raise MaplFlowError(
                f'There is no verdict on {teams[0].version}: the graph does not use the Agent "{agent}". '
                "Have it call that in place of its own chat model. "
                "If it does, evaluate the whole team with --tasks."
            )
        teams = [single_agent.alone(one, agent) for one in teams]
        logger.info("Asking %d of the %d logged prompts that no training saw.", len(units), len(found))
    chosen, counts_as = [task for task, _ in units], {task.id: unit for task, unit in units}
    for one in teams:
        one.check(chosen)
    named = {one.version_name: one for one in reversed(teams)}
    turns = Turns(named, chosen, store, samples, seed, concurrency, progress)
    sides = judge(turns, dict.fromkeys(named, app), agent, counts_as)
    if problems := [side.problem for side in sides if side.problem]:
        raise MaplFlowError(" ".join(problems))
    *other, ours = (side.evaluation for side in sides)
    assert ours
    return replace(ours, against=other[0] if other else None)


def _versions(
    team: Team, version: Version | str | None, against: Version | str | None, store: Store
) -> list[Team]:
    ours = team if version is None else team.with_version(version, store).for_run()
    if against is None:
        return [ours]
    theirs = team.with_version(against, store).for_run()
    if theirs.version_name == ours.version_name:
        trained = store.versions(team.name)
        fix = f'Choose another version: the newest is "{trained[-1]}".' if trained else "Train one first."
        raise InputError(f'The version "{ours.version_name}" cannot be set against itself. {fix}')
    return [ours, theirs]


@dataclass(eq=False)
class Side:
    """One team's part in an evaluation. It has a score, or a `problem` that says why not, or both."""

    label: str
    team: Team
    app: str
    runs: tuple[Run, ...] = ()
    outcomes: Outcomes = field(default_factory=dict)
    conversations: Conversations = field(default_factory=dict)
    problem: str | None = None
    evaluation: Evaluation | None = None


def judge(
    turns: Turns,
    apps: Mapping[str, str],
    agent: str | None = None,
    counts_as: Mapping[str, Task] | None = None,
) -> list[Side]:
    """Run each team, set it against the first, and store the outcomes for `promote` to go by."""
    teams, tasks, store = turns.teams, turns.tasks, turns.store
    units = list(counts_as.values()) if counts_as else tasks
    conversations = conversations_of(store, next(iter(teams.values())).name, units)
    sides = [Side(label, team, apps[label], conversations=conversations) for label, team in teams.items()]
    try:
        with holding(compared, "versions" if len(teams) > 1 else "nothing"):
            made = turns.runs()
    except (InputError, CapError):
        raise
    except MaplFlowError:
        # Or a version whose only evaluation broke off would pass for one that has had none.
        void: Outcomes = {task.id: ["void"] for task in tasks}
        _keep(store, sides, dict.fromkeys(sides[len(sides) > 1 :], void), agent)
        raise
    changes = dict(zip(teams, _changes(list(teams.values()), store), strict=True))
    for side in sides:
        runs = made[side.label]
        side.runs = tuple(replace(run, task=counts_as[run.task.id]) for run in runs) if counts_as else runs
        side.outcomes = outcomes_of(side.runs)
        _check(side, changes[side.label])
    first, *others = sides
    sound = [side for side in sides if not side.problem]
    scored = results(*(side.outcomes for side in sound), conversations=conversations) if sound else []
    for side, result in zip(sound, scored, strict=True):
        side.evaluation = _summary(side, result, tasks) if result.n else None

    decided = [] if others else sound
    for side in (side for side in others if not (side.problem or first.problem)):
        verdict = Verdict.of(side.outcomes, first.outcomes)
        changed = sorted({*changes[side.label], *changes[first.label]})
        if problem := verdict.problem or turns.tilt(made, side.label, first.label, changed):
            side.problem = f"There is no verdict on {side.label} against {first.label}: {problem}."
        elif side.evaluation:
            difference = paired_difference(side.runs, first.runs, conversations)
            side.evaluation = replace(side.evaluation, difference=difference)
            decided += [first, side]

    kept: dict[Side, Outcomes] = {}
    for side in sides:
        if side in decided or problem_of(side.outcomes):
            kept[side] = side.outcomes
        # That the others got no verdict is no mark against the one that they were set against.
        elif side is not first:
            kept[side] = {task: ["void"] for task in side.outcomes}
    _keep(store, sides, kept, agent)
    return sides


def _keep(store: Store, sides: Sequence[Side], kept: Mapping[Side, Outcomes], agent: str | None) -> None:
    """They get one time, which shows that they were run side by side."""
    versions, ended = [(side.team.name, side.team.version_name) for side in sides], now()
    for side, version in zip(sides, versions, strict=True):
        # Two files may give their teams one name, and a score must be that of the version alone.
        if side in kept and versions.count(version) == 1:
            reward = side.team.reward
            assert reward
            scores = Scores(
                team=side.team.name,
                version=side.team.version_name,
                reward=reward_name(reward),
                agent=agent,
                scores=kept[side],
                created_at=ended,
                app=side.app,
                reward_place=place_of(reward),
                questions=None if agent else questions_of(side.team, side.runs),
                conversations=side.conversations,
                retrieved=retrieved_in(side.runs),
            )
            store.releases.add_scores(scores)


def _changes(teams: Sequence[Team], store: Store) -> list[list[str]]:
    """What each team's runs must reach for the verdict to be about its version."""
    first, *others = teams
    if not others:
        live = store.version(first.name, LIVE) if first.version else None
        return [version_use.changes(first.version, live) or version_use.changes(first.version, None)]
    found = [version_use.changes(one.version, first.version) for one in others]
    # An older version may well have parts that these tasks do not reach.
    shown = any(changed and one.name == first.name for one, changed in zip(others, found, strict=True))
    return [[] if shown else version_use.changes(first.version, None), *found]


def _check(side: Side, changed: Sequence[str]) -> None:
    tally = Tally(side.runs)
    if problem := problem_of(side.outcomes):
        causes = [*tally.problems(), *tally.caught()]
        side.problem = " ".join([f"There is no verdict on {side.label}: {problem}.", *causes])
    elif problem := version_use.why_uncalled(side.team.version, changed, side.runs):
        side.problem = f"There is no verdict on {side.label}. {problem}"
        side.outcomes = {task: ["uncalled"] for task in side.outcomes}
    else:
        tally.warn()


def _summary(side: Side, result: Result, tasks: Sequence[Task]) -> Evaluation:
    version = side.team.version
    if result.failed:
        logger.warning(
            "The score of %s counts %s as %g.", side.label, counted(result.failed, "failed run"), result.floor
        )
    seen = len({digest(task.input) for task in tasks} & set(version.inputs if version else ()))
    if seen:
        logger.warning(
            "%s was trained on %d of these tasks, which flatters its score. "
            "Use others: --skip N passes over the first N.",
            version,
            seen,
        )
    metrics = {name: fmean(map(fmean, own.values())) for name, own in _metrics(side.runs).items()}
    failed = sum(isinstance(one, str) for own in side.outcomes.values() for one in own)
    name = side.team.version_name
    return Evaluation(name, result.n, failed, seen, result.mean, result.ci95, metrics, side.runs)


def paired_difference(
    runs: Sequence[Run], against: Sequence[Run], conversations: Conversations | None = None
) -> Difference:
    """The verdict's difference, and each metric's."""
    theirs = _metrics(against)
    metrics = {
        name: Verdict.of(own, theirs.get(name, {}), conversations) for name, own in _metrics(runs).items()
    }
    whole = Verdict.of(outcomes_of(runs), outcomes_of(against), conversations).difference
    return replace(whole, metrics={name: one.difference for name, one in metrics.items() if one.gaps})


def _metrics(runs: Sequence[Run]) -> dict[str, dict[str, list[float]]]:
    """Each metric's values, by task. A metric has no floor, as less of it may be better."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for name, value in run.metrics.items():
            values[name][run.task.id].append(value)
    return values
