"""As feedback: Langfuse's scores, LangSmith's feedback, MLflow's assessments, Phoenix's annotations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import THUMB, Feedback, Source
from mapl_flow.core.scales import checked_scale
from mapl_flow.data.importers.traces.attributes import (
    MALFORMED,
    decoded,
    first,
    label,
    loose_mapping,
    number,
    sequence,
)
from mapl_flow.data.importers.traces.spans import SCORES, Span, moment, nanoseconds, span_id
from mapl_flow.data.readers.json_values import as_text
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.data.readers.typed_numbers import typed_thumb

# A score that came through an API may be a user's thumb or a script's result.
_SOURCES: dict[str, Source] = {
    **dict.fromkeys(("annotation", "app", "human"), "person"),
    **dict.fromkeys(("eval", "model", "auto_eval", "llm", "llm_judge", "ai_judge"), "judge"),
    "code": "function",
}
_ROWS = (
    ("LangSmith", {"run_id", "key", "feedback_source"}),
    ("Phoenix", {"span_id", "annotation_name", "annotator_kind"}),
    ("Langfuse", {"traceId", "name", "dataType"}),
)
# These three match a score's name, as words in lower case.
OF_PEOPLE = re.compile(
    r"((end )?(users?|humans?|customers?) |explicit )*"
    r"(thumbs?|feedback|ratings?|stars?|(dis)?liked?|(up|down)?vote|csat|(?<=r |s |n )(score|satisfaction))"
    r"( (thumbs?|up|down|feedback|ratings?|score|stars))*"
)
AGAINST = re.compile(r"(?!.*\bup\b).*\b(thumbs? down|disliked?|downvote)\b")
_OF_A_FAULT = re.compile(
    r"(?!.*\b(no|non|not|free)\b).*\b(toxic|hallucinat|harmful|offensive|bias|profan|unsafe|pii\b|jailbreak"
    r"|injection|frustrat|error|latency|cost\b|distance)"
)
_TIMES = ("timestamp", "createdAt", "modified_at", "updated_at", "last_update_time", "created_at")
MALFORMED_SCORE = "malformed score"


def recognise(value: Any) -> str | None:
    """The tool whose score this is, if it is a row of its own."""
    return next((name for name, keys in _ROWS if isinstance(value, dict) and keys <= value.keys()), None)


def words_of(name: str) -> str:
    return " ".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def target_of(score: Mapping[str, Any]) -> str | None:
    """The span that a score is for. A score that names none is for its whole trace."""
    return span_id(first(score, "observationId", "run_id", "span_id"))


def scores_of(
    spans: Sequence[Span], agents: Mapping[str, str | None], place: str, unsaid: Source | None
) -> Iterator[Feedback | Skipped]:
    """`agents` has, for each span's id, the agent that a score on it is for. None is the whole team."""
    index = 0
    for span in spans:
        scores = span.attributes.get(SCORES) or []
        scores = scores if isinstance(scores, list) else [scores]
        # LangSmith's runs have the mean of each key, which says less than the scores themselves.
        whole = [one.get("key") for one in scores if isinstance(one, dict) and "run_id" in one]
        for score in scores:
            index += 1
            if isinstance(score, dict) and "run_id" not in score and score.get("key", ...) in whole:
                continue
            found = feedback_of(score, agents, span.id, span.end or span.start, unsaid)
            yield Skipped(f"{place}, score {index}", found) if isinstance(found, str) else found


def feedback_of(
    score: Any, agents: Mapping[str, str | None], span: str, time: int, unsaid: Source | None
) -> Feedback | str:
    """Or why there is none. `span`, `time` and `unsaid` stand in for a target, time and source it lacks."""
    try:
        score = score | loose_mapping(score.get("feedback")) | loose_mapping(score.get("result"))
        value = first(score, "score", "result.score", "avg", "value", "result.label", "label")
        if isinstance(value, str) and (thumb := typed_thumb(value)) is not None:
            value = bool(thumb)
        if not _is_number(score, value):
            return "score that is not a number"
        if (target := target_of(score) or span) not in agents:
            return "score on a missing span"
        name = label(first(score, "key", "assessment_name", "annotation_name", "name"))
        source, user = _giver(score)
        user = user if source == "person" else None
        comment = first(score, "comment", "rationale", "explanation", "result.explanation")
        words = words_of(name or "")
        source = source or unsaid or ("person" if OF_PEOPLE.fullmatch(words) else "function")
        # Apps send 1, 0 or -1 with a thumb down that has a name of its own.
        is_against, amount = AGAINST.match(words), number(value) or 0.0
        # Which end is the good one differs between tools, so it cannot be learned from.
        is_metric = value is False if is_against else _OF_A_FAULT.match(words)
        return Feedback(
            None if is_metric else 0.0 if is_against else amount,
            source,
            name,
            agents[target],
            metrics={str(name): amount} if is_metric else {},
            created_at=moment(nanoseconds(first(score, *_TIMES) or time)),
            comment=(as_text(comment) or "\n".join(sequence(score.get("comments")))).strip() or None,
            scale=THUMB if is_against else checked_scale(amount, _scale(score, value)),
            giver=f"{user}:{name}" if user else None,
        )
    except (*MALFORMED, InputError):
        return MALFORMED_SCORE


def _is_number(score: dict[str, Any], value: Any) -> bool:
    # In Langfuse, a category has the value 0 unless a config gives it a number.
    if score.get("dataType") not in (None, "NUMERIC", "BOOLEAN") and not score.get("configId"):
        return False
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _giver(score: dict[str, Any]) -> tuple[Source | None, str | None]:
    given = decoded(first(score, "feedback_source", "annotator_kind", "source"))
    if len(sources := sequence(score.get("sources"))) == 1:
        given = decoded(sources[0])
    about = given if isinstance(given, dict) else {"type": given}
    user = first(score | about, "user_id", "authorUserId", "source_id")
    return _SOURCES.get(str(first(about, "type", "source_type")).lower()), label(user)


def _scale(score: dict[str, Any], value: Any) -> tuple[float, float] | None:
    if isinstance(value, bool) or score.get("dataType") == "BOOLEAN":
        return THUMB
    config = loose_mapping(score.get("feedback_config"))
    return None if None in (config.get("min"), config.get("max")) else (config["min"], config["max"])
