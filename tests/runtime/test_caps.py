"""--max-calls, --max-cost and `cap`. Calls are counted where they arrive, at the provider."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TypedDict

import pytest
import yaml
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from apps import chat
from judges import answers_in, verdict
from mapl_flow import CapError, InputError, Store, Task, Team, cap, evaluate, record, train
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import single
from toy_task import TASKS, toy_team, weights

# A call of 7 + 3 tokens costs a dollar.
PRICED = {"model": "openai/priced", "input_cost_per_token": 0.1, "output_cost_per_token": 0.1}
RUN = ("run", "team.yaml", "--tasks", "tasks.txt")


@pytest.fixture
def files(provider):
    """A run takes three calls: two agents' and a judge's."""

    def write(settings=PRICED, judge=PRICED):
        reward = {"rubric": "Is it right?", "api_base": provider.url, **judge}
        team = {"name": "t", "structure": "sequential", "agents": {"a": {}, "b": {}}, "reward": "judge.yaml"}
        Path("judge.yaml").write_text(yaml.dump(reward))
        for name in ("team.yaml", "other.yaml"):
            Path(name).write_text(yaml.dump({**team, **settings, "api_base": provider.url}))

    answers = count()
    provider.answer = lambda request: (
        verdict(request, 7) if answers_in(request) else f"Answer {next(answers)}."
    )
    Path("tasks.txt").write_text("\n".join(f"task {i}" for i in range(6)))
    write()
    return write


@pytest.mark.parametrize("flag", ["--max-calls", "--max-cost"])
def test_a_cap_buys_whole_runs_and_a_resumed_job_pays_for_the_rest(files, provider, cli, store, flag):
    stopped = cli(*RUN, flag, 9, "--json")
    assert (stopped.code, len(provider.requests)) == (3, 9)
    assert [run["status"] for run in stopped.lines] == ["ok"] * 3 == [run.status for run in store.runs()]
    assert "Spent: 9 model calls and $9.00. 3 of 6 runs are finished" in stopped.err
    assert "--resume" in stopped.err and "failed" not in stopped.err
    rest = cli(*RUN, flag, 9, "--json", "--resume")
    assert (rest.code, len(rest.lines), len(provider.requests)) == (0, 6, 18)
    assert "Spent: 9 model calls" in rest.err


@pytest.mark.parametrize(("calls", "status", "owed"), [(4, "cancelled", 3), (5, "ok", 1)])
def test_a_run_that_is_cut_off_has_not_failed_and_has_no_reward(
    files, provider, cli, store, calls, status, owed
):
    assert cli(*RUN, "--limit", 2, "--max-calls", calls).code == 3
    _, cut = store.runs()
    assert (cut.status, cut.feedback) == (status, ())
    assert "failed" not in [call.status for call in cut.calls]
    assert cli(*RUN, "--limit", 2, "--resume").code == 0
    assert len(provider.requests) == calls + owed


@pytest.mark.parametrize(
    "command",
    [
        ("eval", "team.yaml"),
        ("compare", "team.yaml", "other.yaml"),
        ("report", "alone.yaml", "--version", "base"),
    ],
)
def test_part_of_an_evaluation_is_neither_shown_nor_kept(files, provider, cli, store, command):
    alone = yaml.safe_load(Path("team.yaml").read_text()) | {"structure": "single", "agents": {"a": {}}}
    Path("alone.yaml").write_text(yaml.dump(alone))
    result = cli(*command, "--tasks", "tasks.txt", "--max-calls", 7)
    assert (result.code, result.out, len(provider.requests)) == (3, "", 7)
    assert "Part of an evaluation is no score" in result.err
    assert [run.reward for run in store.runs(status="ok")].count(None) < 2
    with store.database.transaction() as connection:
        assert not connection.exec_driver_sql("SELECT * FROM evaluations").all()


@pytest.mark.parametrize(
    ("command", "whole", "again"),
    [
        (("score", "team.yaml", "--reward", "strict.yaml"), 3, 0),
        # For each run: b after an empty a, and the judge three times. The log's answers are free.
        (("credit", "team.yaml"), 12, 2),
        (("branch", "team.yaml", "--agent", "a", "--reward", "length.py:length"), 6, 0),
    ],
)
def test_judges_and_replays_count(files, provider, cli, store, command, whole, again):
    Path("strict.yaml").write_text(Path("judge.yaml").read_text().replace("right", "exact"))
    Path("length.py").write_text("def length(task, run):\n    return int(run.output.split('.')[0][7:])\n")
    cli(*RUN, "--limit", 3)
    provider.requests.clear()
    assert (cli(*command, "--yes", "--max-calls", 2).code, len(provider.requests)) == (3, 2)
    assert not any(run.credits or any(one.error for one in run.feedback) for run in store.runs())
    result = cli(*command, "--yes", "--max-calls", whole + again - 2)
    assert (result.code, len(provider.requests)) == (0, whole + again), result.err


@pytest.mark.parametrize(("unknown", "calls"), [("settings", 1), ("judge", 3)])
def test_a_cap_on_cost_refuses_a_model_with_no_price(files, provider, cli, store, unknown, calls):
    files(**{unknown: {"model": "openai/unheard-of"}})
    result = cli(*RUN, "--max-cost", 100)
    assert (result.code, len(provider.requests)) == (2, calls)
    assert '"openai/unheard-of" has no known price' in result.err and "input_cost_per_token" in result.err
    assert not list(store.runs(status="failed"))


def test_a_capped_training_resumes_to_the_weights_of_an_unbroken_one(model, store, cli):
    team, settings = toy_team(model), {"tasks": TASKS, "steps": 3, "batch_size": 2, "samples": 3}
    unbroken = train("magrpo", team, store=Store("other.db"), **settings)
    with pytest.raises(CapError, match=r"Spent: 30 model calls and \$0\.00"), cap(calls=30, cost=1):
        train("magrpo", team, **settings)
    assert not store.versions(team.name) and not list(store.runs(status="failed"))
    assert weights(train("magrpo", team, tasks=TASKS, resume=True)) == weights(unbroken)


def test_train_says_whether_it_can_be_resumed(model, cli):
    Path("r.py").write_text("def lower(task, run):\n    return sum(map(str.islower, run.output))\n")
    team = {"name": "t", "structure": "single", "model": model, "max_tokens": 5, "reward": "r.py:lower"}
    Path("team.yaml").write_text(yaml.dump(team | {"agents": {"a": {}}}))
    Path("tasks.txt").write_text("1\n2\n")
    for calls, advice in ((3, "too early for a checkpoint"), (30, "with --resume to go on")):
        result = cli("train", "magrpo", "team.yaml", "--tasks", "tasks.txt", "--max-calls", calls)
        assert result.code == 3 and advice in result.err


class State(TypedDict):
    input: str
    output: str


def test_code_that_swallows_the_refusal_gives_no_answer_and_no_zero(provider, store):
    agent = provider.agent("a")

    def ask():
        with suppress(Exception):
            return ThreadPoolExecutor(1).submit(agent.invoke, "x").result().content
        return ""

    graph = StateGraph(State).add_node("node", lambda _: {"output": ask() + ask()}).add_edge(START, "node")
    team = Team(graph.compile(), name="t", agents=[agent], reward=lambda task, run: len(ask()))
    for calls in (1, 2):
        with pytest.raises(CapError), cap(calls=calls):
            evaluate(team, ["x"])
    assert [(run.status, run.feedback) for run in store.runs()] == [("cancelled", ()), ("ok", ())]
    assert len(provider.requests) == 3


def test_runs_that_wait_for_a_person_are_not_made_one_at_a_time(store):
    together = threading.Barrier(2, timeout=5)

    def node(state):
        if state["input"] != "first":
            together.wait()
        interrupt("May I?")

    graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(InMemorySaver())
    tasks = [Task(text) for text in ("first", "second", "third")]
    with cap(calls=100):
        runs = list(Rollouts(Team(graph, name="t"), tasks, store, "live"))
    assert [run.status for run in runs] == ["interrupted"] * 3


def test_any_chat_model_counts_streamed_or_not_and_against_every_cap_around_it(provider):
    usage = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000}

    class Other(GenericFakeChatModel):
        model_name: str = "gpt-4o-mini"

        def _stream(self, *arguments, reports=True, **options):
            yield from super()._stream(*arguments, **options)
            if reports:
                yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=usage))

    other = Other(messages=iter(["An answer"] * 2))
    team = single([provider.agent("a", **PRICED)])
    with cap(calls=2) as outer:
        with cap(calls=5, cost=5) as inner:
            assert "".join(chunk.content for chunk in other.stream("x")) == "An answer"
        assert (inner.calls, inner.cost) == (1, pytest.approx(0.00015))
        team.invoke("x")
        with cap(calls=5), pytest.raises(CapError, match="cap of 2 model calls"):
            team.invoke("x")
    assert (outer.calls, outer.cost) == (2, pytest.approx(1.00015))
    assert team.invoke("x")["output"]
    with pytest.raises(CapError, match="ask a stream to report its usage"), cap(cost=5):
        list(other.stream("x", reports=False))


def test_a_recorded_call_that_a_cap_refused_has_not_failed(provider, store):
    model = chat(provider.url)

    def node(state):
        with suppress(CapError):
            model.invoke("x")
            model.invoke("y")
        return {"output": ""}

    with record(store) as recording, cap(calls=1):
        StateGraph(State).add_node(node).add_edge(START, "node").compile().invoke({"input": "x"})
    assert [call.status for call in store.run(recording.run_ids[0]).calls] == ["ok", "cancelled"]


@pytest.mark.parametrize("limits", [{"calls": -1}, {"calls": 2.5}, {"cost": 0}, {"cost": float("nan")}])
def test_a_cap_that_is_no_limit_is_refused(limits):
    with pytest.raises(InputError, match="A cap on"), cap(**limits):
        pass


@pytest.mark.filterwarnings("ignore:.*beta")
def test_a_cap_sees_a_models_own_events_and_leaves_its_stream_in_pieces(provider, caplog):
    model = chat(provider.url)
    provider.answer = lambda _: "One two three."

    async def events():
        return await (await model.astream_events("x", version="v3"))

    with cap(calls=3) as spent:
        assert len([chunk for chunk in model.stream("x") if chunk.text]) > 1
        assert model.stream_events("x", version="v3").output.text == asyncio.run(events()).text
        for call in (lambda: model.stream_events("x", version="v3").output, lambda: asyncio.run(events())):
            with pytest.raises(CapError):
                call()
    assert (spent.calls, len(provider.requests), "callback" in caplog.text) == (3, 3, False)


def test_a_cap_in_a_live_app_patches_nothing():
    program = """
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.tools import BaseTool
from mapl_flow import cap

def methods():
    model = [BaseChatModel._generate_with_cache, BaseChatModel.stream]
    return [*model, BaseTool.run, ThreadPoolExecutor.submit, Thread.start]

before = methods()
with cap(calls=5) as spent:
    FakeListChatModel(responses=["a"]).batch(["x", "y"])
print(spent.calls, methods() == before)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "2 True\n", done.stderr
