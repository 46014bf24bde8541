"""An evaluation or a rollout of a logged task gets that task's logged tool results."""

import pickle
from pathlib import Path

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool

from apps import chain
from mapl_flow import Store, Task, Team, evaluate, record
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.rollouts import Rollouts

PAID = []


@tool
def refund(order: int) -> str:
    """Pay back."""
    PAID.append(order)
    return f"receipt {len(PAID)}"


@tool
def write_note(order: int) -> str:
    """Ask a model, and send what it says."""
    PAID.append(order)
    return FakeListChatModel(responses=["a note"]).invoke(str(order)).text


def desk(*orders, using=refund, name="desk", **settings):
    def answer(state):
        if state["input"].startswith("hello"):
            return {"output": "hi"}
        return {"output": ", ".join(using.invoke({"order": order}) for order in orders)}

    return Team(chain(("answer", answer)), name=name, **settings)


@pytest.fixture
def logged(store):
    PAID.clear()
    with record(store):
        for text in ("hello", "refund a", "refund b"):
            desk(7, 7).invoke(text)
    PAID.clear()


def outcome(store, team, text="refund a"):
    (run,) = Rollouts(team, [Task(text)], store, "eval")
    return run.output if run.status == "ok" else run.status


def test_logged_tasks_are_all_scored_on_their_own_results(logged):
    result = evaluate(
        desk(7, 7), "logged", reward=lambda task, run: float(run.output != "hi"), progress=False
    )
    assert [run.output for run in result.runs] == ["hi", "receipt 1, receipt 2", "receipt 3, receipt 4"]
    assert (result.mean, PAID) == (pytest.approx(2 / 3), [])


def test_the_command_reuses_them_too(logged, cli):
    Path("app.py").write_text(
        f"from {__name__} import desk\n"
        "graph = desk(7).graph\n"
        "def reward(task, run): return float(run.output == 'receipt 3')\n"
    )
    Path("desk.yaml").write_text("graph: app.py:graph\nreward: app.py:reward\n")
    assert cli("eval", "desk.yaml", "--tasks", "logged", "--json").json["mean"] == pytest.approx(1 / 3)
    assert PAID == []


def test_only_the_same_team_task_tool_and_arguments_are_answered(logged, store):
    assert outcome(store, desk(7, 7, 7)) == "receipt 1, receipt 2, receipt 2"
    assert outcome(store, desk(8)) == outcome(store, desk(7), "refund c") == "blocked"
    assert (outcome(store, desk(7, name="other")), PAID) == ("blocked", [])


def test_the_newest_result_is_used(url):
    PAID.clear()
    with Store(url) as store:
        with record(store):
            for order in (7, 7, 8):
                desk(order).invoke("refund a")
        assert outcome(store, desk(7, 8)) == "receipt 2, receipt 3"


def test_a_stand_in_and_a_safe_tool_come_before_the_log(logged, store):
    assert outcome(store, desk(7, stand_ins={"refund": "pretend"})) == "pretend"
    assert (outcome(store, desk(7, safe_tools=[refund]), "refund b"), PAID) == ("receipt 1", [7])


def test_the_answer_of_a_model_within_a_tool_is_not_reused(store):
    with record(store):
        desk(7, using=write_note).invoke("refund a")
    assert outcome(store, desk(7, using=write_note)) == "blocked"


def test_each_sample_of_a_rollout_gets_them_also_in_another_process(logged, store):
    team, tasks = desk(7), [Task("refund b"), Task("refund a")]
    job = Rollouts(team, tasks, store, "rollout", samples=2, without={0})
    shipped = [pickle.loads(pickle.dumps(attempt.maker()))(team) for attempt in job.attempts()]
    assert [run.output for run in run_job(shipped, None)] == ["receipt 3", "receipt 1", "receipt 1"]
