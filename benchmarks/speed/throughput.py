"""`Authenticate` over concurrent audits, beside MLServer and a bare echo."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import pandas as pd

from benchmarks import public_data, suspects
from benchmarks.cache import cached
from mefa.v1 import authentication_pb2 as pb
from tests.support import peers, raw
from tests.support.servers import Server

_BATCH_SIZE, _STREAMS, _ROUNDS = 256, 32, 5
_SIZES = (20_000, 1_000)
_FEATURES = 16


async def _stream_all(address: str, token: str, scripts: list[list[bytes]]) -> float:
    """The seconds until every message of every stream has its reply."""
    async with grpc.aio.insecure_channel(address) as channel:
        authenticate: Any = channel.stream_stream("/mefa.v1.AuthenticationService/Authenticate")

        async def stream(script: list[bytes]) -> None:
            replies = authenticate(iter(script), metadata=[("authorization", f"Bearer {token}")])
            assert len([reply async for reply in replies]) == len(script)

        await channel.channel_ready()
        started = time.perf_counter()
        await asyncio.gather(*map(stream, scripts))
        return time.perf_counter() - started


def _build_scripts(audits: list[pb.Audit], answers: Any) -> list[list[bytes]]:
    ids = np.arange(audits[0].unanswered)
    batches = [
        raw.build_predictions(part, answers[part])
        for part in np.split(ids, ids[_BATCH_SIZE::_BATCH_SIZE])
    ]
    return [
        [
            pb.AuthenticateRequest(audit_id=audit.id, predictions=[batch]).SerializeToString()
            for batch in batches
        ]
        for audit in audits
    ]


def _load_pooled_digits() -> public_data.Records:
    """MNIST at 4×4, so that MLServer's requests are no larger than they need be."""
    digits = public_data.load_mnist().shuffle(0)
    pixels = digits.x.reshape(-1, 4, 7, 4, 7).mean(axis=(2, 4)).reshape(-1, _FEATURES)
    return public_data.Records(pd.DataFrame(pixels / 255).add_prefix("pixel"), digits.y)


@cached
def measure_rates() -> dict[str, float]:
    """Medians of rounds that take the servers in turn. Suspects are innocent logistic models."""
    digits, results = _load_pooled_digits(), dict[str, list[float]]()
    others = [digits.take(slice(n, n + 10_000)) for n in range(20_000, 70_000, 10_000)]
    echo = [sys.executable, "-m", "benchmarks.speed.echo"]
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory, "store")) as server,
        server.create_client() as client,
        peers.serve_mlserver(
            Path(directory, "peer"), others[0].x.assign(y=others[0].y), "LogisticRegression()"
        ) as (_, peer),
        subprocess.Popen(echo, stdout=subprocess.PIPE, text=True) as echo_process,
    ):
        try:
            assert echo_process.stdout
            echo_address = echo_process.stdout.readline().strip()
            dataset = client.seal(digits.take(slice(_SIZES[0])).pair, withhold=0.3)
            fingerprint = client.fingerprint(dataset)
            queries = raw.download_queries(
                client, raw.open_audit(client, fingerprint, max_queries=10**6)
            )
            for records in others[:_ROUNDS]:
                answers = suspects.train("LR, L2, C=0.5", records, 0)(queries)
                for size in _SIZES:
                    audits = [
                        raw.open_audit(client, fingerprint, max_queries=size)
                        for _ in range(_STREAMS)
                    ]
                    scripts = _build_scripts(audits, answers)
                    vectors = _STREAMS * audits[0].unanswered
                    for name, address in (("MeFA", server.address), ("echo", echo_address)):
                        seconds = asyncio.run(_stream_all(address, server.token, scripts))
                        results.setdefault(f"{name} {size}", []).append(vectors / seconds)
                    assert not any(client.get_audit(each.id).message.unanswered for each in audits)
                infer = [peers.PEERS / "mlserver/bin/python", "-m", "benchmarks.peers.infer", peer]
                output = subprocess.check_output([*infer, *map(str, (_BATCH_SIZE, 8, _FEATURES))])
                results.setdefault("MLServer", []).append(float(output))
        finally:
            echo_process.kill()
    return {name: statistics.median(each) for name, each in results.items()}


def build_rows() -> list[list[str]]:
    results = measure_rates()
    return [
        [
            f"`Authenticate`, audits of {size:,} queries",
            f"{results[f'MeFA {size}']:,.0f} vectors/s",
            f"MLServer: {results['MLServer']:,.0f}; a bare echo: {results[f'echo {size}']:,.0f}",
            f"{results[f'MeFA {size}'] / results['MLServer']:.2f}× MLServer's rate",
        ]
        for size in _SIZES
    ]
