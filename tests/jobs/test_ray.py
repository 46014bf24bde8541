"""On a real cluster of two nodes, on loopback."""

import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from judges import full_marks
from mapl_flow import (
    InputError,
    Store,
    evaluate,
    load_team,
    new_version,
    on_ray,
    promote,
    replay,
    rollback,
    train,
)
from mapl_flow.core.process.user_code import load_target
from provider import calls_to, error
from toy_task import TASKS, Steps, toy_team

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason='It needs the "ray" extra.')

# Ray's dashboard process asks cloud providers' metadata services where it is, so it is not started.
CLUSTER = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

Node.start_api_server = lambda *_, **__: None
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=80 * 2**20, include_log_monitor=False)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""

REWARD = """
import os, signal
from pathlib import Path
from mapl_flow import Score

def reward(task, run):
    flag = Path(__file__).with_name("kill")
    if task.input == "t5" and flag.exists():
        flag.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return Score(sum(map(str.islower, run.output)), {"process": os.getpid(), "node": os.getppid()})
"""


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        # The first keeps Ray on 127.0.0.1.
        for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
            patch.setenv(name, "0")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
            yield next(line for line in cluster.stdout if line.startswith("address")).split()[1]


def write_team(**settings):
    Path("reward.py").write_text(REWARD)
    team = {
        "name": "toy",
        "structure": "sequential",
        "agents": {"low": {}, "up": {}},
        "reward": "reward.py:reward",
    }
    Path("team.yaml").write_text(yaml.dump(team | settings))


def nodes(runs):
    return {run.metrics["node"] for run in runs} - {os.getppid()}


def test_killing_a_worker_loses_no_task_and_stores_none_twice(address, provider, store, cli):
    write_team(model="openai/m", api_base=provider.url)
    Path("tasks.txt").write_text("\n".join(tasks := [f"t{i}" for i in range(12)]))
    Path("kill").touch()
    result = cli("run", "team.yaml", "--tasks", "tasks.txt", "--ray", address, "--concurrency", 4, "--json")
    assert [(run["input"], run["status"]) for run in result.lines] == [(task, "ok") for task in tasks]
    assert "A Ray worker was lost" in result.err and not Path("kill").exists()
    assert Counter(run.input for run in store.runs()) == Counter(tasks) and nodes(store.runs())


def test_the_live_runs_of_a_killed_worker_are_made_again_only_on_request_if_they_have_tools(
    address, provider, cli
):
    Path("tools.py").write_text("def pay(order: int):\n    'Pay.'\n")
    write_team(model="openai/m", api_base=provider.url, agents={"low": {"tools": ["tools.py:pay"]}, "up": {}})
    Path("kill").touch()
    command = ("run", "team.yaml", "--input", "t5", "--json")
    stopped = cli(*command, "--ray", address)
    assert (stopped.code, len(provider.requests), "with --resume" in stopped.err) == (1, 2, True)
    assert ([run["status"] for run in cli(*command, "--resume").lines], len(provider.requests)) == (
        ["abandoned"],
        2,
    )
    assert [run["status"] for run in cli(*command, "--resume", "--again").lines] == ["ok"]


def test_a_run_that_a_wrong_key_stopped_on_a_worker_after_a_tool_is_not_resumed(address, provider, cli):
    Path("tools.py").write_text("def pay(order: int):\n    'Pay.'\n")
    write_team(model="openai/m", api_base=provider.url, agents={"low": {"tools": ["tools.py:pay"]}, "up": {}})
    provider.answer = lambda request: (
        error(401) if request["messages"][1:] else calls_to(("pay", {"order": 1}))
    )
    command = ("run", "team.yaml", "--input", "t1", "--json")
    assert (cli(*command, "--ray", address).code, len(provider.requests)) == (2, 2)
    assert ("add --again" in cli(*command, "--resume").err, len(provider.requests)) == (True, 2)


INNER = """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from mapl_flow import Team

model = ChatOpenAI(model="m", base_url="URL", api_key="unused")
inner = Team(create_agent(model, name="helper"), name="inner")
def ask(state):
    return inner.invoke(state)
graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask").compile()
"""


def test_a_worker_has_an_inner_team_at_the_version_in_the_jobs_store(address, provider):
    Path("app.py").write_text(INNER.replace("URL", provider.url))
    Path("team.yaml").write_text("name: outer\ngraph: app.py:graph\n")
    provider.answer = lambda request: "v1" if "Guess." in str(request) else "base"
    inner, store = load_target("app.py:inner", Path()), Store("elsewhere/runs.db")
    new_version(inner, {"helper": {"instructions": "Guess."}}, store=store)
    promote(inner, "v1", store=store)
    team = load_team("team.yaml", store=store)
    with on_ray(address):
        (run,) = evaluate(team, ["x"], reward=lambda task, run: 1, store=store, progress=False).runs
        rollback("inner", store=store)
        assert (run.output, replay(team, run, resample=["helper"], store=store).output) == ("v1", "v1")


def test_workers_share_one_cap_and_the_job_can_be_resumed(address, provider, store, cli):
    write_team(model="openai/m", api_base=provider.url)
    Path("tasks.txt").write_text("\n".join(f"t{i}" for i in range(12)))
    command = ("run", "team.yaml", "--tasks", "tasks.txt", "--json")
    stopped = cli(*command, "--ray", address, "--concurrency", 4, "--max-calls", 11)
    assert (stopped.code, len(provider.requests)) == (3, 11), stopped.err
    assert "The cap of 11 model calls was reached. Spent: 11 model calls" in stopped.err
    assert {run["id"] for run in stopped.lines} == {run.id for run in store.runs(status="ok")}
    assert stopped.lines and not list(store.runs(status="failed"))
    assert len(cli(*command, "--resume").lines) == 12
    assert len(provider.requests) == 11 + 2 * (12 - len(stopped.lines))


def test_a_run_whose_judge_the_cap_refused_comes_back_from_its_worker(address, provider, cli):
    judge = {"model": "openai/judge", "rubric": "Is it right?", "api_base": provider.url}
    write_team(model="openai/m", api_base=provider.url, reward=judge)
    provider.answer = full_marks
    command = ("run", "team.yaml", "--input", "t", "--json")
    stopped = cli(*command, "--ray", address, "--max-calls", 2)
    assert (stopped.code, stopped.out) == (3, "")
    assert cli(*command, "--resume").json["reward"] == 1
    assert [request["model"] for request in provider.requests] == ["m", "m", "judge"]


def test_training_evaluation_and_credit_on_workers_give_what_they_give_here(address, model, store):
    from mapl_flow import credit

    write_team(model=model, max_tokens=5)
    team = load_team("team.yaml")

    def work():
        steps = Steps()
        version = train("magrpo", team, tasks=TASKS, steps=3, samples=3, learning_rate=0.02, hooks=[steps])
        runs = evaluate(team, TASKS, version=version).runs
        return version, steps.metrics, runs, credit(team, runs, seed=0)

    _, expected, local_runs, local_credit = work()
    with on_ray(address):
        version, metrics, runs, remote_credit = work()
        with pytest.raises(InputError, match="Get it from load_team"):
            evaluate(toy_team(model), TASKS)
        Path("team.yaml").rename("moved.yaml")
        Path("team.yaml").write_text(Path("moved.yaml").read_text() + "\n# edited")
        edited = load_team("team.yaml")
        Path("team.yaml").unlink()
        with pytest.raises(InputError, match="A Ray worker has no file"):
            evaluate(edited, TASKS)

    # A worker that sampled with an older adapter would give a ratio other than 1.
    assert [step["ratio"] for step in metrics] == pytest.approx([1] * 3, abs=1e-4)
    assert [step["reward"] for step in metrics] == [step["reward"] for step in expected]
    assert [run.output for run in runs] == [run.output for run in local_runs]
    assert remote_credit.agents["low"].mean == local_credit.agents["low"].mean
    assert len(nodes(store.runs(training=version.training))) == 2 and nodes(store.runs(source=runs[0].id))


def test_an_address_with_no_cluster_is_one_message(cli):
    result = cli("run", "team.yaml", "--input", "x", "--ray", "local")
    assert result.code == 2 and 'no Ray cluster at "local"' in result.err


SHOP = """
import sys, threading, time
from collections import Counter
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import MessagesState, StateGraph

asked, due, model = Counter(), {}, FakeListChatModel(responses=["Hello."])

def pay():
    while not time.sleep(0.01):
        if due:
            open(__file__ + ".ledger", "a").write(due.popitem()[0])

def clerk(state):
    who = state["messages"][-1].content
    model.invoke(who)
    WORK
    return {"messages": [("ai", str(asked[who] > 1))]}

def reward(task, run):
    return run.output == "False"

# Not in the process of the tests, where it would outlast this one.
if "pytest" not in sys.modules:
    threading.Thread(target=pay, daemon=True).start()
graph = StateGraph(MessagesState).add_node(clerk).add_edge("__start__", "clerk").compile()
"""


@pytest.mark.parametrize(
    ("work", "command", "code"),
    [
        ("asked[who] += 1", ["eval", "team.yaml"], 0),
        ("asked[who] += 1", ["eval", "team.yaml", "--version", "v1", "--against", "base"], 2),
        ("due[who] = 1; time.sleep(0.2)", ["eval", "team.yaml"], 0),
        ("due[who] = 1; time.sleep(0.2)", ["compare", "team.yaml@base", "team.yaml@v1"], 0),
    ],
)
def test_workers_guard_the_apps_memory_as_the_command_itself_would(work, command, code, address, cli):
    Path("shop.py").write_text(SHOP.replace("WORK", work))
    Path("team.yaml").write_text("name: t\ngraph: shop.py:graph\nreward: shop.py:reward\n")
    Path("tasks.txt").write_text("ann\nbob")
    cli("versions", "new", "team.yaml", "--set", "clerk.instructions=Be brief.")
    result = cli(*command, "--tasks", "tasks.txt", "--ray", address)
    assert (result.code, 'changes "asked"' in result.err) == (code, code == 2), result.err
    assert not Path("shop.py.ledger").exists()
