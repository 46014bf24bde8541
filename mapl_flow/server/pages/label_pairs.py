"""Which pairs of runs a person's label would teach the most, best first."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations

from mapl_flow.store.labels import Answered, Pool

Pair = tuple[Answered, Answered]


def ranked_pairs(pool: Pool, *, in_hand: Collection[str] = ()) -> list[Pair]:
    """The pairs that nobody has labelled. A task that is `in_hand` is about to have one more label."""

    def rank(pair: Pair) -> tuple[float, ...]:
        one, other = pair
        gap = -1.0 if one.reward is None or other.reward is None else abs(one.reward - other.reward)
        return (
            not (one.trainable and other.trainable),
            one.output == other.output,
            pool.labels[one.task] + (one.task in in_hand),
            gap,
            -max(one.serial, other.serial),
        )

    return sorted(
        (
            (one, other)
            for one, other in _pairs(pool.runs)
            if (one.output, one.outputs) != (other.output, other.outputs)
            and frozenset((one.id, other.id)) not in pool.labelled
        ),
        key=rank,
    )


def _pairs(runs: Collection[Answered]) -> Iterator[Pair]:
    """Two runs of a task by one team. A replay goes only with the run that it replays."""
    by_id = {run.id: run for run in runs}
    by_task: dict[tuple[str, str], list[Answered]] = defaultdict(list)
    for run in runs:
        if run.origin != "counterfactual":
            by_task[run.team, run.task].append(run)
        elif (source := by_id.get(run.source or "")) and source.task == run.task:
            yield source, run
    for own in by_task.values():
        yield from combinations(own, 2)
