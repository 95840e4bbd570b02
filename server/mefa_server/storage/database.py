"""Connects to a SQLite or PostgreSQL catalogue, and migrates or copies it.

A catalogue of any revision can be copied, so that an earlier format is read without changes.
"""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from mefa_server.errors import PreconditionError
from mefa_server.formats.store import REVISION, STORE_FORMAT_BY_REVISION

_MIGRATION_LOCK_ID = 0x6D656661
_BUSY_TIMEOUT_SECONDS, _BUSY_RETRY_SECONDS = 30, 0.01
_CHECKPOINT_TIMEOUT_MILLISECONDS = 100
# By default, libpq waits for hours on an unresponsive host.
_POSTGRESQL_TIMEOUTS = {
    "connect_timeout": "10",
    "tcp_user_timeout": "30000",
    "keepalives_idle": "10",
}

_COPY_BATCH_ROWS = 100
# Files that await removal are not copied, so the garbage table is skipped too.
_SKIPPED_TABLES = ("alembic_version", "garbage")
# The source's signing key replaces the target's, because commitments refer to it.
_REPLACED_TABLES = ("signing_key", "tenants")


class Database:
    """A connection pool for the catalogue's database."""

    def __init__(self, url: str | sa.URL, *, read_only: bool = False) -> None:
        """Create the pool for `url`. With `read_only`, SQLite leaves its files unchanged."""
        url = _normalize_url(url)
        self.is_embedded = url.get_backend_name() == "sqlite"
        self.engine = sa.create_engine(
            url,
            hide_parameters=True,
            pool_size=8,
            max_overflow=32,
            pool_pre_ping=not self.is_embedded,
        )
        # SQLite makes a second writer sleep and retry. Within one process, a lock is much faster.
        self._write_lock: AbstractContextManager[Any] = nullcontext()
        if self.is_embedded:
            self._write_lock = threading.Lock()
            sa.event.listen(self.engine, "connect", _configure_sqlite)
            if read_only:
                path = Path(url.database or "")
                sa.event.listen(self.engine, "do_connect", lambda *_: _connect_read_only(path))

    def read(self) -> AbstractContextManager[sa.Connection]:
        """Return a connection for reading, as a context manager."""
        return self.engine.connect()

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Yield a connection in a write transaction, which commits unless the block raises."""
        with self._write_lock, self.engine.begin() as connection:
            if self.is_embedded:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def read_snapshot(self) -> Iterator[sa.Connection]:
        """Yield a connection whose reads all see one consistent snapshot."""
        with self.read() as connection:
            repeatable = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            connection.exec_driver_sql("BEGIN" if self.is_embedded else repeatable)
            yield connection

    def truncate_write_ahead_log(self) -> bool:
        """Truncate SQLite's write-ahead log, which retains copies of deleted rows.

        Returns:
            False if a reader still needs the log. Always True for PostgreSQL.
        """
        if not self.is_embedded:
            return True
        with self._write_lock, self.read() as connection:
            # The checkpoint blocks all writers while it waits for readers, so its timeout is short.
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MILLISECONDS}")
            try:
                return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_SECONDS * 1_000}")

    def get_revision(self) -> str | None:
        """Return the catalogue's Alembic revision, or None if it has no tables."""
        with self.read() as connection:
            return get_revision(connection)

    def migrate(self, revision: str) -> None:
        """Upgrade the catalogue to `revision` under a lock that excludes other migrations."""
        with self.write() as connection:
            if not self.is_embedded:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
            upgrade_schema(connection, revision)


def get_revision(connection: sa.Connection) -> str | None:
    """Return the catalogue's Alembic revision, or None if it has no tables."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    if revision not in STORE_FORMAT_BY_REVISION:
        raise PreconditionError("A newer MeFA wrote this catalogue. Upgrade to open it.")
    return revision


def upgrade_schema(connection: sa.Connection, revision: str = REVISION) -> None:
    """Run the Alembic migrations up to `revision` on `connection`."""
    if get_revision(connection) == revision:
        return
    # Alembic is imported lazily, because it would add 0.2 seconds to every start.
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", location.replace("%", "%%"))
    command.upgrade(settings, revision)


def _normalize_url(raw_url: str | sa.URL) -> sa.URL:
    """Parse `raw_url`, and add the default driver and timeouts if it is a PostgreSQL URL."""
    try:
        url = sa.make_url(raw_url)
    except sa.exc.ArgumentError, ValueError:
        url = sa.URL.create("unknown")
    if url.get_backend_name() == "sqlite":
        return url
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise PreconditionError("--database must be a postgresql://USER@HOST/NAME URL.")
    driver = url.drivername.partition("+")[2] or "psycopg"
    return url.set(drivername=f"postgresql+{driver}", query={**_POSTGRESQL_TIMEOUTS, **url.query})


def _connect_read_only(path: Path) -> sqlite3.Connection:
    """Connect without changing the database's files.

    The mode depends on whether a write-ahead log exists: a writable connection would checkpoint an
    existing log, and a read-only connection would leave a new log behind.
    """
    has_log, has_log_index = (Path(f"{path}-{suffix}").exists() for suffix in ("wal", "shm"))
    mode = f"mode=ro&readonly_shm={has_log_index:d}" if has_log else "mode=rw"
    uri = f"{path.absolute().as_uri()}?{mode}"
    connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
    connection.execute("PRAGMA query_only = ON")
    return connection


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `Database.write` begins transactions explicitly.
    for setting in (
        f"busy_timeout = {_BUSY_TIMEOUT_SECONDS * 1_000}",
        "synchronous = FULL",
        "foreign_keys = ON",
        "secure_delete = ON",
    ):
        connection.execute(f"PRAGMA {setting}")
    _enable_write_ahead_log(connection)


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Switch to WAL mode, and retry while the database is busy.

    If two connections switch a new file concurrently, one fails without waiting for the busy
    timeout.
    """
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(_BUSY_RETRY_SECONDS)


def reflect_tables(connection: sa.Connection) -> dict[str, sa.Table]:
    """Return the tables in dependency order, keyed by their names without the format suffix."""
    metadata = sa.MetaData()
    metadata.reflect(connection)
    return {table.name.partition("_v4")[0]: table for table in metadata.sorted_tables}


def copy_catalogue(source: sa.Connection, target: sa.Connection) -> None:
    """Copy the rows of `source` to `target`, which has the same revision and no resources."""
    # Reflect the SQLite side, because a PostgreSQL database can also hold other applications'
    # tables.
    tables = reflect_tables(target if target.dialect.name == "sqlite" else source)
    for name, table in tables.items():
        if name in _SKIPPED_TABLES:
            continue
        if name in _REPLACED_TABLES:
            target.execute(table.delete())
        columns = [column for column in table.columns if column.name != "parent_id"]
        rows = source.execute(
            sa.select(*columns), execution_options={"yield_per": _COPY_BATCH_ROWS}
        )
        for batch in rows.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in batch])
    # Parents are linked in a second pass, because a job is older than the dataset that it created.
    resources = tables["resources"]
    children = sa.select(resources.c.id.label("child"), resources.c.parent_id)
    links = source.execute(children.where(resources.c.parent_id.is_not(None))).mappings().all()
    if links:
        link = resources.update().where(resources.c.id == sa.bindparam("child"))
        target.execute(link, [dict(row) for row in links])


@contextmanager
def open_at_revision(source: sa.Connection, revision: str = REVISION) -> Iterator[sa.Connection]:
    """Yield `source` if it has `revision`, or else an upgraded copy in a temporary database."""
    source_revision = get_revision(source)
    assert source_revision
    if source_revision == revision:
        yield source
        return
    with (
        closing(sqlite3.connect("")) as database,
        sa.create_engine("sqlite://", creator=lambda: database).connect() as copy,
    ):
        upgrade_schema(copy, source_revision)
        copy_catalogue(source, copy)
        upgrade_schema(copy, revision)
        yield copy
