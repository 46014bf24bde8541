"""What a call took, in tokens and dollars."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

from mapl_flow.core.records import Call

_TIER = re.compile(r"_above_(\d+)k_tokens$")


def cost_of(call: Call) -> float | None:
    """Other libraries' chat models report tokens and no cost."""
    if call.cost is None and call.model and call.input_tokens is not None and not call.completion_ids:
        return list_price(call.model, call.input_tokens, call.output_tokens or 0, _usage_in(call))
    return call.cost


def _usage_in(call: Call) -> Any:
    """A LangChain message or a provider's reply says which tokens were cached."""
    raw = call.raw or {}
    bodies = [*raw.values(), *(raw["result"][:1] if isinstance(raw.get("result"), list) else ())]
    found = (one.get("usage_metadata") or one.get("usage") for one in bodies if isinstance(one, Mapping))
    return next(filter(None, found), None)


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.{1 - math.floor(math.log10(cost))}f}"


def tokens_of(call: Call) -> int | None:
    return None if call.input_tokens is None else call.input_tokens + (call.output_tokens or 0)


@cache
def quiet_litellm() -> Any:
    # Left alone, importing litellm fetches a price list and reads any .env file.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    # litellm leaves this behind when a call is cancelled while it is being prepared.
    warnings.filterwarnings("ignore", r"coroutine '[\w.]*completion\w*' was never awaited", RuntimeWarning)
    warnings.filterwarnings(
        "ignore", r"Items? .* on TypedDict class '(ChatCompletion|_\w*CachedContent)\w*' ", UserWarning
    )
    # It dumps a reply of the wrong types before it refuses it.
    warnings.filterwarnings("ignore", r"(?s)Pydantic serializer warnings.*field_name=", UserWarning)
    return litellm


def list_price(model: str, input_tokens: int, output_tokens: int, usage: Any = None) -> float | None:
    """From the price list that ships with litellm. None for a model that is not on it.

    `usage` is LangChain's, OpenAI's or Anthropic's, and tells which of the input tokens were cached.
    """
    listed, (provider, _, name) = quiet_litellm().model_cost, model.partition("/")
    # The list leaves out some providers' prefixes, as in "gpt-4o" for "openai/gpt-4o".
    is_its_own = listed.get(name, {}).get("litellm_provider") == provider
    prices = listed.get(model) or (listed[name] if is_its_own else {})
    if "input_cost_per_token" not in prices:
        return None
    # A long prompt makes all of a call's tokens dearer.
    tiers = ((int(one[1]), one[0]) for one in map(_TIER.search, prices) if one)
    _, tier = max((one for one in tiers if input_tokens > 1000 * one[0]), default=(0, ""))

    def rate(key: str, otherwise: float) -> float:
        return float(prices.get(key + tier) or prices.get(key) or otherwise)

    plain, (read, written, for_long) = rate("input_cost_per_token", 0), _cached(usage)
    writing = rate("cache_creation_input_token_cost", plain)
    return (
        max(input_tokens - read - written, 0) * plain
        + read * rate("cache_read_input_token_cost", plain)
        + (written - for_long) * writing
        + for_long * rate("cache_creation_input_token_cost_above_1hr", writing)
        + output_tokens * rate("output_cost_per_token", 0)
    )


def _cached(usage: Any) -> tuple[int, int, int]:
    """The tokens read from a cache, those written to it, and of those, the ones kept for an hour."""
    top = usage if isinstance(usage, Mapping) else {}
    parts = [top, *(one for one in top.values() if isinstance(one, Mapping))]

    def count(*ends: str) -> int:
        found = (n for part in parts for key, n in part.items() if key.endswith(ends) and type(n) is int)
        return max([0, *found])

    for_long = count("ephemeral_1h_input_tokens")
    written = count("cache_creation", "cache_creation_input_tokens", "cache_write_tokens")
    read = count("cache_read", "cache_read_input_tokens", "cached_tokens", "prompt_cache_hit_tokens")
    return read, max(written, for_long + count("ephemeral_5m_input_tokens")), for_long
