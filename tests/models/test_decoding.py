"""The batch that rows join and leave, the reuse of prompts, and the guards of the GPU's path."""

import asyncio
import random
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock
from weakref import WeakSet

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from apps import chain
from engines import assert_same, gradient, mixed_examples, random_adapter, sample, tokens
from mapl_flow import Agent, InputError, MaplFlowError, Task, Team
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.engine import chat_format, dispatcher, engine_for
from mapl_flow.models.engine.decoding.batch import Decoding
from mapl_flow.models.engine.decoding.capturing import Captures
from mapl_flow.models.engine.decoding.draws import Row
from mapl_flow.models.engine.decoding.lanes import LaneCache, StepLayout
from mapl_flow.models.engine.decoding.prefix_cache import BLOCK, PrefixCache
from mapl_flow.models.engine.requests import Example, Request
from mapl_flow.models.engine.scoring.attention import TreeLayout
from mapl_flow.models.engine.worker import Engine
from mapl_graphs import discussion, sequential
from outages import until


def assert_as_on_the_plain_path(engine, requests, found):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.paths, "is_tuned", False)
        plain = sample(engine, requests)
    assert [own.ids for own in found] == [own.ids for own in plain]
    assert_same(*(torch.tensor([lp for own in path for lp in own.logprobs]) for path in (found, plain)))


def forward_passes(engine, monkeypatch, layout_kind):
    """A list that gets the number of tokens of each pass."""
    sizes, forward = [], engine.paths.tuned.forward

    def counted(ids, positions, layout):
        sizes.extend([ids.numel()] * isinstance(layout, layout_kind))
        return forward(ids, positions, layout)

    monkeypatch.setattr(engine.paths.tuned, "forward", counted)
    return sizes


def arriving_at_random(engine, seed):
    """Requests that share starts, and join a batch of a few lanes at random steps. Some are cancelled."""
    # A future is done before the engine's thread has let go of the model.
    engine.call(lambda: None)
    rng, decoding = random.Random(seed), Decoding(engine.paths.tuned, engine.paths.captures)
    adapters = [None, random_adapter(engine, 1), random_adapter(engine, 2, rank=2)]
    decoding._most_columns, prompts, rows = 500, [tokens(rng, 40)], []
    with torch.no_grad():
        while len(rows) < 40 or decoding.busy:
            if len(rows) < 40 and rng.random() < 0.4:
                prompts.append(
                    rng.choice(prompts)[: rng.randrange(10, 70)] + tokens(rng, rng.choice([0, 1, 20]))
                )
                adapter = rng.choice(adapters)
                new = [
                    Row(Request(prompts[-1], rng.randrange(1, 14), 0.8, rng.randrange(2**32), adapter))
                    for _ in range(rng.choice([1, 1, 3, 9]))
                ]
                decoding.add(new, 100)
                rows += new
            if rows and rng.random() < 0.1:
                rng.choice(rows).future.cancel()
            decoding.step(100)
    kept = [row for row in rows if not row.future.cancelled()]
    return [row.request for row in kept], [row.future.result(0) for row in kept]


@pytest.mark.parametrize(
    "architecture", ["llama", "mistral", "gemma2", "gemma4_text", "gpt_oss", "phi3", "qwen3_moe"]
)
def test_rows_that_join_at_any_step_draw_what_they_would_alone(make_model, architecture):
    engine = engine_for(make_model(architecture))
    assert_as_on_the_plain_path(engine, *arriving_at_random(engine, architecture))


def test_a_short_request_that_comes_during_a_long_one_ends_first(model):
    engine, later = engine_for(model), Future()

    def ask_midway(ids):
        if len(ids) == 3:
            later.set_result(engine.submit([Request((4, 5), 2)])[0])
        if len(ids) == 10:
            ended.append(later.result().done())

    ended = []
    sample(engine, [Request((1, 2), 12, on_token=ask_midway, allowed=lambda _: (7, 8))])
    assert ended == [True]


def test_a_later_prompt_computes_only_what_is_new_to_its_own_adapter(model, monkeypatch):
    engine, rng = engine_for(model), random.Random(0)
    first, other, start = random_adapter(engine, 1), random_adapter(engine, 2), tokens(rng, 4 * BLOCK)
    computed = forward_passes(engine, monkeypatch, TreeLayout)
    requests = [
        Request(start + tokens(rng, 5), 4, adapter=first),
        Request(start + tokens(rng, 7), 4, adapter=first),
        Request(start, 4, adapter=first),
        Request(start, 4, adapter=other),
    ]
    found = [sample(engine, [request])[0] for request in requests]
    assert computed == [4 * BLOCK + 5, 7, 1, 4 * BLOCK]
    assert_as_on_the_plain_path(engine, requests, found)


def test_no_prompt_is_reused_from_before_an_update(model):
    engine = engine_for(model)
    request = Request(tokens(random.Random(0), 50), 8, adapter=random_adapter(engine, 1))
    before = sample(engine, [request])
    engine.call(lambda: [own.detach().mul_(2) for own in request.adapter.parameters()])
    after = sample(engine, [request])
    assert before != after
    assert_as_on_the_plain_path(engine, [request], after)


def test_the_prompts_that_are_kept_are_the_latest_and_fit_the_budget():
    cache, tensor = PrefixCache(5 * BLOCK * 8, torch.float32), torch.zeros(2, 1, 1, 9 * BLOCK, 1)
    old, new, long = (1,) * 3 * BLOCK, (2,) * 3 * BLOCK, (3,) * 9 * BLOCK
    cache.add(None, old, tensor)
    cache.add(None, new, tensor)
    assert [len(cache.find(None, prompt)) for prompt in (old, new)] == [2, 3]
    cache.add(None, long, tensor)
    assert [len(cache.find(None, prompt)) for prompt in (old, new, long)] == [0, 0, 5]


def test_a_long_prompt_gets_no_mask_even_if_its_start_is_known(model, monkeypatch):
    engine, rng, masks = engine_for(model), random.Random(0), []
    start, plan = tokens(rng, 40), TreeLayout._plan
    monkeypatch.setattr(TreeLayout, "_plan", lambda *given: masks.extend(plan(*given)) or plan(*given))
    prompt = start + tokens(rng, 1500)
    for request in (Request(start, 2), Request(prompt, 2)):
        sample(engine, [request])
    gradient(engine, random_adapter(engine, 1), [Example(prompt, tokens(rng, 9)) for _ in range(4)])
    assert 0 < sum(mask.numel() for *_, mask in masks if mask is not None) < 50 * len(prompt)


def test_caches_together_stay_within_the_budget_while_one_replaces_another(model, monkeypatch):
    alive, most, make = weakref.WeakSet(), [], LaneCache.__init__

    def counted(cache, *given):
        make(cache, *given)
        alive.add(cache)
        most.append(sum(one.lanes * one.columns for one in alive))

    monkeypatch.setattr(LaneCache, "__init__", counted)
    decoding, rng = Decoding(engine_for(model).paths.tuned), random.Random(0)
    decoding._most_columns = 1000
    decoding.add([Row(Request(tokens(rng, 8 * i), rng.randrange(2, 9))) for i in range(1, 25)], 100)
    with torch.no_grad():
        while decoding.busy:
            decoding.step(100)
    assert len(most) > 2 and max(most) <= 1200


def test_a_row_that_diverges_fails_alone_and_leaves_nothing_behind(model):
    engine = Engine(chat_format(model))
    engine.paths.tuned._decoder.embed_tokens.weight[9] = torch.nan
    healthy = [
        Request((1, 2), 30, seed=1, allowed=lambda _: (1, 2)),
        Request((3,), 4, allowed=lambda _: (1, 2)),
    ]
    later = []

    def ask_midway(ids):
        if len(ids) == 5:
            later.extend(engine.submit(healthy[1:]))

    broken = [Request((4,) * 20, 4, allowed=lambda _: (9,)), Request((4, 5), 4, temperature=1e-40)]
    first, *failed = engine.submit([replace(healthy[0], on_token=ask_midway), *broken])
    assert all("not finite" in str(future.exception()) for future in failed)
    assert_as_on_the_plain_path(engine, healthy, [first.result(), later[0].result()])


def test_a_call_that_is_cancelled_in_a_job_stops_being_decoded(model):
    loop, engine, heard = dispatcher.Dispatcher(), engine_for(model), []

    def cancel_midway(ids):
        heard.append(len(ids))
        if len(ids) == 3:
            loop.call_soon_threadsafe(calls[0].cancel)
            time.sleep(0.2)

    async def both():
        long = Request((1,), 1000, on_token=cancel_midway, allowed=lambda _: (1, 2))
        calls.append(loop.create_task(loop.sample(0, "a", engine, long)))
        await asyncio.wait(calls)
        await loop.sample(0, "b", engine, Request((1,), 2))

    calls, loop.live_runs = [], 1
    loop.run_until_complete(both())
    loop.close()
    assert 3 <= len(heard) < 500


def test_a_forked_process_is_told_that_it_cannot_use_its_parents_model(model, monkeypatch):
    engine = engine_for(model)
    monkeypatch.setattr(engine, "_process", -1)
    with pytest.raises(MaplFlowError, match="before this process was forked"):
        engine.call(print)
    with closing(dispatcher.Dispatcher()) as loop, pytest.raises(MaplFlowError, match="was forked"):
        loop.run_until_complete(asyncio.wait_for(loop.sample(0, "a", engine, Request((1,), 2)), 60))


def talkers(make_model):
    """They stop by themselves, after anything from 1 to 60 tokens."""
    model = make_model(letters="abcdefgh")
    return [Agent(name, model, max_tokens=60, temperature=30.0) for name in "xy"], engine_for(model)


def test_a_job_fills_the_batch_as_runs_go_on_and_its_seed_fixes_every_batch(make_model, store, monkeypatch):
    agents, engine = talkers(make_model)
    team = discussion(agents, rounds=2, reward=lambda task, run: time.sleep(random.random() / 100) or 1)
    steps, tasks = forward_passes(engine, monkeypatch, StepLayout), [Task("a" * i) for i in range(1, 25)]

    def job():
        steps.clear()
        return [run.output for run in Rollouts(team, tasks, store, "eval", seed=1, concurrency=8)], list(
            steps
        )

    first = job()
    assert job() == first
    monkeypatch.setattr(dispatcher, "_SHARE_TO_GO_ON", 1)
    in_waves = job()
    assert in_waves[0] == first[0] and len(first[1]) < 0.85 * len(in_waves[1])


def test_the_engine_does_not_stop_early_for_a_team_that_waits_on_an_api(
    make_model, store, provider, monkeypatch
):
    (local, _), _ = talkers(make_model)
    shares, advance = [], dispatcher._Stream.advance
    monkeypatch.setattr(
        dispatcher._Stream,
        "advance",
        lambda own, wave, share: shares.append(share) or advance(own, wave, share),
    )
    team, tasks = sequential([local, provider.agent("remote")]), [Task("a" * i) for i in range(1, 25)]
    assert {run.status for run in Rollouts(team, tasks, store, "eval", seed=1, concurrency=8)} == {"ok"}
    assert set(shares) == {1}


class Tape(TorchDispatchMode):
    """Does on a CPU what a CUDA graph does: it repeats the kernels on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, types, given=(), named=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags)
        masked = any(getattr(one, "dtype", None) == torch.bool for one in tree_leaves(given))
        if (waits and (masked or "index" not in str(kernel))) or "lift_fresh" in str(kernel):
            raise RuntimeError(f"{kernel} needs the host, and cannot be captured")
        self.kernels.append((kernel, given, named or {}, kernel(*given, **named or {})))
        return self.kernels[-1][-1]

    def replay(self):
        for kernel, given, named, output in self.kernels:
            for old, new in zip(tree_leaves(output), tree_leaves(kernel(*given, **named)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Taping(Captures):
    replays = records = 0

    def record(self, work):
        with Tape() as tape:
            output = work()
        self.records += 1

        def replay():
            self.replays += 1
            tape.replay()

        return replay, output


def taping(engine, monkeypatch, *, always=True):
    monkeypatch.setattr(engine.paths, "captures", Taping(engine.device))
    monkeypatch.setattr(engine.paths, "always_captures", always)
    monkeypatch.setattr(engine, "_shared", engine.new_sampler())
    monkeypatch.setattr("mapl_flow.models.engine.decoding.batch._CAPTURED_COLUMNS", 32)
    # Earlier tests and the test runner have threads of their own.
    earlier, find = dispatcher._apps_threads(), dispatcher._apps_threads
    monkeypatch.setattr(dispatcher, "_apps_threads", lambda: find() - earlier)
    return engine.paths.captures


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gemma4_text"])
def test_a_step_can_be_captured_and_its_replays_draw_the_same(make_model, architecture, monkeypatch):
    engine = engine_for(make_model(architecture))
    captures = taping(engine, monkeypatch)
    monkeypatch.setattr("mapl_flow.models.engine.decoding.capturing._REPEATS", 1)
    drawn = arriving_at_random(engine, 1)
    assert captures and captures.replays > 20
    assert_as_on_the_plain_path(engine, *drawn)


def test_graphs_serve_later_steps_of_a_training_and_never_weights_that_they_did_not_read(model, monkeypatch):
    engine, rng, counts = engine_for(model), random.Random(0), []
    captures, first = taping(engine, monkeypatch), random_adapter(engine, 1)

    def wave(adapter):
        requests = [
            Request(tokens(rng, 9), 8, 1.0, i, adapter, allowed=lambda _: range(99)) for i in range(4)
        ]
        assert_as_on_the_plain_path(engine, requests, sample(engine, requests))
        counts.append(captures.records)

    wave(first)
    engine.call(lambda: [own.detach().mul_(2) for own in first.parameters()])
    wave(first)
    wave(random_adapter(engine, 2))
    assert counts == [1, 1, 1]
    for adapter in (None, engine.adapters.merged(first), None):
        wave(adapter)
    assert counts[3:] == [2, 3, 4]


def test_by_default_a_jobs_steps_are_captured_and_an_apps_are_not(make_model, store, monkeypatch):
    agents, engine = talkers(make_model)
    captures, team = taping(engine, monkeypatch, always=False), sequential(agents)
    team.invoke("abc")
    assert not captures.records and not engine.paths.keeps_a_cache
    assert {run.status for run in Rollouts(team, [Task("a"), Task("abc")], store, "eval", seed=1)} == {"ok"}
    assert captures.replays > captures.records > 0


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_beside_a_thread_of_the_apps_a_job_captures_only_on_request(
    is_asked_for, make_model, store, monkeypatch
):
    (agents, engine), stop = talkers(make_model), threading.Event()
    captures = taping(engine, monkeypatch, always=is_asked_for)
    threading.Thread(target=lambda: stop.wait(60), daemon=True).start()
    runs = list(Rollouts(sequential(agents), [Task("a"), Task("abc")], store, "eval", seed=1))
    stop.set()
    assert {run.status for run in runs} == {"ok"}
    assert bool(captures.records) is is_asked_for


def test_a_node_that_waits_for_its_own_pool_is_no_thread_of_the_apps(make_model, store, monkeypatch):
    agents, engine = talkers(make_model)
    captures = taping(engine, monkeypatch, always=False)
    graph = chain(("both", lambda _: {"output": str(agents[0].batch(["a", "abc"]))}))
    runs = list(Rollouts(Team(graph, name="t"), [Task("a")], store, "eval", 8, seed=1))
    assert {run.status for run in runs} == {"ok"} and captures.records


def test_a_thread_with_only_a_librarys_use_of_torch_is_the_apps():
    stop = threading.Event()
    (layer := torch.nn.Identity()).forward = stop.wait
    (thread := threading.Thread(target=layer, args=[60], daemon=True)).start()
    until(lambda: thread.ident in dispatcher._apps_threads())
    stop.set()


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_none_of_a_jobs_code_runs_during_a_capture(model, in_a_thread, monkeypatch):
    engine, loop, record, events = engine_for(model), dispatcher.Dispatcher(), Taping.record, []
    taping(engine, monkeypatch, always=False)
    monkeypatch.setattr(dispatcher, "_PATIENCE_SECONDS", 0.01)

    def slowly(own, work):
        events.append("capture")
        time.sleep(0.05)
        events.append("captured")
        return record(own, work)

    def work():
        events.append("work")
        time.sleep(0.01)
        events.append("worked")

    async def two_branches():
        request = Request((1,), 200, allowed=lambda _: (1, 2), on_token=lambda _: time.sleep(0.002))
        call = loop.create_task(loop.sample(0, "a", engine, request))
        while not call.done():
            await asyncio.to_thread(work) if in_a_thread else work()
            await asyncio.sleep(0.01)

    monkeypatch.setattr(Taping, "record", slowly)
    with closing(loop):
        loop.run_until_complete(two_branches())
    assert set(zip(events[::2], events[1::2], strict=True)) == {("capture", "captured"), ("work", "worked")}


def test_a_job_that_is_closed_midway_gives_its_cache_back(model, monkeypatch):
    engine, loop = engine_for(model), dispatcher.Dispatcher()
    captures = taping(engine, monkeypatch, always=False)
    monkeypatch.setattr("mapl_flow.models.engine.decoding.capturing.free_bytes", lambda _: 0)

    async def until_the_first_ends():
        requests = [Request((1,), length, allowed=lambda _: (1, 2)) for length in (9, 2000)]
        calls.extend(loop.create_task(loop.sample(i, "a", engine, one)) for i, one in enumerate(requests))
        await calls[0]
        assert captures.cache
        calls[1].cancel()

    calls = []
    with closing(loop):
        loop.run_until_complete(until_the_first_ends())
    assert not engine.call(lambda: engine.paths.keeps_a_cache)


def test_an_apps_call_takes_the_memory_that_a_job_kept(model, monkeypatch, caplog):
    engine, make = engine_for(model), LaneCache.__init__
    captures = taping(engine, monkeypatch, always=False)
    with closing(dispatcher.Dispatcher()) as loop:
        loop.run_until_complete(loop.sample(0, "a", engine, Request((1,), 9, allowed=lambda _: (1, 2))))

    def only_one(*given):
        if captures.cache:
            raise torch.OutOfMemoryError("out of memory")
        make(*given)

    monkeypatch.setattr(LaneCache, "__init__", only_one)
    assert captures.cache and sample(engine, [Request((1, 2), 4)]) and not caplog.text


@pytest.mark.parametrize("always", [False, True])
def test_a_lone_greedy_request_is_captured_only_on_request(model, always, monkeypatch):
    engine, requests = engine_for(model), [Request((1, 2), 9, 0.0, allowed=lambda _: range(99))]
    steps, _ = forward_passes(engine, monkeypatch, StepLayout), taping(engine, monkeypatch, always=always)
    assert_as_on_the_plain_path(engine, requests, sample(engine, requests))
    assert bool(steps) == always


@pytest.mark.parametrize("shortages", [1, 2])
def test_a_capture_that_lacks_memory_is_tried_once_more(model, shortages, monkeypatch):
    engine, record, left = engine_for(model), Taping.record, [torch.OutOfMemoryError()] * shortages

    def short(own, work):
        if left:
            raise left.pop()
        return record(own, work)

    captures = taping(engine, monkeypatch)
    monkeypatch.setattr(Taping, "record", short)
    assert_as_on_the_plain_path(engine, *arriving_at_random(engine, 2))
    assert bool(captures) == (captures.replays > 0) == (shortages == 1)


def test_a_cache_that_is_kept_for_later_is_given_up_before_a_batch_is_made_smaller(
    model, monkeypatch, caplog
):
    engine = engine_for(model)
    captures = taping(engine, monkeypatch)
    sample(engine, [Request((1, 2), 4)])

    def work(size):
        if captures.cache:
            raise torch.OutOfMemoryError("out of memory")
        return size

    assert engine.call(lambda: captures.cache and engine.paths.tokens.within(100, work)) == 100
    assert not caplog.text


def test_an_engines_graphs_are_dropped_together(model, monkeypatch):
    alive, seen, engine = WeakSet(), [], engine_for(model)

    class Graph(Tape):
        def capture_begin(self, *_, **__):
            seen.append(len(alive))
            alive.add(self)
            self.__enter__()

        def capture_end(self):
            self.__exit__(None, None, None)

        def pool(self): ...

    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    for name, fake in {"Stream": Mock(), "current_stream": Mock(), "CUDAGraph": Graph}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(engine.paths, "captures", Captures(engine.device))
    monkeypatch.setattr("mapl_flow.models.engine.decoding.capturing._MOST_GRAPHS", 2)
    arriving_at_random(engine, 1)
    assert seen.count(0) > 1 and max(seen) == 2
    assert all(later in (0, earlier + 1) for earlier, later in pairwise(seen))


@pytest.mark.parametrize("record", [Mock(side_effect=RuntimeError), lambda _, work: (lambda: None, work())])
def test_a_capture_that_fails_or_replays_wrongly_is_given_up(model, record, monkeypatch, caplog):
    engine = engine_for(model)
    captures = taping(engine, monkeypatch)
    monkeypatch.setattr(Taping, "record", record)
    drawn = arriving_at_random(engine, 2)
    assert not captures and caplog.text.count("could not be captured") == 1
    assert_as_on_the_plain_path(engine, *drawn)


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_a_device_on_which_the_paths_disagree_takes_the_plain_one(model, fault, monkeypatch):
    def attend(layout, rule, query, *_):
        if fault == "raises":
            raise RuntimeError("no kernel")
        return query

    engine = Engine(chat_format(model))
    engine.paths.is_proven = False
    if fault:
        monkeypatch.setattr(StepLayout, "attend", attend)
    engine.call(engine.paths.compare)
    assert engine.paths.is_tuned == (not fault)


def test_work_that_the_tuned_path_fails_at_midway_is_done_on_the_plain_one(model, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no kernel")

    engine, requests = Engine(chat_format(model)), [Request((1, 2, 3), 6, seed=seed) for seed in range(3)]
    adapter = random_adapter(engine, 1)
    expected = gradient(engine, adapter, mixed_examples())
    engine.paths.is_proven = False
    monkeypatch.setattr(StepLayout, "attend", fail)
    assert_as_on_the_plain_path(engine, requests, sample(engine, requests))
    engine.paths.is_tuned = True
    monkeypatch.setattr(TreeLayout, "attend", fail)
    assert_same(gradient(engine, adapter, mixed_examples()), expected)
    assert caplog.text.count("takes the plain path, as the tuned one failed") == 2


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "gpt_neox"])
def test_layers_are_computed_again_only_if_memory_is_short_and_give_the_same_gradient(
    make_model, architecture, monkeypatch
):
    engine, kept = engine_for(make_model(architecture)), []
    adapter = random_adapter(engine, 1)

    def measured():
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x)
        kept.clear()
        engine.call(hooks.__enter__)
        try:
            return gradient(engine, adapter, mixed_examples()), sum(kept)
        finally:
            engine.call(hooks.__exit__)

    whole = measured()
    monkeypatch.setattr("mapl_flow.models.engine.scoring.recomputing.free_bytes", lambda _: 1000)
    again = measured()
    assert torch.equal(again[0], whole[0]) and again[1] < whole[1] / 2


def test_a_four_bit_model_samples_and_learns_an_adapter_that_the_whole_model_loads(
    make_model, monkeypatch, tmp_path
):
    model = make_model("qwen3", hidden_size=64, intermediate_size=128, head_dim=16)
    whole = engine_for(model)
    monkeypatch.setenv("MAPL_FLOW_DTYPE", "4bit")
    engine = Engine(chat_format(model))
    adapter, examples = random_adapter(engine, 1), mixed_examples()
    requests = [Request((1, 2, 3), 6, seed=seed, adapter=adapter) for seed in range(3)]
    assert_as_on_the_plain_path(engine, requests, sample(engine, requests))

    engine.adapters.save(adapter, tmp_path)
    exact = gradient(whole, whole.adapter_at(tmp_path).copy(trainable=True), examples)
    assert 0.5 < torch.cosine_similarity(gradient(engine, adapter, examples), exact, dim=0) < 0.999
    with pytest.raises(InputError, match="is quantized"):
        engine.adapters.merged(None)
