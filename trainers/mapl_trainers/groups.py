"""Runs of one task, with rewards from one source: what every comparison is made within."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from mapl_flow.errors import InputError, suggest
from mapl_flow.records import Feedback, Run, digest

logger = logging.getLogger(__name__)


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
    unrewarded: int = 0
    alone: int = 0
    tied: int = 0
    tied_at: set[float] = field(default_factory=set)
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def usable(self) -> int:
        return self.runs - self.failed - self.unrewarded - self.alone - self.tied

    def explain(self) -> str:
        """Why there is nothing to learn from, and what to do about it."""
        if not self.runs:
            return "Record some runs with: mapl-flow run TEAM --tasks FILE --samples 4, or give --tasks here."
        untie = "Raise the agents' temperature, or use a reward that tells these answers apart."
        if self.tied_at == {0}:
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


def group_runs(runs: Sequence[Run], source: str | None = None) -> tuple[list[Group], Counts]:
    """Groups in an order that depends on their content alone.

    Rewards of different sources are on different scales. So only `source` is read, or if that is
    None, the one that makes the most runs usable.
    """
    given = (feedback for run in runs for feedback in run.feedback if _counts(feedback))
    sources = sorted({_source(feedback) for feedback in given}, key=lambda name: (name != "person", name))
    wanted = [name for name in sources if source in (None, name, name.partition("@")[0])]
    if source is not None and not wanted:
        choices = suggest(source, sources) if sources else "No run has a reward."
        raise InputError(f'No run has a reward from "{source}". {choices}')
    options = {name: _group(runs, name) for name in wanted or [""]}
    chosen = max(options, key=lambda name: options[name][1].usable)
    if len(options) > 1:
        logger.warning(
            'Using the rewards from "%s" and not those from %s. Choose with --reward-source.',
            chosen,
            ", ".join(f'"{name}"' for name in options if name != chosen),
        )
    return options[chosen]


def _counts(feedback: Feedback) -> bool:
    return feedback.agent is None and feedback.value is not None


def _source(feedback: Feedback) -> str:
    return "person" if feedback.source == "person" else feedback.name or feedback.source


def _group(runs: Sequence[Run], source: str) -> tuple[list[Group], Counts]:
    counts = Counts(len(runs), source)
    by_task: dict[str, list[tuple[Run, float]]] = defaultdict(list)
    for run in sorted(runs, key=content_order):
        values = [f.value for f in run.feedback if _counts(f) and _source(f) == source]
        counts.errors.update(filter(None, [run.error, *(f.error for f in run.feedback)]))
        if run.status != "ok":
            counts.failed += 1
        elif not values or values[-1] is None:
            counts.unrewarded += 1
        else:
            by_task[run.task.id].append((run, values[-1]))
    groups = []
    for rewarded in by_task.values():
        own, rewards = zip(*rewarded, strict=True)
        if len(own) == 1:
            counts.alone += 1
        elif len(set(rewards)) == 1:
            counts.tied += len(own)
            counts.tied_at.add(rewards[0])
        else:
            groups.append(Group(own, rewards))
    return groups, counts


def content_order(run: Run) -> tuple[str, int, str]:
    """Ids are random and runs end in any order, and neither may change a training's result."""
    return run.task.id, run.seed or 0, digest(dict(run.outputs))
