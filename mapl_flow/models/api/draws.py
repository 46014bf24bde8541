"""Plain draws on an inference server: which calls are such, and the tokens that it reports of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from mapl_flow.core.records import Message
from mapl_flow.runtime.replies import Reply

RETURN_IDS = "return_token_ids"
# A key of a call's settings: its log-probabilities are a server's, which may be at temperature 1.
SERVED = "served"
# For each of these, vLLM would otherwise apply the model's own generation config, which the engine does not.
NEUTRAL = {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
NEUTRAL_EXTRAS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}

# The settings that leave each token's probability to the model, the temperature, top-p and top-k.
_FREE = frozenset(
    "temperature top_p top_k max_tokens max_completion_tokens stop seed chat_template_kwargs tools "  # noqa: SIM905
    "tool_choice parallel_tool_calls user metadata stream_options stream_usage".split()
)
# vLLM writes this for a token that could not be drawn.
_IMPOSSIBLE = -9999.0
_ROUNDING = 1e-3


def is_unconstrained(messages: Sequence[Message], settings: Mapping[str, Any]) -> bool:
    """Whether the server would write by the model alone, from a prompt that the engine can score.

    It holds a forced, single or strict tool call to a grammar, as it does a `response_format`.
    """
    parts = (part for one in messages if isinstance(one.get("content"), list) for part in one["content"])
    return (
        all(key in _FREE or value == NEUTRAL.get(key) for key, value in settings.items())
        and settings.get("tool_choice") in (None, "auto", "none")
        and settings.get("parallel_tool_calls") is not False
        and not any(tool.get("function", tool).get("strict") for tool in settings.get("tools") or ())
        and all(isinstance(part, str) or part.get("type") == "text" for part in parts)
    )


def is_whole_distribution(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("temperature") and settings.get("top_p", 1) == 1 and not settings.get("top_k"))


def asks_for_tokens(settings: Mapping[str, Any]) -> bool:
    return bool((settings.get("extra_body") or {}).get(RETURN_IDS))


@dataclass
class Drawn:
    """The tokens of a whole response, or of a stream's chunks."""

    prompt: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add(self, part: Any) -> None:
        """What cannot be read is left out, and `given_to` then finds that the counts differ."""
        with suppress(TypeError, LookupError):
            self.prompt += _field(part, "prompt_token_ids") or ()
            choice = part.choices[0]
            self.ids += _field(_field(choice, "provider_specific_fields") or choice, "token_ids") or ()
            self.logprobs += [_field(one, "logprob") for one in _field(_field(choice, "logprobs"), "content")]

    def given_to(self, reply: Reply) -> Reply:
        """A server that was started to report logits has numbers above 0."""
        counts = ((self.prompt, reply.input_tokens), (self.ids, reply.output_tokens))
        is_whole = all(ids and count in (None, len(ids)) for ids, count in counts)
        if not (is_whole and all(type(one) is int and 0 <= one < 2**31 for one in self.prompt + self.ids)):
            return reply
        are_logprobs = len(self.logprobs) == len(self.ids) and all(
            isinstance(one, int | float) and _IMPOSSIBLE < one <= _ROUNDING for one in self.logprobs
        )
        logprobs = tuple(map(float, self.logprobs)) if are_logprobs else None
        return replace(
            reply, prompt_ids=tuple(self.prompt), completion_ids=tuple(self.ids), logprobs=logprobs
        )


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
