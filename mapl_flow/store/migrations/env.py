"""Alembic's entry point. The store hands it a connection that is already in a transaction."""

from alembic import context

from mapl_flow.store.database import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"], version_table=VERSION_TABLE, transactional_ddl=True
)
with context.begin_transaction():
    context.run_migrations()
