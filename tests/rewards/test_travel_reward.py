import ast
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Run, Task
from mapl_flow.data.tasks.read import as_tasks, read_tasks
from mapl_flow.rewards.travel import problems, travel
from mapl_flow.rewards.travel.queries import Wishes, read_wishes


def stay(name, kind="Entire home/apt", rules="No smoking", nights=2):
    numbers = {"price": 100, "minimum nights": nights, "maximum occupancy": 4}
    return {"NAME": name, "room type": kind, "house_rules": rules, **numbers}


def flight(number):
    return [{"Flight Number": number, "Price": 50, "DepTime": "09:00", "ArrTime": "10:00"}]


TABLES = {
    "Attractions in Bray": [{"Name": "Mill"}, {"Name": "Fort, Old (East)"}],
    "Restaurants in Bray": [
        {"Name": name, "Average Cost": 10, "Cuisines": cuisines}
        for name, cuisines in [
            ("Oven", "Tea, French"),
            ("Pot", "BBQ"),
            ("Wok", "Chinese"),
            ("Pot Two", "Tea"),
        ]
    ],
    "Restaurants in Ash": [{"Name": "Diner", "Average Cost": 10, "Cuisines": "Cafe"}],
    "Accommodations in Bray": [
        stay("Barn; quiet"),
        stay("Villa", nights=3),
        stay("Bunk", kind="Shared room"),
        stay("Loft", rules="No parties & No pets"),
    ],
    "Flight from Ash to Bray on 2025-05-09": flight("F1"),
    "Self-driving from Ash to Bray": "self-driving, from Ash to Bray, cost: 20",
    "Taxi from Ash to Bray": "taxi, from Ash to Bray, distance: 1,200 km, cost: 120",
    "Flight from Bray to Ash on 2025-05-11": flight("F2"),
    "Self-driving from Bray to Ash": "self-driving, from Bray to Ash, cost: 20",
    "Taxi from Bray to Ash": "No valid information.",
}
QUERY = (
    "A trip for 5 people, with $1,040. We bring pets, want an entire home and French food, and cannot drive."
)
LOGISTICS = """\
Day 1:
Current City: from Ash to Bray
Transportation: Taxi
Accommodation: Barn; quiet, Bray
Day 2:
Current City: Bray
Transportation: -
Accommodation: Barn; quiet, Bray
Day 3:
Current City: from Bray to Ash
Transportation: Flight Number: F2, from Bray to Ash
Accommodation: -
"""
LEISURE = """\
Day 2:
Breakfast: Oven, Bray
Lunch: Pot, Bray
Dinner: Wok, Bray
Attraction: Mill, Bray;Fort, Old (East), Bray;
"""


def run_of(*answers, query=QUERY, **fields):
    task = Task(query, {"reference_information": TABLES, **fields})
    return Run("run", "team", task, outputs={f"agent{i}": text for i, text in enumerate(answers)})


def scored(*answers, **task):
    run = run_of(*answers, **task)
    return travel(run.task, run)


def failures(*answers, **task):
    run = run_of(*answers, **task)
    return {name for name, found in problems(run.task, run).items() if found}


def test_a_good_plan_passes_all_thirteen_constraints():
    result = scored(LOGISTICS, LEISURE)
    assert result.value == 1
    assert list(result.metrics.values()) == [1] * (2 + 13)


HARD = {"budget", "house_rule", "room_type", "cuisine", "transportation"}


@pytest.mark.parametrize(
    ("old", "new", "failed"),
    [
        ("Wok,", "Wokery,", {"within_sandbox", *HARD}),
        ("F2", "F1", {"within_sandbox", *HARD}),
        ("Flight Number: F2", "Taxi", {"within_sandbox", *HARD}),
        ("Transportation: Taxi", "Transportation: Bus", {"within_sandbox", *HARD}),
        ("Lunch: Pot, Bray", "Lunch: -", {"complete", *HARD}),
        ("Flight Number: F2, from Bray to Ash", "-", {"complete", *HARD}),
        ("Pot, Bray", "Diner, Ash", {"within_city"}),
        ("Current City: Bray", "Current City: Ash", {"city_route", "within_city"}),
        ("Wok, Bray", "pot", {"diverse_restaurants"}),
        ("Fort, Old (East)", "Mill", {"diverse_attractions"}),
        ("Barn; quiet", "Villa", {"minimum_nights"}),
        ("Barn; quiet, Bray\nDay 3", "Loft, Bray\nDay 3", {"minimum_nights", "house_rule"}),
        ("Transportation: Taxi", "Transportation: Self-driving", {"consistent_transport", "transportation"}),
        ("Transportation: Taxi", "Transportation: Flight F1", {"budget"}),
        ("Barn; quiet", "Loft", {"house_rule"}),
        ("Barn; quiet", "Bunk", {"room_type"}),
        ("Oven", "Pot Two", {"cuisine"}),
    ],
)
def test_each_constraint_fails_the_plan_that_breaks_it(old, new, failed):
    answers = LOGISTICS.replace(old, new), LEISURE.replace(old, new)
    assert failures(*answers) == failed
    result = scored(*answers)
    assert (result.value, result.metrics["all_passed"]) == (pytest.approx(1 - len(failed) / 13), 0)


def test_the_cost_counts_seats_rooms_and_meals():
    # Two taxis 240, five seats 250, two rooms for two nights 400, and fifteen meals 150.
    assert failures(LOGISTICS, LEISURE, budget=1040) == set()
    assert failures(LOGISTICS, LEISURE, budget=1039) == {"budget"}


def test_a_trip_that_does_not_come_home_fails_only_its_route():
    last_day = "Day 3:\nCurrent City: Bray\nBreakfast: Pot Two\nLunch: Pot\nDinner: Wok\nAttraction: Mill"
    plan = LOGISTICS.partition("Day 3")[0] + LEISURE.replace("Day 2:\n", "") + last_day
    assert failures(plan, budget=2000) == {"city_route", "diverse_restaurants", "diverse_attractions"}


def test_only_the_wishes_that_a_traveller_has_are_checked():
    assert scored(LOGISTICS, LEISURE, query="A trip, with $900.").metrics.keys() & HARD == {"budget"}


def test_no_plan_scores_zero_and_half_a_plan_passes_only_what_it_covers():
    assert scored("", "I cannot.").value == 0
    assert failures(LOGISTICS, "") == {"complete", "diverse_restaurants", "diverse_attractions", *HARD}


DAYS = [
    {"day": 1, "current_city": "from Ash to Bray(Ohio)", "transportation": "Taxi", "lunch": None},
    {"day": 2, "current_city": "Bray(Ohio)", "breakfast": "Oven, Bray(Ohio); Cost: 10", "lunch": "Pot ($10)"},
    {"day": 3, "current_city": "from Bray to Ash", "transportation": "F2"},
]
DAYS[0]["accommodation"] = DAYS[1]["accommodation"] = "Barn; quiet, Bray"
DAYS[1] |= {"dinner": "WOK", "attraction": ["Mill", "Fort, Old (East)"]}


@pytest.mark.parametrize(
    "answers",
    [
        (LEISURE, LOGISTICS),
        (LOGISTICS.replace("Barn; quiet", "Villa"), LEISURE, LOGISTICS, "Looks right."),
        (LOGISTICS, LEISURE + "Transportation: -\nCurrent City: Ash"),
        (
            LOGISTICS,
            "Sure!\n### Day 2\n- **Breakfast:** Oven\n- **Lunch**: Pot.\n* dinner: Wok\nAttractions: Mill",
        ),
        (LOGISTICS.replace(":\nCurrent City:", ":"), LEISURE + "\nDay 2 is the best."),
        (f"Here's the plan:\n```json\n{json.dumps({'plan': DAYS}, indent=2)}\n```",),
        (repr([*DAYS, {}, {}]),),
        (LOGISTICS + "\nTotal cost:\n- Transportation: $820\n- Accommodation: $420", LEISURE),
        (LOGISTICS + "\nTransportation: a taxi out and a flight back", LEISURE + "\n- Attractions: free"),
        (LOGISTICS, LEISURE + "Accommodation: planned by my teammate"),
        (LOGISTICS, LEISURE + "\nTotal: $570\n- Accommodation: $420"),
        (LOGISTICS, LEISURE + "\n**Notes:**\n- Accommodation: should allow pets"),
        (LOGISTICS.replace(": -", ": \u2013"), LEISURE),
        (LOGISTICS.replace(": -", ": - (not needed)"), LEISURE),
        (LOGISTICS, LEISURE.replace("Pot, Bray", "**Pot, Bray**").replace("Mill", "*Mill*")),
        (LOGISTICS.replace("from ", "").replace("City: Bray\n", "City: Bray (a walk to Mill)\n"), LEISURE),
    ],
)
def test_a_plan_is_read_from_any_team_in_either_form(answers):
    assert failures(*answers) == set()


@pytest.mark.parametrize("name", ["*Fresh Budget Room", "*Cosy* Barn *"])
def test_a_name_may_have_asterisks(name):
    tables = {**TABLES, "Accommodations in Bray": [stay(name)]}
    assert failures(LOGISTICS.replace("Barn; quiet", name), LEISURE, reference_information=tables) == set()


pieces = [
    "Day 1:",
    "Day 2",
    "\n",
    "Lunch:",
    "City: from ",
    " to ",
    "Pot",
    '{"day":',
    '"lunch":',
    *"{}[],;('1",
]


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=30).map("".join))
def test_any_text_gets_a_score(text):
    assert 0 <= scored(text, text * 50).value < 1


@pytest.mark.parametrize(
    ("query", "wishes"),
    [
        ("Alone for 3 days, on $1,700.", {"budget": 1700}),
        ("$9 for two, for three full days.", {"people": 2}),
        ("$9 for a party of 5.", {"people": 5}),
        ("$9 for a couple who host parties.", {"people": 2, "house_rule": "parties"}),
        ("$9. Rooms that are not shared, and non-smoking.", {"room_type": "not shared room"}),
        ("$9. A shared room in Indianapolis.", {"room_type": "shared room"}),
        ("$9. We won't drive, so book a flight.", {"transportation": "no self-driving"}),
        ("$9. No pressure. We like to fly.", {}),
        (
            "$9. Avoid airlines. Indian or French food.",
            {"transportation": "no flight", "cuisine": ("Indian", "French")},
        ),
    ],
)
def test_wishes_are_read_from_the_wording(query, wishes):
    assert vars(read_wishes(Task(query))) == vars(Wishes(1, 9, None, None, (), None)) | wishes


def test_a_field_overrides_the_wording():
    fields = {"people": "3", "budget": "$2,000", "cuisine": "Tea, BBQ", "house_rule": "", "room_type": None}
    assert read_wishes(Task(QUERY, fields)) == Wishes(3, 2000, None, None, ("Tea", "BBQ"), "no self-driving")


@pytest.mark.parametrize("empty", ["", " ", None])
def test_an_empty_number_is_read_from_the_wording(empty):
    wishes = read_wishes(Task(QUERY, {"people": empty, "budget": empty}))
    assert (wishes.people, wishes.budget) == (5, 1040)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"reference_information": None}, 'no "reference_information"'),
        ({"reference_information": {**TABLES, "Restaurants in Ash": [{"Name": "A"}]}}, "has no 'Cuisines'"),
        ({"reference_information": {"Attractions in Bray": []}}, "each leg of the trip"),
        ({"reference_information": {"Accommodations in Ash": [stay("A", nights=float("nan"))]}}, "not nan"),
        ({"query": "A cheap trip."}, 'no "budget"'),
        ({"query": "$50 a night, and $900 in all."}, 'no "budget"'),
        ({"query": "With $1.700."}, 'no "budget"'),
        ({"people": "many"}, 'a malformed "people"'),
        ({"room_type": "suite"}, "one of: entire room"),
    ],
)
def test_a_task_that_cannot_be_checked_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        travel.check(["a"], [run_of(**task).task])


def test_the_tables_become_short_columns_for_prompts():
    (task,) = as_tasks([{"input": QUERY, "reference_information": json.dumps(TABLES)}])
    assert task.fields["route"] == "Day 1: from Ash to Bray\nDay 2: Bray\nDay 3: from Bray to Ash"
    assert "Taxi ($120 for 4)\n" in task.fields["transport_and_lodging"]
    assert (
        "Villa ($100 for 4; Entire home/apt; 3+ nights; No smoking)" in task.fields["transport_and_lodging"]
    )
    assert task.fields["food_and_sights"].startswith("Restaurants in Bray:\nOven ($10; Tea, French)\n")


def test_every_example_trip_has_a_plan_that_passes():
    for task in read_tasks(Path(__file__).parents[2] / "examples" / "travel" / "tasks.jsonl"):
        cities = [line.partition(": ")[2] for line in task.fields["route"].splitlines()]
        flights = [line for line in task.fields["transport_and_lodging"].splitlines() if "Flight" in line]
        meals = {"breakfast": "Petit Four", "lunch": "Saffron Table", "dinner": "Blue Cactus"}
        plans = [
            [
                {"current_city": cities[0], "transportation": out, "accommodation": room},
                {"current_city": cities[1], "attraction": "Old Mill", "accommodation": room, **meals},
                {"current_city": cities[2], "transportation": back},
            ]
            for out, back in (flights, ["Self-driving"] * 2)
            for room in ("Garden Cottage", "Attic Room")
        ]
        assert any(travel(task, Run("r", "t", task, output=repr(plan))).value == 1 for plan in plans), (
            task.input
        )


def as_lines(plan):
    return "\n".join(
        f"Day {value}:" if key == "days" else f"{key.replace('_', ' ').title()}: {value}"
        for day in ast.literal_eval(plan)
        for key, value in day.items()
    )


@pytest.mark.parametrize("form", [str, as_lines])
def test_the_annotated_plans_pass_but_for_one_with_sights_in_the_wrong_cities(shared_data, form):
    tasks = read_tasks(shared_data / "travel" / "std_travelplanner.jsonl")
    failed = {}
    for line, task in enumerate(tasks, 1):
        found = problems(task, Run("run", "team", task, output=form(task.fields["annotated_plan"])))
        # The file has three blocks, whose travellers have no, one and three wishes beside the budget.
        assert len(found) == 9 + (0, 1, 3)[(line - 1) // 15]
        if any(found.values()):
            failed[line] = {name for name in found if found[name]} - HARD
    assert (len(tasks), failed) == (45, {42: {"within_sandbox", "within_city"}})


def test_180_other_queries_have_as_many_wishes_as_their_level(shared_data):
    tasks = read_tasks(shared_data / "travel" / "example_evaluation.jsonl", input_field="query")
    found = [sum(bool(getattr(read_wishes(task), wish)) for wish in HARD - {"budget"}) for task in tasks]
    assert found == [0] * 60 + [1] * 60 + [3] * 60
