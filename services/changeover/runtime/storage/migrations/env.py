from alembic import context

context.configure(transactional_ddl=True, **context.config.attributes)
with context.begin_transaction():
    context.run_migrations()
