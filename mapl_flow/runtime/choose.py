"""`choose`: a draw for routers and gates, which is logged, seeded and replayed as a call."""

import random
import secrets
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, TypeVar

from mapl_flow.core.errors import InputError, finite, suggest
from mapl_flow.core.records import Call
from mapl_flow.runtime.job_scope import job_of
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.recording.states import as_text
from mapl_flow.runtime.scopes import handlers_of

T = TypeVar("T")
# In the options' order, or by name, where a name that is left out has none.
Probabilities = Sequence[float] | Mapping[str, float]

# Room for rounding, as in (0.33, 0.33, 0.33) or a softmax in bfloat16.
_TOLERANCE = 0.02
# The probability of a set takes 2 ** size terms.
LARGEST = 10


def choose(options: Sequence[T], probabilities: Probabilities | None = None, *, name: str | None = None) -> T:
    """Draw one of `options`, by default uniformly. Within a run, the draw is a call by the agent `name`.

    The call's `settings` keep the options, as text, and their probabilities.
    """
    if isinstance(options, str) or not (listed := list(options)):
        raise InputError(f"choose needs a list of one or more options, and was given {options!r:.60}.")
    texts = [as_text(option) for option in listed]
    given = [1 / len(texts)] * len(texts) if probabilities is None else probabilities
    weights = as_probabilities(given, texts, "choose was given")
    return listed[draw(name, texts, weights)[0]]


def draw(
    name: str | None, options: list[str], weights: list[float], count: int | None = None, **logged: Any
) -> list[int]:
    """The index of one option, or of `count` that are drawn without replacement.

    `logged` joins the call's settings. So does the `probability` of a whole set.
    """
    settings = {"options": options, "probabilities": weights, **logged} | ({"count": count} if count else {})
    started = [(recorder, recorder.start_choice(name, settings)) for recorder in handlers_of(Recorder)]

    seed, result, notes = secrets.randbits(63), None, {}
    job = job_of()
    for recorder, own in started:
        if job and own and recorder is job.recorder and (call := recorder.call(own)):
            seed = job.seed_at(call.address)
            if job.sandbox and (answer := job.sandbox.script.choice(call)):
                result, notes = answer.give(), dict(answer.notes)
    if result is None:
        result = draw_subset(weights, count or 1, seed)
    drawn: list[int] = result if isinstance(result, list) else [result]
    if count:
        members = [weights[i] for i in drawn]
        settings = {**settings, "probability": subset_probability(members) if all(members) else 0.0}
    fields = {"output": ", ".join(options[i] for i in drawn), "seed": seed, "settings": settings}
    for recorder, own in started:
        if own:
            recorder.end(own, None, "ok", **fields | notes, _raw={"result": drawn if count else drawn[0]})
    return drawn


def draw_subset(weights: Sequence[float], size: int, seed: int) -> list[int]:
    """One after another, each in proportion to its weight among those that are left."""
    generator, left = random.Random(seed), list(weights)
    drawn: list[int] = []
    for _ in range(size):
        drawn += generator.choices(range(len(left)), left)
        left[drawn[-1]] = 0
    return sorted(drawn)


def subset_probability(members: Sequence[Any]) -> Any:
    """The chance of drawing these options in any order, from the probability of each as a first draw.

    They may be numbers or tensors.
    """
    chance: dict[frozenset[int], Any] = {frozenset(): 1.0}
    for size in range(1, len(members) + 1):
        for drawn in map(frozenset, combinations(range(len(members)), size)):
            chance[drawn] = sum(
                chance[drawn - {last}] * members[last] / (1 - sum(members[i] for i in drawn - {last}))
                for last in drawn
            )
    return chance[frozenset(range(len(members)))]


def named_in(choice: Call, text: object) -> list[int] | None:
    """The options that a replacement for a draw names, or None if it is no possible result."""
    options, count = choice.settings["options"], choice.settings.get("count")
    names = [part.strip() for part in text.split(",")] if count and isinstance(text, str) else [text]
    drawn = sorted({options.index(name) for name in names if name in options})
    return drawn if len(drawn) == len(names) == (count or 1) else None


def as_probabilities(given: Any, names: Sequence[str], source: str) -> list[float]:
    """A probability for each name, in order, that add up to 1. `source` begins an error's sentence."""
    if isinstance(given, Mapping):
        for key in given.keys() - set(names):
            fix = suggest(str(key), names)
            raise InputError(f"{source} a probability for {key!r}, which cannot be chosen. {fix}")
        values = [given.get(name, 0.0) for name in names]
    else:
        # An array or a tensor is not a Sequence.
        values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple) or len(values) != len(names):
        raise InputError(
            f"{source} {given!r:.60}. Give a probability for each of {', '.join(names):.200}, "
            "in that order or by name."
        )
    numbers = [finite(value, "A probability") for value in values]
    total = sum(numbers)
    if min(numbers) < 0 or abs(total - 1) > _TOLERANCE:
        raise InputError(
            f"{source} {given!r:.80}. Probabilities must be 0 or more and add up to 1. "
            "Turn scores into probabilities first, as with a softmax."
        )
    return numbers if abs(total - 1) < 1e-9 else [number / total for number in numbers]
