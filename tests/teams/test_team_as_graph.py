"""A team stands wherever its compiled graph did, and keeps its version there."""

import asyncio

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.pregel import Pregel
from langgraph.types import Command, StateUpdate, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_swarm

from apps import chat
from mapl_flow import Team
from mapl_flow.models.agent_weights import Weights
from mapl_flow.runtime.scopes import teams_of
from provider import calls_to

THREAD = {"configurable": {"thread_id": "1"}}
ASKED = {"messages": [("user", "hi")]}


def version(_):
    return {"messages": [AIMessage(teams_of()[0].version_name if teams_of() else "none")]}


def ask(_):
    return {"messages": [AIMessage(interrupt("Well?"))]}


def line(*nodes, **options):
    named = [node if isinstance(node, tuple) else (node.__name__, node) for node in nodes]
    return StateGraph(MessagesState).add_sequence(named).add_edge(START, named[0][0]).compile(**options)


def at_v1(graph, name="desk"):
    return Team(graph, name=name).with_weights("v1", lambda _: Weights())


def said(state):
    return [message.text for message in state["messages"]]


def test_a_team_describes_itself_as_its_graph_does():
    graph = line(("inner", line(version)), ask)

    def described(one):
        schemas = one.get_input_jsonschema(), one.get_output_jsonschema(), one.get_context_jsonschema()
        drawn = one.get_graph(xray=True).draw_mermaid()
        return schemas, drawn, list(one.get_subgraphs()), one.builder, one.stream_channels_list, one.InputType

    assert described(at_v1(graph))[:-1] == described(graph)[:-1]
    assert list(at_v1(graph)._repr_mimebundle_()) == ["text/plain"]


def test_a_thread_is_read_edited_and_resumed_through_the_team():
    team = at_v1(line(ask, version, checkpointer=InMemorySaver()))
    team.invoke(ASKED, THREAD)
    assert team.get_state(THREAD).interrupts[0].value == "Well?"
    team.update_state(THREAD, {"messages": ["one"]})
    team.bulk_update_state(THREAD, [[StateUpdate({"messages": ["two"]}, START)]])

    async def go_on():
        await team.aupdate_state(THREAD, {"messages": ["three"]}, START)
        await team.ainvoke(Command(resume="yes"), THREAD)
        return await team.aget_state(THREAD), [one async for one in team.aget_state_history(THREAD, limit=1)]

    state, history = asyncio.run(go_on())
    assert said(state.values) == ["hi", "one", "two", "three", "yes", "v1"]
    assert history == list(team.get_state_history(THREAD, limit=1))


def test_an_edge_that_an_update_follows_is_at_the_teams_version():
    builder = StateGraph(MessagesState).add_node("a", ask).add_node("v1", ask).add_edge(START, "a")
    builder.add_conditional_edges("a", lambda state: "v1" if said(version(state)) == ["v1"] else END)
    team = at_v1(builder.compile(InMemorySaver()))
    assert team.get_state(team.update_state(THREAD, ASKED, "a")).next == ("v1",)


def test_every_way_to_run_it_keeps_the_version():
    team = at_v1(line(("inner", line(version))))

    async def events():
        return [one async for one in team.astream_events(ASKED)][-1]["data"]["output"]

    states = [
        *team.batch([ASKED, "hi"]),
        team.with_config(tags=["a"]).invoke("hi"),
        team.invoke(ASKED, version="v2").value,
        next(team.stream(ASKED, stream_mode=["updates"], subgraphs=True))[2]["version"],
        asyncio.run(events()),
    ]
    assert [said(state)[-1] for state in states] == ["v1"] * 6
    assert [message.text for message, _ in team.stream(ASKED, stream_mode="messages")] == ["v1"]


def test_a_bound_limit_of_steps_holds():
    loop = StateGraph(MessagesState).add_node("again", lambda _: steps.append(1)).add_edge(START, "again")
    team, steps = at_v1(loop.add_edge("again", "again").compile()), []
    with pytest.raises(GraphRecursionError):
        team.with_config(recursion_limit=210).with_config(tags=["a"]).invoke(ASKED)
    assert len(steps) == 210


def test_a_server_gives_a_copy_its_checkpointer():
    team = at_v1(line(version))
    served = team.copy(update={"checkpointer": InMemorySaver(), "store": None})
    assert (isinstance(team, Pregel), callable(team), team.checkpointer) == (True, False, None)
    served.invoke(ASKED, THREAD)
    assert said(served.get_state(THREAD).values) == ["hi", "v1"]


def test_as_a_node_it_shares_its_parents_thread():
    parent = line(("desk", at_v1(line(("inner", line(ask)), version))), checkpointer=InMemorySaver())
    parent.invoke(ASKED, THREAD)
    assert [name for name, _ in parent.get_subgraphs(recurse=True)] == ["desk", "desk|inner"]
    innermost = parent.get_state(THREAD, subgraphs=True).tasks[0].state.tasks[0].state
    assert innermost.next == ("ask",)
    parent.update_state(innermost.config, {"messages": ["one"]})
    assert said(parent.invoke(Command(resume="yes"), THREAD)) == ["hi", "one", "yes", "v1"]


def test_an_entrypoint_is_given_text_as_it_is():
    assert Team(entrypoint()(lambda text: text.upper()), name="flow").invoke("hi") == "HI"


@pytest.mark.parametrize("library", ["supervisor", "swarm", "deepagents"])
def test_it_is_an_agent_of_other_libraries(provider, library):
    team, model = at_v1(line(version)), chat(provider.url)
    task = ("task", {"subagent_type": "desk", "description": "Go"})
    answers = [calls_to(task if library == "deepagents" else ("transfer_to_desk", {})), "done"]
    provider.answer = lambda _: answers.pop(0)
    app = {
        "supervisor": lambda: create_supervisor([team], model=model).compile(),
        "swarm": lambda: create_swarm(
            [team, create_agent(model, name="b")], default_active_agent="desk"
        ).compile(),
        "deepagents": lambda: create_deep_agent(
            model, subagents=[{"name": "desk", "description": "Helps.", "runnable": team}]
        ),
    }[library]()
    assert "v1" in said(app.invoke(ASKED))
