"""Counting what a team's logs hold for each agent. No model is loaded, and no prompt is read."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations

from mapl_flow.core.answers import answers_in, corrected_calls, is_cut_off, said
from mapl_flow.core.records import BASE, Call, Preference, Run
from mapl_flow.core.sources import reward_from, source_of, sources_named
from mapl_flow.data.feedback.logs import LOGGED, Logs, in_preferences, latest_preferences, settled_pairs
from mapl_flow.data.feedback.selection import Selection, Selector, value
from mapl_flow.models.agent import Agent, is_plain_draw
from mapl_flow.store import Store
from mapl_flow.store.briefs import with_brief_calls
from mapl_flow.teams.team import Team

MOST_RUNS = 20_000
_PAIRS_PER_TASK = 16
# Fewer good or bad answers than this say nothing of their lengths.
_FEW = 5


@dataclass(frozen=True)
class AgentLogs:
    """`good`, `bad`, `cut_off` and `stale` count answers, `pairs` pairs, and the others runs.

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
    """`runs` are those that a training would read. `choices` counts the rewarded ones that hold a draw."""

    runs: int
    failed: int
    unscored: int
    repeats: int
    choices: int
    agents: dict[str, AgentLogs]
    # The agents that answered in the logs, and that the team does not have.
    strangers: list[str]
    rule: str


def newest_logged(team: str, store: Store, preferences: Sequence[Preference]) -> list[Run]:
    compared = in_preferences(preferences)
    runs = list(store.runs(team=team, origin=LOGGED, calls=False, newest_first=True, limit=MOST_RUNS))
    replays = store.runs(team=team, origin="counterfactual", calls=False) if compared else ()
    return [*runs, *(replace(run, feedback=()) for run in replays if run.id in compared)]


def survey(
    team: Team,
    logged: Sequence[Run],
    preferences: Sequence[Preference],
    selection: Selection,
    evaluated: Collection[str],
    store: Store,
    *,
    scores: bool,
) -> Survey:
    """`evaluated` are the evaluation's inputs. `scores` says that the training would score runs."""
    runs = with_brief_calls(store.database, logged)
    ended = {run.id: run for run in runs if run.status == "ok"}
    stated = [p for p in latest_preferences(preferences) if p.winner in ended and p.loser in ended]
    selector = Selector(Logs(lambda _: iter(runs), stated, ended.__getitem__), selection, team.students)
    lengths: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for rated in selector.rated():
        lengths[rated.call.agent, rated.good].append(_length(rated.call))

    given = {source_of(f) for run in ended.values() for f in run.feedback if f.value is not None}
    sources = sources_named(selection.reward_source, sorted(given))
    groups = max((_groups(ended.values(), s) for s in sources), key=_untied, default=[])
    pairs = [(ended[p.winner], ended[p.loser]) for p in stated]
    settled = settled_pairs(stated, runs)
    pairs += [(a, b) for own in groups for a, b in _unequal(own) if frozenset((a.id, b.id)) not in settled]
    tied = {run.id for own in groups if len({reward for _, reward in own}) == 1 for run, _ in own}
    compared = in_preferences(stated)

    def of_agent(agent: Agent) -> AgentLogs:
        own = {run.id: calls for run in ended.values() if (calls := answers_in(run, agent.name))}
        fresh = [call for call in chain(*own.values()) if call.answered_by != "log"]
        good, bad = lengths[agent.name, True], lengths[agent.name, False]
        differing = sum(
            list(map(said, own.get(a.id, ()))) != list(map(said, own.get(b.id, ()))) for a, b in pairs
        )
        drawn = {run for run, calls in own.items() if all(is_plain_draw(call, agent) for call in calls)}
        sampled = [[one for one in group if one[0].id in drawn] for group in groups]
        return AgentLogs(
            trainable=agent.trainable and selector.takes(agent.name),
            runs=len(own),
            good=len(good),
            bad=len(bad),
            pairs=differing
            + sum(any(c.agent == agent.name for c in corrected_calls(r).values()) for r in ended.values()),
            samples=_untied(sampled),
            ties=len(tied & own.keys()),
            missing_rewards=sum(
                run not in compared and all(value(ended[run], s, agent.name) is None for s in sources)
                for run in own
            ),
            cut_off=sum(map(is_cut_off, fresh)),
            stale=sum((c.model, c.version or BASE) != (agent.model, agent.weights.version) for c in fresh),
            length_bias=_chance_longer(good, bad),
            overlap=sum(ended[run].input in evaluated for run in own),
        )

    speakers = Counter(call.agent for run in ended.values() for call in answers_in(run))
    return Survey(
        runs=len(runs),
        failed=len(runs) - len(ended),
        unscored=scores * sum(not run.feedback and run.id not in compared for run in ended.values()),
        repeats=len(ended) - len({run.task.id for run in ended.values()}),
        choices=sum(run.reward is not None and any(c.kind == "choice" for c in run.calls) for run in runs),
        agents={name: of_agent(agent) for name, agent in team.agents.items()},
        strangers=[name for name, _ in speakers.most_common() if name not in team.agents],
        rule=selector.explain(),
    )


_Group = list[tuple[Run, float]]


def _groups(runs: Collection[Run], source: str) -> list[_Group]:
    """The tasks that have several runs with a reward from this source."""
    by_task: dict[str, _Group] = defaultdict(list)
    for run in runs:
        if (reward := reward_from(run, source)) is not None:
            by_task[run.task.id].append((run, reward))
    return [own for own in by_task.values() if len(own) > 1]


def _untied(groups: Sequence[_Group]) -> int:
    return sum(len(own) for own in groups if len({reward for _, reward in own}) > 1)


def _unequal(group: _Group) -> list[tuple[Run, Run]]:
    ranked = sorted(group, key=lambda one: -one[1])
    ends = (
        ranked if len(ranked) <= 2 * _PAIRS_PER_TASK else ranked[:_PAIRS_PER_TASK] + ranked[-_PAIRS_PER_TASK:]
    )
    return [(a, b) for (a, high), (b, low) in combinations(ends, 2) if high > low][:_PAIRS_PER_TASK]


def _length(call: Call) -> int:
    return len(call.output) + sum(len(str(made["function"].get("arguments"))) for made in call.tool_calls)


def _chance_longer(good: Sequence[int], bad: Sequence[int]) -> float | None:
    if min(len(good), len(bad)) < _FEW:
        return None
    ranked = sorted(bad)
    return sum(bisect_left(ranked, n) + bisect_right(ranked, n) for n in good) / (2 * len(good) * len(bad))
