"""The task that a chat request sets an agent or a team."""

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Message, Task, digest
from mapl_flow.core.text.templates import placeholders
from mapl_flow.models.agent import CALLER
from mapl_flow.runtime.replies import json_object
from mapl_flow.server.chat_request import ChatMessage, ChatRequest, unsupported
from mapl_flow.server.wire import ApiError
from mapl_flow.teams.team import Team

_SYSTEM = ("system", "developer")


def _task_in(messages: list[ChatMessage]) -> Task:
    """The last thing that the user said, after the turns before it."""
    said = [message for message in messages if message.role not in _SYSTEM]
    last = max((i for i, message in enumerate(said) if message.role == "user"), default=None)
    if last is None:
        return Task(messages[-1].text)
    return Task(said[last].text, messages=tuple(message.plain() for message in said[:last]))


def agent_task(team: Team, agent: str, messages: list[ChatMessage]) -> Task:
    """Two requests have one task, and so can be compared, only if they ask one agent the same."""
    task = _task_in(messages)
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    rest = [one.plain() for one in messages[last:] if one.has_image or one.role not in ("user", *_SYSTEM)]
    fields = {"agent": agent} if len(team.agents) > 1 else {}
    fields |= {"rest": digest(rest)} if rest else {}
    return Task(task.input, fields, (*_lead(messages), *task.messages))


def _lead(messages: list[ChatMessage]) -> list[Message]:
    system = "\n\n".join(message.text for message in messages if message.role in _SYSTEM)
    return [{"role": "system", "name": CALLER, "content": system}] if system else []


def team_task(team: Team, request: ChatRequest) -> Task:
    messages, fields = request.messages, request.fields or {}
    if [message.role for message in messages if message.role not in _SYSTEM][-1:] != ["user"]:
        raise ApiError(400, "A team answers the user, whose message must come last.", param="messages")
    if any(message.has_image for message in messages):
        raise unsupported("messages", f'A team reads text. Send images to one agent, as "{team.name}/AGENT".')
    # Any other column could reach a key of the graph's state, or a reward.
    named = {name.lower() for agent in team.agents.values() for name in placeholders(agent.prompt)}
    for name in fields:
        if name.lower() not in named - {"input", *map(str.lower, team.agents)}:
            raise ApiError(400, f'No prompt of "{team.name}" names a column "{name:.60}".', param="fields")
    for made in (made.function for message in messages for made in message.tool_calls or ()):
        made.arguments = made.arguments.strip() or "{}"
        if not made.arguments.startswith("{") or json_object(made.arguments) is None:
            raise ApiError(400, "A tool call's arguments must be a JSON object.", param="messages")
    task = _task_in(messages)
    task = Task(task.input, fields, (*_lead(messages), *task.messages))
    try:
        if team.check_task:
            team.check_task(task)
    except InputError as error:
        raise ApiError(400, f'{error} Send columns in "fields".', param="fields") from None
    return task
