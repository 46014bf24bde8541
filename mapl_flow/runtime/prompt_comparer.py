"""Whether two calls were asked the same thing, and if not, where they part."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from mapl_flow.core.records import Call, Message, Run
from mapl_flow.core.redaction import Cleaner, Redact
from mapl_flow.runtime.sandbox.known_tools import without_random_files

_SHOWN = 40
_IDS = ("id", "call_id", "tool_use_id", "index")


class Comparer:
    """Ids are left out. A prompt may hold text that is already redacted, so it is tried both ways."""

    def __init__(self, redact: Redact | None, normalize: Callable[[str], str] | None) -> None:
        self._cleaners = [Cleaner(), Cleaner(redact)] if redact else [Cleaner()]
        self._normalizer = Cleaner(lambda text: (normalize or str)(without_random_files(text)))
        self.normalize = normalize

    def logged(self, call: Call) -> list[Any]:
        """The parts of a call's question, in a form that can be compared."""
        return self._parts(call, self._cleaners[0])

    def forms(self, call: Call) -> Iterator[list[Any]]:
        return (self._parts(call, cleaner) for cleaner in self._cleaners)

    def difference(self, logged: Call, call: Call) -> str:
        old, new = self.logged(logged), self._parts(call, self._cleaners[-1])
        if call.kind != "model":
            return f"{'its options' if call.kind == 'choice' else 'its arguments'} {_contrast(old, new)}"
        if old[0] != new[0]:
            return f"its tools {_contrast(old[0], new[0])}"
        for number, (was, now) in enumerate(zip(old[1:], new[1:], strict=False), 1):
            if was != now:
                same_form = {**was, "content": None} == {**now, "content": None}
                contrast = _contrast(was["content"], now["content"]) if same_form else _contrast(was, now)
                return f"message {number} ({now['role']}) {contrast}"
        return f"it had {len(old) - 1} messages, and now has {len(new) - 1}"

    def outputs(self, logged: Run, run: Run) -> tuple[str, ...]:
        """How the answers of two runs differ, if they do."""
        old, new = (self._normalizer.text(self._cleaners[-1].text(one.output)) for one in (logged, run))
        same = old == new or logged.output == run.output
        return () if same else (f"With the same calls, the output {_contrast(old, new)}.",)

    def _parts(self, call: Call, cleaner: Cleaner) -> list[Any]:
        if call.kind == "choice":
            odds = [round(p, 9) for p in call.settings["probabilities"]]
            return [self._normalizer.data(cleaner.data(call.settings["options"])), odds]
        if call.kind == "tool":
            return [_function(made) for made in self._normalizer.messages(cleaner.messages(call.tool_calls))]
        messages = self._normalizer.messages(cleaner.messages(call.messages))
        # Through JSON, as the logged one has been.
        tools = json.loads(json.dumps(cleaner.tools(call.tools), default=str))
        # Some libraries keep their tools in a set, whose order differs in each process.
        tools = sorted(map(_tool, tools), key=lambda tool: str(tool.get("name")))
        return [self._normalizer.data(tools), *map(_without_ids, messages)]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The same in OpenAI's form and in Anthropic's."""
    own = tool.get("function", tool)
    return {"parameters" if key == "input_schema" else key: value for key, value in own.items()}


def _without_ids(message: Message) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = [_block(block) for block in content]
    calls = [_function(made) for made in message.get("tool_calls", ())]
    return {"role": message["role"], "name": message.get("name"), "content": content, "tool_calls": calls}


def _block(block: Any) -> Any:
    return {key: one for key, one in block.items() if key not in _IDS} if isinstance(block, dict) else block


def _function(made: Message) -> list[Any]:
    arguments = made["function"]["arguments"]
    with suppress(TypeError, ValueError):
        arguments = json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    return [made["function"]["name"], arguments]


def _contrast(old: Any, new: Any) -> str:
    was, now = (one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in (old, new))
    parted = (i for i, (a, b) in enumerate(zip_longest(was, now)) if a != b)
    start = max(next(parted, 0) - _SHOWN // 2, 0)

    def shown(text: str) -> str:
        part = text[start : start + 2 * _SHOWN]
        before, after = "..." * bool(start), "..." * (len(text) > start + 2 * _SHOWN)
        return json.dumps(before + part + after, ensure_ascii=False)

    return f"read {shown(was)} and now {shown(now)}"
