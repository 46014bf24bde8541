"""What is learned from logs that hold crashes, caught outages, and repairs whose reason is gone."""

import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from apps import ask, chain, chat, speaker
from judges import answers_in, reworded, to_reword, verdict
from mapl_flow import Agent, InputError, Team, blame, export_logs, load_team, record, train
from mapl_trainers.cofi.leave_one_out import LeftOut
from provider import error

APP = f"""
from {__name__} import desk
graph = desk({{url!r}})
def reward(task, run): return float({{right!r}} in run.output)
"""


def desk(url):
    """The sorter's answer is parsed, and the writer's outage is caught."""
    llm = chat(url)

    def sorter(state):
        if " " in (said := ask(llm, "sorter", state["input"]).text):
            raise ValueError("no such desk")
        assert not Path("broken").exists()
        return {"notes": [said]}

    def writer(state):
        with suppress(Exception):
            return {"output": ask(llm, "writer", state["notes"][-1]).text}
        return {"output": "Try later."}

    return chain(("sorter", sorter), ("writer", writer))


@pytest.fixture
def app(provider, store):
    def answer(request):
        if to_reword(request):
            return reworded(request)
        if shown := answers_in(request):
            right = ["shipping" in text for text in shown]
            return verdict(request, "tie" if right[0] == right[1] else "AB"[right[1]])
        if speaker(request) == "writer":
            return error(500) if own.is_down else f"To {request['messages'][-1]['content']}."
        return "shipping" if request["model"] == "expert" else own.says

    def log(says, *, is_down=False, rating=None):
        own.says, own.is_down = says, is_down
        with record(store) as recording, suppress(ValueError):
            load_team("team.yaml").invoke({"input": "parcel"})
        own.is_down = False
        if rating is not None:
            store.add_reward(recording.run_ids[0], rating)
        return recording.run_ids[0]

    provider.answer, own = answer, SimpleNamespace(log=log)
    own.expert = provider.agent("expert", model="openai/expert")
    Path("app.py").write_text(APP.format(url=provider.url, right="shipping"))
    Path("team.yaml").write_text("name: desk\ngraph: app.py:graph\nreward: app.py:reward\n")
    return own


def rows(format, store, **options):
    """The sorter's, as (answer, label) or (chosen, rejected)."""
    try:
        export_logs(format, "rows.jsonl", store=store, agent="sorter", **options)
    except InputError:
        return []
    found = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    keys = ("chosen", "rejected") if format == "dpo" else ("completion", "label")
    return sorted(tuple(row[k] if k == "label" else row[k][0]["content"] for k in keys) for row in found)


def learner(app, model, reward=None):
    return Team(load_team("team.yaml").graph, name="desk", agents=[Agent("sorter", model)], reward=reward)


def ships(task, run):
    return float("shipping" in run.output)


def test_a_caught_outage_makes_no_answer_bad_and_loses_no_pair(app, store, model):
    app.log("shipping", is_down=True, rating=False)
    good, bad = app.log("shipping", rating=True), app.log("login", rating=False)
    app.log("billing", is_down=True, rating=False)
    assert rows("kto", store) == [("login", False), ("shipping", True)]
    assert rows("dpo", store) == [("shipping", "login")]
    assert set(train("madpo", learner(app, model), steps=1, progress=False).runs) == {good, bad}


def test_an_answer_that_crashed_the_parser_is_bad_by_a_thumb(app, store):
    app.log("shipping", rating=True)
    app.log("let me see", rating=False)
    app.log("rated up", rating=True)
    app.log("not rated")
    assert rows("kto", store) == [("let me see", False), ("shipping", True)]


def test_kto_learns_against_a_crash_where_every_run_that_ended_is_right(app, model):
    pytest.importorskip("trl")
    runs = {app.log("shipping"), app.log("let me see")}
    assert set(train("kto", learner(app, model, ships), progress=False).runs) == runs


@pytest.mark.parametrize("answers", [("shipping", "let me see"), ("let me see", "shipping")])
def test_of_a_run_and_its_branch_the_one_that_crashed_loses(answers, app, store, cli, provider):
    app.log(answers[0])
    app.says = answers[1]
    assert cli("branch", "team.yaml", "--agent", "sorter", "--yes", "--json").json["preferences"] == 1
    assert rows("dpo", store) == [("shipping", "let me see")]
    provider.requests.clear()
    assert cli("branch", "team.yaml", "--agent", "sorter", "--yes", "--json").json["known"] == 1
    assert not provider.requests


def test_a_branch_is_not_charged_with_a_crash_that_any_answer_would_meet(app, store, cli):
    app.log("billing")
    app.says = "shipping"
    Path("broken").touch()
    assert cli("branch", "team.yaml", "--agent", "sorter", "--yes").code == 1
    Path("broken").unlink()
    assert cli("branch", "team.yaml", "--agent", "sorter", "--yes").code == 0
    assert rows("dpo", store) == [("shipping", "billing")]


def test_a_branch_does_not_win_because_the_logged_run_met_an_outage(app, store, cli):
    app.log("shipping", is_down=True)
    app.says = "reshipping"
    assert cli("branch", "team.yaml", "--agent", "sorter", "--yes").code
    assert store.preferences() == []


def test_an_agent_gets_no_credit_for_an_outage_in_the_replay_without_it(app, store):
    run = store.run(app.log("shipping", rating=1))
    app.is_down = True
    assert LeftOut(store, "reshipping", 1).credits(load_team("team.yaml"), [run], ["sorter"]) == {run.id: {}}


@pytest.mark.parametrize("change", ["rated up", "taken back"])
def test_a_repair_goes_with_the_thumb_that_it_rests_on(change, app, store):
    run = app.log("billing", rating=False)
    blame(load_team("team.yaml").graph, run, expert=app.expert, progress=False)
    assert rows("dpo", store) == [("shipping", "billing")]
    store.add_reward(run, True) if change == "rated up" else store.take_back(run, "reward")
    assert (rows("dpo", store), rows("kto", store)) == ([], [("billing", True)])


def test_a_repair_goes_with_the_form_of_the_reward_that_found_it(app, store, cli, model, provider):
    run = app.log("billing")
    blame(load_team("team.yaml"), run, expert=app.expert, progress=False)
    team = learner(app, model, load_team("team.yaml").reward)
    assert train("madpo", team, steps=1, progress=False).runs == (run,)

    Path("mended.py").write_text(APP.format(url=provider.url, right="billing"))
    with pytest.raises(InputError, match="pair"):
        train("madpo", learner(app, model, "mended.py:reward"), steps=1, progress=False)
    assert rows("kto", store) == [("billing", True)]
