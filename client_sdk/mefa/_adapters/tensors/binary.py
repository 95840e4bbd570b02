"""Convert tensors to and from the raw format of the Open Inference Protocol.

Elements are little-endian and in row-major order. A BYTES element follows its 4-byte length.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mefa._adapters.tensors.input_specs import INTEGRAL_DTYPES
from mefa.errors import InvalidInputError

HALF_DATATYPES = ("FP16", "BF16")  # These are defined only in the raw format.
_LENGTH_BYTES = 4
_BF16_NAN = 0x7FC0
_DTYPES = {
    **{name.upper(): np.dtype(name).newbyteorder("<") for name in INTEGRAL_DTYPES},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}


def to_byte_strings(values: NDArray[Any]) -> list[bytes]:
    """Return the elements of a BYTES tensor. Text is UTF-8, and a missing value is empty."""
    return [cell.encode() if isinstance(cell, str) else cell or b"" for cell in values.flat]


def pack_tensor(datatype: str, values: NDArray[Any]) -> bytes:
    """Return `values` in the raw format, or raise InvalidInputError for an unknown `datatype`."""
    if datatype == "BYTES":
        cells = to_byte_strings(values)
        return b"".join(len(cell).to_bytes(_LENGTH_BYTES, "little") + cell for cell in cells)
    if datatype == "BF16":  # This is the upper half of a float32, rounded to nearest even.
        bits = values.astype("<f4").view("<u4")
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bytes(np.where(np.isnan(values), _BF16_NAN, rounded).astype("<u2").tobytes())
    if datatype not in _DTYPES:
        raise InvalidInputError(f"The model declares the unknown datatype {datatype!r:.40}.")
    return values.astype(_DTYPES[datatype]).tobytes()


def unpack_tensor(datatype: str, content: bytes) -> list[Any]:
    """Return the elements of the raw tensor `content`, with BYTES decoded as text.

    Raises:
        KeyError: `datatype` is unknown.
        ValueError: `content` ends within an element.
    """
    if datatype == "BF16":
        return list((np.frombuffer(content, "<u2").astype("<u4") << 16).view("<f4").tolist())
    if datatype != "BYTES":
        return list(np.frombuffer(content, _DTYPES[datatype]).tolist())
    texts, offset = [], 0
    while offset < len(content):
        start = offset + _LENGTH_BYTES
        offset = start + int.from_bytes(content[offset:start], "little")
        if offset > len(content):
            raise ValueError("The last element of a BYTES tensor is truncated.")
        texts.append(content[start:offset].decode(errors="replace"))
    return texts
