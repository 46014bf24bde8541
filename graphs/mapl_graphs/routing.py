import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence, Sized
from functools import partial
from typing import Annotated, Any, Unpack

from pydantic import Field

from mapl_flow.core.errors import accepts
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.core.records import Task
from mapl_flow.models.agent import Agent
from mapl_flow.runtime.choose import Probabilities, as_probabilities, draw
from mapl_flow.teams.team import Team
from mapl_graphs.building import ANSWER, BEGIN, Common, Question, TeamBuilder, Update, structure
from mapl_graphs.cascade import Confidence, cascade_of
from mapl_graphs.failures import FAILURES, survivors
from mapl_graphs.inline import inline
from mapl_graphs.layouts import ROUTER, Routing, learned_by, origin_of_run
from mapl_graphs.options import bad_option, cast_role, check_count, check_flag
from mapl_graphs.prompts import Briefing, warn_if_blind
from mapl_graphs.state import TeamState, task_in
from mapl_graphs.verdicts import pick

# Given the task, and each agent's proposal or None.
Router = Callable[[Task, Mapping[str, str | None]], Probabilities | Awaitable[Probabilities]]

_DRAW = "(router)"
_THRESHOLD = 0.5


@structure
def routing(
    agents: Sequence[Agent],
    *,
    router: Router | Agent | str | None = None,
    propose: bool = True,
    explore: Annotated[float, Field(ge=0, le=1)] = 0.0,
    cascade: bool = False,
    agree: Annotated[int, Field(ge=1)] | None = None,
    confidence: Confidence | None = None,
    threshold: float = _THRESHOLD,
    **common: Unpack[Common],
) -> Team:
    """A router chooses whose answer is the team's, after all have proposed or before any is called.

    `router` is a function, or an agent that is asked to pick. With none, the choice is uniform.
    A version's learned router takes its place. A proposer that fails is left out of the choice.
    `explore` is the share of the probability that is spread evenly, except in evaluations.

    A `cascade` has no router. It asks the agents in order, until `agree` of them reach the same final answer:
    by default 2, or 1 with `confidence`. An answer counts only if that function gives it `threshold` or more.
    """
    check_flag("propose", propose)
    check_flag("cascade", cascade)
    of_cascade = {
        "agree": (agree, None),
        "confidence": (confidence, None),
        "threshold": (threshold, _THRESHOLD),
    }
    of_router = {"router": (router, None), "propose": (propose, True), "explore": (explore, 0)}
    for option, (value, default) in (of_router if cascade else of_cascade).items():
        if value != default:
            fix = "A cascade does not use it. Leave it out." if cascade else 'It needs "cascade: true".'
            raise bad_option(option, value, fix)
    if cascade:
        return cascade_of(agents, _agreeing(agree, confidence, threshold), confidence, threshold, common)
    if isinstance(explore, bool) or not isinstance(explore, int | float) or not 0 <= explore <= 1:
        raise bad_option("explore", explore, "Give a number from 0 to 1, such as 0.05.")
    function, role = (None, router) if isinstance(router, Agent) or not callable(router) else (router, None)
    if function and not accepts(function, 2):
        raise bad_option("router", function, "It must take two arguments: def router(task, options)")
    everyone, candidates, picker = cast_role("routing", "router", role, agents, least=2)
    names = [agent.name for agent in candidates]

    layout = Routing(tuple(names), propose)

    def options_in(state: TeamState) -> dict[str, str | None]:
        return {key: state["outputs"].get(key) for key in survivors(names, state)}

    builder = TeamBuilder(everyone, common)
    before = [builder.add_agent(agent, may_fail=FAILURES) for agent in candidates] if propose else [BEGIN]
    if picker:
        if not propose:
            warn_if_blind(picker)

        def question(state: TeamState) -> Question | None:
            if learned_by(layout):
                return None
            briefing = _question(candidates, list(options_in(state)), propose)
            return briefing.prompt(picker, task_in(state), state["outputs"]), {}

        builder.checks(partial(_question(candidates, names, propose).prompt, picker))
        before = [builder.add_call(picker.name, picker, question, after=before)]

    def ask(state: TeamState) -> Any:
        options = options_in(state)
        if learned := learned_by(layout):
            return learned.values(task_in(state), options)
        if function:
            return function(task_in(state), options)
        picked = pick(state["outputs"][picker.name], list(options)) if picker else None
        return {picked: 1.0} if picked else [1 / len(options)] * len(options)

    def choose(state: TeamState, given: Any) -> Update:
        options, logged = options_in(state), {}
        # An evaluation judges the router's own choices.
        share = 0 if origin_of_run() == "eval" else explore
        left = list(options)
        if learned := learned_by(layout):
            own, logged = learned.probabilities(options, given).tolist(), {"values": given.tolist()}
            # In its training it explores by itself.
            share = 0 if learned.tau else share
        else:
            own = among(left, names, given)
        mixed = [(1 - share) * p + share / len(left) for p in own]
        return {"chosen": left[draw(ROUTER, left, mixed, None, **logged)[0]]}

    def route(state: TeamState) -> Update:
        given = ask(state)
        return choose(state, run_on_loop("routers", given).result() if inspect.iscoroutine(given) else given)

    async def aroute(state: TeamState) -> Update:
        may_block = learned_by(layout) or (function and not inspect.iscoroutinefunction(function))
        given = await asyncio.to_thread(ask, state) if may_block else ask(state)
        return choose(state, await given if inspect.isawaitable(given) else given)

    builder.add_node(_DRAW, route, aroute, after=before)
    if not propose:
        for agent in candidates:
            builder.graph.add_edge(builder.add_agent(agent, after=[]), ANSWER)
        builder.graph.add_conditional_edges(_DRAW, inline(_chosen), names)
    return builder.finish(
        [_DRAW] if propose else [], lambda state: state["outputs"][state["chosen"]], layout=layout
    )


def _agreeing(agree: int | None, confidence: Confidence | None, threshold: float) -> int:
    """How many must agree, once a cascade's options are checked."""
    if confidence is not None and not (callable(confidence) and accepts(confidence, 2)):
        raise bad_option("confidence", confidence, "Give a function: def confidence(task, answer)")
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not math.isfinite(threshold):
        raise bad_option("threshold", threshold, "Give a number, such as 0.7.")
    if not confidence and threshold != _THRESHOLD:
        raise bad_option("threshold", threshold, 'It needs the option "confidence".')
    if agree is None:
        return 1 if confidence else 2
    check_count("agree", agree, 1)
    if agree == 1 and not confidence:
        raise bad_option("agree", agree, 'The first answer would always do. Give "confidence" too, or more.')
    return agree


def among(left: Sequence[str], everyone: Sequence[str], given: Any) -> list[float]:
    """A router's probabilities for those who are `left`. Any that it gave to the others are shared out."""
    for_all = isinstance(given, Mapping) or (isinstance(given, Sized) and len(given) == len(everyone))
    names = everyone if for_all else left
    by_name = dict(zip(names, as_probabilities(given, names, "The router returned"), strict=True))
    own = [by_name[name] for name in left]
    if len(left) == len(names):
        return own
    return [p / sum(own) for p in own] if any(own) else [1 / len(left)] * len(left)


def _chosen(state: TeamState) -> str:
    return state["chosen"]


def _question(candidates: Sequence[Agent], left: Sequence[str], propose: bool) -> Briefing:
    reply = f"Reply with one of these names and nothing else: {', '.join(left)}"
    if propose:
        return Briefing(left, "Whose answer is best?", reply, may_name=[agent.name for agent in candidates])
    listed = "\n".join(f"- {a.name}: {a.system}" if a.system else f"- {a.name}" for a in candidates)
    return Briefing(reply_format=f"Who should answer this?\n{listed}\n\n{reply}")
