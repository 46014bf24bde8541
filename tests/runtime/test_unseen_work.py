"""Beside live traffic, no job starts that could leave work where Python gives no sign of it."""

import threading
from pathlib import Path

import pytest

from browsing import Reader
from mapl_flow import InputError, evaluate, load_team
from mapl_flow.core.variables import holding
from mapl_flow.runtime.background import does_no_live_work
from serving import http, serving, until

APP = """
import heapq, threading, time
from collections import defaultdict
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
from tenacity import retry, stop_after_attempt

model = ChatOpenAI(model="m", base_url="URL", api_key="none")
orders, history, stop = EMPTY, [], threading.Event()
threading.current_thread().stops.append(stop)
embeddings = [[row + column / 1000 for column in range(300)] for row in range(100)]

def pay(text):
    with open("ledger", "a") as file:
        print(text, file=file)

def pay_all():
    while not stop.wait(0.005):
        TAKE

class Payer(threading.Thread):
    def run(self):
        pay_all()

class Desk:
    def __init__(self):
        self.mine = orders

    def serve(self, items):
        while not stop.wait(0.005):
            pay(items.popitem())

    def open(self):
        threading.Thread(target=self.serve, args=(self.mine,)).start()

desk = Desk()

def start():
    threading.Thread(target=pay_all, daemon=True).start()

def start_nested():
    def loop():
        pay_all()
    threading.Thread(target=loop).start()

def beat():
    while not stop.wait(0.005):
        time.sleep(0)

def order(text):
    global orders
    ADD

def refund(text: str) -> str:
    "Pay it back."
    order(text)

tools = [refund]

@retry(stop=stop_after_attempt(1))
def clerk(state):
    answer = model.bind_tools(tools).invoke(state["messages"])
    len(embeddings)
    WORK
    return {"messages": [answer]}

def reward(task, run):
    order("scored")
    return 1

AT_IMPORT
graph = StateGraph(MessagesState).add_node("clerk", clerk).add_edge("__start__", "clerk")
graph = graph.add_node("agent", create_agent(model, tools)).add_edge("clerk", "agent").compile()
"""
KINDS = {
    "dict": ("{}", "orders[text] = 1", "while orders: pay(orders.popitem()[0])"),
    "set": ("set()", "orders.add(text)", "while orders: pay(orders.pop())"),
    "list": ("[]", "orders += [text]", "while orders: pay(orders.pop())"),
    "heap": ("[]", "heapq.heappush(orders, text)", "while orders: pay(heapq.heappop(orders))"),
    "one list": ("defaultdict(list)", "orders[1].append(text)", "while orders[1]: pay(orders[1].pop())"),
    "lists": (
        "defaultdict(list)",
        "orders[1].append(text)",
        "for mails in list(orders.values()): mails and pay(mails.pop())",
    ),
}
KEEPING = {
    "marks": (
        "[]",
        "orders.append({'text': text})",
        "for job in list(orders): job['paid'] = job.get('paid') or pay(job['text']) or True",
    ),
    "puts back": (
        "{}",
        "orders[text] = 0",
        "for key in list(orders):\n            tries = orders.pop(key)\n"
        "            if pay(key): orders[key] = tries + 1",
    ),
}
CACHE = ("{}", "orders[text] = time.time()", "for key in list(orders): print(orders.pop(key))")
WINDOWS = [
    ("{1: []}", "pass", "orders[1].append(id(stop)); orders[1].pop(0)"),
    ("{1: []}", "pass", "for rates in orders.values(): rates.append(id(stop)); rates.pop(0)"),
]


@pytest.fixture
def app(provider, store, monkeypatch):
    stops, before = [], set(threading.enumerate())
    monkeypatch.setattr(threading.current_thread(), "stops", stops, raising=False)

    def load(kind, work, at_import="", declared=""):
        code = APP
        parts = zip(("EMPTY", "ADD", "TAKE"), kind, strict=True)
        for key, text in (*parts, ("WORK", work), ("AT_IMPORT", at_import), ("URL", provider.url)):
            code = code.replace(key, text)
        Path("app.py").write_text(code)
        Path("team.yaml").write_text(f"name: t\ngraph: app.py:graph\nreward: app.py:reward\n{declared}")
        return load_team("team.yaml", store=store)

    yield load
    for stop in stops:
        stop.set()
    for thread in set(threading.enumerate()) - before:
        if thread.name.endswith(("(pay_all)", "(beat)")):
            thread.join()


def test_what_if_says_why_it_does_not_replay(app, provider, store):
    provider.answer = lambda _: "live"
    with serving(store, app(KINDS["dict"], "order(answer.text)", "start()")) as url:
        run = store.run(http.post(f"{url}/v1/responses", json={"model": "t", "input": "x"}).json()["id"])
        form = {"call": run.calls[0].id, "how": "edit", "text": "replayed"}
        page = Reader(url).post(f"/ui/runs/{run.id}/what-if", **form)
    assert page.status == 400 and 'reach "orders", from which the thread "pay_all"' in page.text
    until(lambda: Path("ledger").exists() and Path("ledger").read_text() == "live\n")
    assert [run.origin for run in store.runs()] == ["live"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_that_feeds_a_running_worker_is_refused(kind, app, provider, store):
    with pytest.raises(InputError, match=r"safe_nodes: \[pay_all\]"):
        evaluate(app(KINDS[kind], "order(answer.text)", "start()"), ["x"], store=store)
    assert provider.requests == []


@pytest.mark.parametrize("kind", KEEPING)
@pytest.mark.parametrize("is_command", [False, True])
def test_a_worker_whose_work_stays_in_its_list_is_refused_by_commands_too(
    is_command, kind, app, provider, store
):
    team = app(KEEPING[kind], "order(answer.text)", "start()")
    with holding(does_no_live_work, is_command), pytest.raises(InputError, match=r"Queue.*\[pay_all\]"):
        evaluate(team, ["x"], store=store)
    assert provider.requests == []


def test_a_tool_whose_function_a_node_calls_counts(app, store):
    at_import = "from langchain_core.tools import tool\nrefund = tools[0] = tool(refund)\nstart()"
    with pytest.raises(InputError, match="pay_all"):
        evaluate(app(KINDS["dict"], "refund.func(answer.text)", at_import), ["x"], store=store)


@pytest.mark.parametrize(
    ("start", "name"),
    [("start", "pay_all"), ("start_nested", "loop"), ("desk.open", "serve"), ("Payer().start", "Payer")],
)
def test_so_is_one_that_may_start_its_worker_later(start, name, app, store):
    team = app(KINDS["dict"], f"order(answer.text); len(orders) > 2 and {start}()")
    with pytest.raises(InputError, match=rf"safe_nodes: \[{name}\]"):
        evaluate(team, ["x"], store=store)


@pytest.mark.parametrize(
    ("kind", "work", "at_import", "declared"),
    [
        pytest.param(KINDS["dict"], "pass", "start()", "", id="only a tool and the reward feed it"),
        pytest.param(KINDS["dict"], "len(orders)", "start()", "safe_nodes: [pay_all]", id="it is listed"),
        *(pytest.param(kind, "len(orders)", "start()", "", id="a sampler") for kind in WINDOWS),
        pytest.param(KEEPING["marks"], "len(orders)", "start()", "", id="the graph only reads its list"),
        pytest.param(CACHE, "order(answer.text)", "start()", "", id="a cache's cleaner"),
        pytest.param(
            KINDS["dict"], "orders.pop(1, 0); threading.Thread(target=beat).start()", "", "", id="a heartbeat"
        ),
    ],
)
def test_other_threads_are_no_reason_to_refuse(kind, work, at_import, declared, app, store):
    assert evaluate(app(kind, work, at_import, declared), ["x"], store=store).mean == 1
