import re

from app import DAYS

from mapl_flow import Score


def resolved(task, run):
    """A third each: the right worker took the request, its tool did the right thing, and the reply says so.

    It needs no label, so it can score live runs too. A real desk would ask its order system or a judge.
    """
    order = int(re.search(r"\d+", task.input)[0])
    wants_money = re.search(r"money|pay|refund|charged", task.input, re.IGNORECASE)
    worker, fact = ("billing", "refund") if wants_money else ("shipping", DAYS[order % 5])
    acted = any(
        call.kind == "tool" and str(order) in call.output and fact in call.output for call in run.calls
    )
    parts = {"routed": worker in run.outputs, "acted": acted, "told": acted and fact in run.output}
    return Score(sum(parts.values()) / 3, parts)


def pretend_refund(order):
    return f"Order {order} is refunded."
