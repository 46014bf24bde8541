"""A chat as runs: one for each turn, with a call for each answer and each tool's result."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from sqlalchemy import select

from mapl_flow.core.records import THUMB, Call, Feedback, Message, Preference, Run, Source, Task, digest
from mapl_flow.data.importers import chat_rows
from mapl_flow.data.importers.chat_messages import take_answered, text_of, with_turn_reasoning
from mapl_flow.data.importers.chat_ratings import ratings_in
from mapl_flow.data.importers.chat_rows import Chat, ChatRow
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import BadRowError, Skipped
from mapl_flow.runtime.replies import split_reasoning
from mapl_flow.store import Store, tables
from mapl_flow.store.bulk import Entry, Given

logger = logging.getLogger(__name__)

LABELLER = "imported"

# How the giver starts of a rating that only its row tells from another person's.
_ROW = "row-"
_UNCLEAR = (
    '%s: "%.40s" under "%.40s" is not plainly a rating, so such values are left out. '
    'A rating is a number, up or down, under "rating" or "score", and more is better. '
    'Any "scale" is written as 1..5.'
)
_NUMBERS = (
    '%s: the numbers under "%.40s" become rewards, so that only answers with high ones count as good. '
    "To learn from every answer, remove that key and import into a new team."
)
_INSTRUCTING = ("system", "developer")


@dataclass(frozen=True)
class ChatReader:
    team: str
    agent: str
    source: Source | None
    store: Store

    def read(self, row: Row, seen: Occurrences | None = None) -> Entry | Skipped:
        """`seen` tells a row from the same row earlier in its file."""
        try:
            return self._entry(row, seen)
        except BadRowError as error:
            return Skipped(row.place, str(error))
        except RecursionError:
            return Skipped(row.place, "it has too deep a nesting")

    def _entry(self, row: Row, seen: Occurrences | None) -> Entry:
        content, held = digest(row.value), chat_rows.read(row.value)
        row_id = digest([self.team, content, seen.add(content) if seen else 0])
        sides = [list(self._runs(held, chat, f"{row_id} {side}")) for side, chat in enumerate(held.chats)]
        if not all(sides):
            unlearned = any(not said.learned and said.role == "assistant" for said in held.chats[0].said)
            raise BadRowError("it has no answer" + (" with a weight above 0" if unlearned else ""))
        last, source = [runs[-1].id for runs in sides], self.source or "judge"
        if len(sides) == 2:
            preferred = Given(last[0], Preference(last[0], last[1], source, LABELLER))
            return Entry(row.place, (*sides[0], *sides[1]), (preferred,))
        if held.label is not None:
            labelled = Given(last[0], Feedback(held.label, source, LABELLER, scale=THUMB))
            return Entry(row.place, tuple(sides[0]), (labelled,))
        chat, (ratings, unclear) = held.chats[0], ratings_in(row.value, self.source)
        for said in (said for said in chat.said if said.role == "assistant"):
            unclear |= ratings_in(said.given, self.source)[1]
        for key, cell in unclear.items():
            if seen and not seen.add(f"unclear {key}"):
                logger.warning(_UNCLEAR, row.place, cell, key)
        for one in ratings:
            if seen and not one.scale and not seen.add(f"numbers {one.name}"):
                logger.warning(_NUMBERS, row.place, one.name)
        if chat.start and not held.id:
            return Entry(row.place, _rated(sides[0], ratings))
        formerly, name = tuple(run.id for run in sides[0]), held.thread or held.id
        if name:
            # A completion holds no history that would tell it from the like of it later in its thread.
            name = digest([name, held.id, held.model, chat.start]) if chat.start else name
            runs = list(self._runs(held, chat, name, seen, may_grow=True))
            return Entry(row.place, _rated(runs, ratings), formerly=formerly, may_grow=True)
        # With no name, chats that begin alike share those turns. Each row still ends in a run of its own.
        scope = [held.user, held.tools]
        whole = digest([scope, [(said.message, said.learned) for said in chat.said]])
        repeat = seen.add(whole) if seen and not ratings else 0
        runs = list(self._runs(held, chat, digest([scope, repeat]), seen, may_grow=True))
        giver = f"{_ROW}{row_id[:12]}"
        if ratings and seen and (self._is_anothers(runs[-1].id, giver) or seen.add(f"rated {runs[-1].id}")):
            runs[-1] = sides[0][-1]
        rated = _rated(runs, [replace(one, giver=giver) for one in ratings])
        return Entry(row.place, rated, formerly=formerly, may_grow=True, lacks_name=True)

    @cached_property
    def _team_is_new(self) -> bool:
        return self.team not in self.store.teams()

    def _is_anothers(self, run: str, giver: str) -> bool:
        """Whether a different row has rated the stored run."""
        if self._team_is_new:
            return False
        own = tables.rewards.c
        givers = self.store.database.scalars(select(own.giver).where(own.run == run, own.giver != giver))
        return any(one.startswith(_ROW) for one in givers)

    def _runs(
        self, row: ChatRow, chat: Chat, name: str, seen: Occurrences | None = None, *, may_grow: bool = False
    ) -> Iterator[Run]:
        """In a chat that `may_grow`, a call is known by all that was said up to it.

        A turn is then known by its first answer, as a log may have a row for each of its steps. The system
        prompt may change with each request. So a row that goes on from an earlier one keeps that one's turns.
        """
        messages = tuple(said.message for said in chat.said)
        questions = [index for index, said in enumerate(chat.said) if said.role == "user"]
        prompts = tuple(said.with_reasoning for said in chat.said)
        marks = _marks(messages, digest([self.team, name])) if may_grow else []
        ends = [marks[at][0] for at, said in enumerate(chat.said) if may_grow and said.role == "assistant"]
        noted = next(filter(None, map(seen.noted, reversed(ends[:-1]))), None) if seen else None
        known: dict[str, str] = json.loads(noted) if noted else {}
        turns = []
        # What is said before the first question is a turn too, such as a greeting.
        for question, end in pairwise([-1, *questions, len(messages)]):
            turn = range(max(question + 1, chat.start), end)
            if answers := [at for at in turn if chat.said[at].role == "assistant" and chat.said[at].learned]:
                if may_grow:
                    run_id = known.setdefault(marks[answers[0]][0], digest(marks[answers[0]]))
                else:
                    run_id = digest([name, question])
                ids = {at: digest([run_id, marks[at][0] if may_grow else at]) for at in turn}
                calls = self._calls(row, chat, prompts, ids)
                ratings = (one for at in answers for one in ratings_in(chat.said[at].given, self.source)[0])
                # People who share a turn may rate it differently.
                feedback = tuple(replace(one, giver=digest([one.value, one.comment])[:12]) for one in ratings)
                turns.append((run_id, _task(messages, question), calls, feedback))
        if seen and ends:
            seen.note(ends[-1], json.dumps(known))
        # Its first turn may have been stored alone. Many chats may open with one greeting.
        asked = (run_id for run_id, task, *_ in turns if may_grow and task.input)
        thread = row.thread or (next(asked, digest(name)) if len(turns) > 1 else None)
        for run_id, task, calls, feedback in turns:
            output = next(call.output for call in reversed(calls) if call.kind == "model")
            yield Run(
                run_id,
                self.team,
                task,
                origin="imported",
                output=output,
                outputs={self.agent: output},
                calls=calls,
                feedback=feedback,
                thread=thread,
            )

    def _calls(
        self, row: ChatRow, chat: Chat, messages: tuple[Message, ...], ids: Mapping[int, str]
    ) -> tuple[Call, ...]:
        """`ids` has one for each of the turn's messages, by its index."""
        calls: list[Call] = []
        waiting: list[dict[str, Any]] = []
        asker: tuple[str, ...] = ()
        tips: tuple[str, ...] = ()
        visit = 0
        for index, call_id in ids.items():
            said = chat.said[index]
            if said.role == "assistant" and not said.learned:
                waiting = []
            elif said.role == "assistant":
                reasoning, output = split_reasoning(text_of(said.message))
                waiting = list(said.message.get("tool_calls", ()))
                call = Call(
                    call_id,
                    self.agent,
                    f"{self.agent}#{visit}:0",
                    parents=tips or asker,
                    messages=with_turn_reasoning(messages[:index]),
                    tools=row.tools,
                    settings=row.settings,
                    model=row.model,
                    output=output,
                    reasoning=said.reasoning or reasoning,
                    tool_calls=tuple(waiting),
                )
                calls.append(call)
                asker, tips, visit = (call_id,), (), visit + 1
            elif said.role == "tool" and (made := take_answered(waiting, said.message)):
                address = f"tools#{visit - 1}/{made['function']['name']}[{len(tips)}]#0"
                result = text_of(said.message)
                calls.append(
                    Call(call_id, self.agent, address, "tool", asker, output=result, tool_calls=(made,))
                )
                tips += (call_id,)
        return tuple(calls)


def _marks(messages: Sequence[Message], start: str) -> list[tuple[str, str]]:
    """For each message, two hashes: of what was said up to its end, and of the system's part up to there."""
    marks, said, told = [], start, ""
    for message in messages:
        if message["role"] in _INSTRUCTING:
            told = digest([told, message])
        else:
            said = digest([said, message])
        marks.append((said, told))
    return marks


def _rated(runs: Sequence[Run], ratings: Sequence[Feedback]) -> tuple[Run, ...]:
    """A row's rating is of its last turn."""
    return (*runs[:-1], replace(runs[-1], feedback=(*runs[-1].feedback, *ratings)))


def _task(messages: tuple[Message, ...], question: int) -> Task:
    """A system prompt is the agent's and not the task's, unless nothing else was asked."""
    first = next(i for i, message in enumerate(messages) if message["role"] not in _INSTRUCTING)
    if question < 0:
        return Task("", messages=messages[:first])
    return Task(text_of(messages[question]), messages=messages[first:question])
