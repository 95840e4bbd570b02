"""Defines the ids, addresses, sizes, chunking and nested values that the SDK and server share."""

import ipaddress
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

RESOURCE_KINDS = ("dataset", "fingerprint", "audit", "evaluation", "job", "monitor")
MIN_ID_PREFIX_DIGITS = 4  # with fewer, a typo would often match some resource
_ID_DIGITS = 20

_FULL_ID = re.compile(rf"({'|'.join(RESOURCE_KINDS)})_[0-9a-f]{{{_ID_DIGITS}}}")
_PREFIX_DIGITS = re.compile(rf"[0-9a-f]{{{MIN_ID_PREFIX_DIGITS},{_ID_DIGITS}}}")

_STORE_MARKER_FILE = "FORMAT"  # the first file that a store writes

CHUNK_BYTES = 2**20  # well below gRPC's maximum message size

JSON_METADATA_KEY = b"mefa_json"  # in the metadata of a field whose cells are JSON text

MULTI_LABEL_HINT = (
    "Multi-label data is not read as such. Give each label a column of a table, and make a "
    "fingerprint for each."
)

ERROR_DOMAIN = "mefa"  # of the `google.rpc.ErrorInfo` in every error


def get_id_kind(reference: str) -> str | None:
    """Return the resource kind of `reference`, or None if it is not a full id."""
    match = _FULL_ID.fullmatch(reference)
    return match[1] if match else None


def parse_id_prefix(reference: str, kind: str) -> str | None:
    """Return the hexadecimal digits of `reference` if it can be an id prefix of `kind`, or None."""
    digits = reference.removeprefix(f"{kind}_")
    return digits if _PREFIX_DIGITS.fullmatch(digits) else None


def is_local_address(address: str) -> bool:
    """Return whether `address` is a Unix socket or a loopback address, and so needs no TLS."""
    host = address.rpartition(":")[0].strip("[]")
    if address.startswith("unix:") or host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def parse_size(text: str) -> int:
    """Return the number of bytes in a size such as 500MB or 1.5GiB.

    Raises:
        ValueError: `text` is not a size.
    """
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", text.strip().upper())):
        raise ValueError(f"{text!r} is not a size, such as 500MB or 20GiB.")
    power = " KMGT".index(match[2] or " ")
    return round(float(match[1]) * math.pow(1_024 if match[3] else 1_000, power))


def is_store(directory: Path) -> bool:
    """Return whether `directory` contains a store's marker file."""
    try:
        return (directory / _STORE_MARKER_FILE).exists()
    except OSError:  # possibly an unreadable store; opening it reports the error
        return True


def format_missing_store_error(directory: Path) -> str:
    """Return the error message for a `directory` that contains no store."""
    return (
        f"There is no store in {directory}. Name the right directory with --store or MEFA_STORE, "
        "or start one with `mefa seal`, `mefa register` or `mefa serve`."
    )


def split_into_chunks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `blocks` in chunks of `CHUNK_BYTES`. The last chunk may be shorter."""
    buffer = b""
    for block in blocks:
        buffer += block
        aligned_size = len(buffer) - len(buffer) % CHUNK_BYTES
        for start in range(0, aligned_size, CHUNK_BYTES):
            yield buffer[start : start + CHUNK_BYTES]
        buffer = buffer[aligned_size:]
    if buffer:
        yield buffer


def fold_name(name: str) -> str:
    """Return `name` stripped and case-folded, for case-insensitive comparison."""
    return name.strip().casefold()


def drop_null_fields(value: Any) -> Any:
    """Return `value` with the null fields of its objects removed, recursively.

    Arrow gives every object the union of all keys, and sets the missing ones to null.
    """
    if isinstance(value, dict):
        return {key: drop_null_fields(item) for key, item in value.items() if item is not None}
    return list(map(drop_null_fields, value)) if isinstance(value, list) else value


def format_multi_label_error(y: Any) -> str:
    """Return the error message for a one-hot or multi-label array `y` of shape [record, label]."""
    is_binary = y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all()
    if is_binary and (y.sum(axis=1) == 1).all():
        return f"y of shape {y.shape} is one-hot. Give each record's class, as y.argmax(axis=1)."
    return f"y has {y.shape[1]:,} labels or targets for each record. {MULTI_LABEL_HINT}"
