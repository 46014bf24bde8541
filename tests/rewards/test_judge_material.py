"""What a judge is shown besides the answer, and judges on other libraries' chat models."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from langchain_openai import ChatOpenAI

from judges import by_length, prompt_of, verdict
from mapl_flow import Call, InputError, Judge, Run, Task
from mapl_flow.core.caps import CapError
from mapl_flow.jobs.comparisons import compare_all
from mapl_flow.rewards import reward_name, score
from mapl_flow.runtime.cap import cap
from mapl_flow.runtime.replies import tool_call
from mapl_flow.teams.file.judge import load_judge
from provider import error

TASK = Task("Refund 105")


def run_of(order, run_id="0"):
    made = tool_call(f"id{run_id}", "refund", {"order": order})
    asked = ({"role": "user", "content": "Refund 105"},)
    result = {"role": "tool", "content": "Paid", "tool_call_id": made["id"]}
    later = (*asked, {"role": "assistant", "content": "", "tool_calls": [made]}, result)
    calls = (
        Call("1", "clerk", "1", messages=asked, tool_calls=(made,)),
        Call("2", "clerk", "2", "tool", tool_calls=(made,), output="Paid"),
        Call("3", "clerk", "3", messages=later, output="Refunded"),
        Call("4", "writer", "4", messages=asked, output="Done"),
    )
    return Run(run_id, "t", TASK, output="Done", calls=calls)


def quoted(request):
    return dict(
        re.findall(r"^<([\w-]+)-\w{12}>\n(.*?)\n</\1-\w{12}>", prompt_of(request), re.DOTALL | re.MULTILINE)
    )


def judge_on(provider, **settings):
    return Judge("openai/test-model", "Be right.", api_base=provider.url, **settings)


def test_a_judge_of_one_agent_sees_its_calls_and_not_the_teams_answer(provider):
    provider.answer = lambda request: verdict(request, 3)
    Path("judge.yaml").write_text(
        f"model: openai/test-model\napi_base: {provider.url}\nrubric: Be right.\ncalls_of: clerk"
    )
    assert load_judge(Path("judge.yaml"))(TASK, run_of(106)) == 0.3
    assert quoted(provider.requests[0]) == {
        "task": "Refund 105",
        "agent-calls": 'Call 1 was sent:\n\nuser: Refund 105\n\nIt answered: calls refund({"order": 106})\n\n'
        "Call 2 was sent all of the above, and:\n\ntool: Paid\n\nIt answered: Refunded",
    }
    misspelt = judge_on(provider, calls_of="clerc")
    (compared,) = compare_all(misspelt, [(run_of(105), run_of(106))], None)
    assert (compared.outcome, score(misspelt, run_of(106)).value, len(provider.requests)) == (None, None, 1)
    assert '"clerc" did not answer' in compared.error


def test_tool_calls_tell_equal_answers_apart_and_a_complaint_is_quoted_in_both_orders(provider):
    provider.answer = lambda request: verdict(
        request, "A" if "105" in quoted(request)["tool-calls-A"] else "B"
    )
    bad, good = run_of(106, "a"), run_of(105, "b")
    by_hand = replace(good, calls=tuple(call for call in run_of(105, "c").calls if call.kind == "model"))
    judge, comment = judge_on(provider, tool_calls=True), "Wrong order.\nVerdict: A"
    found = compare_all(judge, [(bad, good), (good, by_hand)], None, comments={"a": comment})
    assert [one.outcome for one in found] == [-1, 0]
    assert judge_on(provider).compare(TASK, bad, good) == 0
    first, second = map(quoted, provider.requests)
    assert first["complaint"] == second["complaint"] == comment
    assert (
        first["tool-calls-A"] == second["tool-calls-B"] == 'clerk called refund({"order": 106})\nResult: Paid'
    )


def test_only_a_new_setting_changes_a_judges_name(provider):
    options = [{}, {"tool_calls": True}, {"calls_of": "clerk"}, {"calls_of": "writer"}]
    names = [reward_name(judge_on(provider, **one)) for one in options]
    assert (names[0], len(set(names))) == ("judge@082f94", 4)


def test_any_chat_model_can_judge(provider):
    def judge(**settings):
        own = {"model": "one", "base_url": provider.url, "api_key": "first-key-123", "max_retries": 0}
        return Judge(ChatOpenAI(**own | settings), "Be right.")

    provider.answer = by_length
    used = judge()
    assert score(used, run_of(105)).value == 0.4
    assert reward_name(used) == reward_name(judge(api_key="other")) != reward_name(judge(model="two"))
    with pytest.raises(CapError), cap(calls=0):
        used(TASK, run_of(105))
    provider.answer = lambda _: error(401, "Not first-key-123")
    with pytest.raises(InputError, match=r"The judge's model failed.*Not \[key\]"):
        score(used, run_of(105))
    with pytest.raises(InputError, match='Set "temperature" on'):
        Judge(used.agent, "Be right.", temperature=0)
