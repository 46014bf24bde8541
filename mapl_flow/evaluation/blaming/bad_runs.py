"""Which runs are bad, and what scores their replays when people's thumbs are all that there is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from langchain_core.language_models import BaseChatModel

from mapl_flow.core.answers import answers_in
from mapl_flow.core.call_marks import is_lookup
from mapl_flow.core.errors import InputError
from mapl_flow.core.failures import fault_of
from mapl_flow.core.holding import slot
from mapl_flow.core.records import Feedback, Run
from mapl_flow.core.sources import reward_from
from mapl_flow.data.feedback.logs import LOGGED, Logs
from mapl_flow.data.feedback.selection import Selection, Selector, Signal
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.models.agent import Agent
from mapl_flow.rewards.judge import Judge
from mapl_flow.runtime.effects.hosted_tools import bare_model
from mapl_flow.store import Store
from mapl_flow.store.labels import scales_of

# A judge that liked a new wording would blame whichever agent speaks last.
_RUBRIC = (
    "The answer is correct and complete, and does what the user asked for. Wording and style count only if "
    "the task or a complaint is about them. Answers that are right alike, or wrong alike, are equally good."
)
# The runs from which a reward's scale is read.
_MOST_FOR_SCALE = 1000


class Marks:
    """People's ratings and a reward's scores, read as `export` does, on the scale of the team's runs."""

    def __init__(
        self, runs: Sequence[Run], store: Store, reward: str | None, threshold: float | None
    ) -> None:
        newest = store.runs(
            team=runs[0].team, origin=LOGGED, calls=False, newest_first=True, limit=_MOST_FOR_SCALE
        )
        self._scales = scales_of(store, runs[0].team)
        every = list({run.id: self._scales.apply(run) for run in (*newest, *runs)}.values())
        given = (reward_from(run, reward) for run in every if reward and run.status == "ok")
        self.scores = scores = [value for value in given if value is not None]
        self.lowest = min(scores, default=0.0)
        # The span of the reward.
        self.scale = (max(scores, default=0) - self.lowest) or 1.0
        # Such a reward is low only beside those of other runs.
        self.is_relative = threshold is None and not set(scores) <= {-1, 0, 1}

        def selector(signal: Signal, source: str | None, edge: float | None) -> Selector:
            selection = Selection(select=signal, reward_source=source, threshold=edge)
            return Selector(Logs(lambda _: iter(every), (), store.by_id), selection)

        self._people = selector("thumb", None, None if reward else threshold)
        self._reward = selector("reward", reward, threshold) if scores else None

    def by_people(self, run: Run) -> bool | None:
        """Whether people found it good. A run that one of them corrected is not."""
        own = tuple(one for one in run.corrections if one.source == "person")
        return _is_good(self._people, replace(self._scales.apply(run), corrections=own))

    def is_bad(self, run: Run) -> bool:
        """A person's word comes before the reward's."""
        if run.status != "ok":
            return fault_of(run) == "team"
        is_good = self.by_people(run)
        if is_good is None and self._reward:
            is_good = _is_good(self._reward, replace(self._scales.apply(run), corrections=()))
        return is_good is False


def _is_good(selector: Selector, run: Run) -> bool | None:
    """A provider's fault excuses nothing here, as the replays tell whether it was the cause."""
    return min((one.good for one in selector.rate(replace(run, calls=tuple(answers_in(run))))), default=None)


def with_scores(runs: Sequence[Run], scores: Mapping[str, Feedback]) -> list[Run]:
    return [
        replace(run, feedback=(*run.feedback, scores[run.id])) if run.id in scores else run for run in runs
    ]


def thumbs_judge(model: BaseChatModel, runs: Sequence[Run]) -> Judge:
    if isinstance(model, Agent):
        plain = {"system": None, "tools": (), "stop": None, "max_tokens": None}
        model = model.model_copy(update=plain).at_lowest_temperature()
    uses_tools = any(call.tool and not is_lookup(call) for run in runs for call in run.calls)
    return Judge(model, _RUBRIC, tool_calls=uses_tools, name="blame-judge")


def own_model(replayer: Replayer, runs: Sequence[Run]) -> BaseChatModel:
    """That of the agent which answers last. The app sends it these texts anyway."""
    speakers = (call.agent for run in runs for call in reversed(run.calls))
    if not (agent := next((one for one in speakers if one in replayer.models), None)):
        raise InputError("With no reward, a model must judge the replays. Name one as the expert.")
    return bare_model(replayer.models[agent])


def is_marked(run: Run) -> bool:
    """Whether it can be told good or bad with no reward."""
    sources = [*(one.source for one in run.feedback), *(one.source for one in run.corrections)]
    return run.status == "failed" or "person" in sources


def comments_on(run: Run) -> str | None:
    latest = {slot(f): f.comment for f in run.feedback if f.source == "person" and f.comment}
    return "\n".join(latest.values()) or None
