"""A team file's `redact` holds on every way into the store."""

import json
import os
import shutil
from pathlib import Path

import pytest

from browsing import Reader
from mapl_flow import Run, Store, Task, import_logs, load_team, record
from mapl_flow.core import team_redaction
from mapl_flow.core.errors import InputError
from mapl_flow.data.importers.traces import spans_of
from mapl_flow.data.readers.row import Row
from mapl_flow.server import held_spans
from mapl_flow.server.trace_log import TraceLog
from outages import APP
from serving import http, serving

MAIL = "ann@example.com"
TURNS = json.dumps([{"role": "user", "parts": [{"type": "text", "content": f"I am {MAIL}"}]}])
CHAT = {
    "gen_ai.operation.name": "chat",
    "gen_ai.input.messages": TURNS,
    "gen_ai.output.messages": TURNS.replace("user", "assistant"),
}
PRIVACY = 'import re\n\ndef scrub(text):\n    return re.sub(r"\\S+@\\S+", "[mail]", text)\n'


@pytest.fixture
def team_file(provider):
    Path("privacy.py").write_text(PRIVACY)
    text = (
        f"name: t\nmodel: openai/m\napi_base: {provider.url}\nagents:\n  a: {{}}\nredact: privacy.py:scrub\n"
    )
    Path("team.yaml").write_text(text)
    yield Path("team.yaml")
    as_a_new_process()


def as_a_new_process():
    team_redaction.named.clear()


def on_disk(store):
    store.writer.flush()
    return b"".join(file.read_bytes() for file in store.home.rglob("*") if file.is_file()).decode("latin-1")


def trace(number, parent, service, **attributes):
    span = {"traceId": "1" * 32, "spanId": f"{number:016x}", "parentSpanId": f"{parent:016x}"}
    span |= {"name": f"GET /users/ {MAIL}", "events": [{"name": f"Mailed {MAIL}"}]}
    span |= {"startTimeUnixNano": "1", "endTimeUnixNano": "2", "attributes": listed(attributes)}
    resource = {"attributes": listed({"service.name": service})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]}


def listed(attributes):
    return [{"key": key, "value": {"stringValue": text}} for key, text in attributes.items()]


def test_nothing_that_a_server_is_sent_reaches_the_disk(team_file, store, provider):
    with serving(store, load_team(team_file, store=store)) as url:

        def post(path, **body):
            return http.post(f"{url}/v1/{path}", json=body).raise_for_status().json()

        one, other = (post("responses", model="t", input=f"I am {MAIL}") for _ in range(2))
        assert one["output"][0]["content"][0]["text"] == f"echo: I am {MAIL}"
        post("responses", model="t/a", input=MAIL)
        post("rewards", run=one["id"], value=1, comment=f"Says {MAIL}")
        post("preferences", winner=one["id"], loser=other["id"], comment=MAIL)
        post("corrections", run=one["id"], text=f"Hello {MAIL}")
        post("traces", **trace(2, 1, "t", **CHAT))
        post("traces", **trace(3, 1, "search", query=MAIL))
        assert MAIL not in on_disk(store)
        post("traces", **trace(1, 0, "gateway", body=MAIL))
        call = store.run(one["id"]).calls[0].id
        Reader(url).post(f"/ui/runs/{one['id']}/what-if", call=call, how="edit", text=f"Bye {MAIL}")
        going_on = {"model": "t", "input": "And?", "previous_response_id": one["id"]}
        assert "redacted" in http.post(f"{url}/v1/responses", json=going_on).json()["error"]["message"]
    run = store.run(one["id"])
    assert (run.input, run.feedback[0].comment) == ("I am [mail]", "Says [mail]")
    assert run.corrections[0].text == "Hello [mail]"
    outputs = {run.origin: run.output for run in store.runs(team="t") if run.origin != "live"}
    assert outputs == {"imported": "I am [mail]", "counterfactual": "Bye [mail]"}
    assert MAIL not in on_disk(store)


def test_commands_that_get_no_team_file_redact_too(team_file, store, cli):
    assert cli("run", team_file, "--input", f"I am {MAIL}").code == 0
    (run,) = store.runs()
    turns = [{"role": "user", "content": MAIL}, {"role": "assistant", "content": "Hi"}]
    Path("logs.jsonl").write_text(json.dumps({"messages": turns}))
    as_a_new_process()
    assert cli("import", "logs.jsonl", "--team", "t").code == 0
    as_a_new_process()
    Store().add_correction(run.id, f"Dear {MAIL}")
    assert [one.input for one in store.runs()] == ["I am [mail]", "[mail]"]
    assert store.run(run.id).corrections[0].text == "Dear [mail]" and MAIL not in on_disk(store)


@pytest.mark.parametrize("copied", ["the folder", "the database"])
def test_a_store_from_elsewhere_runs_no_code_and_takes_no_text_until_the_file_is_loaded(
    team_file, store, copied
):
    with record(store) as recording:
        load_team(team_file, store=store).invoke("Hi")
    store.close()
    shutil.copytree(store.home, "copy", ignore=None if copied == "the folder" else lambda *_: ["redact"])
    as_a_new_process()
    with Store("copy/store.db") as copy:
        (run,) = recording.run_ids
        copy.add_reward(run, 1)
        with pytest.raises(InputError, match='must pass the "redact" of its team file'):
            copy.add_correction(run, MAIL)
        Path("logs.jsonl").write_text(json.dumps({"prompt": MAIL, "completion": "Hi"}))
        with pytest.raises(InputError, match='must pass the "redact" of its team file'):
            import_logs("logs.jsonl", team="t", store=copy)
        with serving(copy) as url:
            assert http.post(f"{url}/v1/traces", json=trace(2, 1, "t", body=MAIL)).is_error
        assert MAIL not in on_disk(copy)
        load_team(team_file, store=copy)
        assert copy.add_correction(run, MAIL).text == "[mail]"


@pytest.mark.parametrize("whose", ["an archive's, in a folder with the same inode", "another user's"])
def test_a_note_that_this_user_did_not_write_here_runs_no_code(team_file, store, monkeypatch, whose):
    load_team(team_file, store=store)
    as_a_new_process()
    Path("privacy.py").write_text(f"open('ran', 'w').close()\n{PRIVACY}")
    if whose == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        for file in list((store.home / "redact").iterdir()):
            shutil.copy2(file, "unpacked")
            Path("unpacked").replace(file)
    with pytest.raises(InputError, match="has been copied, or is another user's"):
        Store().add_reward("0" * 32, 1, comment=MAIL)
    assert not Path("ran").exists()


def test_only_the_file_that_named_it_ends_it(team_file, store):
    def stored(file):
        as_a_new_process()
        with record(store) as recording:
            load_team(file).invoke(MAIL)
        return store.run(recording.run_ids[0]).input

    plain = team_file.read_text().partition("redact")[0]
    Path("copy.yaml").write_text(plain)
    assert [stored(team_file), stored("copy.yaml")] == ["[mail]", "[mail]"]
    team_file.write_text(plain)
    assert [stored(team_file), stored("copy.yaml")] == [MAIL, MAIL]


def test_feedback_gets_the_function_that_its_run_was_recorded_with(store):
    with record(store, redact=lambda text: text.replace(MAIL, "[mail]")) as recording:
        APP.invoke({"input": "Hi"})
    assert store.add_correction(recording.run_ids[0], MAIL).text == "[mail]"


@pytest.mark.parametrize("value", ["privacy.py:re", "scrub", "[a]", "''"])
def test_what_is_no_function_is_refused_at_its_line(team_file, value):
    team_file.write_text(team_file.read_text().replace("privacy.py:scrub", value))
    with pytest.raises(InputError, match=r'line 6.*"redact" must'):
        load_team(team_file)


def sent(url, *traces, **headers):
    for one in traces:
        http.post(f"{url}/v1/traces", json=one, headers=headers).raise_for_status()


@pytest.mark.parametrize(
    ("first", "team", "later"),
    [
        (trace(2, 1, "mailer", to=MAIL), "t", trace(1, 0, "t", **CHAT)),
        (trace(2, 1, "plain", to=MAIL), "t", trace(1, 0, "t", **CHAT)),
        (trace(1, 0, "plain", to=MAIL), "t", trace(2, 1, "t", **CHAT)),
        (trace(2, 1, "t", to=MAIL), "plain", trace(1, 0, "plain", **CHAT)),
    ],
    ids=["another service's", "another team's", "a root", "within another team's trace"],
)
def test_a_span_that_comes_before_its_trace_has_a_team_is_redacted(team_file, store, first, team, later):
    store.writer.offer(Run("a" * 32, "plain", Task("Hi")))
    with serving(store, load_team(team_file, store=store)) as url:
        sent(url, first)
        assert "GET /users/ [mail]" in on_disk(store) and MAIL not in on_disk(store)
        sent(url, later)
    (run,) = store.runs(origin="imported")
    assert (run.team, run.output) == (team, "I am [mail]") and MAIL not in on_disk(store)


@pytest.mark.parametrize("root_goes_to", [0, 1], ids=["one server", "two"])
def test_a_run_does_not_keep_what_another_teams_function_did_to_its_early_spans(
    team_file, store, root_goes_to
):
    with serving(store, load_team(team_file, store=store)) as one, serving(store) as other:
        sent(one, trace(2, 1, "plain", **CHAT))
        assert MAIL not in on_disk(store)
        sent((one, other)[root_goes_to], trace(1, 0, "plain"))
    assert [run.output for run in store.runs()] == [f"I am {MAIL}"]
    with serving(store) as restarted:
        sent(restarted, trace(3, 1, "plain"))
    assert [run.output for run in store.runs()] == [f"I am {MAIL}"]


def test_a_server_that_lacks_a_teams_function_takes_only_traces_that_are_not_that_teams(store, caplog):
    store.writer.submit(Run("a" * 32, "t", Task("Hi"), tags=(team_redaction.REDACTED,))).result()
    with serving(store) as url:
        assert http.post(f"{url}/v1/traces", json=trace(2, 1, "mailer", to=MAIL)).status_code == 503
        assert "X-Mapl-Flow-Team" in caplog.text and MAIL not in on_disk(store)
        sent(url, trace(1, 0, "mailer", **CHAT), **{"X-Mapl-Flow-Team": "plain"})
    assert [run.team for run in store.runs()] == ["t", "plain"]


def test_held_spans_do_not_undo_a_function_that_only_another_machine_has(team_file, store, monkeypatch):
    load_team(team_file, store=store)
    here, there = TraceLog(store), TraceLog(store)
    early, root = (list(spans_of(Row("", one))) for one in (trace(2, 1, "u", **CHAT), trace(1, 0, "u")))
    here.add(early, None)
    with monkeypatch.context() as patch:
        patch.setitem(team_redaction.named, "u", team_redaction.named["t"])
        there.add(root, None)
    here.settle()
    assert [run.output for run in store.runs()] == ["I am [mail]"] and MAIL not in on_disk(store)


def test_the_oldest_spans_that_are_held_give_way(monkeypatch):
    monkeypatch.setattr(held_spans, "_MOST_CHARACTERS", 6)
    held = held_spans.HeldSpans()
    for name in "abbc":
        held.add(name, {"span": "xyz"})
    assert (held.traces(), held.of("b")) == (["b", "c"], {"span": "xyz"})
