"""What a gate can learn from a run: each layer's answers, their scores, and the draws between layers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from mapl_flow import Call, Run
from mapl_graphs.gate import Gate
from mapl_graphs.layouts import GATE, Layers

_LAYER = re.compile(r"[^#]* \(layer (\d+)\)#")


@dataclass(frozen=True)
class Lessons:
    """A row for each run. All but the first and the last two have the shape (runs, layers, agents, ...)."""

    tasks: Tensor
    slots: Tensor
    scores: Tensor  # NaN where there is none
    offered: Tensor
    drawn: Tensor
    log_logged: Tensor  # the sum of ln P(S) over the run's draws
    advantages: Tensor

    @classmethod
    def joined(cls, rows: Sequence[Self]) -> Self:
        return cls(*(torch.stack([getattr(row, one.name) for row in rows]) for one in fields(cls)))

    def __getitem__(self, rows: Sequence[int]) -> Self:
        return type(self)(*(getattr(self, one.name)[list(rows)] for one in fields(self)))

    @property
    def scored(self) -> Tensor:
        """The layers that have answers to rank."""
        return (~self.scores.isnan()).sum(dim=-1) > 1


def answers_by_layer(run: Run, layout: Layers) -> list[dict[str, str]]:
    """A run of moa has the same layers."""
    last: dict[tuple[int, str], Call] = {}
    for call in run.calls:
        if call.kind == "model" and call.agent in layout.proposers and call.status != "abandoned":
            later = _LAYER.match(call.address)
            last[int(later[1]) if later else 1, call.agent] = call
    return [
        {agent: call.output for (at, agent), call in last.items() if at == layer and call.status == "ok"}
        for layer in range(1, layout.count)
    ]


def explored_draws(run: Run, layout: Layers) -> list[Call]:
    """The gate's draws, if any set could have come of each, and if they fit the team as it is."""
    draws = [call for call in run.calls if (call.kind, call.agent, call.status) == ("choice", GATE, "ok")]
    fit = all(
        all(call.settings["probabilities"])
        and set(call.settings["options"]) <= set(layout.proposers)
        and call.settings.get("layer", math.inf) < layout.count
        for call in draws
    )
    return draws if fit else []


def lesson_of(run: Run, gate: Gate, layout: Layers, scores: Sequence[Mapping[str, float]]) -> Lessons:
    """One row, without the dimension of runs. Its advantage is left at 0."""
    shape = (layout.count - 1, len(gate.agents))
    known = torch.full(shape, torch.nan)
    for layer, own in enumerate(scores):
        known[layer] = torch.tensor([own.get(agent, math.nan) for agent in gate.agents])
    offered, drawn = torch.zeros(2, *shape, dtype=torch.bool)
    draws = explored_draws(run, layout)
    for call in draws:
        for mask, names in ((offered, call.settings["options"]), (drawn, call.output.split(", "))):
            mask[call.settings["layer"] - 1] = torch.tensor([agent in names for agent in gate.agents])
    logged = torch.tensor(sum((math.log(call.settings["probability"]) for call in draws), 0.0))
    read = gate.read(run.task, answers_by_layer(run, layout), shape[0])
    return Lessons(*read, known, offered, drawn, logged, torch.zeros(()))
