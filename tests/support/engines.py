"""Adapters, examples and comparisons for tests of the engine."""

import random

import torch

from mapl_flow.models.engine.requests import Example


def random_adapter(engine, seed, rank=4):
    adapter = engine.adapters.new_adapter(rank, 8, seed)
    generator = torch.Generator().manual_seed(seed)
    for _, b in adapter.weights.values():
        b.copy_(torch.randn(b.shape, generator=generator) * 0.1)
    return adapter.copy(trainable=True)


def tokens(rng, count):
    return tuple(rng.randrange(256) for _ in range(count))


def mixed_examples():
    """Prompts that share a start, with completions that differ, share a start, or are equal."""
    rng = random.Random(0)
    system, examples = tokens(rng, 20), []
    for prompt in (system + tokens(rng, 70), system + tokens(rng, 3), tokens(rng, 1)):
        first = tokens(rng, 30)
        for completion in (first, first, first[:9], first[:4] + tokens(rng, 50), tokens(rng, 1)):
            examples.append(Example(prompt, completion, rng.choice([0.7, 1.0])))
    return examples


def gradient(engine, adapter, examples, budget=None):
    engine.backward(adapter, examples, lambda i, logprobs: (i % 3 - 0.7) * logprobs.sum(), budget)
    found = torch.cat([parameter.grad.flatten() for parameter in adapter.parameters()])
    for parameter in adapter.parameters():
        parameter.grad = None
    return found


def assert_same(ours, theirs):
    assert theirs.abs().max() > 0
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=2e-4 * theirs.abs().max().item())


def sample(engine, requests):
    return [future.result() for future in engine.submit(requests)]
