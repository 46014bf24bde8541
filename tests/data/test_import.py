import gzip
import json
import math
import re
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from mapl_flow import Call, Feedback, InputError, Run, Store, Task, export_logs, import_logs, record, replay
from mapl_flow.core.holding import standing
from mapl_flow.core.records import Contribution, Correction, digest, new_id
from mapl_flow.data import own_format as own
from mapl_flow.data.importers import importing
from mapl_flow.data.readers import json_stream
from mapl_flow.data.readers.documents import Document
from mapl_graphs import sequential

KEY = "sk-" + "a1" * 12


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts, **more):
    return {"messages": [said(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)], **more}


def asks(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def lines(*rows):
    return "".join(
        f"{row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)}\n" for row in rows
    )


def saved(content, name="logs.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def numbered(n):
    return [chat(f"question {i}", f"answer {i}") for i in range(n)]


def reasons(imported):
    return {reason: [p.partition(", ")[2] for p in rows.places] for reason, rows in imported.reasons.items()}


def exported(store, name="runs.jsonl", **filters):
    with Path(name).open("w") as file:
        own.write(store, store.runs(**filters), file)
    return name


def everything(store):
    """With the fields that equality leaves out."""
    return [(run, run.start, [call.raw for call in run.calls]) for run in store.runs()], store.preferences()


@pytest.fixture
def load(store):
    def run(*rows, **options):
        import_logs(saved(lines(*rows)), store=store, **options)
        return list(store.runs())

    return run


@pytest.mark.parametrize(
    ("file", "name", "runs", "calls", "preferences", "rewards"),
    [
        # A number is from the data's README. A pattern is counted in the file's text.
        ("openai/drone_training.jsonl", "OpenAI chat", 81, 81, 0, 0),
        ("openai/toy_chat_fine_tuning.jsonl", "OpenAI chat", '"assistant"', '"assistant"', 0, 0),
        ("llamafactory/dpo_en_demo.json", "ShareGPT", 130, 130, 65, 0),
        ("llamafactory/kto_en_demo.json", "labelled chat", 98, 98, 0, 98),
        ("llamafactory/v1_dpo_demo.jsonl", "LLaMA-Factory preference", 20, 20, 10, 0),
        (
            "llamafactory/glaive_toolcall_en_demo.json",
            "ShareGPT",
            '"human"',
            '"(gpt|function_call|observation)"',
            0,
            0,
        ),
        ("fastchat/dummy_conversation.json", "ShareGPT", '"human"', '"gpt"', 0, 0),
    ],
)
def test_public_chat_files_import_with_the_right_counts_and_only_once(
    cli, store, shared_data, file, name, runs, calls, preferences, rewards
):
    path = shared_data / "logs" / file
    text = path.read_text(encoding="utf-8")
    runs, calls = (
        n if isinstance(n, int) else len(re.findall(f'(?:role|from)": {n}', text)) for n in (runs, calls)
    )
    expected = {"format": name, "runs": runs, "calls": calls, "preferences": preferences, "rewards": rewards}
    assert cli("import", path, "--json").json.items() >= (expected | {"skipped": 0, "duplicates": 0}).items()
    again = import_logs(path)
    assert (again.summary, again.duplicates) == ("", runs)
    stored = list(store.runs())
    assert (len(stored), sum(len(run.calls) for run in stored)) == (runs, calls)
    assert len(store.preferences()) == preferences
    assert sum(run.reward or 0 for run in stored) == (54 if rewards else 0)


def test_questions_without_answers_are_called_tasks(cli, shared_data):
    result = cli("import", shared_data / "logs/fastchat/question.jsonl")
    assert result.code == 2
    assert "line 1" in result.err and "tasks and not logs" in result.err


def test_a_trace_imports_and_one_with_no_model_call_fails(cli, shared_data):
    folder = shared_data / "logs/traces/strands"
    result = cli("import", folder / "autogen_live_spans.json", folder / "adk_live_spans.json", "--json")
    assert result.code == 2
    assert re.search(r"autogen_live_spans.json has nothing to import.*no model call", result.err)
    assert [json.loads(result.out)[key] for key in ("runs", "skipped")] == [1, 2]


def test_a_large_trace_document_is_read_in_pieces_with_the_same_result(shared_data, monkeypatch):
    path = shared_data / "logs/traces/agentevals/tempo_export_with_batches.json"
    import_logs(path, store="whole.db")
    monkeypatch.setattr(json_stream, "_LARGEST_WHOLE", 1000)
    pieces = list(Document(path, lambda *_: True).rows())
    assert len(pieces) == len(json.loads(path.read_bytes())["batches"]) and "item 1" in pieces[0].place
    assert import_logs(path, store="pieces.db").runs == 1
    assert list(Store("pieces.db").runs()) == list(Store("whole.db").runs())


def test_a_large_trace_from_jaeger_keeps_the_service_that_follows_its_spans(store):
    texts = {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "q" * 3_000_000}
    texts |= {"gen_ai.completion.0.content": "a"}
    tags = [{"key": key, "value": value} for key, value in texts.items()]
    span = {"traceID": "a1", "spanID": "b2", "startTime": 1, "processID": "p1", "tags": tags}
    trace = {"traceID": "a1", "spans": [span], "processes": {"p1": {"serviceName": "shop"}}}
    assert list(import_logs(saved(json.dumps(trace), "trace.json")).teams) == ["shop"]


def test_each_turn_is_a_run_that_knows_what_came_before(load):
    messages = [
        said("system", "Be brief."),
        *chat("q1", "a1", "q2", "a2", "q3", "a3", "unanswered")["messages"],
    ]
    runs = load({"messages": messages}, agent="clerk", tags=["old"])
    assert [(run.input, run.output, run.outputs) for run in runs] == [
        (f"q{i}", f"a{i}", {"clerk": f"a{i}"}) for i in (1, 2, 3)
    ]
    assert {(run.team, run.origin, run.tags, run.thread) for run in runs} == {
        ("logs", "imported", ("old",), runs[0].thread or "none")
    }
    assert runs[0].task == Task("q1") and list(runs[2].task.messages) == messages[1:5]
    assert [list(call.messages) for run in runs for call in run.calls] == [messages[:n] for n in (2, 4, 6)]
    assert all(re.fullmatch("[0-9a-f]{32}", one.id) for run in runs for one in (run, *run.calls))


def test_a_chat_with_no_question_is_a_run_with_an_empty_input(load):
    (run,) = load({"messages": [said("system", "Cheer."), said("assistant", "Hooray")]})
    assert (run.input, run.output, run.calls[0].messages) == ("", "Hooray", (said("system", "Cheer."),))


def test_parallel_tool_results_are_matched_to_their_calls_in_any_order(load):
    made = [asks("a", "weather", '{"city": "Oslo"}'), asks("b", "weather", '{"city": "Rome"}')]
    results = [said("tool", "warm", tool_call_id="b"), said("tool", "cold", tool_call_id="a")]
    messages = [
        said("user", "q"),
        said("assistant", None, tool_calls=made),
        *results,
        said("assistant", "Go south."),
    ]
    (run,) = load({"messages": messages})
    first, rome, oslo, last = run.calls
    assert first.tool_calls == tuple(made) and run.output == "Go south."
    assert [(c.kind, c.tool_calls, c.output) for c in (oslo, rome)] == [
        ("tool", (made[0],), "cold"),
        ("tool", (made[1],), "warm"),
    ]
    assert [call.parents for call in run.calls] == [(), (first.id,), (first.id,), (rome.id, oslo.id)]
    assert len({call.address for call in run.calls}) == 4
    assert list(last.messages[2:]) == results


SCHEMA = {"name": "add", "parameters": {"type": "object"}}
OLDER = [
    said("system", "s"),
    said("user", "q"),
    said("assistant", None, function_call={"name": "add", "arguments": '{"a": 1}'}),
    said("function", "2", name="add"),
    said("assistant", [{"type": "text", "text": "Two."}]),
]
TURNS = [
    ("human", "q"),
    ("function_call", '{"name": "add", "arguments": {"a": 1}}'),
    ("observation", "2"),
    ("gpt", "Two."),
]
TWICE_ENCODED = said("assistant", "", tool_calls=[asks(None, "add", json.dumps('{"a": 1}'))])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OLDER, "functions": [SCHEMA]},
        {"messages": [*OLDER[:2], TWICE_ENCODED, *OLDER[3:]], "tools": [{"type": "function", **SCHEMA}]},
        {
            "conversations": [{"from": f, "value": v} for f, v in TURNS],
            "system": "s",
            "tools": json.dumps([SCHEMA]),
        },
    ],
)
def test_other_spellings_of_a_tool_call_become_openais(load, row):
    (run,) = load(row)
    first, tool, last = run.calls
    (made,) = first.tool_calls
    assert made["id"] and made == asks(made["id"], "add", '{"a": 1}')
    assert first.tools == last.tools == ({"type": "function", "function": SCHEMA},)
    assert [message["role"] for message in last.messages] == ["system", "user", "assistant", "tool"]
    assert last.messages[3]["tool_call_id"] == made["id"]
    assert (tool.tool, tool.output, last.output) == ("add", "2", "Two.")


def test_an_answer_of_weight_0_is_history_and_no_call(load):
    (run,) = load(
        {
            "messages": [
                said("user", "q1"),
                said("assistant", "rude", weight=0),
                *chat("q2", "kind")["messages"],
            ]
        }
    )
    assert [call.output for call in run.calls] == ["kind"]
    assert run.task.messages == (said("user", "q1"), said("assistant", "rude"))


def test_images_stay_in_the_prompt_and_reasoning_leaves_the_answer(load):
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "cat.png"}}]
    (run,) = load(chat(parts, "<think>Whiskers.</think>A cat."))
    assert (run.input, run.calls[0].messages[0]["content"]) == ("What?\n[image_url]", parts)
    assert (run.output, run.calls[0].reasoning) == ("A cat.", "Whiskers.")


ASKED, BLUE, BLACK = [said("user", "The sky is")], [said("assistant", " blue")], [said("assistant", " black")]


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": ASKED}, "preferred_output": BLUE, "non_preferred_output": BLACK},
        {"prompt": "The sky is", "chosen": " blue", "rejected": " black"},
        {"prompt": ASKED, "chosen": BLUE, "rejected": BLACK},
        {"chosen": "The sky is blue", "rejected": "The sky is black"},
        {"chosen": ASKED + BLUE, "rejected": ASKED + BLACK},
        {"prompt": "The sky is", "chosen": ASKED + BLUE, "rejected": ASKED + BLACK, "messages": ASKED + BLUE},
        {
            "chosen": "\n\nHuman: The sky is\n\nAssistant:  blue",
            "rejected": "\n\nHuman: The sky is\n\nAssistant:  black",
        },
        {"instruction": "The sky is", "input": "", "chosen": " blue", "rejected": " black"},
    ],
)
def test_a_preference_row_is_two_runs_of_one_task(load, store, row):
    won, lost = load(row)
    assert (won.output, lost.output) == (" blue", " black")
    assert won.task == lost.task == Task("The sky is")
    assert list(won.calls[0].messages) == list(lost.calls[0].messages) == ASKED
    assert [(p.winner, p.loser, p.source, p.name) for p in store.preferences()] == [
        (won.id, lost.id, "judge", "imported")
    ]


def test_a_label_rewards_the_last_turn_and_is_a_persons_only_if_the_user_says_so(load):
    (good,) = load(chat("q1", "a1", "q2", "a2", label=True))
    assert (good.input, len(good.task.messages), good.reward, good.feedback[0].source) == (
        "q2",
        2,
        1,
        "judge",
    )
    rows = [{"prompt": "q", "completion": "[1]", "label": False}, {"prompt": ASKED, "completion": BLUE}]
    _, bad, plain = load(*rows, labelled_by="person")
    assert (bad.output, bad.reward, bad.feedback[0].source) == ("[1]", 0, "person")
    assert (plain.output, plain.feedback) == (" blue", ())


ROWS = [chat("café", "naïve “yes”"), chat("second", "two\nlines")]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(lines(*ROWS).encode()),
        lines(*ROWS).replace("\n", "\r\n").encode("utf-8-sig"),
        lines(*ROWS).encode("utf-16"),
        lines(*ROWS).encode("cp1252"),
        lines(*ROWS).rstrip().encode(),
        json.dumps(ROWS).encode(),
        gzip.compress(json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16")),
        "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    ],
    ids=["gzip", "windows", "utf-16", "cp1252", "no-newline", "array", "all-three", "objects"],
)
def test_a_file_reads_the_same_however_it_was_saved_or_named(load, content):
    assert [run.output for run in load(*ROWS)] == ["naïve “yes”", "two\nlines"]
    again = import_logs(saved(content, "logs.csv"))
    assert (again.runs, again.duplicates, again.skipped) == (0, 2, 0)


def test_parquet_rows_are_read_without_the_nulls_that_parquet_adds(store):
    parquet = pytest.importorskip("pyarrow.parquet")
    from pyarrow import Table

    rows = [chat("q", "a", label=None), {"messages": [said("user", "r", name="Ann"), *BLUE], "label": True}]
    parquet.write_table(Table.from_pylist(rows), "rows.bin")
    import_logs("rows.bin")
    assert [(run.calls[0].messages, run.reward) for run in store.runs()] == [
        ((said("user", "q"),), None),
        ((said("user", "r", name="Ann"),), 1),
    ]
    with pytest.raises(InputError, match="Parquet data is cut off"):
        import_logs(saved(Path("rows.bin").read_bytes()[:-20]))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(JSON, min_size=1, max_size=5),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
    st.floats(0.01, 0.99),
)
def test_an_array_is_read_across_any_buffer_and_any_cut_is_noticed(monkeypatch, items, indent, chunk, share):
    monkeypatch.setattr(json_stream, "_CHUNK", chunk)
    text = json.dumps(items, indent=indent)
    assert [row.value for row in Document(Path(saved(text)), lambda *_: False).rows()] == items
    with pytest.raises(InputError, match="cut off"):
        list(Document(Path(saved(text[: max(int(len(text) * share), 1)])), lambda *_: False).rows())


@pytest.mark.parametrize("items", [1, json_stream._LINES_LOOKED_AT - 1])
def test_an_array_with_an_item_on_each_line_is_not_taken_for_json_lines(items):
    imported = import_logs(saved("[\n" + ",\n".join(map(json.dumps, numbered(items))) + "\n]"))
    assert (imported.runs, imported.skipped) == (items, 0)


def test_reading_a_large_array_takes_little_memory():
    path = Path(saved(json.dumps([chat("q" * 2000, "a" * 2000)] * 6000)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in Document(path, lambda *_: False).rows()) == 6000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_file_that_was_renamed_and_added_to_adds_only_its_new_rows(store):
    rows = [chat("same", "same", label=True)] * 2
    assert import_logs(saved(lines(*rows))).runs == 2
    later = import_logs(saved(lines(*rows, rows[0], chat("new", "new")), "renamed.jsonl"))
    assert (later.runs, later.rewards, later.duplicates) == (2, 1, 2)
    assert {run.team for run in store.runs()} == {"logs"}
    assert import_logs("renamed.jsonl", team="other").runs == 4


@pytest.mark.parametrize("key", ["id", "conversation_id"])
def test_a_conversation_that_has_grown_adds_only_its_new_turns(store, key):
    def add(*rows):
        found = import_logs(saved(lines(*rows)), team="desk", store=store)
        return found.runs, found.duplicates

    turns = ("Hi", "Hello", "Refund?", "Yes", "When?", "Today")
    assert add(chat(*turns[:4], **{key: "a"}, updated="Monday")) == (2, 0)
    assert add(chat(*turns, **{key: "a"}, updated="Tuesday"), chat(*turns[:4], **{key: "b"})) == (3, 2)
    # A row for each request, and an answer that was drawn again.
    assert add(
        *(chat(*turns[:n], **{key: "a"}) for n in (2, 4, 6)), chat(*turns[:5], "Soon", **{key: "a"})
    ) == (1, 8)
    threads = [run.thread for run in store.runs()]
    assert [one == threads[0] for one in threads] == [True, True, True, False, False, True]


def learned(store):
    export_logs("kto", "kto.jsonl", store=store)
    rows = map(json.loads, Path("kto.jsonl").read_text().splitlines())
    return sorted((row["completion"][0]["content"], row["label"]) for row in rows)


@pytest.mark.parametrize("order", [1, -1])
def test_a_chat_with_no_name_adds_only_its_new_turns(load, store, order):
    turns = ("Hi", "Hello", "Refund?", "Yes", "When?", "Today", "Thanks", "Bye")
    load(*[chat(*turns[:n], request=n) for n in (2, 4, 6)][::order])
    runs = load(chat(*turns), chat(*turns[:2], "Price?", "Ten"))
    runs = load(chat(*turns[:2], "Price?", "Ten", "Why?", "Tax"))
    assert [run.output for run in runs] == ["Hello", "Yes", "Today", "Bye", "Ten", "Tax"]
    # Another person's chat must not go with this one's thread.
    assert [run.thread or run.id for run in runs] == [runs[0].id] * 4 + [runs[4].id] * 2
    assert len(load(chat(*turns[:4], user_id="cy"))) == 8


@pytest.mark.parametrize("name", [{}, {"conversation_id": "a"}])
@pytest.mark.parametrize("batch", [1, 100])
def test_a_row_for_each_request_gives_a_turn_with_tools_once(load, monkeypatch, name, batch):
    monkeypatch.setattr(importing, "_BATCH_RECORDS", batch)
    asked = [said("user", "q"), said("assistant", None, tool_calls=[asks("a", "add", "{}")])]
    ends = [[], *([said("tool", n, tool_call_id="a"), said("assistant", f"It is {n}")] for n in "23")]
    for _ in range(2):
        runs = load(*({"messages": asked + end, **name} for end in ends))
        assert [(run.output, len(run.calls)) for run in runs] == [("It is 2", 3), ("It is 3", 3)]
        assert all(run.calls[2].parents == (run.calls[1].id,) for run in runs)


def test_people_who_said_the_same_keep_their_own_ratings(load, store):
    rows = [chat("Hi", "Hello", rating=word, at=at) for at, word in enumerate(["up", "down", "up"])]
    for some in (rows[:1], rows[1:], rows[::-1]):
        runs = load(*some)
    assert [[one.value for one in run.feedback] for run in runs] == [[1], [0], [1]]
    load(chat("Hi", "Hello", "Refund?", "No", rating="down"), chat("Hi", "Hello", "Bye", "Bye", rating="up"))
    assert learned(store) == [
        ("Bye", True),
        ("Hello", False),
        ("Hello", True),
        ("Hello", True),
        ("No", False),
    ]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"rating": "up"}, {"rating": "👎"}),
        ({"Rating": 5, "feedback": "Fine"}, {"Rating": "1", "feedback": "Wrong"}),
        ({"userRating": 1}, {"userRating": -1}),
        ({"thumbs_up": True}, {"thumbs_up": False}),
        ({"thumbs_up": 1, "thumbs_down": 0}, {"thumbs_up": 0, "thumbs_down": 1}),
        ({"feedback": "positive"}, {"feedback": "negative"}),
        ({"feedback": {"rating": "thumbsUp"}}, {"feedback": '{"rating": "thumbsDown"}'}),
        ({"metadata": {"user_score": 1}}, {"metadata": {"user_score": 0}}),
        ({"score": 0.9}, {"score": 0.6}),
    ],
)
@pytest.mark.parametrize("form", ["prompt", "chat", "named", "message"])
def test_a_rating_beside_an_answer_is_its_runs(load, store, good, bad, form):
    def row(answer, rating):
        return {
            "prompt": {"prompt": "q", "completion": answer, **rating},
            "chat": chat("Hi", "Hello", "q", answer, **rating),
            "named": chat("q", answer, id=answer, **rating),
            "message": {"messages": [*ASKED, said("assistant", answer, **rating), *ASKED, *BLUE]},
        }[form]

    for _ in range(2):
        runs = load(row("good", good), row("bad", bad), row("unrated", dict.fromkeys(good, "")))
        assert learned(store) == [("bad", False), ("good", True)]
        sources = [one.source for run in runs for one in run.feedback]
        assert sources == ["judge" if "score" in good else "person"] * 2


def test_a_completion_with_an_id_stays_one_run_when_its_rating_changes(load, store):
    for rating in (None, "up", "down"):
        (run,) = load({"id": 7, "prompt": "q", "completion": "a", "rating": rating})
    assert ([one.value for one in run.feedback], learned(store)) == ([1, 0], [("a", False)])


def test_a_rows_label_is_not_overruled_by_the_rating_that_it_was_made_from(load, store):
    rows = [("best", True, 5), ("second", False, 4), ("best of a poor lot", True, 2)]
    load(*({"prompt": a, "completion": a, "label": label, "rating": n} for a, label, n in rows))
    assert learned(store) == sorted(row[:2] for row in rows)


@pytest.mark.parametrize("scale", [5, "large", "1..3"])
def test_a_chat_is_kept_without_a_rating_that_is_not_on_its_scale(load, caplog, scale):
    (run,) = load(chat("q", "a", rating=4, scale=scale))
    assert not run.feedback and '"4" under "rating" is not' in caplog.text


def test_a_key_whose_numbers_become_rewards_is_named_once(load, caplog):
    load(chat("q", "a", score=9, rating="up"), chat("r", "b", score=8))
    assert (caplog.text.count('under "score" become rewards'), '"rating"' in caplog.text) == (1, False)


def test_two_models_that_gave_one_answer_to_a_numbered_prompt_each_have_a_run(load):
    runs = load(*({"id": 7, "prompt": "q", "completion": "B", "model": model} for model in "ab"))
    assert [run.calls[0].model for run in runs] == ["a", "b"]


def test_a_file_goes_to_no_other_team_for_a_greeting_that_they_share(store):
    for team in ("billing", "travel"):
        import_logs(saved(lines(chat("Hi", "Hello", team, "Yes")), f"{team}.jsonl"), store=store)
    assert store.teams() == ["billing", "travel"]


@pytest.mark.parametrize("is_within", [False, True])
def test_a_named_chats_rating_may_go_back_to_an_earlier_one(store, is_within):
    def add(name, *words):
        rows = (
            {"id": 7, "messages": [*ASKED, said("assistant", "a", rating=word)]}
            if is_within
            else chat("q", "a", id=7, rating=word)
            for word in words
        )
        found = import_logs(saved(lines(*rows), name) if words else name, team="desk", store=store)
        return found.rewards, *(run.reward for run in store.runs())

    assert [add("monday", "up"), add("tuesday", "down"), add("wednesday", "up")] == [(1, 1), (1, 0), (1, 1)]
    assert [add("tuesday"), add("whole", "down", "up")] == [(0, 1), (0, 1)]


@pytest.mark.parametrize("name", [{}, {"conversation_id": "a"}])
@pytest.mark.parametrize("first", [1, 2])
def test_a_row_for_each_request_gives_each_turn_once_under_its_own_system_prompt(load, name, first):
    turns = ("Hi", "Hello", "Refund?", "Yes", "When?", "Today", "Thanks", "Bye")
    rows = [chat(*turns[: 2 * n], system=f"At {n}", **name) for n in range(first, 5)]
    for _ in range(2):
        runs = load(*rows)
        prompts = [run.calls[0].messages[0]["content"] for run in runs]
        assert prompts == [f"At {first}", "At 2", "At 3", "At 4"]
        assert len({run.thread or run.id for run in runs}) == 1
    assert len(load(chat(*turns, system="Be a pirate", **name))) == 8


def test_words_beside_a_rating_are_its_comment_and_are_named_if_they_stand_alone(load, caplog):
    rated, unrated = load(chat("q", "a", thumb=0, feedback="Too slow"), chat("r", "b", feedback="Meh"))
    assert [(one.value, one.scale, one.comment) for one in rated.feedback] == [(0, (0, 1), "Too slow")]
    assert not unrated.feedback and 'line 2: "Meh" under "feedback" is not' in caplog.text


@pytest.mark.parametrize("name", [{}, {"id": 7}])
def test_a_chat_that_an_earlier_release_imported_gains_only_its_rating(load, store, name):
    row = chat("Hi", "Hello", "Refund?", "No", rating="down", **name)
    for at in (0, 2):
        old = digest([f"{digest(['logs', digest(row), 0])} 0", at])
        store.writer.submit(Run(old, "logs", Task(str(at)), origin="imported")).result()
    for _ in range(2):
        assert [[one.value for one in run.feedback] for run in load(row)] == [[], [0]]


def test_a_row_with_an_id_that_an_earlier_release_imported_is_not_added_again(store):
    row = chat("Hi", "Hello", id=7)
    name = digest(["desk", digest(row), 0])
    store.writer.submit(Run(digest([f"{name} 0", 0]), "desk", Task("Hi"), origin="imported")).result()
    assert import_logs(saved(lines(row), "renamed.jsonl"), store=store).duplicates == 1
    assert len(list(store.runs())) == 1


def test_feedback_that_says_when_it_was_given_holds_by_that_time(load, store, caplog):
    (run,) = load(chat("Hi", "Hello"))
    rows = [
        f"{run.id},{word},ann,2026-03-0{day} 10:00:00" for day, word in [(3, "up"), (2, "down"), (1, "up")]
    ]

    def add(name, *rows):
        found = import_logs(saved(lines("run,rating,by,created_at", *rows), name), store=store)
        return found.rewards, store.run(run.id).reward

    assert add("monday.csv", *rows[1:]) == (2, 0)
    assert [add("tuesday.csv", *rows) for _ in range(2)] == [(1, 1), (0, 1)]
    store.add_reward(run.id, False, name="ann")
    assert add("wednesday.csv", *rows) == (0, 0)
    assert add("thursday.csv", f"{run.id},up,bob,03/01/2026 10:00") == (1, 1)
    assert '"03/01/2026 10:00" is no past time' in caplog.text


def test_what_was_taken_back_goes_from_a_store_that_had_an_earlier_export(load, store, tmp_path):
    good, bad = load({"prompt": "Hi", "chosen": "Hello", "rejected": "What?"})
    store.add_reward(good.id, True, name="ann")
    store.add_correction(bad.id, "Hi!", name="ann")
    with Store(tmp_path / "copy.db") as copy:
        import_logs(exported(store), store=copy)
        for run, kind, name in [
            (good, "reward", "ann"),
            (bad, "correction", "ann"),
            (good, "preference", "imported"),
        ]:
            store.take_back(run.id, kind, name=name)
        found = import_logs(exported(store), store=copy)
        assert (found.summary, found.skipped) == ("", 0)
        assert ([(run.feedback, run.corrections) for run in copy.runs()], copy.preferences()) == (
            [((), ())] * 2,
            [],
        )


def test_an_import_that_was_killed_left_whole_rows_and_is_finished_by_the_next(store):
    saved(lines(*({"prompt": f"q{i}", "chosen": "yes", "rejected": "no"} for i in range(30))))
    # It dies inside the third transaction, between that batch's runs and its preferences.
    script = """
import os, signal
from mapl_flow.data.importers import importing
from mapl_flow.store import bulk
importing._BATCH_RECORDS, write, written = 10, bulk.write_runs, []
def dying(*arguments):
    written.append(write(*arguments))
    if len(written) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
bulk.write_runs = dying
importing.import_logs("logs.jsonl")
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert (len(list(store.runs())), len(store.preferences())) == (20, 10)
    rest = import_logs("logs.jsonl")
    assert (rest.runs, rest.preferences, rest.duplicates) == (40, 20, 20)


def test_bad_rows_are_counted_by_reason_with_their_lines(cli):
    bad = [
        *['{"messages": ['] * 4,
        chat("unanswered"),
        {"messages": [said("narrator", "x")]},
        {"note": 1},
        {"prompt": "q", "chosen": "a", "rejected": "a"},
        {"chosen": chat("q", "a")["messages"], "rejected": chat("r", "a")["messages"]},
        chat("q", "a", label="maybe"),
    ]
    saved(lines(*bad, chat("é", "a")).encode() + b'{"messages": "\xff"}\n')
    printed = cli("import", "logs.jsonl", "--json").json
    assert (printed["runs"], printed["skipped"]) == (1, 11)
    assert {
        reason: (rows["count"], rows["places"][-1][12:]) for reason, rows in printed["reasons"].items()
    } == {
        "it is not valid JSON": (4, "line 3"),
        "it has no answer": (1, "line 5"),
        'a message has the unknown role "narrator"': (1, "line 6"),
        "it is not in the format of the other rows": (1, "line 7"),
        "its two answers are the same": (1, "line 8"),
        "its two chats differ before their last answer": (1, "line 9"),
        "its label is neither true nor false": (1, "line 10"),
        "it is neither UTF-8 nor Windows-1252 text": (1, "line 12"),
    }
    assert "Skipped 4 (line 1; line 2; line 3; ...): it is not valid JSON." in cli("import", "logs.jsonl").out


FIELDS = (
    "messages",
    "conversations",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "preferred_output",
    "input",
)
FIELDS += ("non_preferred_output", "tools", "system", "label", "history", "instruction", "output")
PARTS = (
    "role",
    "from",
    "content",
    "value",
    "tool_calls",
    "function_call",
    "function",
    "name",
    "type",
    "text",
    "id",
)
NEAR_CHATS = st.recursive(
    st.sampled_from(
        [None, 0, True, "", "x y", "[", "user", "assistant", "tool", "function_call", "text", "tool_call"]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(PARTS), inner, max_size=4)
        | st.lists(
            st.builds(said, st.sampled_from(["user", "assistant", "tool", "system"]), inner), max_size=3
        )
    ),
    max_leaves=8,
)


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.dictionaries(st.sampled_from(FIELDS), NEAR_CHATS, max_size=4), min_size=10, max_size=10))
def test_no_malformed_row_stops_an_import(store, rows):
    imported = import_logs(saved(lines(chat("first", "a"), *rows, chat(new_id(), "last"))), store=store)
    assert next(store.runs(newest_first=True)).output == "last" and imported.runs


@pytest.mark.parametrize(
    ("content", "fault", "kept"),
    [
        (lines(*numbered(3))[:-20], "logs.jsonl, line 3 is cut off", 2),
        (json.dumps(numbered(3), indent=1)[:-20], "logs.jsonl, line 34 is cut off", 2),
        (json.dumps(numbered(3), indent=1).replace('"answer 1"', "oops"), "line 22 is not valid JSON", 1),
        (gzip.compress(lines(*numbered(3)).encode())[:-30], "gzip data is cut off", 0),
        (lines({"colour": "red"}), "line 1 is not in a known format: it has colour", 0),
        ("name,age\nAnn,3\n", "line 2 is not in a known format: it has name, age", 0),
        ("Notes\nfirst, second\n", "line 1 is not in a known format: JSON starts with", 0),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not a text file", 0),
        ("", "has nothing to import", 0),
    ],
    ids=["lines", "array", "syntax", "gzip", "keys", "columns", "prose", "image", "empty"],
)
def test_a_cut_off_or_unknown_file_is_named_with_the_place_and_the_known_formats(
    cli, store, content, fault, kept
):
    result = cli("import", saved(content))
    assert result.code == 2 and fault in result.err and importing.KNOWN in result.err
    assert len(list(store.runs())) == kept
    assert not kept or f"Kept from before that: {kept} run" in result.err


def test_the_command_names_the_team_of_a_team_file_and_what_to_do_next(cli):
    saved("name: support\nstructure: single\nagents:\n  clerk: {model: openai/x}\n", "team.yaml")
    result = cli("import", saved(lines(*numbered(2))), "--team", "team.yaml", "--agent", "clerk")
    assert "added 2 runs and 2 calls" in result.out and "Team support, with the agent clerk" in result.out
    assert "runs list --team support" in result.err and "check sft team.yaml" in result.err


def test_keys_and_what_redact_removes_never_reach_the_store(cli, store):
    saved("def hide(text):\n    return text.replace('Annabel', '[name]')\n", "privacy.py")
    saved(lines(chat(f"I am Annabel, {KEY}", "Hello, Annabel", "Bye", "Bye")))
    assert cli("import", "logs.jsonl", "--redact", "privacy.py:hide").code == 0
    first = next(store.runs())
    saved(f"run,correction\n{first.id},Hi Annabel {KEY}\n", "feedback.csv")
    assert cli("import", "feedback.csv", "--redact", "privacy.py:hide").code == 0
    assert (first.input, store.run(first.id).corrections[0].text) == ("I am [name], [key]", "Hi [name] [key]")
    stored = b"".join(file.read_bytes() for file in Path(".mapl-flow").iterdir())
    assert b"Annabel" not in stored and KEY.encode() not in stored


def test_feedback_comes_from_a_table_once(load, store):
    ids = [run.id for run in load(*numbered(7))]
    cells = ["👍🏽", "Down", "0,75", "yes", "-1", "1,000", "great"]
    table = [
        "Run ID;Rating;by",
        *(f"{run[:8].upper()};{cell};Ann" for run, cell in zip(ids, cells, strict=True)),
    ]
    saved(
        lines(*table, f"{ids[0]};👍;Ann", f"{'0' * 32};1;", f"{ids[1][0]};1;", f"{ids[1]};;"), "feedback.txt"
    )
    imported = import_logs("feedback.txt")
    assert (imported.format, imported.rewards, imported.runs) == ("feedback", 6, 0)
    assert reasons(imported) == {
        "its reward has a comma that could mark decimals or thousands": ["line 7"],
        "its reward is not a number, up or down, or yes or no": ["line 8"],
        "it names a run that is not in the store": ["line 10"],
        "it does not name a run by 8 or more characters of its id": ["line 11"],
        "it has no feedback": ["line 12"],
    }
    again = import_logs("feedback.txt")
    assert (again.rewards, again.duplicates) == (0, 6)
    assert [[f.value for f in run.feedback] for run in store.runs()] == [
        [1, 1],
        [0],
        [0.75],
        [1],
        [-1],
        [],
        [],
    ]
    assert {(f.source, f.name) for run in store.runs() for f in run.feedback} == {("person", "Ann")}


def test_a_table_gives_preferences_corrections_and_an_agents_reward(load, store):
    one, two, other = load(chat("q", "a"), chat("q", "b"), chat("r", "c"))
    rows = [
        ("run", "score", "agent", "source", "better_than", "correction"),
        (one.id, "", "", "judge", two.id[:8], ""),
        (two.id, "0.2", "assistant", "", "", "Better."),
        (one.id, "1", "", "", other.id, ""),
        (one.id, "1", "nobody", "", "", ""),
        (one.id, "", "", "", "", "a"),
        (one.id, "1", "", "oracle", "", ""),
    ]
    imported = import_logs(saved(lines(*map("\t".join, rows)), "feedback.tsv"))
    assert sorted(*zip(*reasons(imported).values(), strict=True)) == [f"line {n}" for n in (4, 5, 6, 7)]
    assert import_logs("feedback.tsv").duplicates == 3
    assert [(p.winner, p.loser, p.source) for p in store.preferences()] == [(one.id, two.id, "judge")]
    assert store.run(one.id).feedback == ()
    (reward,), (correction,) = store.run(two.id).feedback, store.run(two.id).corrections
    assert (reward.value, reward.agent, correction.call, correction.text) == (
        0.2,
        "assistant",
        two.calls[0].id,
        "Better.",
    )


def test_a_table_with_two_columns_that_could_be_the_reward_is_refused(load):
    (run,) = load(chat("q", "a"))
    with pytest.raises(InputError, match='both "score" and "thumb"'):
        import_logs(saved(f"run,score,thumb\n{run.id},3,up\n", "feedback.csv"))


def test_recorded_runs_go_to_a_file_and_back_and_still_replay(store, provider):
    team = sequential(name="notes", agents=[provider.agent("drafter"), provider.agent("editor")])
    with record(store, tags=["prod"]) as recording:
        for text in ("one", "one", "one"):
            team.invoke({"input": text})
    first, second, third = recording.run_ids
    store.add_reward(first, 0.5, metrics={"length": 3})
    store.add_preference(first, second)
    store.add_preference(first, third)
    with Path("some.jsonl").open("w") as file:
        assert own.write(store, store.runs(limit=2), file) == {"runs": 2, "calls": 4, "preferences": 1}

    copy = Store("copy.db")
    import_logs(exported(store), store=copy)
    assert everything(copy) == everything(store)

    store.add_reward(first, 0.5, metrics={"length": 3})
    store.add_correction(second, "Shorter.", agent="editor")
    for value in (0.1, 0.2):
        store.set_credits({first: [Contribution("editor", value, "shapley", "empty", "mine")]})
        later = import_logs(exported(store), store=copy)
        assert later.summary == ("1 reward and 1 correction" if value == 0.1 else "")
        assert everything(copy) == everything(store)

    provider.requests.clear()
    again = replay(team, copy.run(first), replace={"editor": "Changed."})
    assert (again.output, again.calls[0].answered_by, provider.requests) == ("Changed.", "log", [])


TEXT = st.text(st.sampled_from(["a", " ", '"', "\\", "\n", "\0", "\ud83d", "é", "😀", "\u2028"]), max_size=5)
TIME = st.datetimes(datetime(2000, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC))
NUMBER = st.floats(allow_nan=False, allow_infinity=False)
DATA = st.dictionaries(TEXT, TEXT | st.floats(allow_nan=False) | st.lists(TEXT, max_size=5), max_size=2)
ID = st.uuids().map(lambda value: value.hex)


def some(items):
    return st.lists(items, max_size=2).map(tuple)


MESSAGES = some(st.builds(said, st.just("user"), TEXT))
TOKENS = st.none() | st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=3).map(tuple)
CALLS = st.builds(
    Call,
    ID,
    TEXT,
    TEXT,
    messages=MESSAGES,
    settings=DATA,
    output=TEXT,
    reasoning=st.none() | TEXT,
    tool_calls=some(st.builds(asks, TEXT, TEXT, TEXT)),
    _raw=st.none() | DATA,
    prompt_ids=TOKENS,
    completion_ids=TOKENS,
    logprobs=st.none() | some(st.floats(max_value=0, width=32)),
    cost=st.none() | NUMBER,
    started_at=TIME,
)
RUNS = st.builds(
    Run,
    ID,
    TEXT.map("team{}".format),
    st.builds(Task, TEXT, DATA, MESSAGES),
    origin=st.sampled_from(["live", "eval", "counterfactual"]),
    status=st.sampled_from(["ok", "failed", "interrupted"]),
    output=TEXT,
    outputs=st.dictionaries(TEXT, TEXT, max_size=2),
    calls=some(CALLS),
    feedback=some(st.builds(Feedback, st.none() | NUMBER, name=st.none() | TEXT, created_at=TIME)),
    seed=st.none() | st.integers(0, 2**63 - 1),
    thread=st.none() | TEXT,
    tags=some(TEXT),
    drift=some(TEXT),
    credits=st.lists(st.builds(Contribution, TEXT, NUMBER, TEXT, TEXT, TEXT, TIME), max_size=1).map(tuple),
    corrections=some(st.builds(Correction, ID, TEXT, TEXT, created_at=TIME)),
    started_at=TIME,
    latency=NUMBER,
    _start=st.none() | DATA,
)


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(RUNS)
def test_any_run_is_the_same_after_a_file_and_a_store(store, drawn):
    run = replace(drawn, id=new_id(), calls=tuple(replace(call, id=new_id()) for call in drawn.calls))
    # A store gives feedback oldest first.
    run = replace(run, feedback=tuple(standing(run.feedback)), corrections=tuple(standing(run.corrections)))
    with Path("runs.jsonl").open("w", encoding="ascii") as file:
        own.write(store, [run], file)
    json.loads(Path("runs.jsonl").read_text(), parse_constant=pytest.fail)
    assert [import_logs("runs.jsonl", store=store).runs for _ in range(2)] == [1, 0]
    back = store.run(run.id)
    assert (back, back.start, [c.raw for c in back.calls]) == (run, run.start, [c.raw for c in run.calls])


def test_nan_survives_and_an_interrupted_run_is_replaced_once_it_has_ended(store):
    waiting = Run(new_id(), "team", Task("q", {"gap": math.nan}), status="interrupted")
    for run in (waiting, replace(waiting, status="ok", output="done"), waiting):
        with Path("runs.jsonl").open("w") as file:
            own.write(store, [run], file)
        import_logs("runs.jsonl")
    (back,) = store.runs()
    assert (back.status, back.output) == ("ok", "done") and math.isnan(back.task.fields["gap"])


def test_damaged_runs_are_skipped_and_the_rest_can_be_shown(cli, load, store):
    load(*numbered(9), {"prompt": "q", "chosen": "a", "rejected": "b"})
    rows = [json.loads(line) for line in Path(exported(store)).read_text().splitlines()]
    runs = [row["run"] for row in rows[:-1]]
    runs[0]["status"] = "fine"
    runs[1]["id"] = "not hex"
    runs[2]["calls"][0]["kind"] = "tool"
    runs[3]["_start"] = {"input": {"$": "list", "id": "gone"}}
    runs[4]["seed"] = 2**70
    runs[5]["calls"][0]["completion_ids"] = [-1]
    runs[7]["calls"][0]["id"] = runs[6]["calls"][0]["id"]
    del runs[10]["task"]
    imported = import_logs(saved(lines(*rows)), store="copy.db")
    assert (imported.runs, imported.skipped, imported.preferences) == (3, 9, 0)
    assert reasons(imported)['its "run.status" is missing or damaged'] == ["line 1"]
    assert [run.id for run in Store("copy.db").runs()] == [runs[i]["id"] for i in (6, 8, 9)]
    assert cli("runs", "show", runs[6]["id"], "--store", "copy.db").code == 0


def test_a_newer_version_of_our_format_is_refused(cli):
    result = cli("import", saved(lines({"mapl_flow": own.VERSION + 1, "run": {}})))
    assert result.code == 2 and f"version {own.VERSION + 1}" in result.err and "Upgrade" in result.err


def prompts_and_answers(store):
    calls = (call for run in store.runs() for call in run.calls if call.kind == "model")
    return [([message["content"] for message in call.messages], call.output) for call in calls]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {
                "prompt": [said("system", "s"), said("user", "q")],
                "chosen": chat("q", "a")["messages"],
                "rejected": chat("q", "b")["messages"],
            },
            [(["s", "q"], "a"), (["s", "q"], "b")],
        ),
        (
            {"prompt": "q", "history": [["p", "o"]], "chosen": "a", "rejected": "b"},
            [(["p", "o", "q"], "a"), (["p", "o", "q"], "b")],
        ),
        (chat("q", "a", chosen=None, rejected=None), [(["q"], "a")]),
        (
            {"prompt": "q", "completion": json.dumps(said("user", "x"))},
            [(["q"], json.dumps(said("user", "x")))],
        ),
    ],
)
def test_no_part_of_a_prompt_or_an_answer_is_lost_or_taken_for_another(store, row, expected):
    import_logs(saved(lines(row)))
    assert prompts_and_answers(store) == expected


def test_a_table_of_chats_is_no_feedback_and_its_empty_cells_are_no_examples(store):
    table = "id,prompt,completion,chosen,rejected,score\n1,q,a,,,5\n2,q,,,,5\n3,,a,,,5\n"
    assert import_logs(saved(table, "chats.csv")).skipped == 2
    assert prompts_and_answers(store) == [(["q"], "a")]


def test_one_observation_answers_each_of_several_tool_calls(store):
    calls = json.dumps([{"name": name, "arguments": {}} for name in "fg"])
    turns = zip(
        ("human", "function_call", "observation", "gpt"), ("q", calls, '["1", "2"]', "a"), strict=True
    )
    import_logs(saved(lines({"conversations": [{"from": who, "value": text} for who, text in turns]})))
    assert [(call.tool, call.output) for call in next(store.runs()).calls if call.tool] == [
        ("f", "1"),
        ("g", "2"),
    ]


def generation(name, output):
    times = {"startTime": f"2026-01-01T00:00:0{name}Z", "endTime": f"2026-01-01T00:00:0{name}.5Z"}
    return {
        "id": name,
        "traceId": "t",
        "type": "GENERATION",
        "input": [said("user", "q")],
        "output": output,
        **times,
    }


def traced(*observations):
    return saved(json.dumps({"trace": {"id": "t"}, "observations": observations}), "trace.json")


@pytest.mark.parametrize(
    "answer", [{"role": "engineer", "team": "x"}, {"choices": ["A", "B"]}, ["red", "green"]]
)
def test_a_traced_answer_that_is_json_stays_json(store, answer):
    import_logs(traced(generation("1", said("assistant", answer) if isinstance(answer, list) else answer)))
    assert json.loads(prompts_and_answers(store)[0][1]) == answer


def test_more_of_a_trace_replaces_its_run_and_another_part_alone_is_counted(store):
    first, second = generation("1", "a"), generation("2", "b")
    import_logs(traced(first))
    store.add_reward(next(store.runs()).id, 1)
    with pytest.raises(InputError, match="another part of its trace is stored"):
        import_logs(traced(second))
    assert import_logs(traced(first, second)).runs == 1 and import_logs(traced(first)).duplicates == 1
    assert [(len(run.calls), run.output, run.reward) for run in store.runs()] == [(2, "b", 1)]


@pytest.mark.parametrize("teams", [(None, "trace"), ("trace", None), ("support", None)])
def test_a_trace_that_names_no_team_is_stored_once_with_or_without_one(store, teams):
    name = traced(generation("1", "a"))
    assert [import_logs(name, team=team).runs for team in teams] == [1, 0]
    assert import_logs(Path(name).rename("renamed.json")).duplicates == 1
    assert import_logs("renamed.json", team="another").runs == 1


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Add", "input": math.nan, "system": math.nan, "label": math.nan}, "Add"),
        ({"Instruction": "Add", "Input ": "1 and 2"}, "Add\n1 and 2"),
        ({"instruction": "Add", "input": 0}, "Add\n0"),
        ({"instruction": "Add", "input": {"a": True}}, 'Add\n{"a": true}'),
    ],
)
def test_a_rows_values_are_read_as_the_file_has_them(load, row, prompt):
    (run,) = load({**row, "output": "3"})
    assert run.calls[0].messages == (said("user", prompt),)


def test_a_data_frames_gaps_and_printed_lists_are_no_text(store):
    rows = [{"prompt": "q", "completion": math.nan}, chat("q", math.nan), chat("q", "a")]
    rows.append({"prompt": str([said("user", "q")]), "completion": str([said("assistant", "a")])})
    imported = import_logs(saved(lines(*rows)))
    assert (imported.runs, imported.skipped) == (1, 3)
    assert "as Python prints them" in list(imported.reasons)[-1]
    (run,) = store.runs()
    labels = [
        {"run": run.id, "rating": 1, "correction": math.nan, "by": math.nan},
        {"run": run.id, "rating": math.nan, "correction": {"ok": True}},
    ]
    assert import_logs(saved(lines(*labels))).summary == "1 reward and 1 correction"
    run = store.run(run.id)
    assert (run.feedback[0].name, run.corrections[0].text) == (None, '{"ok": true}')


def test_a_weight_of_0_may_be_in_quotes(load):
    messages = [said("user", "q"), said("assistant", "a", weight="0"), *chat("r", "b")["messages"]]
    assert [run.output for run in load({"messages": messages})] == ["b"]
