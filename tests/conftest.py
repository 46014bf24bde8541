import gc
import json
import os
import signal
import sqlite3
import ssl
import sys
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import pytest
from sqlalchemy import create_engine, make_url, text

from mapl_flow import Store
from mapl_flow.cli import main
from mapl_flow.core import team_redaction
from mapl_flow.core.process.hub import ask_only_for_files
from mapl_flow.core.records import new_id
from mapl_flow.store import writer
from mapl_flow.store.database import Database, parse_url
from outages import stop_thread, until
from provider import Provider
from relay import Relay
from tiny_models import save_tiny_model

# Tests import PEFT before they load a model.
ask_only_for_files()
# Many tests compare weights bit for bit, which a GPU does not repeat.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Each HTTP client would spend 40 ms on reading the same certificates.
ssl.create_default_context = cache(ssl.create_default_context)
# Two processes whose torch each takes every core slow each other down several times over.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // int(workers), 1))


def pytest_collection_modifyitems(items):
    """The longest go first, so that the workers end together."""
    items.sort(key=lambda item: not item.get_closest_marker("real_model"))
    # Looking for garbage among all that the libraries have loaded would take a tenth of the tests' time.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)


@pytest.fixture(autouse=True, scope="module")
def _out_of_the_collectors_sight():
    """Libraries are also loaded later on, and some of them look for garbage at every training."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    file = tmp_path_factory.mktemp("empty") / "runs.db"
    with Store(file) as made:
        list(made.runs())
    return file.read_bytes()


@pytest.fixture(autouse=True)
def _stores_are_copied(request, empty_store, monkeypatch):
    """Migrating a new file takes longer than most tests do. The store's own tests still do it."""
    migrate = Database._migrate

    def from_a_copy(database):
        if database.file and not database.file.exists():
            with suppress(OSError):
                database.file.parent.mkdir(parents=True, exist_ok=True)
                with NamedTemporaryFile(dir=database.file.parent, buffering=0) as copy:
                    copy.write(empty_store)
                    os.link(copy.name, database.file)
        migrate(database)

    if request.path.parent.name != "store":
        monkeypatch.setattr(Database, "_migrate", from_a_copy)


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of public data sets beside the checkout. In CI, a skip would hide that it is gone."""
    folder = Path(os.environ.get("TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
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
    yield
    team_redaction.named.clear()
    # Many tests have an app.py, and a later one may import its own by that name.
    for file in tmp_path.glob("*.py"):
        if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
            del sys.modules[file.stem]


@pytest.fixture(autouse=True)
def _no_outage_outlasts_its_test():
    """Or its writer would log into later tests, and meet what they patch."""
    yield
    for one in list(writer._shared.values()):
        if one.outage:
            stop_thread(one)


@pytest.fixture
def store():
    """The default store of the test's folder, which commands use too."""
    with Store() as opened:
        yield opened


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    pytest.importorskip("torch")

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


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/runs.db"
        return
    pytest.importorskip("psycopg")
    if not (server := os.environ.get("TEST_POSTGRES_URL")):
        assert "CI" not in os.environ, "CI must start a PostgreSQL server."
        pytest.skip("TEST_POSTGRES_URL is not set.")
    name, admin = f"test_{new_id()}", create_engine(parse_url(server), isolation_level="AUTOCOMMIT")
    with admin.connect() as connection:
        connection.execute(text(f"CREATE DATABASE {name}"))
        yield make_url(server).set(database=name).render_as_string(hide_password=False)
        connection.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))
    admin.dispose()


@pytest.fixture
def either_store(url):
    with Store(url) as opened:
        yield opened


@pytest.fixture
def fault(url, monkeypatch):
    """An open store that can be made to hang: by a relay, or by another program's lock on the file."""
    monkeypatch.setattr(writer, "_RETRY_SECONDS", 0.02)
    parsed = make_url(url)
    if parsed.get_backend_name() == "sqlite":
        other = sqlite3.connect(parsed.database, timeout=60, isolation_level=None)
        fault = SimpleNamespace(
            hang=lambda: other.execute("BEGIN IMMEDIATE"), restore=other.rollback, close=other.close
        )
    else:
        fault = Relay(parsed.host, parsed.port or 5432)
        parsed = parsed.set(host="127.0.0.1", port=fault.port, query={"sslmode": "disable"})
    fault.url = parsed.render_as_string(hide_password=False)
    with closing(fault), Store(fault.url) as fault.store:
        list(fault.store.runs())
        yield fault
        fault.restore()
        until(lambda: not fault.store.writer._thread)
