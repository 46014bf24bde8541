"""Each folder in formats/ holds what one release wrote. Every later release must open it."""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from mapl_flow import InputError, Store, evaluate, load_team, replay, train
from mapl_flow.rewards import reward_name
from mapl_flow.store import curves
from toy_task import Steps, weights

FOLDERS = sorted(path.parent for path in Path(__file__).parents[1].glob("formats/*/expected.json"))


def summary(store):
    """What a program can read, in JSON's types."""

    def public(fields):
        return {key: value for key, value in fields if not key.startswith("_")}

    found = {
        "runs": [asdict(run, dict_factory=public) for run in store.runs()],
        "preferences": [asdict(one) for one in store.preferences()],
        "versions": [{**asdict(one), "artifacts": list(one.artifacts)} for one in store.versions("cases")],
        "trainings": [asdict(one) for one in curves.trainings(store, size=9)],
        "evaluations": [asdict(one) for one in store.releases.scores("cases")],
        "promotions": [asdict(one) for one in store.releases.history("cases")],
    }
    return json.loads(json.dumps(found, default=str))


def cut_to(found, expected):
    """A later release may add fields."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {key: cut_to(found[key], value) for key, value in expected.items()}
    if isinstance(expected, list) and isinstance(found, list):
        return [cut_to(one, other) for one, other in zip(found, expected, strict=True)]
    return found


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def store(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    with Store("store.db") as opened:
        yield opened


def test_the_store_and_its_spool_read_as_they_were_written(store, url, cli):
    expected = json.loads(Path("expected.json").read_text())
    assert len(store.writer.spool.waiting()) == 5
    assert cli("store", "copy", "store.db", url, "--weights", "copied").code == 0
    with Store(url, weights="copied") as copied:
        for one in (store, copied):
            assert cut_to(summary(one), expected) == expected


def test_its_run_replays_from_the_log_at_its_version(store):
    (judged,) = store.runs(origin="eval")
    again = replay(load_team("team/team.yaml", store=store), judged)
    assert (again.version, again.drift, {call.answered_by for call in again.calls}) == ("v1", (), {"log"})


def test_the_team_runs_at_its_live_version_and_resumes_its_training(store):
    pytest.importorskip("torch")
    team, trained = load_team("team/team.yaml", store=store), store.version("cases", "live")
    (judged,) = store.runs(origin="eval")
    changed = replay(team, judged, replace={"low": "A0A0"})
    assert (changed.status, changed.calls[1].version, changed.calls[1].answered_by) == ("ok", "v1", None)

    steps = Steps()
    resumed = train(
        "magrpo", team, tasks="tasks.csv", store=store, resume=True, hooks=[steps], progress=False
    )
    assert (resumed.name, resumed.parent, resumed.steps, len(steps.metrics)) == ("v2", "v1", 2, 1)
    assert weights(resumed).keys() == weights(trained).keys() and weights(resumed) != weights(trained)


def test_its_training_is_not_resumed_over_an_edit(store):
    pytest.importorskip("torch")
    file = Path("team/team.yaml")
    file.write_text(file.read_text().replace('system: "A"', 'system: "B"'))
    with pytest.raises(InputError, match='stopped: "system" of agent "up"'):
        train("magrpo", load_team(file, store=store), tasks="tasks.csv", store=store, resume=True)


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="The names of release 0.1 hash this Python's bytecode."
)
def test_its_evaluations_trainings_and_scores_count_beside_new_ones(store):
    pytest.importorskip("torch")
    team = load_team("team/team.yaml", store=store)
    evaluate(team, ["012"], version="base", store=store, progress=False)
    evaluations, name = store.releases.scores("cases"), reward_name(team.reward)
    assert [(one.version, one.reward) for one in evaluations] == [("base", name), ("v1", name)]
    assert {one.reward for one in store.trainings.unfinished("cases", "magrpo")} == {name}
    assert {given.name for run in store.runs(origin="rollout") for given in run.feedback} == {name}
