"""Whatever an owner does, in any order, a suspect that knows only its queries is rarely accused.

The suspects remember or learn from everything that they are asked, by any method, and are then
surer of it. Any sign of a role in the queries would therefore convict them.
"""

import contextlib

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.neighbors import KNeighborsClassifier

import mefa
from mefa import Verdict
from tests.support.data import CLASSES, make_customers, train_model
from tests.support.servers import Server

pytestmark = [pytest.mark.timeout(900), pytest.mark.long, pytest.mark.slow]

ALPHA = 0.05
SEQUENCE_COUNT, STEP_COUNT = 5, 60
NUMERIC_COLUMNS = list("abcde")


class BaseSuspect:
    """Knows the class distribution. Its errors change between audits, so each is a new test."""

    version = 0

    def predict_base(self, rows):
        errors = np.sin(1e3 * (self.version + 1) * rows[["c", "d", "e"]].to_numpy())
        return softmax(1.5 * rows[["a", "b", "c"]].to_numpy() + errors, axis=1)

    def retrain(self):
        self.version += 1


class CachingSuspect(BaseSuspect):
    """Caches each answer permanently, as a label."""

    def __init__(self):
        self.stored = set()

    def __call__(self, rows):
        answers, keys = self.predict_base(rows), list(zip(rows["a"], rows["b"], strict=True))
        is_stored = np.array([key in self.stored for key in keys])
        answers[is_stored] = 0.01 + 0.97 * np.eye(3)[answers[is_stored].argmax(axis=1)]
        self.stored.update(keys)
        return answers


class RetrainingSuspect(BaseSuspect):
    """Obtains the true labels of its queries, and trains on them between audits."""

    def __init__(self, truth):
        self.labels, self.queries, self.model = truth.set_index(["a", "b"])["plan"], [], None

    def __call__(self, rows):
        self.queries.append(rows[NUMERIC_COLUMNS])
        if self.model is None:
            return self.predict_base(rows)
        distances = self.model.kneighbors(rows[NUMERIC_COLUMNS])[0]
        learnt = np.equal.outer(self.model.predict(rows[NUMERIC_COLUMNS]), CLASSES)
        return np.where(
            distances < 1e-6, 0.1 * self.predict_base(rows) + 0.9 * learnt, self.predict_base(rows)
        )

    def retrain(self):
        super().retrain()
        if self.queries:
            seen = pd.concat(self.queries).drop_duplicates()
            labels = self.labels[pd.MultiIndex.from_frame(seen[["a", "b"]])]
            self.model = KNeighborsClassifier(1).fit(seen, labels)


class OperationSequence:
    """An owner's random sequence of operations. Each key of `STEP_WEIGHTS` names a method."""

    def __init__(self, client, seed):
        self.client, self.rng = client, np.random.default_rng(seed)
        self.records, self.record_count = make_customers(4_000, 300 + seed), 0
        self.suspects = [CachingSuspect(), RetrainingSuspect(self.records)]
        self.datasets, self.fingerprints, self.results = [], [], []

    def choose(self, candidates):
        return candidates[self.rng.integers(len(candidates))]

    def take_records(self):
        start, self.record_count = self.record_count, self.record_count + 500
        return self.records[start : self.record_count]

    def seal(self):
        self.take_records()
        frame = self.records[: self.record_count]
        self.datasets.append(self.client.seal(frame, label="plan", name="grown", withhold=0.15))
        self.release()

    def register(self):
        new = self.take_records()
        dataset = self.client.register(
            new[100:],
            controls=new[:100],
            random_split=True,
            label="plan",
            name=f"{self.record_count}",
            new_records=True,
        )
        self.datasets.append(dataset)

    def release(self):
        self.choose(self.datasets).release(recipient=self.choose(["acme", "bolt", "core"]))

    def fingerprint(self, method=None):
        dataset = self.choose(self.datasets)
        method = method or self.choose(["calibrated"] * 3 + OTHER_METHODS)
        options = {
            "calibrated": lambda: {"families": ["tree", self.choose(["lr_l2", "forest"])]},
            "paper": lambda: {"method": "paper", "families": ["forest"], "settings_per_family": 1},
            "ownership": lambda: {"model": train_model(dataset.release()), "families": ["lr_l2"]},
        }
        self.fingerprints.append(self.client.fingerprint(dataset, **options[method]()))

    def run_audit(self, call, **options):
        fingerprint, suspect = self.choose(self.fingerprints), self.choose(self.suspects)
        budget = int(self.choose([60, 150, 400]))
        settings = {"alpha": ALPHA, "max_queries": budget, "probes": False}
        return fingerprint, suspect, call(fingerprint, suspect, **settings | options)

    def audit(self):
        self.results.append(self.run_audit(self.client.audit)[2])

    def trace(self):
        self.results.append(self.run_audit(self.client.trace, max_queries=1_000)[2])

    def watch(self):
        rounds = self.run_audit(self.client.watch, every=0, rounds=2)[2]
        self.results += {each.id: each for each in rounds}.values()

    def resume(self):
        fingerprint, suspect, first = self.run_audit(self.client.audit, max_queries=60)
        self.results.append(first)
        self.results[-1] = self.client.audit(fingerprint, suspect, resume=first.id, max_queries=400)

    def run(self):
        self.seal()
        for method in self.rng.permutation(["calibrated", *OTHER_METHODS]):
            self.fingerprint(method)
        for step in self.rng.choice(list(STEP_WEIGHTS), STEP_COUNT, p=list(STEP_WEIGHTS.values())):
            if step in ("seal", "register") and self.record_count == len(self.records):
                continue
            # Such as a trace with no recipient, or resuming a suspect that has changed its answers.
            with contextlib.suppress(mefa.RefusedError):
                getattr(self, step)()
            for suspect in self.suspects:
                suspect.retrain()
        return [each for each in self.results if each.p_value is not None]


OTHER_METHODS = ["paper", "ownership"]
STEP_WEIGHTS = {
    "seal": 0.03, "register": 0.02, "release": 0.04, "fingerprint": 0.06,
    "audit": 0.45, "trace": 0.15, "watch": 0.15, "resume": 0.1,
}  # fmt: skip


def test_innocents_are_accused_at_most_alpha_of_the_time(tmp_path):
    results = []
    with Server(tmp_path / "store") as server:
        for seed in range(SEQUENCE_COUNT):
            with server.create_tenant_client() as owner:
                results += OperationSequence(owner, seed).run()
    accused_count = sum(each.verdict is Verdict.TRAINED for each in results)
    assert {each.basis.name for each in results} >= {"SEALED", "DECLARED", "RECIPIENTS"}
    assert len(results) > 80
    assert accused_count <= ALPHA * len(results)
