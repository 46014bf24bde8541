from itertools import count
from pathlib import Path

import pytest

from judges import by_length
from logged_teams import check, serve, write_team
from mapl_flow import load_team, train
from toy_task import Steps


def test_thumbs_on_inputs_that_never_repeat_point_to_kto_and_branch_makes_them_fit_madpo(model, store, cli):
    write_team(model=model, max_tokens=4)
    runs = serve(store, "123456")
    for run, value in zip(runs, (1, 1, 0), strict=False):
        store.add_reward(run, value)
    found = check(cli, "madpo")
    assert not found["usable"] and found["fits"] == ["kto", "sft"] and "branch" in found["problems"][0]
    counts = {"runs": 6, "good": 2, "bad": 1, "pairs": 0, "missing_rewards": 3, "stale": 0}
    counts["cut_off"] = sum(store.run(run).calls[0].finish_reason == "length" for run in runs)
    assert found["agents"]["a"].items() >= counts.items()
    assert "These logs fit: kto, sft." in cli("train", "madpo", "team.yaml").err

    flags = ("branch", "team.yaml", "--agent", "b", "--reward", "reward.py:length", "--seed", 0, "--json")
    made, pairs = cli(*flags).json, len(store.preferences())
    # A branch's seed comes from its run's id, so now and then one ties.
    assert (made["preferences"], made["skipped"]) == (pairs, 6 - pairs)
    for preference in store.preferences():
        won, lost = store.run(preference.winner), store.run(preference.loser)
        assert (
            sum(map(ord, won.output)) > sum(map(ord, lost.output)) and won.outputs["a"] == lost.outputs["a"]
        )
    again = cli(*flags).json
    assert (again["branches"], again["preferences"], again["known"]) == (0, 0, pairs)

    found = check(cli, "madpo")
    assert found["usable"] and [own["pairs"] for own in found["agents"].values()] == [0, pairs]
    steps = Steps()
    train("madpo", load_team("team.yaml"), steps=2, batch_size=6, hooks=[steps])
    assert (
        steps.metrics[1]["pairs"] == pairs
        and steps.metrics[1]["margin/b"] > 0 == steps.metrics[1]["margin/a"]
    )


def test_check_counts_ties_samples_stale_answers_and_overlap(model, store, cli):
    write_team(model=model, max_tokens=3)
    for run, value in zip(serve(store, "xxyyz"), (1, 1, 1, 0, 1), strict=True):
        store.add_reward(run, value)
    Path("eval.txt").write_text("z\nnew\n")
    found = check(cli, "magrpo", "--eval-tasks", "eval.txt")
    assert found["usable"] and any("evaluation's tasks" in problem for problem in found["problems"])
    assert found["agents"]["b"].items() >= {"ties": 2, "samples": 2, "pairs": 1, "overlap": 1}.items()
    assert "ties" in cli("check", "magrpo", "team.yaml").out

    train("magrpo", load_team("team.yaml"), steps=1)
    found = check(cli, "magrpo", "--from", "v1")
    assert not found["usable"] and found["agents"]["a"]["stale"] == 5 and "madpo" in found["fits"]


def test_check_notices_length_bias_and_that_an_api_agent_needs_a_student(provider, model, store, cli):
    write_team(["a"], model="openai/m", api_base=provider.url)
    assert 'no logged run of "t"' in check(cli, "sft")["problems"][0]
    for run in map(store.run, serve(store, ["x" * n for n in range(1, 11)])):
        store.add_reward(run.id, len(run.input) > 5)
    assert "--student" in check(cli, "kto")["problems"][0]
    assert (
        f"train kto team.yaml --student {model}" in cli("check", "kto", "team.yaml", "--student", model).err
    )
    found = check(cli, "kto", "--student", model)
    assert found["usable"] and found["agents"]["a"]["length_bias"] == 1
    assert "A good answer of a is longer than a bad one 100% of the time" in found["problems"][0]
    write_team(["renamed"], model=model)
    assert "The logs have answers of: a." in check(cli, "sft")["problems"][0]


@pytest.mark.parametrize(
    ("answer", "reward", "reason"),
    [(lambda n: "same", "length", "the agent answered the same again"), (str, "flat", "the two runs tie")],
)
def test_branches_that_give_no_pair_are_counted_by_reason(provider, store, cli, answer, reward, reason):
    numbers = count()
    provider.answer = lambda request: answer(next(numbers))
    write_team(model="openai/m", api_base=provider.url, reward=f"reward.py:{reward}")
    serve(store, "12")
    result = cli("branch", "team.yaml", "--agent", "b", "--yes", "--json")
    assert (result.code, result.lines[0]["reasons"], store.preferences()) == (1, {reason: 2}, [])


def test_branch_asks_before_it_spends_and_a_judge_decides(provider, store, cli):
    lengths = count(1)

    def answer(request):
        return by_length(request) if request["model"] == "judge" else "x" * next(lengths)

    provider.answer = answer
    judge = {"model": "openai/judge", "api_base": provider.url, "rubric": "Higher."}
    write_team(model="openai/m", api_base=provider.url, reward=judge)
    (run,) = serve(store, "1")
    refused = cli("branch", "team.yaml", "--agent", "a")
    assert refused.code == 2 and "about 4 API calls" in refused.err and len(provider.requests) == 2
    assert cli("branch", "team.yaml", "--agent", "a", "--yes", "--json").json["improved"] == 1
    (preference,) = store.preferences()
    assert (preference.loser, preference.source, len(provider.requests)) == (run, "judge", 6)

    write_team(model="openai/m", api_base=provider.url, reward={**judge, "rubric": "Longer."})
    refused = cli("branch", "team.yaml", "--agent", "a")
    assert refused.code == 2 and "about 2 API calls" in refused.err and len(provider.requests) == 6


def test_an_agent_at_temperature_0_cannot_be_branched(provider, store, cli):
    write_team(model="openai/m", api_base=provider.url, temperature=0, reward="reward.py:length")
    serve(store, "1")
    assert "would answer the same again" in cli("branch", "team.yaml").err


def test_the_command_that_check_suggests_has_the_settings_that_it_was_given(model, store, cli):
    write_team(model=model, max_tokens=2, reward="reward.py:length")
    serve(store, "1")
    assert (
        "train cofi team.yaml --tau '[2, 0.5]'" in cli("check", "cofi", "team.yaml", "--tau", "[2, 0.5]").err
    )


def test_runs_under_another_name_get_advice_that_the_command_can_follow(provider, store, cli):
    write_team(model="openai/m", api_base=provider.url, reward="reward.py:length")
    serve(store, "1")
    Path("renamed.yaml").write_text(Path("team.yaml").read_text().replace("name: t", "name: renamed"))
    assert "It has runs of: t. A team's name must match" in cli("branch", "renamed.yaml").err
    assert "It has runs of: t. Choose one with --team" in cli("score", "renamed.yaml").err


@pytest.mark.parametrize(
    "command",
    ["runs list", "runs delete --older-than 0h --dry-run", "score team.yaml", "credit team.yaml --yes"],
)
def test_team_takes_a_file_as_it_does_a_name(provider, store, cli, command):
    write_team(model="openai/m", api_base=provider.url, reward="reward.py:length")
    (run,) = serve(store, "1")
    assert run in cli(*command.split(), "--team", "team.yaml", "--json").out
