"""What the engine is asked to do, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from mapl_flow.models.engine.weights.lora import AgentWeights


@dataclass(frozen=True)
class Request:
    """One completion to sample. Its randomness comes from `seed` alone, whatever shares its batch."""

    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float = 1.0
    seed: int = 0
    adapter: "AgentWeights | None" = None
    top_p: float | None = None
    top_k: int | None = None
    stop_when: Callable[[Sequence[int]], bool] | None = None
    # From the tokens so far, the only ones that may come next.
    allowed: Callable[[Sequence[int]], Sequence[int]] | None = None
    # Given the tokens so far after each one but the last, on the engine's thread.
    on_token: Callable[[Sequence[int]], None] | None = None


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, with the stop token if one was drawn."""

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class Example:
    """A completion to score under its prompt."""

    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    temperature: float = 1.0
    # For a completion that was constrained: the tokens that each of its own was drawn from.
    allowed: tuple[tuple[int, ...], ...] = ()
