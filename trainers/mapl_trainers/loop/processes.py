"""Updates under `accelerate launch`: the first process trains, and each takes a share of every batch.

Only the first runs the team, writes to the store and steps the optimizers. It alone has the loss, so for each
micro-batch it is told the examples' scores, and answers with the loss's slope at them. The sum of the
processes' gradients is then that of one process, however the loss couples examples or agents.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from mapl_flow.core.errors import InputError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights import sharding
from mapl_flow.models.engine.weights.lora import AgentWeights
from mapl_flow.models.engine.weights.sharding import Pass
from mapl_flow.models.engine.worker import Engine
from mapl_trainers.loop.launch import Launch, connect

T = TypeVar("T")
Loss = Callable[[int, Tensor], Tensor]
# A number for each token, by the example's index.
ByToken = dict[int, list[float]]


def take_part() -> None:
    """It returns in the first process alone."""
    if not (launch := connect()):
        return
    if launch.is_sharded:
        sharding.partners = _Partners(launch)
    if launch.index:
        launch.follow()


def check() -> None:
    """A pass that failed for want of another process shows only as a run that failed."""
    if launch := connect():
        launch.check()


def logprobs(
    engine: Engine, weights: AgentWeights | None, examples: Sequence[Example], budget: int | None
) -> list[Tensor]:
    if not (launch := connect()):
        return engine.logprobs(weights, examples, budget)
    return _lead(launch, engine, weights, examples, budget, _Share.logprobs)


def backward(
    engine: Engine, weights: AgentWeights, examples: Sequence[Example], loss: Loss, budget: int | None
) -> float:
    if not (launch := connect()):
        return engine.backward(weights, examples, loss, budget)
    return _lead(launch, engine, weights, examples, budget, _Share.backward, loss)


def _lead(
    launch: Launch,
    engine: Engine,
    weights: AgentWeights | None,
    examples: Sequence[Example],
    budget: int | None,
    work: Callable[["_Share"], T],
    loss: Loss | None = None,
) -> T:
    def job() -> T:
        with launch.together():
            shapes = weights and weights.map(lambda tensor: torch.empty_like(tensor, device="meta"))
            launch.order(_follow, engine.chat.name, shapes, examples, budget, work)
            return work(_Share(launch, engine, weights, examples, budget, loss))

    _check_sharded(launch, engine)
    return engine.call(job)


def _follow(
    name: str,
    shapes: AgentWeights | None,
    examples: Sequence[Example],
    budget: int | None,
    work: Callable[["_Share"], object],
) -> None:
    launch, engine = connect(), _engine(name)
    assert launch

    def job() -> None:
        weights = shapes and shapes.map(
            lambda meta: torch.empty(meta.shape, dtype=meta.dtype, device=engine.device)
        )
        work(_Share(launch, engine, weights, examples, budget))

    engine.call(job)


def _engine(name: str) -> Engine:
    launch, engine = connect(), engine_for(LOCAL + name)
    assert launch
    _check_sharded(launch, engine)
    if engine.device.type == "cuda":
        # Each thread starts on the first GPU.
        engine.call(partial(torch.cuda.set_device, engine.device))
    return engine


def _check_sharded(launch: Launch, engine: Engine) -> None:
    if launch.is_sharded and not engine.shards:
        raise InputError(
            f'"{LOCAL}{engine.chat.name}" was loaded whole before the training began. '
            "Under FSDP, call train before anything else that uses a local model."
        )


class _Share:
    """One process's part in scoring some examples. All of it happens on the engine's thread."""

    # The one in progress, which a sharded model's passes belong to.
    current: "_Share | None" = None

    def __init__(
        self,
        launch: Launch,
        engine: Engine,
        weights: AgentWeights | None,
        examples: Sequence[Example],
        budget: int | None,
        loss: Loss | None = None,
    ) -> None:
        self._launch, self._engine, self._weights = launch, engine, weights
        self._budget, self._loss = budget, loss
        self._indices = _shares(examples, launch.size)[launch.index]
        self._examples = [examples[i] for i in self._indices]
        self._scores: dict[int, Tensor] = {}
        self._slopes: ByToken = {}
        self._total = 0.0

    def logprobs(self) -> list[Tensor]:
        with self._in_step():
            own = self._engine.logprobs(self._weights, self._examples, self._budget)
        each = self._launch.exchange({i: one.tolist() for i, one in zip(self._indices, own, strict=True)})
        found = {i: scores for share in each for i, scores in share.items()}
        return [self._tensor(found[i]) for i in range(len(found))]

    def backward(self) -> float:
        from accelerate.utils import reduce

        assert self._weights
        parameters = self._weights.parameters()
        # On a GPU, torch would ask for the slopes on another thread, while this one has the launch's turn.
        with torch.autograd.set_multithreading_enabled(False), self._in_step():
            for parameter in parameters:
                parameter.requires_grad_()
            self._engine.backward(self._weights, self._examples, self._stand_in_loss, self._budget)
        reached = self._launch.exchange([parameter.grad is not None for parameter in parameters])
        for parameter, *by_process in zip(parameters, *reached, strict=True):
            if any(by_process):
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = reduce(own.contiguous(), "sum")
        return self._total

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Get the first's weights. Afterwards, keep the others company until they have ended too."""
        from accelerate.utils import broadcast

        # One may still be loading its model, for longer than a device would wait.
        self._launch.exchange(None)
        for parameter in self._weights.parameters() if self._weights else ():
            broadcast(parameter.detach().contiguous())
        _Share.current = self
        try:
            yield
            while needs := self.meet(None):
                if isinstance(needs[0], Pass):
                    assert self._engine.shards
                    self._engine.shards.accompany(needs[0], partial(self.meet, {}))
        finally:
            _Share.current = None

    def meet(self, need: Pass | ByToken | None) -> list[Any]:
        """Each process asks for a pass over the shards, for the slopes at some scores, or for nothing."""
        with self._launch.together():
            needs = [one for one in self._launch.exchange(need) if one is not None]
            if scores := {i: own for one in needs if isinstance(one, dict) for i, own in one.items()}:
                self._slopes |= self._launch.tell(self._loss and self._slopes_at(scores, self._loss))
        return needs

    def _stand_in_loss(self, place: int, scores: Tensor) -> Tensor:
        """Its slope is asked for when the backward pass begins, at once for the whole micro-batch."""
        i = self._indices[place]

        def slope(ones: Tensor) -> Tensor:
            if self._scores:
                asked, self._scores = self._scores, {}
                self.meet({i: own.tolist() for i, own in asked.items()})
            return ones * ones.new_tensor(self._slopes[i])

        self._scores[i] = scores.detach()
        hooked = scores.clone()
        hooked.register_hook(slope)
        return hooked.sum()

    @torch.enable_grad()
    def _slopes_at(self, scores: ByToken, loss: Loss) -> ByToken:
        # A process that ran out of memory asks again.
        new = {i: self._tensor(own).requires_grad_() for i, own in scores.items() if i not in self._slopes}
        if new:
            part = torch.stack([loss(i, own) for i, own in new.items()]).sum()
            if part.requires_grad:
                part.backward()
            self._total += part.item()
        return {i: [0.0] * len(own) if own.grad is None else own.grad.tolist() for i, own in new.items()}

    def _tensor(self, numbers: list[float]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.float32, device=self._engine.device)


def _shares(examples: Sequence[Example], processes: int) -> list[list[int]]:
    """Of about equal work. The examples of one prompt stay together, as it is computed once for them all."""
    by_prompt = grouped((example.prompt, i) for i, example in enumerate(examples))
    work = {
        prompt: len(prompt) + sum(len(examples[i].completion) for i in own)
        for prompt, own in by_prompt.items()
    }
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for prompt in sorted(work, key=lambda prompt: -work[prompt]):
        least = loads.index(min(loads))
        shares[least] += by_prompt[prompt]
        loads[least] += work[prompt]
    return shares


class _Partners:
    """For sharded engines. Outside an update, as in sampling, only the first process has work of its own."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self.turn, self.leave = launch, launch.turn, launch.leave

    @contextmanager
    def loading(self, name: str) -> Iterator[None]:
        with self._launch.together():
            if not self._launch.index:
                self._launch.order(_engine, name)
            self._launch.exchange(None)
            yield
            self._launch.exchange(None)

    def invite(self, name: str, kind: Pass) -> None:
        if _Share.current:
            _Share.current.meet(kind)
        else:
            with self._launch.together():
                self._launch.order(_accompany, name, kind)


def _accompany(name: str, kind: Pass) -> None:
    engine = _engine(name)
    assert engine.shards
    engine.call(partial(engine.shards.accompany, kind))
