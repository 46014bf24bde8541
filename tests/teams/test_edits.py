"""A team's fingerprint shows an edit, and nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mapl_flow import Team
from mapl_flow.core.process.user_code import load_target
from mapl_flow.core.records import new_id
from mapl_flow.rewards import reward_name
from mapl_flow.teams.edits import edits_since, team_fingerprint, team_hash

APP = """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

from mapl_flow import Team
from mapl_flow.teams.edits import team_fingerprint

llm = ChatOpenAI(model="m", api_key="none")
NAMES = {"billing", "shipping", "returns", "sales", "legal"}

def agent(name, tools=()):
    return create_agent(llm, tools, name=name, system_prompt=f"You do {name}.")

for prompt in ("Route.", "Decide."):
    graph = create_supervisor([agent(name) for name in sorted(NAMES)], model=llm, prompt=prompt).compile()
    print(team_fingerprint(Team(graph, name="t")))
agents = [agent(name, [create_handoff_tool(agent_name=one) for one in NAMES - {name}]) for name in NAMES]
print(team_fingerprint(Team(create_swarm(agents, default_active_agent="sales").compile(), name="t")))
"""


def test_a_supervisor_and_a_swarm_are_the_same_whatever_the_order_of_their_sets():
    Path("app.py").write_text(APP)
    first, second = (
        subprocess.check_output([sys.executable, "app.py"], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and len(set(first.splitlines())) == 3


HEAD = """
import collections, configparser, dataclasses, enum, jinja2, pydantic
from pathlib import Path
from typing import Annotated, Literal, NotRequired, Optional, get_args
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

llm, HERE, EMBED = ChatOpenAI(model="m"), Path(__file__).parent, DeterministicFakeEmbedding(size=3)
State = MessagesState

def reward(task, run):
    return float(bool(ask()))
"""
TAIL = """
graph = StateGraph(State).add_node("n", lambda _: {"messages": [("ai", str(ask()))]})
graph = graph.add_edge("__start__", "n").compile()
"""
FILES = {
    "prompt.j2": "WORD",
    "outer.j2": "{% include 'parts/inner.txt' %}",
    "parts/inner.txt": "WORD",
    "plain.j2": "Hello",
    "app.ini": "[writer]\nprompt = WORD",
    "AGENTS.md": "WORD",
    "skills/refunds/SKILL.md": "---\nname: refunds\ndescription: WORD\n---\nRefund.",
}
TOOL = 'def look_up(order: int):\n    "WORD"\n'
REPLY = 'class Reply(TypedDict):\n    text: Annotated[str, ..., "WORD"]\n'
STRUCTURED = 'def ask(): return llm.with_structured_output(Reply).invoke("x")'
BOUND = 'def ask(): return llm.bind_tools([look_up]).invoke("x")'
ENV = "env = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE))\n"
INI = 'config = configparser.ConfigParser()\nconfig.read(HERE / "app.ini")\n'
DEEP = """
from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend, FilesystemBackend, StateBackend
disk = FilesystemBackend(root_dir=HERE, virtual_mode=True)
def ask(): return deep.invoke({"messages": "x"})
"""
SENT = {
    "a template": ENV + 'def ask(): return llm.invoke(env.get_template("prompt.j2").render())',
    "an included template": ENV + 'def ask(): return llm.invoke(env.get_template("outer.j2").render())',
    "one that a loaded template includes": ENV
    + 'outer = env.get_template("outer.j2")\ndef ask(): return llm.invoke(outer.render())',
    "a template of a computed name": ENV
    + 'def ask(): return llm.invoke(env.get_template("PROMPT.J2".lower()).render())',
    "a template of a loader in a node": f"def ask():\n    {ENV}"
    '    return llm.invoke(env.get_template("prompt.j2").render())',
    "a template's global": ENV
    + 'env.globals["a"] = "WORD"\ndef ask(): return llm.invoke(env.from_string("{{ a }}").render())',
    "a config": INI + 'def ask(): return llm.invoke(config["writer"]["prompt"])',
    "a config's section": INI + 'own = config["writer"]\ndef ask(): return llm.invoke(own["prompt"])',
    "a config that a node reads": "config = configparser.ConfigParser()\n"
    'def ask():\n    config.read(HERE / "app.ini")\n    return llm.invoke(config.get("writer", "prompt"))',
    "a ChainMap": 'own = collections.ChainMap({}, {"a": "WORD"})\ndef ask(): return llm.invoke(own["a"])',
    "a file that a constructor reads": """
class Prompt:
    def __init__(self, name):
        self.file = HERE / name
        self.text = self.file.read_text()
def ask(): return llm.invoke(Prompt("prompt.j2").text)""",
    "a file that is loaded beside a clock": "import time\n"
    'OWN = (HERE / "prompt.j2").read_text() + str(time.time())\ndef ask(): return llm.invoke(OWN)',
    "one that a helper loads beside it": "import time\ndef load(name): return (HERE / name).read_text()\n"
    'OWN = load("prompt.j2") + str(time.time())\ndef ask(): return llm.invoke(OWN)',
    "a text beside a very long number": 'N = 10**5000\ndef ask(): return llm.invoke(f"WORD {N % 7}")',
    "a TypedDict": REPLY + STRUCTURED,
    "a TypedDict's docstring": f'class Reply(TypedDict):\n    "WORD"\n    text: str\n{STRUCTURED}',
    "a TypedDict within one": REPLY.replace("Reply", "Part")
    + f"class Reply(TypedDict):\n    parts: Optional[list[Part]]\n{STRUCTURED}",
    "a choice": f'class Reply(TypedDict):\n    text: Literal["x", "WORD"] | None\n{STRUCTURED}',
    "a schema that is passed on": REPLY
    + 'def fill(kind): return llm.with_structured_output(kind).invoke("x")\ndef ask(): return fill(Reply)',
    "a tool's docstring": TOOL + BOUND,
    "a tool's argument": f'def look_up(a: Annotated[int, Field(description="WORD")]): "Looks."\n{BOUND}',
    "a tool's enum": f'class Kind(enum.Enum):\n    A = "WORD"\ndef look_up(kind: Kind): "Looks."\n{BOUND}',
    "a tool in a table": TOOL
    + 'TOOLS = {"a": look_up}\ndef ask(): return llm.bind_tools([*TOOLS.values()]).invoke("x")',
    "a tool that is appended": TOOL + "def tools():\n    own = []\n    own.append(look_up)\n    return own\n"
    'def ask(): return llm.bind_tools(tools()).invoke("x")',
    "a tool of an agent in a node": TOOL
    + 'def ask(): return create_agent(llm, tools=[look_up]).invoke({"messages": "x"})',
    "a method as a tool": """
class Desk:
    def __init__(self): self.tools = [self.look_up]
    def look_up(self, order: int): "WORD"
    def ask(self): return llm.bind_tools(self.tools).invoke("x")
def ask(): return Desk().ask()""",
    "a tool within a node": """
def ask():
    @tool
    def look_up(order: int): "WORD"
    return llm.bind_tools([look_up]).invoke("x")""",
    "a model within a node": """
def ask():
    class Reply(BaseModel):
        "WORD"
        text: str
    return llm.with_structured_output(Reply).invoke("x")""",
    "a global that it names": """
Label = Literal["x", "WORD"]
def ask():
    class Reply(TypedDict):
        text: Label
    return llm.with_structured_output(Reply).invoke("x")""",
    "a type as a value": 'Label = Literal["x", "WORD"]\ndef ask(): return llm.invoke(str(get_args(Label)))',
    "an adapter": '@dataclasses.dataclass\nclass Reply:\n    text: Literal["WORD"]\n'
    "adapter = pydantic.TypeAdapter(Reply)\ndef ask(): return llm.invoke(str(adapter.json_schema()))",
    "a configured model": 'own = init_chat_model().with_config(configurable={"model": "openai:WORD"})\n'
    'def ask(): return own.invoke("x")',
    "its tool": TOOL
    + 'own = init_chat_model().bind_tools([look_up]).with_config(configurable={"model": "openai:m"})\n'
    'def ask(): return own.invoke("x")',
    "a vector store": 'found = InMemoryVectorStore.from_texts(["a", "WORD"], EMBED).as_retriever()\n'
    'def ask(): return llm.invoke(str(found.invoke("x")))',
    "its metadata": 'own = InMemoryVectorStore.from_texts(["a"] * 300, EMBED, [{"is": "WORD"}] * 300)\n'
    'def ask(): return llm.invoke(str(own.similarity_search("x")))',
    "one that grows": 'own = InMemoryVectorStore.from_texts(["WORD"], EMBED)\n'
    'def ask():\n    own.add_texts(["more"])\n    return llm.invoke(str(own.similarity_search("x")))',
    "a retriever that grows": 'own = InMemoryVectorStore.from_texts(["WORD"], EMBED).as_retriever()\n'
    'def ask():\n    own.vectorstore.add_texts(["more"])\n    return llm.invoke(str(own.invoke("x")))',
    "an own store that grows": """
class Notes(InMemoryVectorStore):
    def first(self): return "WORD"
    def add_note(self): pass
own = Notes(EMBED)
def ask(): return own.add_note() or llm.invoke(own.first())""",
    "a skill": DEEP + 'both = CompositeBackend(StateBackend(), {"/disk/": disk})\n'
    'deep = create_deep_agent(llm, backend=both, skills=["/disk/skills/"])',
}
NOT_SENT = {
    "another template": ENV + 'def ask(): return llm.invoke(env.get_template("plain.j2").render())',
    "a helper beside a tool": """
def look_up(order: int):
    "Looks."
    return rank(order)
def rank(one: Literal["WORD"]):
    "WORD"
    return 1
def tools() -> "WORD":
    "WORD"
    return [look_up]
def ask():
    def inner(text: Literal["WORD"]):
        "WORD"
        return min(text, key=rank)
    return llm.bind_tools(tools()).invoke(inner("x"))""",
    "a state and a record": """
class State(MessagesState):
    "WORD"
    note: Literal["WORD"]
@dataclasses.dataclass
class Note:
    "WORD"
    text: Literal["WORD"]
def look_up(order: int): "Looks."
def ask(): return llm.bind_tools([look_up]).invoke(Note("x").text)""",
    "a key": 'own = init_chat_model("openai:m", api_key="WORD", configurable_fields=["model"])\n'
    'def ask(): return own.invoke("x")',
}


@pytest.fixture
def app(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, provider.url)
    provider.answer = lambda _: '{"text": "x"}'

    def load(code, word):
        folder = Path(new_id())
        for name, text in {**FILES, "app.py": HEAD + code + TAIL}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text.replace("WORD", word))
        graph, reward = (load_target(f"app.py:{name}", folder) for name in ("graph", "reward"))
        return Team(graph, name="t", reward=reward)

    return load


@pytest.mark.parametrize("case", [*SENT, *NOT_SENT])
def test_an_edit_shows_if_the_model_is_sent_it_and_neither_a_move_nor_a_run_does(app, provider, case):
    first, used, edited = (app((SENT | NOT_SENT)[case], word) for word in ("before", "before", "mended"))
    before, name = team_fingerprint(first), reward_name(first.reward)
    for team in (first, used, edited):
        team.reward(None, None)
    for team in (first, used):
        assert (team_fingerprint(team), reward_name(team.reward)) == (before, name)
    is_sent = "mended" in json.dumps(provider.requests)
    assert is_sent == (case in SENT) == bool(edits_since(before, team_fingerprint(edited)))
    assert is_sent == (reward_name(edited.reward) != name)


def test_an_edit_is_named(app):
    def edits(case):
        return edits_since(*(team_fingerprint(app(SENT[case], word)) for word in "ab"))

    assert edits("a tool's docstring") == ["the graph", "the schema of look_up"]


def test_what_a_deep_agent_notes_in_its_memory_stops_no_resume_and_outdates_scores(app):
    code = DEEP + 'deep = create_deep_agent(llm, backend=disk, memory=["/AGENTS.md"])'
    assert not edits_since(*(team_fingerprint(app(code, word)) for word in "ab"))
    assert team_hash(app(code, "a")) == team_hash(app(code, "a")) != team_hash(app(code, "b"))


def test_a_new_key_of_the_state_is_an_edit(app):
    code = "class State(MessagesState):\n    WORD: str\ndef ask(): pass"
    assert edits_since(*(team_fingerprint(app(code, word)) for word in "ab")) == ["the graph"]


def test_giving_a_model_an_address_is_no_edit(app, monkeypatch):
    before = team_fingerprint(app(TOOL + BOUND, "a"))
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.delenv(name)
    assert team_fingerprint(app(TOOL + BOUND, "a")) == before


@pytest.mark.parametrize("name", ["HOSTNAME", "POD_NAME", "RUN_ID"])
def test_nor_is_the_name_of_another_process(app, monkeypatch, name):
    code = f'import os, uuid\nOWN = os.getenv("{name}") or uuid.uuid4().hex\ndef ask(): print(OWN)'
    found = []
    for own in ("pod-1", "pod-2"):
        monkeypatch.setenv(name, own)
        found.append(team_fingerprint(app(code, "a")))
    assert edits_since(*found) == []


def test_an_app_with_tools_may_use_a_with_that_names_nothing(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    Path("app.py").write_text(
        f"{HEAD}import threading\n"
        "def ask(state):\n"
        "    with threading.Lock():\n"
        "        return ChatOpenAI().bind_tools([ask]).invoke(state)\n"
        'graph = StateGraph(MessagesState).add_node(ask).add_edge("__start__", "ask").compile()\n'
    )
    assert team_fingerprint(Team(load_target("app.py:graph", Path()), name="t"))
