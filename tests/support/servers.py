"""Real `mefa serve` processes."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import closing, suppress
from typing import ClassVar

import psutil

import mefa
from mefa_server.storage.credentials import Caller, issue_token
from mefa_server.storage.store import Store, StoreLocation

CLUSTER = bool(os.environ.get("MEFA_TEST_DATABASE"))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "`condition` was still false at the timeout"
        time.sleep(0.02)
    return result


def create_backends():
    """Return the settings of an empty store on the cluster services, or {} if embedded."""
    if not CLUSTER:
        return {}
    import boto3
    import sqlalchemy as sa

    name, url = f"mefa{uuid.uuid4().hex}", sa.make_url(os.environ["MEFA_TEST_DATABASE"])
    with sa.create_engine(
        url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
    ).connect() as admin:
        admin.exec_driver_sql(f"CREATE DATABASE {name}")
    boto3.client("s3").create_bucket(Bucket=name)
    return {
        "MEFA_DATABASE": url.set(database=name).render_as_string(hide_password=False),
        "MEFA_FILES": f"s3://{name}/store",
        "MEFA_DASK": os.environ["MEFA_TEST_DASK"],
    }


def run_cli(*arguments, env=None, check=True, cwd=None, stdin_text=None):
    command = [sys.executable, "-m", "mefa", *map(str, arguments)]
    process = subprocess.run(
        command,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        cwd=cwd,
        input=stdin_text,
    )
    assert not check or process.returncode == 0, process.stderr
    return process


class SharedTenantClient(mefa.Client):
    """For a tenant in which many tests store tables of one layout, each an independent draw."""

    def seal(self, data, **options):
        return super().seal(data, **{"new_records": True} | options)

    def register(self, members, **options):
        return super().register(members, **{"new_records": True} | options)


class Server:
    """A `mefa serve` process on a free loopback port."""

    final_checks = ()  # Functions that check a store, once its last server has exited.
    _open_counts: ClassVar = Counter()  # Entered servers, by store directory.

    def __init__(self, store, *flags, backends=None, prelude=""):
        """`prelude` is Python that runs in the server before it starts."""
        self.store, self.flags, self.prelude = store, flags, prelude
        self.backends = create_backends() if backends is None else backends
        self.address = f"127.0.0.1:{find_free_port()}"
        self.log = store.with_name(f"{store.name}-{uuid.uuid4().hex}.log")
        self.start()

    def start(self):
        program = f"{self.prelude}\nfrom mefa.cli import main\nmain()"
        arguments = ["serve", "--store", self.store, "--listen", self.address, *self.flags]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program, *map(str, arguments)],
                env=os.environ | self.backends,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert any("Serving on" in line for line in self.process.stdout), self.log.read_text()

    @property
    def token(self):
        return (self.store / "owner-token").read_text().strip()

    def create_client(self, **options):
        return SharedTenantClient(self.address, **{"token": self.token, **options})

    def run_admin_command(self, *arguments, **options):
        return run_cli(*arguments, "--store", self.store, env=self.backends, **options)

    def create_token_with_cli(self, role, tenant="default"):
        return self.run_admin_command(
            "token", "create", "--role", role, "--tenant", tenant
        ).stdout.strip()

    def open_store(self):
        backends = (self.backends.get(name, "") for name in ("MEFA_DATABASE", "MEFA_FILES"))
        return Store(StoreLocation(self.store, *backends))

    def create_tenant_token(self, name="", role="owner"):
        """Return a token of the tenant `name`, which by default is a new tenant."""
        caller = Caller(name.replace(" ", "-") or uuid.uuid4().hex, role)
        with closing(self.open_store()) as store, store.database.write() as connection:
            return issue_token(connection, caller)

    def create_tenant_client(self):
        return mefa.Client(self.address, token=self.create_tenant_token())

    def get_peak_memory(self):
        """Return the serving process's peak RSS on Linux, and its current RSS elsewhere."""
        with suppress(FileNotFoundError), open(f"/proc/{self.process.pid}/status") as status:
            return next(1_024 * int(line.split()[1]) for line in status if "VmHWM" in line)
        return psutil.Process(self.process.pid).memory_info().rss

    def list_descendants(self, depth=1):
        """Return live processes at `depth` or below: 2 for jobs, and 3 for their workers."""
        generation, processes = _list_children(psutil.Process(self.process.pid)), []
        for level in range(1, 5):
            processes += generation if level >= depth else []
            generation = [each for each in generation if level > 1 or _is_job_fork_server(each)]
            generation = [child for parent in generation for child in _list_children(parent)]
        return [each for each in processes if is_alive(each)]

    def list_sandboxes(self):
        """Return the live sandbox processes, which read and write files."""
        children = [
            each for each in self.list_descendants() if _get_parent_pid(each) == self.process.pid
        ]
        processes = [
            child
            for each in children
            if not _is_job_fork_server(each)
            for child in _list_children(each)
        ]
        return [each for each in processes if is_alive(each)]

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        # A child that is still importing holds the pipe open, so it is not read to its end.
        with self.process.stdout:
            return self.process.wait(timeout=30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        self._open_counts[self.store] += 1
        return self

    def __exit__(self, error, *_):
        self._open_counts[self.store] -= 1
        if self.process.poll() is None:
            self.kill()
        for check in () if error or self._open_counts[self.store] else self.final_checks:
            check(self)


def _list_children(process):
    try:
        return process.children()
    except psutil.NoSuchProcess:
        return []


def _get_parent_pid(process):
    with suppress(psutil.Error):
        return process.ppid()


def _is_job_fork_server(process):
    with suppress(psutil.Error):
        return "multiprocessing.forkserver" in " ".join(process.cmdline())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_if_present(path):
    """The server removes a finished job's checkpoints in the background."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def read_store_bytes(store):
    return b"".join(
        read_if_present(path)
        for path in store.rglob("*")
        if path.is_file() and path.name != "owner-token"
    )
