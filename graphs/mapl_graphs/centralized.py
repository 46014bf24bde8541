import json
from collections.abc import Mapping, Sequence
from typing import Unpack

from langchain_core.messages import AIMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Task
from mapl_flow.models.agent import Agent
from mapl_flow.runtime.scopes import AGENT_KEY
from mapl_flow.teams.team import Team, by_name
from mapl_graphs.building import BEGIN, Common, TeamBuilder, Update, answers_of, structure
from mapl_graphs.prompts import Briefing, warn_if_blind
from mapl_graphs.sections import BLANK, read_sections, tags_for
from mapl_graphs.state import TeamState, task_in
from mapl_graphs.tool_loop import is_runnable

_WRITER = "all-roles"
_LOCAL_MAX_TOKENS = 256


@structure
def centralized(agents: Sequence[Agent], **common: Unpack[Common]) -> Team:
    """One model call sees every role's prompt, and writes all roles in tagged sections.

    `agents` are the roles, and are the keys of `outputs`. The team's one agent is named all-roles.
    """
    roles = list(by_name(agents))
    if not roles:
        raise InputError("A team needs at least one agent.")
    writer = _writer(agents)
    for agent in agents:
        warn_if_blind(agent)

    def briefs_and_tags(task: Task) -> tuple[str, dict[str, str]]:
        briefs = "\n\n".join(_brief(agent, task) for agent in agents)
        return briefs, tags_for(roles, f"{briefs}{task.messages}")

    def prompt(task: Task, _: Mapping[str, str]) -> str:
        briefs, tags = briefs_and_tags(task)
        form = "\n".join(f"<{tag}>{BLANK}</{tag}>" for tag in tags.values())
        return f"Answer for each of these roles.\n\n{briefs}\n\nPut each answer between its tags:\n{form}"

    def read(state: TeamState, reply: AIMessage) -> Update:
        _, tags = briefs_and_tags(task_in(state))
        return {"outputs": read_sections(str(reply.text), tags)}

    builder = TeamBuilder([writer], common)
    builder.add_call(_WRITER, writer, builder.asking(prompt), read, after=[BEGIN])
    return builder.finish([_WRITER], answers_of(agents), roles=roles)


def _brief(role: Agent, task: Task) -> str:
    # A provider's own tool calls would belong to no role, so bare schemas are called in the role's text.
    schemas = [convert_to_openai_tool(tool) for tool in role.tools if not is_runnable(tool)]
    tools = f'Write each call as {{"name": ..., "arguments": ...}}. Tools: {json.dumps(schemas)}'
    parts = [f"Role {role.name}:", role.system, tools if schemas else "", Briefing().prompt(role, task, {})]
    return "\n".join(filter(None, parts))


def _writer(roles: Sequence[Agent]) -> Agent:
    """The first role's model and settings, with room for every role's answer."""
    first = roles[0]
    for role in roles:
        if role.name.casefold() == _WRITER:
            raise InputError(f'"{role.name}" is the name of the agent that writes all roles. Choose another.')
        if (role.model, role.api_base) != (first.model, first.api_base):
            raise InputError(
                f'One model writes all roles of a centralized team, and "{first.name}" and "{role.name}" '
                "have different ones. Give them the same model and api_base."
            )
    limits = [role.max_tokens or (_LOCAL_MAX_TOKENS if role.is_local else 0) for role in roles]
    # At worst, each byte of a tag is a token.
    for_tags = sum(len(f"<{role.name}_2>\n\n</{role.name}_2>\n".encode()) for role in roles)
    tools = [tool for role in roles for tool in role.tools if is_runnable(tool)]
    return first.model_copy(
        update={
            "name": _WRITER,
            "metadata": {**(first.metadata or {}), AGENT_KEY: _WRITER},
            "system": None,
            "prompt": "{input}",
            # What ends one role's answer would cut off the roles after it.
            "stop": None,
            "tools": [tool for index, tool in enumerate(tools) if tool not in tools[:index]],
            "max_tokens": sum(limits) + for_tags if all(limits) else None,
            "frozen": all(role.frozen for role in roles),
        }
    )
