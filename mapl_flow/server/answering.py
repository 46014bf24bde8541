"""One chat request as a run: of one agent, or of a team's graph."""

import asyncio
import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig

from mapl_flow.core.errors import describe
from mapl_flow.core.process.threads import Watcher
from mapl_flow.core.records import Call, Run, digest, new_id, now
from mapl_flow.core.text.limits import USUAL_STEPS
from mapl_flow.core.variables import holding
from mapl_flow.core.versions import AgentSettings
from mapl_flow.models.agent import Agent
from mapl_flow.models.streams import OnPiece, Piece
from mapl_flow.runtime.clients.revised_requests import revised_messages
from mapl_flow.runtime.job_scope import RequestScope
from mapl_flow.runtime.record import active_recorder
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.replies import logged_settings, to_generation
from mapl_flow.runtime.revisions.revision import Revision
from mapl_flow.runtime.state_codec import encode
from mapl_flow.server.chat_request import ChatRequest, unsupported
from mapl_flow.server.chat_tasks import agent_task, team_task
from mapl_flow.teams.team import Team

_Keep = Callable[[Run], Any]


@dataclass(eq=False)
class Answering(ABC):
    """`run` has its id, thread and tags. However `play` ends, it has been filled in by then."""

    team: Team
    request: ChatRequest
    run: Run
    # Of its call, if it is an agent's. Else see `team_reply_id`.
    call_id: str = field(default_factory=new_id)

    @property
    def is_repeatable(self) -> bool:
        """Whether none of the user's code has run, such as a tool or a node, which may have had effects."""
        return not self.run.start or (self.team.built_in and all(c.kind != "tool" for c in self.run.calls))

    def was_kept(self, run: Run) -> None:  # noqa: B027
        """This form of its run has been handed to the store."""

    @abstractmethod
    async def play(self, on_piece: OnPiece | None) -> None: ...


def answering(team: Team, agent: str | None, request: ChatRequest, run: Run, keep_other: _Keep) -> Answering:
    """Raises ApiError for a request that is refused before it becomes a run.

    `keep_other` is given each run that a thread or a task makes once it has outlived the request.
    """
    if agent is None and (request.tools or request.messages[-1].role == "tool"):
        only = _only_agent(team)
        if not only or only.prompt != "{input}":
            example = f"{team.name}/{next(iter(team.agents), 'AGENT')}"
            raise unsupported("tools", f'A team runs its own tools. Give yours to one agent, as "{example}".')
        return _AgentAnswering(team, request, run, only.name, adds_system=True)
    if agent is None:
        return _TeamAnswering(team, request, run, keep_other)
    return _AgentAnswering(team, request, run, agent)


def team_reply_id(run: Run) -> str:
    """It tells one request from another that joins its run."""
    return digest([run.id, run.started_at.timestamp()])


class _AgentAnswering(Answering):
    """Not through LangChain, so the model and the store get the messages just as the client wrote them."""

    def __init__(
        self, team: Team, request: ChatRequest, run: Run, agent: str, *, adds_system: bool = False
    ) -> None:
        if request.fields:
            raise unsupported("fields", '"fields" fill a team\'s prompts. An agent gets the messages alone.')
        super().__init__(team, request, replace(run, task=agent_task(team, agent, request.messages)))
        self._adds_system = adds_system
        self._agent = team.agents[agent]
        self._revision = Revision(team.version_name, team.settings.get(agent) or AgentSettings())
        asked, sampling = request.settings_for(self._agent), self._revision.sampling
        asked |= {"max_completion_tokens": None} if "max_tokens" in sampling else {}
        self._settings = self._agent.call_settings(None, asked | sampling)

    async def play(self, on_piece: OnPiece | None) -> None:
        agent, settings = self._agent, self._settings
        messages = tuple(message.plain() | message.reasoning for message in self.request.messages)
        if agent.system and not any(message["role"] == "system" for message in messages):
            messages = ({"role": "system", "content": agent.system}, *messages)
        elif agent.system and self._adds_system and messages[0]["role"] == "system":
            messages = (
                {**messages[0], "content": f"{agent.system}\n\n{messages[0]['content']}"},
                *messages[1:],
            )
        messages = tuple(revised_messages(list(messages), self._revision))
        call = Call(
            self.call_id,
            agent.name,
            f"{agent.name}#0:0",
            messages=messages,
            tools=tuple(settings.get("tools", ())),
            settings=logged_settings(settings),
            model=agent.model,
            version=self._revision.version if self._revision.settings else None,
        )
        pieces: list[str] = []

        def note(piece: Piece) -> None:
            assert on_piece
            pieces.append(piece.output)
            on_piece(piece)

        try:
            # litellm edits the messages that it is given.
            reply = await agent.reply(copy.deepcopy(messages), settings, None, note if on_piece else None)
            raw = {"result": [encode(to_generation(reply, agent.model).message)]} if reply.signed else None
            call = replace(call, **vars(replace(reply, version=reply.version or call.version, _raw=raw)))
        except asyncio.CancelledError:
            call = replace(call, status="cancelled", output="".join(pieces))
            raise
        except Exception as error:
            call = replace(call, status="failed", error=describe(error), output="".join(pieces))
            raise
        finally:
            ended = now()
            call = replace(call, latency=(ended - call.started_at).total_seconds())
            outputs = {agent.name: call.output} if call.status == "ok" else {}
            ending: dict[str, Any] = {"status": call.status, "error": call.error, "outputs": outputs}
            latency = (ended - self.run.started_at).total_seconds()
            self.run = replace(
                self.run, **ending, output=outputs.get(agent.name, ""), calls=(call,), latency=latency
            )


class _TeamAnswering(Answering):
    def __init__(self, team: Team, request: ChatRequest, run: Run, keep_other: _Keep) -> None:
        super().__init__(team, request, replace(run, task=team_task(team, request)), team_reply_id(run))
        self._keep_other, self._ending, self._is_kept = keep_other, threading.Lock(), False
        self._only = _only_agent(team)
        self._settings = request.settings_for(self._only) if self._only else {}
        if not self._only and request.response_format and request.response_format.type != "text":
            raise unsupported("response_format", "A team's answer has the form that its agents give it.")

    async def play(self, on_piece: OnPiece | None) -> None:
        team, asked, watcher = copy.copy(self.team), self.run, Watcher()
        # A client sends the whole conversation each time, which a checkpointer would add to its own.
        if team.graph.checkpointer:
            team.graph = team.graph.copy({"checkpointer": None})
        recorder = _RequestRecorder(self._keep, self._keep_other)
        handlers: list[BaseCallbackHandler] = [recorder, RequestScope(watcher)]
        if self._only:
            player = self._only.with_settings({**self._settings, "stream": bool(on_piece)})
            team = team.with_weights(team.version_name, lambda a: replace(a.weights, played_by=player))
            handlers += [_Listener(on_piece)] if on_piece else []
        config = RunnableConfig(callbacks=handlers, recursion_limit=USUAL_STEPS)
        if asked.thread:
            config["configurable"] = {"thread_id": asked.thread}
        try:
            with holding(active_recorder, recorder):
                await team.ainvoke(asked.task, config)
        except BaseException as error:
            recorder.end_in_progress()
            watcher.release_threads()
            if self.run is asked:
                status: Any = "failed" if isinstance(error, Exception) else "cancelled"
                self.run = replace(asked, status=status, error=describe(error))
            raise

    def was_kept(self, run: Run) -> None:
        self._is_kept = run.status == "ok"
        if self._is_kept and self.run.latency > run.latency:
            self._keep_other(self.run)

    def _keep(self, run: Run) -> None:
        with self._ending:
            own = self.run
            waited = (run.started_at - own.started_at).total_seconds()
            run = replace(run, started_at=own.started_at, latency=run.latency + waited)
            is_later = own.status == run.status == "ok" and run.latency > own.latency
            # A run that was cut short may still report its end.
            if not (is_later or (not own.start and (run.start or not own.calls))):
                return
            tags = tuple(dict.fromkeys((*own.tags, *run.tags)))
            self.run = replace(run, id=own.id, thread=own.thread, tags=tags)
        # A call that the request did not wait for has got its answer.
        if self._is_kept:
            self._keep_other(self.run)


class _RequestRecorder(Recorder):
    """The first run to start is the request's own."""

    keeps_background = is_always_open = stores_again = True

    def __init__(self, keep_own: _Keep, keep_other: _Keep) -> None:
        super().__init__(lambda run: (keep_own if run.id == self._own else keep_other)(run), lambda *_: None)
        self._own: str | None = None

    def admit(self, run: Run) -> Run:
        self._own = self._own or run.id
        return run


class _Listener(BaseCallbackHandler):
    run_inline = True

    def __init__(self, on_piece: OnPiece) -> None:
        self._on_piece = on_piece

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if (reasoning := chunk.message.additional_kwargs.get("reasoning_content", "")) or token:
            self._on_piece(Piece(token, reasoning))


def _only_agent(team: Team) -> Agent | None:
    """The agent of a team whose answer is one call's. The other nodes are its start, beginning and end."""
    if team.built_in and len(team.agents) == 1 and len(team.graph.nodes) == 4:
        (agent,) = team.agents.values()
        return None if agent.tools else agent
    return None
