"""Runs of one task, with rewards from one source: what every comparison is made within."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby

from mapl_flow.core.failures import fault_of, floored, outages
from mapl_flow.core.records import Run, digest
from mapl_flow.core.sources import best_source, reward_from, sources_in


@dataclass(frozen=True)
class Group:
    """Two or more runs of a task whose rewards are not all equal."""

    runs: tuple[Run, ...]
    rewards: tuple[float, ...]


@dataclass
class Counts:
    """What became of the runs. Only the usable ones give a signal."""

    runs: int = 0
    source: str = ""
    failed: int = 0
    # Those of the failed runs that are in a group, at its floor.
    penalized: int = 0
    unrewarded: int = 0
    alone: int = 0
    # The reward of each run that ties with all others of its task, by its id.
    ties: dict[str, float] = field(default_factory=dict)
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def tied(self) -> int:
        return len(self.ties)

    @property
    def usable(self) -> int:
        return self.runs - self.failed + self.penalized - self.unrewarded - self.alone - self.tied

    def explain(self) -> str:
        """Why there is nothing to learn from, and what to do about it."""
        if not self.runs:
            return "Record some runs with: mapl-flow run TEAM --tasks FILE --samples 4, or give --tasks here."
        untie = "Raise the agents' temperature, or use a reward that tells these answers apart."
        if set(self.ties.values()) == {0}:
            untie = "Those all scored 0. Read some of them, and try other prompts or a larger model."
        fixes = {
            "Mend what made the runs fail.": self.failed,
            "Give the team a working reward, or rate runs with: mapl-flow feedback": self.unrewarded,
            "Runs are compared within a task, so run each several times: --samples 4.": self.alone,
            untie: self.tied,
        }
        error = (
            f" The commonest error: {self.errors.most_common(1)[0][0].rstrip('.')}." if self.errors else ""
        )
        source = f' from "{self.source}"' if self.source else ""
        return (
            f"Of {self.runs} runs, {self.failed} failed, {self.unrewarded} have no reward{source}, "
            f"{self.alone} are the only rewarded run of their task, "
            f"and {self.tied} tie with all others of their task.{error} " + max(fixes, key=fixes.__getitem__)
        )


def is_teams_work(run: Run) -> bool:
    """Whether the team alone made it end as it did, well or not. It must have at least its `outages`."""
    return fault_of(run) in (None, "team") and not outages(run)


def group_runs(
    runs: Sequence[Run], source: str | None = None, *, warn: bool = True
) -> tuple[list[Group], Counts]:
    """Groups in an order that depends on their content alone.

    They go by the rewards of `source`, or else of the source that makes the most runs usable.
    """
    grouped = cache(partial(_group, runs))
    sources = sources_in(runs, source)
    return grouped(best_source(sources, source, lambda name: grouped(name)[1].usable, warn=warn))


def _group(runs: Sequence[Run], source: str) -> tuple[list[Group], Counts]:
    counts = Counts(len(runs), source)
    of_task: dict[str, list[tuple[Run, float]]] = defaultdict(list)
    for run in sorted(floored(runs, source), key=content_order):
        reward = reward_from(run, source)
        error = run.error or next((call.error for call in outages(run)), None)
        counts.errors.update(filter(None, [error, *(f.error for f in run.feedback)]))
        counts.failed += run.status != "ok" or bool(error)
        counts.unrewarded += run.status == "ok" and not error and reward is None
        if reward is not None:
            of_task[run.task.id].append((run, reward))
    groups = []
    for rewarded in of_task.values():
        own, rewards = zip(*rewarded, strict=True)
        ended = sum(run.status == "ok" for run in own)
        if len(set(rewards)) > 1:
            groups.append(Group(own, rewards))
            counts.penalized += len(own) - ended
        elif len(own) == 1:
            counts.alone += ended
        else:
            counts.ties |= {run.id: rewards[0] for run in own if run.status == "ok"}
    return groups, counts


def by_task(runs: Iterable[Run]) -> list[list[Run]]:
    """In an order that depends on their content alone."""
    ordered = sorted(runs, key=content_order)
    return [list(own) for _, own in groupby(ordered, key=lambda run: run.task.id)]


def content_order(run: Run) -> tuple[str, int, str]:
    """Ids are random and runs end in any order, and neither may change a training's result."""
    return run.task.id, run.seed or 0, digest(dict(run.outputs))
