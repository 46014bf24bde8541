"""`feedback`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import say, say_json
from mapl_flow.core.corrections import typed_answer
from mapl_flow.core.errors import InputError, finite
from mapl_flow.core.holding import giver_of
from mapl_flow.core.records import THUMB
from mapl_flow.core.scales import checked_scale, typed_scale


def feedback(
    run_id: options.RunId,
    usual: options.Usual,
    thumb: Annotated[Literal["up", "down"] | None, Option(help="The run was good, or bad.")] = None,
    reward: Annotated[
        float | None, Option(metavar="X", help="How good the run was. Higher is better.")
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="LOW..HIGH", help="The scale of --reward, such as 1..5.")
    ] = None,
    better_than: Annotated[str | None, Option(metavar="RUN", help="A worse run of the same task.")] = None,
    comment: Annotated[
        str | None, Option(metavar="TEXT", help="Why, in words. It goes with a rating or --better-than.")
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
    take_back: Annotated[
        Literal["reward", "preference", "tie", "correction"] | None,
        Option(help="Take back what --by gave. Say which with --agent, --call or --other."),
    ] = None,
    other: Annotated[
        str | None, Option(metavar="RUN", help="The other run of the preference or tie to take back.")
    ] = None,
    team_file: Annotated[
        Path | None, Option("--team", metavar="FILE", help="A team file whose hooks are to hear of it.")
    ] = None,
) -> None:
    """Give a run a person's feedback, or take that back."""
    if take_back:
        if any(
            one is not None for one in (thumb, reward, scale, better_than, comment, correction, tool_calls)
        ):
            raise InputError("--take-back gives no new feedback. Give that with another command.")
        whole_id = usual.opened.run(run_id).id
        label = usual.opened.take_back(whole_id, take_back, name=by, agent=agent, call=call, other=other)
        if usual.json:
            say_json({"id": whole_id, "taken_back": {take_back: label}})
        else:
            say(f"Took back the {take_back} of run {whole_id[:8]} from {giver_of(label)}.")
        return
    if other is not None:
        raise InputError("--other goes with --take-back. To prefer this run to another, give --better-than.")
    if thumb and (reward, scale) != (None, None):
        raise InputError("--thumb is a reward with a scale of its own. Leave out --reward and --scale.")
    if scale is not None and reward is None:
        raise InputError("--scale is the scale of --reward. Give --reward X too.")
    ends = None if scale is None else typed_scale(scale)
    if thumb:
        reward, ends = float(thumb == "up"), THUMB
    rates, corrects = (reward, better_than) != (None, None), (correction, tool_calls) != (None, None)
    if comment is not None and not rates:
        raise InputError("--comment says why a run was rated so. Give --reward X or --better-than RUN too.")
    if call is not None and not corrects:
        raise InputError("--call names the call to correct. Give --correction TEXT or --tool-calls JSON too.")
    if not (rates or corrects):
        raise InputError("Give --reward X, --better-than RUN or --correction TEXT, or --thumb up or down.")
    if better_than is not None and (agent is not None or corrects):
        raise InputError("--agent and --correction do not go with --better-than, which is of whole runs.")
    opened = usual.opened
    if team_file:
        mapl_flow.load_team(team_file, store=opened)
    whole_id = opened.run(run_id).id
    if reward is not None:
        checked_scale(finite(reward, "A reward"), ends)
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
        opened.add_reward(whole_id, reward, name=by, agent=agent, comment=comment, scale=ends)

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
