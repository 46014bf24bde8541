"""The callback through which a cap sees every call of a chat model."""

import logging
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tracers.context import register_configure_hook

from mapl_flow.caps import active_meter
from mapl_flow.engine import LOCAL
from mapl_flow.providers import list_price
from mapl_flow.replies import from_generation
from mapl_flow.scopes import job_of

if TYPE_CHECKING:
    from mapl_flow.caps import Meter


@dataclass
class _Call:
    meter: "Meter"
    model: str
    is_counted: bool = False


class CallCounter(BaseCallbackHandler):
    """A call has one counter, the outermost. `meter` is for a thread that has its config and no context."""

    raise_error = run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = True

    def __init__(self, meter: "Meter") -> None:
        self._meter = meter
        self._calls: dict[UUID, _Call] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **event: Any) -> None:
        model = (event.get("metadata") or {}).get("ls_model_name") or (serialized or {}).get("name")
        self._calls[run_id] = _Call(active_meter.get() or self._meter, str(model))
        job = job_of()
        # A replay counts a call itself, once it knows that its log has no answer.
        if not (job and job.sandbox and job.sandbox.script.answers_models):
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
                cost = list_price(name, reply.input_tokens, reply.output_tokens or 0)
            call.meter.end_call(name, cost)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._calls.pop(run_id, None)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    """LangChain warns of each error in a callback, also of one that it goes on to raise."""
    return f"Error in {CallCounter.__name__}." not in record.getMessage()


active_counter: ContextVar[CallCounter | None] = ContextVar("mapl_flow_counter", default=None)
register_configure_hook(active_counter, inheritable=True, handle_class=CallCounter)
logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_no_refusal)
