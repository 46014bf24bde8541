"""The name and source that a reward's values are stored under, and telling those values from people's."""

import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.process.fingerprints import fingerprint
from mapl_flow.core.records import Feedback, Preference, Source, digest

_lock = threading.RLock()
# By a reward's id, while it is in use: its name, once for each use.
_in_use: dict[int, list[str]] = {}
# For a reward that has changed its own values: the name that it would have now, and the one that it keeps.
_kept: dict[str, str] = {}


def reward_name(reward: Callable[..., Any]) -> str:
    """The name that a reward's values are stored under, such as `tldr@3fa9c2`.

    It ends in a hash of the function, and of the user's code, values and files that it leads to. Two
    lambdas, or a function before and after an edit, are different rewards, whose values must not be compared.
    A judge names itself.
    """
    with _lock:
        if uses := _in_use.get(id(reward)):
            return uses[0]
        now = _present_name(reward)
        return _kept.get(now, now)


@contextmanager
def in_use(reward: Callable[..., Any] | None) -> Iterator[None]:
    """Whatever changes in the block is state, such as a cache, and no edit. The reward keeps its name."""
    if not reward:
        yield
        return
    with _lock:
        uses = _in_use.setdefault(id(reward), [])
        uses.append(uses[0] if uses else _kept.pop(now := _present_name(reward), now))
    try:
        yield
    finally:
        with _lock:
            name = uses.pop()
            if not uses:
                del _in_use[id(reward)]
                _kept[_present_name(reward)] = name


def _present_name(reward: Callable[..., Any]) -> str:
    if judge := getattr(reward, "_judge_name", None):
        # Of a subclass, the code counts too.
        own = _own_mark(reward) or digest([judge, fingerprint(type(reward), outside=True).hash])[:6]
        return f"{judge.rpartition('@')[0]}@{own[-6:]}"
    inner, function = getattr(reward, "func", reward), function_of(reward)
    # A plugin's package is installed, and is the reward's own code all the same.
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    said = [fingerprint(reward, package=package, known=_own_mark, outside=True).hash]
    if package == "mapl_flow":
        said += [text_of(function.__code__).hash, fingerprint(function.__defaults__).hash]
    return f"{getattr(inner, '__name__', type(inner).__name__)}@{digest(said)[:6]}"


def reward_source(reward: Callable[..., Any]) -> Source:
    return "judge" if hasattr(reward, "_judge_name") else "function"


def function_of(reward: Callable[..., Any]) -> Any:
    """The function behind a partial, a decorator or a callable object."""
    inner = inspect.unwrap(getattr(reward, "func", reward))
    return inner if hasattr(inner, "__code__") else type(inner).__call__


def is_scored(feedback: Feedback | Preference) -> bool:
    """Whether a team's reward gave it, and not a caller of `add_reward` or `add_preference`."""
    return feedback.source != "person" and bool(re.search(r"@[0-9a-f]{6}$", feedback.name or ""))


def counts_under(preference: Preference, reward: str | None) -> bool:
    """As with rewards, the team's reward takes the place of any judge that it had before."""
    return not is_scored(preference) or reward in (None, preference.name)


def _own_mark(value: Any) -> Any:
    """A judge and a reward model tell themselves from others of their kind."""
    kind = type(value)
    if kind.__module__.startswith("mapl_flow.rewards."):
        return getattr(value, "_judge_name", None) or getattr(value, "args", None)
    return None


def is_built_in(reward: Callable[..., Any]) -> bool:
    """These read nothing but the run and its task. A judge, which asks a model, is none."""
    module = str(getattr(function_of(reward), "__module__", ""))
    return reward_source(reward) != "judge" and module.startswith("mapl_flow.")
