"""Real splits that must be accepted as controls, and ones that must be refused."""

import re

import numpy as np
import pandas as pd

import mefa
from benchmarks import public_data, suspects
from benchmarks.cache import cached, open_temporary_client
from benchmarks.public_data import Records
from benchmarks.tables import format_table, publish_results
from benchmarks.thieves import FOREST


def _split_at(records: Records, index: int) -> tuple[Records, Records]:
    return records.take(slice(index)), records.take(slice(index, None))


def _split_pendigits() -> tuple[Records, Records]:
    frames = [
        pd.read_csv(public_data.DATA_DIRECTORY / f"pendigits.{end}", skipinitialspace=True)
        for end in ("tra", "tes")
    ]
    first, second = (Records(frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy()) for frame in frames)
    return first, second


def _split_cleaned_adult() -> tuple[Records, Records]:
    used, others = _split_at(public_data.load_adult().shuffle(0), 20_000)
    members, controls = _split_at(used, 10_000)
    vectors = suspects.train(FOREST, others, 0)(members.x)
    true_probabilities = vectors[
        np.arange(len(members)), np.unique(members.y, return_inverse=True)[1]
    ]
    return members.take(np.sort(np.argsort(true_probabilities)[400:])), controls


SPLITS = {
    "Adult, its own train and test files": lambda: _split_at(public_data.load_adult(), 32_561),
    "Pendigits, split by writer": _split_pendigits,
    "MNIST, its own train and test files": lambda: _split_at(public_data.load_mnist(), 60_000),
    "Bank marketing, split by date": lambda: _split_at(public_data.load_bank(), 30_000),
    "Adult, less the 4% of members that a forest gets most wrong": _split_cleaned_adult,
}


@cached
def register_split(name: str) -> str:
    members, controls = SPLITS[name]()
    try:
        with open_temporary_client() as client:
            client.register(members.pair, controls=controls.pair, random_split=True)
    except mefa.RefusedError as error:
        return "refused: " + "; ".join(
            re.findall(r"\((overlap|cleaning|drift: AUC [\d.]+)", str(error))
        )
    return "accepted"


if __name__ == "__main__":
    publish_results(
        "controls",
        format_table(["Split", "Outcome"], ([name, register_split(name)] for name in SPLITS)),
    )
