"""The public datasets that the benchmarks run on, and their random splits."""

import os
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DATA_DIRECTORY = Path(os.environ.get("MEFA_BENCHMARK_DATA", "data"))
ADULT_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week"),
    *("native_country", "income"),
]

Features = Any  # a DataFrame for tables, an array for images


@dataclass(frozen=True)
class Records:
    x: Features
    y: NDArray[Any]

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: NDArray[np.int64] | slice) -> Records:
        if isinstance(self.x, pd.DataFrame):
            return Records(self.x.iloc[rows].reset_index(drop=True), self.y[rows])
        return Records(self.x[rows], self.y[rows])

    def shuffle(self, seed: int) -> Records:
        return self.take(np.random.default_rng(seed).permutation(len(self)))

    @property
    def pair(self) -> tuple[Features, NDArray[Any]]:
        return self.x, self.y


def _split_label(frame: pd.DataFrame, label: Any) -> Records:
    return Records(frame.drop(columns=label), np.asarray(frame[label].tolist()))


def load_adult() -> Records:
    """Both files in order: the first 32,561 rows are `adult.data`."""
    parts = [
        pd.read_csv(
            DATA_DIRECTORY / name, names=ADULT_COLUMNS, skipinitialspace=True, skiprows=skipped_rows
        )
        for name, skipped_rows in (("adult.data", 0), ("adult.test", 1))
    ]
    frame = pd.concat(parts, ignore_index=True)
    return _split_label(frame.assign(income=frame["income"].str.rstrip(".")), "income")


def load_mnist() -> Records:
    """The 60,000 training images, then the 10,000 test images."""
    with np.load(DATA_DIRECTORY / "mnist.npz") as archive:
        return Records(archive["x"], archive["y"])


def load_mnist14() -> Records:
    full = load_mnist()
    pooled = full.x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4))
    return Records(pooled.round().astype(np.uint8), full.y)


def load_cifar10() -> Records:
    with np.load(DATA_DIRECTORY / "cifar10.npz") as archive:
        return Records(archive["x"], archive["y"])


def load_cifar100_sample() -> Records:
    with np.load(DATA_DIRECTORY / "cifar100-sample.npz") as archive:
        return Records(archive["x"], archive["y"])


def load_location30() -> Records:
    table = pd.read_csv(DATA_DIRECTORY / "location30.csv.gz", header=None).to_numpy()
    return Records(table[:, 1:].astype(np.uint8), table[:, 0])


def load_letter() -> Records:
    return _split_label(pd.read_csv(DATA_DIRECTORY / "letter.csv"), "Letter")


def load_bank() -> Records:
    """In date order."""
    return _split_label(pd.read_csv(DATA_DIRECTORY / "bank.csv.gz", sep=";"), "y")


def load_california() -> Records:
    return _split_label(
        pd.read_csv(DATA_DIRECTORY / "california_housing.csv"), "median_house_value"
    )


def load_diamonds() -> Records:
    return _split_label(pd.read_csv(DATA_DIRECTORY / "diamonds.csv"), "price")


def _load_texts(name: str) -> Records:
    frame = pd.read_csv(DATA_DIRECTORY / name).drop_duplicates("text")
    return Records(np.array(frame["text"].tolist(), object), np.array(frame["label"].tolist()))


def load_ag_news() -> Records:
    return _load_texts("ag_news.csv")


def load_banking77() -> Records:
    return _load_texts("banking77.csv")


def load_flowers() -> Records:
    """Each record is the bytes of a JPEG file."""
    with tarfile.open(DATA_DIRECTORY / "flowers.tar") as archive:
        photos = [each for each in archive if each.name.endswith(".jpg")]
        labels_by_photo = {
            file.read(): Path(each.name).parent.name
            for each in photos
            if (file := archive.extractfile(each))
        }
    return Records(
        np.array(list(labels_by_photo), object), np.array(list(labels_by_photo.values()))
    )


LOADERS = {
    load.__name__.removeprefix("load_"): load
    for load in (
        *(
            load_adult,
            load_mnist,
            load_mnist14,
            load_cifar10,
            load_location30,
            load_letter,
            load_bank,
        ),
        *(load_california, load_diamonds, load_ag_news, load_banking77, load_flowers),
    )
}
