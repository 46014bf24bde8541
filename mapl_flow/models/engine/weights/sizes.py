"""How much memory a model takes, worked out from its config."""

from dataclasses import dataclass
from typing import Any


def widest_lane(device: str, prompt_tokens: float, answer_tokens: float) -> int:
    """Rows that share a stored prompt. Each multiplies the others' masked columns too, which a CPU feels."""
    if device != "cpu" or prompt_tokens >= 3 * answer_tokens:
        return 8
    return 4 if prompt_tokens >= answer_tokens / 2 else 2


def cache_budget(device: str, spare_bytes: float) -> int:
    """For the keys and values of a batch. Those of earlier prompts may take half as much again.

    `spare_bytes` is the device's memory less the weights. What is free would make batches vary by chance.
    """
    return max(int(spare_bytes / (3 if device == "cuda" else 8)), 0)


def packed_bytes(device: str, weight_bytes: float, device_bytes: float) -> float:
    """On a CPU, a model that is small beside the memory has its weights a second time, in a faster layout."""
    return weight_bytes if device == "cpu" and weight_bytes <= device_bytes / 8 else 0


def logit_rows(device: str) -> int:
    """Tokens whose logits are held at once."""
    return 128 if device == "cpu" else 1024


def usual_budget(device: str) -> int:
    """Tokens in a micro-batch."""
    return 1024 if device == "cpu" else 4096


def packed_budget(device: str, token_bytes: float, spare_bytes: float) -> int:
    """On the tuned path. With a small model's usual packs, a large GPU waits for its kernels."""
    usual = usual_budget(device)
    return 2 * usual if device == "cuda" and 2 * usual * token_bytes <= spare_bytes / 2 else usual


@dataclass(frozen=True)
class Shape:
    """A decoder like Llama's. For another architecture it is a rough guide."""

    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    tied: bool

    @classmethod
    def of(cls, config: Any) -> "Shape":
        text = config.get_text_config()
        layers = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]

        def read(name: str, otherwise: int) -> int:
            """Where layers differ, as Gemma 4's do, it is the largest."""
            values = (getattr(layer, name, None) for layer in layers)
            return max((value for value in values if isinstance(value, int)), default=otherwise)

        width, heads = read("hidden_size", 1), read("num_attention_heads", 1)
        return cls(
            layers=read("num_hidden_layers", 1),
            width=width,
            inner=read("intermediate_size", 4 * width),
            heads=heads,
            key_heads=read("num_key_value_heads", heads),
            head_size=read("head_dim", width // heads),
            vocabulary=read("vocab_size", 1),
            tied=bool(getattr(text, "tie_word_embeddings", False)),
        )

    @property
    def _linears(self) -> list[tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        return [(self.width, other) for other in (queries, keys, keys, queries, *[self.inner] * 3)]

    @property
    def linear_parameters(self) -> int:
        return self.layers * sum(a * b for a, b in self._linears)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width * (1 if self.tied else 2)

    def adapter_parameters(self, rank: int) -> int:
        return self.layers * rank * sum(a + b for a, b in self._linears)

    def cache_bytes(self, itemsize: int) -> int:
        """Of one token's keys and values."""
        return 2 * self.layers * self.key_heads * self.head_size * itemsize

    def activation_bytes(self, itemsize: int) -> int:
        """What the backward pass keeps of one token. Norms and attention are counted in float32."""
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        own = (2 * self.width + queries + 4 * self.inner) * itemsize
        return self.layers * (own + 4 * (2 * self.width + 3 * queries + 5 * keys))
