"""What the stored evaluations say: a version's newest score, and how it stands against another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from mapl_flow.core.grouping import grouped
from mapl_flow.core.tally import counted
from mapl_flow.evaluation.verdicts import (
    FAILURES,
    MOST_LOST,
    Outcome,
    Result,
    Verdict,
    in_words,
    problem_of,
    results,
)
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
            # Versions are shown side by side, so they share a floor.
            alike = (other.outcomes for other in evaluations if other.reward == one.reward)
            yield one, results(one.outcomes, beside=alike, conversations=one.conversations)[0]


def standings(evaluations: Sequence[Scores], version: str, against: str) -> list[Standing]:
    """For each reward that has scored both versions on some tasks, newest first."""
    sound = [one for one in evaluations if one.version in (version, against) and not problem_of(one.outcomes)]
    keys = dict.fromkeys((one.reward, one.agent) for one in sound if one.version == version)
    found: list[Standing] = []
    # By a reward's place, the most tasks that a later form of it has scored.
    mended: dict[tuple[str | None, str | None], int] = {}
    for key in keys:
        own = [one for one in sound if (one.reward, one.agent) == key]
        if standing := _standing(own, version, against):
            place, tasks = (own[0].reward_place, own[0].agent), standing.verdict.ours.n
            if not (own[0].reward_place and tasks <= mended.get(place, -1)):
                found.append(standing)
                mended[place] = tasks
    return found


def _newest(evaluations: Sequence[Scores]) -> dict[str, Sequence[Outcome]]:
    """Each task's newest outcomes, so a quick look at a few tasks does not undo a large evaluation."""
    found: dict[str, Sequence[Outcome]] = {}
    for one in reversed(evaluations):
        found |= {
            task: own for task, own in one.outcomes.items() if task not in found or set(own) != {"left out"}
        }
    return found


def _standing(evaluations: Sequence[Scores], version: str, against: str) -> Standing | None:
    own = [one for one in evaluations if one.version == version]
    ours = _newest(own)
    theirs: dict[str, Sequence[Outcome]] = {}
    earlier: set[str] = set()
    their_last: dict[str, Scores] = {}
    for one in (one for one in reversed(evaluations) if one.version == against):
        # Release 0.1 did not say why a task had no score, and a doubt must not flatter the new version.
        new = dict(one.outcomes)
        new |= {task: ("left out",) for task, score in one.scores.items() if score is None}
        new = {task: was for task, was in new.items() if task not in theirs or set(was) != {"left out"}}
        # An outage can look like the team's own fault, and must not let a worse version through. Failures in
        # a comparison with this version are believed, unless the older scores had held it back by then.
        is_beside = any(other.created_at == one.created_at for other in own)
        then = _newest([other for other in own if other.created_at < one.created_at]) if is_beside else ours
        failing = {task for task, was in new.items() if task in theirs and set(was) & set(FAILURES)}
        held = failing if failing and Verdict.of(then, theirs).holds_back else set()
        earlier = (earlier - new.keys()) | {task for task in held if new[task] != theirs[task]}
        theirs |= {task: was for task, was in new.items() if task not in held}
        their_last |= dict.fromkeys(new, one)
    if not (shared := _in_newest_form(ours.keys() & theirs.keys(), own)):
        return None
    our_last = {task: one for one in reversed(own) for task in one.scores}
    stale = {task for task in shared if _was_edited(task, our_last[task], their_last[task])}
    is_outdated = len(stale) > MOST_LOST * len(shared)
    kept = shared if is_outdated else shared - stale
    conversations = {task: key for one in reversed(own) for task, key in (one.conversations or {}).items()}
    verdict = Verdict.of({task: was for task, was in ours.items() if task in kept}, theirs, conversations)
    if is_outdated:
        edit = "the app was edited between their evaluations, or what it searches or a team within it changed"
        again = f"Evaluate it on those tasks again, with --against {against}"
        verdict = replace(verdict, problem=f"{edit}. {again}")
    reward, agent = evaluations[0].reward, evaluations[0].agent
    return Standing(version, against, reward, agent, verdict, bool(earlier & kept))


def _was_edited(task: str, ours: Scores, theirs: Scores) -> bool:
    new, old = ((one.retrieved or {}).get(task, {}) for one in (ours, theirs))
    # Side by side, a search that varies favours neither.
    finds_other = ours.created_at != theirs.created_at and any(
        old.get(key, new[key]) != new[key] for key in new
    )
    return finds_other or len({ours.app, theirs.app} - {None}) > 1


def _in_newest_form(tasks: set[str], evaluations: Sequence[Scores]) -> set[str]:
    """A task whose reference or notes were edited has a new id, and must not count in its old form too."""
    # By what the team was asked: the tasks that ask it.
    forms: dict[str, set[str]] = defaultdict(set)
    for one in reversed(evaluations):
        asked = grouped(((one.questions or {}).get(task, task), task) for task in one.scores if task in tasks)
        for question, new in asked.items():
            # Fewer tasks are a part of those before.
            forms[question] = {*new, *(forms[question] if len(new) < len(forms[question]) else ())}
    return set().union(*forms.values())


def unsettled(evaluations: Sequence[Scores], version: str) -> str | None:
    """Why an evaluation of the version gave no verdict, unless another has made up for it."""
    own = [(one, problem_of(one.outcomes)) for one in evaluations if one.version == version]
    for place, (one, problem) in enumerate(own):
        if not problem:
            continue
        # One agent's score says nothing of whether the team calls it.
        sound = [
            (at, other) for at, (other, bad) in enumerate(own) if not bad and other.agent in (None, one.agent)
        ]
        covered = {task for _, other in sound for task in other.scores}
        is_followed, kinds = any(at < place for at, _ in sound), {*chain(*one.outcomes.values())}
        failed = {task for task, outcomes in one.outcomes.items() if set(outcomes) & set(FAILURES)}
        if "uncalled" in kinds:
            is_settled = is_followed
        else:
            # Other tasks say nothing of those that it failed.
            is_settled = one.scores.keys() <= covered or (is_followed and failed <= covered)
        if not is_settled:
            again = " Evaluate it again, on the same tasks." if failed else " Evaluate it again."
            return f"There is no verdict on {version}: {problem}.{again}"
    return None
