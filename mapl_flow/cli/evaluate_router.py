"""`eval-router`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import cost, interval, number, say, say_json, table
from mapl_flow.core.versions import LATEST

if TYPE_CHECKING:
    from mapl_flow.evaluation.analyses import RouterEvaluation


def evaluate_router(
    team_file: options.TeamFile,
    usual: options.Usual,
    router: Annotated[
        str,
        Option(metavar="WHICH", help="A version, uniform, an agent to always choose, or file.py:function."),
    ] = LATEST,
    logged_by: Annotated[str | None, Option(metavar="V", help="Use only this version's runs.")] = None,
    reward_source: Annotated[
        str | None, Option(metavar="NAME", help="Whose rewards to use: person, or a reward's name.")
    ] = None,
    encoder: Annotated[
        str | None,
        Option(metavar="NAME", help="How the reward predictor reads texts. Default: the router's, or words."),
    ] = None,
    choice: Annotated[
        str, Option(metavar="NAME", help="The name of the draw, in a graph of your own.")
    ] = "router",
) -> None:
    """Estimate another router's score from the logs. No agent is called."""
    result = mapl_flow.evaluate_router(
        options.base_team(team_file),
        router,
        store=usual.store,
        logged_by=logged_by,
        reward_source=reward_source,
        encoder=encoder,
        choice=choice,
    )
    if usual.json:
        say_json(result)
    else:
        _show(result)


def _show(result: "RouterEvaluation") -> None:
    say(
        f'The router "{result.router}", not exploring, on {result.n:,} logged runs, which count as '
        f"{result.effective_n:,.0f} of its own. Rewards are from {result.reward}.\n"
    )
    rows = {"as logged": result.logged} | {k.replace("_", " "): one for k, one in result.estimates.items()}
    gap = result.difference
    table(
        [("estimate", "reward", "95% interval")]
        + [(name, number(one.mean), interval(one.ci95)) for name, one in rows.items()]
        + [("doubly robust less logged", f"{gap.mean:+.3f}", interval(gap.ci95, "+"))]
    )
    say("\nGo by the doubly robust estimate. The direct one's interval leaves out its predictor's error.")
    if result.cost is not None and result.logged_cost is not None:
        say(f"An answer would cost {cost(result.cost)}, against {cost(result.logged_cost)} as logged.")
    if result.seen:
        say(f"It was trained on the tasks of {result.seen:,} runs. Weights that left each out stood in.")
