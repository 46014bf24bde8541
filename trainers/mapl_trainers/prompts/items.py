"""What `prompts` learns from, in three parts: tasks that it runs itself, or runs that were logged."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from langchain_core.language_models import BaseChatModel

from mapl_flow import InputError, Run, Task, Training
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import CONCURRENCY, derive_seed
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.groups import is_teams_work
from mapl_flow.evaluation.basis import conversations_of
from mapl_flow.evaluation.blaming.bad_runs import Marks, is_marked, own_model, thumbs_judge
from mapl_flow.evaluation.blaming.rewording import in_one_style
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.evaluation.counterfactual.steadiness import unsteady
from mapl_flow.rewards import Reward
from mapl_flow.store import Store
from mapl_flow.training.check import LEAST_MARKED

logger = logging.getLogger(__name__)

_MOST_LOGGED = 1000


@dataclass(eq=False)
class Item:
    """One task. `root` is the starting version's run of it, of which every other is a replay.

    `is_rated_bad` is None unless thumbs are all that there is. A run's value is then 1 if the judge
    prefers it to the root, and -1 if the other way.

    One that `is_picked` for its label is no fair sample of the team's work, so it is only learned from.
    One that `is_in_doubt` shows what a change breaks, and is never held up as good: people rated it down
    whatever its reward, or with thumbs alone nobody rated it up.
    """

    task: Task
    rewards: Sequence[Reward]
    root: Run | None = None
    is_rated_bad: bool | None = None
    is_picked: bool = False
    is_in_doubt: bool = False


@dataclass(frozen=True)
class Split:
    learn: list[Item]
    choose: list[Item]
    final: list[Item]

    @property
    def is_fresh(self) -> bool:
        return not self.final[0].root


def split_of(
    training: Training, replayer: Replayer, expert: BaseChatModel | None, kept: int, seed: int
) -> Split:
    if training.tasks:
        training.require_reward()
        training.say_no_labels_used()
        assert training.team.reward
        items = [
            Item(task, [training.team.reward]) for task in {one.id: one for one in training.tasks}.values()
        ]
    else:
        items = _logged(training, replayer, expert)
    threadless = [item.task for item in items if not (item.root and item.root.thread)]
    return _split(items, conversations_of(training.store, training.team.name, threadless), kept, seed)


def _split(items: Sequence[Item], conversations: Mapping[str, str], kept: int, seed: int) -> Split:
    drawn = sorted(_units(items, conversations, seed), key=lambda own: derive_seed(seed, own[0].task.input))
    picked = [own for own in drawn if own[0].is_picked]
    # Evenly spread, so that each part has its share of the bad runs.
    sides = grouped((own[0].is_rated_bad, own) for own in drawn if not own[0].is_picked).values()
    places = [((at + 0.5) / len(side), own) for side in sides for at, own in enumerate(side)]
    units = [own for _, own in sorted(places, key=lambda place: place[0])]
    if len(units) < LEAST_MARKED:
        raise InputError(
            f"prompts needs {LEAST_MARKED} different tasks or conversations, as it is tested on some. "
            f"It has {len(units)}."
        )
    third = min(len(units) // 3, kept)
    final, choose = ([own[0] for own in units[at : at + third]] for at in (0, third))
    apart = {item.task.input for item in (*final, *choose)}
    learn = [item for own in (*units[2 * third :], *picked) for item in own if item.task.input not in apart]
    return Split(learn, choose, final)


def _units(items: Sequence[Item], conversations: Mapping[str, str], seed: int) -> list[list[Item]]:
    """Each goes to one part whole. Its turns are no independent evidence, so its first item stands for it.

    That is a bad turn, or else a rare one and so no greeting. Threads for which the same words stand are one.
    """
    times = Counter(item.task.input for item in items)

    def rank(item: Item) -> tuple[bool, bool, int, int]:
        said = item.task.input
        return item.is_picked, not item.is_rated_bad, times[said], derive_seed(seed, "turn", said)

    threads = grouped(
        ((item.root and item.root.thread) or conversations[item.task.id], item) for item in items
    )
    ranked = sorted((sorted(own, key=rank) for own in threads.values()), key=lambda own: rank(own[0]))
    return list(grouped((own[0].task.input, item) for own in ranked for item in own).values())


def _logged(training: Training, replayer: Replayer, expert: BaseChatModel | None) -> list[Item]:
    team, store = training.team, training.store
    logged = [run for run in training.logged_runs(score=False) if run.origin == "live"]
    own = [run for run in logged if run.version == team.version_name and is_teams_work(run)]
    usable = [run for run in own if team.reward or is_marked(run)]
    kept = {run.id for run in sorted(usable, key=_is_labelled)[-_MOST_LOGGED:]}
    newest = {run.id for run in usable[-_MOST_LOGGED:] if team.reward}
    usable = [run for run in usable if run.id in kept or run.id in newest]
    if not usable:
        fix = (
            "Rate some, or give a reward."
            if own
            else "Record some, name another version with --from, or give --tasks."
        )
        raise InputError(
            f'No {"rated " * bool(own)}live run of "{team.name}" is at {team.version_name}. {fix}'
        )
    roots = _whole(usable, store)
    marks = Marks(roots, store, None, None)
    if not team.reward and len(roots) >= LEAST_MARKED:
        # Complaints alone would not show what a change breaks. So other runs make up as many again.
        lacking = max(2 * sum(map(marks.is_bad, roots)) - len(roots), 0)
        roots += _whole([run for run in reversed(own) if not is_marked(run)][:lacking], store)
    originals, skipped = replayer.repeatable(roots)
    skipped |= unsteady(replayer, [run for run in roots if run.id in originals], originals, CONCURRENCY)
    roots = [run for run in roots if run.id not in skipped]
    if skipped:
        message = f"{counted(len(skipped), 'run')} cannot be replayed. {next(iter(skipped.values()))}"
        if not roots:
            raise InputError(message)
        logger.warning("%s", message)
    training.say_labels_used(sum(map(_is_labelled, roots)), sum(map(_is_labelled, logged)), "run")
    if team.reward:
        return [
            Item(run.task, [team.reward], run, None, run.id not in newest, marks.by_people(run) is False)
            for run in roots
        ]
    judge = thumbs_judge(expert or own_model(replayer, roots), roots)
    return [
        Item(
            run.task,
            in_one_style(judge, run, originals[run.id], store, replayer.redact),
            run,
            marks.is_bad(run),
            is_in_doubt=not (marks.is_bad(run) or marks.by_people(run)),
        )
        for run in roots
    ]


def _is_labelled(run: Run) -> bool:
    return bool(run.ratings) or any(one.source == "person" for one in run.corrections)


def _whole(runs: Sequence[Run], store: Store) -> list[Run]:
    """They keep the team's output. A resumed training must not see the labels that have come since."""
    whole = store.by_id(run.id for run in runs)
    return [replace(run, calls=whole[run.id].calls, _start=whole[run.id].start) for run in runs]
