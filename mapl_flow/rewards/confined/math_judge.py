"""Compares answers with math-verify, one request after another."""

import logging
import re
import signal
from typing import Any

from math_verify import parse, verify

from . import Channel
from .math_signs import as_latex, with_delimiters

_LEADING_NUMBER = re.compile(r"\$?-?\.?\d")
_REASON = re.compile(r" (?:so|since|because|as|which|not|but)\b| \((?=[^()]*(?<![\\\w])[a-zA-Z]{3})")
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b.*\d")
_LIST = re.compile(r"(?:,| and) \W*\d")
_CIRCUMSTANCE = re.compile(
    r"(?<!\S)(?:in|for|after|over|per|during|every|at|on|from|with|the) \$?\d[\d,.]*(?= [a-z]{3})",
    re.IGNORECASE,
)


def serve(channel: Channel) -> None:
    logging.disable()
    # The first comparison loads the parser, which must not count against an answer's time.
    verify(_read(r"\frac{x}{2}"), _read("0.5x"), timeout_seconds=None)
    while True:
        request = channel.receive()
        # math-verify's own time-out is a Python handler, which never runs during one long multiplication,
        # and counts clock time. This one counts processor time, and has no handler: it ends the process.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        expected = _read(as_latex(request["expected"]))
        given = (_read if request["marked"] else _in_sentence)(as_latex(request["given"]))
        channel.send(bool(verify(expected, given, timeout_seconds=None)) if expected else None)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _read(answer: str) -> Any:
    """A stated answer is bare LaTeX, unless it has LaTeX's delimiters or words, as in "18 eggs a day"."""
    outside_commands = re.sub(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z$]+", "", answer)
    is_prose = re.search(r"\$.*\$|(?<!\\)\\[(\[]|\s[a-zA-Z]{3}|[a-zA-Z]{3}\s", outside_commands)
    return (is_prose and _in_prose(answer.replace("\\$", ""))) or _search(rf"\boxed{{{answer}}}")


def _in_prose(answer: str) -> Any:
    """math-verify takes the last number, which is wrong for "18, not 20" and "He runs 540 m in 1 week"."""
    if not _LEADING_NUMBER.match(answer):
        return _in_sentence(_CIRCUMSTANCE.sub("", answer)) or _in_sentence(answer)
    claim = _REASON.split(answer, maxsplit=1)[0]
    if _ALTERNATIVE.search(answer) or _LIST.search(claim):
        # Several guesses are one list, which math-verify sees only in formulas.
        return _search(answer) if re.search(r"\d\S*\$", answer) else None
    return _in_sentence(f"The answer is {claim}")


def _in_sentence(text: str) -> Any:
    return _search(with_delimiters(text))


def _search(text: str) -> Any:
    return parse(text, parsing_timeout=None)
