"""An app that remembers its runs tilts no verdict, credit or blame, however it keeps them.

Its nodes are listed as safe, so that no reading of the source refuses a job.
"""

import random
import time
from collections import Counter
from itertools import count, permutations
from pathlib import Path

import pytest

from apps import ask, chain, chat
from mapl_flow import (
    InputError,
    MaplFlowError,
    Team,
    blame,
    credit,
    evaluate,
    new_version,
    promote,
    record,
    replay,
    train,
)
from mapl_flow.core.stats import stands_out
from mapl_flow.evaluation.compare import score_teams
from provider import error

TASKS = [f"refund {number}" for number in range(20)]
LATER_IS_LOWER = "a task's later run scored lower than its first, whichever version made it"
UNSTEADY = "no longer replays as it did when this job began"


def refunded(task, run):
    return float(run.output.startswith("Refunded"))


@pytest.fixture
def desk(provider, store, monkeypatch):
    """`before` may answer in place of the clerk, and `after` may change what it said."""
    provider.answer = lambda request: "No." if "Refuse." in str(request["messages"]) else "Refunded."
    llm = chat(provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)

    def build(before=lambda _: None, after=lambda _, said: said, **v1):
        def clerk(state):
            order = state["input"]
            return {"output": before(order) or after(order, ask(llm, "clerk", order).text)}

        team = Team(chain(("clerk", clerk)), name="desk", reward=refunded, safe_nodes=["clerk"])
        if v1:
            new_version(team, {"clerk": v1}, store=store)
        return team

    return build


def once_each(seen):
    def after(order, said):
        seen[order] += 1
        return said if seen[order] == 1 else "Already done."

    return after


def up_to(limit, used):
    def before(_):
        used["runs"] += 1
        return "Out of quota." if used["runs"] > limit else None

    return before


def against_base(team, tasks=TASKS, **options):
    return evaluate(team, tasks, version="v1", against="base", progress=False, **options)


@pytest.mark.parametrize("samples", [1, 3])
def test_where_only_a_tasks_first_run_can_pass_there_is_no_verdict(desk, samples):
    team = desk(after=once_each(Counter()), instructions="Be brief.")
    with pytest.raises(MaplFlowError, match=LATER_IS_LOWER):
        against_base(team, samples=samples)
    with pytest.raises(MaplFlowError):
        promote(team, "v1")


def test_a_worse_version_does_not_win_by_what_the_other_left(desk):
    notes = {}
    team = desk(
        after=lambda order, _: "Refunded." if order in notes else notes.setdefault(order, "Noted."),
        instructions="Refuse.",
    )
    with pytest.raises(MaplFlowError, match="later run scored higher than its first"):
        against_base(team)


def test_with_too_few_tasks_to_show_that_it_favours_neither(desk):
    result = against_base(desk(after=once_each(Counter()), instructions="Be brief."), TASKS[:8])
    assert result.mean == result.against.mean == 0.5


@pytest.mark.parametrize("limit", [8, 32])
def test_a_quota_that_runs_out_makes_neither_version_the_sure_winner(desk, limit):
    result = against_base(desk(up_to(limit, Counter()), instructions="Be brief."), concurrency=1)
    low, high = result.difference.ci95
    assert low < 0 < high and result.mean + result.against.mean == pytest.approx(limit / 20)


@pytest.mark.parametrize("tasks", [TASKS[:2], TASKS[:7], TASKS])
def test_a_version_that_gets_the_others_cached_answers_does_not_pass_for_its_equal(desk, provider, tasks):
    answers = {}
    team = desk(answers.get, answers.setdefault, instructions="Be brief.")
    with pytest.raises(MaplFlowError, match="later run made fewer calls of clerk than its first"):
        against_base(team, tasks)


def test_nor_if_only_most_answers_are_cached(desk):
    answers = {}
    team = desk(lambda order: order != TASKS[0] and answers.get(order), answers.setdefault, temperature=0.5)
    with pytest.raises(MaplFlowError, match="fewer calls of clerk"):
        against_base(team)


def test_a_true_difference_is_no_sign_of_it_and_each_run_is_its_own_versions(desk):
    result = against_base(desk(instructions="Refuse."), [*TASKS, TASKS[0]], samples=2)
    assert (result.mean, result.against.mean, result.difference.mean) == (0, 1, -1)
    for side in (result, result.against):
        assert [run.input for run in side.runs[::2]] == [*TASKS, TASKS[0]]
        assert {run.version for run in side.runs} == {side.version}
    assert [run.seed for run in result.runs] == [run.seed for run in result.against.runs]


def test_three_teams_take_the_tasks_in_every_order_equally_often(store):
    taken = {task: [] for task in TASKS[:12]}

    def team(name):
        def clerk(state):
            taken[state["input"]].append(name)
            return {"output": "Refunded."}

        return Team(chain(("clerk", clerk)), name=name, reward=refunded, safe_nodes=["clerk"])

    score_teams({name: team(name) for name in "abc"}, list(taken), store=store, progress=False)
    assert Counter(map(tuple, taken.values())) == dict.fromkeys(permutations("abc"), 2)


def test_one_versions_success_does_not_hide_that_the_others_model_is_unknown(desk, provider):
    team = desk(model="openai/misspelt")
    provider.answer = lambda request: error(404, "No such model.") if "misspelt" in request["model"] else "Hi"
    for seed in range(4):
        provider.requests.clear()
        with pytest.raises(InputError, match="misspelt"):
            against_base(team, concurrency=1, seed=seed)
        assert sum("misspelt" in request["model"] for request in provider.requests) == 1


def test_the_commands_give_no_verdict_and_promote_refuses(provider, cli):
    Path("app.py").write_text(f"""
from collections import Counter
from apps import ask, chain, chat
from {__name__} import once_each, refunded
llm, after = chat({provider.url!r}), once_each(Counter())
def clerk(state):
    return {{"output": after(state["input"], "Refunded " + ask(llm, "clerk", state["input"]).text)}}
graph = chain(("clerk", clerk))
""")
    Path("team.yaml").write_text("name: t\ngraph: app.py:graph\nreward: app.py:refunded\nsafe_nodes: [clerk]")
    cli("versions", "new", "team.yaml", "--set", "clerk.instructions=Be brief.")
    commands = ["eval", "team.yaml", "--against", "base"], ["compare", "team.yaml@base", "team.yaml@v1"]
    for command in commands:
        Path("tasks.txt").write_text("\n".join(f"{command[0]} {task}" for task in TASKS))
        shown = cli(*command, "--tasks", "tasks.txt")
        assert shown.code == 1 and LATER_IS_LOWER in " ".join(shown.err.split())
        assert cli("promote", "v1").code == 1


@pytest.mark.parametrize("chance", [0.05, 0.5])
def test_chance_seldom_makes_an_order_stand_out(chance):
    rng, keys = random.Random(0), list(map(str, range(60)))

    def gaps():
        return {key: (rng.random() < chance + 0.3) - (rng.random() < chance) for key in keys}

    assert sum(bool(stands_out(gaps(), keys[:30])) for _ in range(2000)) <= 3
    assert stands_out({key: gap - 2 * (key in keys[:30]) for key, gap in gaps().items()}, keys[:30]) == -1
    assert not stands_out({key: 0.3 - 0.1 if key in keys[:30] else 0.2 for key in keys}, keys[:30])


@pytest.fixture
def logged(store):
    """By an earlier process, whose memory is gone."""

    def log(team, memory, tasks=TASKS[:3]):
        with record(store) as recording:
            for task in tasks:
                team.invoke({"input": task})
        memory.clear()
        return [store.run(one) for one in recording.run_ids]

    return log


@pytest.mark.parametrize("kind", ["once each", "a quota", "a balance"])
def test_replays_that_changed_each_other_give_no_credit(kind, desk, logged, store):
    memory = Counter()

    def balance(order, said):
        memory[order] += 10
        return f"{said} In all {memory[order]}."

    team = desk(up_to(6, memory)) if kind == "a quota" else desk(after=once_each(memory))
    team = desk(after=balance) if kind == "a balance" else team
    runs = logged(team, memory)
    with pytest.raises(MaplFlowError, match=UNSTEADY):
        credit(team, runs, progress=False)
    assert not any(store.run(run.id).credits for run in runs)


def test_the_runs_that_no_memory_touches_keep_their_credit(desk, logged):
    seen = Counter()
    team = desk(after=lambda order, said: once_each(seen)(order, said) if order == TASKS[0] else said)
    first, *others = logged(team, seen)
    result = credit(team, [first, *others], progress=False)
    assert result.runs == {run.id: {"clerk": 1} for run in others}
    assert 'read "Refunded." and now "Already done."' in result.skipped[first.id]


@pytest.mark.parametrize("kind", ["a greeting", "a time", "a serial number"])
def test_an_output_that_varies_by_itself_keeps_its_credit(kind, desk, logged):
    turns = Counter()
    serials = count()

    def after(_, said):
        turns["all"] += 1
        extra = {
            "a greeting": ["Bye.", "Cheers.", "Thanks.", "Take care."][turns["all"] % 4],
            "a time": time.strftime(f"%Y-%m-%d 12:{turns['all']:02}"),
            "a serial number": next(serials),
        }
        return f"{said} {extra[kind]}"

    runs = logged(team := desk(after=after), turns, TASKS[:1])
    assert credit(team, runs, progress=False) == {"clerk": 1}


def test_blame_leaves_out_such_a_run_and_later_trusts_none_of_its_replays(desk, logged, provider, store):
    used, limit = Counter(), [2]
    team = desk(lambda order: up_to(limit[0], used)(order))
    provider.answer = lambda request: "No."
    runs = logged(team, used, TASKS[:1])
    provider.answer = lambda request: "Refunded."
    with pytest.raises(MaplFlowError, match=UNSTEADY):
        blame(team, runs, progress=False)
    assert not store.run(runs[0].id).blame
    limit[0] = 1000
    finding = blame(team, runs, progress=False).runs[runs[0].id]
    assert (finding.agent, finding.gain) == ("clerk", 1)


def test_prompts_are_not_trained_on_such_runs(desk, logged, provider, store):
    seen = Counter()
    logged(team := desk(after=once_each(seen)), seen, TASKS)
    provider.requests.clear()
    with pytest.raises(InputError, match=UNSTEADY):
        train("prompts", team, store=store, expert="openai/expert")
    assert not provider.requests


def test_a_replay_that_never_gets_to_its_change_has_drifted(desk, logged):
    done = set()
    team = desk(lambda order: order in done and "Already done.")
    (run,) = logged(team, done, TASKS[:1])
    assert not replay(team, run, resample=["clerk"]).drift
    done.add(TASKS[0])
    for change in ({"replace": {"clerk": "No."}}, {"resample": [run.calls[0].id]}):
        assert replay(team, run, **change).drift == (f"{run.calls[0].address} (clerk) was not called again.",)
