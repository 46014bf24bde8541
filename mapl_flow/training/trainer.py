"""What a trainer plugin is: a config with a `fit`, which is given a `Training`."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import singledispatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from mapl_flow.core.errors import InputError
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import CONCURRENCY, Correction, Feedback, Preference, Run, Task, digest
from mapl_flow.core.tally import Tally, counted
from mapl_flow.core.versions import AgentSettings, Artifact
from mapl_flow.data.feedback.corrections import without_stale_corrections
from mapl_flow.data.feedback.draws import Draw
from mapl_flow.data.feedback.logs import LOGGED, Logs, in_preferences, logged_runs, with_outages
from mapl_flow.data.feedback.selection import Selection
from mapl_flow.data.feedback.splits import is_held_out
from mapl_flow.jobs.logged_outputs import outdated, with_outputs
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.jobs.scores import score_all
from mapl_flow.rewards import check_reward, counts_under, is_scored
from mapl_flow.rewards.basis import answer_note, is_current
from mapl_flow.store import Store
from mapl_flow.store.trainings import TrainingRecord
from mapl_flow.teams.hooks import Hooks, call_hooks
from mapl_flow.teams.team import Team
from mapl_flow.training.staging import Staging

if TYPE_CHECKING:
    from mapl_flow.models.engine.weights.lora import AgentWeights

logger = logging.getLogger(__name__)

CHECKPOINT = "checkpoint.safetensors"
# Marks a training that has no checkpoint yet, and has paid for runs that it would not make again.
COLLECTED = "(collected)"
# Holds the number of the last run that was stored when a training began. A resumed one reads no more.
BEGAN = "(began)"
# A folder of what is being written. Whatever a killed training left in it is thrown away.
PARTIAL = "(partial)"

Needs = Literal[
    "good answers", "rated answers", "pairs", "samples", "draws or replays", "draws", "tasks", "marked runs"
]


def can_resume(folder: Path) -> bool:
    return (folder / CHECKPOINT).exists() or (folder / COLLECTED).exists()


class Trainer(BaseModel):
    """An algorithm. Its fields are its settings, and the flags of `mapl-flow train NAME`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    # What logs must hold for it, which `mapl-flow check` counts.
    learns_from: ClassVar[Needs | None] = None

    seed: int = 0
    """Fixes the order of the data, the first weights and every sample."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The share of logged tasks and threads to keep out of training. --tasks logged:held-out is 0.1."""

    @abstractmethod
    def fit(self, training: "Training") -> Mapping[str, Artifact | AgentSettings]:
        """Train, and return by name each agent's new settings, or each artifact under `training.folder`."""


# What the core asks of a trainer. They are not methods, as a plugin may give a setting any name.


@singledispatch
def share_work(trainer: Trainer) -> None:
    """Called in each process of a launch of several. It must return in the first one alone."""
    raise InputError('This trainer runs in one process. Start it without "accelerate launch".')


@singledispatch
def team_for(trainer: Trainer, team: Team) -> Team:
    """The team as the trainer will train it."""
    return team


@singledispatch
def selection_of(trainer: Trainer, team: Team) -> Selection | None:
    """Which answers are good, for a trainer that learns from single answers."""
    return None


@singledispatch
def held_out_share(trainer: Trainer, runs: int) -> float:
    return trainer.holdout or 0.0


class Training:
    """One training in progress: what its trainer may read, and how it reports.

    `team` is at the version that the training starts from. `tasks` is None for a training from logged runs.
    """

    def __init__(
        self,
        record: TrainingRecord,
        team: Team,
        store: Store,
        tasks: Sequence[Task] | None,
        hooks: Sequence[Hooks],
        *,
        progress: bool,
        only_reward: bool,
        held_out_share: Callable[[int], float],
    ) -> None:
        self.id = record.id
        self.team, self.store, self.tasks = team, store, tasks
        self.folder = store.trainings.folder(record)
        self.checkpoint = self.folder / CHECKPOINT
        # The id of each run that the weights learned from, with the hash of its input.
        self.used: dict[str, str] = {}
        self._hooks, self.shows_progress = hooks, progress
        self.record, self._only_reward = record, only_reward
        self._held_out_share = held_out_share
        self._stop_reason: str | None = None
        self.steps = 0
        self.structure = team.version.structure if team.version else None
        self.tally = Tally()
        self.staging = Staging(record, store.trainings, team)

    def progress(self, label: str, total: int, done: int = 0) -> ProgressBar:
        return ProgressBar(label, total, done=done, show=self.shows_progress)

    def restructure(self, structure: str) -> None:
        """Train the team's agents in another structure. The version runs in that one too."""
        if self.team.version:
            raise InputError(f'Version {self.team.version} is not "{structure}". Start from base.')
        self.team, self.structure = self.team.restructured(structure), structure
        self.team.check(self.tasks or ())

    def require_reward(self) -> None:
        if not self.team.reward:
            raise InputError(
                f'Team "{self.team.name}" has no reward to score new runs by. '
                'Add "reward:" to its file, or give one.'
            )

    def roll_out(self, tasks: Sequence[Task], *, samples: int, seed: int) -> list[Run]:
        """Fresh runs of the starting version, scored and stored."""
        return self.sample(tasks, samples=samples, seed=seed)

    def sample(
        self,
        tasks: Sequence[Task],
        *,
        samples: int,
        seed: int,
        adapters: Mapping[str, "AgentWeights"] | None = None,
        bar: ProgressBar | None = None,
        team: Team | None = None,
        scored: bool = True,
    ) -> list[Run]:
        """Stored runs of the starting version, of `adapters` as they are now, or of another `team`."""
        if scored:
            self.require_reward()

        def ended(run: Run) -> None:
            self.tally.add(run)
            if bar:
                bar.add_run(run)
            self.notify("on_run_end", run)
            self._notify_feedback(run)

        team = copy.copy(team or self.team)
        team.reward = self.team.reward if scored else None
        if adapters is not None:
            team = self.staging.stage(team, self.steps, adapters)
        # A step's runs all go at once, up to a number of threads that any system allows.
        at_once = min(len(tasks) * samples, 8 * CONCURRENCY if adapters else CONCURRENCY)
        runs = list(Rollouts(team, tasks, self.store, "rollout", samples, seed, self.id, at_once, ended))
        for call in (call for run in runs for call in run.calls if call.agent in (adapters or ())):
            if call.kind == "model" and call.status == "ok" and call.version != team.version_name:
                raise InputError(
                    f'The call {call.address} is named "{call.agent}", but that agent did not make it. '
                    "Give every other model in the graph a node or a name of its own."
                )
        return runs

    def logged_runs(self, *, score: bool = True, among: Collection[str] | None = None) -> list[Run]:
        """The team's live, rollout and imported runs, and replays in a preference, without their calls.

        Abandoned ones are left out, as are those that the setting `holdout` keeps back. If the team has a
        reward, it takes the place of any that it had before, and scores the runs that have no other feedback.
        A reward that was given to this training takes the place of all others. `among` has the ids of
        the only logged runs to read.
        """
        found = logged_runs(
            self.store, self.team.name, self.preferences(), until=self.record.started_at, among=among
        )
        later = self.store.stored_after(self._began, self.team.name)
        runs = [self._as_it_was(run) for run in found if run.id not in later and run.status != "abandoned"]
        runs = [without_stale_corrections(run, self.record.reward) for run in runs]
        share = self._held_out_share(len(runs))
        runs = with_outages([run for run in runs if not is_held_out(run, share)], self.store.by_id)
        runs = with_outputs(runs, self.team.output, self.store)
        return self.scored(runs) if score else runs

    @property
    def _began(self) -> int:
        return int((self.folder / BEGAN).read_text())

    def draw(self, seed: int) -> Draw:
        """An order in which to take some of `logged_runs`, that a resumed training finds again."""
        return Draw.of(
            self.store, self.team.name, self.preferences(), self._began, self.record.started_at, seed
        )

    def scored(self, runs: list[Run]) -> list[Run]:
        """What `logged_runs(score=False)` gave, as `logged_runs()` gives it."""
        if not (reward := self.team.reward):
            return runs

        def counts(run: Run, feedback: Feedback) -> bool:
            if feedback.name == self.record.reward:
                return not feedback.error and is_current(feedback, run)
            is_metric = feedback.value is None and feedback.metrics
            return not (self._only_reward or is_scored(feedback) or is_metric)

        # A value that has gone out of date is renewed, also for a run that is in a preference.
        name = self.record.reward
        values = ((run, one) for run in runs for one in run.feedback if one.name == name)
        had_value = {run.id for run, one in values if one.comment or answer_note(run)}
        runs = [replace(run, feedback=tuple(f for f in run.feedback if counts(run, f))) for run in runs]
        rated = {run.id for run in runs if run.source} | (
            set() if self._only_reward else in_preferences(self.preferences())
        )
        rated -= had_value
        bare = [run for run in runs if run.status == "ok" and not run.feedback and run.id not in rated]
        if bare:
            # Not against the tasks: logs are mixed, and a run that the reward cannot score is only left out.
            check_reward(reward, self.team.roles, ())
        label = "Scoring logged runs" if self.shows_progress else None
        scores = score_all(reward, bare, self.store, label=label, on_scored=self._notify_feedback)
        scored = {run.id: replace(run, feedback=(score,)) for run, score in zip(bare, scores, strict=True)}
        return [scored.get(run.id, run) for run in runs]

    def _notify_feedback(self, run: Run) -> None:
        for feedback in run.feedback:
            self.notify("on_feedback", run, feedback)

    def own_runs(self, version: str | None = None) -> list[Run]:
        """What this training has rolled out so far, as `logged_runs` would give it."""
        runs = self.store.runs(training=self.id, version=version, calls=False)
        return with_outages(list(runs), self.store.by_id)

    def dataset(self, format: str, agent: str, **selection: Any) -> Any:
        """An agent's "sft", "kto" or "dpo" rows of `logged_runs`, as a `datasets.Dataset`. It calls `use`."""
        from mapl_flow.data.exporters.exporting import dataset_of

        logs = self.logs()
        rows = dataset_of(format, logs, Selection(agent=(agent,), **selection))
        used = set(rows["run"])
        self.use(run for run in logs.read(False) if run.id in used)
        return rows

    def logs(self, *, score: bool = True) -> Logs:
        return Logs.of(self.logged_runs(score=score), self.preferences(), self.store)

    def _as_it_was(self, run: Run) -> Run:
        return replace(
            run,
            feedback=tuple(filter(self._is_in_time, run.feedback)),
            credits=tuple(credit for credit in run.credits if credit.created_at <= self.record.started_at),
            corrections=tuple(filter(self._is_in_time, run.corrections)),
            blame=run.blame if run.blame and run.blame.created_at <= self.record.started_at else None,
        )

    def with_calls(self, runs: Sequence[Run]) -> Iterator[Run]:
        """Some of `logged_runs`, read a page at a time. Replays among them are left out."""
        return Logs.of([run for run in runs if run.origin in LOGGED], (), self.store).read(True)

    def artifact_folder(self, kind: str) -> Path:
        """For what is no agent's. Its name is its kind, unless an agent has that name."""
        taken = kind in (name.casefold() for name in self.team.agents)
        return self.folder / (f"({kind})" if taken else kind)

    def preferences(self) -> list[Preference]:
        stored = self.store.preferences(team=self.team.name)
        kept = [one for one in stored if counts_under(one, self.record.reward) and self._is_in_time(one)]
        began = self.record.started_at
        own = [one for one in kept if is_scored(one) and one.created_at <= began]
        left_out = set(map(id, outdated(own, self.team.output, self.store, began)))
        return [one for one in kept if id(one) not in left_out]

    def _is_in_time(self, given: Feedback | Preference | Correction) -> bool:
        """A resumed training must find the same feedback as before. Its reward's own is made as it goes."""
        is_own = not isinstance(given, Correction) and is_scored(given) and given.name == self.record.reward
        return is_own or given.created_at <= self.record.started_at

    def say_labels_used(self, used: int, total: int, what: str) -> None:
        """Say how many of the `total` pairs, answers or runs that people labelled it learns from."""
        if total:
            level = logging.INFO if used == total else logging.WARNING
            logger.log(level, "It learns from %d of the %s that people labelled.", used, counted(total, what))

    def say_no_labels_used(self) -> None:
        """For a training that learns only from the runs that it makes."""
        if labels := self.store.feedback_count(self.team.name):
            said = "It learns from fresh runs, and from none of the team's %s. madpo, kto and sft use those."
            logger.info(said, counted(labels, "stored label"))

    def use(self, runs: Iterable[Run]) -> None:
        """Note runs that the version learns from."""
        self.used |= {run.id: digest(run.input) for run in runs}

    def stop(self, reason: str) -> None:
        """Ask the trainer to end after this step, and to make a version of what it has."""
        self._stop_reason = reason

    def take_stop(self) -> bool:
        reason, self._stop_reason = self._stop_reason, None
        if reason is not None:
            logger.info("Stopping early at step %d: %s.", self.steps, reason.rstrip("."))
        return reason is not None

    def resumed_at(self, step: int) -> None:
        self.steps = step

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Store a finished step's metrics, and call `on_step`."""
        self.steps = step
        self.store.trainings.add_step(self.id, step, metrics)
        self.notify("on_step", step, metrics)

    def notify(self, event: str, *arguments: Any) -> None:
        """Call a method of every hook, such as `on_iteration`."""
        call_hooks(self._hooks, event, *arguments)
