"""The exports in logs/, which each tool's own library wrote for one app: see logs/make.py."""

import csv
import gzip
import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from random import Random
from uuid import uuid4

import pytest

from mapl_flow import InputError, Store, export_logs, import_logs
from mapl_flow.core.records import THUMB, Run, Task
from mapl_flow.data.importers.traces import read_traces
from mapl_flow.data.readers.row import Row
from mapl_flow.store.bulk import Entry, add_entries

LOGS = Path(__file__).parent / "logs"
QUESTION, ANSWER, COMMENT = "Any A7 or B2 left?", "Four A7, and no B2.", "Say when B2 is back."
ASKED = [("call_A7", "stock", {"sku": "A7"}), ("call_B2", "stock", {"sku": "B2"})]


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store.db") as opened:
        yield opened


@pytest.fixture
def add(store, tmp_path):
    def add(rows, **choices):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return import_logs(path, store=store, **choices)

    return add


def rows_of(name):
    return [
        json.loads(line) for line in gzip.decompress((LOGS / f"{name}.jsonl.gz").read_bytes()).splitlines()
    ]


def uses(made):
    return [(one["id"], one["function"]["name"], json.loads(one["function"]["arguments"])) for one in made]


def given(run):
    return [(one.name, one.value, one.source, one.agent, one.comment) for one in run.feedback]


def check_tool_loop(run):
    first, last = [call for call in run.calls if call.kind == "model"][-2:]
    assert (run.input, run.output, run.status, run.task.messages) == (QUESTION, ANSWER, "ok", ())
    assert (first.output, uses(first.tool_calls), last.output) == ("", ASKED, ANSWER)
    assert [(one["role"], one["content"], one.get("tool_call_id")) for one in last.messages] == [
        ("system", "Answer as the shop.", None),
        ("user", QUESTION, None),
        ("assistant", "", None),
        ("tool", "4", "call_A7"),
        ("tool", "0", "call_B2"),
    ]
    assert (uses(last.messages[2]["tool_calls"]), first.messages) == (ASKED, last.messages[:2])
    (tool,) = last.tools
    assert (tool["function"]["name"], tool["function"]["parameters"]["required"]) == ("stock", ["sku"])
    assert last.model == "shop-model"
    return last


def check_graph(run):
    last = check_tool_loop(run)
    assert [call.agent for call in run.calls] == ["triage", *["clerk"] * 4]
    tools = [call for call in run.calls if call.kind == "tool"]
    assert sorted((*uses(call.tool_calls), call.output) for call in tools) == [
        (ASKED[0], "4"),
        (ASKED[1], "0"),
    ]
    assert set(last.parents) == {call.id for call in tools}
    assert (run.thread, last.settings, last.input_tokens) == ("chat-1", {"temperature": 0.5}, 9)


@pytest.mark.parametrize(
    ("name", "format", "count", "feedback"),
    [
        (
            "langsmith.jsonl.gz",
            "LangSmith",
            3,
            [("thumb", 0, "person", None, COMMENT), ("on_topic", 0.75, "judge", "triage", None)],
        ),
        ("mlflow.jsonl.gz", "MLflow", 3, [("thumb", 0, "person", None, COMMENT)]),
        ("phoenix.jsonl.gz", "Phoenix", 1, [("thumb", 0, "person", None, COMMENT)]),
        ("phoenix.csv.gz", "Phoenix", 1, []),
        ("phoenix.parquet", "Phoenix", 1, []),
    ],
)
def test_each_tools_export_gives_the_same_run_with_its_feedback_once(store, name, format, count, feedback):
    found = import_logs(LOGS / name, store=store)
    assert (found.format, found.runs, found.reasons) == (format, count, {})
    graph, *clients = store.runs()
    check_graph(graph)
    assert given(graph) == feedback
    for run in clients:
        assert check_tool_loop(run).messages[2]["reasoning_content"] == "Count both."
    again = import_logs(LOGS / name, store=store)
    assert (again.summary, again.duplicates) == ("", count)


def test_rows_in_anthropics_and_the_responses_form_keep_their_tool_loop_and_its_reasoning(store, add):
    anthropic, responses = rows_of("rows")
    as_messages = {"messages": [*responses["input"], *responses["output"]], "system": anthropic["system"]}
    forced = anthropic | {"tool_choice": {"type": "tool", "name": "stock"}}
    found = add([forced, responses, as_messages | {"tools": responses["tools"], "model": "shop-model"}])
    assert (found.runs, found.formats[:2]) == (3, ["Anthropic messages", "OpenAI Responses"])
    for run in (runs := list(store.runs())):
        assert (
            check_tool_loop(run).messages[2]["reasoning_content"] == run.calls[0].reasoning == "Count both."
        )
        assert [call.output for call in run.calls] == ["", "4", "0", ANSWER]
    assert runs[0].calls[0].settings == {"tool_choice": {"type": "function", "function": {"name": "stock"}}}


def test_reasoning_stays_in_the_prompts_of_its_own_turn_only(store, add):
    anthropic, _ = rows_of("rows")
    anthropic["messages"] += [{"role": "user", "content": "Thanks"}, {"role": "assistant", "content": "Bye"}]
    add([anthropic])
    assert "Count both" not in repr([(run.task, run.calls[-1].messages) for run in store.runs()][1])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"status": "incomplete"}, 'its "status" is not "completed"'),
        ({"previous_response_id": "r"}, 'its earlier turns are not in it, only their "previous_response_id"'),
        ({"output": [{"type": "function_call"}]}, "one of its items or content blocks lacks a field"),
    ],
)
def test_a_responses_row_that_is_not_whole_says_why(add, change, reason):
    _, whole = rows_of("rows")
    assert list(add([whole, whole | change]).reasons) == [reason]


def test_sharegpts_consecutive_calls_are_one_answer_and_each_gets_its_own_result(store, add):
    calls = [{"from": "function_call", "value": json.dumps({"name": n, "arguments": a})} for _, n, a in ASKED]
    results = [{"from": "observation", "value": count} for count in "40"]
    turns = [{"from": "human", "value": QUESTION}, *calls, *results, {"from": "gpt", "value": ANSWER}]
    add([{"conversations": turns}])
    ((first, *tools, last),) = [run.calls for run in store.runs()]
    assert [(uses(call.tool_calls)[0][2], call.output) for call in tools] == [
        ({"sku": "A7"}, "4"),
        ({"sku": "B2"}, "0"),
    ]
    assert [one["tool_call_id"] for one in last.messages[2:]] == [made["id"] for made in first.tool_calls]


def graph_rows():
    rows = rows_of("langsmith")
    return [row for row in rows if row["trace_id"] == rows[0]["id"]]


def as_bulk_export(rows, path):
    """Objects are JSON text, and times and costs have types of their own."""
    from pyarrow import Table, parquet

    def typed(row):
        texts = {key: json.dumps(row[key]) for key in ("inputs", "outputs", "extra", "tags")}
        times = {
            key: datetime.fromisoformat(row[key]).replace(tzinfo=None) for key in ("start_time", "end_time")
        }
        plain = {key: row[key] for key in ("id", "trace_id", "parent_run_id", "name", "run_type", "error")}
        return plain | texts | times | {"total_cost": Decimal("0.25")}

    parquet.write_table(Table.from_pylist(list(map(typed, rows))), path)


def as_newer_client(rows, path):
    from langsmith.types import Run as Listed

    def newer(row):
        *above, _ = (step[-36:] for step in row["dotted_order"].split("."))
        kept = {
            key: row[key] for key in ("id", "trace_id", "name", "start_time", "end_time", "inputs", "outputs")
        }
        more = {"metadata": row["extra"].pop("metadata"), "extra": row["extra"], "parent_run_ids": above}
        return Listed(run_type=row["run_type"].upper(), **kept, **more).model_dump_json()

    path.write_text("\n".join(map(newer, rows)))


def as_tree(rows, path):
    for row in rows:
        row["child_runs"] = [one for one in rows if one["parent_run_id"] == row["id"]]
    path.write_text(json.dumps({"runs": rows[:1]}, indent=1))


@pytest.mark.parametrize("write", [as_bulk_export, as_newer_client, as_tree])
def test_langsmiths_other_layouts_give_the_same_run(store, tmp_path, write):
    write(graph_rows(), path := tmp_path / "runs")
    assert import_logs(path, store=store).reasons == {}
    (run,) = store.runs()
    check_graph(run)
    assert run.calls[0].cost == (0.25 if write is as_bulk_export else None)


def test_a_row_of_mlflows_table_is_read_by_its_trace_column(store, add):
    trace = rows_of("mlflow")[0]
    add(
        [{"trace_id": trace["info"]["trace_id"], "trace": json.dumps(trace), "spans": trace["data"]["spans"]}]
    )
    check_graph(*store.runs())


def test_a_mean_of_feedback_counts_only_where_the_feedback_itself_is_not_in_the_file(store, add):
    rows, thumb = graph_rows(), rows_of("langsmith")[-2]
    stats = {
        "thumb": {"n": 2, "avg": 0.5},
        "clear": {"n": 1, "avg": 4, "sources": ["app"], "comments": ["Good"]},
    }
    rows[0]["feedback_stats"] = stats | {"tone": {"n": 1, "avg": None, "values": {"warm": 1}}}
    found = add([thumb, *rows], labelled_by="person")
    (run,) = store.runs()
    assert given(run) == [("clear", 4, "person", None, "Good"), ("thumb", 0, "person", None, COMMENT)]
    assert ([one.scale for one in run.feedback], run.tags) == ([None, THUMB], ("prod",))
    assert list(found.reasons) == ["score that is not a number"]


def test_feedback_in_a_file_of_its_own_finds_a_run_that_was_imported_or_recorded(store, add):
    *_, thumb, on_a_step = rows_of("langsmith")
    recorded = Run(uuid4().hex, "shop", Task("Hi"), app_run_ids=(uuid4().hex,))
    list(add_entries(store, [Entry("", (recorded,))]))
    add(graph_rows(), team="shop")
    rows = [thumb, on_a_step, thumb | {"run_id": recorded.app_run_ids[0], "score": True, "comment": None}]
    found = add(rows, labelled_by="person")
    assert [given(run) for run in store.runs()] == [
        [("thumb", 1, "person", None, None)],
        [("thumb", 0, "person", None, COMMENT)],
    ]
    assert list(found.reasons) == ["score that names no stored run, and no span in its file"]
    assert add(rows, labelled_by="person").duplicates == 2


def test_a_trace_of_a_recorded_run_adds_its_scores_to_that_run_and_no_other_run(store, add):
    *_, thumb, on_a_step = rows_of("langsmith")
    recorded = Run(uuid4().hex, "shop", Task("Hi"), app_run_ids=(thumb["run_id"].replace("-", ""),))
    list(add_entries(store, [Entry("", (recorded,))]))
    rows = [
        row for row in rows_of("langsmith") if row.get("trace_id") == thumb["run_id"] and "run_type" in row
    ]
    found = [add([*rows, thumb, on_a_step]) for _ in range(2)]
    assert [(one.runs, one.duplicates, one.rewards) for one in found] == [(0, 1, 2), (0, 1, 0)]
    assert [(run.id, run.input, run.reward) for run in store.runs()] == [(recorded.id, "Hi", 0)]


def test_the_newest_runs_are_those_that_began_last_in_whatever_order_they_came(store, add, tmp_path):
    spans = sorted((row for row in rows_of("langsmith") if "run_type" in row), key=lambda r: r["start_time"])
    # As `list_runs` gives them.
    add(spans[::-1])
    times = [run.started_at for run in store.runs()]
    assert (len(times), times) == (3, sorted(times))

    newest = list(store.runs())[-1]
    older = Run(uuid4().hex, newest.team, Task("Hi"), started_at=times[0].replace(year=2020))
    list(add_entries(store, [Entry("", (older,))]))
    export_logs("runs", tmp_path / "newest.jsonl", store=store, limit=1)
    assert json.loads((tmp_path / "newest.jsonl").read_text())["run"]["id"] == newest.id


@pytest.mark.parametrize(
    ("key", "sent", "value", "source"),
    [
        ("user_score", {"score": 1}, 1, "person"),
        ("userFeedback", {"score": None, "value": "👎"}, 0, "person"),
        ("thumbs-up-down", {"score": 1}, 1, "person"),
        ("thumbs_down", {"score": 1}, 0, "person"),
        ("thumbs_down", {"score": False}, None, "person"),
        ("score", {"score": 1}, 1, "function"),
        ("user_frustration", {"score": 1}, None, "function"),
        ("non_toxic", {"score": 1}, 1, "function"),
    ],
)
def test_a_scores_name_tells_who_gave_it_and_whether_more_is_better(
    store, add, caplog, key, sent, value, source
):
    add([*graph_rows(), rows_of("langsmith")[-2] | {"key": key} | sent])
    assert given(*store.runs()) == [(key, value, source, None, COMMENT)]
    assert (f"who gave them: {key}." in caplog.text) == (key in ("score", "non_toxic"))


def test_a_users_latest_thumb_outweighs_a_judges_scores_with_no_flag(store, add, tmp_path):
    rows, thumb = rows_of("langsmith")[:-2], rows_of("langsmith")[-2] | {"key": "user_score"}
    judged = thumb | {"key": "helpful", "score": 1, "feedback_source": {"type": "auto_eval"}}
    add([*rows, *(judged | {"run_id": row["id"]} for row in rows if not row["parent_run_id"])], team="shop")
    for year, score in enumerate([0, 1, 0], 2030):
        add([thumb | {"score": score, "modified_at": f"{year}-01-01T00:00:00Z"}])
    export_logs("kto", path := tmp_path / "kto.jsonl", store=store)
    labels = {(row["run"], row["label"]) for row in map(json.loads, path.read_text().splitlines())}
    assert labels == {(store.run(thumb["run_id"]).id, False)}


def test_a_phoenix_table_may_have_the_copy_of_its_index_anywhere(store, tmp_path):
    rows = csv.reader(gzip.decompress((LOGS / "phoenix.csv.gz").read_bytes()).decode().splitlines(True))
    with (path := tmp_path / "spans.csv").open("w", newline="") as file:
        csv.writer(file).writerows([n or "", *row] for n, row in enumerate(rows))
    import_logs(path, store=store)
    check_graph(*store.runs())


def test_a_langsmith_run_that_failed_or_was_hidden_says_so(store, add):
    rows = graph_rows()
    rows[0]["error"] = "KeyError('B2')\n\nTraceback (most recent call last):\n  File ..."
    add(rows)
    assert [(run.status, run.error) for run in store.runs()] == [("failed", "KeyError('B2')")]
    with pytest.raises(InputError, match="model calls whose messages were not captured"):
        add([row | {"inputs": {}, "outputs": {}} for row in rows], team="hidden")


def test_a_table_whose_index_differs_from_the_column_of_its_name_is_refused(store, tmp_path):
    (path := tmp_path / "chats.csv").write_text("prompt,completion,prompt\nHi,Hello,Bye\n")
    with pytest.raises(InputError, match='has the column "prompt" twice'):
        import_logs(path, store=store)


@pytest.mark.parametrize("name", ["langsmith", "mlflow", "phoenix"])
def test_a_field_of_any_type_in_any_place_never_raises(name):
    random, rows = Random(0), rows_of(name)
    junk = [None, True, -1, 10**30, float("nan"), "", "x", "[", "[{'a':", [], [None], {}, {"0": []}]

    def mangled(value):
        if not isinstance(value, dict | list) or not value or random.random() < 0.15:
            return random.choice(junk)
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = mangled(value[key])
        return value

    for _ in range(40):
        found = read_traces([Row("line", mangled(row)) for row in rows], None, "logs")
        assert all(type(one.output) is str and one.task.id for one in found if isinstance(one, Run))
