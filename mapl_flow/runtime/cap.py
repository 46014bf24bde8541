"""`cap`: a limit on a block's model calls, and the callback through which it sees them."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import ChatGeneration, LLMResult

import mapl_flow.runtime.record  # noqa: F401  It offers its handlers before the one below.
from mapl_flow.core.caps import Amount, CapError, Meter, active_meter, metered_by
from mapl_flow.core.costs import list_price
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import LOCAL
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.replies import from_generation
from mapl_flow.runtime.scopes import offer_handler


@dataclass
class _Call:
    meter: Meter
    model: str
    is_counted: bool = False


class CallCounter(BaseCallbackHandler):
    """A call has one counter, the outermost. `meter` is for a thread that has its config and no context."""

    raise_error = run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = True

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._calls: dict[UUID, _Call] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **event: Any) -> None:
        model = (event.get("metadata") or {}).get("ls_model_name") or (serialized or {}).get("name")
        self._calls[run_id] = _Call(active_meter.get() or self._meter, str(model))
        sandbox = sandbox_of()
        # A replay counts a call itself, once it knows that its log has no answer.
        if not (sandbox and sandbox.script.answers_models):
            self.count(run_id)

    def count(self, run_id: UUID) -> None:
        """Count a call that is about to be made, once, or refuse it."""
        if call := self._calls.pop(run_id, None):
            if not call.is_counted:
                call.meter.start_call()
            call.is_counted, self._calls[run_id] = True, call

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        call = self._calls.pop(run_id, None)
        first = next((one for given in response.generations for one in given), None)
        if call and call.is_counted and isinstance(first, ChatGeneration):
            reply = from_generation(first)
            name = reply.model or call.model
            cost = 0.0 if name.startswith(LOCAL) else reply.cost
            # Other libraries' chat models report tokens and no cost.
            if cost is None and reply.input_tokens is not None:
                usage = getattr(first.message, "usage_metadata", None)
                cost = list_price(name, reply.input_tokens, reply.output_tokens or 0, usage)
            call.meter.end_call(name, cost)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._calls.pop(run_id, None)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    """LangChain warns of each error in a callback, also of one that it goes on to raise."""
    return f"Error in {CallCounter.__name__}." not in record.getMessage()


def _active_counter() -> CallCounter | None:
    return CallCounter(meter) if (meter := active_meter.get()) else None


# After the recorder's, so that a recording has seen a call by the time that a cap refuses it.
offer_handler(_active_counter, CallCounter)
logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_no_refusal)


@contextmanager
def cap(*, calls: int | None = None, cost: float | None = None) -> Iterator[Meter]:
    """Within the block, make at most `calls` model calls, and start none once they `cost` this many dollars.

    The job that would go further stores its finished runs and raises `CapError`. The block's value has the
    `calls` and the `cost` so far.
    """
    if calls is not None and (type(calls) is not int or calls < 0):
        raise InputError(f"A cap on calls must be a whole number, 0 or more, and not {calls!r:.60}.")
    if cost is not None and not (isinstance(cost, int | float) and 0 < cost < math.inf):
        raise InputError(f"A cap on cost must be a number of dollars above 0, and not {cost!r:.60}.")
    meter = Meter(Amount(math.inf if calls is None else calls, cost or math.inf), active_meter.get())
    # Threads and tasks that start in the block keep this link, which is then led past the cap.
    link = Meter(outer=meter)
    try:
        with metered_by(link):
            yield meter
    except CapError as error:
        # Only now have the calls that were in flight ended. The outermost cap knows the whole.
        if not meter.outer:
            error.args = (f"{error} Spent: {meter}.",)
        raise
    finally:
        link.outer = meter.outer
