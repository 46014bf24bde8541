"""Judges' behaviour, for the loopback provider."""

import re


def prompt_of(request):
    return request["messages"][-1]["content"]


def answers_in(request):
    return [text for _, text in re.findall(r"<(answer[\w-]+)>\n(.*?)\n</\1>", prompt_of(request), re.DOTALL)]


def to_reword(request):
    """The original answer and the pattern, if the judge is asked to put the one in the other's words."""
    return re.findall(r"<(?:original|pattern)-\w+>\n(.*?)\n</", prompt_of(request), re.DOTALL)


def reworded(request):
    """An answer's last word is its substance. "Too curt" and "too long" ask for a style."""
    if re.search(r"<complaint-\w+>\nToo (curt|long)", prompt_of(request)):
        return "Style"
    original, pattern = (text.rpartition(" ") for text in to_reword(request))
    return "Same." if original[2] == pattern[2] else f"<reworded>{pattern[0]} {original[2]}</reworded>"


def verdict(request, value):
    """The line that the judge was asked to end with."""
    label = re.findall(r'end with the line "(.+?): [NX]"', prompt_of(request))[-1]
    return f"{label}: {value}"


def full_marks(request):
    """As a judge, 10. As an agent, a plain answer."""
    return verdict(request, 10) if answers_in(request) else "An answer."


def by_length(request):
    """One point for each character, and the longer of two answers wins."""
    lengths = [len(answer) for answer in answers_in(request)]
    if len(lengths) == 1:
        return verdict(request, min(lengths[0], 10))
    a, b = lengths
    return verdict(request, "A" if a > b else "B" if b > a else "tie")
