"""The work that every contestant is given: the same model, precision, prompts, adapters and lengths."""

import random
import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch

from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.weights.loading import from_pretrained, pick_device, pick_dtype

AGENTS = ("first", "second")
RANK, ALPHA, LEARNING_RATE = 16, 32, 1e-5
WORDS = ("the", "of", "to", "in", "on", "it", "is", "we", "red", "sun", "sea", "cat", "dog", "map", "day")
QUESTIONS = ("Why is the sea salty?", "How do bees make honey?", "What is a map for?", "Why do cats purr?")


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    # TRL's sequences in one forward pass.
    trl_batch: int = 1
    # Answers end by themselves, at `new_tokens` at the latest.
    natural: bool = False

    @property
    def episodes(self) -> int:
        return self.prompts * self.samples

    @property
    def dtype(self) -> torch.dtype:
        return pick_dtype(pick_device(), chat_format(LOCAL + self.model).config.dtype)

    def texts(self, agent: str) -> list[str]:
        """A user's message for each prompt. Only the chat template's opening is common to two of them."""
        chat, texts = chat_format(LOCAL + self.model), []
        for index in range(self.prompts):
            draw, text = random.Random(f"{agent} {index}"), str(index)
            end = f". Never mind those words. {draw.choice(QUESTIONS)}" if self.natural else ""
            while (missing := self.prompt_tokens - len(chat.encode_prompt([_asked(text + end)]))) > 0:
                text += "".join(f" {word}" for word in draw.choices(WORDS, k=max(missing // 4, 1)))
            texts.append(text + end)
        return texts

    def encoded(self, agent: str) -> list[tuple[int, ...]]:
        return [chat_format(LOCAL + self.model).encode_prompt([_asked(text)]) for text in self.texts(agent)]

    def rendered(self, agent: str) -> list[str]:
        """For a peer that is given plain text."""
        tokenizer, options = self.tokenizer(), {"add_generation_prompt": True, "tokenize": False}
        return [tokenizer.apply_chat_template([_asked(t)], **options) for t in self.texts(agent)]

    def tokenizer(self) -> Any:
        return from_pretrained("AutoTokenizer", self.model)

    def adapted_model(self) -> Any:
        from peft import LoraConfig, get_peft_model

        model = from_pretrained("AutoModelForCausalLM", self.model, dtype=self.dtype).to(pick_device())
        config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
        # Ours multiply at the model's precision too. In float32, the peers' adapters would be slower.
        return get_peft_model(model, config, autocast_adapter_dtype=False)


def _asked(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    if pick_device().type == "cuda":
        return torch.cuda.max_memory_reserved() / 1e9
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def reward_of(*texts: str) -> float:
    """It costs nothing, and almost never ties."""
    return sum(map(ord, "".join(texts))) % 97 / 97
