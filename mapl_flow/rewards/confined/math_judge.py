"""Compares answers with math-verify, one request after another."""

import logging
import re
import signal
from typing import Any

from math_verify import parse, verify

from . import Channel


def serve(channel: Channel) -> None:
    logging.disable()
    # The first comparison loads the parser, which must not count against an answer's time.
    verify(_read(r"\frac{x}{2}"), _read("0.5x"), timeout_seconds=None)
    while True:
        request = channel.receive()
        # math-verify's own time-out is a Python handler, which never runs during one long multiplication,
        # and counts clock time. This one counts processor time, and has no handler: it ends the process.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        expected = _read(request["expected"])
        given = (_read if request["marked"] else _search)(request["given"])
        channel.send(bool(verify(expected, given, timeout_seconds=None)) if expected else None)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _read(answer: str) -> Any:
    """A stated answer is bare LaTeX, unless it has LaTeX's delimiters or words, as in "18 eggs a day"."""
    outside_commands = re.sub(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z$]+", "", answer)
    is_prose = re.search(r"\$.*\$|(?<!\\)\\[(\[]|\s[a-zA-Z]{3}|[a-zA-Z]{3}\s", outside_commands)
    return (is_prose and _search(answer)) or _search(rf"\boxed{{{answer}}}")


def _search(text: str) -> Any:
    return parse(text, parsing_timeout=None)
