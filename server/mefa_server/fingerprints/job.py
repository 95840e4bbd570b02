"""Builds a fingerprint in a job process."""

import importlib
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.neighbors import NearestNeighbors

from mefa.v1 import datasets_pb2
from mefa.v1 import fingerprints_pb2 as pb
from mefa_server.data.table import format_values
from mefa_server.datasets.schemas import choose_schema
from mefa_server.encoders.settings import EncoderSettings
from mefa_server.formats.cohorts import LINED_UP
from mefa_server.formats.evidence import compute_fingerprint_commitment
from mefa_server.jobs.execution import JobContext
from mefa_server.methods import METHODS
from mefa_server.models.instance_based import compute_principal_axes
from mefa_server.pools.assembly import FingerprintPool, assemble_pool
from mefa_server.pools.masking import describe_masks, mask_rare_values
from mefa_server.stats.arrays import Bools
from mefa_server.stats.tail import MatchedSets
from mefa_server.tasks import TASKS, create_task

_MAX_DISTANCE_RATIO = 0.5  # Relative to the distance to the second nearest record.
# The check reads roles, so it must almost never flag a cohort that is independent of them.
_DERIVED_COHORT_ALPHA = 1e-6
DERIVED_COHORTS_NOTE = (
    "Some records that were added later are near copies of released ones, and not of controls. "
    "Reference models do not learn from those that arrived with them, which are queried late."
)


def find_derived_records(fingerprint_pool: FingerprintPool) -> Bools | None:
    """Return a mask of the pool records in cohorts derived from a release, or None.

    Such records, for example from augmentation, resemble only members. Reference models that
    trained on them would find members easier than controls, and the query order would depend on the
    roles.
    """
    metadata = fingerprint_pool.pool_metadata
    cohort_indices = np.unique(fingerprint_pool.pool_metadata.cohorts)
    # Unlabelled data is skipped, since edited texts keep their roles.
    if len(cohort_indices) < 2 or not fingerprint_pool.schema.label.name:
        return None
    x, is_derived = fingerprint_pool.encoded, np.zeros(len(metadata.cohorts), bool)
    x = x @ compute_principal_axes(x, seed=0)
    lined_up = np.flatnonzero(metadata.lineup_status == LINED_UP)
    lined_up = lined_up[np.argsort(metadata.cohorts[lined_up], kind="stable")]
    sizes = np.unique(metadata.cohorts[lined_up], return_counts=True)[1]
    sets = MatchedSets(metadata.is_control[lined_up], sizes)
    for is_in_cohort in (metadata.cohorts == index for index in cohort_indices):
        if len(others := np.flatnonzero(~is_in_cohort)) < 2:
            continue
        search = NearestNeighbors(n_neighbors=2, algorithm="brute").fit(x[others])
        distances, neighbours = search.kneighbors(x[is_in_cohort])
        copied = others[neighbours[distances[:, 0] < _MAX_DISTANCE_RATIO * distances[:, 1], 0]]
        is_copied = np.isin(lined_up, copied).astype(np.float32)
        is_derived |= is_in_cohort & (
            sets.compute_p_value(is_copied, len(cohort_indices), _DERIVED_COHORT_ALPHA)
            <= _DERIVED_COHORT_ALPHA
        )
    return is_derived if is_derived.any() else None


# Import these with this module, so that each job process is forked with them loaded.
for _task in TASKS.values():
    importlib.import_module(_task.training_module)
for _method in METHODS.values():
    importlib.import_module(_method.training_module)


def build_fingerprint(encoders: EncoderSettings, context: JobContext) -> pb.Fingerprint:
    """Build the fingerprint that the job's request describes, and save its files."""
    store, request = context.store, pb.GenerateFingerprintRequest.FromString(context.request)
    dataset = store.get(context.tenant, datasets_pb2.Dataset, request.dataset_id)
    method = METHODS[request.method]
    schema = choose_schema(store.files, dataset, request.label, request.columns, request.task)
    fingerprint_pool = assemble_pool(
        store, context.tenant, dataset, create_task(schema), request.independent_changes
    )
    masked = mask_rare_values(store.files, dataset, fingerprint_pool)
    fingerprint_pool = replace(
        fingerprint_pool if request.skip_masking else masked, encoders=encoders
    )
    is_derived = find_derived_records(fingerprint_pool)
    is_erased = fingerprint_pool.pool_metadata.is_erased
    assert is_erased is not None
    fingerprint_pool.excluded_mask = is_erased if is_derived is None else is_derived | is_erased
    undeclared = [name for name in fingerprint_pool.late_columns if name not in request.independent]
    fingerprint = pb.Fingerprint(
        id=context.job.resource_id,
        name=request.name,
        dataset_id=dataset.id,
        method=request.method,
        schema=schema,
        independent=[name for name in fingerprint_pool.late_columns if name in request.independent],
        independent_changes=request.independent_changes,
        late_columns=undeclared,
        masks=fingerprint_pool.masks,
        unmasked_columns=[mask.column for mask in masked.masks if request.skip_masking],
        notes=describe_masks(fingerprint_pool),
    )
    fingerprint.basis = method.get_basis(dataset.basis, fingerprint)
    if fingerprint.basis == datasets_pb2.BASIS_UNMASKED:
        fingerprint.notes.append(
            "Verdicts stop at SUSPECTED, as queries carry the rare values of "
            f"{format_values(fingerprint.unmasked_columns)}. A suspect with only a list of the "
            "released values can tell members from controls by them."
        )
    if is_derived is not None:
        fingerprint.notes.append(DERIVED_COHORTS_NOTE)
    if undeclared and method.has_exact_test:
        fingerprint.notes.append(
            f"Verdicts stop at SUSPECTED, as {format_values(undeclared)} came after the release "
            "and could depend on which records were released. If their values are independent of "
            "what licensees did with their copies, name them in `independent`."
        )
    # Save first, since a builder may replace the features with excerpts.
    fingerprint_pool.save(store.files, fingerprint.id)
    fingerprint.MergeFrom(method.build_fingerprint(context, request, fingerprint_pool))
    read = partial(store.files.get, fingerprint.id)
    fingerprint.commitment = compute_fingerprint_commitment(
        fingerprint, read, fingerprint_pool.pool_metadata
    )
    return fingerprint
