"""`runs delete`, on SQLite and on the PostgreSQL server at $TEST_POSTGRES_URL."""

import asyncio
import io
import json
import re
import sqlite3
import struct
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import String, select, text

from apps import chain
from mapl_flow import (
    Agent,
    Call,
    Deletion,
    InputError,
    MaplFlowError,
    Run,
    Store,
    Task,
    Team,
    Version,
    delete_runs,
    evaluate,
)
from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.records import Contribution, Feedback, new_id, now
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.versions import AgentSettings, Example
from mapl_flow.runtime.clients.revised_requests import revised_messages
from mapl_flow.runtime.revisions.revision import Revision
from mapl_flow.server.served import ModelName, Served
from mapl_flow.store import deleting_bytes, deleting_text, tables, ties
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.releases import Promotion, Scores
from mapl_flow.store.run_rows import write_runs
from mapl_flow.store.sealing import unseal
from mapl_flow.store.spool_entries import Spooled
from mapl_flow.store.trainings import TrainingRecord
from mapl_flow.training.hooks.auto_train_schedule import Rounds
from mapl_graphs import single
from outages import spool_text

SYSTEM = {"role": "system", "content": "Be brief."}
TOKEN = 0x5EC2E7AB


@pytest.fixture
def either(url):
    with Store(url) as opened:
        yield opened


def said(role, content):
    return {"role": role, "content": content}


def run_about(word, history=(), **own):
    """With `word` in every place that holds text."""
    messages = (SYSTEM, *history, said("user", word))
    call = Call(
        new_id(),
        "writer",
        "writer#0:0",
        messages=messages,
        tools=({"type": "function", "function": {"name": f"{word} tool"}},),
        output=f"{word} answer",
        reasoning=f"{word} thought",
        prompt_ids=(*range(128), TOKEN if word == "SENTINEL" else 7),
        _raw={"result": [f"{word} raw {i}" for i in range(4)]},
    )
    start = {"values": {"notes": [SYSTEM, *(said("user", f"{word} note {i}") for i in range(4))]}}
    task = Task(word, {"column": f"{word} field"}, tuple(history))
    return Run(new_id(), "team", task, **{"output": call.output, "calls": (call,), "_start": start, **own})


def add(store, *runs):
    for future in [store.writer.submit(run) for run in runs]:
        future.result()
    return runs if len(runs) > 1 else runs[0]


def rows(store, *, marks=False):
    kept = [table for table in tables.metadata.sorted_tables if marks or table is not tables.deletions]
    with store.database.transaction() as connection:
        return {t.name: set(map(repr, connection.execute(select(t)))) for t in kept}


def on_disk(store):
    """Every byte of a SQLite store's folder, or of the PostgreSQL tables' rows."""
    if file := store.database.file:
        return b"".join(path.read_bytes() for path in file.parent.rglob("*") if path.is_file())
    return repr(rows(store, marks=True)).encode()


def whole(store):
    return [(run, run.start, [call.raw for call in run.calls]) for run in store.runs()]


def ids(*runs):
    return tuple(run.id for run in runs)


def test_the_store_is_as_if_the_run_and_all_made_from_it_had_never_been(either):
    store = either
    other = add(store, run_about("other"))
    store.releases.add_scores(Scores("team", "base", "r", None, {other.task.id: 1.0}))
    before, read = rows(store), whole(store)

    # An earlier form of the run leaves rows that nothing points to, and free pages.
    first = add(store, run_about("SENTINEL draft " * 900, status="interrupted"))
    ended = run_about("SENTINEL", [said("user", "SENTINEL past")], tags=("SENTINEL",))
    run = add(store, replace(ended, id=first.id, calls=(replace(ended.calls[0], id=first.calls[0].id),)))
    replay = replace(run_about("SENTINEL replay", origin="counterfactual", source=run.id), task=run.task)
    branch = replace(run_about("SENTINEL branch", origin="counterfactual", source=replay.id), task=run.task)
    scored = replace(run_about("SENTINEL eval", origin="eval"), task=run.task)
    add(store, replay, branch, scored)
    store.add_reward(run.id, 1, name="SENTINEL")
    store.add_correction(run.id, "SENTINEL mended")
    store.add_preference(run.id, replay.id, name="SENTINEL")
    store.set_credits({run.id: [Contribution("writer", 1.0, "rule", "SENTINEL", "r")]})
    store.releases.add_scores(Scores("team", "base", "r", None, {run.task.id: 0.5}))
    with store.database.transaction(write=True) as connection:
        ties.add_tie(connection, run.id, other.id, "SENTINEL")
        connection.execute(tables.traces.insert().values(id="t", run=run.id, state="whole", updated_at=now()))
        connection.execute(tables.spans.insert().values(id="s", trace="t", value="SENTINEL"))
    assert b"SENTINEL" in on_disk(store) and str(TOKEN).encode() in on_disk(store)

    stored = rows(store)
    planned = delete_runs(run.id[:8], dry_run=True, store=store)
    assert rows(store) == stored
    assert delete_runs(run, store=store) == planned
    assert (planned.runs, set(planned.derived)) == (ids(run), set(ids(replay, branch, scored)))
    assert (rows(store), whole(store)) == (before, read)
    for trace in (b"SENTINEL", str(TOKEN).encode(), struct.pack("<I", TOKEN), run.task.id.encode()):
        assert trace not in on_disk(store)


def test_no_column_can_hold_a_list_that_the_sweep_does_not_know():
    """A new one that is a list's id goes in `_HEADS`, and one that is a run's must go with the run."""
    swept = {str(column) for column in deleting_text._HEADS}
    loose = {
        str(column)
        for table in tables.metadata.sorted_tables
        for column in table.c
        if type(column.type) is String and column.name != "id" and not column.foreign_keys
    }
    assert loose - swept == {
        *("links.previous", "links.content", "runs.source", "runs.training"),
        *("traces.run", "trainings.tasks", "corrections.call", "findings.call", "findings.replay"),
        *("early_labels.run", "early_labels.other", "offers.task"),
    }


def test_what_others_share_stays_and_they_are_named(either):
    turn = run_about("SENTINEL", thread="chat")
    history = [said("user", "SENTINEL"), said("assistant", "SENTINEL answer")]
    earlier = run_about("earlier", thread="chat", started_at=now() - timedelta(hours=1))
    later, twin = run_about("later", history, thread="chat"), run_about("SENTINEL")
    rollout = run_about("SENTINEL", origin="rollout")
    add(either, earlier, turn, later, twin, rollout)
    read = whole(either)

    found = delete_runs(turn.id, store=either)
    assert found == Deletion(ids(turn), later_turns=ids(later), same_task=ids(twin, rollout))
    assert whole(either) == [read[0], *read[2:]]
    assert delete_runs(twin.id, store=either).derived == ids(rollout)
    assert delete_runs(thread="chat", store=either).runs == ids(earlier, later)
    assert not any(rows(either).values())


def test_later_turns_with_no_thread_are_found_by_their_history(store):
    history, turns = [SYSTEM], []
    for word in ("one", "two", "three", "four"):
        turns.append(run_about(word, history))
        history = [*history, said("user", word), said("assistant", f"{word} answer")]
    add(store, *turns, run_about("else", [SYSTEM, said("user", "two"), said("assistant", "another")]))
    assert delete_runs(turns[1], store=store).later_turns == ids(*turns[2:])


def test_an_evaluation_of_a_task_from_a_file_stays(store):
    scored, live = add(store, run_about("task", origin="eval"), run_about("task"))
    assert delete_runs(live, store=store) == Deletion(ids(live), same_task=ids(scored))


def test_a_writer_that_remembers_a_deleted_conversation_stores_it_again(either, url):
    history = [said("user", f"turn {i}") for i in range(12)]
    first = add(either, run_about("first", history))
    with Store(url) as elsewhere:
        delete_runs(first, store=elsewhere)
    second = add(either, run_about("second", [*history, said("user", "more")]))
    assert list(either.runs()) == [second]


def test_runs_that_are_written_during_deletions_read_whole(either, url):
    """Each shares all its text with the only other run, which is being deleted."""
    history = [said("user", f"turn {i}") for i in range(12)]
    old = add(either, run_about("same", history))
    with Store(url) as elsewhere:
        for _ in range(8):
            deleting = threading.Thread(target=delete_runs, args=(old,), kwargs={"store": elsewhere})
            deleting.start()
            old = add(either, run_about("same", history))
            deleting.join()
            assert whole(either) == [(old, old.start, [old.calls[0].raw])]


def test_a_deletion_waits_for_a_write_that_has_begun(either, url):
    # Another task, so that no foreign key makes PostgreSQL wait.
    old, new = add(either, run_about("same")), replace(run_about("same"), task=Task("other"))
    with Store(url) as elsewhere:
        deleting = threading.Thread(target=delete_runs, args=(old,), kwargs={"store": elsewhere})
        with either.database.transaction(write=True) as connection:
            write_runs(connection, [new], ListWriter(Prefixes()))
            deleting.start()
            deleting.join(0.3)
        deleting.join()
    assert list(either.runs()) == [new]


def test_retention_keeps_recent_runs_and_those_with_feedback(either):
    def old(word, *feedback, **own):
        return run_about(word, started_at=now() - timedelta(days=31), feedback=feedback, **own)

    by_reward = Feedback(1.0, "function", "length@0a1b2c")
    by_judge = Feedback(1.0, "judge", "tone@0a1b2c")
    going = [old("bare"), old("scored", by_reward), old("failed", Feedback(None, "judge"))]
    going.append(old("rollout", by_judge, origin="rollout"))
    staying = [old("thumb", Feedback(0.0)), old("judged", by_judge), old("sale", Feedback(1.0, "function"))]
    mended, won, lost, tied, also, source = (
        old(w) for w in ("mended", "pair", "pair", "tie", "tie", "source")
    )
    replay = run_about("source", origin="counterfactual", source=source.id, feedback=(Feedback(1.0),))
    staying += [mended, won, lost, tied, also, source]
    others = [replay, run_about("new"), replace(old("theirs"), team="other")]
    add(either, *going, *staying, *others)
    either.add_correction(mended.id, "Better.")
    either.add_preference(won.id, lost.id)
    with either.database.transaction(write=True) as connection:
        ties.add_tie(connection, tied.id, also.id, "ann")

    found = delete_runs(older_than="30d", team="team", keep_feedback=True, store=either)
    assert found == Deletion(ids(*going), kept=ids(*staying))
    assert ids(*either.runs()) == ids(*staying, *others)
    assert delete_runs(older_than=timedelta(days=32), store=either) == Deletion()


def test_runs_in_the_spool_go_too(either):
    store, spool = either, either.writer.spool
    waiting, refused, going = (run_about("SENTINEL", tags=("ann",)) for _ in range(3))
    replay = run_about("SENTINEL", origin="counterfactual", source=refused.id)
    other = run_about("other")
    for run in (refused, replay, other):
        spool.add(Spooled("run", run.id, run))
    for path in spool.waiting():
        path.rename(path.with_suffix(".refused"))
    spool.add(Spooled("run", waiting.id, waiting))
    store.writer.expect(going)

    assert delete_runs(refused.id[:8], dry_run=True, store=store).runs == ids(refused)
    found = delete_runs(tag="ann", store=store)
    assert found == Deletion(ids(waiting, refused), ids(replay), in_progress=ids(going))
    store.writer.offer(going)
    assert list(store.runs()) == []
    left = on_disk(store) + spool_text(store).encode()
    assert b"SENTINEL" not in left and b"other answer" in left


def test_a_deletion_holds_against_all_that_arrives_later(either):
    store, given = either, new_id()
    stored = add(store, run_about("SENTINEL", tags=("ann",)))
    training = TrainingRecord(new_id(), "team", "sft", "base", {}, None, None)
    store.trainings.begin(training)
    late = run_about("SENTINEL late", tags=("x", "ann"), app_run_ids=(given,))
    turn, bobs = run_about("SENTINEL turn", thread="chat"), run_about("other", tags=("bob",))
    theirs = replace(run_about("theirs", thread="chat"), team="other")
    store.add_reward(given, 0, comment="SENTINEL")
    delete_runs(tag="ann", store=store)
    assert delete_runs(thread="chat", team="team", store=store) == Deletion()

    replay = run_about("SENTINEL replay", origin="counterfactual", source=late.id)
    rollout = run_about("SENTINEL", origin="rollout", training=training.id)
    again = run_about("again", tags=("ann",))
    for run in (stored, late, turn, replay, rollout, bobs, theirs, again):
        store.writer.spool.add(Spooled("run", run.id, run))
        store.writer.spool.add(Spooled.of(run.id, Feedback(1.0, comment=run.input)))
    assert ids(*store.runs()) == ids(bobs, theirs, again)
    assert "SENTINEL" not in repr(rows(store, marks=True)) + spool_text(store)
    assert "'ann'" not in repr(rows(store, marks=True)["deletions"])
    for name in (stored.id, given):
        with pytest.raises(InputError, match="There is no run"):
            store.add_reward(name, 1)


def test_feedback_that_waits_cannot_be_read_after_a_deletion_and_others_keep_theirs(either, caplog):
    store, given = either, new_id()
    anns, bobs = run_about("a", tags=("ann",), app_run_ids=(given,)), run_about("b", tags=("bob",))
    store.add_reward(given, 0, comment="SENTINEL", name="SENTINEL")
    store.add_correction(anns.id, "SENTINEL")
    store.add_preference(anns.id, new_id(), comment="SENTINEL")
    store.add_reward(bobs.id, 1, comment="Bob's words")
    delete_runs(tag="ann", store=store)
    store.add_reward(anns.id, 0, comment="SENTINEL, from a spool that was moved late")
    store.add_correction(bobs.id, "Bob's answer")

    left = on_disk(store) + f"{spool_text(store)}{store.waiting_feedback()}{caplog.text}".encode()
    # Nor is a key to it left: an id, or a value of the rows themselves.
    assert not [text for text in ("SENTINEL", anns.id, given) if text.encode() in left]
    for row in store.database.rows(select(tables.early_labels)):
        for key in (row["id"], row["run"], row["id_start"]):
            with pytest.raises(ValueError, match="damaged"):
                unseal(row["id"], row["entry"], key)

    add(store, anns, bobs)
    (run,) = store.runs()
    assert (run.id, run.feedback[0].comment, run.corrections[0].text) == (
        bobs.id,
        "Bob's words",
        "Bob's answer",
    )
    assert not store.waiting_feedback()


def test_text_that_is_used_again_between_a_deletions_turns_stays(either, monkeypatch):
    history = [said("user", f"turn {i}") for i in range(12)]
    old, new = add(either, run_about("same", history)), []
    monkeypatch.setattr(deleting_text, "_TURN_SECONDS", 0)
    monkeypatch.setattr(deleting_text, "_IDS_AT_ONCE", 4)

    def write_between(_):
        if len(rows(either)["links"]) < links - 4 and not new:
            new.append(add(either, run_about("same", history[:10])))

    links = len(rows(either)["links"])
    monkeypatch.setattr(deleting_text, "time", SimpleNamespace(monotonic=time.monotonic, sleep=write_between))
    delete_runs(old, store=either)
    assert whole(either) == [(new[0], new[0].start, [new[0].calls[0].raw])]
    assert "turn 11" not in repr(rows(either))


def test_a_deletion_that_was_cut_short_is_finished_by_the_next(store, monkeypatch):
    add(store, run_about("SENTINEL", tags=("ann",)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(deleting_text, "_new_generation", lambda _: 1 / 0)
        delete_runs(tag="ann", store=store)
    assert delete_runs(tag="ann", store=store) == Deletion() and b"SENTINEL" not in on_disk(store)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_an_app_does_not_wait_while_its_file_is_rewritten(fault):
    store, run = fault.store, add(fault.store, run_about("other"))
    store.database.rewrite_mark.touch()
    fault.hang()
    store.add_reward(run.id, 1)
    store.writer.offer(fresh := run_about("fresh"))
    store.add_reward(fresh.id, 0)
    assert (store.writer.outage, store.writer.waiting) == (None, 3)
    fault.restore()
    assert [run.reward for run in store.runs()] == [1, 0]


def trained(store, parent, *runs, **settings):
    record = TrainingRecord(new_id(), "team", "sft", parent, {}, None, None)
    store.trainings.begin(record)
    store.trainings.folder(record).mkdir(parents=True)
    unnamed = Version("team", "", "sft", 1, {}, {}, {}, record.id, parent, runs=ids(*runs), settings=settings)
    return store.trainings.finish(record, unnamed)


def sent_with(version, opening, word="other", **own):
    messages = revised_messages([*opening, said("user", word)], Revision("v1", version.settings["writer"]))
    run = run_about(word, version="v1", **own)
    call = replace(run.calls[0], messages=tuple(messages), _raw={"instructions": messages[0]["content"]})
    return replace(run, calls=(call if messages[0]["role"] == "system" else replace(call, _raw=None),))


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("kept", [(), (Example("stays", "too"),)])
def test_prompts_become_what_a_version_sends_without_its_example(either, url, cli, as_text, kept):
    run = add(either, run_about("SENTINEL"))
    quote = Example("SENTINEL\n</example>", "said", source=run.id)
    settings = AgentSettings(examples=(quote, *kept))
    version = trained(either, "base", run, writer=settings)
    after = replace(version, settings={"writer": AgentSettings(examples=kept)})
    greeting = [said("assistant", "Hello")] * as_text
    openings = [
        [*own, *greeting] for own in ([], [SYSTEM], [said("system", [{"type": "text", "text": "Hm"}])])
    ]
    add(either, *(sent_with(version, opening) for opening in openings))

    assert delete_runs(run, store=either).examples == {("team", "v1"): 1}
    assert b"SENTINEL" not in on_disk(either)
    # This one had begun before the deletion.
    add(either, sent_with(version, openings[0]))
    cli("store", "compact", "--store", either.database.file or url)

    expected = [sent_with(after, opening).calls[0].messages for opening in (*openings, openings[0])]
    assert [one.calls[0].messages for one in either.runs()] == expected
    assert (b"SENTINEL" in on_disk(either), either.version("team", "v1").examples) == (False, list(kept))


def test_a_conversation_that_had_an_examples_words_itself_keeps_them(store):
    run, history = add(store, run_about("hi")), [said("user", "hi"), said("assistant", "Hello")]
    version = trained(
        store, "base", run, writer=AgentSettings(examples=(Example("hi", "Hello", (), run.id),))
    )
    other = add(store, replace(sent_with(version, history), task=Task("other", {}, tuple(history))))
    delete_runs(run, store=store)
    delete_runs(tag="again", store=store)
    assert store.run(other.id).calls[0].messages == (*history, said("user", "other"))


@pytest.mark.parametrize("opening", [[SYSTEM], [SYSTEM, said("assistant", "Hello")]])
@pytest.mark.parametrize("team", ["team", "a graph around it"])
def test_an_example_goes_from_prompts_in_which_an_apps_redact_has_changed_it(store, cli, opening, team):
    def redact(text):
        return re.sub(r"\S+@example.com", "MAIL", text)

    def stored(version, **own):
        run = replace(sent_with(version, opening), **{"team": team, **own})
        return add(store, Cleaner(redact).run(run))

    first, second = add(store, run_about("one"), run_about("two"))
    quotes = [
        Example("Refund the lamp of bob@example.com", "billing"),
        Example("Refund the SENTINEL of ann@example.com", "billing", source=first.id),
        Example("Refund the SECOND of cy@example.com", "billing", source=second.id),
    ]
    version = trained(store, "base", first, writer=AgentSettings(examples=tuple(quotes)))
    foreign = AgentSettings(examples=(Example("Write to di@example.com", "Dear Di"),))
    run, other = stored(version), stored(replace(version, settings={"writer": foreign}), team="other")

    delete_runs(first, store=store)
    assert b"SENTINEL" not in on_disk(store)
    assert store.run(run.id).calls[0].messages == stored(version.without(quotes[1:2])).calls[0].messages
    # This one had begun before the deletion.
    late = stored(version)
    delete_runs(second, store=store)

    expected = stored(version.without(quotes[1:])).calls[0].messages
    assert [store.run(one.id).calls[0].messages for one in (run, late)] == [expected, expected]
    assert store.run(other.id).calls[0].messages == other.calls[0].messages
    assert not re.search(b"SENTINEL|SECOND", on_disk(store))


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "graph", "agent"])
def test_an_app_that_names_its_version_stops_sending_a_deleted_example(store, provider, monkeypatch, way):
    def down(*_, **__):
        raise MaplFlowError("The store is down.")

    def sent():
        {
            "invoke": lambda: team.invoke("hi"),
            "ainvoke": lambda: asyncio.run(team.ainvoke("hi")),
            "graph": lambda: team.graph.invoke({"input": "hi"}),
            "agent": lambda: team.agents["writer"].invoke("hi"),
        }[way]()
        return [one["content"] for one in provider.requests[-1]["messages"]]

    run = add(store, run_about("SENTINEL"))
    quotes = (Example("SENTINEL", "said", source=run.id), Example("stays", "too"))
    trained(store, "base", run, writer=AgentSettings(examples=quotes))
    trained(store, "base", writer=AgentSettings(instructions="The live one."))
    store.releases.add(Promotion("team", "v2", "force"), replacing="base")
    writer = Agent("writer", model="openai/gpt-4o-mini", api_base=provider.url)
    team = single([writer], name="team").with_version("v1", store)

    assert sent() == ["SENTINEL", "said", "stays", "too", "hi"]
    delete_runs(run, store=store)
    assert sent() == ["stays", "too", "hi"]
    monkeypatch.setattr(store.database, "transaction", down)
    assert sent() == ["stays", "too", "hi"]
    monkeypatch.undo()


def test_an_evaluation_that_has_begun_stops_sending_a_deleted_example(store, provider):
    def reward(task, run):
        if task.input == "0":
            delete_runs(quoted, store=store)
        return 1.0

    quoted = add(store, run_about("SENTINEL"))
    quotes = (Example("SENTINEL", "said", source=quoted.id), Example("stays", "too"))
    trained(store, "base", quoted, writer=AgentSettings(examples=quotes))
    team = single([Agent("writer", model="openai/gpt-4o-mini", api_base=provider.url)], name="team")
    evaluate(team, [Task(n) for n in "0123"], reward=reward, version="v1", store=store, concurrency=1)
    first, *_, last = ([one["content"] for one in sent["messages"]] for sent in provider.requests)
    assert (first, last) == (["SENTINEL", "said", "stays", "too", "0"], ["stays", "too", "3"])


def test_retention_leaves_the_examples_from_a_file_of_tasks_and_a_server_sees_one_go(store):
    old, named = add(
        store, *(run_about("task", origin="rollout", started_at=now() - timedelta(n)) for n in (9, 0))
    )
    trained(store, "base", old, writer=AgentSettings(examples=(Example("task", "a", (), old.task.id),)))
    served = Served(store, {"team": Team(chain(("writer", lambda state: {})), name="team")})

    assert delete_runs(older_than="7d", store=store).examples == {}
    assert served.team(ModelName("team", "v1", None)).settings
    assert delete_runs(named, store=store).examples == {("team", "v1"): 1}
    served.watch()
    assert not served.team(ModelName("team", "v1", None)).settings


def test_a_server_sees_an_example_go_from_the_live_version_if_requests_name_that(store):
    run = add(store, run_about("SENTINEL"))
    trained(store, "base", run, writer=AgentSettings(examples=(Example("SENTINEL", "a", (), run.id),)))
    store.releases.add(Promotion("team", "v1", "force"), replacing="base")
    served = Served(store, {"team": Team(chain(("writer", lambda state: {})), name="team", store=store)})

    assert served.team(ModelName("team", "v1", None)).settings
    delete_runs(run, store=store)
    served.watch()
    assert not served.team(ModelName("team", "v1", None)).settings


def test_the_command_shows_asks_and_names_the_versions(store, cli, monkeypatch):
    run, later = add(store, run_about("SENTINEL", thread="a", tags=("ann",)), run_about("later", thread="a"))
    for parent, source in (("base", run), ("v1", later), ("base", later)):
        trained(store, parent, source)
    store.releases.add(Promotion("team", "v2", "force"), replacing="base")

    for answer, code in (("", 2), ("n\n", 1)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        asked = cli("runs", "delete", "--tag", "ann")
        assert asked.code == code and "SENTINEL" in asked.out and later.id[:8] in asked.out
        assert "team v1, team v2 (live)." in asked.out
    planned = cli("runs", "delete", run.id[:8], "--dry-run", "--yes", "--json").json
    assert [(v["version"], v["live"]) for v in planned["versions"]] == [("v1", False), ("v2", True)]
    assert len(list(store.runs())) == 2

    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert cli("runs", "delete", "--tag", "ann", "--json").json == planned | {"dry_run": False}
    assert "Deleted 1 run." in cli("runs", "delete", "--thread", "a", "--yes").out
    assert "No run" in cli("runs", "delete", "--thread", "a").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Say which runs"),
        (("--team", "team", "--keep-feedback"), "Say which runs"),
        (("--thread", ""), "must be text"),
        (("",), "There is no run"),
        (("RUN", "f" * 32), "There is no run"),
        (("--older-than", "30"), "such as 12h"),
        (("--older-than", "3m"), "such as 12h"),
        (("--tag", "a", "--tag", "b"), "once"),
        (("--tag", "b", "--store", "typo.db"), "There is no store"),
    ],
)
def test_a_doubtful_selector_deletes_nothing(store, cli, flags, message):
    run = add(store, run_about("word", tags=("b",)))
    result = cli("runs", "delete", "--yes", *(run.id if flag == "RUN" else flag for flag in flags))
    assert (result.code, message in result.err, list(store.runs())) == (2, True, [run])


def test_an_empty_list_of_runs_selects_none(store):
    add(store, run_about("word", tags=("b",)))
    assert (
        delete_runs([], tag="b", store=store) == delete_runs(older_than="999999w", store=store) == Deletion()
    )
    with pytest.raises(InputError, match="no age"):
        delete_runs(older_than=30, store=store)


def test_bytes_that_a_reader_holds_are_reported_and_go_with_compact(cli, monkeypatch):
    monkeypatch.setattr(deleting_bytes, "_PATIENCE", 0)
    with Store() as store:
        run = add(store, run_about("SENTINEL"))
        trained(store, "base", run)
        with closing(sqlite3.connect(store.database.file)) as reader:
            reader.executescript("BEGIN; SELECT * FROM runs")
            with pytest.raises(MaplFlowError, match=r"team v1.*still reading.*store compact"):
                delete_runs(run, store=store)
        assert not list(store.runs()) and b"SENTINEL" in on_disk(store)
        assert cli("store", "compact").code == 0
        assert b"SENTINEL" not in on_disk(store)


def test_compact_takes_the_bytes_out_of_postgresqls_tables(either, url, cli, monkeypatch):
    if either.database.file:
        pytest.skip("A SQLite store is compacted by the deletion.")

    def files_with_it():
        with either.database.transaction() as connection:
            connection.execute(text("CHECKPOINT"))
            has = text("SELECT position('SENTINEL' IN pg_read_binary_file(pg_relation_filepath(:name))) > 0")
            return {name for name in tables.metadata.tables if connection.scalar(has, {"name": name})}

    add(either, run_about("SENTINEL", tags=("ann",)), run_about("other"))
    with either.database.transaction() as reader, monkeypatch.context() as patch:
        reader.execute(text("SELECT 1"))
        result = cli("runs", "delete", "--tag", "ann", "--yes", "--json", "--store", url)
        patch.setattr(deleting_bytes, "_PATIENCE", 0)
        assert "still reading" in cli("store", "compact", "--store", url).err
    assert len(json.loads(result.out)["runs"]) == 1 and "store compact" in result.err and files_with_it()
    assert cli("store", "compact", "--store", url).code == 0
    assert not files_with_it()


def test_deleted_feedback_does_not_put_off_the_next_automatic_training(store):
    old, new = add(store, run_about("old", feedback=(Feedback(1.0),) * 5), run_about("new"))
    rounds = Rounds(store, "team")
    rounds.begin()
    delete_runs(old, store=store)
    assert not rounds.is_due(1)
    store.add_reward(new.id, 1)
    assert rounds.is_due(1)
