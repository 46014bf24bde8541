import asyncio
import json
from collections import Counter
from itertools import count
from pathlib import Path

import pytest
from langchain.agents import create_agent
from pydantic import BaseModel

from apps import EFFECTS, ask, chain, chat, refund, speaker
from judges import answers_in, prompt_of, reworded, to_reword, verdict
from mapl_flow import CapError, InputError, MaplFlowError, blame, cap, credit, export_logs, record
from mapl_flow.core.records import Finding, Run, Task
from mapl_flow.evaluation.blaming.findings import by_agent
from provider import calls_to, error

EXPERT = "expert-model"


def number_in(text):
    return int((text or "0").split()[-1])


def has_the_order(task, run):
    return float(number_in(task.input) == number_in(run.output))


def desk(llm, parse=str):
    return chain(
        ("extractor", lambda state: {"notes": [ask(llm, "extractor", state["input"]).text]}),
        ("writer", lambda state: {"output": ask(llm, "writer", parse(state["notes"][-1])).text}),
    )


def answers(request):
    """The extractor is one off for every third order, unless the expert plays it. The writer is faithful."""
    if to_reword(request):
        return reworded(request)
    if shown := answers_in(request):
        right = [number_in(text) % 3 != 1 for text in shown]
        return verdict(request, 10 * right[0] if len(shown) == 1 else "AB"[right[1]])
    order = number_in(prompt_of(request))
    if speaker(request) == "extractor":
        return str(order + (order % 3 == 0 and request["model"] != EXPERT))
    return f"Refunded order {order}"


@pytest.fixture
def llm(provider):
    provider.answer = answers
    return chat(provider.url)


@pytest.fixture
def expert(provider):
    return provider.agent("expert", model=f"openai/{EXPERT}", max_retries=0)


@pytest.fixture
def log(store, provider):
    def run(graph, orders, key="input"):
        with record(store) as recording:
            graph.batch(
                [{key: f"refund {order}"} for order in orders], {"max_concurrency": 1}, return_exceptions=True
            )
        provider.requests.clear()
        return [store.run(one) for one in recording.run_ids]

    return run


def test_the_agent_that_errs_is_blamed_and_its_repair_is_kept(llm, expert, log, store, provider):
    graph, plans = desk(llm), []
    good, bad, other = log(graph, [2, 3, 6])

    def confirm(plan):
        plans.append((plan, len(provider.requests)))
        return True

    result = blame(graph, [good, bad, other], reward=has_the_order, expert=expert, confirm=confirm)

    assert {name: (own.blamed, own.share, own.headroom) for name, own in result.agents.items()} == {
        "extractor": (2, 1, 1),
        "writer": (0, 0, 0),
    }
    found = result.runs[bad.id]
    assert (found.agent, found.call, found.gain, found.repair) == ("extractor", bad.calls[0].id, 1, "3")
    assert (list(result.runs), result.unexplained) == ([bad.id, other.id], [])
    ((plan, sent_before),) = plans
    assert (sent_before, plan.runs) == (0, 2)
    assert result.calls == len(provider.requests) <= plan.most_calls
    # The expert is told what the agent was, and no more.
    asked = {(speaker(one), prompt_of(one)) for one in provider.requests if one["model"] == EXPERT}
    assert asked == {("extractor", "refund 3"), ("extractor", "refund 6"), ("writer", "4"), ("writer", "7")}

    stored, replay = store.run(bad.id), store.run(found.replay)
    assert (stored.blame, replay.output, replay.calls[0].model) == (
        found,
        "Refunded order 3",
        f"openai/{EXPERT}",
    )
    assert [(one.call, one.text, one.source) for one in stored.corrections] == [(found.call, "3", "model")]
    export_logs("openai", "rows.jsonl", agent="extractor", store=store)
    taught = [
        json.loads(line)["messages"][-1]["content"] for line in Path("rows.jsonl").read_text().splitlines()
    ]
    assert sorted(taught) == ["2", "3", "6"]


def test_credit_points_to_blame_where_its_zeros_say_nothing(llm, log, provider, caplog):
    provider.answer = lambda request: answers(request) if prompt_of(request) else "0"
    graph = desk(llm)
    good, bad = log(graph, [2, 3])
    credit(graph, good, reward=has_the_order)
    assert "use blame" not in "".join(caplog.messages)
    credit(graph, [good, bad], reward=has_the_order)
    assert "No agent has any credit in 1 run" in caplog.messages[-1] and "use blame" in caplog.messages[-1]


def test_with_no_expert_only_a_fault_that_strikes_at_times_is_found(llm, log, provider):
    graph, tries = desk(llm), count()
    always, at_times = log(graph, [3, 6])
    provider.answer = lambda r: "6" if prompt_of(r) == "refund 6" and next(tries) % 4 else answers(r)
    result = blame(graph, [always, at_times], reward=has_the_order)
    assert (result.unexplained, result.runs[always.id].repair) == ([always.id], None)
    assert (result.runs[at_times.id].agent, result.agents["extractor"].share) == ("extractor", 0.5)
    assert result.runs[at_times.id].gain == pytest.approx(0.75, abs=0.1)


def test_a_teammates_luck_is_not_an_agents_merit(llm, log, provider):
    graph, notes = desk(llm), count()
    provider.answer = lambda request: "Refunded order 0" if speaker(request) == "writer" else "2"
    (run,) = log(graph, [2])
    # Each new wording of the extractor's has the writer asked again, and the writer then gets it right.
    provider.answer = lambda r: f"Note {next(notes)}: 2" if speaker(r) == "extractor" else answers(r)
    found = blame(graph, run, reward=has_the_order).runs[run.id]
    assert (found.agent, found.gains) == ("writer", {"extractor": 0, "writer": 1})


def test_an_answer_that_crashes_a_parser_is_blamed_and_an_outage_is_not(llm, expert, log, provider):
    graph = desk(llm, parse=int)
    provider.answer = lambda request: "two" if prompt_of(request) == "refund 2" else error(503)
    crashed, outage = log(graph, [2, 5])
    provider.answer = lambda r: "two" if speaker(r) == "extractor" and r["model"] != EXPERT else answers(r)
    result = blame(graph, [crashed, outage], reward=has_the_order, expert=expert)
    assert {run: (found.agent, found.repair) for run, found in result.runs.items()} == {
        crashed.id: ("extractor", "2")
    }


def test_a_failure_that_the_app_catches_is_nobodys_fault(llm, log, provider):
    def extractor(state):
        try:
            return {"output": ask(llm, "extractor", state["input"]).text}
        except Exception:
            return {"output": "0"}

    def writer(state):
        return {"output": ask(llm, "writer", state["output"]).text}

    graph = chain(("extractor", extractor), ("writer", writer))
    options = {"reward": has_the_order, "expert": llm.model_copy(update={"model_name": EXPERT})}
    provider.answer = lambda r: error(400) if r["model"] == EXPERT else answers(r)
    (run,) = log(graph, [3])
    with pytest.raises(MaplFlowError, match=f"^The expert, {EXPERT}, gave no answer.*400"):
        blame(graph, run, **options)
    provider.answer = lambda r: error(503) if speaker(r) == "extractor" else answers(r)
    (outage,) = log(graph, [2])
    provider.answer = answers
    result = blame(graph, [run, outage], **options)
    assert {run: found.repair for run, found in result.runs.items()} == {run.id: "3"}
    assert "A provider failed extractor#0:0" in result.skipped[outage.id]


def test_no_later_agent_is_blamed_while_an_earlier_cannot_be_tried(llm, log, provider):
    graph, expert = desk(llm), llm.model_copy(update={"model_name": EXPERT})
    (run,) = log(graph, [3])
    provider.answer = lambda r: (
        answers(r) if r["model"] != EXPERT else error(400) if speaker(r) == "extractor" else "Order 3"
    )
    with pytest.raises(MaplFlowError, match=r"have no value\. The expert"):
        blame(graph, run, reward=has_the_order, expert=expert)


def test_other_runs_tell_what_is_low_and_what_a_crash_is_worth(llm, expert, log, provider, capsys):
    graph = desk(llm, parse=int)
    provider.answer = lambda request: "five" if prompt_of(request) == "refund 5" else answers(request)
    _, wrong, crashed = log(graph, [2, 3, 5])
    provider.answer = lambda r: "five" if prompt_of(r) == "refund 5" and r["model"] != EXPERT else answers(r)
    result = blame(graph, [wrong, crashed], reward=lambda *run: 6 * has_the_order(*run) - 8, expert=expert)
    assert [(found.agent, found.gain) for found in result.runs.values()] == [("extractor", 6)] * 2
    assert "bad below -5, the mean of 2 runs" in capsys.readouterr().err


def test_an_answer_that_was_lucky_is_no_repair(llm, expert, log, provider, store):
    graph, notes, lucky = desk(llm), count(), ["Note 0: 4"]
    (run,) = log(graph, [3])

    def noted(request):
        if speaker(request) == "extractor":
            return f"Note {(note := next(notes))}: {4 if note < 2 else 3}"
        return "Order 3" if prompt_of(request) in lucky and lucky.pop() else answers(request)

    provider.answer = noted
    found = blame(graph, run, reward=has_the_order, expert=expert, concurrency=1).runs[run.id]
    assert (found.repair, store.run(run.id).corrections[0].text) == ("Note 2: 3", "Note 2: 3")


def test_an_agents_headroom_allows_for_a_run_in_which_it_is_the_culprit():
    runs = [Run(str(i), "desk", Task(str(i))) for i in range(10)]
    findings = {run.id: Finding({"extractor": 1, "writer": 0.01 * (run.id == "0")}, "r") for run in runs}
    assert by_agent(runs, findings)["writer"].headroom_ci95 == pytest.approx((-0.308, 0.308), abs=0.005)


@pytest.mark.parametrize("has_expert", [True, False])
def test_thumbs_alone_will_do(has_expert, llm, expert, log, store, provider):
    graph = desk(llm)
    good, bad, unrated = log(graph, [2, 3, 6])
    store.add_reward(good.id, 1)
    store.add_reward(bad.id, 0, comment="Wrong order!")
    if not has_expert:
        provider.answer = lambda request: answers({**request, "model": EXPERT})
    result = blame(graph, [good.id, bad.id, unrated.id], expert=expert if has_expert else None)

    assert {run: found.agent for run, found in result.runs.items()} == {bad.id: "extractor"}
    assert (result.agreement.n, result.agreement.correlation, result.calls) == (2, 1, len(provider.requests))
    judged = Counter(
        (len(answers_in(r)), "Wrong order!" in prompt_of(r)) for r in provider.requests if answers_in(r)
    )
    # The comment goes with each comparison, in both orders, and would give away the rating in a check.
    assert judged == {(2, True): 12, (1, False): 2}
    assert blame(graph, [good.id, bad.id], expert=expert if has_expert else None).calls == 0
    store.add_reward(unrated.id, 1)
    # With the search done, only the judge's check is left to pay for.
    with pytest.raises(MaplFlowError, match="refused"):
        blame(
            graph,
            [unrated.id, bad.id],
            expert=expert if has_expert else None,
            confirm=lambda p: not p.uses_api,
        )


def test_a_persons_word_comes_before_the_rewards(llm, expert, log, store):
    graph = desk(llm)
    forgiven, scorned = log(graph, [3, 2])
    store.add_reward(forgiven.id, 1)
    store.add_reward(scorned.id, 0)
    result = blame(graph, [forgiven.id, scorned.id], reward=has_the_order, expert=expert)
    assert (list(result.runs), result.unexplained, result.agreement.correlation) == (
        [scorned.id],
        [scorned.id],
        -1,
    )


@pytest.mark.parametrize("scored", [True, False])
def test_nothing_is_paid_for_twice_after_a_cap(scored, llm, expert, log, store, provider):
    graph = desk(llm)
    options = {"reward": has_the_order if scored else None, "expert": expert, "progress": False}
    whole, stopped = log(graph, [3, 6])
    for run in (whole, stopped):
        store.add_reward(run.id, 0)
    needed = blame(graph, whole.id, **options).calls
    provider.requests.clear()
    # These end between a replay's two calls, after a rewording, and between a judge's two orders.
    for calls in (1, 2, 7) if scored else (1, 11, 3, 1):
        with pytest.raises(CapError), cap(calls=calls):
            blame(graph, stopped.id, **options)
    assert len(provider.requests) <= (10 if scored else 16)
    assert blame(graph, stopped.id, **options).runs[stopped.id].agent == "extractor"
    assert len(provider.requests) == needed
    assert blame(graph, stopped.id, **options, confirm=lambda _: False).calls == 0


def test_replays_from_before_an_edit_are_played_again_with_their_answers(llm, expert, log, provider):
    (run,) = log(desk(llm), [3])
    assert blame(desk(llm), run, reward=has_the_order, expert=expert).runs[run.id].agent == "extractor"
    edited = blame(desk(llm, parse=lambda _: "4"), run, reward=has_the_order, expert=expert)
    assert edited.unexplained == [run.id]


def test_a_tools_argument_is_blamed_and_the_tool_never_runs(llm, expert, log, provider, store):
    def clerk(request):
        if request["messages"][-1]["role"] == "tool":
            return "Done."
        return calls_to(("refund", {"order": 3 + (request["model"] != EXPERT)}))

    def refunded_it(_, run):
        return float(
            [json.loads(c.tool_calls[0]["function"]["arguments"]) for c in run.calls if c.tool]
            == [{"order": 3}]
        )

    provider.answer, graph = clerk, create_agent(llm, [refund], name="clerk")
    (run,) = log(graph, [3], "messages")
    EFFECTS.clear()
    with pytest.raises(MaplFlowError, match=r'tool "refund" was not run.*stand_ins'):
        blame(graph, run, reward=refunded_it, expert=expert)
    assert store.run(run.id).blame is None

    found = blame(graph, run, reward=refunded_it, expert=expert, stand_ins={"refund": "Paid."}).runs[run.id]
    assert (found.call, found.repair, EFFECTS) == (run.calls[0].id, 'refund({"order": 3})', [])
    assert store.run(run.id).corrections[0].tool_calls[0]["function"]["arguments"] == '{"order": 3}'


class Order(BaseModel):
    number: int


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_the_expert_answers_in_the_form_that_was_asked_for(method, llm, expert, store, provider):
    def in_form(request):
        order = {"number": 3 + (request["model"] != EXPERT)}
        return (
            calls_to(("Order", order))
            if "tools" in request
            else json.dumps(request["response_format"] and order)
        )

    async def extractor(state):
        return {
            "output": str(
                (await llm.with_structured_output(Order, method=method).ainvoke(state["input"])).number
            )
        }

    provider.answer, graph = in_form, chain(("extractor", extractor))
    with record(store) as recording:
        asyncio.run(graph.ainvoke({"input": "refund 3"}))
    (found,) = blame(graph, recording.run_ids, reward=has_the_order, expert=expert).runs.values()
    assert (found.gain, store.run(found.replay).output) == (1, "3")


def test_bad_input_is_refused_before_any_call(llm, log, provider, monkeypatch):
    graph = desk(llm)
    runs = log(graph, [3])
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    refusals = [
        ({"runs": []}, "no run"),
        ({"reward": None}, "Nothing tells which runs are bad"),
        ({"expert": 7}, "a chat model or a name"),
        ({"expert": "anthropic/claude-sonnet-4-5"}, "expert cannot be asked.*ANTHROPIC_API_KEY"),
        ({"samples": 0}, "1 or more"),
    ]
    for given, message in refusals:
        with pytest.raises(InputError, match=message):
            blame(**{"team": graph, "runs": runs, "reward": has_the_order, **given})
    with pytest.raises(MaplFlowError, match="refused"):
        blame(graph, runs, reward=has_the_order, confirm=lambda _: False)
    with pytest.raises(MaplFlowError, match="differs from it before any change"):
        blame(desk(llm, parse=repr), runs, reward=has_the_order)
    assert not provider.requests


def test_the_command_prints_shares_and_examples(llm, log, provider, cli, store, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", provider.url)
    Path("app.py").write_text(
        f"from apps import chat\nfrom {__name__} import desk\ngraph = desk(chat({provider.url!r}))\n"
    )
    Path("team.yaml").write_text("name: LangGraph\ngraph: app.py:graph\n")
    bad, *_ = log(desk(llm), [3, 2, 5])
    store.add_reward(bad.id, 0)
    command = ("blame", "team.yaml", "--expert", f"openai/{EXPERT}")

    assert "add --yes" in cli(*command).err
    stopped = cli(*command, "--yes", "--max-calls", "5", "--limit", "1")
    assert (stopped.code, len(provider.requests) <= 5) == (3, True)
    shown = " ".join(cli(*command, "--yes", "--limit", "1").out.split())
    assert "extractor 1 100% 2% to 100% +1.000 - writer 0 0% 0% to 98% +0.000" in shown
    assert "call extractor#0:0 (gain +1.00) task refund 3 said 4 would work 3" in shown
    printed = json.loads(cli(*command, "--json").out)
    assert (printed["unexplained"], printed["calls"], printed["runs"][bad.id]["repair"]) == ([], 0, "3")
    assert (
        printed["agents"]["writer"].items()
        >= {"blamed": 0, "share": 0, "ci95": [0, 0.975], "headroom": 0}.items()
    )
