import random
import re
from itertools import count, product

import pytest
from langchain.agents import create_agent

from apps import ask, chain, chat, speaker
from judges import answers_in, prompt_of, reworded, to_reword, verdict
from mapl_flow import CapError, MaplFlowError, blame, cap, record
from mapl_flow.core.costs import list_price
from mapl_flow.core.records import Call, Run, Task
from mapl_flow.evaluation.blaming.search import Search
from provider import calls_to

POLISH = "Certainly, and gladly! "
# Above 0 for the first answer, and below for the second.
TASTES = {
    "length": lambda a, b: len(a) - len(b),
    "a phrase": lambda a, b: (POLISH in a) - (POLISH in b),
    "position": lambda a, b: 1,
    "chance": lambda a, b: random.Random(a + b).choice((-1, 1)),
}


def number_in(text):
    return int(text.split()[-1])


@pytest.fixture
def examine(store, provider):
    """Order 3 is right. With nobody at fault, the person wanted 0, and the expert's writer guesses."""

    def examined(culprit, taste="length", model="expert", **options):
        notes, expert = count(), provider.agent("expert", model=f"openai/{model}", max_retries=0)

        def answer(request):
            if to_reword(request):
                return reworded(request)
            if shown := answers_in(request):
                a, b = (number_in(text) == (3 if culprit else 0) for text in shown)
                lead = a - b or TASTES[taste](*shown)
                return verdict(request, "A" if lead > 0 else "B" if lead < 0 else "tie")
            is_expert, agent = request["model"] == model, speaker(request)
            off = (not culprit and agent == "writer") if is_expert else agent == culprit
            words = f"{POLISH}Note {next(notes)}" if is_expert else "Order"
            return f"{words} {number_in(prompt_of(request)) + off}"

        provider.answer = answer
        with record(store) as recording:
            graph.invoke({"input": "refund 3"})
        store.add_reward(run := recording.run_ids[0], 0, comment="Wrong!")
        provider.requests.clear()
        return lambda: blame(graph, run, expert=expert, progress=False, concurrency=1, **options).runs[run]

    llm = chat(provider.url)
    graph = chain(
        ("extractor", lambda state: {"notes": [ask(llm, "extractor", state["input"]).text]}),
        ("writer", lambda state: {"output": ask(llm, "writer", state["notes"][-1]).text}),
    )
    return examined


@pytest.mark.parametrize(
    ("culprit", "taste"),
    [*((None, taste) for taste in TASTES), *product(("extractor", "writer"), ("length", "chance"))],
)
def test_a_judges_taste_blames_nobody_and_hides_no_fault(culprit, taste, examine):
    found = examine(culprit, taste)()
    assert found.agent == culprit
    assert all(gain == (agent == culprit) for agent, gain in found.gains.items()) or taste == "chance"


@pytest.mark.parametrize(("order", "culprit"), [(3, None), (4, "clerk")])
def test_the_style_of_a_tools_arguments_does_not_count(order, culprit, store, provider):
    def mail(text: str) -> str:
        """Write to the customer."""
        return "Sent."

    def answer(request):
        if to_reword(request):
            return reworded(request)
        if answers_in(request):
            a, b = re.findall(r'called mail\(\{"text": "(.*)"\}\)\nResult: Sent', prompt_of(request))
            lead = number_in(b) - number_in(a) or TASTES["length"](a, b)
            return verdict(request, "A" if lead > 0 else "B" if lead < 0 else "tie")
        text = f"{POLISH}Order 3" if request["model"] == "expert" else f"Order {order}"
        return "Done." if request["messages"][-1]["role"] == "tool" else calls_to(("mail", {"text": text}))

    provider.answer, graph = answer, create_agent(chat(provider.url), [mail], name="clerk")
    with record(store) as recording:
        graph.invoke({"messages": "refund 3"})
    store.add_reward(run := recording.run_ids[0], 0)
    expert = provider.agent("expert", model="openai/expert")
    assert blame(graph, run, expert=expert, safe_tools=["mail"]).runs[run].agent == culprit


@pytest.mark.parametrize(
    ("comment", "culprit"), [("Too curt!", "writer"), ("Too long!", None), ("Wrong!", None), (None, None)]
)
def test_style_is_a_fault_only_where_a_person_asked_for_it(comment, culprit, store, provider):
    def answer(request):
        if to_reword(request):
            return reworded(request)
        if shown := answers_in(request):
            lead = TASTES["length"](*shown) * (-1 if "Too long!" in prompt_of(request) else 1)
            return verdict(request, "A" if lead > 0 else "B" if lead < 0 else "tie")
        return f"{POLISH * (request['model'] == 'expert')}Order 3"

    provider.answer, llm = answer, chat(provider.url)
    graph = chain(
        ("extractor", lambda state: {"notes": [ask(llm, "extractor", state["input"]).text]}),
        ("writer", lambda state: {"output": ask(llm, "writer", state["notes"][-1]).text}),
    )
    with record(store) as recording:
        graph.invoke({"input": "refund 3"})
    store.add_reward(run := recording.run_ids[0], 0, comment=comment)
    assert (
        blame(graph, run, expert=provider.agent("expert", model="openai/expert")).runs[run].agent == culprit
    )


def test_the_judge_is_shown_a_persons_correction(examine, store, provider):
    go_on = examine("writer")
    store.add_correction(next(iter(store.runs())).id, "Order 3", agent="writer")
    go_on()
    judged = [prompt_of(one) for one in provider.requests if to_reword(one) or answers_in(one)]
    assert judged and all("Wrong!\nwriter should have said: Order 3" in text for text in judged)


@pytest.mark.parametrize("samples", [1, 3])
def test_the_plan_covers_the_calls_and_the_price_of_the_judge_too(samples, examine, provider):
    plans = []
    examine("extractor", model="gpt-4o", samples=samples, confirm=lambda plan: not plans.append(plan))()
    (plan,), judged = plans, sum(bool(to_reword(one) or answers_in(one)) for one in provider.requests)
    assert len(provider.requests) - judged <= plan.calls <= plan.most_calls
    # Four kinds of replay, each drawn 18 more times, with a rewording and two verdicts.
    assert judged <= plan.judge_calls == 4 * (samples + 18) * 3 <= plan.most_judge_calls
    assert plan.judge_calls * list_price("gpt-4o", 400, 150) < plan.cost < plan.most_cost
    assert f"at most {plan.most_calls} model calls and {plan.most_judge_calls:,} more of the judge" in str(
        plan
    )


def test_a_stop_after_any_call_loses_nothing(examine, provider):
    examine("writer", samples=1)()
    needed, go_on = len(provider.requests), examine("writer", samples=1)
    for _ in range(6):
        with pytest.raises(CapError), cap(calls=1):
            go_on()
    assert len(provider.requests) == 6 and any(map(to_reword, provider.requests))
    assert (go_on().agent, len(provider.requests)) == ("writer", needed)


def test_a_rewording_is_kept_redacted_and_is_shown_the_complaint(examine, store, provider):
    found = examine("writer", redact=lambda text: text.replace("gladly", "[X]"))()
    (kept,) = (one.comment for one in store.run(found.replay).feedback if one.comment)
    assert "[X]" in kept and kept.endswith(" 4")
    assert all("Wrong!" in prompt_of(one) for one in provider.requests if to_reword(one))
    assert {text.count("[X]") for one in provider.requests for text in answers_in(one)} == {1}


@pytest.mark.parametrize("reply", ["I would rather not.", "Same\n<reworded>Cut o", "<reworded> </reworded>"])
def test_a_judge_that_does_not_reword_gives_no_finding(reply, examine, provider):
    go_on, answer = examine("writer"), provider.answer
    provider.answer = lambda request: reply if to_reword(request) else answer(request)
    with pytest.raises(MaplFlowError, match="was to reword an answer, and did not"):
        go_on()


def test_to_lose_less_often_than_the_control_is_not_to_mend_a_run():
    run = Run("r", "desk", Task("x"), calls=(Call("c", "writer", "writer#0:0"),))
    search = Search(run, 3, 1, has_expert=True, is_compared=True)
    while draws := search.wanted():
        for draw in draws:
            search.values[draw.arm].append(0 if draw.arm.expert_for else -1)
    assert (search.culprit(), search.gains()) == (None, {"writer": 0})
