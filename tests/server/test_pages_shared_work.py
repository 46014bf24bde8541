"""What if runs beside live traffic, so it must leave no work where a thread of the app would find it."""

import threading
from pathlib import Path

import pytest

from browsing import Reader
from mapl_flow import load_team
from serving import http, serving, until

APP = """
import threading, time
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph

model = ChatOpenAI(model="m", base_url="{url}", api_key="none")
orders, seen, stop, started = {empty}, [], threading.Event(), []

def pay_all():
    while not stop.wait(0.005):
        while orders:
            with open("ledger", "a") as file:
                print({take}, file=file)

def start():
    if not started:
        started.append(threading.Thread(target=pay_all, name="payer", daemon=True))
        started[0].stop = stop
        started[0].start()

def order(text):
    global orders
    {add}

def clerk(state):
    answer = model.invoke(state["messages"])
    {work}
    return {{"messages": [answer]}}

@tool
def refund(text: str) -> str:
    "Pay it back."
    start()
    order(text)

{at_import}
graph = StateGraph(MessagesState).add_node(clerk).add_edge("__start__", "clerk")
graph = graph.add_node("agent", create_agent(model, [refund])).add_edge("clerk", "agent").compile()
"""
KINDS = {
    "dict": {"empty": "{}", "add": "orders[text] = 1", "take": "orders.popitem()[0]"},
    "set": {"empty": "set()", "add": "orders.add(text)", "take": "orders.pop()"},
    "list": {"empty": "[]", "add": "orders += [text]", "take": "orders.pop()"},
}


@pytest.fixture
def what_if(provider, store):
    def ask(kind, work, at_import="", declared=""):
        code = APP.format(url=provider.url, work=work, at_import=at_import, **KINDS[kind])
        Path("app.py").write_text(code)
        Path("team.yaml").write_text(f"name: t\ngraph: app.py:graph\n{declared}")
        provider.answer = lambda _: "live"
        with serving(store, load_team("team.yaml", store=store)) as url:
            run = store.run(http.post(f"{url}/v1/responses", json={"model": "t", "input": "x"}).json()["id"])
            form = {"call": run.calls[0].id, "how": "edit", "text": "replayed"}
            return Reader(url).post(f"/ui/runs/{run.id}/what-if", **form)

    yield ask
    for thread in (one for one in threading.enumerate() if one.name == "payer"):
        thread.stop.set()
        thread.join()


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_that_feeds_a_running_worker_is_not_replayed(kind, what_if, store):
    page = what_if(kind, "order(answer.text)", at_import="start()")
    assert page.status == 400 and 'reach "orders", from which the thread "pay_all"' in page.text
    assert "mapl-flow replay " in page.text and "safe_nodes: [pay_all]" in page.text
    until(lambda: Path("ledger").exists() and Path("ledger").read_text() == "live\n")
    assert [run.origin for run in store.runs()] == ["live"]


@pytest.mark.parametrize("kind", KINDS)
def test_nor_is_one_that_may_start_its_worker_later(kind, what_if, store):
    page = what_if(kind, "order(answer.text); len(orders) > 2 and start()")
    assert page.status == 400 and "safe_nodes: [pay_all]" in page.text
    assert [run.origin for run in store.runs()] == ["live"]


@pytest.mark.parametrize("at_import", ["", "start()"])
def test_a_worker_that_only_a_tool_feeds_is_no_reason_to_refuse(at_import, what_if):
    assert what_if("dict", "seen.append(answer.text)", at_import).path.endswith("/changes")


def test_nor_is_a_worker_that_is_listed(what_if):
    page = what_if("dict", "start(); len(orders)", declared="safe_nodes: [pay_all]")
    assert page.path.endswith("/changes")
