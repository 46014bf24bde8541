"""`kill -9` at seeded moments, and many processes on one store."""

import multiprocessing
import os
import random
import signal
from collections import Counter
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import create_engine, inspect, text

import victims
from mapl_flow import Call, InputError, Run, Store, Task, import_logs, train
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.data import own_format as own
from mapl_flow.store import curves
from mapl_flow.store.database import VERSION_TABLE, alembic_config, parse_url
from mapl_flow.store.spool_entries import Spooled
from mapl_flow.training.trainer import CHECKPOINT
from toy_task import toy_team, weights
from victims import TRAINING, Child, Fuse


@pytest.fixture
def store(either_store):
    return either_store


def fuses(number, least, most, *about):
    draw = random.Random(number)
    effects = draw.sample(range(least, most), number)
    return [Fuse(n, draw.choice([0, draw.uniform(0, 0.002)]), about or ("",)) for n in effects]


def killed(program, *arguments):
    child = Child(program, *arguments)
    said = child.all_it_said()
    assert child.process.exitcode == -signal.SIGKILL
    return said


def ids(said, kind):
    return {value for key, value in said if key == kind}


def assert_holds(store, said):
    runs = {run.id: run for run in store.runs()}
    ended = [run for run in runs.values() if run.status == "ok"]
    assert ids(said, "run") <= {run.id for run in ended}
    assert all((len(run.calls), run.tags, len(run.feedback) < 2) == (2, ("tag",), True) for run in ended)
    assert all(runs[one].reward == 1 for one in ids(said, "reward"))
    assert ids(said, "preference") <= {one.winner for one in store.preferences()}


def logged(number):
    for i in range(number):
        messages = ({"role": "user", "content": str(i)},)
        calls = tuple(Call(new_id(), agent, f"{agent}#0:0", messages=messages) for agent in "ab")
        yield Run(new_id(), "t", Task(str(i)), calls=calls, tags=("x",), feedback=(Feedback(i),))


def test_a_killed_import_leaves_whole_runs_and_is_finished_by_another(store, url):
    runs = list(logged(400))
    with Path("runs.jsonl").open("w") as file:
        own.write(store, runs, file)
    counts = []
    for fuse in fuses(12, 1, 22, "INSERT"):
        killed(victims.importing_logs, url, "runs.jsonl", fuse)
        counts.append(len(stored := list(store.runs())))
        assert stored == runs[: len(stored)]
    assert len(set(counts)) > 5
    assert import_logs("runs.jsonl", store=store).runs == 400 - counts[-1]
    assert list(store.runs()) == runs


def test_a_process_that_is_killed_as_it_empties_the_spool_leaves_each_entry_once(store, url):
    runs, spool = list(logged(100)), store.writer.spool
    assert not store.preferences()
    for run in runs:
        spool.add(Spooled("run", run.id, run))
        spool.add(Spooled.of(run.id, Feedback(-1)))
    for fuse in fuses(8, 1, 40, ".json"):
        killed(victims.opening, url, fuse)
    assert 0 < len(spool.waiting()) < 200
    assert [(run.calls, len(run.feedback)) for run in store.runs()] == [(run.calls, 2) for run in runs]


def test_a_killed_training_lists_no_half_written_version_and_resumes_to_the_same_weights(store, url, model):
    unbroken = weights(train("magrpo", toy_team(model), store=Store("other/store.db"), **TRAINING))
    said, left = [], Counter()
    kills, versions = 0, []
    # A training that has little left to do may end before its fuse does. The last fuse never ends.
    waiting = [Fuse(0), *fuses(28, 8, 36, "weights", "trainings", "versions")]
    while kills < 12 or not versions:
        fuse = waiting.pop()
        child = Child(victims.training, url, model, fuse)
        said += (own := child.all_it_said())
        assert child.process.exitcode == -signal.SIGKILL or ids(own, "version")
        kills += bool(child.process.exitcode)
        versions = store.versions("toy")
        assert ids(said, "version") <= {version.name for version in versions}
        assert all(weights(version) == unbroken for version in versions)
        for progress in curves.trainings(store, size=100):
            assert progress.record.status == ("finished" if progress.version else "abandoned")
            if progress.record.id in ids(own, "training") and not progress.version:
                left[has_one := (store.trainings.folder(progress.record) / CHECKPOINT).exists()] += 1
                assert has_one or not ids(own, "checkpoint")
    assert left[True]
    assert not [path for one in versions for path in one.artifacts["up"].path.parent.rglob("*partial*")]


def test_what_a_live_process_is_doing_is_not_abandoned_even_while_it_is_stopped(store, url, model, cli):
    app, trainer = Child(victims.stuck, url), Child(victims.training, url, model)
    run_id, (_, training) = app.hear(), trainer.hear()
    os.kill(app.process.pid, signal.SIGSTOP)
    (progress,) = curves.trainings(store, size=9)
    assert (list(store.runs()), progress.record.status) == ([], "running")
    with pytest.raises(InputError, match=f"{training[:8]}, is still running"):
        store.trainings.running(progress.record).__enter__()

    for child in (app, trainer):
        child.process.kill()
        child.process.join()
    (line,) = cli("runs", "list", "--store", url, "--status", "abandoned", "--json").lines
    assert (line["id"], line["input"], store.run(run_id).thread) == (run_id, "NEVER ENDS", "stuck")
    assert [one.record.status for one in curves.trainings(store, size=9)] == ["abandoned"]
    assert not [path for path in store.writer.spool.folder.rglob("*") if path.suffix == ".json"]


@pytest.mark.parametrize("revision", [None, "0001"])
def test_a_migration_that_is_killed_leaves_the_store_as_it_was(url, revision):
    engine = create_engine(parse_url(url))
    if revision:
        with engine.begin() as connection:
            command.upgrade(alembic_config(connection), revision)

    def schema():
        with engine.connect() as connection:
            found = inspect(connection)
            columns = {name: len(found.get_columns(name)) for name in found.get_table_names()}
            return columns, columns and connection.scalar(text(f"SELECT * FROM {VERSION_TABLE}"))

    before = schema()
    for fuse in (Fuse(1, about=(f"UPDATE {VERSION_TABLE}",)), Fuse(1, about=("ix_spans_trace",))):
        killed(victims.opening, url, fuse)
        assert schema() == before
    engine.dispose()
    with Store(url) as store:
        assert list(store.runs()) == []


def test_eight_processes_that_start_on_an_empty_store_together_lose_nothing(url):
    barrier = multiprocessing.get_context("forkserver").Barrier(8)
    children = [Child(victims.recording_with_others, url, 8, barrier) for _ in range(8)]
    said = [one for child in children for one in child.all_it_said()]
    assert ([child.process.exitcode for child in children], ids(said, "lost")) == ([0] * 8, {0})
    with Store(url) as store:
        assert not store.writer.spool.waiting()
        assert_holds(store, said)
        assert (len(list(store.runs(calls=False))), len(store.preferences())) == (128, 64)


def test_forked_workers_record_beside_their_parent(store, url):
    child = Child(victims.forking_workers, url)
    said = child.all_it_said()
    assert (child.process.exitcode, len(said)) == (0, 12)
    assert {run.id for run in store.runs(status="ok")} == set(said)


def test_a_worker_that_is_forked_during_a_write_stores_its_own_runs_before_it_exits(store, url):
    assert killed(victims.forking_in_a_write, url) == [0]
    ended = [(run.input, run.status) for run in store.runs() if run.status != "abandoned"]
    assert ended == [("worker", "ok")]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_full_disk_stops_no_app_and_the_next_process_stores_what_the_spool_took(store, url):
    *kept, at_risk = killed(victims.on_a_full_disk, url, 20_000)
    assert (len(store.writer.spool.waiting()), at_risk) == (1, True)
    assert [run.id for run in store.runs()] == kept
    assert not list(store.writer.spool.folder.rglob("*.partial"))
