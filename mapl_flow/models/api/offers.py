"""What a call offers a provider, and does without if the provider refuses it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mapl_flow.core.messages import PROVIDER_BLOCKS, REASONING, without
from mapl_flow.models.api.endpoint import Endpoint

# A setting that names those other settings which nobody asked for.
IF_TAKEN = "mapl_flow_if_taken"

_refused: defaultdict[tuple[str, str | None, str], set[str]] = defaultdict(set)


class Offers:
    """Some providers fail a tool loop that lacks its earlier reasoning, and others fail one that has it."""

    def __init__(self, endpoint: Endpoint, arguments: Mapping[str, Any]) -> None:
        # A model may refuse a temperature only while it thinks.
        effort = repr([arguments.get(key) for key in ("thinking", "reasoning_effort")])
        self._arguments, self._known = arguments, _refused[endpoint.model, endpoint.api_base, effort]
        messages = arguments["messages"]
        # The refusal for which reasoning was taken back on a guess. Its lack may bring on another.
        self._guessed_at: Exception | None = None
        self._reasoning = {key for one in messages for key in REASONING if key in one}
        self._left_out, self._named = {IF_TAKEN, PROVIDER_BLOCKS, *self._known}, set[str]()
        # Without tools, no provider needs it, and some would charge for it.
        if not (arguments.get("tools") or any(one.get("tool_calls") for one in messages)):
            self._left_out |= self._reasoning

    def arguments(self) -> dict[str, Any]:
        dropped = {IF_TAKEN, *self._left_out.intersection(self._arguments.get(IF_TAKEN, ()))}
        kept = {key: value for key, value in self._arguments.items() if key not in dropped}
        return kept | {"messages": without(self._left_out, kept["messages"])}

    def withdraw(self, error: Exception) -> bool:
        """Whether something has been taken back that may have caused this error."""
        if not _is_refusal(error):
            return False
        offered = self._reasoning.union(self._arguments.get(IF_TAKEN, ())) - self._left_out
        named = {key for key in offered if key in str(error).lower()}
        # Another provider's signature is refused in other words.
        taken_back = named or offered & self._reasoning
        if taken_back and not named:
            self._guessed_at = error
        self._named |= named
        self._left_out |= taken_back
        return bool(taken_back)

    def cause_of(self, error: Exception) -> Exception:
        return self._guessed_at if self._guessed_at and _is_refusal(error) else error

    def remember(self) -> None:
        """The call has been answered, so what the provider refused by name is not offered to it again."""
        self._known |= self._named


def _is_refusal(error: Exception) -> bool:
    is_of_prompt = type(error).__name__ in ("ContextWindowExceededError", "ContentPolicyViolationError")
    return getattr(error, "status_code", None) in (400, 422) and not is_of_prompt
