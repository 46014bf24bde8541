"""Running one of TRL's trainers for one adapter, with our checkpoints, metrics, progress and hooks.

TRL is given tokens, as a text may not encode to those that were sampled. It is also given its batches in
order, and its optimizer, so that a resumed training needs only the weights, the moments and the step.
Under `accelerate launch`, each process runs the trainer, which shares out the rows and sums the gradients.
"""

import gc
import math
import shutil
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import Field
from safetensors.torch import load_file

from mapl_flow.core.process.fsync import sync_tree
from mapl_flow.core.process.rank import process_count
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Run, derive_seed
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.chat import ChatFormat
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
from mapl_trainers.loop.launch import Launch, connect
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
    """One adapter's part of a training. It begins as `start`, and `first` steps come before it."""

    name: str
    model: str
    start: Path | None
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

    @property
    def rows_each(self) -> int:
        """Of a step, in each process. TRL needs equal shares, and KTO needs at least two rows in one.

        So a batch that does not divide among the processes is repeated until it does, which keeps its mean.
        """
        return max(self.batch_size // math.gcd(self.batch_size, process_count()), min(self.batch_size, 2))

    def rows_from(self, step: int) -> list[Lesson]:
        size, used = self.batch_size, self.lessons_used
        repeats = self.rows_each * process_count() // size
        return [one for at in range(step * size, len(used), size) for one in used[at : at + size] * repeats]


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
    position, launch, chat = read_position(training), connect(), chat_format(turn.model)
    done = position.step - turn.first
    watch: _Watch | None = None
    try:
        with launch.together() if launch else nullcontext():
            if launch:
                launch.order(_follow_turn, settings, replace(turn), done, training.checkpoint.absolute())
            student = _Student(settings, turn, chat)
            if done < turn.steps:
                with training.progress(f"Training {turn.name}", turn.steps, done) as bar:
                    watch = _Watch(training, settings, turn, student.weights, position, bar)
                    student.take_steps(done, lambda: load_checkpoint(training, [student.weights]), watch)
                position = watch.position
            else:
                load_checkpoint(training, [student.weights])
    except BaseException as error:
        if watch and not isinstance(error, NotFinite):
            watch.save()
        raise
    # The folder appears whole, as a resumed training takes it for finished.
    folder, partial = training.folder / turn.name, training.folder / PARTIAL
    student.save(partial)
    sync_tree(partial)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
    end = turn.first + turn.steps
    save_checkpoint(training, [], Position(end, position.updated, turn.name, end))


def _follow_turn(settings: TRLSettings, turn: Turn, done: int, checkpoint: Path) -> None:
    """In any process of a launch but the first. It runs TRL's trainer too, and writes nothing."""
    student = _Student(settings, turn, chat_format(turn.model))
    if done < turn.steps:
        student.take_steps(done, lambda: student.weights.restore(load_file(checkpoint)), None)


class _Student:
    """An adapter on a model of its own, as the engine's may be serving."""

    def __init__(self, settings: TRLSettings, turn: Turn, chat: ChatFormat) -> None:
        from peft import LoraConfig, get_peft_model

        self._settings, self._turn, self._chat, self._launch = settings, turn, chat, connect()
        device, shards = pick_device(), 1
        if self._launch and self._launch.is_sharded:
            shards = self._launch.size
            # FSDP's cycles hold the last turn's shards.
            gc.collect()
        base = load_model(chat.name, chat.config, device, shards=shards)
        self._names = saved_names(base, chat.config)
        if turn.start:
            model = with_peft_adapter(base, chat.config, turn.start, is_trainable=True)
        else:
            config = LoraConfig(
                r=settings.lora_rank,
                lora_alpha=settings.lora_alpha,
                target_modules=target_modules(base),
                task_type="CAUSAL_LM",
            )
            torch.manual_seed(derive_seed(settings.seed, turn.name))
            model = get_peft_model(base, config)
        self._model = model if shards > 1 else model.to(device)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.weights = Optimized(turn.name, trained, settings.learning_rate)
        if self._launch:
            # One may still be loading, for longer than a device would wait.
            self._launch.exchange(None)

    def take_steps(self, done: int, restore: Callable[[], object], watch: "_Watch | None") -> None:
        from transformers import PrinterCallback, TrainerCallback

        turn, optimizer = self._turn, self.weights.optimizer
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - (done + n) / turn.steps)
        with TemporaryDirectory() as unused:
            trainer = self._settings.trl_trainer(
                turn,
                turn.rows_from(done),
                _arguments(unused, self._model.device, self._settings),
                model=self._model,
                processing_class=from_pretrained("AutoTokenizer", self._chat.name),
                optimizers=(optimizer, schedule),
                callbacks=[type("Relay", (_Relay, TrainerCallback), {})(watch, self._launch)],
            )
            trainer.remove_callback(PrinterCallback)
            # Only now, as the trainer has taken the starting weights for its reference.
            if done:
                restore()
            trainer.train()

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
        rename_saved(folder, self._names)
        (folder / "README.md").unlink(missing_ok=True)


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
class _Relay:
    """A callback of transformers' trainer. It gets its base class late, which takes seconds to import.

    Of several processes, the first alone has a watch. The others wait for it, as its hooks may take any time.
    """

    _watch: "_Watch | None"
    _launch: Launch | None

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._ask(_Watch.before_step)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._watch:
            self._watch.after_step()

    def on_log(self, _: Any, __: Any, control: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" in logs:
            control.should_training_stop |= bool(self._ask(lambda watch: watch.report(logs)))

    def _ask(self, question: Callable[["_Watch"], object]) -> object:
        def ask() -> object:
            return self._watch and question(self._watch)

        return self._launch.aside(ask) if self._launch else ask()


@dataclass(eq=False)
class _Watch:
    """A turn's checkpoints, metrics, progress and hooks."""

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

    def before_step(self) -> None:
        if not math.isfinite(self._weights.clip_gradient(math.inf)):
            raise NotFinite("The loss or its gradient", self.position.updated + 1)
        # Only now are the last step's weights known to give a finite loss.
        if self.position.step - self._saved.step >= self._settings.checkpoint_every:
            self.save()
        self._is_whole = False

    def after_step(self) -> None:
        self.position = replace(self.position, step=self.position.step + 1, updated=self.position.updated + 1)
        self._is_whole = True

    def report(self, logs: dict[str, float]) -> bool:
        """Returns whether to stop."""
        turn, training = self._turn, self._training
        metrics = {f"{name}/{turn.name}": float(logs[name]) for name in _METRICS if name in logs}
        training.report(self.position.updated, metrics | {"seconds": time.monotonic() - self._started})
        self._started = time.monotonic()
        self._bar.advance(f"loss {logs['loss']:.3f}")
        seen = (self.position.step - turn.first) * turn.batch_size
        if (passes := seen // len(turn.lessons)) > (seen - turn.batch_size) // len(turn.lessons):
            training.notify("on_iteration", passes)
        return training.take_stop()
