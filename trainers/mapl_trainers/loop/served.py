"""Whether an inference server drew its tokens from the weights that are to learn from them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mapl_flow.core.answers import answers_in
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Call, Run
from mapl_flow.models.agent import Agent
from mapl_flow.models.api.draws import SERVED
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.training.staging import HERE
from mapl_trainers.loop import processes
from mapl_trainers.loop.learner import Learner, Learners
from mapl_trainers.loop.tokens import to_example

# Of each agent's calls in a step, so many are scored here, or enough for so many tokens.
_CALLS, _TOKENS = 8, 256
# Log-probabilities that are closer than this agree.
_SAME = 1e-3
# No rounding moves log-probabilities this far on average, over this many tokens. Four bits come near.
_OTHER_MODEL, _FEW = 1.0, 8

Scorer = Callable[[Sequence[Example]], list[Tensor]]


@dataclass(frozen=True)
class _Compared:
    """A served call's log-probabilities as they are here, and how far the server's are from them."""

    here: Tensor
    # By default, vLLM reports them at temperature 1, whatever it samples at.
    is_unscaled: bool
    gaps: Tensor


def with_sampler_logprobs(learners: Learners, runs: Sequence[Run], *, fresh: bool) -> list[Run]:
    """Where a server did not report the log-probabilities that it sampled by, the engine's stand in.

    Each call is judged alone, as a server may have been started again with other flags.
    """
    mended: dict[str, Call] = {}
    for learner in learners.values():
        calls = [c for c in _draws(learner, runs) if _is_served(c) and c.settings["temperature"] != 1]
        for call, found in zip(calls, _compare(_sampler(learner, fresh), learner.agent, calls), strict=True):
            if found.is_unscaled:
                mended[call.id] = replace(call, logprobs=tuple(found.here.tolist()))
    return [replace(run, calls=tuple(mended.get(call.id, call) for call in run.calls)) for run in runs]


def check_served(learners: Learners, runs: Sequence[Run], *, fresh: bool) -> None:
    """Fresh runs must be of the learners' present weights, and logged ones of their starting version."""
    for name, learner in learners.items():
        calls = _draws(learner, runs)
        if fresh and learner.agent.served_by:
            _check_kept(name, calls)
        if served := [call for call in calls if _is_served(call)]:
            _check_weights(learner, served, fresh)


def _draws(learner: Learner, runs: Sequence[Run]) -> list[Call]:
    answers = (call for run in runs for call in answers_in(run, learner.agent.name))
    return [c for c in answers if c.model == learner.agent.model and c.settings.get("temperature")]


def _is_served(call: Call) -> bool:
    """Redaction and a correction take a call's tokens away, and leave its settings."""
    return bool(SERVED in call.settings and call.logprobs)


def _sampler(learner: Learner, fresh: bool) -> Scorer:
    return learner.logprobs if fresh else learner.reference_logprobs


def _compare(score: Scorer, agent: Agent, calls: Sequence[Call]) -> list[_Compared]:
    drawn = [to_example(call, agent, call.settings["temperature"]) for call in calls]
    examples = list(dict.fromkeys([*drawn, *(replace(one, temperature=1.0) for one in drawn)]))
    here = dict(zip(examples, score(examples) if examples else (), strict=True))
    found = []
    for call, example in zip(calls, drawn, strict=True):
        there, own = torch.tensor(call.logprobs), here[example].cpu()
        scaled, unscaled = (own - there).abs(), (here[replace(example, temperature=1.0)].cpu() - there).abs()
        is_unscaled = bool(unscaled.sum() < scaled.sum())
        # A low temperature magnifies the logits' rounding.
        gaps = unscaled if is_unscaled else min(example.temperature, 1.0) * scaled
        found.append(_Compared(own, is_unscaled, gaps))
    return found


def _check_kept(name: str, calls: Sequence[Call]) -> None:
    for call in calls:
        if not call.completion_ids:
            raise InputError(
                f'The server of agent "{name}" gives no token ids. It must take "return_token_ids", '
                f"as vLLM does from 0.10.2. {HERE}"
            )
        if call.logprobs is None:
            raise InputError(
                f'The server of agent "{name}" gives no log-probabilities. '
                f"Start it with --logprobs-mode processed_logprobs. {HERE}"
            )


def _check_weights(learner: Learner, calls: Sequence[Call], fresh: bool) -> None:
    agent = learner.agent
    otherwise = HERE if fresh else "madpo, kto and sft can learn from the runs that it has logged."
    vocabulary = chat_format(agent.model).config.get_text_config().vocab_size
    chosen: dict[Example, Call] = {}
    for call in random.Random(0).sample(calls, len(calls)):
        example = to_example(call, agent, call.settings["temperature"])
        if max(example.prompt + example.completion) >= vocabulary:
            raise InputError(
                f'The server of agent "{agent.name}" gives tokens that "{agent.model}" does not have here. '
                "Check its model and --tokenizer."
            )
        if len(chosen) < _CALLS and sum(len(one.completion) for one in chosen) < _TOKENS:
            chosen[example] = call

    # Samples of one prompt often start alike, and a token's rounding is then the same in each.
    places = [(one.prompt, one.completion[: i + 1]) for one in chosen for i in range(len(one.completion))]
    distinct = list({place: i for i, place in enumerate(places)}.values())

    def gaps(score: Scorer) -> Tensor:
        return torch.cat([one.gaps for one in _compare(score, agent, list(chosen.values()))])[distinct]

    to_own = gaps(_sampler(learner, fresh))
    if not (differ := to_own > _SAME).any():
        return
    to_base = gaps(partial(processes.logprobs, engine_for(agent.model), None, budget=None))
    if is_base(to_own[differ], to_base[differ]):
        raise InputError(
            f'The server has loaded the adapter of agent "{agent.name}", but samples as "{agent.model}" does '
            f"without it. Check that it has --enable-lora, and no --lora-target-modules. {otherwise}"
        )
    if _count(to_own[differ]) >= _FEW and (gap := to_own[differ].mean()) > _OTHER_MODEL:
        raise InputError(
            f'The server of agent "{agent.name}" gives other probabilities than "{agent.model}" does here: '
            f"their logarithms are {gap:.1f} apart on average, and a training allows {_OTHER_MODEL:g}. "
            "It has another model or --revision, too coarse a --quantization, or a --logprobs-mode that "
            f"gives logits. {otherwise}"
        )


def is_base(to_own: Tensor, to_base: Tensor) -> bool:
    """Whether the server is nearer to the base model than chance allows, by each token's gaps.

    Rounding may undo the adapter's change. To a part in r, for n tokens, that has a chance near r^-n.
    """
    return bool(to_own.mean() * 1e-6 ** (1 / _count(to_own)) > 2 * to_base.mean())


def _count(gaps: Tensor) -> float:
    """How many tokens a mean rests on, as a few may outweigh the rest."""
    return float(gaps.sum() ** 2 / gaps.square().sum())
