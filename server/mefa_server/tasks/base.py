"""The `Task` interface, which holds everything that differs between kinds of prediction."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa.v1.authentication_pb2 import AnswerForm, Audit
from mefa.v1.datasets_pb2 import Schema
from mefa.v1.fingerprints_pb2 import Encoder, Mask
from mefa.v1.predictions_pb2 import Predictions
from mefa_server import limits
from mefa_server.errors import InvalidInputError, RequestLimitError, require_valid_input
from mefa_server.formats.commitment import have_same_cells
from mefa_server.formats.fingerprints import FingerprintArrays
from mefa_server.jobs.execution import JobContext
from mefa_server.models.families import LazyTrainer
from mefa_server.models.inference import OnnxModel
from mefa_server.models.pool import Pool
from mefa_server.models.rival_classes import RivalClasses
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.stats.arrays import MAX_POOL_SIZE, Bools, Floats, Ints, Labels
from mefa_server.stats.looks import Answers, SequentialTest
from mefa_server.stats.query_order import Strata
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.tasks.label_space import LabelSpace
from mefa_server.tasks.scoring import MISSING_CLASS, InputBuilder, Scorer, TrainedScorer

if TYPE_CHECKING:  # It loads training libraries.
    from mefa_server.tasks.references import References


_MAX_FLOAT32 = float(np.finfo(np.float32).max)

QueryLookup = Callable[[Ints], pa.Table]  # Maps query ids to the queries that were sent.

# Floating-point noise can move an answer that is rounded to three decimals by one step.
_REPEAT_TOLERANCE = 1.1e-3
# In bfloat16, other batching can move a logit by two steps, which are 1/16 each from 8 to 16.
_MAX_LOGIT_NOISE = 1 / 8
_BFLOAT16_ROUNDING_ERROR = 2**-8  # This is relative to the value.
_MAX_NUMBER_NOISE = 1 / 16  # This is relative to the standard deviation of the answers.
# Noise rarely reaches its bound, whereas another model moves most of the answers.
_MAX_MEAN_NOISE_FRACTION = 1 / 4


class DecodedPredictions(NamedTuple):
    """Validated predictions, in the form in which they are stored."""

    ids: Ints
    vectors: Floats  # A float32 row for each id, which is all NaN for a refusal.
    form: AnswerForm | None  # None for refusals, which are compatible with any form.


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """What a task learns from a pool without using its roles. Arrays are indexed by pool record."""

    exposure: Floats  # Higher for a record whose answer changes more when it is trained on.
    probes: Ints  # The pool indices of the probes, in query order.
    is_queryable: Bools
    strata: Strata | None = None  # For mixing easy records into the query order.
    has_near_duplicates: bool = False
    # The following three are stored in the `FingerprintArrays` fields of the same names.
    statistics: Statistics | None = None
    rivals: RivalClasses | None = None
    word_digests: Ints | None = None
    downloads: Sequence[str] = ()  # The names of the saved files that the owner may download.
    encoders: Sequence[Encoder] = ()
    notes: Sequence[str] = ()
    # The references and their training data, if suspects can be simulated for a forecast.
    simulation: tuple[References, Pool] | None = None


class Task(ABC):
    """A kind of prediction, for the label and columns of one schema.

    Attributes:
        schema: The label, classes and feature columns.
        width: The length of a stored answer.
        no_label: The label of a record that has none.
        max_pool_size: The maximum number of records in a fingerprint's pool.
        families: The reference model families, by name.
        training_module: The module whose `train_references` function implements that method. It
            loads training libraries, so only a job process imports it.
    """

    no_label: Any = -1
    max_pool_size = MAX_POOL_SIZE
    families: Mapping[str, LazyTrainer] = MappingProxyType({})
    training_module: str

    def __init__(self, schema: Schema) -> None:
        self.schema, self.width = schema, len(schema.classes) or 1

    def check_size(self, batches: Sequence[Predictions]) -> None:
        """Raise RequestLimitError if the `batches` of one message exceed a size limit."""
        if len(batches) > limits.MAX_ANSWER_BATCHES:
            raise RequestLimitError(
                f"A message holds at most {limits.MAX_ANSWER_BATCHES:,} batches."
            )
        counts = [(len(batch.query_ids), len(batch.suspect_classes)) for batch in batches]
        values = sum(answers * max(self.width, classes) for answers, classes in counts)
        if (
            sum(answers for answers, _ in counts) > limits.MAX_ANSWERS
            or values > limits.MAX_ANSWER_VALUES
        ):
            raise RequestLimitError(
                f"A message holds at most {limits.MAX_ANSWERS:,} answers and "
                f"{limits.MAX_ANSWER_VALUES:,} answers × classes, repeats included. Send them in "
                "several messages."
            )

    def decode_predictions(
        self, predictions: Predictions, get_queries: QueryLookup | None = None
    ) -> DecodedPredictions:
        """Validate `predictions` in any form, and convert them to the stored form.

        Args:
            predictions: One batch of a suspect's predictions.
            get_queries: Returns the queries that were sent. Only the language task needs it.

        Raises:
            InvalidInputError: The predictions are malformed, or do not suit the task.
        """
        self.check_size([predictions])
        ids = np.array(predictions.query_ids, np.int64)
        match predictions.WhichOneof("form"):
            case None:
                raise InvalidInputError(
                    "Predictions need vectors, top_k, labels, numbers, token_scores, continuations "
                    "or no_answer."
                )
            case "no_answer":
                return DecodedPredictions(
                    ids, np.full((len(ids), self.width), np.nan, np.float32), None
                )
        vectors, form = self._decode_vectors(ids, predictions, get_queries)
        vectors = vectors.astype(np.float32, copy=False)
        vectors += 0  # Answers are compared as bytes, so convert -0 to 0.
        return DecodedPredictions(ids, vectors, form)

    @abstractmethod
    def _decode_vectors(
        self, ids: Ints, predictions: Predictions, get_queries: QueryLookup | None
    ) -> tuple[Floats, AnswerForm]:
        """Return the vectors and the answer form of `predictions`, which are not refusals."""
        ...

    @abstractmethod
    def are_consistent(self, repeated: Floats, ids: Ints, stored: Floats, form: AnswerForm) -> bool:
        """Return whether the suspect that gave the `stored` answers also gave `repeated`.

        `repeated` has a row for each of `ids`, and `stored` is indexed by query id.
        """

    def extract_labels(self, values: Mapping[str, pa.ChunkedArray], is_present: Bools) -> Labels:
        """Return each record's label from the columns in `values`, or `no_label`.

        `is_present` is false for a record that does not have a label cell yet.
        """
        return np.zeros(len(is_present), np.int64)

    def get_labelled_mask(self, labels: Labels) -> Bools:
        return np.asarray(labels != self.no_label)

    def train_references(
        self, context: JobContext, pool: FingerprintPool, families: Sequence[str]
    ) -> TrainingResult:
        """Train reference models on `pool`, and save the files that `create_scorer` reads.

        Args:
            context: The running job.
            pool: The fingerprint's pool.
            families: The requested families, or none for all that suit the data.

        Raises:
            PreconditionError: The pool is unsuitable, or its supplied controls are refused.
        """
        module = importlib.import_module(self.training_module)
        result: TrainingResult = module.train_references(self, context, pool, families)
        return result

    @property
    @abstractmethod
    def query_columns(self) -> list[str]:
        """The names of the columns that a query has."""
        ...

    @abstractmethod
    def verify_queries(
        self, queries: pa.Table, committed: Mapping[str, pa.ChunkedArray], masks: Sequence[Mask]
    ) -> bool:
        """Return whether `queries` were built from the `committed` records, given `masks`."""

    @abstractmethod
    def create_scorer(
        self,
        arrays: FingerprintArrays,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        read: Callable[[str], bytes],
    ) -> Scorer:
        """Create a fingerprint's scorer. `read` returns one of its files by name."""

    @abstractmethod
    def create_answers(self, vectors: Floats, audit: Audit, test: SequentialTest[Any]) -> Answers:
        """Wrap the stored `vectors` of `audit` as the answers that `test` evaluates."""


def check_count(actual: int, expected: int, noun: str) -> None:
    """Raise InvalidInputError unless `actual` equals `expected`. `noun` names the items."""
    if actual != expected:
        raise InvalidInputError(f"Got {actual:,} {noun} where the queries need {expected:,}.")


def decode_numbers(ids: Ints, predictions: Predictions) -> Floats:
    """Return one number for each of `ids`, or raise InvalidInputError if any is invalid."""
    values = np.array(predictions.numbers.values)
    check_count(len(values), len(ids), "numbers")
    for row in np.flatnonzero(~(np.abs(values) <= _MAX_FLOAT32))[:1]:
        raise InvalidInputError(
            f"The answer to query {ids[row]} is {values[row]:g}. Fix the suspect's output, or "
            "send no answer for this query."
        )
    return values


class LabelledTask(Task):
    """A task with a label, whose queries are whole records and whose references are estimators.

    Attributes:
        forms: The values of `labels_only` that its answers can have. Each has an authentication
            model.
    """

    training_module = "mefa_server.tasks.job"
    forms: tuple[bool, ...]

    @abstractmethod
    def compute_signals(self, predictions: Floats, labels: Labels) -> Floats:
        """Return what `predictions` say about the true `labels`, as [signal, record]."""

    @abstractmethod
    def compute_answer_quality(self, signals: Floats) -> Floats:
        """Reduce `signals` [model, signal, record] to a value that is higher for better answers."""

    @abstractmethod
    def compute_exposure(self, statistics: Statistics) -> Floats:
        """Return a score per record that is higher if training on it changes its answer more."""

    @abstractmethod
    def choose_probes(self, statistics: Statistics, labels: Labels) -> Ints:
        """Return the indices of records that any working model predicts well, in query order."""

    @abstractmethod
    def build_strata(self, statistics: Statistics, labels: Labels) -> Strata:
        """Group the records by prediction, and choose the easy ones for the query order."""

    @abstractmethod
    def build_answers(self, predictions: Floats, labels_only: bool) -> Answers:
        """Convert a model's `predictions` [query, output] to answers in one of `forms`."""

    @abstractmethod
    def create_input_builder(
        self, statistics: Statistics, labels: Labels, labels_only: bool
    ) -> InputBuilder:
        """Return the authentication model's input builder for the records of `statistics`."""

    @abstractmethod
    def create_trained_scorer(
        self,
        statistics: Statistics,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        rivals: RivalClasses | None,
    ) -> TrainedScorer:
        """Return a scorer for the pool that `statistics` and `labels` describe.

        `authenticators` has a model for each of `forms`. `rivals` is None unless the label has more
        than two classes.
        """

    @abstractmethod
    def create_label_space(self, labels: Labels) -> LabelSpace:
        """Return the measures for evaluating models of a dataset that has `labels`."""

    @abstractmethod
    def encode_labels(self, column: pa.ChunkedArray) -> Labels:
        """Return the label of each cell of `column`, or `no_label`."""

    @abstractmethod
    def _create_placeholder_labels(self, labels: Labels) -> Labels:
        """Return a placeholder for each of `labels`, independently of the records' roles."""

    @abstractmethod
    def _decode_outputs(self, ids: Ints, predictions: Predictions) -> tuple[Floats, AnswerForm]:
        """Return the vectors and the answer form of a classifier's or regressor's predictions."""
        ...

    @abstractmethod
    def wrap_vectors(
        self, vectors: Floats, form: AnswerForm, labels: Labels, probes: Ints, probe_records: Ints
    ) -> Answers:
        """Wrap decoded `vectors` as answers in `form`.

        Args:
            vectors: The decoded answers, indexed by query id.
            form: The form in which the suspect answered.
            labels: The true labels, indexed by query id.
            probes: The query ids of the probes.
            probe_records: The pool indices of those probes.
        """

    def require_native_form(self, form: AnswerForm) -> None:
        """Raise InvalidInputError unless `form` uses the dataset's classes or its label's units.

        This applies to an owner's own model, which may lack a rare class that its records lacked.
        """
        is_regrouped = any(
            group not in (index, MISSING_CLASS) for index, group in enumerate(form.groups)
        )
        require_valid_input(
            not (form.monotone or form.other_classes or is_regrouped),
            "Your model must answer with just the dataset's classes, or its label's units.",
        )

    def decode_native_predictions(self, predictions: Predictions) -> DecodedPredictions:
        """Decode the `predictions` of an owner's own model, and check their form."""
        decoded = self.decode_predictions(predictions)
        self.require_native_form(decoded.form or AnswerForm())
        return decoded

    def _decode_vectors(
        self, ids: Ints, predictions: Predictions, get_queries: QueryLookup | None
    ) -> tuple[Floats, AnswerForm]:
        require_valid_input(
            predictions.WhichOneof("form") not in ("token_scores", "continuations"),
            "These are a language model's answers. Fingerprint with task='language'.",
        )
        return self._decode_outputs(ids, predictions)

    def extract_labels(self, values: Mapping[str, pa.ChunkedArray], is_present: Bools) -> Labels:
        """Return each record's label, or a placeholder where `is_present` is false.

        A record that was deleted before the label was added must keep its position in the pool.
        """
        labels = self.encode_labels(values[self.schema.label.name])
        return np.where(is_present, labels, self._create_placeholder_labels(labels))

    def are_consistent(self, repeated: Floats, ids: Ints, stored: Floats, form: AnswerForm) -> bool:
        expected, tolerance = stored[ids], _REPEAT_TOLERANCE
        if form.monotone or self.width == 1:  # The answers are numbers in arbitrary units.
            answered = stored[~np.isnan(stored[:, 0]), 0]
            deviation = float(answered.std(dtype=np.float64)) if len(answered) else 0.0
            tolerance *= deviation
            max_noise = np.full(expected.shape, _MAX_NUMBER_NOISE * deviation)
        else:  # A change of a logit moves a probability p in proportion to p(1 - p).
            max_noise = expected * ((1 - expected) * _MAX_LOGIT_NOISE + _BFLOAT16_ROUNDING_ERROR)
        has_moved = ~np.isclose(repeated, expected, rtol=0, atol=tolerance, equal_nan=True)
        # The excess is NaN, which fails both comparisons, if only one of the answers is missing.
        excess = np.abs(repeated[has_moved] - expected[has_moved]) - tolerance
        max_total_excess = _MAX_MEAN_NOISE_FRACTION * np.nansum(max_noise[~np.isnan(expected)])
        return not has_moved.any() or bool(
            (excess <= max_noise[has_moved]).all() and excess.sum() <= max_total_excess
        )

    @property
    def query_columns(self) -> list[str]:
        return [column.name for column in self.schema.features]

    def verify_queries(
        self, queries: pa.Table, committed: Mapping[str, pa.ChunkedArray], masks: Sequence[Mask]
    ) -> bool:
        """Return whether `queries` equal the `committed` records, except in masked cells."""
        replacements = {mask.column: mask.stand_in for mask in masks}
        for name, sent in zip(queries.column_names, queries.columns, strict=True):
            expected = committed[name].cast(sent.type)
            if name in replacements:
                is_shown = pc.not_equal(sent.cast(pa.string()), replacements[name]).fill_null(True)
                sent, expected = sent.filter(is_shown), expected.filter(is_shown)
            if not have_same_cells(expected, sent):
                return False
        return True

    def create_scorer(
        self,
        arrays: FingerprintArrays,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        read: Callable[[str], bytes],
    ) -> Scorer:
        assert arrays.statistics
        return self.create_trained_scorer(arrays.statistics, labels, authenticators, arrays.rivals)
