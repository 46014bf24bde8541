import pytest

from mapl_graphs.verdicts import accepts, majority, pick


@pytest.mark.parametrize(
    "critique",
    [
        "ACCEPT",
        "**Accepted.**",
        "Verdict: accept",
        "ACCEPT - no errors found",
        "I checked each step, and nothing is wrong.\n\nACCEPT",
        "Looks good, I accept this solution.",
        "The solution is acceptable.",
        '{"verdict": "ACCEPT"}',
    ],
)
def test_a_plain_acceptance_is_read(critique):
    assert accepts(critique)


@pytest.mark.parametrize(
    "critique",
    [
        "",
        "not acceptable",
        "Unacceptable.",
        "I cannot accept",
        "I can't accept this.",
        "I cannot, in good conscience, accept.",
        "I do not\naccept",
        "Accept? No.",
        "Accept: no",
        "ACCEPT if you mend step 2",
        "Accept, but mend step 2.",
        "Once step 2 is mended, ACCEPT.",
        "REVISE: the function should accept a list.",
        "ACCEPT\nOn second thought:\nREVISE",
        "If the solution is right and complete, reply ACCEPT.",
    ],
)
def test_anything_else_is_not_acceptance(critique):
    assert not accepts(critique)


@pytest.mark.parametrize(
    ("answers", "winner"),
    [
        (["b", "a", "a", "b"], "b"),
        (["", " ", "4"], "4"),
        (["", ""], ""),
        (["Rome", "paris", "Well.\n**Final answer:** Paris."], "paris"),
        (["7", r"So $\boxed{8}$", "8"], r"So $\boxed{8}$"),
        (["-5", ".5", "5", "5."], "5"),
        (["```\nf(1)\n```", "```\nf(2)\n```", "f(2)"], "```\nf(2)\n```"),
    ],
)
def test_a_vote_counts_final_lines_and_the_earliest_breaks_a_tie(answers, winner):
    assert majority(answers) == winner


@pytest.mark.parametrize(
    ("reply", "name"),
    [
        ("**Math**", "math"),
        ("I would ask math tutor.", "math tutor"),
        ("code\nbecause math is wrong", "code"),
        ("math or code", None),
        ("mathematics", None),
        ("", None),
    ],
)
def test_a_pick_is_one_whole_name(reply, name):
    assert pick(reply, ["math", "math tutor", "code"]) == name
