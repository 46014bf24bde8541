"""Graphs in plain LangGraph with ChatOpenAI, one of each kind, and a server's way of answering them.

Each model's system message is its name. Every answer is new, so an answer that comes twice came from a log.
"""

import json
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated, TypedDict

import openai
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessageChunk, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from provider import calls_to, error

# Every tool that really ran.
EFFECTS = []
THREAD = {"configurable": {"thread_id": "t"}}
# The hand-off and the sub-agent below, which are the app's own.
PASS_ON = ["to_billing", "ask_expert"]
QUESTION = {"messages": [("user", "Where is order 7?")]}


def speaker(request):
    return request["messages"][0]["content"]


def brain():
    numbers = count()

    def answer(request):
        name, number = speaker(request), next(numbers)
        tools = [one["function"]["name"] for one in request.get("tools", ())]
        text = f"{name} says this is number {number}"
        if name == "broken" or (name == "flaky" and not answer.has_failed):
            answer.has_failed |= name == "flaky"
            return error(400, f"refused {number}")
        if "response_format" in request:
            return json.dumps({"reason": text})
        if "Verdict" in tools:
            return calls_to(("Verdict", {"reason": text}))
        answered = any(message["role"] == "tool" for message in request["messages"][-1:])
        if tools and (not answered or name == "billing") and not _has_called(request, tools):
            return calls_to(*((one, _ARGUMENTS.get(one, {"order": 7})) for one in tools))
        return text

    answer.has_failed = False
    return answer


def _has_called(request, tools):
    return any(c["function"]["name"] in tools for m in request["messages"] for c in m.get("tool_calls", ()))


_ARGUMENTS = {"to_billing": {}, "ask_expert": {"question": "Why?"}}


def chat(url):
    return ChatOpenAI(model="gpt-4o-mini", base_url=url, api_key="none", max_retries=0)


def ask(model, name, text):
    return model.invoke([SystemMessage(name), HumanMessage(str(text))])


@tool
def look_up(order: int) -> str:
    """Find an order."""
    EFFECTS.append("look_up")
    return f"order {order} is late, at look number {len(EFFECTS)}"


@tool
def refund(order: int) -> str:
    """Refund an order."""
    EFFECTS.append("refund")
    return f"refund number {len(EFFECTS)}"


class Notes(TypedDict):
    input: str
    notes: Annotated[list, operator.add]
    output: str


class Verdict(BaseModel):
    reason: str


def noting(model, name, reads=lambda state: state["notes"][-1:]):
    def node(state):
        text = ask(model, name, [state["input"], *reads(state)]).text
        return {"notes": [text]}

    return node


def ending(model):
    return lambda state: {"output": ask(model, "last", state["notes"]).text}


def chain(*nodes, **options):
    return StateGraph(Notes).add_sequence(nodes).add_edge(START, nodes[0][0]).compile(**options)


def loop(model):
    graph = StateGraph(Notes).add_node("write", noting(model, "write")).add_node("last", ending(model))
    graph.add_edge(START, "write").add_conditional_edges(
        "write", lambda s: "last" if s["notes"][2:] else "write"
    )
    return graph.compile()


def branches(model):
    def answer_of(i):
        return lambda state: state["notes"][i : i + 1]

    graph = StateGraph(Notes).add_node("last", ending(model))
    for i, (first, second) in enumerate(("ac", "bd")):
        graph.add_node(first, noting(model, first)).add_node(second, noting(model, second, answer_of(i)))
        graph.add_edge(START, first).add_edge(first, second)
    return graph.add_edge(["c", "d"], "last").compile()


def sends(model):
    graph = StateGraph(Notes).add_node("plan", noting(model, "plan")).add_node("work", noting(model, "work"))
    graph.add_node("last", ending(model)).add_edge(START, "plan").add_edge("work", "last")
    return graph.add_conditional_edges("plan", lambda state: [Send("work", state)] * 2).compile()


def subgraph(model):
    inner = chain(("search", noting(model, "search")), ("read", noting(model, "read")))
    return chain(("research", inner), ("last", ending(model)))


def tool_agent(model):
    return create_agent(model, [look_up, refund], system_prompt="clerk", name="clerk")


def tool_node(model):
    def clerk(state):
        return {
            "messages": [
                model.bind_tools([look_up, refund]).invoke([SystemMessage("clerk"), *state["messages"]])
            ]
        }

    graph = StateGraph(MessagesState).add_node(clerk).add_node("tools", ToolNode([look_up, refund]))
    return (
        graph.add_edge(START, "clerk")
        .add_conditional_edges("clerk", tools_condition)
        .add_edge("tools", "clerk")
        .compile()
    )


def hand_off(model):
    @tool
    def to_billing(runtime: ToolRuntime) -> Command:
        """Hand over to billing."""
        done = ToolMessage("Handed over.", tool_call_id=runtime.tool_call_id)
        return Command(
            goto="billing", graph=Command.PARENT, update={"messages": [*runtime.state["messages"], done]}
        )

    graph = StateGraph(MessagesState).add_edge(START, "boss")
    graph.add_node(
        "boss", create_agent(model, [to_billing], system_prompt="boss"), destinations=("billing", END)
    )
    return graph.add_node("billing", create_agent(model, [refund], system_prompt="billing")).compile()


def agent_as_tool(model):
    expert = create_agent(model, [look_up], system_prompt="expert", name="expert")

    @tool
    def ask_expert(question: str) -> str:
        """Ask the expert."""
        return expert.invoke({"messages": [("user", question)]})["messages"][-1].text

    return create_agent(model, [ask_expert], system_prompt="boss", name="boss")


def conversation(model):
    def talk(state):
        return {"messages": [model.invoke([SystemMessage("talk"), *state["messages"]])]}

    return StateGraph(MessagesState).add_node(talk).add_edge(START, "talk").compile(InMemorySaver())


def streaming(model):
    def stream(state):
        whole = AIMessageChunk("")
        for chunk in model.stream([SystemMessage("stream"), HumanMessage(state["input"])]):
            whole += chunk
        return {"notes": [whole.text]}

    return chain(("stream", stream), ("last", ending(model)))


def structured(model):
    def judge(name, method):
        parser = model.with_structured_output(Verdict, method=method)
        return name, lambda state: {"notes": [ask(parser, name, state["notes"]).reason]}

    return chain(
        judge("schema", "json_schema"), judge("function", "function_calling"), ("last", ending(model))
    )


def approval(model):
    def draft(state):
        text = ask(model, "draft", state["notes"]).text
        return {"notes": [text, interrupt(text)]}

    nodes = ("plan", noting(model, "plan")), ("draft", draft), ("last", ending(model))
    return chain(*nodes, checkpointer=InMemorySaver())


def tool_approval(model):
    asking = HumanInTheLoopMiddleware({"refund": True})
    return create_agent(
        model,
        [refund],
        system_prompt="clerk",
        name="clerk",
        middleware=[asking],
        checkpointer=InMemorySaver(),
    )


def asking_tool(model):
    @tool
    def pay(order: int) -> str:
        """Pay, if a person agrees."""
        agreed = interrupt(f"Pay {order}?")
        EFFECTS.append("pay")
        return f"paid, as they said {agreed}"

    return create_agent(model, [pay], system_prompt="clerk", name="clerk", checkpointer=InMemorySaver())


def failing(model):
    return chain(("plan", noting(model, "plan")), ("broken", noting(model, "broken")))


def recovering(model):
    def careful(state):
        try:
            return {"notes": [ask(model, "broken", "").text]}
        except openai.BadRequestError as refusal:
            return {"notes": [f"{refusal.status_code} {refusal}"]}

    def flaky(state):
        return {"notes": [ask(model, "before", state["notes"]).text, ask(model, "flaky", "").text]}

    graph = StateGraph(Notes).add_node(careful).add_node("last", ending(model))
    graph.add_node(
        flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=openai.APIError)
    )
    return graph.add_edge(START, "careful").add_edge("careful", "flaky").add_edge("flaky", "last").compile()


def functional(model):
    @task
    def part(text):
        return ask(model, "part", text).text

    @entrypoint()
    def last(state):
        parts = [part(f"{state['input']} {i}") for i in range(2)]
        return {"output": ask(model, "last", [one.result() for one in parts]).text}

    return last


@dataclass
class App:
    """`calls` has each call's address, agent and parents. Replacing `agent` calls `dependents`."""

    build: Callable
    calls: dict
    agent: str
    dependents: list
    inputs: list = field(default_factory=lambda: [{"input": "Where is order 7?"}])


def _line(*calls):
    addresses = [address for address, _ in calls]
    return {address: (agent, addresses[i - 1 : i]) for i, (address, agent) in enumerate(calls)}


APPS = {
    "loop": App(
        loop,
        _line(("write#0:0", "write"), ("write#1:0", "write"), ("write#2:0", "write"), ("last#0:0", "last")),
        "write#1:0",
        ["write", "last"],
    ),
    "branches": App(
        branches,
        {
            **_line(("a#0:0", "a"), ("c#0:0", "c")),
            **_line(("b#0:0", "b"), ("d#0:0", "d")),
            "last#0:0": ("last", ["c#0:0", "d#0:0"]),
        },
        "a",
        ["c", "last"],
    ),
    "sends": App(
        sends,
        {
            **_line(("plan#0:0", "plan"), ("work[0]#0:0", "work")),
            "work[1]#0:0": ("work", ["plan#0:0"]),
            "last#0:0": ("last", ["work[0]#0:0", "work[1]#0:0"]),
        },
        "work[1]#0:0",
        ["last"],
    ),
    "subgraph": App(
        subgraph,
        _line(("research#0/search#0:0", "search"), ("research#0/read#0:0", "read"), ("last#0:0", "last")),
        "search",
        ["read", "last"],
    ),
    "tool_agent": App(
        tool_agent,
        {
            **_line(("model#0:0", "clerk"), ("tools[0]#0/look_up[0]#0", "clerk")),
            "tools[1]#0/refund[1]#0": ("clerk", ["model#0:0"]),
            "model#1:0": ("clerk", ["tools[0]#0/look_up[0]#0", "tools[1]#0/refund[1]#0"]),
        },
        "tools[0]#0/look_up[0]#0",
        ["clerk"],
        [QUESTION],
    ),
    "tool_node": App(
        tool_node,
        {
            **_line(("clerk#0:0", "clerk"), ("tools#0/look_up[0]#0", "clerk")),
            "tools#0/refund[1]#0": ("clerk", ["clerk#0:0"]),
            "clerk#1:0": ("clerk", ["tools#0/look_up[0]#0", "tools#0/refund[1]#0"]),
        },
        "clerk",
        [],
        [QUESTION],
    ),
    "hand_off": App(
        hand_off,
        _line(
            ("boss#0/model#0:0", "boss"),
            ("boss#0/tools[0]#0/to_billing[0]#0", "boss"),
            ("billing#0/model#0:0", "billing"),
            ("billing#0/tools[0]#0/refund[0]#0", "billing"),
            ("billing#0/model#1:0", "billing"),
        ),
        "billing#0/tools[0]#0/refund[0]#0",
        ["billing"],
        [QUESTION],
    ),
    "agent_as_tool": App(
        agent_as_tool,
        {
            **_line(
                ("model#0:0", "boss"),
                ("tools[0]#0/ask_expert[0]#0", "boss"),
                ("tools[0]#0/ask_expert[0]#0/model#0:0", "expert"),
                ("tools[0]#0/ask_expert[0]#0/tools[0]#0/look_up[0]#0", "expert"),
                ("tools[0]#0/ask_expert[0]#0/model#1:0", "expert"),
            ),
            "model#1:0": ("boss", ["tools[0]#0/ask_expert[0]#0", "tools[0]#0/ask_expert[0]#0/model#1:0"]),
        },
        "expert",
        ["boss"],
        [QUESTION],
    ),
    "conversation": App(
        conversation,
        _line(("talk#0:0", "talk")),
        "talk",
        [],
        [{"messages": [("user", f"turn {i}")]} for i in range(5)],
    ),
    "streaming": App(streaming, _line(("stream#0:0", "stream"), ("last#0:0", "last")), "stream", ["last"]),
    "structured": App(
        structured,
        _line(("schema#0:0", "schema"), ("function#0:0", "function"), ("last#0:0", "last")),
        "schema",
        ["function", "last"],
    ),
    "approval": App(
        approval,
        {
            **_line(("plan#0:0", "plan"), ("draft#1:0", "draft"), ("last#0:0", "last")),
            "draft#0:0": ("draft", ["plan#0:0"]),
        },
        "plan",
        ["draft", "draft", "last"],
        [{"input": "Where is order 7?"}, Command(resume="yes")],
    ),
    "tool_approval": App(
        tool_approval,
        _line(("model#0:0", "clerk"), ("tools[0]#0/refund[0]#0", "clerk"), ("model#1:0", "clerk")),
        "tools[0]#0/refund[0]#0",
        ["clerk"],
        [QUESTION, Command(resume={"decisions": [{"type": "approve"}]})],
    ),
    "asking_tool": App(
        asking_tool,
        {
            **_line(("model#0:0", "clerk"), ("tools[0]#1/pay[0]#0", "clerk"), ("model#1:0", "clerk")),
            "tools[0]#0/pay[0]#0": ("clerk", ["model#0:0"]),
        },
        "tools[0]#1/pay[0]#0",
        ["clerk"],
        [QUESTION, Command(resume="yes")],
    ),
    "failing": App(failing, _line(("plan#0:0", "plan"), ("broken#0:0", "broken")), "plan", ["broken"]),
    "recovering": App(
        recovering,
        {
            **_line(("careful#0:0", "careful"), ("flaky#0:0", "flaky"), ("flaky#0:1", "flaky")),
            **_line(
                ("careful#0:0", "careful"),
                ("flaky#1:0", "flaky"),
                ("flaky#1:1", "flaky"),
                ("last#0:0", "last"),
            ),
        },
        "flaky#1:1",
        ["last"],
    ),
    "functional": App(
        functional,
        {
            "last#0/part[0]#0:0": ("part", []),
            "last#0/part[1]#0:0": ("part", []),
            "last#0:0": ("last", ["last#0/part[0]#0:0", "last#0/part[1]#0:0"]),
        },
        "last#0/part[0]#0:0",
        ["last"],
    ),
}


if __name__ == "__main__":
    from mapl_flow import Store, replay

    url, *pairs = sys.argv[1:]
    replays = {
        name: replay(APPS[name].build(chat(url)), Store().run(run), safe_tools=PASS_ON)
        for name, run in map(str.split, pairs)
    }
    print(json.dumps([EFFECTS, {name: [run.status, run.output, run.drift] for name, run in replays.items()}]))
