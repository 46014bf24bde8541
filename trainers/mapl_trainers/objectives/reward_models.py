"""A Bradley-Terry reward model over a team's joint history, and MAGRPO steps on its scores."""

import json
import logging
import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

import torch
from pydantic import Field, field_validator

from mapl_flow.core.answers import as_corrected
from mapl_flow.core.errors import CallError, InputError
from mapl_flow.core.failures import floored, outages
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import LOCAL, Correction, Feedback, Task, derive_seed
from mapl_flow.core.stats import interval
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.groups import group_runs
from mapl_flow.data.feedback.pairs import PAIRS_PER_TASK, Pair, Ranking, count_by_people
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.heads import Scorer
from mapl_flow.models.engine.requests import Example
from mapl_flow.rewards.learned import FORMAT, MANIFEST, joint_history
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.batches import Batch, shuffled
from mapl_trainers.loop.optimizer import OnEngine
from mapl_trainers.loop.steps import Metrics, NotFinite, Step
from mapl_trainers.loop.tokens import trainable_agents
from mapl_trainers.objectives.losses import bradley_terry_loss
from mapl_trainers.objectives.policy_gradient import PolicySettings, policy_step, shared_episodes

logger = logging.getLogger(__name__)

REWARD_MODEL = "reward_model"

# Each task's pairs.
Groups = Sequence[Sequence[Pair]]
# Some pairs' winners and losers, as the reward model reads them.
_Read = Sequence[tuple[Example, Example]]


def task_of(pairs: Sequence[Pair]) -> str:
    return pairs[0].winner.task.id


@dataclass(frozen=True)
class Split:
    train: Groups
    held_out: Groups


@dataclass(frozen=True)
class Fitted:
    model: str
    scorer: Scorer
    metrics: Metrics


class RewardModelSettings(PolicySettings):
    normalize: bool = False
    """Divide advantages by the group's standard deviation."""
    pairs_per_task: int = Field(default=PAIRS_PER_TASK, ge=1)
    """How many of the pairs that rewards give are kept for a task. Other preferences are all kept."""
    rank_pairs_by: Ranking = "winner"
    """Keep the pairs with the best winner, those with the widest gap, or some of every gap."""
    reward_model: str | None = None
    """The local/ model that the reward model is built on. By default the first trainable agent's."""
    reward_epochs: int = Field(default=2, ge=1)
    """The reward model's passes over its pairs."""
    reward_learning_rate: float = Field(default=1e-3, gt=0)
    """The reward model's first learning rate. It falls evenly to 0."""
    reward_holdout: float = Field(default=0.15, ge=0, lt=1)
    """The share of tasks whose pairs only measure the reward model's accuracy."""

    @field_validator("reward_model")
    @classmethod
    def _check_local(cls, model: str | None) -> str | None:
        if model is not None and not model.startswith(LOCAL):
            raise ValueError("It is trained, so start it with local/")
        return model


def split_pairs(settings: RewardModelSettings, groups: Groups) -> Split:
    """A task falls on one side, with the other turns of its thread. Held-out pairs are joined by task."""
    threads: dict[str, str] = {}
    for run in (pair.winner for pairs in groups for pair in pairs):
        if run.thread and not run.training:
            threads.setdefault(run.task.id, run.thread)

    def draw(pairs: Sequence[Pair]) -> float:
        return derive_seed(settings.seed, "held out", threads.get(task_of(pairs), task_of(pairs))) / 2**63

    draws = sorted(map(draw, groups))
    # With few tasks, chance could leave a side empty.
    share = settings.reward_holdout
    bound = min(max(share, math.nextafter(draws[0], 1)), draws[-1]) if share else 0
    held_out = grouped((task_of(pairs), pair) for pairs in groups if draw(pairs) < bound for pair in pairs)
    return Split([pairs for pairs in groups if draw(pairs) >= bound], list(held_out.values()))


def base_model(training: Training, settings: RewardModelSettings) -> str:
    """The model that it is built on. Asked for first, so that a mistake costs no run."""
    if REWARD_MODEL in training.team.agents:
        raise InputError(f'"{REWARD_MODEL}" is the name of the reward model\'s folder. Rename that agent.')
    model = settings.reward_model or trainable_agents(training.team)[0].model
    chat_format(model)
    return model


def fit_reward_model(
    training: Training, settings: RewardModelSettings, split: Split, folder: Path, start: Fitted | None = None
) -> Fitted:
    """Fit a reward model and save it, unless a stopped training has left it in `folder`."""
    model = base_model(training, settings)
    engine = engine_for(model)
    if not (folder / MANIFEST).exists():
        seed = derive_seed(settings.seed, REWARD_MODEL)
        scorer = (
            start.scorer if start else Scorer.new(engine, settings.lora_rank, settings.lora_alpha, seed)
        ).trainable()
        metrics = _fit(training, settings, scorer, model, split)
        shutil.rmtree(folder, ignore_errors=True)
        scorer.save(folder)
        manifest = {"format": FORMAT, "model": model, "training": training.id, "metrics": metrics}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    training.use(run for pairs in split.train for pair in pairs for run in (pair.winner, pair.loser))
    saved = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["metrics"]
    return Fitted(model, Scorer.load(engine, folder), {f"{REWARD_MODEL}/{k}": v for k, v in saved.items()})


def _fit(
    training: Training, settings: RewardModelSettings, scorer: Scorer, model: str, split: Split
) -> dict[str, float]:
    def history(run: str, corrections: tuple[Correction, ...] = ()) -> Example | None:
        with suppress(CallError):
            return joint_history(
                as_corrected(replace(training.store.run(run), corrections=corrections)), model
            )
        return None

    as_logged = cache(history)

    def texts(pair: Pair) -> tuple[Example, Example] | None:
        won = (
            history(pair.winner.id, pair.winner.corrections)
            if pair.is_correction
            else as_logged(pair.winner.id)
        )
        lost = as_logged(pair.loser.id)
        return (won, lost) if won and lost and won != lost else None

    def readable(groups: Groups) -> list[_Read]:
        return [own for pairs in groups if (own := list(filter(None, map(texts, pairs))))]

    train, held_out = readable(split.train), readable(split.held_out)
    learned = count_by_people(
        [pair for pair in pairs if pair.by_person and texts(pair)] for pairs in split.train
    )
    training.say_labels_used(learned, count_by_people([*split.train, *split.held_out]), "pair")
    if lost := sum(map(len, [*split.train, *split.held_out])) - sum(map(len, [*train, *held_out])):
        logger.warning('%d pairs are left out: their runs read alike, or are too long for "%s".', lost, model)
    if not train:
        raise InputError("The reward model has no pair to learn from. Give more tasks or preferences.")
    optimized = OnEngine(REWARD_MODEL, scorer.engine, scorer.parameters(), settings.reward_learning_rate)
    order = [
        task for epoch in range(settings.reward_epochs) for task in shuffled(train, settings.seed, epoch)
    ]
    with training.progress("Fitting the reward model", len(order)) as bar:
        for number, pairs in enumerate(order, 1):
            loss = _backward(scorer, pairs, settings.micro_batch_tokens)
            if not math.isfinite(loss + optimized.clip_gradient(settings.max_grad_norm)):
                raise NotFinite("The reward model's loss", number)
            # At a steady rate, the last few tasks would decide how close runs are ranked.
            (group,) = optimized.optimizer.param_groups
            group["lr"] = settings.reward_learning_rate * (1 - (number - 1) / len(order))
            optimized.step()
            bar.advance(f"loss {loss:.3f}")
    return {"pairs": sum(map(len, train)), **_accuracy(scorer, held_out, settings.micro_batch_tokens)}


def _backward(scorer: Scorer, pairs: _Read, budget: int | None) -> float:
    """A pair's runs may fall in different micro-batches, so the loss's slopes are found first."""
    index = {example: i for i, example in enumerate(dict.fromkeys(e for pair in pairs for e in pair))}
    values = torch.tensor(scorer.values(list(index), budget), requires_grad=True)
    won, lost = ([index[example] for example in side] for side in zip(*pairs, strict=True))
    loss = bradley_terry_loss(values[won], values[lost])
    slopes = torch.autograd.grad(loss, values)[0].tolist()
    scorer.backward(list(index), lambda i, value: slopes[i] * value, budget)
    return loss.item()


def _accuracy(scorer: Scorer, tasks: Sequence[_Read], budget: int | None) -> dict[str, float]:
    """The task is the unit, as its pairs share runs."""
    if not tasks:
        logger.warning("No task is held out, so the reward model's accuracy is unknown.")
        return {}
    examples = list(dict.fromkeys(example for pairs in tasks for pair in pairs for example in pair))
    value = dict(zip(examples, scorer.values(examples, budget), strict=True))
    shares = [fmean((value[a] > value[b]) + (value[a] == value[b]) / 2 for a, b in pairs) for pairs in tasks]
    ends = interval(shares)
    within = f" ({ends[0]:.0%} to {ends[1]:.0%})" if ends else ""
    pairs = sum(map(len, tasks))
    logger.log(
        logging.INFO if fmean(shares) > 0.5 else logging.WARNING,
        "The reward model ranks %s%s of %d held-out pairs rightly, from %s. Chance is 50%%.",
        *(f"{fmean(shares):.0%}", within, pairs, counted(len(tasks), "task")),
    )
    return {"accuracy": fmean(shares), "held_out_pairs": pairs}


def step_on_scores(settings: RewardModelSettings, fitted: Fitted, samples: int, batch: Batch[Task]) -> Step:
    """The team's own reward is not called, so the policy sees only the reward model."""
    runs = batch.sample(samples, scored=False)
    histories: dict[str, Example] = {}
    unread: dict[str, str] = {}
    for run in (run for run in runs if run.status == "ok" and not outages(run)):
        try:
            histories[run.id] = joint_history(run, fitted.model)
        except CallError as error:
            unread[run.id] = f"The reward model cannot read the run: {error}"
    if unread:
        logger.warning("%d of %d runs are left out. %s", len(unread), len(runs), next(iter(unread.values())))
    found = fitted.scorer.values(list(histories.values()), settings.micro_batch_tokens)
    values = dict(zip(histories, found, strict=True))
    given = {
        run.id: Feedback(values.get(run.id), "function", REWARD_MODEL, error=unread.get(run.id))
        for run in runs
    }
    scored = floored([replace(run, feedback=(given[run.id],)) for run in runs])
    episodes = shared_episodes(group_runs(scored)[0], batch.learners, normalize=settings.normalize)
    return replace(policy_step(settings, batch.learners, episodes, scored), metrics=fitted.metrics)
