"""Blame's findings on the pages and in `runs`."""

import json
from dataclasses import replace

import pytest

from apps import ask, chain, chat, speaker
from browsing import Reader
from judges import answers_in, prompt_of, reworded, to_reword, verdict
from mapl_flow import Call, blame, delete_runs, record
from mapl_flow.core.records import Finding, new_id
from mapl_flow.server.pages import blame as blame_page
from mapl_flow.store import search
from mapl_flow.store.findings import newest_examined
from mapl_flow.store.labels import pools
from serving import http, serving
from stores import add


def answers(request):
    """The extractor is one off for every third order, unless the expert plays it."""
    if to_reword(request):
        return reworded(request)
    if shown := answers_in(request):
        return verdict(request, "AB"[int(shown[1].split()[-1]) % 3 == 0])
    order = int(prompt_of(request).split()[-1])
    if speaker(request) == "extractor":
        return f"Order {order + (order % 3 == 0 and request['model'] != 'expert')}"
    return f"Refunded {order}"


@pytest.fixture
def address(store):
    with serving(store) as url:
        yield url


@pytest.fixture
def reader(address):
    return Reader(address)


@pytest.fixture
def examine(store, provider):
    def runs_of(orders, **options):
        provider.answer, llm = answers, chat(provider.url)
        graph = chain(
            ("extractor", lambda state: {"notes": [ask(llm, "extractor", state["input"]).text]}),
            ("writer", lambda state: {"output": ask(llm, "writer", state["notes"][-1]).text}),
        )
        with record(store, tags=["prod"]) as recording:
            for order in orders:
                graph.invoke({"input": f"refund {order}"})
        for run in recording.run_ids:
            store.add_reward(run, 0, comment=f"Wrong in {run}")
        blame(graph, recording.run_ids, expert=provider.agent("e", model="openai/expert"), **options)
        provider.requests.clear()
        return [store.run(run) for run in recording.run_ids]

    return runs_of


def same_order(task, run):
    return float(task.input.split()[-1] == run.output.split()[-1])


def found_in(store, agent, *, reward="right@aaaaaa", expert=None, said="4", repair="3", **fields):
    call = Call(new_id(), agent or "a", "a#0:0", output=said)
    run = add(store, new_id(), calls=(call,), **fields)
    about = {"agent": agent, "call": call.id, "gain": 1.0, "repair": repair} if agent else {}
    gains = {name: float(name == agent) for name in "ab"}
    store.set_blame(run.id, Finding(gains, reward, expert=expert, **about))
    return store.run(run.id)


def listed(page):
    return [link["href"].rpartition("/")[2] for link in page.with_class("row")]


def test_a_fault_is_shown_with_its_repair_and_blames_replays_stay_out_of_the_way(
    examine, reader, address, store, provider, cli, monkeypatch
):
    bad, unexplained = examine([3, 2], reward=same_order)
    team = reader.get("/ui/blame")
    assert "2 bad runs of version base, replayed with other answers from openai/expert" in team.text
    assert "extractor 1 run 50% 1% to 99%" in team.text and "writer none 0% 0% to 84%" in team.text
    assert listed(team) == [unexplained.id] and f"/ui/runs/{bad.id}" in team.links
    page, repair = reader.get(f"/ui/runs/{bad.id}"), f"/ui/runs/{bad.blame.replay}/changes"
    for shown in (team, page, reader.get(repair)):
        assert "<del>4</del>" in shown.source and "<ins>3</ins>" in shown.source
        assert "model-labelled" in shown.text
    marked = [one.get("href") or one.get("id") for one in page.with_class("at-fault")]
    assert marked == [None, f"#call-{bad.calls[0].id}", f"call-{bad.calls[0].id}"]
    assert [link for link in page.links if link.endswith("/changes")] == [repair]
    assert "Unexplained. Blame found no change" in reader.get(f"/ui/runs/{unexplained.id}").text
    assert not provider.requests

    shown = " ".join(cli("runs", "show", bad.id).out.split())
    assert f"extractor is at fault, in call {bad.calls[0].id[:8]}" in shown
    assert "model-labelled repair: Order 3" in shown
    assert "Blame: unexplained" in cli("runs", "show", unexplained.id).out

    def printed(*flags):
        return [json.loads(line)["id"] for line in cli("runs", "list", "--json", *flags).out.splitlines()]

    logged = [unexplained.id, bad.id]
    tried = list(store.runs(origin="counterfactual", newest_first=True, calls=False))
    ids, tag = [run.id for run in tried], tried[0].tags[-1]
    assert listed(reader.get("/ui/runs", origin="blame")) == listed(reader.get("/ui/runs", tag=tag)) == ids
    assert printed("--origin", "blame") == printed("--tag", tag) == ids
    assert printed() == [run["id"] for run in http.get(f"{address}/v1/runs").json()["data"]] == logged
    assert printed("--origin", "counterfactual") == []
    assert {run.id for run in next(pools(store, None)).runs} == {bad.id, bad.blame.replay}
    monkeypatch.setattr(search, "_FIRST_STRETCH", 2)
    monkeypatch.setattr(search, "MOST_SCANNED", 4)
    for filters in ({}, {"origin": "all"}, {"origin": "all", "tag": "prod"}):
        assert listed(reader.get("/ui/runs", **filters)) == logged

    delete_runs(bad.blame.replay, store=store)
    (retry,) = (link for link in reader.get(f"/ui/runs/{bad.id}").links if "repair=" in link)
    assert "Order 3</textarea>" in reader.get(retry).source and retry in reader.get("/ui/blame").links


def test_a_judges_findings_count_together_whatever_people_commented(examine, reader):
    examine([3, 6], samples=1)
    text = reader.get("/ui/blame").text
    assert "2 bad runs" in text and "scored by a judge" in text and "Other findings" not in text


def test_another_version_reward_expert_or_team_is_counted_apart(reader, store, monkeypatch):
    assert "mapl-flow blame TEAM" in reader.get("/ui/blame").text
    for other in ({"version": "v1"}, {"reward": "right@bbbbbb"}, {"expert": "big"}, {"team": "other"}):
        found_in(store, "b", **other)
    own = [found_in(store, agent).id for agent in ("a", "a", "a", None)]
    page = reader.get("/ui/blame")
    assert "a 3 runs 75% 19% to 99% 19% to 99% +0.75" in page.text and "b none 0%" in page.text
    others = [link for link in page.links if link.startswith("/ui/blame?")]
    assert ["b 1 run 100%" in reader.get(link).text for link in others] == [True] * 3
    assert "b 1 run 100%" in reader.get("/ui/blame", team="other").text
    assert "mapl-flow blame TEAM" in reader.get("/ui/blame", team="none").text
    assert reader.get("/ui/blame", basis="gone").status == 404

    monkeypatch.setattr(blame_page, "_SIZE", 2)
    first = reader.get(next(link for link in page.links if link.endswith("agent=a")))
    assert [listed(first), listed(reader.get(first.next))] == [[own[2], own[1]], [own[0]]]
    monkeypatch.setattr(blame_page, "MOST_FINDINGS", 2)
    text = reader.get("/ui/blame").text
    assert "newest 2 findings are counted" in text and "a 1 run 50%" in text


@pytest.mark.parametrize("since", ["edited", "taken back", "rated up"])
def test_a_stale_finding_is_marked_and_not_counted(examine, reader, store, cli, since):
    stale, current = examine([3, 6], reward=same_order if since == "edited" else None)
    assert "2 bad runs" in reader.get("/ui/blame").text
    if since == "edited":
        store.add_reward(stale.id, 1, source="function", name="same_order@bbbbbb")
    elif since == "taken back":
        store.take_back(stale.id, "reward")
    else:
        store.add_reward(stale.id, True)
    assert "1 bad run of" in reader.get("/ui/blame").text
    assert listed(reader.get("/ui/blame/runs", agent="extractor")) == [current.id]
    for run, is_stale in ((stale, True), (current, False)):
        for text in (reader.get(f"/ui/runs/{run.id}").text, cli("runs", "show", run.id).out):
            assert ("stale" in text, "at fault" in text) == (is_stale, not is_stale)
        shown = cli("runs", "show", run.id, "--json").json
        assert shown["blame"]["stale"] == is_stale
        assert shown["corrections"][0]["state"] == ("stale" if is_stale else "holds")


def test_a_change_late_in_a_long_answer_is_in_sight_and_a_missing_replay_is_not_linked(reader, store):
    run = found_in(store, "a", said="word " * 5000 + "<b>", repair="word " * 5000 + "<i>")
    store.set_blame(run.id, replace(run.blame, replay=new_id()))
    page = reader.get("/ui/blame")
    assert "&lt;<del>b</del>&gt;" in page.source and page.text.count("word") < 100
    assert "no longer stored" in page.text and not [link for link in page.links if "changes" in link]


def test_the_queries_work_on_either_database(either_store):
    run = found_in(either_store, "a", team="te\0am", tags=("blame:mine",))
    tried = add(either_store, origin="counterfactual", source=run.id, tags=("blame:1234",))
    (outline,) = newest_examined(either_store.database, "te\0am", 5)
    assert (outline.id, outline.blame.gains) == (run.id, run.blame.gains)
    for trials, wanted in ((True, tried), (False, run)):
        found = search.search_runs(either_store, search.Search(trials=trials), size=5)
        assert [one.id for one in found.runs] == [wanted.id]
    assert next(pools(either_store, None)).runs == []
