"""The checks of feedback that need its run, and so are made when the later of the two arrives."""

from collections.abc import Sequence
from dataclasses import replace

from mapl_flow.core.answers import answers_in
from mapl_flow.core.corrections import correction_of
from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.records import Correction, Label, Preference, Run


def fitted_late(label: Label, runs: Sequence[Run]) -> Label:
    """A run may have grown while a correction waited. It is for an answer that was already there."""
    if isinstance(label, Correction) and not label.call:
        calls = tuple(call for call in runs[0].calls if call.started_at <= label.created_at)
        if answers_in(then := replace(runs[0], calls=calls), label.agent or None):
            return fitted(label, [then])
    return fitted(label, runs)


def fitted(label: Label, runs: Sequence[Run]) -> Label:
    """With whole ids. Until then, a correction's `call` and `agent` are as they were given, or empty."""
    run = runs[0]
    if isinstance(label, Preference):
        if run.id == runs[1].id:
            raise InputError(f"Run {label.winner} cannot be better than itself. Name two different runs.")
        if run.task.id != runs[1].task.id:
            raise InputError(
                f"Runs {label.winner} and {label.loser} answer different tasks, so they cannot be compared. "
                "Get several answers to one task with: mapl-flow run TEAM --samples 2"
            )
        return replace(label, winner=run.id, loser=runs[1].id)
    if isinstance(label, Correction):
        answer = {"content": label.text, "tool_calls": label.tool_calls}
        placed = correction_of(run, answer, agent=label.agent or None, call=label.call or None)
        return replace(label, call=placed.call, agent=placed.agent)
    agents = list(dict.fromkeys([*run.outputs, *(call.agent for call in run.calls)]))
    if label.agent not in (None, *agents):
        raise InputError(f'There is no agent "{label.agent}". {suggest(str(label.agent), agents)}')
    return label
