"""What people say is what every page, command and trainer goes by."""

import json
import logging
import random
import re
import sqlite3
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from browsing import Reader
from mapl_flow import Call, Feedback, InputError, Store, Trainer, export_logs, import_logs, train
from mapl_flow.core.answers import answers_in
from mapl_flow.core.records import THUMB, Finding, new_id, now
from mapl_flow.core.team_redaction import REDACTED
from mapl_flow.data.feedback.corrections import has_stale_finding
from mapl_flow.data.feedback.groups import group_runs
from mapl_flow.data.feedback.selection import Selection, Selector
from mapl_flow.evaluation.blaming.bad_runs import Marks, comments_on
from mapl_flow.store.label_rows import label_insert
from mapl_flow.store.labels import scales_of
from mapl_flow.store.ties import add_tie
from mapl_flow.training.check import check_logs
from serving import http, serving
from stores import add
from toy_task import Steps, toy_team


def said(store, text, task=None, **fields):
    asked = ({"role": "user", "content": task or text},)
    call = Call(new_id(), "low", "low#0:0", messages=asked, output=text)
    return add(store, task or text, **{"team": "toy", "output": text, "calls": (call,), **fields})


def exported(store, format, **filters):
    try:
        export_logs(format, "out.jsonl", store=store, **filters)
    except InputError as error:
        assert "to export" in str(error)
        return []
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def labels(store, **filters):
    return {row["completion"][0]["content"]: row["label"] for row in exported(store, "kto", **filters)}


def pairs(store, **filters):
    rows = exported(store, "dpo", **filters)
    return Counter((row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in rows)


@pytest.mark.parametrize(
    ("ratings", "good"),
    [
        ([(5, None), (4, None), (2, None), (True, None), (False, None)], [1, 1, 0, 1, 0]),
        ([(-1, None), (False, None), (True, None)], [0, 0, 1]),
        ([(5, "stars"), (4, "stars"), (2, "stars"), (9, "ten"), (4, "ten")], [1, 1, 0, 1, 0]),
        ([(4, "stars"), (2, "stars"), (-1, "thumbs")], [1, 0, 0]),
        ([(5, "stars"), (2, "stars"), (1, "thumbs"), (0, "thumbs")], [1, 0, 1, 0]),
        ([(9, "ten"), (0, "ten"), *[(1, "thumbs"), (0, "thumbs")] * 5], [1, 0] * 6),
        # The names are an app's users, so the one who gave 1 gave one star.
        ([(5, "a"), (4, "b"), (2, "c"), (1, "d")], [1, 1, 0, 0]),
        ([(10, "a"), (8, "b"), (4, "c"), (0, "d"), (7, "e")], [1, 1, 0, 0, 1]),
        ([(5, None), (4, None), *[(1, "ann")] * 10], [1, 1, *[0] * 10]),
        ([(1, "a"), (1, "b"), (1, "c"), (5, "d")], [0, 0, 0, 1]),
        ([(0, "a"), (1, "a"), (5, "b"), (0, "b")], [0, 0, 1, 0]),
        ([(10, "a"), (4, "b"), (2, "c"), (5, "d"), (3, "e")], [1, 0, 0, 0, 0]),
    ],
)
def test_a_thumb_is_a_thumb_and_a_scale_belongs_to_its_source(store, ratings, good):
    for place, (value, name) in enumerate(ratings):
        store.add_reward(said(store, str(place)).id, value, name=name)
    assert labels(store) == {str(place): bool(one) for place, one in enumerate(good)}
    assert labels(store, limit=1) == {str(len(good) - 1): bool(good[-1])}


def test_one_star_that_comes_after_the_scales_were_read_is_bad(store):
    run = said(store, "x")
    store.add_reward(run.id, 5, name="ann")
    scales = scales_of(store, "toy")
    store.add_reward(run.id, 1, name="bob")
    assert [one.side() for one in scales.apply(store.run(run.id)).feedback] == [1, -1]


def test_ratings_on_several_scales_are_compared_by_what_they_mean(store):
    stars, thumb = (said(store, text, "task") for text in ("two stars", "thumb up"))
    store.add_reward(stars.id, 2, scale=(1, 5))
    store.add_reward(thumb.id, True)
    assert group_runs(list(store.runs()))[0][0].rewards in [(0.25, 1.0), (1.0, 0.25)]
    assert pairs(store) == {("thumb up", "two stars"): 1}
    assert labels(store, threshold=4) == {"two stars": False, "thumb up": True}
    for scale, message in [((1, 5), "not on the scale"), ((5, 1), "lowest value"), ("15", "such as")]:
        with pytest.raises(InputError, match=message):
            store.add_reward(stars.id, 7, scale=scale)


def test_ratings_that_the_first_release_stored_keep_their_meaning():
    from alembic import command

    from mapl_flow.store.database import alembic_config

    with Store("new.db") as new:
        runs = [said(new, text) for text in ("one star", "four stars", "changed")]
        with Store("old.db").database.engine.begin() as connection:
            command.upgrade(alembic_config(connection), "0005")
    with sqlite3.connect("old.db") as old:
        old.execute("ATTACH 'new.db' AS new")
        for table in ("contents", "links", "tasks", "runs", "calls"):
            columns = ", ".join(row[1] for row in old.execute(f"PRAGMA main.table_info({table})"))
            old.execute(f"INSERT INTO main.{table} ({columns}) SELECT {columns} FROM new.{table}")
        old.executemany(
            "INSERT INTO main.rewards (run, value, name, source, metrics, created_at) "
            "VALUES (?, ?, ?, 'person', '{}', '2026-01-01 00:00:00.000000')",
            [(runs[at].id, *said) for at, *said in [(0, 1, "ann"), (1, 4, None), (2, 5, None), (2, 2, None)]],
        )
    old.close()
    with Store("old.db") as store:
        assert labels(store) == {"one star": False, "four stars": True, "changed": False}
        assert Marks([store.run(runs[0].id)], store, None, None).is_bad(store.run(runs[0].id))
        store.take_back(runs[2].id, "reward")
        assert labels(store) == {"one star": False, "four stars": True}


def test_what_holds_does_not_depend_on_the_order_of_arrival(either_store):
    store, start = either_store, now()
    run = said(store, "x")
    words = [Feedback(1.0, name="ann"), Feedback(None, name="ann", withdrawn=True), Feedback(0.0, name="ann")]
    words += [Feedback(1.0, name="bob"), Feedback(None, name="bob", withdrawn=True)]
    for second, word in reversed(list(enumerate(words))):
        store.database.write(
            label_insert(run.id, replace(word, created_at=start + timedelta(seconds=second)))
        )
    assert [(one.name, one.value) for one in store.run(run.id).feedback] == [("ann", 0.0)]

    coming = new_id()
    store.add_reward(coming, True)
    store.take_back(coming, "reward")
    store.add_reward(coming, False, name="ann")
    assert [one.name for one in store.run(said(store, "y", id=coming).id).feedback] == ["ann"]


def test_taking_back_says_what_there_is_if_nothing_or_too_much_fits(store, cli):
    run = said(store, "x")
    for giver in ("a1", "b2"):
        store.add_reward(run.id, True, name="ann", giver=giver)
    assert (
        "ann (a1) for the team; from ann (b2)"
        in cli("feedback", run.id, "--take-back", "reward", "--by", "ann").err
    )
    assert "no such reward from bob" in cli("feedback", run.id, "--take-back", "reward", "--by", "bob").err
    assert "no correction at all" in cli("feedback", run.id, "--take-back", "correction").err
    assert cli("feedback", run.id, "--take-back", "reward", "--by", "a1").code == 0
    assert [one.giver for one in store.run(run.id).feedback] == ["b2"]


def test_people_with_no_name_replace_and_take_back_only_their_own(store, cli):
    run, rival = (said(store, text, "task") for text in "xy")

    def states(kind):
        return [one["state"] for one in cli("runs", "show", run.id, "--json").json[kind]]

    with serving(store) as address:

        def post(path, **body):
            return http.post(f"{address}/v1/{path}", json=body)

        Reader(address).post(f"/ui/runs/{run.id}/reward", thumb="up")
        assert post("take-back", run=run.id, kind="reward").status_code == 400
        sent = [post("rewards", run=run.id, value=c != "c", comment=c).json()["giver"] for c in "abc"]
        # They may be one person's three clicks, so they do not add up.
        assert (states("feedback"), labels(store)) == (["outvoted"] * 3 + ["holds"], {"x": False})
        assert comments_on(store.run(run.id)) == "a\nb\nc"
        assert sent[0] in post("take-back", run=run.id, kind="reward").json()["error"]["message"]
        post("take-back", run=run.id, kind="reward", giver=sent[2])
        assert (states("feedback"), labels(store)) == (["holds"] * 3, {"x": True})

        for winner, loser in [(run, rival), (run, rival), (rival, run)]:
            last = post("preferences", winner=winner.id, loser=loser.id).json()["giver"]
        assert (states("preferences"), pairs(store)) == (["outvoted"] * 2 + ["holds"], {("y", "x"): 1})
        post("take-back", run=run.id, kind="preference", giver=last)
        assert pairs(store) == {("x", "y"): 1}
        assert post("take-back", run=new_id(), kind="reward").status_code == 404


def test_a_tie_is_taken_back_by_command_over_http_and_in_python(store, cli):
    run = said(store, "long", "task", feedback=(Feedback(1.0, "function"),))
    others = [said(store, text, "task", feedback=(Feedback(0.0, "function"),)) for text in "abc"]
    with store.database.transaction(write=True) as connection:
        for other in others:
            add_tie(connection, run.id, other.id, "ann")
    assert f"As good as {others[0].id[:8]}, says the person ann" in cli("runs", "show", run.id).out
    command = ("feedback", run.id, "--take-back", "tie", "--by", "ann")
    assert "Several ties" in cli(*command).err and not pairs(store)
    assert "Took back the tie" in cli(*command, "--other", others[0].id[:8]).out
    with serving(store) as address:
        http.post(f"{address}/v1/take-back", json={"run": others[1].id, "kind": "tie", "name": "ann"})
    assert pairs(store) == {("long", "a"): 1, ("long", "b"): 1}
    store.take_back(run.id, "tie", name="ann")
    assert [one.tags for one in store.runs()] == [()] * 4


def test_a_file_may_go_back_to_an_earlier_word_and_is_never_doubled(store):
    run = said(store, "x")

    def read(name, *ratings):
        if ratings:
            Path(name).write_text("run,rating,by\n" + "".join(f"{run.id},{one},ann\n" for one in ratings))
        return import_logs(name, store=store).rewards, store.run(run.id).reward

    assert [read(f"{day}.csv", one) for day, one in enumerate(["up", "down", "up"])] == [
        (1, 1),
        (1, 0),
        (1, 1),
    ]
    assert [read("1.csv"), read("all.csv", "up", "down", "up")] == [(0, 1), (0, 1)]
    assert {one.scale for one in store.run(run.id).feedback} == {THUMB}
    store.take_back(run.id, "reward", name="ann")
    assert read("later.csv", "up") == (0, None)


def test_a_finding_holds_that_was_made_after_its_rewards_edit_was_undone(store):
    names, earlier = ("right@aaaaaa", "right@bbbbbb"), now() - timedelta(hours=1)
    run = said(store, "x", feedback=tuple(Feedback(0, "function", n, created_at=earlier) for n in names))
    assert not has_stale_finding(replace(run, blame=Finding({}, names[0])))


def imported_table(store, name, *rows):
    Path(name).write_text("\n".join(rows))
    return import_logs(name, store=store).rewards


@pytest.mark.parametrize("column", ["user_id", "User", "rater", "userId", "Reviewer Name"])
def test_a_table_tells_its_raters_apart_by_any_usual_column(store, column):
    run = said(store, "x")
    rows = (f"{run.id},{one}" for one in ("up,ann", "up,bob", "down,cy"))
    imported_table(store, "thumbs.csv", f"run,rating,{column}", *rows)
    assert [one.name for one in store.run(run.id).ratings] == ["ann", "bob", "cy"]
    assert labels(store) == {"x": True}


def test_a_users_column_names_no_judge_and_keeps_nothing_that_redact_removes(store):
    run = said(store, "x")
    rows = (f"{run.id},1,{one}" for one in ("ann@x.org,person", "bob@x.org,person", "ann@x.org,judge"))
    Path("t.csv").write_text("\n".join(["run,score,user,source", *rows]))
    import_logs("t.csv", store=store, redact=lambda text: "MAIL" if "@" in text else text)
    first, second, judge = (one.name for one in store.run(run.id).feedback)
    assert (first != second, "@" in first + second, judge) == (True, False, None)


@pytest.mark.parametrize(("user", "tags"), [("ann@x.org", ()), ("Ann Lee", (REDACTED,))])
def test_no_rater_is_stored_whom_an_apps_own_redact_may_remove(store, user, tags):
    run = said(store, "x", tags=tags)
    imported_table(store, "thumbs.csv", "run,rating,user", f"{run.id},up,{user}", f"{run.id},up,B{user}")
    assert [user in one.name for one in store.run(run.id).ratings] == [False, False]


@pytest.mark.parametrize("column", ["comment", "correction"])
def test_a_tables_text_is_refused_where_its_teams_redact_is_not_known(store, column):
    run = said(store, "x", tags=(REDACTED,))
    with pytest.raises(InputError, match='must pass the "redact"'):
        imported_table(store, "thumbs.csv", f"run,rating,{column}", f"{run.id},down,Call 555 0100")
    assert not store.run(run.id).feedback


def test_a_row_that_keeps_its_time_may_go_back_to_an_earlier_rating(store):
    run = said(store, "x")

    def add(name, *words):
        rows = (f"{run.id},{word},ann,2020-03-01 10:00:00" for word in words)
        return imported_table(store, name, "run,rating,by,created_at", *rows), store.run(run.id).reward

    assert [add("a.csv", "up"), add("b.csv", "down"), add("c.csv", "up")] == [(1, 1), (1, 0), (1, 1)]
    assert add("d.csv", "down", "up") == (0, 1)


@pytest.mark.parametrize("time", ["", "2020-03-01 10:00:00"])
def test_a_table_that_release_0_1_read_without_its_raters_and_times_is_not_added_again(store, time):
    run = said(store, "x")
    for value in (1, 1, 0):
        store.add_reward(run.id, value)
    rows = [f"{run.id},{one},{time}" for one in ("up,ann", "up,bob", "down,cy", "up,di")]
    assert [imported_table(store, f"{n}.csv", "run,rating,user,created_at", *rows[:n]) for n in (3, 4)] == [
        0,
        1,
    ]


@pytest.mark.parametrize("page", [1, 500])
@pytest.mark.parametrize("change", ["in the app", "in another table", "taken back"])
def test_a_table_that_has_grown_undoes_no_later_change(store, monkeypatch, page, change):
    monkeypatch.setattr("mapl_flow.data.importers.feedback_rows._ROWS_PER_QUERY", page)
    run, other = said(store, "x"), said(store, "y")
    rows = ["run,rating,by", f"{run.id},down,ann", f"{run.id},up,ann"]
    imported_table(store, "all.csv", *rows)
    if change == "in the app":
        store.add_reward(run.id, False, name="ann")
    elif change == "taken back":
        store.take_back(run.id, "reward", name="ann")
    else:
        assert imported_table(store, "review.csv", *rows[:2]) == 1
    name = "all.csv" if change == "in another table" else "tuesday.csv"
    assert imported_table(store, name, *rows, f"{other.id},up,bob") == 1
    assert store.run(run.id).reward == (None if change == "taken back" else 0)
    assert imported_table(store, "wednesday.csv", *rows, rows[-1]) == 1
    assert store.run(run.id).reward == 1


def test_labels_on_a_replay_are_exported_unless_it_stems_from_an_evaluation(store):
    logged, judged = said(store, "logged", "task"), said(store, "judged", origin="eval")
    liked, wrong, leaked, _ = (
        said(store, text, source.input, origin="counterfactual", source=source.id)
        for text, source in [("liked", logged), ("wrong", logged), ("leaked", judged), ("unrated", logged)]
    )
    for run in (liked, leaked):
        store.add_reward(run.id, True)
    store.add_correction(wrong.id, "right")
    assert labels(store) == {"liked": True, "right": True, "wrong": False}
    for run in (logged, said(store, "sibling", "task")):
        store.add_reward(run.id, False)
    assert pairs(store) == {("right", "wrong"): 1, ("liked", "logged"): 1}


@pytest.mark.parametrize(
    ("algorithm", "settings", "line"),
    [
        ("madpo", {}, "3 of the 3 pairs"),
        ("madpo", {"tasks": ["1", "2"], "samples": 2}, "3 of the 3 pairs"),
        ("madpo", {"batch_size": 2}, "2 of the 3 pairs"),
        ("mapl", {"tasks": ["1", "2"], "samples": 2, "iterations": 1}, "3 of the 3 pairs"),
        ("marlhf", {"reward_holdout": 0, "samples": 2, "reward_epochs": 1}, "3 of the 3 pairs"),
    ],
)
def test_peoples_pairs_come_before_a_rewards_and_are_counted(model, store, caplog, algorithm, settings, line):
    scored = [
        [
            said(store, text, f"task {task}", feedback=(Feedback(len(text), "function"),))
            for text in ("a", "bb")
        ]
        for task in range(12)
    ]
    (preferred, other), (liked, disliked), (corrected, _) = scored[:3]
    store.add_preference(preferred.id, other.id)
    store.add_reward(liked.id, True)
    store.add_reward(disliked.id, False)
    store.add_correction(corrected.id, "c")
    assert pairs(store) == {("a", "bb"): 2, ("c", "a"): 1, ("bb", "a"): 10}

    caplog.set_level(logging.INFO)
    team, steps = toy_team(model, max_tokens=2), Steps()
    version = train(algorithm, team, hooks=[steps], **{"steps": 1, "batch_size": 3, **settings})
    assert f"It learns from {line} that people labelled." in caplog.text
    assert len({preferred.id, liked.id, corrected.id} & set(version.runs)) == int(line[0])
    assert steps.metrics[0].get("reward_model/pairs", 13) == 13


def test_a_trainer_of_fresh_runs_says_that_it_uses_no_label(model, store, caplog):
    caplog.set_level(logging.INFO)
    run = said(store, "x")
    store.add_reward(run.id, False)
    store.add_correction(run.id, "y")
    train("magrpo", toy_team(model), tasks=["1", "2"], steps=1)
    assert caplog.text.count("It learns from fresh runs, and from none of the team's 2 stored labels.") == 1


class People:
    """Gives feedback in every way that there is, and keeps beside that what ought to hold."""

    def __init__(self, store, servers, cli, team, chance):
        self.store, self.servers, self.cli, self.team, self.chance = store, servers, cli, team, chance
        self.runs = [
            said(store, f"{task}{i}", f"{team} {task}", team=team) for task in "xy" for i in range(2)
        ]
        self.browsers = {who: Reader(*servers) for who in ("ann", "another ann", "no name")}
        for who in ("ann", "another ann"):
            self.browsers[who].post("/ui/label/name", name="ann", team=team)
        # By the run's answer, and then by who spoke, in the order of their last words.
        self.ratings, self.corrections = ({run.output: {} for run in self.runs} for _ in range(2))
        self.preferences, self.decided = {}, {who: [] for who in self.browsers}

    def act(self):
        run, who = self.chance.choice(self.runs), self.chance.choice([*self.browsers, "app", "stars", "bob"])
        self.chance.choice([self.rate, self.rate, self.correct, self.prefer, self.take_back])(run, who)

    def post(self, path, **body):
        assert http.post(f"{self.chance.choice(self.servers)}/v1/{path}", json=body).status_code == 200

    def rate(self, run, who):
        good, given = self.chance.random() < 0.5, self.ratings[run.output]
        thumb = "up" if good else "down"
        if who in self.browsers:
            self.browsers[who].post(f"/ui/runs/{run.id}/reward", thumb=thumb)
            if given.get(who) == good:
                return
        elif who == "app":
            self.post("rewards", run=run.id, value=good, giver=who)
        elif who == "stars":
            self.store.add_reward(run.id, 5 if good else 1, name=who, scale=(1, 5))
        else:
            assert self.cli("feedback", run.id, "--thumb", thumb, "--by", who).code == 0
        given.pop(who, None)
        given[who] = good

    def correct(self, run, who):
        text = f"{run.output} by {who} {self.chance.randrange(1000)}"
        if who in self.browsers:
            self.browsers[who].post(f"/ui/runs/{run.id}/correction", call=run.calls[0].id, text=text)
        else:
            self.post("corrections", run=run.id, text=text, **{"giver" if who == "app" else "name": who})
        self.corrections[run.output].pop(who, None)
        self.corrections[run.output][who] = text

    def prefer(self, run, who):
        if who not in self.browsers:
            rival = self.runs[self.runs.index(run) ^ 1]
            self.store.add_preference(run.id, rival.id, **{"giver" if who == "app" else "name": who})
            self.preferences[run.output[0], who] = (run.output, rival.output)
        elif who != "no name":
            page = self.browsers[who].get("/ui/label", team=self.team)
            if self.decided[who] and self.chance.random() < 0.5:
                self.browsers[who].label(page, "undo")
                del self.preferences[self.decided[who].pop(), who]
            elif "ticket" in page.hidden:
                left, right = re.findall(r"\b[xy][01]\b", page.text.partition("Left")[2])[:2]
                assert left[0] not in {task for task, _ in self.preferences}
                self.browsers[who].label(page, "left")
                self.preferences[left[0], who] = (left, right)
                self.decided[who].append(left[0])

    def take_back(self, run, who):
        for kind, given in (("reward", self.ratings), ("correction", self.corrections)):
            if who in given[run.output] and (who not in self.browsers or kind == "reward"):
                del given[run.output][who]
                self.withdraw(run, who, kind)
                return
        if who not in self.browsers and self.preferences.pop((run.output[0], who), None):
            self.withdraw(run, who, "preference")

    def withdraw(self, run, who, kind):
        if who in self.browsers:
            source = self.browsers[who].get(f"/ui/runs/{run.id}").source
            giver = re.search(r'From you.*?name="who" value="(\w+)"', source, re.DOTALL)[1]
            self.browsers[who].post(f"/ui/runs/{run.id}/take-back", kind=kind, who=giver)
        elif who == "app":
            self.post("take-back", run=run.id, kind=kind, giver=who)
        elif who == "stars":
            self.store.take_back(run.id, kind, name=who)
        else:
            assert self.cli("feedback", run.id, "--take-back", kind, "--by", who).code == 0

    def verdict(self, text):
        """Most people's, or else the last one's."""
        votes = list(self.ratings[text].values())
        return (
            None if not votes else votes[-1] if 2 * sum(votes) == len(votes) else 2 * sum(votes) > len(votes)
        )

    def correction(self, text):
        return next(reversed(self.corrections[text].values()), None)

    def labels(self):
        found = {text: good for text in self.ratings if (good := self.verdict(text)) is not None}
        for text in filter(self.correction, self.corrections):
            found |= {text: False, self.correction(text): True}
        return found

    def pairs(self):
        found = Counter(self.preferences.values())
        for won, lost in [(f"{task}{i}", f"{task}{1 - i}") for task in "xy" for i in range(2)]:
            is_stated = won[0] in {task for task, _ in self.preferences}
            found[won, lost] += not is_stated and (self.verdict(won), self.verdict(lost)) == (True, False)
        return +found + Counter(
            (self.correction(text), text) for text in self.corrections if self.correction(text)
        )

    def holding(self, text):
        verdict = self.verdict(text)
        stated = sum(task == text[0] for task, _ in self.preferences)
        rated = sum(good == verdict for good in self.ratings[text].values())
        return +Counter(reward=rated, correction=bool(self.correction(text)), preference=stated)


class Seen(Exception):
    pass


class Looks(Trainer):
    """Ends with what sft and kto, and what madpo and marlhf, would learn from."""

    def fit(self, training):
        from mapl_trainers.madpo import MADPO
        from mapl_trainers.objectives.labels import offline_pairs

        rated = Selector(training.logs(), Selection()).rated()
        whole = [(pair.winner, pair.loser) for own in offline_pairs(training, MADPO()) for pair in own]
        texts = Counter(tuple(answers_in(run)[0].output for run in pair) for pair in whole)
        raise Seen({one.call.output: one.good for one in rated}, texts)


def test_the_page_the_commands_and_the_trainers_agree_after_any_feedback(
    either_store, url, cli, model, monkeypatch
):
    from mapl_trainers.kto import KTO

    store = either_store
    monkeypatch.setenv("MAPL_FLOW_STORE", url)
    monkeypatch.setattr("mapl_flow.training.train.load_trainer", lambda name: Looks)
    with Store(url) as second, serving(store) as one, serving(second) as other:
        for seed in range(4):
            chance = random.Random(f"{url[:6]} {seed}")
            people, team = (
                People(store, (one, other), cli, f"team{seed}", chance),
                toy_team(model, reward=None),
            )
            team.name = people.team
            for _ in range(8 + 12 * seed):
                people.act()
            for run in people.runs:
                page = Reader(one).get(f"/ui/runs/{run.id}")
                assert Counter(row["data-kind"] for row in page.with_class("holds")) == people.holding(
                    run.output
                )
                shown = cli("runs", "show", run.id, "--json").json
                kinds = {"reward": "feedback", "correction": "corrections", "preference": "preferences"}
                holding = Counter(
                    k for k, key in kinds.items() for own in shown[key] if own["state"] == "holds"
                )
                assert holding == people.holding(run.output)
                sides = {
                    own["value"] == own["scale"][1] for own in shown["feedback"] if own["state"] == "holds"
                }
                assert sides == {people.verdict(run.output)} - {None}

            good_or_bad, ranked = people.labels(), people.pairs()
            assert (labels(store, team=team.name), pairs(store, team=team.name)) == (good_or_bad, ranked)
            checked = check_logs(KTO(), team, store, prompts=True)
            counts = (checked.agents["low"].good, checked.agents["low"].bad, checked.pairs)
            assert counts == (
                sum(good_or_bad.values()),
                list(good_or_bad.values()).count(False),
                ranked.total(),
            )
            with pytest.raises(Seen) as seen:
                train("looks", team, store=store)
            assert seen.value.args == (good_or_bad, ranked)
