"""What the replays of a credit may spend, are expected to, and did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mapl_flow.core.costs import cost_of, dollars
from mapl_flow.core.records import LOCAL, Call, Run
from mapl_flow.core.tally import counted
from mapl_flow.evaluation.counterfactual.changes import RESAMPLE
from mapl_flow.evaluation.counterfactual.rules import CallGraph
from mapl_flow.jobs.plans import is_api_judge
from mapl_flow.teams.team import Team


def budget_for(run: Run) -> int:
    """The most model calls of one replay. Without its critic's approval, a loop may never end."""
    return 10 + 3 * sum(call.kind == "model" for call in run.calls)


def calls_made(replay: Run) -> int:
    """The model calls that a replay paid for."""
    return sum(c.kind == "model" and not c.answered_by and c.status != "blocked" for c in replay.calls)


@dataclass(frozen=True)
class ReplayPlan:
    """What is about to be spent. Calls and cost follow the logged runs, and a replay may take another path.

    It never makes more than `most_calls`. `uses_api` says whether any call could go to an API.
    """

    runs: int
    replays: int
    calls: int
    api_calls: int
    cost: float | None
    most_calls: int
    uses_api: bool
    judge_calls: int = 0

    def __str__(self) -> str:
        price = "" if self.cost is None else f", at about {dollars(self.cost)}"
        paid = f" ({self.api_calls} to an API{price})" if self.calls else ""
        judged = f", in {counted(self.judge_calls, 'call')} to its API" * bool(self.judge_calls)
        return (
            f"{counted(self.replays, 'replay')} of {counted(self.runs, 'run')} should make "
            f"{counted(self.calls, 'model call')}{paid}, and will make at most {self.most_calls:,}. "
            f"The reward will score each replay{judged}."
        )


def plan_for(
    team: Team, wanted: Sequence[tuple[CallGraph, frozenset[str]]], baselines: Mapping[str, str], samples: int
) -> ReplayPlan:
    """Each of `wanted` is a run, and the agents to leave out of it. With none left out it is only scored."""
    changed = [(graph, without) for graph, without in wanted if without]
    calls = [call for graph, without in changed for call in _made_again(graph, without, baselines)]
    paid = [call for call in calls if not (call.model or "").startswith(LOCAL)]
    costs = [cost for call in paid if (cost := cost_of(call)) is not None]
    runs = {graph.run.id: graph.run for graph, _ in wanted}.values()
    models = {call.model or "" for run in runs for call in run.calls if call.kind == "model"}
    models |= {agent.model for agent in team.agents.values()}
    scored = len(changed) * samples + len(wanted) - len(changed)
    return ReplayPlan(
        runs=len(runs),
        replays=len(changed) * samples,
        calls=len(calls) * samples,
        api_calls=len(paid) * samples,
        cost=sum(costs) * samples if costs else None,
        most_calls=sum(budget_for(graph.run) for graph, _ in changed) * samples,
        uses_api=is_api_judge(team.reward) or not all(model.startswith(LOCAL) for model in models),
        judge_calls=scored * is_api_judge(team.reward),
    )


def _made_again(graph: CallGraph, without: frozenset[str], baselines: Mapping[str, str]) -> list[Call]:
    redrawn = [
        call for call in graph.run.calls if call.agent in without and baselines[call.agent] == RESAMPLE
    ]
    return [call for call in (*redrawn, *graph.dependents(without)) if call.kind == "model"]
