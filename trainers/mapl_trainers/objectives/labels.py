"""Labellers: from runs to preference pairs, by a reward, a judge or people's stored preferences."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from pydantic import Field

from mapl_flow.core.errors import CallError, InputError, MaplFlowError
from mapl_flow.core.failures import fault_of
from mapl_flow.core.process.threads import as_each_ends
from mapl_flow.core.records import Preference, Run
from mapl_flow.rewards import is_scored, reward_name
from mapl_flow.rewards.judge import Judge
from mapl_flow.training.trainer import COLLECTED, Training, can_resume
from mapl_trainers.loop.loop import STEPS, LoopSettings, make_learners, shuffled
from mapl_trainers.objectives.groups import group_runs
from mapl_trainers.objectives.pairs import Pair, Ranking, pairs_by_task

logger = logging.getLogger(__name__)

UNDECIDED = "The judge preferred no run in both orders. Check its rubric."

_VERDICTS_AT_ONCE = 32
_UNREADABLE = "it could not be read"
# Fewer unreadable verdicts than this may be chance, and would recur on every resume.
_MANY = 5


def has_judge(training: Training) -> bool:
    return isinstance(training.team.reward, Judge)


def judged(training: Training, candidates: Sequence[tuple[Run, Run]]) -> list[Pair]:
    """The judge's verdicts, which are also stored. A tie or an unreadable verdict gives no pair.

    A run that the team failed loses to one that ended well, and the judge is not asked.
    """
    judge = training.team.reward
    assert isinstance(judge, Judge)
    usable = [
        (a, b)
        for a, b in candidates
        if (faults := {fault_of(a), fault_of(b)}) == {None, "team"}
        or (faults == {None} and a.output != b.output)
    ]
    pairs: dict[int, Pair] = {}
    lost: Counter[str] = Counter()

    def ask(a: Run, b: Run) -> int | str:
        """The verdict, or why there is none."""
        if a.status != b.status:
            return 1 if a.status == "ok" else -1
        try:
            verdict = judge.compare(a.task, a, b)
        except CallError as error:
            return str(error)
        return _UNREADABLE if verdict is None else verdict

    with training.progress("Judging", len(usable)) as bar:
        for i, verdict in as_each_ends((partial(ask, a, b) for a, b in usable), _VERDICTS_AT_ONCE):
            if isinstance(verdict, str):
                lost[verdict] += 1
            elif verdict:
                pairs[i] = pair = Pair(*usable[i][::verdict])
                training.store.add_preference(
                    pair.winner.id, pair.loser.id, source="judge", name=reward_name(judge)
                )
            bar.advance()
    if missing := lost.total():
        reason = lost.most_common(1)[0][0].rstrip(".")
        if missing == sum(a.status == b.status for a, b in usable) and (
            missing >= _MANY or not lost[_UNREADABLE]
        ):
            raise MaplFlowError(
                f"All {missing} of the judge's verdicts are missing. The commonest reason: {reason}."
            )
        logger.warning(
            "%d of %d verdicts are missing. The commonest reason: %s.", missing, len(usable), reason
        )
    return [pairs[i] for i in sorted(pairs)]


def runs_by_task(runs: Sequence[Run]) -> dict[str, list[Run]]:
    grouped: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        grouped[run.task.id].append(run)
    return grouped


def neighbours(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Each run of a task in one comparison, as each costs a judge two calls."""
    return [pair for own in runs_by_task(runs).values() for pair in zip(own[::2], own[1::2], strict=False)]


def _preferences(training: Training, *, of_collected: bool) -> list[Preference]:
    """The stored preferences that count: on logged runs, or on those that this training has collected."""
    if training.tasks is None:
        return training.preferences()
    if of_collected:
        # A training's own verdicts still hold if its judge was mended before a resume.
        return training.store.preferences(team=training.team.name)
    # Fresh runs take the place of an earlier judge's verdicts.
    return [one for one in training.preferences() if not is_scored(one)]


def stated_pairs(training: Training) -> dict[str, list[Pair]]:
    """Stored preferences on logged runs, by task, without the pairs that rewards give."""
    stated = _preferences(training, of_collected=False)
    return pairs_by_task(training.logged_runs(score=False), [], stated, 1, "winner") if stated else {}


class PairSource(LoopSettings):
    pairs_per_task: int = Field(default=16, ge=1)
    """How many of the pairs that rewards give are kept for a task. Other preferences are all kept."""
    rank_pairs_by: Ranking = "winner"
    """Keep the pairs with the best winner, or with the widest gap."""

    @property
    def most_tasks(self) -> int:
        return (self.steps or STEPS) * self.batch_size

    def offline_pairs(
        self, training: Training, algorithm: str, *, required: bool = True, corrections: bool = False
    ) -> dict[str, list[Pair]]:
        """By task: from logged runs, or from runs of the starting version that are made once."""
        runs = self._runs(training)
        groups, counts = group_runs(runs, self.reward_source)
        preferences = _preferences(training, of_collected=True)
        pairs = pairs_by_task(runs, groups, preferences, self.pairs_per_task, self.rank_pairs_by)
        for run in (run for run in runs if corrections and run.corrections):
            pairs.setdefault(run.task.id, []).append(Pair(run, run))
        if pairs:
            if training.tasks:
                (training.folder / COLLECTED).touch()
            return pairs
        if not required:
            logger.warning("The new runs give no pair. %s", counts.explain())
            return {}
        undecided = has_judge(training) and training.tasks is not None and counts.failed < counts.runs
        why = UNDECIDED if undecided else counts.explain()
        raise InputError(
            f'Team "{training.team.name}" has no pair of runs that {algorithm} can learn from. {why}'
        )

    def _runs(self, training: Training) -> list[Run]:
        if training.tasks is None:
            return training.logged_runs()
        if can_resume(training.folder):
            return training.own_runs(training.team.version_name)
        training.require_reward()
        # Whatever would refuse the agents' weights does so before any run is paid for.
        make_learners(training, self)
        tasks = shuffled(training.tasks, self.seed, "collect")[: self.most_tasks]
        self.note_unused(self.steps or STEPS, len(training.tasks))
        judge = has_judge(training)
        with training.progress("Collecting runs", len(tasks) * self.samples) as bar:
            collect = partial(
                training.sample, samples=self.samples, seed=self.seed, bar=bar, scored=not judge
            )
            trial = self.patience * self.batch_size
            runs = collect(tasks[:trial])
            # If those give no pair, the rest would only make the user wait for the same message.
            if tasks[trial:] and (judge or group_runs(runs)[0]):
                runs += collect(tasks[trial:])
        if judge:
            judged(training, neighbours(runs))
        return runs
