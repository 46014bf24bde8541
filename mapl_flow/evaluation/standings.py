"""What the stored evaluations say: a version's newest score, and how it stands against another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mapl_flow.core.tally import counted
from mapl_flow.evaluation.verdicts import FAILURES, Outcome, Result, Verdict, in_words, problem_of, results
from mapl_flow.store.releases import Scores


@dataclass(frozen=True)
class Standing:
    """The verdict on two versions by one reward. With `earlier`, some of `against`'s scores are old ones."""

    version: str
    against: str
    reward: str
    agent: str | None
    verdict: Verdict
    earlier: bool

    def __str__(self) -> str:
        by = f"as agent {self.agent}" if self.agent else f"by {self.reward.partition('@')[0]}"
        if problem := self.verdict.problem:
            return f"There is no verdict on {self.version} against {self.against}, {by}: {problem}."
        gap, ours, theirs = self.verdict.difference, self.verdict.ours, self.verdict.theirs
        ends = f" ({gap.ci95[0]:+.3f} to {gap.ci95[1]:+.3f})" if gap.ci95 else ""
        said = (
            f"Against {self.against}, {self.version} scored {gap.mean:+.3f}{ends} on {counted(gap.n, 'task')}"
        )
        said += f", {by}. It {in_words(gap)} {self.against}."
        if ours.failed or theirs.failed:
            said += f" It failed {ours.failed} of {counted(ours.runs, 'run')}, and {self.against} "
            said += f"{theirs.failed} of {theirs.runs}."
        return said + f" Where {self.against} has failed since, its earlier scores count." * self.earlier


def scored(evaluations: Sequence[Scores], version: str) -> Iterator[tuple[Scores, Result]]:
    """The version's evaluations that gave a score. Here and below, `evaluations` are newest first."""
    for one in evaluations:
        if one.version == version and not problem_of(one.outcomes):
            yield one, results(one.outcomes)[0]


def standings(evaluations: Sequence[Scores], version: str, against: str) -> list[Standing]:
    """For each reward that has scored both versions on some tasks, newest first."""
    sound = [one for one in evaluations if one.version in (version, against) and not problem_of(one.outcomes)]
    keys = dict.fromkeys((one.reward, one.agent) for one in sound if one.version == version)
    found = (
        _standing([one for one in sound if (one.reward, one.agent) == key], version, against) for key in keys
    )
    return [one for one in found if one]


def _standing(evaluations: Sequence[Scores], version: str, against: str) -> Standing | None:
    """By each task's newest outcomes, so a quick look at a few tasks does not undo a large evaluation."""
    ours: dict[str, Sequence[Outcome]] = {}
    theirs: dict[str, Sequence[Outcome]] = {}
    earlier: set[str] = set()
    for one in reversed(evaluations):
        side = ours if one.version == version else theirs
        new = {
            task: own for task, own in one.outcomes.items() if task not in side or set(own) != {"left out"}
        }
        if side is theirs:
            # An outage can look like the team's own fault, and must not let a worse version through.
            failing = {task for task, own in new.items() if task in theirs and set(own) & set(FAILURES)}
            held = failing if failing and Verdict.of(ours, theirs).holds_back else set()
            earlier = (earlier - new.keys()) | {task for task in held if new[task] != theirs[task]}
            new = {task: own for task, own in new.items() if task not in held}
        side.update(new)
    if not ours.keys() & theirs.keys():
        return None
    reward, agent = evaluations[0].reward, evaluations[0].agent
    return Standing(version, against, reward, agent, Verdict.of(ours, theirs), bool(earlier & ours.keys()))


def unsettled(evaluations: Sequence[Scores], version: str) -> str | None:
    """Why an evaluation of the version gave no verdict, unless a later one or one of the same tasks did."""
    own = [(one, problem_of(one.outcomes)) for one in evaluations if one.version == version]
    for place, (one, problem) in enumerate(own):
        if not problem:
            continue
        # One agent's score says nothing of whether the team calls it.
        sound = [
            (at, other) for at, (other, bad) in enumerate(own) if not bad and other.agent in (None, one.agent)
        ]
        covered = {task for _, other in sound for task in other.scores}
        if not any(at < place for at, _ in sound) and not one.scores.keys() <= covered:
            return f"There is no verdict on {version}: {problem}."
    return None
