"""`credit`: each agent's contribution to a team's reward, found by replaying runs without it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from mapl_flow.core.errors import InputError, accepts, suggest
from mapl_flow.core.process.plugins import load_plugin
from mapl_flow.core.process.user_code import load_target
from mapl_flow.core.records import CONCURRENCY, Contribution, Run
from mapl_flow.core.redaction import Cleaner, Redact
from mapl_flow.evaluation.counterfactual.ablations import Ablations, speakers
from mapl_flow.evaluation.counterfactual.changes import EMPTY, RESAMPLE, baseline_of
from mapl_flow.evaluation.counterfactual.replaying import Replayer, TeamOrGraph, logged_runs
from mapl_flow.evaluation.counterfactual.rules import CreditRule
from mapl_flow.evaluation.counterfactual.spending import ReplayPlan
from mapl_flow.evaluation.counterfactual.summary import AgentCredit, summarize
from mapl_flow.jobs.job import check_job_size
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import StoreLike


class Credit(dict[str, float]):
    """Each agent's mean credit. An agent with none that could be measured is left out.

    `agents` has the details, and `runs` each run's credits, with None where one is missing. `skipped` says
    why a run has none, `blocked` counts the replays that each tool stopped, and `calls` the model calls made.
    """

    def __init__(
        self,
        agents: Mapping[str, AgentCredit],
        runs: Mapping[str, Mapping[str, float | None]],
        skipped: Mapping[str, str],
        blocked: Mapping[str, int],
        calls: int,
    ) -> None:
        super().__init__({name: own.mean for name, own in agents.items() if own.mean is not None})
        self.agents, self.runs, self.skipped, self.blocked, self.calls = agents, runs, skipped, blocked, calls


def credit(
    team: TeamOrGraph,
    runs: Run | str | Iterable[Run | str],
    *,
    reward: Reward | str | None = None,
    baseline: str | Mapping[str, str] = EMPTY,
    rule: CreditRule | str = "leave-one-out",
    agents: Sequence[str] | None = None,
    samples: int = 1,
    confirm: Callable[[ReplayPlan], bool] | None = None,
    safe_tools: Iterable[Any] = (),
    safe_nodes: Iterable[Any] = (),
    stand_ins: Mapping[str, Any] | None = None,
    redact: Redact | None = None,
    normalize: Callable[[str], str] | None = None,
    config: Mapping[str, Any] | None = None,
    context: Any = None,
    seed: int | None = None,
    store: StoreLike = None,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
) -> Credit:
    """Each agent's contribution to the reward of one run or many. It is stored with each run.

    `baseline` is what an agent that is left out says: "empty", "resample", or any other text. A mapping gives
    some agents their own. `samples` replays are averaged for each. `confirm` is shown the plan before
    anything is spent, and may refuse it. The other arguments are `replay`'s.
    """
    check_job_size(samples, concurrency)
    logged, opened = logged_runs(runs, store)
    replayer = Replayer(
        team, opened, reward, safe_tools, stand_ins, redact, normalize, config, context, safe_nodes
    )
    if not (scored_by := replayer.team_for(logged[0]).reward):
        raise InputError(
            "Credit needs a reward, to score runs that never happened. "
            'Give one, or add "reward:" to the team file.'
        )
    known = list(dict.fromkeys(agent for run in logged for agent in speakers(run)))
    chosen = known if agents is None else [agents] if isinstance(agents, str) else list(agents)
    for name in {*chosen, *(baseline if isinstance(baseline, Mapping) else ())} - set(known):
        raise InputError(f'No agent "{name}" speaks in these runs. {suggest(name, known)}')

    baselines = {agent: baseline_of(agent, baseline) for agent in chosen}
    rule_name, function = _load_rule(rule)
    job = Ablations(replayer, function, baselines, samples, seed, concurrency, progress, confirm)
    by_run = job.credits(logged, chosen)
    stored = {agent: Cleaner(redact).of(logged[0].team).text(text) for agent, text in baselines.items()}
    kept = partial(Contribution, rule=rule_name, reward=reward_name(scored_by))
    adopt_old_scores(opened, logged[0].team, scored_by)
    opened.set_credits(
        {
            run.id: [
                kept(agent, value, baseline=stored[agent])
                for agent, value in by_run[run.id].items()
                if value is not None
            ]
            for run in logged
            if run.id in by_run and run.store == opened.database.name
        }
    )
    # A fresh sample is as good as the logged one on average, so its mean says nothing of an agent.
    # Nor does a team that never scores, with or without it.
    scales = {agent: None if text == RESAMPLE else job.scale or None for agent, text in baselines.items()}
    summaries = {agent: summarize(agent, logged, by_run, scales[agent]) for agent in chosen}
    return Credit(summaries, by_run, job.skipped, dict(job.tally.blocked), job.calls)


def _load_rule(rule: CreditRule | str) -> tuple[str, CreditRule]:
    function = rule
    if isinstance(rule, str):
        function = load_target(rule) if ".py" in rule else load_plugin("credit", rule)
    if not (callable(function) and accepts(function, 1)):
        raise InputError("A credit rule is a function of one argument. Write it as: def rule(graph)")
    registered = isinstance(rule, str) and ".py" not in rule
    return str(rule) if registered else getattr(function, "__name__", "rule"), function
