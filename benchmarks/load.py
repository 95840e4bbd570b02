"""500 concurrent audit streams beside a fingerprint job, with health checks throughout."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.tables import format_table, publish_results
from mefa.v1 import authentication_pb2 as pb
from mefa.v1.authentication_pb2_grpc import AuthenticationServiceStub
from tests.support import raw
from tests.support.data import FAMILIES, make_customers, train_model
from tests.support.servers import Server

STREAMS = 500
_BUDGET, _BATCH_SIZE, _WAVES = 500, 50, 3


async def _run_wave(server: Server, fingerprint_id: str, scripts: list[Any]) -> list[float]:
    """Runs the streams, all open at once. Returns how long each health check took."""
    metadata, all_open = [("authorization", f"Bearer {server.token}")], asyncio.Barrier(STREAMS)

    async def audit(stub: Any, batches: list[Any], expected: pb.Result) -> None:
        request = pb.CreateAuditRequest(
            fingerprint_id=fingerprint_id, max_queries=_BUDGET, keep_going=True
        )
        opened = (await stub.CreateAudit(request, metadata=metadata)).audit
        stream = stub.Authenticate(metadata=metadata)
        for batch in batches:
            await stream.write(pb.AuthenticateRequest(audit_id=opened.id, predictions=[batch]))
            result = (await stream.read()).audit.result
            if batch is batches[0]:
                await all_open.wait()
        await stream.done_writing()
        assert result == expected

    async with grpc.aio.insecure_channel(server.address) as channel:
        stub = AuthenticationServiceStub(channel)
        health = health_pb2_grpc.HealthStub(channel)
        delays = []
        audits = asyncio.gather(*(audit(stub, *scripts[n % 2]) for n in range(STREAMS)))
        while not audits.done():
            started = time.perf_counter()
            reply = await health.Check(health_pb2.HealthCheckRequest(), timeout=10)
            assert reply.status == reply.SERVING
            delays.append(time.perf_counter() - started)
            await asyncio.sleep(0.1)
        await audits
    return delays


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory, "store")) as server,
        server.create_client() as client,
    ):
        dataset = client.seal(make_customers(3_000, 0), label="plan")
        fingerprint, scripts = client.fingerprint(dataset, families=FAMILIES), []
        for model in (train_model(dataset.release()), train_model(make_customers(3_000, 1))):
            audit = raw.open_audit(client, fingerprint, max_queries=_BUDGET, keep_going=True)
            answers = model.predict_proba(raw.download_queries(client, audit))
            batches = [
                raw.build_predictions(ids, answers[ids])
                for ids in np.array_split(np.arange(len(answers)), _BUDGET // _BATCH_SIZE)
            ]
            scripts.append((batches, raw.send_predictions(client, audit, *batches)[-1].result))
        large = client.seal(make_customers(20_000, 2), label="plan")
        process = psutil.Process(server.process.pid)
        rows = [["before", "", "", "", f"{process.memory_info().rss / 2**20:.0f}"]]
        for wave in range(1, _WAVES + 1):
            job, started = client.fingerprint(large, wait=False), time.perf_counter()
            delays = asyncio.run(_run_wave(server, fingerprint.id, scripts))
            seconds, state = time.perf_counter() - started, client.get_job(job).state
            job.cancel()
            time.sleep(2)
            health = f"{len(delays)}, the slowest {max(delays):.2f} s"
            rows.append(
                [
                    str(wave),
                    f"{seconds:.0f}",
                    state,
                    health,
                    f"{process.memory_info().rss / 2**20:.0f}",
                ]
            )
        publish_results(
            "load",
            format_table(
                [
                    "Wave of 500",
                    "Seconds",
                    "The job by then",
                    "Health checks",
                    "Server memory after, MiB",
                ],
                rows,
            ),
        )


if __name__ == "__main__":
    main()
