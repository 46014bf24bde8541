"""The one training loop. It owns batching, optimizers, checkpoints, resume, metrics, progress and hooks."""

import logging
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from pydantic import Field, model_validator

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.process.rank import process_index
from mapl_flow.core.records import Run, derive_seed
from mapl_flow.core.tally import counted
from mapl_flow.core.versions import Artifact
from mapl_flow.models.agent import Agent
from mapl_flow.training.trainer import Trainer, Training
from mapl_trainers.loop import processes
from mapl_trainers.loop.checkpoints import Position, load_checkpoint, save_checkpoint
from mapl_trainers.loop.learner import Learner
from mapl_trainers.loop.optimizer import Optimized
from mapl_trainers.loop.tokens import trainable_agents

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Metrics = Mapping[str, float]
Learners = Mapping[str, Learner]

STEPS = 20


class Schedule(Trainer):
    """The settings of every trainer that runs on the loop."""

    steps: int | None = Field(default=None, ge=1)
    """How many batches to train on. By default 20, or two passes over logged runs if that is fewer."""
    batch_size: int = Field(default=4, ge=1)
    """Tasks in a step."""
    learning_rate: float = Field(default=5e-4, gt=0)
    """AdamW's learning rate."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Each agent's gradient is clipped to this norm."""
    checkpoint_every: int = Field(default=5, ge=1)
    """Steps between checkpoints. One is also written when a training is stopped."""
    patience: int = Field(default=5, ge=1)
    """Give up if this many steps at the start have nothing to learn from, or this many in a row fail."""
    reward_source: str | None = None
    """Whose logged rewards to use: person, or a reward's name.
    By default, whichever makes the most runs usable.
    """

    def note_unused(self, steps: int, tasks: int) -> None:
        if (used := steps * self.batch_size) < tasks:
            needed = math.ceil(tasks / self.batch_size)
            said = "%d of the %d tasks are used in %s. --steps %d would use all."
            logger.info(said, used, tasks, counted(steps, "step"), needed)


class LoopSettings(Schedule):
    """The settings of every trainer of agents' weights."""

    samples: int = Field(default=6, ge=2)
    """Runs of each task, when --tasks is given."""
    lora_rank: int = Field(default=16, ge=1)
    """The rank of a new adapter."""
    lora_alpha: float = Field(default=32, gt=0)
    """A new adapter is scaled by alpha / rank."""
    full: bool = False
    """Train every weight of each agent, and no adapter. The learning rate is then 2e-5 by default."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward pass: by default 1,024 on a CPU and 4,096 on a GPU.
    It changes the memory that is needed, and not the gradient.
    """

    @model_validator(mode="before")
    @classmethod
    def _gentler_for_full(cls, given: Any) -> Any:
        return {"learning_rate": 2e-5, **given} if isinstance(given, dict) and given.get("full") else given

    def share_work(self) -> None:
        processes.connect()
        if process_index():
            processes.assist()
            raise SystemExit

    def steps_for_logs(self, tasks: int) -> int:
        return self.steps or min(STEPS, 2 * math.ceil(tasks / self.batch_size))


@dataclass(frozen=True)
class Step:
    """What a trainer makes of one batch.

    Each of `updates` adds gradients and returns metrics with a "loss", and the optimizers step after
    each. With none, `idle` says why. `broken` is for a batch in which no run could be scored.
    """

    updates: Sequence[Callable[[], Metrics]]
    runs: Sequence[Run]
    metrics: Metrics = field(default_factory=dict)
    idle: str = ""
    broken: bool = False


class NotFinite(MaplFlowError):
    """The weights may have diverged, so they must not replace the last checkpoint."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} is not finite at step {step}, so the training stopped. "
            "Lower the learning rate, and check the size of the rewards."
        )


def run_loop(
    training: Training,
    settings: LoopSettings,
    items: Sequence[Item],
    steps: int,
    make_step: Callable[[Learners, Sequence[Item], int], Step],
    *,
    others: Sequence[Optimized] = (),
    iteration_ends: Sequence[int] = (),
    agents: Sequence[Agent] | None = None,
) -> dict[str, Artifact]:
    """Give `make_step` the learners, a batch of `items` and the step's number, and return the adapters.

    `others`, such as critics, are stepped and saved with the learners. An iteration is by default a pass.
    `agents` are those that learn, by default all that can.
    """
    learners = make_learners(training, settings, agents)
    # Agents that share an adapter share its optimizer.
    distinct = {learner.name: learner for learner in learners.values()}
    optimized = [*distinct.values(), *others]
    optimize(training, settings, optimized, items, steps, partial(make_step, learners), iteration_ends)
    artifacts = {name: learner.save(training.folder) for name, learner in distinct.items()}
    return {agent: artifacts[learner.name] for agent, learner in learners.items()}


def optimize(
    training: Training,
    settings: Schedule,
    optimized: Sequence[Optimized],
    items: Sequence[Item],
    steps: int,
    make_step: Callable[[Sequence[Item], int], Step],
    iteration_ends: Sequence[int] = (),
) -> None:
    position = load_checkpoint(training, optimized)
    per_pass = math.ceil(len(items) / settings.batch_size)
    ends = iteration_ends or range(per_pass, steps + 1, per_pass)
    settings.note_unused(steps, len(items))
    saved = position
    # Where a stopped training should go on from. None while the weights are in the middle of a step.
    restart: Position | None = position

    def save() -> None:
        nonlocal saved
        if restart and restart.updated and restart != saved:
            save_checkpoint(training, optimized, restart)
            saved = restart

    try:
        with training.progress("Training", steps, position.step) as bar:
            for number in range(position.step + 1, steps + 1):
                started = time.monotonic()
                step = make_step(batch_at(items, number, settings), number)
                metrics = dict(step.metrics)
                for update in step.updates:
                    metrics |= update()
                    metrics |= _clip_gradients(optimized, settings, metrics["loss"], number)
                    # Only now are the last step's weights known to give a finite loss.
                    if position.step - saved.step >= settings.checkpoint_every:
                        save()
                    restart = None
                    for one in optimized:
                        one.step()
                training.use(step.runs)
                position = Position(number, position.updated + bool(step.updates))
                restart = restart if step.broken else position
                _check_progress(step, position, restart, min(settings.patience, steps))

                training.report(number, metrics | {"seconds": time.monotonic() - started})
                bar.advance(_headline(metrics))
                if number in ends:
                    training.notify("on_iteration", ends.index(number) + 1)
                if position.updated and training.take_stop():
                    break
    except NotFinite:
        raise
    except BaseException:
        save()
        raise
    if idle := position.step - position.updated:
        logger.warning("%d of %d steps had nothing to learn from, and changed nothing.", idle, position.step)


def _check_progress(step: Step, position: Position, restart: Position | None, patience: int) -> None:
    if restart and position.step - restart.step >= patience:
        raise MaplFlowError(f"No run could be scored in {patience} steps in a row. In the last: {step.idle}")
    if not position.updated and position.step >= patience:
        raise InputError(
            f"There was nothing to learn from in {counted(position.step, 'step')}. In the last: {step.idle}"
        )


def make_learners(
    training: Training, settings: LoopSettings, agents: Sequence[Agent] | None = None
) -> Learners:
    learners: dict[str, Learner] = {}
    for agent in trainable_agents(training.team) if agents is None else agents:
        name = (agent.adapter or agent.name).casefold()
        sharing = next((one for one in learners.values() if one.name.casefold() == name), None)
        learners[agent.name] = (
            sharing.shared_with(agent)
            if sharing
            else Learner(
                agent,
                rank=settings.lora_rank,
                alpha=settings.lora_alpha,
                learning_rate=settings.learning_rate,
                seed=settings.seed,
                micro_batch_tokens=settings.micro_batch_tokens,
                full=settings.full,
            )
        )
    return learners


def shuffled(items: Sequence[Item], *seed: object) -> list[Item]:
    return random.Random(derive_seed(*seed)).sample(items, len(items))


def batch_at(items: Sequence[Item], step: int, settings: Schedule) -> Sequence[Item]:
    """A function of the step's number, so that a resumed training needs no saved order."""
    passes, within = divmod(step - 1, math.ceil(len(items) / settings.batch_size))
    start = within * settings.batch_size
    return shuffled(items, settings.seed, "pass", passes)[start : start + settings.batch_size]


def _clip_gradients(optimized: Sequence[Optimized], settings: Schedule, loss: float, step: int) -> Metrics:
    norms = {f"grad_norm/{one.name}": one.clip_gradient(settings.max_grad_norm) for one in optimized}
    if not all(map(math.isfinite, [loss, *norms.values()])):
        raise NotFinite("The loss or its gradient", step)
    return norms


def _headline(metrics: Metrics) -> str:
    shown = ("reward",) if "reward" in metrics else ("loss", "accuracy")
    return "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
