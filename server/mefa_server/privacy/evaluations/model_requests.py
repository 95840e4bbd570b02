"""Handles requests to evaluate an existing model, whose records have no dataset and no roles."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import scipy

from mefa.v1 import datasets_pb2
from mefa.v1 import evaluation_pb2 as pb
from mefa.v1.evaluation_pb2 import ModelEvaluationHeader, ModelSettings
from mefa.v1.jobs_pb2 import JOB_KIND_MODEL_EVALUATION, Job
from mefa_server.data.record_kinds import find_photo_column
from mefa_server.data.table import (
    NO_LABEL,
    Table,
    find_column,
    format_values,
    get_index_values,
    read_label,
)
from mefa_server.datasets.files import StoredPhotos, save_photos, serialize_arrow
from mefa_server.datasets.photo_reading import UploadedPhotos
from mefa_server.datasets.queries import QueryWriter
from mefa_server.datasets.schemas import build_schema
from mefa_server.datasets.uploads import ParsedUpload, hash_file, read_uploaded_files
from mefa_server.errors import require_valid_input
from mefa_server.formats import archive
from mefa_server.formats.store import (
    EXISTING_MODEL_FEATURES_FILE,
    EXISTING_MODEL_FILE,
    EXISTING_MODEL_KEYS_FILE,
    ExistingModelData,
)
from mefa_server.limits import validate_name
from mefa_server.privacy.design import StudyDesign, check_placebo, draw_halves_design
from mefa_server.privacy.evaluations.requests import CollectedPredictions, queue_evaluation_job
from mefa_server.privacy.evaluations.settings import (
    DEFAULT_DELTA,
    check_delta,
    check_study_size,
    to_split_message,
)
from mefa_server.stats.arrays import Bools, Ints, Labels
from mefa_server.stats.tail import DEFAULT_ALPHA
from mefa_server.storage.catalogue import IdempotencyKey
from mefa_server.storage.store import Store
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.label_space import LabelSpace

_DEFAULTS = ModelSettings(max_records=50_000, delta=DEFAULT_DELTA)
_MIN_RECORDS_PER_SIDE = 50  # The check for data cleaning examines the 50 hardest records.
_TASKS = (datasets_pb2.TASK_CLASSIFICATION, datasets_pb2.TASK_REGRESSION)

# This fraction applies to each side, since declined queries could themselves reveal membership.
_MAX_UNANSWERED = 0.05


@dataclass(frozen=True)
class SampledRecords:
    """The sampled records in random order. A query's id is its index here."""

    settings: ModelSettings
    schema: datasets_pb2.Schema
    features: pa.Table
    keys: pa.Table  # with one column, or none
    labels: Labels
    is_member: Bools
    rows: Ints  # each record's row in its own file
    photos: UploadedPhotos | None
    notes: list[str]


def read_and_sample_records(header: ModelEvaluationHeader, *files: pa.NativeFile) -> SampledRecords:
    """Validate `header`, read the member and non-member `files`, and sample the records."""
    settings = _resolve_settings(header.settings)
    sources = header.members, header.non_members
    records = read_uploaded_files(list(zip(sources, files, strict=True)), "non-members")
    key = settings.key and find_column(records.table.arrow.column_names, settings.key, "key")
    table = _apply_key_and_task(records.table, key, settings.task)
    is_member = np.arange(len(table.y)) < records.member_count
    sides = [np.flatnonzero(side & (table.y != NO_LABEL)) for side in (is_member, ~is_member)]
    rows = _sample_rows(sides, settings)
    schema, arrow = build_schema(table), table.arrow.take(rows).combine_chunks()
    check_study_size(settings.shadow_models + 3, len(rows), schema)
    notes = list(table.notes)
    if unlabelled := len(table.y) - sum(map(len, sides)):
        notes.append(f"{unlabelled:,} records have no label, and were left out.")
    if (used := np.count_nonzero(is_member[rows])) < len(sides[0]):
        notes.append(
            f"{used:,} of {len(sides[0]):,} members were drawn at random, so others may be more "
            "exposed than those listed. Raise `max_records` to try them all."
        )
    return SampledRecords(
        settings=settings,
        schema=schema,
        features=arrow.select(table.features),
        keys=_extract_keys(records, key).take(rows),
        labels=create_labelled_task(schema).encode_labels(arrow[table.label]),
        is_member=is_member[rows],
        rows=np.where(is_member[rows], rows, rows - records.member_count),
        photos=records.photos,
        notes=notes,
    )


def draw_model_design(
    schema: datasets_pb2.Schema, labels: Labels, settings: ModelSettings
) -> tuple[LabelSpace, StudyDesign]:
    """Return the outcome and the reference models' design, which `settings.seed` determines."""
    label_space = create_labelled_task(schema).create_label_space(labels)
    rng = np.random.default_rng([settings.seed, 1])
    return label_space, draw_halves_design(labels, label_space, settings.shadow_models, rng)


def _resolve_settings(requested: ModelSettings) -> ModelSettings:
    settings = ModelSettings()
    settings.MergeFrom(_DEFAULTS)
    settings.MergeFrom(requested)
    validate_name(settings.name)
    check_delta(settings.delta)
    require_valid_input(
        not settings.task or settings.task in _TASKS, "`task` must be classification or regression."
    )
    require_valid_input(
        settings.max_records >= 2 * _MIN_RECORDS_PER_SIDE,
        f"`max_records` must be at least {2 * _MIN_RECORDS_PER_SIDE}, got {settings.max_records}.",
    )
    return settings


def _apply_key_and_task(table: Table, key: str, task: int) -> Table:
    require_valid_input(
        table.label,
        f"`label` must name the label column, which is one of {format_values(table.features)}.",
    )
    features = [name for name in table.features if name != key]
    require_valid_input(
        features and key != table.label, "The key must be neither the label nor all the features."
    )
    if task:
        is_quantity = task == datasets_pb2.TASK_REGRESSION
        classes, y = read_label(table.label, table.arrow[table.label], is_quantity)
        table = replace(table, classes=classes, y=y)
    return replace(table, features=features)


def _sample_rows(sides: Sequence[Ints], settings: ModelSettings) -> Ints:
    """Sample half of `max_records` from each side, plus whatever the other side cannot fill."""
    members, others = map(len, sides)
    require_valid_input(
        min(members, others) >= _MIN_RECORDS_PER_SIDE,
        f"There are {members:,} labelled members and {others:,} non-members; each needs at least "
        f"{_MIN_RECORDS_PER_SIDE}.",
    )
    rng, max_records = np.random.default_rng(settings.seed), settings.max_records
    sampled = [
        rng.permutation(side)[: max(max_records // 2, max_records - len(other))]
        for side, other in (sides, sides[::-1])
    ]
    return rng.permutation(np.concatenate(sampled))


def _extract_keys(records: ParsedUpload, key: str) -> pa.Table:
    if records.photos and not key:
        return pa.table({"path": records.photos.listing.paths})
    arrow = records.table.arrow
    keys = arrow[key] if key else get_index_values(arrow)
    return arrow.select([]) if keys is None else pa.table({"key": keys})


def plan_model_evaluation(
    store: Store, tenant: str, header: pb.ModelEvaluationHeader, *files: pa.NativeFile
) -> Iterator[pb.PlanModelEvaluationResponse]:
    """Yield the schema, the splits of any reference models to train, and then the queries."""
    sample = read_and_sample_records(header, *files)
    yield pb.PlanModelEvaluationResponse(schema=sample.schema)
    ids = np.arange(len(sample.labels))
    for assignment in draw_model_design(sample.schema, sample.labels, sample.settings)[
        1
    ].assignments:
        yield pb.PlanModelEvaluationResponse(split=to_split_message(assignment, ids))
    writer = QueryWriter(sample.features, sample.photos or StoredPhotos(store.files, []))
    for queries in writer.iter_pages(ids, arrow=True):
        yield pb.PlanModelEvaluationResponse(queries=queries)


def submit_model_evaluation(
    store: Store,
    tenant: str,
    header: pb.ModelEvaluationHeader,
    members: pa.NativeFile,
    non_members: pa.NativeFile,
    models: Iterable[pb.ModelPredictions],
) -> Job:
    """Validate and store the predictions, and queue the job that attacks the model.

    `members` and `non_members` are the files that the plan was made from. `models` has the
    predictions of the evaluated model, and of any reference models that the plan requested.
    """
    upload = header.SerializeToString() + hash_file(members) + hash_file(non_members)
    sample = read_and_sample_records(header, members, non_members)
    label_space, design = draw_model_design(sample.schema, sample.labels, sample.settings)
    task, queries = create_labelled_task(sample.schema), len(sample.labels)
    counts = [queries] * (1 + len(design.assignments))
    collected = CollectedPredictions(models, task.decode_predictions, counts, task.width)
    collected.require_complete(first=1)
    model_vectors, *others = collected.vectors
    _check_unanswered(np.isnan(model_vectors[:, 0]), sample.is_member)
    if others:
        for number in range(len(others)):
            task.require_native_form(collected.forms[number + 1])
        check_placebo(design, label_space, [[vectors] for vectors in others])
    given = ExistingModelData(
        schema=sample.schema.SerializeToString(),
        labels=sample.labels,
        is_member=sample.is_member,
        rows=sample.rows,
        notes=sample.notes,
        vectors=[model_vectors, *(others[index] for index in design.get_indices("half"))],
        form=collected.forms[0].SerializeToString(),
    )
    idempotency_key = IdempotencyKey(header.request_id, collected.compute_digest(upload))
    save = partial(_save_inputs, store, sample, given)
    return queue_evaluation_job(
        store, tenant, JOB_KIND_MODEL_EVALUATION, sample.settings, idempotency_key, save=save
    )


def _check_unanswered(is_missing: Bools, is_member: Bools) -> None:
    """Reject missing answers that are too many, or that are associated with membership.

    Unanswered records are omitted, which would hide a model that leaks membership by declining
    them.
    """
    rates = [is_missing[side].mean() for side in (is_member, ~is_member)]
    counts = np.bincount(2 * is_member + is_missing, minlength=4).reshape(2, 2)
    is_leaking = is_missing.any() and scipy.stats.fisher_exact(counts).pvalue < DEFAULT_ALPHA
    require_valid_input(
        max(rates) <= _MAX_UNANSWERED and not is_leaking,
        f"The model gave no answer for {rates[0]:.1%} of the members and {rates[1]:.1%} of the "
        f"non-members{', which itself tells them apart' * bool(is_leaking)}. Fix that, or leave "
        "such records out of both.",
    )


def _save_inputs(
    store: Store, sample: SampledRecords, given: ExistingModelData, directory: str
) -> None:
    store.files.put(directory, EXISTING_MODEL_FILE, archive.dump(given))
    store.files.put(directory, EXISTING_MODEL_FEATURES_FILE, serialize_arrow(sample.features))
    store.files.put(directory, EXISTING_MODEL_KEYS_FILE, serialize_arrow(sample.keys))
    if sample.photos and (name := find_photo_column(sample.features.schema)):
        save_photos(store.files, directory, sample.features[name].to_pylist(), sample.photos.read)
