"""What only a real NVIDIA GPU can show: its graphs, its kernels, and running out of its memory."""

import asyncio
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from engines import gradient, random_adapter, sample, tokens
from mapl_flow import Agent, Task, train
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.decoding.capturing import Captures, can_capture
from mapl_flow.models.engine.dispatcher import Dispatcher
from mapl_flow.models.engine.requests import Example, Request
from mapl_flow.models.engine.worker import Engine
from mapl_graphs import sequential
from tiny_models import ARCHITECTURES, TUNED
from toy_task import Steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA_VISIBLE_DEVICES names no GPU.")
WITH_EXPERTS = [name for name, settings in ARCHITECTURES.items() if "num_experts_per_tok" in settings]


@pytest.fixture
def load(make_model, monkeypatch, caplog):
    """Every guard that gives something up warns, so none may."""

    def engine_of(architecture, dtype, **settings):
        monkeypatch.setenv("MAPL_FLOW_ENGINE", "captured")
        monkeypatch.setenv("MAPL_FLOW_DTYPE", dtype)
        return Engine(chat_format(make_model(architecture, dtype="bfloat16", **settings)))

    yield engine_of
    ours = [one for one in caplog.get_records("call") if one.name.startswith("mapl_flow")]
    assert not [one.message for one in ours if one.levelno >= logging.WARNING]


def wave(engine, seed, prompts=3, longest=300):
    """New adapters, prompts that share a start, and answers that end at different steps."""
    rng = random.Random(seed)
    system, adapters = tokens(rng, 20), [random_adapter(engine, seed + i) for i in range(2)]
    return [
        Request(prompt, rng.randrange(8, 40), 1.0, rng.randrange(2**32), adapter)
        for adapter in adapters
        for prompt in [system + tokens(rng, rng.randrange(1, longest)) for _ in range(prompts)]
        for _ in range(4)
    ]


def scores_and_gradient(engine, adapter, examples, *, tuned):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.paths, "is_tuned", tuned)
        return torch.cat(engine.logprobs(adapter, examples)), gradient(engine, adapter, examples)


def assert_rounds_like_the_plain_path(engine, exact, requests, drawn):
    """`exact` has the same weights in float32."""
    adapter = requests[-1].adapter
    own = [(request, one) for request, one in zip(requests, drawn, strict=True) if request.adapter is adapter]
    examples = [Example(request.prompt, one.ids) for request, one in own]
    right = scores_and_gradient(exact, adapter, examples, tuned=False)
    plain, tuned = (scores_and_gradient(engine, adapter, examples, tuned=one) for one in (False, True))
    sampled = right[0].new_tensor([logprob for _, one in own for logprob in one.logprobs])
    for found, part in ((sampled, 0), (tuned[0], 0), (tuned[1], 1)):
        usual = (plain[part] - right[part]).abs().mean()
        assert (found - right[part]).abs().mean() < 2 * usual + 1e-4 * right[part].abs().mean()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("architecture", TUNED)
def test_each_family_replays_its_graphs_with_new_adapters(load, architecture, dtype):
    # A rounding can choose another expert, which changes a gradient by far more. So here all four answer.
    settings = {"num_experts_per_tok": 4} if architecture in WITH_EXPERTS else {}
    engine, exact = (load(architecture, one, **settings) for one in (dtype, "float32"))
    for seed in range(3):
        requests = wave(engine, seed)
        drawn = sample(engine, requests)
        captures = engine.paths.captures
        assert captures._steps if can_capture(engine.paths.plain._model) else captures is None
        assert_rounds_like_the_plain_path(engine, exact, requests, drawn)


@pytest.mark.parametrize("architecture", WITH_EXPERTS)
def test_a_replay_chooses_each_tokens_experts_anew(load, architecture):
    engine, exact = load(architecture, "bfloat16"), load(architecture, "float32")
    requests = wave(engine, 0)[-12:]
    drawn = sample(engine, requests)
    examples = [Example(request.prompt, one.ids) for request, one in zip(requests, drawn, strict=True)]
    right, plain = (
        scores_and_gradient(one, requests[0].adapter, examples, tuned=False)[0] for one in (exact, engine)
    )
    sampled = right.new_tensor([logprob for one in drawn for logprob in one.logprobs])
    assert (sampled - right).abs().median() < 2 * (plain - right).abs().median()


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("head", [20, 64, 80, 96, 128, 256, 512])
def test_heads_of_every_size_in_use(load, architecture, head):
    engine, exact = (load(architecture, dtype, head_dim=head) for dtype in ("bfloat16", "float32"))
    requests = wave(engine, 0, prompts=2, longest=1500)
    assert_rounds_like_the_plain_path(engine, exact, requests, sample(engine, requests))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("rows", [1, 24])
def test_a_four_bit_model_is_captured(load, architecture, rows):
    """bitsandbytes has a kernel of its own for one row."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    engine = load(architecture, "4bit", **shape)
    for seed in range(3):
        requests = wave(engine, seed)[-rows:]
        drawn = sample(engine, requests)
        assert engine.paths.captures._steps
        examples = [Example(requests[-1].prompt, drawn[-1].ids)]
        right, _ = scores_and_gradient(engine, requests[-1].adapter, examples, tuned=False)
        other, _ = scores_and_gradient(engine, random_adapter(engine, 99), examples, tuned=False)
        error = (right.new_tensor(drawn[-1].logprobs) - right).abs().mean()
        assert error < 0.2 * (other - right).abs().mean()


def test_models_capture_while_others_sample_and_learn(load):
    names = ["llama", "qwen3", "gemma2"]
    engines = {name: (load(name, "bfloat16"), load(name, "float32")) for name in names}

    def work(name):
        engine, exact = engines[name]
        for seed in range(12):
            requests = wave(engine, seed, prompts=1 + seed % 5, longest=100 * (1 + seed))
            assert_rounds_like_the_plain_path(engine, exact, requests, sample(engine, requests))
            engine.call(engine.paths.free)

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, names))


def test_a_jobs_own_code_can_wait_for_the_gpu_and_draw_numbers_on_it(make_model):
    engine, loop = Engine(chat_format(make_model("qwen3"))), Dispatcher()

    def work():
        torch.rand(8, device="cuda")
        torch.cuda.synchronize()

    async def two_branches():
        call = loop.create_task(loop.sample(0, "a", engine, Request((1,), 1500, allowed=lambda _: (1, 2))))
        while not call.done():
            await asyncio.to_thread(work)
            await asyncio.sleep(0.002)
            work()

    with closing(loop):
        loop.run_until_complete(two_branches())
    assert len(engine.paths.captures._steps) > 2


def test_a_capture_that_ran_out_of_memory_is_made_later(load, monkeypatch):
    engine, sizes = load("qwen3", "bfloat16"), [2**42]
    forward = engine.paths.tuned.forward

    def greedy_once(*given):
        if torch.cuda.is_current_stream_capturing() and sizes:
            torch.empty(sizes.pop(), device="cuda")
        return forward(*given)

    engine.call(engine.paths.free)
    monkeypatch.setattr(engine.paths.tuned, "forward", greedy_once)
    requests = wave(engine, 0)
    assert_rounds_like_the_plain_path(engine, load("qwen3", "float32"), requests, sample(engine, requests))
    assert engine.paths.captures._steps and not sizes


def test_graphs_that_are_dropped_give_their_memory_back(load):
    engine, held = load("qwen3", "bfloat16"), []
    for _ in range(6):
        sample(engine, wave(engine, 0))
        engine.call(engine.paths.free)
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[1]


def test_sampling_and_learning_go_on_when_memory_runs_out(load, caplog):
    shape = {"head_dim": 128, "num_hidden_layers": 8}
    engine, exact = (load("qwen3", dtype, **shape) for dtype in ("bfloat16", "float32"))
    requests = wave(engine, 0, prompts=40, longest=1500)
    torch.cuda.empty_cache()
    most = torch.cuda.memory_reserved() + 500e6
    torch.cuda.set_per_process_memory_fraction(most / torch.cuda.mem_get_info()[1])
    try:
        drawn = sample(engine, requests)
        examples = [Example(request.prompt, one.ids) for request, one in zip(requests, drawn, strict=True)]
        short = gradient(engine, requests[-1].adapter, examples, 100_000)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    said = " ".join(caplog.messages)
    assert "sequences" in said and "tokens" in said and "captured" not in said and "plain" not in said
    caplog.clear()
    assert torch.cosine_similarity(short, gradient(engine, requests[-1].adapter, examples), dim=0) > 0.99
    assert_rounds_like_the_plain_path(engine, exact, requests, drawn)


def test_a_training_is_captured_with_no_setting_and_learns_what_the_plain_path_does(make_model, monkeypatch):
    def trained():
        model = make_model.__wrapped__(letters="abcdefgh")
        agents = [Agent(name, model, max_tokens=12) for name in "xy"]
        team = sequential(agents, reward=lambda task, run: "".join(run.outputs.values()).count("a") / 24)
        steps, tasks = Steps(), [Task("bc" * i) for i in range(1, 9)]
        settings = {"steps": 20, "batch_size": 4, "samples": 8, "learning_rate": 0.01}
        train("magrpo", team, tasks=tasks, hooks=[steps], **settings)
        return steps.metrics[0]["reward"], steps.metrics[-1]["reward"], engine_for(model).paths

    record, graphs = Captures.record, []
    monkeypatch.setattr(Captures, "record", lambda *given: graphs.append(1) or record(*given))
    before, after, paths = trained()
    assert graphs and paths.is_tuned and not paths.captures.broken
    monkeypatch.setenv("MAPL_FLOW_ENGINE", "plain")
    _, plain, _ = trained()
    assert after > before + 0.3 and after == pytest.approx(plain, abs=0.2)
