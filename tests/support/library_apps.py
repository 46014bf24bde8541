"""langgraph-supervisor, langgraph-swarm and deepagents with their defaults. As a script, it replays them."""

import json
import sys
from importlib.util import find_spec
from itertools import count

from langchain.agents import create_agent
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

from apps import EFFECTS, chat, look_up
from provider import calls_to

LOOK = [("look_up", {"order": 7})]
_ASK = [("task", {"description": part, "subagent_type": "researcher"}) for part in ("Why?", "When?")]
# For each system prompt, the tools that it calls in each step.
_PLANS = {
    "boss": [[("transfer_to_billing", {})], [("transfer_to_legal", {})]],
    "desk": [[("transfer_to_billing", {})]],
    "lead": [[("write_file", {"file_path": "/plan.md", "content": "Ask."})], _ASK],
    "billing": [LOOK],
    "researcher": [LOOK],
}


def brain():
    numbers = count()

    def answer(request):
        name, said = request["messages"][0]["content"], json.dumps(request["messages"])
        name = (name if isinstance(name, str) else name[0]["text"]).split()[0]
        for step in _PLANS.get(name, ()):
            if f'"name": "{step[0][0]}"' not in said:
                return calls_to(*step)
        return f"{name} says this is number {next(numbers)}"

    return answer


def _agent(model, name, *tools):
    return create_agent(model, tools, name=name, system_prompt=name)


def supervisor(model):
    workers = [_agent(model, name, look_up) for name in ("billing", "legal", "shipping", "sales")]
    return create_supervisor(workers, model=model, prompt="boss").compile()


def swarm(model):
    desk = _agent(model, "desk", create_handoff_tool(agent_name="billing"))
    return create_swarm([desk, _agent(model, "billing", look_up)], default_active_agent="desk").compile()


def deep(model):
    from deepagents import create_deep_agent

    helper = {
        "name": "researcher",
        "description": "Finds.",
        "system_prompt": "researcher",
        "tools": [look_up],
    }
    return create_deep_agent(model, system_prompt="lead", subagents=[helper])


BUILDERS = {"supervisor": supervisor, "swarm": swarm} | ({"deep": deep} if find_spec("deepagents") else {})

if __name__ == "__main__":
    from mapl_flow import replay

    url, *pairs = sys.argv[1:]
    replays = {name: replay(BUILDERS[name](chat(url)), run) for name, run in map(str.split, pairs)}
    print(json.dumps([EFFECTS, {name: [run.status, run.output, run.drift] for name, run in replays.items()}]))
