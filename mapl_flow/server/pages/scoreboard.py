"""A team's versions as a family tree with their scores, and two versions' answers to the same tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from mapl_flow.intervals import Interval, interval
from mapl_flow.records import BASE, Run
from mapl_flow.server.pages.differences import Texts, compare_if_alike
from mapl_flow.store import Store
from mapl_flow.store.releases import Scores
from mapl_flow.store.search import Search, search_runs
from mapl_flow.versions import Version

_MOST_RUNS = 1_000


@dataclass(frozen=True)
class Result:
    """An evaluation over the `n` tasks that got a score."""

    scores: Scores
    n: int
    mean: float
    ci95: Interval | None


@dataclass(frozen=True)
class Row:
    name: str
    version: Version | None
    depth: int
    result: Result | None


@dataclass(frozen=True)
class Answers:
    before: Run
    after: Run

    @property
    def gain(self) -> float | None:
        old, new = self.before.reward, self.after.reward
        return None if old is None or new is None else new - old

    @property
    def texts(self) -> Texts:
        return compare_if_alike(*(run.output or run.error or "" for run in (self.before, self.after)))


def results(evaluations: Sequence[Scores], version: str) -> Iterator[Result]:
    for scores in evaluations:
        if scores.version == version and (values := list(scores.values.values())):
            yield Result(scores, len(values), fmean(values), interval(values))


def family_tree(versions: Sequence[Version], evaluations: Sequence[Scores]) -> list[Row]:
    """Each version below its parent, with its newest evaluation."""
    names, rows = {version.name for version in versions}, []
    waiting: list[tuple[Version | None, int]] = [(None, 0)]
    while waiting:
        version, depth = waiting.pop()
        name = version.name if version else BASE
        rows.append(Row(name, version, depth, next(results(evaluations, name), None)))
        children = [one for one in versions if (one.parent if one.parent in names else BASE) == name]
        waiting += [(child, depth + 1) for child in reversed(children)]
    return rows


def scale(shown: Sequence[Result]) -> Interval:
    """The ends of an axis that holds every interval."""
    ends = [end for result in shown for end in result.ci95 or (result.mean,)] or [0.0]
    margin = (max(ends) - min(ends)) * 0.05 or 0.5
    return min(ends) - margin, max(ends) + margin


def answers(store: Store, team: str, version: str, against: str) -> list[Answers]:
    """Each version's newest evaluation run of a task. Those whose reward changed most come first."""

    def by_task(name: str) -> dict[str, Run]:
        found = search_runs(store, Search(team=team, version=name, origins=("eval",)), size=_MOST_RUNS)
        return {run.task.id: run for run in reversed(found.runs)}

    old = by_task(against)
    pairs = [Answers(old[task], run) for task, run in by_task(version).items() if task in old]
    return sorted(pairs, key=lambda one: (-abs(one.gain or 0), one.before.output == one.after.output))
