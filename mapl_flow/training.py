"""`train`, and what a trainer plugin is: a config with a `fit`, which is given a `Training`."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, ValidationError

from mapl_flow.errors import InputError, MaplFlowError, describe, explain_invalid
from mapl_flow.hooks import Hooks, call_hooks, check_hooks
from mapl_flow.plugins import load_plugin
from mapl_flow.progress import ProgressBar
from mapl_flow.records import Feedback, Run, Task, digest, new_id
from mapl_flow.rewards import Reward, is_scored, reward_name, score
from mapl_flow.rollouts import CONCURRENCY, Rollouts
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.trainings import TrainingRecord, TrainingStatus
from mapl_flow.tally import Tally
from mapl_flow.tasks import Tasks, as_tasks
from mapl_flow.team import Team, with_reward
from mapl_flow.versions import Artifact, Version

if TYPE_CHECKING:
    from mapl_flow.engine.lora import Adapter

logger = logging.getLogger(__name__)

_CHECKPOINT = "checkpoint.safetensors"
_KEPT_SETTINGS = {"model", "system", "prompt", "temperature", "max_tokens", "top_p"}


class Trainer(BaseModel):
    """An algorithm. Its fields are its settings, and the flags of `mapl-flow train NAME`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    seed: int = 0
    """Fixes the order of the data, the first weights and every sample."""

    @abstractmethod
    def fit(self, training: "Training") -> Mapping[str, Artifact]:
        """Train, write each artifact under `training.folder`, and return them by name."""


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
    ) -> None:
        self.id = record.id
        self.team, self.store, self.tasks = team, store, tasks
        self.folder = store._trainings.folder(record)
        self.checkpoint = self.folder / _CHECKPOINT
        # The id of each run that the weights learned from, with the hash of its input.
        self.used: dict[str, str] = {}
        self._hooks, self._progress = hooks, progress
        self._record, self._only_reward = record, only_reward
        self._steps = 0
        self._tally = Tally()

    def progress(self, label: str, total: int, done: int = 0) -> ProgressBar:
        return ProgressBar(label, total, done=done, show=self._progress)

    def require_reward(self) -> None:
        if not self.team.reward:
            raise InputError(
                f'Team "{self.team.name}" has no reward to score new runs by. '
                'Add "reward:" to its file, or give one.'
            )

    def roll_out(
        self,
        tasks: Sequence[Task],
        *,
        samples: int,
        seed: int,
        adapters: Mapping[str, "Adapter"] | None = None,
        bar: ProgressBar | None = None,
    ) -> list[Run]:
        """Scored and stored runs of the starting version, or of `adapters`, by agent, as they are now."""
        self.require_reward()

        def ended(run: Run) -> None:
            self._tally.add(run)
            if bar:
                bar.add_run(run)
            self.notify("on_run_end", run)
            for feedback in run.feedback:
                self.notify("on_feedback", run, feedback)

        team = self.team._with_adapters(f"{self.id[:8]}@{self._steps}", adapters) if adapters else self.team
        # A step's runs all go at once, up to a number of threads that any system allows.
        at_once = min(len(tasks) * samples, 8 * CONCURRENCY if adapters else CONCURRENCY)
        runs = list(Rollouts(team, tasks, self.store, "rollout", samples, seed, self.id, at_once, ended))
        for call in (call for run in runs for call in run.calls if call.agent in (adapters or ())):
            if call.kind == "model" and call.status == "ok" and call.version != team._version_name:
                raise InputError(
                    f'The call {call.address} is named "{call.agent}", but that agent did not make it. '
                    "Give every other model in the graph a node or a name of its own."
                )
        return runs

    def logged_runs(self) -> list[Run]:
        """The team's live, rollout and imported runs, without their calls.

        If the team has a reward, it takes the place of any that it had before, and scores the runs that
        have no other feedback. A reward that was given to this training takes the place of all others.
        """
        logged = self.store.runs(team=self.team.name, origin=("live", "rollout", "imported"), calls=False)
        # A resumed training must find the same runs as before.
        runs = [run for run in logged if run.started_at <= self._record.started_at]
        if not (reward := self.team.reward):
            return runs

        def counts(feedback: Feedback) -> bool:
            if feedback.name == self._record.reward:
                return not feedback.error
            return not (self._only_reward or is_scored(feedback))

        runs = [replace(run, feedback=tuple(filter(counts, run.feedback))) for run in runs]
        preferences = [] if self._only_reward else self.store.preferences(team=self.team.name)
        compared = {run for preference in preferences for run in (preference.winner, preference.loser)}
        bare = [i for i, r in enumerate(runs) if r.status == "ok" and not r.feedback and r.id not in compared]
        if bare:
            with self.progress("Scoring logged runs", len(bare)) as bar:
                for i in bare:
                    whole = self.store.run(runs[i].id)
                    feedback = score(reward, whole)
                    self.store._add_feedback({whole.id: feedback})
                    runs[i] = replace(runs[i], feedback=(feedback,))
                    self.notify("on_feedback", replace(whole, feedback=(feedback,)), feedback)
                    bar.add_run(runs[i])
        return runs

    def use(self, runs: Iterable[Run]) -> None:
        """Note runs that the version learns from."""
        self.used |= {run.id: digest(run.input) for run in runs}

    def resumed_at(self, step: int) -> None:
        self._steps = step

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Store a finished step's metrics, and call `on_step`."""
        self._steps = step
        self.store._trainings.add_step(self.id, step, metrics)
        self.notify("on_step", step, metrics)

    def notify(self, event: str, *arguments: Any) -> None:
        """Call a method of every hook, such as `on_iteration`."""
        call_hooks(self._hooks, event, *arguments)


def train(
    algorithm: str,
    team: Team,
    *,
    tasks: Tasks | None = None,
    store: StoreLike = None,
    reward: Reward | str | None = None,
    start: Version | str | None = None,
    hooks: Sequence[Hooks] = (),
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Version:
    """Train a team, on `tasks` or else from its logged runs, and return the new version.

    It starts from `start`, by default the team's own version. `resume` continues the last training that
    stopped early, with its settings. Other keyword arguments are the trainer's settings.
    """
    kind = load_trainer(algorithm)
    store, team = as_store(store), with_reward(team, reward)
    hooks = [*check_hooks(team.hooks), *check_hooks(hooks)]
    chosen = None if tasks is None else as_tasks(tasks)
    tasks_hash = None if chosen is None else digest([task.id for task in chosen])
    stopped = _stopped_training(store, team, algorithm, tasks_hash) if resume else None
    if stopped:
        start, settings = stopped.parent, {**stopped.config, **settings}
    try:
        trainer = kind(**settings)
    except ValidationError as error:
        key, problem = explain_invalid(error, kind.model_fields)
        raise InputError(f'The {algorithm} setting "{key}" {problem}') from None

    team = team if start is None else team.with_version(start, store)
    if chosen:
        team.check(chosen)
    config = trainer.model_dump(mode="json")
    scored_by = reward_name(team.reward) if team.reward else None
    record = TrainingRecord(new_id(), team.name, algorithm, team._version_name, config, tasks_hash, scored_by)
    if stopped:
        _check_same_reward(stopped.reward, scored_by)
        record = replace(record, id=stopped.id, started_at=stopped.started_at)
    training = Training(record, team, store, chosen, hooks, progress=progress, only_reward=bool(reward))
    store._trainings.begin(record)
    training.folder.mkdir(parents=True, exist_ok=True)
    try:
        version = store._trainings.finish(record, _version_of(training, record, trainer.fit(training)))
    except BaseException as error:
        _leave(training, error)
        raise
    training.checkpoint.unlink(missing_ok=True)
    training._tally.warn()
    training.notify("on_train_end", version)
    return version


def load_trainer(algorithm: str) -> type[Trainer]:
    kind = load_plugin("trainers", algorithm)
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise InputError(f'The trainer "{algorithm}" must be a subclass of mapl_flow.Trainer.')
    return kind


def _stopped_training(store: Store, team: Team, algorithm: str, tasks_hash: str | None) -> TrainingRecord:
    log = store._trainings
    for record in log.unfinished(team.name, algorithm):
        if (log.folder(record) / _CHECKPOINT).exists():
            if record.tasks != tasks_hash:
                was = (
                    "had other tasks. Give it the same ones"
                    if record.tasks
                    else "used logged runs. Give no tasks"
                )
                raise InputError(f"The training to resume {was}.")
            return record
    raise InputError(
        f'Team "{team.name}" has no unfinished {algorithm} training with a checkpoint. Leave out --resume.'
    )


def _check_same_reward(before: str | None, after: str | None) -> None:
    """A reward may be mended between the two parts of a training, but not forgotten or swapped."""
    old, new = ((name or "none").partition("@")[0] for name in (before, after))
    if old != new:
        raise InputError(f'The training to resume had the reward "{old}", not "{new}". Give it the same one.')
    if before != after:
        logger.warning('The reward "%s" has changed since the training stopped.', old)


def _leave(training: Training, error: BaseException) -> None:
    # The store may be what failed, and the first error is the one to show.
    with suppress(MaplFlowError):
        status: TrainingStatus = "failed" if isinstance(error, Exception) else "interrupted"
        training.store._trainings.stop(training.id, status, describe(error))
    if training.checkpoint.exists():
        logger.warning("The last checkpoint is kept. To go on from it, repeat the command with --resume.")
    elif not any(training.folder.iterdir()):
        training.folder.rmdir()


def _version_of(training: Training, record: TrainingRecord, artifacts: Mapping[str, Artifact]) -> Version:
    """What the training did not make again is carried over from its parent."""
    if not artifacts:
        raise MaplFlowError(
            f'The trainer "{record.algorithm}" returned no artifact, so there is no new version.'
        )
    for name, artifact in artifacts.items():
        if not (artifact.path.exists() and artifact.path.is_relative_to(training.folder)):
            raise MaplFlowError(
                f'The trainer "{record.algorithm}" must write "{name}" under training.folder.'
            )
    parent = training.team.version
    agents = {
        name: agent.model_dump(include=_KEPT_SETTINGS) | {"chat_template_kwargs": agent._template_kwargs}
        for name, agent in training.team.agents.items()
    }
    return Version(
        team=record.team,
        name="",
        algorithm=record.algorithm,
        steps=training._steps,
        artifacts={**(parent.artifacts if parent else {}), **artifacts},
        agents={**(parent.agents if parent else {}), **agents},
        config=record.config,
        reward=record.reward,
        training=record.id,
        parent=record.parent,
        runs=tuple(training.used),
        inputs=tuple(sorted({*training.used.values(), *(parent.inputs if parent else ())})),
    )
