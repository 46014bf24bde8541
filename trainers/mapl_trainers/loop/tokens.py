"""From a run's calls to the tokens that an agent trains on."""

from collections.abc import Iterable

from mapl_flow.core.answers import as_message, is_cut_off
from mapl_flow.core.errors import CallError, InputError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call
from mapl_flow.models.agent import Agent
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.requests import Example
from mapl_flow.models.engine.turns.template import UnwritableError
from mapl_flow.runtime.replies import NUMBER_LIST
from mapl_flow.teams.team import Team


def trainable_agents(team: Team) -> list[Agent]:
    agents = [agent for agent in team.agents.values() if agent.trainable]
    if not agents:
        raise InputError(
            f'Team "{team.name}" has no agent that can be trained. Give one a model that starts with local/, '
            "and do not freeze it. Or have one take over a role: mapl-flow train sft TEAM --student MODEL"
        )
    return agents


def adapter_name(agent: Agent) -> str:
    return agent.adapter or agent.name


def by_adapter(agents: Iterable[Agent]) -> list[list[Agent]]:
    """The agents that share each adapter. Its name is a folder's, so the case is ignored."""
    shared = list(grouped((adapter_name(agent).casefold(), agent) for agent in agents).values())
    for first, other in ((own[0], other) for own in shared for other in own):
        if (other.model, other.weights.adapter) != (first.model, first.weights.adapter):
            raise InputError(
                f'Agents "{first.name}" and "{other.name}" share the adapter "{adapter_name(first)}". They '
                "need the same model, and to start from base or a version in which they shared it."
            )
    return shared


def to_example(call: Call, agent: Agent, temperature: float = 1.0) -> Example:
    """The sampled ids if the agent's model made the call, as its text may encode to other tokens.

    Raises CallError for a call that this model cannot read whole, and InputError for one that its chat
    template has no way to write.
    """
    if call.model == agent.model and call.prompt_ids and call.completion_ids:
        ids, allowed = call.completion_ids, []
        if form := call.settings.get(NUMBER_LIST):
            allowed = [chat_format(agent.model).numbers.after(form, ids[:i]) for i in range(len(ids))]
        return Example(call.prompt_ids, ids, temperature, tuple(allowed))
    chat = chat_format(agent.model)
    if not call.messages:
        raise CallError("the log has no prompt for a call")
    try:
        prompt, completion = chat.encode_turn(
            call.messages, as_message(call), call.tools, agent.template_kwargs, finished=not is_cut_off(call)
        )
    except UnwritableError as error:
        # To leave all such answers out would teach the agent only a part of its job.
        raise InputError(
            f'Agent "{agent.name}" cannot learn from its logs. {error} Choose another model. '
            "The manual's page on open models says what each can do."
        ) from None
    if len(prompt) + len(completion) > chat.context:
        raise CallError(f'a call is longer than the {chat.context} tokens that "{agent.model}" reads')
    if not completion:
        raise CallError("a call was cut off before its first token")
    return Example(prompt, completion, temperature)
