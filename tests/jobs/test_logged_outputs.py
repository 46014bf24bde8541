"""A score or a verdict holds only for the answer that it was given for."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph

from apps import THREAD
from judges import by_length
from mapl_flow import Task, Team, Trainer, load_team, record, train
from mapl_flow.core.records import now
from mapl_flow.evaluation.counterfactual.branching import branch
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.jobs.comparisons import compare_all
from mapl_flow.jobs.logged_outputs import outdated, with_outputs
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.jobs.scores import score_all


class State(TypedDict, total=False):
    input: str
    email: str
    reply: str


def write(state):
    size = int(state["input"])
    return {"email": "e" * size, "reply": "r" * (10 - size)}


graph = StateGraph(State).add_node(write).add_edge(START, "write").compile(name="desk")


def length(task, run):
    return len(run.output)


@pytest.fixture(autouse=True)
def files(provider):
    provider.answer = by_length
    Path("app.py").write_text(f"from {__name__} import graph, length\n")
    Path("judge.yaml").write_text(f"model: openai/j\nrubric: Long.\napi_base: {provider.url}\n")


def team_file(output, reward="app.py:length"):
    Path("team.yaml").write_text(
        f"name: desk\ngraph: app.py:graph\nreward: {reward}\n" + f"output: {output}\n" * bool(output)
    )
    return "team.yaml"


def log(store, by, *sizes):
    if by == "a job":
        return list(Rollouts(Team(graph), list(map(Task, sizes)), store, "live"))
    with record(store):
        for size in sizes:
            (graph if by == "a graph" else Team(graph, output="reply")).invoke({"input": size})
    return list(store.runs())


@pytest.mark.parametrize("by", ["a graph", "a team", "a job"])
def test_score_follows_the_output_and_scores_each_answer_once(store, cli, by):
    log(store, by, "3")
    steps = [(None, 7, 1), ("reply", 7, 0), ("email", 3, 1), ("email", 3, 0), (None, 7, 1)]
    for output, mean, scored in steps:
        result = cli("score", team_file(output), "--json").json
        assert (result["mean"], result["scored"], next(store.runs()).reward) == (mean, scored, mean)


def test_a_judge_is_asked_about_the_new_answer_once(store, cli, provider):
    log(store, "a graph", "3")
    for output in (None, "email", "email"):
        cli("score", team_file(output, "judge.yaml"), "--yes")
    assert ["eee" in str(request) for request in provider.requests] == [False, True]


@pytest.mark.parametrize("reward", ["app.py:length", "judge.yaml"])
def test_a_verdict_on_other_answers_is_outdated_and_score_removes_it(store, cli, reward):
    with record(store):
        graph.invoke({"input": "3"})
        replies = {"email": "e" * 9, "reply": "r"}
        other = StateGraph(State).add_node("write", lambda _: replies).add_edge(START, "write")
        other.compile(name="desk").invoke({"input": "3"})
    for output, then in (("email", None), (None, "email")):
        team = load_team(team_file(output, reward))
        runs = with_outputs(list(store.runs()), team.output, store)
        scores = dict(
            zip((run.id for run in runs), score_all(team.reward, runs, store, reuse=True), strict=True)
        )
        compare_all(team.reward, [runs], store, scores=scores)
        cli("score", "team.yaml", "--yes")
        (verdict,) = store.preferences()
        assert [outdated([verdict], where, store, now()) for where in (output, then)] == [[], [verdict]]
        cli("score", team_file(then, reward), "--yes")
        assert not store.preferences()


def test_a_training_learns_from_the_new_answers_and_from_no_verdict_on_the_old(store, cli, monkeypatch):
    first, second = log(store, "a graph", "3", "3")
    name = cli("score", team_file(None), "--json").json["reward"]
    store.add_preference(first.id, second.id, source="function", name=name)
    seen = []

    class Reading(Trainer):
        def fit(self, training):
            seen.append(([run.reward for run in training.logged_runs()], len(training.preferences())))
            raise StopAsyncIteration

    monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: Reading)
    for output in (None, "email"):
        with pytest.raises(StopAsyncIteration):
            train("reading", load_team(team_file(output)), store=store)
    assert seen == [([7, 7], 1), ([3, 3], 0)]


def test_a_teams_function_is_applied_to_the_log_only_if_it_is_another(store):
    def whole(state):
        return state["email"] + state["reply"]

    with record(store):
        Team(graph, output=whole).invoke({"input": "1"})
    (run,) = store.runs()
    assert with_outputs([run], whole, store)[0] is run
    assert with_outputs([run], lambda state: state["email"], store)[0].output == "e"


def test_branch_judges_its_stored_pairs_again_by_the_new_output(store, cli, provider):
    agent, said = provider.agent("writer"), iter("39")
    provider.answer = lambda _: next(said)
    asking = StateGraph(State).add_node("ask", lambda _: write({"input": agent.invoke("?").text}))
    asking = asking.add_edge(START, "ask").compile(name="desk")
    with record(store):
        asking.invoke({"input": "x"})
    (logged,), won = store.runs(), []
    for output in (None, "email"):
        team = Team(asking, output=output, reward=length)
        branch(
            Replayer(team, store), team, [logged], agents=(), samples=1, seed=0, concurrency=1, confirm=bool
        )
        won.append([one.winner == logged.id for one in store.preferences()])
    assert won == [[True], [False]]


class Chat(MessagesState):
    input: str
    email: str
    reply: str
    rows: list[dict[str, int]]


def chat(**written):
    return StateGraph(Chat).add_node("write", lambda _: written).add_edge(START, "write").compile(name="desk")


def texts(state):
    return " ".join(one.text for one in state["messages"])


@pytest.mark.parametrize("then", [None, "email", lambda state: state["messages"][-1].text])
@pytest.mark.parametrize(
    "now",
    [
        texts,
        lambda state: state["messages"][-2].text,
        lambda state: len(state["messages"]),
        lambda state: (state["input"], state["reply"], state["email"], state.get("rows")),
        lambda state: state["reply"],
        lambda state: state["missing"],
        "reply",
        "messages",
    ],
)
def test_a_new_output_gives_a_logged_turn_what_it_gives_a_live_one(store, then, now):
    def turns(output):
        def write(state):
            said = {"messages": [("ai", "First"), ("ai", "Second")], "email": "Hello"}
            return said | ({} if "reply" in state else {"reply": "Once"})

        app = StateGraph(Chat).add_node(write).add_edge(START, "write").compile(InMemorySaver(), name="desk")
        with record(store) as recording:
            for text in "xy":
                Team(app, output=output).invoke({"input": text, "messages": text}, THREAD)
        return list(map(store.run, recording.run_ids))

    logged, live = with_outputs(turns(then), now, store), turns(now)
    assert [(run.status, run.output) for run in logged] == [(run.status, run.output) for run in live]


@pytest.mark.parametrize(
    ("now", "answer"),
    [
        (lambda state: state["messages"][-1].text if state["messages"] else "", "Last"),
        (lambda state: next(one.text for one in reversed(state["messages"])), "Last"),
        (lambda state: state["messages"][-1:][0].text, "Last"),
        ("messages", "Last"),
        (texts, None),
        (lambda state: state["messages"][0].text, None),
        (lambda state: len(state["messages"]), None),
        (lambda state: len(state.get("rows") or ()), None),
        (lambda state: state["reply"] is None, None),
        ("rows", None),
    ],
)
def test_a_run_is_left_out_if_the_log_lacks_what_the_new_output_reads(store, caplog, now, answer):
    messages = [("ai", "long" * 30_000), ("ai", "Last")]
    with record(store):
        app = chat(messages=messages, email="Hello", rows=[{"id": 1}] * 2000, reply=object())
        Team(app, output="email").invoke("x")
    (run,) = with_outputs(list(store.runs()), now, store)
    assert (run.status, run.output) == (("ok", answer) if answer else ("cancelled", ""))
    assert ("was stored without" in caplog.text) == (not answer)


@dataclass
class Reply:
    text: str


@pytest.mark.parametrize(
    ("returned", "now"),
    [
        (" Hi ", str.strip),
        (["Hi", "there"], lambda said: said[0]),
        (Reply("Hi"), lambda said: said.text),
        (Reply("Hi"), "text"),
        ({"output": "Ho", "outputs": {"a": "Hi"}}, lambda said: said["outputs"]["a"]),
    ],
)
def test_a_new_output_reads_what_an_entrypoint_returned(store, returned, now):
    with record(store):
        Team(entrypoint()(lambda _: returned), name="desk").invoke("x")
    assert with_outputs(list(store.runs()), now, store)[0].output == "Hi"


def test_a_team_that_names_its_output_stores_no_large_value(store):
    with record(store) as recording:
        Team(chat(reply="Hi", email="e" * 200_000, rows=[{"id": 1}] * 2000), output="reply").invoke("x")
    assert store.run(recording.run_ids[0]).start["end"]["values"] == {"reply": "Hi"}
