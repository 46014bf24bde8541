"""Saves a model of Qwen3's shape with random weights and a made-up vocabulary, to give as --model."""

import argparse

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config
from workload import WORDS

from mapl_flow.models.engine.weights.loading import no_progress_bars, pick_device

# Layers, width, the inner width, heads, and whether the output layer is the embedding.
SHAPES = {
    "tiny": (2, 64, 128, 8, True),
    "qwen3-0.6b": (28, 1024, 3072, 16, True),
    "qwen3-1.7b": (28, 2048, 6144, 16, True),
    "qwen3-4b": (36, 2560, 9728, 32, True),
    "qwen3-8b": (36, 4096, 12288, 32, False),
}
_VOCABULARY = 151_936


def config_of(shape: str, layers: int | None = None) -> Qwen3Config:
    depth, width, inner, heads, tied = SHAPES[shape]
    return Qwen3Config(
        vocab_size=_VOCABULARY,
        num_hidden_layers=layers or depth,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        tie_word_embeddings=tied,
        eos_token_id=0,
    )


def save(shape: str, folder: str, layers: int | None = None) -> None:
    words = ["<end>", "<pad>", "<unknown>", "user", "assistant", *WORDS, *map(str, range(_VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words[:_VOCABULARY])}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}assistant "
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with pick_device(), no_progress_bars():
        AutoModelForCausalLM.from_config(config_of(shape, layers), dtype=torch.bfloat16).save_pretrained(
            folder
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    save(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
