"""Serializes frozen dataclasses of arrays as NPZ, without pickle. The reader supplies the type."""

import functools
import io
import json
import types
import typing
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from mefa_server.serialization import to_field_values, to_json_value

_get_field_types = functools.cache(typing.get_type_hints)


def dump(value: object) -> bytes:
    """Return the dataclass `value` as NPZ bytes."""
    write(value, buffer := io.BytesIO())
    return buffer.getvalue()


def write(value: object, file: IO[bytes]) -> None:
    """Write the dataclass `value` to `file` as NPZ.

    Each array or bytes field becomes an entry, and everything else is JSON in the entry "outline".
    """
    arrays: dict[str, Any] = {}

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, bytes | np.ndarray):
            name = f"array{len(arrays)}"
            arrays[name] = np.frombuffer(leaf, np.uint8) if isinstance(leaf, bytes) else leaf
            return {"$array": name}
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    text = json.dumps(to_json_value(value, convert_leaf)).encode()
    np.savez(file, outline=np.frombuffer(text, np.uint8), allow_pickle=False, **arrays)


def load[T](data: bytes, value_type: type[T]) -> T:
    """Deserialize `data`, which `dump` returned, as an instance of `value_type`."""
    return read(io.BytesIO(data), value_type)


def read[T](file: IO[bytes], value_type: type[T]) -> T:
    """Deserialize `file`, which `write` wrote, as an instance of `value_type`."""
    with np.load(
        file if file.seekable() else io.BytesIO(file.read()), allow_pickle=False
    ) as arrays:
        return typing.cast(
            T, _build_value(json.loads(arrays["outline"].tobytes()), value_type, arrays)
        )


def _build_value(outline: Any, value_type: Any, arrays: Mapping[str, Any]) -> Any:
    parameters = typing.get_args(value_type)
    if isinstance(outline, dict) and "$array" in outline:
        array = arrays[outline["$array"]]
        return array.tobytes() if value_type is bytes else array
    if isinstance(outline, dict):
        if isinstance(value_type, types.UnionType):  # The type is `X | None`.
            value_type = parameters[0]
        hints, values = _get_field_types(value_type), to_field_values(value_type, outline)
        return value_type(
            **{name: _build_value(part, hints[name], arrays) for name, part in values.items()}
        )
    if isinstance(outline, list):
        is_tuple = typing.get_origin(value_type) is tuple
        item_types = (
            parameters if is_tuple and ... not in parameters else parameters[:1] * len(outline)
        )
        items = [_build_value(*pair, arrays) for pair in zip(outline, item_types, strict=True)]
        return tuple(items) if is_tuple else items
    return outline
