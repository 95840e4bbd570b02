"""Suspects that guess, and so take no time and are never convicted. One for each dataset."""

from collections.abc import Iterable, Sized
from functools import partial
from typing import Any

import numpy as np


def _guess(classes: int, queries: Sized) -> Any:
    return np.random.default_rng().dirichlet(np.ones(classes), len(queries))


bank, letter, ag_news, flowers = (partial(_guess, classes) for classes in (2, 26, 4, 5))


def california(queries: Sized) -> Any:
    return np.random.default_rng().uniform(15_000, 500_000, len(queries))


def corpus(texts: Iterable[str]) -> list[tuple[list[str], list[float]]]:
    rng, words = np.random.default_rng(), [text.split() for text in texts]
    return [(each, (-rng.exponential(3, len(each))).tolist()) for each in words]
