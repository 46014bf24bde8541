"""What is taken out of a run before it is stored: secrets always, and whatever a user's function removes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from mapl_flow.core.call_marks import EMBEDDING, LOOKUP
from mapl_flow.core.credentials import HIDDEN, LEAST_SECRET, hide, known_secrets, names_a_key, secrets_within
from mapl_flow.core.errors import InputError
from mapl_flow.core.prefixes import LEAST_ITEMS, Prefixes
from mapl_flow.core.records import (
    Call,
    Correction,
    Feedback,
    Finding,
    Message,
    Preference,
    Run,
    Task,
    changed,
)
from mapl_flow.core.team_redaction import REDACTED, named, recorded_with, unknown_redact
from mapl_flow.core.team_redaction import Redact as Redact
from mapl_flow.core.team_redaction import redact_of as redact_of

L = TypeVar("L", bound=Feedback | Preference | Correction)

# Keys of a message whose values give it its form, or tie it to another message.
_FORM = frozenset(("$", "role", "type", "id", "tool_call_id", "call_id", "status"))
_PARTS = frozenset(("content", "tool_calls", "invalid_tool_calls", "function"))
_NAMED = frozenset(("args", "input", "additional_kwargs", "response_metadata", "usage_metadata"))
_ROLES = ("system", "developer", "user", "human", "assistant", "ai", "tool")
_SCHEMA_DATA = frozenset(("title", "description", "enum", "const", "default", "examples", "pattern"))
_SCHEMA_NAMES = ("properties", "$defs", "definitions")
_LABEL_TEXTS = ("text", "tool_calls", "comment", "error")
# A smaller number is a count or a price, and not a phone or a card.
_LEAST_PERSONAL_NUMBER = 1_000_000


class Cleaner:
    """Make one for a run or a batch, as it remembers each text. `seen` may outlive it.

    All that is stored passes `run` or `label`, which add the team's own function to the one that is given.
    """

    def __init__(self, redact: Redact | None = None, seen: Prefixes[Any] | None = None) -> None:
        self._redact, self._seen = redact, seen
        self._texts: dict[str, str] = {}
        # By identity, as a chat's calls share their messages. Holding each one keeps its id its own.
        self._messages: dict[int, tuple[Message, Message]] = {}
        self._secrets = known_secrets()
        self._by_team: dict[str | None, Cleaner] = {}

    def of(self, team: str | None) -> "Cleaner":
        """With that team's function too, or with every team's if the team is not known."""
        if (redact := redact_of(team, self._redact)) == self._redact:
            return self
        if team not in self._by_team:
            self._by_team[team] = Cleaner(redact, self._seen)
        return self._by_team[team]

    def run(self, run: Run) -> Run:
        if (own := self.of(run.team)) is not self:
            return own.run(run)
        task, is_marked = run.task, run.team in named and named[run.team].target
        return changed(
            run,
            tags=tuple(dict.fromkeys([*run.tags, REDACTED])) if is_marked else run.tags,
            task=Task(self.text(task.input), self.named(task.fields), self.messages(task.messages)),
            error=run.error and self.text(run.error),
            output=self.text(run.output),
            outputs={agent: self.text(text) for agent, text in run.outputs.items()},
            calls=tuple(map(self.call, run.calls)),
            feedback=tuple(self.label(one, run.team) for one in run.feedback),
            corrections=tuple(self.label(one, run.team) for one in run.corrections),
            blame=run.blame and self.finding(run.blame),
            drift=tuple(map(self.text, run.drift)),
            _start=self._start(run.start),
        )

    def label(self, given: L, team: str | None = None) -> L:
        texts = {name: text for name in _LABEL_TEXTS if (text := getattr(given, name, None))}
        if not texts:
            return given
        own = self.of(team)
        clean: dict[str, Any] = {
            name: own.messages(text) if name == "tool_calls" else own.text(text)
            for name, text in texts.items()
        }
        return replace(given, **clean)

    def finding(self, found: Finding) -> Finding:
        return replace(found, repair=found.repair and self.text(found.repair))

    def call(self, call: Call) -> Call:
        raw = {key: part for key, part in (call.raw or {}).items() if key != "vectors"}
        clean = changed(
            call,
            error=call.error and self.text(call.error),
            messages=self.messages(call.messages),
            tools=self.tools(call.tools),
            output=self.text(call.output),
            reasoning=call.reasoning and self.text(call.reasoning),
            tool_calls=self.messages(call.tool_calls),
            settings=self.named(call.settings) if call.kind == "choice" else self._settings(call.settings),
            _raw=call.raw and self.named(raw),
        )
        if call.raw and clean.raw and "vectors" in call.raw:
            # A pattern may match their base64 by chance. But an embedding gives away the text that it is of.
            is_telling = call.settings.get(LOOKUP) == EMBEDDING and clean.tool_calls != call.tool_calls
            clean = replace(clean, _raw=None if is_telling else {**clean.raw, "vectors": call.raw["vectors"]})
        # Token ids spell out the text that was taken away.
        if (call.prompt_ids, call.completion_ids, call.logprobs) == (None, None, None) or clean == call:
            return clean
        return replace(clean, prompt_ids=None, completion_ids=None, logprobs=None)

    def text(self, text: str) -> str:
        if (clean := self._texts.get(text)) is not None:
            return clean
        clean = hide(text, self._secrets)
        if self._redact and clean:
            try:
                clean = self._redact(clean)
            except Exception as error:
                # Its message may quote the text.
                raise InputError(f"The redact function raised {type(error).__name__}.") from None
            if not isinstance(clean, str):
                raise InputError(f"The redact function must return text, not a {type(clean).__name__}.")
        self._texts[text] = clean
        return clean

    def messages(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        return tuple(self._each(messages, self._message_once)) if messages else ()

    def _message_once(self, message: Message) -> Message:
        if id(message) not in self._messages:
            self._messages[id(message)] = (message, self._message(message))
        return self._messages[id(message)][1]

    def tools(self, schemas: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        """A function's schema is code. A provider's own tool, such as an MCP server, may carry a key."""
        return tuple(schema if "function" in schema else Cleaner().data(schema) for schema in schemas)

    def _settings(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        form = settings.get("response_format")
        return {**settings, "response_format": self._schema(form)} if form else settings

    def _schema(self, part: Any, *, has_names: bool = False) -> Any:
        """An app may write a user's data into the form of an answer. Its names and types are code."""
        if isinstance(part, list):
            return [self._schema(one) for one in part]
        if not isinstance(part, Mapping):
            return part
        return {
            key: self.data(one)
            if key in _SCHEMA_DATA and not has_names
            else self._schema(one, has_names=key in _SCHEMA_NAMES and not has_names)
            for key, one in part.items()
        }

    def named(self, value: Any) -> Any:
        """Data whose own keys are names in a program, such as a state or a tool's arguments."""
        if not isinstance(value, Mapping) or "$" in value:
            return self.data(value)
        return {key: self._entry(key, item) for key, item in value.items()}

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return self._each(value, self.data)
        if isinstance(value, Mapping):
            if value.get("$") == "message" or (value.get("role") in _ROLES and "content" in value):
                return self._message(value)
            if "$" in value and value.keys() <= {"$", "class", "name", "of", "fields"}:
                return {k: self.named(v) if k in ("of", "fields") else v for k, v in value.items()}
            return {self.data(key): self._entry(key, item) for key, item in value.items()}
        if self._redact and type(value) is int and abs(value) >= _LEAST_PERSONAL_NUMBER:
            return value if (clean := self.text(str(value))) == str(value) else clean
        return value

    def _each(self, items: Sequence[Any], clean: Callable[[Any], Any]) -> list[Any]:
        if not self._seen or len(items) < LEAST_ITEMS:
            return [clean(item) for item in items]
        return self._seen.fold(items, lambda _, item: clean(item), (clean.__name__, self._redact))[0]

    def _entry(self, key: Any, value: Any) -> Any:
        if isinstance(value, str | list | tuple) and names_a_key(str(key)):
            # A trace has each header as a list.
            return HIDDEN if isinstance(value, str) else [self._entry(key, item) for item in value]
        return self.data(value)

    def _message(self, part: Any) -> Any:
        """A message, or one of its blocks or tool calls. What lies deeper is data."""
        if isinstance(part, list | tuple):
            return [self._message(item) for item in part]
        if not isinstance(part, Mapping):
            return self.data(part)
        # A name is an agent's or a tool's, unless a person wrote the message.
        by_person = part.get("role", part.get("type")) in ("user", "human")
        clean = {}
        for key, value in part.items():
            if value in (None, "", [], {}) and key != "artifact" and part.get("$") == "message":
                continue
            if (key in _FORM or (key == "name" and not by_person)) and isinstance(value, str | None):
                clean[key] = value
            elif key in ("arguments", "args") and isinstance(value, str):
                clean[key] = self.json_text(value)
            elif key in _PARTS:
                clean[key] = self._message(value)
            else:
                clean[key] = self.named(value) if key in _NAMED else self._entry(key, value)
        return clean

    def json_text(self, text: str) -> str:
        """JSON is redacted value by value, so that it stays JSON and escapes hide nothing."""
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            return self.text(text)
        clean = self.named(arguments)
        return text if clean == arguments else json.dumps(clean, ensure_ascii=False)

    def _start(self, part: Any) -> Any:
        if isinstance(part, list):
            return [self._start(item) for item in part]
        if not isinstance(part, Mapping):
            return part
        data = ("input", "values", "config", "metadata", "context")
        return {key: self.named(item) if key in data else self._start(item) for key, item in part.items()}


def clean_label(label: L, run: Run | None, store: str | None = None) -> L:
    """For feedback that comes apart from its run. Without the run, `store` is the name of its store."""
    if run is None:
        given = [redact for (name, _), redact in list(recorded_with.items()) if name == store]
        return Cleaner(redact_of(None, *given)).label(label)
    has_text = any(getattr(label, name, None) for name in _LABEL_TEXTS)
    if has_text and REDACTED in run.tags and run.team not in named:
        raise InputError(unknown_redact(run.team))
    return Cleaner(recorded_with.get((run.store or store, run.team))).label(label, run.team)


def without_keys_of(error: BaseException, text: str) -> str:
    """A provider's error may quote the key of the request that it refused."""
    try:
        request = error.request  # type: ignore[attr-defined]
        sent = {"headers": dict(request.headers), "url": str(request.url)}
    except Exception:
        return text
    return hide(text, (secret for secret in secrets_within(sent) if len(secret) >= LEAST_SECRET))
