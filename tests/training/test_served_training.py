"""Against a server with vLLM's routes that really loads the adapters, and samples."""

import asyncio
import json
import socket
import threading
from itertools import product
from statistics import fmean

import pytest
import torch

from inference_server import InferenceServer
from mapl_flow import Agent, InputError, MaplFlowError, Task, load_team, promote, record, train
from mapl_flow.jobs.ray.shipping import pack, unpack
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.engine import engine_for
from mapl_flow.store.trainings import TrainingRecord
from mapl_flow.training.staging import STAGED, Staging
from mapl_graphs import parallel, sequential
from mapl_trainers.loop.served import is_base
from mapl_trainers.loop.tokens import to_example
from provider import error
from toy_task import Steps, StopAfter, toy_team, weights

DIGITS = ["".join(digits) for digits in product("0123", repeat=2)]
SMALL = {"tasks": DIGITS[:2], "samples": 4, "learning_rate": 0.01, "progress": False}


@pytest.fixture
def model(make_model):
    return make_model(letters="a3012bB:A")


@pytest.fixture
def server(provider, model):
    return InferenceServer(provider, model)


def served_team(model, server, **settings):
    return toy_team(model, **{"served_by": server.url, "max_tokens": 3, **settings})


def staged(store):
    return list(store.trainings.weights.glob(f"*/*/{STAGED}"))


def log_runs(team, store, tasks, samples):
    return list(Rollouts(team, [Task(text) for text in tasks], store, "live", samples, seed=0))


def test_the_reward_rises_through_a_server_that_rounds(store, provider, model):
    server, steps = InferenceServer(provider, model, dtype=torch.bfloat16), Steps()
    team = served_team(model, server, top_k=2, seed=1)
    train("magrpo", team, steps=6, hooks=[steps], **{**SMALL, "samples": 8})
    rewards = [step["reward"] for step in steps.metrics]
    assert fmean(rewards[-2:]) > rewards[0] + 0.25
    assert all(1e-6 < abs(step["ratio"] - 1) < 0.03 for step in steps.metrics)
    calls = [call for run in store.runs() for call in run.calls]
    assert sorted(call.seed for call in calls) == sorted(
        one["seed"] for one in server.sampled if "seed" in one
    )
    assert (server.most_adapters, server.adapters, staged(store)) == (2, {}, [])


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_served_call_keeps_the_tokens_and_probabilities_of_a_plain_draw(store, model, server, temperature):
    server.logprobs_mode = "processed_logprobs"
    team = served_team(model, server, temperature=temperature, max_tokens=40)

    async def streamed():
        return [part async for part in team.astream("01", stream_mode="messages")]

    with record(store):
        team.invoke("01"), team.invoke("23"), asyncio.run(streamed())
    calls = [call for run in store.runs() for call in run.calls]
    assert len(calls) == 6 and sum(bool(one.get("stream")) for one in server.sampled) == 2
    engine = engine_for(model)
    for call in calls:
        assert call.prompt_ids == engine.chat.encode_prompt(call.messages)
        assert (call.completion_ids[-1] in engine.chat.stop_ids) == (call.finish_reason == "stop")
        (here,) = engine.logprobs(None, [to_example(call, team.agents[call.agent], temperature)])
        assert call.logprobs == pytest.approx(here.tolist(), abs=1e-4)
    assert "stop" in {call.finish_reason for call in calls}


@pytest.mark.parametrize(
    "given",
    [
        {"top_p": 0.9},
        {"temperature": 0},
        {"presence_penalty": 1},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}], "tool_choice": "none"},
    ],
)
def test_a_served_call_that_is_no_plain_draw_keeps_no_probabilities(model, server, given):
    agent = Agent("a", model, served_by=server.url, max_tokens=2)
    assert asyncio.run(
        agent.reply([{"role": "user", "content": "0"}], agent.call_settings(None, {}))
    ).logprobs
    reply = asyncio.run(agent.reply([{"role": "user", "content": "0"}], agent.call_settings(None, given)))
    assert reply.logprobs is None and "logprobs" not in server.sampled[-1]


def test_a_server_that_refuses_log_probabilities_still_answers(provider, model, server):
    provider.answer = lambda one: error(400, "logprobs are off") if "logprobs" in one else server.answer(one)
    assert Agent("a", model, served_by=server.url, max_tokens=2).invoke("0").usage_metadata["output_tokens"]


def test_a_policy_gradient_learns_from_runs_that_the_server_served(store, model, server):
    team, steps = served_team(model, server), Steps()
    logged = log_runs(team, store, DIGITS[:8], 6)
    asked = len(server.sampled)
    version = train("magrpo", team, steps=6, learning_rate=0.01, hooks=[steps], progress=False)
    assert len(server.sampled) == asked and steps.metrics[0]["ratio"] == pytest.approx(1, abs=1e-4)
    after = log_runs(toy_team(model, max_tokens=3).with_version(version), store, DIGITS[8:], 6)
    assert fmean(run.reward for run in after) > fmean(run.reward for run in logged) + 0.15


@pytest.mark.parametrize("tasks", [DIGITS[:2], None])
def test_log_probabilities_at_another_temperature_are_not_trained_on(store, provider, model, server, tasks):
    def answer(request):
        # Or another request could change the mode between two tokens of this one.
        with in_turn:
            if "messages" in request:
                server.logprobs_mode = ("processed_logprobs", "raw_logprobs")[len(server.sampled) // 3 % 2]
            return server.answer(request)

    provider.answer, steps, in_turn = answer, Steps(), threading.Lock()
    team = served_team(model, server, temperature=0.5)
    if not tasks:
        log_runs(team, store, DIGITS[:2], 4)
        # The calls say where they were made, so the team need not.
        team = toy_team(model, max_tokens=3, temperature=0.5)
    train("magrpo", team, steps=2, hooks=[steps], **{**SMALL, "tasks": tasks})
    ratios = [step["ratio"] for step in steps.metrics]
    assert ratios[0] == pytest.approx(1, abs=1e-4)
    assert (ratios[1] == pytest.approx(1, abs=1e-4)) == bool(tasks)


@pytest.mark.parametrize(("mode", "is_corrected"), [("processed_logprobs", True), ("raw_logprobs", False)])
def test_rounding_is_corrected_where_the_server_reports_what_it_samples_by(
    store, provider, model, mode, is_corrected
):
    server, steps = InferenceServer(provider, model, dtype=torch.bfloat16), Steps()
    server.logprobs_mode = mode
    train("magrpo", served_team(model, server, temperature=0.5), steps=1, hooks=[steps], **SMALL)
    off = abs(steps.metrics[0]["ratio"] - 1)
    assert off < 0.03 and (off > 1e-5) == is_corrected


def test_a_training_whose_server_is_down_says_how_to_sample_here_and_resumes_so(store, model, server):
    with pytest.raises(KeyboardInterrupt):
        train("magrpo", served_team(model, server), steps=2, hooks=[StopAfter(1)], **SMALL)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        team = served_team(model, server, served_by=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        with pytest.raises(
            MaplFlowError, match=r'sampled on its server.* did not answer.* remove "served_by"'
        ):
            train("magrpo", team, resume=True, **SMALL)
    assert train("magrpo", toy_team(model, max_tokens=3), resume=True, **SMALL).steps == 2
    assert staged(store) == []


def test_a_training_leaves_the_adapters_of_one_that_is_running(store, model, server):
    team, adapter = served_team(model, server), engine_for(model).adapters.new_adapter(2, 4, 0)
    other = TrainingRecord("0" * 32, "toy", "magrpo", "base", {}, None, None)
    with store.trainings.running(other):
        Staging(other, store.trainings, team).stage(team, 0, {"low": adapter})
        (folder,) = server.adapters.values()
        train("magrpo", team, steps=1, **SMALL)
        assert list(server.adapters.values()) == [folder] and folder.exists()
    # Its lock is free and it is not marked as ended, as after a kill.
    train("magrpo", team, steps=1, **SMALL)
    assert (server.adapters, staged(store)) == ({}, [])


@pytest.mark.parametrize(
    ("algorithm", "more"), [("magrpo", {"steps": 3}), ("mapl", {"iterations": 2, "steps": 4})]
)
def test_a_server_that_ignores_the_adapter_is_not_trained_on(store, model, server, algorithm, more):
    server.applies_adapters, steps = False, Steps()
    with pytest.raises(InputError, match=r"samples as .* does without it"):
        train(
            algorithm, served_team(model, server), hooks=[steps], **{**SMALL, **more, "learning_rate": 5e-4}
        )
    # A new adapter changes nothing, so the first samples were right.
    assert len(steps.metrics) == more["steps"] // 2
    assert (store.trainings.versions("toy"), server.adapters, staged(store)) == ([], {}, [])


def test_rounding_that_undoes_an_adapters_change_by_chance_is_not_taken_for_that():
    generator = torch.Generator().manual_seed(0)
    for tokens in (1, 3, 10, 100):
        for rounding, change in 0.03 * torch.randn(300, 2, tokens, generator=generator):
            assert not is_base(rounding.abs(), (rounding + change).abs())
    rounding, change = 0.03 * torch.randn(2, 100, generator=generator)
    assert is_base((rounding + 5 * change).abs(), rounding.abs())


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"gives_ids": False}, "return_token_ids"),
        ({"logprobs_mode": "raw_logits"}, "--logprobs-mode"),
        ({"max_lora_rank": 8}, "--max-lora-rank of 16"),
    ],
)
def test_a_server_that_cannot_sample_for_a_training_is_told_its_flag(store, model, server, fault, named):
    vars(server).update(fault)
    with pytest.raises(InputError, match=named):
        train("magrpo", served_team(model, server), steps=1, **SMALL)
    assert (server.adapters, staged(store)) == ({}, [])


@pytest.mark.parametrize("tasks", [DIGITS[:2], None])
def test_a_server_with_other_weights_is_not_trained_on(store, model, server, tasks):
    server.weights.lm_head.weight.data *= -2
    team = served_team(model, server, max_tokens=8)
    log_runs(team, store, [] if tasks else DIGITS[:2], 4)
    team = team if tasks else toy_team(model, max_tokens=8)
    with pytest.raises(InputError, match=r"gives other probabilities.* apart on average"):
        train("magrpo", team, steps=1, **{**SMALL, "tasks": tasks})


def test_a_stopped_training_unloads_only_its_own_and_resumes_to_the_same_weights(store, model, server):
    team = served_team(model, server)
    whole = train("magrpo", team, steps=2, **SMALL)
    promote(team, whole)
    team.with_version("live").invoke("0")
    live = dict(server.adapters)
    assert set(live.values()) == {artifact.path for artifact in whole.artifacts.values()}

    with pytest.raises(KeyboardInterrupt):
        train("magrpo", team, start="base", steps=2, hooks=[StopAfter(1)], **SMALL)
    assert (server.adapters, staged(store)) == (live, [])
    assert weights(train("magrpo", team, resume=True, **SMALL)) == weights(whole)
    assert server.adapters == live


def test_what_a_training_could_not_unload_is_unloaded_by_the_next(store, provider, model, server, caplog):
    team = served_team(model, server)
    provider.answer = lambda one: error(500) if one.keys() == {"lora_name"} else server.answer(one)
    with pytest.raises(KeyboardInterrupt):
        train("magrpo", team, steps=2, hooks=[StopAfter(1)], **SMALL)
    assert "may still be on the server" in caplog.text
    assert [folder.exists() for folder in server.adapters.values()] == [True, True]
    provider.answer, late = server.answer, Weights("v", staged=next(iter(server.adapters.values())))

    train("magrpo", team, steps=1, **SMALL)
    assert (server.adapters, staged(store)) == ({}, [])
    with pytest.raises(MaplFlowError, match="has ended"):
        team.agents["low"].with_weights(late).invoke("0")


def test_a_server_that_is_started_again_within_a_step_gets_its_adapters_again(store, provider, model, server):
    def answer(request):
        if len(server.sampled) >= 2 and not restarts:
            restarts.append(server.adapters.clear())
        return server.answer(request)

    provider.answer, restarts = answer, []
    train("magrpo", served_team(model, server), steps=1, **SMALL)
    assert restarts and {run.status for run in store.runs()} == {"ok"} and not server.adapters


def test_a_counterfactual_replay_is_drawn_by_the_server_with_its_runs_seeds(store, model, server):
    team = toy_team(model, sequential, served_by=server.url, max_tokens=3)
    train("cofi", team, credit="leave-one-out", steps=1, **SMALL)
    seeds = [one["seed"] for one in server.sampled if "seed" in one]
    assert (len(seeds), len(set(seeds))) == (24, 16)


def test_whole_weights_and_forced_calls_are_sampled_here(store, model, server):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    train("magrpo", served_team(model, server), steps=1, full=True, **SMALL)
    forced = Agent("a", model, served_by=server.url, max_tokens=3, tools=[tool], tool_choice="required")
    runs = Rollouts(parallel([forced], name="forced"), [Task("0")], store, "rollout")
    assert all(call.logprobs for run in runs for call in run.calls) and not server.sampled


def test_a_ray_worker_is_sent_a_served_adapters_folder_and_no_tensors(store, model, server, tmp_path):
    settings = {"model": model, "served_by": server.url, "max_tokens": 2, "structure": "parallel"}
    (tmp_path / "team.yaml").write_text(json.dumps({**settings, "name": "toy", "agents": {"a": {}}}))
    team, adapter = load_team("team.yaml"), engine_for(model).adapters.new_adapter(2, 4, 0)
    staging = Staging(
        TrainingRecord("0" * 32, "toy", "magrpo", "base", {}, None, None), store.trainings, team
    )
    there = unpack(pack(staging.stage(team, 0, {"a": adapter})))
    there.invoke("0")
    assert there.agents["a"].weights.adapter == server.adapters[server.sampled[-1]["model"]]


def test_agents_whose_names_differ_only_outside_ascii_have_their_own_adapters(model, server, tmp_path):
    adapters = engine_for(model).adapters
    for name in ("作者", "编辑"):
        adapters.save(adapters.new_adapter(2, 4, 0), tmp_path / name)
        agent = Agent(name, model, served_by=server.url, max_tokens=1)
        agent.with_weights(Weights("v1", tmp_path / name)).invoke("0")
        assert server.adapters[server.sampled[-1]["model"]] == tmp_path / name
