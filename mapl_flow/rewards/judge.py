"""A model as a reward: it scores one answer against a rubric, or says which of two is better."""

from collections.abc import Sequence
from typing import Any

from pydantic import SecretStr

from mapl_flow.core.credentials import HIDDEN
from mapl_flow.core.errors import InputError, MaplFlowError, SettingError
from mapl_flow.core.records import Run, Task, digest, spelled
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.text.templates import fill, placeholders
from mapl_flow.models.agent import Agent
from mapl_flow.rewards.judge_prompts import WORDING, Question, choice_question, score_question
from mapl_flow.runtime.record import detached_context
from mapl_flow.runtime.replies import sampling_settings

_QUOTED_CHARACTERS = 80


class UnreadableError(MaplFlowError):
    """The judge replied, and gave no verdict."""


class Judge:
    """A reward that asks `model` how well the team's answer meets `rubric`, which may name `{columns}`.

    Other keyword arguments are an `Agent`'s. The temperature is 0 unless it is given.
    """

    def __init__(self, model: str, rubric: str, **settings: Any) -> None:
        if not isinstance(rubric, str) or not rubric.strip():
            raise SettingError(
                "rubric", 'A judge needs a "rubric": text that says what makes an answer good.'
            )
        if not model:
            raise SettingError("model", 'A judge needs a "model" of its own, such as openai/gpt-4o-mini.')
        for key in settings.keys() & {"prompt", "tools"}:
            raise SettingError(key, f'A judge takes no "{key}". Say what it should look for in "rubric".')
        # An agent would quote the value that it refuses.
        if not isinstance(settings.get("api_key"), str | SecretStr | None):
            raise SettingError("api_key", 'The judge\'s "api_key" must be text. Put it in quotes.')
        name = settings.pop("name", "judge")
        self.rubric = rubric
        try:
            self.agent = Agent(name, model, **{"temperature": 0, **settings})
        except SettingError as error:
            raise SettingError(error.key, str(error).replace(f'Agent "{name}"', "The judge", 1)) from None

    def __repr__(self) -> str:
        return f"Judge({self.agent.model!r}, name={self._judge_name!r})"

    @property
    def _judge_name(self) -> str:
        """The name that its feedback is stored under. It changes with whatever could change a verdict."""
        agent = self.agent
        sampling = sampling_settings(agent.call_settings(None, {}))
        # More room only lets a verdict arrive that was cut off, so the others still hold.
        kept = {key: value for key, value in sampling.items() if not key.startswith("max_")}
        return f"{agent.name}@{digest([agent.model, self.rubric, agent.system, kept, WORDING])[:6]}"

    def check(self, agents: Sequence[str] = (), tasks: Sequence[Task] = ()) -> None:
        """Raise InputError for a column that a task lacks, an unknown model or a missing key."""
        for task in tasks:
            self._rubric_for(task)
        try:
            self.agent.check()
        except InputError as error:
            raise InputError(f"The judge cannot be asked. {error}") from error

    def __call__(self, task: Task, run: Run) -> float:
        """From 0 to 1. With no verdict it raises, which makes the reward missing and keeps the reason."""
        return self._ask(score_question(self._rubric_for(task), task, run.output))

    def compare(self, task: Task, a: Run, b: Run) -> int | None:
        """1 if `a` wins in both orders, -1 if `b` does, 0 otherwise, and None if a verdict is unreadable.

        Equal answers tie without a call. A failed call raises MaplFlowError, and a refused key InputError.
        """
        rubric = self._rubric_for(task)
        if a.output == b.output:
            return 0
        try:
            forward = self._ask(choice_question(rubric, task, a.output, b.output))
            backward = self._ask(choice_question(rubric, task, b.output, a.output))
        except UnreadableError:
            return None
        return int(forward) if forward == -backward else 0

    def _rubric_for(self, task: Task) -> str:
        values = {key: value for key, value in task.fields.items() if value is not None}
        values["input"] = task.input
        for name in placeholders(self.rubric):
            if spelled(name, values.keys()) is None:
                raise InputError(
                    f"The judge's rubric uses {{{name}}}, which is no column of the task "
                    f"{task.input[:40]!r}. "
                    f"It can use: {', '.join(values)}. The judge is shown the answer anyway. "
                    f"For literal braces, write {{{{{name}}}}}."
                )
        return fill(self.rubric, values, self.agent.name)

    def _ask(self, question: Question) -> float:
        reply = detached_context().run(self.agent.invoke, question.text)
        ended = reply.response_metadata.get("finish_reason")
        if ended == "length":
            raise UnreadableError("The judge's reply was cut off. Raise its max_tokens.")
        if ended == "content_filter":
            raise UnreadableError("The judge's reply was cut off by the provider's content filter.")
        verdict = question.read(reply.text)
        if verdict is None:
            raise UnreadableError(f"The judge's reply has no readable verdict. {self._end_of(reply.text)}")
        return verdict

    def _end_of(self, reply: str) -> str:
        if key := self.agent.api_key and self.agent.api_key.get_secret_value():
            reply = reply.replace(key, HIDDEN)
        end = " ".join(Cleaner().text(reply).split())[-_QUOTED_CHARACTERS:]
        return f'It ends: "{end}"' if end else "It is empty."
