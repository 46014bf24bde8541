import json
import os
import sys
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from mapl_flow import Store
from mapl_flow.cli import main
from provider import Provider
from tiny_models import save_tiny_model

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Two processes whose torch each takes every core slow each other down several times over.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // int(workers), 1))


def pytest_collection_modifyitems(items):
    """The longest go first, so that the workers end together."""
    items.sort(key=lambda item: not item.get_closest_marker("real_model"))


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of public data sets beside the checkout. In CI, a skip would hide that it is gone."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        if "CI" in os.environ:
            pytest.fail(f"The test data is not at {folder}.")
        pytest.skip(f"The test data is not at {folder}.")
    return folder


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test sees the developer's keys, settings or store."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.startswith(
            ("MAPL_FLOW_", "OPENAI_", "LANGSMITH_", "LANGCHAIN_")
        ):
            monkeypatch.delenv(name)


@pytest.fixture
def store():
    """The default store of the test's folder, which commands use too."""
    with Store() as opened:
        yield opened


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    @cache
    def make(*arguments, **settings):
        return save_tiny_model(tmp_path_factory.mktemp("model"), *arguments, **settings)

    return make


@pytest.fixture(scope="session")
def model(make_model):
    return make_model()


@pytest.fixture
def provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mapl-flow", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return Result(end.value.code, *capsys.readouterr())

    return run
