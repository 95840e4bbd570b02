"""The zoo's splits, and what each guilty or innocent suspect answers on them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import mefa
from benchmarks import suspects
from benchmarks.cache import cached, get_client
from benchmarks.public_data import LOADERS, Records
from benchmarks.replay import Replay

MEMBER_COUNT = 10_000  # members, then as many controls, then the rows that innocents train on
LARGER_INNOCENTS = {
    "LR, L2, C=0.5": 25_000,
    "Forest, 70 trees": 25_000,
    "XGBoost, 60 × depth 5": 20_000,
    "MLP 256-128, Adam, 50 epochs": 15_000,
    "15-NN": 20_000,
}


@dataclass(frozen=True)
class Suspect:
    name: str
    guilty: bool
    rows: int = MEMBER_COUNT


SUSPECTS = [
    *(Suspect(name, guilty) for guilty in (True, False) for name in suspects.ZOO),
    *(Suspect(name, False, rows) for name, rows in LARGER_INNOCENTS.items()),
]


@cache
def load_split(data: str, seed: int) -> Records:
    return LOADERS[data]().shuffle(seed)


@cached
def compute_answers(data: str, seed: int, name: str, guilty: bool, rows: int) -> NDArray[Any]:
    """A suspect's probabilities for every member and control."""
    records = load_split(data, seed)
    start = 0 if guilty else 2 * MEMBER_COUNT
    predict = suspects.train(name, records.take(slice(start, start + rows)), seed)
    return np.asarray(predict(records.take(slice(2 * MEMBER_COUNT)).x))


def create_replay_suspect(data: str, seed: int, probabilities: NDArray[Any]) -> suspects.Predictor:
    return _get_replay(data, seed).create_suspect(probabilities)


@cache
def _get_replay(data: str, seed: int) -> Replay:
    return Replay(load_split(data, seed).x[: 2 * MEMBER_COUNT])


def get_store_name(data: str, seed: int, controls: int) -> str:
    return f"{data}-{seed}-{controls}"


def get_owner(data: str, seed: int, controls: int) -> mefa.Client:
    """The client of the store that holds this split, and no other."""
    return get_client(get_store_name(data, seed, controls))


@cached
def get_fingerprint_id(data: str, seed: int, controls: int) -> str:
    records = load_split(data, seed)
    holdout = records.take(slice(MEMBER_COUNT, MEMBER_COUNT + controls)).pair if controls else None
    members, own = records.take(slice(MEMBER_COUNT)).pair, get_owner(data, seed, controls)
    return own.fingerprint(own.register(members, controls=holdout, random_split=bool(controls))).id
