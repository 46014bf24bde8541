"""Which runs and labels the preference trainers learn from, and what they do when a source fails."""

from dataclasses import replace
from itertools import count

import pytest

import mapl_graphs
from judges import answers_in, by_length, verdict
from letter_task import LETTERS, SMALL, team_of, varied
from mapl_flow import Agent, EarlyStopping, InputError, Judge, MaplFlowError, Run, Task, train
from mapl_flow.data.feedback.pairs import Pair
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.engine import engine_for
from mapl_flow.rewards.tools import tools
from mapl_trainers.mapl import trainer
from mapl_trainers.marlhf import MARLHF
from mapl_trainers.objectives.preferences import usable_pairs
from mapl_trainers.objectives.reward_models import split_pairs, task_of
from provider import error
from toy_task import Steps, StopAfter


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(letters=LETTERS)


@pytest.fixture
def team(model):
    return team_of(model, reward=varied)


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [
        ({"buffer": "current"}, {2}),
        ({"buffer": "nearest-k"}, {1, 2}),
        ({"buffer": "all"}, {0, 1, 2}),
        ({"decay": 1e-6}, {2}),
    ],
)
def test_the_last_round_trains_on_the_rounds_that_its_buffer_keeps(team, monkeypatch, settings, rounds):
    drawn = []
    monkeypatch.setattr(
        "mapl_trainers.mapl.rounds.usable_pairs",
        lambda *given: drawn.append(given[1]) or usable_pairs(*given),
    )
    train("mapl", team, **{**SMALL, "steps": 3}, batch_size=12, pairs_per_task=1, **settings)
    assert {int(pairs[0].winner.version.partition("@")[2]) for pairs in drawn[-12:]} == rounds


def test_the_previous_comparator_is_the_team_of_one_round_ago(team, store):
    train("mapl", team, comparator="previous", **{**SMALL, "steps": 3})
    chances = {}
    for run in store.runs(origin="rollout"):
        call = next(call for call in run.calls if call.agent == "low")
        chances.setdefault(run.version.rpartition("@")[2], set()).add(
            (call.output, round(call.logprobs[0], 4))
        )
    assert chances["previous"] & chances["0"]
    assert chances["previous"] & chances["1"]
    assert not chances["previous"] & chances["2"]


def test_steps_are_shared_among_all_rounds_and_a_resume_may_change_both(team):
    def iterations(**settings):
        hook = Steps()
        train("mapl", team, hooks=[hook], **{**SMALL, **settings})
        return [step["iteration"] for step in hook.metrics]

    with pytest.raises(KeyboardInterrupt):
        train("mapl", team, hooks=[StopAfter(1)], **{**SMALL, "steps": 6})
    assert [1, *iterations(resume=True, steps=6)] == iterations(steps=6) == [1, 2, 3, 3, 4, 4]
    with pytest.raises(KeyboardInterrupt):
        train("mapl", team, hooks=[StopAfter(4)], **{**SMALL, "steps": 6}, iterations=2)
    assert iterations(resume=True, steps=8, iterations=6) == [2, 2, 3, 4]


def test_a_training_that_stops_in_an_early_round_keeps_that_rounds_reward_model(team):
    stop = EarlyStopping("iteration", best="min", patience=1, window=1)
    version = train("mapl", team, objective="marlhf", hooks=[stop], **{**SMALL, "steps": 4})
    assert version.steps == 2
    assert (version.artifacts["reward_model"].path / "reward_model.json").exists()


def test_runs_of_two_structures_are_never_paired(team, store, caplog):
    version = train("mapl", team, paradigm="cen-cen", comparator="base", **SMALL)
    assert {call.agent for run in store.runs() for call in run.calls} == {"all-roles"}
    with pytest.raises(InputError, match="has the agents all-roles, and the team has low, up"):
        train("mapl", team, comparator=version.name, **SMALL)

    list(Rollouts(team, [Task("1")], store, "live", 4, seed=0))
    learned = train("madpo", team, steps=1, pairs_per_task=500, progress=False)
    assert {store.run(run).origin for run in learned.runs} == {"live"}
    assert "none of the team's agents took part in one of the two runs" in caplog.text


def test_a_centralized_comparator_is_rewarded_for_what_our_team_would_have_said(model, provider, store):
    provider.answer = lambda request: "<api>x</api><up>B</up>" if request["model"] == "all" else "2"
    team = mapl_graphs.sequential(
        [provider.agent("api"), Agent("up", model, max_tokens=1)], reward=lambda task, run: run.output == "B"
    )
    train(
        "mapl", team, paradigm="dec-cen", comparator="openai/all", comparator_api_base=provider.url, **SMALL
    )
    replays = {(run.outputs["api"], run.output, run.reward) for run in store.runs(origin="counterfactual")}
    assert replays == {("2", "B", 1)}


def test_a_local_comparator_has_the_agents_template_settings(model, make_model, store):
    template = "{{ messages[0].content }}{% if mark %}b{% endif %}"
    other = make_model(letters=LETTERS, template=template)
    train(
        "mapl", team_of(model, reward=varied, chat_template_kwargs={"mark": True}), comparator=other, **SMALL
    )
    call = next(store.runs(version="comparator")).calls[0]
    assert engine_for(other).chat.decode(call.prompt_ids) == "1b"


@pytest.mark.parametrize("algorithm", ["mapl", "madpo"])
def test_an_earlier_judges_verdicts_give_way_to_the_teams_reward(model, team, store, algorithm):
    tied = [run.id for run in Rollouts(team_of(model, reward=None), [Task("0")], store, "live", 8, seed=0)]
    for loser in tied[1:]:
        store.add_preference(tied[0], loser, source="judge", name="judge@3fa9c2")
    list(Rollouts(team, [Task("1")], store, "live", 4, seed=0))
    team.reward = lambda task, run: varied(task, run) * (task.input == "1")
    version = train(algorithm, team, **{**SMALL, "tasks": None})
    assert {store.run(run).input for run in version.runs} == {"1"}


def test_a_reward_that_dies_stops_mapl_and_its_round_is_made_again(model):
    calls, mended = count(), []

    def reward(task, run):
        return varied(task, run) if next(calls) < 8 or mended else 1 / 0

    team = team_of(model, reward=reward)
    with pytest.raises(MaplFlowError, match=r"No run of the team could be scored in round 2\..*ZeroDivision"):
        train("mapl", team, **SMALL)
    mended.append(True)
    train("mapl", team, hooks=[hook := Steps()], resume=True, **SMALL)
    assert [(step["iteration"], "round/reward" in step) for step in hook.metrics] == [(2, True)]


@pytest.mark.parametrize(
    ("dead", "message"), [("judge", "verdicts are missing"), ("other", "No run of the comparator")]
)
def test_a_dead_judge_or_comparator_stops_mapl(model, provider, dead, message):
    def answer(request):
        return (
            error(400)
            if request["model"] == dead
            else by_length(request)
            if request["model"] == "judge"
            else "bb"
        )

    provider.answer = answer
    team = team_of(model, reward=Judge("openai/judge", "Long.", api_base=provider.url))
    with pytest.raises(MaplFlowError, match=message):
        train("mapl", team, comparator="openai/other", comparator_api_base=provider.url, **SMALL)


@pytest.mark.parametrize("algorithm", ["madpo", "marlhf", "mapl"])
def test_runs_that_were_collected_before_the_first_update_are_not_made_again(
    team, store, monkeypatch, algorithm
):
    def interrupt(*_):
        raise KeyboardInterrupt

    settings = {**SMALL, "steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr("mapl_trainers.loop.optimizer.Optimized.clip_gradient", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(algorithm, team, **settings)
    made = {run.id for run in store.runs()}
    version = train(algorithm, team, resume=True, **settings)
    assert made & set(version.runs)
    assert len(list(store.runs())) == len(made) + (4 if algorithm == "marlhf" else 0)
    assert not list(version.artifacts["low"].path.parent.glob("(*"))


@pytest.mark.parametrize("algorithm", ["marlhf", "mapl"])
def test_a_wrong_reward_model_costs_no_run(team, store, tmp_path, algorithm):
    settings = {"objective": "marlhf"} if algorithm == "mapl" else {}
    with pytest.raises(InputError, match="Cannot load the model"):
        train(algorithm, team, reward_model=f"local/{tmp_path}", **settings, **SMALL)
    assert list(store.runs()) == []


def test_no_task_and_no_thread_is_both_held_out_and_trained_on():
    logged = [Run(str(i), "t", Task(str(i)), thread=f"thread {i // 2}") for i in range(100)]
    fresh = [replace(run, thread=None, training="x") for run in logged]
    split = split_pairs(MARLHF(), [[Pair(run, run)] for run in [*fresh, *logged]])
    threads = {run.task.id: run.thread for run in logged}
    trained, held_out = (
        {threads[task_of(pairs)] for pairs in side} for side in (split.train, split.held_out)
    )
    assert not trained & held_out
    assert [len(pairs) for pairs in split.held_out] == [2] * (2 * len(held_out)) != []


def test_a_critic_learns_each_tasks_reward_from_one_run_at_a_time(model):
    team, hook = team_of(model, reward=lambda task, run: 10 * (task.input == "bbb")), Steps()
    size = {"steps": 24, "samples": 1, "batch_size": 1}
    train(
        "collm-cc",
        team,
        tasks=["bbb", "000"],
        hooks=[hook],
        critic_learning_rate=2e-3,
        progress=False,
        **size,
    )
    losses = [step["critic_loss"] for step in hook.metrics[1:]]
    # It starts at the mean, 5 from either reward. No constant does better on both.
    assert losses[0] == pytest.approx(0.6 * 25)
    assert max(losses[-4:]) < 0.6 * 25 / 4


@pytest.mark.parametrize("algorithm", ["collm-cc", "marlhf"])
def test_a_run_that_is_too_long_to_be_valued_is_left_out_with_a_warning(make_model, algorithm, caplog):
    agents = [
        Agent(
            name,
            make_model(letters=LETTERS, max_position_embeddings=64),
            max_tokens=1,
            prompt=f"{{input}}{name}",
        )
        for name in ("b", "a")
    ]
    short = make_model(letters=LETTERS, max_position_embeddings=32)
    settings = {"reward_model": short, "reward_holdout": 0} if algorithm == "marlhf" else {}
    train(
        algorithm,
        mapl_graphs.parallel(agents, reward=varied),
        **{**SMALL, "tasks": ["1", "2" * 40], "steps": 1},
        **settings,
    )
    assert "4 of 8 runs are left out" in caplog.text


def test_a_training_keeps_its_own_verdicts_when_its_judge_is_mended(model, provider):
    provider.answer = lambda request: verdict(
        request, "AB"[answers_in(request) == sorted(answers_in(request))]
    )
    first, mended = (Judge("openai/j", rubric, api_base=provider.url) for rubric in ("Late.", "Later."))
    with pytest.raises(KeyboardInterrupt):
        train("madpo", team_of(model, reward=first), hooks=[StopAfter(1)], **SMALL)
    assert train("madpo", team_of(model, reward=mended), resume=True, **SMALL).steps == 2


@pytest.mark.parametrize(("paid", "runs"), [(None, 80), ("agent", 4), ("reward", 4)])
def test_marlhf_labels_80_runs_of_a_task_only_if_no_call_may_be_paid_for(model, provider, store, paid, runs):
    agents = [*team_of(model).agents.values(), *[provider.agent("hired")] * (paid == "agent")]
    team = mapl_graphs.parallel(agents, reward=(lambda *_: 0) if paid == "reward" else tools)
    task = Task("1", {"ground_truth": [{"ring": {"times": [1]}}]})
    with pytest.raises(InputError, match="pair of runs"):
        train("marlhf", team, **{**SMALL, "tasks": [task]})
    assert len(list(store.runs())) == runs


def test_marlhf_goes_on_with_peoples_pairs_when_the_new_runs_tie(model, store, caplog):
    team = team_of(model, reward=lambda task, run: 1)
    runs = {run.output: run.id for run in Rollouts(team, [Task("1")], store, "live", 4, seed=0)}
    store.add_preference(*list(runs.values())[:2])
    assert "reward_model" in train("marlhf", team, reward_holdout=0, **SMALL).artifacts
    assert "The new runs give no pair" in caplog.text


@pytest.mark.parametrize(("objective", "idle"), [("madpo", "kl, policy_samples"), ("marlhf", "beta")])
def test_mapl_warns_of_settings_that_its_objective_does_not_use(caplog, objective, idle):
    trainer.MAPL(objective=objective, steps=3, samples=2)
    trainer.MAPL(objective=objective, kl=0.1, beta=0.5, policy_samples=3)
    assert caplog.messages == [f"The objective {objective} does not use: {idle}."]
