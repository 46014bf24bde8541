"""What an agent pays for an answer that reached its token limit."""

from collections.abc import Collection, Iterable

from mapl_flow.core.answers import answer_text, answers_in, is_cut_off
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Run


def excess_cut_offs(runs: Iterable[Run], agents: Collection[str]) -> dict[tuple[str, str], float]:
    """By a run's id and an agent: 1 if it was cut off and else 0, less that mean in the task's other runs.

    An agent that said nothing is left out, or silence would be the surest way not to pay.
    """
    spoken = grouped(
        ((run.task.id, agent), (run.id, any(map(is_cut_off, answers))))
        for run in runs
        for agent in agents
        if (answers := [one for one in answers_in(run, agent) if answer_text(one).strip() or is_cut_off(one)])
    )
    found: dict[tuple[str, str], float] = {}
    for (_, agent), own in spoken.items():
        cuts = dict(own)
        if others := len(cuts) - 1:
            total = sum(cuts.values())
            found |= {(run, agent): cut - (total - cut) / others for run, cut in cuts.items()}
    return found
