"""An agent's answers in a run: as they were, as they were corrected, and in pairs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mapl_flow.core.messages import plain_ending
from mapl_flow.core.records import Call, Correction, Message, Run, digest


def answers_in(run: Run, agent: str | None = None) -> list[Call]:
    return [c for c in run.calls if c.kind == "model" and c.status == "ok" and agent in (None, c.agent)]


def is_cut_off(call: Call) -> bool:
    return plain_ending(call.finish_reason) in ("length", "content_filter")


def as_message(call: Call) -> Message:
    answer: Message = {"role": "assistant", "content": call.output}
    if call.tool_calls:
        answer["tool_calls"] = list(call.tool_calls)
    if call.reasoning:
        answer["reasoning_content"] = call.reasoning
    return answer


def tool_call_text(made: Mapping[str, Any]) -> str:
    return f"{made['function']['name']}({made['function']['arguments']})"


def answer_text(answer: Call | Correction) -> str:
    """Its text, and then a line for each tool call."""
    text = answer.output if isinstance(answer, Call) else answer.text
    return "\n".join(filter(None, [text, *map(tool_call_text, answer.tool_calls)]))


def corrections_by_call(run: Run) -> dict[str, Correction]:
    """The one that holds for each call: the latest, a person's first."""
    return {one.call: one for one in sorted(run.corrections, key=lambda one: one.source == "person")}


def corrected_calls(run: Run) -> dict[str, Call]:
    """By its id, each corrected call with its correction as its answer."""
    holding = corrections_by_call(run)
    return {call.id: _rewritten(call, holding[call.id]) for call in run.calls if call.id in holding}


def as_corrected(run: Run) -> Run:
    """The run with its corrected answers swapped in, and every other call as it was."""
    better = corrected_calls(run)
    return replace(run, calls=tuple(better.get(call.id, call) for call in run.calls))


def _rewritten(call: Call, correction: Correction) -> Call:
    return replace(
        call,
        output=correction.text,
        reasoning=None,
        tool_calls=correction.tool_calls,
        finish_reason="tool_calls" if correction.tool_calls else "stop",
        answered_by="replacement",
        completion_ids=None,
        logprobs=None,
    )


def asked(call: Call) -> str:
    return digest([call.agent, call.messages, call.tools])


def said(call: Call) -> str:
    """A tool call's id is random, and is no part of the answer."""
    return digest([call.output, call.reasoning, [made["function"] for made in call.tool_calls]])


def rival_answers(winner: Run, loser: Run) -> Iterator[tuple[Call, Call]]:
    """Where an agent was asked the same in both runs, and answered differently."""
    theirs = {asked(call): call for call in answers_in(loser)}
    for question, call in {asked(call): call for call in answers_in(winner)}.items():
        if (other := theirs.get(question)) and said(other) != said(call):
            yield call, other
