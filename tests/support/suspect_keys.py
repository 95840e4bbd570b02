"""Helpers for the tests of how a suspect is identified."""

from mefa._adapters.suspect import build_suspect
from tests.support.data import CLASSES


class BatchSizeRecorder:
    def __init__(self, predict):
        self.predict_rows, self.sizes = predict, []

    def __call__(self, rows):
        self.sizes.append(len(rows))
        return self.predict_rows(rows)


def compute_suspect_key(suspect, **options):
    return build_suspect(suspect, CLASSES, **options).compute_key("fingerprint_1")
