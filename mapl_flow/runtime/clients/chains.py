"""A request of OpenAI's responses may send only its newest turn, and name the response before it."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from mapl_flow.core.answers import as_message
from mapl_flow.core.records import PARTIAL_PROMPTS, Call, Message
from mapl_flow.runtime.clients.forms import responses
from mapl_flow.runtime.clients.forms.form import Json
from mapl_flow.runtime.recording.recorder import Recorder

FORM = responses.NAME
# In the id of a reply that the provider never gave.
MADE_UP = "replayed"


class Chain:
    """The earlier turns, where the run has them. They are part of the prompt, so a change in them shows."""

    def __init__(self, request: Json, recorders: Sequence[Recorder], within: UUID | None) -> None:
        self._request, self._previous = request, request.get("previous_response_id")
        # A response's instructions do not pass on to the next.
        self._told = int(bool(request.get("instructions")))
        self.raw = {"told": 1} if self._told else {}
        self._turns: list[Message] = []
        for recorder in recorders if self._previous else ():
            if call := next(filter(self._is_previous, reversed(recorder.calls_around(within))), None):
                self._turns = [*call.messages[(call.raw or {}).get("told", 0) :], as_message(call)]

    @property
    def is_known(self) -> bool:
        return bool(self._turns)

    def _is_previous(self, call: Call) -> bool:
        body = (call.raw or {}).get(FORM)
        return isinstance(body, dict) and body.get("id") == self._previous

    def whole(self, messages: list[Message]) -> tuple[Message, ...]:
        stored = self._request.get("prompt")
        named = (
            [{"role": "system", "content": [{"type": "prompt", **stored}]}]
            if isinstance(stored, dict)
            else []
        )
        return (*named, *messages[: self._told], *self._turns, *messages[self._told :])

    def tag(self, calls: Mapping[Recorder, UUID]) -> None:
        """Nothing must be trained on a prompt of which only the provider has the rest."""
        if (self._previous and not self._turns) or any(map(self._request.get, ("conversation", "prompt"))):
            for recorder, own in calls.items():
                recorder.tag(own, PARTIAL_PROMPTS)

    def edits(self) -> dict[str, Any]:
        """The provider cannot go on from an answer that it did not give, so it is sent every turn."""
        if MADE_UP not in str(self._previous):
            return {}
        own = self._request.get("input") or []
        own = [{"role": "user", "content": own}] if isinstance(own, str) else own
        return {"previous_response_id": None, "input": [*responses.request_for(self._turns)["input"], *own]}
