"""An evaluation or a rollout of a logged task starts where the logged run started."""

import asyncio
import functools
import operator
import pickle
import shelve
import threading
import time
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from mapl_flow import Task, Team, delete_runs, evaluate, read_tasks, record, replay
from mapl_flow.data.tasks.read import as_tasks
from mapl_flow.evaluation.compare import score_teams
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.logged_outputs import with_outputs
from mapl_flow.jobs.rollouts import Rollouts


class State(TypedDict, total=False):
    input: str
    output: str


@dataclass
class Context:
    plan: str = "free"
    api_key: str = "default"
    lock: Any = field(default_factory=threading.Lock)


def graph_of(node, **options):
    builder = StateGraph(State, context_schema=Context).add_node("answer", node)
    return builder.add_edge(START, "answer").compile(name="desk", **options)


def plans(state, config: RunnableConfig, runtime: Runtime[Context]):
    own = [config[part].get(key, "free") for part, key in (("configurable", "plan"), ("metadata", "tier"))]
    return {"output": " ".join([*own, (runtime.context or Context()).plan])}


def premium(task, run):
    return run.output.count("premium") / 3


def log(store, graph, text="x", plan="premium"):
    with record(store):
        config = {"configurable": {"plan": plan}, "metadata": {"tier": plan}}
        graph.invoke({"input": text}, config, context=Context(plan))


def outputs(store, graph, origin="eval", text="x", **options):
    return [run.output for run in Rollouts(Team(graph), [Task(text)], store, origin, **options)]


def test_a_logged_task_keeps_its_id_and_gets_its_settings(store, cli):
    log(store, graph := graph_of(plans))
    assert [task.id for task in read_tasks("logged", team="desk")] == [Task("x").id]
    assert evaluate(Team(graph), "logged", reward=premium, progress=False).mean == 1
    Path("app.py").write_text(f"from {__name__} import *\ngraph = graph_of(plans)\n")
    Path("desk.yaml").write_text("graph: app.py:graph\nreward: app.py:premium\n")
    assert cli("run", "desk.yaml", "--tasks", "logged", "--json").json["output"] == "free free free"
    assert cli("eval", "desk.yaml", "--tasks", "logged", "--json", "--samples", 2).json["mean"] == 1
    assert outputs(store, graph, "rollout") == ["premium premium premium"]
    assert outputs(store, graph, text="new") == ["free free free"]


def test_another_team_and_another_process_can_be_given_them(store):
    log(store, graph_of(plans))
    team = Team(graph_of(plans), name="other")
    job = Rollouts(team, [Task("x")], store, "eval", logged_by="desk")
    shipped = [pickle.loads(pickle.dumps(attempt.maker()))(team) for attempt in job.attempts()]
    assert [run.output for run in run_job(shipped, store)] == ["premium premium premium"]


def test_of_several_a_task_gets_the_same_in_every_job_and_an_evaluations_samples_get_each(store):
    graph, texts = graph_of(plans), "abcdefgh"
    for text in texts:
        for plan in ("premium", "basic"):
            log(store, graph, text, plan)
    first = [outputs(store, graph, text=text, seed=0)[0] for text in texts]
    assert len(set(first)) == 2
    for text, own in zip(texts, first, strict=True):
        assert outputs(store, graph, "rollout", text, samples=2, seed=1) == [own] * 2
        assert set(outputs(store, graph, "eval", text, samples=2)) == set(first)


def test_a_tools_logged_result_is_that_of_the_same_user(store):
    @tool
    def balance(config: RunnableConfig) -> str:
        """Look it up."""
        return config["configurable"]["plan"]

    def answer(state, config: RunnableConfig):
        return {"output": f"{config['configurable']['plan']} {balance.invoke({})}"}

    for plan in "ab":
        log(store, graph_of(answer), plan=plan)
    assert sorted(outputs(store, graph_of(answer), samples=2)) == ["a a", "b b"]


def test_a_key_and_a_live_object_keep_their_defaults_and_the_thread_is_a_new_one(store):
    def answer(state, config: RunnableConfig, runtime: Runtime[Context]):
        own, context = config["configurable"], runtime.context
        with context.lock:
            said = [context.plan, context.api_key, own.get("token", "default"), own["thread_id"] == "7"]
        return {"output": str(said)}

    saver = InMemorySaver()
    with record(store):
        config = {"configurable": {"thread_id": "7", "token": "hers"}}
        graph_of(answer, checkpointer=saver).invoke(
            {"input": "x"}, config, context=Context("premium", "hers")
        )
    kept = list(saver.list(None))
    for graph in (graph_of(answer), graph_of(answer, checkpointer=saver)):
        assert outputs(store, graph) == [str(["premium", "default", "default", False])]
    assert list(saver.list(None)) == kept


@pytest.mark.parametrize("is_async", [False, True])
def test_a_default_that_the_graph_binds_is_its_own_and_a_callers_value_wins(store, is_async):
    def bound(plan):
        return graph_of(plans).with_config(configurable={"plan": plan})

    with record(store):
        asyncio.run(bound("old").ainvoke({"input": "y"})) if is_async else bound("old").invoke({"input": "y"})
    log(store, bound("old"))
    assert [outputs(store, bound("new"), text=text)[0].split()[0] for text in "xy"] == ["premium", "new"]


def test_they_hold_after_an_interrupt(store):
    def asks(state, config: RunnableConfig, runtime: Runtime[Context]):
        interrupt("May I?")
        return plans(state, config, runtime)

    log(store, graph_of(plans))
    (run,) = Rollouts(Team(graph_of(asks), resume="yes"), [Task("x")], store, "eval")
    assert run.output == "premium premium premium"


def test_teams_that_are_compared_get_the_same(store):
    log(store, graph_of(plans))
    teams = {name: Team(graph_of(plans), name=name, reward=premium) for name in ("desk", "other")}
    score_teams(teams, "logged", progress=False)
    assert [run.reward for run in store.runs(origin="eval")] == [1, 1]


class Desk(TypedDict, total=False):
    question: str
    language: str
    history: Annotated[list[str], operator.add]
    answer: str


def one_node(state, node, **options):
    builder = StateGraph(state).add_node("node", node).add_edge(START, "node")
    return builder.compile(name="desk", **options)


def remembers(state):
    return {"history": [state["question"]], "answer": f"{state['history']} {state['question']}"}


def converse(store, app, key="question", **threads):
    with record(store):
        for thread, texts in threads.items():
            for text in texts:
                app.invoke({key: text}, {"configurable": {"thread_id": thread}})
    return [run.output for run in store.runs(origin="live")]


def again(store, team, origin="eval", tasks=None, **options):
    """As on another process's workers."""
    job = Rollouts(team, tasks or read_tasks("logged", team="desk"), store, origin, **options)
    return list(run_job([pickle.loads(pickle.dumps(one.maker()))(team) for one in job.attempts()], store))


def said(*arguments, **options):
    return [run.output or run.error for run in again(*arguments, **options)]


@pytest.mark.parametrize("origin", ["eval", "rollout"])
@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["a server's checkpointer", "its own"])
def test_a_turn_has_its_threads_whole_state_and_is_a_task_of_its_own(store, origin, saver):
    app = one_node(Desk, remembers, checkpointer=InMemorySaver())
    live = converse(store, app, a=["Order 1", "Cancel"], b=["Order 2", "Cancel"], c=["Order 1", "Cancel"])
    team = Team(one_node(Desk, remembers, checkpointer=saver), input="question")
    assert said(store, team, origin) == live[:4]
    assert team.graph.checkpointer is saver and not (saver and list(saver.list(None)))


def test_a_live_job_and_a_users_own_task_get_no_logged_state(store):
    team = Team(one_node(Desk, remembers, checkpointer=InMemorySaver()), input="question")
    converse(store, team, a=["Order 1", "Cancel"])
    # As release 0.1 stored it.
    store.writer.submit(replace(store.run(list(store.runs())[-1].id), task=Task("Cancel"))).result()
    assert said(store, team)[1] == "['Order 1'] Cancel"
    assert said(store, team, tasks=as_tasks(["Cancel"])) == ["[] Cancel"]
    assert said(store, team, "live")[1] == "[] Cancel"


def test_a_renamed_key_and_a_new_one_come_from_the_task_and_the_rest_from_the_log(store):
    class Edited(BaseModel):
        query: str
        tone: str
        history: Annotated[list[str], operator.add] = []
        answer: str = ""

    converse(store, one_node(Desk, remembers, checkpointer=InMemorySaver()), a=["Order 1", "Cancel"])
    graph = one_node(Edited, lambda state: {"answer": f"{state.history} {state.query} {state.tone}"})
    team = Team(graph, input=lambda task: {"query": task.input, "tone": "dry"})
    assert said(store, team) == ["[] Order 1 dry", "['Order 1'] Cancel dry"]


def test_another_graph_gets_the_conversation_once(store):
    class Other(MessagesState):
        input: str
        output: str

    class Plain(TypedDict):
        messages: list[Any]
        output: str

    app = one_node(MessagesState, lambda _: {"messages": [("ai", "Yes")]}, checkpointer=InMemorySaver())
    converse(store, app, "messages", a=["One", "Two"])
    for state, counts in ((Other, ["0", "2"]), (Plain, ["1", "3"])):
        graph = one_node(state, lambda state: {"output": str(len(state["messages"]))})
        assert said(store, Team(graph, name="other"), logged_by="desk") == counts


@pytest.mark.parametrize("origin", ["eval", "live"])
def test_an_image_is_sent_as_one(store, origin):
    parts = [{"type": "text", "text": "Total?"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
    app = one_node(MessagesState, lambda state: {"messages": [("ai", repr(state["messages"][-1].content))]})
    live = converse(store, app, "messages", a=[[{"role": "user", "content": parts}]])
    assert said(store, Team(app), origin) == live == [repr(parts)]


@pytest.mark.parametrize(
    ("where", "origin"),
    [("question", "eval"), ("question", "live"), (lambda task: {"question": task.input}, "eval")],
)
def test_several_texts_go_to_their_own_keys(store, where, origin):
    app = one_node(Desk, lambda state: {"answer": f"{state['question']} in {state['language']}"})
    with record(store):
        app.invoke({"question": "Where?", "language": "French"})
    assert said(store, Team(app, input=where), origin) == ["Where? in French"]


def test_what_was_redacted_stays_so_and_a_key_keeps_its_default(store):
    class Keyed(Desk):
        api_key: str

    def node(state):
        return {"history": [state["question"]], "answer": f"{state['history']} {state.get('api_key')}"}

    team = Team(one_node(Keyed, node, checkpointer=InMemorySaver()), input="question")
    with record(store, redact=lambda text: text.replace("Ann", "[name]")):
        for text in ("I am Ann", "Who?"):
            team.invoke({"question": text, "api_key": "hers"}, {"configurable": {"thread_id": "a"}})
    assert said(store, team) == ["[] None", "['I am [name]'] None"]


def refunds(amount=5, paid=None, **options):
    @tool
    def refund(amount: int) -> str:
        """Pay back."""
        paid.append(amount)
        return "paid"

    def node(state):
        call = {"name": "refund", "args": {"amount": amount, "order": state["input"]}, "id": str(id(state))}
        return {"output": refund.invoke({"amount": amount}) if interrupt(call) == "yes" else "refused"}

    return graph_of(node, checkpointer=InMemorySaver(), **options)


def approve(store, app, **answers):
    with record(store, redact=lambda text: text.replace("Ann", "[name]")):
        for text, inputs in answers.items():
            for input in ({"input": text}, *inputs):
                app.invoke(input, {"configurable": {"thread_id": text}})


def test_a_persons_answer_is_given_to_the_same_question_and_lets_nothing_through(store):
    approve(store, refunds(paid=(paid := [])), Ann=[Command(resume="yes")], b=[Command(resume="no")])
    assert said(store, Team(refunds(paid=paid))) == ["paid", "refused"]
    assert said(store, Team(refunds(paid=paid), resume="no")) == ["refused"] * 2
    assert {run.status for run in again(store, Team(refunds(paid=paid)), "live")} == {"interrupted"}
    assert paid == [5]
    assert "Ann" not in str(store.run(next(iter(store.runs())).id).start["resumes"])


def test_a_run_is_left_out_if_no_logged_answer_holds(store):
    edit = Command(resume="yes", update={"input": "other"})
    approve(store, refunds(paid=[]), a=[Command(resume="yes")], b=[], c=[edit])
    assert [run.status for run in again(store, Team(refunds()))] == ["ok", "cancelled", "cancelled"]
    assert said(store, Team(refunds(500)))[0].startswith(
        "The graph was interrupted, and the log has no answer"
    )


def test_a_breakpoint_is_passed_where_the_logged_run_passed_it(store):
    app = refunds(paid=[], interrupt_before=["answer"])
    approve(store, app, a=[None, Command(resume="yes")])
    assert said(store, Team(app)) == ["paid"]


def test_questions_that_are_asked_at_once_each_get_their_own_answer(store):
    builder = StateGraph(Desk)
    for name in "xy":
        builder.add_node(name, lambda _, name=name: {"history": [interrupt(name)]}).add_edge(START, name)
    team = Team(builder.compile(InMemorySaver(), name="desk"), input="question", output="history")
    with record(store):
        config = {"configurable": {"thread_id": "a"}}
        for one in team.invoke("Go", config)["__interrupt__"]:
            team.invoke(Command(resume={one.id: one.value.upper()}), config)
    assert said(store, team) == ['["X", "Y"]']


def test_a_runs_end_holds_only_what_it_added_to_a_dictionary_and_another_output_gets_it_whole(store):
    class Files(State):
        files: Annotated[dict[str, str], operator.or_]

    def node(state):
        return {"files": {state["input"]: "text"}, "output": "Done"}

    team = Team(one_node(Files, node, checkpointer=InMemorySaver()), output="output")
    converse(store, team, "input", a="xy")
    runs = list(store.runs())
    assert store.run(runs[1].id).start["end"]["values"]["files"] == {"y": "text"}
    assert with_outputs(runs, "files", store)[1].output == '{"x": "text", "y": "text"}'


def test_a_value_that_cannot_be_read_costs_no_run(store):
    (closed := shelve.Shelf({})).close()
    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    app = one_node(Desk, lambda _: {"answer": "Done", "language": [closed, deep]})
    assert converse(store, Team(app, input="question", output="answer"), a=["Hi"]) == ["Done"]


def test_a_copy_of_one_users_start_is_deleted_with_that_run_though_another_asked_the_same(store):
    def answer(_, runtime: Runtime[Context]):
        return {"output": runtime.context.plan}

    team = Team(graph_of(answer), reward=lambda *_: 1)
    with record(store) as recording:
        for plan in ("ann's", "bob's"):
            team.invoke({"input": "Which plan?"}, context=Context(plan))
    evaluate(team, "logged", samples=2, progress=False)
    delete_runs(recording.run_ids[0], store=store)
    assert sorted((run.origin, run.output) for run in store.runs()) == [("eval", "bob's"), ("live", "bob's")]


def test_a_users_own_task_gets_no_logged_users_settings(store):
    log(store, graph := graph_of(plans))
    assert said(store, Team(graph), tasks=as_tasks(["x"])) == ["free free free"]


@dataclass
class Required:
    plan: str
    locks: list[Any] = field(default_factory=lambda: ["default"])


class RequiredModel(BaseModel):
    plan: str
    locks: list[Any] = ["default"]


@pytest.mark.parametrize("kind", [dict, Required, RequiredModel])
def test_a_setting_that_holds_a_live_object_keeps_its_own_default(store, kind):
    def answer(_, config: RunnableConfig, runtime: Runtime[Any]):
        own = runtime.context if kind is dict else vars(runtime.context)
        locks = [one.get("locks", ["default"]) for one in (own, config["configurable"])]
        return {"output": f"{own['plan']} {locks}"}

    locks, graph = [threading.Lock()], one_node(State, answer)
    with record(store):
        graph.invoke({"input": "x"}, {"configurable": {"locks": locks}}, context=kind(plan="a", locks=locks))
    assert said(store, Team(graph)) == ["a [['default'], ['default']]"]


def test_an_input_function_gives_what_holds_a_live_object_in_every_turn(store):
    class Given(MessagesState):
        context: Context
        output: str

    def answer(state):
        with state["context"].lock:
            found = ToolMessage("Found", tool_call_id="1", artifact=threading.Lock)
            return {"output": str(len(state["messages"])), "messages": [found]}

    def given(task):
        return {"messages": [("user", task.input)], "context": Context()}

    class AsItIs:
        def dumps_typed(self, value):
            return "object", copy(value) if isinstance(value, dict | list) else value

        def loads_typed(self, data):
            return data[1]

    team = Team(one_node(Given, answer, checkpointer=InMemorySaver(serde=AsItIs())), input=given)
    with record(store):
        for text in "ab":
            team.invoke(given(Task(text)), {"configurable": {"thread_id": "1"}})
    assert said(store, team) == ["1", "3"]


@pytest.mark.parametrize(
    ("made", "read"),
    [
        (lambda at: at, lambda at: at - time.time()),
        (lambda at: int(at * 1000), lambda at: at / 1000 - time.time()),
        (lambda at: datetime.fromtimestamp(at, UTC), lambda at: at.timestamp() - time.time()),
        (
            lambda at: datetime.fromtimestamp(at, UTC).isoformat(),
            lambda at: datetime.fromisoformat(at).timestamp() - time.time(),
        ),
        (lambda _: 0.123456, lambda at: at - time.monotonic()),
    ],
)
def test_a_logged_deadline_leaves_a_later_run_as_much_time(store, monkeypatch, made, read):
    def answer(state, config: RunnableConfig):
        own = config["configurable"]
        return {"output": f"{read(own['deadline']) > 0} {own['due']} {own['expires']} {own['timeout']}"}

    graph, real = graph_of(answer), time.time
    others = {"due": real() + 60, "expires": real() + 10**6, "timeout": 2.5}
    with record(store):
        graph.invoke({"input": "x"}, {"configurable": {"deadline": made(real() + 600), **others}})
    (logged,) = store.runs()
    monkeypatch.setattr(time, "time", lambda: real() + 10**5)
    later = [*outputs(store, graph), replay(graph, logged, store=store).output]
    assert later == [" ".join(map(str, [True, *others.values()]))] * 2


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ"])
def test_a_moved_deadline_keeps_its_form(store, monkeypatch, form):
    def answer(state, config: RunnableConfig):
        return {"output": str(datetime.strptime(config["configurable"]["expires_at"], form).date())}

    graph, real = graph_of(answer), time.time
    soon = datetime.now(UTC if "Z" in form else None) + timedelta(hours=1)
    with record(store):
        graph.invoke({"input": "x"}, {"configurable": {"expires_at": soon.strftime(form)}})
    monkeypatch.setattr(time, "time", lambda: real() + 10**6)
    assert outputs(store, graph)[0] > str(soon.date())


@pytest.mark.parametrize("made", [lambda at: at, datetime.isoformat, lambda at: int(at.timestamp())])
@pytest.mark.parametrize("shown", [str, repr])
def test_a_time_that_a_model_was_told_stays_in_a_replay(store, monkeypatch, made, shown):
    llm = FakeListChatModel(responses=["Yes."])

    def answer(state, config: RunnableConfig):
        return {"output": llm.invoke(f"The seat is held to {shown(config['configurable']['until'])}").text}

    graph, real = graph_of(answer), time.time
    with record(store):
        graph.invoke(
            {"input": "x"}, {"configurable": {"until": made(datetime.now(UTC) + timedelta(hours=3))}}
        )
    monkeypatch.setattr(time, "time", lambda: real() + 10**5)
    assert replay(graph, next(store.runs()), store=store).drift == ()
