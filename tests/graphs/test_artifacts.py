"""How a version's artifacts, other than agents' weights, come to be loaded into a team."""

import subprocess
import sys
from pathlib import Path

import pytest

from mapl_flow import Artifact, InputError, Version
from mapl_graphs import moa, single
from mapl_graphs.gate import Gate
from mapl_graphs.routers.learned import LearnedRouter
from panels import panel
from routed_teams import decision

WITHOUT_TORCH = """\
import sys
sys.modules.update(torch=None, safetensors=None)
from pathlib import Path
from mapl_flow import Agent, Artifact, Task, Version, evaluate_router
from mapl_graphs import routing
import mapl_graphs.report, mapl_graphs.routers.off_policy

version = Version("t", "v1", "cofi", 1, {"router": Artifact("router", Path("router"))}, {}, {}, "")
team = routing([Agent(name, "openai/none") for name in "abc"], propose=False).with_version(version)
team.learned.prepare()
print(team.learned.route(Task("x"), dict.fromkeys("abc")).tolist())
"""


def version_with(kind):
    return Version("t", "v1", "mine", 1, {kind: Artifact(kind, Path(kind))}, {}, {}, "")


def test_a_plugin_loads_its_own_kind_and_a_kind_with_no_plugin_is_left_alone(provider, monkeypatch):
    Path("site/notes-1.dist-info").mkdir(parents=True)
    Path("site/notes-1.dist-info/METADATA").write_text("Name: notes\nVersion: 1\n")
    Path("site/notes-1.dist-info/entry_points.txt").write_text("[mapl_flow.artifacts]\nnotes = my_notes:load")
    Path("site/my_notes.py").write_text(
        "def load(folder, layout, label):\n    return (folder / 'text').read_text(), layout, label\n"
    )
    monkeypatch.syspath_prepend("site")
    team = single([provider.agent("a")])
    team.layout = "mine"
    with pytest.raises(InputError, match="The notes of version v1 cannot be read from notes"):
        team.with_version(version_with("notes"))
    Path("notes").mkdir()
    Path("notes/text").write_text("Be brief.")
    assert team.with_version(version_with("notes")).learned == (
        "Be brief.",
        "mine",
        "The notes of version v1",
    )
    assert team.with_version(version_with("critic")).learned is None


def test_a_gate_loads_only_into_an_mmoa_team_of_agents_that_it_knows(provider):
    Gate("ab", "words", 512, memory=False).save(Path("gate"))
    assert panel(provider, "ab").with_version(version_with("gate")).learned.agents == ("a", "b")
    with pytest.raises(InputError, match="knows nothing of c"):
        panel(provider, "abc").with_version(version_with("gate"))
    with pytest.raises(InputError, match='The gate of version v1 needs the structure "mmoa"'):
        panel(provider, "ab", moa).with_version(version_with("gate"))


def test_a_learned_router_needs_no_torch():
    log = [decision(i % 3, float(i % 3 == 1)) for i in range(9)]
    LearnedRouter(tuple("abc"), False, "words").fitted(log).save(Path("router"))
    ended = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True)
    assert ended.stdout.strip() == "[0.0, 1.0, 0.0]", ended.stderr
