"""Feedback names a run by the `run_id` that the app gave LangChain, or got from it."""

from pathlib import Path
from uuid import uuid4

import pytest
from langchain_core.tracers.context import collect_runs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

import apps
from mapl_flow import InputError, Store, Team, import_logs, record
from mapl_flow.store import writer
from outages import APP, until

ASKED = {"input": "Hello"}


def values(store):
    return [[one.value for one in run.feedback] for run in store.runs()]


def test_each_form_of_the_id_names_the_run_in_python_and_in_a_table(either_store):
    store, given = either_store, uuid4()
    with record(store), collect_runs() as collected:
        APP.invoke(ASKED, {"run_id": given})
        APP.invoke(ASKED)
    root = collected.traced_runs[-1].id
    for value, name in enumerate([given, str(given), given.hex, str(given).upper()]):
        store.add_reward(name, value)
    store.add_preference(given, root)
    Path("rated.csv").write_text(f"run_id,score\n{root},7\n{uuid4()},8\n")
    assert import_logs("rated.csv", store=store).skipped == 1
    assert values(store) == [[0, 1, 2, 3], [7]]
    assert [(one.winner, one.loser) for one in store.preferences()] == [tuple(r.id for r in store.runs())]


def test_a_resumed_run_has_both_ids_and_a_team_has_its_wrappers(store):
    first, second, outer = uuid4(), uuid4(), uuid4()
    app = apps.chain(("ask", lambda _: {"output": interrupt("Sure?")}), checkpointer=InMemorySaver())
    with record(store) as recording:
        for given, own in ((ASKED, first), (Command(resume="Yes"), second)):
            app.invoke(given, {"run_id": own, "configurable": {"thread_id": "1"}})
        (Team(APP, name="team") | (lambda state: state)).invoke(ASKED, {"run_id": outer})
    resumed, wrapped = recording.run_ids
    assert [store.run(own).id for own in (first, second, outer)] == [resumed, resumed, wrapped]


def test_an_id_that_was_used_twice_names_no_run_unless_the_other_failed(store):
    retried, reused = uuid4(), uuid4()
    with record(store) as recording:
        with pytest.raises(ZeroDivisionError):
            apps.chain(("fail", lambda _: 1 / 0)).invoke(ASKED, {"run_id": retried})
        for own in (retried, reused, reused):
            APP.invoke(ASKED, {"run_id": own})
    assert store.run(retried).id == recording.run_ids[1]
    with pytest.raises(InputError, match=f"gave 2 runs .* {recording.run_ids[2][:8]}"):
        store.add_reward(reused, 1)


def test_a_run_that_is_still_going_takes_feedback_through_another_store_object(store):
    given = uuid4()

    def rate(_):
        with Store() as other:
            other.add_reward(given, 0, comment="Too slow")
        return {"output": "At last"}

    with record(store):
        apps.chain(("rate", rate)).invoke(ASKED, {"run_id": given})
    (run,) = store.runs()
    assert (run.status, run.error, run.output) == ("ok", None, "At last")
    assert [one.comment for one in run.feedback] == ["Too slow"]


def test_a_spooled_run_takes_a_comment_and_a_tool_call_by_the_apps_id(fault, monkeypatch):
    monkeypatch.setattr(writer, "PATIENCE", 0.1)
    store, given = fault.store, uuid4()
    fault.hang()
    with record(store):
        APP.invoke(ASKED, {"run_id": given})
    store.add_reward(given, 0, comment="Wrong")
    made = store.add_correction(given, {"tool_calls": [{"name": "find", "args": {}}]}, source="model")
    assert len(store.writer.spool.waiting()) == 3
    fault.restore()
    until(lambda: not store.writer.spool.waiting())
    run = store.run(given)
    assert (run.feedback[0].comment, run.corrections) == ("Wrong", (made,))
