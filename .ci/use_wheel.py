"""What a user does with the wheel. `.ci/wheel` runs this in an environment that has it with no torch."""

import json
import re
import shlex
import subprocess
import sys
import threading
import zipfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

import httpx

import mapl_flow
from mapl_flow import load_team, read_tasks
from mapl_flow.cli import app

ROOT = Path(__file__).parents[1]
PROGRAM = Path(sys.executable).with_name("mapl-flow")
EXAMPLES = sorted(file.parent.name for file in ROOT.glob("examples/*/team.yaml"))


def cli(*words: str, code: int = 0) -> subprocess.CompletedProcess[str]:
    result = subprocess.run([PROGRAM, *words], capture_output=True, text=True, timeout=300)
    assert result.returncode == code, (words, result.stderr)
    return result


def check_contents(wheel: str) -> None:
    """The packages and the examples, whole, and nothing else."""
    homes = {
        "mapl_flow": "mapl_flow",
        "graphs/mapl_graphs": "mapl_graphs",
        "trainers/mapl_trainers": "mapl_trainers",
    }
    typed = {f"{package}/py.typed" for package in homes.values()}
    homes |= {f"examples/{name}": f"mapl_flow/examples/{name}" for name in EXAMPLES}
    wanted = typed | {
        f"{home}/{file}"
        for folder, home in homes.items()
        for file in subprocess.check_output(
            ["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT / folder, text=True
        ).splitlines()
    }
    found = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert found == wanted, {"missing": wanted - found, "stray": found - wanted}


def check_base() -> None:
    assert Path(mapl_flow.__file__).is_relative_to(sys.prefix)
    assert not any(map(find_spec, ["torch", "transformers", "fastapi"]))
    # The public names are read from `__init__.pyi`, and none needs an extra.
    assert "train" in mapl_flow.__all__ and all(getattr(mapl_flow, name) for name in mapl_flow.__all__)
    assert cli("--version").stdout == f"mapl-flow {version('mapl-flow')}\n"


def check_examples() -> None:
    """The demo's files are those of `tools`."""
    for name in EXAMPLES:
        app(["init", name, "--dir", name], standalone_mode=False)
        assert Path(name, "team.schema.json").is_file()
        assert all(map(read_tasks, [*Path(name).glob("tasks.*"), *Path(name).glob("unseen.*")]))
        try:
            load_team(Path(name, "team.yaml"), version="base")
        except mapl_flow.InputError as error:
            assert 'needs the "math" extra' in str(error), error


def record_and_replay() -> str:
    with run_path(str(ROOT / "tests" / "support" / "provider.py"))["Provider"]() as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        Path("team.yaml").write_text(
            f"structure: sequential\nmodel: openai/m\napi_base: {provider.url}\nagents: {{a: , b: }}\n"
        )
        run = json.loads(cli("run", "team.yaml", "--input", "Hello", "--json").stdout)
        replayed = mapl_flow.replay(
            load_team("team.yaml"), mapl_flow.Store().run(run["id"]), replace={"a": "Bye"}
        )
        assert (run["status"], "Bye" in replayed.output, len(provider.requests)) == ("ok", True, 3)
        provider.shutdown()
    return str(run["id"])


def hint_for(extra: str, *command: str) -> list[str]:
    (line,) = cli(*command, code=2).stderr.splitlines()
    assert f'needs the "{extra}" extra' in line, line
    return shlex.split(line.partition("Install it with: ")[2])


def check_pages(run: str) -> None:
    with subprocess.Popen([PROGRAM, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().removeprefix("Ready at ").strip()
            with httpx.Client(base_url=url, follow_redirects=True, trust_env=False, timeout=60) as client:
                assert run[:8] in client.get("/").raise_for_status().text
                page = client.get(f"/ui/runs/{run}").raise_for_status().text
                files = set(re.findall(r'"(/static/[^"]+)"', page))
                assert files and all(client.get(file).raise_for_status().content for file in files)
        finally:
            server.terminate()


check_contents(sys.argv[1])
check_base()
check_examples()
recorded = record_and_replay()
hint_for("train", "demo")
hint_for("train", "run", "tools/team.yaml", "--input", "Hello")
subprocess.run(hint_for("serve", "serve"), check=True)
check_pages(recorded)
print("The wheel works.")
