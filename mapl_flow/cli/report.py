"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mapl_flow.cli import compare, options
from mapl_flow.cli.evaluate import UNFINISHED
from mapl_flow.cli.printing import number, say, say_json, table
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import BASE
from mapl_flow.core.versions import LATEST


def report(
    team_file: options.TeamFile,
    tasks: options.UnseenTasks,
    choice: options.TaskChoice,
    job: options.EvaluationJob,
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
) -> None:
    """Measure a router, a reasoner or a gate.

    It gives a router's regret, a reasoner's accuracy against its length, or the calls that a gate saves.
    """
    from mapl_flow.evaluation.analyses import Report, load_analysis
    from mapl_flow.teams.team import with_reward

    team = with_reward(options.base_team(team_file), job.reward)
    file = page or Path(f"{team_file.stem}.report.html")
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"The page cannot be written to {file}. Give --page a file in a folder that exists.")
    with job.capped(UNFINISHED):
        versions, chosen = [BASE, *(version or [LATEST])], choice.read(tasks, team.name, job.opened)
        analysis = load_analysis("report")
        result: Report = analysis(team, versions, chosen, job.opened, category=category, **job.sampling)
    if result.page:
        file.write_text(result.page, encoding="utf-8", errors="replace")
    if job.json:
        shown = compare.as_json(result.comparison)
        teams = [one | {"measures": result.measures.get(one["label"], {})} for one in shown["teams"]]
        say_json(shown | {"teams": teams, "page": file if result.page else None})
    else:
        compare.show(result.comparison)
        if names := dict.fromkeys(name for own in reversed(list(result.measures.values())) for name in own):
            say()
            rows = [(name, *(number(own.get(name)) for own in result.measures.values())) for name in names]
            table([("measure", *result.measures), *rows])
        if result.page:
            say(f"\nThe page is {file}.")
    compare.require_scores(result.comparison)
