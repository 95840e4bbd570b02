"""Times one tenant's audits on an idle server, and while another tenant overloads it."""

import asyncio
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import mefa
from benchmarks.tables import format_table, publish_results
from tests.support import raw, resource_exhaustion
from tests.support.api import invoke_rpc
from tests.support.data import FAMILIES, make_customers, train_model
from tests.support.servers import Server, run_cli

_AUDITS, _QUERIES = 40, 1_000
_IDLE_STREAMS, _JOBS, _DOWNLOADS, _SILENT_CALLS = 2_000, 100, 20, 50


def _generate_load(address: str, store: Path, owner: str, auditor: str, parent: Connection) -> None:
    """Generate load between the parent's start and stop messages, then send the counts."""
    client, counts = mefa.Client(address, token=owner), Counter[str]()
    seal = partial(client.seal, label="plan", new_records=True)
    wide = seal(make_customers(4_000, 3).assign(plan=np.arange(4_000) % 400))
    fingerprint = client.fingerprint(wide, families=["tree"])
    heavy = client.seal(resource_exhaustion.make_large_table(50))
    large = seal(make_customers(20_000, 4))
    audit = raw.open_audit(client, fingerprint)
    bombs = {
        "a.parquet": resource_exhaustion.build_parquet_bomb(),
        "a.xlsx": resource_exhaustion.build_workbook_bomb(),
    }
    for name, contents in bombs.items():
        store.with_name(name).write_bytes(contents)
    idle_audit = raw.open_audit(mefa.Client(address, token=auditor), fingerprint)
    channel, loop = resource_exhaustion.open_small_window_channel(address), asyncio.new_event_loop()

    def send_bomb(name: str) -> None:
        with suppress(mefa.LimitError):
            client.seal(store.with_name(name), label="plan", new_records=True)

    def send_repeats(**sizes: int) -> Callable[[], Any]:
        message = resource_exhaustion.build_repeated_predictions(
            audit, "7", **sizes
        ).SerializeToString()
        return partial(invoke_rpc, grpc.insecure_channel(address), "Authenticate", [message], owner)

    def back_up() -> None:
        with tempfile.TemporaryDirectory() as directory:
            run_cli("backup", "--store", store, Path(directory, "backup"))

    async def open_streams() -> Any:
        streams = grpc.aio.insecure_channel(address)
        return streams, await resource_exhaustion.open_idle_streams(
            streams, auditor, idle_audit, _IDLE_STREAMS
        )

    def repeat(name: str, action: Callable[[], Any]) -> None:
        while True:
            action()
            counts[name] += 1

    actions = {
        "Parquet bombs": partial(send_bomb, "a.parquet"),
        "workbook bombs": partial(send_bomb, "a.xlsx"),
        "messages of repeats past the limit": send_repeats(batches=6, batch_size=40_000),
        "messages of repeats at the limit": send_repeats(batches=2, batch_size=25_000),
        "backups": back_up,
        "sealings and deletions": lambda: client.delete(
            client.seal(make_customers(500, 5), new_records=True)
        ),
    }
    parent.send("ready")
    parent.recv()
    _, streams = loop.run_until_complete(open_streams())
    downloads = [
        resource_exhaustion.start_stalled_download(channel, owner, heavy) for _ in range(_DOWNLOADS)
    ]
    jobs = [client.fingerprint(large, wait=False) for _ in range(_JOBS)]
    with ExitStack() as stack:
        for _ in range(_SILENT_CALLS):
            stack.enter_context(
                resource_exhaustion.start_silent_call(channel, "/mefa.v1.JobService/GetJob", owner)
            )
        for each in actions.items():
            threading.Thread(target=repeat, args=each, daemon=True).start()
        parent.send("noisy")
        parent.recv()
        open_resources = {
            "idle streams": streams,
            "stalled downloads": downloads,
            "queued jobs": jobs,
        }
        parent.send({name: len(each) for name, each in open_resources.items()} | counts)


def _time_audits(client: mefa.Client, fingerprint: mefa.Fingerprint, suspect: Any) -> list[float]:
    seconds = []
    for _ in range(_AUDITS):
        started = time.perf_counter()
        client.audit(fingerprint, suspect, max_queries=_QUERIES, stop_early=False, probes=False)
        seconds.append(time.perf_counter() - started)
        time.sleep(0.3)  # so that each audit starts under the full load
    return seconds


def main() -> None:
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory, "store")) as server:
        tokens = [server.create_tenant_token("noisy", role) for role in ("owner", "auditor")]
        arguments = server.address, server.store, *tokens, child_pipe
        (
            load_process := context.Process(target=_generate_load, args=arguments, daemon=True)
        ).start()
        child_pipe.close()
        client = server.create_client()
        dataset = client.seal(make_customers(3_000, 0), label="plan", new_records=True)
        fingerprint = client.fingerprint(dataset, families=FAMILIES)
        suspects = {
            "A forest": train_model(dataset.release()),
            "One that takes no time": lambda rows: np.eye(3)[rows["visits"] % 3],
        }
        parent_pipe.recv()
        client.audit(fingerprint, suspects["A forest"])  # loads the fingerprint
        quiet = [_time_audits(client, fingerprint, each) for each in suspects.values()]
        parent_pipe.send("start")
        parent_pipe.recv()
        noisy = [_time_audits(client, fingerprint, each) for each in suspects.values()]
        parent_pipe.send("stop")
        counts, peak = parent_pipe.recv(), server.get_peak_memory()
        load_process.kill()
        client.close()
    rows = [
        [
            name,
            *(f"{1_000 * statistics.mean(each):.0f}" for each in (alone, beside)),
            f"{sum(beside) / sum(alone):.1f}×",
            f"{1_000 * max(alone):.0f}, then {1_000 * max(beside):.0f}",
        ]
        for name, alone, beside in zip(suspects, quiet, noisy, strict=True)
    ]
    header = [
        "Suspect",
        "Mean when quiet, ms",
        "Beside the noise",
        "Slower by",
        "The slowest audit, ms",
    ]
    noises = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    summary = f"The noise: {noises}. The server's peak memory was {peak / 2**20:.0f} MiB."
    publish_results("neighbours", f"{format_table(header, rows)}\n\n{summary}")


if __name__ == "__main__":
    main()
