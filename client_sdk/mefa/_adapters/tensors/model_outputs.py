"""Select the answers among a model's output tensors or labelled scores."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mefa._adapters.options import PredictionSpec
from mefa.errors import InvalidInputError

type Outputs = Mapping[str, NDArray[Any]]

_SUM_TOLERANCE = 0.02  # This allows for rounded or half-precision probabilities.


class OutputReader:
    """Selects a model's output from the first batch's values, and uses it for every batch."""

    def __init__(self, output_name: str, spec: PredictionSpec) -> None:
        self._selected_outputs = [output_name] if output_name else []
        self._spec, self._has_named_output = spec, bool(output_name)

    def extract_answers(self, outputs: Outputs, record_count: int) -> list[Any]:
        """Return one answer per record, or an empty list if no output has `record_count` rows.

        Raises:
            InvalidInputError: The named output does not exist, or the choice is ambiguous.
        """
        if self._spec.output_kind == "probabilities" and not self._has_named_output:
            outputs = _normalize_class_columns(outputs, self._spec.classes)
        if missing := [name for name in self._selected_outputs if name not in outputs]:
            raise InvalidInputError(
                f"The model has no output {missing[0]!r}. Set `output` to one of {list(outputs)}."
            )
        usable = {
            name: _reshape_by_record(values, record_count)
            for name, values in outputs.items()
            if values.size and (record_count == 1 or values.shape[:1] == (record_count,))
        }
        if not usable or not set(self._selected_outputs) <= set(usable):
            return []
        selected = self._selected_outputs = self._selected_outputs or self._select_outputs(usable)
        values = usable[selected[0]]
        if len(selected) > 1 or (self._is_class(selected[0]) and _is_score(values)):
            return _zip_class_scores(
                np.tile(selected, (record_count, 1)), np.column_stack([usable[n] for n in selected])
            )
        classes = _find_ranked_classes(values, usable)
        return list(values.tolist()) if classes is None else _zip_class_scores(classes, values)

    def _is_class(self, name: str) -> bool:
        return self._spec.output_kind == "probabilities" and name in self._spec.classes

    def _select_outputs(self, outputs: Outputs) -> list[str]:
        if len(outputs) == 1:
            return list(outputs)
        if self._spec.output_kind == "number":
            numeric = [name for name, values in outputs.items() if _is_numeric(values)]
            selected = numeric if len(numeric) == 1 else []
        else:
            classes = self._spec.classes
            selected = _find_class_outputs(outputs, classes) or _find_probability_output(
                outputs, len(classes)
            )
        if not selected:
            raise InvalidInputError(
                f"It is not clear which of the model's outputs holds the {self._spec.output_kind}. "
                f"Set `output` to one of {', '.join(map(repr, outputs))}."
            )
        return selected


def _normalize_class_columns(outputs: Outputs, classes: Sequence[str]) -> Outputs:
    """Convert the outputs that skl2onnx writes with zipmap="columns", and leave others unchanged.

    They get the names of their `classes`. If the model was trained on class indices instead, they
    become one matrix.
    """
    columns = {name: values for name, values in outputs.items() if _is_float(values)}
    is_per_class = len(columns) > 1 and len({values.shape for values in columns.values()}) == 1
    if not is_per_class or columns.keys() & set(classes):
        return outputs
    class_names = {column: name for name in classes for column in _list_column_names(name)}
    matched = {class_names[column] for column in columns if column in class_names}
    if len(matched) > 1 and len(matched) in (len(columns), len(classes)):
        return {class_names.get(column, column): values for column, values in columns.items()}
    indexed = [f"i{index}" for index in range(len(columns))]
    if columns.keys() == set(indexed):
        return {"probabilities": np.column_stack([columns[column] for column in indexed])}
    return outputs


def _list_column_names(class_name: str) -> list[str]:
    """Return skl2onnx's names for a class: "i" and an integer or Boolean, or "s" and any other."""
    integer = {"False": "0", "True": "1"}.get(class_name, class_name)
    names = [f"s{class_name}", *([f"i{integer}"] if re.fullmatch(r"-?\d+", integer) else [])]
    return [*names, *(re.sub(r"[^\w+]", "_", name) for name in names)]


def _reshape_by_record(values: NDArray[Any], record_count: int) -> NDArray[Any]:
    """Reshape `values` to one row per record, without axes of size 1.

    The output for a single record may have no batch axis.
    """
    sizes = values.shape if record_count == 1 else values.shape[1:]
    return values.reshape(record_count, *(size for size in sizes if size > 1))


def _find_class_outputs(outputs: Outputs, classes: Sequence[str]) -> list[str]:
    """Return the outputs that each score one class, as when KServe returns a DataFrame."""
    columns = [name for name, values in outputs.items() if _is_score(values)]
    if len(classes) > 1 and set(classes) <= set(columns):
        named = [name for name in columns if name in classes]
        # Other outputs count as classes only if the probabilities need them to sum to 1.
        if _sum_to_one(outputs, named) or not _sum_to_one(outputs, columns):
            return named
    return columns if len(columns) > 1 and _sum_to_one(outputs, columns) else []


def _sum_to_one(outputs: Outputs, names: list[str]) -> bool:
    return _is_distribution(np.column_stack([outputs[name] for name in names]))


def _find_probability_output(outputs: Outputs, class_count: int) -> list[str]:
    """Return a list with the one output that holds probabilities, or an empty list if unclear."""
    scores = [name for name, values in outputs.items() if _is_float(values) or _is_map(values)]
    distributions = [
        name
        for name, values in outputs.items()
        if _is_map(values) or (_is_distribution(values) and class_count in (0, values.shape[1]))
    ]
    candidates = distributions or scores
    if len(candidates) > 1:
        candidates = [name for name in candidates if _is_named_probability(name)]
    if len(candidates) != 1 or _may_be_confidence(outputs[candidates[0]]):
        return []
    return candidates


def _is_named_probability(name: str) -> bool:
    return "prob" in name.lower() and "log" not in name.lower()


def _may_be_confidence(values: NDArray[Any]) -> bool:
    """Return whether `values` are single scores that all lie in [0.5, 1].

    Next to a label output, such a score could be the probability of that label or of the second
    class.
    """
    return _is_score(values) and not ((values < 0.5) | (values > 1)).any()


def _find_ranked_classes(scores: NDArray[Any], outputs: Outputs) -> NDArray[Any] | None:
    """Return the output that gives each score's class for sorted or top-k `scores`, or None."""
    if scores.ndim != 2 or not _is_float(scores):
        return None
    indices = np.arange(scores.shape[1]).astype(str)
    is_sorted = not (np.diff(scores) > 0).any()
    siblings = [
        values
        for values in outputs.values()
        if values.shape == scores.shape
        and values.dtype.kind in "iuOU"
        and all(len(set(row)) == len(row) for row in values.tolist())
        and (values.astype(str) != indices).any()
        # A ranking may also accompany scores that are in class order.
        and (is_sorted or (not _is_numeric(values) and (values == values[0]).all()))
    ]
    return min(siblings, key=_is_numeric, default=None)  # Prefer class names to class indices.


def _zip_class_scores(classes: NDArray[Any], scores: NDArray[Any]) -> list[Any]:
    rows = zip(classes.tolist(), scores.tolist(), strict=True)
    return [dict(zip(names, values, strict=True)) for names, values in rows]


def _is_distribution(values: NDArray[Any]) -> bool:
    if values.ndim != 2 or not _is_float(values):
        return False
    complete_rows = values[~np.isnan(values).any(axis=1)]
    return bool(
        (complete_rows >= 0).all()
        and np.allclose(complete_rows.sum(axis=1), 1, atol=_SUM_TOLERANCE)
    )


def _is_float(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f"


def _is_score(values: NDArray[Any]) -> bool:
    return values.ndim == 1 and _is_float(values)


def _is_map(values: NDArray[Any]) -> bool:
    return isinstance(values.flat[0], Mapping)


def _is_numeric(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iuf" or _is_map(values)


def convert_label_scores(
    label_scores: Iterable[Mapping[str, Any]], output: str, spec: PredictionSpec
) -> Any:
    """Convert one record's label scores to an answer.

    Args:
        label_scores: A list of {"label": ..., "score": ...}.
        output: The only label to keep, or an empty string to keep all.
        spec: The output that the audit requests.

    Returns:
        One score, a list of scores if the labels are LABEL_0, LABEL_1 and so on, or otherwise a
            {label: score} dict.

    Raises:
        InvalidInputError: `output` is not one of the labels.
    """
    scores: dict[str, float] = {}
    for entry in sorted(label_scores, key=lambda entry: str(entry["label"])):
        # Two classes can share a name, such as "crane" in ImageNet.
        scores[entry["label"]] = scores.get(entry["label"], 0.0) + entry["score"]
    if output and output not in scores:
        raise InvalidInputError(
            f"The model has no label {output!r}. Set `output` to one of {list(scores)!r:.300}."
        )
    if output:
        return scores[output]
    if len(scores) == 1:  # This may be only the top label of several, so it keeps its name.
        return next(iter(scores.values())) if spec.output_kind == "number" else scores
    placeholder_labels = [f"LABEL_{index}" for index in range(len(scores))]
    if set(scores) == set(placeholder_labels) and not set(scores) & set(spec.classes):
        return [scores[label] for label in placeholder_labels]
    return scores


def attach_labels(rows: list[Any], labels: Sequence[str], classes: Sequence[str]) -> list[Any]:
    """Key each row of scores by `labels`, whose order may differ from that of `classes`.

    `rows` is returned unchanged unless each row has one score per label and, ignoring case, one of
    `labels` and `classes` contains the other.
    """
    model_names, dataset_names = (
        {name.casefold() for name in names} for names in (labels, classes)
    )
    lengths_match = all(
        isinstance(row, list) and len(row) == len(labels) == len(model_names) for row in rows
    )
    if not (
        lengths_match
        and model_names
        and dataset_names
        and (model_names <= dataset_names or model_names >= dataset_names)
    ):
        return rows
    return [dict(zip(labels, row, strict=True)) for row in rows]
