"""What a version changes in one call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.records import LOCAL, Message
from mapl_flow.core.text.limits import STUDENT_TOKENS
from mapl_flow.core.versions import AgentSettings
from mapl_flow.runtime.detours import model_name, options_for
from mapl_flow.runtime.job_scope import job_of

LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "max_new_tokens")
_SYSTEM = ("system", "developer")


@dataclass(frozen=True)
class Revision:
    """`model` answers in place of the app's own, and `on_failure` is to be called if it does not."""

    version: str
    settings: AgentSettings
    model: BaseChatModel | None = None
    on_failure: Callable[[], None] = lambda: None

    def prompt(
        self, messages: Sequence[Any], role_of: Callable[[Any], Any]
    ) -> tuple[int | None, str, list[Message]]:
        """The system message to add to, if there is one, the text for it, and the turns that follow it."""
        roles = [role_of(one) for one in messages]
        last = next((i for i, role in enumerate(roles) if role in _SYSTEM), None)
        while last is not None and roles[last + 1 : last + 2] in (["system"], ["developer"]):
            last += 1
        opening = next((i for i, role in enumerate(roles) if role not in _SYSTEM), None)
        fits = opening == (0 if last is None else last + 1) and roles[opening] == "user"
        return last, *self.parts(as_turns=fits)

    def undone(self, sent: Sequence[Message]) -> tuple[Message, ...]:
        """A logged prompt as the app gave it. One that does not hold the changes whole stays as it is."""
        last = self.prompt(sent, lambda one: one["role"])[0]
        start = 0 if last is None else last + 1
        for text, turns in (self.parts(as_turns=True), self.parts(as_turns=False)):
            end = start + len(turns)
            if [one.get("content") for one in sent[start:end]] != [one["content"] for one in turns]:
                continue
            if not text:
                return (*sent[:start], *sent[end:])
            if last is None:
                continue
            content = sent[last]["content"]
            before = content.removesuffix(f"\n\n{text}") if isinstance(content, str) else content[:-1]
            if content == text or followed_by(before, text) == content:
                system = [] if content == text else [{**sent[last], "content": before}]
                return (*sent[:last], *system, *sent[end:])
        return tuple(sent)

    def parts(self, *, as_turns: bool) -> tuple[str, list[Message]]:
        """An example with tool calls is always text: as a turn it would need results, and signed thoughts."""
        turns, texts = [], [self.settings.instructions or ""]
        for one in self.settings.examples:
            if as_turns and not one.tool_calls:
                turns += [
                    {"role": "user", "content": one.input},
                    {"role": "assistant", "content": one.output},
                ]
            else:
                texts.append(f"<example>\n{one.as_text()}\n</example>")
        return "\n\n".join(filter(None, texts)), turns

    @property
    def sampling(self) -> dict[str, Any]:
        return {
            key: value for key, value in self.settings.given.items() if key in ("temperature", "max_tokens")
        }

    def options(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """For `model`, from all that the app's own was to be sent beside its messages."""
        assert self.model
        tools = [tool for tool in asked.get("tools") or () if isinstance(tool, Mapping)]
        own = options_for(self.model, tools, asked, asked)
        own["stop"] = own.get("stop") or asked.get("stop_sequences")
        own["temperature"] = asked.get("temperature")
        limit = next((asked[key] for key in LIMITS if (asked.get(key) or 0) > 0), None)
        if model_name(self.model).startswith(LOCAL):
            own["max_tokens"] = limit or getattr(self.model, "max_tokens", None) or STUDENT_TOKENS
            # Samples that cannot differ would teach nothing.
            if (job := job_of()) and job.origin == "rollout":
                own["temperature"] = own["temperature"] or None
        else:
            most = (self.model.profile or {}).get("max_output_tokens")
            own["max_tokens"] = min(limit, most) if limit and most else limit
            choice = asked.get("tool_choice")
            is_single = isinstance(choice, Mapping) and choice.get("disable_parallel_tool_use")
            parallel = False if is_single else asked.get("parallel_tool_calls")
            own["parallel_tool_calls"] = parallel if own.get("tools") else None
            # What the app asked of its own model may be more than this one takes.
            own["drop_params"] = self.settings.temperature is None or None
        return {key: value for key, value in (own | self.sampling).items() if value is not None}


def followed_by(content: Any, text: str) -> Any:
    """A block of its own leaves the app's blocks as they are, with any marks for a provider's cache."""
    if not (text and content):
        return content or text
    if isinstance(content, str):
        return f"{content}\n\n{text}"
    return [*content, {"type": "text", "text": f"\n\n{text}"}]
