"""Shell completion, in a real bash."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
eval "$(_MAPL_FLOW_COMPLETE=source_bash mapl-flow)"
function=$(complete -p mapl-flow | sed 's/.*-F \\([^ ]*\\).*/\\1/')
for line in "$@"; do
  COMP_WORDS=(mapl-flow $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
  "$function" mapl-flow; echo "${COMPREPLY[*]}"
done
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="It needs bash.")
def test_bash_completes_commands_flags_examples_and_trainers_without_the_heavy_libraries():
    for heavy in ("torch", "litellm", "langgraph", "sqlalchemy"):
        Path(f"{heavy}.py").write_text(f"open('imported', 'a').write('{heavy} ')\nraise ImportError")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    lines = {"repl": "replay", "run --tas": "--tasks", "init tld": "tldr", "train mad": "madpo"}
    result = subprocess.run(
        ["bash", "-c", SCRIPT, "bash", *lines],
        env={**os.environ, "PATH": path, "PYTHONPATH": str(Path.cwd())},
        capture_output=True,
        text=True,
    )
    assert (result.stdout.splitlines(), result.stderr) == (list(lines.values()), "")
    assert not Path("imported").exists(), Path("imported").read_text()
