"""Whether an inference server drew its tokens from the weights that are to learn from them."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Call, Run
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights.lora import Adapter
from mapl_trainers.loop import processes
from mapl_trainers.loop.learner import Learner, Learners
from mapl_trainers.loop.tokens import to_example

# Of each agent's calls in a step, so many are scored here, or enough for so many tokens.
_CALLS, _TOKENS = 8, 256
# Log-probabilities that are closer than this agree.
_SAME = 1e-3
# No rounding moves log-probabilities this far on average, over this many tokens.
_OTHER_MODEL, _FEW = 1.0, 8
_HERE = 'To sample in this process, remove "served_by" for the training.'


def check_served(learners: Learners, runs: Sequence[Run], *, fresh: bool) -> None:
    """Fresh runs must be of the learners' present weights, and logged ones of their starting version."""
    for name, learner in learners.items():
        if not (learner.agent.served_by and isinstance(learner.adapter, Adapter)):
            continue
        answers = (call for run in runs for call in answers_in(run, name))
        calls = [c for c in answers if c.model == learner.agent.model and c.settings.get("temperature")]
        if fresh:
            _check_kept(name, calls)
        _check_weights(learner, [call for call in calls if call.logprobs is not None], fresh)


def _check_kept(name: str, calls: Sequence[Call]) -> None:
    for call in calls:
        if not call.completion_ids:
            raise InputError(
                f'The server of agent "{name}" gives no token ids. It must take "return_token_ids", '
                f"as vLLM does from 0.10.2. {_HERE}"
            )
        if call.logprobs is None:
            raise InputError(
                f'The server of agent "{name}" does not give the log-probabilities that it samples by at '
                f"temperature {call.settings['temperature']:g}. "
                f"Start it with --logprobs-mode processed_logprobs. {_HERE}"
            )


def _check_weights(learner: Learner, calls: Sequence[Call], fresh: bool) -> None:
    agent = learner.agent
    reported: dict[Example, Sequence[float]] = {}
    for call in random.Random(0).sample(calls, len(calls)):
        if len(reported) < _CALLS and sum(map(len, reported.values())) < _TOKENS:
            reported[to_example(call, agent, call.settings["temperature"])] = call.logprobs or ()
    if not (examples := list(reported)):
        return
    another = InputError(
        f'The server of agent "{agent.name}" gives other probabilities than "{agent.model}" does here. '
        "Check its model, --revision and --quantization, and start it with "
        f"--logprobs-mode processed_logprobs. {_HERE}"
    )
    vocabulary = chat_format(agent.model).config.get_text_config().vocab_size
    if any(max(one.prompt + one.completion) >= vocabulary for one in examples):
        raise another

    # Samples of one prompt often start alike, and a token's rounding is then the same in each.
    places = [(one.prompt, one.completion[: i + 1]) for one in examples for i in range(len(one.completion))]
    distinct = list({place: i for i, place in enumerate(places)}.values())
    there = torch.tensor([logprob for own in reported.values() for logprob in own])

    # A low temperature magnifies the logits' rounding.
    scale = torch.tensor([min(one.temperature, 1.0) for one in examples for _ in one.completion])

    def gaps(here: Sequence[Tensor]) -> Tensor:
        return (scale * (torch.cat([own.cpu() for own in here]) - there).abs())[distinct]

    to_own = gaps((learner.logprobs if fresh else learner.reference_logprobs)(examples))
    if not (differ := to_own > _SAME).any():
        return
    to_base = gaps(processes.logprobs(engine_for(agent.model), None, examples, None))
    if is_base(to_own[differ], to_base[differ]):
        raise InputError(
            f'The server has loaded the adapter of agent "{agent.name}", but samples as "{agent.model}" does '
            f"without it. Check that it has --enable-lora, and no --lora-target-modules. {_HERE}"
        )
    if _count(to_own[differ]) >= _FEW and to_own[differ].mean() > _OTHER_MODEL:
        raise another


def is_base(to_own: Tensor, to_base: Tensor) -> bool:
    """Whether the server is nearer to the base model than chance allows, by each token's gaps.

    Rounding may undo the adapter's change. To a part in r, for n tokens, that has a chance near r^-n.
    """
    return bool(to_own.mean() * 1e-6 ** (1 / _count(to_own)) > 2 * to_base.mean())


def _count(gaps: Tensor) -> float:
    """How many tokens a mean rests on, as a few may outweigh the rest."""
    return float(gaps.sum() ** 2 / gaps.square().sum())
