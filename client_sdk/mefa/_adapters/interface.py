"""Define the contract of a suspect: its accepted types, its identity and its errors."""

import os
import secrets
from collections.abc import Awaitable
from typing import Any, Protocol

from mefa.errors import SuspectError


class Suspect(Protocol):
    """A model under audit: any callable that answers a batch of records.

    `Endpoint`, `OnnxFile`, `TransformersModel` and `LanguageModel` are suspects, and so is a plain
    function. Wherever one is taken, so is a model with `predict_proba` or `predict`, a URL, and
    the path of an ONNX file or of a model's directory. With `AsyncClient`, the callable or the
    method may be asynchronous.
    """

    def __call__(self, records: Any, /) -> Any:
        """Answer a batch of queries.

        Args:
            records: A DataFrame or an array, in the form of the dataset's release. A language
                model gets a list of texts.

        Returns:
            One answer per record: class probabilities, a label or a number, or None for no answer.
        """


class Classifier(Protocol):
    """A model that returns class probabilities, as in scikit-learn."""

    def predict_proba(self, records: Any, /) -> Any:
        """Return the class probabilities of each record."""


class Predictor(Protocol):
    """A model that returns labels or numbers, as in scikit-learn."""

    def predict(self, records: Any, /) -> Any:
        """Return a label or a number for each record."""


type SuspectSource = Suspect | Classifier | Predictor | str | os.PathLike[str]
# This is what a training function returns. Only `AsyncClient` accepts the awaitable.
type TrainedModel = SuspectSource | Awaitable[SuspectSource]


class RejectedError(SuspectError):
    """The model rejects these records as they are, so a retry would not help."""


class TooLargeError(RejectedError):
    """The request is too large, so a smaller batch may succeed."""


class TransientError(Exception):
    """A retry may succeed, after `retry_after` seconds if the endpoint specified a delay."""

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class ModelFaultError(TransientError):
    """The model raised an error, because of either an outage or one of the records."""


class OutageError(SuspectError):
    """The retries are exhausted on a failure that the request did not cause."""


def generate_identity_token() -> str:
    """Return a random identity, for a suspect whose state cannot be compared with another's."""
    return secrets.token_hex(16)
