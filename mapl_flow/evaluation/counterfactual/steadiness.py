"""Whether a run still replays as it did when a job began. If not, its replays have changed each other."""

import re
from collections.abc import Mapping, Sequence

from mapl_flow.core.records import Run
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.evaluation.verdicts import REMEMBERS

# A random choice, or a request that fails now and then, comes out as before in one of these.
_TRIES = 10
_CLOCK = re.compile(r"\d+(?:[-:/]\d+)+[\d.]*|\d{9}[\d.]*")
_UNSTEADY = "Run {} no longer replays as it did when this job began. {} " + REMEMBERS + "."


def unsteady(
    replayer: Replayer, runs: Sequence[Run], first: Mapping[str, Run], concurrency: int
) -> dict[str, str]:
    """By their ids, why some of the runs are not. `first` has the rehearsals that the job began with."""
    found: dict[str, str] = {}
    for _ in range(_TRIES):
        if not runs:
            break
        rehearsals = zip(runs, replayer.rehearse(runs, concurrency), strict=True)
        changes = {run.id: _change(replayer, run, first[run.id], again) for run, again in rehearsals}
        found = {run: found.get(run, change) for run, change in changes.items() if change}
        runs = [run for run in runs if run.id in found]
    return {run: _UNSTEADY.format(run[:8], change.rstrip(".") + ".") for run, change in found.items()}


def _change(replayer: Replayer, logged: Run, first: Run, again: Run) -> str | None:
    if reason := replayer.why_unrepeatable(logged, again):
        return next(iter(again.drift), again.error or reason)
    old, then, now = (_CLOCK.sub("", one.output) for one in (logged, first, again))
    # An output that was never as logged varies by itself, as by a random id.
    return again.drift[0] if again.drift and (old == then or not first.drift) and now != then else None
