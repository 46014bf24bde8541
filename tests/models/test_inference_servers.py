"""Against a stand-in with vLLM's routes: it knows its base model, and the adapters that it has loaded."""

import asyncio
from pathlib import Path

import pytest

from mapl_flow import Agent, InputError, promote, record, train
from provider import error
from toy_task import TASKS, Steps, toy_team


@pytest.fixture
def loaded(provider, model):
    adapters = {}

    def answer(request):
        if "lora_name" in request:
            if request["lora_name"] in adapters:
                return error(400, "The lora adapter has already been loaded.")
            adapters[request["lora_name"]] = Path(request["lora_path"])
            return 200, {}, "Success"
        known = request["model"] in (model.removeprefix("local/"), *adapters)
        return request["model"] if known else error(404, "The model does not exist.")

    provider.answer = answer
    return adapters


def test_a_served_agent_is_trained_here_and_a_promotion_switches_its_adapter_there(
    model, provider, loaded, store
):
    team, steps = toy_team(model, served_by=provider.url), Steps()
    first = train("magrpo", team, tasks=TASKS[:2], steps=2, hooks=[steps])
    second = train("magrpo", team, tasks=TASKS[:2], steps=1)
    assert not provider.requests and steps.metrics[1]["ratio"] == pytest.approx(1, abs=1e-4)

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


def test_served_by_is_for_local_models():
    with pytest.raises(InputError, match='Use "api_base"'):
        Agent("a", "openai/m", served_by="http://127.0.0.1:1/v1")
