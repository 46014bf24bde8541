"""From a team of one reasoner to SCMA's three roles on its weights."""

from mapl_flow.agent import Agent
from mapl_flow.errors import InputError
from mapl_flow.layouts import Roles
from mapl_flow.scopes import Weights
from mapl_flow.team import Team


def is_reasoner(team: Team) -> bool:
    alone = len(team._roles) == 1 and team._roles == list(team.agents)
    return isinstance(team._layout, Roles) or (alone and team._built_in)


def reasoner_of(team: Team) -> Agent:
    if isinstance(team._layout, Roles):
        return team.agents[team._layout.reasoner]
    if not is_reasoner(team):
        raise InputError(f'Team "{team.name}" is not one reasoner. Give it the structure "single" or "scma".')
    return next(iter(team.agents.values()))


def in_three_roles(team: Team, *, frozen: bool, alone: bool = False) -> Team:
    """At the team's version, with the segmenter and scorer that its file declares, if any.

    If they are `frozen` they have the base model's weights. `alone` leaves them out.
    """
    reasoner, declared = reasoner_of(team), team._as_declared or team
    roles = declared if isinstance(declared._layout, Roles) else declared._restructured("scma")
    roles = roles._restructured("single") if alone else roles

    def shares(agent: Agent) -> bool:
        return agent.name == reasoner.name or not (frozen or agent.frozen)

    roles = roles._with_weights(team._version_name, lambda a: reasoner._weights if shares(a) else Weights())
    roles.agents = {
        n: a if shares(a) else a.model_copy(update={"frozen": True}) for n, a in roles.agents.items()
    }
    roles.reward, roles.version = team.reward, team.version
    return roles
