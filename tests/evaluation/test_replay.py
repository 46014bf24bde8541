import asyncio
import json
import operator
import re
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from datetime import date
from enum import Enum
from itertools import count
from typing import Annotated, TypedDict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

import apps
import mapl_graphs
from apps import THREAD, Notes, ask, brain, chain, chat, ending, noting, speaker
from mapl_flow import Agent, InputError, Store, Team, choose, record, replay, train
from mapl_flow.runtime.state_codec import Decoder, encode
from mapl_graphs import routing, sequential
from toy_task import toy_team


@pytest.fixture
def llm(provider):
    provider.answer = brain()
    return chat(provider.url)


@pytest.fixture
def log(store, provider):
    """Runs a graph on each input in turn, and returns the last run."""

    def run(graph, *inputs, config=THREAD, redact=None, **options):
        with record(store, redact=redact) as recording:
            for input in inputs:
                graph.invoke(input, config, **options)
        provider.requests.clear()
        return store.run(recording.run_ids[-1])

    return run


class Tier(Enum):
    GOLD = 1


def called(provider):
    return sorted(map(speaker, provider.requests))


def first(_task, options):
    return {"a": 1}


STRUCTURES = {
    "single": ("a", {}, []),
    "parallel": ("abc", {"aggregator": "c"}, ["c"]),
    "sequential": ("abc", {}, ["b", "c"]),
    "discussion": ("abc", {"judge": "c"}, ["b", "c"]),
    "planner_solver_critic": ("abc", {"max_revisions": 1}, ["b", "b", "c", "c"]),
    "moa": ("abc", {}, ["b", "c"]),
    "routing": ("abc", {"router": "c"}, ["c"]),
    "routing, one answers": ("abc", {"router": first, "propose": False}, []),
    "centralized": ("ab", {}, []),
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_structure_replays_for_nothing_and_a_change_calls_its_dependents(structure, provider, llm, log):
    names, options, dependents = STRUCTURES[structure]
    agents = [provider.agent(name, system=name) for name in names]
    team = getattr(mapl_graphs, structure.split(",")[0])(agents, checkpointer=InMemorySaver(), **options)
    run = log(team, "earlier", "now")

    again = replay(team, run)
    assert (called(provider), again.drift, again.output, again.outputs) == ([], (), run.output, run.outputs)
    changed = replay(team, run, replace={next(iter(team.agents)): "<a>changed</a>"})
    assert (called(provider), changed.drift, changed.status) == (dependents, (), "ok")
    assert "changed" in changed.outputs["a"]


def merge(old, new):
    return {**old, **new}


class Said(TypedDict):
    said: Annotated[dict, merge]


@st.composite
def random_graphs(draw):
    """Each node waits for some earlier ones, reads some of those, and is of one of four kinds."""
    nodes = {}
    for i in range(draw(st.integers(2, 6))):
        after = draw(st.sets(st.sampled_from(sorted(nodes)), max_size=3)) if nodes else set()
        reads = draw(st.sets(st.sampled_from(sorted(after)))) if after else set()
        nodes[f"n{i}"] = (
            sorted(after),
            sorted(reads),
            draw(st.sampled_from(["plain", "twice", "sub", "send"])),
        )
    return nodes, draw(st.sampled_from(sorted(nodes)))


def build_random(nodes, llm):
    def node_of(name, reads, kind):
        def plain(state):
            text = ask(llm, name, [state["said"][other] for other in reads]).text
            return {"said": {name: ask(llm, name, text).text if kind == "twice" else text}}

        inner = StateGraph(Said).add_node(name, plain)
        if kind == "send":
            return inner.add_conditional_edges(START, lambda state: [Send(name, state)] * 2).compile()
        return inner.add_edge(START, name).compile() if kind == "sub" else plain

    graph = StateGraph(Said)
    for name, (after, reads, kind) in nodes.items():
        graph.add_node(name, node_of(name, reads, kind)).add_edge(after or START, name)
    return graph.compile()


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(random_graphs())
def test_in_any_graph_a_change_is_paid_for_by_exactly_those_who_read_it(provider, llm, log, drawn):
    nodes, changed = drawn
    graph = build_random(nodes, llm)
    run = log(graph, {"said": {}})
    agents = {call.id: call.agent for call in run.calls}
    for name, (after, _, _) in nodes.items():
        assert {agents[p] for call in run.calls if call.agent == name for p in call.parents} - {name} == set(
            after
        )
    assert (replay(graph, run).output, called(provider)) == (run.output, [])

    reached, expected = {changed}, []
    for name, (_, reads, kind) in nodes.items():
        if reached & set(reads):
            reached.add(name)
            expected += [name] * (2 if kind in ("twice", "send") else 1)
    assert replay(graph, run, replace={changed: "other"}).drift == ()
    assert called(provider) == expected


def test_what_is_read_from_another_branch_is_a_parent_too(llm, log):
    graph = StateGraph(Notes).add_node("a", noting(llm, "a")).add_node("b", noting(llm, "b"))
    graph.add_node("c", noting(llm, "c", lambda state: state["notes"]))
    run = log(graph.add_edge(START, "a").add_edge(START, "b").add_edge("a", "c").compile(), {"input": "x"})
    assert {call.agent for call in run.calls if call.id in run.calls[-1].parents} == {"a", "b"}


def test_turn_five_is_replayed_with_its_history_and_the_thread_is_untouched(provider, llm, log, store):
    with SqliteSaver.from_conn_string("threads.db") as saver:
        graph = apps.conversation(llm).copy({"checkpointer": saver})
        log(graph, *({"messages": [("user", f"turn {i}")]} for i in range(1, 8)))
        before = list(graph.get_state_history(THREAD))
        fifth = list(store.runs(thread="t"))[4]
        # A graph that is built without the server's checkpointer is replayed as well.
        for own in (graph, graph.copy({"checkpointer": None})):
            again = replay(own, fifth, resample=["talk"])
            assert provider.requests[-1]["messages"] == list(fifth.calls[0].messages)
            assert again.output != fifth.output
        assert [m["content"] for m in fifth.calls[0].messages[1::2]] == [f"turn {i}" for i in range(1, 6)]
        assert list(graph.get_state_history(THREAD)) == before
        assert len(list(saver.list(None))) == len(before)


def test_a_subgraphs_own_memory_is_restored(provider, llm, log):
    class Private(TypedDict):
        seen: Annotated[list, operator.add]
        output: str

    def remember(state):
        return {"seen": [text := ask(llm, "inner", state["seen"]).text], "output": text}

    inner = StateGraph(Private).add_node(remember).add_edge(START, "remember").compile(checkpointer=True)
    graph = chain(("inner", inner), checkpointer=InMemorySaver())
    run = log(graph, {"input": "1"}, {"input": "2"})
    assert "number 0" in run.calls[0].messages[1]["content"]
    assert (replay(graph, run).output, called(provider)) == (run.output, [])


def test_a_prompt_that_differs_before_any_change_is_pointed_out(provider, llm, log, caplog):
    ticket = ["a41"]

    def marked(state):
        return {"notes": [ask(llm, "marked", f"Ticket {ticket[0]}. {state['input']}").text]}

    graph = chain(("plan", noting(llm, "plan")), ("marked", marked), ("last", ending(llm)))
    run = log(graph, {"input": "Why?"})
    ticket[0] = "b77"
    again = replay(graph, run)
    assert again.drift == (
        'marked#0:0 (marked): message 2 (user) read "Ticket a41. Why?" and now "Ticket b77. Why?".',
    )
    assert (called(provider), again.drift[0] in caplog.text) == (["last", "marked"], True)
    assert Store().run(again.id).drift == again.drift

    provider.requests.clear()
    same = replay(graph, run, normalize=lambda text: re.sub(r"Ticket \w+", "Ticket", text))
    assert (same.drift, same.output, called(provider)) == ((), run.output, [])


def test_another_graphs_run_is_refused_before_any_call(provider, llm, log):
    run = log(chain(("a", noting(llm, "a"))), {"input": "x"})
    with pytest.raises(InputError, match="This graph has none of them"):
        replay(chain(("b", noting(llm, "b"))), run)
    assert not provider.requests


def test_another_model_or_another_output_is_pointed_out(llm, log):
    graph = chain(("last", ending(llm)))
    run = log(graph, {"input": "x"})
    other = chain(("last", ending(llm.model_copy(update={"model_name": "newer"}))))
    assert replay(other, run).drift == ('last#0:0 (last): its model was "gpt-4o-mini" and is now "newer".',)
    turn = count()
    counting = chain(("count", lambda _: {"output": str(next(turn))}))
    assert replay(counting, log(counting, {"input": "x"})).drift == (
        'With the same calls, the output read "0" and now "1".',
    )


def test_the_same_prompt_to_two_models_at_once_gets_each_its_own_answer(provider, llm, log):
    models = [llm, llm.model_copy(update={"model_name": "small"})]

    def both(state):
        models.reverse()
        return {"output": str(sorted((model.model_name, ask(model, "both", "x").text) for model in models))}

    graph = chain(("both", both))
    run = log(graph, {"input": "x"})
    assert (replay(graph, run).output, called(provider)) == (run.output, [])


def test_a_call_that_its_node_gave_up_on_times_out_again(provider, llm, store):
    released = threading.Event()
    provider.answer = lambda _: released.wait(20) and "late"

    async def impatient(state):
        try:
            return {"output": (await asyncio.wait_for(llm.ainvoke("x"), 0.3)).text}
        except TimeoutError:
            return {"output": "gave up"}

    graph = chain(("impatient", impatient))
    with record(store):
        asyncio.run(graph.ainvoke({"input": "x"}))
    released.set()
    again = replay(graph, next(store.runs()))
    assert (again.output, again.drift, again.calls[0].answered_by) == ("gave up", (), "log")


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.recursive(
        st.none() | st.integers() | st.text() | st.dates() | st.binary() | st.uuids() | st.sampled_from(Tier),
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner)
            | st.lists(inner).map(deque)
            | st.frozensets(st.text())
            | st.dictionaries(st.sampled_from(["$", "of", "a", 1]), inner)
            | st.text().map(Counter)
            | st.dictionaries(st.text(), inner).map(lambda items: defaultdict(list, items))
        ),
        max_leaves=8,
    )
)
def test_a_value_comes_back_from_json_equal_and_of_its_type(value):
    restored = Decoder([], {})(json.loads(json.dumps(encode(value))))
    assert (restored, type(restored)) == (value, type(value))


def test_a_node_that_was_added_or_removed_is_pointed_out(llm, log):
    a, b = ("a", noting(llm, "a")), ("b", noting(llm, "b"))
    assert replay(chain(a, b), log(chain(a), {"input": "x"})).drift == (
        "b#0:0 (b) is not in the logged run.",
    )
    assert replay(chain(a), log(chain(a, b), {"input": "x"})).drift == ("b#0:0 (b) was not called again.",)


def test_a_redacted_run_is_compared_after_the_same_redaction(provider, llm, log):
    def redact(text):
        return re.sub(r"\w+@\w+\.test", "[email]", text)

    graph = chain(("a", noting(llm, "a", lambda _: ["Sign as desk@shop.test"])), ("last", ending(llm)))
    run = log(graph, {"input": "I am kim@home.test"}, redact=redact)
    assert (replay(graph, run, redact=redact).output, called(provider)) == (run.output, [])
    assert "Sign as [email]" in replay(graph, run).drift[0]


class Customer(BaseModel):
    tier: Tier
    since: date
    orders: tuple[int, ...]


class Typed(BaseModel):
    customer: Customer
    output: str = ""


@dataclass
class Context:
    language: str
    api_key: str
    client: object


def test_typed_state_config_and_context_are_restored_without_their_credentials(provider, llm, log, tmp_path):
    def greet(state, config, runtime: Runtime[Context]):
        facts = [
            repr(state.customer),
            config["metadata"]["plan"],
            config["configurable"]["is_authorized"],
            config["configurable"]["user"],
            runtime.context.language,
        ]
        return {"output": ask(llm, "greet", facts).text}

    graph = StateGraph(Typed, context_schema=Context).add_node(greet).add_edge(START, "greet").compile()
    state = Typed(customer=Customer(tier=Tier.GOLD, since=date(2020, 1, 2), orders=(1, 2)))
    config = {
        "configurable": {"user": "kim", "service_token": "hunter2", "db": "postgresql://me:hunter2@db/x"}
    }
    config = {"configurable": {**config["configurable"], "is_authorized": True}, "metadata": {"plan": "free"}}
    run = log(graph, state, config=config, context=Context("fr", "hunter2", object()))
    assert (replay(graph, run).output, called(provider)) == (run.output, [])
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.glob(".mapl-flow/store.db*"))

    replay(graph, run, config={"configurable": {"user": "lee"}}, context=Context("de", "", None))
    assert "'lee', 'de'" in provider.requests[0]["messages"][1]["content"]


def test_parallel_interrupts_each_get_their_own_answer_again(llm, store):
    def asking(name):
        return lambda state: {"notes": [f"{name} {interrupt(name)}"]}

    graph = StateGraph(Notes).add_node("last", ending(llm))
    for name in "ab":
        graph.add_node(name, asking(name)).add_edge(START, name)
    graph = graph.add_edge(["a", "b"], "last").compile(InMemorySaver())
    with record(store):
        waiting = graph.invoke({"input": "x"}, THREAD)["__interrupt__"]
        graph.invoke(Command(resume={one.id: one.value.upper() for one in waiting}), THREAD)
    (run,) = store.runs()
    again = replay(graph, run)
    assert (again.drift, again.output) == ((), run.output)
    assert again.calls[0].messages[1]["content"] == "['a A', 'b B']"


def test_a_persons_edit_of_the_state_is_repeated_only_while_nothing_has_changed(provider, llm, store):
    nodes = ("plan", noting(llm, "plan")), ("last", ending(llm))
    graph = chain(*nodes, checkpointer=InMemorySaver(), interrupt_before=["last"])
    with record(store):
        graph.invoke({"input": "x"}, THREAD)
        graph.invoke(None, graph.update_state(THREAD, {"notes": ["by hand"]}))
    (run,) = store.runs()
    again = replay(graph, run)
    assert (again.drift, again.output, len(provider.requests)) == ((), run.output, 2)
    changed = replay(graph, run, replace={"plan": "other"})
    assert (changed.status, "no answer that holds" in changed.error) == ("interrupted", True)


def test_a_draw_is_logged_repeated_and_can_be_forced(provider, llm, log):
    agents = [provider.agent(name, system=name) for name in "ab"]
    team = routing(agents, router=lambda *_: [0.25, 0.75], propose=False)
    run = log(team, "x")
    draw, answer = run.calls
    assert (draw.kind, draw.agent, draw.output, answer.parents) == (
        "choice",
        "router",
        answer.agent,
        (draw.id,),
    )
    assert draw.settings == {"options": ["a", "b"], "probabilities": [0.25, 0.75]}
    assert {replay(team, run).output for _ in range(8)} == {run.output}

    other = "ab".replace(answer.agent, "")
    assert list(replay(team, run, replace={"router": other}).outputs) == called(provider) == [other]
    with pytest.raises(InputError, match='cannot choose "c"'):
        replay(team, run, replace={"router": "c"})


def test_choose_follows_its_probabilities_outside_any_run():
    assert {choose(["never", "always"], [0, 1]) for _ in range(50)} == {"always"}
    assert {choose([1, 2]) for _ in range(200)} == {1, 2}
    with pytest.raises(InputError, match="add up to 1"):
        choose(["a", "b"], [2, 3])


def test_calls_made_together_find_their_own_answers_in_any_order(provider, llm, log):
    turn = count()

    def fan(state):
        order = [0, 1, 2] if next(turn) == 0 else [2, 0, 1]
        answers = llm.batch([[SystemMessage("fan"), HumanMessage(str(i))] for i in order])
        return {"output": str(sorted(zip(order, (answer.text for answer in answers), strict=True)))}

    graph = chain(("fan", fan))
    run = log(graph, {"input": "x"})
    assert (replay(graph, run).output, called(provider)) == (run.output, [])


def test_a_redrawn_local_call_has_its_old_random_numbers_and_a_resampled_one_new(model, log):
    calls = count()

    def spaced(state):
        # The tokens of the prompt stay as they were, and the log cannot answer.
        return {"output": agent.invoke([HumanMessage("go", name=f"n{next(calls)}")]).text}

    agent = Agent("a", model, max_tokens=12)
    team = Team(chain(("node", spaced)), name="t", agents=[agent])
    run = log(team, "x")
    again = replay(team, run)
    assert (again.calls[0].answered_by, again.output) == (None, run.output)
    fresh = [replay(team, run, resample="a", seed=seed).output for seed in (1, 1, 2)]
    assert run.output != fresh[0] == fresh[1] != fresh[2]


def test_a_replay_uses_the_runs_version_and_a_preferred_replay_is_trained_on(model, log):
    store = Store("elsewhere.db")
    team = toy_team(model, sequential, reward=None)
    with record(store) as recording:
        team.invoke("x")
    run = store.run(recording.run_ids[0])
    replay(team, run, replace={"low": "never preferred"})
    other = replay(team, run, replace={"low": "better"})
    store.add_preference(winner=other.id, loser=run.id)
    version = train("madpo", team, store=store, steps=1, progress=False)
    assert set(version.runs) == {run.id, other.id}

    with record(store) as recording:
        team.with_version(version).invoke("x")
    trained = store.run(recording.run_ids[0])
    assert {call.version for call in replay(team, trained, resample=["low", "up"]).calls} == {"v1"}
    assert {call.version for call in replay(team.with_version(version), run, resample="low").calls} == {
        "base"
    }
    with pytest.raises(InputError, match="bare graph"):
        replay(team.graph, trained)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replace": {"plna": ""}}, 'no agent or call "plna". Did you mean "plan"'),
        ({"replace": {"plan": None}}, "must be text"),
        ({"replace": "plan"}, "must map"),
        ({"replace": {"plan": ""}, "resample": ["plan"]}, "both replaced and resampled"),
        ({"normalize": "dates"}, "function from text to text"),
    ],
)
def test_a_mistaken_change_is_refused(llm, log, arguments, message):
    graph = chain(("plan", noting(llm, "plan")))
    with pytest.raises(InputError, match=message):
        replay(graph, log(graph, {"input": "x"}), **arguments)
