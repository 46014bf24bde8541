"""However an app reaches a team's agents, the live version answers, and is the one that is logged."""

import asyncio
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, interrupt

from apps import chain
from mapl_flow import (
    Agent,
    MaplFlowError,
    Store,
    Team,
    load_team,
    new_version,
    promote,
    record,
    replay,
    rollback,
    train,
)
from mapl_flow.teams import live_version
from toy_task import TASKS, toy_team

ASKED = {"input": "one"}


@pytest.fixture(scope="module")
def home(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with Store(folder / "store.db") as store:
        train("magrpo", toy_team(model), tasks=TASKS[:2], steps=1, learning_rate=0.05, store=store)
    return folder


@pytest.fixture
def said(home, model, monkeypatch):
    """What "low" answers at each version."""
    shutil.copytree(home, ".mapl-flow")
    monkeypatch.setattr(live_version, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(live_version, "_GLANCE_SECONDS", 30)
    Path("team.yaml").write_text(
        f"name: toy\nstructure: parallel\nmodel: {model}\nmax_tokens: 6\ntemperature: 0\n"
        "agents: {low: , up: }"
    )
    found = {name: low(load_team("team.yaml", version=name).invoke(ASKED)) for name in ("base", "v1")}
    assert found["base"] != found["v1"]
    return found


def low(state):
    return state["outputs"]["low"]


def graph_of(ask):
    return chain(("ask", lambda state: {"output": ask(state["input"]).text}))


@contextmanager
def outage(store):
    def rename(old, new):
        with store.database.transaction(write=True) as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    for table in ("promotions", "versions"):
        rename(table, f"{table}_gone")
    yield
    for table in ("promotions", "versions"):
        rename(f"{table}_gone", table)


def test_every_way_to_the_agents_follows_promotions_and_is_logged_so(said, store, model):
    team = load_team("team.yaml")
    graph, agent = team.graph, team.agents["low"]
    served = graph.copy({"checkpointer": InMemorySaver()}).with_config(configurable={"thread_id": "t"})
    assert isinstance(served, CompiledStateGraph)
    declared = [Agent(name, model, max_tokens=6, temperature=0) for name in ("low", "up")]

    def pooled(text):
        with ThreadPoolExecutor() as pool:
            return pool.submit(declared[0].invoke, text).result()

    in_pool = Team(graph_of(pooled), name="toy", agents=declared).with_version("live")
    rebuilt = Team(graph_of(agent.invoke), name="toy", agents=list(team.agents.values()))
    outer = chain(("inner", lambda state: {"output": low(graph.invoke(ASKED))}))
    ways = {
        "invoke": lambda: low(graph.invoke(ASKED)),
        "ainvoke": lambda: low(asyncio.run(graph.ainvoke(ASKED))),
        "stream": lambda: low(list(graph.stream(ASKED, stream_mode="values"))[-1]),
        "subgraph": lambda: outer.invoke(ASKED)["output"],
        "pool": lambda: in_pool.invoke(ASKED)["output"],
        "own graph": lambda: graph_of(agent.invoke).invoke(ASKED)["output"],
        "own team": lambda: rebuilt.invoke(ASKED)["output"],
        "agent": lambda: asyncio.run(agent.ainvoke("one")).text,
        "agent's stream": lambda: "".join(chunk.text for chunk in agent.stream("one")),
    }
    for live, change in (("v1", lambda: promote("toy", "v1", force=True)), ("base", lambda: rollback("toy"))):
        change()
        with record(store) as recording:
            assert {name: way() for name, way in ways.items()} == dict.fromkeys(ways, said[live])
            served.invoke(ASKED)
        runs = [store.run(run) for run in recording.run_ids]
        versions = [{run.version, *(call.version for call in run.calls)} for run in runs]
        assert versions == [{live}] * (len(ways) + 1)
    assert served.get_state({"configurable": {"thread_id": "t"}}).values["input"] == "one"
    assert team.graph.checkpointer is None


def test_a_graph_around_a_team_is_replayed_at_the_version_that_answered(said, store):
    promote("toy", "v1", force=True)
    graph = load_team("team.yaml").graph
    outer = chain(("inner", graph))
    with record(store) as recording:
        outer.invoke(ASKED)
    rollback("toy")
    again = replay(outer, store.run(recording.run_ids[0]), resample="low")
    assert (again.version, again.outputs["low"]) == ("v1", said["v1"])


def test_a_recorded_run_of_a_graph_of_agents_keeps_one_version(said, store):
    agent = load_team("team.yaml").agents["low"]
    graph = graph_of(
        lambda text: (agent.invoke(text), promote("toy", "v1", force=True), agent.invoke(text))[2]
    )
    with record(store) as recording:
        assert graph.invoke(ASKED)["output"] == said["base"]
    assert store.run(recording.run_ids[0]).version == "base"


def test_an_app_that_starts_in_an_outage_answers_at_the_last_live_version(said, store, cli):
    promote("toy", "v1", force=True)
    with outage(store):
        app = load_team("team.yaml")
        assert low(app.invoke(ASKED)) == said["v1"]
        assert cli("run", "team.yaml", "--input", "one", "--json").json["version"] == "v1"
    rollback("toy")
    assert low(app.invoke(ASKED)) == said["base"]
    with outage(store):
        assert low(load_team("team.yaml").invoke(ASKED)) == said["base"]


def test_an_app_that_cannot_know_the_live_version_refuses_until_the_store_is_back(said, store, cli):
    promote("toy", "v1", force=True)
    for note in Path(".mapl-flow/weights").glob(".live-*"):
        note.write_text("{")
    with outage(store):
        app = load_team("team.yaml")
        for way in (app.invoke, app.graph.invoke, lambda _: app.agents["low"].invoke("one")):
            with pytest.raises(MaplFlowError, match="cannot answer until its store says which version"):
                way(ASKED)
        refused = cli("run", "team.yaml", "--input", "one")
        assert refused.code == 1 and "cannot answer until" in refused.err
        assert low(load_team("team.yaml", version="base").invoke(ASKED)) == said["base"]
    assert low(app.invoke(ASKED)) == said["v1"]
    with outage(store):
        assert low(load_team("team.yaml").invoke(ASKED)) == said["v1"]


@pytest.mark.parametrize("live", ["base", "v1"])
def test_an_api_team_on_a_new_machine_refuses_in_an_outage_until_it_has_seen_its_store(provider, store, live):
    Path("team.yaml").write_text(f"model: openai/m\napi_base: {provider.url}\nagents:\n  a:\n")
    version = new_version(team := load_team("team.yaml"), {"a": {"instructions": "Be kind."}})
    if live == "v1":
        promote(team, version, force=True)

    def told(**options):
        load_team("team.yaml", store=Store(weights="elsewhere"), **options).invoke("hi")
        return "v1" if provider.requests[-1]["messages"][0]["content"] == "Be kind." else "base"

    with outage(store):
        with pytest.raises(MaplFlowError, match="cannot answer until its store says which version"):
            told()
        assert (len(provider.requests), told(version="base")) == (0, "base")
    assert told() == live
    with outage(store):
        assert told() == live


def test_a_wrapped_graph_refuses_in_an_outage_unless_it_names_a_version_and_a_bare_one_answers(store):
    graph = chain(("work", lambda _: {"output": "done"}))
    with outage(store), record(store):
        with pytest.raises(MaplFlowError, match="cannot answer until"):
            Team(graph).invoke(ASKED)
        for app in (graph, Team(graph).with_version("base")):
            assert app.invoke(ASKED)["output"] == "done"


def test_a_new_container_finds_the_live_version_on_its_spools_volume(provider, store, monkeypatch):
    Path("team.yaml").write_text(f"model: openai/m\napi_base: {provider.url}\nagents:\n  a:\n")
    promote(
        team := load_team("team.yaml"), new_version(team, {"a": {"instructions": "Be kind."}}), force=True
    )
    monkeypatch.setenv("MAPL_FLOW_SPOOL", "volume")
    load_team("team.yaml", store=Store(weights="first"))
    with outage(store):
        load_team("team.yaml", store=Store(weights="second")).invoke("hi")
    assert provider.requests[-1]["messages"][0]["content"] == "Be kind."


def test_a_servers_copies_follow_promotions_and_an_edited_thread_keeps_its_version(said, store):
    team, thread = load_team("team.yaml"), {"configurable": {"thread_id": "1"}}
    given = {"checkpointer": InMemorySaver()}
    team.copy(given).invoke(ASKED, thread, interrupt_before=["low"])
    promote(team, "v1")
    team.copy(given).update_state(thread, None)
    assert low(team.copy(given).invoke(None, thread)) == said["base"]
    assert low(team.copy(given).invoke(ASKED, {"configurable": {"thread_id": "2"}})) == said["v1"]
    assert team.version_name == "v1"


def test_a_pickled_agent_answers_at_the_version_that_was_live(said):
    agent = load_team("team.yaml").agents["low"]
    promote("toy", "v1", force=True)
    assert pickle.loads(pickle.dumps(agent)).invoke("one").text == said["v1"]


@pytest.mark.parametrize("way", ["node", "async", "second call", "own memory"])
def test_a_team_within_a_checkpointed_graph_keeps_its_version_when_that_is_resumed(said, model, way):
    agents = [Agent(name, model, max_tokens=6, temperature=0) for name in ("low", "up")]
    waits = graph_of(lambda text: interrupt("Go on?") and agents[0].invoke(text))
    waits.checkpointer = True if way == "own memory" else None
    team, before = Team(waits, name="toy", agents=agents).with_version("live"), chain(("idle", lambda _: {}))
    node = (lambda state: team.invoke(before.invoke(state))) if way == "second call" else team.graph
    outer = chain(("inner", node), checkpointer=InMemorySaver())

    def send(input):
        config = {"configurable": {"thread_id": "t"}}
        return asyncio.run(outer.ainvoke(input, config)) if way == "async" else outer.invoke(input, config)

    send(ASKED)
    promote("toy", "v1", force=True)
    assert send(Command(resume="yes"))["output"] == said["base"]
    send(ASKED)
    assert send(Command(resume="yes"))["output"] == said["v1"]
