import csv
import gzip
import io
import json
import os
import threading
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mapl_flow import InputError, Run, Task, export_logs, import_logs, read_tasks
from mapl_flow.core.records import Call, new_id
from mapl_flow.core.text.templates import fill
from mapl_flow.data.readers.formulas import guarded, unguarded
from mapl_flow.data.readers.typed_numbers import typed_number
from saved_files import rewritten, saved, workbook


def seeded(examples):
    checks = list(HealthCheck)
    return settings(
        derandomize=True, database=None, deadline=None, max_examples=examples, suppress_health_check=checks
    )


def as_csv(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def refusal(name, **options):
    with pytest.raises(InputError) as raised:
        read_tasks(name, **options)
    return str(raised.value)


CELLS = st.text(st.sampled_from("ab07 ,;|\t\n\"'=-é€"), max_size=6)
ROWS = st.lists(st.tuples(CELLS.map("x{}".format), CELLS), min_size=1, max_size=3)
ABOVE = st.sampled_from([[], [[]], [["Report, March"]], [["Tasks", ""], ["", ""]], [["By", "Ann"], []]])
HEADERS = st.sampled_from([("input", "note"), ("INPUT", "Note"), (" Input ", "note ")])
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])


@seeded(150)
@given(
    ROWS, ABOVE, HEADERS, st.sampled_from(",;\t"), ENCODINGS, st.sampled_from(["\n", "\r\n"]), st.booleans()
)
def test_a_table_gives_the_same_tasks_however_it_is_saved(
    rows, above, header, separator, encoding, end, packs
):
    data = as_csv([*above, header, rows[0], ("", ""), *rows[1:], ()], separator).replace("\r\n", "\n")
    data = data.replace("\n", end).encode(encoding)
    tasks = read_tasks(saved("t.csv", gzip.compress(data) if packs else data))
    assert tasks == [Task(text, {"note": note}) for text, note in rows]


@seeded(15)
@given(ROWS, ABOVE, HEADERS)
def test_a_workbook_gives_the_same_tasks_as_its_table(rows, above, header):
    rows = [(text, f"n{note}") for text, note in rows]
    tasks = read_tasks(workbook(tasks=[*above, header, [], *rows]))
    assert tasks == [Task(text, {"note": note}) for text, note in rows]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | CELLS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(CELLS, inner, max_size=2),
    max_leaves=4,
)


@seeded(80)
@given(
    st.lists(VALUES, min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([None, 1]),
    ENCODINGS,
    st.sampled_from(["t.json", "t.JSONL"]),
)
def test_json_gives_the_same_tasks_however_it_is_laid_out(values, is_array, indent, encoding, name):
    rows = [{"input": "é", "v": value} for value in values]
    text = "\r\n".join(
        json.dumps(x, indent=indent, ensure_ascii=False) for x in ([rows] if is_array else rows)
    )
    assert read_tasks(saved(name, text.encode(encoding))) == [Task("é", {"v": value}) for value in values]


PIECES = [b"input", b'"input"', *(bytes([byte]) for byte in b'",;\t\n\r[]{}: a1\\\0\xe9\xff'), b"sep=;\n"]


@seeded(150)
@given(st.lists(st.sampled_from(PIECES), max_size=14), st.sampled_from(["t.csv", "t.jsonl", "t.txt"]))
def test_any_bytes_give_tasks_or_a_message_that_names_the_file(pieces, name):
    try:
        assert all(task.input.strip() for task in read_tasks(saved(name, b"".join(pieces))))
    except InputError as error:
        assert name in str(error)


def test_a_workbook_that_is_damaged_anywhere_is_refused_or_read_right():
    whole = Path(workbook(s=[["input"], ["a"]])).read_bytes()
    for at in range(0, len(whole), 173):
        assert "t.xlsx" in refusal(saved("t.xlsx", whole[:at]))
        try:
            assert read_tasks(saved("t.xlsx", whole[:at] + b"\xff" + whole[at + 1 :])) == [Task("a")]
        except InputError as error:
            assert "t.xlsx" in str(error)


def test_a_workbooks_cells_are_what_their_owner_sees_with_no_digit_lost():
    cells = [
        ("007", "007"),
        ((7, "000"), "007"),
        ((1.5, "0.00"), "1.50"),
        ((-1.255, "0.0"), "-1.255"),
        ((0.07, "0%"), "7%"),
        ((1234.5, '#,##0.00 "€"'), "1234.5"),
        (3.0, "3"),
        (0, "0"),
        (0.1 + 0.2, "0.3"),
        (1e-7, "0.0000001"),
        (4111111111111111, "4111111111111111"),
        (True, "TRUE"),
        (date(2026, 1, 2), "2026-01-02"),
        (datetime(2026, 1, 2, 3, 4), "2026-01-02 03:04:00"),
        (time(3, 4), "03:04:00"),
        (timedelta(hours=26), "26:00:00"),
        ("a_x000D_\nb", "a\nb"),
        ((None, "0.00"), ""),
    ]
    tasks = read_tasks(workbook(s=[["input", "v"], *(["q", cell] for cell, _ in cells)]))
    assert [task.fields["v"] for task in tasks] == [text for _, text in cells]


def test_a_formula_gives_its_saved_result_and_one_without_is_refused():
    def book(result):
        return rewritten(workbook(s=[["input", "v"], ["q", "=1+1"]]), b"<v />", result)

    assert read_tasks(book(b"<v>2</v>")) == [Task("q", {"v": "2"})]
    for unsaved in (b"<v />", b"<v>0</v>"):
        assert 'sheet "s", cell B2 is a formula whose result was not saved' in refusal(book(unsaved))
    assert read_tasks(rewritten(book(b"<v>0</v>"), b'fullCalcOnLoad="1"', b"")) == [Task("q", {"v": "0"})]
    assert "cell B2 holds the error #N/A" in refusal(workbook(s=[["input", "v"], ["q", "#N/A"]]))


def test_the_sheet_with_the_header_is_read_and_two_need_a_name(caplog):
    notes, train, test = [["Made in March"]], [["input"], ["a"]], [["Input"], ["b"]]
    assert read_tasks(workbook(notes=notes, train=train)) == [Task("a")]
    assert 'only "train" is read' in caplog.text
    workbook(notes=notes, train=train, test=test)
    assert 'train, test. Name one, as in "t.xlsx#train"' in refusal("t.xlsx")
    assert read_tasks("t.xlsx#Test") == [Task("b")]
    assert 'no sheet "tset". Did you mean "test"?' in refusal("t.xlsx#tset")


def test_rows_beyond_a_sheets_declared_size_are_read():
    name = rewritten(workbook(s=[["input", "n"], ["a", 1], ["b", 2]]), b'ref="A1:B3"', b'ref="A1:A2"')
    assert read_tasks(name) == [Task("a", {"n": "1"}), Task("b", {"n": "2"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "Report\ninput\na\n", "line 2 looks like the header, but there are rows above it"),
        ("t.csv", "query,kind\nwhy,input\nhow,other\n", "line 2 looks like the header"),
        ("t.csv", "input,n\na,1\nINPUT, N\n", "line 3 repeats the header"),
        ("t.csv", "```csv\ninput,n\na,1\n```\n", "starts with a code fence"),
        ("t.csv", b"input\n" + b"a\n" * 20 + "b\n".encode("utf-16-le"), "line 22 has a NUL character"),
        ("t.jsonl", '["q", "a"]\n["r", "b"]\n', "line 2 is not valid JSON. More follows the array"),
        ("t.json", '[{"input": "a", "x": {"k": 1, "k": 2}}]', 'item 1 has the key "k" twice'),
        ("t.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "is an old .xls workbook, or has a password"),
        ("t.xlsx", "input\na\n", "is not an Excel workbook"),
        ("t.yaml", "- input: a\n", "cannot be read as tasks. Save them as .jsonl or .csv"),
        ("t.txt", '{"input": "a",}\n{"input": "b"}\n', "line 1 is not valid JSON"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(name, content, message):
    assert message in refusal(saved(name, content))


@pytest.mark.parametrize(
    ("content", "fields", "warning"),
    [
        ("Report\ninput;n\na;1\n", {"n": "1"}, "line 2 is taken as the header"),
        ("Report\n\na\nb\n", {}, '"report" is taken as the header. If it is a task or a title'),
        ("Write a poem\na\n", {}, '"write a poem" is taken as the header'),
        ("Questions\na\n", {}, ""),
        ("input;n\na;1.234,5\n", {"n": "1.234,5"}, 'line 2: "1.234,5" stays text'),
        ("input,n,\na,1,note\n", {"n": "1"}, "line 1 has a column with no name"),
        ("input,n\na,1\nTotal,1\n", {"n": "1"}, "line 3 looks like a row of totals"),
        (',input,n\n0,a,"1,000"\n', {"n": "1,000"}, ""),
    ],
)
def test_what_may_not_be_meant_is_pointed_out_once(caplog, content, fields, warning):
    assert read_tasks(saved("t.csv", content))[0] == Task("a", fields)
    assert len(caplog.messages) == bool(warning) and warning in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        '{"input": "a", "n": "1"}\n',
        '[{"input": "a", "n": "1"}]',
        '[{\n"input": "a", "n": "1"}]',
        "Input\tn\r\na\t1\r\n".encode("utf-16"),
        '"input","n"\n"a","1"\n',
        "input, n\na, 1\n",
        "input|n\na|1\n",
        "sep=;\ninput;n\na;1\n",
    ],
)
def test_json_or_a_table_in_a_txt_file_or_a_pipe_is_not_taken_for_lines(content):
    assert read_tasks(saved("t.txt", content)) == [Task("a", {"n": "1"})]
    os.mkfifo("pipe")
    threading.Thread(target=saved, args=("pipe", content), daemon=True).start()
    assert read_tasks("pipe") == [Task("a", {"n": "1"})]


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("t.txt", "Input\na, b\n", Task("a, b")),
        ("t.csv", "sep=;\ninput\na, b\n", Task("a, b")),
        ("t.txt", "input,right answer\na,b\n", Task("a", {"right answer": "b"})),
        ("t.txt", "cat | input | sort\n", Task("cat | input | sort")),
        ("t.txt", "Explain a process, input, output\n", Task("Explain a process, input, output")),
    ],
)
def test_a_header_is_told_from_a_task(name, content, task):
    assert read_tasks(saved(name, content)) == [task]


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", "INPUT,Answer \nq,007\n"), ("t.jsonl", '{"Input": "q", "Answer ": "007"}')],
)
@pytest.mark.parametrize("asked", ["answer", "Answer", "ANSWER"])
def test_a_prompt_and_a_reward_find_a_column_in_any_letter_case(name, content, asked):
    (task,) = read_tasks(saved(name, content))
    assert fill(f"{{{asked}}}", {**task.fields}, "a") == task.fields[asked] == task.fields.get(asked) == "007"


@pytest.mark.parametrize(
    ("number", "cells"),
    [
        (1200.5, ["1200,5", "1,200.5", "1.200,5", "1\xa0200,5", "1'200.5", "1.2005E+03"]),
        (0.75, ["0,75", ",75", "75 %", "\uff10.\uff17\uff15", "0.750"]),
        (1.234, ["1.234"]),
        (1e6, ["1,000,000", "1.000.000", "1 000 000"]),
        (None, ["1,2,3", "1.20.5", "4/5", "nan", "1e999", "1,200,5", ""]),
    ],
)
def test_a_reward_is_read_as_it_is_typed_in_any_country(number, cells):
    assert [typed_number(cell) for cell in cells] == [number] * len(cells)


def stored(store, text, **outputs):
    outputs = outputs or {"a": text}
    calls = tuple(Call(new_id(), agent, agent, output=output) for agent, output in outputs.items())
    run = Run(new_id(), "t", Task(text), output=calls[-1].output, outputs=outputs, calls=calls, tags=(text,))
    store.writer.submit(run).result()
    return run


@pytest.mark.parametrize(
    "write",
    [
        lambda run: workbook(notes=[["Hello"]], s=[["March"], ["Run ID", "Score"], [run, (0.5, "0%")]]),
        lambda run: saved("f.csv", f"März;\r\n;\r\n RUN ;Score\r\n{run};0,5\r\n".encode("cp1252")),
        lambda run: saved("f.jsonl", json.dumps([{"Run": run, "score": 0.5, "by": None}])),
    ],
)
def test_feedback_comes_from_a_workbook_a_titled_table_or_json(store, write):
    run = stored(store, "q")
    assert import_logs(write(run.id)).summary == "1 reward"
    assert [(given.value, given.name) for given in store.run(run.id).feedback] == [(0.5, None)]


def test_a_log_row_with_a_repeated_key_is_counted_and_not_guessed_at(store):
    rows = ['{"prompt": "q", "completion": "a", "completion": "b"}', '{"prompt": "r", "completion": "c"}']
    for name, text in (("lines.jsonl", "\n".join(rows)), ("array.json", f"[{', '.join(rows)}]")):
        assert list(import_logs(saved(name, text)).reasons) == [
            'it has the key "completion" twice in one object'
        ]
    assert [run.output for run in store.runs()] == ["c"]


def test_a_table_whose_last_row_is_broken_adds_nothing(store):
    with pytest.raises(InputError, match=r"line 32 has a quote that is not closed.*Nothing was added"):
        import_logs(saved("t.csv", "prompt,completion\n" + "q,a\n" * 30 + '"q,a\n'))


FORMULAS = [
    "=1+1",
    "+1",
    "-2+3",
    "@SUM(A1)",
    " =1",
    "\t=1",
    "'=1",
    "a;=1",
    'a;"=1',
    "a\n=1",
    "a\n- f(1)",
    "\uff1d1",
]


@seeded(300)
@given(st.text(st.sampled_from("=+-@'\" ;\t\r\na("), max_size=7))
def test_a_guard_against_formulas_can_always_be_taken_off(text):
    assert unguarded(guarded(text)) == text
    assert not guarded(text).lstrip(' "').startswith(("=", "+", "-", "@"))


def test_no_exported_cell_is_a_formula_whatever_the_separator_and_all_read_back(store):
    texts = [*FORMULAS, "007", 'Say "é",\n{}\n- one\n- two', "'tis"]
    for text in texts:
        store.add_reward(stored(store, text).id, -1, source="function")
    assert export_logs("csv", "runs.csv").files == {"runs.csv": len(texts)}
    whole = Path("runs.csv").read_text("utf-8-sig")
    for separator in ",;\t":
        cells = {
            cell.strip(' "') for row in csv.reader(io.StringIO(whole), delimiter=separator) for cell in row
        }
        risky = {cell.partition(",")[0] for cell in cells if cell.startswith(("=", "+", "-", "@", "\uff1d"))}
        assert risky <= {"-1.0", "- one", '- two"'}
    assert "\n- one\n- two" in whole
    assert [(t.input, t.fields["output"]) for t in read_tasks("runs.csv")] == [(text, text) for text in texts]
    assert read_tasks(saved("own.csv", "input\n'=1\n")) == [Task("'=1")]


def test_an_exported_table_holds_no_control_codes(store):
    stored(store, "a\0\x1b[2J\ud83d\r\nb")
    export_logs("csv", "runs.csv.gz")
    assert read_tasks("runs.csv.gz")[0].input == "a\\x00\\x1b[2J\ufffd\nb"


def test_labels_come_back_from_an_exported_table_and_logged_rewards_do_not(cli, store):
    runs = [stored(store, f"q{n}", drafter="=draft", editor="final") for n in range(3)]
    store.add_reward(runs[2].id, 0.3, source="function", agent="drafter")
    result = cli("export", "csv", "--agent", "drafter")
    assert "Wrote 3 rows to drafter.csv" in result.out and "import drafter.csv" in result.err
    rows = list(csv.DictReader(io.StringIO(Path("drafter.csv").read_text("utf-8-sig"))))
    assert [row["logged_reward"] for row in rows] == ["", "", "0.3"]
    rows[0]["rating"], rows[1]["correction"] = "0,5", rows[1]["output"] + " two"
    saved("back.csv", as_csv([rows[0], *(row.values() for row in rows)], ";").encode("utf-16"))
    assert import_logs("back.csv").summary == "1 reward and 1 correction"
    (reward,), (correction,) = store.run(runs[0].id).feedback, store.run(runs[1].id).corrections
    assert (reward.value, reward.agent, reward.source) == (0.5, "drafter", "person")
    assert (correction.agent, correction.text) == ("drafter", "=draft two")


@pytest.mark.parametrize(("format", "name"), [("sft", "a.csv"), ("csv", "a.xlsx"), ("csv", "a.jsonl.gz")])
def test_a_file_is_not_given_another_kinds_ending(store, format, name):
    stored(store, "q")
    with pytest.raises(InputError, match=f'The format "{format}" goes in a '):
        export_logs(format, name)


def test_a_cell_that_is_merged_over_rows_is_read_in_each():
    rows = [["input", "language"], ["a", "Greek"], ["b"], ["c"], ["d", "Latin"], [], ["e"]]
    book = openpyxl.load_workbook(workbook(notes=[["Read me"]], tasks=rows))
    for cells in ("B2:B3", "A5:A6", "B5:B7"):
        book["tasks"].merge_cells(cells)
    book.save("t.xlsx")
    read = {task.input: task.fields["language"] for task in read_tasks("t.xlsx")}
    assert read == {"a": "Greek", "b": "Greek", "c": "", "d": "Latin", "e": "Latin"}
    assert len(read_tasks("t.xlsx")) == 5
