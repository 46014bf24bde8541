"""Choosing an agent's examples, from answers that mended a run or that were part of a good one."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, zip_longest

from mapl_flow import Call, InputError
from mapl_flow.core.answers import answer_text, is_cut_off
from mapl_flow.core.grouping import grouped
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.versions import Example
from mapl_flow.rewards.judge_material import text_of
from mapl_flow.teams.new_version import checked_settings
from mapl_trainers.prompts.faults import Lesson

# Every example is paid for in each of the agent's calls.
_MOST_CHARACTERS = 3000


def question_of(call: Call) -> str:
    """The last thing that the user said, and what has come since."""
    turns = [turn for turn in call.messages if turn["role"] not in ("system", "developer")]
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    later = [
        f"{turn.get('name') or turn['role']}: {text}" for turn in turns[last + 1 :] if (text := text_of(turn))
    ]
    return "\n\n".join([*map(text_of, turns[last : last + 1]), *later])


def more_examples(
    present: Sequence[Example], lessons: Sequence[Lesson], most: int, clean: Cleaner
) -> list[Example]:
    """Up to half of them are new. Repairs come first, and different answers before more of the same."""
    known = {example.input for example in present}
    found: dict[bool, list[Example]] = {True: [], False: []}
    for lesson in lessons:
        answer = lesson.better if lesson.is_bad else lesson.call
        question = clean.text(question_of(lesson.call))
        if not answer or not question or question in known or is_cut_off(answer):
            continue
        if len(answer_text(answer)) + len(question) > _MOST_CHARACTERS:
            continue
        made, source = tuple(clean.messages(answer.tool_calls)), (lesson.item.root or lesson.item.task).id
        example = Example(question, clean.text(answer.output), made, source)
        # A version holds no blank answer, and no tool call whose arguments are not JSON.
        with suppress(InputError):
            found[lesson.is_bad] += checked_settings(answer.agent, {"examples": [example]}).examples
            known.add(question)
    new = [*_varied(found[True]), *_varied(found[False])][: max(most - len(present), (most + 1) // 2)]
    return [*present, *new][-most:]


def _varied(examples: Sequence[Example]) -> list[Example]:
    alike = grouped(
        ((one.output, str([made["function"]["name"] for made in one.tool_calls])), one) for one in examples
    )
    return [one for one in chain.from_iterable(zip_longest(*alike.values())) if one]
