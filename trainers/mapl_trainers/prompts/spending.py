"""What a training may spend, if it takes all of its steps and no replay is spared a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mapl_flow import Call, Run
from mapl_flow.core.answers import answers_in
from mapl_flow.core.costs import cost_of, dollars, list_price
from mapl_flow.core.grouping import grouped
from mapl_flow.core.tally import counted
from mapl_flow.evaluation.blaming.plan import judge_prices, total_cost
from mapl_trainers.prompts.faults import MOST_EXAMINED, MOST_MENDED
from mapl_trainers.prompts.items import Split

# A reflection's tokens in and out, beside what is quoted.
_REFLECTION = (400, 600)


@dataclass(frozen=True)
class Spending:
    split: Split
    steps: int
    batch: int
    expert: str | None

    def parts(self) -> str:
        split = self.split
        return (
            f"Learning from {counted(len(split.learn), 'task')}, choosing by {len(split.choose)}, "
            f"and keeping {len(split.final)} for the final figure."
        )

    def going_by(self, runs: Sequence[Run]) -> str:
        split, steps = self.split, self.steps
        calls = [call for run in runs for call in answers_in(run)]
        if not calls:
            return ""
        by_agent = grouped((call.agent, call) for call in calls)
        # A step may try the last step's agent before it turns to another.
        apart, mended = len(split.choose) + len(split.final), (2 * steps - 1) * min(self.batch, MOST_MENDED)
        # Blame replays a run twice for each agent.
        examined = steps * min(self.batch, MOST_EXAMINED) * (len(by_agent) > 1)
        fresh = min(len(split.learn), steps * self.batch) + apart if split.is_fresh else 0
        replays = steps * (2 * self.batch + len(split.choose)) + mended + 2 * len(by_agent) * examined
        replays += len(split.final) + apart * (not split.is_fresh)
        whole = (fresh + replays) / len(runs)
        shares = [("the team's models", [(whole, cost_of(call)) for call in calls])]
        if self.expert:
            busiest = max(by_agent.values(), key=len)
            asked = [(examined / len(runs), _priced(self.expert, call)) for call in calls]
            asked += [(mended / len(runs), _priced(self.expert, call)) for call in busiest]
            quoted = MOST_MENDED * round(fmean(call.input_tokens or 0 for call in busiest))
            asked.append((steps, list_price(self.expert, _REFLECTION[0] + quoted, _REFLECTION[1])))
            shares.append(("the expert", asked))
        if judged := [(whole, price) for run in runs for price in judge_prices(split.final[0].rewards, run)]:
            shares.append(("the judge", judged))
        work = f"{counted(fresh, 'run')} and " * bool(fresh) + counted(replays, "replay")
        lines = (f"\n  {_total(own, whom)}" for whom, own in shares)
        return f"If it takes all {counted(steps, 'step')}, that is up to about {work}:{''.join(lines)}"


def _priced(model: str, call: Call) -> float | None:
    return (
        None if call.input_tokens is None else list_price(model, call.input_tokens, call.output_tokens or 0)
    )


def _total(calls: Sequence[tuple[float, float | None]], whom: str) -> str:
    cost = "" if (total := total_cost(calls)) is None else f", or {dollars(total)}"
    return f"{counted(round(sum(times for times, _ in calls)), 'call')} to {whom}{cost}"
