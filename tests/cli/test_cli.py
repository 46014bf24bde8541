import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mapl_flow import Store, load_team, read_tasks
from provider import error

ROOT = Path(__file__).parents[2]
PROGRAM = [sys.executable, "-m", "mapl_flow"]
TEAM = """\
name: toy
structure: parallel
model: {model}
max_tokens: 6
agents:
  low:
    prompt: "Say {{input}}"
  up:
reward: toy_task.py:cases
"""


@pytest.fixture
def files(model):
    shutil.copy(ROOT / "tests" / "support" / "toy_task.py", ".")
    Path("team.yaml").write_text(TEAM.format(model=model))
    Path("tasks.csv").write_text("input,topic\none,a\ntwo,b\nthree,c\nfour,d\n")


@pytest.fixture
def api_team(provider):
    Path("api.yaml").write_text(f"model: openai/test-model\napi_base: {provider.url}\nagents:\n  a:\n")


def edit(old, new, file="team.yaml"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_the_whole_loop_works_from_the_command_line(cli, files):
    runs = cli(
        "run", "team.yaml", "--tasks", "tasks.csv", "--samples", 4, "--limit", 3, "--seed", 1, "--json"
    ).lines
    assert [run["input"] for run in runs] == ["one"] * 4 + ["two"] * 4 + ["three"] * 4
    assert all(run["status"] == "ok" and 0 <= run["reward"] <= 1 for run in runs)
    assert {run["id"] for run in cli("runs", "list", "--json").lines} == {run["id"] for run in runs}
    assert runs[0]["id"][:8] in cli("runs", "list").out

    first, second = runs[0]["id"], runs[1]["id"]
    assert cli("feedback", first[:8], "--reward", -1, "--better-than", second).code == 0
    shown = cli("runs", "show", first, "--json").json
    assert (shown["reward"], sorted(call["agent"] for call in shown["calls"])) == (-1, ["low", "up"])
    assert "user: Say one" in cli("runs", "show", first).out

    assert "--no-normalize" in cli("train", "magrpo", "--help").out
    trained = cli("train", "madpo", "team.yaml", "--steps", 2, "--beta", 0.2, "--no-reference", "--json").json
    assert (trained["version"], trained["steps"]) == ("v1", 2)
    assert Path(trained["artifacts"]["low"], "adapter_config.json").exists()
    assert {"beta": 0.2, "reference": False}.items() <= Store().version("toy", "v1").config.items()
    again = cli(
        "train", "magrpo", "team.yaml", "--tasks", "tasks.csv", "--limit", 2, "--from", "v1", "--steps", 1
    )
    assert "Trained toy v2 from v1" in again.out
    assert "Training 1/1  reward" in again.err

    result = cli("eval", "team.yaml", "--tasks", "tasks.csv", "--against", "base", "--json").json
    assert (result["version"], result["n"], result["failed"]) == ("v2", 4, 0)
    assert result["difference"]["mean"] == pytest.approx(result["mean"] - result["against"]["mean"])
    assert "difference" in cli("eval", "team.yaml", "--tasks", "tasks.csv", "--against", "v1").out
    assert cli("run", "team.yaml", "--input", "x", "--json").json["version"] == "base"
    assert cli("run", "team.yaml", "--input", "x", "--version", "v1", "--json").json["version"] == "v1"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("structure:", "structur:", 'have no setting "structur". Did you mean "structure"?'),
        ("parallel", "paralel", 'line 2: There is no structure "paralel". Did you mean "parallel"?'),
        ("structure: parallel\n", "", '"structure" is missing. Add one of: centralized'),
        (
            "max_tokens",
            "max_token",
            'line 4: The team and its agent "low" have no setting "max_token". Did you mean "max_tokens"?',
        ),
        ("structure:", "structur:", "max_steps, model, system, prompt, tools, chat_template_kwargs,"),
        ("prompt:", "promt:", 'line 7: Agent "low" has no setting "promt". Did you mean "prompt"?'),
        ("model:", "modle:", 'have no setting "modle". Did you mean "model"?'),
        ("max_tokens: 6", "max_tokens: many", 'line 4: Agent "low": "max_tokens" cannot be \'many\''),
        ("  up:", "  low:", 'line 8 is not valid YAML: "low" is given twice'),
        ("  up:", "  ../up:", 'line 8: Agent "../up": "name" cannot be \'../up\''),
        ('"Say {input}"', "Say: {input}", "line 7 is not valid YAML"),
        (
            '"Say {input}"',
            "{input}",
            'line 7: Agent "low": "prompt" cannot be a mapping. In YAML, put quotes',
        ),
        ("{input}", "{subject}", "no earlier teammate. It can use: topic, input"),
        ("toy_task.py:cases", "tdlr", 'line 9: There is no reward "tdlr". Did you mean "tldr"?'),
        ("toy_task.py:cases", "gone.py:cases", "line 9: There is no file gone.py"),
        (":cases", ":case", 'line 9: toy_task.py has no "case". Did you mean "cases"?'),
        ("toy_task.py:cases", "tools", 'has no "ground_truth"'),
        (
            "reward:",
            "options: {rounds: 2}\nreward:",
            'line 9: The structure "parallel" has no option "rounds"',
        ),
        ("model: local/", "model: local//nowhere", 'Cannot load the model "local//nowhere'),
        (
            "  up:",
            "  up: {model: gpt-unheard-of}",
            'The model "gpt-unheard-of" is unknown. Write it as provider/name',
        ),
        ("  up:", "  up: {model: openai/gpt-4o-mini}", "Set the environment variable OPENAI_API_KEY"),
        ("  up:", "  up: {model: anthropic/claude-sonnet-4-5}", "ANTHROPIC_API_KEY"),
    ],
)
def test_a_mistake_in_a_team_file_gets_one_message_before_any_run(cli, files, store, old, new, message):
    edit(old, new)
    result = cli("run", "team.yaml", "--tasks", "tasks.csv")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert list(store.runs()) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run team.yaml", "Give either --input"),
        ("run gone.yaml --input x", "gone.yaml"),
        (
            "run team.yaml --tasks tasks.csv --input-field query",
            'no column "query". Its columns are: input, topic',
        ),
        ("run team.yaml --tasks broken.jsonl", "broken.jsonl, line 2"),
        ("run team.yaml --input x --reward broken.py:f", "broken.py, line 2 could not be run: NameError"),
        ("run team.yaml --input x --version v1", 'no version "v1"'),
        ("run team.yaml --input x --limit 1", "choose among --tasks"),
        ("runs list --store tasks.csv", "cannot hold a store: file is not a database"),
        ("runs show abc", 'There is no run "abc"'),
        ("feedback abc", "Give --reward X, --better-than RUN or"),
        ("train madop team.yaml --steps 1", 'There is no trainer "madop". Did you mean "madpo"?'),
        ("train madpo team.yaml", "Record some runs with"),
        ("train madpo team.yaml --beta high", "\"beta\" cannot be 'high'"),
        ("train madpo team.yaml --hook toy_task.py:cases", "subclass of mapl_flow.Hooks"),
        ("init tdlr", 'Did you mean "tldr"?'),
        ("init tldr", "team.yaml already exists"),
    ],
)
def test_a_mistake_in_a_command_gets_one_message(cli, files, command, message):
    Path("broken.jsonl").write_text('{"input": "a"}\n{"input": \n{"input": "c"}\n')
    Path("broken.py").write_text("import math\nmaths\n")
    result = cli(*command.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


@pytest.mark.parametrize("command", ["run team.yaml --input x", "train madpo team.yaml --beta 1", "demo"])
def test_a_missing_extra_gets_the_install_command(files, command):
    edit("reward: toy_task.py:cases\n", "")
    result = run_python(
        "import sys; sys.modules['torch'] = None; from mapl_flow.cli import main; main()", *command.split()
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert 'pip install "mapl-flow[train]"' in result.stderr


@pytest.mark.parametrize(
    ("command", "absent"),
    [
        ("--help", ["torch", "litellm", "langgraph", "sqlalchemy"]),
        ("runs list", ["torch", "litellm", "langgraph"]),
        ("run api.yaml --input x", ["torch", "transformers"]),
    ],
)
def test_a_command_works_without_the_libraries_that_it_does_not_need(api_team, command, absent):
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from mapl_flow.cli import main; main()"
    result = run_python(code, *command.split())
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("\n") <= 1


def test_paths_in_a_team_file_are_relative_to_it_and_names_stay_as_written(model):
    shutil.copytree(model.removeprefix("local/"), "folder/model")
    Path("folder/mine.py").write_text(
        "from mapl_flow import Hooks\nclass Watch(Hooks): pass\ndef one(task, run): return 1"
    )
    Path("folder/pair.yaml").write_text(
        "structure: sequential\nmodel: local/model\ntemperature: 0.5\n"
        "reward: mine.py:one\nhooks: [mine.py:Watch]\n"
        "agents:\n  no:\n  007: {temperature: 1e-1}\n",
        encoding="utf-16",
    )
    team = load_team("folder/pair.yaml")
    team.check()
    assert {name: agent.temperature for name, agent in team.agents.items()} == {"no": 0.5, "007": 0.1}
    assert (team.name, team.reward(None, None), type(team.hooks[0]).__name__) == ("pair", 1, "Watch")


def test_some_failed_runs_are_a_warning_and_all_are_a_failed_job(cli, api_team, provider):
    provider.answer = lambda request: (
        error(400, "too long") if "b" in request["messages"][0]["content"] else "ok"
    )
    Path("tasks.txt").write_text("a\nb\nc\n")
    some = cli("run", "api.yaml", "--tasks", "tasks.txt", "--json")
    assert (some.code, [run["status"] for run in some.lines]) == (0, ["ok", "failed", "ok"])
    assert "Warning: 1 of 3 runs failed" in some.err
    assert cli("run", "api.yaml", "--input", "b").code == 1


@pytest.mark.parametrize(
    ("reward", "value", "warning"),
    [
        ("def f(task, run):\n    print('debug')\n    return 1", 1, "debug"),
        ("async def f(task, run):\n    return 2", 2, ""),
        ("def f(task, run):\n    return task.fields['answr']", None, "KeyError: 'answr' (mine.py, line 2)"),
        ("def f(task, run):\n    raise SystemExit", None, "SystemExit"),
    ],
)
def test_whatever_a_reward_does_stdout_is_json(cli, api_team, reward, value, warning):
    Path("mine.py").write_text(reward)
    result = cli("run", "api.yaml", "--input", "x", "--reward", "mine.py:f", "--json")
    assert result.json["reward"] == value
    assert warning in result.err


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        ("prompt: Summarize.", "is never shown the task"),
        ("system: About {input}", 'names a column in "system"'),
    ],
)
def test_a_template_that_cannot_be_meant_gets_a_warning(cli, api_team, setting, warning):
    edit("agents:", f"{setting}\nagents:", "api.yaml")
    assert warning in cli("run", "api.yaml", "--input", "x").err


def test_a_models_text_cannot_send_commands_to_the_terminal(cli, api_team, provider):
    provider.answer = lambda _: "\x1b[2J[bold]hi\r"
    printed = cli("run", "api.yaml", "--input", "\x1b]0;title\x07").out
    printed += cli("runs", "list").out + cli("runs", "show", printed[:8]).out
    assert "\\x1b[2J[bold]hi" in printed
    assert not set("\x1b\x07\r") & set(printed)


@pytest.mark.parametrize("example", sorted(path.parent.name for path in ROOT.glob("examples/*/team.yaml")))
def test_init_writes_a_team_whose_prompts_and_reward_fit_its_tasks(cli, example, provider):
    written = cli("init", example, "--dir", "new", "--json").json["files"]
    tasks = next(file for file in written if Path(file).stem == "tasks")
    model = next(iter(load_team("new/team.yaml").agents.values())).model
    edit(f"model: {model}", f"api_base: {provider.url}\nmodel: openai/test-model", "new/team.yaml")
    reward = [] if load_team("new/team.yaml").reward else ["--reward", "new/reward.py:filed"]
    result = cli("eval", "new/team.yaml", "--tasks", tasks, "--limit", 5, *reward, "--json").json
    assert (result["n"], result["failed"]) == (5, 0)


def test_the_demos_unseen_tasks_share_no_city_with_its_training():
    def cities(file):
        tasks = read_tasks(ROOT / "examples" / "tools" / file)
        return {a["city"][0] for task in tasks for call in task.fields["ground_truth"] for a in call.values()}

    assert cities("unseen.jsonl")
    assert not cities("unseen.jsonl") & cities("tasks.jsonl")


def test_a_third_partys_trainer_is_listed_gets_flags_and_makes_a_version(cli, files, monkeypatch):
    Path("site/mine-1.dist-info").mkdir(parents=True)
    Path("site/mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("site/mine-1.dist-info/entry_points.txt").write_text(
        "[mapl_flow.trainers]\nnotes = my_trainer:Notes\nbroken = my_trainer:Gone\n"
    )
    Path("site/my_trainer.py").write_text(
        "from mapl_flow import Artifact, Trainer\n"
        "class Notes(Trainer):\n"
        '    """Writes words down."""\n'
        "    some_words: list[str]\n"
        "    def fit(self, training):\n"
        "        (training.folder / 'words').write_text(' '.join(self.some_words))\n"
        "        return {'words': Artifact('text', training.folder / 'words')}\n"
    )
    monkeypatch.syspath_prepend(Path("site").resolve())
    assert cli("plugins", "--json").json["trainers"] == [
        "broken",
        "cofi",
        "collm-cc",
        "collm-dc",
        "kto",
        "madpo",
        "magrpo",
        "mapl",
        "marlhf",
        "mmoa",
        "notes",
        "prompts",
        "scma",
        "sft",
    ]
    listed = cli("plugins").out
    assert "Writes words down." in listed
    assert "could not be loaded" in listed
    made = cli("train", "notes", "team.yaml", "--some-words", '["a", "b"]', "--json").json
    assert Path(made["artifacts"]["words"]).read_text() == "a b"


def test_ctrl_c_keeps_every_finished_run(api_team, provider, store):
    provider.answer = lambda request: time.sleep(60 * (request["messages"][0]["content"] == "slow")) or "ok"
    Path("tasks.txt").write_text("a\nslow\nb\nc\n")
    Path("judge.py").write_text("import time\ndef f(task, run): time.sleep(60 * (task.input == 'c'))")
    arguments = [*PROGRAM, "run", "api.yaml", "--tasks", "tasks.txt", "--reward", "judge.py:f", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        printed = json.loads(process.stdout.readline())
        assert store.run(printed["id"]).input == "a"
        while len(list(store.runs())) < 2:
            time.sleep(0.05)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("Stopped. Every finished run is in the store.\n")
    assert process.returncode == 130
    assert sorted(run.input for run in store.runs()) == ["a", "b", "c"]


def test_ctrl_c_keeps_a_checkpoint_that_another_process_resumes(cli, files):
    Path("hook.py").write_text(
        "from mapl_flow import Hooks\nclass Say(Hooks):\n    def on_step(self, step, metrics): print(step)"
    )
    common = ["train", "magrpo", "team.yaml", "--tasks", "tasks.csv"]
    arguments = [*PROGRAM, *common, "--steps", "9999", "--checkpoint-every", "1", "--hook", "hook.py:Say"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["1\n", "2\n"]
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, "--resume" in err, "Traceback" in err) == (130, True, False)
    total = 4 + len(out.split())
    resumed = cli(*common, "--resume", "--steps", total, "--json").json["artifacts"]["low"]
    unbroken = cli(*common, "--steps", total, "--json").json["artifacts"]["low"]
    assert (
        Path(resumed, "adapter_model.safetensors").read_bytes()
        == Path(unbroken, "adapter_model.safetensors").read_bytes()
    )
