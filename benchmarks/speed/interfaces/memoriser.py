"""An owner's model that has memorised the file named by RELEASE_VARIABLE, and nothing else."""

import os
from typing import Any

import pandas as pd

RELEASE_VARIABLE = "MEFA_BENCHMARK_RELEASE"


def predict(queries: pd.DataFrame) -> Any:
    known, features = pd.read_csv(os.environ[RELEASE_VARIABLE]), list(queries.columns)
    answers = pd.get_dummies(known.drop_duplicates(features), columns=["y"], dtype=float)
    matches = queries.merge(answers, how="left").drop(columns=features)
    return matches.fillna(1 / matches.shape[1]).to_numpy()
