from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from langchain_core.messages import AIMessage

from mapl_flow.core.errors import CallError, InputError
from mapl_flow.models.agent import Agent
from mapl_flow.runtime.replies import NUMBER_LIST
from mapl_flow.runtime.scopes import AGENT_KEY
from mapl_flow.teams.team import Team, by_name
from mapl_graphs.building import BEGIN, Common, Question, TeamBuilder, Update, answers_of, structure
from mapl_graphs.layouts import Roles
from mapl_graphs.options import check_flag
from mapl_graphs.prompts import Briefing, warn_if_blind
from mapl_graphs.reasoners.chain import LEAST, MOST, chain_text, chunks_to_score, sentences
from mapl_graphs.state import TeamState
from mapl_graphs.tool_loop import is_runnable

_SEGMENTER, _SCORER = "segmenter", "scorer"
# What every run shares comes first, so that the engine reads it once.
_SEGMENT = "Group these sentences into steps. Reply with the numbers of those that start a step, as in 1,3,4"
_SCORE = (
    f"Rate how much the answer needs each step, from {LEAST} (not at all) to {MOST} (essential). "
    "Reply with one rating for each step, as in 5,1,3"
)


@structure
def scma(agents: Sequence[Agent], *, constrain: bool = True, **common: Unpack[Common]) -> Team:
    """A reasoner answers, a segmenter cuts its reasoning into chunks, and a scorer rates each chunk.

    Give the reasoner, and agents named segmenter and scorer if they are not to be its copies. On its model
    they share its adapter, and on any other they are frozen. `constrain` makes local ones reply in form.
    """
    check_flag("constrain", constrain)
    named = by_name(agents)
    if len(others := [agent for agent in agents if agent.name not in (_SEGMENTER, _SCORER)]) != 1:
        raise InputError(
            f'The structure "scma" takes one reasoner, and has {len(others)}. '
            f'Any other agents must be named "{_SEGMENTER}" and "{_SCORER}".'
        )
    (reasoner,) = others
    if any(map(is_runnable, reasoner.tools)):
        raise InputError(
            f'The reasoner "{reasoner.name}" cannot run tools. Only its last reply is rated, so it would '
            "learn to reason in the others."
        )
    segmenter, scorer = (_in_role(role, named.get(role), reasoner) for role in (_SEGMENTER, _SCORER))
    warn_if_blind(reasoner)
    prompt = partial(Briefing().prompt, reasoner)

    def reasoned(_: TeamState, reply: AIMessage) -> Update:
        text = str(reply.text)
        chain = chain_text(reply.additional_kwargs.get("reasoning_content"), text)
        return {"outputs": {reasoner.name: text}, "chain": chain, "cuts": ""}

    def in_form(agent: Agent, numbers: int, **form: int) -> dict[str, Any]:
        longest = numbers * (len(str(form["most"])) + 1)
        return {NUMBER_LIST: form, "max_tokens": longest} if constrain and agent.is_local else {}

    def segment(state: TeamState) -> Question | None:
        if len(parts := sentences(state["chain"])) < 2:
            return None
        return f"{_SEGMENT}\n\n{_numbered(parts)}", in_form(segmenter, len(parts), most=len(parts))

    def score(state: TeamState) -> Question | None:
        chunks = chunks_to_score(state["chain"], state["cuts"])
        if not chunks or not state["chain"].strip():
            return None
        text = f"{_SCORE}\n\nProblem: {state['input']}\n\n{_numbered(chunks)}"
        return text, in_form(scorer, len(chunks), most=MOST, count=len(chunks))

    builder = TeamBuilder([reasoner, segmenter, scorer], common)
    builder.add_call(reasoner.name, reasoner, builder.asking(prompt), reasoned, after=[BEGIN])
    builder.add_call(
        _SEGMENTER,
        segmenter,
        segment,
        lambda _, reply: {"cuts": str(reply.text)},
        after=[reasoner.name],
        may_fail=(CallError,),
    )
    builder.add_call(_SCORER, scorer, score, lambda *_: {}, after=[_SEGMENTER], may_fail=(CallError,))
    layout = Roles(reasoner.name, _SEGMENTER, _SCORER)
    return builder.finish([_SCORER], answers_of([reasoner]), layout=layout, roles=[reasoner.name])


def _in_role(role: str, given: Agent | None, reasoner: Agent) -> Agent:
    """Only the reasoner is deployed, so weights that it does not share are not worth training."""
    own = {"name": role, "metadata": {**(reasoner.metadata or {}), AGENT_KEY: role}}
    agent = given or reasoner.model_copy(update={**own, "system": "You review reasoning.", "stop": None})
    shares = agent.model == reasoner.model and not agent.frozen
    adapter = (reasoner.adapter or reasoner.name) if shares else None
    return agent.model_copy(update={"adapter": adapter, "frozen": not shares, "tools": ()})


def _numbered(parts: Sequence[str]) -> str:
    return "\n".join(f"[{number}] {' '.join(part.split())}" for number, part in enumerate(parts, 1))
