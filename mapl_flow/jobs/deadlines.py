"""A logged request's deadlines, moved so that a later run has the time that the logged one had."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from mapl_flow.core.records import Call

_NAMES = re.compile(r"deadline|expir|timeout|until|^exp$", re.IGNORECASE)
# A time that is further off is the task's own matter, as an invoice's is.
_MOST_LEFT = timedelta(days=1).total_seconds()
# A nearer time of day in a prompt may be the clock's.
_LEAST_LEFT_TO_TELL = 600
_DAY_AND_TIME = re.compile(r"\d{4}-\d\d-\d\d(.)\d\d:\d\d(:\d\d)?")


def with_time_left(encoded: Any, began: float | None, calls: Sequence[Call] = (), key: str = "") -> Any:
    """`encoded` holds settings of a run that `began` at that Unix time.

    A time that one of its `calls` was given stays, or a replay would ask something else.
    """
    if began is None:
        return encoded
    if isinstance(encoded, Mapping):
        is_time = encoded.get("$") == "datetime"
        return {k: with_time_left(one, began, calls, key if is_time else k) for k, one in encoded.items()}
    moved = _moved(encoded, began, key) if _NAMES.search(key) else encoded
    return encoded if moved is encoded or _was_given(encoded, began, calls) else moved


def _moved(encoded: Any, began: float, key: str) -> Any:
    passed = time.time() - began
    if isinstance(encoded, str) and (form := _DAY_AND_TIME.match(encoded)):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(encoded)
            if 0 < moment.timestamp() - began <= _MOST_LEFT:
                # The app may parse it by its exact form.
                step = 1 if form[2] else 60
                moment += timedelta(seconds=math.ceil(passed / step) * step)
                return moment.isoformat(form[1])[: form.end()] + encoded[form.end() :]
    elif type(encoded) in (int, float):
        for in_a_second in (1, 1000):
            if 0 < encoded / in_a_second - began <= _MOST_LEFT:
                return type(encoded)(encoded + passed * in_a_second)
        # A reading of a monotonic clock, which tells nothing here of the time that was left.
        if "deadline" in key.lower() and encoded != round(encoded, 3) and 0 < encoded < began / 2:
            return time.monotonic() + _MOST_LEFT
    return encoded


def _was_given(encoded: Any, began: float, calls: Sequence[Call]) -> bool:
    forms = [re.escape(str(encoded))]
    if isinstance(encoded, str):
        moment = datetime.fromisoformat(encoded)
        if moment.timestamp() - began > _LEAST_LEFT_TO_TELL:
            forms.append(rf"(?<!\d)0?{moment.hour}(:|, )0?{moment.minute}(?!\d)")
    given = (str((call.messages, call.tool_calls)) for call in calls)
    return any(map(re.compile("|".join(forms)).search, given))
