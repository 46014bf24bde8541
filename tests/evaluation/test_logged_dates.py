import re
from datetime import UTC, datetime, timedelta, timezone
from itertools import count
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage, SystemMessage

from apps import ask, brain, chain, chat, look_up, noting, refund
from mapl_flow import credit, record, replay
from mapl_flow.core import records
from mapl_flow.core.process import written_texts
from mapl_flow.core.process.user_code import load_target
from mapl_flow.runtime import logged_dates, stamps
from mapl_flow.runtime.stamps import stamps_in

THEN = datetime(2026, 3, 1, 9, 5, 7, 120, UTC)
LATER = THEN + timedelta(days=404, hours=5, minutes=11, seconds=3)
FORMS = [
    *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%B %d, %Y", "%a %b %-d, %Y", "%A, %-d %B %Y"),
    *("%Y-%m-%dT%H:%M:%S.%f%z", "%Y-%m-%d %I:%M %p", "%c", "%Y年%m月%d日", "%A", "%B %Y"),
]


@pytest.fixture
def llm(provider):
    provider.answer = brain()
    return chat(provider.url)


class Clock:
    """It never reads the same twice."""

    now = THEN

    def __call__(self, form, zone=UTC, ahead=0):
        self.now += timedelta(seconds=1)
        return (self.now.astimezone(zone) + timedelta(ahead)).strftime(form)


@pytest.fixture
def clock(monkeypatch):
    """The recorder's too, as under a library that freezes time."""
    own = Clock()
    monkeypatch.setattr(records, "datetime", type("Frozen", (datetime,), {"now": lambda _: own.now}))
    return own


def logged(store, provider, graph, input):
    with record(store) as recording:
        graph.invoke(input)
    sent = [request["messages"][-1]["content"] for request in provider.requests]
    provider.requests.clear()
    return store.run(recording.run_ids[0]), sent


def saying(llm, text):
    return chain(("rule", lambda _: {"output": ask(llm, "rule", text()).text}))


def without_dates(text):
    return re.sub(r"\d{4}-\d\d-\d\d", "DATE", text)


def dated(llm, name, today):
    return name, lambda state: {"notes": [ask(llm, name, f"Today is {today()}.\n{state['notes'][-1:]}").text]}


@pytest.mark.parametrize("form", FORMS)
def test_todays_date_is_no_drift_and_a_fresh_call_sees_the_logged_one(form, clock, store, provider, llm):
    graph = chain(*(dated(llm, name, lambda: clock(form)) for name in ("first", "second", "third")))
    run, sent = logged(store, provider, graph, {"input": "x"})
    clock.now = LATER

    changed = replay(graph, run, replace={"second": "Other"})
    expected = sent[2].partition("\n")[0] + "\n['Other']"
    assert [request["messages"][-1]["content"] for request in provider.requests] == [expected]
    assert (changed.drift, changed.calls[2].messages[-1]["content"]) == ((), expected)


@pytest.mark.parametrize("answer", ["2026-03-09", LATER.strftime("%Y-%m-%d")])
@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_date_in_a_changed_answer_is_not_put_back(answer, is_fresh, clock, store, provider, llm):
    provider.answer = lambda _: "2026-03-08"
    graph = chain(("due", noting(llm, "due")), dated(llm, "write", lambda: clock("%Y-%m-%d")))
    run, _ = logged(store, provider, graph, {"input": "x"})
    clock.now = LATER
    provider.answer = lambda _: answer
    replay(graph, run, **({"resample": "due"} if is_fresh else {"replace": {"due": answer}}))
    assert provider.requests[-1]["messages"][-1]["content"] == f"Today is 2026-03-01.\n['{answer}']"


@pytest.mark.parametrize(
    ("then", "now", "days"),
    [
        ("The sale ends today, 2026-02-13.", "The sale ends today, 2026-02-20.", 0),
        ("We deliver if the date is 2026-02-13.", "We deliver if the date is 2026-02-20.", 0),
        ("Deadline: today, 2026-02-13.", "Deadline: today, 2026-02-20.", 0),
        ("Deadline (current): 2026-02-13.", "Deadline (current): 2026-02-20.", 0),
        ("It was 2026-02-01, now 2026-02-13.", "It was 2026-02-01, now 2026-02-20.", 0),
        ("Today is 2026-03-01, and 2026-12-24 is off.", "Today is 2026-03-01, and 2026-12-31 is off.", 0),
        ("An example:\n\nToday is 2024-01-05.", "An example:\n\nToday is 2024-06-07.", 3),
        ("Today is 2020-01-01.\nQ: Today is 2024-01-05.", "Today is 2020-01-01.\nQ: Today is 2024-06-07.", 3),
        (f"Examples:\n{'Hi. ' * 99}Today is 2024-01-05.", f"Examples:\n{'Hi. ' * 99}Today is 2024-06-07.", 3),
        ("Today: 17:00", "Today: 18:00", 0),
        ("Date: December 5", "Date: January 9", 3),
        ("Time: 17:00", "Time: 18:00", 0),
        ("It is Wednesday.", "It is Thursday.", 0),
        # One of the two was the day's own date.
        ("Date: 2026-03-01", "Date: 2026-12-24", 7),
        ("Date: 2026-02-20", "Date: 2026-03-08", 7),
        # These have moved as far as the clock has.
        ("Date: 2026-12-05", "Date: 2026-12-12", 7),
        ("Time: 17:00", "Time: 18:00", 1 / 24),
        ("Returns now close on Sunday.", "Returns now close on Monday.", 1),
        ("The sale ends in March 2026.", "The sale ends in April 2026.", 31),
    ],
)
def test_an_edited_date_is_drift_and_the_model_is_shown_it(then, now, days, clock, store, provider, llm):
    run, _ = logged(store, provider, saying(llm, lambda: then), {"input": "x"})
    clock.now += timedelta(days)
    (drift,) = replay(saying(llm, lambda: now), run).drift
    assert now[-12:] in drift and provider.requests[0]["messages"][-1]["content"] == now


@pytest.mark.parametrize(
    ("words", "is_clock"),
    [("The deadline is now", False), ("We close today at", False), ("It is now", True), ("Now:", True)],
)
def test_only_words_that_name_the_present_make_a_stamp_the_clocks(words, is_clock):
    ((setting, _),) = stamps_in(f"Be brief. {words} 17:00.")
    assert setting.names_the_present == is_clock


@pytest.mark.parametrize(
    ("form", "zone", "ahead"),
    [
        *((f"Stand: {form}", UTC, 0) for form in FORMS[:-2]),
        ("%F %R", timezone(timedelta(hours=-11)), 0),
        ("%F %R", "Asia/Kathmandu", 0),
        # Summer time has begun since.
        ("%F %R", "America/New_York", 0),
        ("Tomorrow is %A, %F.", timezone(timedelta(hours=14)), 1),
        ("Yesterday was %F.", timezone(timedelta(hours=-12)), -1),
    ],
)
def test_the_clock_is_known_in_any_words_and_time_zone(form, zone, ahead, clock, store, provider, llm):
    graph = saying(llm, lambda: clock(form, ZoneInfo(zone) if isinstance(zone, str) else zone, ahead))
    run, _ = logged(store, provider, graph, {"input": "x"})
    clock.now = LATER + timedelta(hours=-5)
    assert (replay(graph, run).drift, provider.requests) == ((), [])


@pytest.mark.parametrize("form", ["%F", "%A, %B %-d, %Y", "%FT%T.%f", "%F at %R", "%R on %F", "%c"])
@pytest.mark.parametrize(
    ("logging", "replaying"),
    [(200, 0), (0, 200), (20.3, 3.1), (0.2, 0.1), (300, 800), (-40, -40)],
    ids=lambda days: f"{days} days up",
)
def test_a_present_that_was_read_at_import_needs_no_set_up(
    form, logging, replaying, clock, store, provider, llm
):
    started = THEN - timedelta(logging)
    graph = saying(llm, lambda: f"Today is {started:{form}}.")
    run, sent = logged(store, provider, graph, {"input": "x"})
    clock.now, started = LATER, LATER - timedelta(replaying)
    assert (replay(graph, run).drift, provider.requests) == ((), [])
    replay(graph, run, resample="rule")
    assert [request["messages"][-1]["content"] for request in provider.requests] == sent


@pytest.mark.parametrize(
    "words",
    [
        "Be brief. Today's date is",
        "- **Current date**:",
        "You help, and today is",
        "<now>",
        '{"today":',
        "今天是",
    ],
)
def test_a_replay_takes_place_on_the_day_that_its_run_was_told(words, app_of, clock, store, provider):
    run, sent = logged(store, provider, app_of(f"{words!r} + str(' 2020-01-05')"), {"input": "x"})
    assert not replay(app_of(f"{words!r} + str(' 2020-01-12')"), run, resample="rule").drift
    assert [request["messages"][-1]["content"] for request in provider.requests] == sent


@pytest.mark.parametrize("lead", ["Examples:", "Q:"])
@pytest.mark.parametrize("edited", ["2024-01-05", "2024-06-07", LATER.strftime("%F")])
def test_an_examples_day_may_be_edited_while_the_real_one_is_put_back(
    lead, edited, clock, store, provider, llm
):
    def app(day):
        return saying(llm, lambda: f"{lead} Today is {day}. Is it late?\nToday is {clock('%F')}.")

    run, (sent,) = logged(store, provider, app("2024-01-05"), {"input": "x"})
    clock.now = LATER
    assert bool(replay(app(edited), run).drift) == (edited != "2024-01-05")
    replay(app(edited), run, resample="rule")
    assert provider.requests[-1]["messages"][-1]["content"] == sent.replace("2024-01-05", edited)


@pytest.mark.parametrize("edited", [datetime(2024, 1, 9, 10, 0), datetime(2024, 6, 7, 11, 30), LATER])
def test_an_example_in_the_very_form_of_the_real_day_stays_as_written(edited, clock, store, provider, llm):
    form = "Now: %A %F %R\n"

    def app(day):
        return saying(llm, lambda: f"{day:{form}}Q: Is it late?\nA: No.\n\n{clock(form)}Q: And now?")

    first = datetime(2024, 1, 9, 10, 0)
    run, (sent,) = logged(store, provider, app(first), {"input": "x"})
    clock.now = LATER + timedelta((first.weekday() - LATER.weekday()) % 7 * (edited != LATER))
    assert bool(replay(app(edited), run).drift) == (edited != first)
    replay(app(edited), run, resample="rule")
    assert provider.requests[-1]["messages"][-1]["content"] == f"{edited:{form}}" + sent.partition("\n")[2]


@pytest.mark.parametrize("lead", ["Write to help@example.com.", "Q: Today is 2024-01-05. Is it late?"])
def test_a_day_that_was_read_at_import_is_put_back_beside_an_example(lead, clock, store, provider, llm):
    run, _ = logged(store, provider, saying(llm, lambda: f"{lead}\nToday is 2026-02-01."), {"input": "x"})
    clock.now = LATER
    assert not replay(saying(llm, lambda: f"{lead}\nToday is {LATER:%F}."), run).drift


@pytest.fixture
def app_of(llm, monkeypatch):
    """Loads an app whose own files are the only ones that count, as this one's texts would too."""
    monkeypatch.setattr(written_texts, "is_users_file", lambda _, file: Path(file).is_relative_to(Path.cwd()))
    names = (f"app{n}.py" for n in count())

    def load(code, prompt=""):
        Path("prompts/en").mkdir(parents=True, exist_ok=True)
        Path("prompts/en/rule.md").write_text(prompt, "utf-8-sig")
        (file := Path(next(names))).write_text(f"read = open('prompts/en/rule.md').read()[1:]\ntext = {code}")
        text = load_target(f"{file}:text")
        return saying(llm, lambda: text)

    for name in ("_lines_that_fill_in", "_is_spelled_out"):
        monkeypatch.setattr(stamps, name, getattr(stamps, name).__wrapped__)
    return load


@pytest.mark.parametrize("edited", ["2024-06-07", LATER.strftime("%F")])
@pytest.mark.parametrize(
    ("code", "prompt"),
    [
        ("'Q: Today is DAY. Is it late?'", ""),
        ("('Q: Today is '\n'DAY. Is it late?')\nother = 'Today is {}.'", ""),
        ("read\nother = 'Today is {}.'", "Q: Today is DAY. Is it late?"),
    ],
)
def test_an_edit_of_the_only_day_that_a_prompt_states_is_drift(
    code, prompt, edited, app_of, clock, store, provider
):
    def app(day):
        return app_of(code.replace("DAY", day), prompt.replace("DAY", day))

    run, _ = logged(store, provider, app("2024-01-05"), {"input": "x"})
    clock.now = LATER
    assert replay(app(edited), run).drift
    assert provider.requests[-1]["messages"][-1]["content"] == f"Q: Today is {edited}. Is it late?"


@pytest.mark.parametrize("prompt", ["Today is {}. Is it late?", "Q: Today is {}.", "Q: now: {}"])
def test_an_edited_day_in_a_prompt_from_elsewhere_is_drift(prompt, app_of, clock, store, provider, llm):
    app_of("'Today is {}.\\nLet me know: {}'")
    run, _ = logged(store, provider, saying(llm, lambda: prompt.format("2024-01-05")), {"input": "x"})
    assert replay(saying(llm, lambda: prompt.format("2024-06-07")), run).drift


def test_a_transcript_does_not_make_the_day_one_that_was_written_out(app_of, clock, store, provider, llm):
    app_of("'Today is {}.'")
    run, _ = logged(store, provider, saying(llm, lambda: "Today is 2024-01-05."), {"input": "x"})
    Path("transcript.txt").write_text(today := clock("Today is %F."))
    assert not replay(saying(llm, lambda: today), run).drift


@pytest.mark.parametrize(("then", "now"), [(THEN.replace(2024), LATER), (THEN, THEN.replace(2024))])
@pytest.mark.parametrize(
    ("code", "prompt"),
    [
        ("''", "Today is {}. Is it late?"),
        ("''", "It is {}."),
        ("'Q: Today is {}. {}'", "Q: Today is {}. Is it late?"),
    ],
)
def test_an_example_from_a_database_is_drift_though_one_of_its_days_was_the_clocks(
    code, prompt, then, now, app_of, clock, store, provider, llm
):
    app_of(code)
    run, _ = logged(store, provider, saying(llm, lambda: prompt.format(then.date())), {"input": "x"})
    clock.now, edited = LATER, prompt.format(now.date())
    assert replay(saying(llm, lambda: edited), run).drift
    assert provider.requests[-1]["messages"][-1]["content"] == edited


@pytest.mark.parametrize(
    ("then", "now"),
    [("2024-01-05", "2024-06-07"), ("2024-01-05", f"{LATER:%F}"), (f"{THEN:%F}", "2024-06-07")],
)
@pytest.mark.parametrize("order", [1, -1])
def test_an_example_in_another_call_is_not_taken_for_the_runs_day(
    order, then, now, app_of, clock, store, provider, llm
):
    def app(day):
        return chain(*[dated(llm, "shown", lambda: day), dated(llm, "told", lambda: clock("%F"))][::order])

    app_of("'Today is {}.'")
    run, _ = logged(store, provider, app(then), {"input": "x"})
    clock.now = LATER
    again = replay(app(now), run)
    days = {call.agent: call.messages[-1]["content"][9:19] for call in again.calls}
    assert (bool(again.drift), days["shown"]) == (True, now)


@pytest.mark.parametrize(
    "code",
    [
        "f'You are a clerk. Today is {DAY}. {\"Be brief.\"}'",
        "'You are a clerk.'\ntext += f' Today is {DAY}.'",
        "'You are a clerk. %s Be brief.' % f'Today is {DAY}.'",
        "f'Current time: {DAY}' + ' 10:30 CET'.upper()",
    ],
)
@pytest.mark.parametrize("has_company", [False, True])
def test_a_servers_starting_day_is_put_back_however_its_prompt_is_joined(
    has_company, code, app_of, clock, store, provider, llm
):
    def app(day):
        first = app_of(code.replace("DAY", f'"{day:%F}"'))
        return chain(("first", first), dated(llm, "then", lambda: clock("%F"))) if has_company else first

    run, _ = logged(store, provider, app(THEN - timedelta(3)), {"input": "x"})
    clock.now = LATER
    assert (replay(app(LATER), run).drift, provider.requests) == ((), [])


def test_an_example_that_the_app_fills_in_is_not_the_day_of_a_prompt_from_elsewhere(
    app_of, clock, store, provider, llm
):
    def app(day):
        return saying(llm, lambda: f"You are a clerk. Today is {clock('%F')}.\nToday is {day}.\nIs it late?")

    app_of("'Today is {}.'")
    run, (sent,) = logged(store, provider, app("2024-01-05"), {"input": "x"})
    clock.now = LATER
    assert replay(app("2024-06-07"), run).drift
    assert provider.requests[-1]["messages"][-1]["content"] == sent.replace("2024-01-05", "2024-06-07")


@pytest.mark.parametrize("is_one_text", [False, True])
def test_the_only_stated_day_is_an_examples_if_the_prompt_answers_it(
    is_one_text, app_of, store, provider, llm
):
    def app(day):
        shown = [("user", f"Today is {day}.\nIs it late?"), ("ai", "No."), ("user", "And now?")]
        prompt = f"Today is {day}.\nIs it late?\nAnswer: No.\n\nAnd now?" if is_one_text else shown
        return chain(("rule", lambda _: {"output": llm.invoke(prompt).text}))

    app_of("'Today is {}.'")
    run, _ = logged(store, provider, app("2024-01-05"), {"input": "x"})
    assert replay(app("2024-06-07"), run).drift
    assert provider.requests[-1]["messages"][0]["content"].startswith("Today is 2024-06-07.")


def test_calls_that_differ_only_in_time_replay_and_are_read_a_few_times_each(
    clock, store, provider, llm, monkeypatch
):
    graph = chain(
        ("each", lambda _: {"output": str([ask(llm, "each", clock("Now: %F %T")).text for _ in range(40)])})
    )
    run, _ = logged(store, provider, graph, {"input": "x"})
    clock.now, read, found = LATER, [], logged_dates._found
    monkeypatch.setattr(logged_dates, "_found", lambda call: read.append(call) or found(call))
    assert not replay(graph, run).drift
    assert len(read) < 10 * 40


@pytest.mark.parametrize("form", ["%B %-d, %Y", "%A, %B %d"])
def test_one_day_in_two_forms_is_not_several(form, app_of, clock, store, provider, llm):
    def app(day):
        return chain(dated(llm, "one", lambda: f"{day:%F}"), dated(llm, "two", lambda: f"{day:{form}}"))

    app_of("'Today is {}.'")
    run, _ = logged(store, provider, app(datetime(2024, 1, 5)), {"input": "x"})
    assert (replay(app(datetime(2024, 6, 7)), run).drift, provider.requests) == ((), [])


@pytest.mark.parametrize(
    ("code", "prompt"),
    [
        ("f'Today is {DAY}.'", ""),
        ("'Today is ' + str(DAY)", ""),
        ("'You help {}. Today is {}, {}. Be {}.'.format('Ann', 'Friday', DAY, 'brief')", ""),
        ("read.partition(': ')[2].format(day=DAY)", "system: Today is {day}. Help."),
        ("'Today is %s.' % DAY  # As in: Today is 2024-06-07.", ""),
        ("read.replace('{{ day }}', DAY)", "**Current date:** {{ day }}"),
    ],
)
def test_a_day_that_the_app_fills_in_from_a_setting_is_put_back(code, prompt, app_of, clock, store, provider):
    def app(day):
        return app_of(code.replace("DAY", f'"{day}"'), prompt)

    run, _ = logged(store, provider, app("2024-01-05"), {"input": "x"})
    assert (replay(app("2024-06-07"), run).drift, provider.requests) == ((), [])


@pytest.mark.parametrize(
    ("words", "then", "now", "is_named"),
    [
        ("Today is", "2024-01-05", "2024-06-07", True),
        ("It is", "2026-02-20", f"{LATER:%F}", True),
        ("Today is", f"{THEN:%F}", f"{LATER:%F}", False),
        ("Today is", f"{THEN:%F} 02:00", f"{LATER:%F} 03:00", False),
    ],
)
def test_a_day_that_is_put_back_for_its_words_alone_is_named_once(
    words, then, now, is_named, app_of, clock, store, provider, caplog
):
    def app(day, lead=""):
        return app_of(f"'{lead}{words} ' + str('{day}')")

    runs = [logged(store, provider, app(then), {"input": "x"})[0] for _ in range(2)]
    clock.now = LATER
    credit(app(now), runs, reward=lambda *_: 1)
    assert caplog.text.count("the present was") == is_named
    if is_named:
        assert f'was "{then}", and the app now says "{now}"' in caplog.text
        assert replay(app(now, "Example: "), runs[0]).drift
        assert provider.requests[-1]["messages"][-1]["content"] == f"Example: {words} {now}"


def test_the_word_example_in_a_changed_answer_does_not_change_the_day(clock, store, provider, llm):
    def write(state):
        return {"output": ask(llm, "write", f"{state['notes']}\n{clock('Today is %A, %F %R.')}").text}

    graph = chain(("plan", noting(llm, "plan")), ("write", write))
    run, _ = logged(store, provider, graph, {"input": "x"})
    clock.now = LATER
    replay(graph, run, replace={"plan": "An example."})
    assert provider.requests[-1]["messages"][-1]["content"].endswith("Today is Sunday, 2026-03-01 09:05.")


def test_a_date_that_is_reckoned_from_the_clock_is_put_back_only_by_normalize(clock, store, provider, llm):
    graph = saying(llm, lambda: clock("Pay by %F.", ahead=30))
    run, sent = logged(store, provider, graph, {"input": "x"})
    clock.now = LATER
    assert replay(graph, run).drift
    assert not replay(graph, run, resample="rule", normalize=without_dates).drift
    assert provider.requests[-1]["messages"][-1]["content"] == sent[0]


def test_calls_that_start_together_keep_their_own_dates(clock, store, provider, llm):
    days = ["2025-01-01", "2025-01-02", "2025-01-03"]
    provider.answer = lambda request: request["messages"][-1]["content"][-10:]

    def each(_):
        today = clock("%Y-%m-%d")
        prompts = [[SystemMessage("each"), HumanMessage(f"It is {today}.\nRead {day}")] for day in days]
        return {"output": " ".join(one.text for one in llm.batch(prompts))}

    graph = chain(("each", each))
    run, _ = logged(store, provider, graph, {"input": "x"})
    clock.now = LATER
    days.reverse()
    assert (replay(graph, run).output, provider.requests) == (" ".join(days), [])


@pytest.mark.parametrize("normalize", [None, without_dates])
def test_the_calendar_is_credited_to_nobody(normalize, clock, store, provider, llm):
    provider.answer = lambda request: str("2026-03-01" in request["messages"][-1]["content"])
    graph = chain(("idle", noting(llm, "idle")), dated(llm, "decide", lambda: clock("%Y-%m-%d")))
    run, _ = logged(store, provider, graph, {"input": "x"})
    clock.now = LATER

    def in_time(_, run):
        return float(run.outputs["decide"] == "True")

    assert credit(graph, run, reward=in_time, normalize=normalize) == {"idle": 0, "decide": 1}


def test_neither_the_order_of_tools_nor_a_providers_prefix_is_drift(store, provider, llm):
    question = {"messages": "Where is order 7?"}
    run, _ = logged(store, provider, create_agent(llm, [look_up, refund], name="clerk"), question)
    ours = provider.agent("clerk", model="openai/gpt-4o-mini")
    again = replay(create_agent(ours, [refund, look_up], name="clerk"), run)
    assert (again.drift, again.output, provider.requests) == ((), run.output, [])
