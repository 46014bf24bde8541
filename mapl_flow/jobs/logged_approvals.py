"""An evaluation or a rollout of a logged task: a person's answer holds for the question that they saw."""

from collections.abc import Mapping
from typing import Any

from mapl_flow.core.records import Run
from mapl_flow.core.redaction import Cleaner
from mapl_flow.jobs.logged_starts import Start
from mapl_flow.runtime.recording.places import node_of
from mapl_flow.runtime.state_codec import Decoder, as_json


class LoggedApprovals:
    """Each answer is given once. What it lets the run do is held back as anything else is."""

    def __init__(self, start: Start, decode: Decoder) -> None:
        self._left: list[tuple[Any, Any]] = []
        self._breakpoints = 0
        for resume in start.get("resumes", ()):
            command, waiting = decode(resume["input"]), resume["waiting"]
            # What a person wrote into the state holds only for the state that they saw.
            is_edit = "checkpoint" in resume or (command and (command.update or command.goto))
            if is_edit or resume["after"] != "interrupted":
                break
            self._breakpoints += not waiting
            if command and "values" in resume:
                given = command.resume
                is_by_id = isinstance(given, dict) and given and given.keys() <= waiting.keys()
                by_id = given if is_by_id else dict.fromkeys(waiting, given)
                self._left += [(_question(resume, own), answer) for own, answer in by_id.items()]

    def answers(self, run: Run) -> dict[str, Any] | None:
        """By the ids of its interrupts, and empty at a breakpoint. None if the run must wait."""
        if not (pause := (run.start or {}).get("pause")):
            return None
        if not pause["waiting"]:
            self._breakpoints -= 1
            return {} if self._breakpoints >= 0 else None
        clean = {**pause, "values": Cleaner().of(run.team).named(pause["values"])}
        found = {}
        for own in pause["waiting"]:
            forms = [_question(pause, own), _question(clean, own)]
            if (at := next((at for at, one in enumerate(self._left) if one[0] in forms), None)) is not None:
                found[own] = self._left.pop(at)[1]
        return found or None


def _question(pause: Mapping[str, Any], interrupt: str) -> Any:
    return node_of(pause["waiting"][interrupt]), _without_ids(as_json(pause["values"][interrupt]))


def _without_ids(value: Any) -> Any:
    """A provider makes up each tool call's."""
    if isinstance(value, dict):
        ids = ("tool_call_id", "id") if "args" in value else ("tool_call_id",)
        return {key: _without_ids(item) for key, item in value.items() if key not in ids}
    return [*map(_without_ids, value)] if isinstance(value, list) else value
