"""Runs the job that evaluates a dataset: it trains models, attacks them and audits thieves.

Audits of simulated thieves test whether a fingerprint survives defences, and disclose no records.
"""

import io
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from mefa.v1 import evaluation_pb2 as pb
from mefa.v1.authentication_pb2 import RULES_LABEL_DEPENDENCE, Audit
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.evaluation_pb2 import EvaluationSettings
from mefa_server.audits.response_buffer import replay_audit
from mefa_server.data.encoding import fit_encoding
from mefa_server.data.record_kinds import get_flat_values
from mefa_server.data.table import NO_LABEL
from mefa_server.datasets.files import DatasetFiles, StoredPhotos
from mefa_server.datasets.schemas import get_feature_names, get_image_shape
from mefa_server.encoders.settings import EncoderSettings
from mefa_server.errors import PreconditionError
from mefa_server.fingerprints import loading
from mefa_server.formats import archive
from mefa_server.formats.store import EVALUATION_REPORT_FILE, SUBMITTED_PREDICTIONS_FILE
from mefa_server.jobs.execution import JobContext
from mefa_server.models.model import EXPORT_CHECK_ROWS
from mefa_server.models.pool import Pool
from mefa_server.pools.assembly import TrainingExamples
from mefa_server.pools.views import EMBEDDING_NORM, EmbeddingResult, embed_cells, embed_examples
from mefa_server.privacy.analysis import StudyPredictions, analyse_study
from mefa_server.privacy.design import NETWORKS, NON_PRIVATE
from mefa_server.privacy.evaluations.advice import add_advice
from mefa_server.privacy.evaluations.results import EvaluatedRecords, write_results
from mefa_server.privacy.evaluations.settings import StudyRecords, draw_study, to_study_settings
from mefa_server.privacy.planning import TrainingRun
from mefa_server.privacy.thieves import StolenData, train_thieves
from mefa_server.privacy.training import Study, extract_frozen_features, plan_training, train_study
from mefa_server.stats.arrays import Floats
from mefa_server.stats.tail import DEFAULT_ALPHA
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.classification.predictions import ClassNames

_MAX_PIXEL_VALUE = 255

_HOLDOUT_STRIDE = 20  # Without uniform controls, one member in this many measures the accuracy.


def prepare_study(
    context: JobContext,
    encoders: EncoderSettings,
    settings: EvaluationSettings,
    dataset: Dataset,
    records: StudyRecords,
) -> tuple[Study, dict[str, bytes]]:
    """Return the encoded study, and the files that describe its input encoding, by name."""
    schema, design, network = dataset.schema, records.design, NETWORKS.get(settings.model)
    table = DatasetFiles(context.store.files, dataset.id).read_rows(dataset, records.table_rows)
    features = table.select(get_feature_names(schema))
    if network and network.embedded:
        read = StoredPhotos(context.store.files, [dataset.id] * dataset.has_photos).read
        examples = TrainingExamples(
            schema=schema,
            features=features,
            labels=design.labels,
            read_photo=read,
            encoders=encoders,
        )
        return Study(
            Pool(_embed_records(context, examples), design.labels, len(schema.classes)), design
        ), {}
    encoding, _ = fit_encoding(features, centred=network is None or network.centred)
    pool = Pool(
        encoding.encode(features), design.labels, len(schema.classes), get_image_shape(schema)
    )
    study = Study(pool, design)
    if network and network.public:
        images = _load_public_images(context, settings)
        hidden = tuple(settings.hidden) or network.hidden
        frozen, transform, start = extract_frozen_features(
            pool, images, hidden, context.rng, context.run
        )
        study = replace(
            study, pool=frozen, transform=transform, sample=pool.x[:EXPORT_CHECK_ROWS], start=start
        )
    return study, {"encoding.json": encoding.to_json()}


def _embed_records(context: JobContext, examples: TrainingExamples) -> Floats:
    """Return the records' embeddings. They are not centred, as ε would not cover their mean."""
    has_pixels = bool(get_image_shape(examples.schema))
    embedded = (
        [_embed_arrays(context, examples)] if has_pixels else embed_examples(context, examples)
    )
    if not embedded:
        raise PreconditionError("'pretrained' needs photos, images or free text. Use 'mlp'.")
    layers = [each.layers[:, -1] for each in embedded if each.layers is not None]
    if len(layers) < len(embedded):
        raise PreconditionError(
            "'pretrained' needs an encoder on the server: install mefa[pretrained], and see that "
            "MEFA_TEXT_ENCODER or MEFA_PHOTO_ENCODER names a model that it can load."
        )
    parts = [EMBEDDING_NORM * each / np.linalg.norm(each, axis=1, keepdims=True) for each in layers]
    if examples.encoding.is_tabular and not has_pixels:
        parts.append(examples.encoding.encode(examples.features))
    return np.hstack(parts)


def _embed_arrays(context: JobContext, examples: TrainingExamples) -> EmbeddingResult:
    shape = tuple(examples.schema.features[0].shape)
    images: Any = get_flat_values(examples.features[0]).reshape(-1, *shape)
    if len(shape) == 3 and shape != get_image_shape(examples.schema):
        images = np.moveaxis(images, 1, -1)
    if images.dtype != np.uint8:
        images = np.nan_to_num(images.astype(np.float32))
        images = ((images - images.min()) * (_MAX_PIXEL_VALUE / (np.ptp(images) or 1))).astype(
            np.uint8
        )
    return embed_cells(context, examples.encoders, "photo", images, _encode_png)


def _encode_png(pixels: Any) -> bytes:
    Image.fromarray(pixels.squeeze()).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _load_public_images(context: JobContext, settings: EvaluationSettings) -> Pool:
    dataset = context.store.get(context.tenant, Dataset, settings.public_dataset_id)
    table = DatasetFiles(context.store.files, dataset.id).sample_members(dataset, context.rng)
    schema, features = dataset.schema, table.select(get_feature_names(dataset.schema))
    x = fit_encoding(features, centred=False)[0].encode(features)
    y = ClassNames(schema.classes).encode_labels(table[schema.label.name])
    return Pool(x, y, len(schema.classes), get_image_shape(schema)).take(y != NO_LABEL)


def audit_thieves(
    context: JobContext, dataset: Dataset, settings: pb.EvaluationSettings
) -> list[pb.Thief]:
    """Train a thief with each defence, and return the verdict of an audit of each."""
    loaded = loading.load_fingerprint(context.store, context.tenant, settings.fingerprint_id)
    metadata, encoding = loaded.pool_metadata, fit_encoding(loaded.features)[0]
    pool = Pool(encoding.encode(loaded.features), metadata.labels, loaded.task.width)
    # A thief takes the pool's members and then others, up to the size of the study.
    stolen = pool.take(~metadata.is_control & ~metadata.is_missing)
    held_out = pool.take(metadata.is_control & (not dataset.targeted))  # Those are no fair sample.
    others = _sample_other_members(
        context, dataset, loaded, max(settings.max_records - len(stolen), 0)
    )
    if len(others):
        schema = loaded.fingerprint.schema
        y = create_labelled_task(schema).encode_labels(others[schema.label.name])
        x = np.concatenate([stolen.x, encoding.encode(others)[y != NO_LABEL]])
        stolen = Pool(x, np.concatenate([stolen.y, y[y != NO_LABEL]]), pool.class_count)
    if not len(held_out):
        is_held_out = np.arange(len(stolen)) % _HOLDOUT_STRIDE == 0
        stolen, held_out = stolen.take(~is_held_out), stolen.take(is_held_out)
    sequential_test = loaded.sequential_tests.get_test(
        Audit(upgraded_order=loaded.sequential_tests.upgraded_order)
    )
    data = StolenData(stolen, held_out, pool.x[sequential_test.order.records])
    thieves = train_thieves(
        data, tuple(settings.epsilons), settings.delta, context.rng, context.run
    )
    results = []
    for thief in thieves:
        audit = Audit(
            alpha=DEFAULT_ALPHA,
            max_queries=len(thief.answers),
            skip_probes=True,
            rules=RULES_LABEL_DEPENDENCE,
        )
        answers = np.arange(len(thief.answers)), thief.answers
        audit = replay_audit(audit, loaded.fingerprint, sequential_test, answers)
        results.append(
            pb.Thief(
                defence=thief.defence,
                test_accuracy=thief.test_accuracy,
                accuracy_given_up=thieves[0].test_accuracy - thief.test_accuracy,
                verdict=audit.result.verdict,
                queries=audit.result.queries,
            )
        )
    return results


def _sample_other_members(
    context: JobContext, dataset: Dataset, loaded: loading.LoadedFingerprint, max_rows: int
) -> pa.Table:
    """Return up to `max_rows` random released rows, omitting one row of each unit in the pool."""
    files, metadata = DatasetFiles(context.store.files, dataset.id), loaded.pool_metadata
    rows = files.load_rows(dataset)
    is_other = rows.is_released
    for cohort_index, cohort_id in enumerate(metadata.cohort_ids):
        cohort_rows = np.flatnonzero(rows.cohorts == rows.cohort_ids.index(cohort_id))
        units, first = np.unique(rows.units[cohort_rows], return_index=True)
        is_other[
            cohort_rows[first[np.isin(units, metadata.units[metadata.cohorts == cohort_index])]]
        ] = False
    return files.read_rows(dataset, context.rng.permutation(np.flatnonzero(is_other))[:max_rows])


def run_evaluation(encoders: EncoderSettings, context: JobContext) -> pb.Evaluation:
    """Train the study's models or load the client's predictions, and attack and grade them."""
    request, files = pb.PlanEvaluationRequest.FromString(context.request), context.store.files
    settings = to_study_settings(request.settings)
    if request.settings.HasField("seed"):
        # The last value makes this stream independent of the one that draws the study.
        context.rng = np.random.default_rng([request.settings.seed, 1])
    dataset = context.store.get(context.tenant, Dataset, request.settings.dataset_id)
    records = draw_study(files, dataset, request.settings, request.plan_key)
    design, training_size = records.design, len(records.design.assignments[0].trained)
    evaluation = pb.Evaluation(
        id=context.job.resource_id,
        dataset_id=dataset.id,
        settings=request.settings,
        training_records=training_size,
        non_members=training_size,
        full_size=design.full_size,
        files=[EVALUATION_REPORT_FILE],
    )
    if settings.model:
        vectors, runs = _train_models(context, encoders, evaluation, dataset, records)
    else:
        vectors, runs = _load_submitted_predictions(context, records), []
    results = analyse_study(
        StudyPredictions(design, records.label_space, vectors), settings, context.rng, context.run
    )
    keys = DatasetFiles(files, dataset.id).read_columns([dataset.key])[0] if dataset.key else None
    evaluated_records = EvaluatedRecords(
        records.label_space,
        design.labels,
        records.release_rows,
        keys and keys.take(records.table_rows),
    )
    write_results(evaluation, results, evaluated_records, runs)
    add_advice(evaluation, dataset.members)
    if request.settings.fingerprint_id:
        evaluation.thieves.extend(audit_thieves(context, dataset, request.settings))
    return evaluation


def _train_models(
    context: JobContext,
    encoders: EncoderSettings,
    evaluation: pb.Evaluation,
    dataset: Dataset,
    records: StudyRecords,
) -> tuple[list[list[Floats]], list[TrainingRun]]:
    settings = to_study_settings(evaluation.settings)
    study, downloads = prepare_study(context, encoders, evaluation.settings, dataset, records)
    runs = plan_training(study, settings, context.run)
    trained = train_study(study, runs, context.run)
    for epsilon, model in zip((*settings.epsilons, NON_PRIVATE), trained[0].onnx, strict=True):
        downloads[f"target_{epsilon:g}.onnx"] = model
    for name, contents in downloads.items():
        context.save_file(name, contents)
    evaluation.files.extend(downloads)
    return [output.vectors for output in trained], runs.full


def _load_submitted_predictions(context: JobContext, records: StudyRecords) -> list[list[Floats]]:
    stored = context.store.files.get(context.job.resource_id, SUBMITTED_PREDICTIONS_FILE)
    vectors = archive.load(stored, list[list[Floats]])
    if len(vectors) != len(records.design.assignments):
        raise PreconditionError("These models were trained for MeFA 0.1.0's splits. Start again.")
    return vectors
