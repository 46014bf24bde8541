"""`versions new` and `versions show`, and the group of commands that they are in."""

from mapl_flow.cli import options
from mapl_flow.cli.option_groups import subcommands
from mapl_flow.cli.printing import labelled, minute, say, say_json
from mapl_flow.cli.versions import TeamName, VersionName, export, list_versions, stored_version, summaries_of


def show(version: VersionName, usual: options.Usual, team: TeamName = None) -> None:
    """Show a version's lineage, scores and promotions."""
    from mapl_flow.evaluation.standings import standings

    found = stored_version(version, team, usual.opened)
    summary = next(one for one in summaries_of(found.team, usual.opened) if one["version"] == found.name)
    history = [one for one in usual.opened.releases.history(found.team) if one.version == found.name]
    if usual.json:
        say_json({**vars(found), **summary, "runs": found.runs, "promotions": history})
        return
    say(f"{found.team} {found}{' (live)' * summary['live']}, from {', from '.join(summary['lineage'][1:])}")
    made = minute(found.created_at)
    labelled("trained", f"{made} by {found.algorithm}, {found.steps} steps on {len(found.runs)} runs")
    labelled("settings", ", ".join(f"{key} {v}" for key, v in found.config.items() if v not in (None, [])))
    for name, artifact in found.artifacts.items():
        own = found.agents.get(name, {})
        model = f" of {own['model']}{', a student' * bool(own.get('student'))}" if own else ""
        labelled(name, f"{artifact.kind}{model}, in {artifact.path}")
    scores = usual.opened.releases.scores(found.team)
    for other in dict.fromkeys([found.parent, usual.opened.releases.live(found.team)]):
        for standing in standings(scores, found.name, other) if other != found.name else ():
            say(f"  {standing}")
    if summary["problem"]:
        say(f"  {summary['problem']}")
    for one in history:
        how = {"promote": "promoted", "force": "promoted by force", "rollback": "rolled back to"}[one.kind]
        labelled(how, minute(one.created_at))


app = subcommands("Browse and export a team's versions.", list=list_versions, show=show, export=export)
