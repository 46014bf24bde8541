"""A logged value finds its class, also one that has moved since it was stored."""

import json
from dataclasses import dataclass, replace

from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

import mapl_flow
from mapl_flow import record, replay
from mapl_flow.core.errors import CallError
from mapl_flow.core.records import new_id


@dataclass
class Task:
    """An app's own class, which only shares its name with ours."""

    input: str


def as_the_release_named(value):
    text = json.dumps(value)
    for module in ("records", "errors"):
        text = text.replace(f"mapl_flow.core.{module}:", f"mapl_flow.{module}:")
    return json.loads(text)


def test_values_and_errors_under_the_class_paths_of_the_release_are_replayed(store):
    @tool
    def look_up() -> str:
        """Look it up."""
        raise CallError("It is down.")

    def work(state):
        try:
            return {"output": look_up.invoke({})}
        except CallError as error:
            return {"output": f"{type(state['task']) is mapl_flow.Task} {state['task'].fields} {error}"}

    graph = StateGraph(dict).add_node(work).add_edge(START, "work").compile()
    with record(store) as recording:
        graph.invoke({"task": mapl_flow.Task("Where?", {"order": 7})})
    run = store.run(recording.run_ids[0])
    call = replace(run.calls[0], id=new_id(), _raw=as_the_release_named(run.calls[0].raw))
    old = replace(run, id=new_id(), calls=(call,), _start=as_the_release_named(run.start))
    store.writer.submit(old, None).result()
    stored = store.run(old.id)
    assert (stored.start["input"]["task"]["class"], stored.calls[0].raw["error"]["class"]) == (
        "mapl_flow.records:Task",
        "mapl_flow.errors:CallError",
    )
    again = replay(graph, stored)
    assert (again.output, again.calls[0].answered_by) == ("True {'order': 7} It is down.", "log")
