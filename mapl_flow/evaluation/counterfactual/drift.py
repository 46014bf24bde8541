"""Where a replay differs from its log although no change leads there."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mapl_flow.core.lineage import descendants, text_of
from mapl_flow.core.records import Call, Run
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.runtime.prompt_comparer import Comparer
from mapl_flow.runtime.recording.places import site_of


@dataclass
class Matching:
    """How a replay's calls have been set against those of the `logged` run so far."""

    logged: Run
    changes: Changes
    comparer: Comparer
    # The ids of the logged calls that have been taken.
    used: set[str] = field(default_factory=set)
    # Each new model call that the log answered, with the logged one.
    answered: list[tuple[Call, Call]] = field(default_factory=list)
    # By the id of each new call that was drawn afresh: whether that was asked for.
    fresh: dict[str, bool] = field(default_factory=dict)

    def at(self, address: str) -> Call | None:
        return next((call for call in self.logged.calls if call.address == address), None)

    def can_answer(self, logged: Call) -> bool:
        """A call that was cut short will do only if its node gave up on it, and went on."""
        if logged.status == "cancelled":
            return self.logged.status == "ok" or (bool(logged.raw) and self.logged.status != "cancelled")
        return logged.status != "blocked"

    def alike(self, tool: Call) -> list[Call]:
        """The logged calls of this tool with the same arguments."""
        forms = list(self.comparer.forms(tool))
        return [c for c in self.logged.calls if c.tool == tool.tool and self.comparer.logged(c) in forms]


def drift(run: Run, matching: Matching) -> tuple[str, ...]:
    found = [*_other_questions(run, matching), *_other_models(matching)]
    if not found and not matching.changes:
        unmade = (c for c in matching.logged.calls if c.id not in matching.used and matching.can_answer(c))
        if first := next((call for call in unmade if not _was_within_another(call, matching)), None):
            found.append(f"{_place(first)} was not called again.")
    return tuple(found)


def _other_questions(run: Run, matching: Matching) -> Iterator[str]:
    replaced = {call.id for call in run.calls if call.answered_by == "replacement"}
    asked_for = replaced | {call for call, resampled in matching.fresh.items() if resampled}
    unlogged = {c.id for c in run.calls if c.tool and not c.answered_by and not matching.alike(c)}
    differing = (matching.fresh.keys() | unlogged) - asked_for
    unexplained = differing - descendants(run.calls, asked_for | differing)
    # Parents miss a short answer that is read from another branch.
    old_answers = [c.output for c in matching.logged.calls if c.output and matching.changes.touch(c)]
    for call in (call for call in run.calls if call.id in unexplained):
        logged = matching.at(call.address)
        if not logged or logged.kind != call.kind:
            yield f"{_place(call)} is not in the logged run."
        elif not matching.can_answer(logged):
            yield f"{_place(call)} had not ended in the logged run."
        elif not any(answer in text_of(logged.messages) for answer in old_answers):
            yield f"{_place(call)}: {matching.comparer.difference(logged, call)}."


def _other_models(matching: Matching) -> Iterator[str]:
    for call, logged in matching.answered:
        if call.model != logged.model and not logged.answered_by:
            yield f'{_place(call)}: its model was "{logged.model}" and is now "{call.model}".'


def _was_within_another(inner: Call, matching: Matching) -> bool:
    """As when one chat model wraps another, and the log answered for the outer one."""
    return any(
        (outer.output, site_of(outer.address)) == (inner.output, site_of(inner.address))
        and 0 <= (inner.started_at - outer.started_at).total_seconds() <= outer.latency
        for _, outer in matching.answered
    )


def _place(call: Call) -> str:
    return f"{call.address} ({call.agent})"
