import sys
import sysconfig
from pathlib import Path

import pytest

from mapl_flow.core.process import extras


@pytest.mark.parametrize(
    ("has_pip", "on_path", "command"),
    [
        (True, Path(sysconfig.get_path("scripts"), "pip"), 'pip install "mapl-flow[ray]"'),
        (True, "/another/bin/pip", "'/my env/python' -m pip install \"mapl-flow[ray]\""),
        (False, "/another/bin/pip", "uv pip install \"mapl-flow[ray]\" --python '/my env/python'"),
    ],
)
def test_the_hint_for_an_extra_never_runs_another_environments_pip(monkeypatch, has_pip, on_path, command):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(extras, "find_spec", lambda _: has_pip)
    monkeypatch.setattr(extras.shutil, "which", lambda _: on_path)
    assert extras.install_command("ray") == command
