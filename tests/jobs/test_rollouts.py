import threading
import time
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

from mapl_flow import Agent, InputError, Task, Team
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import single

TASKS = [Task(str(i)) for i in range(24)]


class State(TypedDict):
    input: str
    output: str


def team_of(node, *agents, state=State):
    return Team(
        StateGraph(state).add_node("node", node).add_edge(START, "node").compile(), name="t", agents=agents
    )


@pytest.mark.parametrize("local", [True, False])
def test_stopping_a_job_frees_its_sync_nodes_and_ends_their_spending(store, model, provider, local):
    agent = Agent("a", model, max_tokens=2) if local else provider.agent("a")
    started, left = [], threading.Semaphore(0)

    def talk(state):
        started.append(state)
        try:
            for _ in range(2 if state["input"] == "0" else 10_000):
                agent.invoke("x")
            return {"output": ""}
        finally:
            left.release()

    runs = iter(Rollouts(team_of(talk, agent), TASKS[:6], store, "live"))
    assert next(runs).status == "ok"
    runs.close()
    assert all(left.acquire(timeout=10) for _ in started)
    assert {run.status for run in store.runs()} == {"ok", "cancelled"}


def test_a_run_that_waits_for_another_does_not_hang_the_job(store, model, monkeypatch):
    monkeypatch.setattr("mapl_flow.models.engine.dispatcher._PATIENCE_SECONDS", 0.05)
    agent, lock = Agent("a", model, max_tokens=2), threading.Lock()

    def one_at_a_time(state):
        with lock:
            return {"output": agent.invoke(state["input"]).content}

    runs = Rollouts(team_of(one_at_a_time, agent), TASKS[:4], store, "live")
    assert [run.status for run in runs] == ["ok"] * 4


def test_at_most_eight_rewards_run_at_once(store, provider):
    inside = []

    def crowd(task, run):
        inside.append(task)
        time.sleep(0.3)
        present = len(inside)
        inside.remove(task)
        return present

    runs = Rollouts(single([provider.agent("a")], reward=crowd), TASKS, store, "live")
    assert 1 < max(run.reward for run in runs) <= 8


def test_a_graph_that_cannot_be_given_a_task_is_refused():
    class Other(TypedDict):
        question: str

    with pytest.raises(InputError, match=r'has no "input" or "messages".*one of question'):
        team_of(lambda state: state, state=Other).check(TASKS)
