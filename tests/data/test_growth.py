"""A long conversation costs its length, and not its square."""

import json
from dataclasses import replace

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from mapl_flow import Store, export_logs, import_logs, record
from mapl_flow.core.records import Call, Feedback, Run, Task, new_id
from mapl_flow.data import own_format, shared_lists
from mapl_flow.runtime.recording import histories
from mapl_flow.store.run_rows import task_id
from mapl_flow.store.spool_entries import Spooled

EARLIER = (
    "it needs an earlier line of its conversation, which is in neither the file nor the store; "
    "import that first, or export again with filters in place of removing lines"
)


@pytest.fixture
def copy(tmp_path):
    with Store(tmp_path / "copy.db") as opened:
        yield opened


def everything(runs):
    return [(run, run.start, [call.raw for call in run.calls]) for run in runs]


def turns(count, thread="one"):
    messages = [{"role": "user", "content": f"{thread} {n}.", "score": float("inf")} for n in range(count)]
    for n in range(1, count + 1):
        call = Call(new_id(), "writer", "writer#0:0", messages=tuple(messages[:n]), prompt_ids=(7,) * 200 * n)
        yield Run(new_id(), "shop", Task("Hi", messages=tuple(messages[: n - 1])), calls=(call,))


def written(path, runs, store):
    with path.open("w") as file:
        own_format.write(store, runs, file)
    return path


def test_a_recorded_threads_export_has_each_old_message_a_few_times_and_comes_back_whole(tmp_path, copy):
    model = FakeListChatModel(responses=["Noted."])
    graph = StateGraph(MessagesState).add_node("clerk", lambda s: {"messages": [model.invoke(s["messages"])]})
    app = graph.add_edge(START, "clerk").compile(InMemorySaver())
    with Store(tmp_path / "store.db") as store:
        with record(store):
            for turn in range(30):
                app.invoke({"messages": [("user", f"Order {turn}.")]}, {"configurable": {"thread_id": "one"}})
        export_logs("runs", path := tmp_path / "runs.jsonl", store=store)
        assert import_logs(path, store=copy).reasons == {}
        assert everything(copy.runs()) == everything(store.runs())
    assert path.read_text().count("Order 10.") == path.read_text().count("Order 27.") <= 6
    assert [json.loads(line)["mapl_flow"] for line in path.read_text().splitlines()] == [1] * 8 + [3] * 22


def test_threads_that_take_turns_grow_in_step_even_when_few_fit_in_memory(tmp_path, copy, monkeypatch):
    monkeypatch.setattr("mapl_flow.core.prefixes._MOST_LISTS", 1)
    monkeypatch.setattr(shared_lists, "_MOST_HELD", 1)
    runs = [run for pair in zip(turns(40), turns(40, "two"), strict=True) for run in pair]
    sizes = [len(line) for line in written(tmp_path / "runs.jsonl", runs, copy).read_text().splitlines()]
    assert max(sizes[-10:]) < 1.2 * max(sizes[40:50])
    import_logs(tmp_path / "runs.jsonl", store=copy)
    assert list(copy.runs()) == runs


def test_a_line_without_its_threads_earlier_lines_says_so_and_joined_files_are_whole(tmp_path, copy):
    lines = written(path := tmp_path / "runs.jsonl", turns(20), copy).read_text().splitlines(keepends=True)
    looped = json.loads(lines[-1])
    looped["lists"] = [{**one, "after": one["id"]} for one in looped["lists"]]
    path.write_text("".join([lines[0], lines[-2], json.dumps(looped), "\n", '{"mapl_flow":3,"lists":[1]}\n']))
    found = import_logs(path, store=copy)
    counts = {reason: rows.count for reason, rows in found.reasons.items()}
    assert (found.runs, counts) == (1, {EARLIER: 2, 'its "lists" is missing or damaged': 1})
    path.write_text("".join(lines * 2))
    assert (import_logs(path, store=copy).reasons, len(list(copy.runs()))) == ({}, 20)


def test_a_scale_makes_a_line_newer_and_a_value_off_its_scale_is_damage(tmp_path, copy):
    runs = [
        replace(run, feedback=(Feedback(n, scale=(1, 5)),)) for run, n in zip(turns(2), (4, 9), strict=True)
    ]
    found = import_logs(path := written(tmp_path / "runs.jsonl", runs, copy), store=copy)
    assert (list(copy.runs()), list(found.reasons)) == (
        runs[:1],
        ['its "run.feedback" is missing or damaged'],
    )
    assert path.read_text().startswith('{"mapl_flow":3')


@pytest.mark.parametrize("parts", [[slice(None, None, -1)], [slice(17), slice(17, None)]])
def test_a_file_that_was_reversed_or_split_within_a_conversation_imports_whole(tmp_path, copy, parts):
    lines = written(path := tmp_path / "runs.jsonl", runs := list(turns(20)), copy).read_text().splitlines()
    for part in parts:
        path.write_text("\n".join(lines[part]))
        assert import_logs(path, store=copy).reasons == {}
    assert copy.by_id(run.id for run in runs) == {run.id: run for run in runs}


def test_a_conversation_needs_no_line_of_another_that_starts_alike(tmp_path, copy):
    runs = [replace(run, thread=thread) for thread in "ab" for run in list(turns(18))[-3:]]
    lines = written(path := tmp_path / "runs.jsonl", runs, copy).read_text().splitlines()
    path.write_text("\n".join(lines[3:]))
    assert (import_logs(path, store=copy).reasons, list(copy.runs())) == ({}, runs[3:])


def test_an_old_message_is_converted_again_only_if_the_app_has_edited_it(copy, monkeypatch):
    converted, convert = [], histories.to_openai
    monkeypatch.setattr(histories, "to_openai", lambda given: converted.extend(given) or convert(given))
    model, made = FakeListChatModel(responses=["Noted."]), {"id": "c", "name": "find", "args": {"sku": "A7"}}
    chat = [AIMessage("", tool_calls=[made], id=new_id()), ToolMessage("4", tool_call_id="c", id=new_id())]
    chat += [HumanMessage(f"Order {n}.", id=new_id()) for n in range(16)]
    with record(copy):
        model.invoke(chat)
        converted.clear()
        chat[0].tool_calls[0]["args"]["sku"] = "B2"
        chat[5].content = "Cancelled."
        model.invoke(chat)
    assert converted == [chat[0], chat[5]]
    first, second = (run.calls[0].messages for run in copy.runs())
    said = [(one[0]["tool_calls"][0]["function"]["arguments"], one[5]["content"]) for one in (first, second)]
    assert said == [('{"sku": "A7"}', "Order 3."), ('{"sku": "B2"}', "Cancelled.")]


def test_a_long_runs_spool_entry_and_task_id_are_what_they_would_be_if_made_anew():
    for run in turns(20):
        task = replace(run.task, input='é "', fields={"b": None, "a": [1]})
        start = {"input": {}, "checkpoints": [{"values": {"messages": list(task.messages), "n": [[], "é"]}}]}
        run = replace(run, task=task, _start=start)
        back = Spooled.decoded(Spooled("run", run.id, run).encoded()).record
        assert (everything([back]), task_id(task)) == (everything([run]), back.task.id)
