"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mapl_flow.cli import compare, options
from mapl_flow.cli.evaluate import UNFINISHED
from mapl_flow.cli.printing import number, say, say_json, table
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import BASE, CONCURRENCY
from mapl_flow.core.versions import LATEST


def report(
    team_file: options.TeamFile,
    tasks: options.UnseenTasks,
    input_field: options.InputField = None,
    skip: options.Skip = 0,
    limit: options.Limit = None,
    version: Annotated[
        list[str] | None,
        Option(metavar="V", help="A version to set beside base. Can be repeated. Default: latest."),
    ] = None,
    category: Annotated[
        str | None, Option(metavar="NAME", help="Routing: the column of a task's kind. Default: category.")
    ] = None,
    page: Annotated[
        Path | None, Option(metavar="FILE", help="A reasoner's HTML page. Default: TEAM.report.html.")
    ] = None,
    samples: options.Samples = 1,
    reward: options.RewardName = None,
    seed: options.FixedSeed = 0,
    concurrency: options.Concurrency = CONCURRENCY,
    max_calls: options.MaxCalls = None,
    max_cost: options.MaxCost = None,
    ray: options.Ray = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    """Measure a router, a reasoner or a gate. That is regret, accuracy against length, or savings."""
    from mapl_flow import Store, load_team, read_tasks
    from mapl_flow.evaluation.analyses import Report, load_analysis
    from mapl_flow.teams.team import with_reward

    team = with_reward(load_team(team_file, version=BASE), reward)
    file = page or Path(f"{team_file.stem}.report.html")
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"The page cannot be written to {file}. Give --page a file in a folder that exists.")
    with options.capped(max_calls, max_cost, UNFINISHED):
        result: Report = load_analysis("report")(
            team,
            [BASE, *(version or [LATEST])],
            read_tasks(tasks, input_field=input_field, skip=skip, limit=limit, team=team.name, store=store),
            Store(store),
            samples=samples,
            seed=seed,
            concurrency=concurrency,
            category=category,
        )
    if result.page:
        file.write_text(result.page, encoding="utf-8", errors="replace")
    if json:
        shown = compare.as_json(result.comparison)
        teams = [one | {"measures": result.measures.get(one["label"], {})} for one in shown["teams"]]
        say_json(shown | {"teams": teams, "page": file if result.page else None})
    else:
        compare.show(result.comparison)
        if names := list(
            dict.fromkeys(name for own in reversed(list(result.measures.values())) for name in own)
        ):
            say()
            rows = [(name, *(number(own.get(name)) for own in result.measures.values())) for name in names]
            table([("measure", *result.measures), *rows])
        if result.page:
            say(f"\nThe page is {file}.")
    compare.require_scores(result.comparison)
