"""`train ALGO`."""

from typing import Annotated, Any

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.one_version import from_parent, say_differences
from mapl_flow.cli.printing import note, say, say_json, table
from mapl_flow.cli.trainer_commands import for_each_trainer
from mapl_flow.core.tally import counted


def _train(
    algorithm: str,
    settings: dict[str, Any],
    team_file: options.TeamFile,
    job: options.Capped,
    *,
    tasks: options.TaskFile = None,
    choice: options.TaskChoice,
    start: options.Start = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last training's checkpoint.")] = False,
    hook: Annotated[
        list[str] | None, Option(metavar="NAME", help="A hook's name or file.py:Class. Can be repeated.")
    ] = None,
    ray: options.Ray = None,
) -> None:
    from mapl_flow.teams.hooks import load_hook
    from mapl_flow.training.trainer import can_resume

    team = mapl_flow.load_team(team_file, version=start, store=job.opened)

    def way_on() -> str:
        log = job.opened.trainings
        if any(can_resume(log.folder(record)) for record in list(log.unfinished(team.name, algorithm))[:1]):
            return "No version was made yet. Repeat the command with --resume to go on."
        return "That was too early for a checkpoint. Repeat the command with a higher cap."

    with job.capped(way_on):
        version = mapl_flow.train(
            algorithm,
            team,
            tasks=choice.read(tasks, team.name, job.opened),
            store=job.opened,
            reward=job.reward,
            hooks=[load_hook(target, team_file) for target in hook or ()],
            resume=resume,
            **settings,
        )
    folders = {name: str(artifact.path) for name, artifact in version.artifacts.items()}
    changes = from_parent(version, job.opened)
    if job.json:
        facts = {key: getattr(version, key) for key in ("team", "parent", "steps")}
        say_json({"version": version.name, **facts, "artifacts": folders, "changes": changes})
        return
    work = f"{counted(version.steps, 'step')} on {counted(len(version.runs), 'run')}"
    say(f"Trained {version.team} {version} from {version.parent}: {work}.")
    table([(f"  {name}", folder) for name, folder in folders.items()])
    say_differences(changes)
    on = ["--tasks", "FILE", "--against", version.parent]
    if settings.get("student"):
        on = ["--agent", next(iter(settings.get("agent") or version.agents))]
    compare = job.command("eval", team_file, *on)
    note(f"Check it on tasks that it has not seen: {compare}")


app = for_each_trainer(
    _train, "Train a team into a new version. For a trainer's flags: mapl-flow train ALGO --help"
)
