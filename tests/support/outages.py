"""A store that goes down, and an app that goes on."""

import time

import pytest
from langchain_core.language_models import FakeListChatModel

import apps
from mapl_flow import record

LLM = FakeListChatModel(responses=["An answer."])
APP = apps.chain(("reply", lambda state: {"output": LLM.invoke(state["input"]).text}))
only_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ask(store, text, **settings):
    with record(store, **settings) as recording:
        assert APP.invoke({"input": text})["output"] == "An answer."
    return recording.run_ids[0]


def stop_thread(writer):
    """A writer whose store stays down would try again, and log, for as long as the process lives."""

    def give_up():
        writer._own, writer.outage = {}, None
        return False

    if thread := writer._thread:
        # The thread calls it itself, so no attempt that is under way can begin the outage anew.
        writer._look_around = give_up
        writer._hurry.set()
        thread.join()
        del writer._look_around


def spool_text(store):
    return "".join(file.read_text() for file in store.writer.spool.folder.rglob("*") if file.is_file())
