"""The memory that a training step takes, before any weight is loaded.

benchmarks/peers/memory.py measures it.
"""

from dataclasses import dataclass

from mapl_flow.models.engine.weights.sizes import (
    Shape,
    cache_budget,
    logit_rows,
    packed_budget,
    packed_bytes,
    usual_budget,
    widest_lane,
)

# Python with torch and LangGraph on a CPU, and the CUDA context on a GPU.
_PROCESS_BYTES = 0.8e9
# NF4 with its scales.
_FOUR_BIT_BYTES = 0.52
# A weight, its gradient and AdamW's two moments, in float32.
_TRAINED_BYTES = 16


@dataclass(frozen=True)
class Load:
    """What a step asks of one model. `sampled` counts sequences, and is 0 in a training from logs."""

    shape: Shape
    itemsize: int
    prompt_tokens: int
    answer_tokens: int
    learners: int
    samples: int
    sampled: int
    rank: int | None  # None trains every weight.
    four_bit: bool = False
    micro_batch_tokens: int | None = None


@dataclass(frozen=True)
class Need:
    """In bytes: what stays, and what comes on top of it while the model works.

    With only `least`, layers are computed again and fewer sequences are sampled at once.
    """

    held: float
    usual: float
    least: float


def need(load: Load, device: str, device_bytes: float) -> Need:
    shape = load.shape
    linear = shape.linear_parameters * (_FOUR_BIT_BYTES if load.four_bit else load.itemsize)
    weights = linear + shape.embedding_parameters * load.itemsize
    if load.rank:
        trained = load.learners * shape.adapter_parameters(load.rank) * _TRAINED_BYTES
    else:
        # The agent at work also has a copy at the model's precision, and a gradient of that.
        whole = shape.linear_parameters + shape.embedding_parameters
        trained = whole * (load.learners * _TRAINED_BYTES + 2 * load.itemsize)
    sampling, least_sampling = _sampling(load, device, device_bytes - weights)
    update, least_update = _update(load, device, device_bytes - weights)
    packed = packed_bytes(device, weights, device_bytes) if load.rank and not load.four_bit else 0
    return Need(
        weights + packed + trained,
        _PROCESS_BYTES + max(sampling, update),
        _PROCESS_BYTES + max(least_sampling, least_update),
    )


def _sampling(load: Load, device: str, spare_bytes: float) -> tuple[float, float]:
    if not load.sampled:
        return 0, 0
    width = min(load.samples, widest_lane(device, load.prompt_tokens, load.answer_tokens))
    column = load.shape.cache_bytes(4 if device == "cpu" else load.itemsize)
    lane = column * (load.prompt_tokens + width * load.answer_tokens)
    budget = cache_budget(device, spare_bytes)
    lanes = max(min(load.sampled / width, budget // lane), 1)
    earlier = min(
        load.sampled / width * load.prompt_tokens * load.shape.cache_bytes(load.itemsize), budget / 2
    )
    prefill = load.prompt_tokens * load.shape.activation_bytes(load.itemsize) / load.shape.layers
    own = lane + width * load.shape.vocabulary * 16
    return lanes * own + earlier + prefill, own + earlier + prefill


def _update(load: Load, device: str, spare_bytes: float) -> tuple[float, float]:
    shape, token = load.shape, load.shape.activation_bytes(load.itemsize)
    usual = packed_budget(device, token, spare_bytes) if load.rank else usual_budget(device)
    budget = load.micro_batch_tokens or usual
    sequence = load.prompt_tokens + load.answer_tokens
    answers = load.samples * load.answer_tokens
    packed = load.prompt_tokens + min(answers, budget // 2)
    tokens = max(min(budget, budget // 2 + answers), sequence, packed)
    whole = tokens * token
    logits = shape.vocabulary * 12 * (logit_rows(device) if load.rank else tokens)
    # Each layer's input, and one layer's activations with their gradients.
    recomputed = tokens * shape.layers * shape.width * load.itemsize + 2 * whole / shape.layers
    return whole + logits, min(whole, recomputed) + logits
