import json
from itertools import count
from pathlib import Path

import pytest

from judges import by_length
from logged_teams import check, serve, write_team
from mapl_flow import Call, Run, Task, export_logs, load_team, train
from mapl_flow.core.records import new_id
from mapl_flow.store.ties import add_tie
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
    assert found["pairs"] == pairs
    steps = Steps()
    train("madpo", load_team("team.yaml"), steps=2, batch_size=6, hooks=[steps])
    assert (
        steps.metrics[1]["pairs"] == pairs
        and steps.metrics[1]["margin/b"] > 0 == steps.metrics[1]["margin/a"]
    )


def logged(store, task, answer, reward=None, *, then=(), **more):
    asked = ({"role": "user", "content": task},)
    calls = (Call(new_id(), "a", "a", messages=asked, output=answer), *then)
    run = Run(new_id(), "t", Task(task), output=answer, outputs={"a": answer}, calls=calls, **more)
    store.writer.submit(run).result()
    if reward is not None:
        store.add_reward(run.id, reward)
    return run.id


def exported_pairs(**filters):
    export_logs("dpo", "pairs.jsonl", **filters)
    rows = map(json.loads, Path("pairs.jsonl").read_text().splitlines())
    return sorted((row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in rows)


def test_check_counts_the_pairs_that_export_gives_and_that_a_training_uses(model, store, cli):
    write_team(["a"], model=model)
    for answer, reward in (("best", 1), ("fair", 0.5), ("poor", 0)):
        logged(store, "ranked", answer, reward)
    # A failed run loses whatever its reward, unless a provider failed it.
    logged(store, "failing", "ended", 0.2)
    logged(store, "failing", "crashed", 1, status="failed", error="ValueError: no")
    outage = Call(new_id(), "a", "a#2", status="failed", error="It timed out.")
    logged(store, "failing", "unlucky", 1, status="failed", error="It timed out.", then=(outage,))
    # Equal rewards, a person's tie and equal answers give no pair.
    for answer in ("one", "other"):
        logged(store, "equal", answer, 1)
    tied = logged(store, "tied", "high", 1), logged(store, "tied", "low", 0)
    with store.database.transaction(write=True) as connection:
        add_tie(connection, *tied, "me")
    for reward in (0, 1):
        logged(store, "same", "same", reward)
    # Each person's preference counts, and overrules the rewards.
    liked, rated_up = logged(store, "overruled", "liked", 0), logged(store, "overruled", "rated up", 1)
    for person in ("ann", "bob"):
        store.add_preference(liked, rated_up, name=person)
    store.add_correction(logged(store, "corrected", "wrong"), "right")
    # A replay is in the pair that it was made for, and in no other.
    original = logged(store, "replayed", "original", 0.5)
    logged(store, "replayed", "sibling", 0.5)
    store.add_preference(logged(store, "replayed", "redrawn", 1, origin="counterfactual"), original)
    logged(store, "replayed", "unasked", 1, origin="counterfactual")
    logged(store, "replayed", "evaluated", 1, origin="eval")

    expected = [("best", "fair"), ("best", "poor"), ("ended", "crashed"), ("fair", "poor")]
    expected += [("liked", "rated up"), ("liked", "rated up"), ("redrawn", "original"), ("right", "wrong")]
    assert exported_pairs() == expected
    for most, pairs in ((16, 8), (1, 6)):
        found, steps = check(cli, "madpo", "--pairs-per-task", most), Steps()
        team = load_team("team.yaml", version="base")
        train("madpo", team, steps=1, batch_size=5, pairs_per_task=most, hooks=[steps])
        counts = [found["pairs"], found["agents"]["a"]["pairs"], len(exported_pairs(pairs_per_task=most))]
        assert [*counts, steps.metrics[0]["pairs"]] == [pairs] * 4
    assert check(cli, "marlhf")["pairs"] == 8


def test_an_agent_that_was_asked_differently_has_no_rows_to_export_and_still_learns_jointly(
    model, store, cli
):
    write_team({"a": {"frozen": True}, "b": {}}, model=model)
    for draft, reward in (("good", 1), ("bad", 0)):
        after = Call(new_id(), "b", "b", messages=({"role": "user", "content": draft},), output=f"{draft}!")
        logged(store, "x", draft, reward, then=(after,))
    found = check(cli, "madpo")
    assert exported_pairs() == [("good", "bad")]
    assert [own["pairs"] for own in found["agents"].values()] == [1, 0]
    assert found["usable"] and "They give it 1 pair of runs." in cli("check", "madpo", "team.yaml").out


def test_check_goes_by_the_teams_present_reward_as_a_training_does(model, store, cli):
    write_team(["a"], model=model, reward="reward.py:length")
    for answer, reward in (("one", 1), ("other", 0)):
        store.add_reward(logged(store, "x", answer), reward, source="function", name="earlier@123456")
    found = check(cli, "madpo")
    assert (found["usable"], found["pairs"]) == (True, 0)
    assert "2 runs with no feedback will be scored" in found["problems"][0]


def test_check_counts_ties_samples_stale_answers_and_overlap(model, store, cli):
    write_team(model=model, max_tokens=3)
    for run, value in zip(serve(store, "xxyyz"), (1, 1, 1, 0, 1), strict=True):
        store.add_reward(run, value)
    Path("eval.txt").write_text("z\nnew\n")
    found = check(cli, "magrpo", "--eval-tasks", "eval.txt")
    assert found["usable"] and any("evaluation's tasks" in problem for problem in found["problems"])
    assert found["agents"]["a"].items() >= {"ties": 2, "samples": 2, "pairs": 1, "overlap": 1}.items()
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
