"""`prompts`: GEPA's search over each agent's instructions and examples (Agrawal et al., 2025).

GEPA takes the agents in turn and scores whole runs. Here blame picks the agent, the expert reflects on its
repairs, and a candidate is scored by replay.
"""

import logging
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from gepa.api import optimize
from pydantic import Field, field_validator

from mapl_flow import InputError, MaplFlowError, Trainer, Training
from mapl_flow.core.errors import NoGainError
from mapl_flow.core.process.user_code import load_target
from mapl_flow.core.records import CONCURRENCY
from mapl_flow.core.stats import gap_interval
from mapl_flow.core.tally import counted
from mapl_flow.core.versions import AgentSettings
from mapl_flow.evaluation.blaming.inquiry import expert_of
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.rewards.names import in_use
from mapl_flow.runtime.detours import model_name
from mapl_flow.store.run_rows import UnknownRunError
from mapl_flow.training.trainer import COLLECTED, Needs
from mapl_trainers.prompts.adapter import Adapter
from mapl_trainers.prompts.bench import Bench
from mapl_trainers.prompts.candidates import changed_agents, settings_of
from mapl_trainers.prompts.items import split_of
from mapl_trainers.prompts.reflection import Reflector
from mapl_trainers.prompts.spending import Spending

logger = logging.getLogger(__name__)

# How often a candidate that is no better may pass for one that is, on tasks that it was not chosen by.
_RISK = 0.1
# The tasks that are run first, to tell what all the others will take.
_RUN_FIRST = 3


class Prompts(Trainer):
    """Better instructions and examples for agents on any models. It needs no GPU."""

    learns_from: ClassVar[Needs | None] = "marked runs"

    expert: str | dict[str, Any] | None = None
    """A strong model, which mends bad runs and writes instructions. With none, it only picks examples."""
    agent: tuple[str, ...] = ()
    """Change only this agent. Can be repeated."""
    steps: int = Field(default=8, ge=1)
    """The most changes to try."""
    batch_size: int = Field(default=20, ge=2)
    """The tasks that each change is drawn from, and is first tried on."""
    kept: int = Field(default=50, ge=2)
    """The most tasks to keep apart for choosing among changes, and as many for the final figure."""
    examples: int = Field(default=8, ge=0)
    """The most examples for one agent."""
    redact: str | None = None
    """file.py:function that the runs were redacted with. Examples go through it too."""
    normalize: str | None = None
    """file.py:function that takes ids and the like out of prompts, to compare them."""

    @field_validator("agent", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str) else given

    def fit(self, training: Training) -> Mapping[str, AgentSettings]:
        try:
            with in_use(training.team.reward):
                return self._search(training)
        except UnknownRunError as error:
            raise MaplFlowError("A run was deleted during the training, so no version was made.") from error

    def _search(self, training: Training) -> Mapping[str, AgentSettings]:
        if not ((expert := expert_of(self.expert)) or self.examples):
            raise InputError("With no expert and no examples, there is nothing to change.")
        redact, normalize = (name and load_target(name) for name in (self.redact, self.normalize))
        replayer = Replayer(training.team, training.store, redact=redact or None, normalize=normalize or None)
        split = split_of(training, replayer, expert, self.kept, self.seed)
        batch = min(self.batch_size, len(split.learn))
        spending = Spending(split, self.steps, batch, model_name(expert) if expert else None)
        logger.info("%s", spending.parts())
        (training.folder / COLLECTED).touch()
        bench = Bench(training, replayer, self.seed, CONCURRENCY)
        typical = [item.root for item in split.choose if item.root] or [
            one.replay for one in bench.roots(split.choose[:_RUN_FIRST])
        ]
        if estimate := spending.going_by(typical):
            logger.info("%s", estimate)
        reflector = Reflector(expert, training.folder) if expert else None
        adapter = Adapter(bench, split, training, reflector, self.agent, self.examples, self.steps)
        result: Any = optimize(
            seed_candidate=adapter.start,
            trainset=split.learn,
            valset=split.choose,
            adapter=adapter,  # type: ignore[arg-type]
            module_selector=adapter.components_to_change,  # type: ignore[arg-type]
            candidate_selection_strategy="current_best",
            reflection_minibatch_size=batch,
            skip_perfect_score=False,
            stop_callbacks=adapter.is_over,  # type: ignore[arg-type]
            logger=SimpleNamespace(log=logger.debug),
            track_best_outputs=False,
            seed=self.seed,
        )
        best = result.candidates[result.best_idx]
        chosen, final = [
            bench.gains(adapter.start, best, own) if best != adapter.start else []
            for own in (split.choose, split.final)
        ]
        learned = bench.roots_of([*split.learn, *split.choose])
        # Deleting a run names the versions that quote it, and could not have named this one.
        training.store.by_id((run.id for run in learned if final), calls=False)
        if reflector:
            reflector.forget()
        self._judge(training, chosen, final, bench.scale)
        training.use(learned)
        found = settings_of(best, training.team)
        return {agent: found[agent] for agent in changed_agents(adapter.start, best)}

    def _judge(self, training: Training, chosen: list[float], final: list[float], scale: float) -> None:
        """The tasks that chose a candidate flatter it, so the figure is from the others alone."""
        start = training.team.version_name
        ends = gap_interval(final, scale)
        mean = sum(final) / max(len(final), 1)
        figure = f"On {counted(len(final), 'unseen task')}, the best change gains {mean:+.3f} over {start}"
        figure += f" (95% interval {ends[0]:+.3f} to {ends[1]:+.3f})." if ends else "."
        if ends:
            training.report(
                training.steps + 1, {"final_gain": mean, "final_low": ends[0], "final_high": ends[1]}
            )
            training.resumed_at(training.steps - 1)
        both = gap_interval([*chosen, *final], scale, risk=_RISK)
        if not (both and both[0] > 0 and mean > 0):
            (training.folder / COLLECTED).unlink()
            more = f" {figure}" * bool(final) + " That could be chance. More tasks would tell." * (mean > 0)
            more += "" if self.expert else " With an --expert, it can also write instructions."
            raise NoGainError(f"Nothing beat {start}, so no version was made.{more}")
        logger.info("%s", figure)
