import json
import math
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from langchain.agents import create_agent
from langchain_core.tools import tool

from mapl_flow import Agent, Hooks, InputError, Team, delete_runs, evaluate, load_team, promote, train
from mapl_flow.core.records import new_id
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.store import run_rows
from mapl_graphs import single
from provider import calls_to
from toy_task import Steps, live_runs, toy_team, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def rated_log(team, store, n=8):
    runs = live_runs(team, store, (f"task {i}" for i in range(n)))
    for i, run in enumerate(runs):
        store.add_reward(run.id, i % 2)
    return runs


def logprobs(model, adapter, calls):
    engine = engine_for(model)
    examples = [Example(call.prompt_ids, call.completion_ids) for call in calls]
    return [
        one.sum().item() for one in engine.logprobs(adapter and engine.adapter_at(adapter.path), examples)
    ]


def calls_of(runs, agent):
    return [call for run in runs for call in run.calls if call.agent == agent]


def test_sft_first_loss_is_that_of_the_good_answers_sampled_tokens_alone(model, store):
    team, steps = toy_team(model, reward=None), Steps()
    good = calls_of(rated_log(team, store)[1::2], "low")
    version = train("sft", team, agent="low", steps=2, hooks=[steps])
    tokens = sum(len(call.completion_ids) for call in good)
    assert steps.metrics[0]["loss/low"] == pytest.approx(-sum(logprobs(model, None, good)) / tokens, rel=1e-3)
    assert list(version.artifacts) == ["low"] and len(version.runs) == 4


def test_sft_takes_the_same_step_however_its_batch_is_split(model, store, monkeypatch):
    team, whole, split = toy_team(model, reward=None), Steps(), Steps()
    for run in rated_log(team, store, 2):
        store.add_correction(run.id, "a" * (1 + 20 * (run.input == "task 0")), agent="low")
    train("sft", team, agent="low", steps=1, hooks=[whole])
    monkeypatch.setattr("mapl_trainers.sft._TOKENS_AT_ONCE", 1)
    train("sft", team, agent="low", steps=1, hooks=[split])
    assert split.metrics[0]["grad_norm/low"] == pytest.approx(whole.metrics[0]["grad_norm/low"], rel=1e-3)


def test_kto_raises_each_agents_good_answers_and_lowers_its_bad_ones(model, store):
    team = toy_team(model, reward=None)
    runs = rated_log(team, store)
    store.add_reward(runs[0].id, 1, agent="up")
    version = train("kto", team, epochs=6, learning_rate=5e-3)
    for agent, good in (("low", {1, 3, 5, 7}), ("up", {0, 1, 3, 5, 7})):
        calls = calls_of(runs, agent)
        before, after = logprobs(model, None, calls), logprobs(model, version.artifacts[agent], calls)
        assert {i for i in range(8) if after[i] > before[i]} == good

    steps = Steps()
    train("kto", team, start=version, agent="low", steps=1, hooks=[steps])
    # A log-ratio of 0 gives this loss, so the reference is the version and not the base model.
    assert steps.metrics[0]["loss/low"] == pytest.approx(0.5, abs=1e-4)


def test_thumbs_come_before_the_teams_reward_which_then_scores_nothing(model, store):
    team = toy_team(model)
    rated = rated_log(team, store, 2)
    others = live_runs(team, store, "abc")
    assert set(train("kto", team, steps=1).runs) == {run.id for run in rated}
    assert not any(store.run(run.id).feedback for run in others)


def test_a_few_steps_read_and_score_only_enough_of_a_large_log_and_peoples_ratings_first(
    model, store, monkeypatch, caplog
):
    monkeypatch.setattr("mapl_trainers.on_trl.trainer._LEAST_READ", 4)
    caplog.set_level("INFO")
    team, size = toy_team(model, reward=None), {"agent": "low", "steps": 1, "batch_size": 2}
    runs = live_runs(team, store, (f"task {i}" for i in range(20)))
    train("sft", team, reward=lambda task, run: 1.0, **size)
    assert sum(bool(run.feedback) for run in store.runs()) == 4

    for run in runs[2:8]:
        store.add_reward(run.id, run is runs[2])
    # The first four that are drawn hold too few good answers, and the first sixteen hold all that are rated.
    assert train("sft", team, **size).runs == (runs[2].id,)
    assert "Read 4 of the 20 logged runs" in caplog.text and "Read 16 of the 20 logged runs" in caplog.text


def test_kto_with_thumbs_up_alone_says_what_fits(model, store):
    team = toy_team(model, reward=None)
    store.add_reward(live_runs(team, store, ["one"])[0].id, 1)
    with pytest.raises(InputError, match=r"(?s)low has 1 good and 0 bad.*These logs fit: sft\."):
        train("kto", team)


def test_a_correction_is_an_example_for_sft_and_a_pair_for_madpo(model, store, cli):
    team = toy_team(model, reward=None, temperature=0)
    (run,) = live_runs(team, store, ["one"])
    assert "with --agent" in cli("feedback", run.id, "--correction", "ok").err
    assert cli("feedback", run.id, "--agent", "up", "--correction", "ok").code == 0
    assert "in place of" in cli("runs", "show", run.id).out

    taught = train("sft", team, steps=25, learning_rate=0.02)
    assert team.with_version(taught).invoke("one")["outputs"] == {**run.outputs, "up": "ok"}
    steps = Steps()
    train("madpo", team, steps=2, hooks=[steps])
    assert steps.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert steps.metrics[1]["margin/up"] > 0 == steps.metrics[1]["margin/low"]


def test_agents_that_share_an_adapter_train_it_together(model, store):
    team = toy_team(model, reward=None, adapter="both")
    rated_log(team, store, 2)
    version = train("sft", team, steps=1)
    assert version.artifacts["low"] == version.artifacts["up"] and version.artifacts["up"].path.name == "both"


def test_a_student_takes_over_a_role_in_a_users_graph_and_is_scored_without_running_tools(
    make_model, provider, store
):
    used = []

    @tool
    def pay(n: int) -> str:
        """Pay."""
        used.append(n)
        return "ok"

    provider.answer = lambda request: (
        "paid" if request["messages"][-1]["role"] == "tool" else calls_to(("pay", {"n": 1}))
    )
    billing = provider.agent("billing", temperature=0, max_tokens=90)
    team = Team(create_agent(billing, [pay]), name="shop", agents=[billing])
    live_runs(team, store, "abcdef")
    model = make_model(hidden_size=64, intermediate_size=128)
    settings = {"steps": 60, "batch_size": 2, "learning_rate": 0.01, "holdout": 0.3}
    version = train("sft", team, agent="billing", student=model, **settings)
    held_out, used[:] = 6 - len(version.runs), []

    result = evaluate(team, agent="billing", version=version, against="base")
    assert (result.n, result.seen, result.against.mean) == (held_out, 0, 1) and held_out and not used
    assert result.metrics["tool_names"] == result.metrics["tool_arguments"] == 1

    promote(team, version, force=True)
    provider.requests.clear()
    (run,) = live_runs(team.with_version("live"), store, "a")
    assert (run.output, used, provider.requests) == ("paid", [1], [])
    assert {(call.model, call.version) for call in run.calls if call.kind == "model"} == {(model, "v1")}
    (run,) = live_runs(team.with_version("live").with_version("base"), store, "a")
    assert len(provider.requests) == 2
    second = train("sft", team, start=version, agent="billing", student=model, epochs=1)
    assert second.agents["billing"]["student"] and {store.run(one).version for one in second.runs} == {"base"}


def test_an_api_agent_without_a_student_is_told_to_name_one(provider, store):
    with pytest.raises(InputError, match="add --student MODEL"):
        train("sft", single([provider.agent("a")], name="t"), agent="a")


def test_a_cut_off_answer_gets_no_stop_token_and_one_past_the_context_is_counted(
    model, provider, store, caplog
):
    replies = {"cut": {"content": "ab", "finish_reason": "length"}, "long": "x" * 3000}
    provider.answer = lambda request: replies[request["messages"][-1]["content"]]
    team, steps = single([provider.agent("a")], name="t"), Steps()
    cut, _ = live_runs(team, store, replies)
    train("sft", team, student=model, steps=1, hooks=[steps])
    chat = chat_format(model)
    example = Example(chat.encode_prompt(cut.calls[0].messages), chat.encode_text("", "ab").completion)
    assert steps.metrics[0]["loss/a"] == pytest.approx(
        -engine_for(model).logprobs(None, [example])[0].mean().item(), rel=1e-3
    )
    assert "1 because a call is longer than" in caplog.text


class Interrupt(Hooks):
    def __init__(self, at):
        self.at = at

    def on_step(self, step, metrics):
        if step == self.at:
            raise KeyboardInterrupt


@pytest.mark.parametrize("at", [2, 3, 4])
def test_sft_resumes_to_the_same_weights_whatever_feedback_came_since(model, store, at):
    team = toy_team(model, reward=None)
    runs = rated_log(team, store, 6)
    unbroken = train("sft", team, steps=3, batch_size=2)
    with pytest.raises(KeyboardInterrupt):
        train("sft", team, steps=3, batch_size=2, hooks=[Interrupt(at)])
    store.add_reward(runs[0].id, 1)
    store.add_correction(runs[1].id, "no", agent="up")
    calls = tuple(replace(call, id=new_id()) for call in runs[1].calls)
    store.writer.submit(replace(store.run(runs[1].id), id=new_id(), calls=calls, origin="imported")).result()
    resumed = train("sft", team, resume=True)
    assert weights(resumed) == weights(unbroken) and (resumed.steps, set(resumed.runs)) == (
        6,
        set(unbroken.runs),
    )


def test_runs_that_are_deleted_before_a_resume_take_no_steps_from_the_next_agent(model, store):
    team, steps = toy_team(model, reward=None), Steps()
    runs = rated_log(team, store, 8)
    with pytest.raises(KeyboardInterrupt):
        train("sft", team, epochs=1, batch_size=1, hooks=[Interrupt(5)])
    delete_runs([runs[1].id, runs[3].id], store=store)
    train("sft", team, resume=True, hooks=[steps])
    # Two good answers are left, and it had taken one step.
    assert ["loss/up" in one for one in steps.metrics] == [True]


@pytest.mark.parametrize(("algorithm", "length"), [("kto", {"epochs": 1}), ("sft", {"steps": 2})])
def test_a_training_reads_each_runs_calls_once_and_resumes_on_the_same_ones(
    model, store, monkeypatch, algorithm, length
):
    monkeypatch.setattr("mapl_trainers.on_trl.trainer._LEAST_READ", 4)
    team, settings = toy_team(model, reward=None), {"agent": "low", "batch_size": 2, **length}
    rated_log(team, store, 4 if algorithm == "kto" else 10)
    read, call_of = [], run_rows._call
    monkeypatch.setattr(run_rows, "_call", lambda row, lists: read.append(row["id"]) or call_of(row, lists))
    unbroken = train(algorithm, team, **settings)
    assert len(read) == len(set(read)) == (8 if algorithm == "kto" else 16)
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, team, hooks=[Interrupt(1)], **settings)
    rated_log(team, store, 2)
    assert weights(train(algorithm, team, resume=True)) == weights(unbroken)


KILLED = """
import json, os, signal, sys
from mapl_flow import Hooks, load_team, train
import trl.trainer.kto_trainer

class Kill(Hooks):
    def on_step(self, step, metrics):
        if step == 4:
            os.kill(os.getpid(), signal.SIGKILL)

# Forked, so that both trainings share one import of torch.
for algorithm, settings in json.loads(sys.argv[1]).items():
    if not (child := os.fork()):
        train(algorithm, load_team("team.yaml"), hooks=[Kill()], **settings)
        os._exit(1)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_resume_after_kill_9_gives_the_weights_of_an_unbroken_training(model, store):
    import torch

    Path("reward.py").write_text("def reward(task, run):\n    return sum(map(str.islower, run.output))\n")
    agents = {"agents": {"low": {}, "up": {}}, "structure": "parallel", "reward": "reward.py:reward"}
    Path("team.yaml").write_text(yaml.dump({"name": "toy", "model": model, "max_tokens": 6, **agents}))
    team = load_team("team.yaml")
    rated_log(team, store)
    shared = {"steps": 5, "batch_size": 2, "checkpoint_every": 2}
    jobs = {"kto": shared, "magrpo": {**shared, "tasks": ["one", "two"], "samples": 3}}
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, json.dumps(jobs)],
        capture_output=True,
        text=True,
        env=os.environ | threads,
    )
    assert killed.stdout.split() == [str(-signal.SIGKILL)] * 2, killed.stderr
    assert store.versions("toy") == []
    for algorithm, settings in jobs.items():
        steps = Steps()
        resumed = train(algorithm, team, resume=True, tasks=settings.get("tasks"), hooks=[steps])
        assert len(steps.metrics) == resumed.steps - 2
        assert weights(resumed) == weights(train(algorithm, team, **settings))


def test_trl_reports_nothing_to_the_hub(model, store, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *given, **_: sent.append(given))
    team = single([Agent("a", model, max_tokens=2)], name="t")
    live_runs(team, store, ["one"])
    assert train("sft", team, steps=1).steps == 1 and not sent
