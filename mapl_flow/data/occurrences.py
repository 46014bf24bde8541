"""How often each key has been seen, kept on disk so that a large file takes no more memory."""

import sqlite3


class Occurrences:
    def __init__(self) -> None:
        # With no name, SQLite makes a temporary file once its cache is full, and removes it itself.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (key TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        self._database.execute("CREATE TABLE notes (key TEXT PRIMARY KEY, note TEXT)")

    def add(self, key: str) -> int:
        """How many times the key was seen before."""
        before = self.count(key)
        self._database.execute("REPLACE INTO seen VALUES (?, ?)", (key, before + 1))
        return before

    def count(self, key: str) -> int:
        found = self._database.execute("SELECT times FROM seen WHERE key = ?", (key,)).fetchone()
        return int(found[0]) if found else 0

    def note(self, key: str, note: str) -> None:
        self._database.execute("REPLACE INTO notes VALUES (?, ?)", (key, note))

    def noted(self, key: str) -> str | None:
        found = self._database.execute("SELECT note FROM notes WHERE key = ?", (key,)).fetchone()
        return str(found[0]) if found else None

    def close(self) -> None:
        self._database.close()
