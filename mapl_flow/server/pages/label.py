"""Labelling pairs, blind: the template is given what each side said, and never the runs."""

from collections.abc import Iterator
from typing import Any, get_args
from urllib.parse import quote

from starlette.responses import Response

from mapl_flow.core.errors import InputError
from mapl_flow.core.lineage import in_causal_order
from mapl_flow.core.records import Run
from mapl_flow.server.pages.differences import compare_if_alike
from mapl_flow.server.pages.label_desk import Desk, Offer, Verdict
from mapl_flow.server.pages.rendering import link, redirect, render
from mapl_flow.server.pages.visits import LONGEST_NAME, NAME_COOKIE, RefusalError, Visit
from mapl_flow.server.pages.wording import call_title, invocation, said
from mapl_flow.store.search import team_names

_YEAR = 365 * 24 * 3600


def show(desk: Desk, visit: Visit) -> Response:
    person, team = visit.person, visit.get("team")
    if not person or visit.get("rename"):
        return render("label_name.html", person=person, team=team, longest=LONGEST_NAME)
    turn = desk.turn(person, team)
    try:
        pair = _blind(visit, turn.offer) if turn.offer else None
    except RefusalError:
        # One of its runs has been deleted since.
        desk.withdraw(person)
        return redirect(link("/ui/label", team=team))
    return render(
        "label.html",
        person=person,
        team=team,
        teams=team_names(visit.store),
        pair=pair,
        last=turn.last and {"ticket": turn.last[0].ticket, "verdict": turn.last[1]},
        labelled=turn.labelled,
        skipped=turn.skipped,
        is_stale=bool(visit.get("stale")),
    )


def decide(desk: Desk, visit: Visit) -> Response:
    if not (person := visit.person):
        raise RefusalError(409, "A label needs a name. Open Label, and give yours.")
    verdict: Any = visit.choice("verdict", (*get_args(Verdict), "undo", "unskip"), needed=True)
    if verdict == "unskip":
        desk.forget_skips(person)
        done = True
    elif verdict == "undo":
        done = desk.undo(person, visit.need("last"))
    else:
        done = desk.decide(person, visit.need("ticket"), verdict, visit.typed("comment"))
    return redirect(link("/ui/label", team=visit.get("team"), stale=None if done else 1))


def set_name(visit: Visit) -> Response:
    name = " ".join(visit.typed("name").split())
    if not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise InputError(f"Give a name of 1 to {LONGEST_NAME} characters. It is kept with each label.")
    response = redirect(link("/ui/label", team=visit.get("team")))
    response.set_cookie(NAME_COOKIE, quote(name, safe=""), _YEAR, path="/ui", httponly=True, samesite="lax")
    return response


def _blind(visit: Visit, offer: Offer) -> dict[str, Any]:
    left, right = visit.run(offer.left), visit.run(offer.right)
    texts = compare_if_alike(left.output, right.output)
    return {
        "ticket": offer.ticket,
        "task": left.task,
        "sides": [(texts.before, list(_steps(left))), (texts.after, list(_steps(right)))],
        "same_answer": left.output == right.output,
    }


def _steps(run: Run) -> Iterator[tuple[str, str]]:
    """Each call's name and what it said."""
    for call in in_causal_order(run.calls):
        if call.status == "ok":
            is_tool = call.kind == "tool" and call.tool_calls
            yield invocation(call.tool_calls[0]) if is_tool else call_title(call), said(call)
