"""An interval counts a conversation once, and no verdict rests on the runs that happened to end."""

import random

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from apps import ask, chain, chat, speaker
from mapl_flow import Task, Team, credit, evaluate, new_version, record
from mapl_flow.evaluation.basis import conversations_of
from mapl_flow.evaluation.standings import scored, standings
from mapl_flow.evaluation.verdicts import Verdict
from provider import calls_to


def agrees(task, run):
    return float(run.output == "yes")


@pytest.mark.parametrize("has_memory", [True, False])
def test_five_conversations_give_no_sure_gain_however_many_turns_they_have(has_memory, provider, store):
    provider.answer = lambda request: "yes" if "Agree." in str(request["messages"]) else "no"
    graph = create_agent(
        chat(provider.url), name="helper", checkpointer=InMemorySaver() if has_memory else None
    )
    team = Team(graph, name="desk", reward=agrees)
    with record(store):
        for turn in range(20):
            team.invoke({"messages": f"turn {turn}"}, {"configurable": {"thread_id": str(turn % 5)}})
    new_version(team, {"helper": {"instructions": "Agree."}}, store=store)
    result = evaluate(team, "logged", version="v1", against="base", progress=False)
    units = 5 if has_memory else 20
    right = Verdict.of(*({str(unit): [score] for unit in range(units)} for score in (1.0, 0.0)))
    assert (result.n, result.ci95, result.difference.ci95) == (20, right.ours.ci95, right.difference.ci95)
    stored = store.releases.scores("desk")
    assert standings(stored, "v1", "base")[0].verdict.difference.ci95 == result.difference.ci95
    assert next(scored(stored, "v1"))[1].ci95 == result.ci95


def test_the_turns_in_a_file_are_one_conversation_and_shared_examples_are_none(store):
    def task(*said, **fields):
        earlier = [{"role": role, "content": text} for text in said[:-1] for role in ("user", "assistant")]
        return Task(said[-1], fields, tuple(earlier))

    turns = [task("Hi"), task("Hi", "Refund"), task("Hi", "Refund", "Thanks")]
    apart = [task("2+2", "3+3"), task("2+2", "4+4"), task("Sum up", text="a"), task("Sum up", text="b")]
    found = conversations_of(store, "desk", [*turns, *apart])
    assert len({found[one.id] for one in turns}) == 1 and len(set(found.values())) == 5


def test_equal_versions_seldom_differ_surely_on_conversations_of_any_length():
    rng, sure = random.Random(0), 0
    for _ in range(200):
        keys = {f"{talk}.{turn}": str(talk) for talk in range(20) for turn in range(rng.randint(1, 12))}
        passed = [{talk: float(rng.random() < 0.5) for talk in keys.values()} for _ in range(2)]
        verdict = Verdict.of(*({task: [own[talk]] for task, talk in keys.items()} for own in passed), keys)
        sure += bool(verdict.sign)
        assert 0 <= verdict.ours.ci95[0] < verdict.ours.ci95[1] <= 1
    assert sure <= 10


def test_credit_gives_no_verdict_from_the_replays_that_did_not_need_the_agent(provider, store):
    llm = chat(provider.url)
    provider.answer = lambda request: "7" if speaker(request) == "extractor" else "yes"

    def write(state):
        order = int(state["notes"][-1]) if int(state["input"]) % 3 else 0
        return {"output": ask(llm, "writer", order).text}

    graph = chain(
        ("extractor", lambda state: {"notes": [ask(llm, "extractor", state["input"]).text]}),
        ("writer", write),
    )
    with record(store):
        graph.batch([{"input": str(number)} for number in range(12)])
    own = credit(graph, list(store.runs()), reward=agrees, progress=False).agents["extractor"]
    assert (own.n, own.missing, own.ci95, own.verdict) == (4, 8, None, None)


class Route(BaseModel):
    team: str


def test_an_agent_alone_is_made_to_call_a_tool_if_it_was_in_the_log(provider, store):
    provider.answer = lambda one: calls_to(("Route", {"team": "a"})) if one.get("tool_choice") else "A."
    agent = provider.agent("triage")

    def triage(state):
        return {"messages": ("ai", agent.with_structured_output(Route).invoke(state["messages"]).team)}

    graph = StateGraph(MessagesState).add_node(triage).add_edge(START, "triage").compile()
    team = Team(graph, name="desk", agents=[agent])
    with record(store) as recording:
        team.invoke({"messages": "Refund"})
    store.add_reward(recording.run_ids[0], True)
    assert evaluate(team, agent="triage", progress=False).mean == 1
