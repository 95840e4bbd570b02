"""Wrap a callable, model, pipeline, URL, file or directory in one adapter interface.

Concurrent queries do not use `concurrent.futures`, because an interrupt within it can leave a
future's lock held and its worker blocked.
"""

import _thread
import contextvars
import hashlib
import os
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from mefa._adapters.answers import AnswerReader
from mefa._adapters.class_map import SuspectClasses
from mefa._adapters.interface import SuspectSource, generate_identity_token
from mefa._adapters.language_messages import LanguageReader
from mefa._adapters.local.language_model import LanguageModel
from mefa._adapters.local.transformers_model import TransformersModel, is_pipeline
from mefa._adapters.options import ClassMap, Scale, is_url
from mefa._adapters.record_formats import (
    format_input_hint,
    get_input_converter,
    has_answer_per_column,
    has_photos,
)
from mefa._adapters.user_functions import call_user_function, check_async_support
from mefa._io.decoding import Records, take_rows
from mefa._transport.background_call import release_warnings_lock
from mefa.errors import InvalidInputError, MefaError, SuspectError
from mefa.v1.predictions_pb2 import Predictions

# This bounds a model's memory use and the answers that one failure loses.
_DEFAULT_BATCH_SIZE = 1_000
_DEFAULT_PHOTO_BATCH_SIZE = 32  # A camera photo takes 40 MB as an array.
_DEFAULT_TEXT_BATCH_SIZE = 64  # Language models are slow, so small batches show progress.
# Each guess at a secret in an endpoint's settings costs a few milliseconds.
_PBKDF2_ROUNDS = 10_000


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Apply `function` to `items` on up to `thread_count` threads, and yield in completion order.

    After a failure no further item is started. The results of items that have started are still
    yielded, and then the first failure is raised. Each thread has a copy of the caller's context,
    and so its cancellation token.
    """
    pending, failures = deque(items), list[BaseException]()
    results: queue.SimpleQueue[tuple[Result] | None] = queue.SimpleQueue()

    def run_worker() -> None:
        with suppress(IndexError):  # `popleft` raises it when no item is left.
            while True:
                item = pending.popleft()
                try:
                    results.put((function(item),))
                except BaseException as error:
                    pending.clear()
                    failures.append(error)
        results.put(None)

    release_warnings_lock()
    try:
        workers = [
            _thread.start_new_thread(contextvars.copy_context().run, (run_worker,))
            for _ in list(pending)[:thread_count]
        ]
        for _ in workers:
            yield from (result for (result,) in iter(results.get, None))
    finally:
        pending.clear()
    if failures:
        raise failures[0]


@dataclass(frozen=True)
class SuspectAdapter:
    """A model under audit, with the settings for querying it and reading its answers."""

    name: str
    predict: Callable[[Records], Any]
    convert_input: Callable[[Records], Any]  # This builds the argument of `predict`.
    reader: AnswerReader | LanguageReader
    batch_size: int
    photo_batch_size: int
    concurrency: int
    # This is None unless settings and files determine the answers. It may contain secrets.
    identity: str | None = field(repr=False)

    def compute_key(self, fingerprint_id: str) -> str:
        """Return the `suspect_key` by which an audit recognizes this suspect when it is resumed.

        The key is a hash of `identity` and the reader's settings, salted with `fingerprint_id`.
        A suspect without an identity, such as a callable, can change at any time. It gets a new
        random key from each call, so the server always confirms it by repeating queries.
        """
        if self.identity is None:
            return generate_identity_token()
        text = repr([self.identity, *self.reader.settings]).encode()
        return hashlib.pbkdf2_hmac("sha256", text, fingerprint_id.encode(), _PBKDF2_ROUNDS).hex()

    def answer_queries(self, ids: Sequence[int], records: Records) -> Iterator[list[Predictions]]:
        """Query the suspect in batches, and yield each batch's predictions as it completes.

        The predictions of all successful batches are yielded before any error is raised.

        Args:
            ids: The query ids.
            records: One record per id.

        Raises:
            SuspectError: The suspect raised an exception.
            InvalidInputError: Its answers cannot be read.
        """
        ids, size = list(ids), self.photo_batch_size if has_photos(records) else self.batch_size
        batches = [slice(start, start + size) for start in range(0, len(ids), size)]

        def query_batch(rows: slice) -> list[Predictions]:
            model_input = self.convert_input(
                records if len(batches) == 1 else take_rows(records, rows)
            )
            try:
                answers = call_user_function(self.predict, model_input)
            except MefaError:
                raise
            except Exception as error:
                raise SuspectError(
                    f"The suspect raised {type(error).__name__}: {error} "
                    f"({format_input_hint(model_input)})"
                ) from error
            try:
                return self.reader.read(ids[rows], answers)
            except InvalidInputError as error:
                if has_answer_per_column(model_input, answers):
                    error.args = (f"{error} ({format_input_hint(model_input)})",)
                raise

        if self.concurrency == 1:
            yield from map(query_batch, batches)
        else:
            yield from map_concurrently(query_batch, batches, self.concurrency)


def build_suspect(
    source: SuspectSource,
    classes: Sequence[Any],
    *,
    class_map: ClassMap | None = None,
    scale: Scale = "probability",
    batch_size: int | None = None,
) -> SuspectAdapter:
    """Wrap a classifier or a regressor in a `SuspectAdapter`.

    Args:
        source: A callable, a model, a pipeline, an `Endpoint`, a URL, an ONNX file or a model
            directory.
        classes: The dataset's classes, which are empty for regression.
        class_map: How the suspect's classes map to the dataset's.
        scale: The scale of the suspect's answers.
        batch_size: The maximum number of queries per call. By default, an endpoint's own batch size
            or a default for the type of record.

    Raises:
        InvalidInputError: `source` is not a supported suspect, or an option is invalid.
    """
    if isinstance(source, LanguageModel):
        raise InvalidInputError("A LanguageModel needs a fingerprint with task='language'.")
    source = _wrap_source(source)
    predict: Any = getattr(source, "predict_proba", None) if classes else None
    predict = predict or (source if callable(source) else getattr(source, "predict", None))
    if predict is None:
        raise InvalidInputError(
            "A suspect must be a callable, a pipeline, an Endpoint, a URL, an ONNX file or a "
            f"model directory, got {type(source).__name__}."
        )
    check_async_support(predict)
    model = getattr(predict, "__self__", predict)
    suspect_classes = SuspectClasses(classes, class_map, getattr(model, "classes_", None))
    reader = AnswerReader(suspect_classes, scale)
    convert_input = get_input_converter(model)
    if hasattr(source, "create_task_predictor"):
        output_kind = "number" if reader.expects_numbers else "probabilities"
        predict = source.create_task_predictor(
            output_kind,
            [suspect_class.name for suspect_class in suspect_classes.get_named_classes()]
            or list(map(str, classes)),
        )
        if predict is not source:  # The SDK's suspect classes take photos as files.
            convert_input = _pass_through
    size = _resolve_batch_size(source, batch_size)
    name = getattr(source, "suspect_name", getattr(model, "__name__", type(model).__name__))
    return SuspectAdapter(
        name=name,
        predict=predict,
        convert_input=convert_input,
        reader=reader,
        batch_size=size or _DEFAULT_BATCH_SIZE,
        photo_batch_size=size or _DEFAULT_PHOTO_BATCH_SIZE,
        concurrency=getattr(source, "max_concurrent_requests", 1),
        identity=_get_identity(source),
    )


def build_language_suspect(source: SuspectSource, batch_size: int | None = None) -> SuspectAdapter:
    """Wrap a language model in a `SuspectAdapter`.

    Args:
        source: A URL, an `Endpoint`, a `LanguageModel`, a model directory, or an object that
            `LanguageModel` accepts.
        batch_size: The maximum number of queries per call.

    Raises:
        InvalidInputError: `source` is not a language model, or `batch_size` is invalid.
    """
    from mefa._adapters.http.endpoint import Endpoint

    check_async_support(source)
    source = Endpoint(source) if is_url(source) else source
    if isinstance(source, str | os.PathLike) and not Path(source).expanduser().is_dir():
        raise InvalidInputError(
            f"The directory {source} does not exist. For a model on the hub, pass "
            "mefa.LanguageModel(name), or hf:NAME on the command line."
        )
    if not isinstance(source, Endpoint | LanguageModel):
        if hasattr(source, "create_task_predictor"):
            raise InvalidInputError(
                f"{source!r} is not a language model. Pass a mefa.LanguageModel."
            )
        source = LanguageModel(source)
    size = _resolve_batch_size(source, batch_size) or _DEFAULT_TEXT_BATCH_SIZE
    return SuspectAdapter(
        name=source.suspect_name,
        predict=source.create_task_predictor("language", [])
        if isinstance(source, Endpoint)
        else source,
        convert_input=_pass_through,
        reader=LanguageReader(),
        batch_size=size,
        photo_batch_size=size,
        concurrency=getattr(source, "max_concurrent_requests", 1),
        identity=_get_identity(source),
    )


def _resolve_batch_size(source: SuspectSource, requested: int | None) -> int | None:
    size = getattr(source, "queries_per_request", None) if requested is None else requested
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise InvalidInputError(f"`batch_size` must be a positive integer, got {size!r}.")
    return None if size is None else int(size)


def _wrap_source(source: SuspectSource) -> SuspectSource:
    """Wrap a URL, a path or a pipeline in its SDK class. Return any other value unchanged."""
    if is_url(source):
        from mefa._adapters.http.endpoint import Endpoint

        return Endpoint(source)
    if isinstance(source, str | os.PathLike):
        if Path(source).expanduser().is_dir():
            return TransformersModel(source)
        from mefa._adapters.local.onnx_file import OnnxFile

        return OnnxFile(source)
    return TransformersModel(source) if is_pipeline(source) else source


def _pass_through(records: Records) -> Records:
    return records


def _get_identity(source: SuspectSource) -> str | None:
    """Return the identity of an instance of an SDK suspect class, or None for other objects.

    A user's subclass has none, since its own code and state may change its answers.
    """
    is_sdk_class = type(source).__module__.startswith(f"{__package__}.")
    return getattr(source, "_identity", None) if is_sdk_class else None
