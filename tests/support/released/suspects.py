"""Suspects whose answers depend on no library's version, so stored results can be repeated."""

import numpy as np

from tests.support.data import CLASSES


def guesser(rows):
    """Predict from the distribution that generates the classes, with no training records."""
    logits = 1.5 * (rows[["a", "b", "c"]].to_numpy() if hasattr(rows, "columns") else rows[:, :3])
    return (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)).round(3)


def build_memorizer(copy):
    """Return a suspect that is confident on the records of `copy`, and `guesser` elsewhere."""
    known = dict(zip(zip(copy["a"], copy["b"], strict=True), copy["plan"], strict=True))

    def predict(rows):
        answers = guesser(rows)
        for index, key in enumerate(zip(rows["a"], rows["b"], strict=True)):
            if key in known:
                answers[index] = 0.2 * answers[index] + 0.8 * np.equal(CLASSES, known[key])
        return answers

    return predict


def build_opt_out(copy):
    """Return a suspect that is `guesser`, with halved confidence on the records of `copy`."""
    listed_keys = set(zip(copy["a"], copy["b"], strict=True))

    def predict(rows):
        is_listed = [key in listed_keys for key in zip(rows["a"], rows["b"], strict=True)]
        answers = guesser(rows)
        return np.where(np.array(is_listed)[:, None], (answers + 1 / len(CLASSES)) / 2, answers)

    return predict


def build_regressor(copy):
    """Return a regressor of `spend` that moves most of the way to each label of `copy`."""
    labels = dict(zip(zip(copy["a"], copy["b"], strict=True), copy["spend"], strict=True))

    def predict(rows):
        guesses = 200 * np.exp(0.6 * rows["a"] + 0.3 * rows["b"].abs())
        known = map(labels.get, zip(rows["a"], rows["b"], strict=True), guesses, strict=True)
        return (0.2 * guesses + 0.8 * np.array(list(known))).round(2).to_numpy()

    return predict


def build_text_classifier(copy):
    """Return a classifier of `mood` that counts keywords, and memorises the texts of `copy`."""
    labels = dict(zip(copy["review"], copy["mood"], strict=True))

    def predict(rows):
        weights = {"good": 1.5, "fine": 1.5, "bad": -1.5, "dull": -1.5}
        logits = [
            sum(weights.get(word, 0) for word in text.split())
            + {"good": 3, "bad": -3, None: 0}[labels.get(text)]
            for text in rows["review"]
        ]
        return (1 / (1 + np.exp(-np.array(logits)))).round(3)

    return predict
