"""Logged text cannot give a terminal a command."""

import io
import json
import re
import sys
from pathlib import Path

from mapl_flow import Call, InputError, Run, Task, credit, load_team
from mapl_flow.core.escapes import inert, inert_json
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Contribution, Feedback, new_id
from provider import error

# A title, the clipboard, a link, CSI and OSC in C1, overwriting, right-to-left, and Rich's markup.
HOSTILE = (
    "x\x1b]0;t\x07\x1b]52;c;eA==\x07\x1b]8;;u\x1b\\\x1b[2J\x9b2J\x9d0;t\x9c\r\x08\x7f\u202e\u2066[/][red]y"
)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def check(cli, *commands):
    for arguments in commands:
        for flags in ((), ("--json",)):
            result = cli(*arguments, *flags)
            assert not CONTROL.search(result.out + result.err), (arguments, result)
            assert not result.err.startswith("Usage") and result.out + result.err, (arguments, result)


def test_controls_are_spelled_out_and_other_text_is_kept():
    assert inert("a\x1b[2J\x9b\u202e\rb\r\n\tשלג 👩‍💻") == "a\\x1b[2J\\x9b\\u202e\\rb\n\tשלג 👩‍💻"
    line = inert_json(json.dumps([HOSTILE], ensure_ascii=False))
    assert json.loads(line) == [HOSTILE] and not CONTROL.search(line)
    assert not CONTROL.search("".join(InputError(HOSTILE).args))


def test_no_command_that_reads_runs_passes_one_on(store, cli):
    h = HOSTILE
    tool_calls = ({"id": h, "type": "function", "function": {"name": h, "arguments": h}},)
    messages = ({"role": "user", "content": h},)
    answer = Call(new_id(), h, h, messages=messages, model=h, output=h, reasoning=h, tool_calls=tool_calls)
    failed = Call(new_id(), h, h, "tool", status="failed", error=h, tool_calls=tool_calls)
    run = Run(new_id(), h, Task(h, {h: h}), h, output=h, outputs={h: h}, calls=(answer, failed), thread=h)
    more = {"tags": (h, "a"), "drift": (h,), "feedback": (Feedback(1.0, name=h, agent=h, metrics={h: 1}),)}
    store.writer.submit(Run(**vars(run) | more)).result()
    store.set_credits({run.id: [Contribution(h, 1.0, h, h, h)]})
    store.add_correction(run.id, h, name=h)
    check(
        cli,
        ("runs", "list"),
        ("runs", "show", run.id),
        ("runs", "delete", "--tag", "a", "--dry-run"),
        ("feedback", run.id, "--reward", 1, "--agent", "nobody"),
        ("feedback", run.id, "--reward", 1),
        ("export", "runs", "--output", "runs.jsonl"),
        ("import", "runs.jsonl", "--store", "other.db"),
    )
    assert not CONTROL.search(Path("runs.jsonl").read_bytes().decode())
    assert cli("runs", "show", run.id, "--json").json["output"] == h
    assert "[/][red]y" in cli("runs", "show", run.id).out


def test_no_command_that_runs_a_team_passes_one_on(store, cli, provider, caplog, capsys):
    provider.answer = lambda asked: error(400, HOSTILE) if "refuse" in str(asked["messages"]) else HOSTILE
    Path("reward.py").write_text(
        "from mapl_flow import Score\n"
        "def reward(task, run):\n"
        "    if 'raise' in task.input: raise ValueError(run.output)\n"
        "    return Score(len(run.output), {run.output: 1})\n"
    )
    settings = {"model": "openai/test-model", "api_base": provider.url, "reward": "reward.py:reward"}
    agents = {"a": None, "b": None}
    Path("t.yaml").write_text(
        json.dumps({"name": "t", "structure": "sequential", **settings, "agents": agents})
    )
    rows = [{"input": f"{word} {HOSTILE}"} for word in ("answer", "raise", "refuse")]
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("odd.jsonl").write_text(json.dumps({HOSTILE: HOSTILE, "messages": [{"role": HOSTILE}]}))
    check(cli, ("run", "t.yaml", "--input", HOSTILE), ("run", "t.yaml", "--tasks", "tasks.jsonl"))
    first = next(store.runs())
    check(
        cli,
        ("run", "t.yaml", "--tasks", "odd.jsonl"),
        ("import", "odd.jsonl"),
        ("eval", "t.yaml", "--tasks", "tasks.jsonl"),
        ("score", "t.yaml", "--yes"),
        ("replay", "t.yaml", first.id, "--replace", f"a={HOSTILE}!"),
        ("credit", "t.yaml", "--yes", "--baseline", HOSTILE),
        ("branch", "t.yaml", "--yes"),
    )
    credit(load_team("t.yaml"), list(store.runs(origin="live")))
    logged = [one.getMessage() for one in caplog.records if one.name.startswith("mapl_")]
    assert any("\\x1b]52" in message for message in logged)
    assert not CONTROL.search("".join([*logged, *capsys.readouterr()]))


def test_a_progress_bar_on_a_terminal_passes_none_on(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for name, value in {"TERM": "xterm", "COLUMNS": "400", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with ProgressBar(HOSTILE, 1) as bar:
        bar.advance(HOSTILE)
    assert "\x1b[?25l" in terminal.getvalue() and inert(HOSTILE) in terminal.getvalue()
    assert not re.search("\x1b]|\x1b\\[2J|[\x07\x9b\u202e]", terminal.getvalue())
