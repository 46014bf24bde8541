"""`train ALGO`."""

from typing import Annotated, Any

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import command, note, say, say_json, table
from mapl_flow.cli.trainer_commands import for_each_trainer
from mapl_flow.core.tally import counted
from mapl_flow.teams.hooks import load_hook


def _train(
    algorithm: str,
    settings: dict[str, Any],
    team_file: options.TeamFile,
    tasks: options.TaskFile = None,
    input_field: options.InputField = None,
    skip: options.Skip = 0,
    limit: options.Limit = None,
    start: options.Start = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last training's checkpoint.")] = False,
    reward: options.RewardName = None,
    hook: Annotated[
        list[str] | None, Option(metavar="NAME", help="A hook's name or file.py:Class. Can be repeated.")
    ] = None,
    max_calls: options.MaxCalls = None,
    max_cost: options.MaxCost = None,
    ray: options.Ray = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    from mapl_flow.training.trainer import can_resume

    opened = mapl_flow.Store(store)
    team = mapl_flow.load_team(team_file, version=start, store=opened)

    def way_on() -> str:
        log = opened.trainings
        if any(can_resume(log.folder(record)) for record in list(log.unfinished(team.name, algorithm))[:1]):
            return "No version was made yet. Repeat the command with --resume to go on."
        return "That was too early for a checkpoint. Repeat the command with a higher cap."

    with options.capped(max_calls, max_cost, way_on):
        version = mapl_flow.train(
            algorithm,
            team,
            tasks=options.chosen_tasks(tasks, input_field, skip, limit, team.name, opened),
            store=opened,
            reward=reward,
            hooks=[load_hook(target, team_file) for target in hook or ()],
            resume=resume,
            **settings,
        )
    folders = {name: str(artifact.path) for name, artifact in version.artifacts.items()}
    if json:
        say_json(
            {
                "version": version.name,
                "team": version.team,
                "parent": version.parent,
                "steps": version.steps,
                "artifacts": folders,
            }
        )
        return
    work = f"{counted(version.steps, 'step')} on {counted(len(version.runs), 'run')}"
    say(f"Trained {version.team} {version} from {version.parent}: {work}.")
    table([(f"  {name}", folder) for name, folder in folders.items()])
    on = ["--tasks", "FILE", "--against", version.parent]
    if settings.get("student"):
        on = ["--agent", next(iter(settings.get("agent") or version.agents))]
    compare = command("eval", team_file, *on, store=store)
    note(f"Check it on tasks that it has not seen: {compare}")


app = for_each_trainer(
    _train, "Train a team into a new version. For a trainer's flags: mapl-flow train ALGO --help"
)
