"""A version on a share of the traffic: who gets it, what the verdict counts, and how it ends."""

import asyncio
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.types import Command, interrupt

from apps import chain
from mapl_flow import (
    Agent,
    AutoPromote,
    InputError,
    MaplFlowError,
    Store,
    Task,
    Team,
    evaluate,
    new_version,
    promote,
    record,
    rollback,
)
from mapl_flow.core.records import Feedback, Run, new_id
from mapl_flow.evaluation.release_verdicts import ReleaseVerdict, Thread, newest_verdict
from mapl_flow.store.releases import Release
from mapl_flow.training.hooks import auto_promote
from provider import error
from serving import until

ASKED = {"input": "hi"}
THREADS = [f"t{number}" for number in range(30)]


def version_in(_):
    return {"output": get_config()["metadata"]["mapl_flow_version"]}


def team_in(store, node=version_in, **options):
    graph = chain(("writer", node)).copy({"checkpointer": options.pop("checkpointer", None)})
    return Team(
        graph,
        name="app",
        agents=[Agent("writer", "openai/test-model", api_key="none")],
        store=store,
        **options,
    )


def with_versions(store, **options):
    team = team_in(store, **options)
    for text in ("Be brief.", "Be kind."):
        new_version(team, {"writer": {"instructions": text}})
    return team


def on(thread):
    return {"configurable": {"thread_id": thread}}


def getting(version, team):
    return {thread for thread in THREADS if team.invoke(ASKED, on(thread))["output"] == version}


def log(store, version, count, rating=None, *, thread=None, share=None, **fields):
    """Runs as the release assigns them."""
    release = store.releases.traffic("app").release
    run = Run(
        "", "app", Task("hi"), version, thread=thread, tags=(release.tag(version, share or release.share),)
    )
    run = replace(run, feedback=() if rating is None else (Feedback(rating),), **fields)
    runs = [replace(run, id=new_id()) for _ in range(count)]
    for one in runs:
        store.writer.offer(one)
    return [one.id for one in runs]


@contextmanager
def outage(store):
    with store.database.transaction(write=True) as connection:
        connection.exec_driver_sql("ALTER TABLE promotions RENAME TO gone")
    yield
    with store.database.transaction(write=True) as connection:
        connection.exec_driver_sql("ALTER TABLE gone RENAME TO promotions")


def test_a_thread_keeps_its_side_in_every_app_as_the_share_grows_and_while_the_store_is_down(store):
    team = with_versions(store)
    assert promote(team, "v1", share=0.2) == "v1" and store.releases.live("app") == "base"
    release = store.releases.traffic("app").release
    assert 1900 < sum(release.version_for(str(n)) == "v1" for n in range(10_000)) < 2100
    few = getting("v1", team)
    assert few and few == {thread for thread in THREADS if release.version_for(thread) == "v1"}
    bound = team_in(Store()).graph.with_config(on(min(few)))
    assert {asyncio.run(bound.ainvoke(ASKED))["output"] for _ in range(4)} == {"v1"}
    promote(team, "v1", share=0.6)
    more = getting("v1", team)
    assert few < more < set(THREADS)
    shutil.rmtree(store.trainings.team_folder("app"), ignore_errors=True)
    with outage(store):
        assert getting("v1", team) == getting("v1", team_in(Store())) == more
    assert rollback(team) == "base" and not getting("v1", team_in(store))


def test_a_run_with_no_thread_is_drawn_once_and_only_assigned_runs_count(either_store):
    team = with_versions(either_store)
    promote(team, "v1", share=0.5)
    outer = chain(
        ("twice", lambda _: {"output": team.invoke(ASKED)["output"] + team.invoke(ASKED)["output"]})
    )
    with record(either_store):
        alone = Counter(team.invoke(ASKED)["output"] for _ in range(18))
        within = Counter(outer.invoke(ASKED)["output"] for _ in range(18))
        team.with_version("v1", either_store).invoke(ASKED)
    assert set(alone) == {"base", "v1"} and set(within) == {"basebase", "v1v1"}
    sides = newest_verdict(either_store, "app").sides
    assert {one.version: one.threads for one in sides} == {v: alone[v] + within[v * 2] for v in alone}


def test_a_job_gets_the_live_version_also_from_a_team_within_its_graph(store):
    team = with_versions(store, reward=lambda task, run: 1.0)
    promote(team, "v1", share=0.99)
    outer = Team(chain(("inner", team.graph)), name="outer", reward=team.reward)
    for one in (team, outer):
        runs = evaluate(one, [Task("a"), Task("b")], store=store).runs
        assert {(run.output, run.tags) for run in runs} == {("base", ())}


def test_an_interrupted_run_keeps_its_side_and_counts_once(store):
    def node(state):
        return interrupt("Go on?") and version_in(state)

    team = with_versions(store, node=node, checkpointer=InMemorySaver())
    promote(team, "v1", share=0.999)
    with record(store):
        team.invoke(ASKED, on("t"))
        promote(team, "v1", share=0.001)
        assert team.invoke(Command(resume=True), on("t"))["output"] == "v1"
    new, old = newest_verdict(store, "app").sides
    assert (new.threads, new.runs, new.failed, old.threads) == (1, 1, 0, 0)


def test_a_release_ends_by_promotion_rollback_or_another_version(store, cli):
    team = with_versions(store)
    for share in (0, 10, -0.1, True, "0.1", float("nan")):
        with pytest.raises(InputError, match="A share"):
            promote(team, "v1", share=share)
    with pytest.raises(InputError, match="base is live"):
        promote(team, "base", share=0.1)
    said = cli("promote", "v1", "--share", 0.1, "--json").json
    assert said == {"team": "app", "version": "v1", "previous": "base", "share": 0.1}
    assert "only one version can have a share" in cli("promote", "v2", "--share", 0.1).err
    assert "ends the release of v1" in cli("promote", "v2").err
    promote(team, "v1", share=0.1)
    assert "v1 has no share any more. v2 gets all" in cli("rollback").out
    promote(team, "v1", share=0.1)
    promote(team, "v1")
    assert [one.ending for one in store.releases.shares("app")] == ["replaced", "rolled back", "promoted"]
    assert len({one.id for one in store.releases.shares("app")}) == 3
    assert (rollback(team), rollback(team)) == ("v2", "base")


def test_the_thread_is_the_unit_and_its_latest_ratings_count_under_its_first_share(either_store, cli, url):
    store = either_store
    promote(with_versions(store), "v1", share=0.1)
    log(store, "base", 9, 5, thread="long")
    (changed,) = log(store, "base", 1, 5, thread="short")
    log(store, "base", 4)
    log(store, "v1", 2, 4)
    store.add_reward(changed, 1)
    store.add_reward(changed, 0.3, source="judge")
    store.add_reward(changed, 5, source="function")
    promote("app", "v1", share=0.5, store=store)
    log(
        store,
        "v1",
        3,
        1,
        thread="long",
        started_at=store.releases.shares("app")[0].created_at.replace(year=2999),
    )
    base, new, other = cli("versions", "list", "--json", "--store", url).lines
    assert (base["share"], new["share"], other["share"], other["release"]) == (0.5, 0.5, 0, None)
    keys = ("threads", "runs", "rated", "mean")
    sides = {name: tuple(map(side.get, keys)) for name, side in new["release"]["sides"].items()}
    assert sides == {"v1": (2, 2, 2, 4), "base": (6, 14, 2, 3)}
    assert new["release"]["difference"] == pytest.approx(1) and new["release"]["ci95"] == [-5, 5]
    assert (
        "v1 is rated +1.000 (-5.000 to +5.000), on 4 threads" in cli("versions", "list", "--store", url).out
    )


def test_a_failure_weighs_as_one_thread_of_all_however_few_are_rated():
    release = Release("0", "app", "v1", "base", [0.5], 0.025)
    new, old = release.tags
    threads = [*[Thread(new, [1])] * 8, *[Thread(new, failed=1)] * 20, *[Thread(old, [1])] * 10]
    verdict = ReleaseVerdict(release, {new: 100, old: 100}, {}, threads)
    assert [side.mean for side in verdict.sides] == pytest.approx([0.8, 1])
    assert verdict.difference == pytest.approx(-0.2) and verdict.outcome == "fails more"


@pytest.mark.parametrize(
    ("status", "outcome"), [(503, "undecided"), (400, "fails more"), (404, "fails more")]
)
def test_a_providers_outage_is_no_failure_but_a_refused_request_is(store, provider, status, outcome):
    model = ChatOpenAI(model="m", base_url=provider.url, api_key="none", max_retries=0)
    provider.answer = lambda request: error(status) if "Be brief." in str(request) else "fine"
    team = Team(chain(("writer", lambda state: {"output": model.invoke("hi").text})), name="app")
    with record(store):
        team.invoke(ASKED)
        promote(team, new_version(team, {"writer": {"instructions": "Be brief."}}), share=0.3)
        team.batch([ASKED] * len(THREADS), list(map(on, THREADS)), return_exceptions=True)
    verdict = newest_verdict(store, "app")
    new, old = verdict.sides
    assert (new.outages if status == 503 else new.failed) == new.threads == 30 - old.threads
    assert (verdict.outcome, old.failed, old.outages) == (outcome, 0, 0)


@pytest.mark.parametrize(("thumbs", "source", "outcome"), [(1, "judge", "worse"), (20, "person", "better")])
def test_a_judges_worse_stands_until_people_decide(store, thumbs, source, outcome):
    promote(with_versions(store), "v1", share=0.5)
    for version, score in (("v1", 0), ("base", 1)):
        for run in log(store, version, 20):
            store.add_reward(run, score, source="judge")
        log(store, version, thumbs, 1 - score)
    verdict = newest_verdict(store, "app")
    assert (verdict.source, verdict.outcome) == (source, outcome)


def test_a_version_that_did_worse_on_its_share_is_refused_more_traffic(store):
    team = with_versions(store)
    promote(team, "v1", share=0.5)
    log(store, "v1", 20, -1)
    log(store, "base", 20, 1)
    promote(team, "v1", share=0.2)
    for share in (0.3, None, 0.1):
        with pytest.raises(MaplFlowError, match=r"v1 did worse on its share.*rated -2.000"):
            promote(team, "v1", share=share)
        if share is None:
            rollback(team)
    assert promote(team, "v1", force=True) == "v1"


@pytest.mark.parametrize(
    ("ratings", "settings", "ending"),
    [
        ((1, 0), {}, "promoted"),
        ((0, 1), {}, "rolled back"),
        ((1, 1), {}, None),
        ((1, 0), {"promote": False}, None),
        ((1, 1), {"max_feedback": 40}, "rolled back"),
    ],
)
def test_the_hook_acts_once_and_only_on_a_sure_verdict(store, ratings, settings, ending):
    promote(with_versions(store), "v2")
    promote("app", "v1", share=0.5)
    log(store, "v1", 20, ratings[0])
    log(store, "v2", 20, ratings[1])
    store.writer.flush()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: AutoPromote(**settings).decide(Store(), "app"), range(3)))
    assert [one.ending for one in store.releases.shares("app")] == [ending]
    assert [one.version for one in store.releases.history("app")] == ["v2", *["v1"] * (ending == "promoted")]


def test_the_hook_rolls_back_a_version_that_fails_with_no_feedback_at_all(store, monkeypatch):
    def node(state):
        return {"output": {"base": "fine"}[version_in(state)["output"]]}

    monkeypatch.setattr(auto_promote, "_MOST_REST", 0.01)
    monkeypatch.setattr(auto_promote, "_IDLE_SECONDS", 0.05)
    team = with_versions(store, node=node, hooks=[AutoPromote()])
    promote(team, "v1", share=0.3)
    with record(store):
        team.batch([ASKED] * len(THREADS), list(map(on, THREADS)), return_exceptions=True)
    until(lambda: not store.releases.traffic("app").release)
    assert store.releases.live("app") == "base"


def test_an_equal_version_is_seldom_promoted_and_a_gain_is_found_in_a_simulation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from releases import Case, simulate

    equal = Counter(outcome for outcome, _ in simulate(Case("", (0.1,), 0.7), 200, 1000))
    assert equal["better"] < 10 and equal["worse"] < 10
    ended = simulate(Case("", (0.5,), 0.8), 20, 3000)
    assert {outcome for outcome, _ in ended} == {"better"} and sorted(n for _, n in ended)[10] < 1000
