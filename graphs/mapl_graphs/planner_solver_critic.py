from collections.abc import Sequence
from typing import Unpack

from mapl_flow.core.errors import InputError
from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import Team
from mapl_graphs.building import ANSWER, Common, TeamBuilder, answers_of, structure
from mapl_graphs.inline import inline
from mapl_graphs.options import Revisions, check_count
from mapl_graphs.prompts import Briefing
from mapl_graphs.state import TeamState
from mapl_graphs.verdicts import accepts

_ROLES = ("planner", "solver", "critic")
_PLAN = "Write a short plan for this task, in steps. Do not carry it out."
_SOLVE = "Follow the plan, and write the solution."
_REVISE = "Mend what the criticism found, and write the whole solution again."
_VERDICT = "If the solution is right and complete, reply ACCEPT. If not, reply REVISE and say what to change."


@structure
def planner_solver_critic(
    agents: Sequence[Agent], *, max_revisions: Revisions = 2, **common: Unpack[Common]
) -> Team:
    """A planner plans, a solver solves, and a critic accepts or sends the solver back, up to a limit.

    An agent named after a role has that role, and the others take the rest in order.
    """
    check_count("max_revisions", max_revisions, least=0)
    if len(agents) != len(_ROLES):
        raise InputError(
            f'The structure "planner-solver-critic" takes three agents, not {len(agents)}. '
            "Give a planner, a solver and a critic, in that order."
        )
    builder = TeamBuilder(agents, common)
    planner, solver, critic = _cast(agents)
    names = [planner.name, solver.name, critic.name]

    # A template of the user's own says what to plan, and one that says ACCEPT asks for the verdict itself.
    plan = Briefing(reply_format=_PLAN if planner.prompt == "{input}" else "")
    verdict = "" if "ACCEPT" in critic.prompt else _VERDICT
    builder.add_agent(planner, plan)
    builder.add_agent(solver, Briefing([planner.name], _SOLVE, may_name=names), after=[planner.name])
    builder.add_agent(critic, Briefing([solver.name], "", verdict, may_name=names), after=[solver.name])

    def decide(state: TeamState) -> str:
        done = accepts(state["outputs"][critic.name]) or state["revisions"] >= max_revisions
        return "done" if done else "revise"

    revision = builder.add_agent(
        solver,
        Briefing(names, _REVISE),
        after=[],
        visit="revision",
        also=lambda state: {"revisions": state["revisions"] + 1},
    )
    builder.graph.add_edge(revision, critic.name)
    builder.graph.add_conditional_edges(critic.name, inline(decide), {"revise": revision, "done": ANSWER})
    return builder.finish([], answers_of([solver]), repeated=2 * max_revisions)


def _cast(agents: Sequence[Agent]) -> list[Agent]:
    named = {agent.name.casefold(): agent for agent in agents}
    others = (agent for key, agent in named.items() if key not in _ROLES)
    return [named[role] if role in named else next(others) for role in _ROLES]
