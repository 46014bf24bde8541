"""What a run says of its router's choice."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from mapl_flow.core.costs import cost_of
from mapl_flow.core.failures import fault_of, floor, outages
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import LOCAL, Call, Run, Task
from mapl_flow.core.sources import reward_from
from mapl_graphs.layouts import ROUTER

# Each agent that could be chosen, with its proposal, or None if it was to answer afterwards.
Options = Mapping[str, str | None]


@dataclass(frozen=True)
class Decision:
    """`probabilities`, and the predicted rewards `values` of a learned router, are in the options' order."""

    task: Task
    options: Options
    probabilities: tuple[float, ...]
    chosen: str
    reward: float
    values: tuple[float, ...] | None = None
    # Of the chosen agent's calls, in dollars.
    cost: float | None = None
    version: str = ""
    thread: str | None = None
    # Proposers that were left out of the options.
    failed: frozenset[str] = frozenset()

    @property
    def index(self) -> int:
        return list(self.options).index(self.chosen)

    @property
    def explored(self) -> bool:
        return sum(p > 0 for p in self.probabilities) > 1

    @property
    def has_proposals(self) -> bool:
        return None not in self.options.values()


# Each with its run, which may lack its calls.
Decided = list[tuple[Run, Decision]]


def choice_in(run: Run, name: str = ROUTER) -> Call | None:
    """The run's draw of this name, if it made exactly one."""
    draws = [c for c in run.calls if (c.kind, c.agent, c.status) == ("choice", name, "ok")]
    return draws[0] if len(draws) == 1 and "count" not in draws[0].settings else None


def decision_in(run: Run, reward: float, name: str = ROUTER) -> Decision | None:
    if not (choice := choice_in(run, name)):
        return None
    names = choice.settings["options"]
    if len(set(names)) < len(names):
        return None
    before = run.calls[: run.calls.index(choice)]
    proposals = {call.agent: call.output for call in before if (call.kind, call.status) == ("model", "ok")}
    own = [call for call in run.calls if (call.kind, call.agent) == ("model", choice.output)]
    costs = [0.0 if (call.model or "").startswith(LOCAL) else cost_of(call) for call in own]
    return Decision(
        run.task,
        {one: proposals[one] for one in names} if proposals.keys() >= set(names) else dict.fromkeys(names),
        tuple(choice.settings["probabilities"]),
        choice.output,
        reward,
        tuple(choice.settings["values"]) if "values" in choice.settings else None,
        sum(filter(None, costs)) if costs and None not in costs else None,
        run.version,
        run.thread,
        frozenset(c.agent for c in before if (c.kind, c.status) == ("model", "failed")) - set(names),
    )


def decided_in(runs: Iterable[Run]) -> Decided:
    """For runs that the team's reward has just scored."""
    found = ((run, decision_in(run, run.reward)) for run in runs if run.reward is not None)
    return [(run, decision) for run, decision in found if decision]


def logged_decisions(runs: Iterable[Run], source: str, name: str = ROUTER) -> tuple[Decided, Counter[str]]:
    """With the rewards of one source, and a count of the other runs by what is wrong with them.

    A run that the team failed after its choice counts at the floor.
    """
    decided: Decided = []
    lost: Counter[str] = Counter()
    for run in runs:
        choice, fault = choice_in(run, name), fault_of(run)
        # Also if the app caught it. One before the choice has only left an option out.
        if choice and any(run.calls.index(call) > run.calls.index(choice) for call in outages(run)):
            fault = "outside"
        if fault and not (choice and fault == "team"):
            lost[f"failed after choosing {choice.output}" if choice else "failed"] += 1
        elif not choice:
            lost["did not make exactly one such choice"] += 1
        elif (reward := 0.0 if fault else reward_from(run, source)) is None:
            lost["have no reward"] += 1
        elif not (decision := decision_in(run, reward, name)):
            lost["offered one option twice"] += 1
        else:
            decided.append((replace(run, calls=()), decision))
    if not any(run.status == "ok" for run, _ in decided):
        return [], lost + Counter(failed=len(decided))
    lowest = floor(decision.reward for _, decision in decided)
    return [(run, one if run.status == "ok" else replace(one, reward=lowest)) for run, one in decided], lost


def counts_of(lost: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in (+lost).items())


def mean_costs(decisions: Iterable[Decision]) -> dict[str, float]:
    """What each agent's answer costs on average, if that is known."""
    costs = grouped((one.chosen, one.cost) for one in decisions if one.cost is not None)
    return {name: fmean(own) for name, own in costs.items()}
