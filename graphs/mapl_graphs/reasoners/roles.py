"""From a team of one reasoner to SCMA's three roles on its weights."""

from mapl_flow.core.errors import InputError
from mapl_flow.models.agent import Agent
from mapl_flow.models.agent_weights import Weights
from mapl_flow.teams.team import Team
from mapl_graphs.layouts import Roles


def is_reasoner(team: Team) -> bool:
    alone = len(team.roles) == 1 and team.roles == list(team.agents)
    return isinstance(team.layout, Roles) or (alone and team.built_in)


def reasoner_of(team: Team) -> Agent:
    if isinstance(team.layout, Roles):
        return team.agents[team.layout.reasoner]
    if not is_reasoner(team):
        raise InputError(f'Team "{team.name}" is not one reasoner. Give it the structure "single" or "scma".')
    return next(iter(team.agents.values()))


def in_three_roles(team: Team, *, frozen: bool, alone: bool = False) -> Team:
    """At the team's version, with the segmenter and scorer that its file declares, if any.

    If they are `frozen` they have the base model's weights. `alone` leaves them out.
    """
    reasoner, declared = reasoner_of(team), team.as_declared or team
    roles = declared if isinstance(declared.layout, Roles) else declared.restructured("scma")
    roles = roles.restructured("single") if alone else roles

    def shares(agent: Agent) -> bool:
        return agent.name == reasoner.name or not (frozen or agent.frozen)

    roles = roles.with_weights(team.version_name, lambda a: reasoner.weights if shares(a) else Weights())
    roles.agents = {
        n: a if shares(a) else a.model_copy(update={"frozen": True}) for n, a in roles.agents.items()
    }
    roles.reward, roles.version = team.reward, team.version
    return roles
