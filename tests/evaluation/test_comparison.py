import json
from pathlib import Path

import pytest

from provider import error

COMPARE = ("compare", "one.yaml", "two.yaml@base", "--tasks", "tasks.txt")


@pytest.fixture(autouse=True)
def files(provider):
    """On the tasks 1, 2 and 3, the first team scores 1, 2, 3 and the second 2, 4, 6."""

    def answer(request):
        text = request["messages"][-1]["content"]
        return str(2 * int(text[-1])) if text.startswith("Double") else text[-1]

    provider.answer = answer
    head = f"model: openai/gpt-4o-mini\napi_base: {provider.url}\nmax_retries: 0\nreward: mine.py:value\n"
    Path("one.yaml").write_text(f"{head}agents:\n  a:\n")
    Path("two.yaml").write_text(
        f"{head}structure: sequential\nagents:\n  a:\n  b:\n    prompt: Double {{a}}\n"
    )
    Path("tasks.txt").write_text("1\n2\n3\n")
    Path("mine.py").write_text(
        "def value(task, run):\n    return int(run.output)\n"
        "def less(task, run):\n    return -int(run.output)\n"
    )


def edit(old, new, file="two.yaml"):
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_teams_are_paired_with_the_first_on_the_same_tasks_and_seeds(cli, store):
    one, two = cli(*COMPARE, "--json").json["teams"]
    assert (one["label"], one["mean"], one["difference"], one["tokens"]) == ("one.yaml@base", 2, None, 10)
    assert (two["n"], two["failed"], two["mean"], two["difference"]["mean"], two["tokens"]) == (
        3,
        0,
        4,
        2,
        20,
    )
    # The gaps are 1, 2 and 3, and rewards span 6. With a gap of -6 among them, the chance of a weighted mean
    # below x is (x + 6)^3 / (7 * 8 * 9). With one of 6, that of a mean above x is (6 - x)^3 / (5 * 4 * 3).
    assert two["difference"]["ci95"] == pytest.approx([12.6 ** (1 / 3) - 6, 6 - 1.5 ** (1 / 3)])
    # 7 tokens in at $0.15 a million, and 3 out at $0.60.
    assert [one["cost"], two["cost"]] == pytest.approx([2.85e-6, 5.7e-6])
    assert one["latency"] == sorted(run.latency for run in store.runs(team="one"))[1]
    seeds = [
        {(run.input, run.seed) for run in store.runs(team=name, origin="eval")} for name in ("one", "two")
    ]
    assert seeds[0] == seeds[1] != set()


def test_one_reward_can_be_given_for_all(cli):
    edit("mine.py:value", "tldr")
    shown = cli(*COMPARE, "--reward", "mine.py:less").out
    row = "two.yaml@base 3 0 -4.000 -8.968 to 0.968 -2.000 -4.855 to +3.673 2 20 $0.0000057"
    assert row in " ".join(shown.split())
    assert "two.yaml@base cannot be told apart from one.yaml@base, on 3 tasks." in shown


def test_a_team_with_an_unpriced_model_has_no_cost(cli):
    edit("  b:\n", "  b:\n    model: openai/unlisted\n")
    assert cli(*COMPARE, "--json").json["teams"][1]["cost"] is None


def test_a_team_that_always_fails_leaves_the_others_results(cli, provider):
    provider.answer = lambda request: error(500) if "Double" in str(request) else "5"
    result = cli(*COMPARE, "--json")
    rows = [(one["mean"], one["failed"], one["tokens"]) for one in json.loads(result.out)["teams"]]
    assert (result.code, rows) == (1, [(5, 0, 10), (None, 3, None)])


@pytest.mark.parametrize(
    ("change", "teams", "message"),
    [
        ((":value", ":less"), "one.yaml two.yaml", "Choose one for all with --reward"),
        (("reward: mine.py:value\n", ""), "one.yaml two.yaml", "two.yaml@base has none"),
        (("{a}", "{topic}"), "one.yaml two.yaml", 'two.yaml@base: The prompt of agent "b" uses {topic}'),
        (("", ""), "one.yaml two.yaml@v1", 'has no version "v1"'),
        (("", ""), "one.yaml ./one.yaml@base", "is given twice"),
        (("", ""), "one.yaml", "two or more"),
    ],
)
def test_every_team_is_checked_before_any_call(cli, provider, change, teams, message):
    edit(*change)
    result = cli("compare", *teams.split(), "--tasks", "tasks.txt")
    assert (result.code, provider.requests) == (2, [])
    assert message in result.err


def test_metrics_are_shown_and_a_few_equal_gaps_give_no_verdict(cli):
    Path("mine.py").write_text(
        "from mapl_flow import Score\n"
        "def value(task, run):\n    return Score(len(run.calls), {'passed': len(run.calls) == 1})\n"
    )
    shown = " ".join(cli(*COMPARE).out.split())
    assert "metric one.yaml@base two.yaml@base passed 1.000 0.000" in shown
    assert "cannot be told apart" in shown
    Path("tasks.txt").write_text("\n".join("123456789") + "\n10\n11")
    assert "two.yaml@base scores higher than" in cli(*COMPARE).out
