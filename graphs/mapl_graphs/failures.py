"""Going on without an agent whose call failed or timed out."""

import logging
from collections.abc import Sequence
from typing import Any

from mapl_flow.core.errors import AccessError, CallError, UnreachableError
from mapl_flow.runtime.job_scope import job_of
from mapl_graphs.state import TeamState

logger = logging.getLogger(__name__)

Failures = tuple[type[Exception], ...]
FAILURES: Failures = (AccessError, UnreachableError, CallError)


def left_out(agent: str, error: Exception) -> dict[str, Any]:
    # A job counts these, and warns once.
    if not job_of():
        logger.warning('Agent "%s" is left out of this run. %s', agent, error)
    kind = next((one for one in FAILURES if isinstance(error, one)), type(error))
    return {"failed": {agent: [kind.__name__, str(error)]}}


def survivors(names: Sequence[str], state: TeamState) -> list[str]:
    """If all have failed, so does the run. A fault that they share stops a job as one agent's would."""
    failed = state["failed"]
    if left := [name for name in names if name not in failed]:
        return left
    kinds = {failed[name][0] for name in names}
    kind = next((one for one in FAILURES if kinds == {one.__name__}), CallError)
    raise kind(f'Every proposer failed. The first, "{names[0]}": {failed[names[0]][1]}')
