import json
from pathlib import Path

import pytest

from mapl_flow.core.errors import InputError
from mapl_flow.data.tasks.read import read_tasks

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTIONS = [{"id": name, "question": [[{"role": "user", "content": name}]], "function": []} for name in "ab"]
ANSWERS = [{"id": name, "ground_truth": [{name: {}}]} for name in "ab"]


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("example", "file", "count", "headline"),
    [
        ("code", "humaneval/HumanEval.jsonl.gz", 164, "passed"),
        ("bfcl", "bfcl/BFCL_v4_parallel.json", 200, "exact"),
        ("bfcl", "bfcl/BFCL_v4_parallel_multiple.json", 150, "exact"),
        ("travel", "travel/std_travelplanner.jsonl", 45, "all_passed"),
        ("math", "gsm8k/test.jsonl", 1319, "correct"),
        ("math", "math500/test.jsonl", 500, "correct"),
    ],
)
def test_an_example_team_runs_on_a_published_file(cli, provider, shared_data, example, file, count, headline):
    provider.answer = lambda request: "The answer is 1"
    team = (EXAMPLES / example / "team.yaml").read_text()
    local = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
    Path("team.yaml").write_text(team.replace(local, f"openai/test-model\napi_base: {provider.url}"))
    result = cli("eval", "team.yaml", "--tasks", shared_data / file, "--skip", count - 2, "--json").json
    assert (result["n"], result["failed"], result["metrics"][headline]) == (2, 0, 0)


def test_a_field_named_input_or_a_flag_comes_before_a_benchmarks():
    write("t.jsonl", [{"question": "q", "answer": "a"}])
    assert [read_tasks("t.jsonl", input_field=field)[0].input for field in (None, "answer")] == ["q", "a"]
    write("t.jsonl", [{"question": "q", "answer": "a", "input": "i"}])
    assert read_tasks("t.jsonl")[0].input == "i"


def test_bfcl_answers_are_joined_by_id():
    write("q.json", QUESTIONS)
    assert "ground_truth" not in read_tasks("q.json")[0].fields
    write("possible_answer/q.json", ANSWERS[::-1])
    assert [task.fields["ground_truth"] for task in read_tasks("q.json")] == [[{"a": {}}], [{"b": {}}]]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (ANSWERS[:1], 'q.json, line 2 has the id "b", which is not in possible_answer/q.json'),
        ([ANSWERS[0], {"id": "b"}], 'q.json, line 2 needs an "id" and a "ground_truth"'),
        ([*ANSWERS, {"id": "a", "ground_truth": []}], 'line 3 is a second answer for the id "a"'),
    ],
)
def test_bfcl_answers_that_do_not_fit_are_refused(answers, message):
    write("q.json", QUESTIONS)
    write("possible_answer/q.json", answers)
    with pytest.raises(InputError, match=message):
        read_tasks("q.json")


def test_travel_chats_find_their_tables_in_any_order():
    trips = read_tasks(EXAMPLES / "travel" / "tasks.jsonl")[:2]
    tables = [trip.fields["reference_information"] for trip in trips]
    printed = [[{"Description": title, "Content": "..."} for title in table] for table in tables]
    asked = [f"Given:{given}\nQuery:{trip.input}\n" for given, trip in zip(printed, trips, strict=True)]
    write("chats.jsonl", [{"messages": [{"role": "user", "content": text}]} for text in asked])
    write("train_ref_info.jsonl", tables[:1])
    with pytest.raises(InputError, match=r"line 2 is a TravelPlanner task.*train_ref_info\.jsonl"):
        read_tasks("chats.jsonl")
    write("train_ref_info.jsonl", tables[::-1])
    for task, trip in zip(read_tasks("chats.jsonl"), trips, strict=True):
        assert (task.input, task.fields) == (trip.input, {**trip.fields, "annotated_plan": ""})


def test_malformed_travel_tables_are_named_with_their_line():
    write("t.jsonl", [{"query": "q", "reference_information": {"Flight from A to B on 2025-05-09": [{}]}}])
    with pytest.raises(InputError, match='line 1 has a malformed "reference_information"'):
        read_tasks("t.jsonl")
