from statistics import fmean

import numpy as np
import pytest
from scipy.stats import binomtest

from mapl_flow.core.stats import interval, student
from mapl_flow.evaluation.verdicts import Verdict
from mapl_flow.training.hooks.auto_train_schedule import passes, risk_of


def verdict(ours, theirs):
    return Verdict.of(*({str(task): [value] for task, value in enumerate(side)} for side in (ours, theirs)))


@pytest.mark.parametrize(("passed", "n"), [(3, 3), (1, 16), (0, 2), (7, 20), (499, 500), (3, 2000)])
def test_passes_and_fails_get_the_exact_binomial_interval(passed, n):
    exact = np.array(binomtest(passed, n).proportion_ci())
    assert interval([1] * passed + [0] * (n - passed)) == pytest.approx(exact)
    assert interval([10] * passed + [0] * (n - passed)) == pytest.approx(exact * (10 if passed else 1))


@pytest.mark.parametrize(
    "values", [[0.25, 0, 0], [1, 1, 0.75], [0.5] * 4, [7] * 4, [-2] * 3, [0] * 3, [-1, 1, 1]]
)
def test_an_interval_has_width_and_stays_within_the_rewards_range(values):
    low, high = interval(values)
    assert min(0, *values) <= low <= fmean(values) <= high <= max(1, *values) and high - low > 0.1
    for theirs in (values, [0] * len(values)):
        gap = verdict(values, theirs).difference
        assert gap.ci95[0] < 0 < gap.ci95[1] and gap.ci95[0] - 1e-9 <= gap.mean <= gap.ci95[1] + 1e-9


@pytest.mark.parametrize("size", [1, 10])
def test_wins_losses_and_ties_are_sure_just_when_the_sign_test_is(size):
    for wins, losses, ties in [(w, lost, t) for w in range(1, 12) for lost in range(3) for t in (1, 4, 40)]:
        found = verdict([size] * wins + [0] * (losses + ties), [0] * wins + [size] * losses + [0] * ties)
        assert found.sign == (binomtest(wins, wins + losses).pvalue < 0.05), (wins, losses, ties)


def test_a_small_steady_gain_in_a_graded_reward_is_sure_with_enough_tasks():
    rng = np.random.default_rng(0)
    before = rng.uniform(0.2, 0.8, 100)
    found = verdict((before + rng.normal(0.05, 0.02, 100)).tolist(), before.tolist())
    assert found.sign == 1 and found.difference.ci95[1] < 0.1


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("tasks", [20, 50])
def test_small_gains_do_not_hide_a_rare_large_loss(tasks, scale):
    rng = np.random.default_rng(0)
    before = scale * rng.uniform(0.7, 0.9, (100, tasks))
    after = (before + 0.02 * scale) * (rng.random(before.shape) > 0.03)
    found = [verdict(*sides).difference.ci95 for sides in zip(after.tolist(), before.tolist(), strict=True)]
    assert fmean(low <= (0.82 * 0.97 - 0.8) * scale <= high for low, high in found) >= 0.95


def test_the_interval_covers_a_reward_with_rare_failures_where_students_does_not():
    rng = np.random.default_rng(0)
    draws = (rng.uniform(0.8, 1, (300, 10)) * (rng.random((300, 10)) < 0.9)).tolist()
    ours, students = (fmean(low <= 0.81 <= high for low, high in map(f, draws)) for f in (interval, student))
    assert students < 0.8 and ours >= 0.95


def promoted(rng, tasks, gain, rounds):
    """The tasks stay, and so does the live version's luck, as if its seed did."""
    chances = rng.uniform(0.3, 0.7, tasks)
    live = (rng.random(tasks) < chances).astype(float).tolist()
    new = (rng.random((len(rounds), tasks)) < chances + gain).astype(float).tolist()
    return any(passes(verdict(own, live), test) for own, test in zip(new, rounds, strict=True))


def test_auto_train_promotes_a_version_that_is_no_better_in_under_5_percent_of_apps_within_30_rounds():
    rng = np.random.default_rng(0)
    assert fmean(promoted(rng, 50, 0, range(1, 31)) for _ in range(150)) < 0.05
    assert sum(map(risk_of, range(1, 10_000))) < 0.05


def test_auto_train_still_promotes_a_real_gain():
    rng = np.random.default_rng(0)
    assert fmean(promoted(rng, 100, 0.3, [1]) for _ in range(50)) > 0.9
    assert fmean(promoted(rng, 100, 0.3, [30]) for _ in range(50)) > 0.6
