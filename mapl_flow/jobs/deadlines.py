"""A logged request's deadlines, moved so that a later run has the time that the logged one had."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

_NAMES = re.compile(r"deadline|expir|timeout|until|^exp$", re.IGNORECASE)
# A time that is further off is the task's own matter, as an invoice's is.
_MOST_LEFT = timedelta(days=1).total_seconds()


def with_time_left(encoded: Any, began: float | None, key: str = "") -> Any:
    """`encoded` holds settings of a run that `began` at that Unix time."""
    if began is None:
        return encoded
    if isinstance(encoded, Mapping):
        is_time = encoded.get("$") == "datetime"
        return {own: with_time_left(one, began, key if is_time else own) for own, one in encoded.items()}
    if not _NAMES.search(key):
        return encoded
    passed = time.time() - began
    if isinstance(encoded, str) and ":" in encoded:
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(encoded)
            if 0 < moment.timestamp() - began <= _MOST_LEFT:
                return (moment + timedelta(seconds=passed)).isoformat()
    elif type(encoded) in (int, float):
        for in_a_second in (1, 1000):
            if 0 < encoded / in_a_second - began <= _MOST_LEFT:
                return type(encoded)(encoded + passed * in_a_second)
        # A reading of a monotonic clock, which tells nothing here of the time that was left.
        if "deadline" in key.lower() and encoded != round(encoded, 3) and 0 < encoded < began / 2:
            return time.monotonic() + _MOST_LEFT
    return encoded
