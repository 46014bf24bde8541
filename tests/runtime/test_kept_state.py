"""What a job's runs change in the app's memory holds for no live run, and for no other version."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

from browsing import Reader
from mapl_flow import InputError, evaluate, load_team, record
from serving import http, serving

APP = """
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import MessagesState, StateGraph
from mapl_flow import is_live

@dataclass
class Account:
    left: int = 2
    notes: list = field(default_factory=list)

    def note(self, text):
        self.notes.append(text)
        return len(self.notes) and self.notes[0]

def put(box, key):
    box[key] = True

def pay():
    open("ledger", "a").close()

seen, table, used, coupons = set(), {}, Counter(), ["a", "b"]
accounts, account, turns = {"ann": Account()}, Account(), defaultdict(list)
history = InMemoryChatMessageHistory()
log, cache, window = [], {}, deque()
paused = last = client = None
calls, lock = 0, threading.Lock()
model = FakeListChatModel(responses=["Hello."])

def search(text, options=table):
    options = dict(options)
    options["text"] = text
    return options

def clerk(state):
    global paused, last, client, calls
    who = state["messages"][-1].content
    model.invoke(who)
    WORK
    return {"messages": [("ai", str(said))]}

def reward(task, run):
    return 1

graph = StateGraph(MessagesState).add_node(clerk).add_edge("__start__", "clerk").compile()
"""
# Each with what the first run for "ann" says.
CHANGES = {
    "a set": ("said = who in seen; seen.add(who)", "False"),
    "by a helper": ("said = table.get(who); put(table, who)", "None"),
    "a quota": ("used[who] += 1; said = used[who]", "1"),
    "used up": ("said = coupons.pop()", "b"),
    "an item's attribute": ("own = accounts[who]; own.left -= 1; said = own.left", "1"),
    "an attribute": ("account.left -= 1; said = account.left", "1"),
    "by a method": ("account.note(who); said = account.notes", "['ann']"),
    "a history": ("turns[who].append(who); said = turns[who]", "['ann']"),
    "a time": ("said = who in table\n    if said: return {}\n    table[who] = id(who)", "False"),
    "a length": ("turns[who].append(0); said = len(turns[who]) > 1", "False"),
    "a library's history": ("history.add_user_message(who); said = history.messages[1:]", "[]"),
    "a variable": ("said = [last]; last = who", "[None]"),
    "a switch": ("said = [paused]\n    if who == 'ann': paused = True", "[None]"),
}


@pytest.fixture
def app(store):
    def load(work, declared=""):
        Path("app.py").write_text(APP.replace("WORK", work))
        Path("team.yaml").write_text(f"name: t\ngraph: app.py:graph\nreward: app.py:reward\n{declared}")
        return load_team("team.yaml", store=store)

    return load


def live(team):
    return team.invoke({"messages": [("user", "ann")]})["messages"][-1].content


def aside(work, *arguments, **options):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work, *arguments, **options).result()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_once_a_graph_has_run_live_in_a_process_the_job_is_refused(is_recorded, app, store):
    team = app(CHANGES["a quota"][0])
    with record(store) if is_recorded else nullcontext():
        assert live(team.plain if is_recorded else team) == "1"
    with pytest.raises(InputError, match='"clerk" changes "used"'):
        evaluate(team, ["ann"], store=store)
    assert live(team) == "2"


def test_a_command_is_refused_too_as_one_versions_runs_would_change_the_others(app, cli):
    app(CHANGES["a set"][0])
    Path("tasks.txt").write_text("ann")
    assert 'changes "seen"' in " ".join(cli("eval", "team.yaml", "--tasks", "tasks.txt").err.split())


def test_a_script_that_only_evaluates_may_count_by_task(app, store):
    assert evaluate(app(CHANGES["a quota"][0]), ["ann"], store=store).mean == 1


@pytest.mark.parametrize("change", CHANGES)
def test_beside_live_runs_the_job_is_refused(change, app, store):
    work, first = CHANGES[change]
    team = app(work)
    with pytest.raises(InputError, match=r"which later runs read.*safe_nodes: \[(clerk|put|note)\]"):
        aside(evaluate, team, ["ann"], store=store)
    assert live(team) == first


def test_what_if_is_refused(app, store):
    with serving(store, app(CHANGES["used up"][0])) as url:
        run = store.run(http.post(f"{url}/v1/responses", json={"model": "t", "input": "x"}).json()["id"])
        page = Reader(url).post(f"/ui/runs/{run.id}/what-if", call=run.calls[0].id, how="edit", text="Other.")
    assert page.status == 400 and 'changes "coupons", which later runs read' in page.text


@pytest.mark.parametrize(
    "work",
    [
        "log.append(who); said = len(log)",
        "put(table, who); said = 1",
        "used[who] += 1; said = 1",
        "calls += 1; said = calls",
        "window.append(0)\n    while window[0]: window.popleft()\n    said = 1",
        "cache[who] = who; said = cache[who]",
        "if who not in table: table[who] = who.upper()\n    said = table[who]",
        "if client is None: client = Account(who)\n    said = client.left",
        "if is_live(): seen.add(who)\n    said = who in seen",
        "own = Account(); own.left -= 1; said = own.left",
        "seen = set(); seen.add(who); said = who in seen",
        "own = log\n    own = [*own]\n    own.append(model.invoke(who)); said = own",
        "said = search(who)",
        "said = Account().note(model.invoke(who).text), account.notes",
        "last = who; said = last",
        "said = table.setdefault(who, who.upper())",
        "try: said = table[who]\n    except KeyError: said = table[who] = who.upper()",
        "with lock: said = 1",
        "lock.acquire(); said = len(who); lock.release()",
        "lock.acquire()\n    try: said = model.invoke(who).text\n    finally: lock.release()",
    ],
)
def test_a_log_a_count_a_cache_or_a_runs_own_is_no_reason_to_refuse(work, app, store):
    assert aside(evaluate, app(work), ["ann"], store=store).mean == 1


def test_a_change_is_found_behind_many_ways_to_it(app, store):
    lines = ["step0(table, who); said = table.get(who)"]
    lines += [
        f"def step{n}(box, key): step{n + 1}(box, key) if key else step{n + 1}(box, 0)" for n in range(40)
    ]
    lines += ["def step40(box, key):", "    box[key] = True"]
    with pytest.raises(InputError, match='"step40" changes "table"'):
        evaluate(app("\n".join(lines)), ["ann"], store=store)


def test_a_listed_nodes_change_stays(app, store):
    team = app(CHANGES["a quota"][0], "safe_nodes: [clerk]")
    aside(evaluate, team, ["ann"], store=store)
    assert live(team) == "2"


def test_a_lock_that_a_block_would_leave_taken_is_refused(app, store):
    team = app("lock.acquire()\n    said = pay()\n    lock.release()")
    with pytest.raises(InputError, match="Write `with lock:`"):
        evaluate(team, ["ann"], store=store)
    assert not sys.modules[team.reward.__module__].lock.locked()
