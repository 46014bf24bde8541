"""Counting model calls and their cost against a cap."""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from mapl_flow.core.costs import dollars
from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.tally import counted
from mapl_flow.core.variables import carried, holding

# One for all meters, which can then be pickled for a cluster.
_lock = threading.RLock()


class CapError(MaplFlowError, RuntimeError):
    """A cap stopped the work. The command line exits with 3. LangGraph does not retry a RuntimeError."""


class UnpricedError(CapError, InputError):
    """A cap on cost cannot be kept, as a call's cost is unknown."""


class Amount(NamedTuple):
    calls: float
    cost: float


@dataclass(eq=False)
class Meter:
    """`calls` and `cost` are what has been spent so far. It also counts against the `outer` meter."""

    limit: Amount = field(default=Amount(math.inf, math.inf), repr=False)
    outer: "Meter | None" = field(default=None, repr=False)
    calls: int = 0
    cost: float = 0.0
    # Answers that are missing from `cost`.
    unpriced: int = 0
    # Set once a call was refused, even if its caller went on without it.
    stopped: CapError | None = field(default=None, repr=False)

    def start_call(self) -> None:
        """Count a call that is about to be made, or refuse it."""
        with _lock, self._noting_stop():
            if self.limit.cost < math.inf and isinstance(self.stopped, UnpricedError):
                raise UnpricedError(str(self.stopped))
            if self.calls >= self.limit.calls:
                raise CapError(f"The cap of {counted(int(self.limit.calls), 'model call')} was reached.")
            if self.cost >= self.limit.cost:
                raise CapError(f"The cap of {dollars(self.limit.cost)} was reached.")
            if self.outer:
                self.outer.start_call()
            self.calls += 1

    def end_call(self, model: str, cost: float | None) -> None:
        with _lock, self._noting_stop():
            self.cost += cost or 0.0
            self.unpriced += cost is None
            if self.outer:
                self.outer.end_call(model, cost)
            if cost is None and self.limit.cost < math.inf:
                raise UnpricedError(
                    f'A cap on cost cannot be kept: "{model}" has no known price, or reported no tokens. '
                    'Give its agent "input_cost_per_token" and "output_cost_per_token" in dollars, '
                    "ask a stream to report its usage, or cap the calls instead."
                )

    def add(self, calls: int, cost: float, unpriced: int) -> None:
        """What other processes have spent."""
        with _lock:
            self.calls += calls
            self.cost += cost
            self.unpriced += unpriced
            if self.outer:
                self.outer.add(calls, cost, unpriced)

    def left(self) -> Amount:
        own = Amount(self.limit.calls - self.calls, self.limit.cost - self.cost)
        return Amount(*map(min, own, self.outer.left())) if self.outer else own

    def __str__(self) -> str:
        calls = counted(self.calls, "model call")
        if self.unpriced and not self.cost:
            return f"{calls} of unknown cost"
        return f"{calls} and {'at least ' * bool(self.unpriced)}{dollars(self.cost)}"

    @contextmanager
    def _noting_stop(self) -> Iterator[None]:
        try:
            yield
        except CapError as error:
            self.stopped = type(error)(str(error))
            raise


active_meter: ContextVar[Meter | None] = ContextVar("mapl_flow_meter", default=None)
carried.append(active_meter)


def metered_by(meter: Meter | None) -> AbstractContextManager[None]:
    return holding(active_meter, meter)


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """For the user's code, which may catch a refusal and return a value as if nothing were missing."""
    meter = (outer := active_meter.get()) and Meter(outer=outer)
    try:
        with metered_by(meter):
            yield
    except Exception:
        if not (meter and meter.stopped):
            raise
    if meter and meter.stopped:
        raise meter.stopped
