import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Run, Task
from mapl_flow.data.tasks.read import read_tasks
from mapl_flow.rewards import mathematics, score
from mapl_flow.rewards.mathematics import math


def run_of(output, task):
    task = task if isinstance(task, Task) else Task("A problem", {"answer": task})
    return Run("run", "team", task, output=output)


def scored(output, task, **options):
    run = run_of(output, task)
    return math(run.task, run, **options)


@pytest.mark.parametrize(
    ("output", "answer", "correct"),
    [
        ("9 * 2 = 18\n#### 18", "Nine twos.\n#### 18", 1),
        ("It is $5 and then $1345.\nA: $1,350", 1350, 1),
        ("**Final answer:** 18 eggs. That took 3 steps.", "18", 1),
        ("The answer is **$18.00**.", "18", 1),
        ("The answer is 18 m.", "18", 1),
        ("The answer is: 9 * 2 = 18", "18", 1),
        ("#### 1. Count the eggs\nShe has 3 hens, so she makes $18 a day.", "18", 1),
        ("The answer is\n$$\n\\frac{1}{2}\n$$", 0.5, 1),
        ("The answer is 0.00002", 2e-05, 1),
        ("The answer is 12", "1.20E+01", 1),
        ("The answer is 12", "12.0", 1),
        ("The answer is 12", "\uff11\uff12", 1),
        ("So $x = \\boxed{\\dfrac{2}{8}}$, in 3 steps.", "\\frac14", 1),
        ("The answer is $\\sqrt{18}$.", "3\\sqrt{2}", 1),
        ("\\boxed{(x+4)(x-1)}", "x^2 + 3x - 4", 1),
        ("$\\boxed{2}$ and $\\boxed{-1}$", "-1, 2", 1),
        ("First \\boxed{17}. No, wait: \\boxed{18}", "18", 1),
        ("First \\boxed{18}. No, wait: \\boxed{17}", "18", 0),
        ("\\boxed{17} or \\boxed{18}", "18", 0),
        ("\\boxed{(6, 3)}", "(3, 6)", 0),
        ("The answer is -18", "18", 0),
        ("The answer is 18.5", "18", 0),
        ("18 eggs at $2 each make 36", "18", 0),
        ("The answer is 18. The teammate's answer is correct.", "18", 1),
        ("The teammate's answer is correct. Janet makes $18 a day.", "18", 1),
        ("The answer is 18, so the teammate's 20 is wrong.", "18", 1),
        ("The answer is 18, so the teammate's 20 is wrong.", "20", 0),
        ("The answer is 18 dollars for the 9 eggs.", "18", 1),
        ("The answer is \\$18 (16 - 7 = 9 eggs).", "18", 1),
        ("The answer is $18 (9 eggs at $2 each).", "18", 1),
        ("The answer is 9 eggs * 2 dollars = 18 dollars.", "18", 1),
        ("The answer is $2 (x + 1)$ in all.", "2x + 2", 1),
        ("**Answer:** James runs 540 meters in 1 week.", "540", 1),
        ("**Answer:** In 1 week, James runs 540 meters.", "540", 1),
        ("Answer: The 3 boys finish in 18 hours.", "18", 1),
        ("Answer: Mrs. Jones has 18 eggs.", "18", 1),
        ("#### 2. **Find the money**\nJanet makes **$18** every day.", "18", 1),
        ("#### 1) Count\nJanet makes **$18** every day.", "18", 1),
        ("#### 18 eggs\nThat took 3 steps.", "18", 1),
        ("<answer>18</answer>", "18", 1),
        ("<answer>\nShe sells 9 eggs.\nShe makes 18 dollars.\n</answer> That took 3 steps.", "18", 1),
        ("The answer is Evelyn.", "\\text{Evelyn}", 1),
        ("The answer is $2$ or $3$.", "2, 3", 1),
        ("The answer is 2√3", "\\sqrt{12}", 1),
        ("The answer is 1 + 2√3 units.", "2\\sqrt{3} + 1", 1),
        ("The answer is 2√3 units.", "2", 0),
        ("The answer is 2√3 or 5 units.", "2\\sqrt{3}", 0),
        ("So the side is 2\\sqrt{3}.", "2√3", 1),
        ("The side is 2√3, so the area is 12.", "12", 1),
        ("The answer is 2.5π cm long", "\\frac{5\\pi}{2}", 1),
        ("\\boxed{√(x+1) + ∛8}", "2 + \\sqrt{x+1}", 1),
        ("\\boxed{x² + 10⁻¹}", "x^2 + 0.1", 1),
        ("The answer is 18 m².", "18", 1),
        ("\\boxed{1½}", "1.5", 1),
        ("\\boxed{2·15°}", "30", 1),
        ("\\boxed{(1, ∞)}", "(1, \\infty)", 1),
        ("I do not know.", "18", 0),
        ("", "0", 0),
    ],
)
def test_the_final_answer_is_compared_by_value(output, answer, correct):
    result = scored(output, answer)
    assert result.value == result.metrics["correct"] == correct


@pytest.mark.parametrize(
    "guesses",
    ["18 or 20", "18, or maybe 20", "18 eggs or 20 eggs", "18, 19, 20 eggs", "18 and 20", "$18, or else $20"],
)
def test_several_guesses_are_all_wrong(guesses):
    assert [scored(f"The answer is {guesses}.", answer).value for answer in ("18", "20")] == [0, 0]


def test_an_endless_answer_is_wrong_and_the_next_is_judged():
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(scored, "\\boxed{9^{9^{9^{9}}}}", "18", seconds=0.5).result(timeout=120)
    assert (result.value, result.metrics["stopped"]) == (0, 1)
    assert scored("\\boxed{36/2}", "18").value == 1


@pytest.mark.parametrize("piece", ["\\boxed{", "9", "answer is ", "#### ", " ", "\ud800"], ids=ascii)
def test_a_model_stuck_in_a_loop_gets_a_score(piece):
    assert scored(piece * 20_000, "18", seconds=0.5).value == 0


def test_a_judge_that_is_killed_from_outside_gives_a_missing_reward():
    assert scored("\\boxed{36/2}", "18").value == 1
    os.kill(mathematics._idle[-1]._process.pid, signal.SIGKILL)
    assert score(math, run_of("\\boxed{36/2}", "18")).value is None


@pytest.mark.parametrize("fields", [{}, {"answer": " "}, {"answer": ["1"]}, {"solution": "Add them up."}])
def test_a_task_without_an_answer_is_refused(fields):
    with pytest.raises(InputError, match='"answer", which the math reward needs'):
        math.check(["a"], [Task("A problem", fields)])


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match=r"mapl-flow\[math\]"):
        math.check(["a"], [])


def test_it_agrees_with_the_labels_of_gsm8ks_model_solutions(shared_data):
    agrees = [
        scored(model["solution"], task).value == model["is_correct"]
        for task in read_tasks(shared_data / "gsm8k" / "example_model_solutions.jsonl")
        for model in task.fields.values()
        if isinstance(model, dict)
    ]
    assert len(agrees) == 5276
    assert sum(agrees) / len(agrees) >= 0.995


def test_math500_solutions_are_right_however_their_answer_is_set(shared_data):
    tasks = read_tasks(shared_data / "math500" / "test.jsonl")
    assert [scored(task.fields["solution"], task).value for task in tasks] == [1] * 500
    # Identical text is accepted without math-verify, and this is not identical.
    assert all(scored(f"The answer is ${task.fields['answer']}$.", task).value for task in tasks[::5])


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "The answer is {}",
        "\\boxed{{{}}}",
        "\\boxed{{\\text{{{}}}, 2}}",
        "Answer: $1 < \\text{{{}}} < 3$",
    ],
)
def test_an_answer_is_never_run_as_python(tmp_path, form):
    result = scored(form.format(f"open({str(tmp_path / 'ran')!r},'w')"), "18")
    assert result.value == 0 and not (tmp_path / "ran").exists()
