"""Connecting to a database, and bringing its schema up to date."""

import re
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Table, create_engine, event, inspect, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError
from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from mapl_flow.errors import InputError, MaplFlowError
from mapl_flow.extras import require_extra

# The newest migration. A store that is already there opens without importing Alembic.
REVISION = "0004"
# Not Alembic's default name: the database may also be home to the user's own app.
VERSION_TABLE = "mapl_flow_revision"
_BUSY_SECONDS = 60
_CONNECT_SECONDS = 10
_WRONG_PLACE = re.compile("unable to open|is not a database|already exists")


def parse_url(location: str) -> URL:
    """A database URL, or the path of a SQLite file."""
    try:
        url = make_url(location) if "://" in location else URL.create("sqlite", database=location)
    except (ArgumentError, ValueError):
        raise InputError(
            "The store's URL cannot be read. Write it as sqlite:///runs.db, or give a path."
        ) from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError(
                "A store needs a file, and keeps weights beside it. Use a URL such as sqlite:///runs.db."
            )
        return url.set(database=str(Path(url.database).expanduser().resolve()))
    if url.get_backend_name() in ("postgres", "postgresql"):
        require_extra("postgres", "A PostgreSQL store")
        return url.set(drivername="postgresql+psycopg")
    raise InputError(f'A store cannot be "{url.drivername}". Use a sqlite:/// or postgresql:// URL.')


class Database:
    """Connects on first use, so that an app can start while its store is down."""

    def __init__(self, url: URL) -> None:
        self.file = Path(str(url.database)) if url.get_backend_name() == "sqlite" else None
        self.name = str(self.file or url.set(query={}).render_as_string(hide_password=True))
        patience = {"connect_timeout": url.query.get("connect_timeout", _CONNECT_SECONDS)}
        arguments = {"timeout": _BUSY_SECONDS} if self.file else patience
        self.engine = create_engine(url, connect_args=arguments, pool_pre_ping=not self.file, max_overflow=-1)
        self._lock = threading.Lock()
        self._ready = False
        if self.file:
            event.listen(self.engine, "connect", _set_up_sqlite)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        try:
            with self._lock:
                if not self._ready:
                    self._migrate()
                    self._ready = True
            with self._begin(write) as connection:
                yield connection
        except (DBAPIError, OSError) as error:
            # SQLAlchemy's own message quotes the statement, with the user's text in it.
            reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            if not self._ready and (isinstance(error, OSError) or _WRONG_PLACE.search(reason)):
                fix = "Choose a file or database of its own with --store."
                raise InputError(f"{self.name} cannot hold a store: {reason}. {fix}") from None
            raise MaplFlowError(f"The store {self.name} could not be used: {reason}") from None

    @contextmanager
    def _begin(self, write: bool) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            if self.file:
                # A reader that turns into a writer fails at once if another has written meanwhile.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def _migrate(self) -> None:
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
        with self._begin(write=False) as connection:
            if self._revision(connection) == REVISION:
                return
        from alembic import command

        with self._begin(write=True) as connection:
            lock(connection, "migration")
            command.upgrade(alembic_config(connection), "head")

    def _revision(self, connection: Connection) -> str | None:
        if not inspect(connection).has_table(VERSION_TABLE):
            return None
        revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if revision and revision > REVISION:
            raise InputError(f"The store {self.name} was written by a newer mapl-flow. Upgrade to open it.")
        return revision


def alembic_config(connection: Connection | None) -> Any:
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


def lock(connection: Connection, name: str) -> None:
    """Keep other processes out until this write transaction ends. SQLite's already does."""
    if connection.dialect.name == "postgresql":
        connection.execute(
            text("SELECT pg_advisory_xact_lock(hashtext(:name))"), {"name": f"mapl_flow {name}"}
        )


def insert_new(connection: Connection, table: Table, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """Insert the rows, by id, that are not there yet. In order, or two writers could deadlock."""
    if rows:
        insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
        connection.execute(insert(table).on_conflict_do_nothing(), [rows[key] for key in sorted(rows)])


def insert_all(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(table.insert(), rows)


# Turning WAL on does not wait for a busy file, as other statements do.
@retry(
    retry=retry_if_exception(lambda error: "locked" in str(error)),
    stop=stop_after_delay(_BUSY_SECONDS),
    wait=wait_random(0.01, 0.1),
    reraise=True,
)
def _set_up_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")
