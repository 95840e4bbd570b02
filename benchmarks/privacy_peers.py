"""The speed of a private training step, beside Opacus."""

import time
import warnings
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.cache import cached
from benchmarks.tables import format_table, publish_results
from mefa_server.models.networks import TrainingConfig
from mefa_server.models.pool import Pool

_RECORDS, _BATCH, _EPOCHS = 17_500, 600, 3


def _time_opacus_step(sizes: list[int], pool: Pool, mode: str) -> float:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    net = nn.Sequential(*layers[:-1])
    loader = DataLoader(TensorDataset(torch.from_numpy(pool.x), torch.from_numpy(pool.y)), _BATCH)
    loss: Any = nn.CrossEntropyLoss()
    net, optimiser, *wrapped, loader = PrivacyEngine().make_private(
        module=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), criterion=loss,
        data_loader=loader, noise_multiplier=4, max_grad_norm=4, grad_sample_mode=mode,
    )  # fmt: skip
    loss, started, steps = wrapped[0] if wrapped else loss, time.perf_counter(), 0
    for _ in range(_EPOCHS):
        for batch, labels in loader:
            optimiser.zero_grad()
            loss(net(batch), labels).backward()
            optimiser.step()
            steps += 1
            if time.perf_counter() - started > 3:
                return (time.perf_counter() - started) / steps
    return (time.perf_counter() - started) / steps


@cached
def time_steps(sizes: list[int]) -> dict[str, float]:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    pool = Pool(
        rng.standard_normal((_RECORDS, sizes[0]), np.float32), rng.integers(10, size=_RECORDS), 10
    )
    with warnings.catch_warnings(action="ignore"):
        seconds = {mode: _time_opacus_step(sizes, pool, mode) for mode in ("hooks", "ew", "ghost")}
    config = TrainingConfig(
        hidden=tuple(sizes[1:-1]),
        epochs=_EPOCHS,
        batch_size=_BATCH,
        learning_rate=0.1,
        use_adam=False,
        clip=4,
        noise=4,
    )
    started = time.perf_counter()
    config(pool, 0)
    return seconds | {"MeFA": (time.perf_counter() - started) / config.count_steps(_RECORDS)}


def main() -> None:
    rows = []
    for sizes in ([60, 1000, 10], [784, 256, 10]):
        *opacus_seconds, mefa_seconds = time_steps(sizes).values()
        milliseconds = [f"{1000 * each:.1f}" for each in (*opacus_seconds, mefa_seconds)]
        rows.append(
            ["-".join(map(str, sizes)), *milliseconds, f"{min(opacus_seconds) / mefa_seconds:.1f}×"]
        )
    header = [
        "Network",
        "Opacus hooks",
        "Opacus ew",
        "Opacus ghost",
        "MeFA",
        "Faster than the best by",
    ]
    publish_results("dp-speed", format_table(header, rows))


if __name__ == "__main__":
    main()
