"""What a call took, in tokens and dollars."""

import math

from mapl_flow.records import Call


def cost_of(call: Call) -> float | None:
    """Other libraries' chat models report tokens and no cost."""
    from mapl_flow.providers import list_price

    if call.cost is None and call.model and call.input_tokens is not None and not call.completion_ids:
        return list_price(call.model, call.input_tokens, call.output_tokens or 0)
    return call.cost


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.{1 - math.floor(math.log10(cost))}f}"


def tokens_of(call: Call) -> int | None:
    return None if call.input_tokens is None else call.input_tokens + (call.output_tokens or 0)
