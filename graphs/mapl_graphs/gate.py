"""MMoA's gate: from a task and the answers of the layers so far, a weight for each agent."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mapl_flow.core.records import Task
from mapl_graphs.encoders import encoder_for

HIDDEN = 128
# An answer's embedding is projected to this width. Beside it stand a 1, for having run, and its length.
_SLOT, _MARKS = 32, 2
_SETTINGS, _WEIGHTS = "gate.json", "gate.safetensors"

# Each layer's answers, by agent.
History = Sequence[Mapping[str, str]]


class Gate(nn.Module):
    """It starts with equal weights. Without `memory` it is linear in the latest layer."""

    centre: Tensor
    scale: Tensor

    def __init__(self, agents: Sequence[str], encoder: str, width: int, *, memory: bool) -> None:
        super().__init__()
        self.agents, self.encoder, self.width, self.memory = tuple(agents), encoder, width, memory
        # Of tasks' embeddings, and of answers'.
        self.register_buffer("centre", torch.zeros(2, width))
        self.register_buffer("scale", torch.ones(2))
        self.slot = nn.Linear(width, _SLOT, bias=False)
        joined = width + len(agents) * (_SLOT + _MARKS)
        self.lstm = nn.LSTM(joined, HIDDEN, batch_first=True) if memory else None
        self.out = nn.Linear(HIDDEN if memory else joined, len(agents))
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def prepare(self) -> None:
        encoder_for(self.encoder)

    def read(self, task: Task, history: History, layers: int) -> tuple[Tensor, Tensor]:
        """The task's embedding, and slots of shape (layers, agents, width + 2) that are 0 where none ran."""
        encode = encoder_for(self.encoder)
        slots = np.zeros((layers, len(self.agents), self.width + _MARKS), np.float32)
        for layer, answers in zip(slots, history, strict=False):
            for name, text in answers.items():
                layer[self.agents.index(name)] = np.append(encode(text), [1, math.log1p(len(text)) - 5])
        return torch.tensor(encode(task.input)), torch.from_numpy(slots)

    def standardize(self, tasks: Tensor, slots: Tensor) -> None:
        """A team's texts can be so alike that what they share would drown how they differ."""
        for i, rows in enumerate([tasks, slots[slots[..., self.width] > 0][:, : self.width]]):
            self.centre[i] = rows.mean(dim=0)
            self.scale[i] = (rows - self.centre[i]).square().sum(dim=1).mean().sqrt().clamp(min=0.05)

    def forward(self, tasks: Tensor, slots: Tensor) -> Tensor:
        """Logits of shape (runs, layers, agents), for batches of what `read` gives."""
        answers, marks = slots.split([self.width, _MARKS], dim=-1)
        said = self.slot((answers - self.centre[1]) / self.scale[1]) * marks[..., :1]
        asked = ((tasks - self.centre[0]) / self.scale[0])[:, None].expand(-1, slots.shape[1], -1)
        z = torch.cat([asked, torch.cat([said, marks], dim=-1).flatten(2)], dim=-1)
        logits: Tensor = self.out(z if self.lstm is None else self.lstm(z)[0])
        return logits

    @torch.no_grad()
    def logits_after(self, task: Task, history: History) -> dict[str, float]:
        asked, slots = self.read(task, history, len(history))
        return dict(zip(self.agents, self(asked[None], slots[None])[0, -1].tolist(), strict=True))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        kept = {key: getattr(self, key) for key in ("agents", "encoder", "width", "memory")}
        (folder / _SETTINGS).write_text(json.dumps({"format": 1, **kept}, indent=1), encoding="utf-8")
        save_file(self.state_dict(), folder / _WEIGHTS)

    @classmethod
    def load(cls, folder: Path, kept: Mapping[str, Any]) -> Self:
        gate = cls(kept["agents"], kept["encoder"], kept["width"], memory=kept["memory"])
        gate.load_state_dict(load_file(folder / _WEIGHTS))
        return gate
