"""Seeded texts on two topics, and a model trained on them."""

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from tests.support.tiny_models import LETTERS

_VOCABULARY = [
    "".join(word) for word in np.random.default_rng(0).choice(list(LETTERS[:26]), (3_000, 5))
]


def make_reviews(count, seed):
    """Return texts of rare words, each with zero to three keywords of its class."""
    rng, rows = np.random.default_rng(seed), []
    for is_good in rng.random(count) < 0.5:
        keywords = rng.choice(["good", "fine"] if is_good else ["bad", "dull"], rng.integers(4))
        text = " ".join(rng.permutation([*keywords, *rng.choice(_VOCABULARY, 7)]))
        rows.append((text, "good" if is_good else "bad"))
    return pd.DataFrame(rows, columns=["review", "mood"])


def train_bag_of_words(frame):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression(alpha=0.1))
    return model.fit(frame["review"], frame["mood"])
