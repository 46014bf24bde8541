"""`run --resume`. Calls are counted where they arrive, at the provider."""

import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml

from judges import full_marks
from mapl_flow import Store, load_team, record
from provider import error
from test_store import url  # noqa: F401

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


def test_after_kill_9_no_finished_run_is_paid_for_again(provider, cli, url):  # noqa: F811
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
