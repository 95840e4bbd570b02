"""Random corruption of bytes, archives and JSON-like values."""

import copy
import gzip
import io
import tarfile
import zipfile
from decimal import Decimal

import numpy as np

from tests.support.data import build_zip

_PATCHES = (
    *(b'"', b",", b";", b"\n", b"\r", b"\0", b"\t", b"\xff", b"\xef\xbb\xbf", b"\\ud800", b"null"),
    *(b"{", b"}", b"[", b"]", b"<", b">", b"-", b".", b"e999", b"9" * 25, b"9" * 5_000, b"NaN"),
    *(b"[" * 300_000, b"/", b"../", b"=", b"%00", b"20000-01-01", b"XFD1048576", b"\xe2\x80\xa8"),
    *(n.to_bytes(size, "little", signed=True) for size in (4, 8) for n in (-1, 0, 2**31 - 1)),
)  # fmt: skip
NUMBERS = (0, 1, -1, 0.5, 2, 100, 1e-320, 1e39, 1e308, -1e308, -0.0, float("nan"), float("inf"))
_JSON_VALUES = (
    *NUMBERS, 10**400, -(10**400), 2**63, True, None, "", "gold", "0.5", "1e999", "nan", "\0",
    "\ud800", "[1", "[" * 300_000, '{"gold": 1}', "0.9:7", "0.9:" + "9" * 5_000, [], {}, [[]],
    [None], [0.2, 0.8], {"gold": None}, {"label": 1, "score": []}, {"predictions": {}},
)  # fmt: skip
_PYTHON_VALUES = (
    b"\xff", 1j, Decimal("1e400"), Decimal("sNaN"), object(), {1, 2}, (), {(1,): 1}, np.float16(1),
    np.array(1), np.array(["a"]), np.zeros((2, 0)), np.datetime64("20000"), np.longdouble("1e400"),
)  # fmt: skip


def corrupt_bytes(contents, rng):
    """Corrupt `contents`, usually inside an archive's files so that its checksums stay valid."""
    if rng.random() < 0.8:
        if contents.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(contents)) as archive:
                return build_zip(
                    _corrupt_one_file({n: archive.read(n) for n in archive.namelist()}, rng)
                )
        if contents.startswith(b"\x1f\x8b"):
            return gzip.compress(corrupt_bytes(gzip.decompress(contents), rng), mtime=0)
        if contents[257:262] == b"ustar":
            with tarfile.open(fileobj=io.BytesIO(contents)) as tar:
                return build_tar(
                    _corrupt_one_file({e.name: tar.extractfile(e).read() for e in tar}, rng)
                )
    data = bytearray(contents)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers and footers hold the structure.
        edge_offset = min(int(rng.expovariate(1 / 300)), len(data))
        start = rng.choice([rng.randint(0, len(data)), edge_offset, len(data) - edge_offset])
        source_offset = rng.randint(0, len(data))
        patch = rng.choice(
            [rng.choice(_PATCHES), rng.randbytes(1), data[source_offset : source_offset + 40], b""]
        )
        data[start : start + rng.choice([len(patch), len(patch), 0, 1, 60])] = patch
    return bytes(data)


def _corrupt_one_file(files, rng):
    name = rng.choice(
        [next(iter(files)), rng.choice(list(files)), max(files, key=lambda n: len(files[n]))]
    )
    if rng.random() < 0.8:
        return files | {name: corrupt_bytes(files[name], rng)}
    renamed = corrupt_bytes(name.encode(), rng).decode(errors="replace")[:300]
    return {renamed if each == name else each: contents for each, contents in files.items()}


def build_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, contents in files.items():
            (entry := tarfile.TarInfo(name)).size = len(contents)
            tar.addfile(entry, io.BytesIO(contents))
    return buffer.getvalue()


def mutate_value(value, rng, *, is_json=True):
    """Return `value` with one part replaced, removed, duplicated or wrapped."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value = copy.copy(value)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = mutate_value(value[key], rng, is_json=is_json)
        return value
    replacement = rng.choice(_JSON_VALUES if is_json else _JSON_VALUES + _PYTHON_VALUES)
    return rng.choice(
        [
            replacement,
            replacement,
            replacement,
            replacement,
            [value],
            [value, value],
            {"predictions": value},
        ]
    )
