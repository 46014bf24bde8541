"""What `blame` stores of a run is replaced, moved, redacted and deleted with it."""

from dataclasses import replace
from pathlib import Path

from mapl_flow import Call, Correction, Finding, Store, delete_runs, export_logs, import_logs
from mapl_flow.core.records import new_id
from mapl_flow.store.copying import copy_store
from mapl_flow.store.spool_entries import Spooled
from stores import add

REFUND = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": '{"to": "Ann"}'}}


def logged(store, **fields):
    return add(store, calls=(Call(new_id(), "a", "a#0:0", output="wrong"),), **fields)


def blamed(store, run, repair, replay=None, **options):
    call = run.calls[0].id
    finding = Finding({"a": 1.0, "b": 0.0}, "r@123456", "a", call, 1.0, repair, replay, "openai/x")
    store.set_blame(run.id, finding, Correction(call, "a", repair, tool_calls=(REFUND,)), **options)
    return finding


def test_a_finding_replaces_the_last_one_and_its_repair_and_no_other_correction(either_store):
    store = either_store
    old, new, _ = logged(store), logged(store, version="v1"), logged(store)
    store.add_correction(old.id, "A person's", name="blame")
    store.add_correction(old.id, "Another model's", source="model")
    unexplained = Finding({"a": 0.0}, "r")
    blamed(store, new, "gone")
    store.set_blame(new.id, unexplained)
    blamed(store, old, "first")
    second = blamed(store, old, "second")
    assert list(store.findings("team").items()) == [(new.id, unexplained), (old.id, second)]
    assert (list(store.findings("team", "v1")), store.findings("other")) == ([new.id], {})
    assert [[one.text for one in run.corrections] for run in store.runs()] == [
        ["A person's", "Another model's", "second"],
        [],
        [],
    ]
    assert store.feedback_count("team") == 1


def test_copies_exports_and_the_spool_carry_it_and_an_import_keeps_the_newest(either_store):
    store = either_store
    run, other = logged(store, app_run_ids=(new_id(),)), logged(store)
    store.add_reward(run.id, 0, comment="Rude")
    store.add_preference(other.id, run.id, comment="Kinder")
    for repair in ("old", "new"):
        blamed(store, run, repair)
        export_logs("runs", f"{repair}.jsonl", store=store)
    whole = store.run(run.id)
    with Store("copy/s.db") as copied, Store("import/s.db") as imported:
        copy_store(store, copied)
        counts = [import_logs(f"{name}.jsonl", store=imported).corrections for name in ("old", "new", "old")]
        assert counts == [1, 1, 0]
        for target in (copied, imported):
            assert target.run(run.app_run_ids[0]) == whole
            assert [one.comment for one in target.preferences()] == ["Kinder"]
    assert Spooled.decoded(Spooled("run", run.id, whole).encoded()).record == whole
    # An earlier release would take a model's correction for a person's, and must refuse that line.
    assert [line[:14] for line in Path("new.jsonl").read_text().splitlines()] == [
        f'{{"mapl_flow":{version}' for version in (2, 1, 1)
    ]


def test_repairs_and_comments_are_redacted(store):
    def redact(text):
        return text.replace("Ann", "-")

    run, other = logged(store), logged(store)
    store.add_reward(run.id, 0, comment="Ann is cross")
    store.add_preference(other.id, run.id, comment="Ann likes it")
    blamed(store, run, "Dear Ann")
    blamed(store, other, "Dear Ann", redact=redact)
    assert "Ann" not in repr(store.run(other.id))
    export_logs("runs", "runs.jsonl", store=store)
    with Store("import/s.db") as imported:
        import_logs("runs.jsonl", store=imported, redact=redact)
        found = repr([*imported.runs(), *imported.preferences()])
    assert "Ann" not in found and all(text in found for text in ("- is cross", "- likes it", "Dear -"))


def test_a_repair_keeps_no_run_from_deletion_and_leaves_no_text(store):
    run = logged(store)
    replay = add(store, origin="counterfactual", source=run.id)
    finding = blamed(store, run, "Dear Zebedee", replay.id)
    delete_runs(replay.id, store=store)
    assert store.run(run.id).blame == replace(finding, replay=None)
    assert delete_runs(run.id, keep_feedback=True, store=store).runs == (run.id,)
    assert not any(b"Zebedee" in file.read_bytes() for file in store.database.file.parent.glob("store.db*"))
