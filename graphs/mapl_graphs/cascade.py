"""`routing` as a cascade: cheap agents first, and dearer ones only while the answer is in doubt."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from mapl_flow.core.errors import InputError, finite
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.core.records import Task
from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import Team
from mapl_graphs.building import ANSWER, BEGIN, Common, TeamBuilder, Update
from mapl_graphs.failures import FAILURES, survivors
from mapl_graphs.inline import inline
from mapl_graphs.layouts import Cascade
from mapl_graphs.state import TeamState, task_in
from mapl_graphs.verdicts import conclusion

# Given the task and one agent's answer.
Confidence = Callable[[Task, str], float | Awaitable[float]]


def agreed(answers: Mapping[str, str], agree: int) -> str | None:
    """The last agent among `agree` or more whose answers have the same conclusion. Empty ones have none."""
    said = {name: own for name, text in answers.items() if (own := conclusion(text))}
    counts = Counter(said.values())
    return next((name for name in reversed(said) if counts[said[name]] >= agree), None)


def cascade_of(
    agents: Sequence[Agent], agree: int, confidence: Confidence | None, threshold: float, common: Common
) -> Team:
    """The first `agree` agents are asked at once, and the others one at a time."""
    if len(agents) <= agree:
        raise InputError(
            f"A cascade in which {agree} must agree needs at least {agree + 1} agents, or it asks them all "
            f'every time. This one has {len(agents)}. Add an agent, or give "confidence" and "agree: 1".'
        )
    builder, names = TeamBuilder(agents, common), [agent.name for agent in agents]

    def answers_in(state: TeamState, among: Sequence[str]) -> dict[str, str]:
        return {name: text for name in among if (text := state["outputs"].get(name, "")).strip()}

    def ask(asked: Sequence[str], state: TeamState) -> dict[str, Any]:
        answers = answers_in(state, asked)
        return {name: confidence(task_in(state), text) if confidence else 1 for name, text in answers.items()}

    def decide(state: TeamState, given: Mapping[str, Any]) -> Update:
        sure = [
            name for name, one in given.items() if finite(one, "A confidence") >= threshold or not confidence
        ]
        trusted = [*state["active"], *sure]
        return {"active": trusted, "chosen": agreed(answers_in(state, trusted), agree) or ""}

    def check(asked: Sequence[str], state: TeamState) -> Update:
        given = ask(asked, state)
        waited = {k: run_on_loop("routers", v).result() for k, v in given.items() if inspect.iscoroutine(v)}
        return decide(state, given | waited)

    async def acheck(asked: Sequence[str], state: TeamState) -> Update:
        may_block = confidence and not inspect.iscoroutinefunction(confidence)
        given = await asyncio.to_thread(ask, asked, state) if may_block else ask(asked, state)
        return decide(state, {k: await v if inspect.isawaitable(v) else v for k, v in given.items()})

    def output(state: TeamState) -> str:
        """With no agreement, the last agent that gave an answer."""
        left = survivors(names, state)
        return state["outputs"][state["chosen"] or [*(answers_in(state, left) or left)][-1]]

    asked = [builder.add_agent(agent, after=[BEGIN], may_fail=FAILURES) for agent in agents[:agree]]
    for agent in agents[agree:]:
        node = f"(need {agent.name}?)"
        builder.add_node(node, partial(check, asked), partial(acheck, asked), after=asked)
        asked = [builder.add_agent(agent, after=[], may_fail=FAILURES)]
        builder.graph.add_conditional_edges(
            node, inline(_settled), {"settled": ANSWER, "in doubt": agent.name}
        )
    return builder.finish(asked, output, layout=Cascade(tuple(names)))


def _settled(state: TeamState) -> str:
    return "settled" if state["chosen"] else "in doubt"
