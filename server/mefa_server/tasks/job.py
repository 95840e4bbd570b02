"""Trains the reference models of a task with a label, in a fingerprint's job."""

from collections.abc import Sequence

import numpy as np

from mefa.v1.datasets_pb2 import BASIS_SEALED
from mefa_server.formats.cohorts import NOT_IN_LINEUP
from mefa_server.formats.fingerprints import AUTHENTICATOR_FILES
from mefa_server.jobs.execution import JobContext
from mefa_server.models.families import EMBEDDING
from mefa_server.models.pool import Pool
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.pools.views import build_views
from mefa_server.tasks.base import LabelledTask, TrainingResult
from mefa_server.tasks.controls_check import check_controls
from mefa_server.tasks.references import choose_probe_records, fit_references, has_near_duplicates

_MIN_RECORDS_TO_CHECK = 100  # The cleaning check examines at least the 50 hardest records.


def train_references(
    task: LabelledTask,
    context: JobContext,
    fingerprint_pool: FingerprintPool,
    families: Sequence[str],
) -> TrainingResult:
    """Implement `Task.train_references`, and save the models that the owner can download."""
    metadata = fingerprint_pool.pool_metadata
    views = build_views(context, fingerprint_pool, task.families, families)
    pool = views.pool
    _check_supplied_controls(task, context, fingerprint_pool, pool.select_view(""))
    references = fit_references(task, pool, views.families, context.rng, context.run)

    downloads = dict(zip(AUTHENTICATOR_FILES, references.authenticators, strict=False))
    for family, ensemble in zip(views.families, references.held_out.ensembles, strict=True):
        downloads |= {f"reference_{family}.onnx": ensemble.onnx} if ensemble.onnx else {}
    downloads["encoding.json"] = fingerprint_pool.encoding.to_json()
    for name, contents in downloads.items():
        context.save_file(name, contents)
    lineup = np.flatnonzero(metadata.lineup_status != NOT_IN_LINEUP)
    return TrainingResult(
        exposure=references.exposure,
        probes=choose_probe_records(task, references.statistics, lineup, metadata.labels),
        is_queryable=np.ones(len(pool), bool),
        strata=task.build_strata(references.statistics, metadata.labels),
        has_near_duplicates=has_near_duplicates(pool.views.get(EMBEDDING, pool.x)),
        statistics=references.statistics,
        rivals=references.rivals,
        downloads=list(downloads),
        encoders=views.encoders,
        notes=views.notes,
        simulation=(references, pool),
    )


def _check_supplied_controls(
    task: LabelledTask, context: JobContext, fingerprint_pool: FingerprintPool, pool: Pool
) -> None:
    """Check the supplied controls of each cohort that was not yet checked with this label.

    Cleaning is detectable only under the label that it was done for, which may be this one.
    """
    for index, cohort in enumerate(fingerprint_pool.cohorts):
        is_in_cohort = fingerprint_pool.pool_metadata.cohorts == index
        label = fingerprint_pool.schema.label.name
        is_control = fingerprint_pool.pool_metadata.is_control[is_in_cohort]
        is_unchecked = cohort.basis != BASIS_SEALED and cohort.checked_label != label
        if is_unchecked and is_control.any() and len(is_control) >= _MIN_RECORDS_TO_CHECK:
            check_controls(task, pool.take(is_in_cohort), is_control, context.rng, context.run)
