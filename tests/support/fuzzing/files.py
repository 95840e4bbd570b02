"""Uploads corrupted and unusual files to a real server, and downloads each that it accepts."""

import gzip
import io
import json
from decimal import Decimal
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.datasets_pb2 import FileFormat
from tests.support.api import EXPECTED_STATUSES, invoke_rpc
from tests.support.data import build_zip, make_customers
from tests.support.fuzzing.mutations import NUMBERS, build_tar, corrupt_bytes
from tests.support.language import make_sentences
from tests.support.photo_data import make_photos

_ROW_COUNT = 120
_EXTREMES = (0, -1, 2**31 - 1, -(2**31), 2**40, 569_000_000_000, 2**63 - 1, -(2**63))
_ZONES = (None, None, "UTC", "Asia/Tokyo", "+05:30", "Nowhere/Land")
_SETTINGS = (
    *({"header": False}, {"separator": ";"}, {"decimal": ","}, {"encoding": "utf-16"}),
    *({"encoding": "latin-1"}, {"exclude": ["odd"]}, {"label_name": "odd"}, {"label_position": 0}),
)


def _write_to_bytes(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def _build_extreme_column(rng):
    """Return a column of a random type, with a few values at the limits of its range."""
    integers = [rng.choice(_EXTREMES) if rng.random() < 0.02 else n for n in range(_ROW_COUNT)]
    int64_values = pa.array([None if rng.random() < 0.02 else n for n in integers])
    int32_values = int64_values.cast(pa.int32(), safe=False)
    unit = rng.choice(["s", "ms", "us", "ns"])
    texts = pa.array(rng.choices(["", "a", "=1", "\0", "\r", "é" * 40_000, None], k=_ROW_COUNT))
    binary = pa.array(rng.choices([b"\xff", b"a", None], k=_ROW_COUNT))
    columns = (
        *[int64_values.view(pa.timestamp(unit, rng.choice(_ZONES)))] * 3,
        *(
            int64_values.view(each)
            for each in (pa.duration(unit), pa.time64("us"), pa.date64(), pa.uint64())
        ),
        *(int32_values.view(each) for each in (pa.date32(), pa.time32("s"))),
        pa.array(rng.choices(NUMBERS, k=_ROW_COUNT)).cast(
            rng.choice(["f2", "f4", "f8"]), safe=False
        ),
        pa.array([Decimal(n).scaleb(-9) for n in integers], pa.decimal256(60, 20)),
        *(
            texts,
            texts.cast(pa.string_view()),
            binary,
            binary.view(pa.string()),
            pa.nulls(_ROW_COUNT),
        ),
        *(pa.array([[n] for n in integers]), pa.array([{"n": n} for n in integers])),
        pa.array([[n, 1] for n in integers], pa.list_(pa.int64(), 2)),
        pa.array([rng.randbytes(16) for _ in integers], pa.uuid()),
    )
    column = rng.choice(columns)
    return (
        pa.DictionaryArray.from_arrays(range(_ROW_COUNT), column) if rng.random() < 0.1 else column
    )


@cache
def _build_samples():
    """Return each reader's file format, source settings and valid sample files."""
    frame = make_customers(_ROW_COUNT, 0).assign(day=np.arange(_ROW_COUNT).astype("datetime64[D]"))
    csv = frame.to_csv().encode()
    lines = frame.to_json(orient="records", lines=True, date_format="iso").encode()
    parquet = frame.to_parquet(compression=None)
    texts = make_sentences(_ROW_COUNT, 0)
    photos = make_photos(_ROW_COUNT, 0)
    turns = [[{"role": r, "content": t} for r in ("user", "assistant")] for t in texts]
    chats = "\n".join(json.dumps({"messages": each, "plan": n % 2}) for n, each in enumerate(turns))
    paths = "file,plan\n" + "".join(f"{name},{name[:3]}\n" for name in photos)
    arrays = {"x": frame[["a", "b"]].to_numpy(), "plan": frame["plan"].to_numpy(str)}
    labelled = {"label_name": "plan"}
    return {
        "csv": (
            "DELIMITED",
            labelled,
            [csv, gzip.compress(csv, mtime=0), build_zip({"a.csv": csv})],
        ),
        "json lines": ("JSON_LINES", labelled, [lines, chats.encode()]),
        "parquet": ("PARQUET", labelled, [parquet, frame.to_parquet()]),
        "parquet folder": (
            "PARQUET_FOLDER",
            labelled,
            [build_zip({"site=1/a.parquet": parquet, "site=x/b.parquet": parquet})],
        ),
        "feather": (
            "FEATHER",
            labelled,
            [
                _write_to_bytes(partial(frame.to_feather, compression=each))
                for each in ("uncompressed", "zstd")
            ],
        ),
        "excel": ("EXCEL", labelled, [_write_to_bytes(frame.to_excel)]),
        "npz": ("NPZ", labelled, [_write_to_bytes(partial(np.savez, **arrays))]),
        "documents": (
            "DOCUMENT_FOLDER",
            {},
            [build_tar({f"{n}.txt": t.encode() for n, t in enumerate(texts)})],
        ),
        "photo folder": (
            "PHOTO_FOLDER",
            {},
            [build_tar(photos), build_tar(make_photos(_ROW_COUNT, 0, (8, 8)))],
        ),
        "photo table": (
            "DELIMITED",
            labelled | {"photos": "file"},
            [build_tar({"t.csv": paths.encode()} | photos)],
        ),
    }


READERS = (
    *("csv", "json lines", "parquet", "parquet folder", "feather", "excel", "npz", "documents"),
    *("photo folder", "photo table"),
)
_ARROW_WRITERS = {"parquet": pq.write_table, "feather": pyarrow.feather.write_feather}


def _build_fuzzed_file(reader, rng):
    if reader in _ARROW_WRITERS and rng.random() < 0.5:
        try:
            table = pa.table(make_customers(_ROW_COUNT, 0)).append_column(
                "odd", _build_extreme_column(rng)
            )
            return _write_to_bytes(partial(_ARROW_WRITERS[reader], table))
        except pa.ArrowException, OSError:  # the format cannot hold it
            return _build_fuzzed_file(reader, rng)
    return corrupt_bytes(rng.choice(_build_samples()[reader][2]), rng)


def fuzz_upload(channel, token, reader, rng):
    def call(name, *requests):
        status, reply = invoke_rpc(channel, name, requests, token)
        assert status in EXPECTED_STATUSES, f"{name}: {status} {reply}"
        return status, reply

    (kind, settings, _), contents = _build_samples()[reader], _build_fuzzed_file(reader, rng)
    if rng.random() < 0.2:
        extra = rng.choice(_SETTINGS)
        settings = extra if "label_position" in extra else settings | extra
    header = {"source": {"format": f"FILE_FORMAT_{kind}", **settings}, "size": len(contents)}
    request = pb.SealDatasetRequest
    status, reply = call("SealDataset", request(header=header), request(chunk=contents))
    if status == "OK":
        dataset = {"dataset_id": pb.SealDatasetResponse.FromString(reply).dataset.id}
        try:
            for each in (0, *rng.sample(FileFormat.values(), 3)):
                call("DownloadRelease", pb.DownloadReleaseRequest(**dataset, format=each))
            call("DownloadPool", pb.DownloadPoolRequest(**dataset, arrow=rng.random() < 0.3))
        finally:
            call("DeleteDataset", pb.DeleteDatasetRequest(id=dataset["dataset_id"]))
    return status
