"""A chat as runs: one for each turn, with a call for each answer and each tool's result."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mapl_flow.core.records import THUMB, Call, Feedback, Message, Preference, Run, Source, Task, digest
from mapl_flow.data.importers import chat_rows
from mapl_flow.data.importers.chat_messages import take_answered, text_of, with_turn_reasoning
from mapl_flow.data.importers.chat_rows import Chat, ChatRow
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import BadRowError, Skipped
from mapl_flow.runtime.replies import split_reasoning
from mapl_flow.store.bulk import Entry, Given

LABELLER = "imported"


@dataclass(frozen=True)
class ChatReader:
    team: str
    agent: str
    source: Source

    def read(self, row: Row, seen: Occurrences | None = None) -> Entry | Skipped:
        """`seen` tells a row from the same row earlier in its file."""
        try:
            content, held = digest(row.value), chat_rows.read(row.value)
            row_id = digest([self.team, content, seen.add(content) if seen else 0])
            sides = [list(self._runs(held, chat, f"{row_id} {side}")) for side, chat in enumerate(held.chats)]
        except BadRowError as error:
            return Skipped(row.place, str(error))
        except RecursionError:
            return Skipped(row.place, "it has too deep a nesting")
        if not all(sides):
            unlearned = any(not said.learned and said.role == "assistant" for said in held.chats[0].said)
            return Skipped(row.place, "it has no answer" + (" with a weight above 0" if unlearned else ""))
        is_plain = len(sides) == 1 and held.label is None and not held.chats[0].start
        if is_plain and (name := held.thread or held.id):
            runs = tuple(self._runs(held, held.chats[0], name, may_grow=True))
            return Entry(row.place, runs, formerly=sides[0][0].id)
        given: list[Given] = []
        last = [runs[-1].id for runs in sides]
        if len(sides) == 2:
            given.append(Given(last[0], Preference(last[0], last[1], self.source, LABELLER)))
        elif held.label is not None:
            given.append(Given(last[0], Feedback(held.label, self.source, LABELLER, scale=THUMB)))
        return Entry(row.place, tuple(run for runs in sides for run in runs), tuple(given))

    def _runs(self, row: ChatRow, chat: Chat, name: str, *, may_grow: bool = False) -> Iterator[Run]:
        """In a chat that `may_grow` under its name, a turn is known by all that was said up to its end."""
        messages = tuple(said.message for said in chat.said)
        questions = [index for index, said in enumerate(chat.said) if said.role == "user"]
        prompts = tuple(said.with_reasoning for said in chat.said)
        turns, so_far = [], digest([self.team, name])
        # What is said before the first question is a turn too, such as a greeting.
        for question, end in pairwise([-1, *questions, len(messages)]):
            if may_grow:
                so_far = digest([so_far, messages[max(question, 0) : end]])
                learned = [at for at in range(question + 1, end) if chat.said[at].learned]
            run_id = digest([so_far, learned] if may_grow else [name, question])
            calls = self._calls(row, chat, prompts, range(question + 1, end), run_id)
            if answers := [call.output for call in calls if call.kind == "model"]:
                turns.append((run_id, _task(messages, question), calls, answers[-1]))
        # Its first turn may have been stored alone. Many chats may open with one greeting.
        asked = (run_id for run_id, task, *_ in turns if may_grow and task.input)
        thread = row.thread or (next(asked, digest(name)) if len(turns) > 1 else None)
        for run_id, task, calls, output in turns:
            yield Run(
                run_id,
                self.team,
                task,
                origin="imported",
                output=output,
                outputs={self.agent: output},
                calls=calls,
                thread=thread,
            )

    def _calls(
        self, row: ChatRow, chat: Chat, messages: tuple[Message, ...], turn: range, run_id: str
    ) -> tuple[Call, ...]:
        calls: list[Call] = []
        waiting: list[dict[str, Any]] = []
        asker: tuple[str, ...] = ()
        tips: tuple[str, ...] = ()
        visit = 0
        for index in range(max(turn.start, chat.start), turn.stop):
            said, call_id = chat.said[index], digest([run_id, index])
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


def _task(messages: tuple[Message, ...], question: int) -> Task:
    """A system prompt is the agent's and not the task's, unless nothing else was asked."""
    first = next(i for i, message in enumerate(messages) if message["role"] not in ("system", "developer"))
    if question < 0:
        return Task("", messages=messages[:first])
    return Task(text_of(messages[question]), messages=messages[first:question])
