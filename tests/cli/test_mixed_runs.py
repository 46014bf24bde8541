"""A run that several versions answered stops no job, and is no training data."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mapl_flow import InputError, Store, credit, load_team, record
from mapl_flow.core.records import MIXED
from mapl_flow.data.feedback.logs import logged_runs


@pytest.fixture
def team(provider, store):
    Path("reward.py").write_text("def score(task, run):\n    return float('Good' in run.output)\n")
    text = f"name: t\nmodel: openai/m\napi_base: {provider.url}\nagents:\n  a: {{}}\n"
    Path("team.yaml").write_text(f"{text}reward: reward.py:score\n")
    return load_team("team.yaml", store=store)


def logged(team, store, version):
    with Store("other/store.db") as other:
        with record(other) as recording:
            team.invoke(f"Asked at {version}")
        run = other.run(recording.run_ids[0])
    store.writer.submit(run := replace(run, version=version)).result()
    store.add_reward(run.id, False)
    return run.id


@pytest.mark.parametrize("command", ["blame", "credit", "branch"])
@pytest.mark.parametrize("are_named", [False, True])
def test_a_command_goes_on_with_the_other_runs(team, store, cli, command, are_named):
    plain, mixed = (logged(team, store, version) for version in ("base", MIXED))
    cli(command, "team.yaml", *([mixed, plain] if are_named else ["--limit", "1"]), "--yes")
    assert {run.source for run in store.runs(origin="counterfactual")} == {plain}


def test_alone_it_is_refused_with_the_reason(team, store):
    with pytest.raises(InputError, match="1 run that several versions answered"):
        credit(team, logged(team, store, MIXED), store=store)


def test_a_version_that_is_named_mixed_is_like_any_other(team, store, cli):
    named, mixed = (logged(team, store, version) for version in ("mixed", MIXED))
    assert [run.id for run in logged_runs(store, "t", [])] == [named]
    for kind, rows in (("kto", 1), ("runs", 2)):
        assert cli("export", kind, "--output", f"{kind}.jsonl").code == 0
        assert len(list(map(json.loads, Path(f"{kind}.jsonl").read_text().splitlines()))) == rows
    assert cli("score", "team.yaml", "--version", "mixed", "--yes").code == 0
    assert [len(store.run(one).feedback) for one in (named, mixed)] == [2, 1]
