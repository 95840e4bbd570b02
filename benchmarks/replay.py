"""Suspects that give a model's stored answers, so that no model is trained twice."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.public_data import Features
from benchmarks.suspects import Predictor


class Replay:
    def __init__(self, records: Features) -> None:
        self._indices = {key: index for index, key in enumerate(_compute_keys(records))}

    def create_suspect(self, answers: NDArray[Any]) -> Predictor:
        """`answers` has a row for each of the constructor's `records`.

        The few queries with a masked value have no stored answer, and get an uninformative one.
        """
        uninformative = (
            np.full(answers.shape[1], 1 / answers.shape[1]) if answers.ndim > 1 else np.nan
        )
        stored: NDArray[Any] = np.concatenate([answers, np.array([uninformative])])
        return lambda queries: stored[
            [self._indices.get(key, -1) for key in _compute_keys(queries)]
        ]


def _compute_keys(x: Features) -> list[object]:
    if isinstance(x, pd.DataFrame):
        return list(pd.util.hash_pandas_object(x, index=False))
    return [row.tobytes() for row in x]
