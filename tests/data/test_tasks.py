import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Task
from mapl_flow.core.text.files import read_text
from mapl_flow.data.tasks.read import as_tasks, read_tasks

quick = settings(derandomize=True, database=None, max_examples=60, deadline=None)

CSV = 'input,code\n"Café, then\nhome",007\nTea,1.50\n'
LINES = '{"input": "Café, then\\nhome", "code": "007"}\n{"input": "Tea", "code": "1.50"}\n'
ARRAY = json.dumps([json.loads(line) for line in LINES.splitlines()], indent=2)
POLISH = "Ile to będzie kosztować?\nGdzie mogę znaleźć najbliższą stację kolejową?\nDziękuję za pomoc.\n"
TASKS = [Task("Café, then\nhome", {"code": "007"}), Task("Tea", {"code": "1.50"})]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tasks(name, **options)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV),
        ("t.csv", CSV.replace("\n", "\r\n")),
        ("t.csv", CSV.replace("\n", "\r")),
        ("t.csv", 'input;code\n"Café, then\nhome";007\nTea;1.50'),
        ("t.csv", 'sep=;\ninput;code\n"Café, then\nhome";007\nTea;1.50'),
        ("t.csv", '\n INPUT , Code\n,\n"Café, then\nhome",007\n\nTea, "1.50"\n,\n'),
        ("t.csv", ',input,code\n0,"Café, then\nhome",007\n1,Tea,1.50\n'),
        ("t.tsv", 'input\tcode\n"Café, then\nhome"\t007\nTea\t1.50\n'),
        *[("t.csv", CSV.encode(name)) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")],
        ("T.CSV.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("t.jsonl", LINES),
        ("t.jsonl", LINES.replace("\n", "\r\n\r\n")),
        ("t.jsonl", ARRAY),
        ("t.json", LINES),
        ("t.json", ARRAY),
    ],
)
def test_every_way_of_saving_gives_the_same_tasks(read, name, content):
    assert read(name, content) == TASKS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "a, b\n\n  c \n"),
        ("t", "a, b\r\nc"),
        ("t.json", '["a, b", "c"]'),
        ("t.csv", 'question\n"a, b"\nc\n'),
        ("t.tsv", "question\na, b\nc\n"),
        ("t.jsonl", '{"question": "a, b"}\n{"question": "c"}'),
    ],
)
def test_a_file_with_only_inputs_needs_no_flag(read, name, content):
    assert read(name, content) == [Task("a, b"), Task("c")]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("José Peña", "é ñ"),
        ("È già così", "È à ì"),
        ("½ m² for £5", "½ ² £"),
        ("Så er det ÆØÅæøå", "å Æ Ø Å æ ø"),
    ],
)
def test_windows_1252_is_read_wherever_it_starts_and_says_how(read, caplog, text, shown):
    tasks = read("t.txt", f"{'a' * 2_000_000}\n{text}\n".encode("cp1252"))
    assert tasks[1] == Task(text)
    (warning,) = caplog.messages
    assert f"is read as Windows-1252. If its text does not have {shown}, save it" in warning


def test_the_input_field_skip_and_limit_choose_the_tasks(read):
    tasks = read("t.csv", "Q,n\na,1\nb,2\nc,3\nd,4\n", input_field="Q", skip=1, limit=2)
    assert tasks == [Task("b", {"n": "2"}), Task("c", {"n": "3"})]


def test_a_cell_may_be_longer_than_the_csv_module_allows(read):
    assert len(read("t.csv", "input\n" + "x" * 200_000)[0].input) == 200_000


@pytest.mark.parametrize("in_turns", [False, True])
def test_a_chat_gives_its_last_user_message_and_those_before(read, in_turns):
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    later = [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}, earlier[1]]
    row = {"input": [earlier, later] if in_turns else earlier + later, "n": 1}
    assert read("t.jsonl", json.dumps(row)) == [Task("Why?", {"n": 1}, tuple(earlier))]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        (
            "tasks.csv",
            "query,reference\na,b\n",
            {},
            'tasks.csv has no column "input". Its columns are: query, reference. '
            "Choose one with --input-field.",
        ),
        ("t.csv", 'input,n\n"a\nb",1\nc,d,2\n', {}, "t.csv, line 4 has 3 cells, but the header"),
        ("t.csv", "input,n\na\n", {}, "t.csv, line 2 has 1 cell,"),
        ("t.csv", 'input,n\na,1\n"b,2\nc,3\n', {}, "t.csv, line 3 has a quote that is not closed"),
        ("t.csv", "input,n, N\na,1,2\n", {}, 't.csv, line 1 has the column "n" twice'),
        ("t.csv", "input,n\na,1\ninput,n\n", {}, "t.csv, line 3 repeats the header"),
        ("t.csv", "input,n\n ,1\n", {}, 't.csv, line 2 has an empty "input"'),
        ("t.csv", "Why is the sky blue?\nWhat is rain?\n", {}, "Make the first line a header"),
        ("t.csv", "Report\nq;n\na;1\n", {}, "Make the first line a header"),
        ("t.csv", "Report,\nq,n\na,1\n", {}, "Remove any title above the real header"),
        ("t.csv", "input,n\n", {}, "t.csv has no tasks"),
        ("t.csv", "q\na\n", {"input_field": "query"}, 't.csv has no column "query"'),
        ("t.jsonl", "", {}, "t.jsonl has no tasks"),
        ("t.jsonl", '{"input": "a"}\n\n{"input": "b"\n{"input": "c"}', {}, "line 3 is not valid JSON"),
        ("t.jsonl", '{"input": "a", "input": "b"}', {}, 't.jsonl, line 1 has the key "input" twice'),
        ("t.jsonl", '{"input": "a"}\n{"q": "b"}', {}, 't.jsonl, line 2 has no field "input"'),
        ("t.jsonl", '{"input": null}', {}, 't.jsonl, line 1 has an empty "input"'),
        ("t.jsonl", '{"input": NaN}', {}, 't.jsonl, line 1 has an empty "input"'),
        ("t.jsonl", '{"input": {"a": 1}}', {}, "Make it text or a list of chat messages"),
        ("t.jsonl", '{"input": [{"role": "system"}]}', {}, 'no message with the role "user"'),
        ("t.jsonl", '{"input": [{"role": "user", "content": [{"type": "image"}]}]}', {}, "is not text"),
        ("t.json", '{"tasks": ["a"]}', {}, "A list of tasks belongs at the top level"),
        ("t.json", '["a",\n"b" "c"]', {}, "line 2 is not valid JSON. Expecting ','"),
        ("t.json", '["a", 3]', {}, "t.json, line 1, item 2 is not a task"),
        ("t.txt", "a\n", {"input_field": "q"}, "Leave out --input-field"),
        ("t.txt", "a\nb\n", {"skip": 2}, "--skip 2 leaves no tasks, as t.txt has 2"),
        ("t.txt", "a\n", {"skip": -1}, "--skip must be 0 or more"),
        ("t.txt", "a\n", {"limit": 0}, "--limit must be 1 or more"),
        ("t.xlsx", b"PK\x03\x04\x14\x00\xff", {}, "t.xlsx is a cut off or damaged workbook"),
        ("t.txt.gz", gzip.compress(b"abc", mtime=0)[:-5], {}, "t.txt.gz: the gzip data is cut off"),
        ("t.txt", "é\n".encode() + "é\n".encode("cp1252"), {}, "t.txt, line 2 is neither UTF-8"),
        ("t.txt", "привет".encode("cp1251"), {}, "t.txt is not UTF-8, and looks like Windows-1251"),
        ("t.txt", POLISH.encode("cp1250"), {}, "t.txt is not UTF-8, and looks like Windows-1250"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, name, content, options, message):
    with pytest.raises(InputError) as raised:
        read(name, content, **options)
    assert message in str(raised.value)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"team\.yaml does not exist"):
        read_text(tmp_path / "team.yaml")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)


def test_python_values_and_paths_become_tasks(tmp_path):
    values = iter([Task("a"), "b", {"input": "c", "n": 1}])
    assert as_tasks(values) == [Task("a"), Task("b"), Task("c", {"n": 1})]
    (tmp_path / "t.csv").write_bytes(CSV.encode())
    assert as_tasks(tmp_path / "t.csv") == as_tasks(str(tmp_path / "t.csv")) == TASKS


@pytest.mark.parametrize("tasks", [[], None, {"input": "a"}, Task("a"), [3], [""], [{"q": "a"}]])
def test_python_values_that_are_not_tasks_are_refused(tasks):
    with pytest.raises(InputError, match=r"^tasks"):
        as_tasks(tasks)


cells = st.text(st.sampled_from("ab0 ,;|\t\n\"'\\é語\u2028"))
tables = st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=4)


@quick
@given(rows=tables, separator=st.sampled_from(",;\t"), encoding=st.sampled_from(["utf-8", "utf-16"]))
def test_what_is_written_is_read_back(tmp_path_factory, rows, separator, encoding):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("input", "note"), *rows])
    lines = "\n".join(json.dumps({"input": text, "note": note}, ensure_ascii=False) for text, note in rows)
    for name, content in (("round.csv", table.getvalue()), ("round.jsonl", lines)):
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(content.encode(encoding))
        assert read_tasks(path) == [Task(text, {"note": note}) for text, note in rows]


def test_the_tldr_posts_read_as_500_tasks(shared_data):
    tasks = read_tasks(shared_data / "tldr" / "tldr.csv", input_field="query")
    assert len(tasks) == 500
    assert all(task.input.endswith("TL;DR:") for task in tasks)
    assert list(tasks[0].fields) == ["postprocessed_response", "reference_responses"]


def test_bfcl_questions_read_as_text(shared_data):
    tasks = read_tasks(shared_data / "bfcl" / "BFCL_v4_parallel.json", input_field="question")
    assert len(tasks) == 200
    assert list(tasks[0].fields) == ["id", "function", "ground_truth"]


@pytest.mark.parametrize("given", [{"question": "Why?"}, 5, None])
def test_a_task_whose_input_is_no_text_is_refused_before_anything_runs(given):
    with pytest.raises(InputError, match=rf"input of tasks\[1\] is {type(given).__name__}\. Make it text"):
        as_tasks(["a", Task(given)])
