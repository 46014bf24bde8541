"""An agent that runs its tools: model, tools, model, and so on until it answers.

The loop is a graph of its own, with one task for each tool call. So calls made together have fixed
addresses, and a run that resumes after a tool's `interrupt` repeats nothing that had finished.
"""

import inspect
import logging
import operator
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.threads import run_on_loop
from mapl_flow.models.agent import Agent
from mapl_graphs.inline import inline

logger = logging.getLogger(__name__)

MOST_ROUNDS = 10
_NO_MORE = "This call was not run, as the limit on tool calls is reached. Answer now, without tools."


class _Loop(TypedDict):
    messages: Annotated[list[BaseMessage], operator.add]
    replies: int
    to_run: list[ToolCall]


def is_runnable(tool: Any) -> bool:
    """A class, such as a pydantic model, is only a schema."""
    return isinstance(tool, BaseTool) or (callable(tool) and not isinstance(tool, type))


def tool_name(tool: Any) -> str:
    schema = convert_to_openai_tool(tool)
    return str(schema.get("function", schema).get("name", schema.get("type")))


def with_tool_loop(agent: Agent) -> Runnable[Any, AIMessage]:
    """From messages to the agent's last reply. With nothing to run, that is the agent itself."""
    tools = [_as_tool(tool) for tool in agent.tools if is_runnable(tool)]
    if not tools:
        return agent
    names = [tool_name(tool) for tool in agent.tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Agent "{agent.name}" has two tools named "{twice[0]}". Give each its own name.')
    schemas = set(names) - {tool.name for tool in tools}

    def model(state: _Loop, config: RunnableConfig) -> dict[str, Any]:
        return _sort_calls(agent.invoke(state["messages"], config), state["replies"] + 1, agent.name, schemas)

    async def amodel(state: _Loop, config: RunnableConfig) -> dict[str, Any]:
        reply = await agent.ainvoke(state["messages"], config)
        return _sort_calls(reply, state["replies"] + 1, agent.name, schemas)

    graph = StateGraph(_Loop)
    graph.add_node("(model)", RunnableLambda(model, amodel, name="(model)"))
    graph.add_node("(tool)", _tool_node(tools))
    graph.add_edge(START, "(model)")
    graph.add_conditional_edges("(model)", inline(_next_step), ["(tool)", "(model)", END])
    graph.add_edge("(tool)", "(model)")
    loop = graph.compile(name=f"{agent.name} (tools)")

    def run(messages: list[BaseMessage], config: RunnableConfig) -> Any:
        return loop.invoke(_Loop(messages=messages, replies=0, to_run=[]), config)["messages"][-1]

    async def arun(messages: list[BaseMessage], config: RunnableConfig) -> Any:
        return (await loop.ainvoke(_Loop(messages=messages, replies=0, to_run=[]), config))["messages"][-1]

    return RunnableLambda(run, arun, name=loop.name)


def _sort_calls(reply: AIMessage, replies: int, agent: str, schemas: set[str]) -> dict[str, Any]:
    """Which of a reply's calls are run, and the errors that answer the others."""
    unreadable = [
        ToolCall(name=call["name"] or "", args={}, id=call["id"] or "", type="tool_call")
        for call in reply.invalid_tool_calls
    ]
    calls = [*reply.tool_calls, *unreadable]
    if not calls or replies > MOST_ROUNDS + 1 or any(call["name"] in schemas for call in calls):
        return {"messages": [reply], "replies": replies, "to_run": []}

    if replies > MOST_ROUNDS:
        logger.warning('Agent "%s" used %d rounds of tool calls, and was told to answer.', agent, MOST_ROUNDS)
        to_run, errors = [], [_error(call, _NO_MORE) for call in calls]
    else:
        to_run = reply.tool_calls
        errors = [
            _error(call, f"The arguments are not a JSON object: {written['args']}")
            for call, written in zip(unreadable, reply.invalid_tool_calls, strict=True)
        ]
    # LangChain does not send unreadable calls back, and providers refuse a result that has no call.
    reply = reply.model_copy(update={"tool_calls": calls, "invalid_tool_calls": []})
    return {"messages": [reply, *errors], "replies": replies, "to_run": to_run}


def _next_step(state: _Loop) -> list[Send] | str:
    if state["to_run"]:
        return [Send("(tool)", [call]) for call in state["to_run"]]
    return "(model)" if isinstance(state["messages"][-1], ToolMessage) else END


def _error(call: ToolCall, problem: str) -> ToolMessage:
    return ToolMessage(f"Error: {problem}", name=call["name"], tool_call_id=call["id"], status="error")


def _tell_model(error: ToolException) -> str:
    """ToolNode reads the annotation: it catches this type, which covers invalid arguments, and no other."""
    return f"Error: {error}"


def _tool_node(tools: list[BaseTool]) -> Runnable[Any, Any]:
    node = ToolNode(tools, handle_tool_errors=_tell_model)
    async_only = {tool.name for tool in tools if isinstance(tool, StructuredTool | Tool) and not tool.func}

    def run(calls: list[ToolCall], config: RunnableConfig) -> Any:
        if calls[0]["name"] in async_only:
            return run_on_loop("tools", arun(calls, config)).result()
        return node.invoke(calls, config)

    async def arun(calls: list[ToolCall], config: RunnableConfig) -> Any:
        return await node.ainvoke(calls, config)

    return RunnableLambda(run, arun, name="(tool)")


def _as_tool(tool: Any) -> BaseTool:
    if isinstance(tool, BaseTool):
        return tool
    # The agent shows the model the function itself, so the description here is never read.
    name = tool_name(tool)
    if inspect.iscoroutinefunction(tool):
        return StructuredTool.from_function(coroutine=tool, name=name, description=name)
    return StructuredTool.from_function(tool, name=name, description=name)
