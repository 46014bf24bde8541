"""Which agent to work on, and what it should have said: blame, pooled over a batch's bad runs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from langchain_core.language_models import BaseChatModel

from mapl_flow import Call, Run
from mapl_flow.core.answers import answers_in, corrected_calls, said
from mapl_flow.core.grouping import grouped
from mapl_flow.evaluation.blaming.findings import repair_among
from mapl_flow.evaluation.blaming.search import Arm, Search
from mapl_trainers.prompts.bench import Bench, Probe
from mapl_trainers.prompts.candidates import Candidate
from mapl_trainers.prompts.items import Item

# Runs are examined this many at a time, until one agent leads by this many runs' worth of reward.
_AT_ONCE, _CLEAR_LEAD = 3, 2
# In a step: the most bad runs that blame examines, and that are mended.
MOST_EXAMINED, MOST_MENDED = 9, 10
_MOST_COLUMNS = 4


@dataclass(frozen=True)
class Lesson:
    """One call in a run. `better` is the answer that it should have given, if that is known."""

    item: Item
    run: Run
    call: Call
    is_bad: bool
    better: Call | None = None


class Faults:
    def __init__(self, bench: Bench, expert: BaseChatModel | None) -> None:
        self._bench, self._expert = bench, expert

    def headroom(self, candidate: Candidate, bad: Sequence[Item]) -> Counter[str]:
        """Each agent's total gain. One draw says little of a run, but a sum over runs names the agent."""
        total: Counter[str] = Counter()
        unknown = []
        for item in bad:
            root = item.root if candidate == self._bench.start else None
            corrected = {one.agent for one in root.corrections if one.source == "person"} if root else ()
            if root and (corrected or root.blame):
                total.update(root.blame.gains if root.blame else dict.fromkeys(corrected, self._bench.scale))
            else:
                unknown.append(item)
        for start in range(0, min(len(unknown), MOST_EXAMINED), _AT_ONCE):
            first, second, *_ = [*sorted(total.values(), reverse=True), 0, 0]
            if first - second >= _CLEAR_LEAD * self._bench.scale:
                break
            for search in self._searched(candidate, unknown[start : start + _AT_ONCE]):
                total.update(search.gains())
        return total

    def lessons(
        self, candidate: Candidate, agent: str, bad: Sequence[Item], good: Sequence[Item]
    ) -> list[Lesson]:
        """The bad runs' first, each with its correction, or else an answer that mends it in a replay."""
        bench, bad = self._bench, bad[:MOST_MENDED]
        runs = {
            item: bench.whole(one)
            for item, one in zip([*bad, *good], bench.run(candidate, [*bad, *good]), strict=True)
        }
        found = {item: own for item in bad if (own := _corrections(item, runs[item], agent))}
        unknown = [item for item in bad if item not in found and answers_in(runs[item], agent)]
        probes = [self._probe(item, runs[item], self._search(runs[item]).arm_of(agent)) for item in unknown]
        mended = self._mended(candidate, probes)
        last = {item: answers_in(runs[item], agent)[-1] for item in unknown if item not in mended}
        mended |= self._mended_by_a_column(candidate, last)
        for item in unknown:
            calls, replays = answers_in(runs[item], agent), [mended[item]] if item in mended else []
            repairs = ((call, repair[1]) for call in calls if (repair := repair_among(replays, call)))
            # After its first new answer, it was asked other things.
            call, better = next(repairs, (calls[-1], None))
            found[item] = [Lesson(item, runs[item], call, True, better)]
        taught = sorted((one for own in found.values() for one in own), key=lambda one: not one.better)
        return taught + [
            Lesson(item, runs[item], call, False)
            for item in good
            for call in answers_in(runs[item], agent)[:2]
        ]

    def _mended(self, candidate: Candidate, probes: Sequence[Probe]) -> dict[Item, Run]:
        """The replays that score higher than the candidate's own run."""
        bench, items = self._bench, [probe.item for probe in probes]
        tried = zip(items, bench.run(candidate, items), bench.probe(candidate, probes), strict=True)
        return {
            item: bench.whole(after)
            for item, before, after in tried
            if after.value is not None and before.value is not None and after.value > before.value
        }

    def _mended_by_a_column(self, candidate: Candidate, last: Mapping[Item, Call]) -> dict[Item, Run]:
        """Tasks often hold the right answer. A column that mends under half of them may have been lucky."""
        texts = grouped(
            (name, Probe(item, {call.address}, {}, str(value)))
            for item, call in last.items()
            for name, value in item.task.fields.items()
            if isinstance(value, str | int | float) and str(value).strip()
        )
        for probes in list(texts.values())[:_MOST_COLUMNS]:
            if 2 * len(mended := self._mended(candidate, probes)) > len(last):
                return mended
        return {}

    def _search(self, run: Run) -> Search:
        return Search(run, 1, self._bench.scale, has_expert=bool(self._expert), most=1)

    def _searched(self, candidate: Candidate, items: Sequence[Item]) -> Collection[Search]:
        outcomes = self._bench.run(candidate, items)
        searches = {
            item: self._search(self._bench.whole(one)) for item, one in zip(items, outcomes, strict=True)
        }
        while wanted := [(item, draw.arm) for item, search in searches.items() for draw in search.wanted()]:
            probes = [self._probe(item, searches[item].run, arm) for item, arm in wanted]
            for (item, arm), outcome in zip(wanted, self._bench.probe(candidate, probes), strict=True):
                searches[item].values[arm].append(outcome.value)
        return searches.values()

    def _probe(self, item: Item, run: Run, arm: Arm) -> Probe:
        experts = {arm.expert_for: self._expert} if arm.expert_for and self._expert else {}
        return Probe(item, {call.address for call in run.calls if call.id in arm.redrawn}, experts)


def _corrections(item: Item, run: Run, agent: str) -> list[Lesson]:
    """Those of the logged run that this run has not taken up."""
    logged = {call.id: call for call in item.root.calls} if item.root else {}
    now = {call.address: call for call in answers_in(run, agent)}
    better = [
        call for call in (corrected_calls(item.root) if item.root else {}).values() if call.agent == agent
    ]
    return [
        Lesson(item, run, logged[one.id], True, one)
        for one in better
        if one.address not in now or said(now[one.address]) != said(one)
    ]
