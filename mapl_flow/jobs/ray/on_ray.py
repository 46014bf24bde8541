"""`on_ray`: within the block, jobs spread their runs over the workers of a Ray cluster."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.process.rank import process_index
from mapl_flow.core.variables import holding


@contextmanager
def on_ray(address: str | None) -> Iterator[None]:
    """`address` is the cluster's HOST:PORT, or "auto". With None, runs stay in this process."""
    # Of the processes of one launch, only the first runs the team.
    if address is None or process_index():
        yield
        return
    require_extra("ray", "A Ray cluster")
    # Every command enters this block, and most of them need no LangGraph.
    from mapl_flow.jobs.attempt import active_pool
    from mapl_flow.jobs.ray.pool import Pool

    with closing(Pool(address)) as pool, holding(active_pool, pool):
        yield
