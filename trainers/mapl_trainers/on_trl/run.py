"""Running one of TRL's trainers for one adapter, with our checkpoints, metrics, progress and hooks.

TRL is given tokens, as a text may not encode to those that were sampled. It is also given its batches in
order, and its optimizer, so that a resumed training needs only the weights, the moments and the step.
"""

import math
import shutil
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import Field

from mapl_flow.core.process.fsync import sync_tree
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Run, derive_seed
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights.layer_names import (
    rename_saved,
    saved_names,
    target_modules,
    with_peft_adapter,
)
from mapl_flow.models.engine.weights.loading import from_pretrained, load_model, pick_device
from mapl_flow.training.trainer import PARTIAL, Trainer, Training
from mapl_trainers.loop.batches import shuffled
from mapl_trainers.loop.checkpoints import Position, load_checkpoint, read_position, save_checkpoint
from mapl_trainers.loop.optimizer import Optimized
from mapl_trainers.loop.steps import NotFinite

_METRICS = ("loss", "grad_norm", "mean_token_accuracy", "kl", "rewards/chosen", "rewards/rejected")


@dataclass(frozen=True)
class Lesson:
    example: Example
    good: bool
    run: Run
    by_person: bool = False


@dataclass(frozen=True)
class Turn:
    """One adapter's part of a training. `first` steps come before it."""

    name: str
    agent: Agent
    sharers: Sequence[str]
    lessons: Sequence[Lesson]
    batch_size: int
    steps: int
    first: int
    seed: int

    @cached_property
    def lessons_used(self) -> list[Lesson]:
        """Pass after pass, each in an order that depends on the seed and on the lessons' content alone."""
        ordered = sorted(self.lessons, key=lambda one: (one.example.prompt, one.example.completion, one.good))
        if (room := self.steps * self.batch_size) < len(ordered) and any(one.by_person for one in ordered):
            ordered = sorted(shuffled(ordered, self.seed, self.name), key=lambda one: not one.by_person)[
                :room
            ]
        passes = (lesson for number in count() for lesson in shuffled(ordered, self.seed, self.name, number))
        return list(islice(passes, self.steps * self.batch_size))


class TRLSettings(Trainer):
    epochs: float = Field(default=3, gt=0)
    """Passes over each agent's answers."""
    steps: int | None = Field(default=None, ge=1)
    """Batches for each agent, in place of --epochs."""
    batch_size: int = Field(default=8, ge=1)
    """Answers in a step."""
    learning_rate: float = Field(default=5e-4, gt=0)
    """AdamW's learning rate at the start. It falls in a straight line to 0."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm."""
    lora_rank: int = Field(default=16, ge=1)
    """The rank of a new adapter."""
    lora_alpha: int = Field(default=32, ge=1)
    """A new adapter is scaled by alpha / rank."""
    checkpoint_every: int = Field(default=20, ge=1)
    """Steps between checkpoints. One is also written when a training is stopped."""

    @abstractmethod
    def trl_trainer(
        self, turn: Turn, lessons: Sequence[Lesson], arguments: dict[str, Any], **parts: Any
    ) -> Any:
        """TRL's trainer for these lessons in order, with the `arguments` and `parts` that all have."""


class OwnTokens:
    """Mixed into a trainer of TRL's, whose rows are tokens already, and which must not report to the hub."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def _send_telemetry(self) -> None:
        pass


def rows_of(row: Callable[[int], dict[str, Any]], length: int) -> Any:
    """A data set whose rows are made as they are read, as every pass would otherwise be held in memory."""
    from datasets import Dataset

    def made(batch: dict[str, list[int]]) -> dict[str, list[Any]]:
        rows = [row(i) for i in batch["index"]]
        return {key: [list(v) if isinstance(v := one[key], tuple) else v for one in rows] for key in rows[0]}

    indices = Dataset.from_dict({"index": range(length)})
    indices.set_transform(made)
    return indices


def on_one_device(config: Any) -> Any:
    """With several GPUs in sight, transformers would spread each batch over them, which TRL refuses."""
    config._n_gpu = min(config.n_gpu, 1)  # noqa: SLF001
    return config


def train_turn(training: Training, settings: TRLSettings, turn: Turn) -> None:
    """Train the adapter from where the checkpoint stands, and save it in the training's folder."""
    chat = chat_format(turn.agent.model)
    # A model of its own, as the engine's may be serving.
    base = load_model(chat.name, chat.config, pick_device())
    names = saved_names(base, chat.config)
    position, model = read_position(training), _adapted(base, turn, settings)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = Optimized(turn.name, trained, settings.learning_rate)
    if position.step < turn.first + turn.steps:
        position = _take_steps(training, settings, turn, model, weights, position)
    else:
        load_checkpoint(training, [weights])
    # The folder appears whole, as a resumed training takes it for finished.
    folder, partial = training.folder / turn.name, training.folder / PARTIAL
    model.save_pretrained(partial, selected_adapters=["default"], save_embedding_layers=False)
    rename_saved(partial, names)
    (partial / "README.md").unlink(missing_ok=True)
    sync_tree(partial)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
    save_checkpoint(training, [], Position(turn.first + turn.steps, position.updated))


def _take_steps(
    training: Training, settings: TRLSettings, turn: Turn, model: Any, weights: Optimized, position: Position
) -> Position:
    from transformers import PrinterCallback, TrainerCallback

    done = position.step - turn.first
    schedule = torch.optim.lr_scheduler.LambdaLR(weights.optimizer, lambda n: 1 - (done + n) / turn.steps)
    with TemporaryDirectory() as unused, training.progress(f"Training {turn.name}", turn.steps, done) as bar:
        watch = type("Watch", (_Watch, TrainerCallback), {})(training, settings, turn, weights, position, bar)
        trainer = settings.trl_trainer(
            turn,
            turn.lessons_used[done * turn.batch_size :],
            _arguments(unused, model.device, settings),
            model=model,
            processing_class=from_pretrained("AutoTokenizer", chat_format(turn.agent.model).name),
            optimizers=(weights.optimizer, schedule),
            callbacks=[watch],
        )
        trainer.remove_callback(PrinterCallback)
        # Only now, as the trainer has taken the starting weights for its reference.
        if done:
            load_checkpoint(training, [weights])
        try:
            trainer.train()
        except NotFinite:
            raise
        except BaseException:
            watch.save()
            raise
    reached: Position = watch.position
    return reached


def _adapted(model: Any, turn: Turn, settings: TRLSettings) -> Any:
    from peft import LoraConfig, get_peft_model

    chat, device = chat_format(turn.agent.model), pick_device()
    if isinstance(start := turn.agent.weights.adapter, Path):
        return with_peft_adapter(model, chat.config, start, is_trainable=True).to(device)
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=target_modules(model),
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(derive_seed(settings.seed, turn.name))
    return get_peft_model(model, config).to(device)


def _arguments(folder: str, device: torch.device, settings: TRLSettings) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "seed": settings.seed % 2**32,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "max_grad_norm": settings.max_grad_norm,
        # Nothing is cut in silence. The weights have their precision already.
        "max_length": None,
        "pad_to_multiple_of": None,
        "bf16": False,
        "use_cpu": device.type == "cpu",
        "dataloader_pin_memory": device.type == "cuda",
        "activation_checkpointing": device.type == "cuda",
        "remove_unused_columns": False,
    }


@dataclass(eq=False)
class _Watch:
    """A callback of transformers' trainer. It gets its base class late, which takes seconds to import."""

    _training: Training
    _settings: TRLSettings
    _turn: Turn
    _weights: Optimized
    position: Position
    _bar: ProgressBar

    def __post_init__(self) -> None:
        self._saved = self.position
        self._is_whole = True
        self._started = time.monotonic()

    def save(self) -> None:
        if self._is_whole and self.position != self._saved:
            save_checkpoint(self._training, [self._weights], self.position)
            self._saved = self.position

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not math.isfinite(self._weights.clip_gradient(math.inf)):
            raise NotFinite("The loss or its gradient", self.position.updated + 1)
        # Only now are the last step's weights known to give a finite loss.
        if self.position.step - self._saved.step >= self._settings.checkpoint_every:
            self.save()
        self._is_whole = False

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.position = Position(self.position.step + 1, self.position.updated + 1)
        self._is_whole = True

    def on_log(self, _: Any, __: Any, control: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" not in logs:
            return
        turn, training = self._turn, self._training
        metrics = {f"{name}/{turn.name}": float(logs[name]) for name in _METRICS if name in logs}
        training.report(self.position.updated, metrics | {"seconds": time.monotonic() - self._started})
        self._started = time.monotonic()
        self._bar.advance(f"loss {logs['loss']:.3f}")
        seen = (self.position.step - turn.first) * turn.batch_size
        if (passes := seen // len(turn.lessons)) > (seen - turn.batch_size) // len(turn.lessons):
            training.notify("on_iteration", passes)
        control.should_training_stop |= training.take_stop()
