"""What `prompts` learns from, in three parts: tasks that it runs itself, or runs that were logged."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from langchain_core.language_models import BaseChatModel

from mapl_flow import InputError, Run, Task, Training
from mapl_flow.core.costs import cost_of, dollars
from mapl_flow.core.failures import fault_of
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import derive_seed
from mapl_flow.core.tally import counted
from mapl_flow.evaluation.blaming.bad_runs import Marks, against, is_marked, own_model, thumbs_judge
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.rewards import Reward
from mapl_flow.rewards.judge import Judge
from mapl_flow.training.check import LEAST_MARKED

logger = logging.getLogger(__name__)

_MOST_LOGGED = 1000


@dataclass(eq=False)
class Item:
    """One task. `root` is the starting version's run of it, of which every other is a replay.

    `is_rated_bad` is None unless thumbs are all that there is. A run's value is then 1 if the judge
    prefers it to the root, and -1 if the other way.
    """

    task: Task
    rewards: Sequence[Reward]
    root: Run | None = None
    is_rated_bad: bool | None = None


@dataclass(frozen=True)
class Split:
    learn: list[Item]
    choose: list[Item]
    final: list[Item]

    @property
    def is_fresh(self) -> bool:
        return not self.final[0].root

    def spending(self, runs: int, replays: int) -> str:
        """As the logged runs suggest. A replay makes from one of its run's calls to all of them."""
        judged = sum(isinstance(reward, Judge) for reward in self.final[0].rewards) * (runs + replays)
        judge = f", and up to {counted(judged, 'call')} to the judge" * bool(judged)
        roots = [
            [call for call in item.root.calls if call.kind == "model"] for item in self.choose if item.root
        ]
        if not roots:
            return judge
        costs = [cost_of(call) for calls in roots for call in calls]
        price = "" if None in costs else f" or {dollars(sum(filter(None, costs)) / len(roots) * replays)}"
        return f", with up to {counted(round(fmean(map(len, roots)) * replays), 'model call')}{price}{judge}"


def split_of(
    training: Training, replayer: Replayer, expert: BaseChatModel | None, kept: int, seed: int
) -> Split:
    if training.tasks:
        training.require_reward()
        assert training.team.reward
        items = [
            Item(task, [training.team.reward]) for task in {one.id: one for one in training.tasks}.values()
        ]
    else:
        items = _logged(training, replayer, expert)
    units = sorted(_units(items), key=lambda own: derive_seed(seed, own[0].task.input))
    if len(units) < LEAST_MARKED:
        raise InputError(
            f"prompts needs {LEAST_MARKED} different tasks or conversations, as it is tested on some. "
            f"It has {len(units)}."
        )
    third = min(len(units) // 3, kept)
    # Turns of one conversation are no independent evidence, so one stands for each that is kept apart.
    final, choose = (
        [max(own, key=lambda one: bool(one.is_rated_bad)) for own in units[at : at + third]]
        for at in (0, third)
    )
    return Split([item for own in units[2 * third :] for item in own], choose, final)


def _units(items: Sequence[Item]) -> list[list[Item]]:
    """A thread goes to one part whole, and so do the threads that open with the same words."""
    threads = grouped(((item.root and item.root.thread) or item.task.id, item) for item in items)
    return list(grouped((own[0].task.input, item) for own in threads.values() for item in own).values())


def _logged(training: Training, replayer: Replayer, expert: BaseChatModel | None) -> list[Item]:
    team, store = training.team, training.store
    logged = [run for run in training.logged_runs(score=False) if run.origin == "live"]
    own = [run for run in logged if run.version == team.version_name and fault_of(run) in (None, "team")]
    usable = [run for run in own if team.reward or is_marked(run)][-_MOST_LOGGED:]
    if not usable:
        fix = (
            "Rate some, or give a reward."
            if own
            else "Record some, name another version with --from, or give --tasks."
        )
        raise InputError(
            f'No {"rated " * bool(own)}live run of "{team.name}" is at {team.version_name}. {fix}'
        )
    whole = store.by_id(run.id for run in usable)
    # A resumed training must not see the feedback and the findings that have come since.
    roots = [
        replace(whole[run.id], feedback=run.feedback, corrections=run.corrections, blame=run.blame)
        for run in usable
    ]
    originals, skipped = replayer.repeatable(roots)
    if skipped:
        message = f"{counted(len(skipped), 'run')} cannot be replayed. {next(iter(skipped.values()))}"
        if not originals:
            raise InputError(message)
        logger.warning("%s", message)
    roots = [run for run in roots if run.id in originals]
    if team.reward:
        return [Item(run.task, [team.reward], run) for run in roots]
    judge, marks = thumbs_judge(expert or own_model(replayer, roots), roots), Marks(roots, store, None, None)
    return [
        Item(run.task, against(judge, run, originals[run.id], losses=True), run, marks.is_bad(run))
        for run in roots
    ]
