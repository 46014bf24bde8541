"""`choose`: a draw for routers and gates, which is logged, seeded and replayed as a call."""

import math
import random
import secrets
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

from mapl_flow.errors import InputError
from mapl_flow.recording.recorder import Recorder
from mapl_flow.recording.states import as_text
from mapl_flow.scopes import handlers_of, job_of

T = TypeVar("T")


def choose(
    options: Sequence[T], probabilities: Sequence[float] | None = None, *, name: str | None = None
) -> T:
    """Draw one of `options`, by default uniformly. Within a run, the draw is a call by the agent `name`.

    The call's `settings` keep the options, as text, and their probabilities.
    """
    if isinstance(options, str) or not (listed := list(options)):
        raise InputError(f"choose needs a list of one or more options, and was given {options!r:.60}.")
    weights = _checked(probabilities, len(listed))
    settings = {"options": [as_text(option) for option in listed], "probabilities": weights}
    started = [(recorder, recorder.start_choice(name, settings)) for recorder in handlers_of(Recorder)]

    seed, index, notes = secrets.randbits(63), None, {}
    job = job_of()
    for recorder, own in started:
        if job and own and recorder is job.recorder and (call := recorder.call(own)):
            seed = job.seed_at(call.address)
            if job.sandbox and (answer := job.sandbox.script.choice(call)):
                index, notes = answer.give(), dict(answer.notes)
    if index is None:
        index = random.Random(seed).choices(range(len(listed)), weights)[0]
    for recorder, own in started:
        if own:
            fields = {"output": as_text(listed[index]), "seed": seed, "_raw": {"result": index}}
            recorder.end_choice(own, **fields | notes)
    return listed[index]


def _checked(probabilities: Any, count: int) -> list[float]:
    if probabilities is None:
        return [1 / count] * count
    # Arrays and tensors have `tolist`.
    listed = probabilities.tolist() if hasattr(probabilities, "tolist") else list(probabilities)
    if len(listed) != count:
        raise InputError(
            f"choose was given {count} options and {len(listed)} probabilities. Give one for each."
        )
    if not all(isinstance(p, Real) and math.isfinite(p) and float(p) >= 0 for p in listed):
        raise InputError(f"Probabilities must be finite numbers of 0 or more, and are {listed!r:.100}.")
    total = math.fsum(listed)
    # Wide enough for a softmax in half precision, or for thirds written to two places.
    if abs(total - 1) > 0.02:
        raise InputError(f"Probabilities must add up to 1, and these add up to {total:g}. Divide by that.")
    return [float(p) / total for p in listed]
