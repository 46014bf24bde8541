"""The one training loop. It owns batching, optimizers, checkpoints, resume, metrics, progress and hooks."""

import logging
import math
import time
from collections.abc import Callable, Sequence

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.tally import counted
from mapl_flow.core.versions import Artifact
from mapl_flow.models.agent import Agent
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.batches import Batch, Item, batch_at, note_unused, step_count
from mapl_trainers.loop.checkpoints import Position, load_checkpoint, save_checkpoint
from mapl_trainers.loop.learner import make_learners
from mapl_trainers.loop.lengths import LengthWatch
from mapl_trainers.loop.optimizer import Optimized
from mapl_trainers.loop.settings import LoopSettings, Schedule
from mapl_trainers.loop.steps import Metrics, NotFinite, Step, with_rewards

logger = logging.getLogger(__name__)


def run_loop(
    training: Training,
    settings: LoopSettings,
    items: Sequence[Item],
    make_step: Callable[[Batch[Item]], Step],
    *,
    agents: Sequence[Agent] | None = None,
    others: Sequence[Optimized] = (),
    iteration_ends: Sequence[int] = (),
) -> dict[str, Artifact]:
    """Take the step that `make_step` makes of each batch of `items`, and return each agent's weights.

    `agents` are those that learn, by default all that can. `others`, such as critics, are stepped and
    checkpointed with them. `on_iteration` follows the steps `iteration_ends`, by default each pass.
    """
    if not items:
        raise InputError(f"{training.record.algorithm} has nothing to train on. Give --tasks, or log runs.")
    learners = make_learners(training.team, settings, agents)
    # Agents that share an adapter share its optimizer.
    distinct = {learner.name: learner for learner in learners.values()}
    optimized = [*distinct.values(), *others]
    if len({one.name for one in optimized}) < len(optimized):
        raise InputError("Each of run_loop's others needs a name of its own, which no agent has.")

    watch = LengthWatch()

    def step_at(chosen: Sequence[Item], number: int) -> Step:
        step = make_step(Batch(training, settings, learners, chosen, number))
        if step.sampled:
            watch.sampled(number, step.sampled)
        else:
            watch.ranked(step.runs)
        return with_rewards(step)

    optimize(training, settings, optimized, items, step_count(settings, items), step_at, iteration_ends)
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
    note_unused(settings, steps, len(items))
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
                    metrics |= (given := update())
                    if "loss" not in given:
                        raise InputError(f'An update must return a "loss", and gave: {", ".join(given)}.')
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
    why = f" In the last: {step.idle}" if step.idle else ""
    if restart and position.step - restart.step >= patience:
        raise MaplFlowError(f"No run could be scored in {patience} steps in a row.{why}")
    if not position.updated and position.step >= patience:
        raise InputError(f"There was nothing to learn from in {counted(position.step, 'step')}.{why}")


def _clip_gradients(optimized: Sequence[Optimized], settings: Schedule, loss: float, step: int) -> Metrics:
    norms = {f"grad_norm/{one.name}": one.clip_gradient(settings.max_grad_norm) for one in optimized}
    if not all(map(math.isfinite, [loss, *norms.values()])):
        raise NotFinite("The loss or its gradient", step)
    return norms


def _headline(metrics: Metrics) -> str:
    shown = ("reward",) if "reward" in metrics else ("loss", "accuracy")
    return "  ".join(f"{name} {metrics[name]:.3f}" for name in shown if name in metrics)
