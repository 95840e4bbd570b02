"""Prints the vectors a second that MLServer at ADDRESS gives, for BATCH, CALLERS and INPUTS."""

import asyncio
import sys
import time
from typing import Any

import grpc
import numpy as np
from mlserver.grpc import dataplane_pb2 as pb

_CALL_COUNT = 2_500


async def measure(address: str, batch: int, callers: int, inputs: int) -> float:
    x = np.random.default_rng(0).random((batch, inputs))
    tensor = {"name": "x", "datatype": "FP64", "shape": x.shape}
    request = pb.ModelInferRequest(
        model_name="m",
        inputs=[tensor | {"contents": {"fp64_contents": x.ravel().tolist()}}],
        outputs=[{"name": "predict_proba"}],
    ).SerializeToString()
    async with grpc.aio.insecure_channel(address) as channel:
        infer: Any = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

        async def send_requests(count: int) -> None:
            for _ in range(count):
                await infer(request)

        await send_requests(20)
        started = time.perf_counter()
        await asyncio.gather(*(send_requests(_CALL_COUNT // callers) for _ in range(callers)))
        return _CALL_COUNT // callers * callers * batch / (time.perf_counter() - started)


if __name__ == "__main__":
    print(asyncio.run(measure(sys.argv[1], *map(int, sys.argv[2:]))))
