"""Replaying a run with one answer changed, and the two runs side by side."""

import json
import re
from dataclasses import replace
from threading import BoundedSemaphore
from typing import Any

from langchain_core.messages import AIMessage
from starlette.responses import Response

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.failures import fault_of
from mapl_flow.core.records import Call, Feedback, Run, new_id
from mapl_flow.core.tally import blocking_tool
from mapl_flow.data.feedback.logs import latest_preferences
from mapl_flow.evaluation.counterfactual import replaying
from mapl_flow.jobs.logged_outputs import with_outputs
from mapl_flow.jobs.scores import score_all
from mapl_flow.rewards import is_scored
from mapl_flow.server.pages.call_graph import colours, draw
from mapl_flow.server.pages.differences import compare_calls, compare_texts
from mapl_flow.server.pages.rendering import redirect, render
from mapl_flow.server.pages.visits import RefusalError, Visit
from mapl_flow.server.pages.wording import typed_tool_calls
from mapl_flow.store.findings import is_repair
from mapl_flow.store.labels import preferences_of, stems_from_evaluation

# Each replay holds one of the threads that all pages share.
AT_ONCE = 4
_TOOL_CALLS = 'Write the tool calls as a JSON list: [{"name": "track", "arguments": {"order": 7}}].'


def ask(visit: Visit) -> Response:
    run = visit.run()
    if not run.calls:
        raise InputError(f"Run {run.id[:8]} made no call, so it has no answer to change.")
    call = visit.call(run) if visit.get("call") else run.calls[0]
    shown = _repaired(run, call) if visit.get("repair") else call
    return _form(visit, run, call, shown.output, typed_tool_calls(shown), problem=None, status=200)


def replay(free: BoundedSemaphore, visit: Visit) -> Response:
    run = visit.run()
    call, how = visit.call(run), visit.choice("how", ("edit", "again"), needed=True)
    text, tool_calls = visit.typed("text"), visit.typed("tool_calls")

    def refuse(status: int, problem: str | None) -> Response:
        return _form(visit, run, call, text, tool_calls, problem, status)

    if not (team := visit.served.teams.get(run.team)):
        return refuse(409, None)
    if not free.acquire(blocking=False):
        return refuse(429, f"{AT_ONCE} replays are running already. Try again when one has ended.")
    try:
        change: dict[str, Any] = (
            {"resample": [call.id]} if how == "again" else {"replace": {call.id: _answer(text, tool_calls)}}
        )
        if how == "edit" and _is_unchanged(call, text, tool_calls):
            raise InputError("That is what it answered. Change it, or draw it again.")
        new = replaying.replay(team, run, store=visit.store, **change)
        was_refused = any(c.kind == "model" and c.status == "failed" and not c.answered_by for c in new.calls)
        if fault_of(new) == "outside" or (new.status == "failed" and was_refused):
            return refuse(502, f"The replay could not be finished. {new.error or ''}")
        (run,) = with_outputs([run], team.output, visit.store)
        # A live run is seldom scored, and the replay's reward says nothing alone.
        if team.reward and new.reward is not None and run.status == "ok":
            score_all(team.reward, [run], visit.store, reuse=True)
    except MaplFlowError as error:
        return refuse(400, str(error))
    finally:
        free.release()
    return redirect(f"/ui/runs/{new.id}/changes")


def show_changes(visit: Visit) -> Response:
    logged, new = _both(visit)
    steps = compare_calls(logged, new)
    scored = next((given for given in reversed(new.feedback) if is_scored(given)), None)
    preferences = [p for p in preferences_of(visit.store, new.id) if logged.id in (p.winner, p.loser)]
    return render(
        "changes.html",
        logged=logged,
        new=new,
        steps=steps,
        graph=draw(new.calls),
        marks={step.new.id: step.change for step in steps if step.new},
        found=logged.blame if logged.blame and logged.blame.replay == new.id else None,
        colours=colours([*logged.calls, *new.calls]),
        outputs=compare_texts(logged.output, new.output),
        scored=scored,
        rewards=[_reward(run, scored) for run in (logged, new)],
        blocked=blocking_tool(new),
        preferences=latest_preferences(preferences),
        can_prefer=_can_prefer(visit, logged, new),
    )


def prefer(visit: Visit) -> Response:
    logged, new = _both(visit)
    if not _can_prefer(visit, logged, new):
        raise InputError(
            "A preference needs two runs that ended well, did not drift, and are of no evaluation."
        )
    better = visit.choice("better", ("original", "replay"), needed=True)
    winner, loser = (logged, new) if better == "original" else (new, logged)
    visit.store.add_preference(
        winner.id, loser.id, name=visit.person, comment=visit.typed("comment"), giver=visit.giver
    )
    return redirect(f"/ui/runs/{new.id}/changes")


def _form(
    visit: Visit, run: Run, call: Call, text: str, tool_calls: str, problem: str | None, status: int
) -> Response:
    return render(
        "what_if.html",
        run=run,
        call=call,
        text=text,
        tool_calls=tool_calls,
        graph=draw(run.calls),
        colours=colours(run.calls),
        is_served=run.team in visit.served.teams,
        is_of_graph=bool(run.start),
        status=status,
        problem=problem,
    )


def _repaired(run: Run, call: Call) -> Call:
    """With the answer that blame found. A draw, or a call that failed, has no correction to hold it."""
    if not run.blame or run.blame.call != call.id or run.blame.repair is None:
        raise RefusalError(404, "Blame has no repair for this call. Go back, and load the page again.")
    for correction in filter(is_repair, run.corrections):
        return replace(call, output=correction.text, tool_calls=correction.tool_calls)
    return replace(call, output=run.blame.repair, tool_calls=())


def _is_unchanged(call: Call, text: str, tool_calls: str) -> bool:
    """A form changes line ends. The tool calls can be read, as `_answer` has."""
    made, typed = (json.loads(one.strip() or "[]") for one in (typed_tool_calls(call), tool_calls))
    return call.status == "ok" and (text, typed) == (re.sub(r"\r\n?", "\n", call.output), made)


def _answer(text: str, tool_calls: str) -> str | AIMessage:
    if not tool_calls.strip():
        return text
    try:
        made = [
            {"name": one["name"], "args": one["arguments"], "id": f"call_{new_id()[:24]}"}
            for one in json.loads(tool_calls)
        ]
        return AIMessage(text, tool_calls=made)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"The tool calls cannot be read. {_TOOL_CALLS}") from None


def _both(visit: Visit) -> tuple[Run, Run]:
    new = visit.run()
    if not new.source:
        raise RefusalError(404, f'Run {new.id[:8]} is not a replay. Make one with "What if" on its page.')
    return visit.run(new.source), new


def _reward(run: Run, scored: Feedback | None) -> float | None:
    """By the reward that scored the replay, so that the two numbers are on one scale."""
    same = tuple(given for given in run.feedback if scored is None or given.name == scored.name)
    return replace(run, feedback=same).reward


def _can_prefer(visit: Visit, logged: Run, new: Run) -> bool:
    if new.drift:
        return False
    return logged.status == new.status == "ok" and not stems_from_evaluation(visit.store, logged.id)
