"""A model as a reward: it scores one answer against a rubric, or says which of two is better."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import Any, Self

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration
from langchain_core.runnables import Runnable
from pydantic import SecretStr

from mapl_flow.core.answers import answers_in
from mapl_flow.core.credentials import HIDDEN
from mapl_flow.core.errors import AccessError, InputError, MaplFlowError, SettingError, describe, suggest
from mapl_flow.core.process.fingerprints import fingerprint
from mapl_flow.core.records import Run, Task, digest, spelled
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.text.templates import fill, placeholders
from mapl_flow.models.agent import Agent
from mapl_flow.rewards import judge_material
from mapl_flow.rewards.judge_prompts import (
    AGENT_CALLS,
    ANSWER,
    NOTES,
    TOOL_CALLS,
    WORDING,
    Question,
    choice_question,
    score_question,
)
from mapl_flow.runtime.record import detached_context
from mapl_flow.runtime.replies import from_generation, sampling_settings

_QUOTED_CHARACTERS = 80


class UnreadableError(MaplFlowError):
    """The judge replied, and gave no verdict."""


class NoCallsError(MaplFlowError):
    """The agent that the judge is to look at took no part in a run."""


class Judge:
    """A reward that asks `model` how well the team's answer meets `rubric`, which may name `{columns}`.

    With `calls_of`, it sees that agent's calls in place of the answer. With `tool_calls`, it also sees the
    run's tool calls. `model` is a LangChain chat model, or a name. With a name, other keyword arguments are
    an `Agent`'s, and the temperature is 0 unless it is given or the model refuses 0.
    """

    def __init__(
        self,
        model: str | Runnable[Any, Any],
        rubric: str,
        *,
        calls_of: str | None = None,
        tool_calls: bool = False,
        name: str = "judge",
        **settings: Any,
    ) -> None:
        if not isinstance(rubric, str) or not rubric.strip():
            raise SettingError(
                "rubric", 'A judge needs a "rubric": text that says what makes an answer good.'
            )
        if calls_of is not None and not (isinstance(calls_of, str) and calls_of.strip()):
            raise SettingError("calls_of", f'"calls_of" is the name of one agent, and not {calls_of!r:.60}.')
        if not isinstance(tool_calls, bool):
            raise SettingError("tool_calls", f'"tool_calls" is true or false, and not {tool_calls!r:.60}.')
        self.rubric, self.calls_of, self.tool_calls = rubric, calls_of, tool_calls
        self.agent: Runnable[Any, Any]
        if isinstance(model, Runnable):
            for key in settings:
                raise SettingError(key, f'Set "{key}" on the judge\'s chat model, or give the model by name.')
            # Taken once, as a model may keep state between calls.
            self.agent, self._name, self._model_mark = model, name, fingerprint(model).hash
        else:
            self.agent, self._name = _agent(name, model, settings), name

    def named_after(self, place: str) -> Self:
        """Unless it has a name. Or it would pass for an edit of another, and take the place of its scores."""
        if self._name != "judge":
            return self
        named = copy(self)
        vars(named).update(_old_name=self._judge_name, _name=place.replace("@", "-"))
        return named

    def __repr__(self) -> str:
        model = self.agent.model if isinstance(self.agent, Agent) else type(self.agent).__name__
        return f"Judge({model!r}, name={self._judge_name!r})"

    @property
    def is_local(self) -> bool:
        return isinstance(self.agent, Agent) and self.agent.is_local

    @property
    def _judge_name(self) -> str:
        """The name that its feedback is stored under. It changes with whatever could change a verdict."""
        if isinstance(agent := self.agent, Agent):
            sampling = sampling_settings(agent.call_settings(None, {}))
            # More room only lets a verdict arrive that was cut off, so the others still hold.
            kept = {key: value for key, value in sampling.items() if not key.startswith("max_")}
            said: list[Any] = [agent.model, self.rubric, agent.system, kept, WORDING]
        else:
            said = [self._model_mark, self.rubric, WORDING]
        said += [self.calls_of, NOTES[AGENT_CALLS]] if self.calls_of else []
        said += [NOTES[TOOL_CALLS]] if self.tool_calls else []
        return f"{self._name}@{digest(said)[:6]}"

    def check(self, agents: Sequence[str] = (), tasks: Sequence[Task] = ()) -> None:
        """Raise InputError for a column that a task lacks, an unknown model or a missing key."""
        for task in tasks:
            self._rubric_for(task)
        try:
            if isinstance(self.agent, Agent):
                self.agent.check()
        except InputError as error:
            raise InputError(f"The judge cannot be asked. {error}") from error

    def __call__(self, task: Task, run: Run) -> float:
        """From 0 to 1. With no verdict it raises, which makes the reward missing and keeps the reason."""
        return self._ask(score_question(self._rubric_for(task), task, self._shown(run)))

    def compare(self, task: Task, a: Run, b: Run, comment: str | None = None) -> int | None:
        """1 if `a` wins in both orders, -1 if `b` does, 0 otherwise, and None if a verdict is unreadable.

        `comment` is a person's complaint about a run of this task. Runs that look the same to the judge tie
        without a call. A failed call raises MaplFlowError, and a refused key InputError.
        """
        rubric, ours, theirs = self._rubric_for(task), self._shown(a), self._shown(b)
        if ours == theirs:
            return 0
        try:
            forward = self._ask(choice_question(rubric, task, ours, theirs, comment))
            backward = self._ask(choice_question(rubric, task, theirs, ours, comment))
        except UnreadableError:
            return None
        return int(forward) if forward == -backward else 0

    def tells_apart(self, a: Run, b: Run) -> bool:
        """Whether `compare` would make its calls."""
        with suppress(NoCallsError):
            return self._shown(a) != self._shown(b)
        return False

    def _shown(self, run: Run) -> dict[str, str]:
        shown = {}
        if self.calls_of:
            if not answers_in(run, self.calls_of):
                choices = suggest(self.calls_of, list(dict.fromkeys(call.agent for call in answers_in(run))))
                raise NoCallsError(
                    f'The judge\'s agent "{self.calls_of}" did not answer in the run. {choices}'
                )
            shown[AGENT_CALLS] = judge_material.agent_calls(run, self.calls_of)
        if self.tool_calls:
            shown[TOOL_CALLS] = judge_material.tool_calls(run)
        # A prompt or a tool's result may hold a key, which the judge's provider has never been sent.
        shown = {tag: Cleaner().text(text) for tag, text in shown.items()}
        return shown if self.calls_of else shown | {ANSWER: run.output}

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
        return fill(self.rubric, values, self._name)

    def _ask(self, question: Question) -> float:
        reply = self._reply_to(question.text)
        ended = from_generation(ChatGeneration(message=reply)).finish_reason
        if ended == "length":
            raise UnreadableError("The judge's reply was cut off. Raise its max_tokens.")
        if ended == "content_filter":
            raise UnreadableError("The judge's reply was cut off by the provider's content filter.")
        verdict = question.read(reply.text)
        if verdict is None:
            raise UnreadableError(f"The judge's reply has no readable verdict. {self._end_of(reply.text)}")
        return verdict

    def _reply_to(self, prompt: str) -> BaseMessage:
        try:
            reply = detached_context().run(self.agent.invoke, prompt)
        except Exception as error:
            if isinstance(error, MaplFlowError) or isinstance(self.agent, Agent):
                raise
            kind = AccessError if getattr(error, "status_code", None) in (401, 403, 404) else MaplFlowError
            reason = Cleaner().text(describe(error))
            raise kind(f"The judge's model failed. {reason}") from None
        return reply if isinstance(reply, BaseMessage) else AIMessage(str(reply))

    def _end_of(self, reply: str) -> str:
        secret = getattr(self.agent, "api_key", None)
        if key := isinstance(secret, SecretStr) and secret.get_secret_value():
            reply = reply.replace(key, HIDDEN)
        end = " ".join(Cleaner().text(reply).split())[-_QUOTED_CHARACTERS:]
        return f'It ends: "{end}"' if end else "It is empty."


def _agent(name: str, model: str, settings: dict[str, Any]) -> Agent:
    if not model:
        raise SettingError("model", 'A judge needs a "model" of its own, such as openai/gpt-4o-mini.')
    for key in settings.keys() & {"prompt", "tools"}:
        raise SettingError(key, f'A judge takes no "{key}". Say what it should look for in "rubric".')
    if "agent" in settings:
        raise SettingError("agent", 'A judge takes no "agent". To judge one agent, name it in "calls_of".')
    # An agent would quote the value that it refuses.
    if not isinstance(settings.get("api_key"), str | SecretStr | None):
        raise SettingError("api_key", 'The judge\'s "api_key" must be text. Put it in quotes.')
    try:
        agent = Agent(name, model, **settings)
    except SettingError as error:
        raise SettingError(error.key, str(error).replace(f'Agent "{name}"', "The judge", 1)) from None
    return agent if "temperature" in settings else agent.at_lowest_temperature()
