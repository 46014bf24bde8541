"""A training's checkpoint: one safetensors file with every learner's weights and optimizer state."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mapl_flow.trainer import Training
from mapl_trainers.optimized import Optimized


@dataclass(frozen=True)
class Position:
    """The steps that are done, and how many of them changed the weights."""

    step: int = 0
    updated: int = 0


def save_checkpoint(training: Training, learners: Iterable[Optimized], position: Position) -> None:
    """The old checkpoint is replaced only once the new one is whole and on disk."""
    tensors = {name: tensor for learner in learners for name, tensor in learner.state().items()}
    notes = {"format": "1", "position": json.dumps(vars(position)), "used": json.dumps(training.used)}
    partial = training.checkpoint.with_suffix(".partial")
    try:
        save_file(tensors, partial, notes)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(training.checkpoint)
    finally:
        partial.unlink(missing_ok=True)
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
    with safe_open(training.checkpoint, "pt") as file:
        return dict(file.metadata())
