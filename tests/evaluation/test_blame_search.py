import random
from itertools import product
from math import prod

import pytest

from mapl_flow import Call, Run, Task
from mapl_flow.core.stats import evidence_of_gain
from mapl_flow.evaluation.blaming.search import Search
from mapl_flow.evaluation.counterfactual.trials import FAILED


def line(agents):
    calls = [
        Call(str(i), name, f"{name}#{i}:0", parents=(str(i - 1),) * (i > 0)) for i, name in enumerate(agents)
    ]
    return Run("run", "team", Task(""), calls=tuple(calls))


def blamed_call(run, value, *, has_expert=False):
    search = Search(run, 3, 1.0, has_expert=has_expert)
    while draws := search.wanted():
        for arm, _ in draws:
            search.values[arm].append(value(arm))
    lead = search.culprit()
    return lead and int(search.call_of(lead).id), sum(map(len, search.values.values()))


@pytest.mark.parametrize("agents", ["abcd", "ababab", "sasbscs"])
def test_a_slip_is_traced_to_its_call_though_a_teammates_calls_lie_on_both_sides(agents):
    for wrong in range(len(agents)):
        assert (
            blamed_call(line(agents), lambda arm, wrong=wrong: float(str(wrong) in arm.redrawn))[0] == wrong
        )


def test_an_agent_that_errs_in_every_call_is_blamed_for_the_first():
    def value(arm):
        return float(arm.expert_for == "b" and arm.redrawn >= {"1", "3", "5"})

    assert blamed_call(line("ababab"), value, has_expert=True)[0] == 1


@pytest.mark.parametrize(
    ("gains", "blamed"), [({"a": 0.5, "b": 1}, 1), ({"a": 1, "b": 1}, 0), ({"a": 0.05}, None)]
)
def test_the_largest_gain_is_blamed_and_of_equal_ones_the_earliest(gains, blamed):
    assert blamed_call(line("ab"), lambda arm: gains.get(arm.expert_for, 0), has_expert=True)[0] == blamed


def test_a_crash_counts_below_negative_rewards():
    def value(arm):
        return {"a": FAILED, "b": -1.0}.get(arm.expert_for, -5.0)

    assert blamed_call(line("ab"), value, has_expert=True)[0] == 1


def test_one_call_in_hundreds_takes_few_replays():
    found, replays = blamed_call(line("a" * 256), lambda arm: float("100" in arm.redrawn))
    assert (found, replays < 60) == (100, True)


def test_where_luck_alone_decides_under_one_run_in_twenty_blames_somebody():
    rng = random.Random(0)
    found = [blamed_call(line("ab"), lambda _: float(rng.random() < 0.4))[0] for _ in range(200)]
    assert found.count(None) > 190


@pytest.mark.parametrize(("ours", "theirs"), [(0.5, 0.5), (0.1, 0.1), (0.9, 0.9), (0.3, 0.6)])
def test_with_no_gain_the_expected_evidence_is_at_most_one(ours, theirs):
    chances = [ours] * 3 + [theirs] * 3
    expected = sum(
        prod(p if passed else 1 - p for p, passed in zip(chances, outcome, strict=True))
        * evidence_of_gain(outcome[:3], outcome[3:])
        for outcome in product((0, 1), repeat=6)
    )
    assert expected <= 1 + 1e-9 < evidence_of_gain([1] * 3, [0] * 3)
