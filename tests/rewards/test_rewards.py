import json
import warnings
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Call, Run, Task
from mapl_flow.data.tasks.read import read_tasks
from mapl_flow.rewards import reward_name, score
from mapl_flow.rewards.call_parsing import ToolCall, parse_calls
from mapl_flow.rewards.child_process import Limits
from mapl_flow.rewards.code import code
from mapl_flow.rewards.tldr import TRANSITIONS, tldr
from mapl_flow.rewards.tools import tools

quick = settings(derandomize=True, database=None, max_examples=150, deadline=None)

PARIS, ROME = 'weather(city="Paris")', 'weather(city="Rome")'
TWO_CITIES = [{"weather": {"city": ["Paris"]}}, {"weather": {"city": ["Rome"]}}]


def run_of(*texts, calls=(), **fields):
    outputs = {f"agent{index}": text for index, text in enumerate(texts)}
    return Run("run", "team", Task("A request", fields), outputs=outputs, calls=calls)


def summaries(*texts, **fields):
    run = run_of(*texts, **fields)
    return tldr(run.task, run)


def calls_made(*texts, truth=TWO_CITIES, calls=()):
    run = run_of(*texts, calls=calls, ground_truth=truth)
    return tools(run.task, run)


def words(count, letter="w"):
    """Distinct words, 5 * count - 1 characters in all."""
    return " ".join(f"{letter}{index:03}" for index in range(count))


def test_tldrs_form_adds_its_parts_and_divides_by_three():
    # 49 and 74 characters, 10 and 15 distinct words, and one of 24 content words in common.
    result = summaries(words(10), words(13, "x") + " w000 thus")
    parts = {"structure": 0.5, "length": 0.820408, "vocabulary": 0.142857, "style": 0.6 + 0.4 * 0.4}
    assert {name: result.metrics[name] for name in parts} == pytest.approx(parts, abs=1e-6)
    assert result.metrics["form"] == pytest.approx(0.741088, abs=1e-6)


@pytest.mark.parametrize(("brief", "detailed"), [(7, 16), (8, 7), (100, 257), (0, 0)])
def test_tldr_is_zero_outside_8_to_256_words(brief, detailed):
    assert summaries(words(brief), words(detailed)).value == 0


@pytest.mark.parametrize(("size", "length"), [(110, 0), (135, 0.5), (160, 1), (320, 1), (410, 0.5), (600, 0)])
def test_tldr_length_falls_linearly_on_both_sides(size, length):
    result = summaries(words(8).ljust(100, "x"), words(8).ljust(size, "x"))
    assert result.metrics["length"] == pytest.approx(length)


def test_tldr_style_counts_kinds_of_transition_and_shared_content_words():
    # "the" and "but" are not content words, so 1 of 50 is shared. "but" and "however" are one kind.
    result = summaries("the " + words(10), words(38, "x") + " w000 the but However, thus")
    assert result.metrics["style"] == pytest.approx(0.6 * 0.02 / 0.03 + 0.4 * 0.45)


def test_tldrs_form_tops_out_at_one_and_ignores_a_third_agent():
    every_kind = " ".join(kind.split("|")[0] for kind in TRANSITIONS.values())
    assert summaries(words(20), f"{words(30)} {every_kind}", "").metrics["form"] == pytest.approx(1)


POST = (
    "My upstairs neighbour has started practising the drums at eleven every night. The building is old and "
    "the ceiling carries every beat straight into my bedroom. I left a friendly note two weeks ago, and it "
    "was quiet for exactly three days. Should I knock and talk to him, or go straight to the landlord?"
)
BRIEF = "My neighbour plays the drums at night, so should I tell the landlord?"
DETAILED = (
    "Because the building is so old, the drums of my upstairs neighbour reach my bedroom at night. A "
    "friendly note kept him quiet for a while, but I may need the landlord."
)


def of_post(brief, detailed, post=POST, /, **endings):
    calls = tuple(Call(name, name, name, finish_reason=ending) for name, ending in endings.items())
    run = Run("run", "team", Task(post), outputs={"brief": brief, "detailed": detailed}, calls=calls)
    return tldr(run.task, run)


def test_tldr_gives_summaries_of_the_post_the_whole_of_their_form():
    result = of_post(BRIEF, DETAILED)
    assert result.value == pytest.approx(result.metrics["form"]) and result.value > 0.85


@pytest.mark.parametrize(
    ("brief", "detailed", "post"),
    [
        (words(20), f"{words(40)} but thus also if", POST),
        (
            BRIEF,
            DETAILED,
            "Every loaf of my sourdough comes out flat, and my family makes jokes about bricks.",
        ),
        (POST[:110], POST, POST),
        (POST[:110], f"However, overall, for example, indeed, meanwhile, thus: {POST[:220]}", POST),
        (BRIEF, " ".join(POST.split()[:30]), POST),
        ("the drums " * 8, "but the landlord and the drums at night " * 4, POST),
    ],
    ids=["nonsense", "another post", "copied", "copied and padded", "one copied", "repeated"],
)
def test_tldr_gives_little_to_texts_that_have_only_the_form(brief, detailed, post):
    result = of_post(brief, detailed, post)
    assert result.metrics["form"] > 0.85 and result.value < 0.05


def test_tldr_gives_the_posts_words_in_another_order_less_than_half():
    backwards = POST.split()[::-1]
    assert of_post(" ".join(backwards[:20]), " ".join(backwards[:45])).value < 0.4


@pytest.mark.parametrize(
    ("endings", "kept", "share"),
    [
        ({"brief": "stop", "detailed": "stop", "third": "length"}, 1, 0),
        ({"brief": "length", "detailed": "stop"}, 0.5, 0.5),
        ({"brief": "length", "detailed": "length"}, 0.25, 1),
        ({"all-roles": "length"}, 0.5, 1),
    ],
)
def test_tldr_is_halved_for_each_summary_that_is_cut_off(endings, kept, share):
    result = of_post(BRIEF, DETAILED, **endings)
    assert (result.value / result.metrics["form"], result.metrics["cut_off"]) == (pytest.approx(kept), share)


@pytest.mark.parametrize("field", ["reference", "reference_responses"])
def test_rouge_l_compares_the_brief_summary_with_a_reference(field):
    # The subsequence "the cat on mat" is 4 of 6 words, and 4 of 5.
    result = summaries("The cat sat on a mat.", "", **{field: " the cat is on mat"})
    assert result.metrics["rouge_l"] == pytest.approx(8 / 11)
    assert "rouge_l" not in summaries("The cat sat on a mat.", "").metrics


def test_tldr_refuses_one_agent_and_its_reward_is_missing():
    with pytest.raises(InputError, match="needs two agents"):
        tldr.check(["writer"], [])
    assert score(tldr, run_of(words(10))).value is None


def test_the_example_posts_are_short_and_have_references():
    tasks = read_tasks(Path(__file__).parents[2] / "examples" / "tldr" / "tasks.jsonl")
    assert len(tasks) == 16
    assert all(70 <= len(task.input.split()) <= 130 and task.fields["reference"] for task in tasks)


@pytest.mark.parametrize(
    ("first", "second", "points", "exact"),
    [
        (ROME, PARIS, 1.10, 1),
        (f"functions.{ROME}", '{"name": "functions.weather", "arguments": {"city": "Paris"}}', 1.10, 1),
        (f"{PARIS} {PARIS} {PARIS}", ROME, 1.10 - 0.10 * 2 / 4, 1),
        (f"{PARIS} {ROME}", f"{PARIS} {ROME}", 1.10 - 0.20, 1),
        (f"{PARIS} {ROME}", "", 1.10 - 0.15 - 0.15, 1),
        (PARIS, 'weather(city="Oslo")', 0.05 + 0.25 + 0.35 / 2 + 0.10 + 0.15, 0),
        (PARIS, "weather(Rome)", 0.05 + 0.25 + 0.35 / 2 + 0.10 + 0.15, 0),
        (PARIS, 'weather(city="Rome"', 0.05 + 0.25 + 0.35 / 2 + 0.10 + 0.15, 0),
        (PARIS, 'weather(city="Rome", days=2)', 0.05 + 0.25 + 0.35 * 0.75 + 0.10 + 0.15, 0),
        (PARIS, 'time(city="Rome")', 0.05 + 0.25 / 2 + 0.35 / 2 + 0.10 + 0.15, 0),
        (PARIS, f"{ROME} time()", 0.05 + 0.25 * 0.8 + 0.35 + (0.10 + 0.15) * 2 / 3 - 0.05 / 2, 0),
        (PARIS, 'weather(city="paris")', 0.05 + 0.25 * 2 / 3 + 0.35 / 2 + 0.10 / 2 + 0.15 - 0.20, 0),
        (f"I use `weather()` for it, and not `time(...)`:\n{PARIS}", ROME, 1.10, 1),
        (PARIS, "I cannot.", 0.05 + 0.25 * 2 / 3 + 0.35 / 2 + 0.10 / 2 - 0.15, 0),
        ("", "", -0.15, 0),
    ],
)
def test_tools_gives_partial_credit(first, second, points, exact):
    result = calls_made(first, second)
    assert result.value == pytest.approx(points / 1.10)
    assert result.metrics["exact"] == exact


@pytest.mark.parametrize(
    ("texts", "truth"),
    [
        ((PARIS, ""), TWO_CITIES[:1]),
        ((f"{PARIS} {ROME}",), TWO_CITIES),
        ((f"{PARIS} {ROME}", "time()"), [*TWO_CITIES, {"time": {}}]),
        (("roll()", "roll()"), [{"roll": {}}, {"roll": {}}]),
        (("I call `roll()`.",), [{"roll": {"sides": [6, ""]}}]),
        ((PARIS, ROME), json.dumps(TWO_CITIES)),
        # Taking the first call that fits would leave x=2 without a partner.
        (("f(x=1)", "f(x=2)"), [{"f": {"x": [1, 2]}}, {"f": {"x": [1]}}]),
    ],
)
def test_the_best_possible_split_scores_one(texts, truth):
    assert calls_made(*texts, truth=truth).value == 1


@pytest.mark.parametrize(
    ("arguments", "accepted", "exact"),
    [
        ("x=5", [5.0], 1),
        ("x='5'", [5], 0),
        ("x=1", [True], 0),
        ("x='new-york, NY'", ["New York NY"], 1),
        ("x=Paris", ["Paris"], 1),
        ("", ["a", ""], 1),
        ("", ["a"], 0),
        ("x='b'", ["a", ""], 0),
        ("x=(1, 2)", [[1, 2]], 1),
        ("x=[2, 1]", [[1, 2]], 0),
        ("x=[{'a': 2}]", [[{"a": [1, 2], "b": ["", 3]}]], 1),
        ("x={'a': 1, 'c': 1}", [{"a": [1]}], 0),
    ],
)
def test_values_match_as_in_bfcl(arguments, accepted, exact):
    assert calls_made(f"f({arguments})", truth=[{"f": {"x": accepted}}]).metrics["exact"] == exact


def test_native_tool_calls_count_once_even_if_the_text_has_them_too():
    def call(agent, arguments):
        made = {"id": "1", "type": "function", "function": {"name": "geo_weather", "arguments": arguments}}
        return Call(agent, agent, agent, tool_calls=(made,))

    calls = (call("agent0", {"city": "Paris"}), call("agent1", '{"city": "Rome"}'))
    truth = [{"geo.weather": expected["weather"]} for expected in TWO_CITIES]
    assert calls_made("", f"geo.{ROME}", truth=truth, calls=calls).value == 1


@pytest.mark.parametrize("truth", [None, [], "[{", [{"f": {"x": 1}}], [{"f": []}], {"f": {}}, ["f()"]])
def test_tools_refuses_a_task_without_well_formed_calls(truth):
    with pytest.raises(InputError, match=r'"Book it" has .* "ground_truth".*accepted values'):
        tools.check(["a", "b"], [Task("Book it", {"ground_truth": truth})])


@pytest.mark.parametrize(
    "text",
    [
        'a.b(x="1)") c(y=[1, True])',
        "Here's the call(s), for f(x):\n```python\n[a.b(x='1)'), c(\n  y=(1, true,),\n)]\n```",
        'a.b(  # it\'s 1), or so\n  x="1)",  # first\n)\nc(\n  y=[1,  # one\n  True]  # last\n)',
        '1.a.b(x="1)")\n2. print(c(y=[1.0, True]))',
        '<tool_call>{"name": "a.b", "arguments": {"x": "1)"}}</tool_call> c(y=[1, True])',
        '[{"name": "a.b", "parameters": {"x": "1)"}}, {"name": "c", "arguments": "{\\"y\\": [1, true]}"}]',
        "{'function': {'name': 'a.b', 'arguments': {'x': '1)'}}} {\"name\": \"Al\"} c(y=[1, True])",
    ],
)
def test_calls_are_found_in_any_wrapping(text):
    assert parse_calls(text) == [ToolCall("a.b", {"x": "1)"}), ToolCall("c", {"y": [1, True]})]


def test_a_hash_in_a_string_or_in_a_call_of_one_line_is_no_comment():
    first, second = parse_calls('f(x=1, y= #2)\ng(\n  x="a # b",\n)')
    assert (first.arguments["x"], second) == (1, ToolCall("g", {"x": "a # b"}))


def test_an_open_call_does_not_hide_the_next_line():
    assert parse_calls('f(x="a\ng(y=1)')[1] == ToolCall("g", {"y": 1})


literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text("a é\n\\'\"(],=語"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


@quick
@given(literals)
def test_a_written_call_is_read_back(value):
    as_json = json.dumps({"name": "f", "arguments": {"x": value}})
    assert parse_calls(f"f(x={value!r}) {as_json}") == [ToolCall("f", {"x": value})] * 2


def assert_scores_quietly(text):
    import scipy.optimize  # noqa: F401  # Its own warnings on import are not the parser's.

    with warnings.catch_warnings(action="error"):
        assert -0.5 <= calls_made(text, PARIS).value <= 1
        assert 0 <= summaries(text, text * 2, reference="a").value <= 1


pieces = [
    "weather(",
    "f(",
    "city=",
    '{"name":',
    '"arguments":',
    '"f"',
    "1if",
    "\\d",
    *"()[]{},:='\"\\\n\0 1.",
]


@quick
@given(st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=30).map("".join))
def test_any_text_gets_a_score(text):
    assert_scores_quietly(text)


@pytest.mark.parametrize("piece", ["[", "f(x=", '{"a":', "9", "a.", "\\d", "\ud800", "f(x=1)"], ids=ascii)
def test_a_model_stuck_in_a_loop_gets_a_score(piece):
    assert_scores_quietly(f"weather(city={piece * 5000}{']' * 5000})")


def first_accepted(value):
    if isinstance(value, dict):
        given = {key: [option for option in options if option != ""] for key, options in value.items()}
        return {key: first_accepted(options[0]) for key, options in given.items() if options}
    return [first_accepted(item) for item in value] if isinstance(value, list) else value


def another(value):
    """A value of the same type, where that cannot be an accepted one too."""
    if type(value) in (int, float):
        return value + 977
    return [*value, 977] if isinstance(value, list) else f"{value}x"


@pytest.mark.parametrize("name", ["BFCL_v4_parallel.json", "BFCL_v4_parallel_multiple.json"])
def test_bfcl_possible_answers_are_exact_and_a_changed_argument_is_not(shared_data, name):
    def split(calls, truth):
        python = [f"{f}({', '.join(f'{k}={v!r}' for k, v in given.items())})" for f, given in calls]
        objects = [json.dumps({"name": f, "arguments": given}) for f, given in calls]
        return calls_made("\n".join(python[::2]), "\n".join(objects[1::2]), truth=truth)

    for task in read_tasks(shared_data / "bfcl" / name):
        truth = task.fields["ground_truth"]
        calls = [(function, first_accepted(call[function])) for call in truth for function in call]
        result = split(calls, truth)
        assert (result.value, result.metrics["exact"]) == (1, 1), task.input
        for index, (function, arguments) in enumerate(calls):
            for key, value in arguments.items():
                changed = (function, {**arguments, key: another(value)})
                result = split([*calls[:index], changed, *calls[index + 1 :]], truth)
                assert result.metrics["exact"] == 0, (task.input, changed)


def test_a_rewards_name_follows_its_constants_and_not_its_state():
    def made(source, **names):
        exec(source, names)
        return names["reward"]

    constant = "reward = lambda task, run: [MOST for _ in 'x'][0]"
    closure = "reward = (lambda most: lambda task, run: most)(given)"
    rewards = [*(made(constant, MOST=n) for n in (1, 2)), *(made(closure, given=n) for n in (1, 2))]
    rewards += [code, partial(code, limits=Limits(cpu_seconds=10))]
    assert len(set(map(reward_name, rewards))) == 6

    tallying = made("def reward(task, run):\n    global CALLS\n    CALLS += 1", CALLS=0)
    before = reward_name(tallying)
    tallying(None, None)
    assert reward_name(tallying) == before

    calls, seen = 0, []

    def counting(task, run):
        nonlocal calls
        calls += 1
        seen.append(run)

    before = reward_name(counting)
    counting(None, None)
    assert reward_name(counting) == before
