"""The workers for which a graph could leave work in a way of which Python gives no sign."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.effects.changes import Change
from mapl_flow.runtime.effects.code_values import Work, function_in, name_of
from mapl_flow.runtime.effects.kept_answers import kept_answers
from mapl_flow.runtime.effects.polling_code import Polling, polling_in
from mapl_flow.runtime.effects.reach import is_apps_function, within_reach
from mapl_flow.runtime.effects.usage import Thing, Usage, containers_in
from mapl_flow.runtime.effects.worker_code import buffers, drained, is_queues_worker, may_act, woken_by
from mapl_flow.runtime.effects.workers import running, unloaded_with_threads, unmade_owners, unstarted
from mapl_flow.runtime.sandbox.guard import line_to_paste
from mapl_flow.runtime.scopes import RunningTeam


class UnseenWork:
    def __init__(
        self, team: RunningTeam, given: list[Any], reward: object, watched: Sequence[Polling]
    ) -> None:
        self._team, self._starts = team, [team.plain, team.factory, team.input, team.output, *given]
        self._given = set(map(id, containers_in(given)))
        self._reached = list(within_reach(self._starts))
        self._codes = {one.__code__ for one in filter(is_apps_function, self._reached)}
        self._graphs = [one for one in self._reached if issubclass(type(one), Pregel)]
        self._unmade = list(unmade_owners(self._reached))
        self._unstarted = list(unstarted([*self._reached, *self._unmade]))
        self.outside_runs = [*running(), *_started_by(reward)] if self._codes else []
        self._workers = [*self.outside_runs, *self._unstarted]
        # Where the lists are kept that a worker will poll, once it has been started.
        self.awaited = [
            place for work in self._unstarted if (one := polling_in(*work)) for place in one.places
        ]
        places = [*self.awaited, *(place for one in watched for place in one.places)]
        self._watched = {id(holder.get(key)) for holder, key in places}

    def fed(self, workers: Sequence[Work]) -> Iterator[tuple[Work, str]]:
        """Each with the name of something that it uses and the graph may change."""
        for work in workers:
            if function_in(work) and name_of(work[0]) not in self._team.safe_nodes:
                worker = Usage(work, [*self._graphs, self._team], is_live=True)
                if may_act(work, worker.nodes) and (name := next(self._handed_to(worker, work), "")):
                    yield work, name

    def refuse(self) -> None:
        """Where live work may be done too, no worker can be held back."""
        for work, name in self.fed(self._workers):
            self._refuse(name, name_of(work[0]), "uses outside any run", "Or give it a `queue.Queue`. ")
        for work in self._unstarted:
            # It could only be blocked as it starts, which may leave a lock taken.
            polling, owner = polling_in(*work), getattr(work[0], "__self__", None)
            if polling and polling.places and not (polling.endless or polling.given <= {id(owner)}):
                self._refuse(polling.places[0][1], name_of(work[0]), "empties beside work of its own")
        for code, module in unloaded_with_threads(self._reached):
            if code in self._graph.nodes:
                raise InputError(
                    f'The graph imports "{module}" only as it runs, and that may start a thread, which would '
                    "then be a replay's or an evaluation's. Import it at the top of your file."
                )
        for code, name in buffers(self._codes, lambda: self._graph):
            if any(one[1:] == (name, Change.ADDED) and one[0] not in self._watched for one in self._changes):
                self._refuse(name, code.co_name, "empties in a later run")

    def refuse_kept_answers(self) -> None:
        for code, name in kept_answers(self._graph) if self._codes else ():
            if (user := code.co_name) not in self._team.safe_nodes:
                raise InputError(
                    f'"{user}" keeps a model\'s answers in "{name}" for later runs. A replay or an '
                    "evaluation would take those of another version, and leave its own for live runs. Use it "
                    "only if is_live(), or keep them in the graph's state. Or, if that is harmless, "
                    f'list "{user}": {line_to_paste("safe_nodes", user, self._team.safe_nodes)}'
                )

    def _refuse(self, thing: str, user: str, does: str, remedy: str = "") -> None:
        if user not in self._team.safe_nodes:
            raise InputError(
                f'The graph may change "{thing}", which "{user}" {does}. What a replay or an evaluation '
                "leaves there cannot be told from live work, and would be done. "
                f"Change it only if is_live(). {remedy}"
                "Or use a command such as `mapl-flow replay`, which does no live work. Or, if that change is "
                f'harmless, list "{user}": {line_to_paste("safe_nodes", user, self._team.safe_nodes)}'
            )

    @cached_property
    def _graph(self) -> Usage:
        """Without the workers, as each takes from its own list also if the graph starts it."""
        but = [*self._vouched_for(), self._team, *map(function_in, self._workers)]
        return Usage([*self._starts, *self._unmade], but, is_live=False)

    @cached_property
    def _changes(self) -> list[tuple[Thing, str, Change]]:
        return list(self._graph.changed(self._graph.nodes))

    def _handed_to(self, worker: Usage, work: Work) -> Iterator[str]:
        graph, is_sent = self._graph, is_queues_worker(work)
        polling = None if is_sent else polling_in(*work)
        taken: set[Thing] = {id(holder.get(key)) for holder, key in (polling.takes if polling else ())}
        taken |= worker.named([*drained(worker.nodes), *woken_by(worker.nodes)])
        for thing, name, change in self._changes:
            if thing in taken and not (change in (Change.ADDED, Change.TOUCHED) and thing in self._watched):
                yield name
        if taken & (self._given - self._watched):
            yield "config or context"
        if is_sent:
            return
        # What only the code that both run has to do with, such as a cache, is no work.
        own_use = worker.used(worker.nodes.keys() - graph.nodes.keys())
        own_use |= set(map(id, containers_in([*work[1], *work[2].values()])))
        own_changes = graph.changed(graph.nodes.keys() - worker.nodes.keys())
        # Nor is a variable that such code sets, as to a client or a token.
        in_place = (one for one in self._changes if one[2] is not Change.ASSIGNED)
        for changes, used in ((own_changes, worker.used()), (in_place, own_use)):
            for thing, name, change in changes:
                is_seen = change is Change.ADDED and thing in self._watched
                if thing in used and not (is_seen or change is Change.TOUCHED):
                    yield name

    def _vouched_for(self) -> list[Any]:
        """The safe nodes, and the tools, which run only if they are safe."""
        safe = self._team.safe_nodes
        nodes = [node.bound for graph in self._graphs for name, node in graph.nodes.items() if name in safe]
        # A node that calls `tool.func` goes around the guard.
        if any(text_of(code).reads & {".func", ".coroutine"} for code in self._codes):
            return nodes
        tools = [one for one in self._reached if issubclass(type(one), BaseTool)]
        return [*nodes, *tools, *(vars(one).get(name) for one in tools for name in ("func", "coroutine"))]


def _started_by(reward: object) -> Iterator[Work]:
    reached = list(within_reach([reward]))
    return unstarted([*reached, *unmade_owners(reached)])
