"""Comments, and corrections of any call, from each place that takes them to what is learned."""

import json
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage

import apps
from browsing import Reader
from mapl_flow import Agent, InputError, export_logs, import_logs, record
from mapl_flow.core.answers import answer_text, as_corrected
from provider import calls_to
from serving import http, serving

FIX = {"function": {"name": "refund", "arguments": {"order": 105}}}
FIXED = 'refund({"order": 105})'
HOSTILE = "<script>alert(1)</script> \x1b[2J"


@pytest.fixture
def ask(store, provider):
    """The clerk looks an order up, refunds the wrong one, and says so. Its calls are 0, 2 and 4."""
    steps = [calls_to(("look_up", {"order": 105})), calls_to(("refund", {"order": 106})), "Done."]
    provider.answer = lambda request: steps[len(request["messages"]) // 2 - 1]
    app = apps.tool_agent(apps.chat(provider.url))

    def run():
        with record(store) as recording:
            app.invoke({"messages": "Refund 105"})
        return store.run(recording.run_ids[0])

    return run


def exported(format, store):
    export_logs(format, "rows.jsonl", store=store)
    return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]


def corrections(store, run):
    places = [call.id for call in run.calls]
    return [(places.index(one.call), answer_text(one), one.source) for one in store.run(run.id).corrections]


def test_a_correction_finds_its_call(store, ask):
    run = ask()
    first = run.calls[0]
    store.add_correction(
        run.id, AIMessage("", tool_calls=[{"name": "refund", "args": {"order": 105}, "id": "c"}])
    )
    store.add_correction(run.id, "Sorry.")
    for named in ({"call": first.id[:8]}, {"call": first.address}, {"agent": first.address}):
        store.add_correction(run.id, "Which order?", **named)
    assert corrections(store, run) == [
        (2, FIXED, "person"),
        (4, "Sorry.", "person"),
        *[(0, "Which order?", "person")] * 3,
    ]
    for answer, options, message in [
        ("x", {"call": run.calls[1].id}, "Only a model's answer"),
        ("x", {"call": "nowhere"}, "has no call"),
        ("x", {"call": first.id, "agent": "other"}, 'was made by "clerk"'),
        ("x", {"source": "judge"}, '"person" or "model"'),
        ({"tool_calls": [{"name": "refund", "arguments": '{"order":106}'}]}, {}, "That is what"),
        ({"tool_calls": [{"name": "refund", "arguments": "106"}]}, {}, "an object of arguments"),
        ({"tool_calls": [{"name": "refnud", "args": {}}]}, {"call": first.id}, 'no tool "refnud"'),
        ({"tool_calls": [FIX, {"name": "look_up", "args": {}}]}, {}, "Say which call"),
    ]:
        with pytest.raises(InputError, match=message):
            store.add_correction(run.id, answer, **options)


def test_exports_teach_the_tool_call_and_a_persons_correction_wins(store, ask):
    run = ask()
    store.add_correction(run.id, {"tool_calls": [FIX]})
    store.add_correction(run.id, "A later guess", call=run.calls[2].id, source="model")

    def function(messages):
        return messages[-1]["tool_calls"][0]["function"]

    (pair,), (chat,) = exported("dpo", store), exported("openai", store)
    assert pair["prompt"][-1]["role"] == "tool" and function(pair["chosen"]) == FIX["function"]
    assert function(pair["rejected"])["arguments"] == {"order": 106}
    assert function(chat["messages"]) == {"name": "refund", "arguments": '{"order": 105}'}
    labels = [(function(row["completion"])["arguments"], row["label"]) for row in exported("kto", store)]
    assert labels == [({"order": 105}, True), ({"order": 106}, False)]


def test_a_trainer_gets_the_tokens_of_the_tool_call(store, ask, model):
    from mapl_flow.models.engine import chat_format
    from mapl_trainers.loop.tokens import to_example

    run = ask()
    store.add_correction(run.id, {"tool_calls": [FIX]})
    example = to_example(as_corrected(store.run(run.id)).calls[2], Agent("clerk", model))
    text = chat_format(model).decode(example.completion)
    assert '"refund"' in text and '{"order": 105}' in text


def test_a_models_correction_is_learned_and_rates_no_other_answer(store, ask):
    def labelled():
        return [(row["completion"][0]["content"], row["label"]) for row in exported("kto", store)]

    run = ask()
    store.add_correction(run.id, "Refunded.", source="model")
    assert labelled() == [("", True), ("", True), ("Refunded.", True), ("Done.", False)]
    store.add_reward(run.id, 1)
    assert labelled() == [("", True), ("", True), ("Done.", True)]


def test_the_command_takes_them_and_runs_show_prints_them(store, ask, cli):
    run, other = ask(), ask()
    fix = ["--call", run.calls[2].address, "--tool-calls", json.dumps(FIX)]
    given = cli("feedback", run.app_run_ids[0], "--reward", 0, "--comment", HOSTILE, *fix, "--json").json
    assert (given["id"], given["comment"]) == (run.id, HOSTILE)
    assert cli("feedback", other.id, "--better-than", run.id, "--comment", "Kinder").code == 0
    store.add_correction(run.id, "Refunded.", source="model", name="blame")
    shown = cli("runs", "show", run.id).out
    for text in (
        "comment: <script>",
        "comment: Kinder",
        FIXED,
        "Model-labelled correction for clerk, from blame",
    ):
        assert text in shown
    assert "\x1b" not in shown
    assert cli("runs", "show", run.id, "--json").json["preferences"][0]["comment"] == "Kinder"
    assert "Give --reward" in cli("feedback", run.id, "--comment", "Bad").err
    assert "not JSON" in cli("feedback", run.id, "--tool-calls", "refund(105)").err


def test_a_table_takes_them_once(store, ask):
    run, other = ask(), ask()
    rows = [
        {"run": run.id, "rating": "down", "comment": "Wrong order"},
        {"run": other.id, "better_than": run.id, "comment": "Kinder"},
        {"run": run.id, "correction_tool_calls": [FIX]},
        {"run": run.id, "correction": "Which?", "call": run.calls[0].address, "source": "judge"},
        {"run": run.id, "comment": "Alone"},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert list(import_logs("rows.jsonl", store=store).reasons) == ["it has a comment, and no rating"]
    assert import_logs("rows.jsonl", store=store).duplicates == 4
    assert [one.comment for one in (*store.run(run.id).feedback, *store.preferences())] == [
        "Wrong order",
        "Kinder",
    ]
    assert corrections(store, run) == [(2, FIXED, "person"), (0, "Which?", "model")]


def test_routes_and_pages_take_them_and_show_them_as_text(store, ask):
    run, other = ask(), ask()
    here = f"/ui/runs/{run.id}"
    with serving(store) as url:
        for route, body in {
            "rewards": {"run": run.app_run_ids[0], "value": 0, "comment": "By the API"},
            "preferences": {"winner": other.id, "loser": run.id, "comment": "Kinder"},
            "corrections": {"run": run.id, "tool_calls": [FIX], "source": "model"},
        }.items():
            assert http.post(f"{url}/v1/{route}", json=body).status_code == 200
        reader = Reader(url)
        for _ in range(2):
            reader.post(f"{here}/reward", thumb="down", comment=HOSTILE)
        page = reader.post(f"{here}/correction", call=run.calls[0].id, text="", tool_calls=json.dumps([FIX]))
    assert [one.comment for one in store.run(run.id).feedback] == ["By the API", HOSTILE]
    assert corrections(store, run) == [(2, FIXED, "model"), (0, FIXED, "person")]
    assert all(text in page.text for text in ("By the API", "Kinder", "<script>alert(1)</script>"))
    assert "<script>alert" not in page.source
    assert (page.text.count("Model-labelled correction"), page.text.count("Corrected by")) == (1, 1)
