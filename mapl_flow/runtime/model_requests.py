"""A model's call passes through several libraries, and counts once. One that is not recorded counts too."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.caps import active_meter
from mapl_flow.core.variables import holding
from mapl_flow.runtime.job_scope import sandbox_of

_ANSWERING = re.compile(r"_a?(stream|generate)")

# A task or a thread that a call starts may outlive it, so the call empties the list as it ends.
_going: ContextVar[list[bool] | None] = ContextVar("mapl_flow_model_call", default=None)


@contextmanager
def one_call() -> Iterator[None]:
    """Whatever asks a model within the block is part of a call that is accounted for."""
    going = [True]
    try:
        with holding(_going, going):
            yield
    finally:
        going.clear()


def is_within_call() -> bool:
    """The stack shows a chat model that has a `stream` of its own, and an `Agent` in its providers' loop."""
    if _going.get():
        return True
    frame = inspect.currentframe()
    while frame and not _answers(frame):
        frame = frame.f_back
    return bool(frame)


def _answers(frame: FrameType) -> bool:
    if _ANSWERING.match(frame.f_code.co_name) and isinstance(frame.f_locals.get("self"), BaseChatModel):
        return True
    return str(frame.f_globals.get("__name__")).startswith("mapl_flow.models.api.")


def count_unrecorded(model: str) -> None:
    """A call that no log will hold is about to be made. Raises if a replay's budget or a cap refuses it."""
    if sandbox := sandbox_of():
        sandbox.for_unrecorded(model)
    if meter := active_meter.get():
        meter.start_call()
        meter.end_call(model, None)
