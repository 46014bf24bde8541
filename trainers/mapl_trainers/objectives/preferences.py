"""The joint preference objective: any loss on the agents' margins between a pair's winner and its loser."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import CallError, InputError
from mapl_flow.core.records import Run
from mapl_flow.data.feedback.pairs import Pair, whole_pair
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine.requests import Example
from mapl_flow.training.trainer import Training
from mapl_trainers.loop.learner import Learner, Learners
from mapl_trainers.loop.steps import Metrics, Step
from mapl_trainers.loop.tokens import to_example, trainable_agents

# For each agent, by name: how many more times the winner made each call than the loser did.
Contrast = Mapping[str, Mapping[Example, int]]
MarginLoss = Callable[[Tensor], Tensor]


def preference_step(
    learners: Learners,
    pairs: Sequence[Pair],
    loss: MarginLoss,
    sampled: Sequence[Run] = (),
    *,
    reference: bool = True,
    imitation: float = 0,
) -> Step:
    """Descend `loss(margins)`, where the margins have the shape (pairs, agents).

    An agent's margin is the log-probability of its calls in the winner, less that of its calls in the loser.
    With `reference`, the same under the starting version is taken off. `sampled` are the batch's fresh runs.
    `imitation` weighs a second term: for each answer that only the winner has, its mean loss on a token.
    """
    contrasts = [contrast(pair, [one.agent for one in learners.values()]) for pair in pairs]
    if pairs and not any(contrasts):
        raise InputError("No learner's calls differ in these pairs. Take pairs from offline_pairs.")
    descend = partial(update, learners, contrasts, loss, reference=reference, imitation=imitation)
    updates = [descend] if pairs else []
    return Step(updates, [run for pair in pairs for run in (pair.winner, pair.loser)], sampled)


def contrast(pair: Pair, agents: Iterable[Agent]) -> Contrast:
    """A call that both runs share cancels, and is left out. So is an agent with no other call."""
    found = {}
    for agent in agents:
        surplus = Counter(to_example(call, agent) for call in answers_in(pair.winner, agent.name))
        surplus.subtract(to_example(call, agent) for call in answers_in(pair.loser, agent.name))
        if differing := {example: count for example, count in surplus.items() if count}:
            found[agent.name] = differing
    return found


def update(
    learners: Learners, pairs: Sequence[Contrast], loss: MarginLoss, *, reference: bool, imitation: float = 0
) -> Metrics:
    """The loss couples the agents. So margins are first found with no gradient, and each agent then
    backpropagates its log-probabilities, weighted by the loss's derivative, a micro-batch at a time.
    """
    examples, signs, scores = {}, {}, {}
    for name, learner in learners.items():
        examples[name] = list(dict.fromkeys(e for pair in pairs for e in pair.get(name, ())))
        signs[name] = torch.tensor(
            [[p.get(name, {}).get(e, 0) for e in examples[name]] for p in pairs], dtype=torch.float64
        )
        scores[name] = _log_ratios(learner, examples[name], reference).requires_grad_()

    margins = torch.stack([signs[name] @ scores[name] for name in learners], dim=1)  # (pairs, agents)
    value = loss(margins)
    # This also reaches any tensors of the trainer's own that the loss uses.
    torch.autograd.backward(value)
    for name, learner in learners.items():
        if (slopes := scores[name].grad) is None:
            raise InputError("The loss does not depend on the margins, so no agent can learn from it.")
        lengths = torch.tensor([max(len(one.completion), 1) for one in examples[name]])
        wins = signs[name].clamp(min=0).mean(dim=0)
        learner.backward(examples[name], partial(_weighted, (slopes - imitation * wins / lengths).tolist()))
    means = zip(learners, margins.mean(dim=0).tolist(), strict=True)
    return {
        "loss": value.item(),
        "accuracy": (margins.sum(dim=1) > 0).double().mean().item(),
        "pairs": len(pairs),
        **{f"margin/{name}": mean for name, mean in means},
    }


def _log_ratios(learner: Learner, examples: Sequence[Example], reference: bool) -> Tensor:
    def sums(logprobs: list[Tensor]) -> Tensor:
        return torch.tensor([tokens.sum().item() for tokens in logprobs], dtype=torch.float64)

    own = sums(learner.logprobs(examples))
    return own - sums(learner.reference_logprobs(examples)) if reference else own


def _weighted(weights: Sequence[float], i: int, logprobs: Tensor) -> Tensor:
    return weights[i] * logprobs.sum()


def usable_pairs(training: Training, pairs: Sequence[Pair], skipped: Counter[str]) -> list[Pair]:
    """Those that can teach the agents, with their calls. `skipped` counts the others, by the reason."""
    whole = training.store.by_id(run.id for pair in pairs for run in (pair.winner, pair.loser))
    usable = []
    for pair in (whole_pair(one, whole) for one in pairs):
        sides = pair.winner, pair.loser
        try:
            # Such as a centralized run beside a decentralized one. The margin would have one side only.
            if sum(any(call.agent in training.team.agents for call in run.calls) for run in sides) == 1:
                skipped["none of the team's agents took part in one of the two runs"] += 1
            elif contrast(pair, trainable_agents(training.team)):
                usable.append(pair)
            else:
                skipped["the trainable agents made the same calls, or none, in both runs"] += 1
        except CallError as error:
            skipped[str(error)] += 1
    return usable


def reasons(skipped: Counter[str]) -> str:
    return f"Pairs were left out: {'; '.join(f'{count} because {why}' for why, count in skipped.items())}."
