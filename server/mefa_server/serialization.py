"""Declares the serialized keys of dataclass fields, so that renaming a field changes no format."""

import dataclasses
from collections.abc import Callable
from typing import Any

_KEYS: dict[type, dict[str, str]] = {}


def serialized_keys[T](**keys: str) -> Callable[[type[T]], type[T]]:
    """Declare the stored key of every field of a dataclass, as `field_name="key"`.

    Raises:
        TypeError: `keys` does not name exactly the fields of the class.
    """

    def register(dataclass: type[T]) -> type[T]:
        if mismatched := keys.keys() ^ get_keys(dataclass).keys():
            raise TypeError(f"The keys and fields of {dataclass} differ in {sorted(mismatched)}.")
        _KEYS[dataclass] = keys
        return dataclass

    return register


def has_declared_keys(dataclass: type) -> bool:
    """Return whether `dataclass` is decorated with `serialized_keys`."""
    return dataclass in _KEYS


def get_keys(dataclass: Any) -> dict[str, str]:
    """Return the stored key of each field, in the order in which the keys are written.

    Only a job's checkpoints, which every migration discards, may rely on the field names.
    """
    return _KEYS.get(dataclass) or {
        field.name: field.name for field in dataclasses.fields(dataclass)
    }


def to_json_value(value: Any, convert_leaf: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Convert dataclasses to dicts under their stored keys, and other values by `convert_leaf`."""
    if dataclasses.is_dataclass(value):
        return {
            key: to_json_value(getattr(value, name), convert_leaf)
            for name, key in get_keys(type(value)).items()
        }
    if isinstance(value, list | tuple):
        return [to_json_value(item, convert_leaf) for item in value]
    return convert_leaf(value)


def to_field_values(dataclass: type, stored: dict[str, Any]) -> dict[str, Any]:
    """Replace the stored keys of `stored` by the field names of `dataclass`."""
    names = {key: name for name, key in get_keys(dataclass).items()}
    return {names[key]: value for key, value in stored.items()}
