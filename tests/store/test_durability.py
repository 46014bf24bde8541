"""What is refused untouched, what is on disk before it is listed, and what an open store holds."""

import atexit
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from langchain_core.language_models import FakeListChatModel
from safetensors.torch import load_file, save_file
from sqlalchemy import create_engine, event, inspect, make_url, text

import apps
from mapl_flow import Artifact, Hooks, InputError, MaplFlowError, Store, Trainer, record, train
from mapl_flow.core.records import Feedback
from mapl_flow.store import curves, tables
from mapl_flow.store.database import VERSION_TABLE, parse_url
from mapl_flow.training.trainer import CHECKPOINT
from outages import APP, LLM, ask, only_postgresql
from stores import add
from toy_task import TASKS, StopAfter, toy_team

BRIEF = {"tasks": TASKS[:1], "samples": 4, "progress": False}


def content(url):
    """A file's bytes, or a server's rows with the transaction that last wrote each."""
    if url.startswith("sqlite"):
        return Path(make_url(url).database).read_bytes()
    engine = create_engine(parse_url(url))
    with engine.connect() as connection:
        names = inspect(connection).get_table_names()
        found = {name: connection.execute(text(f"SELECT xmin, * FROM {name}")).all() for name in names}
    engine.dispose()
    return found


def make_newer(store):
    with store.database.transaction(write=True) as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))


def test_a_store_from_a_newer_release_is_refused_untouched(url, cli, caplog):
    with Store(url) as store:
        run = add(store)
        make_newer(store)
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(make_url(url).database)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
    before = content(url)
    Path("chats.jsonl").write_text('{"prompt": "q", "completion": "a"}')
    for command in (["runs", "list"], ["feedback", run.id, "--reward", 1], ["import", "chats.jsonl"]):
        result = cli(*command, "--store", url)
        assert (result.code, "newer mapl-flow. Upgrade" in result.err) == (2, True)
    with Store(url) as store:
        spooled = ask(store, "An app goes on.")
        assert "newer mapl-flow" in caplog.text and content(url) == before
        assert [run.id for run in store.writer.waiting_runs(spooled)] == [spooled]
        store.writer.spool.remove({spooled})
        store.writer.outage = None


def test_a_newer_store_is_untouched_even_if_its_process_died_with_its_log_unmerged(store):
    make_newer(store)
    files = [Path(f"copy 100%.db{end}") for end in ("", "-wal")]
    for file, end in zip(files, ("", "-wal"), strict=True):
        shutil.copy(f"{store.database.file}{end}", file)
    before = [file.read_bytes() for file in files]
    with Store(files[0]) as newer, pytest.raises(InputError, match="newer mapl-flow"):
        list(newer.runs())
    assert [file.read_bytes() for file in files] == before


def test_a_process_stops_writing_once_a_newer_release_has_migrated_its_store(url):
    with Store(url) as store:
        make_newer(store)
        with pytest.raises(InputError, match="newer mapl-flow"):
            add(store)
        assert list(store.runs()) == []


def test_a_migration_that_fails_midway_changes_nothing(url):
    engine = create_engine(parse_url(url))
    with engine.begin() as connection:
        # The last table that the migrations make.
        connection.execute(text("CREATE TABLE spans (theirs INTEGER)"))
    with Store(url) as store, pytest.raises(InputError, match=r"cannot hold a store.*spans"):
        list(store.runs())
    assert inspect(engine).get_table_names() == ["spans"]
    engine.dispose()


def test_odd_text_is_recorded_labelled_and_found_again(url):
    odd = "a\0b\ud800"
    graph = apps.conversation(FakeListChatModel(responses=[odd]))
    with Store(url) as store:
        with record(store, team=odd, tags=[odd]) as recording:
            graph.invoke({"messages": [("user", odd)]}, {"configurable": {"thread_id": odd}})
        store.add_reward(recording.run_ids[0], 1, name=odd, metrics={odd: 1})
        store.add_correction(recording.run_ids[0], odd * 2, name=odd)
        with pytest.raises(InputError, match="finite"):
            store.add_reward(recording.run_ids[0], 1, metrics={"gap": float("nan")})
        (run,) = store.runs(team=odd, tag=odd, thread=odd)
    assert (run.input, run.output, run.metrics, run.corrections[0].text) == (odd, odd, {odd: 1}, odd * 2)


def test_a_run_is_on_disk_from_its_start_and_a_closed_store_leaves_no_file(store):
    def noted(_):
        return {"output": store.writer.waiting_runs(recording.run_ids[0])[0].status}

    with record(store) as recording:
        assert apps.chain(("look", noted)).invoke({"input": "x"})["output"] == "abandoned"
    store.close()
    assert [path.name for path in store.writer.spool.folder.rglob("*")] == ["processes"]
    assert [run.status for run in store.runs()] == ["ok"]


def test_a_redact_that_asks_a_model_makes_no_run(store):
    recording = record(store, redact=lambda _: LLM.invoke("Hide it.").text).start()
    APP.invoke({"input": "private"})
    recording.stop()
    assert [run.input for run in store.runs()] == ["An answer."]


class Writes(Trainer):
    def fit(self, training):
        training.use(training.logged_runs())
        (training.folder / "low").mkdir()
        (training.folder / "low" / "weights").write_text("1")
        return {"low": Artifact("adapter", training.folder / "low")}


@pytest.fixture
def synced(monkeypatch):
    """The files and folders that have been synced, by their numbers on disk."""
    seen, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (fsync(descriptor), seen.append(os.fstat(descriptor).st_ino))
    )
    return seen


def test_a_version_is_on_disk_before_it_is_listed_and_learns_from_no_abandoned_run(
    store, model, monkeypatch, synced
):
    monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: Writes)
    kept, _ = (add(store, team="toy", status=one, feedback=(Feedback(1),)) for one in ("ok", "abandoned"))
    in_time = set()

    @event.listens_for(store.database.engine, "before_execute")
    def listing(_, statement, *__):
        if getattr(statement, "table", None) is tables.versions:
            in_time.update(synced)

    version = train("writes", toy_team(model), store=store, progress=False)
    folder = store.trainings.weights
    assert {path.stat().st_ino for path in (folder, *folder.rglob("*"))} <= in_time
    assert version.runs == (kept.id,)
    # As after Ctrl-C just past the commit.
    store.trainings.stop(version.training, "interrupted", None)
    assert not store.trainings.unfinished("toy", version.algorithm)


def test_a_checkpoint_is_on_disk_when_it_is_announced_and_a_bad_one_is_explained(store, model, synced):
    class Check(Hooks):
        def on_checkpoint(self, step, path):
            self.path, self.was_synced = path, synced[-2:] == [path.stat().st_ino, path.parent.stat().st_ino]

    check, settings = Check(), {"store": store, "steps": 3, **BRIEF}
    with pytest.raises(KeyboardInterrupt):
        train("magrpo", toy_team(model), hooks=[check, StopAfter(1)], **settings)
    assert check.was_synced and curves.trainings(store, size=1)[0].record.status == "interrupted"

    save_file(load_file(check.path), check.path, {"format": "2"})
    with pytest.raises(InputError, match="newer mapl-flow"):
        train("magrpo", toy_team(model), resume=True, **settings)
    check.path.write_bytes(check.path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{CHECKPOINT} is damaged"):
        train("magrpo", toy_team(model), resume=True, **settings)


def test_a_secret_setting_is_not_stored_and_is_asked_for_again(store, model, monkeypatch):
    class Calls(Writes):
        api_key: str

        def fit(self, training):
            if not training.checkpoint.exists():
                training.checkpoint.touch()
                raise MaplFlowError("Stopped.")
            return super().fit(training)

    monkeypatch.setattr("mapl_flow.training.train.load_plugin", lambda *_: Calls)
    with pytest.raises(MaplFlowError, match="Stopped"):
        train("calls", toy_team(model), store=store, api_key="hunter2")
    with pytest.raises(InputError, match='"api_key" holds a secret'):
        train("calls", toy_team(model), store=store, resume=True)
    train("calls", toy_team(model), store=store, resume=True, api_key="hunter2")
    assert not any(b"hunter2" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


@only_postgresql
def test_an_app_that_opens_its_store_for_each_request_piles_up_no_connections_or_exit_hooks(url):
    stores = [Store(url) for _ in range(5)]
    ask(stores[0], "first")
    slots = atexit._ncallbacks()
    for store in stores:
        ask(store, "next")
    with store, store.database.transaction() as connection:
        held = connection.scalar(
            text("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
        )
    assert held <= 2 and atexit._ncallbacks() == slots
