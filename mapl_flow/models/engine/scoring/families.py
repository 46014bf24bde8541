"""Which of the engine's savings leave a model's results as its own code gives them."""

import sys
from typing import Any

# By the type of the text model. The tests hold each equal to the plain path.
ARCHITECTURES = frozenset(
    {
        *("llama", "mistral", "ministral", "ministral3", "mixtral", "smollm3"),
        *("qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text"),
        *("gemma", "gemma2", "gemma3_text", "gemma4_text"),
        *("glm4", "glm4_moe", "gpt_oss", "olmo2", "olmo3", "olmoe", "phi", "phi3"),
    }
)
# Other models whose cache can be copied for several rows, as the tests show. Mamba's cannot.
_SHARING = frozenset({"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen2_moe", "lfm2", "gpt_neox"})


def shares_prompts(config: Any) -> bool:
    """On the plain path."""
    return config.get_text_config().model_type in ARCHITECTURES | _SHARING


def fits(config: Any) -> bool:
    text = config.get_text_config()
    both_ways = getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision")
    return text.model_type in ARCHITECTURES and not both_ways


def longest_in_company(config: Any) -> int:
    """The most tokens of a sequence that may share a batch.

    Past a length, some rotary embeddings change for the whole batch, as those of Phi-4-mini do.
    """
    text = config.get_text_config()
    if text.model_type == "recurrent_gemma":
        # It reads the padding.
        return 0
    rope = getattr(text, "rope_parameters", None) or {}
    lengths = [
        one["original_max_position_embeddings"]
        if one["rope_type"] == "longrope"
        else text.max_position_embeddings
        for one in (rope, *rope.values())
        if isinstance(one, dict) and one.get("rope_type") in ("longrope", "dynamic")
    ]
    return int(min(lengths, default=sys.maxsize))
