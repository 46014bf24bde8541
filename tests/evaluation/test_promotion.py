import asyncio
import json
import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, TypedDict

import pytest
import torch
import yaml
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from mapl_flow import (
    Agent,
    InputError,
    MaplFlowError,
    Store,
    Team,
    evaluate,
    export_version,
    load_team,
    promote,
    record,
    rollback,
    train,
)
from mapl_flow.store.releases import Promotion
from toy_task import TASKS, toy_team


@pytest.fixture
def trained(model, store):
    """team.yaml, with v1 and its child v2, whose greedy answers differ from each other's and the base's."""
    agents = {"low": {}, "up": {}}
    settings = {"model": model, "max_tokens": 6, "temperature": 0}
    Path("team.yaml").write_text(
        yaml.dump({"name": "toy", "structure": "parallel", "agents": agents, **settings})
    )
    for start in ("base", "v1"):
        train(
            "magrpo", toy_team(model), tasks=TASKS[:2], steps=1, learning_rate=0.05, start=start, store=store
        )
    return load_team("team.yaml", version="base")


def by_version(**values):
    def reward(task, run):
        return values[run.version]

    return reward


def answers(team, store):
    return {name: team.with_version(name, store).invoke("one")["output"] for name in ("base", "v1", "v2")}


def test_a_running_app_takes_up_promotions_and_rollbacks_between_runs(trained, store, cli):
    expected, app = answers(trained, store), load_team("team.yaml")
    assert len(set(expected.values())) == 3
    commands = [
        ("promote", "v1"),
        ("promote", "latest"),
        ("rollback",),
        ("promote", "v2"),
        ("rollback",),
        ("rollback",),
    ]
    for command, live in zip(commands, ["v1", "v2", "v1", "v2", "v1", "base"], strict=True):
        assert cli(*command, "--json").json["version"] == live
        with record(store) as recording:
            assert app.invoke("one")["output"] == asyncio.run(app.ainvoke("one"))["output"] == expected[live]
        assert [store.run(run).version for run in recording.run_ids] == [live, live]
    nothing = cli("rollback")
    assert nothing.code == 2 and "no promotion to undo" in nothing.err


def test_run_and_train_use_the_live_version_and_a_named_one_stays(trained, store, cli):
    pinned = load_team("team.yaml", version="v2")
    promote("toy", "v1")
    assert cli("run", "team.yaml", "--input", "one", "--json").json["version"] == "v1"
    assert cli("train", "sft", "team.yaml", "--select", "all", "--steps", 1, "--json").json["parent"] == "v1"
    assert pinned.for_run().version.name == "v2"


class Said(TypedDict):
    said: Annotated[list[str], operator.add]


def two_steps(model, between, **compiled):
    low, up = (Agent(name, model, max_tokens=6, temperature=0) for name in ("low", "up"))
    graph = StateGraph(Said).add_sequence(
        [
            ("first", lambda state: {"said": [low.invoke("one").text]}),
            ("wait", lambda state: between() and {}),
            ("second", lambda state: {"said": [up.invoke("one").text]}),
        ]
    )
    graph = graph.add_edge(START, "first").compile(**compiled)
    return Team(
        graph, name="toy", agents=[low, up], input=lambda task: {}, output=lambda state: str(state["said"])
    )


def test_runs_in_flight_keep_their_version_when_another_is_promoted(trained, model, store):
    halfway, promoted = threading.Barrier(5), threading.Event()
    waits = lambda: promoted.is_set() or (halfway.wait(30), promoted.wait(30))  # noqa: E731
    app = two_steps(model, waits).with_version("live", store)
    promote("toy", "v1")
    with record(store) as recording, ThreadPoolExecutor(4) as pool:
        config = {"callbacks": [recording.handler]}
        early = [pool.submit(app.invoke, {"said": []}, config) for _ in range(4)]
        halfway.wait(30)
        promote("toy", "v2")
        promoted.set()
        late = app.invoke({"said": []})
    runs = [store.run(run) for run in recording.run_ids]
    assert [(run.version, [call.version for call in run.calls]) for run in runs] == [
        *[("v1", ["v1", "v1"])] * 4,
        ("v2", ["v2", "v2"]),
    ]
    assert all(one.result() == app.with_version("v1").invoke({"said": []}) != late for one in early)


@pytest.mark.parametrize("call", [Team.invoke, lambda *given: asyncio.run(Team.ainvoke(*given))])
def test_a_run_that_is_resumed_after_a_promotion_keeps_its_version(trained, model, store, call):
    app = two_steps(model, lambda: interrupt("?"), checkpointer=InMemorySaver()).with_version("live", store)
    config = {"configurable": {"thread_id": "t"}}
    promote("toy", "v1")
    with record(store):
        call(app, {"said": []}, config)
        promote("toy", "v2")
        call(app, Command(resume="yes"), config)
        call(app, {"said": []}, config)
    resumed, next_turn = store.runs(origin="live")
    assert (resumed.status, resumed.version, [call.version for call in resumed.calls]) == (
        "ok",
        "v1",
        ["v1"] * 2,
    )
    assert next_turn.version == "v2"


def test_a_version_that_evaluated_worse_than_the_live_one_needs_force(trained, store, cli):
    reward = by_version(base=0.2, v1=0.9, v2=0.5)
    for version in ("v1", "v2"):
        evaluate(trained, ["a", "b"], reward=reward, version=version, against="base")
    assert "scored +0.700" in cli("promote", "v1").err
    refused = cli("promote", "v2")
    assert refused.code == 1 and "Against v1, v2 scored -0.400" in refused.err and "--force" in refused.err
    assert store.version("toy", "live").name == "v1"
    assert cli("promote", "v2", "--force").code == 0
    assert "promoted by force" in cli("versions", "show", "live").out


def test_each_tasks_newest_score_decides_so_a_quick_look_does_not_undo_a_large_evaluation(
    trained, store, caplog
):
    scores = SimpleQueue()

    def reward(task, run):
        """A change to a variable or a file of its own would make it another reward."""
        return 1 if run.version == "base" else scores.get_nowait()

    for value in (0, 0, 0, 2, 2):
        scores.put(value)
    evaluate(trained, ["a", "b", "c"], reward=reward, version="v1", against="base")
    evaluate(trained, ["a"], reward=reward, version="v1")
    with pytest.raises(MaplFlowError, match=r"-0\.333 .* on 3 tasks"):
        promote(trained, "v1")
    evaluate(trained, ["b"], reward=reward, version="v1")
    assert promote(trained, "v1") == "v1"
    assert promote(trained, "v2") == "v2" and "have not been evaluated on the same tasks" in caplog.text


def test_a_promotion_that_was_decided_against_another_version_changes_nothing(store):
    store.releases.add(Promotion("toy", "v1", "promote"), replacing="base")
    with pytest.raises(MaplFlowError, match="v1 has just taken the place of base"):
        store.releases.add(Promotion("toy", "v2", "promote"), replacing="base")
    assert store.releases.live("toy") == "v1"


def test_an_app_stays_at_its_version_if_the_new_one_cannot_be_loaded(trained, store, caplog):
    promote("toy", "v1")
    app = load_team("team.yaml")
    promote("toy", "v2")
    folder = store.version("toy", "v2").artifacts["low"].path
    folder.rename(folder.with_name("gone"))
    with record(store) as recording:
        app.invoke("one")
    assert store.run(recording.run_ids[0]).version == "v1" and "stays at v1" in caplog.text
    assert rollback("toy") == "v1"
    with pytest.raises(InputError, match="weights of version v2 are not at"):
        promote("toy", "v2")


def test_a_team_answers_while_its_store_is_down_and_makes_none_by_asking(provider, caplog):
    Path("team.yaml").write_text(f"model: openai/m\napi_base: {provider.url}\nagents:\n  a:\n")
    assert load_team("team.yaml").invoke("hi")["output"] == "echo: hi"
    assert not Path(".mapl-flow").exists()
    down = Store("down.db")
    down.teams()
    app = load_team("team.yaml", store=down)
    with down.database.transaction(write=True) as connection:
        connection.exec_driver_sql("DROP TABLE promotions")
    assert [app.invoke("hi")["output"] for _ in range(2)] == ["echo: hi"] * 2
    assert caplog.text.count("stays at base") == 1


def test_versions_are_listed_with_their_lineage_and_scores(trained, store, cli):
    evaluate(trained, ["a", "b"], reward=by_version(v2=0.5), version="v2")
    promote("toy", "v2")
    base, first, second = cli("versions", "list", "--json").lines
    assert [one["live"] for one in (base, first, second)] == [False, False, True]
    assert second["lineage"] == ["v2", "v1", "base"] and second["evaluation"]["mean"] == 0.5
    assert cli("versions", "list").out.splitlines()[-1].split()[:5] == ["toy", "v2", "live", "v1", "magrpo"]
    assert "toy v2 (live), from v1, from base" in cli("versions", "show", "v2").out


@pytest.mark.parametrize("merged", [False, True])
def test_an_exported_version_answers_alike_without_mapl_flow(trained, model, store, merged):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    evaluate(trained, ["a", "b"], reward=by_version(v2=0.5), version="v2")
    with record(store) as recording:
        trained.with_version("v2").invoke("one")
    call = store.run(recording.run_ids[0]).calls[0]
    folder = export_version(store.version("toy", "v2"), "out", merged=merged, agents=[call.agent])[call.agent]
    loaded = (AutoModelForCausalLM if merged else AutoPeftModelForCausalLM).from_pretrained(folder)
    tokens = loaded.generate(input_ids=torch.tensor([call.prompt_ids]), max_new_tokens=6, do_sample=False)
    assert tuple(tokens[0, len(call.prompt_ids) :].tolist()) == call.completion_ids
    assert (folder / "adapter_config.json").exists() != merged
    card = (folder / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == ("transformers" if merged else "peft")
    assert "| v2 | v1 | magrpo | 1 |" in card and "| 2 | 0 | 0.500 |" in card
    assert json.loads(card.split("```json")[1].split("```")[0])["max_tokens"] == 6
    with pytest.raises(InputError, match="there already"):
        export_version(store.version("toy", "v2"), "out")
