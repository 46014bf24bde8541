"""A team's versions as a family tree with their scores, and two versions' answers to the same tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mapl_flow.core.records import BASE, Run
from mapl_flow.core.stats import Interval
from mapl_flow.core.versions import Version
from mapl_flow.evaluation.standings import Standing, scored, unsettled
from mapl_flow.evaluation.verdicts import Result
from mapl_flow.server.pages.differences import Texts, compare_if_alike
from mapl_flow.store import Store
from mapl_flow.store.releases import Scores
from mapl_flow.store.search import Search, search_runs

_MOST_RUNS = 1_000


@dataclass(frozen=True)
class Row:
    """A version's newest score. `problem` says why another evaluation of it gave no verdict."""

    name: str
    version: Version | None
    depth: int
    newest: tuple[Scores, Result] | None
    problem: str | None


@dataclass(frozen=True)
class Answers:
    """One run by each version. `scores` and `gain` are the verdict's, over all the task's samples."""

    before: Run
    after: Run
    scores: tuple[float, float] | None
    gain: float | None

    @property
    def texts(self) -> Texts:
        return compare_if_alike(*(run.output or run.error or "" for run in (self.before, self.after)))


def family_tree(versions: Sequence[Version], evaluations: Sequence[Scores]) -> list[Row]:
    """Each version below its parent, with its newest evaluation."""
    names, rows = {version.name for version in versions}, []
    waiting: list[tuple[Version | None, int]] = [(None, 0)]
    while waiting:
        version, depth = waiting.pop()
        name = version.name if version else BASE
        newest = next(scored(evaluations, name), None)
        rows.append(Row(name, version, depth, newest, unsettled(evaluations, name)))
        children = [one for one in versions if (one.parent if one.parent in names else BASE) == name]
        waiting += [(child, depth + 1) for child in reversed(children)]
    return rows


def scale(shown: Iterable[Result]) -> Interval:
    """The ends of an axis that holds every interval."""
    ends = [end for result in shown for end in result.ci95 or (result.mean,)] or [0.0]
    margin = (max(ends) - min(ends)) * 0.05 or 0.5
    return min(ends) - margin, max(ends) + margin


def answers(store: Store, team: str, version: str, against: str, standing: Standing | None) -> list[Answers]:
    """Each version's newest evaluation run of a task. Those whose score changed most come first."""

    def by_task(name: str) -> dict[str, Run]:
        found = search_runs(store, Search(team=team, version=name, origins=("eval",)), size=_MOST_RUNS)
        return {run.task.id: run for run in reversed(found.runs)}

    def pair(task: str, before: Run, after: Run) -> Answers:
        if not standing or task not in standing.verdict.gaps:
            return Answers(before, after, None, None)
        verdict = standing.verdict
        scores = verdict.theirs.by_task[task], verdict.ours.by_task[task]
        return Answers(before, after, scores, verdict.gaps[task])

    old = by_task(against)
    pairs = [pair(task, old[task], run) for task, run in by_task(version).items() if task in old]
    return sorted(pairs, key=lambda one: (-abs(one.gain or 0), one.before.output == one.after.output))
