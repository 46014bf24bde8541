"""A reward or a label as people type it in a cell, in any country."""

import math
import re
import unicodedata

from mapl_flow.data.readers.skipped import BadRowError

_WORDS = {
    **dict.fromkeys(("up", "thumbs up", "thumb up", "yes", "y", "true", "good", "like", "👍"), 1.0),
    **dict.fromkeys(("down", "thumbs down", "thumb down", "no", "n", "false", "bad", "dislike", "👎"), 0.0),
    **dict.fromkeys(("thumbsup", "upvote", "liked", "positive", "helpful"), 1.0),
    **dict.fromkeys(("thumbsdown", "downvote", "disliked", "negative", "unhelpful", "not helpful"), 0.0),
}
_SKIN_TONE = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Thousands are set apart by a space, by a mark that comes twice, or by one that the other mark follows.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?=[ ']|.\d{3}[.,])([ ',.])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


def typed_thumb(cell: str) -> float | None:
    """1 or 0, for a word or a sign that stands for a thumb."""
    return _WORDS.get(re.sub("[_-]", " ", _plain(cell)))


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", _SKIN_TONE.sub("", cell)).strip().lower()


def typed_number(cell: str) -> float | None:
    """None for anything but a finite number or a word for a thumb."""
    text = _plain(cell).replace("\N{MINUS SIGN}", "-")
    if (thumb := typed_thumb(text)) is not None:
        return thumb
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").rstrip()
    if _AMBIGUOUS.fullmatch(text):
        raise BadRowError("its reward has a comma that could mark decimals or thousands")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if _NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        return number / scale
    return None
