"""Labellers: from runs to preference pairs, by a reward, a judge or people's stored preferences."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Preference, Run
from mapl_flow.data.feedback.groups import group_runs, is_teams_work
from mapl_flow.data.feedback.pairs import PAIRS_PER_TASK, Pair, Ranking, count_by_people, pairs_by_task
from mapl_flow.jobs.comparisons import UNREADABLE, compare_all, needs_judge
from mapl_flow.rewards import is_scored
from mapl_flow.rewards.judge import Judge
from mapl_flow.training.trainer import COLLECTED, Training, can_resume
from mapl_trainers.loop.batches import note_unused, shuffled
from mapl_trainers.loop.learner import make_learners
from mapl_trainers.loop.settings import STEPS, LoopSettings
from mapl_trainers.loop.steps import nothing_to_learn
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.preferences import reasons, usable_pairs

logger = logging.getLogger(__name__)

UNDECIDED = "The judge preferred no run in both orders. Check its rubric."

_VERDICTS_AT_ONCE = 32
# Fewer unreadable verdicts than this may be chance, and would recur on every resume.
_MANY = 5


def offline_pairs(
    training: Training, settings: LoopSettings, per_task: int = PAIRS_PER_TASK, rank_by: Ranking = "winner"
) -> list[list[Pair]]:
    """Each task's pairs, with their calls, for as many tasks as the steps need.

    They are from the logs, or with tasks from people's labels and from runs of the starting version, which
    are made once. Tasks that people have labelled come first.
    """
    trainable_agents(training.team)
    by_task = all_pairs(training, settings, per_task, rank_by)
    steps = settings.steps or STEPS
    usable: list[list[Pair]] = []
    skipped: Counter[str] = Counter()
    tasks = shuffled(sorted(by_task), settings.seed, "choose")
    for task in sorted(tasks, key=lambda task: not count_by_people([by_task[task]])):
        if len(usable) == steps * settings.batch_size:
            note_unused(settings, steps, len(by_task))
            break
        if pairs := usable_pairs(training, by_task[task], skipped):
            usable.append(pairs)
    if not usable:
        raise nothing_to_learn(
            training, "pair of runs", f"{reasons(skipped)} Check the agents' names and models."
        )
    if skipped:
        logger.warning("%s", reasons(skipped))
    logger.info("Learning from %d pairs of %d tasks.", sum(map(len, usable)), len(usable))
    training.say_labels_used(count_by_people(usable), count_by_people(by_task.values()), "pair")
    return usable


def all_pairs(
    training: Training, settings: LoopSettings, per_task: int, rank_by: Ranking
) -> dict[str, list[Pair]]:
    """By their task, whether or not the agents can learn from them."""
    by_task = stated_pairs(training, settings.reward_source, per_task, rank_by) if training.tasks else {}
    # With people's labels and no reward, there is nothing to collect.
    if training.team.reward or not by_task:
        for task, pairs in _found_pairs(training, settings, per_task, rank_by, required=not by_task).items():
            by_task[task] = [*by_task.get(task, ()), *pairs]
    return by_task


def _found_pairs(
    training: Training, settings: LoopSettings, per_task: int, rank_by: Ranking, *, required: bool
) -> dict[str, list[Pair]]:
    runs = _runs(training, settings)
    groups, counts = group_runs(runs, settings.reward_source)
    preferences = _preferences(training, of_collected=True)
    if pairs := pairs_by_task(runs, groups, preferences, per_task, rank_by, source=settings.reward_source):
        if training.tasks:
            (training.folder / COLLECTED).touch()
        return pairs
    if not required:
        logger.warning("The new runs give no pair. %s", counts.explain())
        return {}
    undecided = has_judge(training) and training.tasks is not None and counts.failed < counts.runs
    raise nothing_to_learn(training, "pair of runs", UNDECIDED if undecided else counts.explain())


def stated_pairs(
    training: Training, source: str | None, per_task: int, rank_by: Ranking
) -> dict[str, list[Pair]]:
    """Stored preferences and people's labels on logged runs, by task, without the pairs that rewards give."""
    stated = _preferences(training, of_collected=False)
    if not (stated or training.store.feedback_count(training.team.name)):
        return {}
    found = pairs_by_task(training.logged_runs(score=False), [], stated, per_task, rank_by, source=source)
    pairs = (pair for own in found.values() for pair in own if pair.by_person or not pair.is_correction)
    return dict(grouped((pair.winner.task.id, pair) for pair in pairs))


def _runs(training: Training, settings: LoopSettings) -> list[Run]:
    if training.tasks is None:
        return training.logged_runs()
    if can_resume(training.folder):
        return training.own_runs(training.team.version_name)
    training.require_reward()
    # Whatever would refuse the agents' weights does so before any run is paid for.
    make_learners(training.team, settings)
    steps, judge = settings.steps or STEPS, has_judge(training)
    tasks = shuffled(training.tasks, settings.seed, "collect")[: steps * settings.batch_size]
    note_unused(settings, steps, len(training.tasks))
    with training.progress("Collecting runs", len(tasks) * settings.samples) as bar:
        collect = partial(
            training.sample, samples=settings.samples, seed=settings.seed, bar=bar, scored=not judge
        )
        trial = settings.patience * settings.batch_size
        runs = collect(tasks[:trial])
        # If those give no pair, the rest would only make the user wait for the same message.
        if tasks[trial:] and (judge or group_runs(runs)[0]):
            runs += collect(tasks[trial:])
    if judge:
        judged(training, neighbours(runs))
    return runs


def _preferences(training: Training, *, of_collected: bool) -> list[Preference]:
    """The stored preferences that count: on logged runs, or on those that this training has collected."""
    if training.tasks is None:
        return training.preferences()
    if of_collected:
        # A training's own verdicts still hold if its judge was mended before a resume.
        return training.store.preferences(team=training.team.name)
    # Fresh runs take the place of an earlier judge's verdicts.
    return [one for one in training.preferences() if not is_scored(one)]


def has_judge(training: Training) -> bool:
    return isinstance(training.team.reward, Judge)


def judged(training: Training, candidates: Sequence[tuple[Run, Run]]) -> list[Pair]:
    """The judge's verdicts, which are also stored. A tie or an unreadable verdict gives no pair."""
    judge, label = training.team.reward, "Judging" if training.shows_progress else None
    assert judge
    candidates = [pair for pair in candidates if all(map(is_teams_work, pair))]
    verdicts = compare_all(judge, candidates, training.store, label=label, at_once=_VERDICTS_AT_ONCE)
    if lost := Counter(verdict.error for verdict in verdicts if verdict.error):
        missing, asked = lost.total(), sum(needs_judge(*pair, judge) for pair in candidates)
        reason = f"The commonest reason: {lost.most_common(1)[0][0].rstrip('.')}."
        if missing == asked and (missing >= _MANY or not lost[UNREADABLE]):
            raise MaplFlowError(f"All {missing} of the judge's verdicts are missing. {reason}")
        logger.warning("%d of %d verdicts are missing. %s", missing, asked, reason)
    return [verdict.pair for verdict in verdicts if verdict.pair]


def runs_by_task(runs: Sequence[Run]) -> dict[str, list[Run]]:
    return grouped((run.task.id, run) for run in runs)


def neighbours(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Each run of a task in one comparison, as each costs a judge two calls."""
    return [pair for own in runs_by_task(runs).values() for pair in zip(own[::2], own[1::2], strict=False)]
