import asyncio
import threading
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from mapl_flow import InputError, Task, record
from mapl_graphs import parallel, sequential, single


def prompts(provider):
    return [request["messages"][-1]["content"] for request in provider.requests]


def test_parallel_agents_run_at_once_and_answer_in_the_order_that_they_were_declared(provider):
    both = threading.Barrier(2, timeout=20)
    provider.answer = lambda request: (both.wait(), request["messages"][-1]["content"])[1]
    team = parallel([provider.agent("z", prompt="Z {input}"), provider.agent("a", prompt="A {input}")])
    for result in (team.invoke({"input": "x"}), asyncio.run(team.ainvoke({"input": "x"}))):
        assert result["output"] == "Z x\n\nA x"
        assert list(result["outputs"].items()) == [("z", "Z x"), ("a", "A x")]


def test_a_sequential_agent_sees_the_answers_before_its_own(provider):
    provider.answer = lambda _: f"answer {len(provider.requests)}"
    team = sequential([provider.agent("a"), provider.agent("b"), provider.agent("c", prompt="Fix: {b}")])
    assert team.invoke({"input": "x"})["output"] == "answer 3"
    assert prompts(provider) == ["x", "x\n\nAnswer from a:\nanswer 1", "Fix: answer 2"]


def test_a_template_is_filled_once_and_other_braces_stay(provider):
    team = single([provider.agent("a", prompt='{Topic}: {input} as {"a": {"b": 1}}, not {{topic}}')])
    team.invoke({"input": "{topic} {0}", "fields": {"topic": "{input}"}})
    assert prompts(provider) == ['{input}: {topic} {0} as {"a": {"b": 1}}, not {topic}']


def test_earlier_messages_come_between_the_system_message_and_the_prompt(provider):
    history = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    single([provider.agent("a", system="0")]).invoke({"input": "3", "messages": history})
    assert [message["content"] for message in provider.requests[0]["messages"]] == ["0", "1", "2", "3"]


def test_a_missing_column_is_found_before_any_call(provider):
    team = single([provider.agent("a", prompt="{topic}")])
    with pytest.raises(InputError, match=r"uses \{topic\}.*It can use: title, input"):
        team.check([Task("x", {"topic": "t"}), Task("y", {"title": "t"})])


def test_a_team_streams_batches_and_keeps_checkpoints(store, provider):
    team = sequential([provider.agent("a"), provider.agent("b", prompt="{a}")], checkpointer=InMemorySaver())
    threads = [{"configurable": {"thread_id": name}} for name in "123"]
    with record(store):
        assert [next(iter(update)) for update in team.stream("x", threads[0])][:2] == ["a", "b"]
        assert [result["output"] for result in team.batch(["y", "z"], threads[1:])] == [
            "echo: echo: y",
            "echo: echo: z",
        ]
    assert team.graph.get_state(threads[2]).values["output"] == "echo: echo: z"
    assert {run.thread: run.output[-1] for run in store.runs()} == {"1": "x", "2": "y", "3": "z"}


def test_a_team_is_a_node_of_another_graph(store, provider):
    class State(TypedDict):
        input: str
        output: str

    outer = StateGraph(State).add_node("inner", single([provider.agent("a")])).add_edge(START, "inner")
    with record(store):
        assert outer.compile(name="app").invoke({"input": "x"})["output"] == "echo: x"
    (run,) = store.runs()
    assert (run.team, [call.address for call in run.calls]) == ("app", ["inner#0/a#0:0"])


@pytest.mark.parametrize(
    ("structure", "names", "message"),
    [
        (single, "ab", "takes one agent"),
        (parallel, "", "at least one"),
        (sequential, "aA", "Two agents are named"),
    ],
)
def test_unsuitable_agents_are_refused(provider, structure, names, message):
    with pytest.raises(InputError, match=message):
        structure([provider.agent(name) for name in names])


@pytest.mark.parametrize("name", ["input", "output", "team.coder", "Research Agent", "réviseur"])
def test_an_agent_can_have_any_ordinary_name(provider, name):
    assert single([provider.agent(name)]).invoke("x")["outputs"] == {name: "echo: x"}
