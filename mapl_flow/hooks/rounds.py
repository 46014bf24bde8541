"""When a team's next automatic training is due. Every process on the machine gets the same answer."""

from contextlib import suppress

from filelock import FileLock, Timeout

from mapl_flow.store import Store


class Rounds:
    def __init__(self, store: Store, team: str) -> None:
        self._store, self._team = store, team
        folder = store._trainings.team_folder(team)
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "auto-train.log"
        # The system frees it if its holder is killed.
        self.lock = FileLock(folder / "auto-train.lock", timeout=0)
        self._counted = folder / "auto-train.count"

    def is_due(self, every: int) -> bool:
        before = 0
        with suppress(FileNotFoundError, ValueError):
            before = int(self._counted.read_text(encoding="ascii"))
        count = self._store._feedback_count(self._team)
        # Runs were deleted with their feedback, which would otherwise have to be made up for first.
        if count < before:
            self._counted.write_text(str(count), encoding="ascii")
        return count - before >= every

    def is_busy(self) -> bool:
        with suppress(Timeout), self.lock:
            return False
        return True

    def begin(self) -> None:
        """A round that fails waits for as many new feedbacks as one that succeeds."""
        self._counted.write_text(str(self._store._feedback_count(self._team)), encoding="ascii")
