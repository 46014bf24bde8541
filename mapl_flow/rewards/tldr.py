"""The TL;DR reward: one agent writes a brief summary, and another a detailed one."""

import re
from collections.abc import Sequence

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


def _needs_two_agents(agents: Sequence[str], tasks: Sequence[Task]) -> None:
    if len(agents) < 2:
        raise InputError(
            "The tldr reward needs two agents, one for a brief summary and then one for a detailed one. "
            f"This team has: {', '.join(agents) or 'none'}. Add an agent, or choose another reward."
        )


@checked_by(_needs_two_agents)
def tldr(task: Task, run: Run) -> Score:
    """A brief and a detailed summary, scored from 0 to 1 by how their lengths and words relate."""
    _needs_two_agents(list(run.outputs), [task])
    brief, detailed, *_ = (text.strip() for text in run.outputs.values())
    parts = _parts(brief, detailed)
    metrics = dict(parts)
    reference = task.fields.get("reference") or task.fields.get("reference_responses")
    if reference:
        references = reference if isinstance(reference, list) else [reference]
        metrics["rouge_l"] = max(rouge_l(brief, str(text)) for text in references)
    return Score(sum(parts.values()) / 3, metrics)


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
    # ROUGE splits at every mark, so "don't" is two words here.
    ours, theirs = (re.findall(r"[^\W_]+", side.lower()) for side in (text, reference))
    row = [0] * (len(theirs) + 1)
    for word in ours:
        above, row = row, [0]
        for index, other in enumerate(theirs):
            row.append(above[index] + 1 if word == other else max(above[index + 1], row[-1]))
    return 2 * row[-1] / max(len(ours) + len(theirs), 1)


def _words(text: str) -> list[str]:
    """What stands between spaces, in lower case and without the marks around it."""
    return re.findall(r"\w(?:\S*\w)?", text.lower())


def _clip(value: float) -> float:
    return min(max(value, 0.0), 1.0)
