"""Which of two runs a reward prefers, for many pairs at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from mapl_flow.core.caps import CapError, all_or_nothing
from mapl_flow.core.errors import describe
from mapl_flow.core.failures import fault_of
from mapl_flow.core.process.threads import as_each_ends
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Feedback, Run
from mapl_flow.core.redaction import Cleaner
from mapl_flow.data.feedback.pairs import Pair
from mapl_flow.rewards import NO_MODEL, REWARDS_AT_ONCE, Reward, reward_name, reward_source
from mapl_flow.rewards.basis import answer_note
from mapl_flow.rewards.judge import Judge
from mapl_flow.rewards.names import in_use
from mapl_flow.store import Store

UNREADABLE = "it could not be read"


@dataclass(frozen=True)
class Comparison:
    """`outcome` is 1 if `first` is the better run, -1 if `second` is, and 0 for a tie.

    It is None if there is no verdict, and `error` may then say why.
    """

    first: Run
    second: Run
    outcome: int | None
    error: str | None = None

    @property
    def pair(self) -> Pair | None:
        if not self.outcome:
            return None
        return Pair(self.first, self.second) if self.outcome > 0 else Pair(self.second, self.first)


def needs_judge(first: Run, second: Run, judge: Reward | None = None) -> bool:
    if not first.status == second.status == "ok":
        return False
    return judge.tells_apart(first, second) if isinstance(judge, Judge) else first.output != second.output


def compare_all(
    reward: Reward,
    pairs: Sequence[tuple[Run, Run]],
    store: Store | None,
    *,
    scores: Mapping[str, Feedback] | None = None,
    comments: Mapping[str, str | None] | None = None,
    label: str | None = None,
    at_once: int = REWARDS_AT_ONCE,
) -> list[Comparison]:
    """In the pairs' order: by a judge's verdict, or for any other reward by the runs' `scores`, by id.

    A run that the team failed loses to one that ended well, and the reward is not asked. With a store, each
    verdict is kept as a preference as soon as it is known. `comments` are people's complaints, by a run's id.
    A judge is shown the one on either run of a pair.
    """

    def compared(a: Run, b: Run) -> Comparison:
        verdict = partial(Comparison, a, b)
        if (faults := {fault_of(a), fault_of(b)}) != {None}:
            return verdict((1 if a.status == "ok" else -1) if faults == {None, "team"} else None)
        if not isinstance(reward, Judge):
            ours, theirs = (scores or {})[a.id], (scores or {})[b.id]
            if ours.value is None or theirs.value is None:
                return verdict(None, ours.error or theirs.error)
            return verdict((ours.value > theirs.value) - (ours.value < theirs.value))
        comment = (comments or {}).get(a.id) or (comments or {}).get(b.id)
        # A subclass's `compare` may take no comment.
        compare = partial(reward.compare, comment=comment) if comment else reward.compare
        try:
            # Where the agent took no part, `compare` says so.
            with all_or_nothing():
                outcome = compare(a.task, a, b) if needs_judge(a, b, reward) or reward.calls_of else 0
        except (*NO_MODEL, CapError):
            raise
        except Exception as error:
            return verdict(None, Cleaner().of(a.team).text(describe(error)))
        return verdict(outcome, UNREADABLE if outcome is None else None)

    found: dict[int, Comparison] = {}
    is_slow = isinstance(reward, Judge) and len(pairs) > 1
    with in_use(reward), ProgressBar(label or "", len(pairs), show=bool(label) and is_slow) as bar:
        for place, one in as_each_ends((partial(compared, *pair) for pair in pairs), at_once):
            found[place] = one
            if store and (pair := one.pair):
                store.add_preference(
                    *(pair.winner.id, pair.loser.id),
                    source=reward_source(reward),
                    name=reward_name(reward),
                    comment=answer_note(pair.winner, pair.loser),
                )
            bar.advance()
    return [found[place] for place in range(len(pairs))]
