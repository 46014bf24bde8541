"""Losses and advantages that several algorithms share, as pure functions of tensors."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

RATIO_CAP = 2.0


def group_advantages(rewards: Tensor, *, normalize: bool = False) -> Tensor:
    """Each of a task's G rewards less the mean of the others, optionally over their standard deviation.

    magrpo.py spells this out, as its paper's own formula. A test holds the two to the same values.
    """
    # The mean of equal floats need not equal them, and the residue would pass for a signal.
    if (rewards == rewards[0]).all():
        return torch.zeros_like(rewards)
    advantages = len(rewards) / (len(rewards) - 1) * (rewards - rewards.mean())
    # Nor must rewards that differ only by rounding.
    return advantages / rewards.std().clamp(min=1e-9) if normalize else advantages


def capped_ratio(logprobs: Tensor, sampled_logprobs: Tensor) -> Tensor:
    """Each token's weight if other weights or a server sampled it: `stopgrad(min(ratio, 2))`.

    A clip against the sampler would stop every token once it had gained its first 20%.
    """
    return (logprobs.detach() - sampled_logprobs).exp().clamp(max=RATIO_CAP)


def clipped_policy_loss(
    logprobs: Tensor, first_logprobs: Tensor, advantage: float | Tensor, clip: float
) -> Tensor:
    """One completion's loss, summed over its tokens. `first_logprobs` are from before its batch's updates.

    So in the first of those the ratio is 1, and it ascends `advantage * lp`.
    """
    ratio = (logprobs - first_logprobs).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).sum()


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """`u - ln u - 1` with `u = p_ref / p`, summed over tokens."""
    log_u = reference_logprobs - logprobs
    return (log_u.exp() - log_u - 1).sum()


def bradley_terry_loss(winners: Tensor, losers: Tensor) -> Tensor:
    """A reward model's loss, for its values of each pair's winner and loser."""
    return -logsigmoid(winners - losers).mean()
