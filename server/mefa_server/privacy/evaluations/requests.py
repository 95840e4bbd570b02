"""Handles requests to plan, start and download the evaluations of a dataset."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from google.protobuf.message import Message

from mefa.v1 import evaluation_pb2 as pb
from mefa.v1.authentication_pb2 import AnswerForm
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.jobs_pb2 import JOB_KIND_EVALUATION, Job, JobKind
from mefa.v1.predictions_pb2 import Predictions
from mefa_server.data.table import format_values
from mefa_server.datasets.files import read_model_file
from mefa_server.errors import NotFoundError, require_valid_input
from mefa_server.formats import archive
from mefa_server.formats.store import EVALUATION_REPORT_FILE, SUBMITTED_PREDICTIONS_FILE
from mefa_server.jobs import lifecycle
from mefa_server.privacy.design import check_placebo
from mefa_server.privacy.evaluations.settings import (
    draw_study,
    resolve_evaluation_settings,
    to_split_message,
)
from mefa_server.stats.arrays import Floats, Ints
from mefa_server.storage.catalogue import IdempotencyKey, generate_id
from mefa_server.storage.store import Store
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.base import DecodedPredictions

_PLAN_KEY_BYTES = 16  # so that no two evaluations draw the same study
_MAX_FILES_LISTED = 30  # This limits an error message, since there is a file for each ε.


class CollectedPredictions:
    """The decoded predictions of a client's models, with NaN for missing answers."""

    def __init__(
        self,
        models: Iterable[pb.ModelPredictions],
        decode: Callable[[Predictions], DecodedPredictions],
        query_counts: Sequence[int],
        width: int,
    ) -> None:
        """Decode `models`. `query_counts` has the number of queries of each planned model."""
        self.vectors: list[Floats] = [np.full((n, width), np.nan, np.float32) for n in query_counts]
        self.forms: dict[int, AnswerForm] = {}
        for model in models:
            self._add_predictions(model, *decode(model.predictions))

    def _add_predictions(
        self, model: pb.ModelPredictions, ids: Ints, vectors: Floats, form: AnswerForm | None
    ) -> None:
        require_valid_input(
            model.number < len(self.vectors) and (ids < len(self.vectors[model.number])).all(),
            f"The plan has no such query for model {model.number}.",
        )
        require_valid_input(
            form is None or self.forms.setdefault(model.number, form) == form,
            f"Model {model.number} has answers of two forms.",
        )
        self.vectors[model.number][ids] = vectors

    def require_complete(self, first: int = 0) -> None:
        """Raise `InvalidInputError` if a model from index `first` on lacks a prediction."""
        incomplete = [
            n for n, vectors in enumerate(self.vectors) if n >= first and np.isnan(vectors).any()
        ]
        require_valid_input(
            not incomplete,
            f"Models {format_values(incomplete)} lack predictions for some query rows.",
        )

    def compute_digest(self, request: bytes) -> bytes:
        """Return the SHA-256 digest of `request` and all predictions."""
        digest = hashlib.sha256(request)
        for vectors in self.vectors:
            digest.update(vectors.data)
        return digest.digest()


def queue_evaluation_job(
    store: Store,
    tenant: str,
    kind: JobKind.ValueType,
    request: Message,
    idempotency_key: IdempotencyKey,
    *,
    dataset_id: str = "",
    save: Callable[[str], None] | None = None,
) -> Job:
    """Queue an evaluation job, or return the one already created for `idempotency_key`.

    `save` stores the job's inputs in the directory that it is given.
    """

    def create_job() -> Job:
        job = lifecycle.create_job(kind, dataset_id, generate_id(pb.Evaluation))
        with store.stage_directories(job.resource_id):
            if save:
                save(job.resource_id)
            with store.write(tenant) as catalogue:
                lifecycle.submit_job(catalogue, job, request, idempotency_key)
        return job

    return store.create_idempotently(tenant, Job, idempotency_key, create_job)


def create_evaluation(store: Store, tenant: str, request: pb.CreateEvaluationRequest) -> Job:
    """Queue an evaluation whose models the server trains."""
    settings, dataset = resolve_evaluation_settings(
        store, tenant, request.settings, client_trains=False
    )
    planned = pb.PlanEvaluationRequest(
        settings=settings, plan_key=secrets.token_hex(_PLAN_KEY_BYTES)
    )
    idempotency_key = IdempotencyKey(request.request_id, request.SerializeToString())
    return queue_evaluation_job(
        store, tenant, JOB_KIND_EVALUATION, planned, idempotency_key, dataset_id=dataset.id
    )


def plan_evaluation(
    store: Store, tenant: str, request: pb.PlanEvaluationRequest
) -> Iterator[pb.PlanEvaluationResponse]:
    """Yield the split of each model that the client must train."""
    settings, dataset = resolve_evaluation_settings(
        store, tenant, request.settings, client_trains=True
    )
    records = draw_study(store.files, dataset, settings, request.plan_key)
    for assignment in records.design.assignments:
        yield to_split_message(assignment, records.release_rows)


def submit_evaluation(
    store: Store, tenant: str, header: pb.SubmissionHeader, models: Iterable[pb.ModelPredictions]
) -> Job:
    """Validate `models`, the predictions of a plan's models, and queue the attack job."""
    settings, dataset = resolve_evaluation_settings(
        store, tenant, header.plan.settings, client_trains=True
    )
    records = draw_study(store.files, dataset, settings, header.plan.plan_key)
    task, assignments = create_labelled_task(dataset.schema), records.design.assignments
    query_counts = [
        len(assignment.scored) for assignment in assignments for _ in assignment.epsilons
    ]
    collected = CollectedPredictions(
        models, task.decode_native_predictions, query_counts, task.width
    )
    collected.require_complete()
    remaining = iter(collected.vectors)
    vectors = [[next(remaining) for _ in assignment.epsilons] for assignment in assignments]
    check_placebo(records.design, records.label_space, vectors)
    return queue_evaluation_job(
        store,
        tenant,
        JOB_KIND_EVALUATION,
        pb.PlanEvaluationRequest(settings=settings, plan_key=header.plan.plan_key),
        IdempotencyKey(header.request_id, collected.compute_digest(header.SerializeToString())),
        dataset_id=dataset.id,
        save=lambda directory: store.files.put(
            directory, SUBMITTED_PREDICTIONS_FILE, archive.dump(vectors)
        ),
    )


def read_evaluation_file(
    store: Store, tenant: str, request: pb.DownloadEvaluationFileRequest
) -> bytes:
    """Return the contents of one of an evaluation's files. The report is rendered on demand.

    Raises:
        NotFoundError: The evaluation or `request.file` does not exist.
    """
    evaluation = store.get(tenant, pb.Evaluation, request.evaluation_id)
    if request.file not in evaluation.files:
        raise NotFoundError(
            f"The evaluation's files are {format_values(evaluation.files, _MAX_FILES_LISTED)}."
        )
    if request.file != EVALUATION_REPORT_FILE:
        return read_model_file(store.files, evaluation.id, request.file)
    from mefa_server.privacy.evaluations.report import (
        render_evaluation_report,  # matplotlib would slow every start
    )

    if not (dataset_id := evaluation.dataset_id):
        return render_evaluation_report(
            evaluation, evaluation.model_settings.name or "the model"
        ).encode()
    return render_evaluation_report(
        evaluation, store.get(tenant, Dataset, dataset_id).name or dataset_id
    ).encode()
