"""Against a stand-in with vLLM's routes: it knows its base model, and the adapters that it has loaded."""

import asyncio
import json
import random
from pathlib import Path

import numpy as np
import pytest
from langchain_core.messages import ChatMessage
from safetensors.numpy import save_file

from mapl_flow import Agent, InputError, promote, record, train
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.engine.weights.layer_names import WEIGHTS
from provider import error
from toy_task import TASKS, toy_team


@pytest.fixture
def loaded(provider, model):
    adapters = {}

    def answer(request):
        if "lora_name" in request:
            if request["lora_name"] in adapters:
                return error(400, "The lora adapter has already been loaded.")
            adapters[request["lora_name"]] = Path(request["lora_path"])
            return 200, {}, "Success"
        if request["model"] not in (model.removeprefix("local/"), *adapters):
            return error(404, "The model does not exist.")
        if request.get("top_logprobs"):
            change = request["model"] in adapters and provider.applies
            drawn = {"token": "a", "logprob": -1 - change + provider.noise()}
            return 200, {}, {"choices": [{"logprobs": {"content": [drawn]}}]}
        return request["model"]

    provider.answer, provider.applies, provider.noise = answer, True, lambda: 0
    return adapters


def test_a_promotion_switches_a_served_agents_adapter(model, provider, loaded, store):
    team = toy_team(model, served_by=provider.url)
    first, second = (train("magrpo", toy_team(model), tasks=TASKS[:2], steps=steps) for steps in (2, 1))

    app = team.with_version("live")
    assert app.invoke("x")["outputs"]["low"] == model.removeprefix("local/")
    assert (
        provider.requests[0].items() >= {"temperature": 1, "top_p": 1, "top_k": -1, "max_tokens": 6}.items()
    )
    for version in (first, second):
        promote(team, version)
        with record(store) as recording:
            results = [*asyncio.run(app.abatch(["x"] * 3)), app.invoke("x")]
        for agent in ("low", "up"):
            assert {loaded[result["outputs"][agent]] for result in results} == {version.artifacts[agent].path}
        assert {(call.model, call.version) for call in store.run(recording.run_ids[0]).calls} == {
            (model, version.name)
        }
    assert len(loaded) == 4 and set(provider.paths) == {"/v1/chat/completions", "/v1/load_lora_adapter"}

    loaded.clear()
    assert app.invoke("x")["outputs"]["up"] in loaded
    provider.answer = lambda request: error(404)
    with pytest.raises(InputError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        app.invoke("x")


def served(model, provider, folder, update):
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"r": 32}')
    save_file({"q.lora_A.weight": np.ones(2), "q.lora_B.weight": np.full(2, update)}, folder / WEIGHTS)
    return Agent("a", model, served_by=provider.url).with_weights(Weights("v1", folder))


def test_an_adapter_that_the_server_loads_and_does_not_apply_is_refused_each_time(
    model, provider, loaded, tmp_path
):
    provider.applies = False
    agent = served(model, provider, tmp_path / "trained", 0.1)
    for _ in range(2):
        with pytest.raises(InputError, match=r"answers as .* does without it"):
            agent.invoke("x")
    idle = served(model, provider, tmp_path / "idle", 0.0)
    assert idle.invoke([ChatMessage("Be brief.", role="developer"), ("user", "x")]).content in loaded
    assert provider.requests[-1]["messages"][0] == {"role": "system", "content": "Be brief."}
    asked = len(provider.requests)
    idle.invoke("x")
    assert len(provider.requests) == asked + 1


def test_other_traffics_rounding_neither_passes_for_an_adapter_nor_hides_one(
    model, provider, loaded, tmp_path
):
    provider.applies, provider.noise = False, random.Random(0).random
    agent = served(model, provider, tmp_path / "trained", 0.1)
    with pytest.raises(InputError, match="apart from rounding"):
        agent.invoke("x")
    provider.applies = 2
    assert agent.invoke("x").content in loaded


@pytest.mark.parametrize(
    ("shown", "dropped"),
    [(["messages"], "the tools"), (["tools"], "earlier tool calls"), (["messages", "tools"], None)],
)
def test_a_server_whose_template_drops_tools_is_refused(provider, shown, dropped):
    def answer(request):
        words = len(json.dumps([request[key] for key in shown]).split())
        choice = {"message": {"role": "assistant", "content": "Yes"}, "finish_reason": "stop"}
        return 200, {}, {"choices": [choice], "usage": {"prompt_tokens": words, "completion_tokens": 1}}

    provider.answer = answer
    tool = {"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}
    agent = Agent("a", f"local/shows-{'-'.join(shown)}", served_by=provider.url)
    assert agent.bind_tools([tool], tool_choice="stock").invoke("x").content == "Yes"
    if dropped:
        with pytest.raises(InputError, match=f"leaves {dropped} out of the prompt"):
            agent.bind_tools([tool]).invoke("x")
    else:
        assert [agent.bind_tools([tool]).invoke("x").content for _ in range(2)] == ["Yes", "Yes"]
        assert len(provider.requests) == 1 + 3 + 2


def test_reasoning_that_the_server_left_in_the_answer_is_not_passed_on(provider):
    provider.answer = lambda _: "Hm.\n</think>\n\nFour"
    agent = Agent("a", "local/thinker", served_by=provider.url)
    with pytest.raises(InputError, match="--reasoning-parser"):
        agent.invoke("x")
    assert "</think>" in agent.invoke("Quote </think>.").content


def test_the_servers_reason_for_refusing_an_adapter_is_passed_on(model, provider, tmp_path):
    reason = "LoRA rank 32 is greater than max_lora_rank 16."
    provider.answer = lambda request: error(500, reason) if "lora_name" in request else error(404)
    with pytest.raises(InputError, match=f"{reason} .* --max-lora-rank of 32 or more"):
        served(model, provider, tmp_path / "wide", 0.1).invoke("x")


def test_served_by_is_for_local_models():
    with pytest.raises(InputError, match='Use "api_base"'):
        Agent("a", "openai/m", served_by="http://127.0.0.1:1/v1")
