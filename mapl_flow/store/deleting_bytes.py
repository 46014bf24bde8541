"""Writing a store anew, so that its files hold no row that was deleted."""

import time
from pathlib import Path

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.store import tables
from mapl_flow.store.database import Database
from mapl_flow.store.patience import AT_LENGTH, patience

_PATIENCE = 60.0
# A write in any database of the server holds rows back, and so does a read of this one, or a replica.
_OLDER_TRANSACTION = text("""
    SELECT txid_snapshot_xmin(txid_current_snapshot()) < :mark OR EXISTS (
        SELECT FROM (
            SELECT backend_xmin AS oldest FROM pg_stat_activity
            WHERE coalesce(datname, current_database()) = current_database()
                AND backend_type IS DISTINCT FROM 'autovacuum worker'
            UNION ALL SELECT xmin FROM pg_replication_slots
        ) held WHERE age(oldest) > age(mod(:mark, 4294967296)::text::xid)
    )
""")


def compact(database: Database) -> None:
    # It is refused here if it is no store, or a newer release's.
    with database.transaction():
        pass
    try:
        with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            mark = database.rewrite_mark
            if _compact_sqlite(connection, mark) if mark else _compact_postgresql(connection):
                return
        reason = "another program is still reading it as it was"
    except (DBAPIError, OSError) as error:
        reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
    raise MaplFlowError(
        f"What was deleted is still in the files of {database.name}: {reason}. "
        "When that has passed, run: mapl-flow store compact"
    )


def _compact_sqlite(connection: Connection, mark: Path) -> bool:
    """Apps see the mark, and leave their writes in the spool without waiting."""
    mark.touch()
    try:
        # `secure_delete` misses the copies that rows leave as they move between pages: about 1 in 1,000.
        connection.exec_driver_sql("VACUUM")
        # This keeps writers out while it waits for readers, and fails at once if another is checkpointing.
        connection.exec_driver_sql("PRAGMA busy_timeout = 200")
        deadline = time.monotonic() + _PATIENCE
        while connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True
    finally:
        mark.unlink(missing_ok=True)


def _compact_postgresql(connection: Connection) -> bool:
    """VACUUM FULL copies the deleted rows that an older transaction could see, and does not say so."""
    mark, deadline = connection.scalar(text("SELECT txid_current()")), time.monotonic() + _PATIENCE
    while connection.scalar(_OLDER_TRANSACTION, {"mark": mark}):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    with patience(AT_LENGTH):
        connection.exec_driver_sql(f"VACUUM (FULL, ANALYZE) {', '.join(tables.metadata.tables)}")
    return True
