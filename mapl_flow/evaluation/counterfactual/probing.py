"""Finding, at no cost, the runs that do not repeat. Their agents would be blamed for whatever has changed."""

import logging
from collections.abc import Sequence

from mapl_flow.core.records import Run
from mapl_flow.core.tally import why_unfinished
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer, explain_drift
from mapl_flow.jobs.job import run_job
from mapl_flow.runtime.prompt_comparer import Comparer

logger = logging.getLogger(__name__)


def unrepeatable(replayer: Replayer, runs: Sequence[Run], concurrency: int) -> dict[str, str]:
    """By its id, why each such run cannot be given credit."""
    ended = [run for run in runs if run.status == "ok"]
    reasons = {
        r.id: f"Run {r.id[:8]} did not end well. {why_unfinished(r)}" for r in runs if r.status != "ok"
    }
    # A version that cannot be loaded is refused before any node has run.
    for run in ended:
        replayer.team_for(run)
    comparer, varying = Comparer(replayer.redact, replayer.normalize), []
    attempts = (replayer.attempt(run, Changes(), budget=0, scored=False) for run in ended)
    for run, again in zip(ended, run_job(attempts, None, concurrency=concurrency), strict=True):
        if again.drift and again.drift == comparer.outputs(run, again):
            # Such as a time in the state. Both sides of a credit are replays, so it still holds.
            varying.append(explain_drift(run, again))
        elif again.drift and again.status in ("ok", "blocked"):
            reasons[run.id] = explain_drift(run, again)
        elif again.status != "ok":
            reasons[run.id] = f"Run {run.id[:8]} cannot be replayed. {why_unfinished(again)}"
    if varying:
        logger.warning(
            "%d runs give another output when replayed, which is what is scored. %s", len(varying), varying[0]
        )
    return reasons
