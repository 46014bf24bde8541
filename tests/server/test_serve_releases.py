"""A release to a share of traffic, in `serve` and on the pages."""

from dataclasses import replace
from itertools import count

import pytest

from apps import chain
from browsing import Reader
from mapl_flow import Run, Task, delete_runs, new_version, promote, record
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.evaluation.release_verdicts import newest_verdict
from mapl_graphs import single
from serving import http, serving


@pytest.fixture
def team(provider, store):
    provider.answer = lambda request: "v1" if "Be brief." in str(request["messages"]) else "base"
    team = single([provider.agent("writer")], name="app").with_version("live", store)
    new_version(team, {"writer": {"instructions": "Be brief."}})
    return team


def test_a_conversation_and_a_joined_run_each_stay_on_their_side(team, store):
    promote(team, "v1", share=0.5)
    release = store.releases.traffic("app").release
    threads = {release.version_for(str(number)): str(number) for number in range(20)}
    with serving(store, team) as url:

        def ask(model, **headers):
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
            headers = {f"X-Mapl-Flow-{name}": value for name, value in headers.items()}
            reply = http.post(f"{url}/v1/chat/completions", json=body, headers=headers).json()
            assert reply["choices"][0]["message"]["content"] == reply["system_fingerprint"]
            return reply["system_fingerprint"]

        for version, thread in threads.items():
            assert {ask(model, Thread=thread) for model in ("app", "app/writer")} == {version}
        assert ask("app@v1", Tags=release.tag("v1", 0.5)) == "v1"
        began = ask("app/writer", Run="joined")
        promote(team, "v1", share=0.001 if began == "v1" else 0.999)
        assert ask("app/writer", Run="joined") == began
    sides = {side.version: (side.threads, side.runs) for side in newest_verdict(store, "app").sides}
    assert sides == {version: (2, 3) if version == began else (1, 2) for version in threads}


@pytest.mark.parametrize("headers", [{}, {"X-Mapl-Flow-Thread": "chat"}, {"X-Mapl-Flow-Run": "ticket"}])
def test_a_response_is_in_the_thread_of_the_one_before_and_on_its_side(team, store, monkeypatch, headers):
    drawn = count()
    monkeypatch.setattr("secrets.token_hex", lambda size: f"{next(drawn):0{2 * size}x}")
    promote(team, "v1", share=0.5)
    with serving(store, team) as url:
        body = {"model": "app", "input": "Hi"}
        for turn in range(8):
            reply = http.post(f"{url}/v1/responses", json=body, headers={} if turn else headers).json()
            body["previous_response_id"] = reply["id"]
    first, *later = store.runs()
    assert {(run.version, run.thread) for run in later} == {(first.version, first.thread or first.id)}
    sides = sorted((side.threads, side.runs) for side in newest_verdict(store, "app").sides)
    assert sides == [(0, 0), (1, 8)]
    assert len(delete_runs(first, store=store, dry_run=True).later_turns) == 7
    assert len(delete_runs(thread=later[0].thread, store=store).runs) == 8


def test_an_agent_in_a_graph_that_is_no_team_goes_by_that_graphs_thread(team, store):
    promote(team, "v1", share=0.5)
    release, writer = store.releases.traffic("app").release, team.agents["writer"]
    graph = chain(("ask", lambda state: {"output": writer.invoke("Hi").text}))
    with record(store):
        for version, thread in {release.version_for(str(number)): number for number in range(20)}.items():
            assert graph.invoke({"input": "Hi"}, {"configurable": {"thread_id": thread}})["output"] == version
    assert [side.threads for side in newest_verdict(store, "app").sides] == [1, 1]


def test_a_release_is_begun_read_and_ended_on_the_pages(team, store):
    with serving(store, team) as url:
        reader, loaded = Reader(url), {"team": "app", "live": "base"}
        assert reader.post("/ui/versions/v1/promote", **loaded, percent="200").status == 400
        page = reader.post("/ui/versions/v1/promote", **loaded, percent="10")
        assert "v1 has 10% of the threads beside base" in page.text
        release = store.releases.traffic("app").release
        for version, rating in [("v1", 0)] * 15 + [("base", 1)] * 100:
            run = Run(new_id(), "app", Task("Hi"), version, tags=(release.tag(version, 0.1),))
            store.writer.offer(replace(run, feedback=(Feedback(rating),)))
        for path in ("/ui/versions", "/ui/versions/v1"):
            assert "Worse. Against base, v1 is rated -1.000" in reader.get(path, team="app").text
        refused = reader.post("/ui/versions/v1/promote", **page.hidden, percent="50")
        assert (refused.status, refused.hidden["percent"]) == (409, "50")
        assert reader.post("/ui/rollback", **loaded).status == 409
        assert "and was rolled back" in reader.post("/ui/rollback", **page.hidden).text
        assert reader.post("/ui/rollback", **page.hidden).status == 409
