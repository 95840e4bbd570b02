"""Runs the job that attacks an existing model."""

from functools import partial

import numpy as np

from mefa.v1 import evaluation_pb2 as pb
from mefa.v1.authentication_pb2 import AnswerForm
from mefa.v1.datasets_pb2 import Schema
from mefa_server.data.record_kinds import find_photo_column
from mefa_server.datasets.files import StoredPhotos, read_arrow
from mefa_server.encoders.settings import EncoderSettings
from mefa_server.errors import PreconditionError
from mefa_server.formats import archive
from mefa_server.formats.store import (
    EVALUATION_REPORT_FILE,
    EXISTING_MODEL_FEATURES_FILE,
    EXISTING_MODEL_FILE,
    EXISTING_MODEL_KEYS_FILE,
    ExistingModelData,
)
from mefa_server.jobs.execution import JobContext
from mefa_server.pools.assembly import TrainingExamples
from mefa_server.pools.views import build_views
from mefa_server.privacy.analysis import ExistingModel, attack_existing_model
from mefa_server.privacy.evaluations.advice import add_advice
from mefa_server.privacy.evaluations.model_requests import draw_model_design
from mefa_server.privacy.evaluations.results import EvaluatedRecords, write_results
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.stats.looks import Answers
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.controls_check import find_differences
from mefa_server.tasks.references import fit_references


def evaluate_model(encoders: EncoderSettings, context: JobContext) -> pb.Evaluation:
    """Attack the model whose answers are stored for the job, and return its evaluation.

    Raises:
        PreconditionError: The members and non-members differ in distribution, or the model's
            answers indicate a misconfiguration.
    """
    settings, directory = pb.ModelSettings.FromString(context.request), context.job.resource_id
    # The last value makes this stream independent of those that sample the records and the design.
    context.rng = np.random.default_rng([settings.seed, 2])
    read = partial(context.store.files.get, directory)
    given = archive.load(read(EXISTING_MODEL_FILE), ExistingModelData)
    features = read_arrow(read(EXISTING_MODEL_FEATURES_FILE))
    schema, keys = Schema.FromString(given.schema), read_arrow(read(EXISTING_MODEL_KEYS_FILE))
    photos = StoredPhotos(
        context.store.files, [directory] if find_photo_column(features.schema) else []
    )
    examples = TrainingExamples(
        schema=schema,
        features=features,
        labels=given.labels,
        read_photo=photos.read,
        encoders=encoders,
    )
    _check_same_distribution(context, examples, given.is_member)
    task = create_labelled_task(schema)
    viewed = build_views(context, examples, task.families)
    references = fit_references(task, viewed.pool, viewed.families, context.rng, context.run)
    label_space, design = draw_model_design(schema, given.labels, settings)
    model = ExistingModel(
        task,
        label_space,
        design,
        given.is_member,
        given.vectors[0],
        partial(_build_answers, schema, given),
    )
    result, answered = attack_existing_model(
        model, references, settings.delta, context.rng, with_probes=not settings.skip_probes
    )
    members = int(np.count_nonzero(given.is_member[answered]))
    evaluation = pb.Evaluation(
        id=directory,
        model_settings=settings,
        training_records=members,
        non_members=len(answered) - members,
        files=[EVALUATION_REPORT_FILE],
        notes=[*given.notes, *viewed.notes],
    )
    if omitted := len(given.labels) - len(answered):
        evaluation.notes.append(
            f"{omitted:,} records were left out: the model gave no answer, or lacks their class."
        )
    records = EvaluatedRecords(
        label_space, given.labels, given.rows, next(iter(keys.columns), None)
    )
    write_results(evaluation, [result], records)
    add_advice(evaluation)
    return evaluation


def _check_same_distribution(
    context: JobContext, examples: TrainingExamples, is_member: Bools
) -> None:
    pool, group_name = examples.create_pool(), "non-members"
    if causes := find_differences(
        create_labelled_task(examples.schema),
        pool,
        ~is_member,
        context.rng,
        context.run,
        group_name,
    ):
        raise PreconditionError(
            f"The non-members are not like the members. {' '.join(causes)} That would look like a "
            "leak, or hide one. Give non-members that were split off at random before training, "
            "and `exclude` any column that only says which set a record is in."
        )


def _build_answers(schema: Schema, given: ExistingModelData, probes: Ints) -> list[Answers]:
    forms = [AnswerForm.FromString(given.form), *[AnswerForm()] * (len(given.vectors) - 1)]
    task = create_labelled_task(schema)
    return [
        task.wrap_vectors(vectors, form, given.labels, probes, probes)
        for vectors, form in zip(given.vectors, forms, strict=True)
    ]
