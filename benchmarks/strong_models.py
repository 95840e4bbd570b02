"""Stock convolutional networks, as guilty suspects and as innocents stronger than any reference."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from benchmarks.public_data import Records
from benchmarks.suspects import Predictor


def _to_tensor(images: NDArray[Any]) -> torch.Tensor:
    pixels = torch.tensor(images, dtype=torch.float32) / 255 - 0.5
    return pixels.reshape(*images.shape[:3], -1).permute(0, 3, 1, 2)


def train_cnn(records: Records, epochs: int, seed: int) -> Predictor:
    torch.manual_seed(seed)
    x, y = _to_tensor(records.x), torch.tensor(records.y).long()
    net = nn.Sequential(
        *(nn.Conv2d(x.shape[1], 32, 3, padding=1), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * (x.shape[2] // 4) ** 2, 128), nn.ReLU(), nn.Dropout(0.25)),
        nn.Linear(128, int(y.max()) + 1),
    )
    optimiser = torch.optim.Adam(net.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for rows in torch.split(torch.randperm(len(y)), 64):
            optimiser.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(net(x[rows]), y[rows]))
            optimiser.step()
        schedule.step()
    net.eval()

    def predict(images: NDArray[Any]) -> NDArray[np.float64]:
        with torch.no_grad():
            parts = [net(part).softmax(1) for part in torch.split(_to_tensor(images), 500)]
        return np.asarray(torch.cat(parts), np.float64)

    return predict
