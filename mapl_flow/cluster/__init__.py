"""`on_ray`: within the block, jobs spread their runs over the workers of a Ray cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from mapl_flow.extras import require_extra
from mapl_flow.launch import process_index

if TYPE_CHECKING:
    from mapl_flow.cluster.pool import Pool

active_pool: ContextVar["Pool | None"] = ContextVar("mapl_flow_pool", default=None)


@contextmanager
def on_ray(address: str | None) -> Iterator[None]:
    """`address` is the cluster's HOST:PORT, or "auto". With None, runs stay in this process."""
    # Of the processes of one launch, only the first runs the team.
    if address is None or process_index():
        yield
        return
    require_extra("ray", "A Ray cluster")
    from mapl_flow.cluster.pool import Pool

    with Pool(address) as pool:
        token = active_pool.set(pool)
        try:
            yield
        finally:
            active_pool.reset(token)
