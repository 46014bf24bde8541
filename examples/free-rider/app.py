"""Two readers each fill in a field of a record. A reviewer then comments, and nobody reads the comment."""

from typing import TypedDict

from langgraph.graph import START, StateGraph

EXAMPLE = {"color": "gray", "animal": "rat"}


class State(TypedDict):
    text: str
    color: str
    animal: str
    record: str
    comment: str


def build(agents):
    def reader(field):
        def read(state):
            shown = f"Q: Tom saw the gray rat in Bern. What {field}?\nA: {EXAMPLE[field]}"
            reply = agents[field].invoke(f"{shown}\nQ: {state['text']} What {field}?\nA:")
            return {field: " ".join(reply.text.split())}

        return read

    def review(state):
        record = f"{state['color']} | {state['animal']}"
        return {"record": record, "comment": agents["reviewer"].invoke(f"Is this tidy? {record}").text}

    graph = StateGraph(State).add_node(review)
    for field in EXAMPLE:
        graph.add_node(f"read {field}", reader(field)).add_edge(START, f"read {field}")
    return graph.add_edge([f"read {field}" for field in EXAMPLE], "review").compile()


def right_fields(task, run):
    color, _, animal = (part.strip(' ."') for part in run.output.casefold().partition(" | "))
    return ((color == task.fields["color"]) + (animal == task.fields["animal"])) / 2
