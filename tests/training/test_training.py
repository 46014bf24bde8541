import asyncio
import copy
import math
import shutil
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from string import ascii_lowercase, ascii_uppercase
from typing import TypedDict

import pytest
import torch
from langchain_core.caches import InMemoryCache
from langgraph.graph import START, StateGraph
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from mapl_flow import Agent, Hooks, InputError, MaplFlowError, Store, Task, Team, evaluate, record, train
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.engine import chat_format, engine_for
from mapl_flow.models.engine.requests import Example
from mapl_graphs import parallel, sequential
from mapl_trainers import Episode, Learner, policy_step
from mapl_trainers.madpo import joint_dpo_loss
from mapl_trainers.magrpo import MAGRPO
from mapl_trainers.objectives import preferences
from provider import error
from tiny_models import published_template
from toy_task import TASKS, UNSEEN, Steps, StopAfter, cases, share, toy_team, weights

FAST = {"learning_rate": 0.02, "samples": 8, "progress": False}
LETTERS = "a3012bB:A"
DIGITS = ["".join(digits) for digits in product("0123", repeat=3)]
ALGORITHMS = ["magrpo", "madpo"]


def log_runs(team, store, tasks=TASKS, samples=8, origin="live"):
    return list(Rollouts(team, [Task(text) for text in tasks], store, origin, samples, seed=0))


def learners_of(team, budget=None):
    settings = MAGRPO(lora_rank=4, lora_alpha=8, learning_rate=0.01, micro_batch_tokens=budget)
    return {name: Learner(agent, settings) for name, agent in team.agents.items()}


def add_policy_gradient(learners, episodes):
    runs = [one.run for one in episodes]
    (update,) = policy_step(MAGRPO(cut_off_cost=0), learners, episodes, sampled=runs).updates
    return update()


def gradient(learners):
    return torch.cat(
        [p.grad.flatten() for learner in learners.values() for p in learner.adapter.parameters()]
    )


def test_magrpo_teaches_each_agent_its_own_part(store, make_model):
    team = toy_team(make_model(letters=LETTERS), sequential, max_tokens=3)
    version = train("magrpo", team, tasks=DIGITS[:4], store=store, steps=8, samples=8, learning_rate=0.01)
    result = evaluate(team, DIGITS[-24:], version=version, against="base", samples=2, store=store)
    for agent, letters in (("low", ascii_lowercase), ("up", ascii_uppercase)):
        before, after = (
            fmean(share(run.outputs[agent], letters) for run in one.runs) for one in (result.against, result)
        )
        assert before < 0.35
        assert after > before + 0.25


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_team_learns_from_its_logged_runs_alone(store, make_model, algorithm):
    team = toy_team(make_model(letters=LETTERS), max_tokens=3)
    logged = log_runs(team, store, DIGITS[:32])
    version = train(algorithm, team, store=Store(), learning_rate=0.01, progress=False)
    assert len(list(store.runs(calls=False))) == len(logged)
    assert set(version.runs) <= {run.id for run in logged}
    assert evaluate(team, DIGITS[-24:], version=version, against="base", samples=4).difference.ci95[0] > 0


def test_a_local_agent_learns_an_api_agents_preferred_answer(store, model, provider):
    provider.answer = lambda _: ["Good", "Bad"][len(provider.requests) - 1]
    with record(store) as recording:
        for _ in range(2):
            parallel([provider.agent("low")], name="toy").invoke("x")
    store.add_preference(*recording.run_ids)
    steps = Steps()
    version = train("madpo", toy_team(model), store=store, steps=5, hooks=[steps], **FAST)

    chat, engine = chat_format(model), engine_for(model)
    turns = [
        chat.encode_turn(
            [{"role": "user", "content": "x"}], {"role": "assistant", "content": text}, finished=True
        )
        for text in ("Good", "Bad")
    ]
    before, after = (
        [lp.sum() for lp in engine.logprobs(adapter, [Example(*turn) for turn in turns])]
        for adapter in (None, engine.adapter_at(version.artifacts["low"].path))
    )
    assert after[0] - after[1] > before[0] - before[1] + 1
    assert all(metrics["margin/up"] == 0 for metrics in steps.metrics)


def test_runs_recorded_from_python_are_scored_by_the_teams_reward(store, model):
    team = toy_team(model)
    with record(store):
        team.batch(["x"] * 12)
    assert train("madpo", team, store=store, steps=1, **FAST).runs
    assert all(run.reward == cases(run.task, run) for run in store.runs())


@pytest.mark.parametrize("imitation", [0, 0.7])
def test_madpos_gradient_is_that_of_one_backward_pass_over_the_joint_loss(model, imitation, tmp_path):
    learners = learners_of(toy_team(model))
    win, lose = Example((1, 2), (3, 4)), Example((1, 2), (5,))
    pairs = [{"low": {win: 1, lose: -1}, "up": {lose: 1, win: -1}}, {"up": {win: 2, lose: -1}}]
    joint = partial(joint_dpo_loss, beta=0.5)
    update = partial(preferences.update, learners, pairs, joint, reference=True, imitation=imitation)
    update()
    for learner in learners.values():
        learner.step()
    loss = update()["loss"]

    def logprob(network, example):
        logits = network(torch.tensor([example.prompt + example.completion])).logits[0, 1:-1]
        return logits.log_softmax(-1)[range(len(logits)), example.completion].sum()

    base, networks = AutoModelForCausalLM.from_pretrained(model.removeprefix("local/")), {}
    for name, learner in learners.items():
        learner.save(tmp_path)
        networks[name] = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / name, is_trainable=True)
    margins = [
        sum(
            n * (logprob(networks[name], e) - logprob(base, e))
            for name in pair
            for e, n in pair[name].items()
        )
        for pair in pairs
    ]
    expected = -torch.nn.functional.logsigmoid(0.5 * torch.stack(margins)).mean()
    # For each token: the first pair's two winning answers, and the second's one, which was given twice.
    won = logprob(networks["low"], win) / 2 + logprob(networks["up"], lose) + logprob(networks["up"], win)
    (expected - imitation * won / len(pairs)).backward()
    theirs = [
        p.grad.flatten() for network in networks.values() for p in network.parameters() if p.requires_grad
    ]
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradient(learners), torch.cat(theirs), atol=1e-4, rtol=1e-3)


def test_the_policy_gradient_is_of_the_mean_advantage_weighted_logprob_at_any_micro_batch_size(store, model):
    team = toy_team(model, temperature=0.7)
    episodes = [
        Episode(run, {"low": i - 1.5, "up": 1.0}) for i, run in enumerate(log_runs(team, store, samples=2))
    ]
    expected = learners_of(team)
    for episode in episodes:
        for call in episode.run.calls:
            weight = -episode.advantages[call.agent] / len(episodes)
            example = Example(call.prompt_ids, call.completion_ids, 0.7)
            expected[call.agent].backward(
                [example], lambda _, logprobs, weight=weight: weight * logprobs.sum()
            )
    for budget in (1, 10_000):
        learners = learners_of(team, budget)
        assert add_policy_gradient(learners, episodes)["ratio"] == pytest.approx(1, abs=1e-4)
        torch.testing.assert_close(gradient(learners), gradient(expected), atol=1e-4, rtol=1e-3)


def test_updating_one_agent_leaves_the_others_weights_and_optimizer_bit_for_bit(store, model):
    team = toy_team(model)
    learners, runs = learners_of(team), log_runs(team, store, samples=1)

    def update(advantages):
        add_policy_gradient(learners, [Episode(run, advantages) for run in runs])
        for learner in learners.values():
            learner.clip_gradient(1.0)
            learner.step()
        return {
            name: {key: t.tolist() for key, t in learner.state().items()}
            for name, learner in learners.items()
        }

    before, after = update({"low": 1.0, "up": 1.0}), update({"low": 1.0, "up": 0.0})
    assert "up/0/exp_avg" in before["up"]
    assert after["up"] == before["up"]
    assert after["low"] != before["low"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_same_seed_gives_the_same_weights(model, algorithm):
    def trained(store, seed):
        return weights(
            train(
                algorithm,
                toy_team(model, sequential),
                tasks=TASKS,
                store=Store(store),
                steps=3,
                seed=seed,
                **FAST,
            )
        )

    assert trained("a.db", 1) == trained("b.db", 1) != trained("a.db", 2)


def watch_waves(model, monkeypatch):
    """How many requests join the engine's batch, each time that any do."""
    engine, waves = engine_for(model), []
    advance = engine.advance

    def watched(sampler, rows, until):
        waves.extend(filter(None, [len(rows)]))
        return advance(sampler, rows, until)

    monkeypatch.setattr(engine, "advance", watched)
    return waves


def test_a_graph_with_sync_nodes_is_batched_whole_and_trains_repeatably(model, monkeypatch):
    class State(TypedDict):
        input: str
        outputs: dict

    agents = toy_team(model).agents

    def both(state):
        return {"outputs": {name: agent.invoke(state["input"]).content for name, agent in agents.items()}}

    graph = StateGraph(State).add_node(both).add_edge(START, "both").compile()
    team = Team(graph, name="own", agents=list(agents.values()), reward=cases)
    waves = watch_waves(model, monkeypatch)
    first, second = (weights(train("magrpo", team, tasks=TASKS, steps=2, **FAST)) for _ in range(2))
    assert first == second
    assert waves == [32] * 8


def test_a_steps_requests_go_in_one_batch_across_runs_and_agents(model, monkeypatch):
    waves = watch_waves(model, monkeypatch)
    train("magrpo", toy_team(model), tasks=TASKS, steps=2, **FAST)
    assert waves == [64, 64]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_resumed_training_equals_an_unbroken_one(store, model, algorithm):
    team, settings = toy_team(model), {"tasks": TASKS, "steps": 5, "batch_size": 3, **FAST}
    unbroken = train(algorithm, team, store=Store("other.db"), **settings)
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, team, store=store, hooks=[StopAfter(3)], **settings)
    assert store.versions("toy") == []
    with pytest.raises(InputError, match="had other tasks"):
        train(algorithm, team, store=store, tasks=TASKS[:2], resume=True)

    steps = Steps()
    resumed = train(algorithm, team, store=store, tasks=TASKS, resume=True, hooks=[steps])
    assert (len(steps.metrics), resumed.steps, len(resumed.runs)) == (2, 5, len(unbroken.runs))
    assert weights(resumed) == weights(unbroken)
    with pytest.raises(InputError, match="no unfinished"):
        train(algorithm, team, store=store, tasks=TASKS, resume=True)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_weights_that_diverge_stop_the_training_and_never_replace_a_checkpoint(
    store, model, algorithm, monkeypatch
):
    settings = {"tasks": TASKS, "store": store, "steps": 5, "checkpoint_every": 1, **FAST}
    steps, step = Steps(), Learner.step

    def diverge_in_step_3(learner):
        learner.optimizer.param_groups[0]["lr"] *= 1e32 if len(steps.metrics) == 2 else 1
        step(learner)

    with monkeypatch.context() as patch, pytest.raises(MaplFlowError, match="not finite at step 4"):
        patch.setattr(Learner, "step", diverge_in_step_3)
        train(algorithm, toy_team(model), hooks=[steps], **settings)
    assert store.versions("toy") == []
    resumed = train(algorithm, toy_team(model), tasks=TASKS, store=store, resume=True)
    assert weights(resumed) == weights(train(algorithm, toy_team(model), **settings))


def test_a_teammate_that_goes_down_stops_the_training_where_it_can_be_resumed(store, model, provider):
    team = toy_team(model, up={"model": "openai/test-model", "api_base": provider.url})
    settings, steps = {"tasks": TASKS[:1], "store": store, "steps": 6, "patience": 2, **FAST}, Steps()
    provider.answer = lambda _: error(400, "gone") if steps.metrics else "OK"
    with pytest.raises(MaplFlowError, match=r"No run could be scored in 2 steps in a row.*gone"):
        train("magrpo", team, hooks=[steps], **settings)
    provider.answer = lambda _: "OK"
    with pytest.raises(InputError, match='had the reward "cases", not "tldr"'):
        train("magrpo", team, reward="tldr", resume=True, **settings)
    assert weights(train("magrpo", team, resume=True, **settings)) == weights(
        train("magrpo", team, **settings)
    )


def test_logged_runs_are_scored_again_by_a_reward_that_is_new_mended_or_given(store, model):
    def trained(team_reward, **settings):
        return train("madpo", toy_team(model, reward=team_reward), store=store, steps=1, **settings, **FAST)

    logged = log_runs(toy_team(model, reward=lambda task, run: run.outputs["typo"]), store)
    with pytest.raises(InputError, match="32 tie"):
        trained(lambda task, run: 1)
    with pytest.raises(InputError, match="32 tie"):
        trained(lambda task, run: 100)
    assert trained(cases).reward.startswith("cases@")

    for i, run in enumerate(logged):
        store.add_reward(run.id, i)
    with pytest.raises(InputError, match="32 tie"):
        trained(cases, reward=lambda task, run: 1)
    assert len(store.run(logged[0].id).feedback) == 5


def test_the_outer_team_decides_the_weights_of_a_team_that_is_its_node(store, model):
    class State(TypedDict):
        input: str
        outputs: dict

    inner = toy_team(model)
    graph = StateGraph(State).add_node("inner", inner).add_edge(START, "inner").compile()
    outer = Team(graph, name="outer", agents=list(inner.agents.values()), reward=cases)
    version = train("magrpo", outer, tasks=TASKS, steps=1, **FAST)
    assert {call.version for run in evaluate(outer, UNSEEN, version=version).runs for call in run.calls} == {
        "v1"
    }


def test_langchains_global_cache_does_not_make_samples_equal(model, monkeypatch):
    monkeypatch.setattr("langchain_core.globals._llm_cache", InMemoryCache())
    team = toy_team(model)
    assert len({team.invoke("x")["output"] for _ in range(3)}) > 1


def test_a_second_training_starts_from_its_parent_and_takes_it_as_the_reference(store, model):
    team = toy_team(model)
    first = train("magrpo", team, tasks=TASKS, store=store, steps=4, **FAST)
    dpo, plain, penalised = Steps(), Steps(), Steps()
    once = {**FAST, "tasks": TASKS, "store": store, "start": "v1", "steps": 1, "learning_rate": 1e-12}
    second = train("madpo", team, hooks=[dpo], **once)
    train("magrpo", team, hooks=[plain], **once)
    train("magrpo", team, hooks=[penalised], kl=10.0, **once)

    assert (second.name, second.parent) == ("v2", "v1")
    for key, matrix in weights(first).items():
        torch.testing.assert_close(weights(second)[key], matrix)
    assert dpo.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert penalised.metrics[0]["loss"] == pytest.approx(plain.metrics[0]["loss"], abs=1e-5)


@pytest.mark.parametrize(("ratio", "weight"), [(0.5, 0.5), (1.5, 1.5), (4, 2)])
def test_a_logged_runs_gradient_is_a_fresh_ones_times_the_capped_ratio(store, model, ratio, weight):
    team = toy_team(model)
    (run,) = log_runs(team, store, TASKS[:1], samples=1)
    calls = [replace(c, logprobs=tuple(lp - math.log(ratio) for lp in c.logprobs)) for c in run.calls]
    fresh, logged, advantages = learners_of(team), learners_of(team), {"low": 1.0, "up": -1.0}
    add_policy_gradient(fresh, [Episode(run, advantages)])
    (update,) = policy_step(MAGRPO(), logged, [Episode(replace(run, calls=tuple(calls)), advantages)]).updates
    metrics = update()
    torch.testing.assert_close(gradient(logged), weight * gradient(fresh), atol=1e-3, rtol=1e-3)
    assert (metrics["capped"], metrics["clipped"]) == (ratio > 2, 0)


@pytest.mark.parametrize("tasks", [None, TASKS])
def test_advantages_are_normalized_by_default_only_for_logged_runs(store, model, tasks):
    def gradient_norm(**settings):
        steps = Steps()
        train("magrpo", team, tasks=tasks, start="base", steps=1, hooks=[steps], **settings, **FAST)
        return steps.metrics[0]["grad_norm/low"]

    log_runs(team := toy_team(model), store)
    assert gradient_norm() == gradient_norm(normalize=not tasks) != gradient_norm(normalize=bool(tasks))


def test_a_kl_penalty_and_later_updates_take_effect(store, model):
    def second_step(**settings):
        steps = Steps()
        train("magrpo", toy_team(model), tasks=TASKS, steps=2, hooks=[steps], **settings, **FAST)
        return steps.metrics[1]

    plain = second_step()
    assert second_step(kl=1.0)["loss"] > plain["loss"] + 0.01
    assert second_step(updates=3)["clipped"] > plain["clipped"] == 0


@pytest.mark.parametrize("up", [{"frozen": True}, "api"])
def test_a_frozen_or_api_teammate_is_not_trained(store, model, provider, up):
    up = {"model": "openai/test-model", "api_base": provider.url} if up == "api" else up
    version = train("magrpo", toy_team(model, up=up), tasks=TASKS, store=store, steps=1, **FAST)
    assert list(version.artifacts) == ["low"]


def test_a_frozen_agent_keeps_the_adapter_of_the_parent_version(store, model):
    first = train("magrpo", toy_team(model), tasks=TASKS, steps=1, **FAST)
    second = train("magrpo", toy_team(model, up={"frozen": True}), tasks=TASKS, start=first, steps=1, **FAST)
    assert second.artifacts["up"] == first.artifacts["up"]
    assert second.artifacts["low"] != first.artifacts["low"]


def test_plain_peft_gives_the_trained_agents_greedy_text(store, model):
    version = train("magrpo", toy_team(model), tasks=TASKS, store=store, steps=3, **FAST)
    base = toy_team(model, temperature=0, max_tokens=20)
    team, folder = base.with_version("latest", store), model.removeprefix("local/")
    outputs = team.invoke({"input": "Hi"})["outputs"]
    assert outputs != base.invoke({"input": "Hi"})["outputs"]

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    for name, artifact in version.artifacts.items():
        peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), artifact.path)
        ids = peft.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
        assert (
            outputs[name]
            == team.agents[name].invoke("Hi").content
            == tokenizer.decode(ids).removesuffix("<|im_end|>")
        )


def test_chat_template_kwargs_travel_with_the_version(store, make_model):
    model = make_model(template=published_template("qwen3"))
    team = toy_team(model, chat_template_kwargs={"enable_thinking": False})
    train("magrpo", team, tasks=TASKS, store=store, steps=1, **FAST)
    train("magrpo", toy_team(model), tasks=TASKS, store=store, start="v1", steps=1, **FAST)
    for version, closed in (("base", False), ("v1", True), ("v2", True)):
        (run,) = log_runs(toy_team(model).with_version(version, store), store, ["x"], samples=1)
        assert chat_format(model).decode(run.calls[0].prompt_ids).endswith("</think>\n\n") == closed
        assert (run.version, run.calls[0].version) == (version, version)


def test_a_store_can_be_moved_with_its_weights(model):
    with Store("old/runs.db") as store:
        before = weights(train("magrpo", toy_team(model), tasks=TASKS, store=store, steps=1, **FAST))
    shutil.move("old", "new")
    assert weights(Store("new/runs.db").version("toy", "v1")) == before
    shutil.rmtree("new/weights")
    with pytest.raises(InputError, match="weights of version v1 are not at"):
        toy_team(model).with_version("v1", Store("new/runs.db"))


def test_a_version_is_refused_for_an_agent_whose_model_has_changed(store, model, make_model):
    version = train("magrpo", toy_team(model), tasks=TASKS, steps=1, **FAST)
    with pytest.raises(InputError, match="its model is now"):
        toy_team(make_model("qwen3")).with_version(version)


def test_a_version_notices_agents_that_were_renamed(model, caplog):
    version = train("magrpo", toy_team(model), tasks=TASKS, store="runs.db", steps=1, **FAST)
    with pytest.raises(InputError, match="has adapters for low, up, and the team's agents are a, b"):
        parallel([Agent("a", model), Agent("b", model)]).with_version(version)
    parallel([Agent("low", model), Agent("b", model)], name="toy").with_version("v1", "runs.db")
    assert "has adapters for up, and the team's agents are low, b" in caplog.text


def test_rollouts_ignore_top_p_and_logged_runs_with_it_are_pointed_to_madpo(store, model):
    team = toy_team(model, top_p=0.5)
    log_runs(team, store)
    with pytest.raises(InputError, match=r"32 of 32 runs: 0 are not of the version base, and 32 .*madpo can"):
        train("magrpo", team, store=store)
    version = train("magrpo", team, tasks=TASKS, store=store, steps=1, **FAST)
    assert all("top_p" not in call.settings for call in store.run(version.runs[0]).calls)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("reward", "samples", "origin", "message"),
    [
        (lambda task, run: 1.0, 2, "live", r"8 tie with all others.*Raise the agents' temperature"),
        (lambda task, run: 0, 2, "live", r"8 tie with all others.*all scored 0"),
        (cases, 1, "live", r"4 are the only rewarded run of their task.*--samples 4"),
        (lambda task, run: 1 / 0, 2, "live", r"8 have no reward.*ZeroDivisionError"),
        (cases, 8, "eval", "Record some runs with"),
    ],
)
def test_logs_with_no_signal_get_the_counts_and_a_fix(
    store, model, algorithm, reward, samples, origin, message, monkeypatch
):
    team = toy_team(model, reward=reward)
    log_runs(team, store, samples=samples, origin=origin)
    monkeypatch.setattr(
        "mapl_trainers.loop.learner.engine_for", lambda _: pytest.fail("The model was loaded.")
    )
    with pytest.raises(InputError, match=message):
        train(algorithm, team, store=store)
    assert store.versions("toy") == []


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rollouts_that_all_tie_end_the_training_early_with_the_counts(store, model, algorithm):
    with pytest.raises(InputError, match=r"tie with all others.*Raise the agents' temperature"):
        train(algorithm, toy_team(model, reward=lambda task, run: 0.1), tasks=UNSEEN, patience=2, **FAST)
    assert (store.versions("toy"), len(list(store.runs()))) == ([], 64)


@pytest.mark.parametrize(
    ("team", "settings", "message"),
    [
        ({"frozen": True}, {}, "no agent that can be trained"),
        ({"reward": None}, {}, "has no reward"),
        ({"temperature": 0}, {}, "has temperature 0"),
        ({}, {"learning_rat": 1}, 'Did you mean "learning_rate"'),
        ({}, {"samples": 1}, '"samples" cannot be 1'),
        ({}, {"start": "v7"}, 'has no version "v7"'),
        ({}, {"reward": lambda run: 1}, "must take two arguments"),
        ({}, {"hooks": [Hooks]}, "A hook is an instance"),
        ({}, {"hooks": [type("Mine", (Hooks,), {"on_steps": print})()]}, 'Did you mean "on_step"'),
        (
            {},
            {"hooks": [type("Mine", (Hooks,), {"on_step": lambda self: 0})()]},
            r"take \(self, step, metrics",
        ),
    ],
)
def test_a_training_that_cannot_work_is_refused_before_any_run(store, model, team, settings, message):
    with pytest.raises(InputError, match=message):
        train("magrpo", toy_team(model, **team), tasks=TASKS, store=store, **settings)
    assert list(store.runs()) == []


def test_hooks_are_called_in_order_and_a_broken_one_stops_nothing(store, model, caplog):
    events = []

    class Broken(Hooks):
        def on_step(self, step, metrics):
            raise RuntimeError("oops")

    class Watch(Hooks):
        def on_run_end(self, run):
            events.append(store.run(run.id).origin)

        def on_feedback(self, run, feedback):
            events.append(feedback.name.partition("@")[0])

        def on_step(self, step, metrics):
            events.append(f"step {step}")

        def on_iteration(self, iteration):
            events.append(f"pass {iteration}")

        def on_checkpoint(self, step, path):
            events.append(f"checkpoint {step} {Path(path).exists()}")

        def on_train_end(self, version):
            events.append(version.name)

    train(
        "magrpo",
        toy_team(model),
        tasks=TASKS,
        steps=2,
        batch_size=2,
        checkpoint_every=1,
        hooks=[Broken(), Watch()],
        **FAST,
    )
    runs = ["rollout", "cases"] * 16
    assert events == [*runs, "step 1", *runs, "checkpoint 1 True", "step 2", "pass 1", "v1"]
    assert "The hook Broken.on_step failed: RuntimeError: oops" in caplog.text


def test_training_works_inside_a_running_event_loop_and_a_record_block(store, model):
    async def notebook_cell():
        with record(store):
            return train("magrpo", toy_team(model), tasks=TASKS, store=store, steps=1, **FAST)

    assert asyncio.run(notebook_cell()).name == "v1"
    assert [run.origin for run in store.runs()] == ["rollout"] * 32


def test_a_trainer_that_is_given_as_a_class_is_refused_with_the_way_to_name_it():
    with pytest.raises(InputError, match="by its name"):
        train(MAGRPO, None)
