"""Finding the feedback that somebody wants to take back, and withdrawing it."""

from collections.abc import Sequence

from sqlalchemy import Connection

from mapl_flow.core.errors import InputError
from mapl_flow.core.holding import giver_of, slot, withdrawal
from mapl_flow.core.records import Correction, Label, Preference, Run, voter
from mapl_flow.store import tables
from mapl_flow.store.label_rows import label_insert
from mapl_flow.store.ties import remove_tie


def label_meant(
    run: Run,
    kind: str,
    labels: Sequence[Label],
    *,
    name: str | None,
    source: str | None,
    agent: str | None,
    call: str | None,
    other: str | None,
) -> Label:
    """The one that these describe, among the run's labels of a kind. `name` may be a giver's id."""
    addresses = {one.id: one.address for one in run.calls}

    def is_about(label: Label) -> bool:
        if isinstance(label, Preference):
            return other in (None, label.winner, label.loser)
        if isinstance(label, Correction):
            named = call is None or call == addresses.get(label.call) or label.call.startswith(call)
            return named and agent in (None, label.agent)
        return agent == label.agent

    def described(label: Label) -> str:
        if isinstance(label, Preference):
            about = f"against run {(label.loser if label.winner == run.id else label.winner)[:8]}"
        elif isinstance(label, Correction):
            about = f"for call {label.call[:8]} of {label.agent}"
        else:
            about = f"for {label.agent or 'the team'}"
        return f"from {giver_of(label)} {about}"

    there = list({slot(label): label for label in labels}.values())
    found = [
        one
        for one in there
        if is_about(one)
        and source in (None, one.source)
        and (name in (one.name, one.giver) if name else voter(one) is None)
    ]
    # A name alone is first of all the giver who has nothing but that name.
    found = [one for one in found if name and not one.giver] or found
    if len(found) == 1:
        return found[0]
    listed = "; ".join(map(described, (found or there)[:10]))
    if found:
        raise InputError(
            f"Several {kind}s of run {run.id[:8]} fit. Name its giver's id, call or run: {listed}."
        )
    has = f"It has those {listed}." if there else f"It has no {kind} at all."
    raise InputError(f"Run {run.id[:8]} has no such {kind} from {name or 'a giver with no name'}. {has}")


def withdraw(connection: Connection, run: str, kind: str, label: Label) -> None:
    """A decision that was made on the Label page leaves its count and its undo too."""
    if not isinstance(label, Preference):
        connection.execute(label_insert(run, withdrawal(label)))
        return
    own, both = tables.offers.c, (label.winner, label.loser)
    if kind == "tie":
        remove_tie(connection, *both, label.name or "")
        decided = (own.verdict == "tie") & (own.name == label.name)
    else:
        connection.execute(label_insert(label.winner, withdrawal(label)))
        decided = own.verdict.in_(("left", "right")) & (own.giver == label.giver)
    connection.execute(tables.offers.delete().where(decided, own.left_run.in_(both), own.right_run.in_(both)))
