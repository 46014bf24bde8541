"""MARLHF, MAPL and the critics. In each, a tiny model learns what it could not do before."""

import threading
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mapl_graphs
from judges import answers_in, verdict
from letter_task import FAST, LETTERS, SMALL, TASK, assert_learned, cases, team_of, varied
from mapl_flow import Agent, Call, Feedback, InputError, Judge, Run, Store, Task, evaluate, record, train
from mapl_flow.data.feedback.pairs import best_pairs
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.heads import Scorer
from mapl_flow.models.engine.requests import Example
from mapl_flow.rewards import reward_name
from mapl_flow.rewards.learned import joint_history
from mapl_trainers.collm import critic_loss, observation
from mapl_trainers.mapl.buffers import draw, iteration_weights
from mapl_trainers.objectives.losses import bradley_terry_loss
from provider import error
from toy_task import Steps, StopAfter, toy_team, weights

MAPL = {"tasks": TASK, "steps": 12, "samples": 8, "pairs_per_task": 16, "beta": 0.5, **FAST}
MARLHF = {"reward_learning_rate": 0.01, "reward_epochs": 5, "reward_holdout": 0}


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(letters=LETTERS)


def test_the_losses_have_their_hand_worked_values():
    # -ln sigmoid(1) is 0.313262, and -ln sigmoid(-2) is 2.126928.
    assert bradley_terry_loss(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 2.0])) == pytest.approx(1.220095)
    assert critic_loss(torch.tensor(0.5), 2.5) == pytest.approx(2.4)


@pytest.mark.parametrize(
    ("buffer", "expected"),
    [
        ("decay", [0.3388, 0.2710, 0.2168, 0.1734]),
        ("current", [1, 0, 0, 0]),
        ("nearest-k", [0.5, 0.5, 0, 0]),
        ("all", [0.25] * 4),
    ],
)
def test_a_buffer_draws_each_iteration_by_its_weight(buffer, expected):
    chances = iteration_weights(buffer, 4, nearest=2, decay=0.8)
    assert chances == pytest.approx(expected, abs=5e-5)
    drawn = draw([[age] * (1 + age) for age in range(4)], chances, 4000, "seed")
    assert [drawn.count(age) / 4000 for age in range(4)] == pytest.approx(expected, abs=0.025)


def test_the_top_pairs_have_one_run_from_each_side_and_no_tie():
    def runs(*rewards):
        return [Run(str(reward), "t", Task("x"), feedback=(Feedback(reward),)) for reward in rewards]

    pairs = best_pairs(runs(4, 1, None), runs(3, 1), k=3, by="winner")
    assert [(pair.winner.reward, pair.loser.reward) for pair in pairs] == [(4, 1), (4, 3), (3, 1)]


@pytest.mark.parametrize("buffer", ["decay", "current", "nearest-k", "all"])
def test_mapl_learns_with_each_buffer(model, buffer):
    hook = Steps()
    assert_learned(team := team_of(model), train("mapl", team, buffer=buffer, hooks=[hook], **MAPL))
    assert [step["iteration"] for step in hook.metrics] == [i for i in range(1, 5) for _ in range(3)]


@pytest.mark.parametrize("comparator", ["previous", "base", "local", "openai/test-model"])
def test_mapl_learns_against_each_comparator(model, make_model, provider, store, comparator, caplog):
    provider.answer = lambda request: "b" if request["messages"][0]["content"] == "low 1" else "B"
    agents = [Agent(name, model, max_tokens=1, prompt=f"{name} {{input}}") for name in ("low", "up")]
    team = mapl_graphs.parallel(agents, reward=cases)
    other = make_model("qwen2", letters=LETTERS) if comparator == "local" else comparator
    version = train(
        "mapl",
        team,
        comparator=other,
        comparator_api_base=provider.url,
        **{**MAPL, "samples": 16 if comparator == "local" else 8},
    )
    assert_learned(team, version)
    theirs = {
        (run.version, run.calls[0].model) for run in store.runs(origin="rollout") if "@" not in run.version
    }
    by_name = comparator in ("previous", "base")
    assert theirs == {(comparator, model) if by_name else ("comparator", other)}
    assert ("such comparators did harm" in caplog.text) == (not by_name)


def test_a_centralized_comparators_answers_are_learned_under_our_own_prompts(model, provider, store, caplog):
    provider.answer = lambda _: "<low>b</low><up>B</up>"
    settings = {"comparator": "openai/test-model", "comparator_api_base": provider.url, "paradigm": "dec-cen"}
    version = train("mapl", team := team_of(model), **settings, **MAPL)
    assert_learned(team, version)
    projected = next(store.runs(origin="counterfactual"))
    assert [(call.messages[0]["content"], call.output) for call in projected.calls] == [
        ("1", "b"),
        ("1", "B"),
    ]
    assert "usually the worst" in caplog.text


def test_mapl_imitates_its_winners_by_default_only_from_a_trained_start(model):
    def trained(**more):
        return weights(train("mapl", team_of(model), **{**MAPL, "steps": 1, **more}))

    assert trained() == trained(imitation=0) != trained(imitation=1)
    assert trained(start="v1") == trained(start="v1", imitation=1) != trained(start="v1", imitation=0)


def test_cen_cen_makes_a_version_that_runs_centralized(model):
    def share_of_b(task, run):
        return run.calls[0].output[:4].count("b") / 4

    team = toy_team(model, max_tokens=1, reward=share_of_b)
    version = train("mapl", team, paradigm="cen-cen", **{**MAPL, "samples": 16})
    assert_learned(team, Store().version("toy", version.name), share_of_b)
    assert list(team.with_version(version).agents) == list(version.artifacts) == ["all-roles"]
    assert list(team.with_version(version).with_version("base").agents) == ["low", "up"]


def test_marlhf_learns_without_showing_the_policy_the_oracle(model, store, caplog):
    caplog.set_level("INFO")
    hook, asked = Steps(), []
    team = team_of(model, reward=lambda task, run: asked.append(run) or cases(task, run))
    tasks = ["1", "2", "3", "0", "11"]
    settings = {**MARLHF, "reward_holdout": 0.2, "batch_size": 1}
    version = train("marlhf", team, tasks=tasks, steps=12, samples=16, hooks=[hook], **settings, **FAST)
    assert len(asked) == 5 * 16
    assert hook.metrics[0]["reward_model/accuracy"] > 0.6
    assert "held-out pairs rightly" in caplog.text
    assert_learned(team, version)

    # The saved model is another team's reward.
    scored = evaluate(team_of(model), TASK, reward=version.artifacts["reward_model"], samples=32).runs
    assert scored[0].feedback[0].name.startswith("reward_model@")
    right, wrong = (
        [run.reward for run in scored if (cases(run.task, run) > 0) == side] for side in (True, False)
    )
    assert fmean(right) > fmean(wrong)


def test_marlhf_fits_peoples_preferences_and_practises_on_other_tasks(model, store):
    team = team_of(model, reward=None)
    runs = sorted(Rollouts(team, [Task("1")], store, "live", 32, seed=0), key=lambda run: cases(None, run))
    for winner in (run for run in runs if cases(None, run)):
        for loser in runs[:8]:
            store.add_preference(winner.id, loser.id)
    store.add_preference(runs[0].id, runs[1].id, source="judge", name="judge@3fa9c2")
    hook = Steps()
    train("marlhf", team, tasks=["2"], steps=1, hooks=[hook], **MARLHF, **FAST)
    people = [p for p in store.preferences() if p.source == "person"]
    assert hook.metrics[0]["reward_model/pairs"] == len(people) > 0
    assert {run.input for run in store.runs(origin="rollout")} == {"2"}


def test_logged_runs_are_scored_at_once_and_a_refused_judge_stops_that(model, provider, store):
    judge = Judge("openai/test-model", "Lower case.", api_base=provider.url)
    list(Rollouts(team_of(model, reward=None), [Task("1")], store, "live", 12, seed=0))
    together = threading.Barrier(8, timeout=20)
    provider.answer = lambda _: [together.wait(), error(401)][1]
    with pytest.raises(InputError, match="refused the API key"):
        train("madpo", team_of(model, reward=judge), progress=False)
    assert len(provider.requests) == 8
    with pytest.raises(InputError, match="The judge cannot be asked"):
        train("madpo", team_of(model, reward=Judge("gpt", "Lower case.")), progress=False)


def test_mapl_learns_through_a_reward_model(model):
    settings = {**MAPL, **MARLHF, "iterations": 3, "samples": 12, "policy_samples": 16}
    version = train("mapl", team := team_of(model), objective="marlhf", **settings)
    assert_learned(team, version)
    assert {path.name for path in version.artifacts["low"].path.parent.iterdir()} == {
        *("low", "up", "reward_model", "version.json")
    }


@pytest.mark.parametrize("algorithm", ["collm-cc", "collm-dc"])
def test_a_critic_teaches_the_team(model, algorithm):
    hook = Steps()
    assert_learned(
        team := team_of(model), train(algorithm, team, tasks=TASK, steps=10, samples=16, hooks=[hook], **FAST)
    )
    critics = [key for key in hook.metrics[0] if key.startswith("grad_norm/(critic")]
    assert len(critics) == (1 if algorithm == "collm-cc" else 2)
    assert all(hook.metrics[-1][key] > 0 for key in critics)


def test_a_critic_never_reads_a_prompt_that_descends_from_the_call_that_it_judges():
    def call(name, *parents):
        return Call(name, name, name, parents=parents, messages=({"role": "user", "content": name.upper()},))

    run = Run("r", "t", Task("x"), calls=(call("b"), call("a"), call("c", "a")))
    seen = [
        observation(run, run.calls[i], central=central) for i, central in ((1, True), (0, True), (0, False))
    ]
    assert seen == ["a: A\n\nb: B", "a: A\n\nb: B\n\nc: C", "b: B"]


@pytest.mark.parametrize("algorithm", ["madpo", "mapl"])
def test_a_judge_labels_pairs_in_both_orders(model, provider, store, algorithm):
    def prefers_lower_case(request):
        a, b = (answer == "b" for answer in answers_in(request))
        return verdict(request, "A" if a > b else "B" if b > a else "tie")

    provider.answer = prefers_lower_case
    judge = Judge("openai/test-model", "Lower case.", api_base=provider.url)
    team = mapl_graphs.single([Agent("low", model, max_tokens=1)], reward=judge)
    size = {"samples": 32} if algorithm == "madpo" else {"samples": 12, "iterations": 2}
    version = train(algorithm, team, tasks=TASK, steps=10, beta=0.5, **size, **FAST)
    assert_learned(team, version, lambda task, run: run.output == "b")
    assert {(p.source, p.name) for p in store.preferences()} == {("judge", reward_name(judge))}


ALGORITHMS = ["magrpo", "madpo", "marlhf", "mapl", "collm-cc", "collm-dc"]
STRUCTURES = ["sequential", "discussion", "planner_solver_critic", "moa", "routing", "centralized"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_every_trainer_changes_every_trainable_agent_of_every_structure(make_model, algorithm, structure):
    model = make_model()
    other = model if structure == "centralized" else make_model("qwen2")
    agents = [Agent("a", model, max_tokens=1), Agent("b", other, max_tokens=1)]
    team = getattr(mapl_graphs, structure)(
        [*agents, Agent("c", model, max_tokens=1, frozen=True)], reward=varied
    )
    task = Task("go", messages=({"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}))
    version = train(algorithm, team, **{**SMALL, "tasks": [task], "steps": 1, "samples": 3})
    trained = {name: artifact for name, artifact in version.artifacts.items() if artifact.kind == "adapter"}
    changed = {
        name
        for (name, key), rows in weights(replace(version, artifacts=trained)).items()
        if "lora_B" in key and any(map(any, rows))
    }
    assert changed == set(trained) == ({"all-roles"} if structure == "centralized" else {"a", "b"})


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("marlhf", {}),
        ("mapl", {"comparator": "previous", "iterations": 2}),
        ("mapl", {"objective": "marlhf", "iterations": 2}),
        ("collm-dc", {}),
        ("magrpo", {"full": True, "learning_rate": 1e-3}),
    ],
)
def test_a_resumed_training_equals_an_unbroken_one(model, algorithm, settings):
    def files(version):
        return [
            file.read_bytes()
            for name in ("low", "up")
            for file in version.artifacts[name].path.glob("*.safetensors")
        ]

    team, settings = team_of(model, reward=varied), {**SMALL, "steps": 4, **settings}
    whole = train(algorithm, team, store="whole.db", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, team, hooks=[StopAfter(3)], **settings)
    assert files(train(algorithm, team, tasks=TASK, resume=True, progress=False)) == files(whole) != []


def test_agents_that_share_an_adapter_learn_their_parts_in_one_folder(model):
    agents = [
        Agent(n, model, max_tokens=1, adapter="both", prompt=p) for n, p in (("low", "22"), ("up", "33"))
    ]
    team = mapl_graphs.parallel(agents, reward=cases)
    version = train("magrpo", team, tasks=TASK, steps=12, samples=16, **FAST)
    assert {artifact.path.name for artifact in version.artifacts.values()} == {"both"}
    assert_learned(team, version)


def test_agents_on_different_models_cannot_share_an_adapter(model, make_model):
    with pytest.raises(InputError, match='share the adapter "both"'):
        train("magrpo", team_of(model, adapter="both", up={"model": make_model("qwen2")}), **SMALL)


def test_full_fine_tuning_learns_leaves_the_base_alone_and_loads_in_transformers(model):
    team = team_of(model)
    adapted = train("magrpo", team, **{**SMALL, "samples": 16})
    version = train("magrpo", team, tasks=TASK, start=adapted, steps=8, samples=16, full=True, **FAST)
    assert_learned(team, version)
    with pytest.raises(InputError, match="Add --full"):
        train("magrpo", team, start=version, **SMALL)

    folder = version.artifacts["low"].path
    messages = [{"role": "user", "content": "1"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = AutoModelForCausalLM.from_pretrained(folder)(**prompt).logits[0, -1].log_softmax(-1)
    with record() as recording:
        team.with_version(version).invoke("1")
    call = next(call for call in Store().run(recording.run_ids[0]).calls if call.agent == "low")
    assert call.logprobs[0] == pytest.approx(expected[call.completion_ids[0]].item(), abs=1e-4)


def test_the_two_paths_agree_on_a_scalar_heads_values_and_gradients(model, monkeypatch):
    engine, found = engine_for(model), []
    examples = [Example((1, 2, 3), (4, 5)), Example((1, 2, 3), (6,)), Example((), (7, 8, 9))]
    for tuned in (True, False):
        monkeypatch.setattr(engine.paths, "is_tuned", tuned)
        scorer = replace(Scorer.new(engine, 4, 8, 0), head=torch.linspace(-1, 1, 32)).trainable()
        scorer.backward(examples, lambda i, value: (i + 1) * value)
        gradients = [p.grad.flatten() for p in scorer.parameters() if p.grad is not None]
        found.append(torch.cat([torch.tensor(scorer.values(examples)), *gradients]))
    assert torch.allclose(*found, rtol=1e-3, atol=1e-2)
    assert found[0].abs().min() == 0 < found[0][:3].abs().min()


def test_a_reward_model_reads_the_history_and_no_column_that_no_prompt_shows(make_model, provider, store):
    model = make_model()
    team = mapl_graphs.sequential(
        [provider.agent("a", prompt="In {language}: {input}"), provider.agent("b", prompt="{a}")]
    )
    with record(store):
        team.invoke(Task("why", {"language": "French", "answer": "SECRET"}))
    example, chat = joint_history(next(store.runs()), model), engine_for(model).chat
    assert chat.decode(example.prompt) == "In French: ...\n\nTask: why"
    assert chat.decode(example.completion) == "\n\na: echo: In French: why\n\nb: echo: echo: In French: why"


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("collm-cc", {}, "Give --tasks"),
        ("mapl", {}, "no logged runs to take tasks from"),
        ("mapl", {"tasks": TASK, "comparator": "v3"}, 'no version "v3"'),
        ("mapl", {"tasks": TASK, "comparator": "gpt"}, 'The model "gpt" is unknown'),
        (
            "mapl",
            {"tasks": TASK, "comparator": "previous", "paradigm": "dec-cen"},
            "Give current, or a model",
        ),
        ("marlhf", {"reward_model": "openai/gpt-4o"}, "start it with local/"),
        ("magrpo", {"tasks": TASK, "reward": "."}, "is not a reward model"),
    ],
)
def test_a_training_that_cannot_work_is_refused_before_any_run(model, store, algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        train(algorithm, team_of(model), **settings)
    assert list(store.runs()) == []
