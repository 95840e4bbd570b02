"""Requests that are cheap for a tenant to send and could be expensive for the server."""

import io
import threading
import time
import zipfile
from contextlib import contextmanager, suppress
from functools import cache

import grpc
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.fingerprints_pb2 import DownloadReleaseRequest
from mefa.v1.predictions_pb2 import Predictions
from tests.support.data import build_zip


@cache
def build_parquet_bomb():
    """Return a Parquet file of a few kilobytes that decompresses to 19 GB of text."""
    text = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["x" * 1_900_000])
    table = pa.table({"text": text, "plan": np.arange(10_000) % 2})
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**24}
    pq.write_table(table, file := io.BytesIO(), write_statistics=False, **options)
    return file.getvalue()


@cache
def build_workbook_bomb():
    """Return a workbook whose 5,000 rows all refer to one long shared string."""
    frame = pd.DataFrame({"text": ["needle"] * 5_000, "plan": np.arange(5_000) % 2})
    frame.to_excel(file := io.BytesIO(), index=False, engine="xlsxwriter")
    with zipfile.ZipFile(file) as book:
        return build_zip(
            {n: book.read(n).replace(b"needle", b"x" * 1_900_000) for n in book.namelist()}
        )


def build_repeated_predictions(audit, label, *, batches, batch_size):
    """Return `batches` batches of `batch_size` answers, all to the first five queries."""
    batch = Predictions(
        query_ids=np.arange(batch_size) % 5, labels={"classes": [label] * batch_size}
    )
    return pb.AuthenticateRequest(audit_id=audit.id, predictions=[batch] * batches)


def make_large_table(megabytes):
    """Return an incompressible table of `megabytes` MiB."""
    values = np.random.default_rng(megabytes).random((megabytes * 2**20 // 160, 20))
    return pd.DataFrame(values).add_prefix("x")


def build_metadata(token):
    return [("authorization", f"Bearer {token}")] if token else []


async def open_idle_streams(channel, token, audit, count):
    """Try to open `count` streams on an asyncio channel, and return those that opened."""
    method, opened = channel.stream_stream("/mefa.v1.AuthenticationService/Authenticate"), []
    for _ in range(count):
        stream = method(metadata=build_metadata(token))
        with suppress(grpc.RpcError):
            await stream.write(pb.AuthenticateRequest(audit_id=audit.id).SerializeToString())
            await stream.read()
            opened.append(stream)
    return opened


def open_small_window_channel(address):
    """Return a channel with a small flow-control window, which buffers little unread data."""
    return grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)])


def start_stalled_download(channel, token, dataset):
    """Start a download, read its first chunk and return the call."""
    method = channel.unary_stream("/mefa.v1.FingerprintService/DownloadRelease")
    request = DownloadReleaseRequest(dataset_id=dataset.id).SerializeToString()
    next(call := method(request, metadata=build_metadata(token)))
    return call


@contextmanager
def start_silent_call(channel, path, token=""):
    """Yield a call that sends no message and does not half-close."""
    finished = threading.Event()
    call = channel.stream_stream(path)(
        iter(finished.wait, True), metadata=build_metadata(token), timeout=60
    )
    try:
        yield call
    finally:
        finished.set()
        call.cancel()


@contextmanager
def watch_memory(server):
    """Yield a list whose only item is the peak RSS of any sandbox process."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.is_set():
            for sandbox in server.list_sandboxes():
                with suppress(psutil.Error):
                    peak[0] = max(peak[0], sandbox.memory_info().rss)
            time.sleep(0.01)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
