import io
import signal
import threading
from itertools import combinations, product
from math import prod
from pathlib import Path

import pytest

from judges import answers_in, by_length
from mapl_flow import Run, Task
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.jobs.agreement import on_preferences, on_ratings
from mapl_flow.jobs.comparisons import Comparison
from provider import error


@pytest.fixture(autouse=True)
def files(provider):
    provider.answer = by_length
    Path("team.yaml").write_text("model: openai/needs-no-key-here\nagents:\n  a:\nreward: judge.yaml\n")
    Path("judge.yaml").write_text(
        f"model: openai/j\nrubric: Long.\napi_base: {provider.url}\nmax_retries: 0\n"
    )
    Path("mine.py").write_text("def short(task, run):\n    return -len(run.output) or None\n")


def stored(store, *outputs, **settings):
    runs = [Run(new_id(), "team", Task("x"), output=output, **settings) for output in outputs]
    for run in runs:
        store.writer.submit(run, None).result()
    return [run.id for run in runs]


def run_of(task=None, rating=None, thread=None):
    given = () if rating is None else (Feedback(rating, "person"),)
    return Run(new_id(), "team", Task(task or new_id()), thread=thread, feedback=given)


def compared(outcomes, task=None):
    """Each pair is of a task of its own, unless one is given."""
    tasks = [task or new_id() for _ in outcomes]
    return [Comparison(run_of(one), run_of(one), won) for one, won in zip(tasks, outcomes, strict=True)]


def rated(ratings_and_rewards, task=None):
    return [(run_of(task, rating), reward) for rating, reward in ratings_and_rewards]


def test_the_share_agreed_leaves_out_ties_and_has_the_exact_interval():
    own = on_preferences(compared([1] * 8 + [-1] * 2 + [0] * 3 + [None]))
    assert (own.n, own.ties, own.missing, own.share, own.enough) == (14, 3, 1, 0.8, True)
    assert own.ci95 == pytest.approx((0.4439, 0.9748), abs=1e-4)
    assert on_preferences(compared([0])).share is None


def test_a_reward_that_separates_thumbs_correlates_fully_and_still_has_an_interval():
    own = on_ratings(rated([(0, i) for i in range(10)] + [(1, 10 + i) for i in range(30)]))
    # The lower end for 10 of 10 is 0.025^(1/10) = 0.6915.
    assert (own.correlation, own.enough, own.ci95) == (1, True, pytest.approx((0.3830, 1), abs=1e-4))


def test_the_correlation_counts_only_pairs_that_were_rated_differently():
    # Of 5 such pairs, 3 are in order, 1 is reversed and 1 is tied.
    own = on_ratings(rated([(1, 0.1), (2, 0.5), (2, 0.9), (3, 0.5)]))
    assert (own.correlation, own.enough) == (pytest.approx(0.4), False)
    assert on_ratings(rated([(1, 0.1), (1, 0.2)])).correlation is None


def test_pairs_of_one_task_or_conversation_count_as_one():
    ranked = [[run_of(task) for _ in range(5)] for task in "xyz"]
    of_tasks = [Comparison(a, b, 1) for runs in ranked for a, b in combinations(runs, 2)]
    turns = [(thread, new_id()) for thread in "xyz" for _ in range(10)]
    of_threads = [Comparison(run_of(task, thread=thread), run_of(task), 1) for thread, task in turns]
    for own in map(on_preferences, (of_tasks, of_threads)):
        # The lower end for 3 of 3 is 0.025^(1/3) = 0.2924.
        assert (own.agreed, own.enough, own.ci95) == (30, False, pytest.approx((0.2924, 1), abs=1e-4))


def test_thumbs_down_on_one_task_count_as_one():
    own = on_ratings(rated([(0, 0)] * 20, task="hard") + rated([(1, 1)] * 21))
    assert (own.correlation, own.enough, own.ci95) == (1, False, pytest.approx((-0.95, 1)))


@pytest.mark.parametrize("sizes", [(10,) * 8, (40, 1, 1, 1, 1, 1, 1, 1), (1, 2, 3, 5, 8, 13, 21, 34)])
def test_the_intervals_cover_the_truth_when_a_reward_is_right_or_wrong_for_a_whole_task(sizes):
    by_outcome = {}
    for rights in product((1, -1), repeat=len(sizes)):
        tasks = [(str(i), size, right) for i, (size, right) in enumerate(zip(sizes, rights, strict=True))]
        pairs = [one for task, size, right in tasks for one in compared([right] * size, task)]
        downs = [one for task, size, right in tasks for one in rated([(0, -right)] * size, task)]
        ups = rated([(1, 0)] * 100)
        by_outcome[rights] = on_preferences(pairs).ci95, [(d + 1) / 2 for d in on_ratings(downs + ups).ci95]
    for truth, measure in product((0.2, 0.5, 0.7, 0.9), (0, 1)):
        covered = (
            rights for rights, ends in by_outcome.items() if ends[measure][0] <= truth <= ends[measure][1]
        )
        assert sum(prod(truth if r == 1 else 1 - truth for r in rights) for rights in covered) >= 0.95


def test_scores_are_stored_once_and_anew_for_another_rubric(cli, provider, store):
    short, long = stored(store, "ab", "abcdef")
    stored(store, "", status="failed")
    first = cli("score", "team.yaml", "--yes", "--json").json
    assert (first["runs"], first["scored"], first["skipped"]) == ({short: 0.2, long: 0.6}, 2, 1)
    again = cli("score", "team.yaml")
    assert f"0 scored now, 2 scored before, 1 unfinished. Mean of {first['reward']}: 0.400" in again.out
    assert "People have given no feedback" in again.out
    assert [(f.value, f.source) for f in store.run(short).feedback] == [(0.2, "judge")]
    Path("judge.yaml").write_text(Path("judge.yaml").read_text().replace("Long.", "Longer."))
    assert cli("score", "team.yaml", short[:8], "--yes", "--json").json["scored"] == 1
    assert (len(provider.requests), len(list(store.runs()))) == (3, 3)


def test_a_missing_verdict_is_kept_with_its_reason_and_asked_for_again(cli, provider, store):
    (run,) = stored(store, "ab")
    provider.answer = lambda _: "Hmm."
    result = cli("score", "team.yaml", "--yes")
    assert (result.code, store.run(run).reward) == (1, None)
    assert store.run(run).feedback[0].error in result.err
    provider.answer = by_length
    assert cli("score", "team.yaml", "--yes", "--json").json["runs"] == {run: 0.2}


@pytest.mark.parametrize(("typed", "code", "calls"), [("", 2, 0), ("n\n", 1, 0), ("y\n", 0, 4)])
def test_it_counts_the_calls_and_asks_first(cli, provider, store, monkeypatch, typed, code, calls):
    store.add_preference(*stored(store, "abc", "a"))
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    result = cli("score", "team.yaml")
    assert "will score 2 runs and compare 1 pair in both orders, in 4 API calls." in result.err
    assert (result.code, len(provider.requests)) == (code, calls)


def test_agreement_is_with_each_persons_latest_word(cli, store):
    one, two, other_two, three = stored(store, "a", "ab", "cd", "abc")
    (replay,) = stored(store, "abcd", origin="counterfactual")
    for winner, loser in [
        (one, two),
        (two, one),
        (three, one),
        (replay, one),
        (two, three),
        (two, other_two),
    ]:
        store.add_preference(winner, loser)
    store.add_preference(one, other_two, source="judge")
    store.add_preference(three, other_two, name="ann")
    store.add_preference(other_two, three, name="bob")
    for run, rating in [(one, 1), (one, 0), (two, 1), (three, 1)]:
        store.add_reward(run, rating)

    def agreement(*flags):
        result = cli("score", "team.yaml", "--json", *flags).json
        counts = [result["preferences"][key] for key in ("agreed", "disagreed", "ties")]
        return counts, result["ratings"]["n"], result["ratings"]["correlation"]

    assert agreement("--yes") == ([3, 1, 1], 3, 1)
    assert agreement("--reward", "mine.py:short") == ([1, 3, 1], 3, -1)
    assert (store.run(replay).feedback, len(store.preferences())) == ((), 9)
    shown = cli("score", "team.yaml", "--reward", "mine.py:short").out
    assert "25% (95% interval 0% to 99%)" in shown
    assert shown.count("too little feedback") == 2


def test_runs_are_scored_at_once(cli, provider, store):
    stored(store, "a", "b", "c")
    together = threading.Barrier(3, timeout=20)
    provider.answer = lambda request: [together.wait(), by_length(request)][1]
    assert cli("score", "team.yaml", "--yes", "--json").json["scored"] == 3


def test_a_refused_key_stops_the_scoring(cli, provider, store):
    stored(store, "a", "b", "c")
    provider.answer = lambda _: error(401)
    result = cli("score", "team.yaml", "--yes", "--concurrency", 1)
    assert (result.code, len(provider.requests)) == (2, 1)
    assert "refused the API key" in result.err


def test_ctrl_c_keeps_finished_scores_and_starts_no_more(cli, provider, store):
    runs = stored(store, "never", "stop", "ab")
    stopped = threading.Event()

    def answer(request):
        if answers_in(request) == ["stop"]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            stopped.wait(20)
            return error(401)
        return by_length(request)

    provider.answer = answer
    result = cli("score", "team.yaml", "--yes", "--concurrency", 1)
    stopped.set()
    assert (result.code, len(provider.requests)) == (130, 2)
    assert [store.run(run).reward for run in runs] == [None, None, 0.2]


def test_a_reward_can_score_again_and_takes_back_the_place_that_a_judge_took(cli, store):
    (run,) = stored(store, "abc")
    mine = ("score", "team.yaml", "--json", "--reward", "mine.py:short")
    cli(*mine)
    cli("score", "team.yaml", "--yes")
    assert store.run(run).reward == 0.3
    assert (cli(*mine).json["reused"], store.run(run).reward) == (1, -3)
    assert (cli(*mine).json["reused"], len(store.run(run).feedback)) == (1, 3)
    assert cli(*mine, "--again").json["scored"] == 1


def test_a_failure_to_score_again_is_not_hidden_by_the_older_value(cli, provider, store):
    stored(store, "abc")
    cli("score", "team.yaml", "--yes")
    provider.answer = lambda _: "No idea."
    cli("score", "team.yaml", "--yes", "--again")
    provider.answer = by_length
    assert cli("score", "team.yaml", "--yes", "--json").json["scored"] == 1
