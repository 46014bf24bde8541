"""Which of a model's corrections still hold. Each is only as good as the reason to think the answer bad."""

from collections.abc import Sequence
from dataclasses import replace

from mapl_flow.core.holding import State, states
from mapl_flow.core.records import Correction, Feedback, Finding, Label, Preference, Run
from mapl_flow.core.scales import place_on_scale
from mapl_flow.core.sources import latest_from
from mapl_flow.store.findings import is_repair

# The name, before its hash, of what scores blame's replays when there are only thumbs.
BY_THUMBS = "preferred-in-both-orders"


def without_stale_corrections(run: Run, reward: str | None = None) -> Run:
    """For a run whose ratings have their scales. `reward` is the name of the team's, if that is known."""
    if has_stale_finding(run, reward):
        run = replace(run, blame=None, corrections=tuple(c for c in run.corrections if not is_repair(c)))

    def holds(one: Correction) -> bool:
        rating = latest_from(run, "person", one.agent) or latest_from(run, "person")
        return one.source == "person" or not (rating and rating.side() > 0)

    return replace(run, corrections=tuple(filter(holds, run.corrections))) if run.corrections else run


def label_states(run: Run, preferences: Sequence[Preference]) -> list[tuple[Label, State]]:
    """As `states`, with the corrections marked that no longer count."""
    kept = without_stale_corrections(run).corrections
    stale = [one for one in run.corrections if one not in kept]
    found = states(run, preferences)
    return [(one, "stale" if state == "holds" and one in stale else state) for one, state in found]


def has_stale_finding(run: Run, reward: str | None = None) -> bool:
    """Whether the reward that blame went by has been edited since, or people have taken their word back."""
    if not run.blame:
        return False
    name = run.blame.reward.partition("@")[0]
    if run.status == "ok" and not any(one.source == "person" for one in run.corrections):
        ratings = [own for one in run.ratings if (own := latest_from(run, "person", one.agent))]
        if all(_clears(one, run.blame) for one in ratings) and (ratings or name == BY_THUMBS):
            return True
    if name == BY_THUMBS:
        return False
    since = (one.name for one in run.feedback if one.created_at >= run.blame.created_at)
    used = (run.blame.reward, *since, reward)
    return [one for one in used if one and one.partition("@")[0] == name][-1] != run.blame.reward


def _clears(rating: Feedback, found: Finding) -> bool:
    """Blame's threshold may have counted an earlier rating as bad, though it is above the middle."""
    return rating.side() > 0 and (rating.created_at > found.created_at or place_on_scale(rating) == 1)
