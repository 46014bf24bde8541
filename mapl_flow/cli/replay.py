"""`replay`."""

from typing import Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import fitted_table, labelled, note, number, say, say_json
from mapl_flow.cli.runs import whole_run, with_tool_calls
from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import Call, Run
from mapl_flow.core.tally import why_unfinished


def replay(
    team_file: options.TeamFile,
    run_id: options.RunId,
    usual: options.Usual,
    replace: Annotated[
        list[str] | None,
        Option(metavar="NAME=TEXT", help="An agent or a call's id, and its answer. Can be repeated."),
    ] = None,
    resample: Annotated[
        list[str] | None, Option(metavar="NAME", help="An agent or a call's id to draw afresh.")
    ] = None,
    reward: options.RewardName = None,
    redact: options.Redact = None,
    normalize: options.Normalize = None,
    seed: options.Seed = None,
) -> None:
    """Run a logged run again with some answers changed. Only what depends on them is called."""
    answers = options.pairs("--replace", replace or [], "NAME=TEXT")
    logged = usual.opened.run(run_id)
    team = options.base_team(team_file)
    functions = options.functions(redact=redact, normalize=normalize)
    new = mapl_flow.replay(
        team, logged, replace=answers, resample=resample or (), reward=reward, seed=seed, **functions
    )
    if usual.json:
        say_json(whole_run(new))
    else:
        _show_replay(logged, new)
        note(f"See its calls: {usual.command('runs', 'show', new.id[:8])}")
    if new.status not in ("ok", logged.status):
        raise MaplFlowError(f"The replay did not end. {why_unfinished(new)}")


def _show_replay(logged: Run, new: Run) -> None:
    def how(call: Call) -> str:
        if call.status != "ok":
            return call.status
        named = {"log": "from the log", "replacement": "replaced", None: "called"}
        return named.get(call.answered_by, "stand-in")

    def said(call: Call) -> str:
        return with_tool_calls(call.output, call.tool_calls if call.kind == "model" else ())

    names = {feedback.name for feedback in new.feedback}
    before = [f.value for f in logged.feedback if f.name in names and f.agent is None]
    was = f" (was {number(before[-1])})" if before else ""
    say(f"{new.id[:8]}  replay of {logged.id[:8]}  {new.status}  reward {number(new.reward)}{was}")
    fitted_table([("", c.id[:8], c.agent, c.tool or c.kind, how(c), said(c)) for c in new.calls])
    if new.status == "ok":
        if new.output != logged.output:
            labelled("output was", logged.output)
        labelled("output, unchanged" if new.output == logged.output else "output is", new.output)
