"""What an audit adds to the time in its suspect, and how soon each interface starts."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import public_data, suspects
from benchmarks.cache import cached
from benchmarks.speed.timing import measure_median_seconds, time_call
from tests.support.servers import Server, run_cli

_AUDITS = 51


def _create_python_runner(program: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", program], check=True)


def _build_audit_row(server: Server, data: str) -> list[str]:
    records = public_data.LOADERS[data]().shuffle(0)
    model = suspects.train("LR, L2, C=0.5", records.take(slice(10_000, None)), 0)
    total_seconds, suspect_seconds = np.zeros((2, _AUDITS))

    def timed_suspect(audit: int, queries: Any) -> Any:
        seconds, answers = time_call(model, queries)
        suspect_seconds[audit] += seconds
        return answers

    with server.create_client() as client:
        fingerprint = client.fingerprint(client.seal(records.take(slice(10_000)).pair))
        for audit in range(_AUDITS):
            total_seconds[audit] = time_call(
                client.audit, fingerprint, partial(timed_suspect, audit)
            )[0]
    overhead = 1000 * (total_seconds - suspect_seconds)
    return [
        f"An audit of 1,000 queries, {data}",
        f"{1000 * np.median(total_seconds):.0f} ms",
        f"in the suspect: {1000 * np.median(suspect_seconds):.0f} ms",
        f"{np.median(overhead):.0f} ms of overhead; {overhead[0]:.0f} ms the first time",
    ]


@cached
def build_rows() -> list[list[str]]:
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory, "store")) as server:
        results = [_build_audit_row(server, data) for data in ("bank", "letter")]
        imports = measure_median_seconds(_create_python_runner("import grpc, pandas"))
        ready = f"import os, mefa; mefa.Client.local({str(server.store)!r}); os._exit(0)"
        starts = {
            "`mefa --help`": measure_median_seconds(lambda: run_cli("--help")),
            "From Python's start to `Client.local` ready": measure_median_seconds(
                _create_python_runner(ready)
            ),
        }
    baseline = f"importing grpc and pandas: {imports:.2f} s"
    return results + [
        [name, f"{seconds:.2f} s", baseline, f"{seconds / imports:.1f}× the time"]
        for name, seconds in starts.items()
    ]
