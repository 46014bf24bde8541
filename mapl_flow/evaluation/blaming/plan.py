"""What blame expects to spend, before it spends any of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mapl_flow.core.costs import cost_of, dollars
from mapl_flow.core.records import LOCAL, Call
from mapl_flow.core.tally import counted
from mapl_flow.evaluation.blaming.cases import Case
from mapl_flow.jobs.plans import is_api_judge
from mapl_flow.rewards import Reward
from mapl_flow.rewards.judge import Judge

# A search makes about this many times the calls of its first round (benchmarks/blame.py).
_WITH_EXPERT, _WITH_NONE = 3, 6


@dataclass(frozen=True)
class BlamePlan:
    """`calls` and `cost` are estimates for the agents and the expert, who never make over `most_calls`.

    With no `runs`, it is the plan to score the logged runs, which tells the bad ones. `for_scale`
    says that these are other runs than the given ones.
    """

    uses_api: bool
    judge_calls: int
    runs: int = 0
    calls: int = 0
    most_calls: int = 0
    cost: float | None = None
    for_scale: bool = False

    def __str__(self) -> str:
        if self.for_scale:
            return f"To tell what is low, the judge will score {counted(self.judge_calls, 'other run')}."
        if not self.runs:
            return f"The judge will score the logged runs, in {counted(self.judge_calls, 'call')}."
        price = f", or {dollars(self.cost)}" if self.cost else ""
        apart = ", which that price leaves out" * bool(price)
        judged = f" The judge should make about {counted(self.judge_calls, 'more call')}{apart}."
        return (
            f"Replaying {counted(self.runs, 'bad run')} should take about {counted(self.calls, 'model call')}"
            f"{price}, and will take at most {self.most_calls:,}.{judged * bool(self.judge_calls)}"
        )


def plan_for(cases: Sequence[Case], expert: str | None, reward: Reward, checks: int) -> BlamePlan:
    """`checks` counts the rated runs that the judge is yet to score, for its agreement with people."""
    calls: list[Call] = []
    judged, rounds = 0, _WITH_EXPERT if expert else _WITH_NONE
    for case in cases:
        logged = {call.id: call for call in case.search.run.calls if call.kind == "model"}
        for arm, _ in case.wanted():
            own = (logged[key] for key in arm.redrawn & logged.keys())
            calls += [_as_experts(call, expert) if call.agent == arm.expert_for else call for call in own]
            judged += sum(isinstance(one, Judge) for one in case.rewards)
    paid = [call for call in calls if not (call.model or "").startswith(LOCAL)]
    costs = list(map(cost_of, paid))
    return BlamePlan(
        uses_api=bool(paid) or is_api_judge(reward),
        judge_calls=judged * rounds + checks,
        runs=len(cases),
        calls=len(calls) * rounds,
        most_calls=sum(case.allowed - case.spent for case in cases),
        # A sum that leaves out a model with no price would mislead.
        cost=None if None in costs else sum(filter(None, costs)) * rounds,
    )


def _as_experts(call: Call, expert: str | None) -> Call:
    return replace(call, model=expert, cost=None, completion_ids=None)
