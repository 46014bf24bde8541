"""A score is renewed when a file that its task names has changed, and never for what was looked up."""

import json
import sqlite3
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from textwrap import indent

import pytest

from mapl_flow import Run, Task, Trainer, load_team, train
from mapl_flow.rewards import basis, score
from mapl_flow.rewards.names import in_use
from mapl_flow.teams.load_reward import load_reward

REWARD = """
import os, sqlite3, subprocess, threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

@cache
def cached(path):
    return Path(path).read_text()

def reward(task, run):
"""


@pytest.fixture
def scores(cli):
    """Makes runs of two tasks, and gives what asks `score` for their mean and how many it reused."""

    def make(body):
        Path("r.py").write_text(REWARD + indent(body, "    "))
        Path("app.py").write_text(
            "from apps import chain\nbuild = lambda: chain(('a', lambda _: {'output': 'x'}))"
        )
        Path("team.yaml").write_text("name: app\ngraph: app.py:build\nreward: r.py:reward\n")
        for name in ("one", "two"):
            Path(f"{name}.txt").write_text("1")
        tasks = (json.dumps({"input": name, "gold": f"{name}.txt"}) for name in ("one", "two"))
        Path("tasks.jsonl").write_text("\n".join(tasks))
        assert cli("run", "team.yaml", "--tasks", "tasks.jsonl").code == 0

        def ask():
            result = json.loads(cli("score", "team.yaml", "--json").out)
            return result["mean"], result["reused"]

        return ask

    return make


@pytest.mark.parametrize(
    "body",
    [
        "return float(Path(task.fields['gold']).read_text())",
        "return float(open(task.input + '.txt').read())",
        "return float(subprocess.check_output(['cat', task.fields['gold']]))",
        "with ThreadPoolExecutor() as pool:\n"
        " return float(pool.submit(Path(task.fields['gold']).read_text).result())",
        "got = []\nthread = threading.Thread(target=lambda: got.append(open(task.fields['gold']).read()))\n"
        "thread.start()\nthread.join()\nreturn float(got[0])",
    ],
)
def test_only_the_run_whose_file_has_changed_is_scored_again(scores, body):
    ask = scores(body)
    Path("one.txt").write_text("1")
    assert ask() == (1, 2)
    Path("two.txt").write_text("33")
    assert (ask(), ask()) == ((17, 1), (17, 2))


def test_a_training_learns_from_the_new_value_and_score_drops_what_the_old_one_decided(
    scores, store, cli, monkeypatch
):
    ask, seen = scores("return float(Path(task.fields['gold']).read_text())"), {}
    cli("run", "team.yaml", "--tasks", "tasks.jsonl")
    for name in ("one", "two"):
        first, second = (run for run in store.runs() if run.input == name)
        store.add_preference(first.id, second.id, source="function", name=first.feedback[0].name)
    Path("two.txt").write_text("33")
    assert (ask(), [store.run(one.winner).input for one in store.preferences()]) == ((17, 2), ["one"])
    Path("one.txt").write_text("5")

    class Reading(Trainer):
        def fit(self, training):
            seen.update({run.input: run.reward for run in training.logged_runs()})
            seen["preferences"] = training.preferences()
            raise StopAsyncIteration

    monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: Reading)
    with pytest.raises(StopAsyncIteration):
        train("reading", load_team("team.yaml"), store=store)
    assert seen == {"one": 5, "two": 33, "preferences": []}


def is_current(given):
    return basis.is_current(given, Run("id", "app", Task("first")))


def scored(body, *inputs):
    Path("r.py").write_text(REWARD + indent(body, "    "))
    reward = load_reward("r.py:reward", Path.cwd())
    return [score(reward, Run("id", "app", Task(text, {"gold": "ann.txt"}))) for text in inputs]


def test_a_file_counts_for_a_run_that_got_it_from_the_rewards_cache_but_not_once_its_path_is_redacted():
    Path("ann.txt").write_text("1")
    both = scored("return float(cached(task.fields['gold']))", "first", "second")
    assert list(map(is_current, both)) == [True, True]
    Path("ann.txt").write_text("22")
    assert list(map(is_current, both)) == [False, False]
    assert is_current(replace(both[0], comment=both[0].comment.replace("ann", "[name]")))


@pytest.mark.parametrize(
    ("path", "holds"), [("task.fields['gold']", False), ("os.path.abspath('ann.txt')", True)]
)
def test_a_score_holds_where_its_file_is_the_same_or_is_not_at_hand(monkeypatch, path, holds):
    Path("ann.txt").write_text("1")
    (given,) = scored(f"return float(open({path}).read())", "first")
    Path("moved").mkdir()
    file = Path("ann.txt").absolute()
    monkeypatch.chdir("moved")
    assert (bool(given.comment), is_current(given)) == (True, True)
    file.rename("ann.txt")
    assert is_current(given)
    Path("ann.txt").write_text("22")
    assert is_current(given) is holds


def test_a_file_that_the_reward_writes_does_not_count():
    body = "file = Path(task.fields['gold'])\nfile.write_text('1')\nreturn float(file.read_text())"
    assert [(one.value, one.comment) for one in scored(body, "first")] == [(1, None)]


def test_a_thread_that_outlives_its_reward_adds_nothing_to_that_ones_notes():
    Path("ann.txt").write_text("1")
    contexts, run = [], Run("id", "app", Task("ann.txt"))

    def reward(task, run):
        contexts.append(copy_context())
        return 1

    with in_use(reward):
        score(reward, run)
        contexts[0].run(Path("ann.txt").read_text)
        assert score(reward, run).comment is None


def test_a_looked_up_score_stands_and_its_reward_runs_again_only_when_asked(scores, cli, store, monkeypatch):
    """An answer of "in transit" was right then, though the order has arrived since."""
    with closing(sqlite3.connect("shop.db")) as shop:
        shop.executescript("CREATE TABLE orders (in_transit); INSERT INTO orders VALUES (1)")
        ask = scores(
            "with open('sent.txt', 'a') as sent: sent.write('x')\n"
            "return sqlite3.connect('shop.db').execute('SELECT in_transit FROM orders').fetchone()[0]"
        )
        shop.executescript("UPDATE orders SET in_transit = 0")
    seen = []

    class Reading(Trainer):
        def fit(self, training):
            seen.extend(run.reward for run in training.logged_runs())
            raise StopAsyncIteration

    monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: Reading)
    with pytest.raises(StopAsyncIteration):
        train("reading", load_team("team.yaml"), store=store)
    assert "add --again" in cli("score", "team.yaml").out
    assert (seen, ask(), Path("sent.txt").read_text()) == ([1, 1], (1, 2), "xx")
    assert "add --again" not in cli("score", "team.yaml", "--again").out
    assert (ask(), Path("sent.txt").read_text()) == ((0, 2), "xxxx")
