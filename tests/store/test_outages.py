"""The database goes away, hangs or fills up. The app goes on, and each run reaches the store once."""

import errno
import json
import math
import re
import shutil
import threading
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from uuid import UUID, uuid4

import pytest
from langgraph.types import Command
from sqlalchemy import event, select

import apps
from mapl_flow import Call, InputError, MaplFlowError, Run, Store, Task, record
from mapl_flow.core import team_redaction
from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.store import arrivals, database, listening, outages, tables, writer
from mapl_flow.store.copying import copy_store
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.patience import patience
from mapl_flow.store.run_rows import write_runs
from mapl_flow.store.spool_entries import Spooled
from outages import (
    APP,
    LLM,
    ask,
    only_postgresql,
    spool_text,
    stop_thread,
    until,
)
from stores import add

WAITS_FOR_ME = "SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
only_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def call(**fields):
    return Call(new_id(), "a", "a#0:0", **fields)


@only_postgresql
def test_runs_wait_redacted_while_the_database_is_away_and_go_in_by_themselves(fault, caplog):
    store = fault.store
    ids = [ask(store, "before")]
    fault.cut()
    # By its URL, so that each block opens the store anew.
    ids += [
        ask(fault.url, f"{i} private", redact=lambda text: text.replace("private", "-")) for i in range(5)
    ]
    assert ("4 -" in spool_text(store), "private" in spool_text(store)) == (True, False)
    with pytest.raises(MaplFlowError, match="could not be used"):
        list(store.runs())
    fault.restore()
    until(lambda: "is back" in caplog.text and not store.writer.outage and not spool_text(store))
    assert (spool_text(store), store.writer.lost, "Runs wait in" in caplog.text) == ("", 0, True)
    ids.append(ask(store, "after"))
    assert spool_text(store) == ""
    assert [(run.id, len(run.calls)) for run in store.runs()] == [(one, 1) for one in ids]


def test_a_store_that_hangs_holds_up_no_block_and_takes_feedback(fault, monkeypatch, caplog):
    store = fault.store
    with monkeypatch.context() as patch:
        patch.setattr(writer, "PATIENCE", 0.05)
        fault.hang()
        good, bad = ask(store, "same"), ask(store, "same")
        store.add_reward(good[:8], 1)
        store.add_correction(bad, "Better.")
        store.add_preference(good, bad)
        with pytest.raises(InputError, match='no agent "nobody"'):
            store.add_reward(good, 1, agent="nobody")
    assert re.search("has not answered|is locked", caplog.text) and len(store.writer.spool.waiting()) == 5
    fault.restore()
    assert [(run.id, len(run.feedback), len(run.corrections)) for run in store.runs()] == [
        (good, 1, 0),
        (bad, 0, 1),
    ]
    assert [(one.winner, one.loser) for one in store.preferences()] == [(good, bad)]


@only_postgresql
def test_a_commit_whose_answer_never_comes_is_not_made_twice(fault):
    run = Run(new_id(), "t", Task("x"), calls=(call(),), feedback=(Feedback(1.0),))
    for write, sent in ((fault.store.writer.offer, run), (fault.store.writer.join, run)):
        fault.cut_after = b"COMMIT"
        write(sent if write.__name__ == "offer" else replace(sent, calls=(call(),), feedback=()))
        fault.store.writer.secure()
        until(lambda: not fault.store.writer.outage)
        assert fault.cut_after is None
    assert [(len(run.calls), len(run.feedback)) for run in fault.store.runs()] == [(2, 1)]


@only_postgresql
def test_an_app_starts_and_resumes_a_graph_while_its_store_is_away(fault):
    fault.cut()
    graph, store = apps.approval(LLM), Store(fault.url)
    with record(store) as first:
        graph.invoke({"input": "x"}, apps.THREAD)
    with record(store) as second:
        graph.invoke(Command(resume="yes"), apps.THREAD)
    fault.restore()
    assert [(run.id, run.status) for run in fault.store.runs()] == [(first.run_ids[0], "ok")]
    assert second.run_ids == first.run_ids
    until(lambda: not store.writer._thread)


@only_postgresql
def test_a_job_stops_when_its_store_goes_away_and_keeps_what_it_paid_for(fault):
    run = Run(new_id(), "t", Task("x"), calls=(call(),))
    scored = replace(run, feedback=(Feedback(1.0, "function"),))
    fault.cut()
    # As a reward might.
    Store(fault.url)
    for one in (run, scored):
        with pytest.raises(MaplFlowError, match="could not be used"):
            fault.store.writer.submit(one).result()
    fault.restore()
    assert list(fault.store.runs()) == [scored]


@only_sqlite
def test_a_full_database_fills_the_spool_and_then_memory_and_then_counts_each_loss(
    fault, monkeypatch, caplog
):
    monkeypatch.setenv("MAPL_FLOW_SPOOL_MB", "0.2")
    monkeypatch.setenv("MAPL_FLOW_SPOOL", "other-disk")
    store = Store(fault.url)

    def no_more_pages(connection, _):
        connection.execute("PRAGMA max_page_count = 1")

    event.listen(store.database.engine, "connect", no_more_pages)
    ids = [ask(store, str(i) * 15_000) for i in range(3)]
    assert "database or disk is full" in store.writer.outage and not store.writer.at_risk
    until(lambda: not store.writer.waiting)
    monkeypatch.setattr(writer, "_MOST_IN_MEMORY", 1)
    ids += [ask(store, str(i) * 15_000) for i in range(3, 6)]
    assert 100_000 < sum(file.stat().st_size for file in Path("other-disk").rglob("*.json")) <= 200_000
    assert "SPOOL_MB" in store.writer.at_risk and store.writer.lost == 2
    assert f"Run {ids[-1]} was not stored (2 lost so far)" in caplog.text
    with pytest.raises(MaplFlowError, match="SPOOL_MB"):
        store.add_reward(ids[0], 1, comment="long " * 20_000)
    event.remove(store.database.engine, "connect", no_more_pages)
    store.close()
    until(lambda: not store.writer._thread)
    assert ([run.id for run in store.runs()], store.writer.at_risk) == (ids[:4], None)


def test_with_no_spool_to_write_a_run_is_committed_before_its_caller_goes_on(url, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("MAPL_FLOW_SPOOL", "file/spool")
    with Store(url) as store:
        assert not store.teams()
        assert store.writer.offer(run := Run(new_id(), "t", Task("x")))
        assert store.database.scalars(select(tables.runs.c.id)) == [run.id]
    assert "could not be written" in caplog.text


def test_feedback_from_another_machine_waits_for_its_run_and_is_checked_against_it(url, monkeypatch, caplog):
    given = uuid4()
    good = Run(new_id(), "t", Task("x"), calls=(call(),), app_run_ids=(given.hex,))
    bad = Run(new_id(), "t", Task("x"))
    with Store(url) as here:
        monkeypatch.setenv("MAPL_FLOW_SPOOL", "elsewhere")
        with Store(url) as there:
            there.add_reward(given, 1, agent="a")
            there.add_reward(good.id, 0, agent="nobody")
            there.add_correction(good.id, "Better.")
            there.add_preference(given, bad.id)
            with pytest.raises(InputError, match="There is no run"):
                there.add_reward(good.id[:8], 1)
        for run in (good, bad):
            here.writer.submit(run).result()
        back = here.run(good.id)
        assert [(one.value, one.agent) for one in back.feedback] == [(1, "a")]
        assert [(one.call, one.agent, one.text) for one in back.corrections] == [
            (good.calls[0].id, "a", "Better.")
        ]
        assert [(one.winner, one.loser) for one in here.preferences()] == [(good.id, bad.id)]
        assert 'no agent "nobody"' in caplog.text and here.waiting_feedback() == {good.id[:8]: 1}


def test_whoever_names_an_unknown_run_is_told_and_hooks_hear_when_it_comes(store, monkeypatch, caplog):
    monkeypatch.setattr(listening, "_LEAST_SECONDS", 0.01)
    heard, known, run = [], add(store), Run(new_id(), "t", Task("x"), calls=(call(),))
    monkeypatch.setitem(listening.listeners, (store.database.name, "t"), lambda *told: heard.append(told))
    assert store.add_reward(known.id, 1) and not caplog.text
    heard.clear()
    assert store.add_reward(run.id, 0.5) is False and f'There is no run "{run.id[:8]}..."' in caplog.text
    assert store.add_preference(known.id, other := new_id()) is False
    store.add_correction(run.id, "Better.")
    assert store.waiting_feedback() == {run.id[:8]: 2, other[:8]: 1}
    store.writer.submit(run).result()
    until(lambda: len(heard) == 2)
    back = store.run(run.id)
    assert {event: told for event, *told in heard} == {
        "on_feedback": [back, back.feedback[0]],
        "on_label": [back, back.corrections[0]],
    }


def test_feedback_on_a_run_that_was_not_sampled_does_not_stay(url, monkeypatch, caplog):
    left_out, to_come = [uuid4(), uuid4()], new_id()
    with Store(url) as here:
        with record(here, sample=0):
            for given in left_out:
                APP.invoke({"input": "x"}, {"run_id": given})
        assert here.add_reward(left_out[0], 1) is False and not (here.waiting_feedback() or caplog.text)
        monkeypatch.setenv("MAPL_FLOW_SPOOL", "elsewhere")
        with Store(url) as there:
            for given in (left_out[1], to_come):
                there.add_reward(given, 1)
        ask(here, "sampled")
        assert list(here.waiting_feedback()) == [to_come[:8]]


def test_feedback_on_a_joined_run_meets_the_part_that_it_was_given_for(store):
    run_id = new_id()

    def part(agent, output):
        return Run(run_id, "t", Task("x"), calls=(Call(new_id(), agent, f"{agent}#0:0", output=output),))

    wrong = part("a", "wrong")
    store.add_correction(run_id, "Better.")
    store.add_reward(run_id, 1, agent="b")
    for parts in ([wrong, part("a", "a later answer")], [part("b", "last")]):
        for one in parts:
            store.writer.spool.add(Spooled("part", run_id, one))
        store.writer.flush()
    run = store.run(run_id)
    assert ([one.call for one in run.corrections], run.feedback[0].agent) == ([wrong.calls[0].id], "b")


def test_an_early_comment_passes_the_redact_of_a_team_that_its_giver_did_not_know(store, monkeypatch):
    run, said = Run(new_id(), "t", Task("x")), team_redaction.Named("t", Path("team.yaml"), "own.py:redact")
    store.add_reward(run.id, 1, comment="I am Ann")
    said.function = lambda text: text.replace("Ann", "-")
    monkeypatch.setitem(team_redaction.named, "t", said)
    store.writer.submit(run).result()
    assert store.run(run.id).feedback[0].comment == "I am -"


def test_a_reward_is_taken_back_while_the_store_hangs(fault, monkeypatch):
    store, stored = fault.store, add(fault.store).id
    for module in (writer, outages):
        monkeypatch.setattr(module, "PATIENCE", 0.05)
    store.add_reward(stored, 1, name="ann")
    fault.hang()
    spooled = ask(store, "x")
    store.add_reward(spooled, 1, giver="ann")
    for run in (stored, spooled):
        store.add_reward(run, 0, name="bob")
        store.take_back(run, "reward", name="ann")
    fault.restore()
    assert [[one.name for one in run.feedback] for run in store.runs()] == [["bob"], ["bob"]]


def test_feedback_that_waits_under_any_form_of_id_outlasts_a_copy(url):
    run = Run(new_id(), "t", Task("x"), app_run_ids=((own := UUID(int=7)).hex,))
    forms = [run.id.upper(), UUID(run.id), f"resp_{run.id}_{'0' * 12}", own, str(own)]
    with Store("source/store.db") as source, Store(url) as target:
        for value, form in enumerate(forms):
            assert source.add_reward(form, value, name=str(value)) is False
        for form in ("", run.id[:8], run.id * 3, "é" * 32, "ticket-7"):
            with pytest.raises(InputError, match="There is no run"):
                source.add_reward(form, 1)
        copy_store(source, target)
        target.writer.submit(run).result()
        assert sorted(one.value for one in target.run(run.id).feedback) == [0, 1, 2, 3, 4]
        assert not target.waiting_feedback()


def test_feedback_for_a_run_that_never_comes_is_dropped_in_the_end(store, monkeypatch, caplog):
    store.add_reward(never := new_id(), 1)
    later = arrivals.now() + timedelta(days=8)
    monkeypatch.setattr(arrivals, "now", lambda: later)
    store.add_reward(awaited := new_id(), 1)
    assert store.waiting_feedback() == {awaited[:8]: 1}
    assert f"Dropped the feedback for 1 run not stored in 7 days: {never[:8]}\n" in caplog.text


def test_every_wait_on_a_store_that_hangs_ends(fault, monkeypatch):
    store, run = fault.store, add(fault.store)
    for module in (writer, outages):
        monkeypatch.setattr(module, "PATIENCE", 0.05)
    fault.hang()
    with patience(0.05), pytest.raises(MaplFlowError, match=r"has not answered|is locked"):
        store.set_credits({})
    store.add_reward(run.id, 1)
    assert store.writer.outage
    fault.restore()
    assert store.run(run.id).reward == 1


def test_an_entry_that_is_added_again_or_late_changes_nothing(url):
    paused = Run(new_id(), "t", Task("x"), status="interrupted", calls=(call(),), latency=1)
    ended = replace(paused, status="ok", calls=(*paused.calls, call()), feedback=(Feedback(1.0),), latency=2)
    label = Feedback(0.5)
    with Store(url) as store:
        for _ in range(2):
            for run in (paused, ended, paused, replace(paused, status="abandoned", calls=(), latency=0)):
                store.writer.spool.add(Spooled("run", run.id, run))
            store.writer.spool.add(Spooled.of(ended.id, label))
            assert list(store.runs()) == [replace(ended, feedback=(*ended.feedback, label))]


@only_postgresql
@pytest.mark.parametrize("kind", ["part", "run"])
def test_two_machines_that_store_a_new_run_at_once_lose_no_call(url, monkeypatch, kind):
    ours = Run(new_id(), "t", Task("x"), calls=(call(),))
    theirs = replace(ours, calls=(call(),))

    def overtaken(*arguments, **options):
        monkeypatch.setattr(arrivals, "write_runs", write_runs)
        with store.database.transaction(write=True) as connection:
            arrivals.add_entries(connection, [Spooled("part", ours.id, theirs)], Prefixes())
        write_runs(*arguments, **options)

    with Store(url) as store:
        monkeypatch.setattr(arrivals, "write_runs", overtaken)
        store.writer.spool.add(Spooled(kind, ours.id, ours))
        assert {one.id for one in store.run(ours.id).calls} == {ours.calls[0].id, theirs.calls[0].id}


def test_a_late_answer_reaches_a_run_that_others_have_joined(url):
    first = Run(new_id(), "t", Task("x"), calls=(call(),))
    second = replace(first, calls=(late := call(status="cancelled"),))
    answered = replace(second, calls=(replace(late, status="abandoned", output="Late."),), latency=1)
    with Store(url) as store:
        for part in (first, second):
            store.writer.join(part)
        before = store.run(first.id).calls
        for form in (answered, second):
            store.writer.offer(form)
        assert store.run(first.id).calls == (
            before[0],
            replace(before[1], status="abandoned", output="Late."),
        )
    assert before[1].address == "a#1:0"


@only_sqlite
def test_a_read_does_not_wait_long_for_a_store_that_takes_no_writes(fault, monkeypatch):
    for name in ("PATIENCE", "_READ_PATIENCE"):
        monkeypatch.setattr(writer, name, 0.05)
    # Waiting as long as a command does would never end.
    monkeypatch.setattr(database, "_BUSY_SECONDS", 3600)
    stored = add(fault.store)
    fault.hang()
    ask(fault.store, "waits")
    assert [run.id for run in fault.store.runs()] == [stored.id]


def test_odd_text_and_numbers_pass_through_the_spool_as_they_do_without_it(url):
    text = "\0 \ud800 \x01json: é"
    made = call(
        messages=({"role": "user", "content": text},), output=text, prompt_ids=(1, 2), logprobs=(-0.5,)
    )
    run = Run(new_id(), text, Task(text, {"gap": math.nan}), thread=text, tags=(text,), calls=(made,))
    with Store(url) as store:
        store.writer.spool.add(Spooled("run", run.id, run))
        back = store.run(run.id)
    assert math.isnan(back.task.fields["gap"]) and back.task.id == run.task.id
    assert replace(back, task=run.task) == run


def test_a_bad_entry_is_set_aside_and_a_newer_one_is_left_and_neither_holds_up_the_rest(url, caplog):
    with Store(url) as store:
        taken, spool = add(store, calls=(call(),)), store.writer.spool
        runs = [Run(new_id(), "t", Task("x"), calls=calls) for calls in ((), (), taken.calls, ())]
        for run in runs:
            spool.add(Spooled("run", run.id, run))
        damaged, newer, *_ = spool.waiting()
        damaged.write_bytes(damaged.read_bytes()[:50])
        newer.write_text(json.dumps({"mapl_flow_spool": 99}))
        assert [run.id for run in store.runs()] == [taken.id, runs[3].id]
        assert (spool.waiting(), store.writer.lost, caplog.text.count("newer mapl-flow")) == ([newer], 2, 1)
        spool.remove({run.id for run in runs})
        assert spool_text(store) == ""


def test_a_run_whose_end_was_half_written_reads_as_its_note():
    run = Run(new_id(), "t", Task("x"))
    note, end = (Spooled("run", run.id, one) for one in (replace(run, status="abandoned"), run))
    both = note.encoded() + end.encoded()
    assert (Spooled.decoded(both), Spooled.decoded(both[:-9])) == (end, note)


def spooled_run(store):
    run = Run(new_id(), "t", Task("x"))
    store.writer.spool.add(Spooled("run", run.id, run))
    return run


def test_an_outage_ends_though_other_processes_keep_adding_to_the_spool(store, monkeypatch):
    def add_one(_):
        spooled_run(store)

    monkeypatch.setattr(writer, "_RETRY_SECONDS", 0.01)
    assert not list(store.runs())
    event.listen(store.database.engine, "commit", add_one)
    store.writer.begin_outage("Away")
    until(lambda: not store.writer.outage)
    assert store.writer.spool.waiting()
    event.remove(store.database.engine, "commit", add_one)


def test_an_app_that_starts_takes_in_what_an_earlier_one_left(store, monkeypatch):
    monkeypatch.setattr(writer, "_LEFT_SECONDS", 0)
    monkeypatch.setattr(writer, "_BATCH", 2)
    runs, recording = [spooled_run(store) for _ in range(5)], record(store).start()
    until(lambda: not store.writer.spool.waiting())
    recording.stop()
    assert list(store.runs()) == runs


def test_feedback_on_a_stored_run_does_not_wait_for_the_spool(store):
    run = add(store)
    spooled_run(store)
    store.add_reward(run.id, 1)
    assert (len(store.writer.spool.waiting()), store.run(run.id).reward) == (1, 1)


def test_feedback_is_kept_for_a_run_that_is_behind_it_in_the_spool_or_cannot_be_read(store, monkeypatch):
    monkeypatch.setattr(writer, "_BATCH", 1)
    spool, (behind, newer) = store.writer.spool, (spooled_run(store), spooled_run(store))
    for run in (behind, newer):
        spool.add(Spooled.of(run.id, Feedback(1.0)))
    first, second, *_ = spool.waiting()
    readable = second.read_bytes()
    # As when the clock is set back between the two.
    first.rename(first.with_name(f"9{first.name[1:]}"))
    second.write_text(json.dumps({"mapl_flow_spool": 99}))
    assert [(run.id, run.reward) for run in store.runs()] == [(behind.id, 1)]
    assert (spool.waiting(), store.writer.lost) == ([second], 0)
    store.writer.submit(Spooled.decoded(readable).record).result()
    assert store.run(newer.id).reward == 1


@only_postgresql
def test_a_run_whose_first_write_commits_late_is_not_taken_for_lost(url):
    with Store(url) as store:
        add(store)
        run, reader = spooled_run(store), threading.Thread(target=store.writer.flush)
        with store.database.transaction(write=True) as late:
            write_runs(late, [run], ListWriter(Prefixes()))
            reader.start()
            until(lambda: late.exec_driver_sql(WAITS_FOR_ME).scalar())
        reader.join()
        assert (store.run(run.id), store.writer.lost, spool_text(store)) == (run, 0, "")


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EMFILE, "Too many open files")])
def test_a_passing_fault_in_reading_the_spool_is_logged_and_outlasted(store, monkeypatch, caplog, error):
    def fail(_):
        raise error

    monkeypatch.setattr(writer, "_RETRY_SECONDS", 0.01)
    run = spooled_run(store)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        patch.setattr(writer, "_LEFT_SECONDS", 0)
        store.writer.wake()
        until(lambda: store.writer.outage)
    until(lambda: not store.writer._thread)
    assert (spool_text(store), store.run(run.id), caplog.text.count("Runs wait in")) == ("", run, 1)


def test_an_outage_that_a_test_leaves_behind_can_be_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("MAPL_FLOW_SPOOL", "spool")
    (tmp_path / "file").touch()
    down = Store(tmp_path / "file" / "store.db").writer
    down.offer(Run(new_id(), "t", Task("x")))
    until(lambda: down.outage)
    thread = down._thread
    stop_thread(down)
    assert not (thread.is_alive() or down._thread) and len(down.spool.waiting()) == 1


def test_a_lock_that_another_user_leaves_in_the_spool_keeps_only_strangers_out(store):
    spooled_run(store)
    with store.writer.spool.turn():
        folder = store.writer.spool.folder
        assert [path.stat().st_mode & 0o777 for path in (folder, folder / "moving.lock")] == [0o700, 0o666]


def test_a_run_is_stored_when_no_thread_can_be_started(store, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    run = Run(new_id(), "t", Task("x"))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        store.writer.expect(run)
        store.writer.offer(run)
    assert list(store.runs()) == [run]


@only_sqlite
def test_a_spool_that_is_removed_under_a_running_app_is_made_again(fault):
    spool, run = fault.store.writer.spool, Run(new_id(), "t", Task("x"))
    spool.add(Spooled("run", run.id, replace(run, output="removed")))
    shutil.rmtree(spool.folder)
    spool.add(Spooled("run", run.id, run))
    assert list(fault.store.runs()) == [run]


def test_a_bound_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("MAPL_FLOW_SPOOL_MB", "1GB")
    with pytest.raises(InputError, match="number of megabytes"):
        Store()
