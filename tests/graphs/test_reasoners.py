"""The scma structure: its chain of reasoning, its three roles, and its report."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapl_flow import record
from mapl_graphs import scma
from mapl_graphs.reasoners.chain import Chain, chain_in, chunks_from, importance_from, sentences
from provider import error


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("ab1 .!\n。"), st.sets(st.integers(1, 5), min_size=1))
def test_chunks_join_back_to_the_text(text, starts):
    parts = sentences(text)
    assert "".join(parts) == text and (len(parts) < 2 or all(part.strip() for part in parts))
    chunks = chunks_from(parts, ",".join(map(str, sorted(starts))))
    assert chunks is None if max(starts) > len(parts) else "".join(chunks) == text


def test_a_decimal_a_title_and_a_lists_number_end_no_sentence():
    assert sentences("Mr. Li has 2.5 kg. So:\n1. Add 3. Done") == [
        "Mr. Li has 2.5 kg. ",
        "So:\n",
        "1. Add 3. ",
        "Done",
    ]


@pytest.mark.parametrize("reply", ["5,1", "[5, 1]", "Ratings: 5 1.", "Step 1 matters.\n**5, 1**"])
def test_a_list_of_numbers_is_read_as_models_write_it(reply):
    assert importance_from("ab", reply) == [5, 1]


@pytest.mark.parametrize("reply", ["", "5", "5,1,1", "6,1", "0,1", "4.5", "-1,2", "five, one", "9" * 5000])
def test_malformed_ratings_are_not_read(reply):
    assert importance_from("ab", reply) is None


@pytest.mark.parametrize(
    ("segmenter", "scorer", "chain"),
    [
        ("1,3", "2,5", Chain(("One. Two.\n\n", "So 3."), (2, 5), True, True)),
        ("3", "2,5", Chain(("One. Two.\n\n", "So 3."), (2, 5), True, True)),
        ("1,3", "2", Chain(("One. Two.\n\nSo 3.",), (1,), True, False)),
        ("3,2", "2,5", Chain(("One. Two.\n\nSo 3.",), (1,), False, None)),
        (error(400), "2,5", Chain(("One. Two.\n\nSo 3.",), (1,), False, None)),
    ],
)
def test_the_roles_read_the_reasoning_and_a_bad_reply_is_one_chunk_of_importance_1(
    provider, store, segmenter, scorer, chain
):
    replies = iter(["<think>One. Two.</think>So 3.", segmenter, scorer])
    provider.answer = lambda _: next(replies)
    team = scma([provider.agent("solver")])
    with record(store) as recording:
        assert team.invoke("x") == {"output": "So 3.", "outputs": {"solver": "So 3."}}
    assert chain_in(store.run(recording.run_ids[0]), team.layout) == chain
    assert provider.requests[1]["messages"][-1]["content"].endswith("[1] One.\n[2] Two.\n[3] So 3.")
    assert len(provider.requests) == (3 if chain.segmenter_usable else 2)


def test_the_report_colours_a_chain_and_keeps_text_as_text(cli, provider):
    def answer(request):
        asked = request["messages"][-1]["content"]
        return (
            "1,2" if asked.startswith("Group") else "1,5" if asked.startswith("Rate") else "<b>Hm. So </p>4."
        )

    provider.answer = answer
    Path("team.yaml").write_text(
        f"name: <i>\nmodel: openai/test-model\napi_base: {provider.url}\n"
        "reward: reward.py:one\nagents:\n  a:\n"
    )
    Path("reward.py").write_text("def one(task, run):\n    return 1\n")
    Path("tasks.txt").write_text("<script>\nWhat is 2 & 2?\n")
    result = cli("report", "team.yaml", "--tasks", "tasks.txt", "--json").json
    assert result["teams"][0]["measures"] == {
        "length": 3,
        "importance/frozen": 3,
        "usable/frozen segmenter": 1,
        "usable/frozen scorer": 1,
    }
    page = Path(result["page"]).read_text()
    assert re.findall(r"<sup>(\d) </sup>(.*?)</span>", page) == [
        ("1", "&lt;b&gt;Hm."),
        ("5", "So &lt;/p&gt;4."),
    ]
    assert "<script" not in page and "<h1>&lt;i&gt;</h1>" in page and "<circle" in page
