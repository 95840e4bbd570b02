"""The false-positive rate across dataset versions, with and without each safeguard.

Datasets are sealed into a real store and pooled as in a fingerprint job. Only the scoring is
simplified: the test is exact for any score, and reference models would make each draw slow.
"""

import os
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import binom

from mefa.v1.datasets_pb2 import BASIS_SEALED, Dataset
from mefa_server.audits.session import record_disclosure
from mefa_server.datasets import cohorts
from mefa_server.datasets.files import CohortFiles, DatasetFiles
from mefa_server.datasets.releases import issue_copy
from mefa_server.datasets.schemas import choose_schema
from mefa_server.datasets.transaction import VersionTransaction
from mefa_server.formats.cohorts import LINED_UP, Cohort
from mefa_server.formats.datasets import Upload
from mefa_server.methods.calibrated.sequential import CalibratedTest
from mefa_server.pools import losses
from mefa_server.pools.assembly import assemble_pool
from mefa_server.stats import tail
from mefa_server.stats.lineup import rank_queries
from mefa_server.stats.query_order import MatchedRecords, QueryPlan
from mefa_server.storage.catalogue import generate_id
from mefa_server.storage.store import Store, StoreLocation
from mefa_server.tasks import create_task
from mefa_server.tasks.classification.answers import ClassAnswers
from mefa_server.tasks.scoring import Scores

pytestmark = pytest.mark.slow

ALPHA = 0.05
DRAW_COUNT, UNGUARDED_DRAW_COUNT = 40, 20


class LogOddsScorer:
    def __init__(self, labels):
        self.labels = labels

    def score_answers(self, records, answers, labels_only):
        true_probability = answers[np.arange(len(records)), self.labels[records]]
        log_odds = np.log(true_probability / (1 - true_probability))
        return Scores(log_odds, true_probability, log_odds, true_probability[:, None])

    def build_answer_terms(self, records, answers, labels_only):
        """Disable the label-dependence condition, so that only the exact test bounds the rate."""

    def has_memorised(self, records, scores):
        return False

    def estimate_share(self, records, scores, is_control):
        return None


class Owner:
    def __init__(self, store, tenant):
        self.store, self.tenant = store, tenant

    def seal(self, frame, **settings):
        table, dataset_id = pa.Table.from_pandas(frame, preserve_index=False), generate_id(Dataset)
        files = DatasetFiles(self.store.files, dataset_id)
        return VersionTransaction(
            store=self.store,
            tenant=self.tenant,
            dataset_id=dataset_id,
            table=table,
            upload=Upload(
                name="d", exclude=[], basis=BASIS_SEALED, sources=[], notes=[], **settings
            ),
            transaction=partial(self.store.write, self.tenant),
            prepare_version=lambda version: files.write_table(table),
        ).run()

    def release(self, dataset):
        return issue_copy(self.store, self.tenant, dataset.id, "").rows

    def is_convicted(self, dataset, suspect, label="y"):
        schema = choose_schema(self.store.files, dataset, label, ["x", "noise"])
        pool = assemble_pool(self.store, self.tenant, dataset, create_task(schema))
        pool_metadata, rows = pool.pool_metadata, pool.features.to_pandas()
        lineup = np.flatnonzero(pool_metadata.lineup_status == LINED_UP)
        exposure = rows["noise"].to_numpy()
        order = rank_queries(
            lineup, lineup[:0], exposure, pool_metadata.cohorts, pool_metadata.labels
        )
        with self.store.read(self.tenant) as catalogue:
            unknown = pool_metadata.is_missing | losses.find_skipped_records(
                catalogue, pool_metadata
            )
        sequential_test = CalibratedTest(
            plan=QueryPlan(order, pool_metadata.cohorts, pool_metadata.is_missing, unknown),
            labels=pool_metadata.labels,
            scorer=LogOddsScorer(pool_metadata.labels),
            is_control=pool_metadata.is_control,
            control_share=0.25,
        )
        sent, counted = sequential_test.order.records, np.zeros(len(rows), bool)
        record_disclosure(
            self.store,
            self.tenant,
            SimpleNamespace(pool_metadata=pool_metadata, is_recorded=counted),
            sent,
            sequential_test.plan.get_skipped_records(len(sent)),
        )
        positive_probability = suspect(rows.iloc[sent])
        answers = ClassAnswers(
            np.column_stack([1 - positive_probability, positive_probability]).astype(np.float32),
            "01",
        )
        results = [look.result for look in sequential_test.iterate_looks(answers, len(sent))]
        # The two tests share alpha, so a finding by either counts.
        p_value = min(min(each.p_value, each.difference_p_value) for each in results)
        return p_value <= ALPHA and not pool.late_columns


def make_records(count, rng, separation=1.0):
    x = separation * rng.normal(0, 2, count)
    return pd.DataFrame(
        {"x": x, "noise": rng.random(count), "y": (x + rng.logistic(size=count) > 0).astype(int)}
    )


def predict_optimally(rows):
    """Return the Bayes-optimal prediction, which needs no training records."""
    return 1 / (1 + np.exp(-rows["x"].to_numpy().clip(-8, 8)))


def is_misclassified(frame):
    return (frame["x"] > 0) != frame["y"]


def simulate_monthly_versions(owner, rng):
    """The months with the smallest control share also have the most separable classes."""
    frame = None
    for month in range(12):
        share, separation = [(0.1, 4), (0.5, 0.1)][month % 2]
        frame = pd.concat([frame, make_records(120, rng, separation)])
        owner.release(dataset := owner.seal(frame, share=share))
    return owner.is_convicted(dataset, predict_optimally)


def seal_and_release(owner, rng):
    frame = make_records(800, rng).assign(id=np.arange(800))
    first = owner.seal(frame, key="id", share=0.25)
    return frame, first, owner.release(first)


def simulate_corrections(owner, rng):
    frame, _, is_released = seal_and_release(owner, rng)
    corrected = frame.assign(y=frame["y"] ^ (is_released & is_misclassified(frame)))
    return owner.is_convicted(owner.seal(corrected), predict_optimally)


def simulate_deletions(owner, rng):
    frame, _, is_released = seal_and_release(owner, rng)
    return owner.is_convicted(
        owner.seal(frame[~(is_released & is_misclassified(frame))]), predict_optimally
    )


def simulate_new_column(owner, rng):
    frame, _, is_released = seal_and_release(owner, rng)
    reviewed = frame["y"] ^ (is_released & is_misclassified(frame))
    return owner.is_convicted(
        owner.seal(frame.assign(reviewed=reviewed)), predict_optimally, "reviewed"
    )


def simulate_identical_rows(owner, rng):
    frame = make_records(100, rng)
    return owner.is_convicted(owner.seal(pd.concat([frame] * 10), share=0.25), predict_optimally)


def simulate_groups(owner, rng):
    frame = pd.concat([make_records(100, rng).assign(patient=np.arange(100))] * 10)
    frame["x"] += rng.normal(0, 0.01, len(frame))
    frame["noise"] = rng.random(len(frame))
    return owner.is_convicted(owner.seal(frame, group="patient", share=0.25), predict_optimally)


class CachingSuspect:
    """A suspect that answers 0.5 to any record that it was queried on before."""

    def __init__(self):
        self.seen = set()

    def __call__(self, rows):
        is_cached = rows["noise"].isin(self.seen).to_numpy()
        self.seen |= set(rows["noise"])
        return np.where(is_cached, 0.5, predict_optimally(rows))


def simulate_cache_across_labels(owner, rng):
    frame, cache = make_records(1_000, rng, separation=4), CachingSuspect()
    frame["other"] = frame["y"] ^ (rng.random(len(frame)) < 0.02)
    owner.release(first := owner.seal(frame))
    owner.is_convicted(first, cache)
    return owner.is_convicted(owner.seal(pd.concat([frame, make_records(50, rng)])), cache, "other")


def simulate_cache_across_deletions(owner, rng):
    """The first version's deleted members are the only records that it has not been asked."""
    (frame, first, is_released), cache = seal_and_release(owner, rng), CachingSuspect()
    owner.is_convicted(owner.seal(frame[~(is_released & (frame["x"].abs() > 2.7))]), cache)
    return owner.is_convicted(first, cache)


def mix_cohorts(patch):
    within_cohorts = QueryPlan.get_matched_records
    patch.setattr(
        QueryPlan,
        "get_matched_records",
        lambda self, *look: within_cohorts(replace(self, cohorts=self.cohorts * 0), *look),
    )


def trust_every_change(patch):
    patch.setattr(Cohort, "has_undisclosed_roles", True)


def count_every_row(patch):
    patch.setattr(cohorts, "sample_one_per_unit", lambda units, is_eligible, rng: is_eligible)
    patch.setattr(cohorts, "count_units_to_withhold", lambda rows, share: 25)


def redraw_lineups(patch):
    original, rng = CohortFiles.load_roles, np.random.default_rng(0)

    def load_roles(self, cohort_id):
        stored_roles = original(self, cohort_id)
        return replace(
            stored_roles, lineup_status=cohorts.draw_lineup_status(stored_roles.pool_controls, rng)
        )

    patch.setattr(CohortFiles, "load_roles", load_roles)


def ignore_skipped_records(patch):
    patch.setattr(
        losses,
        "find_skipped_records",
        lambda catalogue, pool_metadata: np.zeros(len(pool_metadata.indices), bool),
    )


SAFEGUARDS = {
    simulate_monthly_versions: mix_cohorts,
    simulate_corrections: trust_every_change,
    simulate_deletions: trust_every_change,
    simulate_new_column: trust_every_change,
    simulate_identical_rows: count_every_row,
    simulate_groups: count_every_row,
    simulate_cache_across_labels: redraw_lineups,
    simulate_cache_across_deletions: ignore_skipped_records,
}


@pytest.fixture
def count_accusations(tmp_path, monkeypatch):
    monkeypatch.setattr(cohorts, "_system_random", random.Random(0))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    store, rng = Store(StoreLocation(tmp_path)), np.random.default_rng(0)
    yield lambda scenario, draws: sum(scenario(Owner(store, str(n)), rng) for n in range(draws))
    store.close()


@pytest.mark.parametrize("scenario", SAFEGUARDS)
def test_an_innocent_is_accused_at_most_alpha_of_the_time(count_accusations, scenario):
    assert count_accusations(scenario, DRAW_COUNT) <= ALPHA * DRAW_COUNT


@pytest.mark.parametrize("scenario", SAFEGUARDS)
def test_an_innocent_is_accused_far_more_often_without_the_safeguard(
    count_accusations, monkeypatch, scenario
):
    SAFEGUARDS[scenario](monkeypatch)
    assert count_accusations(scenario, UNGUARDED_DRAW_COUNT) > binom.ppf(
        0.99, UNGUARDED_DRAW_COUNT, ALPHA
    )


@pytest.mark.parametrize("deleted", [0.02, 0.2])
@pytest.mark.parametrize("size", [24, 200])
def test_adversarial_deletions_do_not_exceed_the_significance_level(size, deleted):
    """Delete the lowest-scoring members and highest-scoring controls, with heavy-tailed scores."""
    rng, p_values = np.random.default_rng(1), []
    for _ in range(2_000):
        scores, is_control = rng.standard_t(2, size), rng.permutation(size) < size // 4
        harm = np.where(is_control, scores, -scores)
        kept = np.sort(np.argsort(harm)[: size - max(round(deleted * size), 1)])
        answers = np.full(size, -1)
        answers[kept] = np.arange(len(kept))
        tested = MatchedRecords(np.arange(size), np.array([size]), answers)
        sets = tail.MatchedSets(is_control)
        p_values.append(sets.compute_p_value(tested.impute_scores(scores[kept], is_control)))
    for level in (0.01, ALPHA):
        assert np.sum(np.array(p_values) <= level) <= binom.ppf(0.999, len(p_values), level)
