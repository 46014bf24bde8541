"""One bad run while it is examined: the replays that its search asks for, and what they have cost."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.records import BLAME, derive_seed
from mapl_flow.evaluation.blaming.repairs import Check, Repairs
from mapl_flow.evaluation.blaming.search import Draw, Search
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.spending import calls_made
from mapl_flow.evaluation.counterfactual.trials import Outcome, Trial, Trials
from mapl_flow.rewards import Reward
from mapl_flow.runtime.detours import model_name
from mapl_flow.store import Store


@dataclass(eq=False)
class Case:
    """`budget` is the most model calls of one replay, and `allowed` of them all."""

    search: Search
    rewards: Sequence[Reward]
    expert: BaseChatModel | None
    seed: int
    budget: int
    allowed: int
    store: Store
    spent: int = 0
    # Why a replay has no value.
    problem: str | None = None
    replays: dict[Draw, str] = field(default_factory=dict)

    @cached_property
    def repairs(self) -> Repairs:
        """Only once the search is over."""
        return Repairs(self.search, self.replays, self.store)

    def wanted(self) -> list[Draw]:
        draws = self.search.wanted() or self.repairs.wanted()
        return draws if self.spent + len(draws) * self.budget <= self.allowed else []

    def trial(self, draw: Draw) -> Trial:
        arm, number = draw
        experts = {arm.expert_for: self.expert} if arm.expert_for and self.expert else {}
        named = {agent: model_name(expert) for agent, expert in experts.items()}
        seed = derive_seed(BLAME, self.seed, sorted(arm.redrawn), named, number)
        given = self.repairs.answer_in(arm) if isinstance(arm, Check) else {}
        seed = derive_seed(seed, arm.answer) if isinstance(arm, Check) else seed
        return Trial(self.search.run, Changes(given, arm.redrawn, experts), seed, self.budget, self.rewards)

    def add(self, draw: Draw, outcome: Outcome) -> None:
        values = self.repairs.values if isinstance(draw.arm, Check) else self.search.values
        values[draw.arm].append(outcome.value)
        self.replays[draw], self.problem = outcome.replay.id, self.problem or outcome.problem
        # At least 1, which bounds the replays and so the judge's calls.
        self.spent += max(calls_made(outcome.replay), len(draw.arm.redrawn), 1)

    def catch_up(self, trials: Trials) -> None:
        """Take the search as far as the stored replays go."""
        while (draws := self.wanted()) and all(known := [trials.known(self.trial(draw)) for draw in draws]):
            for draw, outcome in zip(draws, filter(None, known), strict=True):
                self.add(draw, outcome)
