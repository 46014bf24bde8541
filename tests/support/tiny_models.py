"""Tiny random models of real architectures, with a byte-level tokenizer, saved as a hub would hold them."""

from importlib.util import find_spec
from pathlib import Path

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 9},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": GROUPED,
    "gemma": {"num_key_value_heads": 1, "head_dim": 8},
    "gemma3_text": {**GROUPED, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    # These two take the plain path.
    "gemma2": {**GROUPED, "sliding_window": 7},
    "gpt_neox": {},
}


def published_template(name):
    """A real model's chat template, from the copies that TRL ships."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def save_tiny_model(
    folder, architecture="llama", template=CHATML, dtype="float32", letters=None, **overrides
):
    """The pad token is the stop token, as in SmolLM2. With `letters`, it knows no others, and learns fast."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
    settings = {**SHAPE, "max_position_embeddings": 2048, **ARCHITECTURES[architecture], **overrides}
    config = AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer),
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=stop,
        pad_token_id=stop,
        tie_word_embeddings=False,
        **settings,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).to(getattr(torch, dtype)).save_pretrained(folder)
    return f"local/{folder}"
