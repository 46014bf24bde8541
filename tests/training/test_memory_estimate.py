import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from engines import random_adapter
from logged_teams import check, serve, write_team
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.weights.sizes import Shape


@pytest.mark.parametrize("tied", [True, False])
def test_a_shape_counts_a_models_parameters_but_for_its_norms(tied):
    config = Qwen3Config(num_hidden_layers=3, num_key_value_heads=8, head_dim=64, tie_word_embeddings=tied)
    with torch.device("meta"):
        matrices = [p for p in AutoModelForCausalLM.from_config(config).parameters() if p.dim() == 2]
    shape = Shape.of(config)
    assert shape.linear_parameters + shape.embedding_parameters == sum(p.numel() for p in matrices)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_shape_knows_about_what_the_backward_pass_keeps(make_model, architecture):
    engine, kept = (
        engine_for(make_model(architecture, hidden_size=256, intermediate_size=768, head_dim=64)),
        {},
    )
    adapter, shape = random_adapter(engine, 1), engine.paths.tuned.shape
    examples = [Example((i,) * 100, (j,) * 25) for i in range(4) for j in range(4)]

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        list(engine.paths.tuned.logprobs(adapter, examples, 1024))
    assert sum(p.numel() for p in adapter.parameters()) == shape.adapter_parameters(4)
    assert sum(kept.values()) - 4 * shape.linear_parameters == pytest.approx(
        784 * shape.activation_bytes(4), rel=0.3
    )


def test_check_estimates_memory_from_the_longest_logged_prompt(model, store, cli, monkeypatch):
    write_team(model=model, max_tokens=4)
    assert check(cli, "magrpo")["memory"].items() >= {"prompt_tokens": 512, "assumed": True}.items()
    runs = serve(store, ["a" * 700, "b"])
    longest = max(call.input_tokens for run in runs for call in store.run(run).calls)
    assert check(cli, "magrpo")["memory"].items() >= {"prompt_tokens": longest, "assumed": False}.items()

    large = Shape(36, 4096, 12288, 32, 8, 128, 151_936, tied=False)
    monkeypatch.setattr(Shape, "of", lambda _: large)
    monkeypatch.setattr("mapl_flow.training.check.memory.free_bytes", lambda _: 20e9)
    # 8.2 billion weights in float32.
    assert 32.8 < check(cli, "magrpo")["memory"]["least"] < 40
    assert "That is too little" in cli("check", "magrpo", "team.yaml").out
    monkeypatch.setenv("MAPL_FLOW_DTYPE", "4bit")
    assert "It should still run, more slowly" in cli("check", "magrpo", "team.yaml").out


def test_check_goes_on_without_an_estimate_if_the_model_is_not_there(store, cli, tmp_path):
    write_team(model=f"local/{tmp_path}")
    result = cli("check", "sft", "team.yaml", "--json")
    assert result.lines[0]["memory"] is None and "There is no estimate of memory" in result.err
