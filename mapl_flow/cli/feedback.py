"""`feedback`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import say, say_json
from mapl_flow.core.corrections import typed_answer
from mapl_flow.core.errors import InputError, finite


def feedback(
    run_id: options.RunId,
    usual: options.Usual,
    reward: Annotated[
        float | None, Option(metavar="X", help="How good the run was. Higher is better.")
    ] = None,
    better_than: Annotated[str | None, Option(metavar="RUN", help="A worse run of the same task.")] = None,
    comment: Annotated[
        str | None, Option(metavar="TEXT", help="Why, in words. It goes with --reward or --better-than.")
    ] = None,
    correction: Annotated[
        str | None, Option(metavar="TEXT", help="What the agent should have answered.")
    ] = None,
    tool_calls: Annotated[
        str | None, Option(metavar="JSON", help="The tool calls that it should have made, in OpenAI's form.")
    ] = None,
    call: Annotated[
        str | None, Option(metavar="CALL", help="The call to correct: its id or its address, from runs show.")
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help="The one agent that the reward or the correction is for.")
    ] = None,
    by: Annotated[str | None, Option(metavar="NAME", help="Who gives the feedback.")] = None,
    team_file: Annotated[
        Path | None, Option("--team", metavar="FILE", help="A team file whose hooks are to hear of it.")
    ] = None,
) -> None:
    """Attach a person's reward, preference or correction to a run."""
    rates, corrects = (reward, better_than) != (None, None), (correction, tool_calls) != (None, None)
    if comment is not None and not rates:
        raise InputError("--comment says why a run was rated so. Give --reward X or --better-than RUN too.")
    if call is not None and not corrects:
        raise InputError("--call names the call to correct. Give --correction TEXT or --tool-calls JSON too.")
    if not (rates or corrects):
        raise InputError("Give --reward X, --better-than RUN or --correction TEXT.")
    if better_than is not None and (agent is not None or corrects):
        raise InputError("--agent and --correction do not go with --better-than, which is of whole runs.")
    opened = usual.opened
    if team_file:
        mapl_flow.load_team(team_file, store=opened)
    whole_id = opened.run(run_id).id
    if reward is not None:
        finite(reward, "A reward")
    comment, correction, tool_calls = (
        one and options.typed(one) for one in (comment, correction, tool_calls)
    )
    corrected = None
    if corrects:
        answer = typed_answer(correction, tool_calls)
        corrected = opened.add_correction(whole_id, answer, agent=agent, call=call, name=by)
        # It may have been an address.
        agent = agent and corrected.agent
    if better_than is not None:
        better_than = opened.run(better_than).id
        opened.add_preference(whole_id, better_than, name=by, comment=comment)
    if reward is not None:
        opened.add_reward(whole_id, reward, name=by, agent=agent, comment=comment)

    if usual.json:
        given = {"reward": reward, "agent": agent, "better_than": better_than, "correction": corrected}
        say_json({"id": whole_id, **given, "comment": comment})
        return
    if corrected:
        say(f"Corrected the answer of {corrected.agent} in run {whole_id[:8]}, call {corrected.call[:8]}.")
    if reward is not None:
        say(f"Gave {f'{agent} in ' if agent else ''}run {whole_id[:8]} the reward {reward:g}.")
    if better_than is not None:
        say(f"Marked run {whole_id[:8]} as better than {better_than[:8]}.")
