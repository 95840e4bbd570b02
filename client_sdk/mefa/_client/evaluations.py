"""Starts privacy evaluations, and trains and queries the caller's own models for them.

NumPy, the adapters and the decoders are imported lazily, because many commands never need them.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mefa._adapters.interface import SuspectSource, TrainedModel
from mefa._adapters.options import TrainFunction, is_url
from mefa._adapters.user_functions import call_user_function, check_async_support
from mefa._client.audits import SuspectSpec
from mefa._client.resources import ResourceCatalog
from mefa._io.destinations import get_photo_column
from mefa._io.files import Payload
from mefa._io.uploads import Data
from mefa._resources.base import Ref, create_progress_bar, parse_classes
from mefa._resources.dataset import Dataset
from mefa._resources.evaluation import Evaluation
from mefa._resources.fingerprint import Fingerprint
from mefa._resources.job import Job
from mefa._resources.lists import list_messages
from mefa._transport.audit_stream import get_answers_per_message
from mefa._transport.connection import Connection
from mefa._transport.messages import ReadOptions, create_request_id, prepare_upload
from mefa.errors import InvalidInputError, MefaError, RefusedError, SuspectError
from mefa.v1 import evaluation_pb2 as pb
from mefa.v1 import jobs_pb2
from mefa.v1.datasets_pb2 import Schema
from mefa.v1.fingerprints_pb2 import METHOD_CALIBRATED

if TYPE_CHECKING:
    from mefa._adapters.suspect import SuspectAdapter
    from mefa._io.decoding import Records

_NEW_MODEL_HINT = "It must fit a new one to its x and y, as sklearn.base.clone(model).fit does."


class PrivacyEvaluator:
    """Implements `Client.evaluate_privacy` and `Client.evaluate_model`."""

    def __init__(
        self, connection: Connection, catalog: ResourceCatalog, progress: bool | None
    ) -> None:
        self._connection, self._catalog, self._progress = connection, catalog, progress

    def start_study(
        self,
        dataset: Ref,
        settings: pb.EvaluationSettings,
        *,
        train: TrainFunction | None,
        public_dataset: Ref | None,
        fingerprint: Ref | bool | None,
    ) -> Job[Evaluation]:
        """Start an evaluation of `dataset`, after setting the resource ids in `settings`.

        With `train`, the models are trained in this process before the job starts.
        """
        check_async_support(train)
        # Names are resolved once, because they may refer to a newer version after `train` runs.
        target = self._catalog.get_dataset(dataset)
        settings.dataset_id = target.id
        if fingerprint is True:
            fingerprint = self._find_latest_calibrated_fingerprint(target)
        if public_dataset:
            settings.public_dataset_id = self._catalog.get_dataset(public_dataset).id
        if fingerprint:
            settings.fingerprint_id = self._catalog.get_fingerprint(fingerprint).id
        if train:
            job = self._train_and_submit(target, settings, train)
        else:
            request = pb.CreateEvaluationRequest(request_id=create_request_id(), settings=settings)
            job = self._connection.call(self._connection.evaluations.CreateEvaluation, request).job
        return Job(self._connection, job, self._catalog.get_evaluation)

    def start_model_evaluation(
        self,
        model: SuspectSpec,
        members: Data,
        non_members: Data,
        *,
        read_options: ReadOptions,
        settings: pb.ModelSettings,
        train: Callable[..., TrainedModel] | None,
    ) -> Job[Evaluation]:
        """Upload the records, query `model` and any shadow models on them, and start the job."""
        if train is not None and not (callable(train) and settings.shadow_models):
            raise InvalidInputError(
                "`train` must be a function, and needs `shadow_models` above 0."
            )
        check_async_support(train)
        train = _wrap_train_function(train, model.source) if train else None
        members_source, members_payload = prepare_upload(members, read_options)
        non_members_source, non_members_payload = prepare_upload(non_members, read_options)
        header = pb.ModelEvaluationHeader(
            request_id=create_request_id(),
            members=members_source,
            non_members=non_members_source,
            size=members_payload.size + non_members_payload.size,
            settings=settings,
        )
        submission = _ModelSubmission(
            header, members_payload, non_members_payload, model, train, self._progress
        )
        job = submission.submit(self._connection)
        return Job(self._connection, job, self._catalog.get_evaluation)

    def _find_latest_calibrated_fingerprint(self, dataset: Dataset) -> Fingerprint | None:
        if dataset.task != "classification" or get_photo_column(dataset.message.schema):
            return None  # the thieves are classifiers of tables and arrays
        candidates: Sequence[Fingerprint] = self._catalog.list_resources("fingerprint", dataset)
        for candidate in reversed(candidates):
            if (
                candidate.message.method == METHOD_CALIBRATED
                and candidate.message.schema.classes
                and (candidate.label, candidate.columns) == (dataset.label, dataset.columns)
            ):
                return candidate
        return None

    def _train_and_submit(
        self, dataset: Dataset, settings: pb.EvaluationSettings, train: TrainFunction
    ) -> jobs_pb2.Job:
        """Train the planned models with `train`, submit their predictions, and return the job."""
        service = self._connection.evaluations
        plan = pb.PlanEvaluationRequest(settings=settings, plan_key=create_request_id())
        splits = self._connection.collect_stream(service.PlanEvaluation, plan)
        header = pb.SubmissionHeader(request_id=create_request_id(), plan=plan)
        x = _download_features(dataset)
        requests = [pb.SubmitEvaluationRequest(header=header)] + [
            pb.SubmitEvaluationRequest(model=part)
            for part in _train_on_splits(train, splits, x, dataset.classes, self._progress)
        ]
        return self._connection.upload(service.SubmitEvaluation, lambda: iter(requests)).job


@dataclass(frozen=True)
class _ModelSubmission:
    """An existing model to evaluate, with the members and non-members to upload."""

    header: pb.ModelEvaluationHeader
    members: Payload
    non_members: Payload
    model: SuspectSpec
    train: TrainFunction | None
    progress: bool | None

    def submit(self, connection: Connection) -> jobs_pb2.Job:
        """Upload the records, answer the planned queries, and return the evaluation's job."""
        service = connection.evaluations

        def generate_submission() -> Iterator[pb.SubmitModelEvaluationRequest]:
            yield from self._generate_upload_requests(pb.SubmitModelEvaluationRequest)
            yield from (pb.SubmitModelEvaluationRequest(model=answer) for answer in answers)

        answers = connection.exchange(
            service.PlanModelEvaluation,
            lambda: self._generate_upload_requests(pb.PlanModelEvaluationRequest),
            lambda plan: list(self._answer_plan(connection, plan)),
        )
        return connection.upload(service.SubmitModelEvaluation, generate_submission).job

    def _generate_upload_requests(self, request_type: Callable[..., Any]) -> Iterator[Any]:
        yield request_type(header=self.header)
        yield from (request_type(members_chunk=chunk) for chunk in self.members.iter_chunks())
        yield from (
            request_type(non_members_chunk=chunk) for chunk in self.non_members.iter_chunks()
        )

    def _answer_plan(
        self, connection: Connection, plan: Iterator[pb.PlanModelEvaluationResponse]
    ) -> Iterator[pb.ModelPredictions]:
        """Yield the model's predictions, and then those of any shadow models.

        Queries are answered as they arrive, and are retained only if `train` needs them.
        """
        from mefa._adapters.http.endpoint import Endpoint
        from mefa._io.decoding import decode_pages, decode_records

        schema, splits, pages = next(plan).schema, [], []
        if isinstance(self.model.source, Endpoint) or is_url(self.model.source):
            _reject_sealed_records(connection, schema)
        model = self.model.build_predictor_adapter(classes := parse_classes(schema))
        self.header.settings.name = self.header.settings.name or model.name
        with create_progress_bar(self.progress, "querying the model") as bar:
            for part in plan:
                if part.HasField("split"):
                    splits.append(part.split)
                    continue
                ids, records = part.queries.ids, decode_records(part.queries.arrow, schema)
                for answers in _generate_predictions(model, 0, ids, records, len(classes)):
                    bar.update(len(answers.predictions.query_ids))
                    yield answers
                pages += [part.queries.arrow] if self.train else []
        if self.train:
            train, x = self.train, decode_pages(pages, schema)
            yield from _train_on_splits(train, splits, x, classes, self.progress, first_number=1)


def _reject_sealed_records(connection: Connection, schema: Schema) -> None:
    """Raise `RefusedError` if most features of `schema` are columns of an auditable dataset.

    An endpoint that remembers only a dataset's members would later appear to be trained on them.
    """
    feature_names = {column.name for column in schema.features}
    for dataset in list_messages(connection, "datasets"):
        shared_names = feature_names & {column.name for column in dataset.columns}
        if (dataset.controls or dataset.recipients) and 2 * len(shared_names) > len(feature_names):
            raise RefusedError(
                f"These may be records of {dataset.name or dataset.id!r}, and sending them to an "
                "endpoint would invalidate a later audit of it. To test another party's model, use "
                "`audit`. For your own, evaluate in another store or tenant."
            )


def _train_on_splits(
    train: TrainFunction,
    splits: Sequence[pb.PlanEvaluationResponse],
    x: Records,
    classes: Sequence[Any],
    progress: bool | None,
    first_number: int = 0,
) -> Iterator[pb.ModelPredictions]:
    """Train one model for each split and ε, and yield its predictions on the split's query rows.

    Args:
        train: The user's function of (x, y, epsilon).
        splits: The server's plan, whose row indices refer to `x`.
        x: The features of all records.
        classes: The class labels, which are empty for regression.
        progress: Whether to show a progress bar. None decides automatically.
        first_number: The number of the first model.

    Raises:
        SuspectError: `train` raised an exception or returned None.
    """
    import numpy as np

    from mefa._adapters.record_formats import get_input_converter
    from mefa._adapters.suspect import build_suspect
    from mefa._io.decoding import take_rows

    models = [(split, epsilon) for split in splits for epsilon in split.epsilons]
    with create_progress_bar(progress, "training your models", len(models)) as bar:
        for number, (split, epsilon) in enumerate(models, first_number):
            y = (
                np.array(classes)[list(split.train_classes)]
                if classes
                else np.array(split.train_values)
            )
            train_records = get_input_converter(train)(take_rows(x, list(split.train_rows)))
            try:
                predictor = call_user_function(train, train_records, y, epsilon)
            except MefaError:
                raise
            except Exception as error:
                raise SuspectError(
                    f"`train` raised {type(error).__name__} at epsilon={epsilon:g}: {error}"
                ) from error
            if predictor is None:
                raise SuspectError("`train` returned None. Return the model, or its predict_proba.")
            ids, query_records = range(len(split.query_rows)), take_rows(x, list(split.query_rows))
            yield from _generate_predictions(
                build_suspect(predictor, classes), number, ids, query_records, len(classes)
            )
            bar.update()


def _generate_predictions(
    model: SuspectAdapter, number: int, ids: Sequence[int], records: Records, class_count: int
) -> Iterator[pb.ModelPredictions]:
    """Yield the predictions of `model` on `records`, in messages tagged with its `number`."""
    from mefa._io.decoding import take_rows

    batch_size = get_answers_per_message(class_count)
    for rows in (slice(start, start + batch_size) for start in range(0, len(ids), batch_size)):
        for batch in model.answer_queries(ids[rows], take_rows(records, rows)):
            yield from (pb.ModelPredictions(number=number, predictions=part) for part in batch)


def _download_features(dataset: Dataset) -> Records:
    import pandas as pd

    from mefa._adapters.record_formats import to_records

    release = dataset.release()
    if not isinstance(release, pd.DataFrame):
        return to_records(release[0])
    return release.loc[:, release.columns.map(str).isin(dataset.columns)]


def _wrap_train_function(train: Callable[..., TrainedModel], model: SuspectSource) -> TrainFunction:
    """Wrap `train` as a function of (x, y, epsilon) that must return a model other than `model`.

    `train` may take (x, y), or also an ε as in `Client.evaluate_privacy`.

    Raises:
        InvalidInputError: `train` is a method of `model`. The wrapper raises it too, if `train`
            returns `model`.
    """
    argument_count = 3
    with suppress(TypeError, ValueError):
        inspect.signature(train, annotation_format=Format.STRING).bind(None, None)
        argument_count = 2
    if _get_bound_object(train) is _get_bound_object(model):
        raise InvalidInputError(
            f"`train` would refit the model under evaluation. {_NEW_MODEL_HINT}"
        )

    def train_new_model(*arguments: Any) -> SuspectSource:
        trained: SuspectSource = call_user_function(train, *arguments[:argument_count])
        if _get_bound_object(trained) is _get_bound_object(model):
            raise InvalidInputError(
                "`train` returned the model under evaluation. If it has refitted that, load it "
                f"again. {_NEW_MODEL_HINT}"
            )
        return trained

    return train_new_model


def _get_bound_object(function: object) -> object:
    """Return the object to which `function` is bound, or `function` itself."""
    return getattr(function, "__self__", function)
