import asyncio
import math
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from html import unescape
from itertools import combinations
from pathlib import Path
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.tools import tool

from browsing import Reader, balancing, chromium
from mapl_flow import Call, Store, Task, delete_runs, load_team, promote, record, train
from mapl_flow.core.records import Contribution, Feedback, Finding, new_id, now
from mapl_flow.core.versions import Version
from mapl_flow.server.pages import label_desk
from mapl_flow.server.pages.call_graph import draw
from mapl_flow.server.pages.charts import BOTTOM, TOP, charts
from mapl_flow.server.pages.differences import compare_texts
from mapl_flow.store import search, tables
from mapl_flow.store.releases import Scores
from mapl_flow.store.trainings import TrainingRecord
from mapl_graphs import parallel, sequential, single
from provider import calls_to, error
from serving import serving
from stores import add
from toy_task import toy_team

SCRIPT = "\"'></textarea></title></svg><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in its thread, which would break `asyncio.run` in a test."""
    with ThreadPoolExecutor(1) as thread:
        opened = chromium()
        launched = thread.submit(opened.__enter__).result()

        def drive(steps, statuses=()):
            """The console may only tell of responses with these `statuses`."""

            def work():
                with launched.new_context(color_scheme="light") as context:
                    page, errors = context.new_page(), []
                    page.set_default_timeout(90_000)
                    page.on("console", lambda message: errors.append(message.text))
                    page.on("pageerror", lambda error: errors.append(str(error)))
                    steps(page)
                    assert [one for one in errors if not any(f"status of {s}" in one for s in statuses)] == []

            thread.submit(work).result()

        yield drive
        thread.submit(opened.__exit__, None, None, None).result()


@pytest.fixture
def reader(store):
    with serving(store) as address:
        yield Reader(address)


def live_run(team, store, text):
    with record(store) as recording:
        asyncio.run(team.ainvoke({"input": text}))
    return store.run(recording.run_ids[0])


def answered(store, task, output, reward=None, **fields):
    call = Call(new_id(), "writer", "writer#0:0", output=output, answered_by=fields.pop("answered_by", None))
    feedback = () if reward is None else (Feedback(reward, "function", "length"),)
    return add(store, task, output=output, calls=(call,), feedback=feedback, **fields)


def training(store, team="team", steps=(), parent="base"):
    started = TrainingRecord(new_id(), team, "magrpo", parent, {"steps": 3}, None, None)
    store.trainings.begin(started)
    for step, metrics in enumerate(steps, 1):
        store.trainings.add_step(started.id, step, metrics)
    return started


def finish(store, started):
    store.trainings.folder(started).mkdir(parents=True)
    unnamed = Version(started.team, "", "magrpo", 3, {}, {}, {}, started.id, started.parent)
    return store.trainings.finish(started, unnamed)


def press(page, key):
    page.locator("[data-settle]").first.wait_for(state="detached")
    with page.expect_navigation():
        page.keyboard.press(key)


def test_a_browser_opens_a_run_and_replays_it_with_an_edit(browser, provider, store):
    agents = [provider.agent("drafter", prompt="{input}"), provider.agent("editor", prompt="{drafter}")]
    team = sequential(agents, name="notes", reward=lambda task, run: float("Friday" in run.output))
    run = live_run(team, store, "We ship on Monday")

    def steps(page):
        page.goto(address)
        page.get_by_role("link", name=run.id[:8]).click()
        page.get_by_role("link", name="What if…").click()
        assert page.get_by_label("Answer").input_value() == "echo: We ship on Monday"
        page.get_by_label("Answer").fill("echo: We ship on Friday")
        page.get_by_role("button", name="Replay with this").click()
        page.wait_for_url("**/changes")
        assert set(page.locator("del").all_inner_texts()) == {"Monday"}
        assert set(page.locator("ins").all_inner_texts()) == {"Friday"}
        assert page.locator(".step .note").all_inner_texts() == ["edited", "changed"]
        assert page.locator(".reward strong").all_inner_texts() == ["0.00", "1.00"]

    with serving(store, team.with_version("live", store)) as address:
        browser(steps)
    (replay,) = store.runs(source=run.id)
    assert replay.output == "echo: echo: We ship on Friday"
    assert len(provider.requests) == 3


def test_pairs_that_are_labelled_by_key_in_a_browser_train_madpo(browser, model, store):
    def run_of(task, text):
        asked = ({"role": "user", "content": task},)
        calls = [Call(new_id(), a, f"{a}#0:0", messages=asked, output=text) for a in ("low", "up")]
        return add(store, task, team="toy", output=text, calls=tuple(calls))

    pairs = [(run_of(task, "good"), run_of(task, "bad")) for task in ("one", "two")]

    def steps(page):
        def key_for(text):
            return "ArrowLeft" if page.locator(".side > .text").first.inner_text() == text else "ArrowRight"

        page.goto(f"{address}/ui/label")
        page.get_by_label("Your name").press_sequentially("tester")
        press(page, "Enter")
        first = page.locator("main .card").all_inner_texts()
        press(page, key_for("bad"))
        assert len(store.preferences()) == 1
        press(page, "u")
        assert (page.locator("main .card").all_inner_texts(), store.preferences()) == (first, [])
        for _ in pairs:
            press(page, key_for("good"))
        assert page.get_by_text("No pair is waiting").is_visible()

    with serving(store) as address:
        browser(steps)
    labels = {(one.winner, one.loser, one.source, one.name) for one in store.preferences()}
    assert labels == {(good.id, bad.id, "person", "tester") for good, bad in pairs}
    version = train("madpo", toy_team(model, parallel, reward=None), store=store, steps=1)
    assert set(version.runs) == {run.id for pair in pairs for run in pair}


def test_a_script_tag_is_shown_as_text_on_every_page(browser, store):
    made = {"id": "1", "type": "function", "function": {"name": SCRIPT, "arguments": SCRIPT}}
    texts = dict.fromkeys(("output", "reasoning", "model"), SCRIPT)
    asked = {"messages": ({"role": SCRIPT, "content": SCRIPT},), "tools": (made,), "tool_calls": (made,)}

    def hostile(ending, **fields):
        calls = (Call(new_id(), SCRIPT, SCRIPT, **texts, **asked),)
        named = {"team": SCRIPT, "thread": SCRIPT, "tags": (SCRIPT,), "outputs": {SCRIPT: ending}}
        return add(
            store, Task(SCRIPT, {SCRIPT: SCRIPT}), output=SCRIPT + ending, calls=calls, **named, **fields
        )

    run = hostile("\0\ud800", feedback=(Feedback(1.0, name=SCRIPT),))
    replay = hostile("", source=run.id, origin="counterfactual", drift=(SCRIPT,))
    found = Finding({SCRIPT: 1.0}, SCRIPT, SCRIPT, run.calls[0].id, 1.0, f"{SCRIPT}!", replay.id, SCRIPT)
    store.set_blame(replay.id, Finding({}, "other", expert=SCRIPT))
    store.set_blame(run.id, found)
    started = training(store, SCRIPT, [{f"loss/{SCRIPT}": 1.0}])
    finish(store, started)
    for version in ("base", "v1"):
        hostile(version, origin="eval", version=version)
        store.releases.add_scores(Scores(SCRIPT, version, SCRIPT, None, {"a": 1.0, "b": 0.0}))
    paths = ["runs", f"runs/{run.id}", f"runs/{run.id}/calls/{run.calls[0].id}", f"runs/{run.id}/what-if"]
    paths += [f"runs/{replay.id}/changes", "label", "trainings", f"trainings/{started.id}", "blame", "team"]
    paths += [f"blame/runs?{urlencode({'agent': SCRIPT})}", "versions"]

    def steps(page):
        def check():
            assert "<script>" in page.locator("main").inner_text(), page.url
            assert page.evaluate("[window.ran, document.querySelector('main :is(script, img)')]") == [
                None,
                None,
            ]

        page.context.add_cookies([{"name": "mapl-flow-name", "value": "tester", "url": address}])
        for path in paths:
            page.goto(f"{address}/ui/{path}")
            check()
        with page.expect_navigation():
            page.get_by_role("link", name="v1", exact=True).click()
        check()

    with serving(store) as address:
        browser(steps)


def test_curves_grow_until_a_training_ends_and_the_theme_is_remembered(browser, store):
    started = training(store, steps=[{"loss/billing": 2.0}])

    def steps(page):
        page.clock.install()
        page.goto(f"{address}/ui/trainings/{started.id}")
        assert page.locator(".series circle").count() == 1
        store.trainings.add_step(started.id, 2, {"loss/billing": 1.0})
        finish(store, started)
        page.clock.run_for(2000)
        page.get_by_role("link", name="See v1").wait_for()
        assert (page.locator(".series circle").count(), page.locator("[data-poll]").count()) == (2, 0)

        colour = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(colour)
        page.get_by_label("Switch between light and dark").press("Enter")
        page.reload()
        assert page.evaluate(colour) != light

    with serving(store) as address:
        browser(steps)


def test_filters_search_and_paging_on_either_database(either_store, monkeypatch):
    store = either_store
    plain = [add(store, f"task {i}", tags=("common",)) for i in range(4)]
    odd = add(store, "100% Sure", team="other", version="v1", thread="t\0", tags=("rare",), origin="eval")
    failed = add(store, "a_b", status="failed", error="Timed out", feedback=(Feedback(None),))
    scored = add(store, "axb", output="c:\\dir", feedback=(Feedback(0.0, "function"),))
    liked = add(store, "liked", feedback=(Feedback(1.0),))
    replay = add(store, "liked", origin="counterfactual", source=liked.id)
    monkeypatch.setattr(search, "_RARE_TAG", 3)

    def ids(page):
        return [row["href"].rpartition("/")[2] for row in page.with_class("row")]

    with serving(store) as address:
        reader = Reader(address)
        for query, expected in [
            ({}, [*plain, odd, failed, scored, liked]),
            ({"q": "%"}, [odd]),
            ({"q": "a_b"}, [failed]),
            ({"q": "sURE"}, [odd]),
            ({"q": "timed"}, [failed]),
            ({"q": ":\\d"}, [scored]),
            ({"q": "\0", "version": "\0", "task": "\0"}, []),
            ({"team": "other", "version": "v1", "thread": "t\0"}, [odd]),
            ({"team": "team", "tag": "rare"}, []),
            ({"tag": "rare"}, [odd]),
            ({"tag": "common"}, plain),
            ({"status": "failed"}, [failed]),
            ({"origin": "counterfactual"}, [replay]),
            ({"rated": "yes"}, [scored, liked]),
            ({"rated": "person"}, [liked]),
            ({"rated": "no"}, [*plain, odd, failed]),
        ]:
            assert ids(reader.get("/ui/runs", **query)) == [run.id for run in reversed(expected)], query
        assert reader.get("/ui/runs", q=odd.id).path == f"/ui/runs/{odd.id}"
        assert search.team_names(store) == ["other", "team"]

        monkeypatch.setattr("mapl_flow.server.pages.run_list._SIZE", 3)
        monkeypatch.setattr(search, "_FIRST_STRETCH", 2)
        monkeypatch.setattr(search, "MOST_SCANNED", 4)
        pages = [reader.get("/ui/runs", q="task")]
        assert "Older ones may match" in pages[0].text
        while pages[-1].next:
            add(store, "task that came later")
            pages.append(reader.get(pages[-1].next))
        assert [one for page in pages for one in ids(page)] == [run.id for run in reversed(plain)]


def test_a_run_shows_credit_cost_and_its_thread_and_takes_feedback(reader, store):
    first = Call(new_id(), "drafter", "a#0", output="draft", input_tokens=1200, output_tokens=34, cost=0.25)
    parts = [{"type": "image_url", "image_url": {"url": "x.png"}}, {"type": "text", "text": "Look here"}]
    second = Call(
        new_id(), "editor", "b#0", parents=(first.id,), messages=({"role": "user", "content": parts},)
    )
    earlier, run = add(store, "earlier turn", thread="t"), add(store, calls=(first, second), thread="t")
    store.set_credits({run.id: [Contribution("drafter", -0.5, "leave-one-out", "empty", "r")]})
    page = reader.get(f"/ui/runs/{run.id[:8]}")
    labels = [node["aria-label"] for node in page.with_class("node")]
    assert labels == ["drafter, model call 1, credit -0.50", "editor, model call 2"]
    assert all(words in page.text for words in ("1,234", "$0.25", "[image_url] Look here"))
    assert f"/ui/runs/{earlier.id}" in page.links

    reader.post("/ui/label/name", name="tester")
    for thumb in ("up", "up", "down"):
        reader.post(f"/ui/runs/{run.id}/reward", thumb=thumb)
    reader.post(f"/ui/runs/{run.id}/correction", call=first.id, text="two\r\nlines")
    stored = store.run(run.id)
    assert [(given.value, given.name) for given in stored.feedback] == [(1.0, "tester"), (0.0, "tester")]
    assert [(one.call, one.text, one.name) for one in stored.corrections] == [
        (first.id, "two\nlines", "tester")
    ]


@pytest.mark.parametrize("widths", [[1], [1] * 200, [1, 198, 1], [3] * 8, [100, 100]])
def test_a_graph_fits_the_page_with_no_call_over_another(widths):
    calls, last = [], ()
    for width in widths:
        layer = [Call(new_id(), "agent", "", parents=last) for _ in range(width)]
        calls, last = calls + layer, tuple(call.id for call in layer)
    drawing = draw(calls)
    assert len(drawing.boxes) == len(calls) and drawing.width <= 1180 and drawing.height < 600
    assert len(drawing.lines) == sum(len(call.parents) for call in calls)
    grid = drawing.grid
    assert all(
        abs(a.x - b.x) > grid.width or abs(a.y - b.y) > grid.height for a, b in combinations(drawing.boxes, 2)
    )


@settings(max_examples=100, deadline=None)
@given(st.text("ab \n,é", max_size=30), st.text("ab \n,é", max_size=30))
def test_marking_changes_loses_no_text_and_leaves_the_same_words_on_both_sides(before, after):
    texts = compare_texts(before, after)
    assert ["".join(text for text, _ in side) for side in (texts.before, texts.after)] == [before, after]
    old, new = (
        "".join("".join(t for t, changed in side if not changed).split()) for side in vars(texts).values()
    )
    assert old == new


def test_a_chart_has_a_line_for_each_agent_and_leaves_out_what_is_not_finite():
    long = [(step, float(step)) for step in range(1, 5001)]
    curves = {
        "seconds": [(1, 0.0)],
        "loss/a": long,
        "loss/b": [(1, math.nan), (2, -3.0)],
        "x": [(1, math.inf)],
    }
    drawn = charts(curves | {"reward/exact": [(1, 0.5), (2, 0.5)]})
    lines = {chart.name: [line.agent for line in chart.lines] for chart in drawn}
    assert lines == {"loss": ["a", "b"], "seconds": [None], "reward/exact": [None]}
    assert len(drawn[0].lines[0].dots) <= 300 and drawn[0].lines[0].last == 5000
    assert all(TOP <= y <= BOTTOM for chart in drawn for line in chart.lines for _, y, _, _ in line.dots)


def test_what_if_draws_again_explains_a_blocked_tool_and_keeps_a_bad_edit(provider, store):
    refunded = []

    @tool
    def refund(order: int) -> str:
        """Pay an order back."""
        refunded.append(order)
        return "paid"

    provider.answer = lambda asked: (
        "done" if asked["messages"][-1]["role"] == "tool" else calls_to(("refund", {"order": 1}))
    )
    team = single([provider.agent("billing", tools=[refund])], name="desk")
    run, other = live_run(team, store, "Refund me"), answered(store, "x", "y")
    path, call = f"/ui/runs/{run.id}/what-if", run.calls[0].id
    with serving(store, team) as address:
        reader = Reader(address)
        edit = '[{"name": "refund", "arguments": {"order": 2}}]'
        blocked = reader.post(path, call=call, how="edit", text="", tool_calls=edit)
        assert 'stopped at the tool "refund"' in blocked.text and "only in the original" in blocked.text
        assert refunded == [1]
        assert reader.post(blocked.path.replace("changes", "preference"), better="replay").status == 400

        again = reader.post(path, call=run.calls[-1].id, how="again")
        assert again.text.count("from the log") == 2 and "made again, the same" in again.text
        reader.post(again.path.replace("changes", "preference"), better="original")
        assert [one.winner for one in store.preferences()] == [run.id]

        for unreadable in ("[{", "7", '[{"name": 1, "arguments": 2}]'):
            bad = reader.post(path, call=call, how="edit", text="my words", tool_calls=unreadable)
            assert bad.status == 400 and "my words" in bad.text and "JSON list" in bad.text
        unserved = reader.post(f"/ui/runs/{other.id}/what-if", call=other.calls[0].id, how="again")
        assert unserved.status == 409 and "mapl-flow serve" in unserved.text


def shown(page):
    return re.findall(r"answer-\w+", re.sub("</?mark>", "", page.source))


def test_the_most_useful_pairs_come_first_and_a_tie_outlives_a_restart(either_store):
    store = either_store
    for name, rewards in [("unrated", (None, None)), ("close", (0.5, 0.6)), ("far", (0.0, 1.0))]:
        for i, reward in enumerate(rewards):
            answered(store, name, f"answer-{name}{i}", reward)
    source = answered(store, "replayed", "answer-source", 0.0)
    replayed = {"origin": "counterfactual", "source": source.id, "answered_by": "replacement"}
    answered(store, "replayed", "answer-replay", 0.3, **replayed)
    answered(store, "replayed", "", **replayed)
    known = [answered(store, "known", f"answer-known{i}") for i in range(3)]
    store.add_preference(known[0].id, known[1].id)
    store.add_preference(known[2].id, known[1].id)
    for i in range(2):
        add(store, "no calls", output=f"answer-bare{i}")
        answered(store, "same", "answer-same")
        answered(store, "teams", f"answer-team{i}", team=f"team{i}")
        answered(store, "failed", f"answer-failed{i}", status="failed")
        evaluated = answered(store, "eval", f"answer-eval{i}", origin="eval")
        for _ in range(2):
            evaluated = answered(
                store, "eval", f"answer-{new_id()}", origin="counterfactual", source=evaluated.id
            )

    with serving(store) as address:
        reader = Reader(address)
        page, seen = reader.post("/ui/label/name", name="tester"), []
        while "ticket" in page.hidden:
            seen.append(sorted(one.removeprefix("answer-") for one in shown(page)))
            page = reader.label(page, "tie")
        page = reader.label(reader.label(page, "undo"), "skip")
        assert "1 skipped pair" in page.text
    names = [
        "unrated0 unrated1",
        "close0 close1",
        "replay source",
        "far0 far1",
        "known0 known2",
        "bare0 bare1",
    ]
    assert seen == [pair.split() for pair in names]
    assert len(store.preferences()) == 2 and store.run(known[0].id).feedback == ()
    assert store.run(label_desk.Desk(store, "2", "second").turn(None).offer.left_run).input == "no calls"
    assert label_desk.Desk(store, "3", "third").turn(None).offer is None


def test_a_pair_is_blind_in_random_order_and_given_to_one_person_at_a_time(store, monkeypatch):
    runs = [answered(store, "task", f"answer-{v}", 0.625, version=f"v77{v}", origin="rollout") for v in "ab"]
    with serving(store) as address:
        first, second = Reader(address), Reader(address)
        page = first.post("/ui/label/name", name="first")
        secrets = [run.id[:8] for run in runs] + [run.calls[0].id[:8] for run in runs]
        assert not [one for one in (*secrets, "v77", "rollout", "0.62", "0.63") if one in page.source]
        assert first.get("/ui/label").source == page.source
        assert "No pair is waiting" in second.post("/ui/label/name", name="second").text
        assert "out of date" in second.label(page, "left").text

        done = first.label(page, "right")
        assert "out of date" in first.label(page, "right").text
        (label,) = store.preferences()
        assert store.run(label.winner).output == shown(page)[1]
        store.add_preference(label.winner, label.loser, name="second")
        for _ in range(2):
            first.label(done, "undo")
        assert [one.name for one in store.preferences()] == ["second"]

    others = [answered(store, "other", text).id for text in "ab"]
    monkeypatch.setattr(label_desk, "LEASE_SECONDS", -1.0)
    assert {label_desk.Desk(store, f"{i}", "x").turn(None).offer.left_run for i in range(30)} == set(others)


def test_a_pair_whose_run_is_deleted_gives_way_to_the_next(reader, store):
    runs = [answered(store, task, f"answer-{task}{i}") for task in "ab" for i in range(2)]
    assert sorted(shown(reader.post("/ui/label/name", name="tester"))) == ["answer-b0", "answer-b1"]
    with store.database.transaction(write=True) as connection:
        connection.execute(tables.runs.delete().filter_by(id=runs[-1].id))
    assert sorted(shown(reader.get("/ui/label"))) == ["answer-a0", "answer-a1"]


def test_versions_are_compared_promoted_refused_forced_and_rolled_back(reader, store):
    for parent in ("base", "base", "v1"):
        finish(store, training(store, parent=parent))
    for version, scores in {"base": (0.0, 0.2), "v1": (0.6, 1.0), "v2": (0.1, 0.1)}.items():
        store.releases.add_scores(
            Scores(
                "team",
                version,
                "length@abcdef",
                None,
                {Task(f"task-{t}").id: s for t, s in zip("ab", scores, strict=True)},
            )
        )
        for task, reward in zip("ab", scores, strict=True):
            answered(store, f"task-{task}", f"from {version}", reward, origin="eval", version=version)
    page = reader.get("/ui/versions")
    assert re.findall(r"/ui/versions/(\w+)\?", page.source) == ["base", "v1", "v3", "v2"]
    assert "0.80 0.12 to 0.99" in page.text
    one = reader.get("/ui/versions/v1", team="team").text
    assert "scored +0.700" in one and "2 better, 0 worse" in one and one.index("task-b") < one.index("task-a")

    def post(path, live, **more):
        return reader.post(f"/ui/{path}", team="team", live=live, **more).status, store.releases.live("team")

    assert post("versions/v1/promote", "base") == (200, "v1")
    assert post("versions/v3/promote", "base") == (409, "v1")
    refused = reader.post("/ui/versions/v2/promote", team="team", live="v1")
    assert refused.status == 409 and "Against v1, v2 scored -0.700" in refused.text
    assert "force" not in refused.hidden
    assert post("versions/v2/promote", "v1", force="yes") == (200, "v2")
    assert post("rollback", "v2") == (200, "v1")
    assert post("rollback", "v2") == (409, "v1")


def test_a_versions_page_shows_the_verdict_over_every_sample_and_one_reward(reader, store):
    finish(store, training(store))
    tasks = [Task(f"task-{i}").id for i in range(30)]
    for version, outcomes in {
        "base": [[1, 1, 0, 0]] * 30,
        "v1": [[1] * 4] * 10 + [["failed"] * 4] * 20,
    }.items():
        store.releases.add_scores(
            Scores("team", version, "right", None, dict(zip(tasks, outcomes, strict=True)))
        )
    answered(store, "task-29", "old", 0, origin="eval", version="base")
    answered(store, "task-29", "new", 70, origin="eval", version="v1")
    shown = reader.get("/ui/versions/v1", team="team").text
    assert "scored -0.167" in shown and "It failed 80 of 120 runs, and base 0 of 120." in shown
    assert (
        "10 better, 20 worse" in shown and "-0.50" in shown and "Better" not in shown and "+70" not in shown
    )

    store.releases.add_scores(Scores("team", "v1", "right", None, {"other": ["uncalled"]}))
    assert "no verdict" in reader.get("/ui/versions").text
    refused = reader.post("/ui/versions/v1/promote", team="team", live="base")
    assert refused.status == 409 and "what it changes was never called" in refused.text


def test_an_empty_page_names_the_command_that_fills_it(reader):
    assert "mapl-flow run TEAM --tasks FILE --samples 2" in reader.post("/ui/label/name", name="tester").text
    for path, command in [("/", "run"), ("/ui/trainings", "train"), ("/ui/versions", "train")]:
        assert f"mapl-flow {command} " in reader.get(path).text


def test_bad_ids_and_values_get_a_page_that_says_so(reader, store):
    run = answered(store, "task", "text")
    odd = replace(run.calls[0], id=new_id(), kind="choice", parents=("gone",), cost=-1.0, tool_calls=({},))
    bare = add(store, calls=(odd, Call(new_id(), "", "", "tool", messages=({},), tools=({"x": 1},))))
    finish(store, training(store))
    for path in ("", "/what-if", f"/calls/{odd.id}"):
        assert reader.get(f"/ui/runs/{bare.id}{path}").status == 200
    here = f"/ui/runs/{run.id}"
    missing = [
        "/ui/x",
        "/ui/runs/%00",
        "/ui/runs/é",
        f"{here}/calls/x",
        f"{here}/changes",
        "/ui/trainings/%00",
    ]
    missing += ["/ui/versions?team=%00", "/ui/versions/v9?team=team", "/static/..%2Frendering.py", "/static/"]
    wrong = [
        "/ui/runs?before=-1",
        f"/ui/runs?before={'9' * 30}",
        "/ui/runs?status=x",
        f"/ui/runs?q={'x' * 3000}",
    ]
    wrong += ["/ui/trainings?before=²", "/ui/versions/v1", "/ui/versions/v1?team=team&against=v1"]
    for paths, status in ((missing, 404), (wrong, 400)):
        for path in paths:
            page = reader.get(path)
            assert (page.status, "Go to the runs" in page.text) == (status, True), path
    for path, form in [
        (f"{here}/reward", {"thumb": "nan"}),
        (f"{here}/correction", {"call": run.calls[0].id, "text": " "}),
        (f"{here}/what-if", {}),
        ("/ui/label/name", {"name": "\0"}),
        ("/ui/rollback", {"team": "team", "live": "base"}),
    ]:
        assert reader.post(path, **form).status == 400, path
    assert reader.post("/ui/label", verdict="left").status == 409


on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


@pytest.fixture
def two_servers(either_store, url):
    @contextmanager
    def serve(*teams, **options):
        with (
            Store(url) as second,
            serving(either_store, *teams, **options) as one,
            serving(second, *teams, **options) as other,
            balancing(one, other) as address,
        ):
            yield address

    return serve


def click(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


@on_postgresql
def test_a_browser_rates_corrects_mends_a_refused_form_takes_back_and_signs_out(
    browser, either_store, two_servers
):
    store = either_store
    first, later = (Call(new_id(), "writer", f"writer#{i}:0", output=f"answer {i}") for i in range(2))
    run = add(store, calls=(first,))
    store.add_reward(run.id, 1, comment="From the app.")

    def steps(page):
        def listed():
            return [" ".join(text.split()) for text in page.locator(".feedback li").all_inner_texts()]

        page.context.request.post(f"{address}/sign-in", form={"token": "a-long-token"})
        page.goto(f"{address}/ui/runs/{run.id}")
        assert page.locator("[aria-pressed=true]").count() == 0
        click(page, "Bad")
        assert listed() == [
            "From a person: good From the app. outvoted Take back 1.00",
            "From you: bad holds Take back 0.00",
        ]
        # The run grows, as a joined one does, after the page was made.
        add(store, id=run.id, calls=(first, later))
        page.get_by_text("Correct this answer").click()
        click(page, "Save the correction")
        assert page.get_by_role("link", name="Go back").get_attribute("href") == f"/ui/runs/{run.id}"
        assert page.get_by_label("Your answer").input_value() == "answer 0"
        page.get_by_label("Your answer").fill("better")
        click(page, "Send it again")
        assert [(one.call, one.text) for one in store.run(run.id).corrections] == [(first.id, "better")]
        for _ in range(2):
            with page.expect_navigation():
                page.get_by_role("button", name="Take back").last.click()
        assert listed() == ["From a person: good From the app. holds Take back 1.00"]
        click(page, "Sign out")
        assert page.get_by_label("Token").is_visible() and page.context.cookies() == []
        # Two more people with no name.
        for thumb in ("Bad", "Good"):
            page.context.clear_cookies()
            page.context.request.post(f"{address}/sign-in", form={"token": "a-long-token"})
            page.goto(f"{address}/ui/runs/{run.id}")
            assert page.locator("[aria-pressed=true]").count() == 0
            click(page, thumb)
        assert page.locator(".feedback .status").all_inner_texts() == ["holds", "outvoted", "holds"]

    with two_servers(token="a-long-token") as address:
        browser(steps, statuses=(400, 401))
    assert (store.run(run.id).reward, store.run(run.id).corrections) == (1, ())


@on_postgresql
def test_a_second_press_labels_nothing_unseen_and_rolls_back_no_further(browser, either_store, two_servers):
    store = either_store
    for task in "abc":
        for i in range(2):
            answered(store, task, f"answer-{task}{i}")
    for version in ("v1", "v2"):
        finish(store, training(store))
        promote("team", version, store=store)

    def steps(page):
        page.context.add_cookies([{"name": "mapl-flow-name", "value": "tester", "url": address}])
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.goto(f"{address}/ui/label")
        press(page, "ArrowLeft")
        page.evaluate("addEventListener('submit', (event) => (window.held = event.defaultPrevented))")
        page.clock.run_for(400)
        page.keyboard.press("ArrowLeft")
        assert page.evaluate("window.held") and len(store.preferences()) == 1
        page.clock.run_for(400)
        press(page, "ArrowLeft")
        assert len(store.preferences()) == 2

        page.goto(f"{address}/ui/versions")
        assert "v2 is live, and may be worse than v1" in page.get_by_role("alert").inner_text()
        box = page.get_by_role("button", name="Roll back to v1").bounding_box()
        place = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
        click(page, "Roll back to v1")
        assert page.evaluate("(at) => document.elementFromPoint(...at).closest('button, a')", place) is None

    with two_servers() as address:
        browser(steps)
    assert store.releases.live("team") == "v1"


@on_postgresql
def test_what_if_keeps_an_edit_through_a_providers_error_and_a_stopped_load(
    browser, provider, either_store, two_servers
):
    store = either_store
    agents = [provider.agent("drafter", prompt="{input}"), provider.agent("editor", prompt="{drafter}")]
    team = sequential(agents, name="notes")
    run, asked, go_on = live_run(team, store, "Monday"), threading.Event(), threading.Event()

    def steps(page):
        page.goto(f"{address}/ui/runs/{run.id}/what-if")
        click(page, "Replay with this")
        assert "That is what it answered" in page.get_by_role("alert").inner_text()
        assert list(store.runs(source=run.id)) == []

        provider.answer = lambda _: error(400, "Not today.")
        page.get_by_label("Answer").fill("Friday")
        click(page, "Replay with this")
        assert "could not be finished" in page.get_by_role("alert").inner_text()
        assert page.get_by_label("Answer").input_value() == "Friday"

        provider.answer = lambda _: asked.set() or (go_on.wait(60) and "late")
        session = page.context.new_cdp_session(page)
        page.evaluate("setTimeout(() => document.querySelector('[value=edit]').click())")
        assert asked.wait(60)
        session.send("Page.stopLoading")
        page.locator("form[aria-busy]").wait_for(state="detached")
        assert "Replaying" not in page.locator("main").inner_text()

    with two_servers(team) as address:
        try:
            browser(steps, statuses=(400, 502))
        finally:
            go_on.set()


@on_postgresql
def test_trainings_notices_a_new_one_and_draws_a_loss_that_moves_a_little(browser, either_store):
    store = either_store

    def steps(page):
        page.clock.install()
        page.goto(f"{address}/ui/trainings")
        started = training(store, steps=[{"loss": 0.6931 - i / 10_000, "pairs": 8} for i in range(4)])
        page.clock.run_for(2000)
        click(page, started.id[:8], "link")
        assert page.locator("figure h2").all_inner_texts() == ["loss"]
        assert page.locator("figure .legend").inner_text().strip() == "0.6928"
        # A stopped training may be resumed.
        store.database.write(tables.trainings.update().values(status="failed"))
        page.reload()
        assert page.locator("[data-poll]").count() == 1

    with serving(store) as address:
        browser(steps)


@on_postgresql
def test_browsers_share_pairs_across_servers_and_a_restart(browser, either_store, two_servers):
    store = either_store
    runs = {task: [answered(store, task, f"answer-{task}{i}") for i in range(2)] for task in "abc"}

    def steps(ann):
        def says(page, words):
            return words in page.locator("main").inner_text()

        def key(page, name):
            page.clock.run_for(800)
            press(page, name)

        namesake = ann.context.browser.new_context().new_page()
        with two_servers() as address:
            for page, task in ((ann, "c"), (namesake, "b")):
                page.clock.install()
                page.goto(f"{address}/ui/label")
                page.get_by_label("Your name").fill("ann")
                press(page, "Enter")
                assert says(page, f"answer-{task}")
            key(ann, "s")
            key(namesake, "t")
            key(namesake, "ArrowLeft")
        with two_servers() as address:
            for page in (ann, namesake):
                page.goto(f"{address}/ui/label")
            assert says(namesake, "2 labels so far") and says(ann, "answer-a")
            delete_runs([runs["a"][0].id], store=store)
            key(ann, "ArrowRight")
            assert says(ann, "a run of it was deleted")
            key(ann, "u")
            assert says(ann, "gone to somebody else") and len(store.preferences()) == 1

            ann.goto(f"{address}/ui/runs/{runs['b'][0].id}")
            click(ann, "Take back")
            click(ann, "Bad")
            namesake.reload()
            assert says(namesake, "1 label so far") and says(namesake, "answer-b")
            click(ann, "Team", "link")
            click(ann, re.compile("^1$"), "link")
            assert ann.locator("a.row").all_inner_texts() == [runs["b"][0].id[:8]]
        namesake.context.close()

    browser(steps)
    assert [store.run(one.winner).input for one in store.preferences()] == ["c"]


def test_two_servers_share_holds_skips_and_undo_and_a_pair_gets_one_label(either_store, url, monkeypatch):
    store = either_store
    runs = [answered(store, task, f"answer-{task}{i}") for task in "ab" for i in range(2)]

    def task_of(page):
        return shown(page)[0][-2] if shown(page) else None

    with Store(url) as second, serving(store) as one, serving(second) as other:
        ann, namesake = Reader(one, other), Reader(other, one)
        page = ann.post("/ui/label/name", name="ann")
        theirs = namesake.post("/ui/label/name", name="ann")
        assert (task_of(page), task_of(theirs), task_of(Reader(one).post("/ui/label/name", name="x"))) == (
            "b",
            "a",
            None,
        )

        # A skip, another person's label, and an undo.
        page = ann.label(page, "skip")
        assert "1 skipped pair" in page.text
        theirs = namesake.label(namesake.label(theirs, "left"), "left")
        assert "2 labels so far" in theirs.text
        assert "out of date" in ann.label(theirs, "undo").text
        page = ann.label(page, "undo")
        assert "gone to somebody else" in page.text and task_of(page) is None and "0 labels" in page.text
        assert len(store.preferences()) == 2

        # A page that stays open for longer than its pair is held.
        theirs = namesake.label(theirs, "undo")
        monkeypatch.setattr(label_desk, "LEASE_SECONDS", -1.0)
        page = ann.get("/ui/label")
        assert task_of(page) == task_of(theirs) == "b"
        with ThreadPoolExecutor(2) as threads:
            pages = list(threads.map(Reader.label, (ann, namesake), (page, theirs), ("left", "right")))
        assert sum("somebody had labelled" in page.text for page in pages) == 1
    assert sorted(store.run(one.winner).input for one in store.preferences()) == ["a", "b"]
    assert {run.id for run in runs} == {run for one in store.preferences() for run in (one.winner, one.loser)}


def test_tabs_and_teams_keep_their_own_pairs_and_a_deleted_run_is_no_error(either_store, cli, url):
    store = either_store
    runs = {
        t: [answered(store, t, f"answer-{t}{i}", team=t[0]) for i in range(2)]
        for t in ("x1", "x2", "x3", "y1")
    }
    with serving(store) as address:
        reader = Reader(address)
        reader.post("/ui/label/name", name="tester")
        of_x, of_y = (reader.get("/ui/label", team=team) for team in "xy")
        reader.label(of_x, "skip")
        of_y = reader.label(of_y, "left")
        assert len(store.preferences(team="y")) == 1 and "out of date" not in of_y.text
        one, other = (reader.get("/ui/label", team="x") for _ in range(2))
        assert "Undo “skip”" in one.text

        one, other = reader.label(one, "left"), reader.label(other, "right")
        assert "another tab" in other.text and len(store.preferences(team="x")) == 1
        assert cli("runs", "delete", runs["x1"][0].id, "--store", url, "--yes").code == 0
        page = reader.label(one, "left")
        assert (page.status, "deleted" in page.text, len(store.preferences())) == (200, True, 2)


def test_a_teams_page_adds_up_its_runs_and_the_list_finds_the_bad_ones(either_store, monkeypatch):
    store, runs = either_store, []
    for day, (version, reward, cost) in enumerate(
        [("base", 0.2, 0.5), ("base", 0.6, None), ("v1", 0.9, 0.25)]
    ):
        call = Call(new_id(), "writer", "w#0", cost=cost, latency=day + 1.0)
        given = (Feedback(reward, "function", "length@abcdef"),)
        started = now() - timedelta(days=9 - 4 * day)
        runs.append(add(store, version=version, calls=(call,), feedback=given, started_at=started))
    failed = Call(new_id(), "writer", "w#0", status="failed", latency=2.0)
    add(store, version="v1", status="failed", error="Timed out", calls=(failed,))
    add(store, origin="eval", feedback=(Feedback(0.0, scale=(0, 1)),))
    store.add_reward(runs[0].id, 2, name="stars")
    store.add_reward(runs[2].id, True)
    store.add_reward(runs[1].id, False)
    store.take_back(runs[1].id, "reward")
    monkeypatch.setattr("mapl_flow.server.pages.run_list._SIZE", 2)

    def ids(**query):
        pages = [reader.get("/ui/runs", origin="live", **query)]
        while pages[-1].next:
            pages.append(reader.get(pages[-1].next))
        return [row["href"][-32:] for page in pages for row in page.with_class("row")]

    with serving(store) as address:
        reader = Reader(address)
        page = reader.get("/")
        for words in (
            "Runs 4 Rated good 1 Rated bad 1 Failed 1 Mean reward, by length 0.57",
            "base 2 0% of 1 0.40 of 2 0",
            "v1 2 100% of 1 0.90 of 1 1",
            "writer 4 1 2.0 s 0 at least $0.75 (1 call with no price)",
            "Timed out 1 run",
            "mapl-flow blame TEAM --store",
        ):
            assert words in page.text
        assert len(page.with_class("series")) == 6
        assert "with no price" in reader.get(f"/ui/runs/{runs[1].id}").text
        assert ids(sort="lowest") == [runs[i].id for i in (0, 1, 2)] == ids(sort="highest")[::-1]
        assert (ids(most="0.6"), ids(least="0.7", most="1")) == ([runs[1].id], [runs[2].id])
        assert (ids(rated="bad"), ids(rated="good")) == ([runs[0].id], [runs[2].id])
        assert (reader.get("/ui/runs", most="nan").status, reader.get("/ui/team", team="\0").status) == (
            400,
            404,
        )
        # The newest runs have no reward or do not match, and so take up none of the limit.
        monkeypatch.setattr(search, "MOST_SCANNED", 3)
        assert "not the order of all" not in reader.get("/ui/runs", origin="live", sort="lowest").text
        assert ids(sort="lowest") == [run.id for run in runs]
        monkeypatch.setattr(search, "MOST_SCANNED", 2)
        newer = reader.get("/ui/runs", origin="live", sort="lowest")
        assert all("not the order of all" in page.text for page in (newer, reader.get(newer.next)))


def test_an_early_turn_has_its_neighbours_and_numbers_are_not_taken_for_something_else(reader, store):
    calls = tuple(Call(new_id(), "writer", f"w#{i}") for i in range(25))
    turns = [
        add(store, thread="t", id=f"{10_000_000 + i}{new_id()[8:]}", calls=calls * (i == 2))
        for i in range(30)
    ]
    store.set_credits({turns[2].id: [Contribution("writer", 1.0, "leave-one-out", "empty", "r")]})
    page = reader.get("/ui/runs", q="10000002")
    assert [f"/ui/runs/{turn.id}" in page.links for turn in turns[:10]] == [True] * 2 + [False] + [
        True
    ] * 6 + [False]
    assert "places in the run" in page.text and "each agent's credit" not in page.text


def test_the_empty_pages_command_fills_the_store_that_is_served(provider, cli):
    Path("my team.yaml").write_text(f"model: openai/test-model\napi_base: {provider.url}\nagents:\n  solo:\n")
    with Store("elsewhere.db") as store, serving(store, load_team("my team.yaml", store=store)) as address:
        hint = re.search('class="command">mapl-flow (.*?)<', Reader(address).get("/").source)
        assert cli(*shlex.split(unescape(hint[1]))).code == 0
        assert "echo: Hello" in Reader(address).get("/").text
