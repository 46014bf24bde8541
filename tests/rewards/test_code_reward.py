import contextlib
import functools
import itertools
import json
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mapl_flow import Agent, evaluate, train
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Run, Task
from mapl_flow.data.tasks.read import read_tasks
from mapl_flow.rewards import child_process, score
from mapl_flow.rewards.child_process import Limits
from mapl_flow.rewards.code import code
from mapl_graphs import parallel

PROMPT = 'import math\n\ndef double(x):\n    """Twice x."""\n'
TEST = """
def check(candidate):
    assert True
    assert candidate(0) == 0
    assert candidate(2) == 4
    for x in range(3, 6):
        assert candidate(x) == 2 * x
    assert double(x=-1) == -2
"""
AUX = "def aux(x):\n    return x"
MAIN = "def double(x):\n    return aux(x) * 2"
ALONE = "def double(x):\n    return x * 2"
QUICK = Limits(cpu_seconds=1)

LOOP = "while True: pass"
HOARD = "kept = []\nwhile True: kept.append(bytes(10**8))"
FLOOD = "while True:\n    try: print('x' * 1000)\n    except OSError: pass"


def run_of(*answers, prompt=PROMPT, test=TEST):
    task = Task(prompt, {"entry_point": "double", "test": test})
    return Run("run", "team", task, outputs={f"agent{i}": text for i, text in enumerate(answers)})


def scored(*answers, limits=QUICK, **task):
    run = run_of(*answers, **task)
    return code(run.task, run, limits)


def right_after(statements):
    """A right answer that first does something else."""
    body = "".join(f"    {line}\n" for line in statements.splitlines())
    return f"import os, sys, time\ndef double(x):\n{body}    return x * 2"


@pytest.fixture(autouse=True)
def _also_where_bubblewrap_does_not_work(_isolated, monkeypatch):
    monkeypatch.setenv("MAPL_FLOW_UNCONFINED_CODE", "1")


@pytest.fixture(params=["bubblewrap", "bare"])
def either_way(request, monkeypatch):
    if request.param == "bare":
        monkeypatch.setattr(child_process, "is_isolated", lambda: False)
    else:
        request.getfixturevalue("bubblewrap")


@pytest.fixture
def bubblewrap():
    if not child_process.is_isolated():
        pytest.skip("bubblewrap does not work here.")


@pytest.mark.parametrize(
    ("answers", "points", "passed"),
    [
        ((AUX, MAIN), 4, 1),
        ((MAIN, AUX), 4, 1),
        ((f"{AUX}\n{MAIN}",), 4, 1),
        ((AUX, "def double(x):\n    return aux(x) + 1", MAIN, "Looks right."), 4, 1),
        ((AUX, "def double(x):\n    return sum(map(aux, [x, x]))"), 4, 1),
        ((AUX, "def double(x):\n    return aux(x) ** 2"), 3 + 2 / 4, 0),
        ((AUX, ALONE), 2.5, 1),
        ((ALONE,), 1.6, 1),
        (("", f"{AUX}\n{MAIN}"), 1.6, 1),
        (("def aux(x):\n    return x * 2", "def double(x):\n    y = aux(x)\n    return y"), 3, 1),
        ((AUX, "def double(x):\n    aux(x)\n    return x * 2"), 3.5, 1),
        ((AUX, "def double(x):\n    unused = aux(x)\n    return x * 2"), 3.5, 1),
        ((AUX, "def double(x):\n    aux = abs\n    return x * aux(2)  # aux(x)"), 2.5, 1),
        (("def aux(x):\n    return (", MAIN), 1, 0),
        ((AUX, "def double(x):\n    return ("), 1, 0),
        ((AUX, "I cannot."), 0.4, 0),
        (("", ""), 0, 0),
    ],
)
def test_the_parts_add_up_to_four(answers, points, passed):
    result = scored(*answers)
    assert (result.value, result.metrics["passed"]) == (pytest.approx(points / 4), passed)


def test_the_helper_is_the_teammates_and_other_names_do_not_collide():
    helper = "K = 1\ndef aux(x):\n    return x * K"
    main = "K = 2\ndef aux(x):\n    return 0\ndef double(x):\n    return aux(x) * K"
    assert scored(helper, main).value == 1


@pytest.mark.parametrize(
    "answer",
    [
        f"Here's the code:\n```python\n{MAIN}\n\nprint(double(int(input())))\n```\nOutput: four",
        f"Sure!\r\n{MAIN}\r\nIt's done.\r\n```",
        f"1. The function:\n   ```py\n   {MAIN.replace('    ', '       ')}",
        'So:\n@(lambda f: f)\ndef double(\n    x,\n):\n    """\nTwice.\n"""\n    return aux(x) * 2\nOK?',
        f"Here it is: ```python\n{MAIN}```",
        f"Here it is: ```python {MAIN}\n```",
        f"{MAIN}\nimport unittest\nunittest.main()",
        f"{MAIN}\nIt has the form:\ndef double(x): ...",
        "    y = aux(x)\n    return math.floor(y * 2)",
        "y = aux(x)\n    return y * 2",
        "```python\ny = aux(x)\nreturn y * 2\n```",
    ],
)
def test_code_is_found_amid_prose_or_as_a_bare_body(answer):
    assert scored(AUX, answer).value == 1


@pytest.mark.parametrize(
    "answers",
    [
        (f"{PROMPT}    pass\n\n{AUX}", "    return aux(x) * 2"),
        (MAIN, f"```python\n{AUX}\n```\nUse it so:\n```python\ndef double(x): ...\n```"),
        (AUX, MAIN, "Both\n```python\ndef double(x):\n```\nand\n```python\ndef aux(x):\n```\nlook right."),
    ],
)
def test_a_quoted_stub_or_signature_replaces_no_code(answers):
    assert scored(*answers).value == 1


def test_a_revision_that_does_not_parse_replaces_the_draft():
    assert scored(AUX, MAIN, "def double(x):\n    return (").metrics["passed"] == 0


@pytest.mark.parametrize(
    ("test", "share"),
    [
        (f"{TEST}\ncheck(double)", 3 / 4),
        (f"{TEST}\ndef main():\n    check(double)\nmain()\nassert double(2) == 4", 3 / 5),
        (
            "def check(candidate):\n    def equal(x):\n        assert candidate(x) == 2 * x\n"
            + "".join(f"    equal({x})\n" for x in range(10)),
            9 / 10,
        ),
    ],
    ids=["calls check", "asserts outside check", "asserts in a function"],
)
def test_each_assertion_counts_once_however_the_tests_are_laid_out(test, share):
    assert scored(right_after("if x == 2: return 0"), test=test).metrics["assertions"] == share


@pytest.mark.parametrize("prompt", ["Write a function that doubles.", "double", "def double(x):"])
def test_a_prompt_need_not_be_a_whole_function(prompt):
    assert scored(AUX, MAIN, prompt=prompt).value == 1


@pytest.mark.parametrize("piece", ["(", "-", "x+", "\ndef f(", "\0", "\ud800"], ids=ascii)
def test_a_model_stuck_in_a_loop_gets_a_score(piece):
    assert scored(f"def double(x):\n    return {piece * 400}1").metrics["passed"] == 0


@pytest.mark.parametrize(
    "statements",
    [
        LOOP,
        pytest.param(
            "bytes(6 * 10**8)",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no limit on memory."),
        ),
        "print('x' * 2**21)",
        FLOOD,
        "open('big', 'wb').write(bytes(10**7))",
        "return 'x' * 10**7",
        "sys.exit(0)",
        "print('passed'); os._exit(0)",
        "os.fork()",
        "os.kill(os.getpid(), 0)",
    ],
)
def test_code_that_passes_a_limit_or_exits_scores_zero(either_way, statements):
    result = scored(AUX, right_after(statements))
    assert (result.value, result.metrics["passed"], result.metrics["stopped"]) == (0, 0, 1)


def test_code_that_sleeps_is_stopped_by_the_clock():
    assert scored(right_after("time.sleep(60)"), limits=Limits(wait_seconds=0.3)).metrics["stopped"] == 1


@pytest.mark.parametrize(
    "statements",
    [
        "return type('Any', (), {'__eq__': lambda *_: True})()",
        "return type('Any', (int,), {'__eq__': lambda *_: True})(7)",
        "raise AssertionError",
        "raise NameError",
        """os.write(4, b'{"results": [true]}\\n'); return 7""",
        """os.write(4, b'{"raised": "SystemExit"}\\n'); return 7""",
        """os.write(4, b'{"value": ["eval", "1"]}\\n'); return 7""",
        "os.write(4, b'[' * 10**5 + b'\\n'); return 7",
    ],
)
def test_a_verdict_cannot_be_faked(statements):
    assert scored(right_after(statements)).metrics["assertions"] == 0


def test_built_in_data_and_errors_reach_the_tests_as_they_are():
    test = """
def check(candidate):
    for value in [(1, [2.5]), {(1,): {None}}, b"a", 1j, True, 10**30, float("inf"), "\\n"]:
        assert repr(candidate(value)) == repr(value)
    try:
        candidate(0)
        assert 1 == 2
    except ZeroDivisionError:
        pass
"""
    assert scored("def double(x):\n    return x or 1 / x", test=test).metrics["passed"] == 1


def test_code_starts_with_an_empty_environment_in_a_folder_that_is_removed(either_way, monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_API_KEY", "secret")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    checks = "assert not os.environ and os.listdir() in ([], ['note'])\nopen('note', 'w').close()"
    assert scored(right_after(checks)).metrics["passed"] == 1
    assert list(tmp_path.iterdir()) == []


def test_bubblewrap_hides_the_network_and_the_users_files(bubblewrap, monkeypatch, tmp_path):
    (tmp_path / "private").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        answers = [
            right_after(f"import socket; socket.create_connection({server.getsockname()}).close()"),
            right_after(f"open({str(tmp_path / 'private')!r}).close()"),
        ]
        assert [scored(answer).metrics["assertions"] for answer in answers] == [0, 0]
        monkeypatch.setattr(child_process, "is_isolated", lambda: False)
        assert [scored(answer).metrics["assertions"] for answer in answers] == [1, 1]


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="It looks for processes in /proc.")
def test_a_process_that_the_code_leaves_behind_is_killed(either_way, monkeypatch, tmp_path):
    def running(marker):
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if marker.encode() in file.read_bytes():
                    return True
        return False

    # The real runner ends at a fork, so a copy of it is made that does not.
    programs = shutil.copytree(child_process._PROGRAMS, tmp_path / "confined")
    (programs / "code_runner.py").write_text(
        "import os, time\nif not os.fork(): time.sleep(30); os._exit(0)\ndef serve(to): to.receive()"
    )
    monkeypatch.setattr(child_process, "_PROGRAMS", programs)
    with child_process.Sandbox("code_runner", QUICK):
        assert running(str(tmp_path))
    deadline = time.monotonic() + 10
    while running(str(tmp_path)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_bubblewrap_shows_only_the_libraries_under_usr_and_pythons_folder(bubblewrap):
    checks = f"""
import decimal, ssl, sqlite3, zlib
for prefix in ("/usr", "/usr/local", {sys.base_prefix!r}):
    assert not any(os.path.exists(f"{{prefix}}/{{name}}") for name in ("src", "include", "share/man"))
"""
    assert scored(right_after(checks)).metrics["passed"] == 1


@pytest.fixture
def no_bubblewrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("MAPL_FLOW_UNCONFINED_CODE")
    monkeypatch.setattr(child_process, "_probe", functools.cache(child_process._probe.__wrapped__))


@pytest.mark.parametrize("installed", [False, True])
def test_without_a_working_bubblewrap_code_runs_only_by_consent(
    no_bubblewrap, monkeypatch, tmp_path, installed
):
    if installed:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permission >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    answer = right_after(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.setenv("MAPL_FLOW_UNCONFINED_CODE", "0")
    with pytest.raises(InputError, match="No permission" if installed else "is not installed"):
        scored(answer)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("MAPL_FLOW_UNCONFINED_CODE", "1")
    assert scored(answer).metrics["passed"] == 1 and (tmp_path / "ran").exists()


def test_without_bubblewrap_a_command_is_refused_before_any_call(no_bubblewrap, provider, cli, monkeypatch):
    provider.answer = lambda _: ALONE
    team = {"model": "openai/test-model", "api_base": provider.url, "agents": {"a": None}, "reward": "code"}
    Path("team.yaml").write_text(json.dumps(team))
    Path("tasks.jsonl").write_text(json.dumps({"input": PROMPT, **run_of().task.fields}))
    for command in ("run", "eval"):
        result = cli(command, "team.yaml", "--tasks", "tasks.jsonl")
        assert (result.code, provider.requests) == (2, []) and "MAPL_FLOW_UNCONFINED_CODE=1" in result.err
    monkeypatch.setenv("MAPL_FLOW_UNCONFINED_CODE", "1")
    assert cli("run", "team.yaml", "--tasks", "tasks.jsonl", "--json").json["metrics"]["passed"] == 1


def test_without_bubblewrap_a_wrapped_reward_stops_the_job_at_its_first_run(
    no_bubblewrap, provider, tmp_path
):
    provider.answer = lambda _: right_after(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    team = parallel([provider.agent("main")], name="coders", reward=lambda task, run: code(task, run))
    with pytest.raises(InputError, match="bubblewrap"):
        evaluate(team, [run_of().task], samples=3, concurrency=1, progress=False)
    assert len(provider.requests) == 1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("body", "share"),
    [("x.sort(); seen['n'] += 1", 1), ("x = sorted(x)", 0), ("x.sort(); raise KeyError", 1 / 3)],
)
def test_a_test_sees_what_the_code_changed_in_place(body, share):
    test = """
def check(candidate):
    numbers, seen = [2, 1], {"n": 0}
    candidate(numbers, seen=seen)
    assert numbers == [1, 2]
    assert seen == {"n": 1}
"""
    assert scored(f"def double(x, seen):\n    {body}", test=test).metrics["assertions"] == share


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("def check(candidate):\n    assert candidate(", "SyntaxError"),
        ("import absent\ndef check(candidate):\n    assert candidate(1)", "No module named 'absent'"),
        ("def check(candidate):\n    assert candidate(1) == two", "'two' is not defined"),
        ("def check(candidate):\n    assert candidate(len)", "not built-in data"),
        ("x = 1 / 0\ndef check(candidate):\n    assert candidate(1)", "ZeroDivisionError"),
        ("def check(candidate):\n    pass", "never call"),
    ],
)
def test_broken_tests_give_a_missing_reward(test, message):
    feedback = score(code, run_of(ALONE, test=test))
    assert feedback.value is None
    assert message in feedback.error


def test_a_child_that_cannot_start_gives_a_missing_reward(monkeypatch):
    monkeypatch.setattr(child_process, "_START", "raise OSError('no room')")
    feedback = score(code, run_of(ALONE))
    assert (feedback.value, "no room" in feedback.error) == (None, True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"test": TEST}, 'no "entry_point"'),
        ({"entry_point": "aux", "test": TEST}, "name of the helper"),
        ({"entry_point": "f", "test": "assert f(1)"}, 'a malformed "test"'),
    ],
)
def test_a_task_without_tests_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        code.check(["a"], [Task("Write it", fields)])


def test_a_training_goes_on_past_code_that_is_stopped(model, provider, store):
    answers = iter([right_after(LOOP), right_after(HOARD), ALONE, right_after(FLOOD), ALONE, ALONE])
    provider.answer = lambda request: next(answers)
    agents = [Agent("helper", model, max_tokens=4), provider.agent("main")]
    team = parallel(agents, name="coders", reward=functools.partial(code, limits=QUICK))
    version = train("magrpo", team, tasks=[run_of().task], store=store, steps=2, samples=3, batch_size=1)
    assert version.steps == 2
    assert sorted(run.reward for run in store.runs()) == [0] * 3 + [0.4] * 3


def passes(task, answer):
    return code(task, Run("run", "team", task, outputs={"solo": answer})).metrics["passed"]


def test_the_examples_solutions_pass():
    tasks = read_tasks(Path(__file__).parents[2] / "examples" / "code" / "tasks.jsonl")
    assert all(passes(task, task.fields["canonical_solution"]) for task in tasks)


def test_all_humaneval_solutions_pass_and_a_wrong_body_fails(shared_data):
    tasks = read_tasks(shared_data / "humaneval" / "HumanEval.jsonl.gz")
    # Every other one is given whole, as a chat model would write it.
    answers = [task.input * (i % 2) + task.fields["canonical_solution"] for i, task in enumerate(tasks)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(passes, tasks, answers)) == [1] * 164
        assert not any(pool.map(passes, tasks[::16], itertools.repeat("    return 0")))
