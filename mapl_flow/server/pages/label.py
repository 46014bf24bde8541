"""Labelling pairs, blind: the template is given what each side said, and never the runs."""

import re
from collections.abc import Iterator
from typing import Any, get_args
from urllib.parse import quote

from starlette.responses import Response

from mapl_flow.core.errors import InputError
from mapl_flow.core.lineage import in_causal_order
from mapl_flow.core.records import Run, new_id
from mapl_flow.server.pages.differences import compare_if_alike
from mapl_flow.server.pages.label_desk import Desk, Offer, Verdict
from mapl_flow.server.pages.rendering import link, redirect, render
from mapl_flow.server.pages.visits import (
    GIVER_COOKIE,
    LONGEST_NAME,
    NAME_COOKIE,
    RefusalError,
    Visit,
    new_giver,
    remember,
)
from mapl_flow.server.pages.wording import call_title, invocation, said
from mapl_flow.store.search import team_names


def show(visit: Visit) -> Response:
    person, team = visit.person, visit.get("team")
    if not person or visit.get("rename"):
        return render("label_name.html", person=person, team=team, longest=LONGEST_NAME)
    turn = Desk(visit.store, visit.giver, person).turn(team, visit.get("tab"))
    try:
        pair = _blind(visit, turn.offer) if turn.offer else None
    except RefusalError:
        # One of its runs has been deleted this moment, and the offer with it.
        return redirect(link("/ui/label", team=team))
    return render(
        "label.html",
        person=person,
        team=team,
        teams=team_names(visit.store),
        pair=pair,
        tab=turn.offer.tab if turn.offer else visit.get("tab"),
        last=turn.last and {"ticket": turn.last.id, "verdict": turn.last.verdict},
        labelled=turn.labelled,
        skipped=turn.skipped,
        after=visit.get("after"),
    )


def decide(visit: Visit) -> Response:
    if not (person := visit.person):
        raise RefusalError(409, "A label needs a name. Open Label, and give yours.")
    desk, tab = Desk(visit.store, visit.giver, person), visit.get("tab") or new_id()
    verdict: Any = visit.choice("verdict", (*get_args(Verdict), "undo", "unskip"), needed=True)
    refusal = None
    if verdict == "unskip":
        desk.forget_skips()
    elif verdict == "undo":
        refusal = desk.undo(_ticket(visit, "last"), tab)
    else:
        refusal = desk.decide(_ticket(visit, "ticket"), verdict, visit.typed("comment").strip() or None)
    # Two tabs that have shown the same pair part ways here.
    tab = new_id() if refusal == "stale" else tab
    after = refusal or ("undo" if verdict == "undo" else "key")
    return redirect(link("/ui/label", team=visit.get("team"), tab=tab, after=after))


def set_name(visit: Visit) -> Response:
    name = " ".join(visit.typed("name").split())
    if not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise InputError(f"Give a name of 1 to {LONGEST_NAME} characters. It is kept with each label.")
    response = redirect(link("/ui/label", team=visit.get("team")))
    remember(response, NAME_COOKIE, quote(name, safe=""))
    # Another name in the same browser is another person.
    if visit.person not in (None, name):
        remember(response, GIVER_COOKIE, new_giver())
    return response


def _ticket(visit: Visit, key: str) -> str:
    """Empty if it is no id, as PostgreSQL refuses some text."""
    return ticket if re.fullmatch("[0-9a-f]{32}", ticket := visit.need(key)) else ""


def _blind(visit: Visit, offer: Offer) -> dict[str, Any]:
    left, right = visit.run(offer.left_run), visit.run(offer.right_run)
    texts = compare_if_alike(left.output, right.output)
    return {
        "ticket": offer.id,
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
