"""`branch`: a preference pair from one logged run, by drawing one agent's answer again."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mapl_flow.core.answers import answers_in, said
from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.failures import fault_of, met_outage
from mapl_flow.core.lineage import descendants
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Run, derive_seed, now
from mapl_flow.core.tally import counted, why_unfinished
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer, of_one_version
from mapl_flow.jobs.attempt import Attempt, load_models
from mapl_flow.jobs.comparisons import compare_all
from mapl_flow.jobs.job import check_job_size, run_job
from mapl_flow.jobs.logged_outputs import outdated, with_outputs
from mapl_flow.jobs.plans import Plan, agree_on, is_api_judge
from mapl_flow.jobs.scores import score_all
from mapl_flow.rewards import Reward, check_reward, reward_name
from mapl_flow.rewards.judge import Judge
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store
from mapl_flow.store.labels import remove_verdicts
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)

_TAG = "branch:"


@dataclass
class Branching:
    """`preferences` were stored now, and `known` before. In `improved` of the former the branch won."""

    runs: int
    branches: int = 0
    preferences: int = 0
    improved: int = 0
    known: int = 0
    skipped: Counter[str] = field(default_factory=Counter)


def branch(
    replayer: Replayer,
    team: Team,
    logged: Sequence[Run],
    *,
    agents: Sequence[str],
    samples: int,
    seed: int | None,
    concurrency: int,
    confirm: Callable[[Plan], bool],
) -> Branching:
    """Give each run `samples` branches for each agent, counting those that it has, and judge each pair."""
    check_job_size(samples, concurrency)
    if not (reward := team.reward):
        raise InputError(
            f'Team "{team.name}" has no reward to tell which of two runs is better. '
            "Give one, or a judge's file, with --reward."
        )
    logged = of_one_version(logged)
    store, result = replayer.store, Branching(len(logged))
    adopt_old_scores(store, team.name, reward)
    logged = with_outputs(logged, team.output, store)
    runs = {run.id: run for run in logged if fault_of(run) in (None, "team") and not met_outage(run)}
    for run_id in replayer.repeatable([run for run in runs.values() if run.status != "ok"], concurrency)[1]:
        del runs[run_id]
    result.skipped["the logged run went wrong for another reason than an answer"] = len(logged) - len(runs)
    names = _agents_to_draw(team, list(runs.values()), agents)
    check_reward(reward, team.roles, [run.task for run in runs.values()])

    # Each branch, with the agent that was drawn again in it.
    branches: list[tuple[str, Run]] = []
    wanted: list[tuple[Run, str, int]] = []
    # A branch that crashed and gave no pair is made again, as its cause may have been mended since.
    losers = {one.loser for one in store.preferences(team=team.name)}
    for run in runs.values():
        replays = store.runs(source=run.id)
        stored = [one for one in replays if (one.status == "ok" or one.id in losers) and not met_outage(one)]
        stored = with_outputs(stored, team.output, store)
        for name in (name for name in names if answers_in(run, name)):
            own = [one for one in stored if _TAG + name in one.tags and _isolates(run, one)]
            branches += [(name, one) for one in own]
            wanted += [(run, name, draw) for draw in range(len(own), samples)]

    def attempt(run: Run, name: str, draw: int) -> Attempt:
        changes = Changes(resample={name})
        own = None if seed is None else derive_seed(seed, name)
        return replayer.attempt(run, changes, seed=own, draw=draw, scored=False, tags=(_TAG + name,))

    by = reward_name(reward)
    given = (one for one in store.preferences() if one.name == by)
    judged = [one for one in given if one.winner in runs or one.loser in runs]
    remove_verdicts(store, outdated(judged, team.output, store, now()))
    pairs = _comparable(runs, branches, reward, replayer, result)
    for version in {run.version: run for run, _, _ in wanted}.values():
        replayer.team_for(version).check(reward=False)
    if (plan := _plan(replayer, reward, wanted, len(pairs))).uses_api or wanted:
        agree_on(plan, confirm)
    if wanted:
        load_models(replayer.team_for(wanted[0][0]))
        replayer.prepare({run.id: run for run, _, _ in wanted}.values(), concurrency)
        with ProgressBar("Branching", len(wanted)) as bar:
            attempts = (attempt(*one) for one in wanted)
            made = run_job(
                attempts, store, concurrency=concurrency, on_run=bar.add_run, redact=replayer.redact
            )
            fresh = [(name, new) for (_, name, _), new in zip(wanted, made, strict=True)]
        pairs += _comparable(runs, fresh, reward, replayer, result)
    result.branches = len(wanted)
    _judge(reward, pairs, store, result)
    result.skipped = +result.skipped
    return result


def _agents_to_draw(team: Team, runs: Sequence[Run], given: Sequence[str]) -> list[str]:
    """By default those that can be trained, or else all."""
    spoke = list(dict.fromkeys(call.agent for run in runs for call in answers_in(run)))
    if not spoke:
        raise InputError("No agent answered in these runs, or none of them can be branched.")
    for name in given:
        if name not in spoke:
            raise InputError(f'No agent "{name}" answered in these runs. {suggest(name, spoke)}')
    trainable = [name for name in spoke if name in team.agents and team.agents[name].trainable]
    names = list(dict.fromkeys(given)) or trainable or spoke
    greedy = [name for name in names if name in team.agents and team.agents[name].temperature == 0]
    if greedy == names:
        raise InputError(
            f"At temperature 0, {', '.join(greedy)} would answer the same again. "
            "Branch with a copy of the team file that has a higher one."
        )
    if greedy:
        logger.warning(
            "At temperature 0, %s would answer the same again, and is left out.", ", ".join(greedy)
        )
    return [name for name in names if name not in greedy]


def _plan(replayer: Replayer, reward: Reward, wanted: Sequence[tuple[Run, str, int]], undecided: int) -> Plan:
    """Calls are counted as if each branch took the logged run's path."""
    calls = paid = 0
    for run, name, _ in wanted:
        drawn = {call.id for call in answers_in(run, name)}
        drawn |= descendants(run.calls, drawn)
        agents = replayer.team_for(run).agents
        for call in answers_in(run):
            if call.id in drawn or run.origin == "imported":
                calls += 1
                paid += not (call.agent in agents and agents[call.agent].is_local)
    paid += 2 * (len(wanted) + undecided) * is_api_judge(reward)
    in_all = f", and about {counted(paid, 'API call')} in all" * bool(paid)
    summary = f"{len(wanted):,} new branches need about {counted(calls, 'agent call')}{in_all}."
    return Plan(summary, bool(paid))


def _isolates(logged: Run, new: Run) -> bool:
    """An imported run was not made by this graph, so its branch is a whole new run of its task."""
    return not new.drift or logged.origin == "imported"


def _comparable(
    runs: dict[str, Run],
    branches: Sequence[tuple[str, Run]],
    reward: Reward,
    replayer: Replayer,
    result: Branching,
) -> list[tuple[Run, Run]]:
    name = reward_name(reward)
    known = {frozenset((p.winner, p.loser)) for p in replayer.store.preferences() if p.name == name}
    # A crash is no fault of the new answer if the run does not replay without it either.
    crashed = {new.source for _, new in branches if fault_of(new) == "team"}
    _, broken = replayer.repeatable([run for run in runs.values() if run.id in crashed])
    pairs, problems = [], []
    for agent, new in branches:
        logged = runs[new.source or ""]
        if new.status != "ok" and (fault_of(new) != "team" or logged.id in broken):
            result.skipped["the branch did not end well"] += 1
            problems.append(why_unfinished(new))
        elif met_outage(new):
            result.skipped["a provider failed one of the branch's calls"] += 1
        elif not _isolates(logged, new):
            result.skipped["the branch differs from the log before the change"] += 1
            problems.append(new.drift[0])
        elif list(map(said, answers_in(new, agent))) == list(map(said, answers_in(logged, agent))):
            result.skipped["the agent answered the same again"] += 1
        elif "ok" not in (logged.status, new.status):
            result.skipped["the two runs tie"] += 1
        elif frozenset((logged.id, new.id)) in known:
            result.known += 1
        else:
            pairs.append((logged, new))
    if problems:
        logger.warning("%d of the branches cannot be used. The first: %s", len(problems), problems[0])
    return pairs


def _judge(reward: Reward, pairs: Sequence[tuple[Run, Run]], store: Store, result: Branching) -> None:
    """Each verdict is stored as soon as it is known."""
    ended = (run for pair in pairs for run in pair if run.status == "ok")
    runs = {} if isinstance(reward, Judge) else {run.id: run for run in ended}
    given = score_all(reward, list(runs.values()), store, reuse=True, label="Scoring")
    compared = compare_all(reward, pairs, store, scores=dict(zip(runs, given, strict=True)), label="Judging")
    outcomes = Counter(one.outcome for one in compared)
    result.preferences, result.improved = outcomes[1] + outcomes[-1], outcomes[-1]
    result.skipped.update({"the two runs tie": outcomes[0], "the reward gave no value": outcomes[None]})
    if errors := [one.error for one in compared if one.error]:
        logger.warning("The reward failed on %s. The first: %s", counted(len(errors), "pair"), errors[0])
