"""MAPL's rounds: the runs of the team and its comparator, their labels, and the buffer."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

from mapl_flow import Artifact, InputError, MaplFlowError, Pair, Run, Task, Team, Training, group_runs
from mapl_flow.core.failures import floored
from mapl_flow.core.records import derive_seed
from mapl_flow.core.tally import Tally
from mapl_flow.data.feedback.pairs import best_pairs, count_by_people
from mapl_flow.training.trainer import COLLECTED
from mapl_trainers.loop.batches import batch_at
from mapl_trainers.loop.learner import Learners, adapters_of
from mapl_trainers.loop.served import check_served
from mapl_trainers.loop.settings import STEPS
from mapl_trainers.loop.steps import mean_scores
from mapl_trainers.mapl.buffers import draw, iteration_weights
from mapl_trainers.mapl.comparators import PREVIOUS, as_ours, at_checkpoint, fixed_comparator
from mapl_trainers.mapl.settings import RoundSettings
from mapl_trainers.objectives.labels import (
    UNDECIDED,
    has_judge,
    judged,
    neighbours,
    runs_by_task,
    stated_pairs,
)
from mapl_trainers.objectives.preferences import reasons, usable_pairs
from mapl_trainers.objectives.reward_models import (
    REWARD_MODEL,
    Fitted,
    Groups,
    Split,
    fit_reward_model,
    split_pairs,
    task_of,
)

logger = logging.getLogger(__name__)


class Rounds:
    """Each round's pairs and models are files, so that a resumed training pays for none of them twice."""

    def __init__(self, settings: RoundSettings, training: Training) -> None:
        self._settings, self._training, self._last = settings, training, settings.steps or STEPS
        self._folder = training.folder / "(rounds)"
        self.steps = self._share_steps()
        self._fixed = fixed_comparator(
            training,
            settings.comparator,
            settings.comparator_api_base,
            centralize=settings.paradigm == "dec-cen",
        )
        stated = stated_pairs(
            training, settings.reward_source, settings.pairs_per_task, settings.rank_pairs_by
        )
        self._stated = list(stated.values())
        logged = [] if training.tasks else training.logged_runs(score=False)
        self.tasks = training.tasks or [own[0].task for _, own in sorted(runs_by_task(logged).items())]
        if not self.tasks:
            raise InputError(
                f'Team "{training.team.name}" has no logged runs to take tasks from. Give --tasks.'
            )
        self._skipped: Counter[str] = Counter()
        self.why_empty = "The buffer holds no pair."
        self._pairs, self._sample = cache(self._read_pairs), cache(self._draw_round)
        self._fitted: tuple[int, Fitted] | None = None

    def _share_steps(self) -> list[range]:
        """Each round's steps. Those that were made before a resume keep theirs, whatever the new settings."""
        made: list[range] = []
        while (file := self._folder / f"{len(made)}.json").exists():
            made.append(range(*json.loads(file.read_text())["steps"]))
        # One at a time, so that the shares do not depend on where a training stopped.
        while (first := made[-1].stop if made else 1) <= self._last:
            left = self._last + 1 - first
            made.append(range(first, first + max(left // max(self._settings.iterations - len(made), 1), 1)))
        return made

    def of_step(self, number: int) -> int:
        return next(iteration for iteration, own in enumerate(self.steps) if number in own)

    def compare(self, iteration: int, learners: Learners) -> dict[str, float]:
        """Make a round's runs and label them, once. Returns its metrics."""
        file = self._folder / f"{iteration}.json"
        if not file.exists():
            numbers = self.steps[iteration]
            tasks = list({t.id: t for n in numbers for t in batch_at(self.tasks, n, self._settings)}.values())
            ours, theirs = self._runs(iteration, tasks, learners)
            self._check_usable(iteration, ours, theirs)
            groups = self._label(ours, theirs, seeding=iteration == 0)
            both = floored([*ours, *theirs])
            own, other = mean_scores(both[: len(ours)]), mean_scores(both[len(ours) :])
            metrics = own | {f"comparator/{key}": value for key, value in other.items()}
            ids = [[(pair.winner.id, pair.loser.id) for pair in pairs] for pairs in groups]
            self._folder.mkdir(exist_ok=True)
            saved = {"steps": [numbers.start, numbers.stop], "pairs": ids, "metrics": metrics}
            file.with_suffix(".partial").write_text(json.dumps(saved))
            file.with_suffix(".partial").replace(file)
            if groups:
                (self._training.folder / COLLECTED).touch()
        return {f"round/{key}": value for key, value in json.loads(file.read_text())["metrics"].items()}

    def _runs(self, iteration: int, tasks: Sequence[Task], learners: Learners) -> tuple[list[Run], list[Run]]:
        settings, training = self._settings, self._training
        comparator = self._fixed or self._previous(iteration, learners)
        with training.progress(f"Round {iteration + 1}", 2 * len(tasks) * settings.samples) as bar:
            roll_out = partial(training.sample, tasks, bar=bar, scored=not has_judge(training))
            seed = derive_seed(settings.seed, "round", iteration)
            if not comparator:
                # In one job, so that a task's prompts are read once.
                both = roll_out(samples=2 * settings.samples, seed=seed, adapters=adapters_of(learners))
                check_served(learners, both, fresh=True)
                return both[::2], both[1::2]
            ours = roll_out(samples=settings.samples, seed=seed, adapters=adapters_of(learners))
            check_served(learners, ours, fresh=True)
            roll_out = partial(roll_out, samples=settings.samples, seed=derive_seed(seed), team=comparator)
            if settings.paradigm != "dec-cen":
                return ours, roll_out()
            theirs = roll_out(scored=False)
        return ours, as_ours(training, theirs, runs_by_task(ours), scored=not has_judge(training))

    def _check_usable(self, iteration: int, ours: Sequence[Run], theirs: Sequence[Run]) -> None:
        """The buffer would hide a dead reward or comparator, as the steps could go on with older pairs."""
        judge = has_judge(self._training)
        for side, runs in (("team", ours), ("comparator", theirs)):
            if not any(run.status == "ok" and (judge or run.reward is not None) for run in runs):
                why = " ".join(Tally(runs).problems())
                raise MaplFlowError(f"No run of the {side} could be scored in round {iteration + 1}. {why}")

    def _previous(self, iteration: int, learners: Learners) -> Team | None:
        if self._settings.comparator != PREVIOUS:
            return None
        for learner in learners.values():
            learner.save(self._folder / f"team-{iteration}")
        earlier = self._folder / f"team-{max(iteration - 1, 0)}"
        return at_checkpoint(
            self._training.team, {name: earlier / one.name for name, one in learners.items()}
        )

    def _label(self, ours: Sequence[Run], theirs: Sequence[Run], *, seeding: bool) -> Groups:
        """The buffer is seeded with pairs from the team alone, where the comparator is another."""
        settings, own, other = self._settings, runs_by_task(ours), runs_by_task(theirs)
        alone = seeding and self._fixed is not None
        if has_judge(self._training):
            candidates = [pair for task in own for pair in zip(own[task], other[task], strict=False)]
            pairs = judged(self._training, [*candidates, *(neighbours(ours) if alone else ())])
            self.why_empty = UNDECIDED
        else:
            top = partial(best_pairs, k=settings.pairs_per_task, by=settings.rank_pairs_by)
            pairs = [
                p for task in own for side in [other, own][: 1 + alone] for p in top(own[task], side[task])
            ]
            self.why_empty = group_runs([*ours, *theirs])[1].explain()
        return [found for task in own if (found := [pair for pair in pairs if pair.winner.task.id == task])]

    def _read_pairs(self, iteration: int) -> Groups:
        ids = json.loads((self._folder / f"{iteration}.json").read_text())["pairs"]
        runs = self._training.store.by_id(
            (run for pairs in ids for pair in pairs for run in pair), calls=False
        )
        groups = [[Pair(runs[winner], runs[loser]) for winner, loser in pairs] for pairs in ids]
        return [*groups, *(self._stated if iteration == 0 else ())]

    def _draw(self, by_age: Sequence[Groups], count: int) -> Groups:
        settings = self._settings
        weights = iteration_weights(
            settings.buffer, len(by_age), nearest=settings.nearest, decay=settings.decay
        )
        return draw(by_age, weights, count, settings.seed, "buffer", len(by_age))

    def _draw_round(self, iteration: int) -> Groups:
        by_age = [self._pairs(i) for i in range(iteration, -1, -1)]
        steps, size = self.steps[iteration], self._settings.batch_size
        # Each task that people have labelled is learned from once, before the buffer is left to chance.
        first = [pairs for pairs in self._stated if count_by_people([pairs])][(steps.start - 1) * size :]
        return [*first, *self._draw(by_age, len(steps) * size)][: len(steps) * size]

    def drawn_for(self, number: int) -> list[Pair]:
        """A step's share of its round's sample of the buffer."""
        iteration, size = self.of_step(number), self._settings.batch_size
        drawn = self._sample(iteration)[self.steps[iteration].index(number) * size :][:size]
        return [pair for pairs in drawn for pair in usable_pairs(self._training, pairs, self._skipped)]

    def reward_model(self, iteration: int) -> Fitted:
        """Each round goes on from the last one's reward model."""
        if not self._fitted or self._fitted[0] != iteration:
            before = self.reward_model(iteration - 1) if iteration else None
            by_age = [self._pairs(i) for i in range(iteration, -1, -1)]
            if not (every := [pairs for groups in by_age for pairs in groups]):
                raise InputError(f"The reward model has no pair to learn from. {self.why_empty}")
            held_out = split_pairs(self._settings, every).held_out
            unseen = set(map(task_of, held_out))
            train = [[pairs for pairs in groups if task_of(pairs) not in unseen] for groups in by_age]
            drawn = self._draw(train, max(map(len, train))) or [pairs for groups in train for pairs in groups]
            folder = self._folder / f"{REWARD_MODEL}-{iteration}"
            fitted = fit_reward_model(self._training, self._settings, Split(drawn, held_out), folder, before)
            self._fitted = iteration, fitted
        return self._fitted[1]

    def finish(self) -> dict[str, Artifact]:
        if self._skipped:
            logger.warning("%s", reasons(self._skipped))
        kept: dict[str, Artifact] = {}
        if self._settings.objective == "marlhf":
            # A hook may have stopped the training before its last round.
            last = self._folder / f"{REWARD_MODEL}-{self.of_step(self._training.steps)}"
            kept[REWARD_MODEL] = Artifact(REWARD_MODEL, last.replace(self._training.folder / REWARD_MODEL))
        else:
            labelled = [own for pairs in self._stated if (own := [pair for pair in pairs if pair.by_person])]
            reached = labelled[: self._training.steps * self._settings.batch_size]
            used = sum(len(usable_pairs(self._training, pairs, Counter())) for pairs in reached)
            self._training.say_labels_used(used, count_by_people(labelled), "pair")
        shutil.rmtree(self._folder)
        return kept
