"""A column that holds the right answer is kept from the graph. Any other reaches it."""

import json
from copy import deepcopy
from functools import wraps
from pathlib import Path
from typing import TypedDict

import pytest
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from pydantic import BaseModel

from mapl_flow import InputError, Task, Team, evaluate, record
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.teams.references import References, reference_keys


class State(TypedDict, total=False):
    input: str
    language: str
    answer: str
    sql: str
    draft: str
    rows: str
    tries: int


def graph_of(*nodes, state=State, **schemas):
    steps = [(f"step{place}", node) for place, node in enumerate(nodes)]
    return StateGraph(state, **schemas).add_sequence(steps).add_edge(START, "step0").compile()


def guarded(key):
    def write(state):
        return {key: "right"}

    graph = StateGraph(State).add_node(write)
    return graph.add_conditional_edges(START, lambda s: END if s["input"] == "odd" else "write").compile()


def correct(task, run):
    return float(run.output == "right")


def given(store, team, origin="eval", **columns):
    (run,) = Rollouts(team, [Task("x", columns)], store, origin)
    assert run.task.fields == columns
    return set(run.start["input"]) - {"input"}


@pytest.mark.parametrize("key", ["answer", "sql"])
def test_a_run_that_ends_before_it_answers_does_not_return_the_reference(key):
    tasks = [{"input": text, key.upper(): "right"} for text in ("odd", "even")]
    result = evaluate(Team(guarded(key), output=key, reward=correct), tasks, progress=False)
    assert (result.mean, result.failed) == (0.5, 1)


def test_nor_does_it_through_the_commands(cli):
    Path("app.py").write_text(f"from {__name__} import correct, guarded\ngraph = guarded('answer')\n")
    Path("team.yaml").write_text("graph: app.py:graph\nreward: app.py:correct\noutput: answer\n")
    Path("tasks.json").write_text(json.dumps([{"input": t, "answer": "right"} for t in ("odd", "even")]))
    ran = cli("run", "team.yaml", "--tasks", "tasks.json", "--json")
    assert [run["output"] for run in ran.lines] == ["", "right"]
    for tasks in ("tasks.json", "logged"):
        assert cli("eval", "team.yaml", "--tasks", tasks, "--json").json["mean"] == 0.5


def by_dictionary(state):
    return {**state, "answer": state.get("answer", ""), "sql": "", "tries": 1}


def by_command(state):
    return Command(update={"answer": "", "sql": "", "tries": 1})


def in_place(state):
    state["answer"] = state["sql"] = ""
    state["tries"] = 1
    return state


def by_variable(state):
    update = {"answer": ""} if state.get("sql") else {"sql": "", "tries": 1}
    print(update)
    return update


class Query(BaseModel):
    sql: str = ""
    answer: str = ""


def by_schema(state):
    return Query().model_dump()


async def by_class(state):
    return State(answer="", sql="")


def by_helper(state):
    return by_variable(state)


@pytest.mark.parametrize("origin", ["live", "eval", "rollout"])
@pytest.mark.parametrize(
    "node", [by_dictionary, by_command, in_place, by_variable, by_schema, by_class, by_helper]
)
def test_no_node_sees_what_it_is_to_work_out_and_is_scored_on(store, origin, node):
    team = Team(graph_of(graph_of(node)), reward=lambda task, run: len(task.fields["sql"]))
    columns = {"answer": "4", "sql": "SELECT 4", "language": "en", "tries": 0}
    assert given(store, team, origin, **columns) == {"language", "tries"}


def parsed(text):
    return json.loads(text)


def by_update(state):
    state.update(json.loads("{}"))
    return state


@pytest.mark.parametrize(
    "node", [lambda _: {**json.loads("{}")}, lambda _: parsed("{}"), lambda s: {s["input"]: ""}, by_update]
)
def test_a_column_that_a_node_may_write_unseen_is_asked_about(store, node):
    team = Team(graph_of(node), reward=lambda task, run: len(task.fields["sql"]))
    with pytest.raises(InputError, match='"sql" could be an input or the right answer'):
        given(store, team, sql="SELECT 4")
    with record(store):
        team.invoke({"input": "x", "sql": "SELECT 4"})
    assert given(store, team, sql="SELECT 4") == {"sql"}


def test_one_that_no_node_can_write_is_an_input(store):
    def tidy(text):
        return text.strip()

    for node in (lambda state: {"rows": tidy(state.get("sql", ""))}, lambda state: by_command(state)):
        team = Team(graph_of(node), reward=lambda task, run: len(task.fields["language"]))
        assert given(store, team, language="en") == {"language"}


SQL, INNER = "sql", graph_of(lambda _: {"rows": ""})


def around_a_graph(state):
    return {"sql": INNER.invoke(state)["rows"]}


def by_constant(state):
    return {SQL: ""}


def by_copy(state):
    new = state.copy()
    new["sql"] = ""
    return new


def by_deep_copy(state):
    state = deepcopy(state)
    state["sql"] = ""
    return state


def with_inner_function(state):
    def tidy(text):
        return text.strip()

    return {"sql": tidy("")}


def by_either_helper(state):
    return by_helper(state) if state else by_variable(state)


@wraps(by_command)
def decorated(state):
    return by_command.__call__(state)


@pytest.mark.parametrize(
    "node",
    [
        *(
            around_a_graph,
            by_constant,
            by_copy,
            by_deep_copy,
            with_inner_function,
            by_either_helper,
            decorated,
        ),
        *(ToolNode([tool(parsed, description="Parse.")]), RunnablePassthrough.assign(rows=parsed)),
        *(RunnableLambda(parsed) | by_command, by_schema),
    ],
)
def test_an_ordinary_node_casts_no_doubt_on_an_input(node):
    graph = graph_of(node) if node in (around_a_graph, by_constant) else graph_of(node, by_command)
    team = Team(graph, reward=lambda task, run: task.fields["sql"] == task.fields["language"])
    assert reference_keys(team, [Task("x", {"sql": "", "language": "en"})]) == References(("sql",))


def test_a_node_that_is_made_for_a_key_writes_that_one_alone(store):
    def writer(key):
        return lambda state: {key: ""}

    for node in (writer("sql"), lambda state, key="sql": {key: ""}):
        team = Team(graph_of(node), reward=lambda task, run: task.fields["sql"] == task.fields["language"])
        assert given(store, team, sql="SELECT 4", language="en") == {"language"}


def test_nor_does_an_output_function(store):
    team = Team(graph_of(by_command), output=lambda state: state["sql"])
    assert given(store, team, sql="SELECT 4") == set()


def test_an_answer_that_is_only_read_is_an_input(store):
    def grade(state):
        return {"rows": "{answer}".format_map({"answer": state.get("answer")})}

    assert given(store, Team(graph_of(grade), output="rows"), answer="4") == {"answer"}


class Grade(BaseModel):
    rows: str


@pytest.mark.parametrize(
    "node", [lambda s: Grade(rows=s.get("answer", "")).model_dump(), lambda s: json.loads(s["answer"])]
)
def test_so_is_one_that_a_grader_with_a_parsed_result_reads(store, node):
    assert given(store, Team(graph_of(node), output="rows"), answer="{}") == {"answer"}


def test_so_is_an_output_that_the_graph_needs_or_declares(store):
    class Given(TypedDict):
        input: str
        draft: str

    class Required(BaseModel):
        input: str
        draft: str

    def polish(state):
        return {"draft": "neat"}

    for team in (
        Team(graph_of(lambda state: {"draft": state["draft"].strip()}), output="draft"),
        Team(graph_of(polish, input_schema=Given), output="draft"),
        Team(graph_of(polish, state=Required), output="draft"),
        Team(graph_of(polish), input=lambda task: {**task.fields}, output="draft"),
    ):
        assert given(store, team, draft="rough") == {"draft"}


@pytest.mark.parametrize("origin", ["live", "eval"])
def test_so_is_a_field_that_an_app_has_logged(store, origin):
    team = Team(graph_of(by_dictionary), output="answer")
    with record(store):
        team.invoke({"input": "x", "answer": "rough"})
    assert [given(store, team, origin, answer=text) for text in ("rough", "right")] == [{"answer"}, set()]


def test_so_is_an_output_whose_right_answer_is_in_another_column(store):
    def editor(key, reward):
        return Team(graph_of(lambda state: {key: state.get(key, "")}), output=key, reward=reward)

    def by_expected(task, run):
        return float(run.output == task.fields["expected"])

    def by_both(task, run):
        return by_expected(task, run) + (run.output == task.fields["Draft"])

    assert given(store, editor("draft", by_expected), draft="teh", expected="the") == {"draft"}
    assert given(store, editor("draft", by_both), draft="teh", expected="the") == set()
    assert given(store, editor("answer", by_expected), answer="teh", expected="the") == set()


def test_so_is_an_attribute_of_the_state_that_the_first_node_reads(store):
    class Model(BaseModel):
        input: str
        draft: str = ""

    def write(state):
        made = Model(input=state.input)
        return {"draft": made.draft}

    for node, keys in ((lambda state: {"draft": state.draft.strip()}, {"draft"}), (write, set())):
        assert given(store, Team(graph_of(node, state=Model), output="draft"), draft="rough") == keys
