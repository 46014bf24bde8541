"""How a prompt, a flag or a reward finds a task's column, however the file spells it."""

from collections.abc import Collection
from typing import Any


def spelled(wanted: str, names: Collection[Any]) -> Any:
    """The one of `names` that is `wanted` but for letter case and outer spaces, or None. Exact wins."""
    if wanted in names:
        return wanted
    folded = wanted.strip().lower()
    return next((name for name in names if str(name).strip().lower() == folded), None)
