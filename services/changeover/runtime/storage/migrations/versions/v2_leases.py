"""Which replica of each service leads. Only PostgreSQL uses it."""

import sqlalchemy as sql
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "leases",
        sql.Column("service", sql.Text, primary_key=True),
        # Being unique makes it a key, which the locks of writes and claims rely on.
        sql.Column("term", sql.Text, nullable=False, unique=True),
        sql.Column("holder", sql.Text, nullable=False),
        sql.Column("expiry", sql.DateTime(timezone=True), nullable=False),
    )
