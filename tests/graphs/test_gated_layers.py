"""The mmoa structure, and how it draws the agents of each layer."""

import itertools
from collections import Counter

import pytest

from mapl_flow import InputError, MaplFlowError, Task, evaluate, record, replay
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.runtime.choose import draw_subset, subset_probability
from mapl_graphs import moa
from mapl_graphs.gate import Gate
from panels import draws, panel, shown, speaker
from provider import error


def test_a_sets_probability_is_that_of_all_its_orders():
    assert subset_probability([0.5, 0.3]) == pytest.approx(0.5 * 0.3 / 0.5 + 0.3 * 0.5 / 0.7)
    weights = [0.4, 0.3, 0.15, 0.1, 0.05]
    expected = {
        own: subset_probability([weights[i] for i in own]) for own in itertools.combinations(range(5), 3)
    }
    drawn = Counter(tuple(draw_subset(weights, 3, seed)) for seed in range(5000))
    assert sum(expected.values()) == pytest.approx(1)
    assert {own: drawn[own] / 5000 for own in expected} == pytest.approx(expected, abs=0.02)


def test_six_agents_in_four_layers_make_13_calls_where_moa_makes_19(provider, store):
    panel(provider, "abcdef", moa, layers=4).invoke("x")
    assert len(provider.requests) == 19
    provider.requests.clear()
    team = panel(provider, "abcdef", layers=4)
    with record(store) as recording:
        team.invoke("x")
    run = store.run(recording.run_ids[0])
    second, third = (call.output.split(", ") for call in draws(run))
    assert len(provider.requests) == 13
    assert [call.settings["probability"] for call in draws(run)] == pytest.approx([1 / 20] * 2)
    assert [sorted(map(speaker, provider.requests[i : i + 3])) for i in (6, 9)] == [second, third]
    assert [shown(provider.requests[i]) for i in (6, 9, 12)] == [list("abcdef"), second, third]

    assert replay(team, run).drift == () and len(provider.requests) == 13
    assert replay(team, run, replace={draws(run)[1].id: "f, e, d"}).output == "d"
    with pytest.raises(InputError, match="Name 3, with commas"):
        replay(team, run, replace={"gate": "a"})


def test_with_all_agents_active_and_no_gate_it_is_moa(provider):
    asked = []
    for team in (panel(provider, "abc", moa, layers=4), panel(provider, "abc", layers=4, active=3)):
        provider.requests.clear()
        team.invoke("x")
        asked.append(sorted(str(request["messages"]) for request in provider.requests))
    assert asked[0] == asked[1]


@pytest.mark.parametrize("status", [500, 408])
def test_a_proposer_that_fails_or_times_out_is_left_out_of_the_draws_and_the_prompts(provider, store, status):
    team = panel(provider, "abcd", layers=4, reward=lambda *_: 1)
    others = provider.answer
    provider.answer = lambda request: error(status) if speaker(request) == "b" else others(request)
    with pytest.raises(MaplFlowError, match="Calls failed in runs that went on: 1 by b"):
        evaluate(team, ["x"], progress=False)
    (run,) = store.runs()
    assert run.status == "ok"
    for call in draws(run):
        assert (call.settings["options"], call.settings["probability"]) == (list("acd"), pytest.approx(1 / 3))
    assert [shown(request) for request in provider.requests if speaker(request) == "b"] == [[]]
    assert shown(provider.requests[4]) == list("acd")


@pytest.mark.parametrize("active", [1, 2])
def test_if_whole_layers_fail_the_answers_before_them_stand(provider, active):
    team = panel(provider, "ab", layers=5, active=active)
    others = provider.answer
    provider.answer = lambda r: error(500) if shown(r) and speaker(r) != "last" else others(r)
    assert team.invoke("x")["output"] == "a"
    assert (len(provider.requests), shown(provider.requests[-1])) == (5, ["a", "b"])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("a", {}, "at least 2 agents"),
        ("ab", {"active": 3}, "from 1 to 2"),
        ("ab", {"explore": 0.1}, "true or false"),
    ],
)
def test_unsuitable_options_are_refused(provider, names, options, message):
    with pytest.raises(InputError, match=message):
        panel(provider, names, **options)


def test_a_gate_that_has_learned_nothing_still_draws_uniformly(provider, store):
    team = panel(provider, "ab")
    team.learned = Gate("ab", "words", 512, memory=True)
    (run,) = Rollouts(team, [Task("x")], store, "eval")
    assert draws(run)[0].settings["probabilities"] == [0.5, 0.5]
