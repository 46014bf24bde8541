"""Credit rules: from the rewards of a run with some agents left out, to each agent's contribution."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from math import comb

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.lineage import descendants
from mapl_flow.core.records import Call, Run

_MOST_FOR_SHAPLEY = 8


@dataclass(frozen=True)
class CallGraph:
    """What a credit rule is given. `run.calls`, with their `parents`, are the graph.

    A rule is called more than once, and must not keep state. At first the rewards that it asks for are NaN.
    They are then replayed together, and it is called again.
    """

    run: Run
    agents: tuple[str, ...]
    _reward: Callable[[frozenset[str]], float] = field(repr=False)

    def reward(self, without: Iterable[str] = ()) -> float:
        """The team's reward with the baseline in place of these agents' answers. NaN if it is missing."""
        return self._reward(self._known(without))

    def dependents(self, agents: Iterable[str]) -> list[Call]:
        """The other agents' calls that follow from these agents' answers."""
        names = self._known(agents)
        found = descendants(self.run.calls, {call.id for call in self.run.calls if call.agent in names})
        return [call for call in self.run.calls if call.id in found and call.agent not in names]

    def _known(self, agents: Iterable[str]) -> frozenset[str]:
        names = frozenset([agents] if isinstance(agents, str) else agents)
        for name in names - set(self.agents):
            raise InputError(f'The credit rule asked about "{name}". {suggest(name, self.agents)}')
        return names


CreditRule = Callable[[CallGraph], Mapping[str, float]]


def leave_one_out(graph: CallGraph) -> dict[str, float]:
    """The reward, less the reward without the agent."""
    return {agent: graph.reward() - graph.reward(without=[agent]) for agent in graph.agents}


def shapley(graph: CallGraph) -> dict[str, float]:
    """What the agent adds, averaged over every order of joining. It sees agents that back each other up."""
    n = len(graph.agents)
    if n > _MOST_FOR_SHAPLEY:
        raise InputError(
            f"Exact Shapley values of {n} agents take {2**n - 1} replays of each run. The most is "
            f"{_MOST_FOR_SHAPLEY} agents. Name fewer agents, or use leave-one-out."
        )
    values = dict.fromkeys(graph.agents, 0.0)
    for agent in graph.agents:
        others = [other for other in graph.agents if other != agent]
        for size in range(n):
            for absent in combinations(others, size):
                gain = graph.reward(without=absent) - graph.reward(without=[*absent, agent])
                values[agent] += gain / (n * comb(n - 1, size))
    return values
