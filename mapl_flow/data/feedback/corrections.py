"""Which of a model's corrections still hold. Each is only as good as the reason to think the answer bad."""

from dataclasses import replace

from mapl_flow.core.records import Correction, Run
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


def has_stale_finding(run: Run, reward: str | None) -> bool:
    """Whether the reward that blame went by has been edited since, or people have taken their word back."""
    if not run.blame:
        return False
    name = run.blame.reward.partition("@")[0]
    if name == BY_THUMBS:
        return run.status == "ok" and not (run.ratings or any(c.source == "person" for c in run.corrections))
    used = (run.blame.reward, *(one.name for one in run.feedback), reward)
    return [one for one in used if one and one.partition("@")[0] == name][-1] != run.blame.reward
