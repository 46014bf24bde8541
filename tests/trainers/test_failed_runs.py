"""Whose fault a failed run is, and what training makes of it."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from string import ascii_lowercase

import pytest
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from judges import by_length
from mapl_flow import Agent, Call, Feedback, Judge, Preference, Run, Task, Team, record, train
from mapl_flow.core.failures import fault_of, floored
from mapl_flow.data.feedback.groups import by_task, group_runs
from mapl_flow.data.feedback.pairs import best_pairs, pairs_by_task
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.rewards.learned import RewardModel
from mapl_graphs.routers.decisions import logged_decisions
from provider import error
from toy_task import Steps

TASKS = ["0", "1", "2", "3"]


class Answer(BaseModel):
    value: int


def one_node(node):
    return StateGraph(MessagesState).add_node("a", node).add_edge(START, "a").compile()


def recorded(store, ask):
    with record(store) as recording, suppress(Exception):
        one_node(lambda state: ask(state["messages"]) and {}).invoke({"messages": "x"})
    return store.run(recording.run_ids[0])


@pytest.mark.parametrize("client", ["ours", "theirs"])
@pytest.mark.parametrize(("status", "fault"), [(500, "outside"), (429, "outside"), (400, "team")])
def test_a_providers_fault_is_not_the_teams_unless_it_refused_the_prompt(
    store, provider, client, status, fault
):
    provider.answer = lambda _: error(status)
    theirs = ChatOpenAI(model="m", base_url=provider.url, api_key="k", max_retries=0)
    model = provider.agent("a", max_retries=0) if client == "ours" else theirs

    def ask(messages):
        try:
            return model.invoke(messages)
        except Exception as cause:
            raise RuntimeError("The app's own words.") from cause

    assert fault_of(recorded(store, ask)) == fault


def test_an_answer_that_the_client_cannot_parse_is_the_teams_fault(store, provider):
    provider.answer = lambda _: "I am not sure."
    model = ChatOpenAI(model="m", base_url=provider.url, api_key="k").with_structured_output(Answer)
    run = recorded(store, model.invoke)
    assert (run.calls[0].status, fault_of(run)) == ("failed", "team")


def test_a_fault_that_a_fallback_made_up_for_excuses_no_later_crash(store, provider):
    provider.answer = lambda request: error(500) if request["model"] == "down" else "no number"
    down, up = (
        ChatOpenAI(model=m, base_url=provider.url, api_key="k", max_retries=0) for m in ("down", "up")
    )
    run = recorded(store, lambda messages: int(down.with_fallbacks([up]).invoke(messages).text))
    assert ([call.status for call in run.calls], fault_of(run)) == (["failed", "ok"], "team")


def run_of(name, reward=None, status="ok", calls=()):
    feedback = () if reward is None else (Feedback(reward, "function", "r"),)
    return Run(name, "t", Task("x"), status=status, outputs={"a": name}, feedback=feedback, calls=calls)


OUTAGE = Call("c", "a", "a#0:0", status="failed", error="InternalServerError: down")


@pytest.mark.parametrize(("low", "floor"), [(0.4, 0), (-2, -2)])
def test_a_failed_run_gets_the_floor_and_wins_nothing_whatever_its_reward(low, floor):
    ended = [run_of("high", 0.9), run_of("low", low)]
    others = [
        run_of("crash", 5, "failed"),
        run_of("outage", 5, "failed", (OUTAGE,)),
        run_of("held", 5, "blocked"),
    ]
    (group,), counts = group_runs([*ended, *others])
    assert dict(zip((run.id for run in group.runs), group.rewards, strict=True)) == {
        "high": 0.9,
        "low": low,
        "crash": floor,
    }
    assert (counts.failed, counts.usable) == (3, 3)

    stated = [Preference(run.id, "low", name=run.id) for run in others]
    (pairs,) = pairs_by_task([*ended, *others], [group], stated, 9, "winner").values()
    for found in (pairs, best_pairs(ended, others, 9, "gap")):
        assert {pair.winner.id for pair in found} <= {"high", "low"}
        assert {pair.loser.id for pair in found} - {"low"} == {"crash"}


def test_a_crash_on_a_task_of_its_own_is_worth_no_more_than_any_answer():
    crash = replace(run_of("crash", None, "failed"), task=Task("another"))
    assert [run.reward for run in floored([run_of("a", -1), run_of("b", -3), crash])] == [-1, -3, -3]


def test_a_crash_after_a_routers_choice_counts_against_the_chosen_agent():
    draw = Call(
        "d", "router", "r#0:0", "choice", settings={"options": ["a", "b"], "probabilities": [0.5, 0.5]}
    )
    runs = [
        run_of("fine", -1, calls=(replace(draw, output="a"),)),
        run_of("crash", 5, "failed", (replace(draw, output="b"),)),
        run_of("outage", None, "failed", (replace(draw, output="b"), OUTAGE)),
    ]
    decided, lost = logged_decisions(runs, "r")
    assert [(one.chosen, one.reward) for _, one in decided] == [("a", -1), ("b", -1)]
    assert lost == {"failed after choosing b": 1}


def parsing_team(model, reward=lambda task, run: 1.0):
    """Its parser takes only an answer that starts with a small letter, and every such answer scores alike."""
    agent = Agent("a", model, max_tokens=1)

    def node(state):
        answer = agent.invoke(state["messages"])
        if not answer.text or answer.text[0] not in ascii_lowercase:
            raise ValueError("cannot parse the answer")
        return {"messages": answer}

    return Team(one_node(node), name="parsed", agents=[agent], reward=reward)


def crashes(team, store):
    runs = list(Rollouts(team, [Task(text) for text in TASKS], store, "eval", 16, seed=1))
    return sum(run.status == "failed" for run in runs) / len(runs)


@pytest.mark.parametrize(
    ("algorithm", "logged"), [("magrpo", False), ("madpo", False), ("madpo", True), ("collm-dc", False)]
)
def test_training_teaches_an_agent_not_to_crash_the_parser(store, make_model, algorithm, logged):
    team = parsing_team(make_model(letters="a3012bB:A"))
    if logged:
        list(Rollouts(team, [Task(text) for text in TASKS], store, "live", 8, seed=0))
    settings = {"steps": 6, "samples": 8, "learning_rate": 0.02, "progress": False}
    version = train(algorithm, team, tasks=None if logged else TASKS, store=store, **settings)
    assert crashes(team.with_version(version), store) < crashes(team, store) / 2


APP = f"""
import json, mapl_flow
from {__name__} import parsing_team
def build(agents): return parsing_team(agents["a"].model).graph
def reward(task, run): return 1.0
class Steps(mapl_flow.Hooks):
    def on_step(self, step, metrics): json.dump(dict(metrics), open("step.json", "w"))
"""


def test_the_command_counts_crashes_in_a_steps_reward(cli, store, make_model):
    Path("app.py").write_text(APP)
    agents = f"agents: {{a: {{model: {make_model(letters='a3012bB:A')}, max_tokens: 1}}}}"
    Path("team.yaml").write_text(
        f"graph: app.py:build\nreward: app.py:reward\nhooks: [app.py:Steps]\n{agents}"
    )
    Path("tasks.txt").write_text("\n".join(TASKS))
    done = cli("train", "magrpo", "team.yaml", "--tasks", "tasks.txt", "--steps", 1, "--samples", 8)
    assert done.code == 0, done.err
    metrics = json.loads(Path("step.json").read_text())
    assert 0 < metrics["failed"] < 32
    assert metrics["reward"] == pytest.approx(1 - metrics["failed"] / 32)


def test_a_crash_loses_a_comparison_without_the_judge_being_asked(store, make_model, provider):
    provider.answer = by_length
    judge = Judge("openai/judge", "Which is longer?", api_base=provider.url)
    team, steps = parsing_team(make_model(letters="a3012bB:A"), judge), Steps()
    train("madpo", team, tasks=TASKS, store=store, steps=1, samples=8, hooks=[steps], progress=False)
    ends = [(store.run(one.winner).status, store.run(one.loser).status) for one in store.preferences()]
    assert set(ends) == {("ok", "failed")}
    assert steps.metrics[0]["pairs"] == len(ends)


def test_a_logged_run_that_a_provider_failed_is_in_no_pair(store, model, provider):
    answers = iter(["good", "good", "unlucky", error(500), "garbled", "garbled"])
    provider.answer = lambda _: next(answers)

    def team_of(first):
        second = provider.agent("b", max_retries=0)

        def node(state):
            said = [agent.invoke(state["messages"]) for agent in (first, second)]
            assert said[0].text != "garbled"
            return {"messages": said}

        return Team(one_node(node), name="t", agents=[first, second], reward=lambda task, run: 1.0)

    with record(store) as recording:
        for _ in range(3):
            with suppress(Exception):
                team_of(provider.agent("a")).invoke("x")
    good, _, garbled = recording.run_ids
    version = train("madpo", team_of(Agent("a", model)), store=store, steps=1, progress=False)
    assert set(version.runs) == {good, garbled}


def unlucky_team(model, provider):
    """An "a" crashes the parser. After a "b" the provider is down, which the app catches."""
    provider.answer = lambda request: error(500) if request["messages"][-1]["content"] == "b" else "fine"
    agent, helper = Agent("a", model, max_tokens=1), provider.agent("helper", max_retries=0)

    def node(state):
        answer = agent.invoke(state["messages"])
        assert answer.text != "a"
        with suppress(Exception):
            helper.invoke(answer.text or "-")
        return {"messages": answer}

    def reward(task, run):
        return 0.5 if run.output == "b" else 1.0

    return Team(one_node(node), name="t", agents=[agent, helper], reward=reward)


def test_a_rounds_reward_counts_crashes_and_no_caught_outage(store, make_model, provider):
    team, steps = unlucky_team(make_model(letters="abc"), provider), Steps()
    train("mapl", team, tasks=TASKS, comparator="base", steps=1, samples=6, hooks=[steps], progress=False)
    for key, is_base in (("round/reward", False), ("round/comparator/reward", True)):
        runs = [run for run in store.runs() if (run.version == "base") == is_base]
        counted = [run.status == "ok" for run in runs if run.output != "b"]
        assert 0 < sum(counted) < len(counted) < len(runs)
        assert steps.metrics[0][key] == pytest.approx(fmean(counted))


def test_a_reward_models_mean_counts_crashes_and_no_caught_outage(store, make_model, provider):
    team, steps = unlucky_team(make_model(letters="abc"), provider), Steps()
    version = train("marlhf", team, tasks=TASKS, steps=1, reward_epochs=1, hooks=[steps], progress=False)
    model, counted = RewardModel(version.artifacts["reward_model"].path), []
    runs = [run for run in store.runs() if run.version != "base"]
    for own in by_task(run for run in runs if run.output != "b"):
        scores = [model(run.task, run) for run in own if run.status == "ok"]
        counted += scores + [min(0, *scores)] * (len(own) - len(scores))
    assert {"failed", "ok"} == {run.status for run in runs} and len(counted) < len(runs)
    assert steps.metrics[0]["reward"] == pytest.approx(fmean(counted), abs=1e-4)


def test_an_outage_that_the_app_caught_does_not_count_against_the_chosen_agent():
    settings = {"options": ["a", "b"], "probabilities": [0.5, 0.5]}
    draw = Call("d", "router", "r#0:0", "choice", output="a", settings=settings)
    runs = [run_of("before", 1, calls=(OUTAGE, draw)), run_of("after", 0, calls=(draw, OUTAGE))]
    decided, lost = logged_decisions(runs, "r")
    assert ([run.id for run, _ in decided], lost) == (["before"], {"failed after choosing a": 1})
