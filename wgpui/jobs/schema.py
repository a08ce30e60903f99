"""The job database's tables, and how an older database is brought up to date."""

import sqlite3
from collections.abc import Sequence

from wgpui_models.errors import Refusal

# Entry N holds the statements that take a database from version N to N + 1. Append; never edit a released entry.
MIGRATIONS: Sequence[Sequence[str]] = [
    [
        """
        CREATE TABLE jobs (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            kind TEXT NOT NULL,
            gpu TEXT NOT NULL,
            state TEXT NOT NULL DEFAULT 'queued',
            request TEXT NOT NULL,
            policy TEXT NOT NULL,
            progress TEXT NOT NULL DEFAULT '{}',
            result TEXT NOT NULL DEFAULT '{}',
            error TEXT,
            error_detail TEXT,
            cancel_requested INTEGER NOT NULL DEFAULT 0,
            created_at REAL NOT NULL,
            started_at REAL,
            finished_at REAL
        )
        """,
        "CREATE INDEX jobs_by_state ON jobs (state, id)",
        "CREATE INDEX jobs_by_kind ON jobs (kind, id)",
    ],
]


def migrate(connection: sqlite3.Connection, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
    """Applies the missing migrations, all of them or none."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            raise Refusal(
                f"The job database was written by a newer wgpui (version {version}; this one reads up to "
                f"{len(migrations)}). Update wgpui, or point WGPUI_HOME at another folder."
            )
        for new_version, statements in enumerate(migrations[version:], start=version + 1):
            for statement in statements:
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {new_version}")
