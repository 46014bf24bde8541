"""Alembic's entry point. The store hands it a connection that is already in a transaction."""

from alembic import context

from mapl_flow.store.database import VERSION_TABLE
from mapl_flow.store.tables import metadata

# Keys and indexes are named by the convention of `metadata`.
connection = context.config.attributes["connection"]
context.configure(connection, target_metadata=metadata, version_table=VERSION_TABLE, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
