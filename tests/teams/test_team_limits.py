"""Limits on team files, agents and a graph's steps."""

import asyncio
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from langgraph.errors import GraphRecursionError

from mapl_flow import Agent, InputError, load_team
from mapl_graphs import parallel, planner_solver_critic, sequential

HEAD = "model: local/tiny\n"
PAIR = f"{HEAD}agents: {{a: , b: , c: }}\n"
LOOP = """\
from typing import TypedDict
from langgraph.graph import END, StateGraph
class State(TypedDict):
    input: str
    output: str
def build():
    graph = StateGraph(State).add_node("step", lambda state: {"output": state.get("output", "") + "."})
    graph.add_conditional_edges("step", lambda s: END if len(s["output"]) == int(s["input"]) else "step")
    return graph.set_entry_point("step").compile()
"""
# Once the libraries are in, the process may grow by 200 MB and use 20 more seconds of CPU.
CAPPED = """\
import json, resource, sys
import mapl_graphs
from mapl_flow import InputError, load_team
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 200_000_000
resource.setrlimit(resource.RLIMIT_AS, (size, size))
seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 20
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for file in sys.argv[1:]:
    try:
        print(json.dumps(repr(load_team(file, version="base"))))
    except InputError as error:
        print(json.dumps(str(error)))
"""


def agents(count):
    return "agents:\n" + "".join(f"  a{i}:\n" for i in range(count))


def doubling(first, next_one, count):
    return f"k0: &k0 {first}\n" + "".join(
        f"k{i + 1}: &k{i + 1} {next_one.replace('*', f'*k{i}')}\n" for i in range(count)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_file_past_a_limit_is_refused_under_a_cap_on_memory_and_time():
    too_many = "more than 100,000 keys and values, or 20,000,000 characters"
    cases = {
        "long": (f"{PAIR}system: {'x' * 5_000_000}", "5,000,000"),
        "brackets": ("a: " + "[" * 1_000_000, "line 1: This is nested more than 50 levels deep"),
        "dashes": ("- " * 1_000_000, "nested more than 50"),
        "deep-aliases": (doubling("[]", "[*]", 2000), "line 51: This is nested more than 50"),
        "values": ("a: [" + "1," * 2_000_000 + "]", too_many),
        "aliases": (doubling("[1]", "[*, *, *, *]", 40), too_many),
        "merges": (doubling("{a: 1}", "{<<: [*, *], a: [*, *]}", 20), too_many),
        # Each of these is {a: 1} again, so the file is read to its end.
        "same-merges": (doubling("{a: 1}", "{<<: [*, *, *, *]}", 20), "There are no agents"),
        "long-aliases": (doubling("x" * 1_000_000, "[*, *]", 10), too_many),
        "agents": (f"{HEAD}structure: parallel\n{agents(40_000)}", "500 agents, and this one has 40,000"),
        "rounds": (f"{PAIR}structure: discussion\noptions: {{rounds: {10**12}}}", "from 1 to 100"),
        "layers": (f"{PAIR}structure: moa\noptions: {{layers: {10**12}}}", "from 2 to 100"),
        "gated": (f"{PAIR}structure: mmoa\noptions: {{layers: {10**12}}}", "from 2 to 100"),
        "revisions": (f"{PAIR}structure: planner-solver-critic\noptions: {{max_revisions: 101}}", "0 to 100"),
        "product": (
            f"{HEAD}structure: moa\noptions: {{layers: 100}}\n{agents(500)}",
            "more than 1,000 times",
        ),
        "steps": (f"{PAIR}structure: parallel\nmax_steps: 10001", 'line 4: "max_steps" cannot be 10001'),
        "largest": (f"{HEAD}system: {'x' * 4_900_000}\nstructure: parallel\n{agents(500)}", "'a499'"),
    }
    for name, (text, _) in cases.items():
        Path(name).write_text(text)
    Path("packed").write_bytes(gzip.compress(b" " * 10_000_000) * 100)
    cases["packed"] = ("", "which is the limit")

    result = subprocess.run([sys.executable, "-c", CAPPED, *cases], capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout[-300:], result.stderr[-2000:])
    for (name, (_, wanted)), said in zip(
        cases.items(), map(json.loads, result.stdout.splitlines()), strict=True
    ):
        assert wanted in said, name


def test_the_limit_on_agents_holds_in_python_too():
    with pytest.raises(InputError, match="can have 500 agents, and this one has 501"):
        parallel([Agent(f"a{i}", "local/tiny") for i in range(501)])


def looping(more=""):
    Path("loop.py").write_text(LOOP)
    Path("team.yaml").write_text(f"graph: loop.py:build\n{more}")
    return load_team("team.yaml", version="base")


def test_a_graph_that_never_ends_fails_its_run_with_the_fix_and_the_job_goes_on(cli):
    looping()
    Path("tasks.txt").write_text("0\n3\n")
    endless, short = cli("run", "team.yaml", "--tasks", "tasks.txt", "--json").lines
    assert (endless["status"], short["output"]) == ("failed", "...")
    assert "max_steps" in endless["error"]


def test_a_team_that_is_called_directly_has_the_same_limit_unless_the_caller_sets_one():
    team = looping()
    with pytest.raises(GraphRecursionError, match="200"):
        team.invoke("0")
    assert len(team.batch(["30"])[0]["output"]) == 30
    assert len(team.invoke("210", {"recursion_limit": 300})["output"]) == 210


def test_max_steps_holds_in_a_job_and_its_replay(cli):
    looping("max_steps: 220")
    Path("tasks.txt").write_text("210\n230\n")
    runs = cli("run", "team.yaml", "--tasks", "tasks.txt", "--json").lines
    assert [run["status"] for run in runs] == ["ok", "failed"]
    assert cli("replay", "team.yaml", runs[0]["id"], "--json").json["status"] == "ok"


class Scripted(Agent):
    async def ainvoke(self, *_, **__):
        return AIMessage("REVISE")


@pytest.mark.parametrize(
    ("structure", "count", "options"),
    [(planner_solver_critic, 3, {"max_revisions": 100}), (sequential, 200, {})],
)
def test_a_structure_that_needs_more_than_the_usual_steps_gets_them(structure, count, options):
    team = structure([Scripted(f"a{i}", "local/tiny", prompt="{input}") for i in range(count)], **options)
    assert asyncio.run(team.ainvoke("x", {"recursion_limit": 200}))["output"] == "REVISE"
