"""Beside live traffic, no job starts that could leave work where Python gives no sign of it."""

import signal
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest

from browsing import Reader
from mapl_flow import InputError, Team, evaluate, load_team, record, replay
from serving import http, serving, until

APP = """
import asyncio, atexit, heapq, itertools, threading, time
from types import SimpleNamespace
from mapl_flow import is_live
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

def put(box, text):
    box[text] = 1

def get_orders():
    return orders

def pay_once():
    for one in orders:
        pay(one)

def debounce():
    threading.Timer(1, pay_once).start()

async def pay_soon():
    while not stop.is_set():
        pay_once()
        await asyncio.sleep(0.005)

def pay_by_count():
    for _ in itertools.count():
        if stop.wait(0.005):
            break
        pay_once()

class Outbox:
    def __init__(self):
        self.mails, self.sent = [], 0
        threading.Thread(target=self.send, daemon=True).start()

    def send(self):
        while not stop.wait(0.005):
            for mail in self.mails[self.sent:]:
                pay(mail)
                self.sent += 1

def mail(text):
    history[:] = history or [Outbox()]
    history[0].mails.append(text)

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
    "cursor": (
        "[]",
        "orders.append(text)",
        "while len(history) < len(orders): history.append(pay(orders[-1]))",
    ),
    "variable": ("None", "orders = text", "orders and pay(orders)"),
    "attribute": ("SimpleNamespace(due=0)", "orders.due += 1", "orders.due and pay(orders.due)"),
    "another name": ("{}", "box = orders.setdefault(1, []); box.append(text)", "orders and pay(orders)"),
    "argument": ("{}", "put(orders, text)", "orders and pay(orders)"),
    "in a thread": ("{}", "asyncio.run(asyncio.to_thread(put, orders, text))", "orders and pay(orders)"),
    "carried": ("{}", "{'box': orders}['box'][text] = 1", "while orders: pay(orders.popitem())"),
    "setattr": ("SimpleNamespace(due=0)", "setattr(orders, 'due', text)", "orders.due and pay(orders.due)"),
    "signal": ("threading.Event()", "orders.set()", "history and orders.wait() and pay(1)"),
    "one helper": (
        "{}",
        "orders[text] = 1\n    for key in list(orders) * is_live(): pay(orders.pop(key))",
        "order(1)",
    ),
    "returned": ("{}", "get_orders()[text] = 1", "orders and pay(orders)"),
    "cancelled": ("[]", "orders.remove(text)", "while orders: pay(orders.pop())"),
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


def code_of(kind, work, at_import, url):
    code, parts = APP, zip(("EMPTY", "ADD", "TAKE"), kind, strict=True)
    for key, text in (*parts, ("WORK", work), ("AT_IMPORT", at_import), ("URL", url)):
        code = code.replace(key, text)
    return code


@pytest.fixture
def app(provider, store, monkeypatch):
    stops, before = [], set(threading.enumerate())
    monkeypatch.setattr(threading.current_thread(), "stops", stops, raising=False)

    def load(kind, work, at_import="", declared=""):
        Path("app.py").write_text(code_of(kind, work, at_import, provider.url))
        Path("team.yaml").write_text(f"name: t\ngraph: app.py:graph\nreward: app.py:reward\n{declared}")
        return load_team("team.yaml", store=store)

    yield load
    for stop in stops:
        stop.set()
    for thread in set(threading.enumerate()) - before:
        if thread.name.endswith(("(pay_all)", "(beat)", "(pay_by_count)", "(run)", "(submit)")):
            thread.join()


@pytest.mark.parametrize("place", ["site-packages", "target"])
def test_an_app_that_is_installed_is_read_as_any_other(place, provider, store, monkeypatch):
    (folder := Path(place).resolve() / "installed_shop").mkdir(parents=True)
    (folder.parent / "installed_shop-1.dist-info").mkdir()
    (folder.parent / "installed_shop-1.dist-info" / "RECORD").write_text(
        "installed_shop/__init__.py,,\ninstalled_shop/desk.py,,\n"
    )
    (folder / "desk.py").write_text(code_of(KINDS["dict"], "order(1); start()", "", provider.url))
    (folder / "__init__.py").write_text("from installed_shop.desk import graph")
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setattr(threading.current_thread(), "stops", [], raising=False)
    team = Team(__import__("installed_shop").graph, name="t", reward=lambda *_: 1)
    del sys.modules["installed_shop"], sys.modules["installed_shop.desk"]
    with pytest.raises(InputError, match="pay_all"):
        evaluate(team, ["x"], store=store)


KEEPING = """
from functools import lru_cache
from langchain_core.retrievers import BaseRetriever

class Search(BaseRetriever):
    def _get_relevant_documents(self, query):
        return []

search, desk.turns = Search(), []

def ask(text):
    return model.invoke(text).text

@lru_cache(maxsize=9)
def ask_once(text):
    return ask(text)

def keep(reply):
    orders["last"] = reply
"""


@pytest.mark.parametrize(
    ("work", "name"),
    [
        ("answer = orders.get(1) or answer; orders[1] = answer", "clerk"),
        ("if 1 not in orders: orders[1] = ask('x')\n    answer = orders[1]", "clerk"),
        ("keep(answer.text); answer = orders['last']", "keep"),
        ("model.invoke([*history, 'x']); history.append({'text': answer.text})", "clerk"),
        ("own = orders.setdefault(1, []); own.append(answer); model.invoke(own)", "clerk"),
        ("desk.turns += [answer]; model.invoke(desk.turns)", "clerk"),
        ("ask_once('x')", "ask_once"),
    ],
)
def test_a_graph_that_keeps_answers_for_later_runs_is_refused(work, name, app, store, cli):
    with pytest.raises(InputError, match=rf"keeps a model's answers.*safe_nodes: \[{name}\]"):
        evaluate(app(KINDS["dict"], work, KEEPING), ["x"], store=store)
    Path("tasks.txt").write_text("x")
    assert "keeps a model's answers" in " ".join(cli("eval", "team.yaml", "--tasks", "tasks.txt").err.split())
    assert evaluate(app(KINDS["dict"], work, KEEPING, f"safe_nodes: [{name}]"), ["x"], store=store).mean == 1


@pytest.mark.parametrize(
    "work",
    [
        "history.append(answer); print(history); len(history)",
        "if is_live(): answer = orders.setdefault(1, answer)",
        "history.append(answer); answer = history.pop()",
        "orders[1] = orders.get(1, 0) + len(answer.text)",
        "orders[1] = orders.get(1) or answer.usage_metadata",
        "orders[1] = orders.get(1) or search.invoke('x')",
        "history = []; history.append(answer); model.invoke(history)",
        "own = SimpleNamespace(turns=[]); own.turns.append(answer); model.invoke(own.turns)",
        "state['messages'].append(answer); model.invoke(state['messages'])",
    ],
)
def test_a_log_a_count_or_a_runs_own_list_is_no_kept_answer(work, app, store):
    assert evaluate(app(KINDS["dict"], work, KEEPING), ["x"], store=store).mean == 1


def test_what_if_says_why_it_does_not_replay(app, provider, store):
    provider.answer = lambda _: "live"
    with serving(store, app(KINDS["dict"], "order(answer.text)", "start()")) as url:
        run = store.run(http.post(f"{url}/v1/responses", json={"model": "t", "input": "x"}).json()["id"])
        form = {"call": run.calls[0].id, "how": "edit", "text": "replayed"}
        page = Reader(url).post(f"/ui/runs/{run.id}/what-if", **form)
    assert page.status == 400 and 'change "orders", which "pay_all" uses' in page.text
    until(lambda: Path("ledger").exists() and Path("ledger").read_text() == "live\n")
    assert [run.origin for run in store.runs()] == ["live"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_that_feeds_a_running_worker_is_refused(kind, app, provider, store):
    with pytest.raises(InputError, match=r"safe_nodes: \[pay_all\]"):
        evaluate(app(KINDS[kind], "order(answer.text)", "start()"), ["x"], store=store)
    assert provider.requests == []


@pytest.mark.parametrize(
    ("at_import", "name"),
    [
        ("threading.Thread(target=pay_by_count).start()", "pay_by_count"),
        ("threading.Thread(target=asyncio.run, args=[pay_soon()]).start(); time.sleep(0.1)", "pay_soon"),
        (
            "from concurrent.futures import *; ThreadPoolExecutor().submit(pay_all); time.sleep(0.1)",
            "pay_all",
        ),
        ("atexit.register(pay_once); stop.set = lambda: atexit.unregister(pay_once)", "pay_once"),
        ("import weakref; stop.set = weakref.finalize(desk, pay_once).detach", "pay_once"),
        (
            "from signal import *; signal(SIGUSR1, lambda *_: pay_once())\n"
            "stop.set = lambda: signal(SIGUSR1, SIG_DFL)",
            "<lambda>",
        ),
        ("def reward(task, run): return start() or 1", "pay_all"),
        ("import schedule; schedule.every().day.do(pay_once); stop.set = schedule.clear", "pay_once"),
        (
            "from apscheduler.schedulers.background import BackgroundScheduler as Jobs; jobs = Jobs()\n"
            "jobs.add_job(pay_once, 'interval', days=1); jobs.start(); stop.set = jobs.shutdown",
            "pay_once",
        ),
    ],
    ids=[
        "a for loop",
        "a task",
        "a pool",
        "at exit",
        "a finalizer",
        "a signal",
        "the reward",
        "schedule",
        "APScheduler",
    ],
)
def test_it_makes_no_difference_what_runs_the_worker(at_import, name, app, store):
    with pytest.raises(InputError, match=rf"safe_nodes: \[.?{name}.?\]"):
        evaluate(app(KINDS["cursor"], "order(answer.text)", at_import), ["x"], store=store)


@pytest.mark.parametrize("when", ["len(orders) > 9", "is_live()"])
def test_a_list_that_a_later_run_would_send_counts(when, app, store):
    add = f"orders.append(text)\n    if {when}: pay(orders); orders.clear()"
    with pytest.raises(InputError, match='"orders", which "order" empties'):
        evaluate(app(("[]", add, "pass"), "order(answer.text)"), ["x"], store=store)


def test_so_does_a_worker_whose_object_is_made_at_its_first_use(app, store):
    with pytest.raises(InputError, match='"mails", which "send" uses'):
        evaluate(app(("[]", "pass", "pass"), "mail(answer.text)"), ["x"], store=store)


@pytest.mark.parametrize(
    "work", ["if not is_live(): order(1)", "if answer or is_live(): order(1)", "1 if is_live() else order(1)"]
)
def test_a_change_that_is_live_does_not_rule_out_counts(work, app, store):
    with pytest.raises(InputError, match="pay_all"):
        evaluate(app(KINDS["dict"], work, "start()"), ["x"], store=store)


def test_a_module_with_a_worker_must_be_loaded_first(app, store):
    Path("mailer.py").write_text("from threading import Thread\nwhile False:\n    Thread()")
    team = app(KINDS["dict"], "import mailer")
    with pytest.raises(InputError, match='imports "mailer" only as it runs'):
        evaluate(team, ["x"], store=store)
    __import__("mailer")
    assert evaluate(team, ["x"], store=store).mean == 1


def test_what_a_replay_is_given_counts(app, store):
    work = "from langgraph.config import get_config; get_config()['configurable'].get('box', {})[1] = 1"
    team = app(KINDS["dict"], work, "start()")
    with record(store) as recording:
        team.invoke({"messages": [("user", "x")]})
    run, orders = store.run(recording.run_ids[0]), sys.modules[team.reward.__module__].orders
    assert replay(team, run).status == "ok"
    with pytest.raises(InputError, match="pay_all"):
        replay(team, run, config={"configurable": {"box": orders}})


def test_a_tool_whose_function_a_node_calls_counts(app, store):
    at_import = "from langchain_core.tools import tool\nrefund = tools[0] = tool(refund)\nstart()"
    with pytest.raises(InputError, match="pay_all"):
        evaluate(app(KINDS["dict"], "refund.func(answer.text)", at_import), ["x"], store=store)


@pytest.mark.parametrize(
    ("start", "name"),
    [
        *[("start", "pay_all"), ("start_nested", "loop"), ("desk.open", "serve")],
        *[("Payer().start", "Payer"), ("debounce", "pay_once")],
    ],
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
        pytest.param(KINDS["dict"], "print(orders.get(1))", "start()", "", id="the graph only reads"),
        pytest.param(KINDS["dict"], "is_live() and order(1)", "start()", "", id="and"),
        pytest.param(KINDS["dict"], "if answer and is_live(): order(1)", "start()", "", id="if"),
        pytest.param(KINDS["dict"], "if not is_live(): return {}\n    order(1)", "start()", "", id="return"),
        pytest.param(KINDS["dict"], "order(1)", "start()", "safe_nodes: [clerk]", id="a safe node"),
        pytest.param(
            ("{}", "orders[1] = 1", "order(1); id(1)"), "order(1)", "start()", "", id="a shared cache"
        ),
        pytest.param(KINDS["dict"], "text = orders.get(1, ''); text += '!'", "start()", "", id="a copy"),
        pytest.param(
            ("{}", "orders[1] = 1", "print(', '.join(orders.get(2, '')))"),
            "order(1)",
            "start()",
            "",
            id="a log",
        ),
        pytest.param(
            ("[]", "orders.append(text); id(orders); orders.clear(); is_live()", "pass"),
            "order(1)",
            "",
            "",
            id="scratch",
        ),
        pytest.param(KINDS["dict"], "history.append(1)", "start()", "", id="another list"),
        pytest.param(CACHE, "order(answer.text)", "start()", "", id="a cache's cleaner"),
        pytest.param(
            KINDS["dict"], "orders.pop(1, 0); threading.Thread(target=beat).start()", "", "", id="a heartbeat"
        ),
    ],
)
def test_other_threads_are_no_reason_to_refuse(kind, work, at_import, declared, app, store):
    assert evaluate(app(kind, work, at_import, declared), ["x"], store=store).mean == 1


@pytest.mark.parametrize(
    ("does", "is_harmless"),
    [
        ("print(len(orders)), stop.set(), sys.exit(0)", True),
        ("orders.update(json.loads(Path('settings').read_text()))", True),
        ("desk.redis.set('orders', orders), sys.exit(0)", False),
        ("desk.table.update(orders)", False),
    ],
)
def test_a_handler_may_shut_down_or_reload(does, is_harmless, app, store):
    at_import = "import json, sys; from pathlib import Path; from signal import *\n"
    at_import += f"signal(SIGUSR1, lambda *_: ({does}))"
    try:
        with nullcontext() if is_harmless else pytest.raises(InputError, match="<lambda>"):
            assert evaluate(app(KINDS["dict"], "order(1)", at_import), ["x"], store=store).mean == 1
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


CHOOSING = """
import importlib, sys
def on_order(text): order(text)
def show_order(text): return text
Desk.on_order = lambda self, text: order(text)
Desk.act = lambda self, kind: getattr(self, "on_" + kind)(1)
start()
"""


@pytest.mark.parametrize(
    "work",
    [
        "globals()[f'on_{answer.text}'](1)",
        "globals().get(answer.text)(1)",
        "getattr(desk, answer.text)(1)",
        "desk.act(answer.text)",
        "eval(f'on_{answer.text}(1)')",
        "getattr(sys.modules[__name__], f'on_{answer.text}')(1)",
        "importlib.import_module(__name__).on_order(1)",
    ],
)
def test_code_that_is_chosen_by_a_name_made_in_the_run_counts(work, app, store):
    with pytest.raises(InputError, match='which "pay_all" uses'):
        evaluate(app(KINDS["dict"], work, CHOOSING), ["x"], store=store)


@pytest.mark.parametrize("work", ["globals().get(f'show_{answer.text}')", "getattr(answer, answer.type, 1)"])
def test_not_code_that_the_name_cannot_be_of(work, app, store):
    assert evaluate(app(KINDS["dict"], work, CHOOSING), ["x"], store=store).mean == 1


@pytest.mark.parametrize("work", ["import late_order", "importlib.import_module(f'late_{answer.text}')"])
def test_a_module_that_may_feed_a_worker_must_be_loaded_first(work, app, store):
    Path("late_tidy.py").write_text("from app import Desk\ndef tidy(text): return text")
    assert (
        evaluate(app(KINDS["dict"], "if not answer: import late_tidy", CHOOSING), ["x"], store=store).mean
        == 1
    )
    Path("late_order.py").write_text("from app import orders\ndef order(text): orders[text] = 1")
    with pytest.raises(InputError, match=r'imports "late_order" only as it runs.*"pay_all"'):
        evaluate(app(KINDS["dict"], work, CHOOSING), ["x"], store=store)
