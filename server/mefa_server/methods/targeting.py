"""Implements the job of a targeted sealing, which ranks the new records before roles are drawn."""

from dataclasses import replace
from functools import partial

import numpy as np

from mefa_server.data.table import NO_LABEL, Table
from mefa_server.datasets.cohorts import NewRows, Ranking
from mefa_server.datasets.files import StoredPhotos
from mefa_server.datasets.schemas import build_schema, get_feature_names
from mefa_server.encoders.settings import EncoderSettings
from mefa_server.formats.commitment import compute_digest
from mefa_server.jobs.execution import JobContext
from mefa_server.methods.registration import load_pending_upload
from mefa_server.pools.assembly import TrainingExamples
from mefa_server.pools.views import build_views
from mefa_server.stats.arrays import MAX_POOL_SIZE, Ints, sample_one_per_unit
from mefa_server.stats.lineup import rank_queries
from mefa_server.stats.query_order import mix_easy_records
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.references import choose_probe_records, estimate_statistics

# These are quick to train, and range from memorising to stable. The last three are for texts and
# photos.
_FAMILIES = ("xgboost", "forest", "shallow_boosting", "lr_l2", "word_lr", "head_knn", "head_lr")
_PAIRS_PER_FAMILY = 2
_POOL_CHANGED_MESSAGE = "Other data was stored while this job was stopped. Seal the data again."


def seal_targeted(encoders: EncoderSettings, context: JobContext) -> None:
    """Rank a pending upload's new records, draw their roles, and store the dataset."""
    pending = load_pending_upload(context)
    photos = StoredPhotos(context.store.files, [pending.dataset_id] * bool(pending.upload.photos))
    replace(pending, ranker=partial(_rank_records, context, encoders, photos)).run()


def _rank_records(
    context: JobContext,
    encoders: EncoderSettings,
    photos: StoredPhotos,
    table: Table,
    rows: Ints,
    new_rows: NewRows,
) -> Ranking:
    """Rank one row of each new unit, or of a sample of them, as a fingerprint would.

    The table's other rows fill the training pool, so that a small increment is ranked well too.
    """
    rng, schema = context.rng, build_schema(table)
    is_representative = sample_one_per_unit(new_rows.units, new_rows.is_eligible, rng)
    sampled = rng.permutation(np.flatnonzero(is_representative))[:MAX_POOL_SIZE]
    is_other = table.y != NO_LABEL
    is_other[rows] = False
    pool_rows = np.append(rows[sampled], rng.permutation(np.flatnonzero(is_other)))[:MAX_POOL_SIZE]
    context.pin_value("ranking records", compute_digest(pool_rows.tobytes()), _POOL_CHANGED_MESSAGE)
    task = create_labelled_task(schema)
    labels = task.encode_labels(table.arrow[schema.label.name].take(pool_rows))
    examples = TrainingExamples(
        schema=schema,
        features=table.arrow.select(get_feature_names(schema)).take(pool_rows).combine_chunks(),
        labels=labels,
        read_photo=photos.read,
        encoders=encoders,
    )
    views = build_views(context, examples, {name: task.families[name] for name in _FAMILIES})
    statistics = estimate_statistics(
        task, views.pool, views.families, _PAIRS_PER_FAMILY, rng, context.run
    )
    records, cohorts = np.arange(len(sampled)), np.zeros(len(pool_rows), np.int64)
    probes = choose_probe_records(task, statistics, records, labels)
    order = rank_queries(records, probes, task.compute_exposure(statistics), cohorts, labels)
    order = mix_easy_records(order, task.build_strata(statistics, labels), cohorts)
    return Ranking(sampled[probes], sampled[order.records[~order.is_probe]])
