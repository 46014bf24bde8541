"""MMoA (arXiv 2605.19194): a recurrent gate learns which agents of a mixture are worth running."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from mapl_flow import Artifact, InputError, Run, Task, Training
from mapl_flow.core.records import derive_seed
from mapl_flow.core.stats import units_of
from mapl_flow.data.feedback.groups import is_teams_work
from mapl_flow.training.trainer import COLLECTED
from mapl_graphs.encoders import SENTENCES, encoder_for
from mapl_graphs.gate import Gate
from mapl_graphs.layouts import GATE, Layers
from mapl_trainers import Optimized, Step
from mapl_trainers.loop.batches import shuffled
from mapl_trainers.loop.loop import optimize
from mapl_trainers.loop.settings import Schedule
from mapl_trainers.loop.steps import Metrics
from mapl_trainers.mmoa import losses
from mapl_trainers.mmoa.answer_scores import AnswerScores
from mapl_trainers.mmoa.examples import Lessons
from mapl_trainers.mmoa.signals import FEWEST, check_skips, read_signal

logger = logging.getLogger(__name__)

_STEPS, _CHECK_EVERY, _MOST_HELD_OUT = 300, 5, 1000


class MMoA(Schedule):
    """Fit the gate of an mmoa team from its runs. The agents are not trained, and may be API models."""

    learns_from: ClassVar = "draws"
    made_for: ClassVar = "mmoa"

    steps: int | None = Field(default=_STEPS, ge=1)
    """How many batches to train on. The gate that does best on a held-out fifth of the tasks is kept."""
    batch_size: int = Field(default=64, ge=1)
    """Runs in a step."""
    samples: int = Field(default=2, ge=1)
    """Runs of each task, when --tasks is given."""
    learning_rate: float = Field(default=3e-3, gt=0)
    """AdamW's learning rate."""
    checkpoint_every: int = Field(default=100, ge=1)
    """Steps between checkpoints. One is also written when a training is stopped."""
    gate: Literal["lstm", "linear"] | None = None
    """lstm, or linear, the ablation with no memory. By default the starting version's, or lstm."""
    encoder: str | None = None
    """How the gate reads texts. A local/ sentence encoder, or words, which needs no download.
    By default the starting version's, or all-MiniLM-L6-v2.
    """
    score_answers: bool = False
    """Learn from the team's reward for every answer, as if it were the team's. A judge is called for each."""
    entropy: float = Field(default=0.01, ge=0)
    """The weight of the entropy bonus."""
    balance: float = Field(default=0.01, ge=0)
    """The weight of the load-balancing term."""
    clip: float = Field(default=10.0, ge=1)
    """The largest ratio of a run's present probability to its logged one."""

    def fit(self, training: Training) -> Mapping[str, Artifact]:
        if not isinstance(layout := training.team.layout, Layers):
            raise InputError(
                f'Team "{training.team.name}" has no gate to train. Give it the structure "mmoa".'
            )
        if self.score_answers:
            training.require_reward()
        if training.tasks:
            training.say_no_labels_used()
        gate, is_new = self._first_gate(training, layout)
        runs = (
            training.logged_runs()
            if training.tasks is None
            else self._collect(training, training.tasks, layout)
        )
        reward = training.team.reward if self.score_answers else None
        scorer = AnswerScores(training, reward, layout.aggregator) if reward else None
        try:
            signal = read_signal(training, runs, gate, layout, self.reward_source, scorer)
        except InputError as error:
            # With these scores, a resumed training would only be refused again. A key or a cap can be mended.
            if scorer and type(error) is InputError:
                scorer.discard()
            raise
        if is_new:
            gate.standardize(signal.lessons.tasks, signal.lessons.slots)
        rows, held_out = self._split(signal.runs)
        best = _Best(gate)
        unseen = signal.lessons[held_out]

        @torch.no_grad()
        def check(step: int) -> Metrics:
            value = self._value(gate(unseen.tasks, unseen.slots), unseen, signal.by_scores)
            best.offer(value, step)
            return {"held_out": value}

        def make_step(batch: Sequence[int], number: int) -> Step:
            def update() -> Metrics:
                loss, metrics = self._loss(gate, signal.lessons[batch], signal.by_scores)
                loss.backward()
                return {"loss": loss.item(), **metrics}

            return Step([update], (), metrics={} if (number - 1) % _CHECK_EVERY else check(number - 1))

        optimized = Optimized(GATE, [*gate.parameters(), *best.state()], self.learning_rate)
        optimize(training, self, [optimized], rows, self.steps or _STEPS, make_step)
        check(self.steps or _STEPS)
        if not best.step:
            logger.warning(
                "No step did better on held-out tasks, so the gate is as it was. Record more runs."
            )
        training.use(signal.runs)
        best.gate.save(folder := training.artifact_folder(GATE))
        if scorer:
            scorer.discard()
        return {folder.name: Artifact(GATE, folder)}

    def _loss(self, gate: Gate, lessons: Lessons, by_scores: bool) -> tuple[Tensor, Metrics]:
        logits = gate(lessons.tasks, lessons.slots)
        if by_scores:
            task = losses.score_loss(logits[lessons.scored], lessons.scores[lessons.scored])
        else:
            task = losses.reward_loss(
                _log_now(logits, lessons), lessons.log_logged, lessons.advantages, self.clip
            )
        entropy, imbalance = losses.entropy(logits), losses.imbalance(logits.flatten(0, 1))
        metrics = {"task": task.item(), "entropy": entropy.item(), "imbalance": imbalance.item()}
        return task - self.entropy * entropy + self.balance * imbalance, metrics

    def _value(self, logits: Tensor, lessons: Lessons, by_scores: bool) -> float:
        """The expected score of an answer that is drawn by the gate, or its runs' estimated advantage."""
        if by_scores:
            return 1 - losses.score_loss(logits[lessons.scored], lessons.scores[lessons.scored]).item()
        ratios = losses.clipped_ratios(_log_now(logits, lessons), lessons.log_logged, self.clip)
        return (ratios @ lessons.advantages / ratios.sum()).item()

    def _first_gate(self, training: Training, layout: Layers) -> tuple[Gate, bool]:
        """The starting version's, if it is of the same kind, and whether it is new."""
        parent = training.team.learned
        assert isinstance(parent, Gate | None)
        memory = self.gate == "lstm" if self.gate else not parent or parent.memory
        encoder = encoder_for(self.encoder or (parent.encoder if parent else SENTENCES))
        if parent and (parent.encoder, parent.memory) == (encoder.name, memory):
            return copy.deepcopy(parent), False
        if parent:
            logger.warning(
                "The gate of %s is of another kind or encoder, so a new one is trained.",
                training.team.version,
            )
        with torch.random.fork_rng([]):
            torch.manual_seed(derive_seed(self.seed, GATE))
            return Gate(layout.proposers, encoder.name, encoder.width, memory=memory), True

    def _collect(self, training: Training, tasks: Sequence[Task], layout: Layers) -> list[Run]:
        """A resumed training pays only for the tasks and the rewards that it still lacks."""
        training.require_reward()
        if not self.score_answers:
            check_skips(layout)
        if len(tasks) * self.samples < FEWEST or len({task.input for task in tasks}) < 2:
            raise InputError(
                f"A gate needs {FEWEST} runs, of two or more tasks. Give more tasks, or raise --samples."
            )
        (training.folder / COLLECTED).touch()
        kept = training.scored([run for run in training.own_runs() if is_teams_work(run)])
        done = {run.task.id for run in kept}
        # Once the gate has begun to learn, more tasks would change which are held out.
        if not training.checkpoint.exists() and (left := [task for task in tasks if task.id not in done]):
            with training.progress("Collecting runs", len(left) * self.samples) as bar:
                training.sample(left, samples=self.samples, seed=self.seed, bar=bar)
        return training.own_runs()

    def _split(self, runs: Sequence[Run]) -> tuple[list[int], list[int]]:
        of_runs = units_of([(run.thread, run.task) for run in runs])
        units = shuffled(sorted(set(of_runs)), self.seed, "held out")
        if len(units) < 2:
            raise InputError(
                "All runs are of one task or thread, and a gate is checked on others. Record more."
            )
        kept_apart = set(units[: min(max(len(units) // 5, 1), _MOST_HELD_OUT)])
        apart = [unit in kept_apart for unit in of_runs]
        return [i for i, one in enumerate(apart) if not one], [i for i, one in enumerate(apart) if one]


class _Best:
    """The gate as it was when it did best. All of it is tensors, which a checkpoint keeps."""

    def __init__(self, learning: Gate) -> None:
        self._learning, self.gate = learning, copy.deepcopy(learning).requires_grad_(False)
        self._record = torch.tensor([-torch.inf, 0], dtype=torch.float64)

    @property
    def step(self) -> int:
        return int(self._record[1])

    def state(self) -> list[Tensor]:
        return [*self.gate.parameters(), self._record]

    def offer(self, value: float, step: int) -> None:
        if value > self._record[0]:
            self._record.copy_(self._record.new_tensor([value, step]))
            self.gate.load_state_dict(self._learning.state_dict())


def _log_now(logits: Tensor, lessons: Lessons) -> Tensor:
    """For each run, the sum of ln P(S) over its draws."""
    at = lessons.drawn.any(dim=-1)
    each = losses.log_set_probabilities(logits[at], lessons.offered[at], lessons.drawn[at])
    return logits.new_zeros(at.shape).masked_scatter(at, each).sum(dim=1)
