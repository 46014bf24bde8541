"""One run while it is in progress."""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any
from uuid import UUID

from mapl_flow.core.lineage import in_causal_order, with_quoted_parents
from mapl_flow.core.records import BASE, Call, Run, Status, changed, new_id, now
from mapl_flow.runtime.recording.agent_loops import middleware_by_mark, middleware_on_stack
from mapl_flow.runtime.recording.ends import Turn, end_of, held_in, output_of, streamed
from mapl_flow.runtime.recording.entrypoints import is_entrypoint, logged_task
from mapl_flow.runtime.recording.places import Graph, Place
from mapl_flow.runtime.recording.starts import checkpoint_of, memory_of, start_of
from mapl_flow.runtime.recording.states import (
    as_mapping,
    as_text,
    last_message,
    task_of,
    with_history,
    with_state,
)
from mapl_flow.runtime.scopes import TEAM_KEY, VERSION_KEY, RunningTeam, TeamScope, teams_of
from mapl_flow.runtime.state_codec import encode, encode_error


class Trace:
    """Runnables are known by the ids that LangChain gives them. The recorder holds `lock` around each method.

    A `run` that was stored unfinished is carried on.
    """

    def __init__(self, event: Mapping[str, Any], run: Run) -> None:
        metadata = event.get("metadata") or {}
        self.lock = threading.RLock()
        self.root, self.run, self.is_team = event["run_id"], run, TEAM_KEY in metadata
        self.wraps_team, self._name = False, str(event.get("name"))
        # The runs of teams that have begun within it, and each runnable's name.
        self.scopes: set[TeamScope] = set()
        self.names: dict[UUID, str | None] = {}
        self.teams: dict[str, RunningTeam] = {}
        # By name, the version of each other team that ran within it.
        self._inner_versions: dict[str, str] = dict((run.start or {}).get("inner_versions", {}))
        self.pieces: dict[UUID, list[str]] = defaultdict(list)
        self.notes: dict[UUID, Mapping[str, Any]] = {}
        # The model calls in progress, and its run once that has ended well and may be stored again.
        self.asking: set[UUID] = set()
        self.ended_as: Run | None = None
        # The calls for which a provider's client has returned a stream.
        self._streams: set[str] = set()

        self._start = dict(run.start) if run.start else None
        self._pause: Mapping[str, Any] | None = self._start.pop("pause", None) if self._start else None
        # Each first use of the long-term store, by what it asked.
        self._memory = {str(use["input"]): use for use in (self._start or {}).get("memory", ())}
        # For each tool that is running, what has been written there within it.
        self._writes: dict[Place, list[Mapping[str, Any]]] = {}
        redone = set(self._pause["unfinished"] if self._pause else ())
        self.calls = {c.id: _abandoned(c) if c.id in redone else c for c in run.calls}
        kept = [call for call in self.calls.values() if call.id not in redone]
        followed = {parent for call in kept for parent in call.parents}
        tips = tuple(call.id for call in kept if call.id not in followed)
        self.places = {self.root: Place(namespace=metadata.get("langgraph_checkpoint_ns"), entry=tips)}
        # The runnables that have a place to themselves, until they end.
        self._open: set[UUID] = set()
        self._ids: dict[UUID, str] = {}
        # For the id of each tool call: the model calls that asked for it, and its index in each.
        self._asked: dict[str | None, dict[str, int]] = defaultdict(dict)
        for call in kept:
            self._note_requests(call)
        # For each runnable that a middleware started, that one's name. Then the agents named after one.
        self._middleware: dict[UUID, str] = {}
        self._asides = {c.agent for c in kept if c.kind == "model" and c.status == "ok"} - run.outputs.keys()
        self._graph: Graph | None = None
        self._turn: Turn | None = None
        self._first_step = 0
        self._team: RunningTeam | None = None
        self._unfinished: list[Place] = []
        # By an interrupt's id: where it was raised, and what it asked.
        self._waiting: dict[str, str] = {}
        self._questions: dict[str, Any] = {}
        self._began = now()
        # On a thread, the input is only the new turn. The first node is given the earlier ones too.
        self._needs_history = run.thread is not None and not self._pause

    def call(self, own: UUID) -> Call | None:
        return self.calls.get(self._ids.get(own, ""))

    @property
    def only_updates_state(self) -> bool:
        """`update_state` follows a node's edges in a runnable of this name. That is no run."""
        return self._name.endswith("UpdateState") and not self._graph

    def only_wraps(self, parent: UUID, event: Mapping[str, Any]) -> bool:
        """As in `team | parser` or `team.with_retry()`: the run is the team's, and not its wrapper's."""
        starts_team = TEAM_KEY in (event.get("metadata") or ())
        return starts_team and not self.is_team and not self.places[parent].address

    def enter(self, own: UUID, parent: UUID, event: Mapping[str, Any], inputs: Any) -> None:
        place, metadata = self.places[parent], event.get("metadata") or {}
        namespace = metadata.get("langgraph_checkpoint_ns")
        if TEAM_KEY in metadata and not (self.is_team and metadata[TEAM_KEY] == self.run.team):
            self._inner_versions.setdefault(metadata[TEAM_KEY], metadata.get(VERSION_KEY, BASE))
        if namespace not in (None, place.namespace) and event.get("name") == metadata.get("langgraph_node"):
            outer, place = place, place.node(metadata)
            self._open.add(own)
            if isinstance(outer, Graph):
                for call in outer.attempts.get(namespace, place).calls:
                    self.calls[call] = _abandoned(self.calls[call])
                outer.attempts[namespace] = place
            if middleware := place.middleware():
                self._middleware[own] = middleware
            if outer is self._graph and event["name"] != "__start__":
                self._turn = self._turn or self._turn_now()
            if self._needs_history and event["name"] != "__start__":
                self._needs_history = False
                self.run = replace(self.run, task=with_history(self.run.task, inputs))
        elif place.agent == "__start__" and not event.get("invocation_params"):
            # The function of a conditional entry point is no node, and may call a model.
            place.agent = event.get("name") or place.agent
        elif middleware := self._middleware_around(parent, event):
            self._middleware[own] = middleware
        self.places[own], self.names[own] = place, event.get("name")

    def enter_graph(self, own: UUID, loop: Any) -> None:
        place, metadata = self.places[own], loop.config.get("metadata") or {}
        graph = self.places[own] = place.graph(loop, metadata, self._aside(own, metadata))
        self._middleware.pop(own, None)
        self._open.add(own)
        if not self._graph:
            self._graph, self._first_step = graph, loop.step
            self._begin(graph, loop)
        if self._start is not None and (memory := memory_of(loop)):
            known = self._start["checkpoints"]
            if not any(checkpoint["memory"] == memory for checkpoint in known):
                self._start["checkpoints"] = [*known, saved := checkpoint_of(loop)]
                if self.places[self.root] is graph:
                    self.run = replace(self.run, task=with_state(self.run.task, saved["values"]))

    def _begin(self, graph: Graph, loop: Any) -> None:
        if self.is_team:
            self._team = next((one for one in teams_of(loop.manager) if one.name == self.run.team), None)
        if self._start is None or self._pause is None:
            self._start = start_of(loop)
            # LangGraph leaves a thread's id out of the metadata if it is 0.
            if memory := memory_of(loop):
                self.run = replace(self.run, thread=memory[0])
            if self._team and isinstance(self._team.input, str):
                self.run = replace(self.run, task=task_of(loop.input, self._team.input))
            if is_entrypoint(loop) and self.places[self.root] is graph:
                self.run = replace(self.run, task=logged_task(loop, self.run.task))
                self._needs_history = False
            return
        graph.visits = Counter(self._pause["visits"])
        resume = {"input": encode(loop.input), "after": self.run.status, "waiting": self._pause["waiting"]}
        if "values" in self._pause:
            resume["values"] = self._pause["values"]
        if loop.checkpoint["id"] != self._pause["checkpoint"]:
            resume["checkpoint"] = checkpoint_of(loop)
        self._start["resumes"] = [*self._start["resumes"], resume]

    def _turn_now(self) -> Turn | None:
        if not self._graph or is_entrypoint(self._graph.loop):
            return None
        return Turn(self._graph.loop, self._pause.get("unchanged", {}) if self._pause else None)

    def _middleware_around(self, parent: UUID, event: Mapping[str, Any]) -> str | None:
        if parent in self._open and self.places[parent].is_wrapped() and _is_within_node(event):
            return middleware_on_stack()
        return self._middleware.get(parent)

    def _aside(self, own: UUID, metadata: Mapping[str, Any]) -> str | None:
        """The agent of a middleware's call, unless the middleware has an `Agent` of its own."""
        place = self.places[own]
        middleware = middleware_by_mark(metadata) or self._middleware.get(own)
        if not middleware or not (owner := place.owner()) or place.agent_for(metadata) not in (None, owner):
            return None
        self._asides.add(name := f"{owner}.{middleware}")
        return name

    def start_call(self, own: UUID, metadata: Mapping[str, Any], **fields: Any) -> None:
        place, call_id = self.places[own], new_id()
        agent = self._aside(own, metadata) or place.agent_for(metadata) or place.agent or self.run.team
        parents = place.tips
        if fields.get("kind") == "tool":
            (made,) = fields["tool_calls"]
            index = None
            if askers := self._asked.get(made["id"]):
                # Some servers give every call the same id.
                near = (one for one in reversed(parents) if one in askers) if len(askers) > 1 else iter(())
                asker = next(near, next(reversed(askers)))
                agent, parents, index = self.calls[asker].agent, (asker,), askers[asker]
            inner = self.places[own] = place.tool(made["function"]["name"], index, metadata, parents)
            inner.advance(parents, (call_id,))
            self._writes[inner] = []
            self._middleware.pop(own, None)
            self._open.add(own)
            address = inner.address
        else:
            address = place.next_address()
        # A call that never reports its end was cancelled with its run.
        agent = fields.pop("agent", None) or agent
        if fields.pop("is_stream", False):
            self._streams.add(call_id)
        self.calls[call_id] = Call(call_id, agent, address, parents=parents, status="cancelled", **fields)
        self._ids[own] = call_id
        if "kind" not in fields:
            self.asking.add(own)
        place.calls.append(call_id)

    def note_memory(self, runnable: UUID | None, use: Mapping[str, Any]) -> None:
        """What a tool wrote is part of its result. Any other code runs again, and writes for itself."""
        if use["input"][0] == "PutOp":
            place = self.places.get(runnable) if runnable else None
            while place:
                self._writes.get(place, []).append(use)
                place = place.outer
            use = {**use, "values": []}
        self._memory.setdefault(str(use["input"]), use)

    def end(self, own: UUID, *, finished: bool = True, interrupts: Any = (), **fields: Any) -> None:
        """`fields` are the call's, if the runnable is one."""
        place = self.places[own]
        self.asking.discard(own)
        writes = self._writes.pop(place, None) if own in self._open else None
        if call := self.call(own):
            if writes and "_raw" in fields:
                fields["_raw"] = {**fields["_raw"], "writes": writes}
            latency = (now() - call.started_at).total_seconds()
            fields = {"output": "".join(self.pieces.pop(own, ())), **fields, **self.notes.pop(own, {})}
            # A reply tells only how it was sampled.
            if "settings" in fields and (form := call.settings.get("response_format")):
                fields["settings"] = {**fields["settings"], "response_format": form}
            call = self.calls[call.id] = changed(call, **fields | {"latency": latency})
            self._note_requests(call)
            place.advance(() if call.kind == "tool" else call.parents, (call.id,))
        if own in self._open:
            self._open.remove(own)
            place.leave()
            if self._asides and place.is_wrapped():
                self._adopt_answer(place)
            if not finished and not call:
                self._unfinished.append(place)
                for interrupt in interrupts:
                    self._waiting.setdefault(interrupt.id, place.address)
                    self._questions[interrupt.id] = encode(interrupt.value)

    def _adopt_answer(self, visit: Place) -> None:
        """A middleware may put the agent's request to a model itself, and give that answer as the node's."""
        answered = [call for call in map(self.calls.get, visit.calls) if call and call.status == "ok"]
        task = visit.outer.task_of(visit) if isinstance(visit.outer, Graph) else None
        if not task or visit.label != "model" or any(call.agent not in self._asides for call in answered):
            return
        asked = last_message(task.input.get("messages")) or {}
        given = [last_message(value) or {} for key, value in task.writes if key == "messages"]
        for call in answered:
            is_given = any((one.get("content") or "") == call.output for one in given)
            if is_given and call.messages and call.messages[-1].get("content") == asked.get("content"):
                self.calls[call.id] = replace(call, agent=visit.owner() or call.agent)

    def disown(self, runnables: Collection[UUID]) -> None:
        """Their calls have become another run's."""
        gone = {self._ids.pop(own, None) for own in runnables}
        self.calls = {
            key: replace(call, parents=tuple(one for one in call.parents if one not in gone))
            for key, call in self.calls.items()
            if key not in gone
        }

    def _note_requests(self, call: Call) -> None:
        for index, made in enumerate(call.tool_calls):
            if call.kind == "model" and made["id"]:
                self._asked[made["id"]][call.id] = index

    def finished(self, result: Any, status: Status, error: str | None) -> Run:
        loop = self._graph.loop if self._graph else None
        if status == "ok" and loop and loop.status != "done":
            status = "interrupted"
        start, state, turn = self._start, as_mapping(result), self._turn or self._turn_now()
        unchanged = turn.unchanged(state) if turn and isinstance(state, Mapping) else None
        if start and loop:
            start = {**start, "steps": start.get("steps", 0) + loop.step - self._first_step}
            start |= {"memory": [*self._memory.values()]} if self._memory else {}
        if status != "ok" and start and self._graph and loop and memory_of(loop):
            places = [*self._unfinished, *(self.places[own] for own in self._open)]
            pause = {
                "checkpoint": loop.checkpoint["id"],
                "waiting": self._waiting,
                "values": self._questions,
                "unchanged": turn.unchanged(held_in(loop)) if turn else {},
                "visits": dict(self._graph.visits),
                "unfinished": [call for place in places for call in place.calls],
            }
            start = {**start, "pause": pause}
        streaming = {self._ids[own]: "".join(text) for own, text in self.pieces.items() if own in self._ids}
        calls = [replace(c, output=streaming[c.id]) if c.id in streaming else c for c in self.calls.values()]
        where = self._team.output if self._team and status == "ok" else None
        outputs = (
            result.get("outputs")
            if isinstance(result, Mapping) and "outputs" not in (unchanged or ())
            else None
        )
        if start and status == "ok":
            is_known = self._team and self._team.built_in and not where
            start = {**start, "end": {} if is_known else end_of(result, unchanged or {}, where, start)}
        if not isinstance(outputs, Mapping):
            answered = (c for c in in_causal_order(calls) if c.kind == "model" and c.status == "ok")
            outputs = {c.agent: c.output for c in answered if c.agent not in self._asides}
        try:
            output = output_of(
                result, where, self.run.task, unchanged, self.run.team if status == "ok" else None
            )
        except ValueError as problem:
            output, status, error = "", "failed", str(problem)
        inner = {name: team.version_name for name, team in self.teams.items()} | self._inner_versions
        if start and inner:
            start = {**start, "inner_versions": inner}
        version = self.run.version if self.is_team else self._inner_version(inner, calls)
        if start and not self.is_team and version != BASE:
            start = {**start, "inner_version": True}
        return changed(
            self.run,
            version=version,
            status=status,
            error=error,
            output=streamed(output, calls, self._streams),
            outputs={str(agent): as_text(text) for agent, text in outputs.items()},
            calls=with_quoted_parents(calls, self.run.task),
            feedback=(),
            latency=self.run.latency + (now() - self._began).total_seconds(),
            _start=start,
        )

    def with_late_call(self, own: UUID) -> Run | None:
        """The run did not wait for that answer, so a replay must not be given it either."""
        run, late = self.ended_as, self.call(own)
        if not (run and late and any(one.id == late.id for one in run.calls)):
            return None
        return self._with(run, replace(_abandoned(late), _raw={"error": encode_error(TimeoutError())}))

    def with_whole_stream(self, own: UUID, fields: Mapping[str, Any]) -> Run | None:
        """A stream that seemed dropped has been read on. Returns the run, if that has ended already."""
        if not (call := self.call(own)):
            return None
        call = self.calls[call.id] = replace(
            call, latency=(now() - call.started_at).total_seconds(), **fields
        )
        self._note_requests(call)
        if not (run := self.ended_as):
            return None
        said = {call.agent: call.output} if call.status == "ok" else {}
        return self._with(replace(run, outputs={**run.outputs, **said}), call)

    def with_generator(self, own: UUID, earlier: Collection[str]) -> Run | None:
        """One that a node returned has been read. Returns the run with its calls, if that has ended."""
        within = tuple(self.places[own].address + mark for mark in ":/~")
        made = [
            one for one in self.calls.values() if one.id not in earlier and one.address.startswith(within)
        ]
        answers = [one for one in made if one.kind == "model"]
        self._streams.update(one.id for one in answers)
        if not (made and (run := self.ended_as)):
            return None
        calls = {one.id: one for one in (*run.calls, *made)}
        said = {
            one.agent: one.output for one in answers if one.status == "ok" and one.agent not in self._asides
        }
        whole = with_quoted_parents(list(calls.values()), run.task)
        return self._with(replace(run, calls=whole, outputs={**run.outputs, **said}), made[-1])

    def _with(self, run: Run, call: Call) -> Run:
        calls = tuple(replace(call, parents=one.parents) if one.id == call.id else one for one in run.calls)
        output = streamed(run.output, calls, self._streams)
        # Of two forms of a run, the store keeps the one that has taken longer.
        self.ended_as = replace(run, calls=calls, output=output, latency=run.latency + 1e-6)
        return self.ended_as

    def _inner_version(self, named: Mapping[str, str], calls: list[Call]) -> str:
        """A graph that is no team has no version but that of the team, or the agents, within it."""
        found = [named.get(self.run.team), *named.values(), *(call.version for call in reversed(calls))]
        return next((version for version in found if version and version != BASE), self.run.version)


def _is_within_node(event: Mapping[str, Any]) -> bool:
    """Not a tool, nor an edge's function, which LangGraph runs as a later step of the node."""
    steps = (tag for tag in event.get("tags") or () if str(tag).startswith("seq:step:"))
    return "tool_call_id" not in event and all(step == "seq:step:1" for step in steps)


def _abandoned(call: Call) -> Call:
    return replace(call, status="abandoned") if call.status == "ok" else call
