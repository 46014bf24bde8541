"""Tiny random models of real architectures, with a byte-level tokenizer, saved as a hub would hold them."""

from importlib.util import find_spec
from pathlib import Path

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Real models' chat templates, of which TRL ships copies.
# The base install has no TRL, and its tests import this file too.
PUBLISHED = (trl := find_spec("trl")) and Path(trl.origin).parent / "chat_templates"
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_ALTERNATING = {**GROUPED, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {**GROUPED, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 9},
    "ministral": _ALTERNATING,
    "mixtral": {**_EXPERTS, "num_local_experts": 4},
    "smollm3": {**_ALTERNATING, "use_sliding_window": True, "no_rope_layer_interval": 2},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": GROUPED,
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 8},
    "gemma": {"num_key_value_heads": 1, "head_dim": 8},
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _ALTERNATING,
    "gemma4_text": {
        **_ALTERNATING,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "attention_k_eq_v": True,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 300,
        "final_logit_softcapping": 2.0,
    },
    "glm4": GROUPED,
    "glm4_moe": {**_EXPERTS, "n_routed_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": {**_EXPERTS, **_ALTERNATING, "num_local_experts": 4},
    "olmo2": {"num_key_value_heads": 2},
    "olmo3": _ALTERNATING,
    "olmoe": {"num_key_value_heads": 2, "num_experts_per_tok": 2, "num_experts": 4},
    "phi": {"num_key_value_heads": 2},
    "phi3": {"num_key_value_heads": 2, "sliding_window": 9},
    # It takes the plain path.
    "gpt_neox": {},
}
_SIGHT = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_SIGHT = {**_SIGHT, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
# Models that also see images: the settings of the text model, and of the one that sees.
SEEING = {
    "gemma3": (_ALTERNATING, {**_SIGHT, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 256}),
    "mistral3": (
        {**GROUPED, "model_type": "ministral3"},
        {
            **_SIGHT,
            "model_type": "pixtral",
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 28,
        },
    ),
    "qwen3_vl": ({**GROUPED, **_QWEN_ROPE}, {**_QWEN_SIGHT, "deepstack_visual_indexes": [0]}),
    "qwen3_5": (
        {
            **GROUPED,
            **_LINEAR,
            "linear_num_value_heads": 2,
            "layer_types": ["linear_attention", "full_attention"],
        },
        _QWEN_SIGHT,
    ),
}
# Those on the tuned path.
TUNED = sorted({*ARCHITECTURES, *SEEING} - {"gpt_neox", "qwen3_5"})


def published_template(name):
    return (PUBLISHED / f"{name}.jinja").read_text()


def save_tiny_model(
    folder, architecture="llama", template=CHATML, dtype="float32", letters=None, **overrides
):
    """The pad token is the stop token, as in SmolLM2. With `letters`, it knows no others, and learns fast."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        PreTrainedTokenizerFast,
    )

    merges = [] if letters else [("t", "h"), ("th", "e"), ("a", "n")]
    pieces = [*(letters or sorted(pre_tokenizers.ByteLevel.alphabet())), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)

    stop = tokenizer.eos_token_id
    text, vision = SEEING.get(architecture) or (ARCHITECTURES.get(architecture, {}), None)
    settings = {**SHAPE, "max_position_embeddings": 2048, **text, **overrides}
    settings |= {"vocab_size": len(tokenizer), "initializer_range": 0.2, "bos_token_id": None}
    settings |= {"eos_token_id": stop, "pad_token_id": stop}
    settings = {"text_config": settings, "vision_config": vision} if vision else settings
    config = AutoConfig.for_model(architecture, tie_word_embeddings=False, **settings)
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if vision else AutoModelForCausalLM
    auto.from_config(config).to(getattr(torch, dtype)).save_pretrained(folder)
    return f"local/{folder}"
