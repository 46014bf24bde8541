"""Logged runs with the answer that their team names now. Then, it may have named none or another."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Preference, Run, Status
from mapl_flow.data.feedback.logs import in_pages, in_preferences
from mapl_flow.rewards.basis import OtherAnswer, still_holds
from mapl_flow.runtime.recording.ends import NotLoggedError, Where, with_output
from mapl_flow.store import Store
from mapl_flow.store.earlier_runs import ends_of

logger = logging.getLogger(__name__)


def with_outputs(runs: Sequence[Run], where: Where, store: Store) -> list[Run]:
    """A run that ended without that answer has failed, as the team's own would. The store is not changed.

    One whose log lacks what the output reads is cancelled, so that nothing scores it.
    """
    read: dict[str, Run] = {}
    ended = {run.id: run for run in runs if where and run.status == "ok"}
    for ids in in_pages(ended):
        for own, stored, start in ends_of(store, ids):
            run = ended[own]
            try:
                if (output := with_output(replace(run, output=stored, _start=start), where).output) != stored:
                    read[own] = replace(run, output=OtherAnswer(output))
            except InputError as error:
                is_known = "end" in start and not isinstance(error, NotLoggedError)
                status: Status = "failed" if is_known else "cancelled"
                read[own] = replace(run, status=status, error=str(error), output="")
    if lost := [run for run in read.values() if run.status != "ok"]:
        logger.warning("%d of %d runs lack the team's output. %s", len(lost), len(runs), lost[0].error)
    return [read.get(run.id, run) for run in runs]


def outdated(verdicts: Sequence[Preference], where: Where, store: Store, at: datetime) -> list[Preference]:
    """Of the preferences that rewards gave, those that rest on other answers or files than there are now."""
    stored = store.by_id(in_preferences(verdicts), calls=False)
    runs = {run.id: run for run in with_outputs([*stored.values()], where, store)}
    return [one for one in verdicts if not still_holds(one, runs[one.winner], runs[one.loser], at)]
