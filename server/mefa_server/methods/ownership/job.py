"""Selects the members that the owner's model predicts unusually well (§V-E of the paper)."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.optimize import nnls

from mefa.v1 import fingerprints_pb2 as pb
from mefa_server.errors import PreconditionError
from mefa_server.formats import archive
from mefa_server.formats.fingerprints import ARRAYS_FILE
from mefa_server.jobs.execution import JobContext
from mefa_server.methods.ordering import (
    build_subset_arrays,
    count_sent_queries,
    find_scorable_records,
    order_lineup,
)
from mefa_server.methods.ownership import decode_own_predictions, get_own_model_records
from mefa_server.models.families import select_families
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.stats.query_order import DEFAULT_BUDGET
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.classification.inputs import PROBABILITY, read_signals
from mefa_server.tasks.references import estimate_statistics

_PAIRS_PER_FAMILY = 2  # Only the models' means are used, so half the usual number is enough.

_MAX_FINGERPRINTS = 120  # More fingerprints would narrow the test, but be less distinctive.

_MIN_FINGERPRINTS = (
    25  # With fewer, a copy would have to match nearly all of them to be recognised.
)

# The required margin over the families' probabilities for the record when it is left out.
_MIN_MARGIN = 0.05

# A single tree answers 0 or 1 by chance, so the highest fifth of the families is ignored.
_FAMILIES_PER_OUTLIER = 5

# An independent model that favours one class matches all the fingerprints of that class, so the
# other classes must be represented.
_MAX_MAJORITY_FINGERPRINTS = _MAX_FINGERPRINTS * 2 // 3

_MAX_MAJORITY_RATIO = 4

# Controls may be distinctive at this fraction of the members' rate, or this many times, which can
# happen by chance.
_MAX_CONTROL_RATIO, _TOLERATED_CONTROL_COUNT = 0.5, 3


def build_fingerprint(
    context: JobContext, request: pb.GenerateFingerprintRequest, fingerprint_pool: FingerprintPool
) -> pb.Fingerprint:
    """Select fingerprints for the owner's model, and return the method's fingerprint fields."""
    pool = fingerprint_pool.create_pool()
    metadata = fingerprint_pool.pool_metadata
    task = create_labelled_task(fingerprint_pool.schema)
    families = select_families(task.families, request.families, bool(pool.image_shape))
    statistics = estimate_statistics(
        task, pool, families, _PAIRS_PER_FAMILY, context.rng, context.run
    )
    order = order_lineup(task, metadata, statistics, task.compute_exposure(statistics))
    queried = get_own_model_records(fingerprint_pool)
    own_probabilities = read_signals(
        decode_own_predictions(request, fingerprint_pool), pool.y[queried]
    ).probability
    select = partial(
        select_ownership_fingerprints,
        own_probabilities,
        statistics.take(queried),
        pool.y[queried],
        metadata.is_control[queried],
    )
    try:
        chosen, midpoints = select(find_scorable_records(metadata, order, DEFAULT_BUDGET)[queried])
    except PreconditionError:
        chosen, midpoints = select(find_scorable_records(metadata, order)[queried])
    pool_midpoints = np.ones(len(pool), np.float32)
    pool_midpoints[queried] = midpoints
    arrays = replace(
        build_subset_arrays(fingerprint_pool, order, queried[chosen]), midpoints=pool_midpoints
    )
    context.save_file(ARRAYS_FILE, archive.dump(arrays))
    query_count = count_sent_queries(metadata, arrays.order)
    note = f"Its fingerprints lie among {query_count:,} queries. Audit with that as `max_queries`."
    return pb.Fingerprint(queries=query_count, notes=[note] if query_count > DEFAULT_BUDGET else [])


def select_ownership_fingerprints(
    own_probabilities: Floats,
    statistics: Statistics,
    labels: Ints,
    is_control: Bools,
    is_queried: Bools,
) -> tuple[Ints, Floats]:
    """Select the members that the owner's model predicts far better than an independent model.

    Non-negative least squares finds the blend of families that answers as the owner's model does.
    With the record left out, that blend represents an independent model of the same kind.

    Args:
        own_probabilities: The probability that the owner's model gives each record's true class.
        statistics: The reference statistics of those records.
        labels: Their true classes.
        is_control: Whether each record is a control.
        is_queried: Whether each record may be selected.

    Returns:
        The indices of the fingerprints, and for every record the probability above which a suspect
            matches the owner's model.

    Raises:
        PreconditionError: Too few members are distinctive, or the controls are distinctive too.
    """
    left_out, gap = statistics.get_held_out_mean(PROBABILITY), statistics.gap[:, PROBABILITY]
    as_trained = left_out + gap * ~is_control[:, None]
    weights = nnls(as_trained.astype(np.float64), own_probabilities.astype(np.float64))[0]
    independent = left_out @ weights
    outlier_count = left_out.shape[1] // _FAMILIES_PER_OUTLIER
    baseline = np.maximum(np.sort(left_out, axis=1)[:, -1 - outlier_count], independent)
    # If this kind of model gains nothing from training on a record, a difference there comes from
    # the kind of model and does not identify the owner's.
    is_distinctive = (
        is_queried & (own_probabilities - baseline > _MIN_MARGIN) & (gap @ weights > _MIN_MARGIN)
    )
    ranking = np.argsort(baseline - own_probabilities, kind="stable")
    ranking = ranking[is_distinctive[ranking]]
    members = ranking[~is_control[ranking]]
    is_majority = (
        labels[members] == np.bincount(labels[members[:_MAX_FINGERPRINTS]], minlength=1).argmax()
    )
    majority_limit = min(
        _MAX_MAJORITY_FINGERPRINTS, _MAX_MAJORITY_RATIO * int((~is_majority).sum())
    )
    members = members[~is_majority | (is_majority.cumsum() <= majority_limit)][:_MAX_FINGERPRINTS]
    if len(members) < _MIN_FINGERPRINTS:
        raise PreconditionError(
            f"The model answers only {len(members)} members unlike models that never saw them, too "
            "few to recognise it by. It barely overfits, or was not trained on these members."
        )
    is_distinctive_control = (
        is_queried
        & is_control
        & (own_probabilities - baseline >= np.median((own_probabilities - baseline)[members]))
    )
    # Half of the fingerprints are above their own median.
    expected_count = (
        len(members) / 2 * is_control[is_queried].sum() / (~is_control[is_queried]).sum()
    )
    if is_distinctive_control.sum() > max(
        _MAX_CONTROL_RATIO * expected_count, _TOLERATED_CONTROL_COUNT
    ):
        raise PreconditionError(
            "The model stands out on the controls as it does on the members, so any model of its "
            "kind would carry its fingerprints. Check that it was trained on the members alone."
        )
    return members, (own_probabilities + baseline) / 2
