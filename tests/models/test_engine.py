import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoModelForCausalLM

from engines import assert_same, gradient, mixed_examples, random_adapter, sample, tokens
from mapl_flow import InputError
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.decoding.draws import Row, _at_share, draw
from mapl_flow.models.engine.decoding.lanes import StepLayout
from mapl_flow.models.engine.requests import Example, Request
from mapl_flow.models.engine.scoring import flash
from mapl_flow.models.engine.scoring.families import ARCHITECTURES
from mapl_flow.models.engine.scoring.packing import pack
from mapl_flow.models.engine.weights.loading import from_pretrained, pick_device, pick_dtype
from mapl_flow.models.engine.weights.sizes import Shape, packed_budget
from mapl_flow.models.engine.worker import Engine
from tiny_models import SEEING, TUNED, save_tiny_model


def with_peft(model, folder, **options):
    return PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model.removeprefix("local/")), folder, **options
    )


@pytest.mark.parametrize("architecture", TUNED)
def test_tuned_and_plain_paths_agree_on_logprobs_and_gradients(make_model, architecture, monkeypatch):
    engine = engine_for(make_model(architecture))
    adapter, examples = random_adapter(engine, 1), mixed_examples()
    assert engine.paths.is_tuned
    tuned = torch.cat(engine.logprobs(adapter, examples)), gradient(engine, adapter, examples)
    monkeypatch.setattr(engine.paths, "is_tuned", False)
    assert_same(tuned[0], torch.cat(engine.logprobs(adapter, examples)))
    assert_same(tuned[1], gradient(engine, adapter, examples))


def test_every_family_on_the_tuned_path_is_among_those_that_are_tested(make_model):
    assert {
        chat_format(make_model(one)).config.get_text_config().model_type for one in TUNED
    } == ARCHITECTURES


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt_oss"])
def test_the_paths_agree_on_a_prompt_that_is_longer_than_a_micro_batch(make_model, architecture, monkeypatch):
    engine, rng = engine_for(make_model(architecture)), random.Random(1)
    prompt, adapter = tokens(rng, 1300), random_adapter(engine, 1)
    examples = [Example(prompt, tokens(rng, 40)) for _ in range(3)]
    tuned = gradient(engine, adapter, examples)
    monkeypatch.setattr(engine.paths, "is_tuned", False)
    assert_same(tuned, gradient(engine, adapter, examples))


@pytest.mark.parametrize("architecture", TUNED)
def test_both_paths_sample_the_same_tokens_from_a_batch_that_mixes_agents(
    make_model, architecture, monkeypatch
):
    engine, rng = engine_for(make_model(architecture)), random.Random(2)
    adapters = [None, random_adapter(engine, 1), random_adapter(engine, 2, rank=2)]
    system = tokens(rng, 12)
    requests = [
        Request(prompt, limit + row, 0.8, rng.randrange(2**32), adapter)
        for prompt, rows, limit in (
            (system + tokens(rng, 30), 11, 4),
            (system, 2, 22),
            (tokens(rng, 2), 1, 1),
        )
        for adapter in adapters
        for row in range(rows)
    ]
    tuned = sample(engine, requests)
    monkeypatch.setattr(engine.paths, "is_tuned", False)
    plain = sample(engine, requests)
    assert [c.ids for c in tuned] == [c.ids for c in plain]
    assert_same(*(torch.tensor([lp for c in path for lp in c.logprobs]) for path in (tuned, plain)))


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3", "gemma3_text", "gemma4_text", "gpt_oss", "gpt_neox"]
)
def test_logprobs_and_gradients_are_those_of_peft_on_one_unpadded_sequence(
    make_model, architecture, tmp_path
):
    engine = engine_for(make_model(architecture))
    adapter, examples = random_adapter(engine, 3), mixed_examples()
    assert engine.paths.is_tuned == (architecture in TUNED)
    engine.adapters.save(adapter, tmp_path)
    peft = with_peft(make_model(architecture), tmp_path, is_trainable=True)
    expected = []
    for i, example in enumerate(examples):
        logits = peft(torch.tensor([example.prompt + example.completion])).logits[
            0, len(example.prompt) - 1 : -1
        ]
        own = (logits / example.temperature).log_softmax(-1)[range(len(logits)), example.completion]
        ((i % 3 - 0.7) * own.sum()).backward()
        expected.append(own.detach())
    named = dict(peft.named_parameters())
    theirs = [
        named[f"base_model.model.{name}.lora_{side}.default.weight"]
        for name in adapter.weights
        for side in "AB"
    ]

    assert_same(torch.cat(engine.logprobs(adapter, examples)), torch.cat(expected))
    assert_same(gradient(engine, adapter, examples), torch.cat([p.grad.flatten() for p in theirs]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_greedy_text_is_that_of_peft_at_the_same_precision(make_model, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPL_FLOW_DTYPE", dtype)
    model, rng = make_model("qwen3", dtype=dtype), random.Random(4)
    engine = engine_for(model)
    engine.adapters.save(random_adapter(engine, 4), tmp_path)
    peft = with_peft(model, tmp_path).to(engine.device)
    for prompt in [tokens(rng, 20) for _ in range(5)]:
        (ours,) = sample(engine, [Request(prompt, 40, 0.0, adapter=engine.adapter_at(tmp_path))])
        assert (
            list(ours.ids)
            == peft.generate(torch.tensor([prompt]).to(engine.device), max_new_tokens=40)[0, 20:].tolist()
        )


@pytest.mark.parametrize("tuned", [True, False])
def test_the_gradient_does_not_depend_on_the_micro_batch_size(model, tuned, monkeypatch):
    engine = engine_for(model)
    monkeypatch.setattr(engine.paths, "is_tuned", tuned)
    adapter, examples = random_adapter(engine, 5), mixed_examples()
    whole = gradient(engine, adapter, examples, 100_000)
    for budget in (1, 150):
        assert_same(gradient(engine, adapter, examples, budget), whole)


def test_before_any_update_the_ratio_at_temperature_0_7_is_1(model):
    engine = engine_for(model)
    adapter, prompt = random_adapter(engine, 6), (5, 6, 7)
    drawn = sample(engine, [Request(prompt, 12, 0.7, seed, adapter) for seed in range(8)])
    sampled = torch.tensor([lp for completion in drawn for lp in completion.logprobs])

    def ratio(temperature):
        examples = [Example(prompt, completion.ids, temperature) for completion in drawn]
        return (torch.cat(engine.logprobs(adapter, examples)).cpu() - sampled).exp()

    assert (ratio(0.7) - 1).abs().max() < 1e-4
    assert (ratio(1.0) - 1).abs().max() > 0.1


@pytest.mark.parametrize("tuned", [True, False])
def test_the_stop_token_is_trained_although_it_is_the_pad_token_and_padding_is_not(model, tuned, monkeypatch):
    engine = engine_for(model)
    monkeypatch.setattr(engine.paths, "is_tuned", tuned)
    (stop,) = engine.chat.stop_ids
    adapter = random_adapter(engine, 7)
    short, long = Example((1, 2), (stop,)), Example((3,) * 9, (4,) * 20)

    assert [len(own) for own in engine.logprobs(adapter, [short, long])] == [1, 20]
    alone = gradient(engine, adapter, [short])
    engine.backward(adapter, [short, long], lambda i, logprobs: -0.7 * logprobs.sum() * (i == 0))
    assert_same(torch.cat([parameter.grad.flatten() for parameter in adapter.parameters()]), alone)


def test_only_a_completion_that_really_stopped_ends_in_the_stop_token(model):
    engine = engine_for(model)
    drawn = sample(engine, [Request((1, 2), 40, 3.0, seed) for seed in range(100)])
    assert {completion.finish_reason for completion in drawn} == {"stop", "length"}
    for completion in drawn:
        stops = [i for i, token in enumerate(completion.ids) if token in engine.chat.stop_ids]
        if completion.finish_reason == "stop":
            assert stops == [len(completion.ids) - 1]
        else:
            assert (stops, len(completion.ids)) == ([], 40)


def test_many_threads_each_get_their_own_adapters_answer(model):
    engine = engine_for(model)
    requests = [Request((9, 8, 7), 10, 0.0, adapter=random_adapter(engine, seed)) for seed in range(4)]
    alone = [sample(engine, [request])[0].ids for request in requests]
    assert len(set(alone)) == 4
    with ThreadPoolExecutor(24) as pool:
        together = list(pool.map(lambda request: sample(engine, [request])[0].ids, requests * 30))
    assert together == alone * 30


def test_a_batch_that_is_split_to_fit_memory_gives_the_same_samples(model, monkeypatch):
    engine, rng = engine_for(model), random.Random(8)
    requests = [Request(tokens(rng, 5 + i), 8, 1.0, i) for i in range(12)]
    whole = sample(engine, requests)
    monkeypatch.setattr(engine.paths.tuned, "cache_bytes", 20_000)
    monkeypatch.setattr(engine, "_shared", engine.new_sampler())
    assert [c.ids for c in sample(engine, requests)] == [c.ids for c in whole]


@pytest.mark.parametrize(
    ("request_settings", "expected"),
    [
        ({}, [0.5, 0.3, 0.2, 0.0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38, 0.0]),
        ({"temperature": 0.0}, [1.0, 0.0, 0.0, 0.0]),
        ({"top_k": 2}, [0.625, 0.375, 0.0, 0.0]),
        ({"top_p": 0.6}, [0.625, 0.375, 0.0, 0.0]),
        ({"top_p": 0.1}, [1.0, 0.0, 0.0, 0.0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(request_settings, expected):
    rows = [Row(Request((0,), 1, seed=seed, **request_settings)) for seed in range(4000)]
    drawn = draw(torch.tensor([0.5, 0.3, 0.2, 0.0]).log().expand(4000, 4), rows, ())
    shares = (drawn.bincount(minlength=4) / 4000).tolist()
    assert shares == pytest.approx(expected, abs=0.025)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


@settings(derandomize=True, database=None, max_examples=200)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), max_size=8), st.integers(1, 40)
)
def test_in_a_pack_each_token_sees_exactly_its_own_past(sequences, budget):
    packs = pack(sequences, budget)
    assert sorted(i for packed in packs for i in packed.paths) == list(range(len(sequences)))
    for packed in packs:
        assert len(packed.tokens) == len(
            {sequences[i][: n + 1] for i in packed.paths for n in range(len(sequences[i]))}
        )
        for i, path in packed.paths.items():
            assert tuple(packed.tokens[slot] for slot in path) == sequences[i]
            for position, slot in enumerate(path):
                assert packed.positions[slot] == position
                assert [j for j, end in enumerate(packed.ends) if j <= slot < end] == path[: position + 1]


def test_a_prompt_is_computed_once_though_the_pack_before_it_had_some_room():
    sequences = [(prompt,) * 20 + (sample,) * 3 for prompt in range(3) for sample in range(10, 18)]
    assert [len(packed.tokens) for packed in pack(sequences, 100, [20] * 24)] == [44, 44, 44]


def test_an_adapter_that_peft_made_for_some_layers_is_read(model, tmp_path):
    config = LoraConfig(
        r=3, lora_alpha=5, target_modules=["q_proj"], use_rslora=True, init_lora_weights=False
    )
    peft = get_peft_model(AutoModelForCausalLM.from_pretrained(model.removeprefix("local/")), config)
    peft.save_pretrained(tmp_path)
    engine = engine_for(model)
    (ours,) = engine.logprobs(engine.adapter_at(tmp_path), [Example((1, 2), (3,))])
    assert_same(ours[0], peft(torch.tensor([[1, 2]])).logits[0, -1].log_softmax(-1)[3].detach())


def test_an_adapter_of_another_model_is_refused(make_model, model, tmp_path):
    other = engine_for(make_model("gemma"))
    other.adapters.save(random_adapter(other, 1), tmp_path)
    with pytest.raises(InputError, match="is not a plain LoRA adapter of"):
        engine_for(model).adapter_at(tmp_path)


@pytest.mark.parametrize("tuned", [True, False])
def test_a_long_sequence_does_not_change_the_rotary_embedding_of_a_short_one(make_model, tuned, tmp_path):
    folder = shutil.copytree(make_model("phi3").removeprefix("local/"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"original_max_position_embeddings": 32}
    config["rope_parameters"] |= {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [9.0] * 4,
    }
    (folder / "config.json").write_text(json.dumps(config))
    engine, rng = engine_for(f"local/{folder}"), random.Random(0)
    assert engine.paths.is_tuned and engine.paths.longest == 32
    engine.paths.is_tuned = tuned
    requests = [Request(tokens(rng, length), 6, seed=length) for length in (12, 40, 25, 30)]
    drawn = sample(engine, requests)
    assert [own.ids for own in drawn] == [sample(engine, [request])[0].ids for request in requests]
    examples = [Example(request.prompt, own.ids) for request, own in zip(requests, drawn, strict=True)]
    together = torch.cat(engine.logprobs(None, examples))
    assert_same(together, torch.cat([engine.logprobs(None, [example])[0] for example in examples]))
    assert_same(together, torch.tensor([logprob for own in drawn for logprob in own.logprobs]))


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 2}
EXPERTS["shared_expert_intermediate_size"] = 8
ON_THE_PLAIN_PATH = {
    **{name: {} for name in ("qwen3_5", "qwen3_vl", "gpt_neox", "gemma4_text", "mamba")},
    "qwen3_5_moe_text": SEEING["qwen3_5"][0] | EXPERTS,
    "qwen3_next": SEEING["qwen3_5"][0] | EXPERTS,
    "qwen2_moe": EXPERTS,
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "phimoe": {"num_key_value_heads": 2, "num_local_experts": 4},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 8},
}


def test_a_row_that_has_ended_does_not_run_past_the_models_last_position(make_model):
    engine = engine_for(make_model("gpt_bigcode", max_position_embeddings=32))
    requests = [Request((1,) * 28, 3), Request((2,) * 4, 20)]
    assert sample(engine, requests) == [sample(engine, [request])[0] for request in requests]


@pytest.mark.parametrize("architecture", ON_THE_PLAIN_PATH)
def test_the_plain_path_shares_what_it_can_and_draws_what_each_row_would_alone(
    architecture, tmp_path, monkeypatch
):
    model = save_tiny_model(tmp_path, architecture, **ON_THE_PLAIN_PATH[architecture])
    engine, rng, shapes = engine_for(model), random.Random(0), []
    monkeypatch.setattr(engine.paths, "is_tuned", False)
    asked = [
        (tokens(rng, 20), random_adapter(engine, 1)),
        (tokens(rng, 9), random_adapter(engine, 2, rank=2)),
    ]
    asked.append((asked[0][0], None))
    requests = [Request(prompt, 5, 1.0, seed, adapter) for prompt, adapter in asked for seed in range(3)]
    sample(engine, requests[2:4])
    embedding = engine.paths.plain._model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape)):
        together = sample(engine, requests)
    assert (shapes == [(3, 19), *[(9, 1)] * 5]) != (architecture in ("mamba", "phimoe", "recurrent_gemma"))
    alone = [sample(engine, [request])[0] for request in requests]
    assert [own.ids for own in together] == [own.ids for own in alone]
    assert_same(*(torch.tensor([lp for own in way for lp in own.logprobs]) for way in (together, alone)))


def flash_attention(query, key, value, query_starts, key_starts, *longest, scale, window_size_left, **_):
    """What the kernel computes, for a machine that does not have it."""
    parts = []
    for (start, end), (first, last) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        assert end - start <= longest[0] and last - first <= longest[1]
        back = torch.arange(last - first)[start - end :, None] - torch.arange(last - first)
        seen = (back >= 0) & ((back <= window_size_left) | (window_size_left < 0))
        sides = (one.transpose(0, 1) for one in (query[start:end], key[first:last], value[first:last]))
        parts.append(sdpa(*sides, seen.to(query.device), scale=scale, enable_gqa=True).transpose(0, 1))
    return (torch.cat(parts),)


def test_a_pack_that_is_given_to_flash_attention_has_the_same_gradient(make_model, monkeypatch):
    engine, kernel = engine_for(make_model("gemma3_text")), Mock(wraps=flash_attention)
    adapter = random_adapter(engine, 1)
    expected = gradient(engine, adapter, mixed_examples())
    monkeypatch.setattr(engine.paths.tuned, "has_flash", True)
    monkeypatch.setattr(flash, "can_take", lambda _: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    assert_same(gradient(engine, adapter, mixed_examples()), expected)
    assert kernel.call_count == 2


@pytest.mark.parametrize("architecture", TUNED if torch.cuda.is_available() else ["qwen3", "gemma3_text"])
def test_in_bfloat16_the_tuned_path_rounds_about_as_much_as_the_plain_one(
    make_model, architecture, monkeypatch
):
    def engine_in(dtype):
        monkeypatch.setenv("MAPL_FLOW_DTYPE", dtype)
        return Engine(chat_format(make_model(architecture, dtype="bfloat16")))

    def errors(examples):
        found = torch.cat(half.logprobs(adapter, examples)), gradient(half, adapter, examples)
        return torch.stack([(own - right).abs().mean() for own, right in zip(found, expected, strict=True)])

    half, whole = engine_in("bfloat16"), engine_in("float32")
    adapter, prompts = random_adapter(whole, 1), [example.prompt for example in mixed_examples()]
    drawn = sample(half, [Request(prompt, 30, 1.0, i, adapter) for i, prompt in enumerate(prompts)])
    examples = [Example(prompt, own.ids) for prompt, own in zip(prompts, drawn, strict=True)]
    expected = torch.cat(whole.logprobs(adapter, examples)), gradient(whole, adapter, examples)
    sampled, tuned = expected[0].new_tensor([lp for own in drawn for lp in own.logprobs]), errors(examples)
    assert half.paths.is_tuned and not (half.paths.captures is not None and half.paths.captures.broken)
    half.paths.is_tuned = False
    plain = errors(examples)
    assert (tuned < 2 * plain).all() and (sampled - expected[0]).abs().mean() < 2 * plain[0]


def test_a_token_is_found_by_its_share_of_the_whole_vocabulary_and_never_has_no_chance():
    generator = torch.Generator().manual_seed(0)
    weights = torch.rand(500, 1280, generator=generator)
    weights *= torch.rand(500, 1280, generator=generator) < 0.01
    weights[:, 300] = 1
    shares = torch.cat([torch.tensor([[2.0**-24], [1.0]]), 1 - torch.rand(498, 1, generator=generator)])
    sums = weights.double().cumsum(dim=1)
    assert torch.equal(_at_share(weights, shares), torch.searchsorted(sums, shares * sums[:, -1:]))


def test_the_command_for_a_gpu_passes_with_only_torch_transformers_and_peft():
    script, lacking = (
        Path(__file__).parents[2] / "benchmarks" / "gpu.py",
        ("lazy_loader", "langgraph", "pydantic"),
    )
    sizes = "--shape tiny --prompts 2 --prompt-tokens 20 --new-tokens 6 --waves 2 --repeats 1"
    code = f"import runpy, sys; sys.modules |= dict.fromkeys({lacking}); "
    code += f"runpy.run_path({str(script)!r}, None, '__main__')"
    ended = subprocess.run([sys.executable, "-c", code, *sizes.split()], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert re.search(r"\| 2 \|.*\| generate \| sampling \|.*\| TRL \| total \|", ended.stdout, re.DOTALL)


@pytest.mark.parametrize(("cuda", "mps", "expected"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_the_best_device_is_picked(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert pick_device().type == expected


@pytest.mark.parametrize(
    ("name", "flag", "native"),
    [
        ("AMD EPYC", "avx512_bf16", True),
        ("AMD EPYC", "avx2", False),
        ("Intel Xeon", "amx_bf16", True),
        ("Intel Xeon", "avx512_bf16", False),
        ("Neoverse V1", "bf16", True),
    ],
)
def test_a_cpu_uses_bfloat16_only_if_it_is_faster_and_loses_nothing(name, flag, native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, flag: True})
    cpu = torch.device("cpu")
    assert pick_dtype(cpu, torch.bfloat16) == (torch.bfloat16 if native else torch.float32)
    assert pick_dtype(cpu, torch.float32) == torch.float32


def test_samples_that_are_alike_so_far_are_decoded_once(make_model, monkeypatch):
    engine = engine_for(make_model(letters="ab"))
    requests = [
        Request(prompt, 6, 1.0, seed, adapter)
        for prompt in ((0, 1, 1), (1, 0))
        for adapter in (None, random_adapter(engine, 1))
        for seed in range(8)
    ]
    decoded, forward = [], engine.paths.tuned.forward

    def counted(tokens, positions, layout):
        decoded.append(len(tokens) * isinstance(layout, StepLayout))
        return forward(tokens, positions, layout)

    monkeypatch.setattr(engine.paths.tuned, "forward", counted)
    tuned = sample(engine, requests)
    starts = [
        (r.prompt, r.adapter, c.ids[:n])
        for r, c in zip(requests, tuned, strict=True)
        for n in range(1, len(c.ids))
    ]
    assert 4 * 5 < sum(decoded) == len(set(starts)) < len(starts)

    monkeypatch.setattr(engine.paths, "is_tuned", False)
    plain = sample(engine, requests)
    assert [c.ids for c in tuned] == [c.ids for c in plain]
    assert_same(*(torch.tensor([lp for c in path for lp in c.logprobs]) for path in (tuned, plain)))


@pytest.mark.parametrize("tuned", [True, False])
def test_running_out_of_memory_halves_the_batch_and_changes_no_token_or_gradient(make_model, tuned, caplog):
    engine = Engine(chat_format(make_model()))
    engine.paths.is_tuned = tuned
    requests = [Request((i + 1, i + 2, i + 3), 6, seed=i) for i in range(8)]
    examples = [Example(tuple(range(i, i + 9)), (1, 2, 3)) for i in range(8)]

    def work():
        adapter, heard = engine.call(lambda: engine.adapters.new_adapter(2, 4, 0).copy(trainable=True)), []
        for _ in range(2):
            engine.backward(adapter, examples, lambda i, logprobs: logprobs.sum(), 40)
        listened = [replace(requests[0], on_token=lambda ids: heard.append(len(ids))), *requests[1:]]
        ids = [future.result().ids for future in engine.submit(listened)]
        return ids, heard, torch.cat([parameter.grad.flatten() for parameter in adapter.parameters()])

    def fail_midway(_, inputs, output):
        """In the second update, and after a few tokens."""
        passes[output.requires_grad] += 1
        if passes[output.requires_grad] == (5 if output.requires_grad else 4):
            raise torch.OutOfMemoryError("out of memory")

    expected, passes = work(), Counter()
    engine.paths.tuned._decoder.norm.register_forward_hook(fail_midway)
    ids, heard, gradient = work()
    assert (ids, heard) == expected[:2] and torch.allclose(gradient, expected[2], atol=1e-4, rtol=1e-3)
    assert "at most 20 tokens" in caplog.text and "at most 4 sequences" in caplog.text


def test_a_models_own_code_runs_only_if_that_model_is_trusted_by_name(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}')
    code = "import transformers as t\nopen('ran', 'w')\nclass Own(t.PreTrainedConfig): model_type = 'own'"
    (tmp_path / "own.py").write_text(code)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setenv("MAPL_FLOW_TRUST_REMOTE_CODE", "another/model")
    with pytest.raises(InputError, match=r"needs code of its own.*MAPL_FLOW_TRUST_REMOTE_CODE="):
        from_pretrained("AutoConfig", str(tmp_path))
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("MAPL_FLOW_TRUST_REMOTE_CODE", f"another/model, local/{tmp_path}")
    assert from_pretrained("AutoConfig", str(tmp_path)).model_type == "own" and (tmp_path / "ran").exists()


def test_pickled_weights_are_never_loaded(model, tmp_path):
    folder = shutil.copytree(model.removeprefix("local/"), tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        engine_for(f"local/{folder}")
    torch.save({}, tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
    with pytest.raises(InputError, match=r"adapter_model\.safetensors"):
        engine_for(model).adapter_at(tmp_path)


@pytest.mark.parametrize(
    ("device", "spare", "tokens"), [("cuda", 76e9, 8192), ("cuda", 20e9, 4096), ("cpu", 500e9, 1024)]
)
def test_a_micro_batch_is_larger_only_on_a_gpu_with_room_for_it(device, spare, tokens):
    qwen = Shape(28, 2048, 6144, 16, 8, 128, 151_936, tied=True)
    assert packed_budget(device, qwen.activation_bytes(2), spare) == tokens
