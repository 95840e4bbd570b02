"""Two replicas share a store, and one owner works through both.

Under .ci/with-cluster, the links to PostgreSQL and S3 are also cut, and PostgreSQL is crashed.
"""

import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from os import environ
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import sqlalchemy as sa

from benchmarks.faults.workload import Workload
from benchmarks.tables import format_table, publish_results
from tests.support.relays import Relay
from tests.support.servers import CLUSTER, Server, create_backends

_KILL_COUNT = 100 if CLUSTER else 300
_MEAN_PAUSE, _MAX_OUTAGE = 2.0, 8.0  # seconds
_OUTAGES_PER_KILL = 0.3


def _kill_one(servers: list[Server], workload: Workload, rng: random.Random) -> str:
    """Kill a process of a randomly chosen kind among those that are busy, and return the kind."""
    sandboxes = [each for server in servers for each in server.list_sandboxes()]
    backup = [workload.backup] if workload.backup and workload.backup.poll() is None else []
    kinds = {
        "a job's process": [each for server in servers for each in server.list_descendants(2)],
        "a runner": [each for each in sandboxes if _is_running(each)],
        "a backup": backup,
    }
    busy_kinds = [kind for kind, processes in kinds.items() if processes]
    kind = rng.choice([*busy_kinds, *busy_kinds, "one replica", "one replica", "both replicas"])
    if kind in kinds:
        with suppress(psutil.NoSuchProcess):
            rng.choice(kinds[kind]).kill()
        return kind
    victims = servers if kind == "both replicas" else [rng.choice(servers)]
    for server in victims:
        server.kill()
    for server in victims:
        _start_server(server)
    return kind


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_SLEEPING)
    return False


def _start_server(server: Server) -> None:
    """Start `server`, retrying like a process supervisor while the catalogue is unreachable."""
    while True:
        try:
            return server.start()  # type: ignore[no-any-return]
        except AssertionError:
            assert "cannot reach" in server.log.read_text().splitlines()[-1]


class _Outages:
    def __init__(self, backends: dict[str, str]) -> None:
        """Point `backends` at proxies whose connections can be dropped."""
        self._url = sa.make_url(backends["MEFA_DATABASE"])
        s3 = urlsplit(environ["AWS_ENDPOINT_URL"])
        database, files = Relay(self._url.host, self._url.port), Relay(s3.hostname, s3.port)
        backends["MEFA_DATABASE"] = self._url.set(port=database.port).render_as_string(False)
        backends["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{files.port}"
        self._links = {"Outages of PostgreSQL": database, "Outages of S3": files}

    def inject_outage(self, rng: random.Random) -> str:
        if (link := self._links.get(kind := rng.choice([*self._links, ""]))) is not None:
            link.cut()
            seconds = rng.uniform(1, _MAX_OUTAGE)
            threading.Timer(seconds, setattr, (link, "is_cut", False)).start()
            return kind
        # When one of its processes is killed, it stops them all and recovers from its log.
        engine = sa.create_engine(self._url, poolclass=sa.NullPool)
        with suppress(sa.exc.OperationalError), engine.connect() as connection:
            psutil.Process(connection.scalar(sa.text("SELECT pg_backend_pid()"))).kill()
        return "Crashes of PostgreSQL"


def main() -> None:
    rng, faults, backends = random.Random(0), Counter[str](), create_backends()
    outages = _Outages(backends) if CLUSTER else None
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory, "store"), backends=backends) as first,
        Server(first.store, backends=backends) as second,
        ThreadPoolExecutor() as threads,
    ):
        workload = Workload([first, second], Path(directory))
        running = [threads.submit(task) for task in workload.tasks]
        try:
            for _ in range(_KILL_COUNT):
                if outages and rng.random() < _OUTAGES_PER_KILL:
                    faults[outages.inject_outage(rng)] += 1
                time.sleep(rng.expovariate(1 / _MEAN_PAUSE))
                faults[f"Kills of {_kill_one([first, second], workload, rng)}"] += 1
                if any(task.done() for task in running):
                    break
        finally:
            workload.stopping.set()
        for task in running:
            task.result()
        workload.verify()
        assert '"INTERNAL"' not in first.log.read_text() + second.log.read_text()
    rows = [*sorted(faults.items()), *sorted(workload.counts.items())]
    name, store = (
        ("faults-cluster", "PostgreSQL, S3 and Dask") if CLUSTER else ("faults", "Embedded")
    )
    publish_results(name, format_table([store, "Count"], rows))


if __name__ == "__main__":
    main()
