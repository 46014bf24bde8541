"""The settings that the loop reads."""

from typing import Any

from pydantic import Field, model_validator

from mapl_flow.training.trainer import Trainer, share_work
from mapl_trainers.loop import processes

STEPS = 20


class Schedule(Trainer):
    """The settings of every trainer that runs on the loop."""

    steps: int | None = Field(default=None, ge=1)
    """How many batches to train on. By default 20, or two passes over logged runs if that is fewer."""
    batch_size: int = Field(default=4, ge=1)
    """Tasks in a step."""
    learning_rate: float = Field(default=5e-4, gt=0)
    """AdamW's learning rate."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Each agent's gradient is clipped to this norm."""
    checkpoint_every: int = Field(default=5, ge=1)
    """Steps between checkpoints. One is also written when a training is stopped."""
    patience: int = Field(default=5, ge=1)
    """Give up if this many steps at the start have nothing to learn from, or this many in a row fail."""
    reward_source: str | None = None
    """Whose logged rewards to use: person, or a reward's name.
    By default, whichever makes the most runs usable.
    """


class LoopSettings(Schedule):
    """The settings of every trainer of agents' weights."""

    samples: int = Field(default=6, ge=2)
    """Runs of each task, when --tasks is given."""
    lora_rank: int = Field(default=16, ge=1)
    """The rank of a new adapter."""
    lora_alpha: float = Field(default=32, gt=0)
    """A new adapter is scaled by alpha / rank."""
    full: bool = False
    """Train every weight of each agent, and no adapter. The learning rate is then 2e-5 by default."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward pass: by default 1,024 on a CPU and 4,096 or 8,192 on a GPU.
    It changes the memory that is needed, and not the gradient.
    """

    @model_validator(mode="before")
    @classmethod
    def _gentler_for_full(cls, given: Any) -> Any:
        return {"learning_rate": 2e-5, **given} if isinstance(given, dict) and given.get("full") else given


@share_work.register
def _(_trainer: LoopSettings) -> None:
    processes.take_part()
