"""What a job's runs change in the app's memory holds for no live run, and for no other version."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path

import pytest
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import MessagesState, StateGraph

from browsing import Reader
from mapl_flow import InputError, Team, evaluate, load_team, new_version, record, replay
from serving import http, serving

APP = """
import heapq, importlib, itertools, queue, threading, time
from collections import Counter, defaultdict, deque
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.config import get_config
from langgraph.graph import MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from mapl_flow import is_live

@dataclass
class Account:
    left: int = 2
    notes: list = field(default_factory=list)

    def note(self, text):
        self.notes.append(text)
        return len(self.notes) and self.notes[0]

class Desk:
    handled, booked = 0, []

    def book(self, who):
        self.booked.append(who)
        return self.booked

class Ledger:
    only = None

    def __new__(cls):
        if cls.only is None:
            cls.only = super().__new__(cls)
            cls.only.paid = set()
        return cls.only

    def pay(self, who):
        was_paid = who in self.paid
        self.paid.add(who)
        return was_paid

class Spending(BaseCallbackHandler):
    spent = 0.0

    def on_llm_end(self, *_, **__):
        self.spent += 0.5

@lru_cache
def web():
    return SimpleNamespace(put=len, get=len)

@lru_cache
def account_of(who):
    return Account()

def put(box, key):
    box[key] = True

def pay():
    open("ledger", "a").close()

seen, table, used, coupons = set(), {}, Counter(), ["a", "b"]
accounts, account, turns = {"ann": Account()}, Account(), defaultdict(list)
history = InMemoryChatMessageHistory()
log, cache, window = [], {}, deque()
paused = last = client = None
KEY = "mapl_flow_version"
calls, lock = 0, threading.Lock()
model = FakeListChatModel(responses=["Hello."], callbacks=[spending := Spending()])
rota, slots, serials, batch = deque("xy"), iter("xy"), itertools.count(), queue.Queue()
meter, makers = SimpleNamespace(turns=0), {'own': lambda: Account()}
FORM, notes, histories = {"lines": []}, InMemoryStore(), defaultdict(InMemoryChatMessageHistory)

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
LATE = {
    "late_stock": "codes = ['a', 'b']\ndef take(): return codes.pop()",
    "late_shop": "import late_stock\ndef sell(): return late_stock.take()",
    "late_texts": """
from dataclasses import dataclass, field
@dataclass
class Letter:
    parts: list = field(default_factory=list)
    def add(self, part):
        self.parts.append(part)
        return self.parts
""",
}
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
    "a shared limit": ("calls += 1; said = calls > 1", "False"),
    "a class's limit": ("Desk.handled += 1; n = Desk.handled; said = n > 1", "False"),
    "a class's list": ("said = Desk().book(who)", "['ann']"),
    "a balance": ("calls += 5; calls -= 2; said = calls > 4", "False"),
    "a callback's budget": ("said = spending.spent > 0.5", "False"),
    "a notice": ("said = ''\n    if not paused: said = 'New!'; paused = True", "New!"),
    "a greeting": ("said = '' if paused else 'Hi'; paused = True", "Hi"),
    "another name for it": ("own = log; own += who.split(); said = own", "['ann']"),
    "an iterator": ("said = next(slots)", "x"),
    "trimmed at the end": ("log.append(who)\n    try: said = str(log)\n    finally: del log[:-9]", "['ann']"),
    "added at the end": ("try: said = who in seen\n    finally: seen.add(who)", "False"),
    "with a rate limit": ("time.sleep(0); said = who in seen; seen.add(who)", "False"),
    "a next step": ("last = {None: 'a', 'a': 'b'}[last]; said = last", "a"),
    "with a wait": ("said = who in seen\n    if said: time.sleep(0)\n    seen.add(who)", "False"),
    "with an else": (
        "if who in table: table[who] = table[who] + who\n    else: table[who] = who\n    said = table[who]",
        "ann",
    ),
    "a first time": ("said = last is None; last = str(who)", "True"),
    "a heap": ("heapq.heappush(log, who); said = log", "['ann']"),
    "a batch": ("batch.put(who); said = batch.qsize() > 1", "False"),
    "a store of its own": ("said = notes.get(('a',), who); notes.put(('a',), who, {})", "None"),
    "a shallow copy": ("form = FORM.copy(); form['lines'].append(who); said = form['lines']", "['ann']"),
    "a set made later": (
        "if last is None: last = set()\n    said = who in last; last.add(who)",
        "False",
    ),
    "an object made later": ("if last is None: last = Account()\n    said = last.note(who)", "ann"),
    "a cached object": ("own = account_of(who); own.left -= 1; said = own.left", "1"),
    "a singleton": ("said = Ledger().pay(who)", "False"),
    "a module loaded later": ("from late_stock import take; said = take()", "b"),
    "its variable": ("from late_stock import codes; said = codes.pop()", "b"),
    "a chosen module": ("said = importlib.import_module('late_' + 'stock').take()", "b"),
    "a module behind it": ("import late_shop; said = late_shop.sell()", "b"),
    "a switch": ("said = [paused]\n    if who == 'ann': paused = True", "[None]"),
}


@pytest.fixture
def app(store):
    for name, source in LATE.items():
        Path(f"{name}.py").write_text(source)

    def load(work, declared=""):
        Path("app.py").write_text(APP.replace("WORK", work))
        Path("team.yaml").write_text(f"name: t\ngraph: app.py:graph\nreward: app.py:reward\n{declared}")
        return load_team("team.yaml", store=store)

    yield load
    for name in LATE:
        sys.modules.pop(name, None)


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


@pytest.mark.parametrize("count", ["a quota", "a shared limit", "a class's limit", "a batch", "an iterator"])
def test_a_version_may_count_alone_but_not_against_another(count, app, cli, store):
    work, first = CHANGES[count]
    assert evaluate(app(work), ["ann"], store=store).runs[0].output == first
    Path("tasks.txt").write_text("ann")
    cli("versions", "new", "team.yaml", "--set", "clerk.instructions=Be brief.")
    said = cli("eval", "team.yaml", "--tasks", "tasks.txt", "--version", "v1", "--against", "base").err
    assert "would hold for the runs that it is compared with" in " ".join(said.split())
    assert len(list(store.runs())) == 1


@pytest.mark.parametrize("count", ["a quota", "a shared limit"])
def test_a_count_that_one_versions_evaluation_has_left_is_not_anothers(count, app, store):
    team = app(CHANGES[count][0])
    new_version(team, {"clerk": {"instructions": "Be brief."}}, store=store)
    assert evaluate(team, ["ann"], store=store).mean == evaluate(team, ["bob"], store=store).mean == 1
    with pytest.raises(InputError, match="would hold for the runs that it is compared with"):
        evaluate(team, ["ann"], version="v1", store=store)


@pytest.mark.parametrize("count", ["a quota", "a shared limit"])
@pytest.mark.parametrize(
    "command", [["credit"], ["blame"], ["train", "prompts", "--expert", "openai/none"]], ids=itemgetter(0)
)
def test_a_command_that_sets_replays_against_each_other_is_refused_a_count(
    command, count, app, cli, store, provider, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    team = app(CHANGES[count][0])
    with record(store):
        for who in "abcdefghijkl":
            team.invoke({"messages": [("user", who)]})
    for run in store.runs():
        store.add_reward(run.id, 0)
    said = cli(*command[:2], "team.yaml", *command[2:]).err
    assert "would hold for the runs that it is compared with" in " ".join(said.split())


BY_VERSION = "version = get_config()['metadata'].get(KEY); print(version)\n    "


@pytest.mark.parametrize(
    ("work", "is_apart"),
    [
        ("used[version, who] += 1; said = used[version, who]", True),
        ("used[who] += 1; said = used[who]", False),
        ("log.append((version, who)); said = 1 + (len(log) > 1)", False),
    ],
)
def test_only_a_count_that_is_kept_by_version_is_trusted(work, is_apart, app, store):
    team = app(BY_VERSION + work)
    new_version(team, {"clerk": {"instructions": "Be brief."}}, store=store)
    with nullcontext() if is_apart else pytest.raises(InputError, match='"clerk" changes'):
        result = evaluate(team, ["ann"], version="v1", against="base", store=store)
        assert result.runs[0].output == result.against.runs[0].output == "1"


def test_but_not_where_one_versions_replays_are_compared(app, cli, store):
    with record(store):
        live(app(f"{BY_VERSION}used[version, who] += 1; said = used[version, who] > 1"))
    assert '"clerk" changes "used"' in cli("credit", "team.yaml").err


def test_each_graph_that_a_function_builds_counts_for_itself(store):
    def build():
        used = Counter()

        def clerk(state):
            who = FakeListChatModel(responses=["ann"]).invoke(state["messages"]).text
            used[who] += 1
            return {"messages": [("ai", str(used[who]))]}

        graph = StateGraph(MessagesState).add_node(clerk).add_edge("__start__", "clerk").compile()
        return Team(graph, name="t", reward=lambda *_: 1)

    teams = {"base": build(), "v1": build()}
    assert evaluate(teams["base"], ["x"], store=store).runs[0].output == "1"
    new_version(teams["base"], {"clerk": {"instructions": "Be brief."}}, store=store)
    assert evaluate(teams["v1"], ["x"], version="v1", store=store).runs[0].output == "1"


def test_a_node_that_fails_its_first_calls_may_be_replayed(app, store):
    with record(store):
        live(team := app("calls += 1\n    if calls < 1: raise OSError\n    said = 1"))
    assert replay(team, next(store.runs())).output == "1"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_history_that_langchain_fills_is_refused(app, store):
    chain = "chain = RunnableWithMessageHistory(model, lambda session_id: histories[session_id])"
    team = app(f"return chain.invoke(who, {{'configurable': {{'session_id': who}}}})\n{chain}\ndef unused():")
    with pytest.raises(InputError, match='answers in "histories"'):
        evaluate(team, ["ann"], store=store)


def test_a_list_that_is_handed_on_in_the_state_is_still_shared(store):
    steps = ["a", "b"]

    def load(_):
        return {"todo": steps}

    def take(state):
        return {"output": state["todo"].pop()}

    graph = StateGraph(dict).add_sequence([load, take]).add_edge("__start__", "load").compile()
    with pytest.raises(InputError, match='"take" changes "steps"'):
        evaluate(Team(graph, name="t", input=lambda _: {}, reward=lambda *_: 1), ["x"], store=store)
    assert steps == ["a", "b"]


def test_a_cached_factory_keeps_no_answers(app, store):
    maker = "@lru_cache\ndef make():\n    def ask(text): return model.invoke(text).text\n    return ask"
    team = app(f"return {{'messages': [('ai', make()(who))]}}\n{maker}\ndef unused():")
    assert evaluate(team, ["ann"], store=store).runs[0].output == "Hello."


def test_a_proxy_that_is_looked_at_is_not_woken(app, store):
    proxies = [
        "class Unset(type):\n    def __getattr__(cls, name): raise KeyError(name)",
        "class Settings(metaclass=Unset):\n    __class__ = property(lambda _: 1 / 0)",
        "settings = Settings()",
    ]
    work = "if not who: put(settings, who)\n    return {'messages': [('ai', 'fine')]}"
    team = app("\n".join([work, *proxies, "def unused():"]))
    assert evaluate(team, ["ann"], store=store).runs[0].output == "fine"


def test_a_module_that_is_looked_at_is_not_run(app, store):
    Path("late_texts.py").write_text("open('imported', 'w')\ndef tidy(text): return text")
    team = app("if not who: from late_texts import tidy; tidy(who)\n    said = 1")
    assert evaluate(team, ["ann"], store=store).mean == 1
    assert not Path("imported").exists()


@pytest.mark.parametrize("change", CHANGES)
def test_beside_live_runs_the_job_is_refused(change, app, store):
    work, first = CHANGES[change]
    team = app(work)
    with pytest.raises(InputError, match=r"which later runs read.*safe_nodes: \[\w+\]"):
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
        "window.append(time.time())\n    if len(window) > 9: time.sleep(window[0] % 1)\n    said = 1",
        "calls += 1\n    try: said = calls > 9\n    finally: calls -= 1",
        "used['runs'] += 1; said = used['runs']",
        "said = next(serials)",
        "took = len(who)\n    if took > used['most']: used['most'] = took\n    said = 1",
        "calls += 1; said = 1 / calls if calls > 0 else 0",
        "calls += 1\n    if calls >= 2: calls = 0\n    said = rota[calls]",
        "meter.turns += time.time(); mean = meter.turns / 2; print(mean); said = 1",
        "if last is None: last = 'a'; last = last + 'b'\n    said = last",
        "calls = (calls + 1) % 2; said = rota[calls]",
        "log.append(who)\n    if len(log) > 9: log.pop(0)\n    said = 1",
        "calls += 1\n    if calls > 9: print(calls)\n    said = 1",
        "own = makers['own'](); said = own.note(who)",
        "web().put(who); said = web().get(who)",
        "said = rota[0]; rota.rotate()",
        "client = client or Account(); said = client.left",
        "client = Account() if client is None else client; said = client.left",
        "n = used[who]; n += len(who); said = n",
        "own = list(log); own += [who]; said = own",
        "if not window: window.extend('abc')\n    said = window[0]",
        "if last is None: last = []\n    last.append(who); said = 1",
        "form = deepcopy(FORM); form['lines'].append(who); said = form",
        "form = FORM.copy(); form['lines'] = []; form['lines'].append(who); said = form",
        "said = account_of(who).left",
        "own = Account(); own.note(who); log.append(own); said = own.notes",
        "from late_texts import Letter; said = Letter().add(who)",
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
