"""Every kind of graph that a user may have written: recorded, and replayed."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress

import openai
import pytest

import apps
from apps import APPS, EFFECTS, PASS_ON, THREAD, brain, chat, speaker
from mapl_flow import record, replay

every_app = pytest.mark.parametrize("name", APPS)


async def _astream(graph, input):
    return [part async for part in graph.astream(input, THREAD, stream_mode="messages")]


WAYS = {
    "invoke": lambda graph, input: graph.invoke(input, THREAD),
    "astream": lambda graph, input: asyncio.run(_astream(graph, input)),
}


def recorded(name, store, provider, way="invoke"):
    provider.answer = brain()
    graph = APPS[name].build(chat(provider.url))
    with record(store) as recording, suppress(openai.BadRequestError):
        for input in APPS[name].inputs:
            WAYS[way](graph, input)
    provider.requests.clear()
    EFFECTS.clear()
    return graph, store.run(recording.run_ids[-1])


def shape(run):
    addresses = {call.id: call.address for call in run.calls}
    assert len(set(addresses.values())) == len(run.calls)
    return {call.address: (call.agent, sorted(map(addresses.get, call.parents))) for call in run.calls}


@every_app
@pytest.mark.parametrize("way", WAYS)
def test_calls_get_their_agent_address_and_parents_and_replay_for_nothing(name, way, store, provider):
    if (name, way) == ("functional", "astream"):
        way = "invoke"
    graph, run = recorded(name, store, provider, way)
    assert shape(run) == APPS[name].calls
    assert (run.status, run.input in ("Where is order 7?", "turn 4")) == (
        "failed" if name == "failing" else "ok",
        True,
    )

    again = replay(graph, run, safe_tools=PASS_ON)
    assert (provider.requests, EFFECTS, again.drift) == ([], [], ())
    assert (again.status, again.error, again.output, again.outputs) == (
        run.status,
        run.error,
        run.output,
        run.outputs,
    )
    assert shape(again) == shape(run)
    assert {c.address: (c.status, c.output) for c in again.calls} == {
        c.address: (c.status, c.output) for c in run.calls
    }
    assert (again.origin, again.source, again.task) == ("counterfactual", run.id, run.task)
    assert store.run(again.id) == again


@every_app
def test_a_changed_answer_calls_exactly_what_depends_on_it(name, store, provider):
    graph, run = recorded(name, store, provider)
    again = replay(graph, run, replace={APPS[name].agent: '{"reason": "changed"}'}, safe_tools=PASS_ON)
    assert [speaker(request) for request in provider.requests] == APPS[name].dependents
    assert (EFFECTS, again.drift, again.status) == ([], (), run.status)
    assert "changed" in json.dumps(provider.requests[0] if provider.requests else again.output)


def test_a_new_process_replays_every_kind_for_nothing(store, provider):
    runs = {name: recorded(name, store, provider)[1] for name in APPS}
    arguments = [provider.url, *(f"{name} {run.id}" for name, run in runs.items())]
    done = subprocess.run([sys.executable, apps.__file__, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[], {name: [run.status, run.output, []] for name, run in runs.items()}]
    assert provider.requests == []
