"""When a team's next automatic training is due, and how sure its gain must be. Every process agrees."""

from contextlib import suppress

from filelock import FileLock, Timeout

from mapl_flow.core.stats import sure_sign
from mapl_flow.evaluation.verdicts import Verdict
from mapl_flow.store import Store


def risk_of(test: int) -> float:
    """The chance of a wrong promotion that is allowed in a team's first test, its second, and so on.

    These sum to 5% over any number of tests, which holds however much the tests depend on each other.
    """
    return 0.2 / ((test + 3) * (test + 4))


def passes(verdict: Verdict, test: int) -> bool:
    return sure_sign(verdict.interval(risk_of(test))) > 0


class Rounds:
    def __init__(self, store: Store, team: str) -> None:
        self._store, self._team = store, team
        folder = store.trainings.team_folder(team)
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "auto-train.log"
        # The system frees it if its holder is killed.
        self.lock = FileLock(folder / "auto-train.lock", timeout=0)
        self._counted = folder / "auto-train.count"
        self._tested = folder / "auto-train.tested"

    def is_due(self, every: int) -> bool:
        """None is while a release is undecided, as its version may be the one to start from."""
        if self._store.releases.traffic(self._team).release:
            return False
        before = 0
        with suppress(FileNotFoundError, ValueError):
            before = int(self._counted.read_text(encoding="ascii"))
        count = self._store.feedback_count(self._team)
        # Runs were deleted with their feedback, which would otherwise have to be made up for first.
        if count < before:
            self._counted.write_text(str(count), encoding="ascii")
        return count - before >= every

    def is_busy(self) -> bool:
        with suppress(Timeout), self.lock:
            return False
        return True

    def count_test(self, version: str) -> int:
        """Which test this is, from 1. A line is added for each, so a kill cannot lose the earlier ones."""
        with self._tested.open("a", encoding="ascii") as tested:
            tested.write(f"{version}\n")
        return len(self._tested.read_text(encoding="ascii").splitlines())

    def begin(self) -> None:
        """A round that fails waits for as many new feedbacks as one that succeeds."""
        self._counted.write_text(str(self._store.feedback_count(self._team)), encoding="ascii")
