import math
from functools import partial

import pytest
import torch

from mapl_flow import Run, Task
from mapl_flow.core.records import Feedback, Preference, new_id
from mapl_flow.data.feedback.groups import Group, group_runs
from mapl_flow.data.feedback.pairs import pairs_by_task, top_pairs
from mapl_trainers.madpo import joint_dpo_loss
from mapl_trainers.magrpo import advantages
from mapl_trainers.mapl.trainer import MAPL
from mapl_trainers.objectives.losses import capped_ratio, clipped_policy_loss, group_advantages, kl_penalty


def rewarded(*values, task="x", source="function"):
    return [
        Run(new_id(), "t", Task(task), seed=i, feedback=(Feedback(v, source),)) for i, v in enumerate(values)
    ]


@pytest.mark.parametrize("rule", [advantages, group_advantages])
def test_an_advantage_is_the_reward_less_the_mean_of_the_others(rule):
    rewards = torch.tensor([1.0, 2.0, 3.0, 6.0])
    assert rule(rewards).tolist() == pytest.approx([-8 / 3, -4 / 3, 0, 4])
    assert rule(rewards, normalize=True)[3].item() == pytest.approx(4 / math.sqrt(14 / 3))
    assert rule(torch.tensor([0.1 + 0.2, 0.3], dtype=torch.float64), normalize=True).abs().max() < 1e-6


def test_equal_rewards_give_no_advantage_despite_rounding():
    assert group_advantages(torch.tensor([0.1] * 3, dtype=torch.float64), normalize=True).tolist() == [
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("loss", [partial(joint_dpo_loss, beta=0.1), MAPL(beta=0.1)._madpo_loss])
def test_the_joint_dpo_loss_has_its_worked_values(loss):
    assert loss(torch.zeros(3, 2)).item() == pytest.approx(math.log(2))
    assert loss(torch.tensor([[1.0, 2.0]])).item() == pytest.approx(0.554355, abs=1e-6)


@pytest.mark.parametrize(("advantage", "loss", "slopes"), [(2, -5.4, [-1, -2, 0]), (-2, 6.6, [0, 2, 3])])
def test_the_ratio_is_clipped_only_where_it_has_gone_the_rewarded_way(advantage, loss, slopes):
    logprobs = torch.tensor([0.5, 1.0, 1.5]).log().requires_grad_()
    value = clipped_policy_loss(logprobs, torch.zeros(3), advantage, 0.2)
    value.backward()
    assert (value.item(), logprobs.grad.tolist()) == (pytest.approx(loss), pytest.approx(slopes))


@pytest.mark.parametrize(("advantage", "slopes"), [(2, [-1, -3, -4]), (-1, [0.5, 1.5, 2])])
def test_a_logged_token_is_weighted_by_its_capped_ratio_and_never_stopped(advantage, slopes):
    logprobs = torch.tensor([0.1, 0.3, 0.8]).log().requires_grad_()
    weights = capped_ratio(logprobs, torch.full((3,), 0.2).log())
    clipped_policy_loss(logprobs, logprobs.detach(), weights * advantage, 0.2).backward()
    assert (weights.tolist(), logprobs.grad.tolist()) == (pytest.approx([0.5, 1.5, 2]), pytest.approx(slopes))


def test_the_kl_penalty_has_its_worked_value():
    penalty = kl_penalty(torch.tensor([0.25, 0.3]).log(), torch.tensor([0.5, 0.3]).log())
    assert penalty.item() == pytest.approx(2 - math.log(2) - 1)


def test_a_missing_reward_does_not_beat_negative_ones():
    groups, counts = group_runs(rewarded(-1, -1, None))
    assert (groups, counts.tied, counts.unrewarded) == ([], 2, 1)
    assert group_runs(rewarded(-1, -2, None))[0][0].rewards == (-1, -2)


def test_rewards_of_different_sources_are_never_compared(caplog):
    runs = rewarded(0.1, 0.2, 0.3) + rewarded(5, 1, source="person")
    assert [group.rewards for group in group_runs(runs)[0]] == [(0.1, 0.2, 0.3)]
    assert 'not those from "person". Choose with --reward-source' in caplog.text
    assert [group.rewards for group in group_runs(runs, "person")[0]] == [(5, 1)]


@pytest.mark.parametrize(
    ("by", "expected"), [("winner", [(9, 0), (9, 8), (9, 8)]), ("gap", [(9, 0), (8, 0), (8, 0)])]
)
def test_the_top_pairs_are_kept_and_ties_are_dropped(by, expected):
    (group,), _ = group_runs(rewarded(8, 0, 9, 8))
    assert [(pair.winner.reward, pair.loser.reward) for pair in top_pairs(group, 3, by)] == expected
    assert len(top_pairs(group, 100, by)) == 5


@pytest.mark.parametrize(
    ("rewards", "k", "runs", "expected"),
    [
        ((0, 0, 0, 9, 8, 8), 3, 3, [(8, 0), (9, 0), (9, 8)]),
        (range(7), 3, 3, [(3, 0), (6, 0), (6, 3)]),
        (range(7), 1, 2, [(6, 0)]),
        ((1, 0, 0, 0, 0), 3, 4, [(1, 0)] * 3),
        ((1, 1), 3, 0, []),
    ],
)
def test_spread_pairs_compare_a_few_runs_from_the_best_to_the_worst(rewards, k, runs, expected):
    pairs = top_pairs(Group(tuple(rewarded(*rewards)), tuple(rewards)), k, "spread")
    assert sorted((pair.winner.reward, pair.loser.reward) for pair in pairs) == expected
    assert len({run.id for pair in pairs for run in (pair.winner, pair.loser)}) == runs


def test_a_persons_latest_preference_overrules_the_rewards():
    low, high = runs = rewarded(0, 1)
    stated = [Preference(high.id, low.id), Preference(low.id, high.id)]
    (pairs,) = pairs_by_task(runs, group_runs(runs)[0], stated, 16, "winner").values()
    assert [(pair.winner, pair.loser) for pair in pairs] == [(low, high)]
