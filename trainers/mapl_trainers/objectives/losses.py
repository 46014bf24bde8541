"""Losses and advantages that several algorithms share, as pure functions of tensors."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def group_advantages(rewards: Tensor, *, normalize: bool = False) -> Tensor:
    """Each of a task's G rewards less the mean of the others, optionally over their standard deviation.

    magrpo.py spells this out, as its paper's own formula. A test holds the two to the same values.
    """
    # The mean of equal floats need not equal them, and the residue would pass for a signal.
    if (rewards == rewards[0]).all():
        return torch.zeros_like(rewards)
    advantages = len(rewards) / (len(rewards) - 1) * (rewards - rewards.mean())
    return advantages / rewards.std() if normalize else advantages


def clipped_policy_loss(logprobs: Tensor, sampled_logprobs: Tensor, advantage: float, clip: float) -> Tensor:
    """One completion's loss, summed over its tokens. At a ratio of 1 it ascends `advantage * lp`."""
    ratio = (logprobs - sampled_logprobs).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).sum()


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """`u - ln u - 1` with `u = p_ref / p`, summed over tokens."""
    log_u = reference_logprobs - logprobs
    return (log_u.exp() - log_u - 1).sum()


def bradley_terry_loss(winners: Tensor, losers: Tensor) -> Tensor:
    """A reward model's loss, for its values of each pair's winner and loser."""
    return -logsigmoid(winners - losers).mean()
