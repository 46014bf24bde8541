"""Which feedback holds. It depends on who gave it and when, and never on the order in which it arrived."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from mapl_flow.core.answers import corrections_by_call
from mapl_flow.core.records import THUMB, Correction, Feedback, Label, Preference, Run, now, voter
from mapl_flow.core.sources import latest_from

L = TypeVar("L", bound=Label)
# A person's rating is outvoted if more people, or as many and a later one, take another side.
# A model's correction is stale once the reason to think its answer bad is gone.
State = Literal["holds", "replaced", "outvoted", "stale"]


def slot(label: Label) -> Hashable:
    """Who speaks, and of what. Among one run's labels, a later one in a slot replaces the earlier ones."""
    return label.giver or label.name, _subject(label)


def _subject(label: Label) -> Hashable:
    if isinstance(label, Preference):
        about: Hashable = frozenset((label.winner, label.loser))
    else:
        about = label.call if isinstance(label, Correction) else label.agent
    return type(label).__name__, label.source, about


def standing(labels: Sequence[L]) -> list[L]:
    """One run's labels, or any preferences, oldest first and without what was taken back."""
    ordered = sorted(labels, key=lambda label: label.created_at)
    if not any(label.withdrawn for label in ordered):
        return ordered
    gone = {slot(label): place for place, label in enumerate(ordered) if label.withdrawn}
    return [label for place, label in enumerate(ordered) if place > gone.get(slot(label), -1)]


def last_words(labels: Iterable[L]) -> list[L]:
    """Of standing labels, each voter's last on each point."""
    return list({(voter(label), _subject(label)): label for label in labels}.values())


def states(run: Run, preferences: Sequence[Preference]) -> list[tuple[Label, State]]:
    """Each label of a run, whose ratings have their scales, and whether it is what trainers go by."""
    labels: list[Label] = [*run.feedback, *preferences, *run.corrections]
    last, corrections = {slot(label): label for label in labels}, corrections_by_call(run)

    def state(label: Label) -> State:
        if last[slot(label)] is not label or (
            isinstance(label, Correction) and corrections[label.call] is not label
        ):
            return "replaced"
        if isinstance(label, Feedback) and label.source == "person":
            decider = latest_from(run, "person", label.agent)
            return "outvoted" if decider and decider.side() != label.side() else "holds"
        if isinstance(label, Preference):
            counted = (one for one in last_words(preferences) if voter(one) == voter(label))
            is_kept = any((one.winner, one.loser) == (label.winner, label.loser) for one in counted)
            return "holds" if is_kept else "outvoted"
        return "holds"

    return [(label, state(label)) for label in labels]


def rating_words(given: Feedback) -> str:
    """What a reward means on its scale, such as "good" or "bad, on 1 to 5". Empty if it has no scale."""
    if given.value is None or not given.scale:
        return ""
    side = ("neither good nor bad", "good", "bad")[given.side()]
    is_thumb = given.scale == THUMB and given.value in THUMB
    return side if is_thumb else f"{side}, on {given.scale[0]:g} to {given.scale[1]:g}"


def withdrawal(label: Label) -> Label:
    """What takes back all that is in the label's slot. Another machine's clock may have been ahead."""
    at = max(now(), label.created_at)
    if isinstance(label, Feedback):
        return Feedback(
            None, label.source, label.name, label.agent, created_at=at, giver=label.giver, withdrawn=True
        )
    if isinstance(label, Correction):
        return replace(label, text="", tool_calls=(), created_at=at, withdrawn=True)
    return replace(label, comment=None, created_at=at, withdrawn=True)


def giver_of(label: Label) -> str:
    """Who gave it, in words. The id is what tells two people with one name apart."""
    named = label.name or f"a {label.source}"
    return f"{named} ({label.giver})" if label.giver else named
