"""Seeded synthetic data, and models trained on it."""

import io
import zipfile

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

CLASSES = ["basic", "gold", "silver"]
FAMILIES = ["forest", "tree", "lr_l2"]  # fast, and sufficient to convict a random forest
PAPER_OPTIONS = {"method": "paper", "families": ["forest"], "settings_per_family": 2}
READING_COLUMNS = list("abcdefgh")


def make_customers(count, seed):
    """Return `count` rows with three classes in `plan`, which overlap near their boundaries."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(count, 5)).round(4), columns=list("abcde"))
    frame["visits"] = rng.poisson(20, count)
    frame["region"] = rng.choice(["north", "south", "east"], count)
    frame["active"] = rng.random(count) < 0.5
    logits = 1.8 * frame[["a", "b", "c"]].to_numpy() + rng.gumbel(size=(count, 3))
    return frame.assign(plan=np.array(CLASSES)[logits.argmax(axis=1)])


def train_model(frame, estimator=None, label="plan"):
    columns = make_column_transformer((OneHotEncoder(), ["region"]), remainder="passthrough")
    estimator = RandomForestClassifier(30, random_state=0) if estimator is None else estimator
    return make_pipeline(columns, estimator).fit(frame.drop(columns=label), frame[label])


def make_spending(count, seed):
    """Return `count` rows whose label `spend` is skewed, noisy and nonlinear in the features."""
    frame, rng = make_customers(count, seed).drop(columns="plan"), np.random.default_rng([seed, 1])
    logs = 0.6 * frame["a"] + 0.3 * np.abs(frame["b"]) + rng.normal(0, 0.2, count)
    return frame.assign(spend=(200 * np.exp(logs)).round(1))


def make_arrays(count, seed):
    frame = make_customers(count, seed)
    return frame[list("abcde")].to_numpy(), frame["plan"].to_numpy(str)


def build_zip(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, contents in files.items():
            archive.writestr(zipfile.ZipInfo(name), contents, method)
    return buffer.getvalue()


def is_among(rows, others):
    return pd.MultiIndex.from_frame(rows[["a", "b"]]).isin(others[["a", "b"]].values.tolist())


def make_readings(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        rng.normal(size=(count, len(READING_COLUMNS))).round(5), columns=READING_COLUMNS
    )
    return frame.assign(y=np.where(frame["a"] + rng.normal(size=count) > 0, "high", "low"))
