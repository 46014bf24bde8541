from collections.abc import Sequence
from typing import Unpack

from mapl_flow.core.errors import SettingError
from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import Team
from mapl_graphs.building import Common, TeamBuilder, answers_of, structure
from mapl_graphs.options import Rounds, cast_role, check_count, check_flag
from mapl_graphs.prompts import Briefing
from mapl_graphs.state import TeamState
from mapl_graphs.verdicts import majority

_REVISE = "Weigh the other answers against yours, and write your revised answer in full."
_BALLOT = "End with your final answer on a line of its own."
_JUDGE = "Judge which of the answers above is right, and give the final answer."


@structure
def discussion(
    agents: Sequence[Agent],
    *,
    rounds: Rounds = 2,
    judge: Agent | str | None = None,
    vote: bool = False,
    **common: Unpack[Common],
) -> Team:
    """All answer, then revise in rounds after seeing the others' answers. A judge or a vote may decide.

    `rounds` counts the opening one. With no judge or vote, the last answers together are the team's.
    """
    check_count("rounds", rounds, least=1)
    check_flag("vote", vote)
    everyone, speakers, judge = cast_role("discussion", "judge", judge, agents, least=2)
    if judge and vote:
        raise SettingError("vote", 'A discussion is decided by a "judge" or by a "vote". Remove one of them.')
    names = [agent.name for agent in speakers]

    def winner(state: TeamState) -> str:
        # Small models repeat the request, which would otherwise be the line that they agree on.
        return majority([state["outputs"][speaker].replace(_BALLOT, "").rstrip() for speaker in names])

    builder = TeamBuilder(everyone, common)
    last = builder.add_rounds(speakers, rounds, "round", _REVISE, _BALLOT if vote else "")
    if judge:
        last = [builder.add_agent(judge, Briefing(names, _JUDGE), after=last)]
    output = winner if vote else answers_of([judge] if judge else speakers)
    return builder.finish(last, output)
