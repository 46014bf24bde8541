"""A reward's values for many runs, several at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mapl_flow.core.process.threads import as_each_ends
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import Feedback, Run
from mapl_flow.core.redaction import Cleaner
from mapl_flow.rewards import REWARDS_AT_ONCE, Reward, reward_name, score
from mapl_flow.rewards.basis import is_current
from mapl_flow.rewards.names import in_use
from mapl_flow.rewards.renaming import adopt_old_scores
from mapl_flow.store import Store


def score_all(
    reward: Reward,
    runs: Sequence[Run],
    store: Store | None,
    *,
    reuse: bool = False,
    label: str | None = None,
    on_scored: Callable[[Run], None] | None = None,
    at_once: int = REWARDS_AT_ONCE,
) -> list[Feedback]:
    """Each run's feedback, in their order. `label` is that of a progress bar, if there is to be one.

    With a store, each run is read whole from it, and its score is stored as soon as it is known. `reuse` then
    takes what the reward has given before. Without, the runs are scored as they are, and nothing is kept.
    `on_scored` gets each whole run, with that feedback alone, on the caller's thread.
    """

    def scored(run: Run) -> Run:
        # A key in a task is taken out before it is stored.
        whole = replace(store.run(run.id), task=run.task, output=run.output) if store else run
        if not (given := earlier_feedback(whole, reward_name(reward)) if reuse else None):
            given = score(reward, whole)
            # An error's text may quote a key.
            given = replace(given, error=given.error and Cleaner().of(run.team).text(given.error))
            if store:
                store.add_feedback(run.id, given)
        return replace(whole, feedback=(given,))

    if store and reuse:
        for team in {run.team for run in runs}:
            adopt_old_scores(store, team, reward)
    found: dict[int, Feedback] = {}
    # While it is in use, a reward's name is not worked out again for each run.
    with in_use(reward), ProgressBar(label or "", len(runs), show=bool(label) and len(runs) > 1) as bar:
        for place, run in as_each_ends((partial(scored, run) for run in runs), at_once):
            found[place] = run.feedback[0]
            if on_scored:
                on_scored(run)
            bar.add_run(run)
    return [found[place] for place in range(len(runs))]


def earlier_feedback(run: Run, name: str) -> Feedback | None:
    """A reward that failed, or whose basis has changed, is tried again. None is an answer."""
    latest = next((f for f in reversed(run.feedback) if f.name == name and not f.agent), None)
    return latest if latest and not latest.error and is_current(latest, run) else None
