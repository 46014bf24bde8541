"""A verdict counts no provider's fault that the app has hidden, and no score that an edit has outdated."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_openai import ChatOpenAI

from apps import ask, chain, chat, speaker
from mapl_flow import (
    Call,
    Feedback,
    MaplFlowError,
    Run,
    Task,
    Team,
    credit,
    delete_runs,
    evaluate,
    load_team,
    new_version,
    promote,
    record,
)
from mapl_flow.core.failures import floored
from mapl_flow.evaluation.basis import app_of
from mapl_flow.evaluation.release_verdicts import newest_verdict
from mapl_flow.evaluation.standings import standings
from mapl_flow.evaluation.verdicts import Verdict
from mapl_flow.training.hooks.auto_promote import AutoPromote
from provider import error

TASKS = [Task(str(number), {"answer": "yes"}) for number in range(20)]
LEFT_OUT = "left out, for a provider's fault"


def correct(task, run):
    return float(run.output == task.fields.get("answer", "yes"))


def number_in(request):
    return int(request["messages"][-1]["content"])


@pytest.fixture(autouse=True)
def keys(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)


@pytest.fixture
def helper(provider, store):
    def build(*middleware, **v1):
        graph = create_agent(chat(provider.url), name="helper", middleware=middleware)
        team = Team(graph, name="desk", reward=correct)
        new_version(team, {"helper": v1 or {"model": "openai/cheap"}}, store=store)
        return team

    return build


def scored(team, version="v1", against="base", tasks=TASKS):
    return evaluate(team, tasks, version=version, against=against, progress=False)


def refusal(status, message="It failed."):
    """With no wait before a retry."""
    _, headers, body = error(status, message)
    return status, {**headers, "Retry-After": "0"}, body


@pytest.mark.parametrize("again", [("v1", "base"), ("base", None)])
@pytest.mark.parametrize("hidden_by", ["a message", "a weaker model"])
def test_an_outage_that_the_app_hides_gives_no_verdict_and_erases_no_baseline(
    hidden_by, again, helper, provider
):
    weak = ModelFallbackMiddleware(ChatOpenAI(model="weak", max_retries=0))
    team = helper(ModelRetryMiddleware(max_retries=0) if hidden_by == "a message" else weak)

    def answer(request):
        return (
            "no"
            if request["model"] == "weak" or (request["model"] == "cheap" and number_in(request) % 2)
            else "yes"
        )

    provider.answer = answer
    assert scored(team).difference.mean == -0.5
    provider.answer = lambda one: (
        refusal(503) if "gpt" in one["model"] and number_in(one) > 2 else answer(one)
    )
    with pytest.raises(MaplFlowError, match=f"17 of its 20 runs were {LEFT_OUT}.*It failed"):
        scored(team, *again)
    with pytest.raises(MaplFlowError, match=r"scored -0\.500"):
        promote(team, "v1")


def test_a_fallback_does_not_earn_a_versions_score(helper, provider):
    team = helper(ModelFallbackMiddleware(ChatOpenAI(model="strong")))
    provider.answer = lambda one: refusal(429) if one["model"] == "cheap" and number_in(one) > 1 else "yes"
    with pytest.raises(MaplFlowError, match=f"no verdict on v1: 18 of its 20 runs were {LEFT_OUT}"):
        scored(team)


def test_a_retry_counts_and_so_does_a_fallback_for_a_model_that_is_never_there(helper, provider):
    team = helper(ModelRetryMiddleware(initial_delay=0), temperature=0)
    provider.answer = lambda one: "yes" if provider.requests.count(one) > 1 else refusal(503)
    assert scored(team, against=None).mean == 1
    team = helper(ModelFallbackMiddleware(ChatOpenAI(model="other")), temperature=0)
    provider.answer = lambda one: "yes" if one["model"] == "other" else refusal(401)
    assert scored(team, "v2", None).mean == 1


@pytest.mark.parametrize(
    "message",
    [
        "Your credit balance is too low to access the Anthropic API.",
        "You have reached your specified API usage limits.",
        "Budget has been exceeded! Current cost: 52.9, Max budget: 50.0",
        "The prompt is too long.",
    ],
)
def test_an_account_that_has_run_out_is_not_the_teams_failure(message, helper, provider):
    provider.answer = lambda one: refusal(400, message) if number_in(one) < 2 else "yes"
    result = scored(helper(), "base", None)
    assert (result.n, result.mean) == ((20, 0.9) if "prompt" in message else (18, 1))


def test_a_model_that_never_answers_is_not_promoted_for_being_seldom_asked(provider, store):
    llm = chat(provider.url)
    graph = chain(
        ("general", lambda state: {"output": ask(llm, "general", state["input"]).text}),
        ("refunds", lambda state: {"notes": [ask(llm, "refunds", 0).text] if state["input"] == "19" else []}),
    )
    team = Team(graph, name="desk", reward=correct)
    new_version(team, {"general": {"temperature": 0}, "refunds": {"model": "openai/gpt4o"}}, store=store)
    provider.answer = lambda one: refusal(404, "No such model.") if one["model"] == "gpt4o" else "yes"
    with pytest.raises(MaplFlowError, match=r'v1 changes "refunds", which never answered.*No such model'):
        evaluate(team, TASKS, version="v1", against="base", concurrency=1, progress=False)
    with pytest.raises(MaplFlowError, match="no verdict"):
        promote(team, "v1")


def test_a_hidden_outages_reward_does_not_set_the_floor():
    down = Call("c", "a", "a#0:0", status="failed", error="InternalServerError: down")
    good, sorry = (
        Run(str(one), "t", Task("x"), feedback=(Feedback(one, "function", "r"),)) for one in (0.5, -1)
    )
    runs = [good, replace(sorry, calls=(down,)), Run("crash", "t", Task("x"), status="failed")]
    assert [run.reward for run in floored(runs)] == [0.5, None, 0]


def test_a_hidden_outage_gives_no_credit_and_no_reward_to_train_on(provider, store):
    llm = chat(provider.url)

    def write(state):
        try:
            return {"output": ask(llm, "writer", state["notes"]).text}
        except Exception:
            return {"output": "Try later."}

    graph = chain(
        ("noter", lambda state: {"notes": [ask(llm, "noter", state["input"]).text]}), ("writer", write)
    )
    team = Team(graph, name="desk", reward=correct)
    provider.answer = lambda _: "yes"
    with record(store):
        team.invoke({"input": "1"})
    provider.answer = lambda one: refusal(503) if speaker(one) == "writer" else "yes"
    assert credit(team, list(store.runs()), progress=False) == {"writer": 1}

    def answer(request):
        said = request["messages"][-1]["content"]
        return said if speaker(request) == "noter" else refusal(503) if said == "['0']" else "yes"

    provider.answer = answer
    assert [run.reward for run in floored(scored(team, "base", None).runs)] == [None, *[1] * 19]


@pytest.mark.parametrize("middleware", [(), (ModelRetryMiddleware(max_retries=0),)], ids=["raised", "hidden"])
def test_a_release_that_a_provider_often_fails_has_no_verdict(middleware, helper, provider, store):
    team = helper(*middleware, instructions="Think.")
    promote(team, "v1", share=0.5)

    def answer(request):
        is_new = "Think." in str(request["messages"])
        return "no" if not is_new else refusal(429) if number_in(request) % 2 else "yes"

    provider.answer = answer
    for number in range(80):
        with record(store) as recording:
            team.batch(
                [{"messages": str(number)}], {"configurable": {"thread_id": number}}, return_exceptions=True
            )
        if (run := store.run(recording.run_ids[0])).output in ("yes", "no"):
            store.add_reward(run.id, float(run.output == "yes"))
    verdict = newest_verdict(store, "desk")
    assert verdict.ci95[0] > 0 and verdict.outcome == "undecided"
    AutoPromote().decide(store, "desk")
    assert store.releases.live("desk") == "base"
    with pytest.raises(
        MaplFlowError, match=rf"A provider failed {verdict.sides[0].outages} of the \d+ runs of v1"
    ):
        promote(team, "v1")


def test_a_pass_of_ten_points_keeps_its_intervals_in_range():
    def ends(points):
        ours = {str(task): [points, points * (task > 0)] for task in range(5)}
        verdict = Verdict.of(ours, {task: [0.0, 0.0] for task in ours})
        return [*verdict.ours.ci95, *verdict.difference.ci95]

    assert ends(10.0) == pytest.approx([10 * end for end in ends(1.0)]) and max(ends(10.0)) <= 10


@pytest.fixture
def project(provider, cli):
    """base says yes to the first 8 questions, or to all with a larger model. v1 says it to the first 12."""
    Path("app.py").write_text(
        "from langchain.agents import create_agent\nfrom langchain_openai import ChatOpenAI\n"
        "graph = create_agent(ChatOpenAI(model='small'), name='helper')\n"
    )
    Path("reward.py").write_text(
        "def correct(task, run):\n    return float(run.output == task.fields['answer'])\n"
    )
    Path("team.yaml").write_text("name: desk\ngraph: app.py:graph\nreward: reward.py:correct\n")

    def answer(request):
        known = 12 if "Guess." in str(request["messages"]) else 20 if request["model"] == "larger" else 8
        return "yes" if number_in(request) < known else "no"

    provider.answer = answer
    cli("versions", "new", "team.yaml", "--set", "helper.instructions=Guess.")

    def run(*options, numbers=range(20), **columns):
        rows = ({"input": str(number), "answer": "yes", **columns} for number in numbers)
        Path("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return cli("eval", "team.yaml", "--tasks", "tasks.jsonl", *options, "--json").json

    return run


def edit(file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.parametrize("is_edited", [False, True])
def test_scores_from_before_an_edit_of_the_app_are_no_baseline(is_edited, project, cli):
    edit("app.py", "graph =", "from uuid import uuid4\ngraph =")
    edit("app.py", "name='helper'", "name='helper', system_prompt=f'You are worker {uuid4()}.'")
    project("--version", "base")
    edit("app.py", "'small'", "'larger'" if is_edited else "  'small'")
    project()
    shown = cli("promote", "v1")
    assert (shown.code, "the app was edited between their evaluations" in " ".join(shown.err.split())) == (
        is_edited,
        is_edited,
    )
    if is_edited:
        assert cli("compare", "team.yaml@base", "team.yaml@v1", "--tasks", "tasks.jsonl").code == 0
        assert "scored -0.400" in cli("promote", "v1").err


@pytest.mark.parametrize("is_edited", [False, True])
def test_nor_are_scores_from_before_an_index_was_rebuilt(is_edited, provider, store):
    index = Path("cache/index.txt")

    class Search(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return [Document(index.read_text())]

    model = chat(provider.url)
    provider.answer = lambda request: request["messages"][-1]["content"]

    def writer(state):
        return {"output": model.invoke(Search().invoke(state["input"])[0].page_content).content}

    team = Team(chain(("writer", writer)), name="desk", reward=correct)
    index.parent.mkdir()
    index.write_text("no" if is_edited else "yes")
    evaluate(team, TASKS, store=store, progress=False)
    new_version(team, {"writer": {"temperature": 0.5}}, store=store)
    index.write_text("yes")
    evaluate(team, TASKS, version="v1", store=store, progress=False)
    (apart,) = standings(store.releases.scores("desk"), "v1", "base")
    assert (apart.verdict.sign, "what it searches" in str(apart)) == (0, is_edited)
    evaluate(team, TASKS, version="v1", against="base", store=store, progress=False)
    assert promote(team, "v1", store=store) == "v1"


@pytest.mark.parametrize(("columns", "gap"), [({"answer": "no"}, -0.2), ({"topic": "refunds"}, 0.2)])
def test_a_task_whose_reference_or_notes_were_edited_counts_once(columns, gap, project, store):
    project("--against", "base")
    project("--against", "base", **columns)
    (standing,) = standings(store.releases.scores("desk"), "v1", "base")
    assert (standing.verdict.difference.n, standing.verdict.difference.mean) == (20, gap)


def test_its_old_form_counts_until_both_versions_have_the_new(project, store):
    project("--against", "base", answer="no")
    project()
    (standing,) = standings(store.releases.scores("desk"), "v1", "base")
    assert standing.verdict.difference.mean == -0.2


def test_a_column_that_the_team_is_given_makes_another_task(provider, store):
    llm = chat(provider.url)
    graph = chain(("helper", lambda state: {"output": ask(llm, "helper", state["notes"]).text}))
    team = Team(graph, name="desk", reward=correct)
    new_version(team, {"helper": {"temperature": 0}}, store=store)
    for plan in ("free", "premium"):
        scored(team, tasks=[Task(str(number), {"notes": [plan]}) for number in range(3)])
    assert standings(store.releases.scores("desk"), "v1", "base")[0].verdict.difference.n == 6


def test_a_mended_reward_takes_the_place_of_its_old_form_and_of_no_other(project, cli):
    Path("other").mkdir()
    edit("reward.py", "(run", "(not run")
    Path("other/reward.py").write_text(Path("reward.py").read_text().replace("float", "0.5 * float"))
    project("--against", "base")
    edit("reward.py", "(not run", "(run")
    project("--against", "base", numbers=range(10))
    assert "scored -0.200" in cli("promote", "v1").err
    project("--against", "base")
    assert cli("promote", "v1").code == 0 and cli("rollback").code == 0
    project("--against", "base", "--reward", "other/reward.py:correct")
    project("--against", "base")
    assert "scored -0.100" in cli("promote", "v1").err


def test_a_deleted_task_leaves_no_hash_of_its_question(helper, provider, store):
    team = helper()
    with record(store) as recording:
        for number in "12":
            team.invoke({"messages": number})
    scored(team, "base", None, "logged")
    delete_runs(recording.run_ids[0], store=store)
    (kept,) = store.releases.scores("desk")
    assert list(kept.questions) == list(kept.scores) == [store.run(recording.run_ids[1]).task.id]


def test_a_module_that_a_node_imports_counts_alike_before_and_after_it_is_loaded(monkeypatch):
    Path("late_wording.py").write_text("GREETING = 'Hello.'")
    monkeypatch.syspath_prepend(Path.cwd())

    def greet(_):
        from late_wording import GREETING

        return {"output": GREETING}

    team = Team(chain(("greet", greet)), name="desk")
    before = app_of(team)
    assert "late_wording" not in sys.modules
    team.invoke({"input": "Hi"})
    assert app_of(team) == before and sys.modules.pop("late_wording")
    Path("late_wording.py").write_text("GREETING = 'Good day.'")
    assert app_of(team) != before


@pytest.mark.parametrize("place", ["{}.yaml", "judges.py:{}"])
def test_a_second_judge_does_not_take_the_place_of_the_first_in_a_release(
    place, project, provider, cli, store
):
    Path("judges.py").write_text(
        "from mapl_flow import Judge\n"
        "facts, courtesy = Judge('openai/judge', 'It says no.'), Judge('openai/judge', 'It says yes.')\n"
    )
    for name, rubric in {"facts": "It says no.", "courtesy": "It says yes."}.items():
        Path(f"{name}.yaml").write_text(f"model: openai/judge\nrubric: {rubric}\n")
    edit("team.yaml", "reward.py:correct", place.format("facts"))

    def answer(request):
        if request["model"] != "judge":
            return "Agreed" if "Guess." in str(request["messages"]) else "Declined"
        return f"Verdict: {10 * (('Agreed' in str(request)) == ('It says yes.' in str(request)))}"

    provider.answer = answer
    cli("promote", "v1", "--share", 0.5)
    with record(store):
        load_team("team.yaml").batch([{"messages": str(number)} for number in range(40)])
    for options in (["--limit", 30], ["--reward", place.format("courtesy")]):
        assert cli("score", "team.yaml", "--yes", *options).code == 0
        verdict = newest_verdict(store, "desk")
        assert (verdict.source.partition("@")[0], verdict.difference) == ("facts", pytest.approx(-1))


def test_what_a_judges_file_scored_under_the_default_name_keeps_counting(project, provider, cli, store):
    Path("facts.yaml").write_text("model: openai/judge\nrubric: It is right.\n")
    with record(store):
        load_team("team.yaml").invoke({"messages": "1"})
    provider.answer = lambda _: "Verdict: 10"
    Path("judge.yaml").write_text(Path("facts.yaml").read_text())
    cli("score", "team.yaml", "--yes", "--reward", "judge.yaml")
    provider.requests.clear()
    cli("score", "team.yaml", "--yes", "--reward", "facts.yaml")
    ((score,),) = (run.feedback for run in store.runs())
    assert score.name.startswith("facts@") and not provider.requests
