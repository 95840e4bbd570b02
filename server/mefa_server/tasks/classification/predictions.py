"""Validates a classifier's predictions, and converts every form to a vector over the classes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mefa._common.conventions import fold_name
from mefa.v1.authentication_pb2 import AnswerForm
from mefa.v1.predictions_pb2 import Predictions, SuspectClass, TopK
from mefa_server import limits
from mefa_server.data.table import NO_LABEL, decode_dictionary, format_class_name, format_values
from mefa_server.errors import InvalidInputError, require_valid_input
from mefa_server.stats.arrays import Floats, Ints
from mefa_server.tasks.base import check_count, decode_numbers
from mefa_server.tasks.classification.inputs import fill_missing_probabilities
from mefa_server.tasks.scoring import MISSING_CLASS

REGRESSOR_HINT = 'For a regressor, build the fingerprint with task="regression".'

_MAX_SUSPECT_CLASSES = 25 * limits.MAX_CLASSES  # As many as the largest image classifiers have.

_RANGE_TOLERANCE = 1e-5  # ONNX forests can return -1e-7.

_SUM_TOLERANCE = 0.02


class ClassNames:
    """Looks up a class by its name, or by another spelling of the same number or boolean."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exact = {name: index for index, name in enumerate(names)}
        normalised = [_normalise_name(name) for name in names]
        counts = Counter(normalised)
        self._normalised = {key: index for index, key in enumerate(normalised) if counts[key] == 1}

    def get_indices(self, names: Sequence[str]) -> Ints:
        """Return the index of each of `names`, or raise InvalidInputError for an unknown one."""
        matches = {name: self._get_index(name) for name in set(names)}
        return np.array([matches[name] for name in names], np.int64)

    def encode_labels(self, column: pa.ChunkedArray) -> Ints:
        """Return the class index of each cell of `column`, or NO_LABEL."""
        values = pc.unique(column := decode_dictionary(column))
        matches = [
            None if v is None else self.find_index(format_class_name(v)) for v in values.to_pylist()
        ]
        indices = np.array([NO_LABEL if index is None else index for index in matches], np.int64)
        return indices.take(np.asarray(pc.index_in(column, values, skip_nulls=False)))

    def find_index(self, name: str) -> int | None:
        """Return the index of the class `name`, or None if there is no such class."""
        return (
            self._exact[name]
            if name in self._exact
            else self._normalised.get(_normalise_name(name))
        )

    def _get_index(self, name: str) -> int:
        if (index := self.find_index(name)) is not None:
            return index
        suggestions = ["Map its classes to these with `classes`, and one that you lack to []."]
        if isinstance(_normalise_name(name), float):
            suggestions.append(
                "For a score that rises or falls with a class, pass scale='monotone'."
            )
            if all(isinstance(_normalise_name(each), float) for each in self.names):
                suggestions.append(REGRESSOR_HINT)
        raise InvalidInputError(
            f"The suspect named the class {name[:80]!r}, but the classes are "
            f"{format_values(self.names)}. " + " ".join(reversed(suggestions))
        )


def _normalise_name(name: str) -> str | float:
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(fold_name(name), name))
    return fold_name(name)


class SuspectClasses:
    """The mapping from a suspect's classes to groups of the dataset's classes."""

    def __init__(
        self, suspect_classes: Sequence[SuspectClass], dataset_classes: ClassNames
    ) -> None:
        require_valid_input(
            len(suspect_classes) <= _MAX_SUSPECT_CLASSES,
            f"A suspect has at most {_MAX_SUSPECT_CLASSES:,} classes.",
        )
        self.names = ClassNames([each.name for each in suspect_classes])
        covered = [_get_covered_classes(each, dataset_classes) for each in suspect_classes]
        self.groups = np.full(len(dataset_classes.names), MISSING_CLASS)
        for group in dict.fromkeys(filter(None, covered)):
            for index in (index for index in group if self.groups[index] != MISSING_CLASS):
                raise InvalidInputError(
                    f"`classes` puts {dataset_classes.names[index]!r} in two groups that "
                    "differ. Groups must be the same, or share no class."
                )
            self.groups[list(group)] = group[0]
        self._first_classes = np.array([group[0] if group else MISSING_CLASS for group in covered])
        pairs = zip(suspect_classes, covered, strict=True)
        self._unmapped_names = [each.name for each, group in pairs if not (group or each.other)]
        self._missing_names = [
            dataset_classes.names[index] for index in np.flatnonzero(self.groups == MISSING_CLASS)
        ]

    def get_answer_form(self) -> AnswerForm:
        """Return the mapping as an answer form, or raise InvalidInputError if it is unusable."""
        if (
            self._unmapped_names and self._missing_names
        ):  # This is what a misspelt class name causes.
            raise InvalidInputError(
                f"The suspect's class {self._unmapped_names[0][:80]!r} is none of the dataset's, "
                f"and it has none for {format_values(self._missing_names)}. Give `classes` as a "
                "map from each of its classes to a list of yours, which is empty for one that you "
                "lack."
            )
        require_valid_input(
            len(set(self.groups.tolist()) - {MISSING_CLASS})
            + (MISSING_CLASS in self._first_classes)
            > 1,
            "By `classes`, the suspect has only one class, so its answers carry no information.",
        )
        is_identity = np.array_equal(self.groups, np.arange(len(self.groups)))
        groups = None if is_identity else self.groups.tolist()
        return AnswerForm(groups=groups, other_classes=MISSING_CLASS in self._first_classes)

    def map_to_dataset_classes(self, vectors: Floats) -> Floats:
        """Map `vectors` to the dataset's classes, with each group's total in its first class."""
        # The last row collects the classes that the dataset lacks.
        mapped = np.zeros((len(self.groups) + 1, len(vectors)))
        for first, column in zip(self._first_classes, vectors.T, strict=True):
            mapped[first] += column
        return mapped[:-1].T


def _get_covered_classes(
    suspect_class: SuspectClass, dataset_classes: ClassNames
) -> tuple[int, ...]:
    """Return the indices of the dataset's classes that `suspect_class` covers."""
    if suspect_class.other:
        return ()
    if not suspect_class.classes:
        return () if (index := dataset_classes.find_index(suspect_class.name)) is None else (index,)
    for name in (
        name for name in suspect_class.classes if dataset_classes.find_index(name) is None
    ):
        raise InvalidInputError(
            f"`classes` maps to {name[:80]!r}, but the dataset's classes are "
            f"{format_values(dataset_classes.names)}."
        )
    return tuple(sorted(set(dataset_classes.get_indices(suspect_class.classes).tolist())))


def decode_class_vectors(ids: Ints, predictions: Predictions, classes: ClassNames) -> Floats:
    """Validate `predictions` in any form, and return probabilities as [query, class]."""
    width = len(classes.names)
    if predictions.HasField("vectors"):
        return _decode_full_vectors(ids, np.array(predictions.vectors.probabilities), width)
    if predictions.HasField("top_k"):
        return _decode_top_k(ids, predictions.top_k, classes)
    if predictions.HasField("numbers"):
        return _decode_binary_probabilities(ids, decode_numbers(ids, predictions), width)
    check_count(len(predictions.labels.classes), len(ids), "labels")
    vectors = np.zeros((len(ids), width), np.float32)
    vectors[np.arange(len(ids)), classes.get_indices(predictions.labels.classes)] = 1
    return vectors


def _decode_binary_probabilities(ids: Ints, values: Floats, width: int) -> Floats:
    is_invalid = (values < -_RANGE_TOLERANCE) | (values > 1 + _RANGE_TOLERANCE) | (width != 2)
    for row in np.flatnonzero(is_invalid)[:1]:
        raise InvalidInputError(
            f"The answer to query {ids[row]} is {values[row]:g}, which is neither a class nor the "
            "probability of one of two. For any score that rises or falls with a class, pass "
            f"scale='monotone'. {REGRESSOR_HINT}"
        )
    return np.column_stack([1 - values, values]).clip(0, 1)


def _decode_full_vectors(ids: Ints, values: Floats, width: int) -> Floats:
    if len(values) != len(ids) * width:
        raise InvalidInputError(
            f"Got {len(values) / max(len(ids), 1):g} probabilities per query, but the dataset has "
            f"{width} classes. Send one per class in the order of `dataset.classes` or, if the "
            "suspect has more, fewer or merged ones, say what its columns are with `classes`."
        )
    _check_range(ids, values, np.full(len(ids), width))
    vectors = values.reshape(len(ids), width).clip(0, 1)
    _check_sums(ids, vectors, vectors @ np.ones(width) - 1)
    return vectors


def _decode_top_k(ids: Ints, top: TopK, classes: ClassNames) -> Floats:
    counts, values = np.array(top.counts, np.int64), np.array(top.probabilities)
    check_count(len(counts), len(ids), "counts")
    check_count(len(top.classes), int(counts.sum()), "classes")
    check_count(len(values), int(counts.sum()), "probabilities")
    _check_range(ids, values, counts)
    vectors = np.full((len(ids), len(classes.names)), np.nan)
    vectors[np.arange(len(ids)).repeat(counts), classes.get_indices(top.classes)] = values.clip(
        0, 1
    )
    unknown = np.isnan(vectors)
    if len(duplicated := np.flatnonzero((~unknown).sum(axis=1) != counts)):
        raise InvalidInputError(f"The answer to query {ids[duplicated[0]]} names one class twice.")
    known, unknown_counts = np.nan_to_num(vectors), unknown.sum(axis=1)
    excess = known.sum(axis=1) - 1
    _check_sums(ids, known, np.where(unknown_counts, np.maximum(excess, 0), excess))
    return np.where(counts[:, None], fill_missing_probabilities(vectors), np.nan)


def _check_range(ids: Ints, values: Floats, counts: Ints) -> None:
    is_valid = (values >= -_RANGE_TOLERANCE) & (values <= 1 + _RANGE_TOLERANCE)
    if is_valid.all():
        return
    first_invalid = is_valid.argmin()
    row = np.searchsorted(counts.cumsum(), first_invalid, side="right")
    value = values[first_invalid]
    answer = values[counts[:row].sum() :][: counts[row]]
    if not np.isfinite(answer).all():
        suggestion = "Fix the suspect's output, or send no answer for this query."
    elif answer.min() >= 0 and abs(answer.sum() - 100) < 2:
        suggestion = "These look like percentages: pass scale='percent', or divide them by 100."
    else:
        suggestion = "These look like logits or scores: pass scale='logit', or apply a softmax."
    raise InvalidInputError(
        f"The answer to query {ids[row]} holds {value:g}, which is not a probability. {suggestion}"
    )


def _check_sums(ids: Ints, vectors: Floats, excess: Floats) -> None:
    for row in np.flatnonzero(np.abs(excess) > _SUM_TOLERANCE):
        # Rounding each value to a step can move the sum by half a step per class.
        steps = [step for step in (0.1, 0.01, 0.001, 0.0001) if _is_on_grid(vectors[row], step)]
        if abs(excess[row]) > _SUM_TOLERANCE + max(steps, default=0) * vectors.shape[1] / 2:
            raise InvalidInputError(
                f"The probabilities for query {ids[row]} add up to {1 + excess[row]:.3g}, not 1. "
                "For logits pass scale='logit'; for scores that need normalising, scale='score'."
            )


def _is_on_grid(values: Floats, step: float) -> bool:
    return bool(np.abs(values / step - np.rint(values / step)).max() < 1e-3)
