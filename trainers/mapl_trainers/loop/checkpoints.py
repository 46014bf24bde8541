"""A training's checkpoint: one safetensors file with every learner's weights and optimizer state."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.process.fsync import replace_durably
from mapl_flow.training.trainer import PARTIAL, Training
from mapl_trainers.loop.optimizer import Optimized

_FORMAT = 1


@dataclass(frozen=True)
class Position:
    """The steps that are done, and how many of them changed the weights.

    Where adapters take turns, `finished` names the last one that is done, and `finished_at` is its last step.
    """

    step: int = 0
    updated: int = 0
    finished: str | None = None
    finished_at: int = 0


def save_checkpoint(training: Training, learners: Iterable[Optimized], position: Position) -> None:
    """The old checkpoint is replaced only once the new one is whole and on disk."""
    tensors = {name: tensor for learner in learners for name, tensor in learner.state().items()}
    notes = {
        "format": str(_FORMAT),
        "position": json.dumps(vars(position)),
        "used": json.dumps(training.used),
    }
    # A folder, as safetensors writes through a file of its own naming, which a kill leaves behind.
    partial = training.folder / PARTIAL
    try:
        partial.mkdir(exist_ok=True)
        save_file(tensors, partial / training.checkpoint.name, notes)
        replace_durably(partial / training.checkpoint.name, training.checkpoint)
    except (OSError, SafetensorError) as error:
        raise MaplFlowError(f"A checkpoint could not be written to {training.folder}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    training.notify("on_checkpoint", position.step, training.checkpoint)


def read_position(training: Training) -> Position:
    """Where the training stands: at the start, if it has no checkpoint."""
    return (
        Position(**json.loads(_notes(training)["position"])) if training.checkpoint.exists() else Position()
    )


def load_checkpoint(training: Training, learners: Iterable[Optimized]) -> Position:
    position = read_position(training)
    if training.checkpoint.exists():
        tensors = load_file(training.checkpoint)
        for learner in learners:
            learner.restore(tensors)
        training.used |= json.loads(_notes(training)["used"])
        training.resumed_at(position.step)
    return position


def _notes(training: Training) -> dict[str, str]:
    try:
        with safe_open(training.checkpoint, "pt") as file:
            notes: dict[str, str] = dict(file.metadata())
    except SafetensorError:
        raise InputError(f"{training.checkpoint} is damaged. Leave out --resume to start again.") from None
    if int(notes["format"]) > _FORMAT:
        raise InputError(f"{training.checkpoint} was written by a newer mapl-flow. Upgrade to resume it.")
    return notes
