"""Programs that are killed, crowded or starved of disk. Each is forked from one process that has this loaded.

A program sends what it has been promised through `tell`. With a `fuse`, it dies at that many effects: SQL
statements, commits and changes to files.
"""

import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from uuid import uuid4

import alembic.command  # noqa: F401
import peft  # noqa: F401
import psycopg  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.tokenization_utils_tokenizers  # noqa: F401
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph
from sqlalchemy import Engine, event

import mapl_trainers.magrpo  # noqa: F401
from mapl_flow import Hooks, InputError, Store, import_logs, record, train
from mapl_flow.data.importers import importing
from mapl_flow.store import outages, writer
from toy_task import TASKS, toy_team

TRAINING = {"tasks": TASKS[:1], "steps": 3, "samples": 4, "checkpoint_every": 1, "progress": False}


@dataclass(frozen=True)
class Fuse:
    """`delay` lets the program run on a little, so that it may die within an effect."""

    effects: int
    delay: float = 0
    # Only statements and paths that hold one of these count.
    about: tuple[str, ...] = ("",)

    def light(self):
        seen = count(1)

        def effect(text):
            if any(word in str(text) for word in self.about) and next(seen) == self.effects:
                threading.Timer(self.delay, die).start() if self.delay else die()

        def audit(name, arguments):
            if name in ("open", "os.rename", "os.remove", "os.rmdir") and os.getcwd() in str(arguments[0]):  # noqa: PTH109
                effect(arguments[0])

        sys.addaudithook(audit)
        event.listen(Engine, "after_cursor_execute", lambda _, __, statement, *___: effect(statement))
        event.listen(Engine, "commit", lambda _: effect("COMMIT"))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Child:
    def __init__(self, program, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", __name__])
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_main, args=(program, theirs, *arguments), daemon=True)
        with _importable():
            self.process.start()
        theirs.close()

    def hear(self):
        return self._pipe.recv()

    def all_it_said(self):
        said = []
        while True:
            try:
                said.append(self.hear())
            except EOFError:
                self.process.join()
                return said


def _main(program, pipe, *arguments):
    program(pipe.send, *arguments)


@contextmanager
def _importable():
    """The server that forks is not given this process's path."""
    before = dict(os.environ)
    os.environ |= {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _app():
    model = FakeListChatModel(responses=["An answer."])

    def reply(state):
        if state["messages"][-1].text == "never ends":
            threading.Event().wait()
        return {"messages": [model.invoke(state["messages"]), model.invoke("Check it.")]}

    return StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile(name="app")


APP = _app()
APP.invoke({"messages": ["A first call imports the rest."]})


def _ask(store, text):
    with record(store, tags=["tag"]) as recording:
        APP.invoke({"messages": [text]})
    return recording.run_ids[0]


def _start_a_run_that_never_ends(store):
    recording = record(store, redact=str.upper)
    config = {"callbacks": [recording.handler], "configurable": {"thread_id": "stuck"}}
    threading.Thread(target=APP.invoke, args=({"messages": ["never ends"]}, config), daemon=True).start()
    while not (recording.run_ids and list(store.writer.spool.folder.rglob(f"*{recording.run_ids[0]}*"))):
        time.sleep(0.01)
    return recording.run_ids[0]


def recording_with_others(tell, url, rounds, barrier, text="Hello"):
    # So that every write is made by the process that is asked for it, however busy the machine is.
    writer.PATIENCE = outages.PATIENCE = 120
    barrier.wait()
    store = Store(url)
    for _ in range(rounds):
        tell(("run", good := _ask(store, text)))
        store.add_reward(good, 1)
        tell(("reward", good))
        tell(("run", bad := _ask(store, text)))
        store.add_preference(good, bad)
        tell(("preference", good))
    tell(("lost", store.writer.lost))


def stuck(tell, url):
    tell(_start_a_run_that_never_ends(Store(url)))
    threading.Event().wait()


def forking_workers(tell, url):
    """As a server does that loads its app once. The parent has a connection, and a run that is going."""
    store = Store(url)
    tell(_ask(store, "parent"))
    _start_a_run_that_never_ends(store)
    workers = []
    for _ in range(2):
        if not (worker := os.fork()):
            for _ in range(5):
                tell(_ask(store, "worker"))
            os._exit(0)
        workers.append(worker)
    for worker in workers:
        os.waitpid(worker, 0)
    tell(_ask(store, "parent"))
    assert not list(store.runs(status="abandoned"))


def forking_in_a_write(tell, url):
    """The worker records until it exits, while its parent has a run going and was in a write at the fork."""
    store, writing = Store(url), threading.Event()

    def write():
        with store.database.transaction(write=True):
            writing.set()
            time.sleep(0.2)

    def work():
        going._recorder.end_in_progress()
        record(store, redact=lambda text: (time.sleep(0.02), text)[1]).start()
        APP.invoke({"messages": ["worker"]})

    going = record(store)
    going.handler.on_chain_start({}, {"input": "parent"}, run_id=uuid4())
    threading.Thread(target=write).start()
    writing.wait()
    multiprocessing.current_process().daemon = False
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    tell(len(store.writer.spool.waiting()))
    die()


def on_a_full_disk(tell, url, most_bytes):
    """No file can grow past `most_bytes`, so neither the database nor the spool can take a long run."""
    store = Store(url)
    tell(_ask(store, "before"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    tell(_ask(store, "fits in the spool"))
    _ask(store, "long " * most_bytes)
    tell(bool(store.writer.at_risk))
    die()


def opening(tell, url, fuse):
    writer._BATCH = 5
    fuse.light()
    list(Store(url).runs())
    die()


def importing_logs(tell, url, path, fuse):
    importing._BATCH_RECORDS = 20
    fuse.light()
    import_logs(path, store=url, progress=False)
    die()


def training(tell, url, model, fuse=None):
    class Tell(Hooks):
        def on_checkpoint(self, step, path):
            tell(("checkpoint", step))

        def on_train_start(self, training):
            tell(("training", training.id))
            if not fuse:
                threading.Event().wait()

    if fuse:
        fuse.light()
    settings = {"store": url, "hooks": [Tell()], **TRAINING}
    try:
        version = train("magrpo", toy_team(model), resume=True, **settings)
    except InputError as error:
        assert "no unfinished" in str(error)
        version = train("magrpo", toy_team(model), **settings)
    tell(("version", version.name))
