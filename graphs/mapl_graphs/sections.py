"""Several answers in one reply, each between its own tags."""

import re
from collections.abc import Mapping, Sequence
from itertools import count

# Stands for an answer in the form that the model is shown. Small models copy it.
BLANK = "..."


def tags_for(names: Sequence[str], text: str) -> dict[str, str]:
    """A tag for each name that `text` does not hold, so that quoting the text opens and closes nothing."""
    taken = {tag.casefold() for tag in re.findall(r"</?([^<>]+)>", text)}
    # These two are taken out of a reply before any structure reads it.
    taken |= {"think", "tool_call"}
    suffixes = ("" if number == 1 else f"_{number}" for number in count(1))
    suffix = next(end for end in suffixes if not any(f"{name}{end}".casefold() in taken for name in names))
    return {name: f"{name}{suffix}" for name in names}


def read_sections(reply: str, tags: Mapping[str, str]) -> dict[str, str]:
    """Each name's first section that has any text. One that is never closed ends at the next tag."""
    any_tag = "|".join(map(re.escape, tags.values()))
    closed = re.compile(rf"<({any_tag})>((?:(?!<\1>).)*?)</\1>", re.DOTALL | re.IGNORECASE)
    left_open = re.compile(rf"<({any_tag})>(.*?)(?=</?(?:{any_tag})>|\Z)", re.DOTALL | re.IGNORECASE)
    found: dict[str, str] = {}
    for tag, text in [*closed.findall(reply), *left_open.findall(closed.sub(r"</\1>", reply))]:
        if text.strip() not in ("", BLANK):
            found.setdefault(tag.casefold(), text.strip())
    return {name: found.get(tag.casefold(), "") for name, tag in tags.items()}
