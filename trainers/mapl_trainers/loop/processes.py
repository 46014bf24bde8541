"""Updates under `accelerate launch`: the first process trains, and the others take a share of every batch.

Only the first runs the team, writes to the store and steps the optimizers. Another scores its share of the
examples, asks the first for the loss's slope at each, and sends back the gradient. So the sum is the
gradient of one process, however the loss couples examples or agents. It must have no parameters of its own.
"""

import atexit
import os
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from mapl_flow.core.errors import MaplFlowError, describe
from mapl_flow.core.grouping import grouped
from mapl_flow.core.process.rank import process_count, process_index
from mapl_flow.core.process.threads import DaemonThreads
from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights.lora import AgentWeights, moved
from mapl_flow.models.engine.worker import Engine

T = TypeVar("T")
Loss = Callable[[int, Tensor], Tensor]

# The others wait while the first samples or scores, which can take any time.
_PATIENCE = timedelta(days=7)


class _Line:
    """Between the first process and one other. It is over gloo and host memory, on any device."""

    def __init__(self, group: Any, peer: int) -> None:
        self._group, self._peer = group, peer

    def send(self, *message: Any) -> None:
        self._guarded(distributed.send_object_list, [message])

    def receive(self) -> Any:
        box: list[Any] = [None]
        self._guarded(distributed.recv_object_list, box)
        return box[0]

    def _guarded(self, transfer: Any, box: list[Any]) -> None:
        try:
            transfer(box, self._peer, group=self._group)
        except RuntimeError as error:
            raise MaplFlowError(f"Process {self._peer} of the training has gone.") from error


@cache
def connect() -> list[_Line]:
    """The first process has a line to each other one, and they have one to it."""
    if process_count() == 1:
        return []
    if torch.cuda.is_available():
        os.environ.setdefault("MAPL_FLOW_DEVICE", f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
    distributed.init_process_group("gloo", timeout=_PATIENCE)
    groups = {peer: distributed.new_group([0, peer], _PATIENCE) for peer in range(1, process_count())}
    if process_index():
        return [_Line(groups[process_index()], 0)]
    lines = [_Line(group, peer) for peer, group in groups.items()]
    atexit.register(_dismiss, lines)
    return lines


def logprobs(
    engine: Engine, weights: AgentWeights | None, examples: Sequence[Example], budget: int | None
) -> list[Tensor]:
    def here(share: list[int]) -> list[Tensor]:
        return engine.logprobs(weights, [examples[i] for i in share], budget)

    def there(line: _Line, share: list[int]) -> list[Tensor]:
        line.send("logprobs", engine.chat.name, sent, [examples[i] for i in share], budget)
        return [scores.to(engine.device) for scores in _answer(line)[1]]

    if not connect():
        return engine.logprobs(weights, examples, budget)
    sent, shares = engine.call(lambda: moved(weights, "cpu")), _shares(examples)
    found = {
        i: one
        for share, own in zip(shares, _each(here, there, shares), strict=False)
        for i, one in zip(share, own, strict=True)
    }
    return [found[i] for i in range(len(examples))]


def backward(
    engine: Engine, weights: AgentWeights, examples: Sequence[Example], loss: Loss, budget: int | None
) -> float:
    def here(share: list[int]) -> tuple[float, list[Tensor | None]]:
        return engine.backward(
            weights, [examples[i] for i in share], lambda i, own: loss(share[i], own), budget
        ), []

    def there(line: _Line, share: list[int]) -> tuple[float, list[Tensor | None]]:
        line.send("backward", engine.chat.name, sent, [examples[i] for i in share], budget)
        total = 0.0
        while (message := _answer(line))[0] == "slope":
            scores = message[2].to(engine.device).requires_grad_()
            own = loss(share[message[1]], scores)
            line.send(torch.autograd.grad(own, scores)[0].cpu())
            total += own.item()
        return total, message[1]

    def add(gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(weights.parameters(), gradients, strict=False):
            if gradient is not None:
                gradient = gradient.to(parameter.device)
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    if not connect():
        return engine.backward(weights, examples, loss, budget)
    sent = engine.call(lambda: moved(weights, "cpu"))
    results = _each(here, there, _shares(examples))
    for _, gradients in results:
        engine.call(partial(add, gradients))
    return sum(total for total, _ in results)


def _shares(examples: Sequence[Example]) -> list[list[int]]:
    """Of about equal work. The examples of one prompt stay together, as it is computed once for them all."""
    by_prompt = grouped((example.prompt, i) for i, example in enumerate(examples))
    work = {
        prompt: len(prompt) + sum(len(examples[i].completion) for i in own)
        for prompt, own in by_prompt.items()
    }
    shares: list[list[int]] = [[] for _ in range(process_count())]
    loads = [0] * len(shares)
    for prompt in sorted(work, key=lambda prompt: -work[prompt]):
        least = loads.index(min(loads))
        shares[least] += by_prompt[prompt]
        loads[least] += work[prompt]
    return [share for share in shares if share] or [[]]


def _each(
    here: Callable[[list[int]], T], there: Callable[[_Line, list[int]], T], shares: Sequence[list[int]]
) -> list[T]:
    threads = DaemonThreads()
    others = [threads.submit(there, line, share) for line, share in zip(connect(), shares[1:], strict=False)]
    try:
        own = here(shares[0])
    finally:
        # A line that is left in the middle of a talk could not be used again.
        wait(others)
    return [own, *(other.result() for other in others)]


def _answer(line: _Line) -> Any:
    if (message := line.receive())[0] == "error":
        raise MaplFlowError(f"Another process of the training failed: {message[1]}")
    return message


def _dismiss(lines: Sequence[_Line]) -> None:
    for line in lines:
        with suppress(MaplFlowError):
            line.send("end")


def assist() -> None:
    """In any process but the first: do its share of the work, until the first one exits."""
    (line,) = connect()

    def loss(i: int, scores: Tensor) -> Tensor:
        line.send("slope", i, scores.detach().cpu().clone())
        slope: Tensor = line.receive()[0]
        return (slope.to(scores.device) * scores).sum()

    while (message := line.receive())[0] != "end":
        work, model, sent, examples, budget = message
        try:
            engine = engine_for(LOCAL + model)
            weights = engine.call(partial(moved, sent, engine.device, trainable=work == "backward"))
            if work == "logprobs":
                line.send(
                    "done", [scores.cpu().clone() for scores in engine.logprobs(weights, examples, budget)]
                )
            elif weights:
                engine.backward(weights, examples, loss, budget)
                line.send("done", [None if p.grad is None else p.grad.cpu() for p in weights.parameters()])
        except Exception as error:
            line.send("error", describe(error))
