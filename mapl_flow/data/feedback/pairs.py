"""Two answers of one agent to the same prompt, of which one is better: what DPO learns from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from mapl_flow.core.answers import corrected_calls, rival_answers
from mapl_flow.core.records import Call, Run
from mapl_flow.core.sources import reward_from
from mapl_flow.data.feedback.logs import Logs, latest_preferences, settled_pairs
from mapl_flow.data.feedback.selection import Selector


@dataclass(frozen=True)
class AnswerPair:
    run: Run
    chosen: Call
    rejected: Call


def answer_pairs(logs: Logs, selector: Selector, skipped: Counter[str]) -> Iterator[AnswerPair]:
    """From corrections, from preferences, and from the best and the worst rewarded run of each task."""
    source = selector.source or "person"
    ended: set[str] = set()
    settled = settled_pairs(logs.preferences, ())
    ends: dict[str, list[tuple[float, str]]] = {}
    for summary in logs.read(False):
        if summary.corrections:
            run = logs.whole(summary.id)
            better = corrected_calls(run)
            for call in (call for call in run.calls if call.id in better and selector.takes(call.agent)):
                yield AnswerPair(run, better[call.id], call)
        if summary.status == "ok":
            ended.add(summary.id)
            settled |= settled_pairs((), [summary])
            if (reward := reward_from(summary, source)) is not None:
                seen = [*ends.get(summary.task.id, ()), (reward, summary.id)]
                ends[summary.task.id] = [max(seen), min(seen)]

    pairs = [
        (p.winner, p.loser) for p in latest_preferences(logs.preferences) if {p.winner, p.loser} <= ended
    ]
    by_reward = [(won, lost) for (high, won), (low, lost) in ends.values() if high > low]
    for won, lost in dict.fromkeys([*pairs, *(pair for pair in by_reward if frozenset(pair) not in settled)]):
        run = logs.whole(won)
        rivals = [pair for pair in rival_answers(run, logs.whole(lost)) if selector.takes(pair[0].agent)]
        skipped["no agent was asked the same in both runs and answered differently"] += not rivals
        yield from (AnswerPair(run, *pair) for pair in rivals)
