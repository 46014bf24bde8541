"""Writes through a database's driver. Reads go on."""

import re
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from mapl_flow.core.process.doings import active_doings, note_request
from mapl_flow.core.variables import holding
from mapl_flow.runtime.effects import sql
from mapl_flow.runtime.effects.callers import IMPORTS, guarding, is_excused, judge, permitted
from mapl_flow.runtime.effects.files import is_temporary
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.wrapping import Method

WRITE = "write to a database"
_REDIS_WRITE = re.compile(
    r"SET|DEL|ADD|REM|POP|PUSH|INCR|DECR|STORE|MOVE|TRIM|INSERT|APPEND|PERSIST|RENAME|COPY|UNLINK|FLUSH|SWAP"
    r"|PUBLISH|MERGE|CLAIM|CREATE|DROP|ALTER|CLEAR|(EXPIRE|EXPIREAT|EVAL|EVALSHA|FCALL|XACK|GROUP|GETEX|BITOP)$"
)
# The ids of the SQLite connections that were opened in a run that is not live. They take no weak reference.
_opened_within: set[int] = set()
# By the sandbox, or the scoring, that has made them.
_temporary_tables: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
# The ids of those that have an authorizer.
_authorized: set[int] = set()


def _note_connection(_: str, arguments: tuple[Any, ...]) -> None:
    (_opened_within.add if sandbox_of() else _opened_within.discard)(id(arguments[0]))
    _authorized.discard(id(arguments[0]))


def _if(
    writes: Callable[[object, Any, list[Any]], bool], is_shared: Callable[[Any], object] = lambda _: True
) -> Method:
    """`writes` is given the method's object and its other arguments, and `is_shared` that object alone."""

    def wrapper(original: Method, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        if doings := active_doings.get():
            with holding(active_doings, None):
                counts = is_shared(owner)
            if counts:
                note_request(only_reads=not writes(doings, owner, [*arguments, *options.values()]))
        if (sandbox := guarding()) and writes(sandbox, owner, [*arguments, *options.values()]):
            judge(WRITE, IMPORTS)
        return original(owner, *arguments, **options)

    return wrapper


def _text(value: Any) -> str:
    return bytes(value).decode(errors="replace") if isinstance(value, bytes | bytearray) else str(value)


def sql_writes(maker: object, cursor: Any, given: list[Any]) -> bool:
    query = given[0] if given else ""
    if hasattr(query, "as_string"):
        query = query.as_string(cursor)
    # A template string has its text in parts.
    text = " ? ".join(map(_text, getattr(query, "strings", [query])))
    return sql.writes(text, _temporary_tables.setdefault(maker, set()))


def _sqlite_writes(maker: object, owner: Any, given: list[Any]) -> bool:
    """An authorizer would not do: it is not asked again about a statement that a live run has prepared."""
    if not sql_writes(maker, owner, given):
        return False
    files = _sqlite_files(owner)
    return not (all(map(is_temporary, files)) if files else id(_connection(owner)) in _opened_within)


def _connection(owner: Any) -> Any:
    return owner.connection if isinstance(owner, sqlite3.Cursor) else owner


def _sqlite_files(owner: Any) -> list[str]:
    rows = sqlite3.Cursor(_connection(owner)).execute("PRAGMA database_list")
    return [_text(row[2]) for row in rows if row[2]]


def _may_have_files(owner: Any) -> bool:
    """A reward that runs a model's SQL may have an authorizer, which would take this for the model's."""
    with suppress(sqlite3.Error):
        return id(_connection(owner)) in _authorized or bool(_sqlite_files(owner))
    return True


def _authorize(original: Method, connection: Any, /, *arguments: Any, **options: Any) -> Any:
    _authorized.add(id(connection))
    return original(connection, *arguments, **options)


def _sqlalchemy_writes(maker: object, dialect: Any, given: list[Any]) -> bool:
    """For the drivers that are not wrapped themselves."""
    return dialect.name != "sqlite" and sql_writes(maker, None, given[1:])


def _redis_writes(_: object, __: Any, given: list[Any]) -> bool:
    return bool(given and _REDIS_WRITE.search(_text(given[0]).upper().partition(" ")[0]))


def _aggregate_writes(_: object, __: Any, given: list[Any]) -> bool:
    with suppress(TypeError, LookupError):
        return any(stage in given[0][-1] for stage in ("$out", "$merge"))
    return False


def _for_this_run(original: Method, connection: Any, work: Method, /, *arguments: Any, **options: Any) -> Any:
    """aiosqlite has a thread for each connection, whichever run uses that."""
    sandbox = guarding()
    with permitted(sandbox if sandbox and is_excused() else None):
        return original(connection, partial(copy_context().run, work), *arguments, **options)


_SQL, _REDIS, _ALWAYS = _if(sql_writes), _if(_redis_writes), _if(lambda *_: True)
_MONGO = "pymongo.collection pymongo.asynchronous.collection: Collection AsyncCollection"

EVENTS = {"sqlite3.connect/handle": _note_connection}
WRAPPERS: dict[str, Method] = {
    "sqlite3: Connection Cursor: execute executemany executescript": _if(_sqlite_writes, _may_have_files),
    "sqlite3: Connection: backup": _if(lambda *_: False, _may_have_files),
    "sqlite3: Connection: set_authorizer": _authorize,
    "aiosqlite.core: Connection: _execute": _for_this_run,
    "sqlalchemy.engine.default: DefaultDialect: do_execute do_executemany do_execute_no_params": _if(
        _sqlalchemy_writes, lambda dialect: dialect.name != "sqlite"
    ),
    "psycopg: Cursor AsyncCursor: execute executemany stream copy": _SQL,
    "psycopg2.extensions: cursor: execute executemany copy_expert": _SQL,
    "psycopg2.extensions: cursor: copy_from callproc": _ALWAYS,
    "asyncpg: Connection: execute executemany fetch fetchrow fetchval fetchmany prepare cursor": _SQL,
    "asyncpg: Connection: copy_to_table copy_records_to_table": _ALWAYS,
    "pymysql.cursors MySQLdb.cursors aiomysql.cursors pyodbc: Cursor: execute executemany": _SQL,
    "pymysql.cursors MySQLdb.cursors aiomysql.cursors: Cursor: callproc": _ALWAYS,
    "pyodbc: Connection: execute": _SQL,
    "mysql.connector.cursor mysql.connector.cursor_cext: MySQLCursor CMySQLCursor: execute executemany": _SQL,
    "redis.client redis.asyncio.client: Redis Pipeline: execute_command": _REDIS,
    "redis.cluster redis.asyncio.cluster: RedisCluster ClusterPipeline: execute_command": _REDIS,
    "valkey.client valkey.asyncio.client: Valkey Pipeline: execute_command": _REDIS,
    f"{_MONGO}: insert_one insert_many update_one update_many replace_one delete_one delete_many bulk_write"
    " find_one_and_update find_one_and_replace find_one_and_delete drop rename": _ALWAYS,
    f"{_MONGO}: find count_documents distinct": _if(lambda *_: False),
    f"{_MONGO}: aggregate": _if(_aggregate_writes),
    "pymongo.database pymongo.asynchronous.database: Database AsyncDatabase: drop_collection": _ALWAYS,
    "pymongo: MongoClient AsyncMongoClient: drop_database bulk_write": _ALWAYS,
    # It writes in a task of its own. The store that a graph is given is a throwaway, and is none of these.
    "langgraph.store.base.batch: AsyncBatchedBaseStore: put aput delete adelete": _ALWAYS,
}
