"""`feedback`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import say, say_json
from mapl_flow.core.errors import InputError, finite


def feedback(
    run_id: options.RunId,
    usual: options.Usual,
    reward: Annotated[
        float | None, Option(metavar="X", help="How good the run was. Higher is better.")
    ] = None,
    better_than: Annotated[str | None, Option(metavar="RUN", help="A worse run of the same task.")] = None,
    correction: Annotated[
        str | None, Option(metavar="TEXT", help="What the agent should have answered.")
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
    if reward is None and better_than is None and correction is None:
        raise InputError("Give --reward X, --better-than RUN or --correction TEXT.")
    if better_than is not None and (agent is not None or correction is not None):
        raise InputError("--agent and --correction do not go with --better-than, which is of whole runs.")
    opened = usual.opened
    if team_file:
        mapl_flow.load_team(team_file, store=opened)
    whole_id = opened.run(run_id).id
    if reward is not None:
        finite(reward, "A reward")
    corrected = None
    if correction is not None:
        corrected = opened.add_correction(whole_id, options.typed(correction), agent=agent, name=by)
    if better_than is not None:
        better_than = opened.run(better_than).id
        opened.add_preference(whole_id, better_than, name=by)
    if reward is not None:
        opened.add_reward(whole_id, reward, name=by, agent=agent)

    if usual.json:
        given = {"reward": reward, "agent": agent, "better_than": better_than, "correction": corrected}
        say_json({"id": whole_id, **given})
        return
    if corrected:
        say(f"Corrected the answer of {corrected.agent} in run {whole_id[:8]}.")
    if reward is not None:
        say(f"Gave {f'{agent} in ' if agent else ''}run {whole_id[:8]} the reward {reward:g}.")
    if better_than is not None:
        say(f"Marked run {whole_id[:8]} as better than {better_than[:8]}.")
