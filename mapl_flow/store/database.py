"""Connecting to a database, and bringing its schema up to date."""

import re
import sqlite3
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Executable,
    NullPool,
    Row,
    RowMapping,
    Select,
    Table,
    create_engine,
    event,
    inspect,
    make_url,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DataError, DBAPIError, IntegrityError
from tenacity import retry, retry_if_exception, wait_random

from mapl_flow.core.credentials import remember
from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.process.fork_safety import around_forks, between_forks
from mapl_flow.store.patience import AT_LENGTH, patience, patience_or

# The newest migration. A store that is already there opens without importing Alembic.
REVISION = "0009"
# Not Alembic's default name: the database may also be home to the user's own app.
VERSION_TABLE = "mapl_flow_revision"
_BUSY_SECONDS = 60
_WRONG_PLACE = re.compile("unable to open|is not a database|already exists")
_MEANT_FOR_POSTGRES = re.compile(r"password=|^postgres(ql)?(\+\w+)?:")
_USER = re.compile(r"^[^/]*//[^:/]*(:[^@]*)?@")
# A Unix socket's name, or a user's, may rightly hold an @.
_MAY_HOLD_AT = re.compile(r"[?&](host|user|password)=[^&]*")
# Under either database's limit on a statement's parameters.
_PAGE = 2000
_migrating = threading.Lock()


def parse_url(location: str) -> URL:
    """A database URL, or the path of a SQLite file. A message never quotes it, as it may hold a password."""
    if "://" not in location and _MEANT_FOR_POSTGRES.search(location):
        raise InputError("Write a PostgreSQL store's URL as postgresql://USER:PASSWORD@HOST/DATABASE.")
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
        if "@" in _MAY_HOLD_AT.sub("", _USER.sub("", location)):
            raise InputError("The store's URL cannot be read. In a password, write @ as %40 and / as %2F.")
        require_extra("postgres", "A PostgreSQL store")
        return url.set(drivername="postgresql+psycopg")
    raise InputError(f'A store cannot be "{url.drivername}". Use a sqlite:/// or postgresql:// URL.')


def _new_engine(url: URL) -> Engine:
    if url.get_backend_name() == "sqlite":
        engine = create_engine(url, max_overflow=-1)
        event.listen(engine, "connect", _set_up_sqlite)
        event.listen(engine, "checkout", _set_sqlite_patience)
    else:
        from mapl_flow.store.postgresql import server_engine

        engine = server_engine(url)
    # Two processes must not share a connection, and SQLite's locks do not pass to a child.
    around_forks(engine, before=Engine.dispose, in_child=lambda own: own.dispose(close=False))
    return engine


# An app that opens its store for each request would use up the server's connections. A file is opened
# anew, as another may have taken its place.
_server_engine = lru_cache(maxsize=16)(_new_engine)


class Database:
    """Connects on first use, so that an app can start while its store is down."""

    def __init__(self, url: URL) -> None:
        remember(url.password, url.query.get("password"), url.query.get("sslpassword"))
        self.file = Path(str(url.database)) if url.get_backend_name() == "sqlite" else None
        self.name = str(self.file or url.set(query={}).render_as_string(hide_password=True))
        self.engine = _new_engine(url) if self.file else _server_engine(url)
        self.was_reached = False
        self.rewrite_mark = self.file and Path(f"{self.file}-rewriting")
        self._start_afresh()
        around_forks(self, in_child=Database._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()

    @property
    def is_being_rewritten(self) -> bool:
        """No commit is worth waiting for while a SQLite file is compacted."""
        return bool(self.rewrite_mark and self.rewrite_mark.exists())

    @contextmanager
    def transaction(self, *, write: bool = False, alone: bool = False) -> Iterator[Connection]:
        """A read sees the store at one moment. A write that is `alone` keeps every other write out."""
        try:
            # SQLite keeps its locks in the process's memory, too.
            with between_forks() if self.file else nullcontext():
                if not self.was_reached:
                    self._reach()
                with self._begin(write, alone) as connection:
                    if write:
                        # A newer release may have migrated the store since it was opened.
                        self._revision(connection)
                    yield connection
        except (DBAPIError, OSError) as error:
            # SQLAlchemy's own message quotes the statement, with the user's text in it.
            cause = getattr(error, "orig", error)
            reason = str(cause).strip().partition("\n")[0]
            if not self.was_reached and (isinstance(error, OSError) or _WRONG_PLACE.search(reason)):
                fix = "Choose a file or database of its own with --store."
                raise InputError(f"{self.name} cannot hold a store: {reason}. {fix}") from None
            state = str(getattr(cause, "sqlstate", ""))
            # PostgreSQL's class 54 is for a value past a limit, such as one too long for an index.
            if state.startswith("54") or isinstance(error, IntegrityError | DataError):
                raise RefusedValueError(f"The store {self.name} refused a value: {reason}") from None
            kind = DeadlockError if state == "40P01" else MaplFlowError
            raise kind(f"The store {self.name} could not be used: {reason}") from None

    def rows(self, query: Executable) -> Sequence[RowMapping]:
        with self.transaction() as connection:
            return connection.execute(query).mappings().all()

    def scalars(self, query: Executable) -> Sequence[Any]:
        with self.transaction() as connection:
            return connection.scalars(query).all()

    def write(self, *statements: Executable) -> None:
        """All of them or none."""
        with self.transaction(write=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def _reach(self) -> None:
        if not self._lock.acquire(timeout=(seconds := patience_or(AT_LENGTH))):
            raise MaplFlowError(f"The store {self.name} has not opened in {seconds:g} seconds")
        try:
            if not self.was_reached:
                self._migrate()
                self.was_reached = True
        finally:
            self._lock.release()

    @contextmanager
    def _begin(self, write: bool, alone: bool = False) -> Iterator[Connection]:
        with self.engine.connect() as connection:
            if not (self.file or write):
                connection.execution_options(isolation_level="REPEATABLE READ")
            with connection.begin():
                if self.file:
                    # A reader that turns into a writer fails at once if another has written meanwhile.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                elif write:
                    function = "pg_advisory_xact_lock" if alone else "pg_advisory_xact_lock_shared"
                    # Or the server would go on waiting for a lock after its client has given up.
                    limit = f"set_config('lock_timeout', '{patience_or(_BUSY_SECONDS) * 1000:.0f}', true)"
                    connection.exec_driver_sql(f"SELECT {limit}, {function}(hashtext('mapl_flow writers'))")
                yield connection

    def _migrate(self) -> None:
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self._refuse_newer_with_log(self.file)
        with self._begin(write=False) as connection:
            found = self._revision_if_any(connection)
        if self.file:
            # Only now, as it rewrites the header of a file that might have been refused.
            _turn_wal_on(self.engine)
        if found == REVISION:
            return
        # Alembic keeps its context in a module, so two stores cannot migrate at once.
        with between_forks(), _migrating, self._begin(write=True, alone=True) as connection:
            from alembic import command

            with patience(AT_LENGTH):
                if self._revision_if_any(connection) != REVISION:
                    command.upgrade(alembic_config(connection), "head")

    def _refuse_newer_with_log(self, file: Path) -> None:
        """A connection that may write folds a log that was left behind into the file, as it closes."""
        if Path(f"{file}-wal").exists():
            address = f"{file.as_uri()}?mode=ro"
            engine = create_engine(
                "sqlite://", creator=lambda: sqlite3.connect(address, uri=True), poolclass=NullPool
            )
            with suppress(DBAPIError), engine.connect() as connection:
                self._revision_if_any(connection)

    def _revision_if_any(self, connection: Connection) -> str | None:
        return self._revision(connection) if inspect(connection).has_table(VERSION_TABLE) else None

    def _revision(self, connection: Connection) -> str | None:
        revision: str | None = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
        if revision and revision > REVISION:
            raise InputError(f"The store {self.name} was written by a newer mapl-flow. Upgrade to open it.")
        return revision


class RefusedValueError(MaplFlowError):
    pass


class DeadlockError(MaplFlowError):
    """PostgreSQL has ended one of two transactions that waited for each other."""


def is_outage(error: Exception) -> bool:
    """Whether a write failed for a fault of the store's, so that it may succeed later as it is."""
    return isinstance(error, MaplFlowError) and not isinstance(error, RefusedValueError)


def alembic_config(connection: Connection | None) -> Any:
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


def lock(connection: Connection, name: str, *, briefly: bool = False) -> None:
    """Keep other processes out until this write transaction ends. SQLite's already does.

    With `briefly`, the server ends the transaction if its client falls silent, as when its machine has gone.
    """
    if connection.dialect.name == "postgresql":
        limit = f"set_config('idle_in_transaction_session_timeout', '{_BUSY_SECONDS}s', true), " * briefly
        query = text(f"SELECT {limit}pg_advisory_xact_lock(hashtext(:name))")
        connection.execute(query, {"name": f"mapl_flow {name}"})


def pages(values: Collection[str]) -> Iterator[list[str]]:
    """In order, as many at a time as one statement can name."""
    listed = sorted(values)
    return (listed[start : start + _PAGE] for start in range(0, len(listed), _PAGE))


def rows_in(
    connection: Connection, query: Select[*tuple[Any, ...]], column: Any, values: Collection[str]
) -> Iterator[Row[*tuple[Any, ...]]]:
    """The query's rows in which the column has one of the values, however many those are."""
    for some in pages(values):
        yield from connection.execute(query.where(column.in_(some))).all()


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
    stop=lambda attempts: (attempts.seconds_since_start or 0) >= patience_or(_BUSY_SECONDS),
    wait=wait_random(0.01, 0.1),
    reraise=True,
)
def _turn_wal_on(engine: Engine) -> None:
    with engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")


def _set_sqlite_patience(connection: sqlite3.Connection, *_: Any) -> None:
    connection.execute(f"PRAGMA busy_timeout = {patience_or(_BUSY_SECONDS) * 1000:.0f}")


def _set_up_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.isolation_level = None
    _set_sqlite_patience(connection)
    # Some builds default to NORMAL, under which a power cut can undo a commit.
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")
    # Builds differ. It is for what goes with no rewrite, such as feedback whose run was refused.
    connection.execute("PRAGMA secure_delete = ON")
