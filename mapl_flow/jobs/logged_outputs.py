"""Logged runs with the answer that their team names. A bare graph is recorded with no team to ask."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Run, Status
from mapl_flow.data.feedback.logs import in_pages
from mapl_flow.runtime.recording.ends import Where, with_output
from mapl_flow.store import Store

logger = logging.getLogger(__name__)


def with_outputs(runs: Sequence[Run], where: Where, store: Store) -> list[Run]:
    """A run that ended without that answer has failed, as the team's own would. The store is not changed."""
    read: dict[str, Run] = {}
    # Only a job gives a run a seed, and a job has its team.
    recorded = {run.id: run for run in runs if where and run.status == "ok" and run.seed is None}
    for ids in in_pages(recorded):
        for whole in store.by_id(ids).values():
            run = recorded[whole.id]
            try:
                read[run.id] = replace(run, output=with_output(whole, where).output)
            except InputError as error:
                status: Status = "failed" if "end" in (whole.start or ()) else "cancelled"
                read[run.id] = replace(run, status=status, error=str(error), output="")
    if lost := [run for run in read.values() if run.status != "ok"]:
        logger.warning("%d of %d runs lack the team's output. %s", len(lost), len(runs), lost[0].error)
    return [read.get(run.id, run) for run in runs]
