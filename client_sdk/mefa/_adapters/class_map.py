"""Map a suspect's classes to the dataset's, from the `classes` argument and from its answers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mefa._adapters.options import ClassMap
from mefa.errors import InvalidInputError
from mefa.v1.predictions_pb2 import SuspectClass

_GROUP_TYPES = (list, tuple, set, frozenset, range, np.ndarray)


class ClassIndex(int):
    """A class that is identified by its column index instead of its name."""


@dataclass(frozen=True)
class SuspectClasses:
    """Maps a suspect's classes to the dataset's classes."""

    dataset_classes: Sequence[Any]
    class_map: ClassMap | None  # This is the user's `classes` argument.
    model_classes: Sequence[Any] | None = None  # This is the model's `classes_` attribute.

    def __post_init__(self) -> None:
        if isinstance(self.class_map, str) or not isinstance(self.class_map, Iterable | None):
            raise InvalidInputError(
                f"`classes` must be a list or a dict, got {self.class_map!r:.80}."
            )

    @cached_property
    def known_names(self) -> set[str]:
        """The names of the dataset's classes and of the suspect's listed classes."""
        return {*map(str, self.dataset_classes), *self._listed_classes}

    def get_column_classes(self, column_count: int) -> list[SuspectClass]:
        """Return the class of each of `column_count` unnamed probability columns.

        The list is empty if the columns are exactly the dataset's classes.

        Raises:
            InvalidInputError: The `classes` argument implies a different number of columns.
        """
        names = self._get_column_names(column_count)
        if self.class_map is not None and len(names) != column_count:
            raise InvalidInputError(
                f"The suspect returned {column_count} probabilities per query, but `classes` has "
                f"{len(names)}."
            )
        return [self._get_class(name) for name in names] if self._listed_classes else []

    def get_named_classes(self, columns: Sequence[str] = ()) -> list[SuspectClass]:
        """Return the suspect's classes for answers that name their classes.

        `columns` are the names seen in an answer. The list is empty if the suspect has exactly the
        dataset's classes.
        """
        names = list(self._listed_classes)
        if self._is_rename_only:
            mapped_names = {
                *names,
                *(name for entry in self._listed_classes.values() for name in entry.classes),
            }
            names += [name for name in map(str, self.dataset_classes) if name not in mapped_names]
        elif not names and len(columns) > len(self.dataset_classes):
            names = list(columns)
        return [self._get_class(name) for name in names]

    def get_score_classes(self) -> list[SuspectClass]:
        """Return the classes that a monotone score refers to, if `classes` specifies them."""
        listed = [] if self.class_map is None else list(self._listed_classes.values())
        return listed[-1:] if len(listed) == 2 else listed

    def resolve_name(self, label: Any) -> str:
        """Return the name that `Predictions` uses for `label`, a class name or column index."""
        name = str(label)
        is_list = self.class_map is not None and not isinstance(self.class_map, Mapping)
        is_encoded = is_list and isinstance(label, int) and name not in self._listed_classes
        if not (isinstance(label, ClassIndex) or is_encoded):
            return name
        columns = self._default_columns
        return columns[label] if 0 <= label < len(columns) else name

    @cached_property
    def _default_columns(self) -> list[str]:
        return self._get_column_names(None)

    def _get_column_names(self, column_count: int | None) -> list[str]:
        listed = list(self._listed_classes)
        if not isinstance(self.class_map, Mapping):
            return listed or list(map(str, self.dataset_classes))
        indices = [str(index) for index in range(len(listed))]
        if set(indices) == set(listed):
            return indices
        if set(self._model_class_names) >= set(listed):
            return self._model_class_names
        if not self._is_rename_only or column_count == len(listed) != len(self.dataset_classes):
            return listed
        suspect_names = {entry.classes[0]: name for name, entry in self._listed_classes.items()}
        return [suspect_names.get(name, name) for name in map(str, self.dataset_classes)]

    def _get_class(self, name: str) -> SuspectClass:
        return self._listed_classes.get(name) or SuspectClass(name=name)

    @cached_property
    def _model_class_names(self) -> list[str]:
        return [] if self.model_classes is None else list(map(str, self.model_classes))

    @cached_property
    def _is_rename_only(self) -> bool:
        """Whether the class map is a dict without groups, which may omit unchanged names."""
        return isinstance(self.class_map, Mapping) and not any(
            map(_is_group, self.class_map.values())
        )

    @cached_property
    def _listed_classes(self) -> dict[str, SuspectClass]:
        if isinstance(self.class_map, Mapping):
            entries = [
                _build_suspect_class(str(suspect_name), dataset_class)
                for suspect_name, dataset_class in self.class_map.items()
            ]
        elif self.class_map is not None:
            counts = Counter(map(str, self.class_map))
            entries = [
                _build_suspect_class(f"column {index}", dataset_class)
                if _is_group(dataset_class) or counts[str(dataset_class)] > 1
                else SuspectClass(name=str(dataset_class))
                for index, dataset_class in enumerate(self.class_map)
            ]
        elif self.model_classes is not None and _are_nested(
            list(self.model_classes), list(self.dataset_classes)
        ):
            entries = [SuspectClass(name=name) for name in self._model_class_names]
        else:
            entries = []
        return {entry.name: entry for entry in entries}


def _is_group(dataset_class: Any) -> bool:
    """Return whether `dataset_class` is a collection of classes, or None for no class."""
    return dataset_class is None or isinstance(dataset_class, _GROUP_TYPES)


def _build_suspect_class(name: str, dataset_class: Any) -> SuspectClass:
    if isinstance(dataset_class, _GROUP_TYPES):
        classes = list(dataset_class)
    else:
        classes = [] if dataset_class is None else [dataset_class]
    return SuspectClass(name=name, classes=map(str, classes), other=not classes)


def _are_nested(model_classes: list[Any], dataset_classes: list[Any]) -> bool:
    """Return whether the two lists differ and one contains all classes of the other.

    This happens when a model's training data lacked a rare class or had additional classes.
    """
    return model_classes != dataset_classes and (
        set(model_classes) <= set(dataset_classes) or set(model_classes) >= set(dataset_classes)
    )
