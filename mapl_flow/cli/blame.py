"""`blame`."""

from typing import Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import logged, options
from mapl_flow.cli.printing import clip, interval, say, say_json, table, terminal_width
from mapl_flow.core.answers import answer_text
from mapl_flow.core.tally import counted


def blame(
    team_file: options.TeamFile,
    job: options.Job,
    choice: logged.RunChoice,
    expert: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="A stronger model that answers in each agent's place. By default the agent tries again.",
        ),
    ] = None,
    samples: Annotated[
        int, Option(metavar="N", min=1, help="Replays of each change. More are made where they are in doubt.")
    ] = 3,
    threshold: Annotated[float | None, Option(metavar="X", help="A run is bad below this reward.")] = None,
    team_name: options.OfTeam = None,
    origin: Annotated[str, Option(metavar="KIND", help="live, or eval.")] = "live",
    redact: options.Redact = None,
    normalize: options.Normalize = None,
) -> None:
    """Find the agent at fault in bad runs. They are replayed with other answers."""
    team = options.base_team(team_file)
    # Without a reward, only a run with a rating or a failure can be bad, and those may be one in many.
    runs = choice.read(
        job.opened, options.team_name(team_name) or team.name, origin, marked=not (job.reward or team.reward)
    )
    with job.capped("What was paid for is kept. Repeat the command to go on."):
        result = mapl_flow.blame(
            team,
            runs,
            reward=job.reward,
            expert=expert,
            samples=samples,
            threshold=threshold,
            confirm=choice.confirm,
            seed=job.seed,
            concurrency=job.concurrency,
            **options.functions(redact=redact, normalize=normalize),
        )
    if job.json:
        say_json(result)
    elif not result.runs:
        say(f"No bad run among {len(runs):,}. To count more as bad, give a --threshold.")
    else:
        _show_agents(result, len(runs), expert, judged=not (job.reward or team.reward))
        _show_examples(result, {run.id: run for run in runs})


def _show_agents(result: "mapl_flow.Blame", given: int, expert: str | None, *, judged: bool) -> None:
    source = f"from {expert}" if expert else "from the agents themselves"
    say(f"{counted(len(result.runs), 'bad run')} of {given:,}, replayed with other answers {source}.\n")
    rows = [("agent", "blamed", "share", "95% interval", "headroom", "95% interval")]
    for name, own in result.agents.items():
        shares = (str(own.blamed), f"{own.share:.0%}", f"{own.ci95[0]:.0%} to {own.ci95[1]:.0%}")
        rows.append((name, *shares, f"{own.headroom:+.3f}", interval(own.headroom_ci95, "+")))
    table(rows)
    unit = (
        "how much more often a replay wins than loses with the judge"
        if judged
        else "the reward that a bad run gains"
    )
    say(f"\nHeadroom is {unit} when that agent answers again.")
    if missed := len(result.unexplained):
        way_on = "" if expert else " An agent that always errs cannot mend its own run: give an --expert."
        say(f"Unexplained: {counted(missed, 'run')}, which no change surely mends.{way_on}")
    scorer, agreement = "judge" if judged else "reward", result.agreement
    if agreement and agreement.correlation is not None:
        say(
            f"The {scorer} agrees with people's ratings by {agreement.correlation:+.2f} "
            f"({interval(agreement.ci95, '+')}, on {counted(agreement.n, 'run')}). "
            "Chance is 0, and full agreement 1."
        )
    elif judged:
        say("The judge is unchecked. To see how far it agrees with people, rate some good runs too.")


def _show_examples(result: "mapl_flow.Blame", runs: dict[str, "mapl_flow.Run"]) -> None:
    width = terminal_width() - 14
    for name, own in result.agents.items():
        for run_id in own.examples:
            run, finding = runs[run_id], result.runs[run_id]
            call = next(call for call in run.calls if call.id == finding.call)
            texts = answer_text(call) or call.error or "", finding.repair or ""
            said, better = _from_where_they_part(*texts, width)
            say(f"\n{name} in run {run_id[:8]}, call {call.address} (gain {finding.gain:+.2f})")
            rows = {"task": run.input, "said": said, "would work": better}
            table([("", label, clip(text, width)) for label, text in rows.items() if text or label == "said"])


def _from_where_they_part(one: str, other: str, width: int) -> tuple[str, str]:
    """Long answers may differ only past the end of a line."""
    same = next(
        (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
    start = same - width // 3
    return (f"...{one[start:]}", f"...{other[start:]}") if same > width * 2 // 3 else (one, other)
