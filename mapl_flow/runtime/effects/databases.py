"""Writes through a database's driver. Reads go on."""

import re
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from mapl_flow.runtime.effects import sql
from mapl_flow.runtime.effects.callers import IMPORTS, always, guarding, is_excused, judge, permitted
from mapl_flow.runtime.effects.files import is_temporary
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.wrapping import Method

WRITE = "write to a database"
_REDIS_WRITE = re.compile(
    r"SET|DEL|ADD|REM|POP|PUSH|INCR|DECR|STORE|MOVE|TRIM|INSERT|APPEND|PERSIST|RENAME|COPY|UNLINK|FLUSH|SWAP"
    r"|PUBLISH|MERGE|CLAIM|CREATE|DROP|ALTER|CLEAR|(EXPIRE|EXPIREAT|EVAL|EVALSHA|FCALL|XACK|GROUP|GETEX|BITOP)$"
)
# The ids of the SQLite connections that were opened in a run that is not live. They take no weak reference.
_opened_within: set[int] = set()
_temporary_tables: WeakKeyDictionary[Sandbox, set[str]] = WeakKeyDictionary()


def _note_connection(_: str, arguments: tuple[Any, ...]) -> None:
    (_opened_within.add if sandbox_of() else _opened_within.discard)(id(arguments[0]))


def _if(writes: Callable[[Sandbox, Any, list[Any]], bool]) -> Method:
    """`writes` is given the method's object and its other arguments."""

    def wrapper(original: Method, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        if (sandbox := guarding()) and writes(sandbox, owner, [*arguments, *options.values()]):
            judge(WRITE, IMPORTS)
        return original(owner, *arguments, **options)

    return wrapper


def _text(value: Any) -> str:
    return bytes(value).decode(errors="replace") if isinstance(value, bytes | bytearray) else str(value)


def sql_writes(sandbox: Sandbox, cursor: Any, given: list[Any]) -> bool:
    query = given[0] if given else ""
    if hasattr(query, "as_string"):
        query = query.as_string(cursor)
    # A template string has its text in parts.
    text = " ? ".join(map(_text, getattr(query, "strings", [query])))
    return sql.writes(text, _temporary_tables.setdefault(sandbox, set()))


def _sqlite_writes(sandbox: Sandbox, owner: Any, given: list[Any]) -> bool:
    """An authorizer would not do: it is not asked again about a statement that a live run has prepared."""
    if not sql_writes(sandbox, owner, given):
        return False
    connection = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
    files = [_text(row[2]) for row in sqlite3.Cursor(connection).execute("PRAGMA database_list") if row[2]]
    return not (all(map(is_temporary, files)) if files else id(connection) in _opened_within)


def _sqlalchemy_writes(sandbox: Sandbox, dialect: Any, given: list[Any]) -> bool:
    """For the drivers that are not wrapped themselves."""
    return dialect.name != "sqlite" and sql_writes(sandbox, None, given[1:])


def _redis_writes(_: Sandbox, __: Any, given: list[Any]) -> bool:
    return bool(given and _REDIS_WRITE.search(_text(given[0]).upper().partition(" ")[0]))


def _aggregate_writes(_: Sandbox, __: Any, given: list[Any]) -> bool:
    with suppress(TypeError, LookupError):
        return any(stage in given[0][-1] for stage in ("$out", "$merge"))
    return False


def _for_this_run(original: Method, connection: Any, work: Method, /, *arguments: Any, **options: Any) -> Any:
    """aiosqlite has a thread for each connection, whichever run uses that."""
    sandbox = guarding()
    with permitted(sandbox if sandbox and is_excused() else None):
        return original(connection, partial(copy_context().run, work), *arguments, **options)


_SQL, _REDIS, _ALWAYS = _if(sql_writes), _if(_redis_writes), always(WRITE, IMPORTS)
_MONGO = "pymongo.collection pymongo.asynchronous.collection: Collection AsyncCollection"

EVENTS = {"sqlite3.connect/handle": _note_connection}
WRAPPERS: dict[str, Method] = {
    "sqlite3: Connection Cursor: execute executemany executescript": _if(_sqlite_writes),
    "aiosqlite.core: Connection: _execute": _for_this_run,
    "sqlalchemy.engine.default: DefaultDialect: do_execute do_executemany do_execute_no_params": _if(
        _sqlalchemy_writes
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
    f"{_MONGO}: aggregate": _if(_aggregate_writes),
    "pymongo.database pymongo.asynchronous.database: Database AsyncDatabase: drop_collection": _ALWAYS,
    "pymongo: MongoClient AsyncMongoClient: drop_database bulk_write": _ALWAYS,
    # It writes in a task of its own. The store that a graph is given is a throwaway, and is none of these.
    "langgraph.store.base.batch: AsyncBatchedBaseStore: put aput delete adelete": _ALWAYS,
}
