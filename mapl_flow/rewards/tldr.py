"""The TL;DR reward: one agent writes a brief summary, and another a detailed one."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from mapl_flow.core.answers import answers_in, is_cut_off
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Run, Score, Task
from mapl_flow.rewards import checked_by

TRANSITIONS = {
    "addition": "also|additionally|besides|furthermore|moreover|in addition",
    "contrast": "but|however|instead|whereas|in contrast|on the other hand",
    "concession": "although|though|despite|nevertheless|nonetheless",
    "cause": "because|since|due to|owing to",
    "result": "therefore|thus|hence|consequently|as a result",
    "purpose": "so that|in order to",
    "condition": "if|unless|otherwise|provided that",
    "example": "for example|for instance|such as|namely",
    "emphasis": "indeed|especially|notably|in fact|in particular",
    "comparison": "similarly|likewise|in the same way",
    "sequence": "first|second|next|then|finally|lastly",
    "time": "meanwhile|afterwards|later|eventually|previously",
    "summary": "overall|ultimately|in short|in summary|in conclusion",
}

_STOP_WORD = re.compile(
    "a|about|after|all|also|am|an|and|any|are|as|at|be|because|been|before|being|but|by|can|could|did|do|does|"
    "for|from|had|has|have|he|her|him|his|how|i|if|in|into|is|it|its|just|me|my|no|not|of|on|or|our|out|she|"
    "should|so|some|than|that|the|their|them|then|there|these|they|this|those|to|up|us|very|was|we|were|what|"
    "when|where|which|who|why|will|with|would|you|your"
)
_TRANSITION = re.compile("|".join(TRANSITIONS.values()))
# These fit any post, so they do not show that one was read.
_VAGUE_WORD = re.compile(
    "advice|again|always|any(one|thing)|around|back|bad|best|better|call(ed)?|come|day|days|didn|doesn|"
    "doing|don|even|ever|every(thing)?|feel(ing|s)?|few|find|friends?|get(s|ting)?|go(es|ing)?|good|got|"
    "great|help|here|idea|isn|kind|know|last|life|like|little|ll|long|lot|love|made|make|many|maybe|months?|"
    "more|most|much|myself|need|never|new|now|off|one|only|other|over|people|post|pretty|problem|re|really|"
    "recently|relationships?|right|said|say|see|some(one|thing)|start(ed)?|still|subreddit|sure|take|"
    "talk(ed|ing)?|tell|things?|think|thought|time|title|together|told|too|tried|try(ing)?|two|ve|"
    "want(ed|s)?|way|weeks?|well|went|while|years?"
)
# Words that start with this many of the same letters count as one, as "adopted" and "adoption" do.
_STEM = 5
# This many words in a row that the post has too were copied.
_COPIED_RUN = 4
_KEPT_IF_CUT_OFF = 0.5
# Above 0, so that the runs of a team that has yet to read do not all tie.
_LEAST_READING = 0.02


def _needs_two_agents(agents: Sequence[str], tasks: Sequence[Task]) -> None:
    if len(agents) < 2:
        raise InputError(
            "The tldr reward needs two agents, one for a brief summary and then one for a detailed one. "
            f"This team has: {', '.join(agents) or 'none'}. Add an agent, or choose another reward."
        )


@checked_by(_needs_two_agents)
def tldr(task: Task, run: Run) -> Score:
    """A brief and a detailed summary, scored from 0 to 1 by their form and what they take from the post."""
    # The stored name hashes this function alone. Edit it too, if a change to another changes the values.
    _needs_two_agents(list(run.outputs), [task])
    brief, detailed, *_ = (text.strip() for text in run.outputs.values())
    parts, cut = _parts(brief, detailed), _cut_off(run)
    form = sum(parts.values()) / 3
    grounded, own_words = zip(*(_reading(text, task.input) for text in (brief, detailed)), strict=True)
    metrics = {
        **parts,
        "form": form,
        "grounded": math.sqrt(math.prod(grounded)),
        "own_words": math.sqrt(math.prod(own_words)),
        "cut_off": sum(cut) / max(len(cut), 1),
    }
    reference = task.fields.get("reference") or task.fields.get("reference_responses")
    if reference:
        references = reference if isinstance(reference, list) else [reference]
        metrics["rouge_l"] = max(rouge_l(brief, str(text)) for text in references)
    reading = _LEAST_READING + (1 - _LEAST_READING) * metrics["grounded"] * metrics["own_words"]
    return Score(form * reading * _KEPT_IF_CUT_OFF ** sum(cut), metrics)


def _cut_off(run: Run) -> list[bool]:
    """For the last answer of each of the two agents, or of the one that wrote both summaries."""
    last = {call.agent: is_cut_off(call) for call in answers_in(run)}
    return [last[name] for name in list(run.outputs)[:2] if name in last] or list(last.values())[-1:]


def _reading(summary: str, post: str) -> tuple[float, float]:
    """How much of the summary is about the post, and how little of it is copied. Each is from 0 to 1."""
    ours, theirs = _pieces(summary), _pieces(post)
    telling = {i for i, word in enumerate(ours) if _is_telling(word)}
    if not telling:
        return 0.0, 0.0
    # A word counts once, so that repeating one does not pay.
    found = {ours[i][:_STEM] for i in telling} & {word[:_STEM] for word in theirs if _is_telling(word)}
    grounded = _clip((len(found) / len(telling) - 0.15) / (0.55 - 0.15)) * _clip(len(found) / 3)
    # The post's words in any order are no summary, but a fair paraphrase may share few phrases.
    shared = len(set(pairwise(ours)) & set(pairwise(theirs))) / len(ours)
    grounded *= 0.3 + 0.7 * _clip((shared - 0.05) / (0.15 - 0.05))
    runs = {tuple(theirs[i : i + _COPIED_RUN]) for i in range(len(theirs) - _COPIED_RUN + 1)}
    starts = (i for i in range(len(ours)) if tuple(ours[i : i + _COPIED_RUN]) in runs)
    copied = telling & {i + step for i in starts for step in range(_COPIED_RUN)}
    return grounded, _clip((0.9 - len(copied) / len(telling)) / (0.9 - 0.5))


def _is_telling(word: str) -> bool:
    return len(word) > 1 and not any(kind.fullmatch(word) for kind in (_STOP_WORD, _VAGUE_WORD, _TRANSITION))


def _parts(brief: str, detailed: str) -> dict[str, float]:
    few, many = _words(brief), _words(detailed)
    if not (8 <= len(few) <= 256 and 8 <= len(many) <= 256):
        return dict.fromkeys(("structure", "length", "vocabulary", "style"), 0.0)

    ratio = len(detailed) / len(brief)
    distinct = len(set(many)) / len(set(few))
    first, second = ({word for word in words if not _STOP_WORD.fullmatch(word)} for words in (few, many))
    jaccard = len(first & second) / max(len(first | second), 1)
    kinds = sum(bool(re.search(rf"\b({kind})\b", " ".join(many))) for kind in TRANSITIONS.values())
    transitions = 0.4 + 0.05 * (kinds - 1) if kinds else 0.0
    return {
        "structure": 0.5,
        "length": _clip(min((ratio - 1.1) / (1.6 - 1.1), (5.0 - ratio) / (5.0 - 3.2))),
        "vocabulary": 0.5 * _clip((distinct - 1.3) / 0.7),
        "style": 0.6 * min(jaccard, 0.03) / 0.03 + 0.4 * transitions,
    }


def rouge_l(text: str, reference: str) -> float:
    """F1 of the longest common subsequence of words, without stemming."""
    ours, theirs = _pieces(text), _pieces(reference)
    row = [0] * (len(theirs) + 1)
    for word in ours:
        above, row = row, [0]
        for index, other in enumerate(theirs):
            row.append(above[index] + 1 if word == other else max(above[index + 1], row[-1]))
    return 2 * row[-1] / max(len(ours) + len(theirs), 1)


def _pieces(text: str) -> list[str]:
    """Split at every mark, as ROUGE does, so "don't" is two words here."""
    return re.findall(r"[^\W_]+", text.lower())


def _words(text: str) -> list[str]:
    """What stands between spaces, in lower case and without the marks around it."""
    return re.findall(r"\w(?:\S*\w)?", text.lower())


def _clip(value: float) -> float:
    return min(max(value, 0.0), 1.0)
