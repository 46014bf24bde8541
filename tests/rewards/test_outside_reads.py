"""A reward's name covers the files and environment variables that it reads, and not what it writes."""

import json
from functools import partial
from pathlib import Path
from textwrap import indent

import pandas
import pytest

from mapl_flow import Run, Task
from mapl_flow.rewards import reward_name, score
from mapl_flow.teams.load_reward import load_reward

APP = """
import json, os, glob
from functools import lru_cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
FILES, TABLE = {"gold": "data/gold.json", "log": "calls.txt"}, None

def load(path):
    with open(path, encoding="utf-8") as file:
        return json.load(file)

def note(path, text):
    with open(path, mode="a") as file:
        file.write(text)

@lru_cache
def cached():
    return load(HERE / "data" / "gold.json")

def reward(task, run, folder="data"):
"""


@pytest.fixture
def loaded():
    Path("data").mkdir()
    Path("data/gold.json").write_text("1")
    Path("data/other.txt").write_text("1")

    def load(body):
        file = Path(f"rewards{len(list(Path().glob('*.py')))}.py")
        file.write_text(APP + indent(body, "    "))
        return load_reward(f"{file}:reward", Path.cwd())

    return load


def scored(reward):
    return score(reward, Run("id", "team", Task("gold"), output="gold"))


@pytest.mark.parametrize(
    "body",
    [
        "return load('data/gold.json')",
        "return cached()",
        "return json.loads((HERE / folder / 'gold.json').read_text())",
        "return load(os.path.join(os.path.dirname(__file__), 'data', 'gold.json'))",
        "return load(f'{folder}/{task.input}.json')",
        "return sum(load(file) for file in Path(folder).glob('*.json'))",
        "return load(os.getenv('GOLD', FILES['gold']))",
        "note(FILES['log'], 'x')\nreturn load(FILES['gold'])",
        "global TABLE\nTABLE = TABLE or load('data/gold.json')\nreturn TABLE",
    ],
)
def test_an_edit_of_a_file_that_it_reads_renames_it_and_no_other_does(loaded, body):
    first = scored(loaded(body))
    Path("data/other.txt").write_text("22")
    assert (first.value, reward_name(loaded(body))) == (1, first.name)
    Path("data/gold.json").write_text("22")
    assert reward_name(loaded(body)) != first.name


@pytest.mark.parametrize(
    "body",
    [
        "note('seen.txt', '1')\nreturn load('seen.txt')",
        "file = HERE / 'seen.txt'\nfile.write_text('1' + file.read_text())\nreturn 1",
        "Path('new').write_text('1' + open('seen.txt').read())\nos.replace('new', 'seen.txt')\nreturn 1",
        "if open('seen.txt').read() == 'stop' or os.getenv('LEVEL') == 'stop':\n    raise OSError\nreturn 1",
        "return float(bool(os.environ['JUDGE_API_KEY']))",
        "return load(f'data/{run.output}.json')",
    ],
)
def test_what_it_writes_a_key_and_what_only_makes_it_fail_do_not(loaded, body, monkeypatch):
    Path("seen.txt").write_text("1")
    monkeypatch.setenv("JUDGE_API_KEY", "first")
    first = scored(loaded(body))
    for file in ("seen.txt", "data/gold.json"):
        Path(file).write_text("333")
    for name in ("JUDGE_API_KEY", "LEVEL"):
        monkeypatch.setenv(name, "second")
    assert (first.error, reward_name(loaded(body))) == (None, first.name)


def test_a_name_goes_with_the_file_as_it_was_read(loaded):
    keeping, reading = loaded("return cached()"), loaded("FILES['uses'] = 1\nreturn load('data/gold.json')")
    before = scored(keeping), scored(reading)
    Path("data/gold.json").write_text("22")
    after = scored(keeping), scored(reading)
    assert [(new.value, new.name == old.name) for old, new in zip(before, after, strict=True)] == [
        (1, True),
        (22, False),
    ]


def test_so_it_does_with_a_file_that_a_kept_object_read_when_it_was_made():
    Path("gold").write_text("1")
    Path("r.py").write_text(
        "from functools import cache\n"
        "class Gold:\n    def __init__(self): self.value = int(open('gold').read())\n"
        "@cache\ndef gold(): return Gold()\n"
        "def reward(task, run): return gold().value"
    )
    reward = load_reward("r.py:reward", Path.cwd())
    before = scored(reward)
    Path("gold").write_text("22")
    after = scored(reward)
    assert (after.value, after.name) == (1, before.name)


def test_a_data_frame_counts_by_its_content():
    def reward(task, run, table):
        return table.iloc[0, 0]

    one, same, other = (partial(reward, table=pandas.DataFrame([value])) for value in (1, 1, 2))
    assert reward_name(one) == reward_name(same) != reward_name(other)


def test_score_gives_new_values_after_an_edit_of_a_file_or_a_variable(loaded, cli, monkeypatch):
    loaded("return load('data/gold.json') * float(os.environ.get('WEIGHT', 1))")
    Path("app.py").write_text(
        "from apps import chain\nbuild = lambda: chain(('a', lambda _: {'output': 'x'}))"
    )
    Path("team.yaml").write_text("name: app\ngraph: app.py:build\nreward: rewards0.py:reward\n")

    def scores():
        result = json.loads(cli("score", "team.yaml", "--json").out)
        return result["mean"], result["reused"]

    cli("run", "team.yaml", "--input", "x")
    assert scores() == (1, 1)
    Path("data/gold.json").write_text("22")
    assert (scores(), scores()) == ((22, 0), (22, 1))
    monkeypatch.setenv("WEIGHT", "2")
    assert scores() == (44, 0)
