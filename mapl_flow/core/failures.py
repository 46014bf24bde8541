"""Whose fault it is that a run did not end well, and what a run that the team failed is worth."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from mapl_flow.core.records import Call, Feedback, Run
from mapl_flow.core.scales import comparable
from mapl_flow.core.sources import latest_from

# "blocked" is a run that waits for something that the user has not given: a tool's result, or a `resume`.
Fault = Literal["team", "blocked", "outside"]

# A provider refuses with these what the team sent it, such as a prompt that has grown too long.
_REFUSED = (400, 413, 422)
_NO_ACCESS = (401, 403, 404)
# Anthropic, OpenAI, Gemini and litellm's proxy also answer 400 if the account or its key will not do.
_OF_THE_ACCOUNT = re.compile(
    r"(?i)credit balance is too low|specified (\w+ )?API usage limits|billing.hard.limit"
    r"|API key (not valid|expired)|budget has been exceeded|ExceededBudget"
)
# Some clients parse a structured answer within the call, so the call fails although the model answered.
_UNUSABLE_ANSWER = re.compile(r"\w*(Validation|Parser|FinishReason|Refusal|ContextOverflow)\w*:")
# Providers' own clients raise these where no call is recorded, as for an embedding.
_OUTAGE = re.compile(r"\w*(RateLimit|APIConnection|APITimeout|InternalServer|Unavailable|Overloaded)Error\b")


def fault_of(run: Run) -> Fault | None:
    """None for a run that ended well. A failed run must have its calls, or at least its `outages`."""
    if run.status == "ok":
        return None
    if run.status in ("blocked", "interrupted"):
        return "blocked"
    if run.status != "failed" or outages(run) or _OUTAGE.match(run.error or ""):
        return "outside"
    return "team"


def outages(run: Run, guests: Collection[str] = ()) -> tuple[Call, ...]:
    """The calls that a provider failed, and that no retry or fallback made up for.

    `guests` are agents for which another model answered. If that refuses a request, the team is not at fault.
    """
    asked = [call for call in run.calls if call.kind == "model"]
    return tuple(
        call
        for call in asked
        if call.status == "failed"
        and (not _is_teams(call) or (call.agent in guests and _has_status(call, _REFUSED)))
        and not any(other.status == "ok" and _repeats(other, call) for other in asked)
    )


def met_outage(run: Run) -> bool:
    """Whether a provider's fault shaped it, also if the app caught that, or had another model answer.

    Its reward then says nothing of the team. An error that a replay took from the log is part of that log.
    """
    if fault_of(run) == "outside":
        return True
    asked = [call for call in run.calls if call.kind == "model"]
    return any(
        not any(one.status == "ok" and _repeats(one, call) and _stands_for(one, call) for one in asked)
        for call in asked
        if call.status == "failed" and not (call.answered_by or _is_teams(call))
    )


def _stands_for(later: Call, call: Call) -> bool:
    """A fallback for a model that is never there is how the app works."""
    return later.model == call.model or _lacks_access(call)


def _repeats(later: Call, call: Call) -> bool:
    is_later = later.started_at >= call.started_at
    return is_later and later.agent == call.agent and later.messages == call.messages


def had_no_access(run: Run) -> bool:
    """Whether a model's name or key was wrong or missing, which no waiting mends."""
    return any(map(_lacks_access, outages(run)))


def _lacks_access(call: Call) -> bool:
    kind: str = (call.raw or {}).get("error", {}).get("class", "")
    return _has_status(call, _NO_ACCESS) or kind.endswith("AccessError")


def _is_teams(call: Call) -> bool:
    is_refused = _has_status(call, _REFUSED) and not _OF_THE_ACCOUNT.search(call.error or "")
    return is_refused or bool(_UNUSABLE_ANSWER.match(call.error or ""))


def _has_status(call: Call, statuses: Sequence[int]) -> bool:
    said = (call.raw or {}).get("error", {}).get("fields", {}).get("attributes", {})
    return any(said.get(name) in statuses for name in ("status", "status_code", "code"))


def floor(rewards: Iterable[float]) -> float:
    """What a run that the team failed counts as, among runs with these rewards."""
    return min([0.0, *rewards])


def floored(runs: Sequence[Run], source: str | None = None) -> list[Run]:
    """For training: each run that the team failed gets the floor of its task, as a reward from `source`.

    Any other run that did not end well has no reward, and nor has one that went on without a provider's
    answer. A penalty for a blocked one would teach agents to shun a tool only because it was not declared.
    With no source, any feedback counts.
    """
    runs = comparable(runs)
    rewards: dict[str, list[float]] = defaultdict(list)
    like: Feedback | None = None
    for run in (run for run in runs if run.status == "ok" and not outages(run)):
        if (given := latest_from(run, source)) and given.value is not None:
            like = given
            rewards[run.task.id].append(given.value)
    # Critics, routers and gates compare across tasks, and 0 may be above every reward.
    lowest_of_all = floor(map(min, rewards.values()))

    def counted(run: Run) -> Run:
        # Where nothing at all was rewarded, a floor would hide that the team or its reward is broken.
        if not like or fault_of(run) != "team":
            return replace(run, feedback=())
        lowest = floor(rewards[run.task.id]) if run.task.id in rewards else lowest_of_all
        return replace(run, feedback=(Feedback(lowest, like.source, like.name, scale=like.scale),))

    return [run if run.status == "ok" and not outages(run) else counted(run) for run in runs]
