"""Where a replay differs from its log although no change leads there."""

from collections.abc import Iterator

from mapl_flow.core.call_marks import CLIENT, is_lookup
from mapl_flow.core.lineage import descendants, text_of
from mapl_flow.core.records import Call, Run
from mapl_flow.evaluation.counterfactual.matching import Matching
from mapl_flow.runtime.recording.places import site_of


def drift(run: Run, matching: Matching) -> tuple[str, ...]:
    found = [*_other_questions(run, matching), *_other_models(matching)]
    if not (found or _has_met_a_change(run, matching)):
        unmade = (c for c in matching.logged.calls if c.id not in matching.used and matching.can_answer(c))
        # An app may keep what it has looked up.
        missed = (call for call in unmade if not (is_lookup(call) or _was_within_another(call, matching)))
        if first := next(missed, None):
            found.append(f"{_place(first)} was not called again.")
    return tuple(found)


def _has_met_a_change(run: Run, matching: Matching) -> bool:
    """Until it does, a replay must go as its log did."""
    met = [*run.calls, *(call for call in matching.logged.calls if call.id in matching.used)]
    is_drawn = any(matching.fresh.values()) or any(call.answered_by == "replacement" for call in run.calls)
    return is_drawn or any(map(matching.changes.touch, met))


def _other_questions(run: Run, matching: Matching) -> Iterator[str]:
    replaced = {call.id for call in run.calls if call.answered_by == "replacement"}
    asked_for = replaced | {call for call, resampled in matching.fresh.items() if resampled}
    unlogged = {c.id for c in run.calls if c.tool and not c.answered_by and matching.lacks(c)}
    differing = (matching.fresh.keys() | unlogged) - asked_for
    unexplained = differing - descendants(run.calls, asked_for | differing)
    # Parents miss a short answer that is read from another branch.
    old_answers = [c.output for c in matching.logged.calls if c.output and matching.changes.touch(c)]
    for call in (call for call in run.calls if call.id in unexplained):
        logged = matching.at(call.address)
        if matching.is_unseen(call):
            yield (
                f"{_place(call)} calls {call.settings[CLIENT]} itself, and the logged run has no such call "
                "there. Release 0.1 did not record them."
            )
        elif not logged or logged.kind != call.kind:
            yield f"{_place(call)} is not in the logged run."
        elif not matching.can_answer(logged):
            yield f"{_place(call)} had not ended in the logged run."
        elif not any(answer in text_of(logged.messages) for answer in old_answers):
            yield f"{_place(call)}: {matching.comparer.difference(logged, matching.dates.restored(call))}."


def _other_models(matching: Matching) -> Iterator[str]:
    for call, logged in matching.answered:
        if not (logged.answered_by or _is_one_model(call.model or "", logged.model or "")):
            yield f'{_place(call)}: its model was "{logged.model}" and is now "{call.model}".'


def _is_one_model(one: str, other: str) -> bool:
    """A provider's own client leaves out the provider, which litellm's name starts with."""
    return f"/{one}".endswith(f"/{other}") or other.endswith(f"/{one}")


def _was_within_another(inner: Call, matching: Matching) -> bool:
    """As when one chat model wraps another, and the log answered for the outer one."""
    return any(
        (outer.output, site_of(outer.address)) == (inner.output, site_of(inner.address))
        and 0 <= (inner.started_at - outer.started_at).total_seconds() <= outer.latency
        for _, outer in matching.answered
    )


def _place(call: Call) -> str:
    return f"{call.address} ({call.agent})"
