import asyncio
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Unpack

from mapl_flow.core.text.limits import MOST_AGENTS
from mapl_flow.models.agent import Agent
from mapl_flow.runtime.choose import LARGEST, draw
from mapl_flow.teams.team import Team
from mapl_graphs.building import Common, Question, TeamBuilder, Update, answers_of, structure
from mapl_graphs.failures import FAILURES, Failures, survivors
from mapl_graphs.inline import inline
from mapl_graphs.layouts import GATE, GATE_EXPLORES, Layers, learned_by, origin_of_run
from mapl_graphs.options import LayerCount, bad_option, cast_aggregator, check_count, check_flag
from mapl_graphs.prompts import COMBINE, Briefing
from mapl_graphs.state import TeamState, task_in


@structure
def mmoa(
    agents: Sequence[Agent],
    *,
    layers: LayerCount = 3,
    aggregator: Agent | str | None = None,
    active: int | None = None,
    explore: bool = False,
    **common: Unpack[Common],
) -> Team:
    """Mixture of agents with a gate, which weighs each layer's answers and picks who runs in the next.

    All n proposers run in the first layer, and `active` of them, by default half, in each later one:
    n + active(layers - 2) + 1 calls. Until a gate is trained they are drawn uniformly. A trained gate takes
    its top ones, or with `explore` draws them, so that the logs can train the next gate.
    """
    check_count("layers", layers, least=2)
    check_flag("explore", explore)
    everyone, proposers, aggregator = cast_aggregator("mmoa", aggregator, agents, least=2)
    names = [agent.name for agent in proposers]
    most = min(len(names), LARGEST)
    active = min(math.ceil(len(names) / 2), most) if active is None else active
    check_count("active", active, least=1, most=MOST_AGENTS)
    if active > most and active != len(names):
        everyone_runs = f", or {len(names)} for all" * (most < len(names))
        raise bad_option("active", active, f"Give a number from 1 to {most}{everyone_runs}.")
    layout, last = Layers(tuple(names), aggregator.name, layers, active), aggregator.name

    builder = TeamBuilder(everyone, common)

    def add_reader(node: str, agent: Agent, after: Sequence[str], *, may_fail: Failures) -> str:
        builder.checks(partial(Briefing(names).prompt, agent))
        return builder.add_call(node, agent, partial(_question, agent, names), after=after, may_fail=may_fail)

    def add_gate(number: int, after: Sequence[str]) -> str:
        weigh = partial(_weigh, layout, explore, number)

        async def aweigh(state: TeamState) -> Update:
            return await asyncio.to_thread(weigh, state) if learned_by(layout) else weigh(state)

        builder.add_node(node := f"(gate {number})", weigh, aweigh, after=after)
        return node

    opening = [builder.add_agent(agent, Briefing(may_name=names), may_fail=FAILURES) for agent in proposers]
    gate = add_gate(1, opening)
    for number in range(2, layers):
        nodes = [add_reader(f"{a.name} (layer {number})", a, [], may_fail=FAILURES) for a in proposers]
        following = add_gate(number, [])
        for node in nodes:
            builder.graph.add_edge(node, following)

        def runs_next(state: TeamState, number: int = number, following: str = following) -> list[str]:
            return [f"{one} (layer {number})" for one in state["active"]] or [following]

        builder.graph.add_conditional_edges(gate, inline(runs_next), [*nodes, following])
        gate = following
    add_reader(last, aggregator, [gate], may_fail=())
    return builder.finish([last], answers_of([aggregator]), layout=layout)


def _weigh(layout: Layers, explore: bool, number: int, state: TeamState) -> Update:
    """After layer `number`. An agent that has failed stays out for the rest of the run."""
    ran = survivors(layout.proposers, state) if number == 1 else state["active"]
    history = [*state["layers"], {one: state["outputs"][one] for one in ran if one not in state["failed"]}]
    gate = learned_by(layout)
    logits = gate.logits_after(task_in(state), history) if gate else {}
    update = {"layers": history, "weights": _softmax(logits, list(_latest(history))) if gate else {}}

    left = [one for one in layout.proposers if one not in state["failed"]]
    if number == layout.count - 1 or len(left) <= layout.active:
        return update | {"active": left}
    weights = _softmax(logits, left)
    # With no gate, or one that has learned nothing, the top ones would be the first in the team.
    undecided = len(set(logits.values())) < 2
    if undecided or origin_of_run() == "rollout" or (explore and origin_of_run() != "eval"):
        chances = [(1 - GATE_EXPLORES) * weights[one] + GATE_EXPLORES / len(left) for one in left]
    else:
        top = sorted(left, key=lambda one: -logits[one])[: layout.active]
        chances = [(one in top) / layout.active for one in left]
    drawn = draw(GATE, left, chances, layout.active, layer=number, gate=list(weights.values()))
    return update | {"active": [left[i] for i in drawn]}


def _question(agent: Agent, names: Sequence[str], state: TeamState) -> Question:
    answers, weights = _latest(state["layers"]), state["weights"]
    order = sorted(answers, key=lambda one: -weights.get(one, 0))
    briefing = Briefing(order, COMBINE, may_name=names, weights=weights)
    return briefing.prompt(agent, task_in(state), answers), {}


def _latest(history: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """If a whole layer failed, the one before it stands."""
    return next(answers for answers in reversed(history) if answers)


def _softmax(logits: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    own = [logits.get(one, 0.0) for one in names]
    powers = [math.exp(logit - max(own)) for logit in own]
    return {one: power / sum(powers) for one, power in zip(names, powers, strict=True)}
