import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from mapl_flow import Team, read_tasks, record

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_gains_are_paired_by_task_and_seeds_are_averaged_within_one():
    report = importlib.import_module("paper_report")

    def seed(*rewards):
        return report.Result(3, {str(task): (reward, 1, 0) for task, reward in enumerate(rewards)})

    results = {
        "parallel": [seed(0, 1, 2), seed(0, 1, 2)],
        "magrpo": [seed(4, 5, 6), seed(4, 5, 6)],
        "mapl": [seed(0, 2, 4), seed(2, 4, 6)],
    }
    # The gains are 1, 2 and 3, and 4.3027 / sqrt(3) = 2.4841.
    row = "| `mapl` | 3.000 (-1.968 to 7.968) | +2.000 (-0.484 to +4.484) | 50% | 1.000 | 0% | 3 |"
    assert report.table(results, "exact", ["magrpo", "mapl"]).splitlines()[-1] == f"{row} 2.000, 4.000 |"


def test_the_command_trains_evaluates_draws_and_pays_for_nothing_twice(model, monkeypatch, capsys):
    paper = importlib.import_module("paper")
    example_team = paper.example_team

    def with_a_reward_that_random_text_can_earn(*arguments):
        team = example_team(*arguments)
        team.reward = lambda task, run: sum(run.calls[0].completion_ids) / 4000
        return team

    monkeypatch.setattr(paper, "example_team", with_a_reward_that_random_text_can_earn)
    size = ["--shortest", "3", "--unseen", "2", "--steps", "1", "--samples", "2"]
    given = ["--model", model.removeprefix("local/"), "--tasks", str(ROOT / "examples/tools/tasks.jsonl")]
    monkeypatch.setattr(sys, "argv", ["paper", "demo", *given, *size, "--methods", "parallel", "mapl"])
    paper.main()
    first = capsys.readouterr().out
    assert "| `mapl` |" in first
    assert len(ElementTree.parse(next(Path().glob("**/plot.svg"))).findall("{*}circle")) == 2

    monkeypatch.setattr(paper, "measure", lambda *_: pytest.fail("It is measured again."))
    paper.main()
    assert capsys.readouterr().out == first


def test_sfts_demonstrations_have_the_teams_own_prompts_and_are_exactly_right(model, store, shared_data):
    team = importlib.import_module("learning").example_team("bfcl", model.removeprefix("local/"), Path())
    tasks = read_tasks(shared_data / "bfcl" / "BFCL_v4_parallel.json", limit=50)
    for _ in range(2):
        importlib.import_module("demonstrations").log_right_calls(team, tasks, store)
    shown = list(store.runs())
    assert [team.reward(run.task, run).metrics["exact"] for run in shown] == [1] * 50
    with record(store) as recording:
        team.invoke(shown[0].task)
    made = store.run(recording.run_ids[0])
    assert {c.agent: c.messages for c in made.calls} == {c.agent: c.messages for c in shown[0].calls}


def test_the_extraction_tasks_that_are_scored_share_no_value_with_those_for_training():
    notes = importlib.import_module("extraction").notes
    seen, unseen = (
        {v for note in notes(96, unseen=own) for v in note.fields.values()} for own in (False, True)
    )
    assert seen and unseen and not seen & unseen


@pytest.mark.parametrize("name", ["bfcl", "routing", "scma"])
def test_an_experiment_of_each_script_runs_at_its_tiny_size(name, model, shared_data, monkeypatch, capsys):
    """In this process, on a random model, and with a reward that its text can earn."""
    experiments, build = importlib.import_module("experiments"), Team.__init__

    def with_any_reward(team, *arguments, **settings):
        build(team, *arguments, **settings | {"reward": lambda _, run: 1 + sum(map(ord, run.output)) / 4000})

    def run(command, check):
        if "warmup=1" in command:
            command.insert(command.index("warmup=1"), "encoder=words")
        monkeypatch.setattr(sys, "argv", [*command[1:], "--model", model.removeprefix("local/")])
        importlib.import_module(Path(command[1]).stem).main()
        return SimpleNamespace(returncode=0)

    files = ["bfcl/BFCL_v4_parallel.json"] * (name == "bfcl")
    monkeypatch.setattr(Team, "__init__", with_any_reward)
    monkeypatch.setattr(experiments, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(sys, "argv", ["experiments", name, *(str(shared_data / f) for f in files), "--tiny"])
    experiments.main()
    assert "|---" in capsys.readouterr().out.replace("| ---", "|---")
    assert len(list(Path(".mapl-flow/experiments", name).glob("*/*-0.json"))) >= 2
