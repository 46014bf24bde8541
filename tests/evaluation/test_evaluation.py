from dataclasses import replace

import pytest
from scipy.stats import ttest_rel

from mapl_flow import InputError, MaplFlowError, Run, Score, Task, evaluate, train
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.evaluation.evaluate import paired_difference
from mapl_graphs import single
from provider import error
from toy_task import TASKS, UNSEEN, toy_team


def scored(*values):
    return [Run(new_id(), "t", Task(str(i)), feedback=(Feedback(value),)) for i, value in enumerate(values)]


def test_the_mean_and_interval_leave_out_what_is_not_the_teams_fault(store, provider):
    def reward(task, run):
        return None if task.input == "none" else Score(int(task.input), {"odd": int(task.input) % 2})

    provider.answer = lambda request: error(500) if request["messages"][0]["content"] == "fail" else "ok"
    tasks = [*"1236" * 5, "none", "fail"]
    result = evaluate(single([provider.agent("a", max_retries=0)]), tasks, reward=reward)
    assert (result.version, result.n, result.failed, result.mean) == ("base", 4, 2, 3)
    assert result.metrics == {"odd": 0.5}
    # t(3) = 3.182446, and the standard error is sqrt(14 / 3) / 2.
    assert result.ci95 == pytest.approx((3 - 3.437435, 3 + 3.437435), abs=1e-5)
    assert [run.origin for run in store.runs()] == ["eval"] * 22


def test_the_difference_is_paired_over_tasks_that_both_versions_scored():
    difference = paired_difference(scored(1, 5, 9, 4, 7), scored(0.5, 4, 8.75, None, 7)[::-1])
    assert (difference.n, difference.mean) == (4, 0.4375)
    students = ttest_rel([1, 5, 9, 7], [0.5, 4, 8.75, 7]).confidence_interval()
    assert difference.ci95[0] < students.low and students.high < difference.ci95[1] < 9


def test_more_samples_of_a_task_do_not_count_as_more_tasks():
    ours, theirs = scored(1, 5, 9), scored(0, 1, 2)
    assert paired_difference(ours * 10, theirs * 10) == paired_difference(ours, theirs)
    assert paired_difference(ours[:1], theirs).ci95 is None


def test_versions_get_the_same_random_numbers(model):
    team = toy_team(model)
    version = train("magrpo", team, tasks=TASKS, steps=1, learning_rate=1e-12)
    result = evaluate(team, UNSEEN, version=version, against="base")
    assert result.ci95[0] < result.ci95[1]
    assert [run.output for run in result.runs] == [run.output for run in result.against.runs]
    assert result.difference.ci95[0] < result.difference.mean == 0 < result.difference.ci95[1]
    assert evaluate(team, UNSEEN, seed=1).mean != result.mean


def test_tasks_that_an_ancestor_trained_on_are_pointed_out(model, caplog):
    team = toy_team(model)
    train("magrpo", team, tasks=TASKS[:2], steps=1, samples=8)
    train("magrpo", team, tasks=TASKS[2:3], start="v1", steps=1, samples=8)
    tasks = [replace(Task(text), fields={"another": "column"}) for text in TASKS]
    assert evaluate(team, tasks, version="latest").seen == 3
    assert "v2 was trained on 3 of these tasks" in caplog.text


def test_an_evaluation_with_no_score_is_an_error_and_not_zero(provider):
    with pytest.raises(MaplFlowError, match=r"no verdict on base.*KeyError: 'answer'"):
        evaluate(single([provider.agent("a")]), ["x"], reward=lambda task, run: task.fields["answer"])


def test_an_evaluation_that_cannot_work_is_refused_before_any_call(provider):
    team = single([provider.agent("a")])
    with pytest.raises(InputError, match="has no reward"):
        evaluate(team, ["x"])
    with pytest.raises(InputError, match="Train one first"):
        evaluate(team, ["x"], reward=lambda task, run: 1, against="base")
    with pytest.raises(InputError, match="ground_truth"):
        evaluate(team, ["x"], reward="tools")
    assert provider.requests == []
