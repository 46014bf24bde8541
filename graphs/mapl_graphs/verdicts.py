"""Decisions read from agents' text: a vote, a critic's verdict and a router's pick."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from mapl_flow.rewards.final_answers import final_answer

_MARKS = " \t*_`\"'$.!#>"
_FINAL = re.compile(r".*\banswer\b[*_ ]*(?:is\b:?|:)(.*)")
_BOXED = re.compile(r"\\boxed\{(.*)\}")

_WORK = r"(?:it|this|(?:the|this|your) (?:\w+ )?(?:solution|answer))"
_ACCEPTS = re.compile(
    rf"(?:i )?(?:accept|approve)(?: {_WORK})?|(?:{_WORK} is )?(?:accepted|acceptable|approved)"
    r"|(?:my|the) verdict is accept"
)
_REFUSES = re.compile(r"(?:i )?(?:revise|reject(?:ed)?)\b|.*(?:\bnot|cannot|n t|\bnever) (?:\w+ )?accept")
_HEDGE_BEFORE = re.compile(r"\b(?:not|cannot|t|never|if|unless|once|before|when)\b")
_HEDGE_AFTER = re.compile(r"(?:but|if|unless|once|provided|only|after|except|when)\b|(?:no|false)$")


def majority(answers: Sequence[str]) -> str:
    """The first answer among those whose final line is the most common. Empty answers do not vote."""
    ballots = [(_final_line(answer), answer) for answer in answers if answer.strip()]
    counts = Counter(ballot for ballot, _ in ballots)
    return max(ballots, key=lambda cast: counts[cast[0]], default=("", ""))[1]


def _final_line(answer: str) -> str:
    lines = [line for line in answer.casefold().splitlines() if re.search(r"\w", line)]
    line = lines[-1] if lines else answer
    if found := _BOXED.search(line) or _FINAL.match(line):
        line = found[1]
    # A full stop in front may be a decimal point.
    return " ".join(line.lstrip(_MARKS.replace(".", "")).rstrip(_MARKS).split())


@lru_cache(maxsize=256)
def conclusion(text: str) -> str:
    """The final answer that the text marks, or else all of it. Saved routers depend on this."""
    return " ".join((final_answer(text) or text).casefold().split()).rstrip(".")


def accepts(critique: str) -> bool:
    """Whether some clause says "accept" and no more, without a hedge, and no clause refuses.

    In doubt it is a refusal, which costs a revision and never lets a rejected solution through.
    """
    accepted = False
    # A line break after a negation does not end its sentence.
    for sentence in re.split(r"[.!]|(?<!not)(?<!n't)\n", critique.casefold()):
        parts = re.split(r"[,:;(\u2013\u2014]| - ", sentence)
        clauses = [" ".join(words) for part in parts if (words := re.findall(r"[^\W_]+|\?", part))]
        for index, clause in enumerate(clauses):
            if _REFUSES.match(clause):
                return False
            if _ACCEPTS.fullmatch(clause):
                before, after = " ".join(clauses[:index]), "".join(clauses[index + 1 : index + 2])
                accepted |= not (_HEDGE_BEFORE.search(before) or _HEDGE_AFTER.match(after))
    return accepted


def pick(reply: str, names: Sequence[str]) -> str | None:
    """The name that is the reply's first line, or else the only name that the reply mentions."""
    known = {name.casefold(): name for name in names}
    text = reply.casefold().strip()
    if (first := text.partition("\n")[0].strip(_MARKS)) in known:
        return known[first]
    longest_first = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    mentioned = set(re.findall(rf"(?<![\w-])(?:{longest_first})(?![\w-])", text))
    return known[mentioned.pop()] if len(mentioned) == 1 else None
