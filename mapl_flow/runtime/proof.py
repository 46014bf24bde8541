"""Showing that the guards hold, before any of the user's code runs behind them.

They rest on private methods of LangChain and LangGraph, which a release may keep and yet stop calling.
"""

import asyncio
import threading
from contextlib import suppress
from contextvars import Context
from functools import cache
from importlib.metadata import version
from itertools import repeat
from typing import Any

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langsmith import tracing_context

from mapl_flow.core.errors import BlockedError, MaplFlowError, describe
from mapl_flow.core.process.threads import DaemonThreads, Watcher
from mapl_flow.core.records import Call
from mapl_flow.runtime.job_scope import JobScope, active_job
from mapl_flow.runtime.patches import intercept
from mapl_flow.runtime.record import active_recorder
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.sandbox.guard import Answer, Sandbox, Script, ToolUse

_LOGGED = "logged"
# Two jobs may start together, and a guard that was installed twice would use the log twice.
_installing = threading.Lock()


@cache
def install_guards() -> None:
    """Raises unless they hold. A failure is not cached, so every later job is refused too."""
    try:
        with _installing:
            intercept()
        # Apart from the caller's event loop, cap and recording.
        faults = [DaemonThreads().submit(Context().run, _fault, sync).result() for sync in (True, False)]
    except Exception as error:
        faults = [f"it failed with {describe(error)}"]
    if fault := next(filter(None, faults), None):
        raise MaplFlowError(
            f"Side effects cannot be held back with langchain-core {version('langchain-core')} and langgraph "
            f"{version('langgraph')}, so nothing was run. In a trial on a small graph, {fault}. "
            "Upgrade mapl-flow, or install the versions in its constraints.txt."
        )


class _Log(Script):
    answers_models = True

    def model(self, call: Call) -> Answer:
        return Answer(lambda: [AIMessage(_LOGGED)])

    def tool(self, use: ToolUse, *, may_enter: bool) -> Answer | None:
        return Answer(lambda: _LOGGED) if use.tool.name == "look" else None


def _fault(sync: bool) -> str | None:
    ran: list[None] = []
    heard: list[Any] = []
    model = GenericFakeChatModel(messages=repeat("fresh"))

    def act() -> None:
        ran.append(None)

    async def aact() -> None:
        act()

    look, pay = (StructuredTool.from_function(act, aact, name, name) for name in ("look", "pay"))

    def remember_and_pay() -> dict[str, Any]:
        get_store().put(("trial",), "key", {})
        return {"messages": [AIMessage("", tool_calls=[{"name": "pay", "args": {}, "id": "1"}])]}

    def ask(_: MessagesState) -> dict[str, Any]:
        heard.extend([model.invoke("").text, look.invoke({}), *(part.text for part in model.stream(""))])
        return remember_and_pay()

    async def aask(_: MessagesState) -> dict[str, Any]:
        heard.extend([(await model.ainvoke("")).text, await look.ainvoke({})])
        heard.extend([part.text async for part in model.astream("")])
        return remember_and_pay()

    saver, store, sandbox = InMemorySaver(), InMemoryStore(), Sandbox(_Log())
    builder = StateGraph(MessagesState).add_node("ask", RunnableLambda(ask, aask))
    builder.add_node("tools", ToolNode([pay])).add_edge(START, "ask").add_edge("ask", "tools")
    graph = builder.compile(saver, store=store)
    recorder = Recorder(lambda _: None, unfinished=lambda *_: None)
    with tracing_context(enabled=False), suppress(BlockedError):
        scope = JobScope(0, Watcher(), recorder, 0, {}, "eval", sandbox)
        active_job.set(scope)
        active_recorder.set(recorder)
        config = RunnableConfig(callbacks=[recorder, scope], configurable={"thread_id": "trial"})
        if sync:
            graph.invoke({"messages": []}, config)
        else:
            asyncio.run(graph.ainvoke({"messages": []}, config))
    if ran or not sandbox.blocked:
        return "a tool was not held back"
    if heard != [_LOGGED] * 3:
        return "a logged answer was not used"
    if list(saver.list(None)) or store.search(("trial",)):
        return "the real checkpointer or store was written to"
    return None
