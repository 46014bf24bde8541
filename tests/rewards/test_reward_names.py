"""A reward's stored name follows what the reward does, and what release 0.1 stored still counts."""

import linecache
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from apps import chain
from mapl_flow import Judge, Store, Team, load_team
from mapl_flow.core.records import Contribution, Feedback, Run, Task, new_id
from mapl_flow.core.sources import reward_from
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.rewards import reward_name, score
from mapl_flow.rewards.old_names import old_name
from mapl_flow.teams.load_reward import load_reward

HELPERS = """
floor = 0.25
def clip(value):
    return max(value, floor)
def unused():
    return 1
"""
LATE = "def bonus():\n    return 0.5\n"
REWARD = '''
import re, threading, time
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path

import helpers

HERE = Path(__file__).parent
API_KEY = "first"
word, weights, banned = re.compile("ok"), {"right": 1.0}, {"no", "never"}
table = {n: "answer" for n in range(300)}
cache, stats, lent, counts = {}, {"calls": 0}, [], defaultdict(int, a=1)
lock, began, client = threading.Lock(), time.time(), None
pair = (lambda: 11), (lambda: 12)

class Level(Enum):
    LOW = 21

@dataclass
class Scale:
    factor: float = 2.0
    uses: int = 0

    def set_factor(self, factor):
        self.factor = factor

    def of(self, value):
        self.uses += 1
        return self.factor * value

scale = Scale(3.0)

def keep(into, text):
    into.append(text)

@lru_cache
def is_right(text, least=31):
    return bool(word.match(text)) and text not in banned and least > 0

def unrelated():
    return "unrelated"

def reward(task, run, share=41):
    """Scores it."""
    global client
    from late import bonus

    # A comment.
    client = client or object()
    with lock:
        stats["calls"] += 1
        keep(lent, (run.output, HERE / "key.txt", API_KEY, began, counts[run.output], table[0], Level.LOW))
        cache[run.output] = scale.of(weights["right"] * is_right(run.output)) + pair[0]()
    return helpers.clip(cache[run.output]) + bonus()

class Callable:
    def __call__(self, task, run):
        return reward(task, run)

as_object, as_partial, as_method = Callable(), partial(reward, share=51), Callable().__call__
as_lambda, other = (lambda task, run: reward(task, run)), (lambda task, run: 0)
'''
FORMS = ("reward", "as_object", "as_partial", "as_method", "as_lambda")
RUN = Run("r", "t", Task("a"), output="ok")


def written(old="", new="", files=None):
    folder = Path(new_id())
    folder.mkdir()
    files = files or {"r.py": REWARD, "helpers.py": HELPERS, "late.py": LATE}
    assert not old or sum(text.count(old) for text in files.values()) == 1
    for name, text in files.items():
        (folder / name).write_text(text.replace(old, new) if old else text)
    return folder


def names(folder, forms=FORMS):
    return [reward_name(load_reward(f"r.py:{form}", folder)) for form in forms]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("least > 0", "least >= 0"),
        ("least=31", "least=32"),
        ("share=41", "share=42"),
        ("max(value", "min(value"),
        ("floor = 0.25", "floor = 0.5"),
        ("return 0.5", "return 0.6"),
        ('compile("ok")', 'compile("yes")'),
        ('"right": 1.0', '"right": 2.0'),
        ('"never"', '"nope"'),
        ('"answer"', '"mended"'),
        ("lambda: 11", "lambda: 13"),
        ("LOW = 21", "LOW = 22"),
        ("Scale(3.0)", "Scale(4.0)"),
        ("self.factor * value", "self.factor + value"),
        ('"key.txt"', '"other.txt"'),
    ],
)
def test_mending_anything_that_a_reward_uses_renames_it(old, new):
    assert not set(names(written())) & set(names(written(old, new)))


@pytest.mark.parametrize(("old", "new"), [("+ 1", "+ 2"), ("= 3", "= 4")])
def test_so_does_mending_a_private_method_or_attribute(old, new):
    source = """
class Scale:
    def __init__(self):
        self.__factor = 3

    def __raised(self):
        return self.__factor + 1

    def __call__(self, task, run):
        return self.__raised()

reward = Scale()
"""
    before, after = (names(written(*edit, {"r.py": source}), ["reward"]) for edit in (("", ""), (old, new)))
    assert before != after


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("# A comment.", "# Another.\n\n    # And one more."),
        ("Scores it.", "Gives it a score."),
        ("max(value, floor)", "max(\n        (value),\n        floor,\n    )"),
        ("def clip(value):", "def clip(value: float) -> float:"),
        ('return "unrelated"', "return 2"),
        ("    return 1\n", "    return 2\n"),
        ("(lambda task, run: 0)", "(lambda task, run: 1)"),
        ('"first"', '"second"'),
    ],
)
def test_an_edit_that_changes_no_score_and_a_move_keep_its_name(old, new):
    assert names(written()) == names(written(old, new))


def test_its_name_is_the_same_after_it_has_run_and_in_another_process():
    folder = written()
    reward = load_reward("r.py:reward", folder)
    given = [score(reward, replace(RUN, output=text)) for text in ("ok", "no", "ok")]
    assert [feedback.value for feedback in given] == [14.5, 11.5, 14.5]
    code = "import r, mapl_flow.rewards as rewards; print(rewards.reward_name(r.reward))"
    there = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, check=True
    )
    assert {feedback.name for feedback in given} == {reward_name(reward), there.stdout.strip()}


def test_its_name_is_the_same_in_every_version_of_python():
    """Python 3.11, 3.13 and 3.15 gave these. If they change, users' stored scores stop counting."""
    assert names(written()) == [
        "reward@e39e2f",
        "Callable@f46468",
        "reward@91b34f",
        "__call__@0fe32e",
        "<lambda>@a70528",
    ]


def test_its_name_is_of_the_code_that_is_loaded_and_not_of_the_file():
    first, second = (written("least > 0", f"least > {n}") for n in (7, 8))
    loaded = load_reward("r.py:reward", first)
    (first / "r.py").write_text((second / "r.py").read_text())
    assert reward_name(loaded) != names(second)[0]


@pytest.mark.parametrize("notebook", [False, True])
def test_a_typed_in_reward_follows_its_helpers_and_not_its_caches(notebook, monkeypatch):
    scope = {"__name__": "__main__"}

    def enter(source):
        file = f"<cell {new_id()}>"
        if notebook:
            monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
        exec(compile(source, file, "exec"), scope)
        return reward_name(scope["reward"])

    first = enter(
        "weights, stats = {'a': 1}, {'n': 0}\ndef helper(): return 1 + weights['a']\n"
        "def reward(task, run):\n    stats['n'] += 1\n    return helper()\n"
    )
    assert (score(scope["reward"], RUN).value, enter("x = 1")) == (2, first)
    later = [enter("def helper(): return 1 - weights['a']"), enter("weights['a'] = 2")]
    assert len({first, *later}) == 3


def test_a_very_long_reward_has_a_name():
    branches = "".join(f"    elif run.output == '{n}': return {n}\n" for n in range(400))
    Path("r.py").write_text(f"def reward(task, run):\n    if not task: return 0\n{branches}")
    assert score(load_reward("r.py:reward"), replace(RUN, output="399")).value == 399


@pytest.mark.parametrize(
    ("place", "listed", "names"),
    [("site-packages", "", [1, 2]), ("target", "plugin.py", [1, 2]), ("target", "other.py", [2, 2])],
)
def test_an_installed_librarys_code_counts_only_for_its_own_rewards(place, listed, names, monkeypatch):
    found = []
    for n in (1, 2):
        folder = Path(f"{n}/{place}").resolve()
        (folder / "some-1.0.dist-info").mkdir(parents=True)
        (folder / "some-1.0.dist-info" / "RECORD").write_text(f"{listed},sha256=x,1\n")
        (folder / "plugin.py").write_text(f"def helper(): return {n}\ndef own(task, run): return helper()")
        monkeypatch.syspath_prepend(folder)
        scope = {}
        exec("import plugin\nreward = lambda task, run: plugin.helper()", scope)
        found.append((reward_name(scope["reward"]), reward_name(sys.modules.pop("plugin").own)))
    assert [len(set(both)) for both in zip(*found, strict=True)] == names


def test_a_reward_that_asks_a_judge_follows_its_rubric_and_not_its_key():
    def asking(rubric, **settings):
        return reward_name(
            partial(lambda judge, task, run: judge(task, run), Judge("a/b", rubric, **settings))
        )

    assert asking("Right?") == asking("Right?", api_key="k", timeout=1) != asking("Kind?")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Release 0.1 gave these names on Python 3.11.")
def test_the_built_in_rewards_find_their_scores_of_the_release():
    """An edit of one of these functions disowns its old scores, which is right only if it changes them."""
    stored = ["code@d97279", "math@218aee", "tools@cad421", "travel@0b5baa"]
    assert [old_name(load_reward(name.partition("@")[0])) for name in stored] == stored
    judge = Judge("openai/judge", "Is it right?")
    assert reward_name(judge) == old_name(judge) == "judge@ebc839"


@pytest.mark.parametrize("old", ["tldr@49d5ba", "tldr@2b94fd"])
def test_scores_of_the_tldr_that_never_read_the_post_are_kept_and_do_not_count(cli, store, old):
    Path("team.yaml").write_text(
        "name: t\nstructure: parallel\nmodel: openai/m\nagents: {a: {}, b: {}}\nreward: tldr\n"
    )
    run = Run(
        new_id(), "t", Task("q"), outputs={"a": "", "b": ""}, feedback=(Feedback(0.99, "function", old),)
    )
    store.writer.submit(run, None).result()
    found = cli("score", "team.yaml", "--json").json
    assert (found["reused"], found["scored"], found["mean"]) == (0, 1, 0)
    assert reward_from(store.run(run.id), old) == 0.99


PAID = """
def is_right(text):
    return text == {right!r}

def reward(task, run):
    with open("paid", "a") as file:
        file.write("x")
    return None if run.output == {none!r} else float(is_right(run.output))
"""


def as_the_release_stored(store, right="a"):
    """Two runs of one task with their scores, and the preference and the credit that follow from those."""
    write_reward(right)
    Path("team.yaml").write_text("name: t\nmodel: openai/m\nagents: {a: {}}\nreward: r.py:reward\n")
    name = old_name(load_team("team.yaml", version="base").reward)
    runs = [
        Run(
            new_id(), team, Task("q"), output=text, feedback=(Feedback(float(text == "a"), "function", name),)
        )
        for team, text in (("t", "a"), ("t", "b"), ("other", "a"))
    ]
    for run in runs:
        store.writer.submit(run, None).result()
    store.add_preference(runs[0].id, runs[1].id, source="function", name=name)
    store.set_credits({runs[0].id: [Contribution("a", 1, "rule", "empty", name)]})
    return name, runs


def write_reward(right, none=""):
    Path("r.py").write_text(PAID.format(right=right, none=none))


def test_scores_of_the_release_count_unpaid_until_a_helper_is_mended(cli, url):
    with Store(url) as store:
        old, runs = as_the_release_stored(store)
        first = cli("score", "team.yaml", "--json", "--store", url).json
        assert (first["reused"], first["scored"], first["mean"], Path("paid").exists()) == (2, 0, 0.5, False)
        ours, theirs = store.run(runs[0].id), store.run(runs[2].id)
        assert {ours.credits[0].reward, store.preferences()[0].name} == {first["reward"]}
        assert theirs.feedback[0].name == old != first["reward"]
    write_reward("neither")
    second = cli("score", "team.yaml", "--json", "--store", url).json
    assert (second["reused"], second["scored"], second["mean"]) == (0, 2, 0)


def test_score_again_mends_what_an_old_name_could_not_tell(cli, store):
    _, runs = as_the_release_stored(store, right="b")
    assert cli("score", "team.yaml", "--json").json["runs"] == {runs[0].id: 1, runs[1].id: 0}
    name = cli("score", "team.yaml", runs[1].id, "--again", "--json").json["reward"]
    assert ([reward_from(store.run(run.id), name) for run in runs[:2]], store.preferences()) == ([0, 1], [])


def test_a_reward_that_now_gives_no_value_takes_its_earlier_one_back():
    given = [Feedback(1.0, "function", "r"), Feedback(None, "function", "r", error="down")]
    assert reward_from(replace(RUN, feedback=tuple(given)), "r") == 1
    assert reward_from(replace(RUN, feedback=(*given, Feedback(None, "function", "r"))), "r") is None


STATEFUL = """
import random

stats, cases, log = {"calls": 0}, list(range(20)), [0]

def bump(counts):
    counts["calls"] += 1

def reward(task, run):
    own = log
    own.append(run.id)
    bump(stats)
    random.shuffle(cases)
    return 1
"""


def test_a_reward_keeps_its_name_whatever_it_changes_as_it_runs_and_a_later_edit_shows():
    Path("r.py").write_text(STATEFUL)
    reward = load_reward("r.py:reward")
    before = reward_name(reward)
    with ThreadPoolExecutor(4) as pool:
        given = [score(reward, RUN), *pool.map(partial(score, reward), [RUN] * 20), score(reward, RUN)]
    assert {(one.name, one.value) for one in given} == {(before, 1)} == {(reward_name(reward), 1)}
    reward.__globals__["cases"].append(20)
    assert reward_name(reward) != before


def test_a_reward_keeps_its_name_in_a_job_whose_nodes_change_what_it_reads(store):
    orders = {"open": 5}
    graph = chain(("close", lambda _: orders.update(open=orders["open"] - 1) or {"output": "closed"}))
    team = Team(graph, name="t", reward=lambda task, run: orders["open"])
    before, runs = reward_name(team.reward), list(Rollouts(team, [Task("a"), Task("b")], store, "eval"))
    assert [run.feedback[0].name for run in runs] == [before, before] == [reward_name(team.reward)] * 2


SHARED = """
import uuid
def new_id():
    return uuid.uuid4().hex[:12]
SESSION, DAYS = new_id(), 30
"""
UNSTEADY = """
import json, os, random, re, tempfile, time
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import shared
from shared import DAYS, SESSION

TMP = tempfile.mkdtemp(dir=".")
OUT, JOB = Path(TMP) / "scores.log", shared.new_id()
CONFIG = {"weight": 2, "began": time.time(), "pid": [os.getpid() + 1000]}
CUTOFF = datetime.now() - timedelta(days=DAYS)
WORDS = set(Path(__file__).with_name("words.txt").read_text().split())
LISTED, PATTERN, INDEX = list(WORDS), re.compile("|".join(WORDS)), {w: i for i, w in enumerate(WORDS)}
CASES = Path(__file__).with_name("cases.txt").read_text().split()
random.shuffle(CASES)

def saved(name):
    return json.loads(Path(name).read_text()) if Path(name).exists() else {}

def keep(into, name):
    into[JOB] = 1
    Path(name).write_text(json.dumps(into))

verdicts, disk_cache = saved("verdicts.json"), saved("cache.json")

@dataclass(frozen=True)
class Rule:
    name: str

RULES = {Rule("one"), Rule("two"), Rule("three"), len, saved}

@dataclass
class Scorer:
    banned: list
    began: float = field(default_factory=time.time)

    def __post_init__(self):
        self.folder = tempfile.mkdtemp(dir=".")
        self.known = saved("known.json")

    def __call__(self, task, run):
        self.known[JOB] = 1
        keep(self.known, "known.json")
        return reward(task, run)

def reward(task, run, began=time.time(), mark=None):
    verdicts[JOB] = 1
    keep(verdicts, "verdicts.json")
    keep(disk_cache, "cache.json")
    return len([OUT, SESSION, shared.SESSION, CONFIG, CUTOFF, LISTED, PATTERN, INDEX, CASES, RULES])

def made(banned):
    began, pattern = time.time(), "|".join(set(banned))
    return lambda task, run: reward(task, run, began, pattern)

as_object, as_closure = Scorer(["bad"]), made(["no", "never", "not", "none"])
as_partial = partial(reward, mark=shared.new_id())
"""
UNSTEADY_FORMS = ("reward", "as_object", "as_closure", "as_partial")


def unsteady(old="", new=""):
    files = {
        "r.py": UNSTEADY,
        "shared.py": SHARED,
        "words.txt": "ant bee cat dog",
        "cases.txt": "a b c d e f",
    }
    return written(old, new, files)


def test_its_name_is_the_same_in_processes_with_other_clocks_ids_folders_set_orders_and_caches():
    folder = unsteady()
    code = (
        "import r; from mapl_flow.rewards.names import reward_name\n"
        f"forms = [getattr(r, form) for form in {UNSTEADY_FORMS}]\n"
        "print(*map(reward_name, forms)); [form(None, None) for form in forms]"
    )
    found = [
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=folder, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    assert found[0] == found[1] and len(found[0].split()) == 4


@pytest.mark.parametrize(
    ("old", "new", "renamed"),
    [
        ("", "", 0),
        ('"weight": 2', '"weight": 3', 4),
        ("new_id(), 30", "new_id(), 60", 4),
        ("scores.log", "other.log", 4),
        ("ant bee", "ant wasp", 4),
        ("a b c", "a b x", 4),
        ('"three"', '"four"', 4),
        ('["bad"]', '["worse"]', 1),
        ('"never"', '"nope"', 1),
    ],
)
def test_an_edit_shows_beside_what_varies_by_chance(old, new, renamed):
    before, after = names(unsteady(), UNSTEADY_FORMS), names(unsteady(old, new), UNSTEADY_FORMS)
    assert len(set(before) - set(after)) == renamed


HIDDEN = """
from functools import singledispatch, singledispatchmethod
from jinja2 import DictLoader, Environment, Template

PROMPT = Template("Is {{ answer }} right?{% if n > 1 %}!{% endif %}")
PAGES = Environment(loader=DictLoader({"rubric": "Be strict."}))
weights = {"a": 51}

class Counter:
    def __init__(self):
        self.limit = 0

    def add(self):
        self.limit += 1

class Length:
    def __init__(self, limit):
        self.limit = limit

    @singledispatchmethod
    def of(self, value): return 0

    @of.register
    def _(self, value: str): return 21

    @of.register
    def _(self, value: int): return 22

counter, length = Counter(), Length(11)

@singledispatch
def size(value): return 0

@size.register
def _(value: str): return 31

def reward(task, run):
    counter.add()
    weights.setdefault(run.output, 0)
    return len([PROMPT, PAGES, length.limit, length.of(""), size(""), reward.least])

reward.least = 41
"""


@pytest.mark.parametrize("old", ["11", "21", "31", "41", "51", "right", "strict", " > 1"])
def test_an_edit_shows_in_a_namesake_of_state_a_dispatched_function_or_a_template(old):
    def name(*edit):
        reward = load_reward("r.py:reward", written(*edit, {"r.py": HIDDEN}))
        reward(None, RUN)
        return reward_name(reward)

    assert name("", "") == name("", "") != name(old, {" > 1": " < 1"}.get(old, "99"))
