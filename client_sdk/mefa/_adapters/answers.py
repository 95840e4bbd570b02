"""Normalize a suspect's answers, and convert them to `Predictions` messages.

The answers may have any supported library type or server format. The server validates the values.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from mefa._adapters.class_map import ClassIndex, SuspectClasses
from mefa._adapters.options import SCALES, Scale
from mefa.errors import InvalidInputError
from mefa.v1 import predictions_pb2 as pb

# Triton's classification output has the format value:index[:label].
_TRITON_CLASS_PATTERN = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?):(\d+)(?::(.*))?")
# These pairs of keys hold parallel lists of classes and their probabilities.
_PARALLEL_LIST_KEYS = (("classes", "scores"), ("labels", "scores"), ("displayNames", "confidences"))
# These keys hold a whole answer. The most informative ones come first.
_WRAPPER_KEYS = (
    *("probabilities", "probability", "logits", "scores", "score"),
    *("predictions", "prediction", "outputs", "output", "value", "label"),
)

# A batch of at least this size with NaN in every row indicates a model fault, not refusals.
_MIN_NAN_BATCH_SIZE = 20


def normalize_answers(answers: Any, class_names: set[str]) -> pd.DataFrame | np.ndarray | list[Any]:
    """Normalize a suspect's answers to one batch of queries.

    Args:
        answers: The value that the suspect returned.
        class_names: The known class names, which are never interpreted as wrapper keys.

    Returns:
        A DataFrame with one column per class, a numeric or Boolean array, or a list of rows as
            returned by `_normalize_row`.

    Raises:
        TypeError: `answers` does not hold one answer per query, as with a single string.
    """
    if isinstance(answers, Mapping):
        if (key := _find_wrapper_key(answers, class_names)) is not None:
            return normalize_answers(answers[key], class_names)
        if not all(np.ndim(_to_array_or_frame(column)) == 1 for column in answers.values()):
            raise TypeError("one dict for the whole batch")
        answers = pd.DataFrame(
            {name: _to_array_or_frame(column) for name, column in answers.items()}
        )
    answers = _to_array_or_frame(answers)
    if isinstance(answers, pd.DataFrame):
        if answers.shape[1] == 1:
            return normalize_answers(answers.iloc[:, 0], class_names)
        if isinstance(answers.columns, pd.RangeIndex):
            return normalize_answers(answers.to_numpy(), class_names)
        if _find_wrapper_key(dict.fromkeys(answers.columns), class_names) is None:
            return answers
        answers = answers.to_dict("records")
    if isinstance(answers, str):
        raise TypeError("one text for the whole batch")
    if isinstance(answers, np.ndarray) and answers.dtype.kind in "biuf":
        return answers
    return [_normalize_row(row, class_names) for row in answers]


def _to_array_or_frame(values: Any) -> Any:
    """Convert a tensor to a NumPy array and a table to a DataFrame; return others unchanged."""
    if isinstance(values, pd.DataFrame | list | tuple | str | int | float | Mapping | None):
        return values
    if hasattr(values, "detach"):  # This is a torch tensor. NumPy has no bfloat16.
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if hasattr(values, "columns") and hasattr(values, "__arrow_c_stream__"):
        return pa.table(values).to_pandas()
    if hasattr(values, "toarray"):  # This is a sparse matrix.
        return values.toarray()
    if hasattr(values, "__cuda_array_interface__") and hasattr(values, "get"):  # CuPy
        return values.get()
    if not hasattr(values, "__array__"):
        return values
    array = np.asarray(values)
    return array.astype(np.float64) if array.dtype.name.startswith(("bfloat", "float8")) else array


def _normalize_row(row: Any, class_names: set[str]) -> Any:
    """Return one answer as a vector, a number, a label, a {class: probability} dict or None."""
    if isinstance(row := _to_array_or_frame(row), np.ndarray):
        row = row.tolist()
    if isinstance(row, bytes):
        row = row.decode()
    if isinstance(row, str) and row.startswith(("{", "[")) and row not in class_names:
        row = _parse_json_or_label(row)
    if isinstance(row, Mapping):
        return _normalize_mapping(row, class_names)
    parts = list(row) if isinstance(row, list | tuple) else [row]
    if any(map(_is_missing, parts)) or not parts:
        return None
    if all(isinstance(part, Mapping) and {"label", "score"} <= set(part) for part in parts):
        return _discard_if_incomplete({part["label"]: part["score"] for part in parts})
    matches = [isinstance(part, str) and _TRITON_CLASS_PATTERN.fullmatch(part) for part in parts]
    if all(matches) and not class_names.intersection(parts):
        return {match[3] or ClassIndex(match[2]): float(match[1]) for match in matches if match}
    if len(parts) == 1:
        return row if parts[0] is row else _normalize_row(parts[0], class_names)
    return parts


def _normalize_mapping(row: Mapping[Any, Any], class_names: set[str]) -> Any:
    if {"label", "score"} <= set(row) and not {"label", "score"} <= class_names:
        return _normalize_row([row], class_names)
    for names, scores in _PARALLEL_LIST_KEYS:
        if {names, scores} <= set(row):
            return _discard_if_incomplete(dict(zip(row[names], row[scores], strict=True)))
    if (key := _find_wrapper_key(row, class_names)) is not None:
        return _normalize_row(row[key], class_names)
    return _discard_if_incomplete(row)


def _find_wrapper_key(row: Mapping[Any, Any], class_names: set[str]) -> str | None:
    """Return the key that holds the whole answer, or None if a key of `row` names a class."""
    if class_names.intersection(map(str, row)):
        return None
    return next((key for key in _WRAPPER_KEYS if key in row), None)


def _parse_json_or_label(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # The text is a label, such as the interval "[0, 5)".
        return text


def _discard_if_incomplete(row: Mapping[Any, Any]) -> Mapping[Any, Any] | None:
    """Return `row`, or None if any of its values is missing."""
    return None if any(map(_is_missing, row.values())) else row


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or value is pd.NA or is_nan


@dataclass(frozen=True)
class AnswerReader:
    """Converts the answers of a classifier or a regressor to `Predictions` messages."""

    classes: SuspectClasses  # If the dataset has no classes, the task is regression.
    scale: Scale

    def __post_init__(self) -> None:
        if self.scale not in SCALES:
            raise InvalidInputError(
                f"`scale` must be one of {', '.join(SCALES)}, got {self.scale!r}."
            )
        is_for_classes = self.classes.class_map is not None or self.scale not in (
            "probability",
            "monotone",
        )
        if is_for_classes and not self.classes.dataset_classes:
            raise InvalidInputError(
                "This fingerprint is for regression, which takes answers in any units with no "
                "`classes` or `scale`. For a classifier, fingerprint with task='classification'."
            )

    @property
    def settings(self) -> list[Any]:
        """The class map and the scale, which are part of the suspect's key."""
        class_map = self.classes.class_map
        return [
            class_map if class_map is None or isinstance(class_map, Mapping) else list(class_map),
            self.scale,
        ]

    @property
    def expects_numbers(self) -> bool:
        """Whether each answer is one number: a regression output or a monotone score."""
        return self.scale == "monotone" or not self.classes.dataset_classes

    def read(self, ids: Sequence[int], answers: Any) -> list[pb.Predictions]:
        """Convert the answers to one batch of queries.

        Args:
            ids: The query ids.
            answers: The value that the suspect returned, with one answer per id.

        Returns:
            One message for the refused queries and one for the answered queries. An empty message
                is omitted.

        Raises:
            InvalidInputError: `answers` has an unknown format or the wrong length, or contradicts
                `classes` or `scale`.
        """
        try:
            return self._read_normalized(
                np.array(ids), normalize_answers(answers, self.classes.known_names)
            )
        except (TypeError, ValueError, IndexError, ArithmeticError, RecursionError) as error:
            expected_format = (
                ("one number per row")
                if self.expects_numbers
                else (
                    "an array with a probability per class, a DataFrame, one dict per row or one "
                    "label per row"
                )
            )
            raise InvalidInputError(
                f"The suspect's answer has an unsupported format ({error}). Return "
                f"{expected_format}."
            ) from error

    def _read_normalized(self, ids: NDArray[Any], answers: Any) -> list[pb.Predictions]:
        if len(answers) != len(ids):
            raise InvalidInputError(
                f"The suspect returned {len(answers)} answers to {len(ids)} queries. Return one "
                "per row, with None for a row that it will not answer."
            )
        names = None
        if isinstance(answers, pd.DataFrame):
            names, answers = list(answers.columns), answers.to_numpy(np.float64, na_value=np.nan)
        if isinstance(answers, list):
            is_refused = np.array([row is None for row in answers], bool)
            answered: Any = [row for row in answers if row is not None]
        else:
            is_refused = np.isnan(answers).any(axis=tuple(range(1, answers.ndim)))
            if is_refused.all() and len(ids) >= _MIN_NAN_BATCH_SIZE:
                raise InvalidInputError(
                    f"Every answer in a batch of {len(ids)} contains nan. Fix the suspect's "
                    "output, or return None for the rows that it will not answer."
                )
            answered = answers[~is_refused]
        messages = []
        if is_refused.any():
            messages.append(
                pb.Predictions(query_ids=ids[is_refused].tolist(), no_answer=pb.NoAnswer())
            )
        if len(answered):
            messages.append(self._encode_predictions(answered, names))
            messages[-1].query_ids.extend(ids[~is_refused].tolist())
        return messages

    def _encode_predictions(self, rows: Any, names: list[Any] | None) -> pb.Predictions:
        if isinstance(rows, list) and any(isinstance(row, Mapping) for row in rows):
            if not all(isinstance(row, Mapping) for row in rows):
                raise TypeError("rows of different kinds")
            if not self.expects_numbers:
                return self._encode_top_k(rows)
            frame = pd.DataFrame(rows)
            if frame.isna().any(axis=None):
                raise TypeError(f"rows that name different classes, as {rows[0]!r:.80} does")
            rows = frame.sort_index(axis=1).to_numpy()
        values = np.asarray(rows)
        values = values.reshape(len(values), *(size for size in values.shape[1:] if size != 1))
        if values.ndim > 2:
            raise ValueError(f"an array of shape {np.shape(rows)}")
        if self.expects_numbers:
            return self._encode_numbers(values.astype(np.float64))
        if values.ndim == 2:
            return self._encode_matrix(values.astype(np.float64), names)
        if self._are_scores(values):
            return self._encode_binary_scores(values.astype(np.float64))
        labels = pb.Labels(classes=[self.classes.resolve_name(label) for label in values.tolist()])
        return pb.Predictions(labels=labels, suspect_classes=self.classes.get_named_classes())

    def _encode_numbers(self, values: NDArray[np.float64]) -> pb.Predictions:
        if values.shape[1:] == (2,) and self.classes.dataset_classes:
            values = values[:, 1] - values[:, 0]
        if values.ndim > 1:
            hint = (
                ("Omit `scale`") if self.classes.dataset_classes else ("Pass task='classification'")
            )
            raise ValueError(f"{values.shape[1]} numbers per query. {hint} if they are for classes")
        numbers = pb.Numbers(values=values.tolist(), monotone=self.scale == "monotone")
        return pb.Predictions(numbers=numbers, suspect_classes=self.classes.get_score_classes())

    def _encode_binary_scores(self, values: NDArray[np.float64]) -> pb.Predictions:
        """Encode `values`, each of which scores the second of two classes."""
        if self.scale == "logit":
            values = self._to_probabilities(np.column_stack([np.zeros_like(values), values]))[:, 1]
        if self.scale == "percent":
            for value in values[(values < 0) | (values > 100)][:1]:
                raise InvalidInputError(
                    f"The suspect answered {value:g}, which is not a percentage. For any score "
                    "that rises or falls with a class, pass scale='monotone'."
                )
            values = values / 100
        suspect_classes = self.classes.get_column_classes(2) if self._has_two_classes else []
        return pb.Predictions(
            numbers=pb.Numbers(values=values.tolist()), suspect_classes=suspect_classes
        )

    def _encode_matrix(
        self, values: NDArray[np.float64], names: list[Any] | None
    ) -> pb.Predictions:
        flat = self._to_probabilities(values).ravel().tolist()
        if names is None:
            suspect_classes = self.classes.get_column_classes(values.shape[1])
            return pb.Predictions(
                vectors=pb.Vectors(probabilities=flat), suspect_classes=suspect_classes
            )
        class_names, row_count = list(map(self.classes.resolve_name, names)), len(values)
        top_k = pb.TopK(
            counts=[len(class_names)] * row_count,
            classes=class_names * row_count,
            probabilities=flat,
        )
        return pb.Predictions(
            top_k=top_k, suspect_classes=self.classes.get_named_classes(class_names)
        )

    def _encode_top_k(self, rows: list[Mapping[Any, float]]) -> pb.Predictions:
        top_k = pb.TopK()
        for row in rows:
            top_k.counts.append(len(row))
            top_k.classes.extend(map(self.classes.resolve_name, row))
            if row:
                top_k.probabilities.extend(
                    self._to_probabilities(np.array([list(row.values())], float))[0]
                )
        return pb.Predictions(
            top_k=top_k,
            suspect_classes=self.classes.get_named_classes(
                list(dict.fromkeys(top_k.classes[: len(rows[0])]))
            ),
        )

    @property
    def _has_two_classes(self) -> bool:
        return len(self.classes.get_named_classes() or self.classes.dataset_classes) == 2

    def _are_scores(self, values: NDArray[Any]) -> bool:
        """Return whether the one-dimensional `values` are scores rather than labels."""
        if self.scale != "probability":
            return values.dtype.kind in "iuf"
        if values.dtype.kind != "f" or not self._has_two_classes:
            return False
        class_map = self.classes.class_map
        return not set(values.tolist()) <= set(
            class_map if isinstance(class_map, Mapping) else self.classes.dataset_classes
        )

    def _to_probabilities(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert each row of `values` from `scale` to probabilities."""
        with np.errstate(all="ignore"):  # The server reports non-finite values.
            if self.scale == "logit":
                values = np.exp(values - values.max(axis=1, keepdims=True))
            if self.scale == "score":
                values = values.clip(min=0)
            if self.scale in ("logit", "score"):
                return np.asarray(values / values.sum(axis=1, keepdims=True))
        return values / 100 if self.scale == "percent" else values
