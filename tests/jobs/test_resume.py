"""`run --resume`. Calls are counted where they arrive, at the provider."""

import os
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from sqlalchemy import select

from judges import full_marks
from mapl_flow import Store, load_team, record
from mapl_flow.core.process.plugins import plugin_names
from mapl_flow.core.records import new_id
from mapl_flow.store import tables
from mapl_flow.teams.edits import edits_shown_by, edits_since, team_fingerprint
from provider import calls_to, error

RUN = ("run", "team.yaml", "--tasks", "tasks.txt", "--json")


def write_files(provider, tasks, **changes):
    there = {"api_base": provider.url, "max_retries": 0}
    team = {"name": "t", "structure": "single", "agents": {"a": {}}, "model": "openai/agent", **there}
    Path("team.yaml").write_text(yaml.dump(team | changes))
    Path("judge.yaml").write_text(yaml.dump({"model": "openai/judge", "rubric": "Is it right?", **there}))
    Path("tasks.txt").write_text("\n".join(tasks))


def asked(provider):
    """What the agent was asked since the last look, and how often the judge was."""
    made, provider.requests = provider.requests, []
    tasks = [request["messages"][-1]["content"] for request in made if request["model"] == "agent"]
    return Counter(tasks), len(made) - len(tasks)


def test_after_kill_9_no_finished_run_is_paid_for_again(provider, cli, url):
    tasks = ["done", "twice", "in flight", "unjudged", "twice"]
    write_files(provider, tasks, reward="judge.yaml")
    killed, held = threading.Event(), []

    def answer(request):
        text = request["messages"][-1]["content"]
        if ("in flight" if request["model"] == "agent" else "unjudged") in text and not killed.is_set():
            held.append(text)
            killed.wait()
        return full_marks(request)

    provider.answer = answer
    command = [*RUN, "--samples", "2", "--store", url]
    with (
        Store(url) as store,
        subprocess.Popen([sys.executable, "-m", "mapl_flow", *command], stdout=subprocess.DEVNULL) as job,
    ):
        try:
            while (len(held), Counter(r.reward for r in store.runs(status="ok"))) != (4, {1: 6, None: 2}):
                assert job.poll() is None
                time.sleep(0.1)
        finally:
            job.kill()
            job.wait()
            killed.set()
        asked(provider)

        resumed = cli(*command, "--resume")
        assert asked(provider) == ({"in flight": 2}, 4)
        expected = [(task, "ok", 1, task != "in flight") for task in tasks for _ in range(2)]
        assert [(r["input"], r["status"], r["reward"], r["reused"]) for r in resumed.lines] == expected
        assert {run["id"] for run in resumed.lines} == {run.id for run in store.runs(status="ok")}
        assert [len(run.feedback) for run in store.runs(status="ok")] == [1] * 10

    again = cli(*command, "--resume")
    assert (again.code, len(again.lines), asked(provider)) == (0, 10, ({}, 0))
    assert "10 of 10 runs are in the store already" in again.err


@pytest.mark.parametrize("seed", [(), ("--seed", 1)])
def test_only_missing_samples_and_failed_runs_are_made(provider, cli, seed):
    keyed = "with sk-proj-0123456789abcdefghijklmnopqrstuvwxyz"
    write_files(provider, ["a", "fails", keyed])
    provider.answer = lambda request: error(400) if request["messages"][0]["content"] == "fails" else "ok"
    first = cli(*RUN, *seed)
    write_files(provider, ["new", keyed, "a", "fails", "a"])
    provider.answer = lambda _: "ok"
    asked(provider)
    second = cli(*RUN, *seed, "--samples", 2, "--resume")
    assert asked(provider)[0] == {"new": 2, keyed: 1, "a": 3, "fails": 2}
    assert [second.lines[i]["id"] for i in (4, 2)] == [first.lines[i]["id"] for i in (0, 2)]


PAYING = """
import os, signal, time
from langgraph.graph import StateGraph
from mapl_flow import Agent

def pay(order: str) -> str:
    "Pay."
    with open("paid.txt", "a") as file:
        file.write(order + " ")
    if order == "b" and (stop := os.environ.get("STOP")):
        os.kill(os.getpid(), getattr(signal, stop))
        time.sleep(2)
    return order

def graph():
    clerk = Agent("clerk", "openai/agent", api_base=os.environ["URL"], max_retries=0)
    steps = [pay, ("tell", lambda order: clerk.invoke(order).text)]
    return StateGraph(str).add_sequence(steps).add_edge("__start__", "pay").compile()
"""


@pytest.fixture
def paying(request, provider, monkeypatch):
    """Each run pays, and then asks a model. Gives how many calls a run makes."""
    Path("shop.py").write_text(PAYING)
    monkeypatch.setenv("URL", provider.url)
    write_files(provider, "abc", tools=["shop.py:pay"])
    if request.param == "node":
        Path("team.yaml").write_text("name: t\ngraph: shop.py:graph\n")

    def answer(request):
        last = request["messages"][-1]
        if request.get("tools") and last["role"] == "user":
            return calls_to(("pay", {"order": last["content"]}))
        status = last["content"] == "b" and os.environ.get("FAIL")
        return error(int(status)) if status else "Paid."

    provider.answer = answer
    return 2 if request.param == "tool" else 1


@pytest.mark.parametrize(
    ("paying", "stop", "seed"),
    [
        ("tool", "cap", ()),
        ("node", "cap", ("--seed", "1")),
        ("tool", "error", ("--seed", "1")),
        ("node", "error", ()),
        ("node", "wrong key", ()),
        ("tool", "wrong key", ()),
        ("node", "SIGINT", ()),
        ("tool", "SIGKILL", ()),
    ],
    indirect=["paying"],
)
def test_a_resume_repeats_a_side_effect_only_with_again(paying, stop, seed, cli, monkeypatch):
    command = (*RUN, *seed, "--concurrency", "1")
    with monkeypatch.context() as first:
        if stop == "cap":
            cli(*command, "--limit", 1)
            cli(*command, "--resume", "--max-calls", paying - 1)
        elif stop in ("error", "wrong key"):
            first.setenv("FAIL", "400" if stop == "error" else "401")
            cli(*command, "--limit", 1)
            cli(*command, "--resume", "--limit", 2)
        else:
            first.setenv("STOP", stop)
            subprocess.run([sys.executable, "-m", "mapl_flow", *command], capture_output=True, check=False)
    assert Path("paid.txt").read_text() == "a b "

    resumed = cli(*command, "--resume")
    assert ([run["status"] == "ok" for run in resumed.lines], "add --again" in resumed.err) == (
        [True, False, True],
        True,
    )
    assert Path("paid.txt").read_text() == "a b c "
    for more in (["--again"], []):
        assert [run["status"] for run in cli(*command, "--resume", *more).lines] == ["ok"] * 3
    assert Path("paid.txt").read_text() == "a b c b "


@pytest.mark.parametrize("paying", ["tool", "node"], indirect=True)
def test_a_cap_starts_no_run_that_would_pay_and_then_be_cut_short(paying, cli):
    stopped = cli(*RUN, "--max-calls", 3 * paying - 1)
    assert (stopped.code, len(stopped.lines), Path("paid.txt").read_text()) == (3, 2, "a b ")
    assert [run["status"] for run in cli(*RUN, "--resume").lines] == ["ok"] * 3


@pytest.mark.parametrize("paying", ["tool"], indirect=True)
@pytest.mark.parametrize(("status", "mean"), [("503", "1.000"), ("400", "0.667")])
def test_a_resumed_jobs_mean_leaves_out_an_outage_and_counts_a_failure(
    paying, status, mean, cli, monkeypatch
):
    Path("r.py").write_text("def one(task, run):\n    return 1\n")
    monkeypatch.setenv("FAIL", status)
    for more in ([], ["--resume"]):
        assert f"mean reward of {mean}" in cli(*RUN[:-1], "--reward", "r.py:one", *more).err


def test_a_run_that_called_only_safe_tools_is_made_again(provider, cli):
    Path("tools.py").write_text(TOOL)
    write_files(provider, ["a"], tools=["tools.py:look_up"], safe_tools=["look_up"])
    provider.answer = lambda request: (
        error(400) if request["messages"][1:] else calls_to(("look_up", {"word": "a"}))
    )
    assert cli(*RUN).lines[0]["status"] == "failed"
    provider.answer = lambda _: "ok"
    assert cli(*RUN, "--resume").json["status"] == "ok"


def test_a_reward_that_failed_is_tried_again(provider, cli):
    write_files(provider, ["a"], reward="judge.yaml")
    provider.answer = lambda request: error(500) if request["model"] == "judge" else "ok"
    assert cli(*RUN).json["reward"] is None
    provider.answer = full_marks
    asked(provider)
    assert (cli(*RUN, "--resume").json["reward"], asked(provider)) == (1, ({}, 1))


def test_runs_of_another_team_seed_or_purpose_are_not_taken(provider, cli, store):
    write_files(provider, ["a"], name="other")
    cli(*RUN)
    write_files(provider, ["a"])
    cli("eval", "team.yaml", "--tasks", "tasks.txt", "--reward", "judge.yaml")
    with record(store):
        load_team("team.yaml").invoke("a")
    assert len(list(store.runs())) == 3
    for seed in ((), ("--seed", 1), ("--seed", 2)):
        assert not cli(*RUN, *seed, "--resume").json["reused"]


def test_a_stored_run_shows_the_jobs_reward_and_no_other(provider, cli, store):
    write_files(provider, ["a"], reward="r.py:one")
    bodies = {"one": "1", "two": "2", "broken": "1 / 0"}
    Path("r.py").write_text("".join(f"def {k}(task, run):\n    return {v}\n" for k, v in bodies.items()))
    store.add_reward(cli(*RUN).json["id"], 5)
    rewards = [cli(*RUN, "--resume", "--reward", f"r.py:{name}").json["reward"] for name in [*bodies, "one"]]
    assert (rewards, len(provider.requests)) == ([1, 2, None, 1], 1)


TOOL = 'def look_up(word: str) -> str:\n    """Look it up."""\n    return "found"\n'
TWO = {"structure": "discussion", "agents": {"a": {}, "b": {}}}


def forget_fingerprints(store):
    """As release 0.1 stored them."""
    with store.database.transaction(write=True) as connection:
        for run, start in connection.execute(select(tables.runs.c.id, tables.runs.c.start)).all():
            del start["team"]
            connection.execute(tables.runs.update().filter_by(id=run).values(start=start))


@pytest.mark.parametrize("of_the_release", [False, True])
def test_an_edited_agent_stops_a_resume_and_its_plumbing_does_not(provider, cli, store, of_the_release):
    Path("tools.py").write_text(TOOL)
    before = {"prompt": "Old {input}", "system": "Be kind.", "temperature": 0.5}
    write_files(provider, ["a", "b"], **before)
    first = cli(*RUN, "--limit", 1).json
    if of_the_release:
        forget_fingerprints(store)
    provider.requests.clear()
    edits = {"prompt": "New {input}", "system": None, "model": "openai/other", "temperature": None}
    for key, value in (
        *edits.items(),
        ("prompt", "{input}"),
        ("top_p", 0.5),
        ("tools", ["tools.py:look_up"]),
    ):
        write_files(provider, ["a", "b"], **before | {key: value})
        refused = cli(*RUN, "--resume")
        assert (refused.code, refused.out, provider.requests) == (2, "", [])
        assert f'were made: "{key}" of agent "a". Undo' in " ".join(refused.err.split())
    write_files(provider, ["a", "b"], **before, timeout=9, api_key="other", max_concurrency=1, max_retries=1)
    resumed = cli(*RUN, "--resume").lines
    assert (resumed[0]["id"], asked(provider)[0]) == (first["id"], {"Old b": 1})


def test_another_structure_option_or_tools_code_stops_a_resume(provider, cli):
    Path("tools.py").write_text(TOOL)
    before = {**TWO, "tools": ["tools.py:look_up"]}
    write_files(provider, ["a"], **before)
    cli(*RUN)
    edits = {"the structure": {"structure": "parallel"}, 'the option "vote"': {"options": {"vote": True}}}
    for said, edit in edits.items():
        write_files(provider, ["a"], **before | edit)
        assert said in cli(*RUN, "--resume").err
    write_files(provider, ["a"], **before, options={"rounds": 2})
    assert cli(*RUN, "--resume").json["reused"]
    Path("tools.py").write_text(TOOL.replace("found", "missing"))
    assert "look_up in tools.py" in cli(*RUN, "--resume").err


@pytest.mark.parametrize("seed", [(), ("--seed", 1)])
def test_the_edited_teams_own_job_resumes_without_the_runs_from_before(provider, cli, seed):
    provider.answer = lambda request: request["messages"][-1]["content"]
    write_files(provider, ["a", "b"], prompt="Old {input}")
    cli(*RUN, *seed)
    write_files(provider, ["a", "b"], prompt="New {input}")
    cli(*RUN, *seed, "--limit", 1)
    resumed = cli(*RUN, *seed, "--resume").lines
    assert [(run["output"], run["reused"]) for run in resumed] == [("New a", True), ("New b", False)]


APP = '''
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.messages import SystemMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

llm = ChatOpenAI(model="agent", temperature=0.5, base_url="URL", api_key="first", timeout=30)
chain = ChatPromptTemplate.from_template("Sum up {text}") | llm
rules = SystemMessage((Path(__file__).parent / "rules.txt").read_text())
seen = []

@tool
def look_up(word: str) -> str:
    """Look it up."""
    return "found"

def write(state):
    # A comment.
    seen.append(state)
    return {"messages": [rules, chain.invoke({"text": f"in short: {state['messages'][-1].text}"})]}

builder = StateGraph(MessagesState)
builder.add_node("research", create_agent(llm, [look_up], system_prompt="Research."))
builder.add_node(write)
builder.add_edge(START, "research")
builder.add_conditional_edges("research", lambda state: "write", ["write"])
graph = builder.compile()
'''


def test_an_apps_edited_python_stops_a_resume_and_a_comment_a_key_or_a_move_does_not(provider, cli):
    Path("tasks.txt").write_text("a")

    def run(*flags, old="", new=""):
        folder = Path(new_id())
        folder.mkdir()
        files = {"app.py": APP, "rules.txt": "Be brief.", "team.yaml": "name: t\ngraph: app.py:graph\n"}
        for name, text in files.items():
            (folder / name).write_text(text.replace(old, new).replace("URL", provider.url))
        return cli("run", folder / "team.yaml", *RUN[2:], *flags)

    assert run().json["status"] == "ok"
    for old, new in [
        ("A comment.", "Another."),
        ("timeout=30", "timeout=60, max_retries=1"),
        ("first", "2nd"),
    ]:
        assert run("--resume", old=old, new=new).json["reused"]
    edits = ["Research.", "Sum up", "Be brief.", "Look it up.", "found", "agent"]
    for old, new in [
        *((f'{text}"', 'other"') for text in edits[4:]),
        *((text, "Other") for text in edits[:4]),
    ]:
        assert "were made: the graph" in run("--resume", old=old, new=new).err, old
    assert "the graph" in run("--resume", old="0.5", new="0.7").err
    assert "the graph" in run("--resume", old='state: "write"', new='state: "__end__"').err
    assert "write in app.py" in " ".join(run("--resume", old="in short", new="at length").err.split())
    assert len(provider.requests) == 2


READS_AS_IT_RUNS = """
import os
from pathlib import Path
from langgraph.graph import MessagesState, StateGraph

def write(state):
    return {"messages": [("ai", Path("prompt.txt").read_text() + os.environ["TONE"] + "!")]}

graph = StateGraph(MessagesState).add_node(write).add_edge("__start__", "write").compile()
"""


def test_a_file_or_a_variable_that_a_node_reads_stops_a_resume(cli, monkeypatch):
    files = {"app.py": READS_AS_IT_RUNS, "tasks.txt": "a", "team.yaml": "name: t\ngraph: app.py:graph\n"}
    for name, text in files.items():
        Path(name).write_text(text)

    def resume(prompt, tone):
        Path("prompt.txt").write_text(prompt)
        monkeypatch.setenv("TONE", tone)
        return cli(*RUN, "--resume")

    assert resume("Old", " dry").json["output"] == "Old dry!"
    assert "the graph, the file prompt.txt. Undo" in " ".join(resume("New", " dry").err.split())
    assert "the graph, $TONE. Undo" in " ".join(resume("Old", " warm").err.split())
    assert resume("Old", " dry").json["reused"]


def test_so_does_an_edit_of_an_app_that_is_installed(cli, monkeypatch):
    Path("tasks.txt").write_text("a")
    Path("team.yaml").write_text("name: t\ngraph: shop:graph\n")
    done = []
    for n, mark in enumerate("!!?"):
        (folder := Path(f"{n}/site-packages").resolve()).mkdir(parents=True)
        (folder / "shop.py").write_text(READS_AS_IT_RUNS.replace("!", mark))
        Path("prompt.txt").write_text("Old")
        monkeypatch.setenv("TONE", "")
        monkeypatch.syspath_prepend(folder)
        done.append(cli(*RUN, "--resume"))
        del sys.modules["shop"]
    assert done[1].json["reused"] and "write in shop.py" in " ".join(done[2].err.split())


@pytest.mark.parametrize("structure", plugin_names("graphs"))
def test_in_every_structure_an_edited_prompt_shows_and_no_edit_is_made_up(provider, store, structure):
    Path("tools.py").write_text(TOOL)
    own = {"prompt": '{input} as {"a": {{b}}}', "system": "Be kind.", "stop": "END", "top_p": 0.9, "seed": 3}
    names = {"single": "a", "scma": "a"}.get(structure, "abc")
    own |= {} if structure == "scma" else {"tools": ["tools.py:look_up"]}
    agents = {name: own if name == "a" else {} for name in names}
    write_files(provider, [], structure=structure, agents=agents, max_tokens=9)
    team = load_team("team.yaml")
    with record(store):
        team.invoke("A task with sk-proj-0123456789abcdefghijklmnopqrstuvwxyz")
    (run,) = store.runs()
    assert run.calls and edits_shown_by(run, team) == []
    assert edits_since(team_fingerprint(team), team_fingerprint(load_team("team.yaml"))) == []
    write_files(
        provider, [], structure=structure, agents=agents | {"a": own | {"prompt": "{input}?"}}, max_tokens=9
    )
    assert '"prompt" of agent "a"' in edits_since(
        team_fingerprint(team), team_fingerprint(load_team("team.yaml"))
    )


def promoted(cli, temperature):
    made = cli("versions", "new", "team.yaml", "--set", f"a.temperature={temperature}", "--json")
    assert cli("promote", made.json["version"], "--force").code == 0


def versions(done):
    return [run["version"] for run in done.lines]


@pytest.mark.parametrize("paying", ["tool"], indirect=True)
@pytest.mark.parametrize("more", [(), ("--seed", 1), ("--version", "live")])
def test_a_job_pays_once_over_promotions_and_rollbacks(paying, cli, more):
    Path("tasks.txt").write_text("a\nb\nc\nd")
    cli(*RUN, *more, "--max-calls", paying)
    promoted(cli, 0.1)
    cli(*RUN, *more, "--resume", "--max-calls", paying)
    cli("rollback")
    cli(*RUN, *more, "--resume", "--max-calls", paying)
    promoted(cli, 0.2)
    for _ in range(2):
        resumed = cli(*RUN, *more, "--resume")
        assert (versions(resumed), "add --version v2" in resumed.err) == (["base", "v1", "base", "v2"], True)
        assert Path("paid.txt").read_text() == "a b c d "


@pytest.mark.parametrize("paying", ["tool"], indirect=True)
def test_a_run_that_paid_and_failed_is_not_made_again_after_a_promotion(paying, cli, monkeypatch):
    with monkeypatch.context() as first:
        first.setenv("FAIL", "400")
        cli(*RUN, "--limit", 2, "--concurrency", 1)
    promoted(cli, 0.1)
    assert [run["status"] for run in cli(*RUN, "--resume").lines] == ["ok", "failed", "ok"]
    assert Path("paid.txt").read_text() == "a b c "


@pytest.mark.parametrize(
    ("before", "tried", "flags", "expected"),
    [
        (2, False, ("--version", "v1"), ["v1"] * 3),
        (3, True, (), ["v1"] * 3),
        (2, True, (), ["v1", "base", "v1"]),
    ],
    ids=["named", "begun again", "one task tried while the job was stopped"],
)
def test_the_same_tasks_can_be_run_at_another_version(provider, cli, before, tried, flags, expected):
    write_files(provider, "abc")
    cli(*RUN, "--limit", before)
    promoted(cli, 0.1)
    if tried:
        cli(*RUN, "--limit", 1)
    assert versions(cli(*RUN, "--resume", *flags)) == expected


def test_a_share_changes_no_job_and_a_promotion_hides_no_edit(provider, cli):
    write_files(provider, "ab")
    cli(*RUN, "--limit", 1)
    cli("versions", "new", "team.yaml", "--set", "a.model=openai/other")
    assert cli("promote", "v1", "--share", 0.9, "--force").code == 0
    assert versions(cli(*RUN, "--resume")) == ["base"] * 2
    cli("promote", "v1", "--force")
    assert versions(cli(*RUN, "--resume")) == ["base"] * 2
    write_files(provider, "ab", prompt="New {input}")
    assert '"prompt" of agent "a"' in " ".join(cli(*RUN, "--resume").err.split())
