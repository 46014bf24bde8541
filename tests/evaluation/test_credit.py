import io
import json
import re
import sys
from itertools import count
from pathlib import Path

import pytest

import apps
from apps import speaker
from judges import by_length
from mapl_flow import InputError, Judge, MaplFlowError, Score, credit, record
from mapl_graphs import parallel, planner_solver_critic, sequential
from provider import error

# The team scores 1 for "key", which either twin supplies, 2 for "gold", and -1 for "poison".
SAYS = {"rider": "nice weather", "saboteur": "poison", "twin1": "key", "twin2": "key", "star": "gold"}


def worth(task, run):
    return ("key" in run.output) + 2 * ("gold" in run.output) - int(task.input) * ("poison" in run.output)


@pytest.fixture
def team(provider):
    def answer(request):
        return SAYS.get(speaker(request)) or request["messages"][-1]["content"]

    provider.answer = answer
    agents = [provider.agent(name, system=name, model="openai/gpt-4o-mini") for name in (*SAYS, "joiner")]
    return parallel(agents, aggregator="joiner", name="crew", reward=worth)


@pytest.fixture
def runs(team, store, provider):
    with record(store):
        for harm in "12321":
            team.invoke(harm + " " * len(provider.requests))
    provider.requests.clear()
    return list(store.runs())


def test_leave_one_out_finds_the_star_the_saboteur_and_the_free_rider(team, runs, provider, store):
    result = credit(team, runs[0])
    assert result == {"rider": 0, "saboteur": -1, "twin1": 0, "twin2": 0, "star": 2, "joiner": 2}
    assert list(map(speaker, provider.requests)) == ["joiner"] * 5 == ["joiner"] * result.calls
    credit(team, runs[0].id, agents=["star"])
    assert {c.agent: c.value for c in store.run(runs[0].id).credits} == result
    assert len(store.run(runs[0].id).credits) == 6


def test_shapley_values_split_what_two_agents_back_each_other_up_on(team, runs):
    result = credit(team, runs[0], rule="shapley", agents=["rider", "twin1", "twin2", "star"])
    assert result == pytest.approx({"rider": 0, "twin1": 0.5, "twin2": 0.5, "star": 2})


def test_many_runs_give_intervals_verdicts_costs_and_the_worst_runs(team, runs, store):
    # Five credits have one sign by chance too often.
    assert credit(team, runs, agents=["star"]).agents["star"].verdict == "unclear"
    with record(store):
        for harm in "12321" * 2:
            team.invoke(harm + "\n" * len(list(store.runs())))
    agents = credit(team, store.runs(origin="live")).agents
    saboteur = agents["saboteur"]
    # The harms have a standard error of 0.2, and t is 2.14479 with 14 degrees of freedom.
    assert (saboteur.n, saboteur.mean) == pytest.approx((15, -1.8))
    assert -2.4 < saboteur.ci95[0] <= -1.8 - 2.14479 * 0.2
    assert agents["rider"].ci95[0] < 0 < agents["rider"].ci95[1]
    assert saboteur.worst[0] == (runs[2].id, -3)
    assert [agents[name].verdict for name in ("rider", "saboteur", "star", "joiner")] == [
        *("adds nothing", "harms", "helps", "helps")
    ]
    assert (saboteur.tokens, saboteur.cost) == pytest.approx((10, 7 * 0.15e-6 + 3 * 0.6e-6))


def test_a_team_that_never_scores_gives_no_verdict(team, runs):
    star = credit(team, runs, reward=lambda task, run: 0, agents=["star"]).agents["star"]
    assert (star.n, star.mean, star.verdict) == (5, 0, None)


def test_the_turns_of_one_conversation_count_as_one_piece_of_evidence(team, store):
    with record(store):
        for harm in "123":
            team.invoke(harm, {"configurable": {"thread_id": "one"}})
    saboteur = credit(team, store.runs(), agents=["saboteur"]).agents["saboteur"]
    assert (saboteur.n, saboteur.mean, saboteur.ci95, saboteur.verdict) == (3, -2, None, None)


def test_the_plan_counts_the_calls_before_any_is_made(team, runs, provider):
    plans = []
    with pytest.raises(MaplFlowError, match="nothing was spent"):
        credit(team, runs, samples=2, confirm=plans.append)
    assert (provider.requests, plans[0].replays, plans[0].calls, plans[0].api_calls) == ([], 60, 50, 50)
    assert credit(team, runs, samples=2, confirm=lambda _: True).calls == len(provider.requests) == 50


def test_the_plan_counts_a_judges_calls(team, runs, provider):
    agents, plans = provider.answer, []
    provider.answer = lambda request: (by_length if request["model"] == "j" else agents)(request)
    judge = Judge("openai/j", "Long.", api_base=provider.url)
    credit(team, runs[0], reward=judge, samples=2, confirm=lambda plan: not plans.append(plan))
    asked = sum(request["model"] == "j" for request in provider.requests)
    assert f"score each replay, in {asked} calls to its API." in str(plans[0])


def test_a_loop_that_waits_for_a_silenced_critic_stays_within_the_plan(provider, store, caplog):
    provider.answer = lambda request: "ACCEPT" if speaker(request) == "critic" else "text"
    agents = [provider.agent(name, system=name) for name in ("planner", "solver", "critic")]
    team, plans = planner_solver_critic(agents, max_revisions=50, reward=lambda task, run: 1), []
    with record(store):
        team.invoke("x")
    provider.requests.clear()
    result = credit(team, store.runs(), agents=["critic"], confirm=lambda plan: not plans.append(plan))
    assert (result, plans[0].most_calls, result.calls, len(provider.requests)) == ({}, 19, 19, 19)
    assert "stopped after 19 model calls" in caplog.text


def test_an_agent_whose_answer_is_parsed_stays_in_or_has_a_baseline_of_its_own(provider, store, caplog):
    provider.answer = apps.brain()
    graph = apps.structured(apps.chat(provider.url))
    with record(store):
        graph.invoke({"input": "x"})
    run, plans = next(store.runs()), []
    settings = {"reward": lambda task, run: bool(run.output), "rule": "shapley"}
    result = credit(graph, run, confirm=lambda plan: not plans.append(plan), **settings)
    assert (result, result.runs[run.id]["schema"], len(plans)) == ({"last": 1}, None, 1)
    assert '"schema" gets no credit' in caplog.text
    blank = dict.fromkeys(["schema", "function"], '{"reason": ""}')
    assert credit(graph, run, baseline=blank, **settings) == pytest.approx(
        {"schema": 0, "function": 0, "last": 1}
    )


def test_the_baseline_can_be_a_text_or_a_fresh_sample(team, runs, provider):
    assert credit(team, runs[0], baseline="gold", agents=["star", "saboteur"]) == {"star": 0, "saboteur": -1}
    provider.answer = lambda request: (
        "lead" if speaker(request) == "star" else request["messages"][-1]["content"]
    )
    result = credit(team, runs, baseline="resample", agents=["star"])
    assert (result, result.agents["star"].verdict) == ({"star": 2}, None)


def test_a_rule_of_the_users_own_is_given_the_call_graph(team, runs):
    def per_dependent(graph):
        lost = {agent: graph.reward() - graph.reward(without=[agent]) for agent in graph.agents}
        return {agent: lost[agent] / (1 + len(graph.dependents([agent]))) for agent in graph.agents}

    assert credit(team, runs[0], rule=per_dependent, agents=["star", "joiner"]) == {"star": 1, "joiner": 2}


def test_a_replay_without_a_reward_gives_no_credit_and_never_zero(team, runs, caplog):
    def picky(task, run):
        return Score(1) if run.outputs["star"] else None

    result = credit(team, runs, reward=picky, agents=["star", "rider"])
    assert (result, result.agents["star"].missing, result.runs[runs[0].id]["star"]) == ({"rider": 0}, 5, None)
    assert "no value for 5 of 10" in caplog.text


def test_a_run_whose_output_alone_differs_when_replayed_still_gets_credit(provider, store, caplog):
    agent, turn = provider.agent("a"), count()
    graph = apps.chain(("a", lambda state: {"output": f"{agent.invoke(state['input']).text}@{next(turn)}"}))
    with record(store):
        graph.invoke({"input": "gold"})
    assert credit(graph, store.runs(), reward=lambda task, run: "gold" in run.output) == {"a": 1}
    assert "1 runs give another output when replayed" in caplog.text


def test_nothing_is_spent_on_a_run_that_failed_drifts_or_has_no_reward(provider, store):
    def team(prompt):
        agents = [provider.agent("a", prompt=prompt), provider.agent("b")]
        return sequential(agents, reward=lambda task, run: None if task.input == "odd" else len(run.output))

    echo = provider.answer
    provider.answer = lambda request: (
        error(400) if request["messages"][-1]["content"] == "bad" else echo(request)
    )
    with record(store):
        team("{input}").batch(["good", "odd", "bad"], return_exceptions=True)
        team("Old: {input}").invoke("old")
    provider.requests.clear()
    inputs = {run.id: run.input for run in store.runs()}
    result = credit(team("{input}"), list(inputs))
    assert ([inputs[run] for run in result.runs], len(provider.requests)) == (["good"], 1)
    reasons = {inputs[run]: reason for run, reason in result.skipped.items()}
    assert ("did not end well" in reasons["bad"], "no value" in reasons["odd"]) == (True, True)
    assert 'a#0:0 (a): message 1 (user) read "Old: old" and now "old"' in reasons["old"]
    assert (result.agents["a"].failure_rate, result.agents["b"].failure_rate) == (0.25, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "shaply"}, 'Did you mean "shapley"'),
        ({"agents": ["stra"]}, 'Did you mean "star"'),
        ({"rule": lambda graph: 1}, "must return a number for each agent"),
        ({"baseline": None}, "baseline must be"),
        ({"baseline": "resampel"}, 'Did you mean "resample"'),
    ],
)
def test_a_mistake_is_refused_before_any_call(team, runs, provider, arguments, message):
    with pytest.raises(InputError, match=message):
        credit(team, runs, **arguments)
    assert not provider.requests


@pytest.fixture
def team_file(team, runs, provider):
    Path("worth.py").write_text(f"from {__name__} import worth")
    agents = {name: {"system": name} for name in team.agents}
    settings = {
        "name": "crew",
        "structure": "parallel",
        "options": {"aggregator": "joiner"},
        "agents": agents,
    }
    settings |= {"model": "openai/gpt-4o-mini", "api_base": provider.url, "reward": "worth.py:worth"}
    Path("team.yaml").write_text(json.dumps(settings))
    return "team.yaml"


def test_the_credit_command_asks_first_and_points_out_what_is_wrong(
    cli, team_file, runs, provider, monkeypatch
):
    for typed, code in (("", 2), ("n\n", 1)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        refused = cli("credit", team_file)
        assert (refused.code, provider.requests) == (code, [])
        assert (
            "30 replays of 5 runs should make 25 model calls (25 to an API, at about $0.000071)"
            in refused.err
        )

    for harm in ("3\n", "2\n", "3\n\n"):
        assert cli("run", team_file, "--input", harm).code == 0
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    shown = cli("credit", team_file).out
    assert re.search(r"saboteur +8 +-2.125 +-2.\d\d\d to -0.\d\d\d +0% +10 +\$0.000002[89] +harms", shown)
    for remark in (
        "saboteur does harm",
        "rider adds nothing",
        "--rule shapley",
        f"{runs[2].id[:8]} (-3.000)",
    ):
        assert remark in shown
    star = cli("credit", team_file, runs[0].id[:8], runs[1].id, "--yes", "--json").json["agents"]["star"]
    assert (star["n"], star["mean"]) == (2, 2) and star["ci95"] == pytest.approx(
        [5 * 0.025**0.5 - 3, 3 - 0.025**0.5]
    )
    own = cli(
        "credit", team_file, runs[0].id, "--baseline", "star=gold", "--baseline", "a=b", "-y", "--json"
    ).json
    assert (own["agents"]["star"]["mean"], own["baseline"]) == (0, "a=b")
    assert "star +2.000" in cli("runs", "show", runs[0].id).out
    assert "It has runs of: crew" in cli("credit", team_file, "--team", "other").err


def test_the_replay_command_shows_what_was_called_and_what_changed(cli, team_file, runs):
    shown = " ".join(cli("replay", team_file, runs[0].id[:8], "--replace", "star=a=b").out.split())
    for part in (
        "reward 0.000",
        "star model replaced a=b",
        "rider model from the log",
        "joiner model called",
    ):
        assert part in shown
    again = cli("replay", team_file, runs[0].id, "--json").json
    assert (again["source"], again["output"], again["reward"]) == (runs[0].id, runs[0].output, 2)
    assert cli("replay", team_file, runs[0].id, "--replace", "star").code == 2


def test_leave_one_out_of_four_agents_and_an_aggregator_takes_four_calls(provider, store):
    provider.answer = lambda request: SAYS.get(speaker(request)) or request["messages"][-1]["content"]
    agents = [provider.agent(name, system=name) for name in ("rider", "twin1", "twin2", "star", "joiner")]
    team = parallel(agents, aggregator="joiner", name="crew", reward=worth)
    with record(store) as recording:
        team.invoke("1")
    assert len(provider.requests) == 5
    assert len(credit(team, recording.run_ids[0])) == 5 and len(provider.requests) == 5 + 4
