"""Builds a fingerprint by the calibrated method."""

import numpy as np

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa_server.formats import archive
from mefa_server.formats.cohorts import LINED_UP
from mefa_server.formats.fingerprints import (
    ARRAYS_FILE,
    FingerprintArrays,
    PoolMetadata,
)
from mefa_server.jobs.execution import JobContext
from mefa_server.methods.calibrated import compute_control_share
from mefa_server.methods.calibrated.forecast import ForecastInputs, forecast_query_counts
from mefa_server.methods.calibrated.influence import choose_look_size
from mefa_server.methods.calibrated.influence.stored_table import supports_influence_test
from mefa_server.methods.ordering import count_sent_queries, order_by_priority
from mefa_server.models.pool import Pool
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.pools.losses import describe_discounted_records, find_discounted_records
from mefa_server.stats.query_order import QueryOrder, mix_easy_records
from mefa_server.tasks import create_task
from mefa_server.tasks.base import TrainingResult
from mefa_server.tasks.references import References
from mefa_server.tasks.scoring import MIN_PROBES

_MAX_FORECAST_EXTRAPOLATION = 2  # A multiple of the pool size.


def build_fingerprint(
    context: JobContext, request: pb.GenerateFingerprintRequest, fingerprint_pool: FingerprintPool
) -> pb.Fingerprint:
    """Train the references, save the query orders, and return the method's fingerprint fields."""
    metadata, task = fingerprint_pool.pool_metadata, create_task(fingerprint_pool.schema)
    trained = task.train_references(context, fingerprint_pool, request.families)
    order = _build_order(metadata, trained, include_non_lineup_members=False)
    tracing_order = _build_order(metadata, trained, include_non_lineup_members=True)
    dataset = context.store.get(context.tenant, Dataset, request.dataset_id)
    has_influence_test = supports_influence_test(
        dataset, fingerprint_pool.schema, fingerprint_pool.cohorts
    )
    arrays = FingerprintArrays(
        order,
        trained.statistics,
        tracing_order,
        cohorts=metadata.cohorts,
        is_missing=metadata.is_missing,
        control_share=compute_control_share(order, metadata),
        contains_near_duplicates=fingerprint_pool.has_groups or trained.has_near_duplicates,
        word_digests=trained.word_digests,
        is_changed=fingerprint_pool.is_changed,
        rivals=trained.rivals,
        influence_look_size=choose_look_size(fingerprint_pool.features, order)
        if has_influence_test
        else None,
    )
    context.save_file(ARRAYS_FILE, archive.dump(arrays))
    fingerprint = pb.Fingerprint(
        queries=count_sent_queries(metadata, order),
        trace_queries=count_sent_queries(metadata, tracing_order),
        files=trained.downloads,
        encoders=trained.encoders,
        notes=trained.notes,
    )
    if trained.simulation:
        _add_forecast(context, request, fingerprint_pool, fingerprint, order, *trained.simulation)
    return fingerprint


def _build_order(
    metadata: PoolMetadata, trained: TrainingResult, *, include_non_lineup_members: bool
) -> QueryOrder:
    order = order_by_priority(
        metadata,
        trained.probes,
        trained.exposure,
        include_non_lineup_members=include_non_lineup_members,
        candidate_mask=trained.is_queryable,
    )
    if trained.strata is None:
        return order
    return mix_easy_records(order, trained.strata, metadata.cohorts)


def _add_forecast(
    context: JobContext,
    request: pb.GenerateFingerprintRequest,
    fingerprint_pool: FingerprintPool,
    fingerprint: pb.Fingerprint,
    order: QueryOrder,
    references: References,
    pool: Pool,
) -> None:
    """Add the forecast to `fingerprint`, with notes on what limits its power."""
    metadata = fingerprint_pool.pool_metadata
    control_count = int(
        np.count_nonzero(metadata.is_control & (metadata.lineup_status == LINED_UP))
    )
    with context.store.read(context.tenant) as catalogue:
        is_discounted = find_discounted_records(catalogue, request.independent_changes, metadata)
    inputs = ForecastInputs(
        references,
        pool,
        control_count,
        metadata.cohorts,
        metadata.is_missing,
        metadata.is_missing | is_discounted,
        metadata.is_erased,
        metadata.get_candidate_mask(),
    )
    needed_queries = forecast_query_counts(inputs, context.rng, context.run)
    for family, counts in zip(references.families, needed_queries, strict=True):
        query_counts = [int(count) if np.isfinite(count) else None for count in counts]
        by_form = dict(zip(references.held_out.task.forms, query_counts, strict=True))
        fingerprint.forecast.add(
            family=family, queries=by_form[False], label_queries=by_form.get(True)
        )
    fingerprint.notes.extend(
        _build_notes(fingerprint, order, metadata, has_controls=control_count > 0)
    )
    fingerprint.notes.extend(describe_discounted_records(is_discounted))
    release_size = sum(
        cohort.eligible_unit_count - cohort.controls for cohort in fingerprint_pool.cohorts
    )
    if release_size > _MAX_FORECAST_EXTRAPOLATION * len(pool):
        fingerprint.notes.append(
            f"The forecast is of models trained on {len(pool):,} records. One that was trained on "
            f"all {release_size:,} learns less of each, and can take many more queries."
        )


def _build_notes(
    fingerprint: pb.Fingerprint, order: QueryOrder, metadata: PoolMetadata, *, has_controls: bool
) -> list[str]:
    notes, is_missing = [], metadata.is_missing[order.records]
    if has_controls and is_missing.any():
        notes.append(
            f"This version has deleted or changed {is_missing.mean():.1%} of the records to "
            "query. They are not sent, and count against a conviction, as the forecast shows. If "
            "those changes did not depend on the release, pass independent_changes=True."
        )
    if not any(each.queries for each in fingerprint.forecast):
        notes.append(
            "No family is likely to be caught: there are too few controls, or models answer these "
            "records alike whether trained on them or not."
            if has_controls
            else "This data is too easy to tell without controls: too few of its records are "
            "ones that only a memorising model gets right. Expect NO_EVIDENCE of any suspect."
        )
    if np.count_nonzero(order.is_probe & ~is_missing) < MIN_PROBES:
        notes.append(
            "These families find no records easy enough to be probes, so a wrong set-up, such "
            "as another column order or scaling, would go unnoticed. Check it yourself."
        )
    return notes
