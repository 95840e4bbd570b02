"""The ownership method, which selects fingerprints to recognise copies of the owner's model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import BASIS_OWN_MODEL, Basis, Dataset, Schema
from mefa_server.datasets.files import open_pool_photos
from mefa_server.datasets.queries import QueryWriter
from mefa_server.datasets.resources import mark_cohorts_queried
from mefa_server.datasets.schemas import choose_schema, require_classification
from mefa_server.errors import require_valid_input
from mefa_server.methods.base import (
    FingerprintArtifacts,
    MemberSubsetMethod,
    MemberSubsetTest,
)
from mefa_server.pools.assembly import FingerprintPool, assemble_pool
from mefa_server.pools.masking import mask_rare_values
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.stats.looks import TestResult
from mefa_server.stats.tail import is_above_outside_majority_class, is_significantly_above
from mefa_server.storage.store import Store
from mefa_server.tasks import create_task
from mefa_server.tasks.classification import ClassificationTask

_MAX_OWN_PROBABILITIES = 1_000_000  # The capacity of one request.

# An independent model that answers near each midpoint matches half of the fingerprints by chance.
_MIN_MATCH_RATE = 0.55

# Lower, since there are few records outside the majority class and a copy must still pass.
_MIN_MINORITY_MATCH_RATE = 0.35


def get_own_model_records(fingerprint_pool: FingerprintPool) -> Ints:
    """Return the pool records that the owner's model is queried on, indexed by query id."""
    present = np.flatnonzero(~fingerprint_pool.pool_metadata.is_missing)
    return present[: _MAX_OWN_PROBABILITIES // len(fingerprint_pool.schema.classes)]


def stream_pool_queries(
    store: Store, tenant: str, request: pb.DownloadPoolRequest
) -> Iterator[pb.DownloadPoolResponse]:
    """Yield pages of queries for the owner's model, and mark their cohorts as queried."""
    dataset = store.get(tenant, Dataset, request.dataset_id)
    schema = choose_schema(store.files, dataset, request.label, request.columns, request.task)
    require_classification(schema, "Method 'ownership'")
    fingerprint_pool = assemble_pool(
        store, tenant, dataset, create_task(schema), request.independent_changes
    )
    if not request.skip_masking:
        fingerprint_pool = mask_rare_values(store.files, dataset, fingerprint_pool)
    with store.write(tenant) as catalogue:
        catalogue.lock_tenant()
        mark_cohorts_queried(catalogue, fingerprint_pool.pool_metadata.cohort_ids)
    current = dataset if request.independent_changes else None
    photos = open_pool_photos(store, tenant, fingerprint_pool.pool_metadata.cohort_ids, current)
    writer = QueryWriter(fingerprint_pool.features, photos)
    for queries in writer.iter_pages(get_own_model_records(fingerprint_pool), request.arrow):
        yield pb.DownloadPoolResponse(queries=queries, schema=schema)


def decode_own_predictions(
    request: pb.GenerateFingerprintRequest, fingerprint_pool: FingerprintPool
) -> Floats:
    """Decode `request.own_predictions` to probabilities of shape [query, class].

    Raises:
        InvalidInputError: A prediction is invalid, missing, or for an unknown query id.
    """
    task = ClassificationTask(fingerprint_pool.schema)
    vectors = np.full(
        (len(get_own_model_records(fingerprint_pool)), task.width), np.nan, np.float32
    )
    task.check_size(request.own_predictions)
    for part in request.own_predictions:
        ids, answers, _ = task.decode_native_predictions(part)
        require_valid_input(
            (ids < len(vectors)).all(),
            "The predictions name records that DownloadPool did not send.",
        )
        vectors[ids] = answers
    require_valid_input(
        not np.isnan(vectors).any(), "Your model must answer every record that DownloadPool sends."
    )
    return vectors


class OwnershipMethod(MemberSubsetMethod):
    number = pb.METHOD_OWNERSHIP
    own_options = frozenset({"own_predictions"})
    alternative_hypothesis = "your model's fingerprints"

    def prepare_request(
        self,
        store: Store,
        tenant: str,
        request: pb.GenerateFingerprintRequest,
        dataset: Dataset,
        schema: Schema,
    ) -> None:
        require_valid_input(
            request.own_predictions, "Method 'ownership' needs your model's predictions."
        )
        decode_own_predictions(
            request,
            assemble_pool(store, tenant, dataset, create_task(schema), request.independent_changes),
        )

    def get_basis(
        self, dataset_basis: Basis.ValueType, fingerprint: pb.Fingerprint
    ) -> Basis.ValueType:
        return BASIS_OWN_MODEL

    def create_test(self, artifacts: FingerprintArtifacts) -> OwnershipTest:
        assert artifacts.arrays.midpoints is not None
        return OwnershipTest(
            plan=artifacts.create_plan(artifacts.arrays.order),
            is_scored=artifacts.arrays.is_scored,
            labels=artifacts.pool_metadata.labels,
            midpoints=artifacts.arrays.midpoints,
        )

    def explain_result(self, audit: Audit, fingerprint: pb.Fingerprint) -> str:
        return (
            f"The suspect carries {audit.result.inference_score:.0%} of your model's fingerprints. "
            "A copy of your model and another model trained on the same data can both do so, "
            "and the chance of error has no bound."
        )


@dataclass(frozen=True)
class _MatchScores:
    is_match: Bools


@dataclass(frozen=True, kw_only=True)
class OwnershipTest(MemberSubsetTest[_MatchScores]):
    """Counts the fingerprints on which a suspect is closer to the owner's model than to others."""

    # For each pool record, the midpoint between the owner's model and an independent one.
    midpoints: Floats

    def score_answers(self, records: Ints, answers: Floats, labels_only: bool) -> _MatchScores:
        true_probabilities = answers[np.arange(len(records)), self.labels[records]]
        return _MatchScores(true_probabilities > self.midpoints[records])

    def run_test(self, size: int, queries: Ints, scores: _MatchScores) -> TestResult:
        labels = self.labels[self.order.records[queries]]
        is_copy = is_significantly_above(
            scores.is_match, _MIN_MATCH_RATE
        ) and is_above_outside_majority_class(
            scores.is_match, labels, labels, _MIN_MINORITY_MATCH_RATE
        )
        return TestResult.without_comparison(
            scores.is_match.astype(np.float32), is_suspicious=is_copy
        )
