"""What a call took, in tokens and dollars."""

import math
import os
import warnings
from functools import cache
from typing import Any

from mapl_flow.core.records import Call


def cost_of(call: Call) -> float | None:
    """Other libraries' chat models report tokens and no cost."""
    if call.cost is None and call.model and call.input_tokens is not None and not call.completion_ids:
        return list_price(call.model, call.input_tokens, call.output_tokens or 0)
    return call.cost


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
        "ignore", r"Item '\w+' on TypedDict class 'ChatCompletion\w+' is using", UserWarning
    )
    # It dumps a reply of the wrong types before it refuses it.
    warnings.filterwarnings("ignore", r"(?s)Pydantic serializer warnings.*field_name=", UserWarning)
    return litellm


def list_price(model: str, input_tokens: int, output_tokens: int) -> float | None:
    """From the price list that ships with litellm. None for a model that is not on it."""
    listed, (provider, _, name) = quiet_litellm().model_cost, model.partition("/")
    # The list leaves out some providers' prefixes, as in "gpt-4o" for "openai/gpt-4o".
    is_its_own = listed.get(name, {}).get("litellm_provider") == provider
    prices = listed.get(model) or (listed[name] if is_its_own else {})
    if "input_cost_per_token" not in prices:
        return None
    return float(
        input_tokens * prices["input_cost_per_token"] + output_tokens * prices.get("output_cost_per_token", 0)
    )
