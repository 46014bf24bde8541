"""An evaluation or a rollout of a logged task gets the config and the context that it had."""

import asyncio
import pickle
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from mapl_flow import Task, Team, evaluate, read_tasks, record
from mapl_flow.evaluation.compare import score_teams
from mapl_flow.jobs.job import run_job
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
