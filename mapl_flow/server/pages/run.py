"""One run, and the feedback that can be given on its page."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, get_args

from starlette.responses import Response

from mapl_flow.core.answers import answers_in
from mapl_flow.core.corrections import typed_answer
from mapl_flow.core.costs import cost_of, tokens_of
from mapl_flow.core.records import THUMB, TIE, Call, Contribution, Correction, Feedback, Preference, Run
from mapl_flow.data.feedback.corrections import has_stale_finding, label_states
from mapl_flow.server.pages.blame import fault_in, is_judged
from mapl_flow.server.pages.call_graph import colours, draw
from mapl_flow.server.pages.rendering import redirect, render
from mapl_flow.server.pages.visits import Visit
from mapl_flow.server.pages.wording import typed_tool_calls
from mapl_flow.store import LabelKind
from mapl_flow.store.labels import preferences_of, scales_of, stems_from_evaluation
from mapl_flow.store.search import Search, search_runs, turns_around
from mapl_flow.store.ties import ties_of

_THUMBS = {"up": 1.0, "down": 0.0}
_KINDS = {Feedback: "reward", Preference: "preference", Correction: "correction"}
_RELATED = 12
# Each prompt of an agent's loop repeats the one before, so a long run's prompts have pages of their own.
_MOST_PROMPTS = 30


def show(visit: Visit) -> Response:
    run, store = visit.run(), visit.store
    run = scales_of(store, run.team).apply(run) if run.ratings else run
    labels, is_stale = label_states(run, preferences_of(store, run.id)), has_stale_finding(run)
    run = replace(run, blame=None) if is_stale else run
    credits = _newest_credits(run)
    tokens = [count for call in run.calls if (count := tokens_of(call)) is not None]
    costs = [cost for call in run.calls if (cost := cost_of(call)) is not None]
    turns, has_more_turns = turns_around(store, run, size=_RELATED) if run.thread else ([], False)
    bars, span = _timeline(run.calls)
    return render(
        "run.html",
        run=run,
        graph=draw(run.calls, credits={credit.agent: credit.value for credit in credits}),
        colours=colours(run.calls),
        credits=credits,
        bars=bars,
        span=span,
        tokens=sum(tokens) if tokens else None,
        cost=sum(costs) if costs else None,
        unpriced=sum(map(_lacks_price, run.calls)),
        with_prompts=len(run.calls) <= _MOST_PROMPTS,
        correctable={call.id: typed_tool_calls(call) for call in answers_in(run)},
        tags=[tag for tag in run.tags if not tag.startswith(TIE)],
        ties=ties_of(run),
        labels=[(_KINDS[type(label)], label, state) for label, state in labels],
        is_of_evaluation=stems_from_evaluation(store, run.id),
        turns=turns,
        has_more_turns=has_more_turns,
        replays=search_runs(store, Search(source=run.id, trials=False), size=_RELATED),
        has_trials=bool(search_runs(store, Search(source=run.id, trials=True), size=1).runs),
        fault=fault_in(run, store),
        is_stale=is_stale,
        is_judged=bool(run.blame and is_judged(run.blame)),
        thumb=_thumb_of(run, visit.giver),
    )


def show_call(visit: Visit) -> Response:
    run = visit.run()
    return render("call.html", run=run, call=visit.call(run), colours=colours(run.calls))


def reward(visit: Visit) -> Response:
    run, thumb = visit.run(), visit.choice("thumb", _THUMBS, needed=True)
    comment = visit.typed("comment").strip()
    is_new = comment and [one.comment for one in _ratings(run, visit.giver)][-1:] != [comment]
    if thumb and (is_new or thumb != _thumb_of(run, visit.giver)):
        visit.store.add_reward(
            run.id, _THUMBS[thumb], name=visit.person, comment=comment, scale=THUMB, giver=visit.giver
        )
    return redirect(f"/ui/runs/{run.id}")


def correct(visit: Visit) -> Response:
    run = visit.run()
    answer = typed_answer(visit.typed("text"), visit.typed("tool_calls"))
    made = visit.store.add_correction(
        run.id, answer, call=visit.call(run).id, name=visit.person, giver=visit.giver
    )
    return redirect(f"/ui/runs/{run.id}#call-{made.call}")


def take_back(visit: Visit) -> Response:
    run = visit.run()
    kind: Any = visit.choice("kind", get_args(LabelKind), needed=True)
    which = {key: visit.get(key) for key in ("source", "agent", "call", "other")}
    visit.store.take_back(run.id, kind, name=visit.get("who"), **which)
    return redirect(f"/ui/runs/{run.id}?after=take-back#feedback")


def _lacks_price(call: Call) -> bool:
    """A local model and an answer from the log cost nothing."""
    is_paid = call.kind == "model" and call.status == "ok" and not (call.answered_by or call.completion_ids)
    return is_paid and cost_of(call) is None


def _ratings(run: Run, giver: str) -> list[Feedback]:
    return [f for f in run.feedback if (f.source, f.giver, f.agent) == ("person", giver, None)]


def _thumb_of(run: Run, giver: str) -> str | None:
    own = [one.value for one in _ratings(run, giver)]
    return next((thumb for thumb, value in _THUMBS.items() if own[-1:] == [value]), None)


def _newest_credits(run: Run) -> list[Contribution]:
    """Credits by another rule or reward are not on the same scale. Each agent may have its own baseline."""
    newest = max(run.credits, key=lambda credit: credit.created_at, default=None)
    by_agent = {
        credit.agent: credit
        for credit in sorted(run.credits, key=lambda credit: credit.created_at)
        if newest and (credit.rule, credit.reward) == (newest.rule, newest.reward)
    }
    return list(by_agent.values())


def _timeline(calls: Sequence[Call]) -> tuple[list[tuple[Call, float, float]], float]:
    """Each call with its start and width in percent of the run, and the seconds that they span."""
    if not calls:
        return [], 0.0
    first = min(call.started_at for call in calls)
    starts = [(call.started_at - first) / timedelta(seconds=1) for call in calls]
    span = max(start + call.latency for start, call in zip(starts, calls, strict=True))
    scale = 99.5 / span if span > 0 else 0.0
    return [
        (call, round(start * scale, 2), round(max(call.latency * scale, 0.5), 2))
        for start, call in zip(starts, calls, strict=True)
    ], span
