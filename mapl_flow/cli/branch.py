"""`branch`."""

from typing import Annotated

from typer import Option

from mapl_flow.cli import logged, options
from mapl_flow.cli.printing import note, say, say_json
from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.tally import counted


def branch(
    team_file: options.TeamFile,
    job: options.Job,
    choice: logged.RunChoice,
    agent: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Whose answer to draw again. By default each local agent's, in turn."),
    ] = None,
    samples: Annotated[int, Option(metavar="G", min=1, help="Branches of each run, for each agent.")] = 1,
    origin: Annotated[str, Option(metavar="KIND", help="live, or imported.")] = "live",
    redact: options.Redact = None,
    normalize: options.Normalize = None,
) -> None:
    """Make preference pairs of logged runs. Each is replayed with one answer drawn again, and scored."""
    from mapl_flow.evaluation.counterfactual import branching
    from mapl_flow.evaluation.counterfactual.replaying import Replayer
    from mapl_flow.teams.team import with_reward

    declared = options.base_team(team_file)
    team = with_reward(declared, job.reward)
    runs = choice.read(job.opened, team.name, origin, other_team="A team's name must match its runs'.")
    with job.capped("Finished branches and pairs are stored. Repeat the command to go on."):
        result = branching.branch(
            Replayer(team, job.opened, **options.functions(redact=redact, normalize=normalize)),
            team,
            runs,
            agents=agent or (),
            samples=samples,
            seed=job.seed,
            concurrency=job.concurrency,
            confirm=choice.confirm,
        )
    if job.json:
        say_json(vars(result) | {"skipped": result.skipped.total(), "reasons": dict(result.skipped)})
    else:
        known = f", beside {result.known:,} from before" * bool(result.known)
        say(f"Stored {counted(result.preferences, 'pair')} from {counted(result.runs, 'run')}{known}.")
        if result.preferences:
            say(f"  The new answer is the better one in {result.improved:,} of them.")
        for reason, count in result.skipped.most_common():
            say(f"  {count:,} gave no pair: {reason}.")
    if not result.preferences + result.known:
        raise MaplFlowError("No branch gave a pair. Try more with --samples, or another agent or reward.")
    if not job.json:
        own = ["--reward", job.reward] if job.reward and declared.reward else []
        note(f"Learn from them: {job.command('train', 'madpo', team_file, *own)}")
