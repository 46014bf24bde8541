"""What a row of a chat data set holds: a chat, an answer to a prompt, or a better and a worse answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mapl_flow.data.importers.chat_messages import Said, decoded, is_providers, read_messages, read_tools
from mapl_flow.data.readers.json_values import as_text, is_missing
from mapl_flow.data.readers.skipped import BadRowError
from mapl_flow.data.readers.typed_numbers import typed_number

_PAIRS = (
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("chosen", "rejected"),
)
_CHATS = ("messages", "conversations", "conversation")
_THREADS = ("conversation_id", "thread_id", "session_id", "chat_id")
_USERS = ("user_id", "userid", "user", "username", "customer_id")
_SETTINGS = ("parallel_tool_calls", "tool_choice", "chat_template_kwargs", "response_format")
# As in Anthropic's HH-RLHF, and the many data sets that copy it.
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
# What pandas and datasets write in a table's cell for a list of messages.
_PYTHON_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': ")


@dataclass(frozen=True)
class Chat:
    """Messages before `start` are the prompt: what the model was shown, and not what it said."""

    said: list[Said]
    start: int = 0


@dataclass(frozen=True)
class ChatRow:
    """One chat, or two of which the first was preferred."""

    chats: tuple[Chat, ...]
    label: float | None
    tools: tuple[dict[str, Any], ...]
    settings: dict[str, Any]
    model: str | None
    # What the row calls its conversation. A mere "id" may only number the rows of a file.
    thread: str | None
    id: str | None
    user: str | None


def recognise(value: Any) -> str | None:
    """The name of a row's format."""
    if not isinstance(value, dict):
        return None
    value = _filled(value)
    labelled = "label" in value or "kto_tag" in value
    if "preferred_output" in value:
        return "OpenAI preference"
    if "chosen_messages" in value:
        return "LLaMA-Factory preference"
    if "conversations" in value:
        return "ShareGPT"
    if "instruction" in value and ("output" in value or "chosen" in value):
        return "Alpaca"
    if "chosen" in value or "rejected" in value:
        return "TRL preference"
    if "completion" in value:
        return "TRL unpaired" if labelled else "prompt and completion"
    if "messages" in value or isinstance(value.get("conversation"), list):
        listed = value["messages"] if isinstance(value.get("messages"), list) else ()
        is_anthropics = any("role" in one for one in listed if is_providers(one))
        return "labelled chat" if labelled else "Anthropic messages" if is_anthropics else "OpenAI chat"
    return "OpenAI Responses" if _items(value) else None


def _items(row: dict[str, Any]) -> list[Any]:
    """The input and output of a Responses API request. Messages with no answer among them are a task."""
    given, output = decoded(row.get("input")), decoded(row.get("output"))
    items = [*(given if isinstance(given, list) else [_message("user", row["input"])] if given else ())]
    items += output if isinstance(output, list) else ()
    are_items = all(isinstance(item, dict) and item.keys() & {"role", "type"} for item in items)
    if not (
        given and are_items and any(one.get("role") == "assistant" or is_providers(one) for one in items)
    ):
        return []
    return items if isinstance(output, list) or not output else [*items, _message("assistant", row["output"])]


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    """With its keys as a table's are read. A table of mixed rows gives each of them every column."""
    row = {key: value for key, value in row.items() if not is_missing(value)}
    row = {key.strip().lower(): value for key, value in row.items()} | row
    no_pair = not (row.get("chosen") or row.get("rejected")) and any(map(row.get, ("completion", *_CHATS)))
    return {k: v for k, v in row.items() if not (no_pair and k in ("chosen", "rejected"))}


def read(row: dict[str, Any]) -> ChatRow:
    row = _filled(row)
    if "preferred_output" in row and isinstance(request := decoded(row.get("input")), dict):
        row = row | request
    elif recognise(row) == "OpenAI Responses":
        if row.get("previous_response_id"):
            raise BadRowError('its earlier turns are not in it, only their "previous_response_id"')
        if row.get("status") not in (None, "completed"):
            raise BadRowError('its "status" is not "completed"')
        row = {"system": row.get("instructions"), **row, "messages": _items(row)}
    pair = next((keys for keys in _PAIRS if keys[0] in row or keys[1] in row), None)
    label = None if pair else _label(row)
    if pair:
        chats = _pair(row, *pair)
    elif "completion" in row or not any(key in row for key in _CHATS):
        chats = (_answered(row, _prompt(row), row.get("completion", row.get("output"))),)
    else:
        said = read_messages(_with_system(row, _prompt(row)))
        chats = (Chat(said, 0 if label is None else last_question(said) + 1),)
    return ChatRow(
        chats,
        label,
        read_tools(row.get("tools") or row.get("functions")),
        {key: _setting(key, row[key]) for key in _SETTINGS if row.get(key) is not None},
        row["model"] if isinstance(row.get("model"), str) else None,
        next((as_text(row[key]) for key in _THREADS if row.get(key)), None),
        as_text(row["id"]) if "id" in row else None,
        next((as_text(row[key]) for key in _USERS if row.get(key)), None),
    )


def _setting(key: str, value: Any) -> Any:
    """Anthropic and the Responses API each have their own way to name a choice of tool."""
    if key != "tool_choice" or not isinstance(value, dict):
        return value
    if value.get("name"):
        return {"type": "function", "function": {"name": value["name"]}}
    return {"auto": "auto", "any": "required", "none": "none"}.get(str(value.get("type")), value)


def last_question(said: list[Said]) -> int:
    """The index of the last user's message that has an answer after it, or -1."""
    answer = max((index for index, one in enumerate(said) if one.role == "assistant"), default=0)
    return max((index for index in range(answer) if said[index].role == "user"), default=-1)


def _label(row: dict[str, Any]) -> float | None:
    label = row.get("label", row.get("kto_tag"))
    if label in (None, ""):
        return None
    if (reward := typed_number(str(label))) not in (0, 1):
        raise BadRowError("its label is neither true nor false")
    return reward


def _prompt(row: dict[str, Any]) -> list[Any]:
    if "prompt" in row and ("completion" in row or "chosen" in row) and "conversations" not in row:
        return [*_history(row), *_as_messages(row["prompt"], "user")] if row["prompt"] else []
    if key := next((key for key in _CHATS if key in row), None):
        if not isinstance(listed := decoded(row[key]), list):
            raise BadRowError("its messages are not a list")
        return listed
    parts = [row.get(key, "") for key in ("instruction", "question", "input")]
    asked = [as_text(part) for part in parts if part not in ("", [], {})]
    return [*_history(row), _message("user", "\n".join(asked))] if asked else []


def _history(row: dict[str, Any]) -> list[Any]:
    history = decoded(row.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise BadRowError('its "history" is not a list of questions with their answers')
    return [_message(*one) for turn in history for one in zip(("user", "assistant"), turn, strict=True)]


def _message(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _as_messages(value: Any, role: str) -> list[Any]:
    """An answer may itself be JSON, so text counts as messages only if each has a speaker."""
    parsed = decoded(value)
    listed = [decoded(item) for item in parsed] if isinstance(parsed, list) else [parsed]
    if listed and all(map(_is_message, listed)):
        return listed
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        raise BadRowError("its messages are written as Python prints them, and not as JSON")
    if isinstance(value, str) and _SPEAKER.match(value):
        _, *parts = _SPEAKER.split(value)
        return [_message(*one) for one in zip(parts[::2], parts[1::2], strict=True) if one[1]]
    return value if isinstance(value, list) else [_message(role, value)] if value is not None else []


def _is_message(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def _with_system(row: dict[str, Any], messages: list[Any]) -> list[Any]:
    system = row.get("system") or row.get("system_prompt")
    if not system or (messages and read_messages(messages[:1])[0].role in ("system", "developer")):
        return messages
    return [_message("system", system), *messages]


def _answered(row: dict[str, Any], prompt: list[Any], answer: Any) -> Chat:
    if not prompt:
        raise BadRowError("it has no prompt")
    if answer in (None, "", []):
        raise BadRowError("it has no answer")
    asked = row.get("prompt", row.get("instruction"))
    if isinstance(answer, str) and isinstance(asked, str) and decoded(asked) is asked:
        # The answer to a plain text is plain text, whatever JSON it looks like.
        answer = [_message("assistant", answer)]
    prompt = _with_system(row, prompt)
    said = read_messages([*prompt, *_as_messages(answer, "assistant")])
    start = len(read_messages(prompt))
    if start >= len(said) or said[start - 1].role == said[start].role == "assistant":
        raise BadRowError("its prompt ends with the first words of the answer")
    return Chat(said, start)


def _pair(row: dict[str, Any], better: str, worse: str) -> tuple[Chat, ...]:
    if row.get(better) is None or row.get(worse) is None:
        raise BadRowError(f'it does not have both "{better}" and "{worse}"')
    if row[better] == row[worse]:
        raise BadRowError("its two answers are the same")
    answers = [_as_messages(row[key], "assistant") for key in (better, worse)]
    # Whole chats, which need no prompt beside them, though they often have one.
    if any(one.role == "user" for one in read_messages(answers[0])):
        lead = _lead(row, answers[0])
        first, second = (read_messages(_with_system(row, [*lead, *answer])) for answer in answers)
        start = _shared_length([one.message for one in first], [one.message for one in second])
        chats = (Chat(first, start), Chat(second, start))
    elif prompt := _prompt(row):
        chats = (_answered(row, prompt, row[better]), _answered(row, prompt, row[worse]))
    else:
        chats = _split_texts(row, row[better], row[worse])
    if any(last_question(chat.said) >= chat.start for chat in chats):
        raise BadRowError("its two chats differ before their last answer")
    return chats


def _lead(row: dict[str, Any], chat: list[Any]) -> list[Any]:
    """The messages of the row's prompt that come before those which a whole chat starts with."""
    prompt = decoded(row.get("prompt"))
    if not isinstance(prompt, list):
        return []
    return next((prompt[:i] for i in range(len(prompt)) if prompt[i:] == chat[: len(prompt) - i]), [])


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _split_texts(row: dict[str, Any], better: Any, worse: Any) -> tuple[Chat, Chat]:
    """The prompt is the words that both texts start with."""
    shared = (
        better[: _shared_length(better, worse)] if isinstance(better, str) and isinstance(worse, str) else ""
    )
    end = max(shared.rfind(" "), shared.rfind("\n"))
    if end <= 0:
        raise BadRowError("it has no prompt")
    prompt = [_message("user", shared[:end])]
    return _answered(row, prompt, better[end:]), _answered(row, prompt, worse[end:])
