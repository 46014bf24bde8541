"""Drawing the next token for each row of a batch. Both paths use it, so a seed means the same in both."""

import math
from collections.abc import Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import torch
from torch import Tensor

from mapl_flow.core.errors import CallError
from mapl_flow.models.engine.number_lists import restricted
from mapl_flow.models.engine.requests import Completion, Request

NOT_FINITE = "the model's probabilities are not finite"


class Row:
    """A request in progress."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.future: Future[Completion] = Future()
        self.diverged = False
        self._told = 0
        self.restart()

    def restart(self) -> None:
        """It will draw the same tokens again, and a listener hears only of later ones."""
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._generator = torch.Generator().manual_seed(self.request.seed)

    @property
    def done(self) -> bool:
        """Finished, failed, or cancelled by whoever asked."""
        return self.future.done()

    @property
    def most_tokens(self) -> int:
        """That the model will read."""
        return len(self.request.prompt) + self.request.max_tokens - 1

    def allowed(self) -> Sequence[int] | None:
        try:
            return self.request.allowed(self.ids) if self.request.allowed else None
        except CallError as error:
            self.fail(error)
            return None

    def uniform(self) -> float:
        return torch.rand((), generator=self._generator).item()

    def append(self, token: int, logprob: float, stop_ids: Collection[int]) -> None:
        self.ids.append(token)
        self._logprobs.append(logprob)
        stop_when = self.request.stop_when
        stopped = token in stop_ids or (stop_when is not None and stop_when(self.ids))
        if stopped or len(self.ids) >= self.request.max_tokens:
            completion = Completion(tuple(self.ids), tuple(self._logprobs), "stop" if stopped else "length")
            with suppress(InvalidStateError):
                self.future.set_result(completion)
        elif self.request.on_token and len(self.ids) > self._told:
            self._told = len(self.ids)
            self.request.on_token(self.ids)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


def draw(logits: Tensor, rows: Sequence[Row], stop_ids: Collection[int]) -> Tensor:
    """Give each row its next token, from `logits` of shape (rows, vocabulary).

    The log-probability that is kept is at the row's temperature (1 if greedy), before top-p and top-k.
    """
    requests = [row.request for row in rows]
    # Before anything waits for the device, which may still be computing the logits.
    numbers = [[request.temperature or 1.0 for request in requests], [1 - row.uniform() for row in rows]]
    logits = restricted(logits, [row.allowed() for row in rows])
    temperatures, shares = logits.new_tensor(numbers, dtype=torch.float32)[:, :, None]
    scaled = logits if set(numbers[0]) == {1} else logits / temperatures
    weights = probabilities = scaled.softmax(dim=-1, dtype=torch.float32)
    greedy = [i for i, request in enumerate(requests) if request.temperature == 0]
    cut = [i for i, r in enumerate(requests) if r.temperature and (r.top_k or r.top_p is not None)]
    if greedy or cut:
        weights = probabilities.clone()
    if greedy:
        weights[greedy] = 0
        weights[greedy, logits[greedy].argmax(dim=-1)] = 1
    if cut:
        weights[cut] = _truncated(weights[cut], [requests[i] for i in cut])

    tokens = _at_share(weights, shares)
    chosen = probabilities.gather(1, tokens)[:, 0].log().tolist()
    for row, token, logprob in zip(rows, tokens[:, 0].tolist(), chosen, strict=True):
        if math.isfinite(logprob):
            row.append(token, logprob, stop_ids)
        else:
            row.diverged = True
            row.fail(CallError(f"Sampling failed, as {NOT_FINITE}."))
    return tokens[:, 0]


def _at_share(weights: Tensor, shares: Tensor) -> Tensor:
    """The first token at which a row's running sum reaches that share of its whole, which is above 0.

    It looks for a block of the vocabulary, and then within that. A running sum over all would be slow.
    """
    size = math.gcd(weights.shape[1], 128)
    blocks = weights.view(len(weights), -1, size)
    block, rest = _reaching(blocks.sum(dim=2), shares)
    within = blocks.gather(1, block[:, :, None].expand(-1, 1, size))[:, 0]
    return block * size + _reaching(within, rest)[0]


def _reaching(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The place, and the share of its own weight that it took. It is never one with no weight."""
    sums = weights.cumsum(dim=1)
    # A GPU's running sum can rise by a rounding where a weight is 0.
    sums = sums.where(weights > 0, 0)
    targets = shares.clamp(1e-12, 1) * sums.amax(dim=1, keepdim=True)
    place = (sums >= targets).byte().argmax(dim=1, keepdim=True)
    return place, 1 - (sums.gather(1, place) - targets) / weights.gather(1, place)


def _truncated(probabilities: Tensor, requests: Sequence[Request]) -> Tensor:
    ranked, order = probabilities.sort(descending=True)
    top_k = order.new_tensor([min(r.top_k or order.shape[1], order.shape[1]) for r in requests])[:, None]
    top_p = ranked.new_tensor([2.0 if r.top_p is None else r.top_p for r in requests])[:, None]
    ranked.masked_fill_(torch.arange(order.shape[1], device=order.device) >= top_k, 0)
    cumulative = ranked.cumsum(dim=1)
    ranked[:, 1:].masked_fill_(cumulative[:, :-1] >= top_p * cumulative[:, -1:], 0)
    return probabilities.scatter_(1, order, ranked)
