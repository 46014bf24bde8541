"""A team's fingerprint shows an edit, and nothing else."""

import os
import subprocess
import sys
from pathlib import Path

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
