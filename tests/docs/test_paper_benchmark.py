import importlib
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_gains_are_paired_by_task_and_seeds_are_averaged_within_one():
    report = importlib.import_module("paper_report")

    def seed(*rewards):
        return report.Result(3, {str(task): (reward, 1) for task, reward in enumerate(rewards)})

    results = {
        "parallel": [seed(0, 1, 2), seed(0, 1, 2)],
        "magrpo": [seed(4, 5, 6), seed(4, 5, 6)],
        "mapl": [seed(0, 2, 4), seed(2, 4, 6)],
    }
    # The gains are 1, 2 and 3, and 4.3027 / sqrt(3) = 2.4841.
    row = "| `mapl` | 3.000 (-1.968 to 7.968) | +2.000 (-0.484 to +4.484) | 50% | 1.000 | 3 | 2.000, 4.000 |"
    assert report.table(results, "exact", ["magrpo", "mapl"]).splitlines()[-1] == row


def test_the_command_trains_evaluates_draws_and_pays_for_nothing_twice(model, monkeypatch, capsys):
    paper = importlib.import_module("paper")
    load_team = paper.load_team

    def with_a_reward_that_random_text_can_earn(file):
        team = load_team(file)
        team.reward = lambda task, run: sum(run.calls[0].completion_ids) / 4000
        return team

    monkeypatch.setattr(paper, "load_team", with_a_reward_that_random_text_can_earn)
    size = ["--shortest", "3", "--unseen", "2", "--steps", "1", "--samples", "2"]
    given = ["--model", model.removeprefix("local/"), "--tasks", str(ROOT / "examples/tools/tasks.jsonl")]
    monkeypatch.setattr(sys, "argv", ["paper", "demo", *given, *size, "--methods", "parallel", "mapl"])
    paper.main()
    first = capsys.readouterr().out
    assert "| `mapl` |" in first
    assert len(ElementTree.parse(next(Path().glob("**/plot.svg"))).findall("{*}circle")) == 2

    monkeypatch.setattr(paper, "measure", None)
    paper.main()
    assert capsys.readouterr().out == first
