"""Counting what a team's logs hold for each agent. No model is loaded."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from mapl_flow.core.answers import answers_in, asked, is_cut_off, said
from mapl_flow.core.errors import InputError
from mapl_flow.core.failures import fault_of
from mapl_flow.core.records import BASE, Call, Run
from mapl_flow.core.sources import source_of, sources_named
from mapl_flow.data.feedback.groups import Counts, Group, group_runs
from mapl_flow.data.feedback.logs import (
    Logs,
    has_prompt,
    in_preferences,
    latest_preferences,
    with_outages,
)
from mapl_flow.data.feedback.pairs import (
    PAIRS_PER_TASK,
    Pair,
    Ranking,
    answer_pairs,
    pairs_by_task,
    whole_pairs,
)
from mapl_flow.data.feedback.selection import Selection, Selector, value
from mapl_flow.evaluation.blaming.bad_runs import is_marked
from mapl_flow.models.agent import Agent, is_plain_draw
from mapl_flow.store import Store
from mapl_flow.store.run_rows import with_brief_calls
from mapl_flow.teams.team import Team
from mapl_flow.training.trainer import Trainer

# Fewer good or bad answers than this say nothing of their lengths.
_FEW = 5


@dataclass(frozen=True)
class AgentLogs:
    """`good`, `bad`, `cut_off` and `stale` count answers, `pairs` pairs of answers, and the others runs.

    `samples` are runs that the agent's present weights drew, beside another of the same task with another
    reward. `length_bias` is the chance that a good answer is longer than a bad one, so 0.5 is none.
    """

    trainable: bool
    runs: int
    good: int
    bad: int
    pairs: int
    samples: int
    ties: int
    missing_rewards: int
    cut_off: int
    stale: int
    length_bias: float | None
    overlap: int


@dataclass(frozen=True)
class Survey:
    """`runs` are those that a training would read. `choices` counts the rewarded ones that hold a draw.

    `pairs` and `corrections` count the pairs of runs, and the corrected runs, that a joint trainer can use.
    `marked` counts the live tasks and threads of this version that can be told good or bad.
    `bad` counts the runs that failed or hold a bad answer, and `good` the good answers of any agent.
    """

    runs: int
    failed: int
    unscored: int
    repeats: int
    choices: int
    pairs: int
    corrections: int
    marked: int
    bad: int
    good: int
    agents: dict[str, AgentLogs]
    # The agents that answered in the logs, and that the team does not have.
    strangers: list[str]
    # The agents that have a rated answer with several tool calls.
    parallel: set[str]
    rule: str


def survey(
    trainer: Trainer,
    team: Team,
    logs: Logs,
    selection: Selection,
    evaluated: Collection[str],
    store: Store,
    *,
    scores: bool,
    prompts: bool,
) -> Survey:
    """`evaluated` are the evaluation's inputs. `scores` says that the training would score runs.

    Without `prompts`, which are slow to read, pairs are told by their answers alone, and agents get none.
    """
    logged = with_outages(logs.read(False), logs.whole)
    runs = with_brief_calls(store.database, logged)
    briefs = {run.id: run for run in runs}
    ended = {run.id: run for run in runs if run.status == "ok"}
    stated = [p for p in latest_preferences(logs.preferences) if p.winner in ended and p.loser in briefs]
    brief_logs = Logs(lambda _: iter(runs), stated, lambda _: briefs)
    selector = Selector(brief_logs, selection, team.students)
    lengths: dict[tuple[str, bool], list[int]] = defaultdict(list)
    bad = {run.id for run in logged if fault_of(run) == "team"}
    parallel = set()
    for rated in selector.rated():
        parallel.update([rated.call.agent] * (len(rated.call.tool_calls) > 1))
        bad.update([rated.run.id] * (not rated.good))
        lengths[rated.call.agent, rated.good].append(_length(rated.call))

    given = {source_of(f) for run in ended.values() for f in run.feedback if f.value is not None}
    sources = sources_named(selection.reward_source, sorted(given))
    compared = in_preferences(stated)
    groups, counts = list[Group](), Counts()
    # The source that is named may have rewarded single agents alone.
    with suppress(InputError):
        groups, counts = group_runs(logged, selection.reward_source, warn=False)

    most = getattr(trainer, "pairs_per_task", PAIRS_PER_TASK)
    ranking: Ranking = getattr(trainer, "rank_pairs_by", "winner")
    by_task = pairs_by_task(logged, groups, logs.preferences, most, ranking, source=selection.reward_source)
    learners = {name for name, agent in team.agents.items() if agent.trainable and selector.takes(name)}
    rows: Counter[str] = Counter()
    joint: Counter[bool] = Counter()
    for pair in whole_pairs(chain(*by_task.values()), logs if prompts else brief_logs):
        rows.update(one.chosen.agent for one in answer_pairs(pair) if has_prompt(one.run, one.chosen))
        joint[pair.is_correction] += _differs(pair, learners)

    def of_agent(agent: Agent) -> AgentLogs:
        own = {run.id: calls for run in ended.values() if (calls := answers_in(run, agent.name))}
        fresh = [call for call in chain(*own.values()) if call.answered_by != "log"]
        good, bad = lengths[agent.name, True], lengths[agent.name, False]
        drawn = {run.id for run in runs if _is_sample(run, agent)}
        sampled = [[r for run, r in zip(g.runs, g.rewards, strict=True) if run.id in drawn] for g in groups]
        return AgentLogs(
            trainable=agent.name in learners,
            runs=len(own),
            good=len(good),
            bad=len(bad),
            pairs=rows[agent.name],
            samples=sum(len(rewards) for rewards in sampled if len(set(rewards)) > 1),
            ties=len(counts.ties.keys() & own.keys()),
            missing_rewards=sum(
                run not in compared and all(value(ended[run], s, agent.name) is None for s in sources)
                for run in own
            ),
            cut_off=sum(map(is_cut_off, fresh)),
            stale=sum((c.model, c.version or BASE) != (agent.model, agent.weights.version) for c in fresh),
            length_bias=_chance_longer(good, bad),
            overlap=sum(ended[run].input in evaluated for run in own),
        )

    live = [run for run in runs if (run.origin, run.version) == ("live", team.version_name)]
    speakers = Counter(call.agent for run in ended.values() for call in answers_in(run))
    return Survey(
        runs=len(runs),
        failed=len(runs) - len(ended),
        unscored=scores * sum(not run.feedback and run.id not in compared for run in ended.values()),
        repeats=len(ended) - len({run.task.id for run in ended.values()}),
        choices=sum(run.reward is not None and any(c.kind == "choice" for c in run.calls) for run in runs),
        pairs=joint[False],
        corrections=joint[True],
        marked=len({run.thread or run.input for run in live if team.reward or is_marked(run)}),
        bad=len(bad),
        good=sum(len(own) for (_, is_good), own in lengths.items() if is_good),
        agents={name: of_agent(agent) for name, agent in team.agents.items()},
        strangers=[name for name, _ in speakers.most_common() if name not in team.agents],
        parallel=parallel,
        rule=selector.explain(),
    )


def _differs(pair: Pair, agents: Collection[str]) -> bool:
    """A call that both runs share cancels out of a joint loss."""
    won, lost = (
        Counter((asked(call), said(call)) for call in answers_in(run) if call.agent in agents)
        for run in (pair.winner, pair.loser)
    )
    return won != lost


def _is_sample(run: Run, agent: Agent) -> bool:
    calls = answers_in(run, agent.name)
    return bool(calls) and all(is_plain_draw(call, agent) for call in calls)


def _length(call: Call) -> int:
    return len(call.output) + sum(len(str(made["function"].get("arguments"))) for made in call.tool_calls)


def _chance_longer(good: Sequence[int], bad: Sequence[int]) -> float | None:
    if min(len(good), len(bad)) < _FEW:
        return None
    ranked = sorted(bad)
    return sum(bisect_left(ranked, n) + bisect_right(ranked, n) for n in good) / (2 * len(good) * len(bad))
