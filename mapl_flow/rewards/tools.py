"""The tools reward: agents split the calls that a request needs, judged by BFCL's possible answers."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mapl_flow.core.records import Run, Score, Task
from mapl_flow.rewards import checked_by, unsuitable
from mapl_flow.rewards.call_parsing import ToolCall, from_mapping, parse_calls

GAINS = {"any_call": 0.05, "names": 0.25, "arguments": 0.35, "count": 0.10, "balance": 0.15, "exact": 0.20}
PENALTIES = {"overlap": -0.20, "idle": -0.15, "extra": -0.05, "repeats": -0.10}


def _needs_ground_truth(agents: Sequence[str], tasks: Sequence[Task]) -> None:
    for task in tasks:
        _expected_calls(task)


@checked_by(_needs_ground_truth)
def tools(task: Task, run: Run) -> Score:
    """Tool calls against the task's ground_truth: 1 for the right calls, split evenly among the agents."""
    expected = _expected_calls(task)
    made = _calls_by_agent(run, expected)
    own = [_distinct(calls, expected) for calls in made]
    pooled = [call for calls in own for call in calls]
    union = _distinct(pooled, expected)
    matches = _best_matches(union, expected)

    loads = [len(calls) for calls in own] or [0]
    # Three calls cannot be split evenly in two, and that is no fault of the team's.
    uneven = max(max(loads) - min(loads) - bool(len(expected) % len(loads)), 0)
    written = sum(map(len, made))
    parts = {
        "any_call": float(bool(union)),
        "names": 2 * len(matches) / (len(union) + len(expected)),
        "arguments": sum(matches) / len(expected),
        "count": min(len(union), len(expected)) / max(len(union), len(expected)),
        "balance": 1 - uneven / len(pooled) if pooled else 0.0,
        "exact": float(len(union) == len(expected) == matches.count(1.0)),
        "overlap": min((len(pooled) - len(union)) / max(len(union), 1), 1.0),
        "idle": float(sum(map(bool, loads)) < min(len(loads), len(expected))),
        "extra": min(max(len(union) / len(expected) - 1, 0.0), 1.0),
        "repeats": (written - len(pooled)) / max(written, 1),
    }
    total = sum(weight * parts[name] for name, weight in (GAINS | PENALTIES).items())
    return Score(total / sum(GAINS.values()), parts)


def _expected_calls(task: Task) -> list[ToolCall]:
    """The task's calls, in which each argument is a list of accepted values."""
    truth = task.fields.get("ground_truth")
    if isinstance(truth, str):
        with suppress(ValueError):
            truth = json.loads(truth)
    if isinstance(truth, list) and truth and all(map(_is_expected_call, truth)):
        return [ToolCall(name, arguments) for call in truth for name, arguments in call.items()]
    fix = (
        "Give it one or more calls as [{function: {argument: [accepted values]}}], such as "
        '[{"get_weather": {"city": ["Paris"]}}]. For a file of BFCL\'s, keep possible_answer/ beside it.'
    )
    raise unsuitable(task, "ground_truth", "tools", fix)


def _is_expected_call(call: Any) -> bool:
    if not isinstance(call, Mapping) or len(call) != 1:
        return False
    (arguments,) = call.values()
    return isinstance(arguments, Mapping) and all(isinstance(v, list) and v for v in arguments.values())


def _calls_by_agent(run: Run, expected: list[ToolCall]) -> list[list[ToolCall]]:
    known = {_name(call.name) for call in expected}
    bare = {_name(call.name) for call in expected if all("" in values for values in call.arguments.values())}
    made: dict[str, list[ToolCall]] = {agent: [] for agent in run.outputs}
    for model_call in run.calls:
        if model_call.kind == "model" and model_call.tool_calls:
            made.setdefault(model_call.agent, []).extend(
                filter(None, map(from_mapping, model_call.tool_calls))
            )
    for agent, text in run.outputs.items():
        # A call that the provider parsed may still stand in the text, and is not a repeat.
        parsed = Counter(map(_identity, made[agent]))
        for call in parse_calls(text, lambda name: _name(name) in known, lambda name: _name(name) in bare):
            parsed[_identity(call)] -= 1
            if parsed[_identity(call)] < 0:
                made[agent].append(call)
    return list(made.values())


def _distinct(calls: list[ToolCall], expected: list[ToolCall]) -> list[ToolCall]:
    """Each call once, or as often as the task asks for it: two rolls of a die are two calls."""
    seen: Counter[Hashable] = Counter()
    kept = []
    for call in calls:
        identity = _identity(call)
        if not seen[identity] or seen[identity] < sum(_fit(call, wanted) == 1 for wanted in expected):
            kept.append(call)
        seen[identity] += 1
    return kept


def _best_matches(calls: list[ToolCall], expected: list[ToolCall]) -> list[float]:
    """The share of right arguments in each pair, for the best pairing of calls that have the same name."""
    from scipy.optimize import linear_sum_assignment

    if not calls:
        return []
    fits = [[_fit(call, wanted) for wanted in expected] for call in calls]
    pairs = zip(*linear_sum_assignment(fits, maximize=True), strict=True)
    return [fits[row][column] for row, column in pairs if fits[row][column] >= 0]


def _fit(call: ToolCall, wanted: ToolCall) -> float:
    """The share of right arguments, or -1 for another function."""
    return _share_right(call.arguments, wanted.arguments) if _name(call.name) == _name(wanted.name) else -1.0


def _share_right(given: Mapping[str, Any], accepted: Mapping[str, Any]) -> float:
    """Of the arguments that are required or given, the share that has an accepted value."""
    options = {key: values if isinstance(values, list) else [values] for key, values in accepted.items()}
    judged = given.keys() | {key for key, values in options.items() if "" not in values}
    right = sum(
        any(_accepts(option, value) for option in options.get(key, [])) for key, value in given.items()
    )
    return right / len(judged) if judged else 1.0


def _accepts(option: Any, value: Any) -> bool:
    if isinstance(option, Mapping):
        return isinstance(value, Mapping) and _share_right(value, option) == 1
    if isinstance(option, list):
        return isinstance(value, list) and len(value) == len(option) and all(map(_accepts, option, value))
    return _canonical(option) == _canonical(value)


def _identity(call: ToolCall) -> Hashable:
    return _name(call.name), _canonical(call.arguments)


def _name(name: str) -> str:
    # OpenAI forbids dots in a tool's name, so BFCL sends them as underscores. Its models also write the
    # namespace in which they are shown their tools.
    return name.replace(".", "_").removeprefix("functions_")


def _canonical(value: Any) -> Hashable:
    """A form that is equal for values that BFCL does not tell apart."""
    if isinstance(value, Mapping):
        return frozenset((key, _canonical(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_canonical, value))
    if isinstance(value, str):
        return re.sub(r"[\s,./\-_*^]", "", value).lower().replace("'", '"')
    # Python has True == 1.
    return (bool, value) if isinstance(value, bool) else value
