"""A project with a langgraph.json: all that it can name is a team's graph, and `init` writes the file."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator
from langgraph.types import Command

from mapl_flow import InputError, Task, evaluate, load_team, record, replay
from mapl_flow.core.process.user_code import load_target

GRAPHS = """
import subprocess
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from langgraph_sdk.runtime import ServerRuntime

from desk import EVENTS
from .prompts import GREETING

class State(TypedDict):
    input: str
    output: str

@dataclass
class Context:
    tier: str = "basic"

def saying(text):
    def say(state, runtime):
        EVENTS.append("ran")
        return {"output": text(runtime) if callable(text) else f"{GREETING} {text}"}
    return StateGraph(State, context_schema=Context).add_node(say).add_edge(START, "say")

builder = saying("basic")
graph = builder.compile()
remembering = saying(lambda runtime: str(runtime.store.search(("notes",)))).compile()

@entrypoint()
def flow(state):
    return {"output": f"{GREETING} basic"}

def bare():
    return builder

async def awaited():
    return graph

def by_config(cfg):
    return saying(cfg["configurable"].get("tier", "basic")).compile()

async def by_runtime(given: ServerRuntime[Context], config):
    context = given.execution_runtime and given.execution_runtime.context
    return saying(context.tier if context else "basic")

def demanding(config):
    return saying(config["configurable"]["tier"])

@contextmanager
def held(config):
    EVENTS.append("open")
    yield by_config(config)
    EVENTS.append("shut")

@asynccontextmanager
async def aheld(config):
    with held(config) as made:
        yield made

def spawning(config):
    subprocess.run(["true"])
    return graph

@contextmanager
def saved():
    asks = StateGraph(State).add_node("ask", lambda state: {"output": interrupt("Well?") + state["input"]})
    with SqliteSaver.from_conn_string("threads.db") as saver:
        yield asks.add_edge(START, "ask").compile(saver)
"""
AGENTS = """
import os
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, TodoListMiddleware
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

def named(name):
    return tool(name, description="Does it.")(lambda: "done")

class Adding(AgentMiddleware):
    tools = [named("of_middleware")]

direct = named("no")
model = ChatOpenAI(model="gpt-4o-mini", api_key=os.environ["DESK_API_KEY"])
inner = create_agent(model, [named("of_agent")], middleware=[Adding(), TodoListMiddleware()])
expert = {"name": "expert", "description": "Knows.", "system_prompt": "", "tools": [named("of_sub_agent")]}
builder = StateGraph(MessagesState).add_node("tools", ToolNode([named("of_node")])).add_edge(START, "tools")
builder.add_node("inner", inner).add_node("direct", lambda state: direct.invoke({}))
graph = builder.add_node("deep", create_deep_agent(model, subagents=[expert])).compile(name="Help Desk")
"""
FILE = "./src/desk/graph.py"


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    files = {
        "src/desk/__init__.py": "EVENTS = []",
        "src/desk/prompts.py": "import os\nfrom words import HELLO\nGREETING = HELLO + os.environ['MARK']",
        "src/desk/graph.py": GRAPHS,
        "src/desk/agents.py": AGENTS,
        "libs/words.py": "HELLO = 'hello'",
        ".env": "MARK=!\nDESK_API_KEY=sk-0123456789abcdef\nLANGSMITH_TRACING=true",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    describe(agent=f"{FILE}:graph")


def describe(env=".env", **graphs):
    listed = {"dependencies": [".", "./libs", "langchain_openai"], "graphs": graphs, "env": env}
    Path("langgraph.json").write_text(json.dumps(listed))


def team_of(graph, more=""):
    Path("team.yaml").write_text(f"graph: {graph}\n{more}")
    return load_team("team.yaml")


@pytest.mark.parametrize(
    "graph",
    [
        *(f"{FILE}:{name}" for name in ("graph", "builder", "flow", "bare", "awaited", "held", "aheld")),
        "desk.graph:by_runtime",
        f"{{path: '{FILE}:graph', description: Greets}}",
    ],
)
def test_a_team_file_takes_whatever_langgraph_json_can_name(graph):
    team = team_of(graph)
    said = team.invoke({"input": "x"}), asyncio.run(team.ainvoke({"input": "x"}))
    assert [state["output"] for state in said] == ["hello! basic"] * 2


def test_the_projects_variables_fill_in_what_is_unset_and_turn_on_no_tracing():
    os.environ["MARK"] = "?"
    assert team_of(f"{FILE}:graph").invoke("x")["output"] == "hello? basic"
    assert (os.environ["DESK_API_KEY"], os.getenv("LANGSMITH_TRACING")) == ("sk-0123456789abcdef", None)


def test_a_reward_shares_the_graphs_modules():
    Path("reward.py").write_text("from desk.graph import EVENTS\ndef ran(task, run): return len(EVENTS)")
    describe(env={"MARK": "."}, agent="desk.graph:graph")
    team = team_of(f"{FILE}:graph", "reward: reward.py:ran\nstand_ins: {a: 'src/desk/graph.py:bare'}")
    assert (team.invoke("x")["output"], team.reward(None, None)) == ("hello. basic", 1)
    assert team.stand_ins["a"] is sys.modules["desk.graph"].bare


def test_a_packages_modules_hide_none_of_the_projects():
    Path("src/desk/words.py").write_text("HELLO = 'wrong'")
    Path("src/desk/desk.py").write_text("from desk.graph import graph")
    assert team_of("./src/desk/desk.py:graph").invoke("x")["output"] == "hello! basic"


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("by_config", {"config": {"configurable": {"tier": "gold"}}}),
        ("aheld", {"config": {"configurable": {"tier": "gold"}}}),
        ("by_runtime", {"context": {"tier": "gold"}}),
    ],
)
def test_a_replay_makes_the_graph_from_the_logged_config(store, name, given):
    with record(store) as recording:
        team_of(f"{FILE}:{name}").graph.invoke({"input": "x"}, **given)
    again = replay(load_team("team.yaml"), store.run(*recording.run_ids), store=store)
    assert (again.output, again.drift) == ("hello! gold", ())


@pytest.mark.parametrize("name", ["held", "aheld"])
def test_a_context_manager_is_open_for_as_long_as_each_run(name):
    team = team_of(f"{FILE}:{name}")
    list(team.stream("x"))
    asyncio.run(team.ainvoke("x"))
    assert load_target("src/desk/__init__.py:EVENTS") == ["open", "shut", *["open", "ran", "shut"] * 2]


def test_a_thread_goes_on_with_a_checkpointer_that_its_factory_opens():
    team, thread = team_of(f"{FILE}:saved"), {"configurable": {"thread_id": "1"}}
    team.invoke("x", thread)
    team.update_state(thread, {"input": "y"})
    assert team.get_state(thread).next == ("ask",)
    assert team.invoke(Command(resume="so "), thread)["output"] == "so y"


def test_options_are_the_defaults_of_a_factorys_config():
    with pytest.raises(InputError, match=r"line 1: .* KeyError: 'tier'.*\"options\""):
        team_of(f"{FILE}:demanding")
    team = team_of(f"{FILE}:demanding", "options: {tier: silver}")
    said = [one.invoke("x")["output"] for one in (team, team.with_config(configurable={"tier": "gold"}))]
    assert said == ["hello! silver", "hello! gold"]


def test_a_factorys_side_effects_are_held_back_until_it_is_declared(store):
    with record(store) as recording:
        team_of(f"{FILE}:spawning").invoke("x")
    run = store.run(*recording.run_ids)
    blocked = replay(load_team("team.yaml"), run, store=store)
    assert (blocked.status, "safe_nodes: [spawning]" in blocked.error) == ("blocked", True)
    assert replay(team_of(f"{FILE}:spawning", "safe_nodes: [spawning]"), run, store=store).status == "ok"


def test_a_job_lends_the_memory_that_the_server_would():
    team = team_of(f"{FILE}:remembering")
    result = evaluate(team, [Task("x")], reward=lambda task, run: run.output == "[]")
    assert (result.mean, team.store) == (1, None)


def test_init_lists_every_tool_that_needs_declaring_and_declares_none(cli):
    describe(desk={"path": "./src/desk/agents.py:graph", "description": "Helps"})
    result, text = cli("init"), Path("team.yaml").read_text()
    tools = ["no", "of_agent", "of_middleware", "of_node", "of_sub_agent"]
    assert (result.code, "blame team.yaml" in result.err, "sk-" in text) == (0, True, False)
    Draft7Validator(json.loads(Path("team.schema.json").read_text())).validate(yaml.safe_load(text))
    team = load_team("team.yaml")
    assert (team.name, team.safe_tools, team.stand_ins) == ("Help Desk", set(), {})

    Path("team.yaml").write_text(text.replace("  # ", "  "))
    team = load_team("team.yaml")
    assert (sorted(team.safe_tools), sorted(team.stand_ins)) == (tools, tools)
    assert (cli("init").code, "  # " in Path("team.yaml").read_text()) == (2, False)


def test_init_writes_a_file_for_each_python_graph(cli):
    describe(**{"../one": f"{FILE}:aheld", "two": "desk.graph:flow", "web": "./web/agent.ts:graph"})
    teams = cli("init", "--dir", "teams", "--json").json["teams"]
    assert [(one["file"], one["name"]) for one in teams] == [
        ("teams/one.team.yaml", "../one"),
        ("teams/two.team.yaml", "two"),
    ]
    assert {load_team(one["file"]).invoke({"input": "x"})["output"] for one in teams} == {"hello! basic"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"graphs": {"a": b}}', "langgraph.json, line 2 is not valid JSON"),
        ("[]", "names no graph"),
        ('{"graphs": {"a": {"description": "x"}}}', 'the graph "a" must be file.py:name'),
        ('{"graphs": {"a": "./a.ts:graph"}}', "JavaScript"),
        ('{"graphs": {"a": "./src/desk/graph.py"}}', "names no graph. Write it as"),
        ('{"graphs": {"a": "./broken.py:a"}}', "broken.py, line 1 could not be run: ModuleNotFoundError"),
        ('{"graphs": {"a": "desk.agents:graph"}, "env": "gone"}', "come from gone, which is not there"),
        ('{"graphs": {"a": "desk:EVENTS"}}', "needs a LangGraph graph, and not []"),
    ],
)
def test_init_names_what_is_wrong_and_writes_nothing(cli, text, message):
    Path("broken.py").write_text("import not_installed")
    Path("langgraph.json").write_text(text)
    result = cli("init")
    assert (result.code, message in result.err, [*Path().glob("team*")]) == (2, True, []), result.err
