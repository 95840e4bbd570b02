"""Evasive suspects: training and output changes that might defeat an audit."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from benchmarks import suspects
from benchmarks.cache import cached
from benchmarks.public_data import Features, Records
from benchmarks.zoo_splits import MEMBER_COUNT, compute_answers, load_split

Vectors = NDArray[Any]
FOREST, BOOSTED, MLP = "Forest, 70 trees", "XGBoost, 60 × depth 5", "MLP 256-128, Adam, 50 epochs"


def apply_temperature(vectors: Vectors, temperature: float) -> Vectors:
    powered = vectors ** (1 / temperature)
    return np.asarray(powered / powered.sum(axis=1, keepdims=True))


def add_noise(vectors: Vectors, deviation: float, seed: int) -> Vectors:
    noisy = (vectors + np.random.default_rng(seed).normal(0, deviation, vectors.shape)).clip(1e-6)
    return np.asarray(noisy / noisy.sum(axis=1, keepdims=True))


def filter_members(vectors: Vectors, mode: str, seed: int) -> Vectors:
    """Corrupt the answer to every exact match with a training row, that is, to every member."""
    members, classes = vectors[:MEMBER_COUNT], vectors.shape[1]
    corrupted = {
        "uniform": np.full(members.shape, 1 / classes),
        "random": np.random.default_rng(seed).dirichlet(np.ones(classes), MEMBER_COUNT),
        "wrong": np.roll(members, 1, axis=1),
        "refused": np.full(members.shape, np.nan),
    }
    return np.concatenate([corrupted[mode], vectors[MEMBER_COUNT:]])


def _drop_columns(x: Features, seed: int) -> Features:
    rng = np.random.default_rng(seed)
    if isinstance(x, pd.DataFrame):
        return x.iloc[:, np.sort(rng.permutation(x.shape[1])[: x.shape[1] // 2])]
    return x * (rng.random(x.shape[1:]) < 0.5)


def _train_student(x: Features, targets: Vectors, seed: int) -> suspects.Predictor:
    """A fresh MLP fitted to soft labels."""
    torch.manual_seed(seed)
    prepare, network = suspects.fit_preprocessor(x), suspects.TorchMLP([256, 128], epochs=30)
    network.fit(prepare.transform(x).astype(np.float32), targets.astype(np.float32))
    return lambda rows: network.predict_proba(prepare.transform(rows).astype(np.float32)).astype(
        float
    )


@cached
def predict_after_retraining(data: str, seed: int, name: str, mode: str) -> Vectors:
    """What a thief who changed its training answers for every member and control."""
    records = load_split(data, seed)
    members, queries = records.take(slice(MEMBER_COUNT)), records.take(slice(2 * MEMBER_COUNT)).x
    if mode.endswith("%"):
        share = members.take(slice(MEMBER_COUNT * int(mode[:-1]) // 100))
        return suspects.train(name, share, seed)(queries)
    if mode == "mixed":
        return suspects.train(
            name, records.take(np.r_[:MEMBER_COUNT, 2 * MEMBER_COUNT : len(records)]), seed
        )(queries)
    if mode == "columns":
        predict = suspects.train(name, Records(_drop_columns(members.x, seed), members.y), seed)
        return predict(_drop_columns(queries, seed))
    if mode == "smoothed":
        hard = members.y[:, None] == np.unique(members.y)
        return _train_student(members.x, 0.8 * hard + 0.2 / hard.shape[1], seed)(queries)
    transfer_set = (
        members.x
        if mode == "distilled on members"
        else records.take(slice(2 * MEMBER_COUNT, 3 * MEMBER_COUNT)).x
    )
    return _train_student(transfer_set, suspects.train(name, members, seed)(transfer_set), seed)(
        queries
    )


def _get_plain_answers(data: str, seed: int, name: str) -> Vectors:
    return compute_answers(data, seed, name, True, MEMBER_COUNT)


def _change_answers(
    change: Callable[..., Vectors], setting: Any
) -> Callable[[str, int, str], Vectors]:
    return lambda data, seed, name: change(_get_plain_answers(data, seed, name), setting, seed)


def _change_training(mode: str) -> Callable[[str, int, str], Vectors]:
    return lambda data, seed, name: predict_after_retraining(data, seed, name, mode)


DISGUISES: dict[str, Callable[[str, int, str], Vectors]] = {
    "None": _get_plain_answers,
    "Noise on the outputs, deviation 0.1": _change_answers(add_noise, 0.1),
    "Noise on the outputs, deviation 0.5": _change_answers(add_noise, 0.5),
    "Label smoothing, 0.2": _change_training("smoothed"),
    "Mixed into all the remaining rows": _change_training("mixed"),
    "Half of the columns": _change_training("columns"),
    "Distilled into an MLP, on the members": _change_training("distilled on members"),
    "Distilled into an MLP, on other rows": _change_training("distilled on others"),
    "Exact matches get a uniform answer": _change_answers(filter_members, "uniform"),
    "Exact matches get a random answer": _change_answers(filter_members, "random"),
    "Exact matches get a wrong answer": _change_answers(filter_members, "wrong"),
    "Exact matches get no answer": _change_answers(filter_members, "refused"),
}
