"""One agent alone, asked its logged prompts again, and scored against the logged answers. No tool runs."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from langchain_core.runnables import Runnable
from langgraph.graph import START, StateGraph

from mapl_flow.core.answers import answers_in, is_cut_off
from mapl_flow.core.errors import InputError
from mapl_flow.core.lineage import text_of
from mapl_flow.core.process.fingerprints import fingerprint
from mapl_flow.core.records import Message, Run, Score, Task, digest
from mapl_flow.core.tally import counted
from mapl_flow.core.versions import AgentSettings, Version
from mapl_flow.data.feedback.logs import Logs
from mapl_flow.data.feedback.selection import Rated, Selection, Selector
from mapl_flow.data.feedback.splits import unseen_by
from mapl_flow.models.agent import Agent
from mapl_flow.runtime.detours import options_for
from mapl_flow.runtime.replies import json_object
from mapl_flow.runtime.revisions.revision import Revision
from mapl_flow.store import Store
from mapl_flow.teams.team import Team

logger = logging.getLogger(__name__)

_LOGGED = "logged"
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese have no spaces, so each character counts as a word.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff"
    "\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")


class _State(TypedDict, total=False):
    task: Task
    output: str


def references(name: str, teams: Sequence[Team], tasks: Sequence[Task] | None, store: Store) -> list[Rated]:
    """The agent's good logged answers, newest first, from tasks and threads that no version trained on."""
    team = teams[0]
    logged = list(store.runs(team=team.name, origin=("live", "imported"), calls=False))
    # A student's teacher is taken at its word, and any other agent only where feedback approves.
    students = {own.model for one in teams if (own := one.agents[name]).teacher or own.takes_over}
    selection = Selection(agent=(name,), select="all" if students else None)
    preferences = store.preferences(team=team.name)
    selector = Selector(Logs.of(logged, preferences, store), selection, students)
    unseen = unseen_by([one.version for one in teams], logged, store)
    inputs = {task.input for task in tasks or ()}
    wanted = [run for run in unseen if tasks is None or run.input in inputs]
    found = [
        rated
        for run in Logs.of(wanted, preferences, store).read(True)
        for rated in selector.rate(run)
        if rated.good and rated.call.messages and not is_cut_off(rated.call)
    ]
    # A model that runs here is never given a form of answer.
    if not all(
        own.is_local or "response_format" in own.others for own in (one.agents[name] for one in teams)
    ):
        found = _with_known_forms(found)
    if not found:
        raise InputError(
            f'Agent "{name}" has no logged answer to be scored against. Of {len(logged)} logged runs, '
            f"{len(logged) - len(unseen)} share a task or a thread with the training. {selector.explain()} "
            "Log more runs, or train with --holdout 0.2."
        )
    return found[::-1]


def _with_known_forms(found: list[Rated]) -> list[Rated]:
    """Release 0.1 logged no `response_format`, and an import may lack it."""

    def is_known(rated: Rated) -> bool:
        call = rated.call
        if "end" in (rated.run.start or ()) or "response_format" in call.settings:
            return True
        return json_object(call.output) is None or "json" in text_of(call.messages).lower()

    known = list(filter(is_known, found))
    if lost := len(found) - len(known):
        problem = f"The log lacks the response_format that asked for {counted(lost, 'answer')} in JSON."
        if not known:
            raise InputError(f"{problem} Log more runs, or evaluate the whole team with --tasks.")
        logger.warning("%s Going on with the others.", problem)
    return known


def task_of(rated: Rated, versions: Mapping[str, Version]) -> Task:
    """Without what the logged version added to the prompt, or every other would be asked with that too."""
    call, messages = rated.call, rated.call.messages
    if (version := versions.get(call.version or "")) and (own := version.settings.get(call.agent)):
        messages = Revision(version.name, own).undone(messages)
    logged = {"answer": call.output, "tool_calls": [made["function"] for made in call.tool_calls]}
    asked = {"tools": list(call.tools), "tool_choice": call.settings.get("tool_choice")}
    asked |= {key: call.settings[key] for key in ("stop", "response_format") if key in call.settings}
    fields = {**rated.run.task.fields, _LOGGED: logged | asked}
    return Task(rated.run.input, fields, messages)


def is_in_graph(team: Team, name: str) -> bool:
    """Whether the graph's code leads to that `Agent`. Asked alone, even an unused one answers."""
    found: set[str] = set()

    def note(value: Any) -> str | None:
        if not issubclass(type(value), Agent):
            return None
        found.add(value.name)
        return str(value.name)

    fingerprint(team.plain, known=note)
    return team.built_in or name in found or bool(team.settings.get(name, AgentSettings()).model)


def alone(team: Team, name: str) -> Team:
    """A team of that agent, under the same name and version, that makes one call with a task's messages."""
    agent: Agent = team.agents[name]

    async def answer(state: _State) -> _State:
        task = state["task"]
        asked = options_for(agent, (logged := task.fields[_LOGGED])["tools"], logged, {})
        model: Runnable[Any, Any] = agent.bind(**{"tools": None, "tool_choice": None, **asked})
        return {"output": str((await model.ainvoke(list(task.messages))).text)}

    graph = StateGraph(_State).add_node(name, answer).add_edge(START, name).compile()
    own = Team(graph, name=team.name, agents=[agent], input=lambda task: {"task": task}, output="output")
    own.version, own.version_name, own.reward = team.version, team.version_name, team.reward
    return own


def match(task: Task, run: Run) -> Score:
    """How nearly an answer is the logged one: by its tool calls if either has any, and else by its words."""
    logged, (call,) = task.fields[_LOGGED], answers_in(run)
    theirs, ours = logged["tool_calls"], [made["function"] for made in call.tool_calls]
    if not theirs and not ours:
        words = [_WORD.findall(text.casefold()) for text in (call.output, logged["answer"])]
        overlap = _f1(*words)
        return Score(overlap, {"exact": words[0] == words[1], "words": overlap})
    names = _f1(*([one["name"] for one in side] for side in (ours, theirs)))
    arguments = _f1(*([pair for one in side for pair in _arguments(one)] for side in (ours, theirs)))
    exact = Counter(map(_arguments, ours)) == Counter(map(_arguments, theirs))
    return Score((names + arguments) / 2, {"exact": exact, "tool_names": names, "tool_arguments": arguments})


def _arguments(function: Message) -> frozenset[tuple[str, str, str]]:
    """The order of keys and the spacing of JSON do not count."""
    text = function.get("arguments") or "{}"
    given = json_object(text)
    pairs = {"": text} if given is None else given or {"": None}
    return frozenset((function["name"], key, digest(_plain(value))) for key, value in pairs.items())


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _f1(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0
