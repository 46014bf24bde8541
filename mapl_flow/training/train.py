"""`train`: a training from its checks to its version."""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from mapl_flow.core.caps import CapError
from mapl_flow.core.credentials import HIDDEN, hide_within, remember_within
from mapl_flow.core.errors import InputError, MaplFlowError, describe, explain_invalid
from mapl_flow.core.process.fsync import write_durably
from mapl_flow.core.process.hub import ask_only_for_files
from mapl_flow.core.process.plugins import load_plugin
from mapl_flow.core.process.rank import process_count
from mapl_flow.core.records import digest, new_id
from mapl_flow.core.versions import AgentSettings, Artifact, Version
from mapl_flow.data.tasks.read import Tasks, as_tasks
from mapl_flow.rewards import Reward, reward_name, reward_source
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.trainings import TrainingRecord, TrainingStatus
from mapl_flow.teams.edits import edits_shown_by, edits_since, listed, team_fingerprint
from mapl_flow.teams.hooks import Hooks, check_hooks
from mapl_flow.teams.new_version import checked_settings, inherited
from mapl_flow.teams.team import Team, with_reward
from mapl_flow.training.check import check_logs
from mapl_flow.training.trainer import (
    BEGAN,
    COLLECTED,
    PARTIAL,
    Trainer,
    Training,
    can_resume,
    held_out_share,
    share_work,
    team_for,
)

logger = logging.getLogger(__name__)

_KEPT_SETTINGS = {"model", "system", "prompt", "temperature", "max_tokens", "top_p"}
# A file of an unfinished training, with the fingerprint of its team.
_TEAM = "(team)"
_RUNS_AS_EVIDENCE = 50
# Enough to warn by. The trainer reads the logs itself.
_RUNS_CHECKED = 2000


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
    load_trainer(algorithm)
    store = as_store(store)
    team = with_reward(team, reward, store)
    hooks = [*check_hooks(team.hooks), *check_hooks(hooks)]
    chosen = None if tasks is None else as_tasks(tasks, team.name, store)
    tasks_hash = None if chosen is None else digest([task.id for task in chosen])
    adopt_old_scores(store, team.name, team.reward)
    stopped = _stopped_training(store, team, algorithm, tasks_hash) if resume else None
    if stopped:
        start, settings = stopped.parent, _resumed_settings(stopped.config, settings)
    trainer = make_trainer(algorithm, settings)
    if process_count() > 1:
        share_work(trainer)
    team = team_to_train(trainer, team, start, store)
    # Some trainers learn from people's labels on logged runs beside the tasks.
    if chosen and trainer.holdout and not store.feedback_count(team.name):
        raise InputError("--holdout splits logged runs. With --tasks, keep some back with --skip or --limit.")
    if chosen:
        team.check(chosen)
    advice = "" if chosen or stopped else _check_first(trainer, algorithm, team, store)
    remember_within(given := trainer.model_dump(mode="json"))
    config = hide_within(given)
    scored_by = reward_name(team.reward) if team.reward else None
    record = TrainingRecord(new_id(), team.name, algorithm, team.version_name, config, tasks_hash, scored_by)
    made_by = team_fingerprint(team, training=True)
    if stopped:
        _check_same_team(stopped, team, made_by, store)
        _check_same_reward(stopped, team, store)
        record = replace(record, id=stopped.id, started_at=stopped.started_at)
    training = Training(
        record,
        team,
        store,
        chosen,
        hooks,
        progress=progress,
        only_reward=bool(reward),
        held_out_share=partial(held_out_share, trainer),
    )
    with store.trainings.running(record):
        try:
            training.folder.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(training.folder / PARTIAL, ignore_errors=True)
            if not (training.folder / BEGAN).exists():
                write_durably(training.folder / BEGAN, str(store.last_serial()))
            write_durably(training.folder / _TEAM, json.dumps(made_by))
            training.notify("on_train_start", training)
            training.staging.clear_stopped()
            try:
                made = trainer.fit(training)
            finally:
                training.staging.clear()
            version = store.trainings.finish(record, _version_of(training, record, made))
        except BaseException as error:
            _leave(training, error)
            if advice and type(error) is InputError:
                raise InputError(f"{error} {advice}") from error
            raise
    training.checkpoint.unlink(missing_ok=True)
    for mark in (COLLECTED, BEGAN, _TEAM):
        (training.folder / mark).unlink(missing_ok=True)
    training.tally.warn()
    training.notify("on_train_end", version)
    return version


def make_trainer(algorithm: str, settings: Mapping[str, Any]) -> Trainer:
    kind = load_trainer(algorithm)
    try:
        return kind(**settings)
    except ValidationError as error:
        key, problem = explain_invalid(error, kind.model_fields)
        raise InputError(f'The {algorithm} setting "{key}" {problem}') from None


def team_to_train(trainer: Trainer, team: Team, start: Version | str | None, store: Store) -> Team:
    return team_for(trainer, team if start is None else team.with_version(start, store).for_run())


def _check_first(trainer: Trainer, algorithm: str, team: Team, store: Store) -> str:
    """Warn of what would weaken the training. If it cannot start, the trainer says why, and this what can."""
    found = check_logs(trainer, team, store, most=_RUNS_CHECKED)
    if found.usable:
        for caution in found.cautions:
            logger.warning("%s", caution)
        if found.held_out:
            logger.info("Holding out %d of %d runs.", found.held_out, found.held_out + found.runs)
        return ""
    fits = f"These logs fit: {', '.join(found.fits)}. " * bool(found.fits)
    return f"{fits}For the counts by agent: mapl-flow check {algorithm} TEAM"


def load_trainer(algorithm: str) -> type[Trainer]:
    if not isinstance(algorithm, str):
        raise InputError(
            f'Give the trainer by its name, such as "sft", and not as {algorithm!r:.60}. '
            "One of your own gets its name from the entry-point group mapl_flow.trainers."
        )
    # Before a plugin can import TRL, which would report each training to the hub.
    ask_only_for_files()
    kind = load_plugin("trainers", algorithm)
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise InputError(f'The trainer "{algorithm}" must be a subclass of mapl_flow.Trainer.')
    return kind


def _stopped_training(store: Store, team: Team, algorithm: str, tasks_hash: str | None) -> TrainingRecord:
    log = store.trainings
    for record in log.unfinished(team.name, algorithm):
        if can_resume(log.folder(record)):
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


def _resumed_settings(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    for key in sorted(stored.keys() - given.keys()):
        # The stars are pydantic's, for a SecretStr.
        if HIDDEN in (text := str(stored[key])) or "**********" in text:
            raise InputError(f'The setting "{key}" holds a secret, which was not stored. Give it again.')
    return {**stored, **given}


def _check_same_team(stopped: TrainingRecord, team: Team, now: Sequence[str], store: Store) -> None:
    if (file := store.trainings.folder(stopped) / _TEAM).exists():
        edits = edits_since(json.loads(file.read_text()), now)
    else:
        # Some of a training's runs may be another team's, which it is compared with.
        runs = store.runs(training=stopped.id, status="ok", limit=_RUNS_AS_EVIDENCE)
        edits = min((edits_shown_by(run, team) for run in runs), key=len, default=[])
    if edits:
        raise InputError(
            f'Team "{team.name}" has changed since the training stopped: {listed(edits)}. '
            "Undo that to go on, or leave out --resume to start again."
        )


def _check_same_reward(stopped: TrainingRecord, team: Team, store: Store) -> None:
    """A reward may be mended between the two parts of a training, but not forgotten or swapped."""
    scored_by = reward_name(team.reward) if team.reward else None
    old, new = ((name or "none").partition("@")[0] for name in (stopped.reward, scored_by))
    if old != new:
        raise InputError(f'The training to resume had the reward "{old}", not "{new}". Give it the same one.')
    if not team.reward or stopped.reward == scored_by:
        return
    changed, folder = (
        f'The reward "{old}" has changed since the training stopped',
        store.trainings.folder(stopped),
    )
    # With no fingerprint the name is of release 0.1, which Python's version changes too.
    is_sure = (folder / _TEAM).exists() and reward_source(team.reward) == "function"
    if is_sure and stopped.tasks and (folder / COLLECTED).exists():
        raise InputError(
            f"{changed}, and the runs that it collected were ranked by the old one. "
            "Undo that to go on, or leave out --resume to start again."
        )
    logger.warning("%s.", changed)


def _leave(training: Training, error: BaseException) -> None:
    is_fault = isinstance(error, Exception) and not isinstance(error, CapError)
    # The store may be what failed, and the first error is the one to show.
    with suppress(MaplFlowError):
        status: TrainingStatus = "failed" if is_fault else "interrupted"
        training.store.trainings.stop(training.id, status, describe(error))
    if training.checkpoint.exists():
        logger.warning("The last checkpoint is kept. To go on from it, repeat the command with --resume.")
    elif can_resume(training.folder):
        logger.warning(
            "The runs that were collected are kept. To use them, repeat the command with --resume."
        )
    else:
        for mark in (BEGAN, _TEAM):
            (training.folder / mark).unlink(missing_ok=True)
        with suppress(OSError):
            training.folder.rmdir()


def _version_of(
    training: Training, record: TrainingRecord, made: Mapping[str, Artifact | AgentSettings]
) -> Version:
    """What the training did not make again is carried over from its parent."""
    if not made:
        raise MaplFlowError(
            f'The trainer "{record.algorithm}" returned no artifact, so there is no new version.'
        )
    artifacts = {name: one for name, one in made.items() if not isinstance(one, AgentSettings)}
    given = {name: checked_settings(name, vars(one)) for name, one in made.items() if name not in artifacts}
    settings = {**training.team.settings, **given}
    for name, artifact in artifacts.items():
        if not (artifact.path.exists() and artifact.path.is_relative_to(training.folder)):
            raise MaplFlowError(
                f'The trainer "{record.algorithm}" must write "{name}" under training.folder.'
            )
    parent = training.team.version
    agents = {
        name: agent.model_dump(include=_KEPT_SETTINGS)
        | {"chat_template_kwargs": agent.template_kwargs, "student": bool(agent.teacher or agent.takes_over)}
        for name, agent in training.team.agents.items()
    }
    before = training.team.settings
    recast = [name for name, own in given.items() if own.model != before.get(name, AgentSettings()).model]
    return Version(
        team=record.team,
        name="",
        algorithm=record.algorithm,
        steps=training.steps,
        artifacts={**inherited(parent.artifacts if parent else {}, recast), **artifacts},
        agents=inherited({**(parent.agents if parent else {}), **agents}, recast),
        settings={name: own for name, own in settings.items() if own},
        config=record.config,
        structure=training.structure,
        reward=record.reward,
        training=record.id,
        parent=record.parent,
        runs=tuple(training.used),
        inputs=tuple(sorted({*training.used.values(), *(parent.inputs if parent else ())})),
    )
