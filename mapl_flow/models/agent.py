"""An agent: a named model with its settings, as a LangChain chat model."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from langchain_core.caches import BaseCache
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage, SystemMessage
from langchain_core.outputs import LLMResult
from langchain_core.prompt_values import ChatPromptValue, PromptValue
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr, SecretStr, ValidationError, field_validator

from mapl_flow.core.credentials import remember_within
from mapl_flow.core.errors import CallError, SettingError, explain_invalid, suggest
from mapl_flow.core.process.threads import run_on_loop, wait_for
from mapl_flow.core.records import LOCAL, Call, Message
from mapl_flow.core.text.limits import STUDENT_TOKENS
from mapl_flow.models.agent_weights import Source, Weights
from mapl_flow.models.api import client, draws, vllm
from mapl_flow.models.api.endpoint import Endpoint
from mapl_flow.models.api.offers import IF_TAKEN
from mapl_flow.models.chat_model import ReplyingModel, RunManager
from mapl_flow.models.engine import chat_format
from mapl_flow.models.local_call import LocalCall
from mapl_flow.models.profiles import estimated_tokens, profile_of
from mapl_flow.models.streams import OnPiece
from mapl_flow.runtime.job_scope import JobScope, job_of, watcher_of
from mapl_flow.runtime.replies import Reply, logged_settings, to_openai
from mapl_flow.runtime.revisions.chat_models import revise_chat_models
from mapl_flow.runtime.revisions.revision import Revision
from mapl_flow.runtime.scopes import AGENT_KEY, RunningTeam, teams_of

# A first system message of this name adds to the agent's own, which any other takes the place of.
CALLER = "mapl_flow_caller"
# A name is also a graph node and a folder.
_NAME = re.compile(r"[^\W_]([\w .-]{0,62}\w)?")
_SAMPLING_SETTINGS = ("temperature", "max_tokens", "top_p", "top_k", "stop", "seed")
_CONNECTION = ("api_base", "api_key", "timeout", "max_retries", "max_concurrency")
OWN_SETTINGS = (
    *("model", "system", "prompt", "tools", "chat_template_kwargs", "frozen", "adapter", *_SAMPLING_SETTINGS),
    *("served_by", "api_base", "api_key", "timeout", "max_retries", "max_concurrency"),
)


class Agent(ReplyingModel):
    """`invoke` is exactly one model call. The `prompt` template belongs to the node that a structure makes.

    `model` is a litellm name, or `local/<hub id or folder>`. Other keyword arguments go to litellm.
    """

    name: str
    model: str = Field(min_length=1)
    system: str | None = None
    prompt: str = "{input}"
    tools: Sequence[Any] = ()
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    max_tokens: int | None = Field(default=None, ge=1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=1)
    stop: list[str] | str | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    frozen: bool = False
    adapter: str | None = None
    # LangChain's global cache knows nothing of versions, and would give every sample the same answer.
    cache: BaseCache | bool | None = Field(default=False, exclude=True)

    served_by: str | None = Field(default=None, repr=False)
    api_base: str | None = Field(default=None, repr=False)
    api_key: SecretStr | None = Field(default=None, exclude=True, repr=False)
    timeout: float = Field(default=120, gt=0)
    max_retries: int = Field(default=4, ge=0)
    max_concurrency: int = Field(default=8, ge=1)

    _weights: Weights = PrivateAttr(default_factory=Weights)
    # The agent that the team declares, if this one is a student in its role.
    _teacher: "Agent | None" = PrivateAttr(default=None)
    # Whether it answers in place of a chat model of the app's own, as the team declares no such agent.
    _takes_over: bool = PrivateAttr(default=False)
    # For an agent of a team that follows its live version.
    _source: Source | None = PrivateAttr(default=None)
    # Whether this copy is for one call, whose weights have been looked up.
    _is_settled: bool = PrivateAttr(default=False)
    # Some tools, and their schemas.
    _converted: tuple[list[Any], list[dict[str, Any]]] = PrivateAttr(default=([], []))

    def __init__(self, name: str, model: str | None = None, **settings: Any) -> None:
        if model is not None:
            settings["model"] = model
        # litellm's own name for it would start a second layer of retries.
        if "num_retries" in settings:
            settings["max_retries"] = settings.pop("num_retries")
        others = {key: settings.pop(key) for key in list(settings) if key not in type(self).model_fields}
        local = str(settings.get("model", LOCAL)).startswith(LOCAL)
        for key in others.keys() - (client.litellm_arguments() if others and not local else {"tool_choice"}):
            choices = suggest(key, OWN_SETTINGS)
            more = "" if local else " So are litellm's arguments, and a provider's own go under extra_body."
            raise SettingError(key, f'Agent "{name}" has no setting "{key}". {choices}{more}')
        try:
            super().__init__(name=name, **settings)
        except ValidationError as error:
            key, problem = explain_invalid(error, OWN_SETTINGS)
            raise SettingError(key, f'Agent "{name}": "{key}" {problem}') from None
        if self.served_by and not self.is_local:
            raise SettingError(
                "served_by", f'Agent "{name}": "served_by" goes with a local/ model. Use "api_base".'
            )
        self._others = others
        self.metadata = {**(self.metadata or {}), AGENT_KEY: name}
        addresses = {"api_base": self.api_base, "served_by": self.served_by}
        remember_within({"api_key": self.endpoint.api_key, **addresses, **others})

    @field_validator("name", "adapter")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and not _NAME.fullmatch(name):
            raise ValueError(
                "Use up to 64 letters, digits, spaces and . _ -, and start with a letter or digit"
            )
        return name

    @field_validator("api_base", "served_by")
    @classmethod
    def _check_api_base(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError("Start it with http:// or https://")
        try:
            # Asking for the port checks it. The error would quote a password that passes for one.
            _ = urlsplit(url or "").port
        except ValueError:
            raise ValueError("Check its port, and percent-encode any of / ? # [ ] in a password") from None
        return url

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: Sequence[Any]) -> Sequence[Any]:
        for tool in tools:
            if isinstance(tool, str):
                raise ValueError(
                    "Give each tool as a function, a LangChain tool or an OpenAI tool schema, "
                    "and in a team file as file.py:function"
                )
            convert_to_openai_tool(tool)
        return tools

    @property
    def is_local(self) -> bool:
        return self.model.startswith(LOCAL)

    @property
    def trainable(self) -> bool:
        return self.is_local and not self.frozen

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """Its `chat_template_kwargs`, over those that its version was trained with."""
        return {**self._weights.chat_template_kwargs, **self.chat_template_kwargs}

    def check(self) -> None:
        """Raise InputError for an unknown model, a missing key or extra, or a refused temperature."""
        if self.is_local and not self.served_by:
            chat_format(self.model)
        elif not self.is_local:
            client.check_endpoint(self.endpoint, self._others)
            if self.temperature is not None and IF_TAKEN not in self._others:
                client.check_temperature(self.endpoint, {**self._others, "temperature": self.temperature})

    def at_lowest_temperature(self) -> Self:
        """A copy at temperature 0, or at its model's own if the model refuses that."""
        cold = self.model_copy(update={"temperature": 0.0})
        return cold if self.is_local else cold.with_settings({IF_TAKEN: ("temperature",)})

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, strict: bool | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        schemas = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        if tool_choice in [schema["function"]["name"] for schema in schemas if "function" in schema]:
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        if tool_choice:
            kwargs["tool_choice"] = "required" if tool_choice in ("any", True) else tool_choice
        # Providers refuse an empty list.
        return self.bind(tools=schemas or None, **kwargs)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None, **_: Any
    ) -> int:
        """Exact for a model that runs here. LangChain's own way downloads GPT-2's tokenizer."""
        sent, schemas = to_openai(messages), [convert_to_openai_tool(tool) for tool in tools or ()]
        if self.is_local and not self.served_by:
            # A chat template may refuse a part of a conversation.
            with suppress(CallError):
                return len(chat_format(self.model).encode_prompt(sent, schemas, self.template_kwargs))
        return estimated_tokens(sent, schemas)

    def get_num_tokens(self, text: str) -> int:
        count = self.get_num_tokens_from_messages
        return count([HumanMessage(text)]) - count([HumanMessage("")])

    @property
    def weights(self) -> Weights:
        return self._weights

    @property
    def teacher(self) -> "Agent | None":
        return self._teacher

    @property
    def takes_over(self) -> bool:
        return self._takes_over

    @property
    def source(self) -> Source | None:
        return self._source

    def follow(self, source: Source) -> None:
        self._source = source

    def __getstate__(self) -> dict[Any, Any]:
        """A pickle holds no store, so it keeps the version that is live when it is made."""
        return self._as_in(self._source.pin()).__getstate__() if self._source else super().__getstate__()

    def _as_in(self, team: RunningTeam) -> "Agent":
        live: Agent = team.agents.get(self.name, self.declared.with_weights(Weights()))
        return (self if live.model == self.model else live).with_weights(live.weights)

    def with_weights(self, weights: Weights) -> Self:
        return self.with_private(_weights=weights, _source=None)

    def with_settings(self, settings: dict[str, Any]) -> Self:
        return self.with_private(_others={**self._others, **settings})

    @property
    def declared(self) -> "Agent":
        return self._teacher or self

    def as_student(self, model: str) -> "Agent":
        """Another model in this agent's role, with its prompts, tools and sampling settings."""
        teacher = self.declared
        kept = teacher.model_dump(include={"system", "prompt", *_SAMPLING_SETTINGS})
        kept |= {key: value for key, value in teacher.others.items() if key == "tool_choice"}
        if model.startswith(LOCAL):
            kept["max_tokens"] = teacher.max_tokens or STUDENT_TOKENS
            kept["chat_template_kwargs"] = teacher.chat_template_kwargs
        elif model.partition("/")[0] == teacher.model.partition("/")[0]:
            # Another provider is sent neither this one's key nor its own arguments.
            kept |= {key: getattr(teacher, key) for key in _CONNECTION} | dict(teacher.others)
        else:
            kept = {key: value for key, value in kept.items() if key not in ("top_k", "seed")}
        return Agent(self.name, model, tools=teacher.tools, **kept).with_private(_teacher=teacher)

    @classmethod
    def in_place_of(cls, name: str, model: str) -> "Agent":
        """It answers the calls that the app's own chat model would, under this recorded name."""
        # Only an agent with weights needs a name that can be a folder's.
        agent = cls(name if model.startswith(LOCAL) else "agent", model)
        agent.name, agent.metadata = name, {AGENT_KEY: name}
        return agent.with_private(_takes_over=True)

    @property
    def _llm_type(self) -> str:
        return "mapl-flow"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        settings = self.call_settings(None, {})
        return {"model": self.model, "tools": settings.get("tools"), **logged_settings(settings)}

    def _convert_input(self, model_input: LanguageModelInput) -> PromptValue:
        # Done here, before callbacks start, so that they see the messages that the model sees.
        messages = super()._convert_input(model_input).to_messages()
        if messages and isinstance(messages[0], SystemMessage) and messages[0].name == CALLER:
            both = "\n\n".join(filter(None, [self.system, str(messages[0].text)]))
            messages = [SystemMessage(both), *messages[1:]]
        elif self.system and not any(isinstance(message, SystemMessage) for message in messages):
            messages = [SystemMessage(self.system), *messages]
        return ChatPromptValue(messages=messages)

    def _reply_now(
        self, messages: Sequence[Message], settings: dict[str, Any], run_manager: RunManager
    ) -> Reply:
        watcher = watcher_of(run_manager)
        if self._is_served(messages, settings, run_manager):
            call = self._served_call(messages, settings, run_manager)
            reply = wait_for(lambda: run_on_loop("streams", call(None)), watcher)
        elif self.is_local:
            reply = self._local_call(messages, settings, run_manager).result(watcher)
        else:
            reply = wait_for(partial(client.complete, self.endpoint, messages, settings), watcher)
        return replace(reply, model=self.model)

    async def reply(
        self,
        messages: Sequence[Message],
        settings: dict[str, Any],
        run_manager: RunManager = None,
        on_piece: OnPiece | None = None,
    ) -> Reply:
        on_piece = None if self.disable_streaming is True else on_piece
        if self._is_served(messages, settings, run_manager):
            reply = await self._served_call(messages, settings, run_manager)(on_piece)
        elif self.is_local:
            call = await asyncio.to_thread(self._local_call, messages, settings, run_manager)
            reply = await (call.streamed(on_piece) if on_piece else call.aresult())
        else:
            future = client.complete(self.endpoint, messages, settings, on_piece)
            reply = await asyncio.wrap_future(future)
        return replace(reply, model=self.model)

    def call_settings(self, stop: list[str] | None, overrides: dict[str, Any]) -> dict[str, Any]:
        own = {
            **{name: getattr(self, name) for name in _SAMPLING_SETTINGS},
            "chat_template_kwargs": self.chat_template_kwargs or None,
            "tools": self._tool_schemas() if self.tools else None,
        }
        if most := overrides.get("max_completion_tokens"):
            # OpenAI's newer name. Sent with the agent's own limit, it would be refused.
            own["max_tokens"] = most if self.is_local else None
        merged = {**own, **self._others, **overrides, **({"stop": stop} if stop else {})}
        return {key: value for key, value in merged.items() if value is not None and key != "stream"}

    def _tool_schemas(self) -> list[dict[str, Any]]:
        """Kept, as converting is slow, and LangChain asks for the settings again to tell its callbacks."""
        tools, schemas = self._converted
        if list(map(id, tools)) != list(map(id, self.tools)):
            schemas = [convert_to_openai_tool(tool) for tool in self.tools]
            self._converted = list(self.tools), schemas
        return schemas

    @property
    def endpoint(self) -> Endpoint:
        key = self.api_key.get_secret_value() if self.api_key else None
        base = self.served_by or self.api_base
        return Endpoint(self.model, base, key, self.timeout, self.max_retries, self.max_concurrency)

    def _listed_in(self, run_manager: RunManager) -> "Agent":
        """This agent as the run's team has it, with that version's weights."""
        teams = [] if self._is_settled else teams_of(run_manager)
        listed = (team.agents.get(self.name) for team in teams)
        return next((one for one in listed if one and one.declared.model == self.declared.model), self)

    def own_revision(self) -> Revision | None:
        """What its version changes in a call that no team has changed."""
        weights = self._weights
        return Revision(weights.version, weights.settings) if weights.settings and self._is_settled else None

    def _with_its_settings(self, callbacks: Any) -> "Agent":
        """Outside its team's graph. The settings must be known before the call starts, as they shape it."""
        if self._listed_in(callbacks) is not self or self._is_settled:
            return self
        own = self._as_in(self._source.team_for(callbacks)) if self._source else self
        if not own.weights.settings:
            return self
        revise_chat_models()
        return own.with_private(_is_settled=True)

    async def _awith_its_settings(self, callbacks: Any) -> "Agent":
        find = partial(self._with_its_settings, callbacks)
        return await asyncio.to_thread(find) if self._source else find()

    def generate(self, messages: Any, stop: Any = None, callbacks: Any = None, **kwargs: Any) -> LLMResult:
        return BaseChatModel.generate(self._with_its_settings(callbacks), messages, stop, callbacks, **kwargs)

    async def agenerate(
        self, messages: Any, stop: Any = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        own = await self._awith_its_settings(callbacks)
        return await BaseChatModel.agenerate(own, messages, stop, callbacks, **kwargs)

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        own = self._with_its_settings((config or {}).get("callbacks"))
        return ReplyingModel.stream(own, input, config, **kwargs)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        own = await self._awith_its_settings((config or {}).get("callbacks"))
        chunks: Any = ReplyingModel.astream(own, input, config, **kwargs)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def _chat_model_stream_v3(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        own = self._with_its_settings((config or {}).get("callbacks"))
        return BaseChatModel._chat_model_stream_v3(own, input, config, **kwargs)  # noqa: SLF001

    async def _achat_model_stream_v3(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        own = await self._awith_its_settings((config or {}).get("callbacks"))
        return await BaseChatModel._achat_model_stream_v3(own, input, config, **kwargs)  # noqa: SLF001

    def _player_in(self, run_manager: RunManager) -> ReplyingModel:
        listed = self._listed_in(run_manager)
        if source := listed.source:
            return self._as_in(source.team_for(run_manager)).with_private(_is_settled=True)
        return listed.weights.played_by or (self if listed.model == self.model else listed)

    async def _aplayer_in(self, run_manager: RunManager) -> ReplyingModel:
        if self._listed_in(run_manager).source:
            # It asks the store, and may have to wait.
            return await asyncio.to_thread(self._player_in, run_manager)
        return self._player_in(run_manager)

    def _is_served(
        self, messages: Sequence[Message], settings: dict[str, Any], run_manager: RunManager
    ) -> bool:
        """The engine answers for weights in no folder, and for a rollout that the server cannot draw."""
        if not self.served_by:
            return False
        weights = self._listed_in(run_manager).weights
        if self._rolls_out(run_manager) and not vllm.can_roll_out(weights, messages, settings):
            return False
        return bool(weights.staged) or isinstance(weights.adapter, Path | None)

    def _rolls_out(self, run_manager: RunManager) -> bool:
        return bool(self.trainable and (job := job_of(run_manager)) and job.origin == "rollout")

    def _served_call(
        self, messages: Sequence[Message], settings: dict[str, Any], run_manager: RunManager
    ) -> Callable[[OnPiece | None], Coroutine[Any, Any, Reply]]:
        weights, job = self._listed_in(run_manager).weights, job_of(run_manager)
        seed = job.seed_at(_address_in(job, run_manager)) if job else None
        call = partial(vllm.complete, self.endpoint, weights, messages, settings)
        return partial(call, seed=seed, learns=self.trainable, rollout=self._rolls_out(run_manager))

    def _local_call(
        self, messages: Sequence[Message], settings: dict[str, Any], run_manager: RunManager
    ) -> LocalCall:
        weights, job = self._listed_in(run_manager).weights, job_of(run_manager)
        address = _address_in(job, run_manager)
        return LocalCall(self.name, self.model, messages, settings, weights, job, address)


def _address_in(job: JobScope | None, run_manager: RunManager) -> str:
    call = job.recorder.call(run_manager.run_id) if job and run_manager else None
    return call.address if call else ""


class _Profile:
    """LangChain fills in `profile` when a model is made. Ours waits to be asked, as looking takes seconds."""

    def __get__(self, agent: Agent | None, _: type) -> ModelProfile | None:
        if agent is None:
            raise AttributeError("profile")
        given: ModelProfile | None = vars(agent).get("profile")
        is_made = (agent.metadata or {}).get(AGENT_KEY) == agent.name
        return profile_of(agent.model) if given is None and is_made and not agent.served_by else given

    def __set__(self, agent: Agent, profile: ModelProfile | None) -> None:
        vars(agent)["profile"] = profile


Agent.profile = _Profile()  # type: ignore[assignment]


def is_plain_draw(call: Call, agent: Agent) -> bool:
    """Whether the call is a draw from the agent's present weights, whose probabilities are known."""
    return bool(
        (call.model, call.version) == (agent.model, agent.weights.version)
        and call.logprobs is not None
        and draws.is_whole_distribution(call.settings)
    )
