"""Makes a folder of every stored format, as this release writes them: python tests/formats/make.py NAME

Run it once when a format changes, under a new name. Never remake a folder: later releases must open it.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "store"))
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from test_stored_formats import summary

from mapl_flow import Hooks, Store, credit, evaluate, load_team, promote, record, train
from mapl_flow.core.records import Correction, Feedback, Preference, new_id
from mapl_flow.store.spool_entries import Spooled
from tiny_models import save_tiny_model

# The model is not beside the team file, so its name stays as it is written, as a hub's would.
TEAM = """\
name: cases
structure: sequential
model: local/{model}
max_tokens: 3
temperature: 1.0
agents:
  low:
    prompt: "{{input}}"
  up:
    system: "A"
reward: reward.py:cases
"""
REWARD = """\
def cases(task, run):
    return sum(map(str.islower, run.outputs["low"])) + sum(map(str.isupper, run.outputs["up"]))
"""
TRAINING = {
    "tasks": "tasks.csv",
    "samples": 3,
    "batch_size": 1,
    "lora_rank": 1,
    "learning_rate": 0.05,
    "progress": False,
}


class Stop(Hooks):
    def on_step(self, step, metrics):
        raise KeyboardInterrupt


def look_up(order: int) -> str:
    """Where an order is."""
    return "In the post. \0 \ud800 é"


def desk():
    asks = AIMessage("", tool_calls=[{"id": "1", "name": "look_up", "args": {"order": 7}}])
    model = GenericFakeChatModel(messages=iter([asks, AIMessage("It is on its way."), AIMessage("Goodbye.")]))
    graph = StateGraph(MessagesState).add_node(
        "agent", lambda state: {"messages": [model.invoke(state["messages"])]}
    )
    graph.add_node("tools", ToolNode([look_up])).add_edge(START, "agent").add_edge("tools", "agent")
    return graph.add_conditional_edges("agent", tools_condition).compile(InMemorySaver(), name="desk")


def fill(store):
    team, graph = load_team("team/team.yaml", store=store), desk()
    with record(store, tags=["prod"]) as recording:
        for text in ("Where is order 7?", "Thanks."):
            graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": "7"}})
        for _ in range(2):
            team.invoke("012")
    first, second, good, bad = recording.run_ids
    store.add_reward(first, 0.5, name="kim", metrics={"polite": 1})
    store.add_correction(second, "You are welcome.")
    store.add_preference(good, bad)
    credit(team, store.run(good), store=store)

    version = train("magrpo", team, store=store, steps=1, **TRAINING)
    evaluate(team, ["012"], version=version, store=store, progress=False)
    promote(team, version.name, store=store, force=True)
    with suppress(KeyboardInterrupt):
        train("magrpo", team, store=store, start=version, steps=2, hooks=[Stop()], **TRAINING)

    turn = store.run(second)
    (call,) = turn.calls
    waiting = replace(turn, id=new_id(), calls=(replace(call, id=new_id()),), corrections=())
    for entry in (
        Spooled("run", waiting.id, waiting),
        Spooled("part", waiting.id, replace(waiting, calls=(replace(call, id=new_id()),))),
        Spooled.of(waiting.id, Feedback(1.0)),
        Spooled.of(waiting.id, Correction(waiting.calls[0].id, call.agent, "Bye.")),
        Spooled.of(waiting.id, Preference(waiting.id, second)),
    ):
        store.writer.spool.add(entry)
    store.writer.spool.leave()


def main(name):
    folder = Path(__file__).with_name(name)
    folder.mkdir()
    os.chdir(folder)
    model = f"tiny-{name}"
    save_tiny_model(model, letters="a3012bB:A", hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    Path("team").mkdir()
    Path("team/team.yaml").write_text(TEAM.format(model=model))
    Path("team/reward.py").write_text(REWARD)
    Path("tasks.csv").write_text("input\n012\n301\n")
    with Store("store.db") as store:
        fill(store)
    # Reading would empty the spool, so it is done on a copy.
    shutil.copytree(".", "copy", ignore=shutil.ignore_patterns("copy"))
    with Store("copy/store.db") as store:
        Path("expected.json").write_text(json.dumps(summary(store), indent=1) + "\n")
    for left in ("copy", "team/__pycache__", "spool/store.db/processes"):
        shutil.rmtree(left, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
