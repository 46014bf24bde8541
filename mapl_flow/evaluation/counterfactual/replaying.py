"""`replay`: a logged run again, with some answers changed and only what depends on them paid for."""

import copy
import json
import logging
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from dataclasses import replace as changed
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import Command

from mapl_flow.core.call_marks import is_lookup
from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.records import BASE, CONCURRENCY, MIXED, Call, Origin, Run, derive_seed, new_id
from mapl_flow.core.redaction import Redact, redact_of
from mapl_flow.core.tally import counted, why_unfinished
from mapl_flow.core.text.limits import USUAL_STEPS
from mapl_flow.core.variables import holding
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.matching import Matching
from mapl_flow.evaluation.counterfactual.script import LogScript
from mapl_flow.jobs.attempt import Attempt
from mapl_flow.jobs.deadlines import with_time_left
from mapl_flow.jobs.job import run_job
from mapl_flow.jobs.logged_starts import restore_memory, warn_of_missing
from mapl_flow.jobs.logged_tools import decoder_for
from mapl_flow.rewards import Reward
from mapl_flow.runtime.choose import named_in
from mapl_flow.runtime.job_scope import compared, job_of
from mapl_flow.runtime.logged_dates import LoggedDates
from mapl_flow.runtime.prompt_comparer import Comparer
from mapl_flow.runtime.record import check_text_function
from mapl_flow.runtime.recording.places import node_of
from mapl_flow.runtime.sandbox.guard import Sandbox, checked_stand_ins, tool_names
from mapl_flow.runtime.scopes import enclosing
from mapl_flow.store import Store, StoreLike, store_of
from mapl_flow.teams.live_version import Moment
from mapl_flow.teams.team import Team, node_names, with_reward

logger = logging.getLogger(__name__)

TeamOrGraph = Team | Pregel[Any, Any, Any, Any]
_CONFIG_KEYS = {"configurable", "metadata"}
_ASSUMED_DAY = (
    'Run %s told "%s" that the present was "%s", and the app now says "%s". Replays keep the logged one. '
    'If that is an example which you have edited, put "Example:" before it.'
)


def replay(
    team: TeamOrGraph,
    run: Run | str,
    *,
    replace: Mapping[str, str | dict[str, Any] | AIMessage] | None = None,
    resample: Collection[str] = (),
    reward: Reward | str | None = None,
    safe_tools: Iterable[Any] = (),
    safe_nodes: Iterable[Any] = (),
    stand_ins: Mapping[str, Any] | None = None,
    redact: Redact | None = None,
    normalize: Callable[[str], str] | None = None,
    config: Mapping[str, Any] | None = None,
    context: Any = None,
    seed: int | None = None,
    store: StoreLike = None,
) -> Run:
    """Run a team or a graph again from a run's start. The new run is scored, and stored beside the old.

    `replace` gives answers, and `resample` asks for fresh ones, by an agent, a tool or a call's id.
    Prompts are compared with the log's after `redact` and `normalize`. `config` and `context` take the
    place of what the run was given, of which credentials and live objects are not stored.
    """
    opened = store_of(run, store)
    logged = whole_run(run, opened)
    replayer = Replayer(
        team, opened, reward, safe_tools, stand_ins, redact, normalize, config, context, safe_nodes
    )
    changes = _changes(logged, replayer.team_for(logged), replace, resample)
    with holding(compared, "nothing"):
        replayer.prepare([logged])
        (new,) = run_job([replayer.attempt(logged, changes, seed=seed)], opened, concurrency=1, redact=redact)
    if new.drift:
        logger.warning("%s", explain_drift(logged, new))
    return new


def whole_run(run: Run | str, store: Store) -> Run:
    if isinstance(run, Run) and (run.calls or run.start or not run.store):
        return run
    return store.run(run.id if isinstance(run, Run) else run)


def logged_runs(runs: Run | str | Iterable[Run | str], store: StoreLike) -> tuple[list[Run], Store]:
    """Each once and whole, and the store that they are in."""
    if not (given := [runs] if isinstance(runs, Run | str) else list(runs)):
        raise InputError("There is no run to look at. Record some, or check the filters.")
    opened = store_of(given[0], store)
    whole = {run.id: run for run in (whole_run(one, opened) for one in given)}
    return of_one_version(list(whole.values())), opened


def of_one_version(runs: Sequence[Run]) -> list[Run]:
    """Without those that several versions answered, as no one team can repeat them."""
    kept = [run for run in runs if run.version != MIXED]
    if left_out := len(runs) - len(kept):
        problem = f"{counted(left_out, 'run')} that several versions answered cannot be replayed."
        if not kept:
            raise InputError(problem)
        logger.warning("%s Going on with the others.", problem)
    return kept


def has_diverged(run: Run) -> bool:
    return any(call.answered_by != "log" for call in run.calls if call.kind != "tool" or call.answered_by)


def explain_drift(logged: Run, new: Run) -> str:
    more = f" So do {len(new.drift) - 1} more calls." * (len(new.drift) > 1)
    return (
        f"The replay of run {logged.id[:8]} differs from it before any change. {new.drift[0]}{more} "
        'If the graph was not edited, give "normalize" for ids and dates, or the recording\'s "redact".'
    )


def _changes(run: Run, team: Team, replace: Any, resample: Any) -> Changes:
    if not isinstance(replace, Mapping | None):
        raise InputError('replace must map an agent\'s name or a call\'s id to text: {"drafter": "..."}.')
    texts = {
        key: json.dumps(text) if isinstance(text, dict) else text for key, text in (replace or {}).items()
    }
    given = {key: text for name, text in texts.items() for key in _keys(run, team, name)}
    names = [resample] if isinstance(resample, str) else resample
    again = {key for name in names for key in _keys(run, team, name)}
    for key, text in given.items():
        if not isinstance(text, str | AIMessage):
            raise InputError(f'The replacement for "{key}" must be text or an AIMessage, not {text!r:.60}.')
        if key in again:
            raise InputError(f'"{key}" cannot be both replaced and resampled.')
        calls = [call for call in run.calls if key in (call.id, call.agent) and call.kind != "tool"]
        if calls and all(c.kind == "choice" and named_in(c, text) is None for c in calls):
            count = calls[0].settings.get("count")
            several = f" Name {count}, with commas between." if count else ""
            raise InputError(
                f'"{key}" cannot choose "{text}".{several} {suggest(str(text), calls[0].settings["options"])}'
            )
    return Changes(given, again)


def _keys(run: Run, team: Team, key: Any) -> list[str]:
    """An agent's name, the ids of a tool's calls, or the id of the call with this address or start."""
    agents = dict.fromkeys([*(call.agent for call in run.calls if call.kind != "tool"), *team.agents])
    if key in agents:
        return [key]
    if of_tool := [call.id for call in run.calls if call.tool == key]:
        return of_tool
    named = [c for c in run.calls if key == c.address or (len(str(key)) >= 4 and c.id.startswith(str(key)))]
    if len(named) != 1:
        choices = suggest(str(key), agents) if agents else "It made no model call."
        raise InputError(f'Run {run.id[:8]} has no agent or call "{key}". {choices}')
    return [named[0].id]


@dataclass
class Replayer:
    """What is the same for every replay of a team's runs."""

    given: TeamOrGraph
    store: Store
    reward: Reward | str | None = None
    safe_tools: Iterable[Any] = ()
    stand_ins: Mapping[str, Any] | None = None
    redact: Redact | None = None
    normalize: Callable[[str], str] | None = None
    config: Mapping[str, Any] | None = None
    context: Any = None
    safe_nodes: Iterable[Any] = ()
    # By agent, the app's own chat model, once a rehearsal has met it.
    models: dict[str, BaseChatModel] = field(default_factory=dict)
    _teams: dict[tuple[str, str], Team] = field(default_factory=dict)
    _classes: dict[str, type | None] = field(default_factory=dict)
    _dates: dict[str, LoggedDates] = field(default_factory=dict)
    _indexes: dict[str, Any] = field(default_factory=dict)
    _told_of: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        check_text_function("redact", self.redact)
        check_text_function("normalize", self.normalize)
        if not isinstance(self.config, Mapping | None) or set(self.config or ()) - _CONFIG_KEYS:
            raise InputError(
                'config takes "configurable" and "metadata", as in {"configurable": {"user": "7"}}.'
            )
        self.safe_tools, self.stand_ins = tool_names(self.safe_tools), checked_stand_ins(self.stand_ins)
        self.safe_nodes = node_names(self.safe_nodes)

    def team_for(self, run: Run) -> Team:
        """The team at the run's version."""
        if (run.team, run.version) not in self._teams:
            team = (
                self.given
                if isinstance(self.given, Team)
                else Team(self.given, name=run.team).with_version(BASE)
            )
            team = with_reward(team, self.reward)
            team.moment = Moment(self.store)
            if not team.agents and (run.start or {}).get("inner_version"):
                # The version is that of a team within the graph.
                team.version_name = run.version
            if team.version_name != run.version:
                if team.name != run.team and run.version != BASE:
                    raise InputError(
                        f'Run {run.id[:8]} is of {run.team} {run.version}, and not of "{team.name}".'
                    )
                version = None if run.version == BASE else self.store.version(team.name, run.version)
                taken_over = {name for name, own in version.settings.items() if own.model} if version else ()
                if version and version.artifacts.keys() - taken_over and not isinstance(self.given, Team):
                    raise InputError(
                        f"Run {run.id[:8]} used the version {run.version}, which a bare graph cannot. "
                        "Give the Team, with its agents."
                    )
                team = team.with_version(run.version, self.store)
            team.name = run.team
            team.safe_tools = team.safe_tools | frozenset(self.safe_tools)
            team.safe_nodes = team.safe_nodes | frozenset(self.safe_nodes)
            team.stand_ins = {**team.stand_ins, **(self.stand_ins or {})}
            self._teams[run.team, run.version] = team
        return self._teams[run.team, run.version]

    def _comparer(self, run: Run) -> Comparer:
        return Comparer(redact_of(run.team, self.redact), self.normalize)

    def rehearse(self, runs: Sequence[Run], concurrency: int = CONCURRENCY) -> Iterator[Run]:
        """Each run's replay with no change, which makes no call.

        It shows which dates are the clock's, and which index each lookup asks.
        """

        def free(run: Run) -> Attempt:
            attempt = self.attempt(run, Changes(), budget=0, scored=False)
            assert attempt.sandbox
            attempt.sandbox.models = self.models
            return attempt

        for run, again in zip(runs, run_job(map(free, runs), None, concurrency=concurrency), strict=True):
            dates = self._dates[run.id] = LoggedDates(run, again.calls)
            matching = Matching(run, Changes(), self._comparer(run), dates)
            for call in again.calls if dates else ():
                matching.take(call, learn=True)
            for agent in dates.assumed.keys() - self._told_of:
                logger.warning(_ASSUMED_DAY, run.id[:8], agent, *dates.assumed[agent])
                self._told_of.add(agent)
            yield again

    def repeatable(
        self, runs: Sequence[Run], concurrency: int = CONCURRENCY
    ) -> tuple[dict[str, Run], dict[str, str]]:
        """By their ids: the rehearsals of the runs that come out as logged, and why the others do not."""
        for run in runs:
            # A version that cannot be loaded is refused before any node has run.
            self.team_for(run)
        found, skipped = {}, {}
        for run, again in zip(runs, self.rehearse(runs, concurrency), strict=True):
            if reason := self.why_unrepeatable(run, again):
                skipped[run.id] = reason
            else:
                found[run.id] = again
        return found, skipped

    def why_unrepeatable(self, run: Run, again: Run) -> str | None:
        """If only the output differs, as by a time in the state, it will do: both sides are then replays."""
        differs = again.drift not in ((), self._comparer(run).outputs(run, again))
        if differs and again.status in (run.status, "blocked"):
            return explain_drift(run, again)
        if again.status == "ok" != run.status:
            return f"Run {run.id[:8]} no longer fails when it is replayed."
        return (
            None
            if again.status == run.status
            else f"Run {run.id[:8]} cannot be replayed. {why_unfinished(again)}"
        )

    def prepare(self, runs: Iterable[Run], concurrency: int = CONCURRENCY) -> None:
        """Rehearse the runs whose changed replays need that: those with dates or lookups."""
        needy = [run for run in runs if run.start and (LoggedDates(run) or any(map(is_lookup, run.calls)))]
        list(self.rehearse(needy, concurrency) if needy else ())

    def attempt(
        self,
        run: Run,
        changes: Changes,
        *,
        seed: int | None = None,
        draw: int = 0,
        budget: int | None = None,
        scored: bool = True,
        tags: tuple[str, ...] = (),
        begun: Run | None = None,
        team: Team | None = None,
    ) -> Attempt:
        """Draw 0 gives each redrawn call the random numbers that it had, so that its noise cancels.

        `begun` holds answers that are paid for already, such as those of this same replay before it was
        stopped. `team` takes the place of the run's own version.
        """
        team = copy.copy(team or self.team_for(run))
        team.reward = team.reward if scored else None
        nodes = {re.sub(r"(\[\d+\])?#.*", "", call.address) for call in run.calls if "#" in call.address}
        if nodes and not team.factory and not nodes & team.graph.nodes.keys():
            raise InputError(
                f'Run {run.id[:8]} is of "{run.team}", with the nodes {", ".join(sorted(nodes))}. '
                "This graph has none of them. Give the team that made the run."
            )
        redrawn = Changes(resample=changes.resample)
        kept = (call for call in run.calls if not draw and not redrawn.touch(call))
        seeds = {call.address: call.seed for call in kept if call.seed is not None}
        own = secrets.randbits(63) if seed is None else derive_seed(seed, run.id, draw)
        same_for_all = (self.redact, self.normalize, self.config, self.context)
        order = _Order(run, changes, budget, tags, begun, self._dates.get(run.id), *same_for_all)
        return _Replay(
            team, "counterfactual", own, seeds, by=order, classes=self._classes, indexes=self._indexes
        )


def _calls_so_far() -> Sequence[Call]:
    """Those of the replay whose node is running."""
    job, around = job_of(), enclosing()
    return job.recorder.calls_around(around.parent_run_id) if job and around else ()


@dataclass(frozen=True)
class _Order:
    """What one replay is asked to do, apart from its team and its random numbers."""

    logged: Run
    changes: Changes
    budget: int | None
    tags: tuple[str, ...]
    begun: Run | None
    dates: LoggedDates | None
    redact: Redact | None
    normalize: Callable[[str], str] | None
    config: Mapping[str, Any] | None
    context: Any


@dataclass(eq=False, kw_only=True)
class _Replay(Attempt):
    by: _Order
    # The classes that earlier replays in this process have looked up, and the indexes that they have asked.
    classes: InitVar[dict[str, type | None] | None] = None
    indexes: InitVar[dict[str, Any] | None] = None

    def __post_init__(self, classes: dict[str, type | None] | None, indexes: dict[str, Any] | None) -> None:
        # A replay may give the team's graph a checkpointer.
        self.team, self.logged = copy.copy(self.team), self.by.logged
        moment, inner = self.team.moment or Moment(None), (self.logged.start or {}).get("inner_versions", {})
        self.team.moment = Moment(moment.store, self.logged.started_at, dict(inner), moment.sent)
        self.decode = decoder_for(self.team, {} if classes is None else classes)
        self.comparer = Comparer(redact_of(self.logged.team, self.by.redact), self.by.normalize)
        dates = LoggedDates(self.logged) if self.by.dates is None else self.by.dates
        dates = dates.for_replay(map(str, self.by.changes.replace.values()), _calls_so_far)
        matching = Matching(self.logged, self.by.changes, self.comparer, dates)
        indexes = {} if indexes is None else indexes
        self.script = LogScript(matching, self.decode, indexes, budget=self.by.budget, begun=self.by.begun)
        self.sandbox = Sandbox(self.script)

    @property
    def purpose(self) -> Origin:
        return self.logged.origin

    @property
    def given(self) -> list[Any]:
        return [self.by.config, self.by.context]

    async def play(self, config: RunnableConfig) -> None:
        start, thread = self.logged.start, self.logged.thread
        config["configurable"] = (
            {"thread_id": thread or new_id()} if thread or self.team.graph.checkpointer else {}
        )
        if not start:
            await self.invoke(self.logged.task, config, sync=self.team.needs_sync)
            return
        # A text that the graph was given is no task, and goes to it as it is.
        self.team.input = lambda task: task.input
        input, options = self._restore(start, config)
        resumes = list(start["resumes"])
        while True:
            try:
                await self.invoke(input, config, sync=not start["options"]["async"], **options)
            except Exception:
                if not (resume := self._next_resume(resumes)):
                    raise
            else:
                if not (resume := self._next_resume(resumes)):
                    return
            input = self._resume_input(resume)

    def _restore(self, start: Mapping[str, Any], config: RunnableConfig) -> tuple[Any, dict[str, Any]]:
        assert self.sandbox
        own, given = start["options"], self.by.config or {}
        logged = {part: start[part] for part in ("config", "metadata", "context")}
        logged = with_time_left(logged, self.logged.started_at.timestamp(), self.logged.calls)
        settings = {key: value for key, value in self.decode(logged["config"]).items() if value is not None}
        config["configurable"] = {**settings, **given.get("configurable", {}), **config["configurable"]}
        config["metadata"] = {**self.decode(logged["metadata"]), **given.get("metadata", {})}
        config["recursion_limit"] = min(own["steps"], USUAL_STEPS + start.get("steps", 0))
        context = self.decode(logged["context"]) if self.by.context is None else self.by.context
        self.decode.missing.clear()

        # A run with no logged reads is compared with the log's prompts, which show a later write as drift.
        at = start.get("at", self.logged.started_at.timestamp()) if "memory" in start else None
        thread = self.logged.thread
        restore_memory(self.team, self.sandbox.memory, start, self.decode, (thread, thread), at)
        input = self.decode(start["input"])
        warn_of_missing(self.logged.id, self.decode)
        pauses = {f"interrupt_{key}": self.decode(own[key]) or None for key in ("before", "after")}
        return input, {"context": context, **pauses}

    def _next_resume(self, resumes: list[Mapping[str, Any]]) -> Mapping[str, Any] | None:
        """The logged run's answer at the same node, whatever was asked there now."""
        run = self.run
        if not run or not run.start or "pause" not in run.start or (self.sandbox and self.sandbox.blocked):
            return None
        waiting = {node_of(address) for address in run.start["pause"]["waiting"].values()}
        for resume in resumes:
            if resume["after"] == run.status and waiting == set(map(node_of, resume["waiting"].values())):
                # What a person wrote into the state holds only for the state that they saw.
                if "checkpoint" in resume and has_diverged(run):
                    return None
                resumes.remove(resume)
                return resume
        return None

    def _resume_input(self, resume: Mapping[str, Any]) -> Any:
        assert self.sandbox and self.run and self.run.start
        if checkpoint := resume.get("checkpoint"):
            self.sandbox.memory.restore(checkpoint, self.decode(checkpoint["values"]))
        input = self.decode(resume["input"])
        answers, old = input.resume if isinstance(input, Command) else None, resume["waiting"]
        if isinstance(answers, dict) and answers and answers.keys() <= old.keys():
            new = {node_of(address): own for own, address in self.run.start["pause"]["waiting"].items()}
            return changed(input, resume={new[node_of(old[key])]: value for key, value in answers.items()})
        return input

    def labelled(self, run: Run) -> Run:
        run = self.script.finished(run)
        # A team's own `output`, or release 0.1, may read the state differently than this replay did.
        is_old = self.logged.start and "end" not in self.logged.start
        if run.status == self.logged.status == "ok" and not (
            run.drift or has_diverged(run) or self.team.output or is_old
        ):
            run = changed(run, drift=self.comparer.outputs(self.logged, run))
        if run.status == "interrupted":
            error = "The graph was interrupted, and the logged run has no answer that holds there."
            run = changed(run, error=error if self.logged.status != "interrupted" else None)
        run = changed(run, tags=(*run.tags, *self.by.tags))
        return changed(run, task=self.logged.task, source=self.logged.id, thread=self.logged.thread)
