"""`score`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from mapl_flow.cli import logged, options
from mapl_flow.cli.printing import interval, number, say, say_json
from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.tally import counted
from mapl_flow.rewards import REWARDS_AT_ONCE

if TYPE_CHECKING:
    from mapl_flow.core.stats import Interval
    from mapl_flow.jobs.agreement import PreferenceAgreement, RatingAgreement
    from mapl_flow.jobs.scoring import Scoring


def score(
    team_file: options.TeamFile,
    job: options.Capped,
    choice: logged.RunChoice,
    team_name: options.OfTeam = None,
    origin: Annotated[
        str, Option(metavar="KIND", help="live, imported, eval, rollout or counterfactual.")
    ] = "live",
    again: Annotated[
        bool, Option("--again", help="Also score the runs that this reward has scored.")
    ] = False,
    concurrency: Annotated[
        int, Option(metavar="N", min=1, help="Runs being scored at once.")
    ] = REWARDS_AT_ONCE,
) -> None:
    """Apply a reward or a judge to stored runs. It also says how well that agrees with people."""
    from mapl_flow.jobs.scoring import score_runs
    from mapl_flow.teams.team import with_reward

    team = with_reward(options.base_team(team_file), job.reward)
    runs = choice.read(job.opened, options.team_name(team_name) or team.name, origin)
    way_on = f"The scores so far are stored. Repeat the command{' without --again' * again} to go on."
    with job.capped(way_on):
        result = score_runs(
            team, runs, job.opened, concurrency=concurrency, again=again, confirm=choice.confirm
        )
    if job.json:
        say_json(result)
    else:
        _show(result)
    if result.mean is None:
        raise MaplFlowError("No run could be scored.")


def _show(result: "Scoring") -> None:
    others = {"scored before": result.reused, "with no value": result.missing, "unfinished": result.skipped}
    counts = [f"{result.scored:,} scored now", *(f"{n:,} {what}" for what, n in others.items() if n)]
    say(f"Runs: {', '.join(counts)}. Mean of {result.reward}: {number(result.mean)}")
    if result.reused:
        say(
            "A stored score is what the reward gave then. If a service that it asks has changed, add --again."
        )
    if result.mean is None:
        return
    say()
    if not result.preferences.n and not result.ratings.n:
        say("People have given no feedback on these runs, so agreement with them cannot be measured.")
        say("Give some with: mapl-flow feedback RUN --reward X, or --better-than RUN")
        return
    _show_preferences(result.preferences)
    _show_ratings(result.ratings)


def _show_preferences(own: "PreferenceAgreement") -> None:
    from mapl_flow.jobs.agreement import ENOUGH_PAIRS

    if not own.n:
        say("People's preferences: there are none among these runs.")
        return
    counts = f"agreed on {own.agreed}, disagreed on {own.disagreed}, tied on {own.ties}"
    missing = f", no verdict on {own.missing}" * bool(own.missing)
    say(f"People's preferences: {counts}{missing}.")
    if own.ci95:
        low, high = own.ci95
        say(f"  Agreement without ties: {own.share:.0%} (95% interval {low:.0%} to {high:.0%}).")
    lacking = f"{ENOUGH_PAIRS} pairs that the reward tells apart, of as many tasks"
    say(f"  {_conclusion(own.ci95 if own.enough else None, 0.5, lacking)}")


def _show_ratings(own: "RatingAgreement") -> None:
    from mapl_flow.jobs.agreement import ENOUGH_PAIRS

    if not own.n:
        say("People's ratings: there are none among the scored runs.")
        return
    say(f"People's ratings: {counted(own.n, 'run')}{', all rated alike' * (own.n > 1 and not own.ci95)}.")
    if own.ci95:
        ends = interval(own.ci95, "+")
        say(f"  Rank correlation (Somers' D): {own.correlation:+.3f} (95% interval {ends}).")
    lacking = f"{2 * ENOUGH_PAIRS} rated tasks, {ENOUGH_PAIRS} of them without the most common rating"
    say(f"  {_conclusion(own.ci95 if own.enough else None, 0, lacking)}")


def _conclusion(ci95: "Interval | None", chance: float, lacking: str) -> str:
    if not ci95:
        return f"That is too little feedback to tell. It takes at least {lacking}."
    if ci95[0] > chance:
        return "That is better than chance."
    return "That is worse than chance." if ci95[1] < chance else "That cannot be told apart from chance."
