"""`branch`."""

from typing import Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import logged, options
from mapl_flow.cli.printing import command, note, say, say_json
from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import BASE, CONCURRENCY
from mapl_flow.core.tally import counted


def branch(
    team_file: options.TeamFile,
    run_ids: logged.RunIds = None,
    agent: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Whose answer to draw again. By default each local agent's, in turn."),
    ] = None,
    samples: Annotated[int, Option(metavar="G", min=1, help="Branches of each run, for each agent.")] = 1,
    reward: options.RewardName = None,
    limit: logged.Newest = logged.NEWEST,
    version: options.OfVersion = None,
    origin: Annotated[str, Option(metavar="KIND", help="live, or imported.")] = "live",
    tag: options.Tag = None,
    redact: options.Redact = None,
    normalize: options.Normalize = None,
    yes: logged.Yes = False,
    seed: options.Seed = None,
    concurrency: options.Concurrency = CONCURRENCY,
    max_calls: options.MaxCalls = None,
    max_cost: options.MaxCost = None,
    ray: options.Ray = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    """Make preference pairs of logged runs. Each is replayed with one answer drawn again, and scored."""
    from mapl_flow.evaluation.counterfactual import branching
    from mapl_flow.evaluation.counterfactual.replaying import Replayer
    from mapl_flow.teams.team import with_reward

    opened, declared = mapl_flow.Store(store), mapl_flow.load_team(team_file, version=BASE)
    team = with_reward(declared, reward)
    rename = "A team's name must match its runs'."
    runs = logged.chosen_runs(
        opened, run_ids, limit, other_team=rename, team=team.name, version=version, origin=origin, tag=tag
    )
    with options.capped(
        max_calls, max_cost, "Finished branches and pairs are stored. Repeat the command to go on."
    ):
        result = branching.branch(
            Replayer(team, opened, **options.functions(redact=redact, normalize=normalize)),
            team,
            runs,
            agents=agent or (),
            samples=samples,
            seed=seed,
            concurrency=concurrency,
            confirm=logged.asking_first(yes),
        )
    if json:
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
    if not json:
        own = ["--reward", reward] if reward and declared.reward else []
        note(f"Learn from them: {command('train', 'madpo', team_file, *own, store=store)}")
