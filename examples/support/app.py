"""A support desk in plain LangGraph: a supervisor, two workers with tools, and an editor.

Nothing here knows of mapl-flow. `build` takes any LangChain chat models, by name.
"""

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
ROUTING = [
    SystemMessage("Name the team for each request: shipping or billing."),
    HumanMessage("My invoice is wrong."),
    AIMessage("billing"),
    HumanMessage("My parcel is late."),
    AIMessage("shipping"),
]


@tool
def track(order: int) -> str:
    """Find when an order arrives."""
    return f"Order {order} arrives on {DAYS[order % 5]}."


@tool
def refund(order: int) -> str:
    """Pay an order back."""
    print(f"Money has left the account for order {order}.")
    return f"Order {order} is refunded."


def worker(model, own_tool):
    """Calls its tool, and then tells the customer the result."""
    example = [HumanMessage("It is about order 4410."), AIMessage('{"order": 4410}')]

    def act(state):
        asked = [SystemMessage("Reply with the order's number, as JSON."), *example, state["messages"][-1]]
        return {"messages": [model.bind_tools([own_tool], tool_choice=own_tool.name).invoke(asked)]}

    def report(state):
        result = next(m.text for m in reversed(state["messages"]) if isinstance(m, ToolMessage))
        return {"messages": [model.invoke(f"Tell the customer this: {result}")]}

    graph = StateGraph(MessagesState).add_node(act).add_node("tools", ToolNode([own_tool])).add_node(report)
    graph.add_edge(START, "act").add_conditional_edges("act", tools_condition).add_edge("tools", "report")
    return graph.compile()


def build(agents, checkpointer=None):
    def supervisor(state):
        choice = agents["supervisor"].invoke([*ROUTING, state["messages"][-1]]).text.lower()
        for name in ("shipping", "billing"):
            if name[:4] in choice:
                return Command(goto=name)
        return Command(goto=END, update={"messages": [AIMessage("A colleague will write to you.")]})

    def editor(state):
        return {"messages": [agents["editor"].invoke(f"Make this friendlier: {state['messages'][-1].text}")]}

    graph = StateGraph(MessagesState).add_edge(START, "supervisor").add_node(editor)
    graph.add_node(supervisor, destinations=("shipping", "billing", END))
    for name, own_tool in (("shipping", track), ("billing", refund)):
        graph.add_node(name, worker(agents[name], own_tool)).add_edge(name, "editor")
    return graph.compile(checkpointer, name="support")
