"""The terms of MMoA's loss, as pure functions of a gate's logits."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mapl_flow.runtime.choose import subset_probability
from mapl_graphs.layouts import GATE_EXPLORES


def score_loss(logits: Tensor, scores: Tensor) -> Tensor:
    """The mean of `sum_i g_i (1 - score_i)` over rows. g is among the agents whose score is not NaN."""
    weights = logits.masked_fill(scores.isnan(), -torch.inf).softmax(dim=-1)
    return (weights * (1 - scores.nan_to_num())).sum(dim=-1).mean()


def log_set_probabilities(logits: Tensor, offered: Tensor, drawn: Tensor) -> Tensor:
    """`ln P(S)` of each row's draw while exploring. The masks have the logits' shape (draws, agents)."""
    weights = logits.double().masked_fill(~offered, -torch.inf).softmax(dim=-1)
    chances = (1 - GATE_EXPLORES) * weights + GATE_EXPLORES / offered.sum(dim=-1, keepdim=True)
    found, sizes = chances.new_zeros(len(chances)), drawn.sum(dim=-1)
    for size in sizes.unique().tolist():
        members = chances[sizes == size][drawn[sizes == size]].view(-1, size)
        found[sizes == size] = subset_probability(members.unbind(dim=-1)).log()
    return found.float()


def reward_loss(log_now: Tensor, log_logged: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """`-(R - b) w sum_t ln P(S_t)`, from each run's sums. The clipped ratio w carries no gradient."""
    return -(advantages * clipped_ratios(log_now, log_logged, clip) * log_now).mean()


def clipped_ratios(log_now: Tensor, log_logged: Tensor, clip: float) -> Tensor:
    return (log_now.detach() - log_logged).exp().clamp(max=clip)


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(dim=-1) * logits.log_softmax(dim=-1)).sum(dim=-1).mean()


def imbalance(logits: Tensor) -> Tensor:
    """`n sum_i f_i P_i`: 1 if the load is even, and n if one agent has it all."""
    agents = logits.shape[-1]
    top = one_hot(logits.argmax(dim=-1), agents).float().mean(dim=0)
    return agents * (top * logits.softmax(dim=-1).mean(dim=0)).sum()
