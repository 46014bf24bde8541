"""Finding the feedback that somebody wants to take back."""

from collections.abc import Sequence

from mapl_flow.core.errors import InputError
from mapl_flow.core.holding import giver_of, last_words
from mapl_flow.core.records import Correction, Label, Preference, Run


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

    there = last_words(labels)
    found = [
        one
        for one in there
        if is_about(one)
        and source in (None, one.source)
        and (one.name == name or (name and one.giver == name))
    ]
    # A name alone is first of all the giver who has nothing but that name.
    found = [one for one in found if not one.giver] or found
    if len(found) == 1:
        return found[0]
    listed = "; ".join(map(described, (found or there)[:10]))
    if found:
        raise InputError(
            f"Several {kind}s of run {run.id[:8]} fit. Name its giver's id, call or run: {listed}."
        )
    has = f"It has those {listed}." if there else f"It has no {kind} at all."
    raise InputError(f"Run {run.id[:8]} has no such {kind} from {name or 'a giver with no name'}. {has}")
