"""A user's own graph as a team: from a team file, and trained."""

import json
import re
import shutil
from pathlib import Path

import pytest
from langchain.agents import create_agent
from pydantic import BaseModel

from apps import ask, brain, chain, look_up
from apps import chat as chat_model
from mapl_flow import Agent, Team, evaluate, load_team, record, train
from mapl_flow.core.answers import answers_in
from mapl_flow.core.process.user_code import load_target
from mapl_flow.models.agent_weights import Weights
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.requests import Completion
from mapl_flow.models.local_call import LocalCall
from mapl_trainers.loop.tokens import to_example
from provider import calls_to
from tiny_models import CHATML, published_template
from toy_task import cases

APP = """
from typing import TypedDict
from langgraph.graph import START, StateGraph

class State(TypedDict):
    question: str
    language: str
    answer: str

def build(agents, mark="."):
    def reply(state):
        return {"answer": agents["helper"].invoke(f"{state['language']}: {state['question']}").text + mark}
    return StateGraph(State).add_node(reply).add_edge(START, "reply").compile()

def uncompiled(agents):
    return StateGraph(State)

def to_state(task):
    return {"question": task.input.upper(), "language": "la"}

def shout(state):
    return state["answer"].upper()

def weather(city: str):
    "The weather."
    return f"rain in {city}"

def second(task, options):
    return [0, 1]
"""


@pytest.fixture
def write(provider):
    Path("app.py").write_text(APP)

    def team_file(*lines):
        head = ["model: openai/test-model", f"api_base: {provider.url}"]
        agents = [] if any(line.startswith("agents") for line in lines) else ["agents: {helper: }"]
        Path("team.yaml").write_text("\n".join([*lines, *head, *agents]))
        return "team.yaml"

    return team_file


@pytest.mark.parametrize(
    ("lines", "output"),
    [
        (["input: question", "output: answer", "options: {mark: '!'}"], "echo: fr: why!"),
        (["input: app.py:to_state", "output: app.py:shout"], "ECHO: LA: WHY."),
    ],
)
def test_a_team_file_names_a_graph_and_its_two_ends(cli, write, lines, output):
    file = write("graph: app.py:build", *lines)
    run = cli("run", file, "--input", "why", "--field", "language=fr", "--json").json
    assert (run["input"], run["output"], list(run["outputs"])) == ("why", output, ["helper"])
    assert cli("replay", file, run["id"], "--json").json["output"] == output


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["graph: app.py:biuld"], 'line 1: app.py has no "biuld". Did you mean "build"'),
        (["graph: app.py:uncompiled"], r"line 1: .*must have an entrypoint"),
        (["graph: app.py:build", "structure: single"], "not both"),
        (["graph: app.py:build", "options: {marc: 1}"], 'line 2: .* no option "marc". Did you mean "mark"'),
        (["graph: app.py:build", "input: qestion"], 'line 2: The graph has no input "qestion". Did you mean'),
        (["graph: app.py:build"], "Name the key that takes the text"),
        (["graph: app.py:second"], r"is called as build\(agents, \*\*options\)"),
        (["input: question"], '"input" goes with "graph"'),
        (["safe_tools: look_up"], 'line 1: "safe_tools" must be a list'),
        (["structure: moa", "agents: {a: , b: }", "options:", "  layers: 0"], 'line 4: The option "layers"'),
    ],
)
def test_a_mistake_in_such_a_file_gets_its_line_and_fix(cli, write, lines, message):
    result = cli("run", write(*lines), "--input", "x")
    assert (result.code, bool(re.search(message, result.err))) == (2, True), result.err


def test_a_file_runs_once_and_imports_its_own_neighbours():
    for name in ("one", "two"):
        Path(name).mkdir()
        Path(name, "shop.py").write_text(
            f"ran = open('ran', 'a').write('{name} ')\nclass Order: place = '{name}'"
        )
        Path(name, "score.py").write_text("from shop import Order")
    one = [load_target(f"one/{file}.py:Order") for file in ("score", "shop")]
    two = [load_target(f"two/{file}.py:Order") for file in ("shop", "score")]
    assert (one[0] is one[1], two[0] is two[1], one[0].place, two[1].place) == (True, True, "one", "two")
    assert Path("ran").read_text() == "one two "


def test_a_team_file_names_tools_and_a_router(provider, write):
    provider.answer = lambda r: (
        r["messages"][-1]["content"] if r["messages"][1:] else calls_to(("weather", {"city": "Oslo"}))
    )
    lines = [
        "structure: routing",
        "options: {router: app.py:second, propose: false}",
        "safe_tools: [weather]",
    ]
    team = load_team(write(*lines, "agents: {a: , b: {tools: [app.py:weather]}}"))
    assert evaluate(team, ["x"], reward=lambda task, run: 1).runs[0].outputs == {"b": "rain in Oslo"}


def test_the_support_example_is_recorded_and_credited(cli, provider, store):
    def answer(request):
        text = request["messages"][-1]["content"]
        if "tools" in request:
            return calls_to(
                (request["tools"][0]["function"]["name"], {"order": int(re.search(r"\d+", text)[0])})
            )
        if text.startswith("Make this friendlier"):
            return "Have a nice day."
        return (
            text
            if text.startswith("Tell")
            else "billing"
            if re.search("money|Pay|refund", text)
            else "shipping"
        )

    provider.answer = answer
    shutil.copytree(Path(__file__).parents[2] / "examples" / "support", "support")
    file = Path("support/team.yaml")
    file.write_text(re.sub("model: .*", f"model: openai/m\napi_base: {provider.url}", file.read_text()))
    with record(store):
        app = load_team(file).graph
        for request in Path("support/tasks.txt").read_text().splitlines()[:6]:
            app.invoke({"messages": [("user", request)]})

    result = cli("credit", file, "--yes", "--json")
    means = {name: own["mean"] for name, own in result.json["agents"].items()}
    # The editor drops the facts, so its silence loses nothing. A silent worker calls no tool.
    assert means == pytest.approx({"supervisor": 2 / 3, "shipping": 1 / 3, "billing": 1 / 3, "editor": 0})
    assert "Money has left" not in result.err


def test_only_the_local_agents_of_a_users_graph_are_trained(make_model, provider):
    model = make_model(letters="aB01234:")
    low, up, api = Agent("low", model, max_tokens=1), Agent("up", model, max_tokens=1), provider.agent("api")
    inner = create_agent(low)

    def first(state):
        return {"notes": [inner.invoke({"messages": [("user", state["input"])]})["messages"][-1].text]}

    def second(state):
        return {
            "output": up.invoke(state["input"]).text + look_up.invoke({"order": 1}) + api.invoke("x").text
        }

    graph = chain(("first", first), ("second", second))
    team = Team(graph, name="own", agents=[low, up, api], reward=cases, stand_ins={"look_up": ""})
    version = train("magrpo", team, tasks=["1"], steps=10, samples=16, learning_rate=0.01, progress=False)
    assert set(version.artifacts) == {"low", "up"}
    assert evaluate(team, ["1"], version=version, against="base", samples=16).difference.mean > 0.4


class Verdict(BaseModel):
    reason: str


@pytest.mark.parametrize("template", [CHATML, published_template("qwen3")], ids=["no tools", "tools"])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_is_recorded_with_its_text_and_can_be_trained_on(
    store, provider, make_model, method, template
):
    provider.answer = brain()
    judge = chat_model(provider.url).with_structured_output(Verdict, method=method)
    with record(store):
        chain(("judge", lambda _: {"output": ask(judge, "judge", "x").reason})).invoke({"input": "x"})
    student = Agent("judge", make_model(template=template))
    (call,) = answers_in(next(store.runs()), student.name)
    example, chat = to_example(call, student), chat_format(student.model)
    assert '{"reason": "judge says this is number 0"}' in chat.decode(example.completion)
    assert ("Verdict" in chat.decode(example.prompt)) == (method == "function_calling")


def test_a_template_without_tools_is_shown_them_and_their_results_as_text(model):
    messages = [
        {"role": "user", "content": "x"},
        {"role": "assistant", **calls_to(("f", {"a": "é"}), ("g", {}))},
        *({"role": "tool", "content": text} for text in "12"),
    ]
    chat = chat_format(model)
    text = chat.decode(chat.encode_prompt(messages, [{"type": "function", "function": {"name": "f"}}]))
    assert 'Tools:\n{"name": "f"}' in text
    assert '<tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>\n<tool_call>' in text
    assert "user\n<tool_response>1</tool_response>\n<tool_response>2</tool_response>" in text


def test_a_local_model_may_give_structured_output_as_a_bare_object(model):
    settings = {"tools": [{"type": "function", "function": {"name": "Verdict"}}], "tool_choice": "required"}
    call = LocalCall("a", model, [{"role": "user", "content": "x"}], settings, Weights(), None, "")
    ids = tuple(chat_format(model)._tokenizer.encode('{"reason": "r"}'))
    reply = call._reply(Completion(ids, (0.0,) * len(ids), "stop"))
    (made,) = reply.tool_calls
    assert (made["function"]["name"], json.loads(made["function"]["arguments"])) == (
        "Verdict",
        {"reason": "r"},
    )
    assert reply.completion_ids == ids
