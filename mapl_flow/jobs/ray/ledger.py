"""A cap that all workers share: an actor has the count, so it outlives a worker that dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mapl_flow.core.caps import Amount, CapError, Meter


class _Ledger:
    def __init__(self, cap: Meter) -> None:
        self._meter = Meter(outer=cap)

    def do(self, method: str, *arguments: Any) -> Any:
        """A refusal is returned, as Ray would wrap one that is raised."""
        try:
            return getattr(self._meter, method)(*arguments)
        except CapError as error:
            return error

    def spent(self) -> tuple[int, float, int]:
        return self._meter.calls, self._meter.cost, self._meter.unpriced


class SharedMeter(Meter):
    def __init__(self, ledger: Any) -> None:
        super().__init__()
        self._ledger = ledger

    def start_call(self) -> None:
        self._ask("start_call")

    def end_call(self, model: str, cost: float | None) -> None:
        self._ask("end_call", model, cost)

    def left(self) -> Amount:
        return Amount(*self._ask("left"))

    def _ask(self, method: str, *arguments: Any) -> Any:
        import ray

        answer = ray.get(self._ledger.do.remote(method, *arguments))
        if isinstance(answer, CapError):
            raise answer
        return answer


@contextmanager
def shared(cap: Meter | None) -> Iterator[SharedMeter | None]:
    """What workers spend through the block's value is added to `cap` at its end."""
    if not cap:
        yield None
        return
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Beside this process, so that it is lost only with the job.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    ledger: Any = ray.remote(_Ledger).options(num_cpus=0, scheduling_strategy=here).remote(cap)
    try:
        yield SharedMeter(ledger)
    finally:
        cap.add(*ray.get(ledger.spent.remote()))
        ray.kill(ledger)
