"""A replay's script: which logged call answers each new one, and which calls are changed."""

import re
import threading
from dataclasses import replace
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage

from mapl_flow.core.call_marks import is_lookup
from mapl_flow.core.errors import BlockedError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call, Run, new_id
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.drift import drift
from mapl_flow.evaluation.counterfactual.matching import Matching
from mapl_flow.jobs.logged_tools import as_call, calls_within
from mapl_flow.runtime import logged_answers
from mapl_flow.runtime.choose import named_in
from mapl_flow.runtime.clients.likeness import are_same, parts_of
from mapl_flow.runtime.detours import Detour
from mapl_flow.runtime.recording.places import LOOP_NODES, node_of, site_of
from mapl_flow.runtime.sandbox.guard import Answer, Script, ToolUse
from mapl_flow.runtime.sandbox.known_tools import reads_state, without_random_files
from mapl_flow.runtime.state_codec import Decoder

OVER_BUDGET = "The replay was stopped after {} model calls. A loop may be waiting for a silenced agent."
_NOT_LOGGED = "The log has no answer for this call."
_UNRECORDED = (
    '"{}" is asked in a way that is not recorded, so each replay would pay for it. '
    "Ask it through a LangChain chat model, litellm, or the openai or anthropic SDK."
)


class LogScript(Script):
    """`budget` is the most model calls that may be made. With 0, no tool that the log lacks is run either.

    `begun` is the same replay as far as it got before it was stopped. Its answers are not paid for again.
    `indexes` has what each logged lookup asks, by its id. A replay fills it until something changes.
    """

    answers_models = True

    def __init__(
        self,
        matching: Matching,
        decode: Decoder,
        indexes: dict[str, Any],
        *,
        budget: int | None,
        begun: Run | None = None,
    ) -> None:
        self._matching, self._decode, self._indexes = matching, decode, indexes
        self._run, self._changes = matching.logged, matching.changes
        self._used, self._fresh = matching.used, matching.fresh
        self._begun = begun and Matching(begun, Changes(), matching.comparer, matching.dates)
        self._lock = threading.RLock()
        self._within = calls_within(self._run)
        self._budget, self._paid, self._diverged = budget, 0, False
        # Tools that were answered from the log, whose inner calls did not happen again.
        self._skipped: list[Call] = []
        self._refusals: dict[str, str] = {}
        self._detours: dict[str, Detour] = {}
        # Whether documents have been embedded that the log lacks, so that an index may hold other things.
        self._has_indexed = False
        self._unrecorded: list[str] = []
        # Release 0.1 named a prebuilt agent after its node. Its runs' replays keep that name.
        self._agents = {call.agent for call in self._run.calls}
        self._old_names: dict[str, str] = {}

    def model(self, call: Call) -> Answer | None:
        with self._lock:
            if call.id in self._fresh:
                return None
            logged, matches = self._matching.take(call, learn=not self._diverged)
            call = self._as_named_in_log(call, logged)
            if (text := self._replacement(call, logged)) is not None:
                self._diverged = True
                return logged_answers.replaced_answer(text, call)
            is_usable = logged and matches and self._matching.can_answer(logged)
            if logged and is_usable and not self._is_resampled(call, logged):
                self._matching.answered.append((call, logged))
                return logged_answers.logged_answer(logged, self._decode)
            if answer := self._draw(call, logged) or self._paid_before(call):
                return answer
            dates, expert = self._matching.dates, self._changes.experts.get(call.agent)
            if (told := dates.restored(call)) is not call or expert:
                self._detours[call.id] = Detour(told, dates.teller(call.address), expert)
            return None

    def _as_named_in_log(self, call: Call, logged: Call | None) -> Call:
        if logged and call.agent not in self._agents:
            if call.agent.startswith(f"{logged.agent}."):
                # A middleware's call is known to be the agent's only once its node has ended.
                return replace(call, agent=logged.agent)
            if logged.agent in LOOP_NODES and "." not in call.agent:
                self._old_names[call.agent] = logged.agent
        return replace(call, agent=old) if (old := self._old_names.get(call.agent)) else call

    def detour(self, call: Call) -> Detour | None:
        return self._detours.pop(call.id, None)

    def _paid_before(self, call: Call) -> Answer | None:
        paid, matches = self._begun.take(call) if self._begun else (None, False)
        is_whole = paid and matches and paid.status == "ok"
        return logged_answers.logged_answer(paid, self._decode) if paid and is_whole else None

    def choice(self, call: Call) -> Answer | None:
        with self._lock:
            logged, matches = self._matching.take(call, learn=not self._diverged)
            if (forced := named_in(call, self._replacement(call, logged))) is not None:
                self._diverged = True
                return Answer(lambda: forced, {"answered_by": "replacement"})
            if logged and matches and logged.raw and not self._is_resampled(call, logged):
                index = logged.raw["result"]
                return Answer(lambda: index, {"answered_by": "log", "seed": logged.seed})
            return self._draw(call, logged)

    def tool(self, use: ToolUse, *, may_enter: bool) -> Answer | None:
        with self._lock:
            if not (logged := self._take_tool(as_call(use), use.site, use.call_id)):
                self._diverged |= not use.is_known
                refused = self._budget == 0 and may_enter and not use.is_known
                return _refusal(_NOT_LOGGED) if refused else None
            if (text := self._changes.replace.get(logged.id)) is not None:
                self._diverged = True
                result = str(getattr(text, "text", text))
                return Answer(lambda *_, **__: result, {"answered_by": "replacement"})
            inner = self._within[logged.address]
            asks = any(not is_lookup(call) or self._changes.touch(call) for call in inner)
            # A file with a random name has another in this run.
            finds_files = without_random_files(str(use.arguments)) == str(use.arguments)
            passes_on = asks or logged_answers.steers(logged) or (use.is_known and finds_files)
            if (may_enter and passes_on) or logged.id in self._changes.resample:
                return None
            if any(map(self._changes.touch, inner)):
                self._refusals[use.tool.name] = " A changed call is made within it."
            elif self._diverged and reads_state(use.tool):
                self._refusals[use.tool.name] = " It reads the graph's state, which has changed."
            elif "hand-off" in (logged.raw or ()):
                self._refusals[use.tool.name] = " It handed off in the logged run."
            elif logged_answers.carries_conversation(logged):
                self._refusals[use.tool.name] = " Its logged result holds the logged conversation."
            elif answer := logged_answers.logged_result(
                logged, use.call_id, self._waits_before(logged), self._decode
            ):
                self._used.update(call.id for call in inner)
                self._skipped.append(logged)
                return answer
            else:
                self._refusals[use.tool.name] = " Its logged result is an object that cannot be restored."
            return None

    def lookup(self, call: Call, index: Any, *, is_inner: bool) -> Answer | None:
        with self._lock:
            logged = self._take_tool(call, call.address.rpartition("/")[0], None)
            if not logged:
                self._has_indexed |= not is_inner and str(call.tool).endswith(".embed_documents")
                if is_inner or not self._matching.lacks(call):
                    return None
                self._diverged = True
                return _refusal(_NOT_LOGGED) if self._budget == 0 else None
            if (text := self._changes.replace.get(logged.id)) is not None:
                self._diverged = True
                return logged_answers.replaced_lookup(str(getattr(text, "text", text)), logged)
            if not self._diverged:
                self._indexes[logged.id] = parts_of(index)
            if logged.id in self._changes.resample or (
                self._diverged and not self._asks_same(call, index, logged)
            ):
                return None
            return logged_answers.logged_lookup(logged, self._decode)

    def _asks_same(self, call: Call, index: Any, logged: Call) -> bool:
        """A changed answer may have led to another index of the same class, or into one."""
        looks = call.settings.get("index")
        is_alike = looks and looks == logged.settings.get("index") and not self._has_indexed
        return bool(is_alike) and (index == "" or are_same(self._indexes.get(logged.id), parts_of(index)))

    def unrecorded(self, model: str) -> str | None:
        with self._lock:
            reason = _UNRECORDED.format(model)
            self._unrecorded += [reason] * (not self._diverged)
            self._diverged, self._paid = True, self._paid + 1
            if self._budget is None or self._paid <= self._budget:
                return None
            return OVER_BUDGET.format(self._budget) if self._budget else reason

    def why_not_logged(self, use: ToolUse) -> str:
        return self._refusals.get(use.tool.name, " The log has no result for these arguments.")

    def _take_tool(self, asked: Call, site: str, call_id: str | None) -> Call | None:
        """Equal arguments can give different results, so the nearest unused call is taken."""
        alike = self._matching.alike(asked, learn=not self._diverged)
        if is_lookup(asked):
            alike = [c for c in alike if _node(c) == _node(asked)]
            alike = [c for c in alike if c.settings == asked.settings] or alike
        same = [c for c in alike if self._matching.can_answer(c) and (c.raw or c.status == "ok")]
        if not (unused := [call for call in same if call.id not in self._used]):
            return next((call for call in reversed(same) if call.status == "ok"), None)
        here = [c for c in unused if site_of(c.address.rpartition("/")[0]) == site_of(site)] or unused
        logged = next((c for c in here if c.tool_calls[0]["id"] == call_id), here[0])
        self._used.add(logged.id)
        return logged

    def _waits_before(self, tool: Call) -> int:
        earlier = takewhile(lambda call: call is not tool, self._matching.alike(tool))
        return sum(c.tool_calls == tool.tool_calls and "interrupt" in (c.raw or ()) for c in earlier)

    def _replacement(self, call: Call, logged: Call | None) -> str | AIMessage | None:
        given = self._changes.replace
        return given[logged.id] if logged and logged.id in given else given.get(call.agent)

    def _is_resampled(self, call: Call, logged: Call | None) -> bool:
        return call.agent in self._changes.resample or bool(logged and logged.id in self._changes.resample)

    def _draw(self, call: Call, logged: Call | None) -> Answer | None:
        self._fresh[call.id] = self._is_resampled(call, logged)
        self._diverged = True
        self._paid += call.kind == "model"
        if call.kind != "model" or self._budget is None or self._paid <= self._budget:
            return None
        return _refusal(OVER_BUDGET.format(self._budget) if self._budget else _NOT_LOGGED)

    def finished(self, run: Run) -> Run:
        """The replay, with where it drifted, and with the calls within each tool that the log answered."""
        if old := self._old_names:
            renamed = tuple(replace(call, agent=old.get(call.agent, call.agent)) for call in run.calls)
            run = replace(run, calls=renamed, outputs={old.get(k, k): v for k, v in run.outputs.items()})
        calls: list[Call] = []
        skipped = grouped(((call.tool, call.output), call) for call in reversed(self._skipped))
        for call in run.calls:
            calls.append(call)
            if call.answered_by == "log" and (same := skipped[call.tool, call.output]):
                calls += self._moved(same.pop(), call)
        inner = {c.agent: c.output for c in calls if c.kind == "model" and c.status == "ok"}
        carried = {agent: text for agent, text in inner.items() if agent in self._run.outputs}
        outputs = {**carried, **run.outputs} if len(calls) > len(run.calls) else run.outputs
        found = (*self._unrecorded, *drift(run, self._matching))
        return replace(run, calls=tuple(calls), outputs=outputs, drift=found)

    def _moved(self, logged: Call, new: Call) -> list[Call]:
        inner = self._within[logged.address]
        ids = {logged.id: new.id, **{call.id: new_id() for call in inner}}
        return [
            replace(
                call,
                id=ids[call.id],
                address=new.address + call.address.removeprefix(logged.address),
                parents=tuple(ids[parent] for parent in call.parents if parent in ids),
                answered_by="log",
            )
            for call in inner
        ]


def _node(lookup: Call) -> str:
    """Parallel visits to one node differ in their index."""
    return re.sub(r"\[\d+\]", "", node_of(lookup.address))


def _refusal(reason: str) -> Answer:
    def refuse(*_: object, **__: object) -> None:
        raise BlockedError(reason)

    return Answer(refuse, {"status": "blocked", "error": reason})
