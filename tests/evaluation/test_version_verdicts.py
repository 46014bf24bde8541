"""`eval`, `compare`, `promote` and `versions` give one verdict, in which a failure counts."""

import json
from collections import Counter
from pathlib import Path

import pytest
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from mapl_flow import Agent, MaplFlowError, Team, Version, evaluate, promote, record, train
from mapl_flow.core.records import new_id
from mapl_flow.evaluation.verdicts import Verdict
from mapl_flow.store.releases import Scores
from mapl_flow.store.trainings import TrainingRecord
from toy_task import TASKS as WORDS
from toy_task import toy_team

TASKS = [str(number) for number in range(20)]
EVAL = ("eval", "team.yaml", "--tasks", "tasks.txt", "--against", "base")
# For each version, a function from a task's number and a sample's to the reward, or to one of these.
PLAYS = {}
CRASH, BLOCK, UNSCORED = "crash", "block", "unscored"
ASKED = Counter()


def play(state, config):
    version, task = config["metadata"]["mapl_flow_version"], int(state["messages"][-1].content)
    ASKED[version, task] += 1
    answer = PLAYS[version](task, (ASKED[version, task] - 1) % 4)
    if answer == CRASH:
        raise RuntimeError("The answer cannot be parsed.")
    return {"messages": [("ai", interrupt("May I?") if answer == BLOCK else str(answer))]}


def said(task, run):
    return None if run.output == UNSCORED else float(run.output)


graph = StateGraph(MessagesState).add_node(play).add_edge(START, "play").compile()


@pytest.fixture
def team(store, monkeypatch):
    """With a version v1 that has no weights, as `PLAYS` says how it does."""
    # It stands for a provider, so a change to it is no edit of the app.
    monkeypatch.setattr("mapl_flow.evaluation.basis.team_hash", lambda _: "unedited")
    started = TrainingRecord(new_id(), "t", "script", "base", {}, None, None)
    store.trainings.begin(started)
    store.trainings.folder(started).mkdir(parents=True)
    store.trainings.finish(started, Version("t", "", "script", 1, {}, {}, {}, started.id))
    Path("app.py").write_text(f"from {__name__} import graph, said\n")
    Path("team.yaml").write_text("name: t\ngraph: app.py:graph\nreward: app.py:said\n")
    Path("tasks.txt").write_text("\n".join(TASKS))
    ASKED.clear()
    return Team(graph, name="t", reward=said)


def scored(team, tasks=TASKS, **plays):
    PLAYS.update(plays)
    version, *against = plays
    return evaluate(team, tasks, version=version, against=against[0] if against else None, progress=False)


def test_a_version_that_crashes_on_the_hard_half_scores_lower_everywhere(team, cli):
    PLAYS.update(base=lambda task, _: int(task < 18), v1=lambda task, _: 1 if task < 10 else CRASH)
    result = cli(*EVAL, "--json").json
    assert (result["n"], result["failed"], result["mean"], result["against"]["mean"]) == (20, 10, 0.5, 0.9)
    assert result["difference"]["mean"] == -0.4 and result["difference"]["ci95"][1] < 0
    compared = cli("compare", "team.yaml@base", "team.yaml", "--tasks", "tasks.txt", "--json").json["teams"][
        1
    ]
    listed = cli("versions", "list", "--json").lines[1]["evaluation"]
    assert (
        compared["difference"] == result["difference"]
        and compared["ci95"] == listed["ci95"] == result["ci95"]
    )
    words = "scored -0.400 ({:+.3f} to {:+.3f}) on 20 tasks".format(*result["difference"]["ci95"])
    refused = cli("promote", "v1")
    assert refused.code == 1 and words in refused.err and words in cli("versions", "show", "v1").out


def test_each_sample_that_crashes_counts(team, cli):
    PLAYS.update(base=lambda _, sample: int(sample < 3), v1=lambda _, sample: CRASH if sample else 1)
    shown = cli(*EVAL, "--samples", 4, "--concurrency", 1)
    assert "v1 scores lower than base" in shown.out and "-0.500" in shown.out
    assert "counts 60 failed runs as 0" in shown.err
    assert "reward 0.250  60 failed" in cli(*EVAL[:-2], "--samples", 4, "--concurrency", 1).err
    assert "It failed 60 of 80 runs, and base 0 of 80." in cli("promote", "v1").err


def test_a_crash_counts_as_the_lowest_reward_of_either_version(team):
    result = scored(
        team, v1=lambda task, _: CRASH if task < 5 else -1, base=lambda task, _: -9 if task else -2
    )
    assert result.mean == (5 * -9 + 15 * -1) / 20


def test_failing_more_often_is_made_up_for_only_by_a_sure_gain(team):
    assert (
        scored(team, v1=lambda task, _: 1 if task < 10 else CRASH, base=lambda task, _: int(task < 10)).mean
        == 0.5
    )
    with pytest.raises(MaplFlowError, match="It failed 10 of 20 runs, and base 0 of 20"):
        promote(team, "v1")
    scored(team, v1=lambda task, _: 1 if task else CRASH, base=lambda task, _: int(task < 10))
    assert promote(team, "v1") == "v1"


def test_a_sample_without_a_reward_is_left_out_on_both_sides(team):
    result = scored(team, v1=lambda task, _: 1 if task else UNSCORED, base=lambda task, _: 0 if task else 50)
    assert (result.n, result.against.n, result.against.mean, result.difference.mean) == (19, 19, 0, 1)
    found = Verdict.of({"a": [1, "left out", 0]}, {"a": [0, 1, 0]})
    assert (found.ours.mean, found.theirs.mean) == (0.5, 0)


def lost(how, tasks):
    return lambda task, _: how if task in tasks else 1


NO_VERDICT = [
    (lost(CRASH, range(20)), lost(CRASH, ()), "none of its runs ended with a reward"),
    (lost(BLOCK, range(3)), lost(CRASH, ()), "3 of its 20 runs were blocked"),
    (lost(UNSCORED, range(3)), lost(CRASH, ()), "3 of its 20 runs were left out"),
    (lost(UNSCORED, (0, 1)), lost(UNSCORED, (2,)), "6 of the two versions' 40 runs were left out"),
    (lost(CRASH, ()), lost(CRASH, range(20)), "base: none of its runs"),
]


@pytest.mark.parametrize(("v1", "base", "why"), NO_VERDICT)
def test_a_version_whose_evaluation_gave_no_verdict_is_not_promoted_until_one_does(team, cli, v1, base, why):
    PLAYS.update(v1=v1, base=base)
    for command in (EVAL, ("compare", "team.yaml@base", "team.yaml", "--tasks", "tasks.txt")):
        result = cli(*command)
        assert result.code == 1 and why in result.err and "scores" not in result.out
    refused = cli("promote", "v1")
    assert refused.code == 1 and "There is no verdict on v1" in refused.err
    assert "no verdict" in cli("versions", "list").out
    scored(team, v1=lambda *_: 1, base=lambda *_: 1)
    assert promote(team, "v1") == "v1"


def test_other_tasks_do_not_make_up_for_those_that_a_version_crashed_on(team, cli):
    with pytest.raises(MaplFlowError):
        scored(team, TASKS[:15], v1=lambda *_: CRASH, base=lambda *_: 1)
    assert cli("versions", "list", "--json").lines[0]["problem"] is None
    scored(team, TASKS[15:], v1=lambda *_: 1, base=lambda *_: 1)
    with pytest.raises(MaplFlowError, match="Evaluate it again, on the same tasks"):
        promote(team, "v1")


def test_an_earlier_score_does_not_make_up_for_a_version_that_is_never_called(team, store):
    for version, outcome in [("base", 1.0), ("v1", 1.0), ("v1", ["uncalled"])]:
        store.releases.add_scores(Scores("t", version, "r", None, dict.fromkeys("ab", outcome)))
    with pytest.raises(MaplFlowError, match="never called"):
        promote(team, "v1")


def test_an_outage_before_the_candidates_evaluation_erases_no_baseline(team):
    scored(team, base=lambda *_: 1)
    scored(team, base=lost(CRASH, range(18)))
    scored(team, v1=lambda task, _: int(task % 2))
    with pytest.raises(MaplFlowError, match=r"scored -0\.500"):
        promote(team, "v1")


def test_a_gap_in_the_live_versions_released_scores_is_no_win_for_another(team, store):
    for version, scores in [("base", [1.0] * 5 + [None] * 15), ("v1", [0.7] * 20)]:
        store.releases.add_scores(Scores("t", version, "r", None, dict(zip(TASKS, scores, strict=True))))
    with pytest.raises(MaplFlowError, match="no verdict on v1 against base"):
        promote(team, "v1")


def test_the_list_of_versions_has_one_floor_for_all(team, cli):
    result = scored(
        team, v1=lambda task, _: CRASH if task < 10 else -1, base=lambda task, _: -2 if task else -9
    )
    listed = [line["evaluation"]["mean"] for line in cli("versions", "list", "--json").lines]
    assert listed == [result.against.mean, result.mean] == [-2.35, -5]


@pytest.mark.parametrize(("v1", "base", "why"), NO_VERDICT)
def test_an_evaluation_with_no_verdict_replaces_no_earlier_one(team, v1, base, why):
    scored(team, v1=lambda *_: 0, base=lambda *_: 1)
    with pytest.raises(MaplFlowError, match=why):
        scored(team, v1=v1, base=base)
    with pytest.raises(MaplFlowError, match=r"v1 scored -1\.000 .* on 20 tasks"):
        promote(team, "v1")


def test_a_partial_outage_does_not_undo_the_score_that_held_a_version_back(team):
    scored(team, v1=lambda task, _: int(task % 2), base=lambda *_: 1)
    assert scored(team, base=lost(CRASH, range(18))).mean == 0.1
    with pytest.raises(MaplFlowError, match=r"scored -0\.500 .* its earlier scores count"):
        promote(team, "v1")
    scored(team, base=lambda *_: 0)
    assert promote(team, "v1") == "v1"


def test_the_live_versions_failures_count_if_it_held_nothing_back(team):
    scored(team, base=lambda *_: 1)
    scored(team, v1=lambda task, _: int(task > 0), base=lost(CRASH, range(10)))
    assert promote(team, "v1") == "v1"


def test_scores_in_the_released_form_still_hold_a_version_back(team, store):
    for version, scores in [("base", [1, 1]), ("v1", [1, None]), ("base", [None, None])]:
        store.releases.add_scores(Scores("t", version, "r", None, dict(zip("ab", scores, strict=True))))
    with pytest.raises(MaplFlowError, match=r"scored -0\.500 .* It failed 1 of 2 runs"):
        promote(team, "v1")


def test_a_verdict_needs_a_call_to_what_the_version_changes(model, provider, store, cli, caplog):
    version = train("magrpo", toy_team(model), tasks=WORDS[:2], steps=1)
    low, up = (Agent(name, model, max_tokens=2) for name in version.artifacts)
    own = ChatOpenAI(model="gpt-4o-mini", base_url=provider.url, api_key="none")

    def app(**nodes):
        steps = [(name, lambda s, m=chat: {"messages": m.invoke("one")}) for name, chat in nodes.items()]
        built = StateGraph(MessagesState).add_sequence(steps).add_edge(START, steps[0][0]).compile()
        return Team(built, name="toy", agents=[low, up], reward=lambda task, run: 1)

    for team, why in [
        (app(other=own), "changes low, up, which no run called"),
        (app(low=low, up=own), 'trained the agent "up", and the model .*gpt-4o-mini gave all of its answers'),
    ]:
        for sides in ({"version": "v1"}, {"version": "v1", "against": "base"}, {"against": "v1"}):
            with pytest.raises(MaplFlowError, match=why):
                evaluate(team, ["a", "b"], **sides)
    refused = cli("promote", "v1")
    assert refused.code == 1 and "what it changes was never called" in refused.err
    assert json.loads(cli("versions", "show", "v1", "--json").out)["evaluation"] is None

    assert evaluate(app(low=low), ["a", "b"], version="v1", against="base").mean == 1
    assert "No run called up" in caplog.text and promote("toy", "v1") == "v1"


def test_a_student_answers_for_the_graphs_own_model_and_is_scored_on_its_logged_prompts(
    model, provider, store
):
    declared = provider.agent("billing", max_tokens=2)
    own = ChatOpenAI(model="gpt-4o-mini", base_url=provider.url, api_key="none")

    def app(chat):
        built = StateGraph(MessagesState).add_node(
            "billing", lambda s: {"messages": chat.invoke(s["messages"])}
        )
        return Team(built.add_edge(START, "billing").compile(), name="desk", agents=[declared])

    with record(store):
        app(own).batch([*"abcdefgh"])
    train("sft", app(own), agent="billing", student=model, steps=1, holdout=0.5, progress=False)
    provider.requests.clear()
    for chat in (own, declared):
        app(chat).with_version("v1").invoke("a")
        assert evaluate(app(chat), agent="billing", version="v1", progress=False).n
    assert not provider.requests
    assert promote("desk", "v1") == "v1"
