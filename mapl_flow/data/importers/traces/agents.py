"""Which agent each span belongs to. The innermost name counts, as it does in a recorded run."""

from mapl_flow.data.importers.traces.tree import Node
from mapl_flow.runtime.recording.agent_loops import UNNAMED
from mapl_flow.runtime.recording.places import LOOP_NODES


def name_agents(top: Node) -> None:
    # For each node: the agent of what is within it, the last name given, and the path of graph nodes.
    within: dict[Node | None, tuple[str | None, str | None, list[str]]] = {None: (None, None, [])}
    nodes = top.below()
    for node in nodes:
        agent, given, path = within[node.parent]
        reading, own_path = node.reading, _graph_path(node) or path
        entered = [step.partition(":")[0] for step in own_path if step not in path]
        named = [name for name in entered if name not in LOOP_NODES and "Middleware" not in name]
        # Attributes are often copied to every span below, so a name counts where it is first seen.
        if reading.agent and (reading.agent != given or reading.kind == "agent"):
            agent = given = reading.agent
        elif named:
            agent = named[-1]
        elif entered:
            is_prebuilt = reading.metadata.get("ls_integration") in ("langchain_create_agent", "deepagents")
            agent = agent or (UNNAMED if is_prebuilt else entered[-1])
        node.agent = agent
        inner = (
            (reading.target or reading.tool or node.span.name or agent) if reading.kind == "tool" else agent
        )
        within[node] = (inner, given, own_path)
    _follow_handoffs(nodes)


def _graph_path(node: Node) -> list[str]:
    """The LangGraph nodes around a span, outermost first, each as `name:task`."""
    metadata = node.reading.metadata
    path = metadata.get("langgraph_checkpoint_ns") or metadata.get("langgraph_node")
    steps = path.split("|") if isinstance(path, str) else []
    return [step for step in steps if step.partition(":")[0] and not step.isdecimal()]


def _follow_handoffs(nodes: list[Node]) -> None:
    """Where no span names a call's agent, the hand-offs before and after it may."""
    calls = sorted((node for node in nodes if node.is_call), key=lambda node: node.span.start)
    holder = next((node.agent for node in calls if node.reading.target), None)
    for node in calls:
        node.agent = node.agent or holder
        holder = node.reading.target or holder
