import gzip
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from mapl_flow import InputError, Task, export_logs, import_logs, read_tasks, record
from mapl_flow.core.text import limits
from mapl_flow.core.text.limits import DEEPEST_TASK, LONGEST
from mapl_graphs import single
from saved_files import rewritten, saved, workbook

CAP = 600_000_000
CAPPED = f"""
import resource, sys
from pathlib import Path
# openpyxl would load it if it could, and its threads reserve memory by the number of cores.
sys.modules["numpy"] = None
resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP}))
from mapl_flow.core.errors import InputError
from mapl_flow.data.readers.documents import Document
from mapl_flow.data.tasks.read import read_tasks
from mapl_flow.core.text.files import read_text

def first_of_log(name):
    raise next(Document(Path(name), lambda *_: False).rows()).error()

for argument in sys.argv[1:]:
    reader, name = argument.split()
    try:
        globals()[reader](name)
        print("read")
    except InputError as error:
        print(error)
"""


def endless(name, start):
    """A line that is longer than the cap on memory. All but its start is a hole, which takes no disk."""
    with Path(name).open("wb") as file:
        file.write(start + b"a" * 5000)
        file.truncate(CAP + 100_000_000)
    return name


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS")
def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory():
    # The byte-order mark spares the search for an encoding.
    mark, long, deep = b"\xef\xbb\xbf", f"has over {LONGEST:,} characters", "is nested over"
    with zipfile.ZipFile(workbook("packed.xlsx", s=[["input"]]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 10_000_000)
    entities = b'<!DOCTYPE x [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><worksheet'
    files = {
        endless("line.jsonl", mark + b'{"input": "'): long,
        endless("array.json", mark + b'[{"input": "'): long,
        endless("cell.csv", mark + b"input\n"): f"line 2 {long}",
        saved("quote.csv", 'input\n"' + ("a" * 999 + "\n") * 65_000): f"line 2 {long}",
        saved("deep.jsonl", '{"input": ' + "[" * 1_000_000): deep,
        saved("bomb.csv.gz", gzip.compress(b"a" * 10_000_000) * 1000): "unpacks to over 250 times its size",
        "packed.xlsx": "unpacks to over 250 times its size",
        rewritten(workbook("entities.xlsx", s=[["input"]]), b"<worksheet", entities): "damaged workbook",
    }
    cases = {
        f"{reader} {name}": text for name, text in files.items() for reader in ("read_tasks", "first_of_log")
    }
    cases[f"read_tasks {endless('line.txt', mark)}"] = f"line 1 {long}"
    cases["read_text line.txt"] = long
    cases["read_text bomb.csv.gz"] = "unpacks to over 250 times its size"
    cases["read_tasks " + saved("many.txt", "a\n" * 5_000_000)] = "has over 1,000,000 tasks"
    child = subprocess.run(
        [sys.executable, "-c", CAPPED, *cases], capture_output=True, text=True, check=False
    )
    assert child.stderr == ""
    said = dict(zip(cases, child.stdout.splitlines(), strict=True))
    assert {case: line for case, line in said.items() if cases[case] not in line} == {}
    Path("quote.csv").unlink()


def nested(depth):
    """A task whose object is the first of `depth` levels."""
    return '{"input": "q", "v": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_the_deepest_task_is_run_exported_and_imported_and_a_deeper_one_is_refused(store, provider):
    (task,) = read_tasks(saved("t.jsonl", nested(DEEPEST_TASK)))
    with record(store):
        single(name="t", agents=[provider.agent("a", prompt="{v}")]).invoke(task)
    assert [(run.status, run.task) for run in store.runs()] == [("ok", task)]
    export_logs("runs", "runs.jsonl")
    assert import_logs("runs.jsonl", store="copy.db").runs == 1
    with pytest.raises(InputError, match=f"line 1 is nested over {DEEPEST_TASK} levels"):
        read_tasks(saved("t.jsonl", nested(DEEPEST_TASK + 1)))


@pytest.mark.parametrize(
    ("name", "around"), [("t.txt", "{}\n"), ("t.csv", "input\n{}\n"), ("t.jsonl", '{{"input": "a"}}\n{}\n')]
)
def test_a_line_may_be_as_long_as_the_limit_and_no_longer(monkeypatch, name, around):
    monkeypatch.setattr(limits, "LONGEST", 100)
    quote = '"' * name.endswith("jsonl")
    assert read_tasks(saved(name, around.format(f"{quote}{'a' * (100 - 2 * len(quote))}{quote}")))
    with pytest.raises(InputError, match="has over 100 characters"):
        read_tasks(saved(name, around.format(f"{quote}{'a' * (101 - 2 * len(quote))}{quote}")))


def test_the_limit_is_on_a_row_and_an_import_goes_on_after_a_long_line(monkeypatch, store, caplog):
    monkeypatch.setattr(limits, "LONGEST", 100)
    rows = [{"prompt": f"q{n}", "completion": "a" * (500 if n == 1 else 1)} for n in range(30)]
    imported = import_logs(saved("t.jsonl", "\n".join(map(json.dumps, rows))))
    assert (imported.runs, imported.reasons["it has over 100 characters"].places) == (29, ["t.jsonl, line 2"])
    assert import_logs(saved("t.json", json.dumps(rows[2:]))).duplicates == 28
    export_logs("runs", "runs.jsonl", limit=1)
    assert "is too long for import to read" in caplog.text


@pytest.mark.parametrize(
    ("limit", "value", "message"), [("MOST_TASKS", 3, "3 tasks"), ("LARGEST_HELD", 20_000, "20,000 bytes")]
)
def test_the_start_of_a_file_that_is_too_large_can_be_taken(monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    name = saved("t.txt.gz", gzip.compress(b"a\nb\n" + (b"c" * 999 + b"\n") * 100))
    assert read_tasks(name, skip=1, limit=1) == [Task("b")]
    for options in ({}, {"limit": 50}):
        with pytest.raises(InputError, match=f"has over {message}.*--limit"):
            read_tasks(name, **options)


def test_a_workbook_may_not_unpack_to_more_than_can_be_held(monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_HELD", 10_000)
    with pytest.raises(InputError, match="unpacks to over 10,000 bytes"):
        read_tasks(workbook(s=[["input"], ["a"]]))


def test_one_text_in_many_cells_counts_each_time():
    def sharing(rows):
        name = workbook(s=[["input"], *[["a"]] * rows])
        rewritten(name, b't="inlineStr"><is><t>a</t></is>', b't="s"><v>0</v>')
        part = f'<Override PartName="/xl/texts.xml" ContentType="{SHARED_STRINGS}"/></Types>'
        with zipfile.ZipFile(rewritten(name, b"</Types>", part.encode()), "a", zipfile.ZIP_DEFLATED) as book:
            book.writestr(
                "xl/texts.xml", f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{"a" * 30_000}</t></si></sst>'
            )
        return name

    assert read_tasks(sharing(2)) == [Task("a" * 30_000)] * 2
    with pytest.raises(InputError, match="unpacks to over 250 times its size"):
        read_tasks(sharing(200))
