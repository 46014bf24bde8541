"""A team with logs, for `check`."""

from pathlib import Path

import yaml

from mapl_flow import load_team
from toy_task import live_runs

REWARD = (
    "def length(task, run):\n    return sum(map(ord, run.output))\n\ndef flat(task, run):\n    return 1\n"
)


def write_team(agents=("a", "b"), **more):
    Path("reward.py").write_text(REWARD)
    agents = agents if isinstance(agents, dict) else {name: {} for name in agents}
    Path("team.yaml").write_text(
        yaml.dump({"name": "t", "structure": "sequential", "agents": agents, **more})
    )


def serve(store, inputs):
    return [run.id for run in live_runs(load_team("team.yaml"), store, inputs)]


def check(cli, algorithm, *flags):
    result = cli("check", algorithm, "team.yaml", "--json", *flags)
    (found,) = result.lines
    assert result.code == (not found["usable"])
    return found
