"""Where a recorded run's answer is found, and what an entrypoint is called with again."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from apps import THREAD
from mapl_flow import InputError, Task, Team, evaluate, record, replay
from mapl_flow.runtime.recording.ends import with_output

ASKED = {"messages": "Capital of France?"}


class State(MessagesState):
    question: str
    notes: str
    draft: str
    answer: str
    final_report: str
    output: str
    structured_response: dict


def graph_of(*nodes, name="app"):
    steps = [(f"step{i}", node) for i, node in enumerate(nodes)]
    return StateGraph(State).add_sequence(steps).add_edge(START, "step0").compile(InMemorySaver(), name=name)


def logged(store, graph, *inputs):
    with record(store) as recording:
        for input in inputs:
            graph.invoke(input, THREAD)
    return [store.run(run) for run in recording.run_ids]


@pytest.mark.parametrize(
    ("input", "written", "output"),
    [
        (ASKED, {"draft": "Paris"}, "Paris"),
        (ASKED, {"notes": "A city.", "answer": "Paris"}, "Paris"),
        (ASKED, {"messages": AIMessage("I will look."), "final_report": "Paris"}, "Paris"),
        (ASKED, {"messages": AIMessage("Paris"), "answer": "From a tool."}, "Paris"),
        (ASKED, {"messages": HumanMessage("Paris", name="scout")}, "Paris"),
        (ASKED, {"messages": AIMessage(""), "notes": "A city."}, ""),
        (ASKED, {}, ""),
        (ASKED | {"output": "", "notes": "Given."}, {"draft": "Paris"}, "Paris"),
        ({"question": "Where?"}, {"messages": "Where?", "draft": "Paris"}, "Paris"),
        ({"question": "Where?", "messages": [("ai", "Hello.")]}, {"draft": "Paris"}, "Paris"),
    ],
)
def test_the_answer_is_what_the_run_wrote_and_never_its_question(store, caplog, input, written, output):
    (run,) = logged(store, graph_of(lambda _: written), input)
    assert (run.output, caplog.text) == (output, "")


def test_an_answer_that_is_in_doubt_is_asked_for_once_and_can_be_named_afterwards(store, caplog):
    graph = graph_of(lambda _: {"notes": "A city.", "draft": "Paris"}, name="unsure")
    run, _ = logged(store, graph, ASKED, ASKED | {"notes": "", "draft": ""})
    assert run.output == '{"notes": "A city.", "draft": "Paris"}'
    assert caplog.text.count('Which key holds the answer of "unsure"? Its runs set notes, draft') == 1
    assert with_output(run, "draft").output == "Paris"
    assert with_output(run, lambda state: state["notes"].upper()).output == "A CITY."
    with pytest.raises(InputError, match='ended with no "answer"'):
        with_output(run, "answer")

    old = replace(run, _start={key: value for key, value in run.start.items() if key != "end"})
    assert with_output(old, "draft").output == "Paris"
    with pytest.raises(InputError, match="stored without its answer"):
        with_output(replace(old, output=old.input), "draft")


@pytest.mark.parametrize("key", ["output", "structured_response", "final_report"])
def test_an_earlier_turns_answer_is_not_this_ones_unless_it_is_given_again(store, key):
    def reply(state):
        if state["messages"][-1].text == "Hm.":
            return {**state, "messages": AIMessage("Pardon?")}
        return {key: {"city": "Paris"} if key == "structured_response" else "Paris"}

    graph = graph_of(graph_of(reply).copy({"checkpointer": None}))
    runs = logged(store, graph, ASKED, {"messages": "Hm."}, ASKED)
    assert [("Paris" in run.output, run.output == "Pardon?") for run in runs] == [(1, 0), (0, 1), (1, 0)]
    assert replay(graph, runs[1]).output == "Pardon?"
    for output in (key, lambda state: state[key]):
        (run,) = logged(store, Team(graph, name="app", output=output), {"messages": "Hm."})
        assert (run.status, run.output, f'no "{key}"' in run.error) == ("failed", "", True)


def test_a_resumed_run_keeps_what_it_wrote_before_it_stopped_and_not_what_an_earlier_turn_did(store):
    def write(state):
        return {"draft": "Paris"} if state["messages"][1:] else {"output": "Hello."}

    graph = graph_of(write, lambda state: {"notes": interrupt("Send?")} if "draft" in state else {})
    *_, run = logged(store, graph, {"messages": "Hi."}, ASKED, Command(resume=""))
    assert (run.status, run.output) == ("ok", "Paris")


def test_score_reads_a_bare_graphs_runs_by_the_team_files_output(cli, store):
    logged(store, graph_of(lambda _: {"notes": "Paris", "draft": "Rome"}), ASKED)
    Path("app.py").write_text(
        "import sys\n"
        f"graph = sys.modules[{__name__!r}].graph_of(lambda _: None)\n"
        "def right(task, run): return run.output == 'Paris'"
    )
    Path("team.yaml").write_text("name: app\ngraph: app.py:graph\nreward: app.py:right\noutput: notes")
    assert cli("score", "team.yaml", "--json").json["mean"] == 1


@dataclass
class Order:
    item: str
    count: int


class Topic(TypedDict):
    topic: str
    words: int


def flow_of(kind, got):
    def flow(given, *, previous=None):
        got.append((given, previous))
        return entrypoint.final(value="done", save=Order("seen", len(got)))

    flow.__annotations__ = {} if kind is Any else {"given": kind}
    return entrypoint(InMemorySaver())(flow)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (str, "cats"),
        (Any, "cats"),
        (list[str], ["cats", "dogs"]),
        (Any, [1, 2]),
        (Any, [HumanMessage("Hi.")]),
        (Any, Order("tea", 2)),
        (dict, {"topic": "cats", "words": 5}),
        (dict, {"input": "cats", "words": 5}),
    ],
)
def test_an_entrypoint_is_replayed_and_evaluated_with_what_it_had(store, kind, given):
    flow = flow_of(kind, got := [])
    _, run = logged(store, flow, given, given)
    assert replay(flow, run).drift == ()
    evaluate(Team(flow, name="app"), [run.task], reward=lambda task, run: 1, progress=False)
    assert got[1:] == [(given, Order("seen", 1))] * 3


@pytest.mark.parametrize(
    ("kind", "task", "given"),
    [
        (str, Task("cats"), "cats"),
        (int, Task("7"), 7),
        (list[int], Task("[1, 2]"), [1, 2]),
        (list[AnyMessage], Task("Hi."), [HumanMessage("Hi.")]),
        (Order, Task("tea", {"count": "2"}), Order("tea", 2)),
        (Topic, Task("cats", {"words": 5}), {"topic": "cats", "words": 5}),
        (Any, Task("cats"), {"input": "cats", "fields": {}}),
    ],
)
def test_a_task_becomes_what_an_entrypoints_annotation_asks_for(kind, task, given):
    Team(flow_of(kind, got := []), name="app").invoke(task, THREAD)
    assert got == [(given, None)]


def test_a_task_that_does_not_fit_an_entrypoint_is_refused_by_name():
    with pytest.raises(InputError, match="cannot be given the task 'tea': count is missing"):
        Team(flow_of(Order, []), name="app").check([Task("tea")], reward=False)
