"""A reward's stored name follows what the reward does, and what release 0.1 stored still counts."""

import linecache
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from mapl_flow import Judge, Store, load_team
from mapl_flow.core.records import Contribution, Feedback, Run, Task, new_id
from mapl_flow.core.sources import reward_from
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


def written(old="", new=""):
    folder = Path(new_id())
    folder.mkdir()
    files = {"r.py": REWARD, "helpers.py": HELPERS, "late.py": LATE}
    assert not old or sum(text.count(old) for text in files.values()) == 1
    for name, text in files.items():
        (folder / name).write_text(text.replace(old, new) if old else text)
    return folder


def names(folder):
    return [reward_name(load_reward(f"r.py:{form}", folder)) for form in FORMS]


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
    """Python 3.11 and 3.14 gave these. If they change, users' stored scores stop counting."""
    assert names(written()) == [
        "reward@5e3f5a",
        "Callable@1215c2",
        "reward@9ede38",
        "__call__@2d4a62",
        "<lambda>@b5758e",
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


def test_an_installed_librarys_code_counts_only_for_its_own_rewards(monkeypatch):
    found = []
    for n in (1, 2):
        folder = Path(f"{n}/site-packages").resolve()
        folder.mkdir(parents=True)
        (folder / "plugin.py").write_text(f"def helper(): return {n}\ndef own(task, run): return helper()")
        monkeypatch.syspath_prepend(folder)
        scope = {}
        exec("import plugin\nreward = lambda task, run: plugin.helper()", scope)
        found.append((reward_name(scope["reward"]), reward_name(sys.modules.pop("plugin").own)))
    assert [len(set(both)) for both in zip(*found, strict=True)] == [1, 2]


def test_a_reward_that_asks_a_judge_follows_its_rubric_and_not_its_key():
    def asking(rubric, **settings):
        return reward_name(
            partial(lambda judge, task, run: judge(task, run), Judge("a/b", rubric, **settings))
        )

    assert asking("Right?") == asking("Right?", api_key="k", timeout=1) != asking("Kind?")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Release 0.1 gave these names on Python 3.11.")
def test_the_built_in_rewards_find_their_scores_of_the_release():
    """An edit of one of these functions disowns its old scores, which is right only if it changes them."""
    stored = ["code@d97279", "math@218aee", "tldr@49d5ba", "tools@cad421", "travel@0b5baa"]
    assert [old_name(load_reward(name.partition("@")[0])) for name in stored] == stored
    judge = Judge("openai/judge", "Is it right?")
    assert reward_name(judge) == old_name(judge) == "judge@ebc839"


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
