import asyncio
import threading
from functools import partial
from pathlib import Path
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from mapl_flow import InputError, Task, load_team, record
from mapl_flow.core.errors import CallError
from mapl_flow.jobs.rollouts import Rollouts
from mapl_graphs import (
    centralized,
    discussion,
    mmoa,
    moa,
    parallel,
    planner_solver_critic,
    routing,
    sequential,
    single,
)
from provider import error


def prompts(provider):
    return [request["messages"][-1]["content"] for request in provider.requests]


def test_parallel_agents_run_at_once_and_answer_in_the_order_that_they_were_declared(provider):
    both = threading.Barrier(2, timeout=20)
    provider.answer = lambda request: (both.wait(), request["messages"][-1]["content"])[1]
    team = parallel([provider.agent("z", prompt="Z {input}"), provider.agent("a", prompt="A {input}")])
    for result in (team.invoke({"input": "x"}), asyncio.run(team.ainvoke({"input": "x"}))):
        assert result["output"] == "Z x\n\nA x"
        assert list(result["outputs"].items()) == [("z", "Z x"), ("a", "A x")]


def test_a_sequential_agent_sees_the_answers_before_its_own(provider):
    provider.answer = lambda _: f"answer {len(provider.requests)}"
    team = sequential([provider.agent("a"), provider.agent("b"), provider.agent("c", prompt="Fix: {b}")])
    assert team.invoke({"input": "x"})["output"] == "answer 3"
    assert prompts(provider) == ["x", "x\n\nAnswer from a:\nanswer 1", "Fix: answer 2"]


def test_a_template_is_filled_once_and_other_braces_stay(provider):
    team = single([provider.agent("a", prompt='{Topic}: {input} as {"a": {"b": 1}}, not {{topic}}')])
    team.invoke({"input": "{topic} {0}", "fields": {"topic": "{input}"}})
    assert prompts(provider) == ['{input}: {topic} {0} as {"a": {"b": 1}}, not {topic}']


def test_earlier_messages_come_between_the_system_message_and_the_prompt(provider):
    history = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    single([provider.agent("a", system="0")]).invoke({"input": "3", "messages": history})
    assert [message["content"] for message in provider.requests[0]["messages"]] == ["0", "1", "2", "3"]


def test_a_missing_column_is_found_before_any_call(provider):
    team = single([provider.agent("a", prompt="{topic}")])
    with pytest.raises(InputError, match=r"uses \{topic\}.*It can use: title, input"):
        team.check([Task("x", {"topic": "t"}), Task("y", {"title": "t"})])


def test_a_team_streams_batches_and_keeps_checkpoints(store, provider):
    team = sequential([provider.agent("a"), provider.agent("b", prompt="{a}")], checkpointer=InMemorySaver())
    threads = [{"configurable": {"thread_id": name}} for name in "123"]
    with record(store):
        assert [next(iter(update)) for update in team.stream("x", threads[0])][:2] == ["a", "b"]
        assert [result["output"] for result in team.batch(["y", "z"], threads[1:])] == [
            "echo: echo: y",
            "echo: echo: z",
        ]
    assert team.graph.get_state(threads[2]).values["output"] == "echo: echo: z"
    assert {run.thread: run.output[-1] for run in store.runs()} == {"1": "x", "2": "y", "3": "z"}


def test_a_team_is_a_node_of_another_graph(store, provider):
    class State(TypedDict):
        input: str
        output: str

    outer = StateGraph(State).add_node("inner", single([provider.agent("a")])).add_edge(START, "inner")
    with record(store):
        assert outer.compile(name="app").invoke({"input": "x"})["output"] == "echo: x"
    (run,) = store.runs()
    assert (run.team, [call.address for call in run.calls]) == ("app", ["inner#0/a#0:0"])


@pytest.mark.parametrize(
    ("structure", "names", "message"),
    [
        (single, "ab", "takes one agent"),
        (parallel, "", "at least one"),
        (sequential, "aA", "Two agents are named"),
    ],
)
def test_unsuitable_agents_are_refused(provider, structure, names, message):
    with pytest.raises(InputError, match=message):
        structure([provider.agent(name) for name in names])


@pytest.mark.parametrize("name", ["input", "output", "team.coder", "Research Agent", "réviseur"])
def test_an_agent_can_have_any_ordinary_name(provider, name):
    assert single([provider.agent(name)]).invoke("x")["outputs"] == {name: "echo: x"}


def second(task, options):
    return {"b": 1}


# With agents a, b and c, that each answer with their name: the output, who answered, and the calls made.
STRUCTURES = {
    "parallel": (parallel, "a\n\nb\n\nc", "abc", 3),
    "aggregator": (partial(parallel, aggregator="a"), "a", "abc", 3),
    "sequential": (sequential, "c", "abc", 3),
    "discussion": (discussion, "a\n\nb\n\nc", "abc", 6),
    "judge": (partial(discussion, judge="b"), "b", "abc", 5),
    "vote": (partial(discussion, vote=True, rounds=1), "a", "abc", 3),
    "planner-solver-critic": (partial(planner_solver_critic, max_revisions=1), "b", "abc", 5),
    "moa": (moa, "c", "abc", 5),
    "mmoa": (partial(mmoa, active=2), "c", "abc", 5),
    "proposals": (partial(routing, router=second), "b", "abc", 3),
    "dispatch": (partial(routing, router=second, propose=False), "b", "b", 1),
    "centralized": (centralized, "a\n\nb\n\nc", "abc", 1),
}
every_structure = pytest.mark.parametrize("key", STRUCTURES)


def own_name(request):
    first = request["messages"][0]
    return first["content"] if first["role"] == "system" else "<c>c</c><a>a</a><b>b</b>"


def make(key, provider, **options):
    provider.answer = own_name
    return STRUCTURES[key][0]([provider.agent(name, system=name) for name in "abc"], **options)


def thread(name="1"):
    return {"configurable": {"thread_id": name}}


@every_structure
def test_every_structure_gives_the_same_result_however_it_is_called(provider, key):
    _, output, answered, calls = STRUCTURES[key]
    team = make(key, provider)
    results = [team.invoke({"input": "x"}), asyncio.run(team.ainvoke("x")), *team.batch(["x", "y"])]
    results.append(list(team.stream("x"))[-1]["(answer)"])
    for result in results:
        assert (result["output"], list(result["outputs"].items())) == (output, [(n, n) for n in answered])
    assert set(results[0]) == {"output", "outputs"}
    assert len(provider.requests) == 5 * calls


@every_structure
def test_a_thread_is_a_conversation_and_each_turn_starts_afresh(provider, store, key):
    _, output, _, calls = STRUCTURES[key]
    team = make(key, provider, checkpointer=InMemorySaver())
    with record(store) as recording:
        assert team.invoke("x", thread()) == team.invoke("x", thread())
    history = [{"role": "user", "content": "x"}, {"role": "assistant", "content": output}]
    assert [request["messages"][-3:-1] for request in provider.requests[calls:]] == [history] * calls
    assert sorted(prompts(provider)[:calls]) == sorted(prompts(provider)[calls:])
    assert [list(store.run(run).task.messages) for run in recording.run_ids] == [[], history]


@every_structure
def test_as_a_node_every_structure_writes_only_its_answers(provider, key):
    class State(MessagesState):
        input: str
        fields: dict
        output: str
        outputs: dict

    outer = StateGraph(State).add_node("team", make(key, provider)).add_edge(START, "team")
    given = {"input": "x", "fields": {"k": 1}, "messages": [("user", "hello")]}
    _, output, answered, _ = STRUCTURES[key]
    assert list(outer.compile(InMemorySaver()).stream(given, thread())) == [
        {"team": {"output": output, "outputs": {name: name for name in answered}}}
    ]
    assert provider.requests[0]["messages"][-2]["content"] == "hello"


@every_structure
def test_every_structure_survives_empty_answers_in_a_job(provider, store, key):
    team = make(key, provider)
    provider.answer = lambda _: ""
    (run,) = Rollouts(team, [Task("x")], store, "eval")
    assert (run.status, run.output.strip(), set(run.outputs.values())) == ("ok", "", {""})
    assert len([call for call in run.calls if call.kind == "model"]) == STRUCTURES[key][3]


@every_structure
def test_every_structure_finds_a_missing_column_before_any_call(provider, key):
    team = STRUCTURES[key][0](
        [provider.agent("a"), provider.agent("b"), provider.agent("c", prompt="{topic}")]
    )
    team.check([Task("x", {"topic": "t"})])
    for start in (lambda: team.check([Task("x")]), lambda: team.invoke("x")):
        with pytest.raises(InputError, match=r'agent "c" uses \{topic\}'):
            start()
    assert not provider.requests


@pytest.mark.parametrize("structure", [parallel, discussion, moa, routing])
def test_more_agents_than_pythons_default_threads_answer_at_once(provider, structure):
    everyone = threading.Barrier(8, timeout=20)
    provider.answer = lambda request: "last" if "seed" in request else (everyone.wait(), "ok")[1]
    agents = [provider.agent(f"agent {i}", max_retries=0) for i in range(8)]
    team = structure([*agents, provider.agent("last", seed=1)] if structure is moa else agents)
    for result in (team.invoke("x"), asyncio.run(team.ainvoke("x"))):
        assert list(result["outputs"].values())[:8] == ["ok"] * 8


def test_messages_given_on_a_thread_replace_its_conversation(provider):
    team = single([provider.agent("a")], checkpointer=InMemorySaver())
    team.invoke("1", thread())
    team.invoke({"input": "3", "messages": [("user", "2")]}, thread())
    team.invoke({"input": "4"}, thread())
    assert [message["content"] for message in provider.requests[-1]["messages"]] == ["2", "3", "echo: 3", "4"]


def test_a_turns_fields_do_not_reach_the_next_turn(provider):
    team = single([provider.agent("a", prompt="{topic}")], checkpointer=InMemorySaver())
    team.invoke({"input": "1", "fields": {"topic": "t"}}, thread())
    with pytest.raises(InputError, match="topic"):
        team.invoke({"input": "2"}, thread())


def test_a_turn_that_failed_half_way_leaves_nothing_behind(provider):
    team = make("discussion", provider, checkpointer=InMemorySaver())
    provider.answer = lambda request: error(400) if "Your answer" in str(request) else "stale"
    with pytest.raises(CallError):
        team.invoke("x", thread())
    provider.answer, provider.requests = own_name, []
    assert team.invoke("y", thread())["output"] == "a\n\nb\n\nc"
    assert len(provider.requests) == 6
    assert "stale" not in str(provider.requests)


def test_a_discussion_shows_each_agent_the_round_before_and_the_judge_the_last(provider):
    provider.answer = lambda request: own_name(request) + str(1 + ("Answer from" in str(request)))
    agents = [provider.agent(name, system=name) for name in "ab"]
    result = discussion(agents, judge=provider.agent("j", system="j")).invoke("x")
    assert result == {"output": "j2", "outputs": {"a": "a2", "b": "b2", "j": "j2"}}
    assert [
        prompt.rpartition("\n\n")[0] for prompt in (*sorted(prompts(provider)[2:4]), prompts(provider)[4])
    ] == [
        "x\n\nAnswer from a:\na1\n\nYour answer:\nb1",
        "x\n\nYour answer:\na1\n\nAnswer from b:\nb1",
        "x\n\nAnswer from a:\na2\n\nAnswer from b:\nb2",
    ]


def test_a_template_that_places_the_answers_is_given_nothing_more(provider):
    provider.answer = own_name
    agents = [provider.agent(name, system=name, prompt="{input} [{a}|{b}]") for name in "abj"]
    discussion(agents, judge="j").invoke("x")
    assert prompts(provider) == ["x [|]"] * 2 + ["x [a|b]"] * 3


def test_a_vote_gives_the_first_answer_of_the_majority(provider):
    answers = {"a": "5", "b": "Two twos.\nThe answer is 4.", "c": "**4**"}
    team = make("vote", provider)
    provider.answer = lambda request: answers[own_name(request)]
    assert team.invoke("x")["output"] == answers["b"]


def test_repeating_the_request_for_a_ballot_is_no_vote(provider):
    request = "End with your final answer on a line of its own."
    answers = {"a": f"5\n{request}", "b": f"4\n{request}", "c": "4"}
    team = make("vote", provider)
    provider.answer = lambda request: answers[own_name(request)]
    assert team.invoke("x")["output"] == "4"
    assert prompts(provider)[0] == f"x\n\n{request}"


def test_a_long_discussion_stays_within_a_jobs_limit_on_steps(provider, store):
    provider.answer = lambda _: "ok"
    (run,) = Rollouts(discussion([provider.agent(n) for n in "ab"], rounds=20), [Task("x")], store, "eval")
    assert (run.status, len(run.calls)) == ("ok", 40)


def test_each_layer_of_moa_sees_only_the_layer_before(provider):
    provider.answer = lambda _: f"<{len(provider.requests)}>"
    assert moa([provider.agent(name) for name in "ab"], layers=4).invoke("x")["output"] == "<4>"
    assert [[n for n in "123" if f"<{n}>" in prompt] for prompt in prompts(provider)] == [
        [],
        ["1"],
        ["2"],
        ["3"],
    ]


def test_a_critic_sends_the_solver_back_until_it_accepts(provider):
    replies = iter(["PLAN", "DRAFT", "REVISE: too short", "FINAL", "ACCEPT"])
    provider.answer = lambda _: next(replies)
    agents = [
        provider.agent("critic"),
        provider.agent("coder", prompt="{planner}"),
        provider.agent("planner"),
    ]
    result = planner_solver_critic(agents, max_revisions=5).invoke("x")
    assert result["output"] == "FINAL"
    assert list(result["outputs"].items()) == [("critic", "ACCEPT"), ("coder", "FINAL"), ("planner", "PLAN")]
    _, solve, review, revise, _ = prompts(provider)
    assert solve == "PLAN"
    assert review.startswith("x\n\nAnswer from coder:\nDRAFT\n\nIf the solution is right")
    assert revise.startswith("PLAN\n\nYour answer:\nDRAFT\n\nAnswer from critic:\nREVISE: too short\n\nMend")


@pytest.mark.parametrize(("limit", "calls"), [(0, 3), (2, 7)])
def test_a_critic_that_never_accepts_is_stopped_by_the_limit(provider, limit, calls):
    make("planner-solver-critic", provider, max_revisions=limit).invoke("x")
    assert len(provider.requests) == calls


@pytest.mark.parametrize(
    ("structure", "names", "options", "message"),
    [
        (discussion, "ab", {"rounds": 0}, '"rounds" cannot be 0. Give a whole number from 1 to 100'),
        (discussion, "ab", {"rounds": "2"}, "whole number"),
        (discussion, "ab", {"rounds": True}, "whole number"),
        (discussion, "ab", {"vote": "a"}, "true or false"),
        (discussion, "abc", {"judge": "c", "vote": True}, "Remove one of them"),
        (discussion, "abc", {"judge": "C"}, 'No agent has that name. Did you mean "c"'),
        (discussion, "abc", {"judge": True}, "name of one of the agents: a, b, c"),
        (discussion, "ab", {"judge": "b"}, "at least 2 agents besides its judge, and has 1"),
        (parallel, "a", {"aggregator": "a"}, "one agent besides its aggregator"),
        (moa, "", {}, "at least one agent, and has 0"),
        (moa, "a", {}, "one agent besides its aggregator"),
        (moa, "ab", {"layers": 1}, "from 2 to 100"),
        (planner_solver_critic, "ab", {}, "three agents, not 2"),
        (planner_solver_critic, "abc", {"max_revisions": -1}, "from 0 to 100"),
        (routing, "a", {}, "at least 2 agents"),
        (routing, "ab", {"router": lambda task: 1}, "two arguments"),
        (routing, "ab", {"router": [0.5, 0.5]}, "name of one of the agents"),
        (routing, "ab", {"explore": 2}, "from 0 to 1"),
        (routing, "ab", {"propose": "no"}, "true or false"),
        (centralized, "", {}, "at least one agent"),
        (centralized, ["all-roles"], {}, "Choose another"),
    ],
)
def test_a_bad_option_is_refused_with_its_fix(provider, structure, names, options, message):
    with pytest.raises(InputError, match=message):
        structure([provider.agent(name) for name in names], **options)


def test_a_team_file_gives_options_and_names_a_special_role(provider):
    Path("team.yaml").write_text(
        f"structure: discussion\nmodel: openai/test-model\napi_base: {provider.url}\n"
        "agents: {chair: {system: chair}, a: {system: a}, b: {system: b}}\noptions: {rounds: 3, judge: chair}"
    )
    provider.answer = own_name
    assert load_team("team.yaml").invoke("x")["output"] == "chair"
    assert len(provider.requests) == 7
