"""What blame expects to spend, before it spends any of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.costs import cost_of, dollars, list_price
from mapl_flow.core.records import LOCAL, Call, Run
from mapl_flow.core.tally import counted
from mapl_flow.evaluation.blaming.cases import Case
from mapl_flow.evaluation.blaming.rewording import Against
from mapl_flow.jobs.plans import is_api_judge
from mapl_flow.rewards import Reward
from mapl_flow.rewards.judge import Judge
from mapl_flow.rewards.judge_material import agent_calls, tool_calls
from mapl_flow.runtime.detours import model_name

# Beyond the first samples: the mean draws of each kind of replay, in the benchmarks' dearest kind of run.
_FURTHER_DRAWS = 18
# A verdict's tokens in and out, beside what is quoted.
_ASKED, _REPLIED = 400, 150


@dataclass(frozen=True)
class BlamePlan:
    """`calls`, `judge_calls` and their `cost` are estimates for searches that are hard.

    The agents and the expert never make over `most_calls`, nor the judge over `most_judge_calls`.
    With no `runs`, it is the plan to score the logged runs, which tells the bad ones. `for_scale`
    says that these are other runs than the given ones.
    """

    uses_api: bool
    judge_calls: int
    runs: int = 0
    calls: int = 0
    most_calls: int = 0
    most_judge_calls: int = 0
    cost: float | None = None
    most_cost: float | None = None
    for_scale: bool = False

    def __str__(self) -> str:
        if self.for_scale:
            return f"To tell what is low, the judge will score {counted(self.judge_calls, 'other run')}."
        if not self.runs:
            return f"The judge will score the logged runs, in {counted(self.judge_calls, 'call')}."
        likely = _amount(self.calls, self.judge_calls, self.cost)
        most = _amount(self.most_calls, self.most_judge_calls, self.most_cost)
        runs = counted(self.runs, "bad run")
        return f"Replaying {runs} should take up to about {likely}. It will take at most {most}."


def _amount(calls: int, judged: int, cost: float | None) -> str:
    price = f", or about {dollars(cost)}" if cost else ""
    return counted(calls, "model call") + f" and {judged:,} more of the judge" * bool(judged) + price


def plan_for(
    cases: Sequence[Case], expert: str | None, reward: Reward, checks: int, samples: int
) -> BlamePlan:
    """`checks` counts the rated runs that the judge is yet to score, for its agreement with people."""
    checked = judge_prices([reward], cases[0].search.run) * checks if cases else [None] * checks
    # Each is how often a call is made, and its price.
    calls, most = list[tuple[int, float | None]](), list[tuple[int, float | None]]()
    judged, most_judged = ([(1, price) for price in checked] for _ in range(2))
    uses_api, draws = is_api_judge(reward), samples + _FURTHER_DRAWS
    for case in cases:
        run, arms, left = case.search.run, case.search.arms(), case.allowed - case.spent
        own = [
            _as_experts(call, expert) if call.agent == arm.expert_for else call
            for arm in arms
            for call in run.calls
            if call.kind == "model" and call.id in arm.redrawn
        ]
        uses_api |= not all(map(_is_local, own))
        prices = [0.0 if _is_local(call) else cost_of(call) for call in own]
        times = min(draws, left // max(len(own), len(arms), 1))
        calls += [(times, price) for price in prices]
        most.append((left, None if None in prices else max(filter(None, prices), default=0.0)))
        for price in judge_prices(case.rewards, run):
            judged.append((times * len(arms), price))
            most_judged.append((left, price))
    return BlamePlan(
        uses_api=uses_api,
        runs=len(cases),
        calls=sum(times for times, _ in calls),
        judge_calls=sum(times for times, _ in judged),
        most_calls=sum(times for times, _ in most),
        most_judge_calls=sum(times for times, _ in most_judged),
        cost=total_cost([*calls, *judged]),
        most_cost=total_cost([*most, *most_judged]),
    )


def judge_prices(rewards: Sequence[Reward], run: Run) -> list[float | None]:
    """One for each call that a judge may make for a replay of this run. None is a price that is not known."""
    if not (judges := [one for one in rewards if isinstance(one, Judge)]):
        return []
    judge = judges[0]
    shown = [agent_calls(run, judge.calls_of) if judge.calls_of else run.output or ""]
    shown += [tool_calls(run)] if judge.tool_calls else []
    sizes, is_compared = [len(text) // 4 for text in shown], isinstance(judge, Against)
    asked = _ASKED + len(f"{run.task.messages}{run.input}") // 4 + sum(sizes) * (1 + is_compared)
    # Before a comparison, each part of the original is reworded.
    replies = [_REPLIED] * len(judges) + [_REPLIED + size for size in sizes if is_compared]
    name = model_name(judge.agent) if isinstance(judge.agent, BaseChatModel) else ""
    return [0.0 if judge.is_local else list_price(name, asked, reply) for reply in replies]


def total_cost(calls: Sequence[tuple[float, float | None]]) -> float | None:
    """From how often each call is made, and its price. A sum that left one out would mislead."""
    is_priced = all(price is not None for _, price in calls)
    return sum(times * (price or 0) for times, price in calls) if is_priced else None


def _is_local(call: Call) -> bool:
    return (call.model or "").startswith(LOCAL)


def _as_experts(call: Call, expert: str | None) -> Call:
    return replace(call, model=expert, cost=None, completion_ids=None)
