"""The workers for which a graph could leave work in a way of which Python gives no sign."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseLanguageModel
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.background import does_no_live_work
from mapl_flow.runtime.effects.changes import Change
from mapl_flow.runtime.effects.code_values import Place, Work, function_in, name_of
from mapl_flow.runtime.effects.kept_state import Kept, KeptState
from mapl_flow.runtime.effects.locks import exposed_locks
from mapl_flow.runtime.effects.outboxes import watch_outboxes
from mapl_flow.runtime.effects.polling_code import Polling, polling_in
from mapl_flow.runtime.effects.reach import is_apps_function, within_reach
from mapl_flow.runtime.effects.unloaded import Unloaded, unloaded
from mapl_flow.runtime.effects.usage import Thing, Usage, containers_in
from mapl_flow.runtime.effects.worker_code import buffers, drained, is_queues_worker, may_act, woken_by
from mapl_flow.runtime.effects.workers import running, unmade_owners, unstarted
from mapl_flow.runtime.effects.writes import Write
from mapl_flow.runtime.job_scope import LiveRuns, compared, is_job_aside
from mapl_flow.runtime.sandbox.guard import line_to_paste
from mapl_flow.runtime.scopes import RunningTeam

_SEE_EVERY_CALL = (BaseLanguageModel, Embeddings, BaseCallbackHandler)
# Each function that a job has let count in this process, by its id and that job's version.
_counted: WeakValueDictionary[tuple[int, str], object] = WeakValueDictionary()


class UnseenWork:
    def __init__(
        self, team: RunningTeam, given: list[Any], reward: object, watched: Sequence[Polling]
    ) -> None:
        self._team, self._starts = team, [team.plain, team.factory, team.input, team.output, *given]
        self._reward = reward
        self._given = set(map(id, containers_in(given)))
        self._reached = list(within_reach(self._starts))
        watch_outboxes(self._reached)
        self._codes = {one.__code__ for one in filter(is_apps_function, self._reached)}
        self._graphs = [one for one in self._reached if issubclass(type(one), Pregel)]
        self._unmade = list(unmade_owners(self._reached))
        self._unstarted = list(unstarted([*self._reached, *self._unmade]))
        self.outside_runs = [*running(), *_started_by(reward)] if self._codes else []
        self._workers = [*self.outside_runs, *self._unstarted]
        to_come = [one for work in self._unstarted if (one := polling_in(*work))]
        # Where a worker will look for work, once it has been started.
        self.awaited = [place for one in to_come for place in one.takes]
        self._watched = {id(holder.get(key)) for one in (*to_come, *watched) for holder, key in one.places}

    def is_only_added_to(self, place: Place) -> bool:
        """Whether the graph changes that container in no way that cannot be watched."""
        items = place[0].get(place[1])
        return type(items) in (list, deque, dict, set) and not any(
            name == place[1]
            if change is Change.ASSIGNED
            else thing == id(items) and change is not Change.ADDED
            for thing, name, change in self._changes
        )

    def fed(self, workers: Sequence[Work]) -> Iterator[tuple[Work, str]]:
        """Each with the name of something that it uses and the graph may change."""
        for work in workers:
            if function_in(work) and name_of(work[0]) not in self._team.safe_nodes:
                worker = self._usage_of(work)
                if not may_act(work, worker.nodes):
                    continue
                if name := next(self._handed_to(worker, work), ""):
                    yield work, name
                elif not is_queues_worker(work) and self._unloaded:
                    names = self._ways_to(worker)
                    for module in self._unloaded:
                        if module.takes_any(names) and module.importer in self._graph.nodes:
                            raise _import_first(module, f'leave work for "{name_of(work[0])}"')

    def refuse(self) -> None:
        """Where live work may be done too, no worker can be held back."""
        for work, name in self.fed(self._workers):
            self._refuse(name, name_of(work[0]), "uses outside any run", "Or give it a `queue.Queue`. ")
        for work in self._unstarted:
            # It could only be blocked as it starts, which may leave a lock taken.
            polling, owner = polling_in(*work), getattr(work[0], "__self__", None)
            if polling and polling.places and not (polling.endless or polling.given <= {id(owner)}):
                self._refuse(polling.places[0][1], name_of(work[0]), "empties beside work of its own")
        for module in filter(Unloaded.has_worker, self._unloaded):
            if module.importer in self._graph.nodes:
                raise _import_first(
                    module, "start a thread, which would then be a replay's or an evaluation's"
                )
        for code, name in buffers(self._codes, lambda: self._graph):
            if any(one[1:] == (name, Change.ADDED) and one[0] not in self._watched for one in self._changes):
                self._refuse(name, code.co_name, "empties in a later run")

    def refuse_anywhere(self) -> None:
        """What would harm a job's own later runs."""
        if not self._codes:
            return
        kept = KeptState(self._graph)
        for code, name in kept.answers():
            self._refuse_unless_listed(
                code.co_name,
                f'"{code.co_name}" keeps a model\'s answers in "{name}" for later runs. A replay or an '
                "evaluation would take those of another version, and leave its own for live runs. Use it "
                "only if is_live(), or keep them in the graph's state.",
            )
        if any(kept.changes()):
            self._refuse_changes(kept)
        fed = (self._usage_of(work) for work in self._workers if is_queues_worker(work))
        for code, name in (one for usage in [self._graph, *fed] for one in exposed_locks(usage)):
            self._refuse_unless_listed(
                code.co_name,
                f'"{code.co_name}" takes "{name}", and would not release it if a side effect were held back. '
                f"Later runs would wait for ever. Write `with {name}:`, or release it in `finally`.",
            )

    def _refuse_changes(self, kept: KeptState) -> None:
        """To put them back instead could undo what others have changed meanwhile."""
        # What only a model or a callback reads, such as a list of its calls, is true of a job's calls too.
        readers = self._usage_without(one for one in self._reached if issubclass(type(one), _SEE_EVERY_CALL))
        owners = []
        for write, thing, name, kind in kept.changes(readers.nodes):
            # What is added to a polled list is blocked or dropped as it happens.
            if thing in self._watched:
                continue
            owners.append(owner := self._owner_of(write, name))
            if finders := self._who_would_find(kind, owner, kept.is_by_version(write)):
                self._refuse_unless_listed(
                    write.code.co_name,
                    f'"{write.code.co_name}" changes "{name}", which later runs read. What a replay or an '
                    f"evaluation does there would hold for {finders}. Change it only if is_live(), "
                    "or keep it in the graph's state or store.",
                )
        for owner in owners:
            _counted[id(owner), self._team.version_name] = owner

    def _owner_of(self, write: Write, name: str) -> object:
        """A closure's count is its own, and not that of another with the same code."""
        closures = self._graph.functions() if name in write.code.co_freevars else ()
        return next((one for one in closures if one.__code__ is write.code), write.code)

    def _who_would_find(self, kind: Kept, owner: object, is_by_version: bool) -> str:
        """Alone in a process, a version's runs count as that many live ones would."""
        if kind is Kept.STATE:
            return "other versions' runs, and for live ones"
        earlier = {version for key, version in list(_counted) if key == id(owner)} - {self._team.version_name}
        if compared.get() == "runs" or (not is_by_version and (earlier or compared.get() == "versions")):
            return "the runs that it is compared with"
        has_run = kind is Kept.COUNT and any(map(LiveRuns.has_run, self._graphs))
        is_beside_live = not does_no_live_work.get() and (has_run or is_job_aside.get())
        return "this process's live runs" if is_beside_live else ""

    def _refuse(self, thing: str, user: str, does: str, remedy: str = "") -> None:
        self._refuse_unless_listed(
            user,
            f'The graph may change "{thing}", which "{user}" {does}. What a replay or an evaluation '
            "leaves there cannot be told from live work, and would be done. "
            f"Change it only if is_live(). {remedy}"
            "Or use a command such as `mapl-flow replay`, which does no live work.",
        )

    def _refuse_unless_listed(self, user: str, reason: str) -> None:
        if user not in self._team.safe_nodes:
            line = line_to_paste("safe_nodes", user, self._team.safe_nodes)
            raise InputError(f'{reason} Or, if that is harmless, list "{user}": {line}')

    @cached_property
    def _graph(self) -> Usage:
        return self._usage_without(())

    @cached_property
    def _unloaded(self) -> list[Unloaded]:
        return list(unloaded(filter(is_apps_function, self._reached)))

    @staticmethod
    def _ways_to(worker: Usage) -> set[str]:
        """The names of the containers that it uses, and of the functions beside it that name those."""
        names = {name for code, name in worker.names() if worker.containers_of([(code, name)])}
        spaces = {id(one.__globals__): one.__globals__ for one in worker.functions()}.values()
        beside = (one for space in spaces for one in list(space.items()) if is_apps_function(one[1]))
        return names | {name for name, one in beside if names.intersection(one.__code__.co_names)}

    def _usage_of(self, worker: Work) -> Usage:
        return Usage(worker, [*self._graphs, self._team], is_live=True)

    def _usage_without(self, others: Iterable[Any]) -> Usage:
        """Nor the workers, as each takes from its own list also if the graph starts it."""
        but = [*self._vouched_for(), self._team, self._reward, *map(function_in, self._workers), *others]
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


def _import_first(module: Unloaded, may: str) -> InputError:
    return InputError(
        f'The graph imports "{module.name}" only as it runs, and that may {may}. '
        "Import it at the top of your file."
    )


def _started_by(reward: object) -> Iterator[Work]:
    reached = list(within_reach([reward]))
    return unstarted([*reached, *unmade_owners(reached)])
